"""Phases 1 and 2 of FUSION: unlabelled images -> embeddings -> clusters -> unbalanced tasks.

Bertugli, Vincenzi, Calderara and Passerini, "Generalising via Meta-Examples for Continual Learning in the Wild",
section 3. meml.py and baselines.py call this by themselves; run it alone to look at the clusters first.

    python fusion_tasks.py --dataset omniglot
    python fusion_tasks.py --dataset my_photos/ --clusters 50
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor, nn

from common import (
    COLOUR,
    COLOUR_SETS,
    GREY,
    GREY_SETS,
    Images,
    Splits,
    cluster_quality,
    groups,
    load_images,
    random_crop,
)
from harness import flags, plots
from harness.device import Compute, Layers, adam, choose_compute, graphed, send
from harness.files import cached, digest, read_tensors
from harness.fingerprint import fingerprint
from harness.messages import UserError, run_command, say
from harness.runs import Run, open_run

# Phase 1, grey images: ACAI (Berthelot et al. 2019), an autoencoder whose mixed codes must fool a critic


def acai_conv(inputs: int, outputs: int, kernel: int = 3) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, padding="same")
    nn.init.normal_(conv.weight, std=(1.04 * inputs * kernel**2) ** -0.5)  # ACAI's rule for a slope of 0.2
    nn.init.zeros_(conv.get_parameter("bias"))
    return conv


def acai_scale(inputs: int, outputs: int, resize: nn.Module) -> list[nn.Module]:
    leaky = nn.LeakyReLU(0.2, inplace=True)
    return [acai_conv(inputs, outputs), leaky, acai_conv(outputs, outputs), leaky, resize]


def acai_encoder(channels: int) -> Layers:
    """(N, C, 32, 32) -> (N, 16, 4, 4). The critic has the same layers."""
    scales = [layer for sizes in ((16, 16), (16, 32), (32, 64)) for layer in acai_scale(*sizes, nn.AvgPool2d(2))]
    return Layers(acai_conv(channels, 16, 1), *scales, acai_conv(64, 128), nn.LeakyReLU(0.2), acai_conv(128, 16))


def acai_decoder(channels: int) -> Layers:
    double = nn.Upsample(scale_factor=2)
    scales = [layer for sizes in ((16, 64), (64, 32), (32, 16)) for layer in acai_scale(*sizes, double)]
    return Layers(*scales, acai_conv(16, 16), nn.LeakyReLU(0.2), acai_conv(16, channels))


class ACAI(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.encoder, self.decoder, self.critic = acai_encoder(channels), acai_decoder(channels), acai_encoder(channels)

    @staticmethod
    def prepare(images: Tensor) -> Tensor:
        """To 32x32 in -1..1: small images are padded, and large ones shrunk."""
        pad = (32 - images.shape[-1]) // 2
        return 2 * (F.pad(images, [pad] * 4, "replicate") if pad >= 0 else F.adaptive_avg_pool2d(images, 32)) - 1

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(self.prepare(images)).flatten(1)

    def losses(self, images: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """The autoencoder's loss and the critic's. Each code is mixed with another's in `share` (N,), 0 to 0.5."""
        x = self.prepare(images)
        code = self.encoder(x)
        rebuilt = self.decoder(code)
        mixed = self.decoder(torch.lerp(code.flip(0), code, share.view(-1, 1, 1, 1)))
        guess = self.critic(mixed).mean((1, 2, 3))  # the critic's guess of the share
        unmixed = self.critic(torch.lerp(rebuilt, x, 0.2).detach()).mean((1, 2, 3))
        autoencoder_loss = F.mse_loss(rebuilt, x) + 0.5 * guess.square().mean()
        return autoencoder_loss, F.mse_loss(guess, share) + unmixed.square().mean()


def train_acai(model: ACAI, pixels: Tensor, config: Namespace, run: Run) -> None:
    # Deviation: ACAI's authors take 262,144 steps at 1e-4, a day on a CPU core. We take few, at ten times the rate.
    optimiser = adam(model.parameters(), 1e-3)

    def update(images: Tensor, share: Tensor) -> Tensor:
        autoencoder_loss, critic_loss = model.losses(images, share)
        optimiser.zero_grad()
        autoencoder_loss.backward(inputs=[*model.encoder.parameters(), *model.decoder.parameters()], retain_graph=True)
        critic_loss.backward(inputs=list(model.critic.parameters()))
        optimiser.step()
        return autoencoder_loss.detach()

    step_on_device = graphed(update, pixels.device)
    for step in run.steps("ACAI", config.embedding_steps, model=model, optimiser=optimiser):
        rng = default_rng([config.embedding_seed, step])
        rows, share = rng.integers(len(pixels), size=64), rng.random(64, np.float32) / 2
        run.log(step_on_device(pixels[send(rows, pixels.device)] / 255, send(share, pixels.device)))


