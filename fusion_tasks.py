"""Phases 1 and 2 of FUSION: unlabelled images -> embeddings -> clusters -> unbalanced tasks.

Bertugli, Vincenzi, Calderara and Passerini, "Generalising via Meta-Examples for Continual
Learning in the Wild", section 3. A network learns, with no label, to give similar images similar
vectors. Those are clustered, and each cluster stands in for a class.

meml.py calls this by itself. Run it alone to look at the clusters first:

    python fusion_tasks.py --dataset omniglot
    python fusion_tasks.py --dataset my_photos/ --clusters 50
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor, nn
lazy from scipy.sparse import eye
lazy from sklearn.cluster import AgglomerativeClustering, KMeans
lazy from sklearn.neighbors import kneighbors_graph
lazy from threadpoolctl import threadpool_limits

import common
import harness
from common import Images, Splits, groups
from harness import Record, Run, UserError, flag, to_device

# Settings


@dataclass(frozen=True)
class TaskSettings(harness.RunSettings):
    """Data and tasks. The defaults are for Omniglot."""

    method: str = "tasks"
    dataset: str = flag("omniglot", harness.DATASET_HELP, parse=harness.dataset_name)
    grey: bool = flag(False, "read a folder as 28x28 grey, like Omniglot, not as 84x84 colour")
    quick: bool = flag(False, "a reduced budget, which takes minutes on a CPU")
    embedding: Literal["acai", "deepcluster", "contrastive"] = flag("acai", "phase 1's network")
    embedding_steps: int = flag(2000, "to train it for", least=0)
    embedding_seed: int = flag(0, "not --seed, so that all seeds share one embedding", least=0)
    clusters: int | None = flag(None, "k (default: 1100 on Omniglot, else up to 256)", least=2)


STEPS = {"acai": 2000, "deepcluster": 3000, "contrastive": 2000}
QUICK_STEPS = {"acai": 1000, "deepcluster": 200, "contrastive": 350}


# Phase 1 for grey images: ACAI (Berthelot et al. 2019). An autoencoder learns to rebuild images,
# and also to decode a mix of two codes so well that a critic cannot tell how they were mixed.


def acai_conv(inputs: int, outputs: int, kernel: int = 3) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, padding="same")
    nn.init.normal_(conv.weight, std=(1.04 * inputs * kernel**2) ** -0.5)  # 1.04 = 1 + slope^2
    nn.init.zeros_(conv.get_parameter("bias"))
    return conv


def acai_scales(widths: tuple[int, ...], resize: nn.Module) -> list[nn.Module]:
    """Two convolutions and a change of size, from each width to the next."""
    leaky = nn.LeakyReLU(0.2, inplace=True)
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [acai_conv(inputs, outputs), leaky, acai_conv(outputs, outputs), leaky, resize]
    return layers


def acai_encoder(channels: int) -> nn.Sequential:
    """(N, C, 32, 32) to (N, 16, 4, 4)."""
    scales = acai_scales((16, 16, 32, 64), nn.AvgPool2d(2))
    first = acai_conv(channels, 16, kernel=1)
    return nn.Sequential(first, *scales, acai_conv(64, 128), nn.LeakyReLU(0.2), acai_conv(128, 16))


def acai_decoder(channels: int) -> nn.Sequential:
    scales = acai_scales((16, 64, 32, 16), nn.Upsample(scale_factor=2))
    return nn.Sequential(*scales, acai_conv(16, 16), nn.LeakyReLU(0.2), acai_conv(16, channels))


class ACAI(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.encoder = acai_encoder(channels)
        self.decoder = acai_decoder(channels)
        self.critic = acai_encoder(channels)

    def prepare(self, images: Tensor) -> Tensor:
        """To 32x32 in -1..1: small images are padded, and large ones shrunk."""
        margin = (32 - images.shape[-1]) // 2
        if margin < 0:
            return 2 * F.adaptive_avg_pool2d(images, 32) - 1
        return 2 * F.pad(images, [margin] * 4, "replicate") - 1

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(self.prepare(images)).flatten(1)

    def losses(self, images: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """The autoencoder's and the critic's. Each code is mixed with another, at `share` (N,)."""
        x = self.prepare(images)
        code = self.encoder(x)
        rebuilt = self.decoder(code)
        mixed = self.decoder(torch.lerp(code.flip(0), code, share.view(-1, 1, 1, 1)))
        guessed_share = self.critic(mixed).mean((1, 2, 3))
        unmixed = torch.lerp(rebuilt, x, 0.2).detach()  # the critic should answer 0 to these
        guess_for_unmixed = self.critic(unmixed).mean((1, 2, 3))
        autoencoder_loss = F.mse_loss(rebuilt, x) + 0.5 * guessed_share.square().mean()
        critic_loss = F.mse_loss(guessed_share, share) + guess_for_unmixed.square().mean()
        return autoencoder_loss, critic_loss


def train_acai(model: ACAI, pixels: Tensor, steps: int, seed: int, run: Run) -> None:
    # Deviation: ACAI takes 262,144 steps at 1e-4, a day on a CPU. We take few, at a higher rate.
    optimiser = harness.adam(model.parameters(), 1e-3)
    autoencoder = [*model.encoder.parameters(), *model.decoder.parameters()]

    @harness.graphed  # only a speed-up, on a GPU
    def update(images: Tensor, share: Tensor) -> Tensor:
        autoencoder_loss, critic_loss = model.losses(images, share)
        optimiser.zero_grad()
        autoencoder_loss.backward(inputs=autoencoder, retain_graph=True)
        critic_loss.backward(inputs=list(model.critic.parameters()))
        optimiser.step()
        return autoencoder_loss.detach()

    for step in run.resumable("ACAI", steps, model=model, optimiser=optimiser):
        rng = default_rng([seed, step])
        images = batch_of(pixels, rng.integers(len(pixels), size=64))
        share = to_device(rng.random(64, np.float32) / 2, pixels.device)
        run.log(update(images, share))


# Phase 1 for colour images: DeepCluster (Caron et al. 2018). A network clusters its own features,
# learns to predict those clusters, and repeats.


class DeepCluster(nn.Module):
    # Deviation: five small convolutions at 84x84. The original is AlexNet or VGG-16 at 224x224.
    def __init__(self, image_count: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise((2, 32, 64, 128, 256, 256)):
            stride = 1 if inputs == outputs else 2
            conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU()]
        layers += [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(1024, 512)]
        self.body = nn.Sequential(*layers)
        self.top = nn.Linear(512, image_count // 40 + 2)  # its own clusters, of about 40 images
        sobel = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
        self.sobel = nn.Buffer(torch.stack([sobel, sobel.T])[:, None])

    def forward(self, images: Tensor) -> Tensor:
        grey = images.mean(dim=1, keepdim=True)
        edges = F.conv2d(grey, self.sobel, padding=1)  # so that it cannot cluster by colour
        return self.body(edges)


def relabel(model: DeepCluster, pixels: Tensor, rng: Generator) -> Tensor:
    """New clusters, and a new top layer: the old one's outputs stood for other clusters."""
    model.top.weight.data.copy_(torch.from_numpy(rng.normal(0, 0.01, model.top.weight.shape)))
    model.top.bias.data.zero_()
    seed = int(rng.integers(2**31))
    return whitened_kmeans(harness.embed(model, pixels), model.top.out_features, seed)


