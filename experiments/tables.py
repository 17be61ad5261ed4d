"""The tables and figures: which runs each cell is made of, how, and what the paper printed there."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import mean
from typing import Any, NamedTuple

from common import ORDERS, forgetting
from experiments import grid
from experiments.class_incremental import BUFFERS, METHODS, NO_BUFFER
from harness import published

Record = dict[str, Any]  # a result.json


class Cell(NamedTuple):
    runs: tuple[str, ...]
    read: Callable[
        ..., float | list[float] | None
    ]  # takes a record of each run, all of one seed. A list is one for each draw
    paper: float | None = None


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: dict[str, list[Cell | None]]
    picture: str = ""  # "scatter", "attention", or what the x axis of some curves shows
    xs: Sequence[int] = ()  # of the curves, which are the first columns
    note: str = ""

    def runs(self) -> list[str]:
        return list(dict.fromkeys(run for row in self.rows.values() for cell in row if cell for run in cell.runs))


def score(metric: str, *records: Record) -> float:
    return mean(record["metrics"][metric] for record in records)


def gain(metric: str, record: Record, control: Record) -> list[float]:
    return [ours - theirs for ours, theirs in zip(record["draws"][metric], control["draws"][metric], strict=True)]


accuracy = partial(score, "accuracy")

# FUSION

NAMES = {"oml": "OML", "anml": "ANML", "meml": "MEML", "memlx": "MEMLX", "maml": "MAML", "anil": "ANIL"}
NAMES |= {"er": "ER", "derpp": "DER++", "mer": "MER", "gem": "GEM", "hal": "HAL", "icarl": "iCaRL"}
NAMES |= {"lwf": "LwF", "ewc": "EWC", "si": "SI", "sgd": "Plain SGD", "joint": "Joint training"}


def ways_of(run: str, dataset: str, budget: str) -> list[int]:
    return [int(n) for n in grid.options(run, budget).get("ways", published.WAYS[dataset])]


def meta_test_table(title: str, dataset: str, runs: dict[str, str], budget: str, *, figure: bool = False) -> Table:
    """`finetune` at every N. At the largest also `prototype`, and the gain of both over the untrained network."""
    control = f"{dataset}-untrained"
    ways, rows = ways_of(control, dataset, budget), dict[str, list[Cell | None]]()
    last = [f"finetune@{ways[-1]}", f"prototype@{ways[-1]}"]
    for label, run in (runs | {"Untrained": control}).items():
        paper = dict(zip(published.WAYS[dataset], published.FUSION.get(run, ()), strict=False))
        rows[label] = [Cell((run,), partial(score, f"finetune@{n}"), paper.get(n)) for n in ways]
        rows[label].append(Cell((run,), partial(score, last[1])))
        own = "cub-grey-untrained" if run.endswith("-to-cub") else control
        rows[label] += [None if "untrained" in run else Cell((run, own), partial(gain, metric)) for metric in last]
    columns = [*(f"finetune@{n}" for n in ways), last[1], *(f"gain, {metric}" for metric in last)]
    return Table(title, columns, rows, "classes learnt" if figure else "", ways)


def with_oracles(dataset: str, *methods: str) -> dict[str, str]:
    oracles = {f"Oracle {NAMES[name]}": f"{dataset}-oracle-{name}" for name in methods}
    return oracles | {NAMES[name]: f"{dataset}-{name}" for name in methods}


def transfer(source: str, title: str, target: str) -> dict[str, str]:
    return {
        "Oracle OML": f"{target}-oracle-oml",
        f"Oracle MEML from {title}": f"{source}-oracle-meml-to-{target}",
        f"MEML from {title}": f"{source}-meml-to-{target}",
    }


def cost_table() -> Table:
    def minutes(record: Record) -> float | None:
        return None if "earlier_environments" in record else record["seconds"]["meta-train"] / 60

    readers = (minutes, lambda record: record.get("megabytes", {}).get("meta-train"))
    rows: dict[str, list[Cell | None]] = {}
    for name in ("oml", "meml", "memlx"):
        runs = (f"omniglot-{name}", f"mini_imagenet-{name}")
        pairs = (zip(readers, published.FUSION_3[run], strict=True) for run in runs)
        rows[NAMES[name]] = [Cell((run,), *pair) for run, both in zip(runs, pairs, strict=True) for pair in both]
    columns = [f"{dataset}, {unit}" for dataset in ("Omniglot", "Mini-ImageNet") for unit in ("minutes", "peak MB")]
    note = (
        "The paper's figures are a GPU's. On a CPU our memory is the whole process's, most of which is libraries. "
        "A run that changed machines or threads on the way has no time."
    )
    return Table("FUSION's Table 3: the cost of meta-training", columns, rows, note=note)


def class_incremental_table(title: str, dataset: str) -> Table:
    rows: dict[str, list[Cell | None]] = {}
    for method in reversed(METHODS):
        paper = published.TABLE_4.get((dataset, method), {})
        if method in NO_BUFFER:
            rows[NAMES[method]] = [Cell((f"{dataset}-{method}",), accuracy, paper.get(None)), None, None, None]
        for label, stem, figures in (
            (NAMES[method], method, paper),
            (f"{NAMES[method]}, tuned", f"{method}-tuned", {}),
        ):
            if f"{dataset}-{stem}-200" in grid.RUNS:
                rows[label] = [None, *(Cell((f"{dataset}-{stem}-{n}",), accuracy, figures.get(n)) for n in BUFFERS)]
    note = "The paper has no DER++: those brackets are from Buzzega et al. 2020."
    return Table(f"FUSION's Table 4: {title}", ["no buffer", *(f"buffer {n}" for n in BUFFERS)], rows, note=note)


def time_figure() -> Table:
    def seconds(record: Record) -> float:
        return sum(record["seconds"].values())

    runs = {NAMES[name]: (f"mnist-{name}-500",) for name in ("hal", "gem", "mer", "er", "derpp", "meml", "memlx")}
    rows: dict[str, list[Cell | None]] = {
        label: [Cell(run, seconds), Cell(run, accuracy)] for label, run in runs.items()
    }
    title = "FUSION's Figure 3: time against accuracy on Sequential MNIST, buffer 500"
    return Table(title, ["seconds", "accuracy"], rows, "scatter")


def few_shot_table(title: str, runs: dict[str, tuple[str, str, int]]) -> Table:
    """`runs` has each row's run, and the method and the training shots that the paper files it under."""
    metrics = [f"{ways}-way {shots}-shot" for ways in (5, 20) for shots in (1, 5)]
    rows: dict[str, list[Cell | None]] = {}
    for label, (run, method, shots) in (runs | {"Untrained": ("few-shot-untrained", "", 0)}).items():
        paper = published.FEW_SHOT.get((method, shots), [None] * 4)
        rows[label] = [
            Cell((run,), partial(score, metric), value) for metric, value in zip(metrics, paper, strict=True)
        ]
    return Table(title, metrics, rows)