# Phase 1, colour images: DeepCluster (Caron et al. 2018), a network that learns to predict its own clusters


class DeepCluster(nn.Module):
    # Deviation: five small convolutions for 84x84 images. The original is AlexNet or VGG-16 at 224x224.
    def __init__(self, images: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((2, 32), (32, 64), (64, 128), (128, 256), (256, 256)):
            stride = 1 if inputs == outputs else 2
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.body = Layers(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(1024, 512))
        self.top = nn.Linear(512, images // 40 + 2)  # its own clusters of about 40 images, which are not the tasks'
        edges = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
        self.sobel = nn.Buffer(torch.stack([edges, edges.T])[:, None])

    def forward(self, images: Tensor) -> Tensor:
        return self.body(F.conv2d(images.mean(1, keepdim=True), self.sobel, padding=1))  # edges, so not colours


def whiten(features: Tensor) -> Tensor:
    """PCA to at most 256 dimensions of equal variance, then unit length."""
    centred = (features - features.mean(0)).double()
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    keep = min(256, max(2, len(centred) // 4))  # few images whitened in full would all be equally far apart
    return F.normalize(centred @ axes[:, -keep:] / (variances[-keep:].clamp(min=0) + 1e-12).sqrt()).float()


def recluster(model: DeepCluster, pixels: Tensor, rng: Generator) -> Tensor:
    """New clusters, and a new top layer: the old one's outputs stood for other clusters."""
    model.top.weight.data.copy_(torch.from_numpy(rng.normal(0, 0.01, model.top.weight.shape)))
    model.top.bias.data.zero_()
    return kmeans(whiten(embed(model, pixels)), model.top.out_features, int(rng.integers(2**31)))


def train_deepcluster(
    model: DeepCluster, pixels: Tensor, config: Namespace, run: Run, relabel: Callable = recluster
) -> None:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-5)
    epoch = max(20, len(pixels) // 128)
    state: dict[str, Tensor] = {}
    members: list[np.ndarray] = []
    for step in run.steps("DeepCluster", config.embedding_steps, model=model, optimiser=optimiser, state=state):
        rng = default_rng([config.embedding_seed, step])
        if step % epoch == 0:
            state["clusters"], members = relabel(model, pixels, rng), []
            optimiser.state.clear()  # the momentum was for the old labels
        members = members or groups(state["clusters"].numpy())
        drawn = rng.integers(len(members), size=128)  # every cluster equally often, or one would swallow the rest
        rows = np.array([rng.choice(members[cluster]) for cluster in drawn])
        targets = state["clusters"].numpy()[rows]
        images = random_crop(pixels[send(rows, pixels.device)] / 255, rng)
        loss = F.cross_entropy(model.top(model.train()(images).relu()), send(targets, pixels.device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        run.log(loss)


# Phase 2: clusters, and the tasks drawn from them


@torch.no_grad()
def embed(model: nn.Module, pixels: Tensor, device: torch.device | None = None) -> Tensor:
    """A model's output for every image, (N, D). Images stay bytes until they are batched."""
    model.eval()
    batches = pixels.split(1024 if (device or pixels.device).type == "cuda" else 64)
    return torch.cat([model(batch.to(device or pixels.device) / 255) for batch in batches])


def kmeans(embeddings: Tensor, clusters: int, seed: int) -> Tensor:
    """The cluster of each row. No size is imposed on a cluster: the imbalance is the paper's point."""
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    with threadpool_limits(min(2, torch.get_num_threads()), "openmp"):  # more threads add in an order that varies
        found = KMeans(clusters, n_init=1, random_state=seed).fit_predict(embeddings.cpu().numpy())
    return torch.from_numpy(np.unique(found, return_inverse=True)[1])  # duplicate images can leave one empty


class Task(NamedTuple):
    support: Tensor  # Eq. 1: (K, C, H, W) in 0..1, all of one cluster
    support_labels: Tensor  # (K,), that cluster's number
    query: Tensor  # Eq. 2: (Q, C, H, W), more of that cluster and some of the others
    query_labels: Tensor  # (Q,)


@dataclass
class Tasks:
    """The distribution p(T): one task for each cluster."""

    pixels: Tensor  # (N, C, H, W) bytes, on the device
    members: list[np.ndarray]  # the rows of each cluster
    sizes: np.ndarray  # how many of a cluster's images one task takes

    def __post_init__(self) -> None:
        counts = [len(rows) for rows in self.members]
        self.rows, self.starts = np.concatenate(self.members), np.cumsum([0, *counts])
        self.labels = np.repeat(np.arange(len(counts)), counts)

    def sample(self, rng: Generator) -> Task:
        """Two thirds of a cluster are the support. The rest, and 10 images of other clusters, are the query."""
        cluster = rng.integers(len(self.members))
        start, count = self.starts[cluster], len(self.members[cluster])
        own = start + rng.choice(count, self.sizes[cluster], replace=False)
        others = rng.choice(len(self.rows) - count, min(10, len(self.rows) - count), replace=False)
        others += count * (others >= start)  # skip over this cluster's own rows
        images = self.pixels[send(self.rows[np.concatenate([own, others])], self.pixels.device)] / 255
        mine = self.own_images(images[: len(own)], rng)
        labels = send(np.concatenate([np.full(len(mine), cluster), self.labels[others]]), images.device)
        support = max(1, 2 * len(mine) // 3)  # a cluster of one image is all support
        return Task(mine[:support], labels[:support], torch.cat([mine[support:], images[len(own) :]]), labels[support:])

    def own_images(self, images: Tensor, rng: Generator) -> Tensor:
        """However few they are. An ablation in experiments/ fills them up here."""
        return images


def task_sizes(counts: np.ndarray, *, whole: bool) -> np.ndarray:
    """A task is its `whole` cluster, or 10 to 30 of its images, more for a larger cluster (section 5.1)."""
    if whole:
        return np.minimum(counts, 200)  # a limit on a step's memory, which the paper's settings never reach
    return np.minimum(counts, np.interp(counts, [counts.min(), counts.max()], [10, 30]).round().astype(int))


# Both phases, cached


def learn_embedding(
    pixels: Tensor, args: Namespace, compute: Compute, train: Callable | None = None
) -> tuple[nn.Module, Path]:
    """Phase 1, once for each set of images, settings and version of the code. It sees no label."""
    fit: Callable = train or (train_acai if args.embedding == "acai" else train_deepcluster)
    config = Namespace(**{key: getattr(args, key) for key in ("embedding", "embedding_steps", "embedding_seed")})
    config.precision = args.precision
    code = fingerprint(fit.__code__.co_filename)
    identity = {"config": vars(config), "data": {"digest": digest(pixels)}, "code": code}
    torch.manual_seed(args.embedding_seed)
    model: nn.Module = ACAI(pixels.shape[1]) if args.embedding == "acai" else DeepCluster(len(pixels))
    model = compute.place(model).to(memory_format=torch.channels_last)
    with Run(args.cache_dir / f"{args.embedding}-{digest(identity)}", identity, compute, shared=True) as run:
        if not run.result:
            fit(model, pixels.to(compute.device), config, run)
            run.finish({}, model.state_dict())
    model.load_state_dict(read_tensors(run.folder / "checkpoint.pt"))
    return model, run.folder


def find_clusters(
    train: Images, args: Namespace, compute: Compute, learn: Callable = learn_embedding
) -> tuple[np.ndarray, dict[str, Any]]:
    """The cluster of each training image, and a report on them. The labels serve the report alone."""
    model, folder = learn(train.pixels, args, compute)

    def cluster() -> Tensor:
        say(f"k-means: {len(train.pixels):,} images into {args.clusters:,} clusters")
        embeddings = embed(model, train.pixels, compute.device)
        return kmeans(embeddings if args.embedding == "acai" else whiten(embeddings), args.clusters, args.seed)

    name = f"clusters-{args.clusters}-seed-{args.seed}"
    clusters = cached(folder / f"{name}.pt", cluster).numpy()
    if clusters.max() == 0:
        raise UserError(f"{args.dataset}: the training images are all alike, and form a single cluster")
    labels = digest(torch.from_numpy(train.labels))
    quality = cached(folder / f"{name}-labels-{labels}.pt", lambda: cluster_quality(clusters, train.labels))
    sizes = np.percentile(np.bincount(clusters), [0, 25, 50, 75, 100], method="nearest").tolist()
    report = {"count": int(clusters.max() + 1), "size_quartiles": sizes, "digest": digest(torch.from_numpy(clusters))}
    return clusters, report | quality


def make_tasks(
    train: Images, args: Namespace, compute: Compute, learn: Callable = learn_embedding
) -> tuple[Tasks, dict[str, Any]]:
    """Tasks from the clusters or, for an oracle, from the true classes (support 10, query 5 + 10)."""
    if args.oracle:
        members = train.classes()
        if len(members) < 2:
            raise UserError(f"{args.dataset}: --oracle needs a folder for each class, and two classes to train on")
        sizes, report = np.minimum([len(rows) for rows in members], 15), dict[str, Any]()
    else:
        clusters, report = find_clusters(train, args, compute, learn)
        say(describe_clusters(report))
        members, sizes = groups(clusters), task_sizes(np.bincount(clusters), whole=args.grey)
    return Tasks(train.pixels.to(compute.device), members, sizes), report


def describe_clusters(report: dict[str, Any]) -> str:
    least, lower, median, upper, most = report["size_quartiles"]
    text = f"{report['count']:,} clusters of {least} to {most} images (quartiles {lower}, {median}, {upper})"
    return text + (f"; purity {report['purity']:.1f}%, NMI {report['nmi']:.1f}%" if "purity" in report else "")


def sample_clusters(pixels: Tensor, members: list[np.ndarray]) -> list[Tensor]:
    """Twelve clusters to draw, taken at random, with up to 20 images each."""
    rng = default_rng(0)
    return [pixels[rng.permutation(members[i])[:20]] for i in rng.permutation(len(members))[:12]]


# Flags

CLUSTER_FLAGS = ("embedding", "embedding_steps", "embedding_seed", "clusters")


def dataset_name(text: str) -> str:
    """A named dataset, or one spelling for each folder. `./cub` is a folder, and `cub` the dataset."""
    return text if text in GREY_SETS + COLOUR_SETS else str(Path(text).resolve())


def add_flags(parser: flags.Parser, quick: str = "fewer steps", *, embedding: bool = True) -> None:
    add = parser.add_argument_group("data and tasks").add_argument
    add("--dataset", type=dataset_name, default="omniglot", help=f"{', '.join(GREY_SETS + COLOUR_SETS)}, or a folder")
    add("--grey", action="store_true", help="read a folder as 28x28 grey, like Omniglot (default: 84x84 colour)")
    add("--clusters", type=flags.at_least(2), help="k (paper: Omniglot 1100, else 256; small sets: images / 20)")
    add("--quick", action="store_true", help=f"a reduced budget: {quick}")
    if embedding:
        add("--embedding", choices=["acai", "deepcluster"], help="default: acai if grey (not glyphs), else deepcluster")
        add("--embedding-steps", type=flags.at_least(0), help="default: 2000 for ACAI, 3000 for DeepCluster")
        add("--embedding-seed", type=flags.at_least(0), default=0, help="not --seed, so that seeds can share it")


def load_data(args: Namespace) -> Splits:
    if args.dataset in GREY_SETS:
        flags.refuse(args, ["grey"], f"on {args.dataset}")
        args.grey = True
    return load_images(args.dataset, GREY if args.grey else COLOUR, args.data_dir, args.cache_dir)


def fill_embedding_flags(args: Namespace) -> None:
    # ACAI needs hundreds of steps before it beats the pixels, which is too long for the built-in glyphs.
    flags.fill(args, embedding="acai" if args.grey and args.dataset != "glyphs" else "deepcluster")
    full, quick = (2000, 1000) if args.embedding == "acai" else (3000, 200)
    flags.fill(args, embedding_steps=quick if args.quick or args.dataset == "glyphs" else full)


def fill_cluster_flags(args: Namespace, train: Images) -> None:
    fill_embedding_flags(args)
    fill_cluster_count(args, train)


def fill_cluster_count(args: Namespace, train: Images) -> None:
    """The paper's k on the full datasets. A reduced copy or a small folder gets fewer clusters."""
    images, most = len(train.pixels), 1100 if args.dataset == "omniglot" else 256
    flags.fill(args, clusters=max(2, min(most, images // (80 if args.dataset == "mini_imagenet" else 20))))
    if images < args.clusters:
        raise UserError(f"{args.dataset} has {images} training images, fewer than the {args.clusters} clusters")


def experiment(args: Namespace, script: str, learn: Callable = learn_embedding) -> dict[str, Any]:
    compute, data = choose_compute(args.device, args.precision), load_data(args)
    fill_cluster_flags(args, data.train)
    args.method = "tasks"
    with open_run(args, script, data.about, compute) as run:
        if not (result := run.result):
            clusters, report = find_clusters(data.train, args, compute, learn)
            sheet = sample_clusters(data.train.pixels, groups(clusters))
            plots.cluster_sheet(run.folder / "clusters.png", "A row for each of some clusters, taken at random", sheet)
            result = run.finish({key: report[key] for key in ("purity", "nmi") if key in report}, clusters=report)
    print(describe_clusters(result["clusters"]))
    return result


def main(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("tasks", __doc__)
    add_flags(parser)
    return experiment(parser.read(argv), __file__)


if __name__ == "__main__":
    run_command(main)
