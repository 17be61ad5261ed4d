"""How well `python -m beyond learn` does on streams like a user's. Its own encoders and classifier are measured.

    python -m experiments.own_files photos     # CUB's 50 test classes in five steps, from 5 photos each
    python -m experiments.own_files months     # six skewed months of DBpedia

`photos` downloads nothing: it reads class folders from cub/test or cub2010/test in the data folder.
Each stream is drawn ten times from features that are computed once. The figures are means and standard deviations.
"""

from argparse import Namespace
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor

from beyond import classifier
from beyond.features import DEFAULTS, PhotoFeatures
from common import TEST_ROWS, TRAIN_ROWS, groups
from harness import flags, text_sets
from harness.colour_sets import COPIES
from harness.device import Compute, choose_compute
from harness.encoder import Encoder, remembering
from harness.files import cached, digest
from harness.image_files import list_images
from harness.messages import UserError, progress, run_command

Data = tuple[Tensor, np.ndarray]  # features and their classes

LABELS_BY_MONTH = ((5, 5, 5, 5), (5, 5, 5, 1), (5, 5, 1), (), (5, 3, 1), ())  # for each class that the month brings
MONTH, POOL = 400, 3000  # unlabelled texts a month, and how many training rows they are drawn from


def scores(model: classifier.Classifier, features: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each example's confidence, and whether its answer is right."""
    confidence, answers = classifier.probabilities(model)(features).max(dim=1)
    return confidence.numpy(), answers.numpy() == labels


def doubt(model: classifier.Classifier, features: Tensor, labels: np.ndarray) -> dict[str, float]:
    """What --min-confidence does while some classes have not been learnt."""
    (confidence, right), known, figures = scores(model, features, labels), labels < len(model.counts), {}
    for least in (0.5, 0.8, 0.9):
        answered = confidence >= least
        figures[f"from {least}: known classes answered"] = answered[known].mean()
        figures[f"from {least}: of those, right"] = right[known & answered].mean()
        figures[f"from {least}: unseen classes left blank"] = 1 - answered[~known].mean()
    return figures


def photo_stream(data: Data, rng: Generator) -> dict[str, float]:
    features, labels = data[0], rng.permutation(data[1].max() + 1)[data[1]]
    learnt = np.stack([rng.permutation(rows)[:5] for rows in groups(labels)])
    rest, model = np.setdiff1d(np.arange(len(labels)), learnt), classifier.empty(features.shape[1], texts=False)
    for step, part in enumerate(np.array_split(learnt, 5), 1):
        rows = part.flatten()
        model, _ = classifier.learn(model, features[rows], torch.from_numpy(labels[rows]), labels[rows].max() + 1)
        if step == 3:
            figures = doubt(model, features[rest], labels[rest])
    confidence, right = scores(model, features[rest], labels[rest])
    return {"accuracy": right.mean(), "calibration error": classifier.calibration_error(confidence, right)} | figures


def month_stream(train: Data, test: Data, rng: Generator) -> dict[str, float]:
    """A class has labels only in its first month, and goes on coming. One with a single label is also rare."""
    order, counts = rng.permutation(train[1].max() + 1), np.concatenate(LABELS_BY_MONTH).astype(int)
    features, labels, truth = train[0], order[train[1]], order[test[1]]
    unused = [list(rng.permutation(rows)) for rows in groups(labels)]
    model, sums = classifier.empty(features.shape[1], texts=True), torch.zeros(len(counts), features.shape[1])
    for month, new in enumerate(LABELS_BY_MONTH, 1):
        old, known = len(model.counts), len(model.counts) + len(new)
        labelled = np.array([unused[k].pop() for k in range(old, known) for _ in range(counts[k])], int)
        shares = np.where(counts[:known] == 1, 0.02, 1 / (1 + rng.permutation(known)))  # Zipf's law, anew each month
        sizes = rng.multinomial(MONTH, shares / shares.sum())
        others = [unused[k].pop() for k in range(known) for _ in range(min(sizes[k], len(unused[k])))]
        given = F.pad(torch.from_numpy(labels[labelled]), (0, len(others)), value=-1)
        model, _ = classifier.learn(model, features[[*labelled, *others]], given, known)
        sums.index_add_(0, given[: len(labelled)], features[labelled])
        if month == 2:
            figures = doubt(model, test[0], truth)
    confidence, right = scores(model, test[0], truth)
    frozen = (test[0] @ F.normalize(sums).T).argmax(dim=1).numpy() == truth  # as in baselines.py
    parts = {"all": truth >= 0, "the first month's": truth < len(LABELS_BY_MONTH[0]), "rare": counts[truth] == 1}
    sides = {"accuracy": right, "frozen": frozen}
    result = {f"{side}, {name} classes": sides[side][rows].mean() for name, rows in parts.items() for side in sides}
    return result | {"calibration error": classifier.calibration_error(confidence, right)} | figures


@torch.no_grad()
def bird_features(args: Namespace, compute: Compute) -> Data:
    homes = [args.data_dir / str(name) / args.split.replace("validation", "val") for name in COPIES["cub"][2:]]
    paths = list_images(next((home for home in homes if home.is_dir()), homes[0]))

    def encode() -> Tensor:
        features = PhotoFeatures(DEFAULTS["photos"], compute)
        return torch.cat([features(paths[i : i + 16]).cpu() for i in progress(range(0, len(paths), 16))])

    name = digest(DEFAULTS["photos"], compute.bf16, [(path.resolve(), path.stat().st_mtime_ns) for path in paths])
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return cached(args.cache_dir / f"photos-{name}.pt", encode), labels


def dbpedia_features(args: Namespace, compute: Compute) -> list[Data]:
    """Training rows, and the rows to score: the test set or, for validation, a sixth of those training rows."""
    rows = text_sets.sample("dbpedia", "train", TRAIN_ROWS, args.data_dir, args.cache_dir)[0]
    train = sorted(rows, key=lambda row: digest(row[0]))[:POOL]
    if args.split == "test":
        parts = [train, text_sets.sample("dbpedia", "test", TEST_ROWS, args.data_dir, args.cache_dir)[0]]
    else:
        parts = [train[POOL // 6 :], train[: POOL // 6]]
    encode = remembering(Encoder(DEFAULTS["texts"], 128, compute), args.cache_dir)
    return [(encode([text for text, _ in part]), np.array([label for _, label in part])) for part in parts]


def main(argv: list[str]) -> None:
    parser = flags.Parser("own-files", __doc__)
    parser.add_argument("stream", choices=["photos", "months"])
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    args = parser.read(argv)
    flags.refuse(args, ["out", "accept_new_code"], "here: no run folder is made")
    compute, rngs = choose_compute(args.device, args.precision), default_rng(args.seed).spawn(10)
    if args.stream == "photos":
        photos = bird_features(args, compute)
        if len(members := groups(photos[1])) < 5 or min(map(len, members)) <= 5:
            raise UserError(f"CUB's {args.split} folder should hold five classes or more, each of over five photos")
        draws = [photo_stream(photos, rng) for rng in rngs]
    else:
        train, test = dbpedia_features(args, compute)
        draws = [month_stream(train, test, rng) for rng in rngs]
    figures = defaultdict(list)
    for name, value in (item for draw in draws for item in draw.items()):
        figures[name].append(100 * value)
    for name, values in figures.items():
        print(f"{name:<42} {np.mean(values):5.1f} +-{np.std(values, ddof=1):.1f}")


if __name__ == "__main__":
    run_command(main)