def attention_figure(title: str, run: str) -> Table:
    cells: list[Cell | None] = [Cell((run,), lambda r, key=key: r["clusters"][key]) for key in ("purity", "nmi")]
    return Table(title, ["purity of the clusters", "NMI"], {"MEML": cells}, "attention")


def fusion_tables(budget: str) -> dict[str, Table]:
    table, figure = partial(meta_test_table, budget=budget), partial(meta_test_table, budget=budget, figure=True)
    ours = {"MEML": "omniglot-meml", "MEMLX": "omniglot-memlx"}
    updates = {"OML": "omniglot-oml", "OML, one update": "omniglot-oml-single", "MEML, the mean": "omniglot-mean"}
    balanced = {f"Balanced by {name}": f"omniglot-{name}" for name in ("threshold", "augment", "loss-weight")}
    data = {f"{name.title()} data": f"omniglot-{name}-data" for name in ("balanced", "unbalanced")}
    usual = int(grid.options("mini_imagenet-meml", budget)["clusters"][0])  # that run is Table 2's
    clusters = {f"k = {k}": f"mini_imagenet-{'meml' if k == usual else k}" for k in grid.CLUSTERS}
    cactus = {
        f"{kind.title()}, {shots} shots": (f"cactus-{kind}-{shots}", f"cactus-{kind}", shots)
        for shots in (5, 15)
        for kind in ("balanced", "unbalanced")
    }
    few_shot = {NAMES[name]: (f"few-shot-{name}", name, 5) for name in ("anil", "maml", "meml", "memlx")}
    to_cub = transfer("omniglot", "Omniglot", "cub") | {"Untrained, Omniglot's network": "cub-grey-untrained"}
    sela = {
        "OML": "sela-oml",
        "MEML, k = 64": "sela-64",
        "MEML, k = 256": "sela-256",
        "MEML on DeepCluster, k = 256": clusters["k = 256"],
    }
    mini, slim, three = "mini_imagenet", "slimagenet64", ("oml", "meml", "memlx")
    table_2 = table("FUSION's Table 2: Mini-ImageNet", mini, with_oracles(mini, *three))
    figure_7 = figure("FUSION's Figure 7: the number of clusters", mini, clusters)
    if usual != 256:  # Table 2's figures in the paper say nothing about that k
        figure_7.rows[f"k = {usual}"] = [cell and cell._replace(paper=None) for cell in figure_7.rows[f"k = {usual}"]]
    return {
        "fusion-1": table(
            "FUSION's Table 1: Omniglot", "omniglot", with_oracles("omniglot", "oml", "anml", *three[1:])
        ),
        "fusion-2": table_2._replace(note="The paper's best k is 256."),
        "fusion-3": cost_table(),
        "fusion-4-mnist": class_incremental_table("Sequential MNIST, with MEML and MEMLX tuned", "mnist"),
        "fusion-4-cifar10": class_incremental_table("Sequential CIFAR-10", "cifar10"),
        "fusion-5": few_shot_table("FUSION's Table 5: CACTUs-MAML on Omniglot", cactus),
        "fusion-6": table(
            "FUSION's Table 6: transfer to CIFAR-100", "cifar100", transfer(mini, "Mini-ImageNet", "cifar100")
        ),
        "fusion-7": table("FUSION's Table 7: transfer to CUB", "cub", to_cub),
        "fusion-9": few_shot_table("FUSION's Table 9: N-way K-shot on Omniglot", few_shot),
        "fusion-10": table("FUSION's Table 10: SlimageNet64", slim, with_oracles(slim, *three)),
        "fusion-11": table("FUSION's Table 11: SeLa's embedding on Mini-ImageNet", mini, sela),
        "fusion-figure-3": time_figure(),
        "fusion-figure-4": figure("FUSION's Figure 4: the meta-example", "omniglot", updates | ours),
        "fusion-figure-5": figure("FUSION's Figure 5: balanced tasks", "omniglot", balanced | ours),
        "fusion-figure-6": figure("FUSION's Figure 6: balanced data", "omniglot", data),
        "fusion-figure-7": figure_7,
        "fusion-figure-9": attention_figure("FUSION's Figure 9: attention on Mini-ImageNet", f"{mini}-meml"),
        "fusion-figure-10": attention_figure("FUSION's Figure 10: attention on Omniglot", "omniglot-meml"),
    }


