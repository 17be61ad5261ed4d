"""What the two papers claim, and what we do, each as a comparison of two cells of a table."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from experiments.class_incremental import BUFFERS
from experiments.tables.layouts import Cell, Table

LAST = (-1, -1)


class Claim(NamedTuple):
    text: str
    higher: str  # the row that is said to have the higher figure
    lower: str
    table: str
    columns: tuple[int, int] = (-4, -4)  # of the two. In a meta-test, finetune at the largest N
    controls: tuple[str, ...] = ("Untrained", "Untrained")  # the rows that those two must beat
    within: float | None = None  # the claim is instead that `higher` is ahead by less than this,
    either_way: bool = False  # and also behind by less

    def cells(self, table: Table) -> list[Cell]:
        """The two sides, then their controls. A row with one figure has it in its first column."""
        labels = [self.higher, self.lower, *self.controls]
        places = zip(labels, self.columns * 2, strict=False)
        cells = [table.rows[label][column] or table.rows[label][0] for label, column in places]
        return [cell for cell in cells if cell]


def meta_learning_claims() -> Iterator[Claim]:
    tables = {"Omniglot": "fusion-1", "Mini-ImageNet": "fusion-2", "SlimageNet64": "fusion-10"}
    for name, table in tables.items():
        claim = partial(Claim, table=table)
        yield claim(f"MEML beats OML on {name}", "MEML", "OML")
        yield claim(f"With labels too, MEML beats OML on {name}", "Oracle MEML", "Oracle OML")
        if name == "SlimageNet64":
            yield claim(f"MEML beats MEMLX on {name}", "MEML", "MEMLX")
        else:
            yield claim(f"MEMLX beats MEML on {name}", "MEMLX", "MEML")
    text = "With labels, MEMLX beats MEML on Mini-ImageNet"
    yield Claim(text, "Oracle MEMLX", "Oracle MEML", "fusion-2")
    yield Claim("MEML beats ANML on Omniglot", "MEML", "ANML", "fusion-1")
    yield Claim("OML trains for longer than MEML", "OML", "MEML", "fusion-3", (0, 0), controls=())
    yield Claim("OML needs more memory than MEML", "OML", "MEML", "fusion-3", (1, 1), controls=())
    text = "Transfer from Mini-ImageNet beats training on CIFAR-100"
    yield Claim(text, "Oracle MEML from Mini-ImageNet", "Oracle OML", "fusion-6")
    text = "Transfer from Omniglot beats training on CUB"
    controls = ("Untrained, Omniglot's network", "Untrained")
    yield Claim(text, "MEML from Omniglot", "Oracle OML", "fusion-7", controls=controls)
    for name in ("MAML", "ANIL"):
        yield Claim(f"MEML beats {name}", "MEML", name, "fusion-9", LAST)


def ablation_claims() -> Iterator[Claim]:
    yield Claim("Attention beats the mean", "MEML", "MEML, the mean", "fusion-figure-4")
    claim = partial(Claim, table="fusion-figure-4-updates")
    single = "OML, one update"
    yield claim("The meta-example beats a single image", "MEML", single)
    yield claim("One update is within 2 points of many", "OML", single, within=2, either_way=True)
    for way in ("threshold", "augment", "loss-weight"):
        text = f"Unbalanced tasks beat balancing by {way}"
        yield Claim(text, "MEML", f"Balanced by {way}", "fusion-figure-5")
    text = "Unbalanced data does no harm (under 2 points)"
    yield Claim(text, "Balanced data", "Unbalanced data", "fusion-figure-6", within=2)
    for shots in ("5 shots", "15 shots"):
        text = f"Unbalanced tasks help CACTUs, with {shots}"
        yield Claim(text, f"Unbalanced, {shots}", f"Balanced, {shots}", "fusion-5", LAST)
    for k in (64, 128, 512):
        yield Claim(f"256 clusters beat {k}", "k = 256", f"k = {k}", "fusion-figure-7")
    text = "DeepCluster's embedding beats SeLa's"
    yield Claim(text, "MEML on DeepCluster, k = 256", "MEML, k = 256", "fusion-11")


def rehearsal_claims(dataset: str, baselines: Mapping[str, Sequence[str]]) -> Iterator[Claim]:
    table = {"MNIST": "fusion-4-mnist", "CIFAR-10": "fusion-4-cifar10"}[dataset]
    for ours, names in baselines.items():
        subject = f"{ours}, tuned," if dataset == "MNIST" else ours
        for baseline, column in product(names, range(1, len(BUFFERS) + 1)):
            text = f"{subject} beats {baseline} on Sequential {dataset}"
            yield Claim(text, ours, baseline, table, (column, column), ("Plain SGD", "Plain SGD"))


def class_incremental_claims() -> Iterator[Claim]:
    yield from rehearsal_claims("MNIST", {"MEML": ["ER", "MER", "GEM", "HAL"], "MEMLX": ["ER"]})
    yield from rehearsal_claims(
        "CIFAR-10", {"MEML": ["ER", "GEM", "HAL", "iCaRL"], "MEMLX": ["ER"]}
    )
    for ours, baseline in product(["MEML", "MEMLX"], ["GEM", "MER"]):
        text = f"{baseline} takes longer than {ours}"
        yield Claim(text, baseline, ours, "fusion-figure-3", (0, 0), controls=())


def meta_aug_claims() -> Iterator[Claim]:
    """With 5 labels a class, on the mean of the orders that the budget has."""
    ours = "Meta-Aug, 5 labels"
    frozen = "Frozen, 5 labels"
    claim = partial(Claim, table="meta-aug-2", columns=LAST, controls=(frozen, frozen))
    # PSCL takes five steps in all, so `frozen` stands for "the labelled texts alone".
    yield claim("Unlabelled text helps: Meta-Aug beats `frozen`", ours, frozen, controls=())
    printed = "Meta-Aug as printed, 5 labels"
    yield claim("As printed, Meta-Aug beats `frozen`", printed, frozen, controls=())
    yield claim("The outer step helps", ours, "No outer step, 5 labels")
    yield claim("All tasks at once gain under 4 points", "SS-MTL, 5 labels", ours, within=4)
    yield claim("Every label gains under 6 points (the paper: 5.4)", "FSCL", ours, within=6)
    yield claim("Meta-Aug ends higher than PSCL", ours, "PSCL, 5 labels", controls=(frozen,))
    unaugmented = "None in either loop, 5 labels"
    yield claim("Augmentation helps", "Strong, 5 labels", unaugmented, table="meta-aug-5")
    both = "Both parts, 5 labels"
    text = "With a trained head, augmentation helps"
    yield claim(text, both, "No augmentation, 5 labels", table="meta-aug-4")
    text = "Prototypes give better pseudo-labels than the head"
    yield claim(text, both, "Pseudo-labels from the head, 5 labels", table="meta-aug-4")
    for other in ("None", "Weak"):
        text = f"Strong augmentation in the outer loop beats {other.lower()}"
        yield claim(text, "Strong, 5 labels", f"{other}, 5 labels", table="meta-aug-5")
    amounts = partial(claim, higher=ours, lower=ours, table="meta-aug-figure-2")
    yield amounts("2,000 texts a task beat 500", columns=(1, 0))
    yield amounts("10,000 texts a task beat 2,000", columns=(3, 1))
    text = "Five stored texts a class beat one"
    yield claim(text, ours, ours, table="meta-aug-figure-3", columns=(2, 0))


def our_claims() -> Iterator[Claim]:
    claim = partial(Claim, table="fusion-relu")
    for row in ("MEML", "MEML, the mean", "OML"):
        yield claim(f"Signed features beat the last ReLU: {row}", row, row, columns=(0, 1))
    for row, name in {"MEML, the mean": "the mean", "OML": "OML"}.items():
        yield claim(f"With the last ReLU in both, MEML beats {name}", "MEML", row, columns=(1, 1))
        yield claim(f"Signed MEML beats {name} with the last ReLU", "MEML", row, columns=(0, 1))
    for row in ("MEMLX", "MEML"):
        text = f"MEMLX without its flips beats {row}"
        yield Claim(text, "MEMLX, no flips", row, "fusion-figure-4")
    tuned = ["ER, tuned", "DER++, tuned"]
    yield from rehearsal_claims("MNIST", {"MEML": tuned, "MEMLX": tuned})


CLAIMS = {
    "FUSION": [*meta_learning_claims(), *ablation_claims(), *class_incremental_claims()],
    "Meta-Aug": list(meta_aug_claims()),
    "Our own": list(our_claims()),
}
