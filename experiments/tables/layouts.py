"""The tables and figures: which runs each cell is made of, and what the paper printed there."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import mean
from typing import NamedTuple

from common import forgetting
from experiments.class_incremental import BUFFERS, METHODS, NO_BUFFER
from experiments.compare import episode_scores
from experiments.tables import grid
from harness import Record, published
from harness.text_sets import ORDERS

Reading = list[float]  # of one seed: a value for each episode, or a single value, or none


class Cell(NamedTuple):
    runs: tuple[str, ...]
    read: Callable[..., Reading]  # takes a record of each run, all of one seed
    paper: float | None = None


Rows = dict[str, list[Cell | None]]


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: Rows
    note: str = ""
    borrowed: Sequence[str] = ()  # runs that are there for comparison, and alone make no table
    picture: str = ""  # "scatter", "attention", or what the x axis of some curves shows
    xs: Sequence[int] = ()  # of the curves, which are the first columns

    def runs(self) -> list[str]:
        return runs_of([*row for row in self.rows.values()])


def runs_of(cells: Sequence[Cell | None]) -> list[str]:
    return list(dict.fromkeys(run for cell in cells if cell for run in cell.runs))


def score(run: str, metric: str, paper: float | None = None) -> Cell:
    return Cell((run,), partial(episode_scores, metric=metric), paper)


def gain(run: str, other: str, metric: str) -> Cell:
    """Episodes are numbered, so the first that both runs have are the same episodes."""

    def read(ours: Record, theirs: Record) -> Reading:
        pairs = zip(episode_scores(ours, metric), episode_scores(theirs, metric), strict=False)
        return [first - second for first, second in pairs]

    return Cell((run, other), read)


# FUSION

NAMES = {"oml": "OML", "anml": "ANML", "meml": "MEML", "memlx": "MEMLX", "maml": "MAML"}
NAMES |= {"anil": "ANIL", "er": "ER", "derpp": "DER++", "mer": "MER", "gem": "GEM", "hal": "HAL"}
NAMES |= {"icarl": "iCaRL", "lwf": "LwF", "ewc": "EWC", "si": "SI"}
NAMES |= {"sgd": "Plain SGD", "joint": "Joint training"}


def ways_of(run: str, dataset: str, budget: str) -> list[int]:
    return [int(n) for n in grid.options(run, budget).get("ways", published.WAYS[dataset])]


def meta_test_row(run: str, dataset: str, ways: list[int], printed_as: str) -> list[Cell | None]:
    """`finetune` at every N, and `prototype` at the largest."""
    printed = published.FUSION.get(printed_as, ())
    paper = dict(zip(published.WAYS[dataset], printed, strict=False))
    finetune = [score(run, f"finetune@{n}", paper.get(n)) for n in ways]
    return [*finetune, score(run, f"prototype@{ways[-1]}")]


def meta_test_table(budget: str, title: str, dataset: str, runs: dict[str, str]) -> Table:
    """The meta-test of each run, and its gains over the untrained network at the largest N."""
    control = f"{dataset}-untrained"
    ways = ways_of(control, dataset, budget)
    last = [f"finetune@{ways[-1]}", f"prototype@{ways[-1]}"]
    rows: Rows = {}
    for label, run in (runs | {"Untrained": control}).items():
        # The paper's Table 2 says nothing of the fewer clusters that a CPU's run has.
        printed_as = "" if label == "k = 64" else run
        own = "cub-grey-untrained" if run.endswith("-to-cub") else control
        gains = [None if "untrained" in run else gain(run, own, metric) for metric in last]
        rows[label] = [*meta_test_row(run, dataset, ways, printed_as), *gains]
    columns = [f"finetune@{n}" for n in ways] + [last[1]] + [f"gain, {name}" for name in last]
    return Table(f"FUSION's {title}", columns, rows, borrowed=[control], xs=ways)


def meta_test_figure(budget: str, title: str, dataset: str, runs: dict[str, str]) -> Table:
    table = meta_test_table(budget, title, dataset, runs)
    borrowed = [*table.borrowed, f"{dataset}-oml", f"{dataset}-meml", f"{dataset}-memlx"]
    borrowed.append(f"{dataset}-meml-control")
    return table._replace(picture="classes learnt", borrowed=borrowed)


def with_oracles(dataset: str, methods: Sequence[str] = ("oml", "meml", "memlx")) -> dict[str, str]:
    oracles = {f"Oracle {NAMES[name]}": f"{dataset}-oracle-{name}" for name in methods}
    return oracles | {NAMES[name]: f"{dataset}-{name}" for name in methods}


def transfer(source: str, title: str, target: str) -> dict[str, str]:
    return {
        "Oracle OML": f"{target}-oracle-oml",
        f"Oracle MEML from {title}": f"{source}-oracle-meml-to-{target}",
        f"MEML from {title}": f"{source}-meml-to-{target}",
    }


def relu_table(budget: str) -> Table:
    metric = f"finetune@{ways_of('omniglot-meml', 'omniglot', budget)[-1]}"
    meml = "omniglot-meml"
    rows: Rows = {}
    for label, name in {"MEML": "meml", "MEML, the mean": "mean", "OML": "oml"}.items():
        signed = f"omniglot-{name}"
        relu = f"{signed}-relu"
        rows[label] = [
            score(signed, metric),
            score(relu, metric),
            gain(meml, relu, metric),
            gain(signed, relu, metric),
            None if signed == meml else gain(meml, signed, metric),
        ]
    rows["Untrained"] = [score("omniglot-untrained", metric), None, None, None, None]
    columns = [f"{metric}, signed", f"{metric}, last ReLU"]
    columns += ["signed MEML's lead", "from the ReLU", "from the method"]
    note = (
        "The lead is over the row's method with the last ReLU. It is the sum of what that ReLU "
        "costs the method, and of MEML's gain over it when both are signed. In the row of the "
        "mean, the second part is what attention gives. All three are on shared episodes."
    )
    borrowed = ["omniglot-untrained", meml, "omniglot-mean", "omniglot-oml"]
    return Table(
        "Our table: attention or the last ReLU, on Omniglot", columns, rows, note, borrowed
    )


def contrastive_table(budget: str) -> Table:
    ways = ways_of("omniglot-contrastive-meml", "omniglot", budget)
    row = partial(meta_test_row, dataset="omniglot", ways=ways, printed_as="omniglot-memlx")
    rows = {
        "MEMLX on ACAI, `--quick`": row("omniglot-quick-memlx"),
        "MEML on contrastive, `--quick`": row("omniglot-quick-contrastive"),
    }
    for suffix, steps in grid.LONG_STEPS.items():
        rows[f"MEML on contrastive, {steps:,} steps"] = row(f"omniglot-contrastive-meml{suffix}")
        oracle = row(f"omniglot-long-oracle-meml{suffix}", printed_as="omniglot-oracle-meml")
        rows[f"Oracle MEML, {steps:,} steps"] = oracle
    columns = [f"finetune@{n}" for n in ways] + [f"prototype@{ways[-1]}"]
    note = (
        "These runs are smaller than the paper's, and the same at the `paper` and `cpu` budgets. "
        f"The rows without `--quick` have `{grid.LONG}`. The brackets are the paper's Oracle MEML, "
        "and in the other rows its MEMLX on ACAI, which is its best without labels."
    )
    return Table("Our table: a contrastive embedding, on Omniglot", columns, rows, note)


def cost_table() -> Table:
    def minutes(record: Record) -> Reading:
        seconds = record["seconds"].get("meta-train")
        return [] if seconds is None or "earlier_environments" in record else [seconds / 60]

    def megabytes(record: Record) -> Reading:
        peak = record.get("megabytes", {}).get("meta-train")
        return [peak] if peak else []

    rows: Rows = {}
    for name in ("oml", "meml", "memlx"):
        rows[NAMES[name]] = []
        for run in (f"omniglot-{name}", f"mini_imagenet-{name}"):
            time, memory = published.FUSION_3[run]
            rows[NAMES[name]] += [Cell((run,), minutes, time), Cell((run,), megabytes, memory)]
    columns = ["Omniglot, minutes", "Omniglot, peak MB"]
    columns += ["Mini-ImageNet, minutes", "Mini-ImageNet, peak MB"]
    note = (
        "The paper's figures are a GPU's. On a CPU our memory is the whole process's, most of "
        "which is libraries. A run that changed machines or threads on the way has no time."
    )
    return Table("FUSION's Table 3: the cost of meta-training", columns, rows, note)


def class_incremental_table(title: str, dataset: str) -> Table:
    rows: Rows = {}
    for method in reversed(METHODS):
        run = f"{dataset}-{method}"
        paper = published.TABLE_4.get((dataset, method), {})
        if method in NO_BUFFER:
            rows[NAMES[method]] = [score(run, "accuracy", paper.get(None)), None, None, None]
        if f"{run}-200" in grid.RUNS:
            cells = [score(f"{run}-{n}", "accuracy", paper.get(n)) for n in BUFFERS]
            rows[NAMES[method]] = [None, *cells]
        if f"{run}-tuned-200" in grid.RUNS:
            cells = [score(f"{run}-tuned-{n}", "accuracy") for n in BUFFERS]
            rows[f"{NAMES[method]}, tuned"] = [None, *cells]
    columns = ["no buffer", *(f"buffer {n}" for n in BUFFERS)]
    note = "The paper has no DER++: those brackets are from Buzzega et al. 2020."
    return Table(f"FUSION's Table 4: {title}", columns, rows, note)


def time_figure() -> Table:
    def seconds(record: Record) -> Reading:
        return [sum(record["seconds"].values())]

    rows: Rows = {}
    for name in ("hal", "gem", "mer", "er", "derpp", "meml", "memlx"):
        run = f"mnist-{name}-500"
        rows[NAMES[name]] = [Cell((run,), seconds), score(run, "accuracy")]
    title = "FUSION's Figure 3: time against accuracy on Sequential MNIST, buffer 500"
    return Table(title, ["seconds", "accuracy"], rows, picture="scatter")


def few_shot_table(title: str, runs: dict[str, str]) -> Table:
    metrics = [f"{ways}-way {shots}-shot" for ways in (5, 20) for shots in (1, 5)]
    control = "few-shot-untrained"
    rows: Rows = {}
    for label, run in (runs | {"Untrained": control}).items():
        method = grid.script_and_method(run)[1] or ""
        shots = int(grid.options(run, "paper").get("shots", ["5"])[0])
        paper = [None] * 4 if run == control else published.FEW_SHOT[method, shots]
        rows[label] = [score(run, *pair) for pair in zip(metrics, paper, strict=True)]
    return Table(f"FUSION's {title}", metrics, rows, borrowed=[control])


def attention_figure(title: str, run: str) -> Table:
    purity = Cell((run,), lambda record: [record["clusters"]["purity"]])
    nmi = Cell((run,), lambda record: [record["clusters"]["nmi"]])
    columns = ["purity of the clusters", "NMI"]
    return Table(f"FUSION's {title}", columns, {"MEML": [purity, nmi]}, picture="attention")


def fusion_tables(budget: str) -> dict[str, Table]:
    table = partial(meta_test_table, budget)
    figure = partial(meta_test_figure, budget)
    mini = "mini_imagenet"
    slim = "slimagenet64"
    omniglot = with_oracles("omniglot", ["oml", "anml", "meml", "memlx"])
    colour = with_oracles(mini) | {"`beyond.images` (ours, not the paper's)": f"{mini}-recipe"}
    table_2 = table("Table 2: Mini-ImageNet", mini, colour)
    to_cifar = transfer(mini, "Mini-ImageNet", "cifar100")
    to_cub = transfer("omniglot", "Omniglot", "cub")
    to_cub["Untrained, Omniglot's network"] = "cub-grey-untrained"
    few_shot = {NAMES[name]: f"few-shot-{name}" for name in ("anil", "maml", "meml", "memlx")}
    cactus = {
        f"{kind.title()}, {shots} shots": f"cactus-{kind}-{shots}"
        for shots in (5, 15)
        for kind in ("balanced", "unbalanced")
    }
    pooling = {"OML": "omniglot-oml", "MEML, the mean": "omniglot-mean", "MEML": "omniglot-meml"}
    pooling |= {"MEMLX": "omniglot-memlx", "MEMLX, no flips": "omniglot-no-flips"}
    own = "-control" if budget == "cpu" else ""  # grid.py says why
    control = {"MEML": f"omniglot-meml{own}"}
    updates = {"OML": f"omniglot-oml{own}", "OML, one update": "omniglot-oml-single"} | control
    ways_to_balance = ("threshold", "augment", "loss-weight")
    balanced = {f"Balanced by {way}": f"omniglot-{way}" for way in ways_to_balance} | control
    data = {f"{kind.title()} data": f"omniglot-{kind}-data" for kind in ("balanced", "unbalanced")}
    clusters = {f"k = {k}": f"{mini}-{k}" for k in grid.CLUSTERS}
    usual_k = grid.options(f"{mini}-meml", budget)["clusters"][0]
    clusters[f"k = {usual_k}"] = f"{mini}-meml"
    sela = {"OML": "sela-oml", "MEML, k = 64": "sela-64", "MEML, k = 256": "sela-256"}
    sela["MEML on DeepCluster, k = 256"] = clusters["k = 256"]
    mnist = "Sequential MNIST, with MEML and MEMLX tuned"
    return {
        "fusion-1": table("Table 1: Omniglot", "omniglot", omniglot),
        "fusion-contrastive": contrastive_table(budget),
        "fusion-relu": relu_table(budget),
        "fusion-2": table_2._replace(note="The paper's best k is 256."),
        "fusion-3": cost_table(),
        "fusion-4-mnist": class_incremental_table(mnist, "mnist"),
        "fusion-4-cifar10": class_incremental_table("Sequential CIFAR-10", "cifar10"),
        "fusion-5": few_shot_table("Table 5: CACTUs-MAML on Omniglot", cactus),
        "fusion-6": table("Table 6: transfer to CIFAR-100", "cifar100", to_cifar),
        "fusion-7": table("Table 7: transfer to CUB", "cub", to_cub),
        "fusion-9": few_shot_table("Table 9: N-way K-shot on Omniglot", few_shot),
        "fusion-10": table("Table 10: SlimageNet64", slim, with_oracles(slim)),
        "fusion-11": table("Table 11: SeLa's embedding on Mini-ImageNet", mini, sela),
        "fusion-figure-3": time_figure(),
        "fusion-figure-4": figure("Figure 4: the meta-example", "omniglot", pooling),
        "fusion-figure-4-updates": figure("Figure 4: one update or many", "omniglot", updates),
        "fusion-figure-5": figure("Figure 5: balanced tasks", "omniglot", balanced),
        "fusion-figure-6": figure("Figure 6: balanced data", "omniglot", data),
        "fusion-figure-7": figure("Figure 7: the number of clusters", mini, clusters),
        "fusion-figure-9": attention_figure("Figure 9: attention on Mini-ImageNet", f"{mini}-meml"),
        "fusion-figure-10": attention_figure("Figure 10: attention on Omniglot", "omniglot-meml"),
    }


# Meta-Aug


def mean_accuracy(*records: Record) -> Reading:
    return [mean(record["metrics"]["accuracy"] for record in records)]


def by_labels(stems: dict[str, str]) -> dict[str, str]:
    counts = {1: "1 label", 5: "5 labels"}
    return {
        f"{label}, {text}": f"{stem}-labels{n}"
        for n, text in counts.items()
        for label, stem in stems.items()
    }


def order_table(title: str, stems: dict[str, str], orders: Sequence[int]) -> Table:
    """The accuracy on each order, and with several their mean."""
    rows: Rows = {}
    for label, stem in stems.items():
        paper = dict(zip(ORDERS, published.META_AUG.get(stem, ()), strict=False))
        rows[label] = [score(f"{stem}-order{n}", "accuracy", paper.get(n)) for n in orders]
        if len(orders) > 1:
            runs = tuple(runs_of(rows[label]))
            rows[label].append(Cell(runs, mean_accuracy, published.META_AUG_MEANS.get(stem)))
    columns = [f"order {n}" for n in orders]
    return Table(title, [*columns, "mean"] if len(orders) > 1 else columns, rows)


def ablation_table(title: str, methods: dict[str, str], orders: Sequence[int]) -> Table:
    """Here the paper gives means alone. If we have a single order, they stand beside it."""
    stems = by_labels(methods | {"Frozen": "frozen"})
    table = order_table(title, stems, orders)
    if len(orders) == 1:
        table.columns[0] += " [the mean of four]"
        for label, stem in stems.items():
            paper = published.META_AUG_MEANS.get(stem)
            table.rows[label] = [score(f"{stem}-order1", "accuracy", paper)]
    return table


def forgetting_table(orders: Sequence[int]) -> Table:
    def lost(record: Record, *singles: Record) -> Reading:
        alone = {single["config"]["only"]: single["metrics"]["accuracy"] for single in singles}
        final = {name: record["history"][-1]["accuracy"][name] for name in alone}
        return [forgetting(alone, final) / len(alone)]

    singles = {name: f"only-{name}" for name in ORDERS[1]}
    rows: Rows = {}
    for order in orders:
        for label, method in {"PSCL": "pscl", "Meta-Aug": "meta-aug", "SS-MTL": "ss-mtl"}.items():
            run = f"{method}-labels5-order{order}"
            printed = published.META_AUG_3[method][order - 1]
            paper = dict(zip([*ORDERS[order], "mean"], printed, strict=True))
            cells = [Cell((run, single), lost, paper[name]) for name, single in singles.items()]
            average = Cell((run, *singles.values()), lost, paper["mean"])
            rows[f"{label}, order {order}"] = [*cells, average]
    title = "Meta-Aug's Table 3: forgetting, with 5 labels a class"
    return Table(title, [*singles, "mean"], rows)


def sweep(title: str, axis: str, stem: str, xs: Sequence[int]) -> Table:
    rows: Rows = {}
    for text, n in {"1 label": 1, "5 labels": 5}.items():
        runs = [f"{stem}{x}-labels{n}" for x in xs]
        runs = [run if run in grid.RUNS else f"meta-aug-labels{n}-order1" for run in runs]
        rows[f"Meta-Aug, {text}"] = [score(run, "accuracy") for run in runs]
        rows[f"Frozen, {text}"] = [score(f"frozen-labels{n}-order1", "accuracy")] * len(xs)
    title = f"Meta-Aug's {title}: {axis}, on order 1"
    return Table(title, [f"{x:,}" for x in xs], rows, picture=axis, xs=xs)


def meta_aug_tables(budget: str) -> dict[str, Table]:
    orders = [1] if budget == "cpu" else list(ORDERS)
    methods = {"PSCL": "pscl", "Meta-Aug as printed": "literal", "Meta-Aug": "meta-aug"}
    methods |= {"SS-MTL": "ss-mtl", "No outer step": "no-outer-step", "Frozen": "frozen"}
    methods = by_labels(methods) | {"FSCL": "fscl"}
    parts = {"Both parts": "trained-head", "No augmentation": "no-augmentation"}
    parts |= {"Pseudo-labels from the head": "head-labels", "Neither part": "neither"}
    strengths = {"None in either loop": "unaugmented", "None": "meta-none"}
    strengths |= {"Weak": "meta-weak", "Strong": "meta-aug"}
    title_4 = "Meta-Aug's Table 4: its parts, with a trained head"
    title_5 = "Meta-Aug's Table 5: the outer loop's augmentation"
    made = {
        "meta-aug-2": order_table("Meta-Aug's Table 2: accuracy", methods, orders),
        "meta-aug-3": forgetting_table(orders),
        "meta-aug-4": ablation_table(title_4, parts, orders),
        "meta-aug-5": ablation_table(title_5, strengths, orders),
        "meta-aug-figure-2": sweep("Figure 2", "texts a task", "size", grid.TRAIN_SIZES),
        "meta-aug-figure-3": sweep("Figure 3", "stored texts a class", "memory", grid.MEMORIES),
    }
    for name, table in made.items():
        but = "`prototype-head`" if name == "meta-aug-4" else "PSCL and the rows marked as printed"
        note = (
            f"Except for {but}, our runs make the deviations of docs/meta-aug.md. The paper's "
            "figures are the best 3 of 5 trials, with BERT-base on the original data."
        )
        borrowed = [] if name == "meta-aug-2" else made["meta-aug-2"].runs()
        made[name] = table._replace(note=note, borrowed=borrowed)
    return made


def task_row(runs: Sequence[str], paper: float | None = None) -> list[Cell | None]:
    """Each task's final accuracy, and then Eq. 12, as means over these runs."""

    def task_accuracy(*records: Record, task: str) -> Reading:
        return [mean(record["history"][-1]["accuracy"][task] for record in records)]

    tasks = [Cell(tuple(runs), partial(task_accuracy, task=task)) for task in ORDERS[1]]
    return [*tasks, Cell(tuple(runs), mean_accuracy, paper)]