# Meta-Aug


def order_table(title: str, stems: dict[str, str], orders: Sequence[int]) -> Table:
    """The accuracy on each order, and with several their mean."""
    rows: dict[str, list[Cell | None]] = {}
    # For its ablations the paper gives means alone. Without a column of means, those stand beside our one order.
    means_alone = len(orders) == 1 and any(
        s in published.META_AUG_MEANS and s not in published.META_AUG for s in stems.values()
    )
    for label, stem in stems.items():
        runs, paper = [f"{stem}-order{order}" for order in orders], published.META_AUG.get(stem)
        if means_alone and stem in published.META_AUG_MEANS:
            paper = (published.META_AUG_MEANS[stem],)
        rows[label] = [
            Cell((run,), accuracy, paper[i - 1] if paper else None) for run, i in zip(runs, orders, strict=True)
        ]
        if len(orders) > 1:
            rows[label].append(Cell(tuple(runs), accuracy, published.META_AUG_MEANS.get(stem)))
    columns = [f"order {order}" + " [the mean of four]" * bool(means_alone) for order in orders]
    return Table(title, columns + ["mean"] * (len(orders) > 1), rows)


def by_labels(stems: dict[str, str]) -> dict[str, str]:
    counts = {1: "1 label", 5: "5 labels"}
    return {f"{label}, {text}": f"{stem}-labels{n}" for n, text in counts.items() for label, stem in stems.items()}


def forgetting_table(orders: Sequence[int]) -> Table:
    def lost(record: Record, *singles: Record) -> float:
        single = {alone["config"]["only"]: accuracy(alone) for alone in singles}
        return forgetting(single, {name: record["history"][-1]["accuracy"][name] for name in single}) / len(single)

    rows: dict[str, list[Cell | None]] = {}
    for order in orders:
        for label, method in {"PSCL": "pscl", "Meta-Aug": "meta-aug", "SS-MTL": "ss-mtl"}.items():
            run, paper = f"{method}-labels5-order{order}", published.META_AUG_3[method][order - 1]
            by_name = dict(zip(ORDERS[order], paper, strict=False))
            cells: list[Cell | None] = [Cell((run, f"only-{name}"), lost, by_name[name]) for name in ORDERS[1]]
            rows[f"{label}, order {order}"] = [
                *cells,
                Cell((run, *(f"only-{name}" for name in ORDERS[1])), lost, paper[-1]),
            ]
    return Table("Meta-Aug's Table 3: forgetting, with 5 labels a class", [*ORDERS[1], "mean"], rows)


