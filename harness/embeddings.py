"""Embeddings and clusters, which runs share through the cache, and what a run says about them."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.random import default_rng
from torch import Tensor, nn

from harness import plots
from harness.device import embed
from harness.files import cached, digest, read_tensors
from harness.fingerprint import code_digest
from harness.messages import UserError, say
from harness.runs import Record, Run, complete

if TYPE_CHECKING:
    from fusion_tasks import TaskSettings


class Embedding(NamedTuple):
    network: nn.Module
    train: Callable[..., None]  # (network, pixels, steps, seed, run)
    cluster: Callable[[Tensor, int, int], Tensor]  # (embeddings, count, seed)

    def train_once(self, pixels: Tensor, settings: TaskSettings, run: Run) -> Path:
        """Train the network, unless its own code has done so before on these images and settings.

        Returns the folder in the cache that holds it.
        """
        steps = settings.embedding_steps
        seed = settings.embedding_seed
        config = {"layers": digest(repr(self.network)), "steps": steps, "seed": seed}
        identity = {
            "config": config | {"precision": settings.precision},
            "data": {"digest": digest(pixels)},
            "code": {"embedding": code_digest(type(self.network), self.train)},
        }
        folder = settings.cache_dir / f"{settings.embedding}-{digest(identity)}"
        run.accelerate(self.network)

        def train(shared: Run) -> Record:
            self.train(self.network, pixels.to(run.device), steps, seed, shared)
            return shared.finish({}, self.network.state_dict())

        complete(Run(run.compute, folder), identity, train, shared=True)
        self.network.load_state_dict(read_tensors(folder / "checkpoint.pt"))
        return folder

    def train_and_cluster(
        self, pixels: Tensor, count: int, settings: TaskSettings, run: Run
    ) -> np.ndarray:
        """The cluster of each image, numbered without gaps: duplicates can leave one empty."""

        def cluster() -> Tensor:
            say(f"Putting {len(pixels):,} images into {count:,} clusters")
            return self.cluster(embed(self.network, pixels, run.device), count, settings.seed)

        folder = self.train_once(pixels, settings, run)
        name = f"clusters-{count}-seed-{settings.seed}-{code_digest(self.cluster)}.pt"
        _, clusters = np.unique(cached(folder / name, cluster).numpy(), return_inverse=True)
        if clusters.max() == 0:
            raise UserError(f"{settings.dataset}: its images are all alike, and form one cluster")
        return clusters


def report_clusters(clusters: np.ndarray, quality: dict[str, float], run: Run) -> None:
    """Say what the clusters are like, and note that in the run's result."""
    quartiles = np.percentile(np.bincount(clusters), [0, 25, 50, 75, 100], method="nearest")
    name = digest(torch.from_numpy(clusters))
    report = {"count": int(clusters.max() + 1), "size_quartiles": quartiles.tolist()}
    run.pin("clusters", name)
    run.notes["clusters"] = report | {"digest": name} | quality
    say(describe_clusters(run.notes["clusters"]))


def describe_clusters(report: dict[str, Any]) -> str:
    least, lower, median, upper, most = report["size_quartiles"]
    text = f"{report['count']:,} clusters of {least} to {most} images"
    text += f" (quartiles {lower}, {median}, {upper})"
    if "purity" in report:
        text += f"; purity {report['purity']:.1f}%, NMI {report['nmi']:.1f}%"
    return text


def some_clusters(pixels: Tensor, members: list[np.ndarray]) -> list[Tensor]:
    """Twelve clusters to draw, taken at random, with up to 20 images each."""
    rng = default_rng(0)
    chosen = rng.permutation(len(members))[:12]
    return [pixels[rng.permutation(members[cluster])[:20]] for cluster in chosen]


def finish_cluster_run(run: Run, pixels: Tensor, members: list[np.ndarray]) -> Record:
    title = "Each row is one cluster, taken at random"
    plots.cluster_sheet(run.folder / "clusters.png", title, some_clusters(pixels, members))
    report = run.notes["clusters"]
    return run.finish({name: report[name] for name in ("purity", "nmi") if name in report})
