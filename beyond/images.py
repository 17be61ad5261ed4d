"""Our recipe for FUSION's problem, on its data and with its scoring: features from no labels and no pretraining.

    python -m beyond.images --dataset omniglot [--quick]
    python -m beyond.images --dataset my_scans/ --grey      # then: python -m beyond learn few/ --encoder RUN ...

A small network first learns that two warps of an image belong together. Then, in rounds, it clusters its own features
and learns to tell every warp of an image its cluster. From FUSION it keeps the unbalanced k-means clusters.
"""

from argparse import Namespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor, nn

import fusion_tasks
import meml
from common import jitter, random_crop
from fusion_tasks import embed, kmeans
from support import flags, image_results
from support.device import Layers, choose_compute, send
from support.messages import run_command
from support.runs import Run, open_run

SIZE, BATCH, SCALE = 128, 256, 16  # features; images a step; the factor from a cosine to a logit


class OnSphere(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return SCALE * F.normalize(features)


def build_model(config: Namespace, classes: int) -> meml.Model:
    layers: list[nn.Module] = []
    for i, (inputs, outputs) in enumerate(((1 if config.grey else 3, 32), (32, 64), (64, 128), (128, 128))):
        stride = 2 if i == 0 and not config.grey else 1
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.MaxPool2d(2) if i < 3 else nn.Identity()]
        layers += [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    body = Layers(*layers, nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(9 * 128, SIZE), nn.BatchNorm1d(SIZE))
    model = meml.Model(nn.Sequential(body, OnSphere()), nn.Sequential(nn.Linear(SIZE, classes)))
    return model.to(memory_format=torch.channels_last)


def warp(images: Tensor, rng: Generator) -> Tensor:
    """Grey images as another hand would write them: turned, stretched, shifted and bent. Photos: cropped, jittered."""
    count, channels, side, _ = images.shape
    if channels == 3:
        return jitter(random_crop(images, rng), rng)
    angle = rng.uniform(-0.3, 0.3, count)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1)
    linear = turn @ (np.eye(2) + rng.uniform(-0.25, 0.25, (count, 2, 2)))
    theta = np.concatenate([linear, rng.uniform(-0.2, 0.2, (count, 2, 1))], axis=2).astype(np.float32)
    bends = send(0.08 * rng.standard_normal((count, 2, 4, 4), np.float32), images.device)
    grid = F.affine_grid(send(theta, images.device), list(images.shape), align_corners=False)
    grid = grid + F.interpolate(bends, side, mode="bilinear", align_corners=True).permute(0, 2, 3, 1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def contrastive_loss(first: Tensor, second: Tensor) -> Tensor:
    """Each of 2N views must pick out the other view of its image, by cosine at a temperature of 0.1."""
    views = F.normalize(torch.cat([first, second]))
    scores = (views @ views.T / 0.1).fill_diagonal_(-torch.inf)
    return F.cross_entropy(scores, torch.arange(len(views), device=views.device).roll(len(first)))


def cluster_loss(features: Tensor, centres: Tensor, clusters: Tensor) -> Tensor:
    return F.cross_entropy(features @ F.normalize(centres).T, clusters)


def train(model: meml.Model, pixels: Tensor, args: Namespace, run: Run) -> None:
    """Round 0 is contrastive. Each later one starts with k-means, whose centres become the classifier's rows."""
    centres, batch = model.head[0].get_parameter("weight"), min(BATCH, len(pixels))
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    per_round = max(1, args.epochs * len(pixels) // batch)
    total, state = per_round * (1 + args.rounds), dict[str, Tensor]()
    for step in run.steps("train", total, model=model, optimiser=optimiser, state=state):
        rng = default_rng([args.seed, step])
        if step and step % per_round == 0:
            features = embed(model.features, pixels)
            state["clusters"] = kmeans(features, args.clusters, args.seed + step)
            sums = torch.zeros_like(centres).index_add(0, state["clusters"].to(pixels.device), features)
            centres.data.copy_(F.normalize(sums))
            optimiser.state.pop(centres, None)
        rows = rng.choice(len(pixels), batch, replace=False)
        images = pixels[send(rows, pixels.device)] / 255
        model.train()
        if step < per_round:
            loss = contrastive_loss(*model.features(warp(images.repeat(2, 1, 1, 1), rng)).chunk(2))
        else:
            clusters = send(state["clusters"].numpy()[rows], pixels.device)
            loss = cluster_loss(model.features(warp(images, rng)), centres, clusters)
        optimiser.param_groups[0]["lr"] = 2e-3 * (1 - step / total)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        run.log(loss)


def main(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("beyond-images", __doc__)
    parser.add_argument(
        "--rounds", type=flags.at_least(0), help="of clustering, after the contrastive start (default: 12)"
    )
    parser.add_argument("--epochs", type=flags.at_least(1), help="a round (default: 4)")
    fusion_tasks.add_flags(parser, quick="three rounds of two epochs, and five draws", embedding=False)
    meml.add_test_flags(parser)
    args = parser.read(argv)
    args.method = "beyond.images"
    flags.fill(args, rounds=3 if args.quick else 12, epochs=2 if args.quick else 4)
    if not args.rounds:
        flags.refuse(args, ["clusters"], "with --rounds 0")
    compute, data = choose_compute(args.device, args.precision), fusion_tasks.load_data(args)
    fusion_tasks.fill_cluster_count(args, data.train)
    meml.fill_test_flags(args, data, optional=True)
    with open_run(args, __file__, data.about, compute) as run:
        if not run.result:
            torch.manual_seed(args.seed)
            model = compute.place(build_model(args, args.clusters))
            train(model, data.train.pixels.to(compute.device), args, run)
            meml.finish(model, data, args, run, {"classes": args.clusters, "model": model.state_dict()})
    assert run.result
    print(image_results.table(run.result))
    return run.result


if __name__ == "__main__":
    run_command(main)