def sweep(title: str, axis: str, xs: Sequence[int], run_at: Callable[[int, int], str]) -> Table:
    rows: dict[str, list[Cell | None]] = {}
    for text, n in {"1 label": 1, "5 labels": 5}.items():
        rows[f"Meta-Aug, {text}"] = [Cell((run_at(x, n),), accuracy) for x in xs]
        rows[f"Frozen, {text}"] = [Cell((f"frozen-labels{n}-order1",), accuracy)] * len(xs)
    return Table(title, [f"{x:,}" for x in xs], rows, axis, xs)


def meta_aug_tables(budget: str) -> dict[str, Table]:
    orders, frozen = [1] if budget == "cpu" else list(ORDERS), {"Frozen": "frozen"}
    stems = {"PSCL": "pscl", "Meta-Aug as printed": "literal", "Meta-Aug": "meta-aug", "SS-MTL": "ss-mtl"}
    methods = by_labels(stems | frozen) | {"FSCL": "fscl"}
    parts = {"Both parts": "trained-head", "No augmentation": "no-augmentation"}
    parts |= {"Pseudo-labels from the head": "head-labels", "Neither part": "neither"}
    strengths = {"None": "meta-none", "Weak": "meta-weak", "Strong": "meta-aug"}
    made = {
        "meta-aug-2": order_table("Meta-Aug's Table 2: accuracy", methods, orders),
        "meta-aug-3": forgetting_table(orders),
        "meta-aug-4": order_table(
            "Meta-Aug's Table 4: its parts, with a trained head", by_labels(parts | frozen), orders
        ),
        "meta-aug-5": order_table(
            "Meta-Aug's Table 5: the outer loop's augmentation", by_labels(strengths | frozen), orders
        ),
        "meta-aug-figure-2": sweep(
            "Meta-Aug's Figure 2: the texts of a task, on order 1",
            "texts a task",
            grid.TRAIN_SIZES,
            lambda size, n: f"size{size}-labels{n}",
        ),
        "meta-aug-figure-3": sweep(
            "Meta-Aug's Figure 3: the stored texts of a class, on order 1",
            "stored texts a class",
            grid.MEMORIES,
            lambda size, n: f"meta-aug-labels{n}-order1" if size == 5 else f"memory{size}-labels{n}",
        ),
    }
    usual = "Except for PSCL and the rows marked as printed, our runs make the four deviations of docs/meta-aug.md."
    notes = {"meta-aug-4": "Our runs make the deviations of docs/meta-aug.md, except for `prototype-head`."}
    theirs = "The paper's figures are the best 3 of 5 trials, with BERT-base on the original data."
    return {name: table._replace(note=f"{notes.get(name, usual)} {theirs}") for name, table in made.items()}


# Our recipes


def recipe_tables(budget: str) -> dict[str, Table]:
    most = ways_of("recipe-images", "omniglot", budget)[-1]
    metrics = [f"prototype@{most}", f"finetune@{most}", "1-shot@20", "5-shot@20"]

    def images(runs: dict[str, str]) -> dict[str, list[Cell | None]]:
        return {label: [Cell((run,), partial(score, metric)) for metric in metrics] for label, run in runs.items()}

    def label(words: str) -> str:
        return words or "The whole recipe"

    ingredients = {label(words): f"recipe-images-{name}" for name, words in grid.IMAGE_INGREDIENTS.items()}
    stems = {label(""): "recipe"} | {words: f"recipe-{name}" for name, words in grid.TEXT_INGREDIENTS.items()}
    texts: dict[str, list[Cell | None]] = {
        words: [Cell((f"{stem}-labels{n}-order1",), accuracy) for n in (1, 5)] for words, stem in stems.items()
    }
    orders = order_table("Our recipe for texts", by_labels({"Our recipe": "recipe"}), list(ORDERS))
    for text, stem in by_labels({"Frozen": "recipe-frozen"}).items():  # its means are the same in any order
        orders.rows[text] = [None, None, None, None, Cell((f"{stem}-order1",), accuracy)]
    return {
        "recipe-images": Table("Our recipe for images", metrics, images({"Our recipe": "recipe-images"})),
        "recipe-images-parts": Table("Its ingredients, with --quick", metrics, images(ingredients)),
        "recipe-texts": orders,
        "recipe-texts-parts": Table("Its ingredients, on order 1", ["1 label", "5 labels"], texts),
    }


@cache
def tables(budget: str) -> dict[str, Table]:
    """Those that the budget can make, by name."""
    every = fusion_tables(budget) | meta_aug_tables(budget) | recipe_tables(budget)
    return {name: table for name, table in every.items() if all(grid.home(run, budget) for run in table.runs())}