def train_deepcluster(
    model: DeepCluster, pixels: Tensor, steps: int, seed: int, run: Run, relabel: Callable = relabel
) -> None:
    """experiments/sela.py passes another `relabel`."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-5)
    epoch = max(20, len(pixels) // 128)  # in steps
    clusters = torch.zeros(len(pixels), dtype=torch.long)
    state = {"model": model, "optimiser": optimiser, "clusters": clusters}
    for step in run.resumable("DeepCluster", steps, **state):
        rng = default_rng([seed, step])
        if step % epoch == 0:
            clusters[:] = relabel(model, pixels, rng)
            optimiser.state.clear()  # the momentum was for the old labels
        members = groups(clusters.numpy())
        drawn = rng.integers(len(members), size=128)  # equally often, or one swallows the rest
        rows = np.array([rng.choice(members[cluster]) for cluster in drawn])
        images = common.random_crop(batch_of(pixels, rows), rng)
        model.train()  # embedding the images left it in evaluation mode
        logits = model.top(model(images).relu())
        loss = F.cross_entropy(logits, to_device(clusters.numpy()[rows], pixels.device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        run.log(loss)


# Phase 2: clusters. Each function gives the cluster (N,) of each embedding (N, D). No size is
# imposed on a cluster: the imbalance is the paper's point.


def kmeans(embeddings: Tensor, count: int, seed: int) -> Tensor:
    model = KMeans(count, n_init=1, random_state=seed)  # first: its library must load to be limited
    # More than two threads add their sums in an order that varies, and so would the clusters.
    with threadpool_limits(min(2, torch.get_num_threads()), "openmp"):
        found = model.fit_predict(embeddings.cpu().numpy())
    return torch.from_numpy(found).long()


def whitened_kmeans(embeddings: Tensor, count: int, seed: int) -> Tensor:
    """DeepCluster's way: first PCA to at most 256 dimensions of equal variance."""
    centred = (embeddings - embeddings.mean(dim=0)).double()
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))  # the largest last
    keep = min(256, max(2, len(centred) // 4))  # with more, few images would all be equidistant
    deviations = (variances[-keep:].clamp(min=0) + 1e-12).sqrt()
    return kmeans(F.normalize(centred @ axes[:, -keep:] / deviations).float(), count, seed)


# Phase 2: tasks


def batch_of(pixels: Tensor, rows: np.ndarray) -> Tensor:
    """Images are kept as bytes, and become floats in 0..1 only here."""
    return pixels[to_device(rows, pixels.device)] / 255


class Task(NamedTuple):
    support: Tensor  # Eq. 1: (K, C, H, W), all from one cluster
    support_labels: Tensor  # (K,), that cluster's number
    query: Tensor  # Eq. 2: (Q, C, H, W), more from that cluster and some from the others
    query_labels: Tensor  # (Q,)


class Tasks:
    """The distribution p(T), with a task for each cluster."""

    def __init__(self, pixels: Tensor, members: list[np.ndarray], sizes: np.ndarray) -> None:
        self.pixels = pixels  # (N, C, H, W) bytes
        self.members = members  # each cluster's rows of `pixels`
        self.sizes = sizes  # how many of each cluster's images a task takes
        # Every clustered image's row of `pixels`, and its cluster
        self.rows = np.concatenate(members)
        self.labels = np.repeat(np.arange(len(members)), [len(rows) for rows in members])

    def sample(self, rng: Generator) -> Task:
        """Two thirds of a cluster are the support. The rest and 10 other images are the query."""
        cluster = rng.integers(len(self.members))
        own_rows = rng.choice(self.members[cluster], self.sizes[cluster], replace=False)
        outside = np.flatnonzero(self.labels != cluster)
        others = rng.choice(outside, min(10, len(outside)), replace=False)
        own_images = self.own_images(own_rows, rng)
        images = torch.cat([own_images, batch_of(self.pixels, self.rows[others])])
        numbers = np.concatenate([np.full(len(own_images), cluster), self.labels[others]])
        labels = to_device(numbers, images.device)
        cut = max(1, 2 * len(own_images) // 3)  # a cluster of one image is all support
        return Task(images[:cut], labels[:cut], images[cut:], labels[cut:])

    def own_images(self, rows: np.ndarray, rng: Generator) -> Tensor:
        """However few they are. An ablation in experiments/ pads them with augmented copies."""
        return batch_of(self.pixels, rows)


def task_sizes(counts: np.ndarray, *, whole: bool) -> np.ndarray:
    """A task is its `whole` cluster, or 10 to 30 images, more for a larger one (section 5.1)."""
    if whole:
        return np.minimum(counts, 200)  # a limit on memory, which the paper's settings never reach
    in_proportion = np.interp(counts, [counts.min(), counts.max()], [10, 30])
    return np.minimum(counts, in_proportion.round().astype(int))


# Ours, not the paper's, so skip it on a first reading: `--embedding contrastive`. A network first
# learns that two warps of an image belong together. Then, in rounds, it clusters its features, and
# learns to give any warp of an image that image's cluster. A turned character is another character.


def turn(images: Tensor, number: int) -> Tensor:
    """One of the eight symmetries of a square. Number 0 changes nothing."""
    mirrored = images.flip(3) if number >= 4 else images
    return mirrored.rot90(number % 4, dims=(2, 3))


class Views(nn.Module):
    """128 features for each of an image's first `turns` turns, side by side.

    Their `length` makes no difference to clusters. It matters to beyond/images.py.
    """

    ZOOMS = (1.0, 1.08, 0.96, 1.04, 1.12, 0.92, 0.88, 0.9)  # so that the views differ more

    def __init__(self, channels: int, turns: int, length: float = 2) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for number, (inputs, outputs) in enumerate(pairwise((channels, 32, 64, 128, 128, 128))):
            stride = 2 if inputs == 3 else 1  # colour images are larger
            layers.append(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False))
            if number in (0, 1, 3):
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
            layers += [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        layers += [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(2048, 128), nn.BatchNorm1d(128)]
        self.network = nn.Sequential(*layers)
        self.turns = turns
        self.length = length

    def forward(self, images: Tensor) -> Tensor:
        views = []
        for number, zoom in enumerate(self.ZOOMS[: self.turns]):
            maps = np.dstack([zoom * np.eye(2, 3)] * len(images))
            views.append(F.normalize(self.network(common.resample(turn(images, number), maps))))
        return self.length * F.normalize(torch.cat(views, dim=1))


def contrastive_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Each of 2N warps must pick out the other warp of its image, by cosine."""
    warps = F.normalize(torch.cat([first, second]))
    logits = (warps @ warps.T / temperature).fill_diagonal_(-torch.inf)
    partners = torch.arange(len(warps), device=warps.device).roll(len(first))
    return F.cross_entropy(logits, partners)


def train_contrastive(
    views: Views,
    pixels: Tensor,
    steps: int,
    seed: int,
    run: Run,
    round_steps: int | None = None,
    count: int | None = None,
    cluster: Callable | None = None,
    warp: Callable = common.warp,
) -> None:
    """The last four arguments are for beyond/images.py, which measures what each part is worth."""
    photos = pixels.shape[1] == 3
    if photos:
        round_steps = round_steps or steps  # one round: their clusters are too impure to learn from
    four_epochs = max(20, 4 * len(pixels) / 256)  # in steps
    round_steps = round_steps or math.ceil(min(four_epochs, steps / 2))  # else two at least
    count = count or max(2, min(1100, len(pixels) // 20))  # its own clusters, not the tasks'
    clusters = torch.zeros(len(pixels), dtype=torch.long)
    centres = nn.Embedding(count * views.turns, 128, device=pixels.device)  # cluster * turns + turn
    parameters = [*views.parameters(), centres.weight]
    optimiser = torch.optim.AdamW(parameters, weight_decay=0.05, fused=True)
    state = {"views": views, "centres": centres, "optimiser": optimiser, "clusters": clusters}
    for step in run.resumable("contrastive", steps, **state):
        rng = default_rng([seed, step])
        first_round = step < round_steps
        if step % round_steps == 0 and not first_round:
            features = harness.embed(views, pixels)
            clusters[:] = (cluster or ward)(features, count, seed)
            by_turn = sums(features, clusters, count).view(count * views.turns, 128)
            centres.weight.data[:] = F.normalize(by_turn)
            optimiser.state.pop(centres.weight, None)  # the moments were for the old clusters
        batch_size = 128 if first_round else 256  # the first round warps each image twice
        rows = rng.choice(len(pixels), min(batch_size, len(pixels)), replace=False)
        parts = batch_of(pixels, rows).tensor_split(views.turns)  # each gets a turn of its own
        images = torch.cat([turn(part, number) for number, part in enumerate(parts)])
        gentle = step > steps / 2  # strong warps find the clusters, but blur similar characters
        views.train()
        if first_round:
            features = views.network(warp(torch.cat([images, images]), rng, gentle=gentle))
            first, second = features.chunk(2)
            loss = contrastive_loss(first, second, temperature=0.2 if photos else 0.1)
        else:
            features = views.network(warp(images, rng, gentle=gentle))
            turns = np.repeat(np.arange(views.turns), [len(part) for part in parts])
            labels = to_device(clusters.numpy()[rows] * views.turns + turns, pixels.device)
            cosines = F.normalize(features) @ F.normalize(centres.weight).T
            loss = F.cross_entropy(16 * cosines, labels)  # at a temperature of 1/16
        harness.anneal(optimiser, 3e-3, step / steps)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        run.log(loss)


def main_directions(embeddings: Tensor) -> Tensor:
    """The embeddings, projected on their 128 main directions and normalised."""
    _, axes = torch.linalg.eigh(embeddings.T @ embeddings)
    return F.normalize(embeddings @ axes[:, -128:])


def ward(embeddings: Tensor, count: int, seed: int) -> Tensor:
    """Merge neighbours, the cheapest merge first. Small clusters are purer than k-means's."""
    points = main_directions(embeddings).cpu()
    order = default_rng(seed).permutation(len(points))  # or the chain below would link classmates
    shuffled = points.numpy()[order]
    neighbours = kneighbors_graph(shuffled, min(10, len(points) - 1))
    neighbours += eye(len(points), k=1)  # a chain through all, so that the graph is in one piece
    merged = AgglomerativeClustering(count, connectivity=neighbours).fit_predict(shuffled)
    clusters = torch.from_numpy(merged[order.argsort()])
    for _ in range(3):  # a merge is never undone, so now each image may move to the nearest centre
        centres = F.normalize(sums(points, clusters, count))
        clusters = torch.cat([(part @ centres.T).argmax(dim=1) for part in points.split(4096)])
    return clusters


def sums(embeddings: Tensor, clusters: Tensor, count: int) -> Tensor:
    """The sum (count, D) of each cluster's embeddings."""
    zeros = embeddings.new_zeros(count, embeddings.shape[1])
    return zeros.index_add(0, clusters.to(embeddings.device), embeddings)


# Both phases


def build_embedding(settings: TaskSettings, pixels: Tensor) -> harness.Embedding:
    """An untrained network, the function that trains it, and the one that clusters its output."""
    torch.manual_seed(settings.embedding_seed)
    channels = pixels.shape[1]
    if settings.embedding == "acai":
        return harness.Embedding(ACAI(channels), train_acai, kmeans)
    if settings.embedding == "contrastive":
        turns = 8 if channels == 1 else 1  # a mirrored photo still shows the same thing
        return harness.Embedding(Views(channels, turns), train_contrastive, ward)
    return harness.Embedding(DeepCluster(len(pixels)), train_deepcluster, whitened_kmeans)


def cluster_count(settings: TaskSettings, images: int) -> int:
    """The paper's k on the full datasets. A reduced copy or a small folder gets fewer clusters."""
    most = 1100 if settings.dataset == "omniglot" else 256
    images_each = 80 if settings.dataset == "mini_imagenet" else 20  # at least, on average
    count = settings.clusters or max(2, min(most, images // images_each))
    if images < count:
        raise UserError(f"{settings.dataset} has {images} images, fewer than the {count} clusters")
    return count


def find_clusters(
    train: Images, settings: TaskSettings, run: Run, build: Callable = build_embedding
) -> np.ndarray:
    """The cluster of each training image. Its label is read only to report the clusters' purity."""
    embedding = build(settings, train.pixels)
    count = cluster_count(settings, len(train.pixels))
    # This calls the embedding's two functions, unless the cache already has their results.
    clusters = embedding.train_and_cluster(train.pixels, count, settings, run)
    harness.report_clusters(clusters, common.cluster_quality(clusters, train.labels), run)
    return clusters


def make_tasks(
    train: Images,
    settings: TaskSettings,
    run: Run,
    oracle: bool = False,
    build: Callable = build_embedding,
) -> Tasks:
    """Tasks from the clusters or, for an oracle, from 15 images of each true class."""
    if oracle:
        members = train.classes()
        if len(members) < 2:
            raise UserError(f"{settings.dataset}: --oracle needs two class folders to train on")
        sizes = np.minimum([len(rows) for rows in members], 15)
    else:
        members = groups(find_clusters(train, settings, run, build))
        counts = np.array([len(rows) for rows in members])
        sizes = task_sizes(counts, whole=settings.grey)  # as the paper does on Omniglot
    return Tasks(train.pixels.to(run.device), members, sizes)


# The command


def presets(given: TaskSettings, *, clustered: bool = True) -> dict[str, Any]:
    """The defaults that the dataset and --quick change. The user's flags still come last."""
    if not clustered:
        unused = ["embedding", "embedding_steps", "embedding_seed", "clusters"]
        harness.refuse(given, unused, "in a run that makes no clusters")
    always_grey = given.dataset in ("omniglot", "glyphs")
    if always_grey:
        harness.refuse(given, ["grey"], f"on {given.dataset}")
    grey = always_grey or given.grey
    glyphs = given.dataset == "glyphs"  # the demo's, too short for ACAI to beat the raw pixels
    usual = "acai" if grey and not glyphs else "deepcluster"
    # `typed` has the names of the flags that were on the command line.
    embedding = given.embedding if "embedding" in given.typed else usual
    steps = QUICK_STEPS if given.quick or glyphs else STEPS
    return {"grey": grey, "embedding": embedding, "embedding_steps": steps[embedding]}


def load_data(settings: TaskSettings) -> Splits:
    return common.load_images(
        settings.dataset,
        grey=settings.grey,
        data_dir=settings.data_dir,
        cache_dir=settings.cache_dir,
    )


def show_clusters(settings: TaskSettings, script: str, build: Callable = build_embedding) -> Record:
    """Find the clusters in a run folder, draw some of them there, and print their quality."""
    data = load_data(settings)

    def experiment(run: Run) -> Record:
        members = groups(find_clusters(data.train, settings, run, build))
        return harness.finish_cluster_run(run, data.train.pixels, members)

    result = harness.run_once(settings, data.about, script, experiment)
    print(harness.describe_clusters(result["clusters"]))
    return result


def main(argv: list[str]) -> Record:
    return show_clusters(harness.read_flags(TaskSettings, argv, __doc__, presets), __file__)


if __name__ == "__main__":
    harness.run_command(main)
