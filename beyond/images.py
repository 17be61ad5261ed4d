"""Our recipe for FUSION's problem, on its data and with its scoring: features from no labels and no pretraining.

    python -m beyond.images --dataset omniglot [--quick]
    python -m beyond.images --dataset my_scans/ --grey      # then: python -m beyond learn few/ --encoder RUN ...

A small network first learns that two warps of an image belong together. Then, in rounds, it clusters its own features
and learns to tell every warp of an image its cluster. A character that is turned or mirrored counts as another
character, which gives eight times the classes to learn from, and eight views to describe an image by.
"""

import copy
from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor, nn

import fusion_tasks
import meml
from common import Images, crop_and_turn, groups, jitter, random_crop, resample
from fusion_tasks import Tasks, embed, kmeans
from harness import flags, image_results
from harness.device import Layers, choose_compute, send
from harness.messages import UserError, run_command
from harness.runs import Run, open_run

# The settings were chosen on the validation classes.
SIZE, BATCH, SCALE = 128, 256, 16  # features a view; images a step; the factor from a cosine to a logit
ZOOMS = (1.0, 1.08, 0.96, 1.04, 1.12, 0.92, 0.88, 0.9)  # each view has its own, so that their errors differ more
INGREDIENTS = ("turns", "warps", "ward", "short-features")


def turn(images: Tensor, number: int) -> Tensor:
    """One of the eight symmetries of a square. Number 0 changes nothing."""
    return (images.flip(3) if number >= 4 else images).rot90(number % 4, (2, 3))


class Views(nn.Module):
    """An image's features: the network's answer to each turn of it, side by side."""

    def __init__(self, network: nn.Module, turns: int, length: float) -> None:
        super().__init__()
        self.network, self.turns, self.length = network, turns, length

    def forward(self, images: Tensor) -> Tensor:
        views = []
        for number, zoom in enumerate(ZOOMS[: self.turns]):
            affine = np.repeat(zoom * np.eye(2, 3)[..., None], len(images), axis=2)
            views.append(F.normalize(self.network(resample(turn(images, number), affine))))
        return self.length * F.normalize(torch.cat(views, dim=1))


def build_model(config: Namespace, classes: int) -> meml.Model:
    channels, layers = 1 if config.grey else 3, list[nn.Module]()
    for filters, pool in ((32, True), (64, True), (128, False), (128, True), (128, False)):
        layers.append(nn.Conv2d(channels, filters, 3, 2 if channels == 3 else 1, 1, bias=False))  # colour is larger
        layers += [nn.MaxPool2d(2, ceil_mode=True)] * pool + [nn.BatchNorm2d(filters), nn.ReLU(inplace=True)]
        channels = filters
    network = Layers(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * 128, SIZE), nn.BatchNorm1d(SIZE))
    turns = 8 if config.grey and "turns" not in config.without else 1  # a mirrored photo shows the same thing
    # Short features keep the softmax of `finetune` from saturating, so that a class is learnt from all of its images.
    features = Views(network, turns, SCALE if "short-features" in config.without else 2)
    model = meml.Model(features, nn.Sequential(nn.Linear(turns * SIZE, classes)))
    if config.meta_example:
        model.attention = nn.Sequential(nn.Linear(turns * SIZE, SIZE), nn.Tanh(), nn.Linear(SIZE, 1))
    return model.to(memory_format=torch.channels_last)


def warp(images: Tensor, rng: Generator, *, gentle: bool) -> Tensor:
    """Grey images as another hand would write them: tilted, stretched, shifted and bent. Photos: cropped, jittered."""
    count, channels, side, _ = images.shape
    if channels == 3:
        return jitter(random_crop(images, rng), rng)
    angle = rng.uniform(-0.3, 0.3, count)
    tilt = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1)
    linear = tilt @ (np.eye(2) + rng.uniform(-0.25, 0.25, (count, 2, 2)))
    theta = np.concatenate([linear, rng.uniform(-0.2, 0.2, (count, 2, 1))], axis=2).astype(np.float32)
    bends = send(0.08 * rng.standard_normal((count, 2, 4, 4), np.float32), images.device)
    grid = F.affine_grid(send(theta, images.device), list(images.shape), align_corners=False)
    grid = grid + F.interpolate(bends, side, mode="bilinear", align_corners=True).permute(0, 2, 3, 1)
    if gentle:  # strong warps find the clusters, but they also wipe out what tells similar characters apart
        still = F.affine_grid(torch.eye(2, 3, device=images.device)[None], [1, 1, side, side], align_corners=False)
        grid = torch.lerp(still, grid, send(rng.random((count, 1, 1, 1), np.float32), images.device))
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def memlx_augmentation(images: Tensor, rng: Generator) -> Tensor:
    """What `--without warps` has in their place. MEMLX's flips are left out, since they would undo the turns."""
    return crop_and_turn(jitter(images, rng), rng)