def meta_aug_studies() -> dict[str, Table]:
    def every_order(stem: str) -> list[str]:
        return [f"{stem}-order{order}" for order in ORDERS]

    paper = published.META_AUG_MEANS
    columns = [*ORDERS[1], "accuracy"]
    any_order = "The order makes no difference to Frozen."
    outer_step: Rows = {
        "Meta-Aug": task_row(every_order("meta-aug-labels5"), paper["meta-aug-labels5"]),
        "No outer step": task_row(every_order("no-outer-step-labels5")),
        "Frozen": task_row(["frozen-labels5-order1"]),
    }
    encoders: Rows = {}
    for text, labels in {"5 labels": "labels5", "1 label": "labels1"}.items():
        runs = every_order(f"e5-{labels}")
        encoders[f"e5-small-v2, {text}"] = task_row(runs, paper[f"meta-aug-{labels}"])
        encoders[f"e5-small-v2, {text}, Frozen"] = task_row([f"e5-frozen-{labels}"])
    on_order_1 = published.META_AUG["meta-aug-labels5"][0]
    encoders["BERT-base, 5 labels"] = task_row(["bert-labels5-order1"], on_order_1)
    encoders["BERT-base, 5 labels, Frozen"] = task_row(["bert-frozen-labels5"])
    deviations: Rows = {"All deviations": task_row(["deviations"])}
    for name in grid.DEVIATIONS:
        deviations[f"--without {name}"] = task_row([f"without-{name}"])
    budgets = (
        "These runs are smaller than the paper's, and the same at the `paper` and `cpu` budgets. "
        f"e5-small-v2 is the mean of four orders with `{grid.E5} {grid.SHORT_STREAM}`. BERT-base "
        f"is order 1 with `{grid.BERT}`. {any_order}"
    )
    return {
        "meta-aug-outer-step": Table(
            "Our table: Meta-Aug's outer step",
            columns,
            outer_step,
            f"These are means of the four orders, with 5 labels a class. {any_order}",
        ),
        "meta-aug-encoders": Table("Our table: Meta-Aug's encoder", columns, encoders, budgets),
        "meta-aug-deviations": Table(
            "Our table: Meta-Aug's deviations",
            columns,
            deviations,
            "These are validation texts of order 1, with 5 labels a class.",
        ),
    }


