"""What the two papers claim, each as a comparison of two cells of a table."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

from experiments.class_incremental import BUFFERS
from experiments.tables import Cell, Table

UNTRAINED, FROZEN = ("Untrained", "Untrained"), ("Frozen, 5 labels", "Frozen, 5 labels")
LAST = (-1, -1)


class Claim(NamedTuple):
    text: str
    table: str
    higher: str  # the row that is said to have the higher figure
    lower: str
    controls: tuple[str, ...] = UNTRAINED  # the rows that those two must beat. None for a time, or against a control
    columns: tuple[int, int] = (-4, -4)  # of the two. In a meta-test's table this is `finetune` at the most classes
    within: float | None = None  # the claim is instead that `higher` is ahead by less than this,
    either_way: bool = False  # and also behind by less

    def cells(self, table: Table) -> list[Cell]:
        """The two sides, and then their controls. A row with a single figure has it in its first column."""
        places = zip((self.higher, self.lower, *self.controls), self.columns * 2, strict=False)
        return [cell for row, column in places if (cell := table.rows[row][column] or table.rows[row][0])]


def meta_learning_claims() -> Iterator[Claim]:
    for name, table in {"Omniglot": "fusion-1", "Mini-ImageNet": "fusion-2", "SlimageNet64": "fusion-10"}.items():
        yield Claim(f"MEML beats OML on {name}", table, "MEML", "OML")
        yield Claim(f"With labels too, MEML beats OML on {name}", table, "Oracle MEML", "Oracle OML")
        better, worse = ("MEML", "MEMLX") if name == "SlimageNet64" else ("MEMLX", "MEML")
        yield Claim(f"{better} beats {worse} on {name}", table, better, worse)
    yield Claim("With labels, MEMLX beats MEML on Mini-ImageNet", "fusion-2", "Oracle MEMLX", "Oracle MEML")
    yield Claim("MEML beats ANML on Omniglot", "fusion-1", "MEML", "ANML")
    yield Claim("OML trains for longer than MEML", "fusion-3", "OML", "MEML", (), (0, 0))
    yield Claim("OML needs more memory than MEML", "fusion-3", "OML", "MEML", (), (1, 1))
    oracle = "Oracle MEML from Mini-ImageNet"
    yield Claim("Transfer from Mini-ImageNet beats training on CIFAR-100", "fusion-6", oracle, "Oracle OML")
    controls = ("Untrained, Omniglot's network", "Untrained")
    yield Claim(
        "Transfer from Omniglot beats training on CUB", "fusion-7", "MEML from Omniglot", "Oracle OML", controls
    )
    for name in ("MAML", "ANIL"):
        yield Claim(f"MEML beats {name}", "fusion-9", "MEML", name, columns=LAST)


def ablation_claims() -> Iterator[Claim]:
    updates, single = "fusion-figure-4", "OML, one update"
    yield Claim("Attention beats the mean", updates, "MEML", "MEML, the mean")
    yield Claim("The meta-example beats a single image", updates, "MEML", single)
    yield Claim("One update is like many (within 2 points)", updates, "OML", single, within=2, either_way=True)
    for way in ("threshold", "augment", "loss-weight"):
        yield Claim(f"Unbalanced tasks beat balancing by {way}", "fusion-figure-5", "MEML", f"Balanced by {way}")
    data = "Balanced data", "Unbalanced data"
    yield Claim("Unbalanced data does no harm (under 2 points)", "fusion-figure-6", *data, within=2)
    for shots in (5, 15):
        rows = f"Unbalanced, {shots} shots", f"Balanced, {shots} shots"
        yield Claim(f"Unbalanced tasks help CACTUs, with {shots} shots", "fusion-5", *rows, columns=LAST)
    for k in (64, 128, 512):
        yield Claim(f"256 clusters beat {k}", "fusion-figure-7", "k = 256", f"k = {k}")
    yield Claim("DeepCluster's embedding beats SeLa's", "fusion-11", "MEML on DeepCluster, k = 256", "MEML, k = 256")


def rehearsal_claims(dataset: str, table: str, rivals: Mapping[str, tuple[str, ...]]) -> Iterator[Claim]:
    for ours, rival in ((ours, rival) for ours, names in rivals.items() for rival in names):
        for i, size in enumerate(BUFFERS, 1):
            text = f"{ours}{', tuned,' * (dataset == 'MNIST')} beats {rival} on Sequential {dataset}, buffer {size}"
            yield Claim(text, table, ours, rival, ("Plain SGD", "Plain SGD"), (i, i))


def class_incremental_claims() -> Iterator[Claim]:
    yield from rehearsal_claims("MNIST", "fusion-4-mnist", {"MEML": ("ER", "MER", "GEM", "HAL"), "MEMLX": ("ER",)})
    yield from rehearsal_claims(
        "CIFAR-10", "fusion-4-cifar10", {"MEML": ("ER", "GEM", "HAL", "iCaRL"), "MEMLX": ("ER",)}
    )
    for ours, rival in product(("MEML", "MEMLX"), ("GEM", "MER")):
        yield Claim(f"{rival} takes longer than {ours}", "fusion-figure-3", rival, ours, (), (0, 0))


def meta_aug_claims() -> Iterator[Claim]:
    """With 5 labels a class, on the mean of the orders that the budget has."""

    def claim(text: str, table: str, higher: str, lower: str) -> Claim:
        rows = [name if name == "FSCL" else f"{name}, 5 labels" for name in (higher, lower)]
        return Claim(text, f"meta-aug-{table}", rows[0], rows[1], FROZEN, LAST)

    # PSCL takes five steps in all and is below the control, so the control stands for "the labelled texts alone".
    yield claim("Unlabelled text helps: Meta-Aug beats `frozen`", "2", "Meta-Aug", "Frozen")._replace(controls=())
    yield claim("As printed, Meta-Aug beats `frozen`", "2", "Meta-Aug as printed", "Frozen")._replace(controls=())
    yield claim("All tasks at once gain under 4 points", "2", "SS-MTL", "Meta-Aug")._replace(within=4)
    yield claim("Every label gains under 6 points (the paper: 5.4)", "2", "FSCL", "Meta-Aug")._replace(within=6)
    yield claim("Meta-Aug ends higher than PSCL", "2", "Meta-Aug", "PSCL")._replace(controls=FROZEN[:1])
    yield claim("Augmentation helps", "4", "Both parts", "No augmentation")
    yield claim("Prototypes give better pseudo-labels than the head", "4", "Both parts", "Pseudo-labels from the head")
    yield claim("Strong augmentation in the outer loop beats none", "5", "Strong", "None")
    yield claim("Strong augmentation in the outer loop beats weak", "5", "Strong", "Weak")
    yield claim("10,000 texts a task beat 2,000", "figure-2", "Meta-Aug", "Meta-Aug")._replace(columns=(3, 1))
    yield claim("Five stored texts a class beat one", "figure-3", "Meta-Aug", "Meta-Aug")._replace(columns=(2, 0))


STRONGER = dict.fromkeys(("MEML", "MEMLX"), ("ER, tuned", "DER++, tuned"))
CLAIMS = {
    "FUSION": [*meta_learning_claims(), *ablation_claims(), *class_incremental_claims()],
    "Meta-Aug": list(meta_aug_claims()),
    "Our own, against rivals that are tuned as MEML is": list(rehearsal_claims("MNIST", "fusion-4-mnist", STRONGER)),
}