def contrastive_loss(first: Tensor, second: Tensor) -> Tensor:
    """Each of 2N warps must pick out the other warp of its image, by cosine at a temperature of 0.1."""
    warps = F.normalize(torch.cat([first, second]))
    scores = (warps @ warps.T / 0.1).fill_diagonal_(-torch.inf)
    return F.cross_entropy(scores, torch.arange(len(warps), device=warps.device).roll(len(first)))


def cluster_loss(features: Tensor, centres: Tensor, clusters: Tensor) -> Tensor:
    return F.cross_entropy(SCALE * F.normalize(features) @ F.normalize(centres).T, clusters)


def ward(features: Tensor, count: int) -> Tensor:
    """Merge neighbouring clusters, the cheapest merge first. For many small clusters this is purer than k-means."""
    from scipy.sparse import eye
    from sklearn.cluster import AgglomerativeClustering
    from sklearn.neighbors import kneighbors_graph

    order = default_rng(0).permutation(len(features))  # the files' order gives their classes away: never link by it
    points = features.cpu().numpy()[order]
    neighbours = kneighbors_graph(points, min(10, len(points) - 1)) + eye(len(points), k=1)  # and all in one piece
    found = AgglomerativeClustering(count, connectivity=neighbours).fit_predict(points)
    return torch.from_numpy(found[order.argsort()])


def cluster_sums(features: Tensor, clusters: Tensor, count: int) -> Tensor:
    return features.new_zeros(count, features.shape[1]).index_add_(0, clusters.to(features.device), features)


def cluster(features: Tensor, args: Namespace) -> Tensor:
    """The cluster of each image, from the main directions of its features. As in FUSION, their sizes are free."""
    reduced = F.normalize(features @ torch.linalg.eigh(features.T @ features)[1][:, -SIZE:])
    if "ward" in args.without:
        return kmeans(reduced, args.clusters, args.seed)
    clusters = ward(reduced, args.clusters)
    for _ in range(3):  # a merge is never undone, so each image may now move to the nearest centre
        centres = F.normalize(cluster_sums(reduced, clusters, args.clusters))
        clusters = torch.cat([(part @ centres.T).argmax(dim=1) for part in reduced.split(4096)]).cpu()
    return clusters