# Our recipes


def recipe_tables(budget: str) -> dict[str, Table]:
    most = ways_of("recipe-images", "omniglot", budget)[-1]
    metrics = [f"prototype@{most}", f"finetune@{most}", "1-shot@20", "5-shot@20"]
    whole = "The whole recipe"
    images: Rows = {"Our recipe": [score("recipe-images", metric) for metric in metrics]}
    image_parts: Rows = {}
    for name, flags in grid.IMAGE_INGREDIENTS.items():
        image_parts[flags or whole] = [score(f"recipe-images-{name}", key) for key in metrics]

    texts = order_table("Our recipe for texts", by_labels({"Our recipe": "recipe"}), list(ORDERS))
    for label, stem in by_labels({"Frozen": "recipe-frozen"}).items():  # the same in any order
        texts.rows[label] = [None, None, None, None, score(f"{stem}-order1", "accuracy")]
    stems = {flags: f"recipe-{name}" for name, flags in grid.TEXT_INGREDIENTS.items()}
    text_parts: Rows = {}
    for label, stem in ({whole: "recipe"} | stems).items():
        text_parts[label] = [score(f"{stem}-labels{n}-order1", "accuracy") for n in (1, 5)]
    return {
        "recipe-images": Table("Our recipe for images", metrics, images),
        "recipe-images-parts": Table(
            "The image recipe's parts, with --quick", metrics, image_parts
        ),
        "recipe-texts": texts,
        "recipe-texts-parts": Table(
            "The text recipe's parts, on order 1", ["1 label", "5 labels"], text_parts
        ),
    }


@cache
def tables(budget: str) -> dict[str, Table]:
    """Those that the budget can make, by name."""
    every = fusion_tables(budget) | meta_aug_tables(budget) | meta_aug_studies()
    every |= recipe_tables(budget)
    return {
        name: table
        for name, table in every.items()
        if all(grid.home(run, budget) for run in table.runs())
    }