def train(views: Views, pixels: Tensor, args: Namespace, run: Run) -> None:
    """Round 0 is contrastive. Each later one starts with new clusters, and a centre for each turn of each."""
    centres = nn.Embedding(args.clusters * views.turns, SIZE, device=pixels.device)  # row = cluster * turns + turn
    optimiser = torch.optim.AdamW([*views.parameters(), centres.weight], weight_decay=0.05, fused=True)
    per_round = -(-args.epochs * len(pixels) // BATCH)
    total, state = per_round * (1 + args.rounds), dict[str, Tensor]()
    for step in run.steps("train", total, views=views, centres=centres, optimiser=optimiser, state=state):
        rng, contrastive = default_rng([args.seed, step]), step < per_round
        if step and step % per_round == 0:
            features = embed(views, pixels)
            state["clusters"] = cluster(features, args)
            sums = cluster_sums(features, state["clusters"], args.clusters)
            centres.weight.data.copy_(F.normalize(sums.view(-1, SIZE)))
            optimiser.state.pop(centres.weight, None)
        rows = rng.choice(len(pixels), min(len(pixels), BATCH // 2 if contrastive else BATCH), replace=False)
        parts = (pixels[send(rows, pixels.device)] / 255).tensor_split(views.turns)
        images = torch.cat([turn(part, number) for number, part in enumerate(parts)])
        augment = memlx_augmentation if "warps" in args.without else partial(warp, gentle=step > total / 2)
        views.train()
        if contrastive:
            loss = contrastive_loss(*views.network(augment(images.repeat(2, 1, 1, 1), rng)).chunk(2))
        else:
            turns = np.repeat(np.arange(views.turns), [len(part) for part in parts])
            targets = send(state["clusters"].numpy()[rows] * views.turns + turns, pixels.device)
            loss = cluster_loss(views.network(augment(images, rng)), centres.weight, targets)
        optimiser.param_groups[0]["lr"] = 3e-3 * min(1, 2 * (1 - step / total))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        run.log(loss)


def train_attention(model: meml.Model, pixels: Tensor, args: Namespace, run: Run) -> None:
    """For `--meta-example`: MEML's own meta-training of the attention and the head, on the finished features."""
    features = embed(model.features, pixels)
    members = groups(cluster(features, args).numpy())
    sizes = fusion_tasks.task_sizes(np.array([len(rows) for rows in members]), whole=True)
    settings = Namespace(steps=3 * args.clusters, inner_lr=1.0, outer_lr=1e-3, memlx=False, seed=args.seed)
    on_features = meml.Model(nn.Identity(), model.head, model.attention)
    tasks = Tasks(255 * features, members, sizes)  # it divides by 255, as it would pixels
    meml.meta_train(on_features, tasks, meml.meml_loss, settings, run)


def few_shot(model: meml.Model, args: Namespace, pool: meml.Pool) -> meml.Draws:
    """The usual score of unsupervised meta-learning: `prototype` from 1 and 5 images, on 40 tasks for each draw."""
    pool, scores = copy.copy(pool), dict[str, list[float]]()
    pool.seed = [args.seed, 3]  # the same features, and draws of its own
    for draw in range(args.test_draws if len(pool.members) >= 20 and pool.size == 20 else 0):
        learn, test = pool.draw(range(40 * draw, 40 * (draw + 1)), 20)
        for shots in (1, 5):
            accuracy = meml.prototype(model.attention, learn[:, :, :shots], test, [20]).mean().item()
            scores.setdefault(f"{shots}-shot@20", []).append(round(accuracy, 2))
    return scores


def main(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("beyond-images", __doc__)
    add = parser.add_argument
    add("--rounds", type=flags.at_least(0), help="of clustering, after the contrastive one (default: 5)")
    add("--epochs", type=flags.at_least(1), help="a round (default: 4)")
    add("--train-size", type=flags.at_least(8), help="train on this many images, taken at random (default: all)")
    add("--without", choices=INGREDIENTS, nargs="+", default=[], metavar="NAME", help=", ".join(INGREDIENTS))
    add("--meta-example", action="store_true", help="then learn MEML's attention, and pool each prototype with it")
    fusion_tasks.add_flags(parser, quick="one round, two epochs a round, and five draws", embedding=False)
    meml.add_test_flags(parser)
    args = parser.read(argv)
    args.method = "beyond.images"
    flags.fill(args, rounds=1 if args.quick else 5, epochs=2 if args.quick else 4)
    compute, data = choose_compute(args.device, args.precision), fusion_tasks.load_data(args)
    if args.train_size:
        if args.train_size > (count := len(data.train.pixels)):
            raise UserError(f"--train-size is more than the {count:,} training images of {args.dataset}")
        rows = default_rng(args.seed).permutation(count)[: args.train_size]
        data.train = Images(data.train.pixels[rows], data.train.labels[rows])
    if not args.rounds and not args.meta_example:
        flags.refuse(args, ["clusters", *["without"] * ("ward" in args.without)], "when nothing is clustered")
    if not args.grey and "turns" in args.without:
        flags.refuse(args, ["without"], "on the turns of colour images, which have none")
    fusion_tasks.fill_cluster_count(args, data.train)
    meml.fill_test_flags(args, data, optional=True)
    with open_run(args, __file__, data.about, compute) as run:
        if not run.result:
            torch.manual_seed(args.seed)
            model, pixels = compute.place(build_model(args, args.clusters)), data.train.pixels.to(compute.device)
            assert isinstance(model.features, Views)
            train(model.features, pixels, args, run)
            if args.meta_example:
                train_attention(model, pixels, args, run)
            checkpoint = {"classes": args.clusters, "model": model.state_dict()}
            meml.finish(model, data, args, run, checkpoint, partial(few_shot, model, args))
    assert run.result
    print(image_results.table(run.result))
    return run.result


if __name__ == "__main__":
    run_command(main)
