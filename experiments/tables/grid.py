"""Every run that a table needs: its name, its command, and what each budget adds to it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from experiments.class_incremental import BUFFERS, METHODS, NO_BUFFER, TUNED
from harness.text_sets import ORDERS
from meta_aug import DEVIATIONS

BUDGETS = ("paper", "cpu", "smoke")


class Part(NamedTuple):
    """A part of a run: the flags that reduce it, and its minutes at each of the BUDGETS.

    The `paper` minutes are guesses for an H100. The others are for one AVX2 core.
    """

    cpu: str | None  # "" if a CPU can afford the full size, and None if no size suits a CPU
    smoke: str
    minutes: tuple[float, float, float] = (0, 0, 0)

    def flags(self, budget: str) -> str:
        return {"paper": "", "cpu": self.cpu or "", "smoke": self.smoke}[budget]

    def times(self, factor: float) -> Part:
        paper, cpu, smoke = self.minutes
        return self._replace(minutes=(paper * factor, cpu * factor, smoke))


class Entry(NamedTuple):
    command: str  # what follows `python`, at the paper's budget
    parts: list[Part]
    needs: str | None = None  # an embedding, or the run whose model this one loads


# The sizes of all runs. A record that was made with other flags than these is refused.

ONE_EPISODE = "--ways 2 --test-draws 1"
GREY_NET = Part("--filters 64", "--filters 8")
GREY_TRAINING = Part("--steps 6000 --outer-lr 1e-3 --schedule anneal", "--steps 5", (3, 3, 0))
ANML_TRAINING = Part("--steps 2000 --schedule anneal", "--steps 5", (24, 9, 0))
GREY_TEST = Part("--ways 10 50 200 --test-draws 10", ONE_EPISODE, (0.5, 1, 0.15))
GREY_FULL_TEST = Part("--ways 10 50 200", ONE_EPISODE, (0.5, 2, 0.15))  # MEML and its control
LONG = "--filters 128 --outer-lr 1e-3 --schedule anneal"  # of fusion-contrastive
LONG_STEPS = {"": 15_000, "-twice": 30_000}  # by the ending of the run's name
LONG_RUN = Part("", f"--filters 8 --steps 5 {ONE_EPISODE}", (1.5, 16, 0.15))
QUICK_RUN = LONG_RUN._replace(minutes=(1, 12, 0.3))
ACAI = Part("", "--embedding-steps 2 --clusters 50", (0.5, 14, 0.4))
CONTRASTIVE = ACAI._replace(minutes=(1, 25, 0.4))
OWN_EMBEDDING = Part("--embedding deepcluster --embedding-steps 200", ACAI.smoke, (1, 1.5, 0.3))

COLOUR_NET = Part("--filters 16", "--filters 8")
SHORT_COLOUR = "--steps 3000 --inner-lr 0.1 --outer-lr 1e-3 --schedule anneal"
COLOUR_TRAINING = Part(SHORT_COLOUR, "--steps 5", (10, 1.5, 0))
COLOUR_TEST = Part("", ONE_EPISODE, (0.3, 0.5, 0.15))
DEEPCLUSTER = Part("--embedding-steps 200", "--embedding-steps 1", (3, 2, 0.3))
FEWER_CLUSTERS = Part("--clusters 64", "")

MNIST = Part("", "--train-size 500 --test-size 200", (0.3, 0.3, 0.1))
CIFAR = Part(None, "--train-size 100 --test-size 100 --epochs 1", (15, 0, 0.7))
FEW_SHOT_TRAINING = Part("--steps 400 --tasks 1", "--steps 2 --tasks 1", (6, 0.8, 0))
FEW_SHOT_TEST = Part("--test-tasks 200", "--test-tasks 2", (0.3, 0.3, 0.15))

TINY_ENCODER = "--encoder google/bert_uncased_L-2_H-128_A-2 --max-tokens 16"
TEXTS = Part("--quick", f"{TINY_ENCODER} --train-size 80 --test-size 20", (5, 4, 0.2))
DEVIATION_TEXTS = Part("--quick --train-size 400 --test-size 500", TEXTS.smoke, (5, 1.5, 0.2))
E5 = "--encoder intfloat/e5-small-v2 --max-tokens 64 --train-size 400 --test-size 500"
BERT = "--max-tokens 64 --train-size 1000 --test-size 500"
SHORT_STREAM = "--outer-lr 1e-4"  # as --quick has it
LARGER_ENCODER = Part("", TEXTS.smoke, (1, 15, 0.2))
TEXT_RECIPE = Part("", TEXTS.smoke, (0.3, 0.4, 0.2))  # once the first has filled the cache
TINY_RECIPE = f"--train-size 500 --epochs 1 --split validation {ONE_EPISODE}"
IMAGE_RECIPE = Part("", TINY_RECIPE, (1, 29, 0.6))

# The methods and their variants

ABLATION = "-m experiments.ablations"
IMAGE_METHODS = {  # the command, and its time against MEML's
    "oml": ("baselines.py oml", 2.5),
    "meml": ("meml.py", 1),
    "memlx": ("meml.py --memlx", 1.8),
}
OMNIGLOT_ABLATIONS = {
    "oml-single": (f"{ABLATION} oml-single", 1),
    "mean": (f"{ABLATION} mean", 1),
    "threshold": (f"{ABLATION} threshold", 1),
    "augment": (f"{ABLATION} augment", 1),
    "loss-weight": (f"{ABLATION} loss-weight", 1),
    "no-flips": (f"{ABLATION} no-flips", 1.8),
    "meml-relu": ("meml.py --last-relu", 1),
    "mean-relu": (f"{ABLATION} mean --last-relu", 1),
    "oml-relu": ("baselines.py oml --last-relu", 2.5),
    # Another processor trains another ACAI, which moves a score by a point or two. So at the `cpu`
    # budget two figures have controls of their own, and need not share a machine with Table 1.
    "meml-control": ("meml.py", 1),
    "oml-control": ("baselines.py oml", 2.5),
}
TRAINED_HEAD = "meta_aug.py --without prototype-head"
TEXT_METHODS = {  # likewise, against Meta-Aug's
    "meta-aug": ("meta_aug.py", 1),
    "no-outer-step": ("meta_aug.py --outer-lr 0", 0.5),
    "literal": ("meta_aug.py --literal", 1),
    "pscl": ("baselines.py pscl --literal", 0.3),  # a head set from prototypes would be `frozen`
    "ss-mtl": ("baselines.py ss-mtl", 1),
    "frozen": ("baselines.py frozen", 0.15),
    "trained-head": (TRAINED_HEAD, 1),
    "no-augmentation": (f"{TRAINED_HEAD} --no-augmentation", 0.7),
    "head-labels": (f"{TRAINED_HEAD} --no-prototype-labels", 1),
    "neither": (f"{TRAINED_HEAD} --no-prototype-labels --no-augmentation", 0.7),
    "unaugmented": ("meta_aug.py --no-augmentation", 0.7),
    "meta-none": ("meta_aug.py --meta-augmentation none", 1),
    "meta-weak": ("meta_aug.py --meta-augmentation weak", 1),
}
IMAGE_INGREDIENTS = {
    "all": "",
    "no-turns": "--without turns",
    "no-rounds": "--rounds 0 --epochs 4",
    "no-ward": "--without ward",
    "no-warps": "--without warps",
    "long-features": "--without short-features",
    "meta-example": "--meta-example",
}
TEXT_INGREDIENTS = {
    "no-unlabelled": "--unlabelled 0",
    "no-balance": "--without balance",
    "no-main-directions": "--without main-directions",
    "no-earlier-tasks": "--without earlier-tasks",
    "no-task-means": "--without task-means",
    "no-covariance": "--without covariance",
    "augmented": "--augment",
}
CLUSTERS = (64, 128, 256, 512)  # FUSION's Figure 7
TRAIN_SIZES = (500, 2000, 5000, 10_000)  # Meta-Aug's Figure 2
MEMORIES = (1, 3, 5, 10)  # Meta-Aug's Figure 3


def cached(embedding: Part) -> Part:
    """The flags of an embedding that an earlier run has made, and none of its time."""
    return embedding._replace(minutes=(0, 0, 0))


def omniglot_runs() -> dict[str, Entry]:
    data = "--dataset omniglot"
    embedding = "omniglot-embedding"
    runs = {
        embedding: Entry(f"fusion_tasks.py {data}", [ACAI]),
        "omniglot-untrained": Entry(f"baselines.py frozen {data}", [GREY_NET, GREY_FULL_TEST]),
    }
    methods = IMAGE_METHODS | {"anml": ("baselines.py anml", 1)}
    for name, (script, factor) in (methods | OMNIGLOT_ABLATIONS).items():
        training = ANML_TRAINING if name == "anml" else GREY_TRAINING.times(factor)
        test = GREY_FULL_TEST if name == "meml" else GREY_TEST
        parts = [GREY_NET, training, test, cached(ACAI)]
        runs[f"omniglot-{name}"] = Entry(f"{script} {data}", parts, embedding)
        if name in methods:
            parts = [GREY_NET, training, GREY_TEST]
            runs[f"omniglot-oracle-{name}"] = Entry(f"{script} {data} --oracle", parts)
    for name in ("balanced-data", "unbalanced-data"):  # each seed has images of its own
        parts = [GREY_NET, GREY_TRAINING, GREY_TEST, OWN_EMBEDDING]
        runs[f"omniglot-{name}"] = Entry(f"{ABLATION} {name} {data}", parts)
    return runs


def contrastive_runs() -> dict[str, Entry]:
    """These have the same size at the `paper` and `cpu` budgets."""
    meml = "meml.py --dataset omniglot"
    ours = "--embedding contrastive"
    embedding = "omniglot-contrastive-embedding"
    quick_parts = [QUICK_RUN, cached(ACAI)]  # those ten minutes include a short embedding
    runs = {
        embedding: Entry(f"fusion_tasks.py --dataset omniglot {ours}", [CONTRASTIVE]),
        "omniglot-quick-memlx": Entry(f"{meml} --memlx --quick", quick_parts),
        "omniglot-quick-contrastive": Entry(f"{meml} {ours} --quick", quick_parts),
    }
    for suffix, steps in LONG_STEPS.items():
        flags = f"{LONG} --steps {steps}"
        size = LONG_RUN.times(steps / 15_000)
        contrastive = Entry(f"{meml} {ours} {flags}", [size, cached(CONTRASTIVE)], embedding)
        runs[f"omniglot-contrastive-meml{suffix}"] = contrastive
        runs[f"omniglot-long-oracle-meml{suffix}"] = Entry(f"{meml} --oracle {flags}", [size])
    return runs


def few_shot_runs() -> dict[str, Entry]:
    script = "-m experiments.few_shot"
    runs = {"few-shot-untrained": Entry(f"{script} anil --steps 0", [FEW_SHOT_TEST])}
    for name, factor in {"maml": 7, "anil": 1, "meml": 1, "memlx": 2}.items():
        parts = [FEW_SHOT_TRAINING.times(factor), FEW_SHOT_TEST]
        runs[f"few-shot-{name}"] = Entry(f"{script} {name}", parts)
    for name in ("cactus-balanced", "cactus-unbalanced"):
        for shots, factor in {5: 7, 15: 18}.items():
            command = f"{script} {name} --shots {shots}"
            parts = [FEW_SHOT_TRAINING.times(factor), FEW_SHOT_TEST, cached(ACAI)]
            runs[f"{name}-{shots}"] = Entry(command, parts, "omniglot-embedding")
    return runs


def colour_runs() -> dict[str, Entry]:
    runs = {}
    for dataset in ("mini_imagenet", "slimagenet64"):
        data = f"--dataset {dataset}"
        clusters = data
        fewer = []
        if dataset == "mini_imagenet":
            clusters += " --clusters 256"
            fewer = [FEWER_CLUSTERS]
        embedding = f"{dataset}-embedding"
        runs[embedding] = Entry(f"fusion_tasks.py {clusters}", [DEEPCLUSTER, *fewer])
        for name, (script, factor) in IMAGE_METHODS.items():
            parts = [COLOUR_NET, COLOUR_TRAINING.times(factor), COLOUR_TEST]
            runs[f"{dataset}-oracle-{name}"] = Entry(f"{script} {data} --oracle", parts)
            parts = [*parts, cached(DEEPCLUSTER), *fewer]
            runs[f"{dataset}-{name}"] = Entry(f"{script} {clusters}", parts, embedding)

    mini = "--dataset mini_imagenet"
    parts = [COLOUR_NET, COLOUR_TRAINING, COLOUR_TEST, cached(DEEPCLUSTER)]
    for k in CLUSTERS:
        command = f"meml.py {mini} --clusters {k}"
        runs[f"mini_imagenet-{k}"] = Entry(command, parts, "mini_imagenet-embedding")
    runs["sela-embedding"] = Entry(f"-m experiments.sela {mini}", [DEEPCLUSTER])
    runs["sela-oml"] = Entry(f"{ABLATION} sela-oml {mini}", parts, "sela-embedding")
    for k in (64, 256):
        runs[f"sela-{k}"] = Entry(f"{ABLATION} sela --clusters {k} {mini}", parts, "sela-embedding")

    frozen = "baselines.py frozen --dataset"
    for dataset in ("mini_imagenet", "slimagenet64", "cifar100", "cub"):
        runs[f"{dataset}-untrained"] = Entry(f"{frozen} {dataset}", [COLOUR_NET, COLOUR_TEST])
    runs["cub-grey-untrained"] = Entry(f"{frozen} cub --grey", [GREY_NET, COLOUR_TEST])
    for source, target in {"mini_imagenet": "cifar100", "omniglot": "cub"}.items():
        parts = [COLOUR_NET, COLOUR_TRAINING, COLOUR_TEST]
        runs[f"{target}-oracle-oml"] = Entry(f"baselines.py oml --dataset {target} --oracle", parts)
        for name in (f"{source}-meml", f"{source}-oracle-meml"):
            runs[f"{name}-to-{target}"] = Entry(f"meml.py --dataset {target}", [COLOUR_TEST], name)
    return runs


def class_incremental_runs() -> dict[str, Entry]:
    runs = {}
    slower = {"mer": 5, "gem": 3, "hal": 2, "memlx": 2}
    for dataset, size in {"mnist": MNIST, "cifar10": CIFAR}.items():
        for method in METHODS:
            name = f"{dataset}-{method}"
            command = f"-m experiments.class_incremental {method} --dataset {dataset}"
            parts = [size.times(slower.get(method, 1))]
            if method == "ewc":  # after ten steps the gradients are large, and its penalty diverges
                parts.append(Part("", "--alpha 1"))
            if method in NO_BUFFER:
                runs[name] = Entry(command, parts)
            elif name != "cifar10-mer":  # which the paper did not run
                for n in BUFFERS:
                    runs[f"{name}-{n}"] = Entry(f"{command} --buffer {n}", parts)
                    if dataset == "mnist" and method in TUNED:
                        runs[f"{name}-tuned-{n}"] = Entry(f"{command} --buffer {n} --tuned", parts)
    return runs


def meta_aug_runs() -> dict[str, Entry]:
    runs = {}
    for name in ORDERS[1]:
        runs[f"only-{name}"] = Entry(f"meta_aug.py --only {name} --labels 5", [TEXTS.times(0.2)])
    for order in ORDERS:
        runs[f"fscl-order{order}"] = Entry(f"baselines.py fscl --order {order}", [TEXTS])
    for labels in (1, 5):
        for order in ORDERS:
            for name, (script, factor) in TEXT_METHODS.items():
                command = f"{script} --order {order} --labels {labels}"
                runs[f"{name}-labels{labels}-order{order}"] = Entry(command, [TEXTS.times(factor)])
        command = f"meta_aug.py --order 1 --labels {labels}"
        for size in TRAIN_SIZES:
            part = TEXTS._replace(minutes=(size / 2300, size / 230, 0.3))
            runs[f"size{size}-labels{labels}"] = Entry(f"{command} --train-size {size}", [part])
        for size in set(MEMORIES) - {5}:  # 5 is Table 2's run
            runs[f"memory{size}-labels{labels}"] = Entry(f"{command} --memory {size}", [TEXTS])
    return runs


def meta_aug_studies() -> dict[str, Entry]:
    """Ours: what each deviation is worth, and larger encoders on short streams."""
    command = "meta_aug.py --order 1 --labels 5 --split validation"
    runs = {"deviations": Entry(command, [DEVIATION_TEXTS])}
    for name in DEVIATIONS:
        runs[f"without-{name}"] = Entry(f"{command} --without {name}", [DEVIATION_TEXTS])
    ours = f"meta_aug.py {SHORT_STREAM}"
    frozen = "baselines.py frozen"
    control = [LARGER_ENCODER.times(0.1)]
    for labels in (1, 5):
        flags = f"{E5} --labels {labels} --order"
        runs[f"e5-frozen-labels{labels}"] = Entry(f"{frozen} {flags} 1", control)
        for order in ORDERS:
            name = f"e5-labels{labels}-order{order}"
            runs[name] = Entry(f"{ours} {flags} {order}", [LARGER_ENCODER])
    flags = f"{BERT} --labels 5 --order 1"
    runs["bert-labels5-order1"] = Entry(f"meta_aug.py {flags}", [LARGER_ENCODER.times(6)])
    runs["bert-frozen-labels5"] = Entry(f"{frozen} {flags}", control)
    return runs


def recipe_runs() -> dict[str, Entry]:
    images = "-m beyond.images --dataset"
    runs = {
        "recipe-images": Entry(f"{images} omniglot", [IMAGE_RECIPE]),
        "mini_imagenet-recipe": Entry(f"{images} mini_imagenet", [IMAGE_RECIPE.times(0.2)]),
    }
    for name, flags in IMAGE_INGREDIENTS.items():
        command = f"{images} omniglot --quick --ways 200 {flags}"
        runs[f"recipe-images-{name}"] = Entry(command, [IMAGE_RECIPE.times(0.2)])

    variants = {name: f"-m beyond.texts {flags}" for name, flags in TEXT_INGREDIENTS.items()}
    variants["frozen"] = "baselines.py frozen --encoder intfloat/e5-small-v2 --max-tokens 128"
    for labels in (1, 5):
        for order in ORDERS:
            command = f"-m beyond.texts --order {order} --labels {labels}"
            runs[f"recipe-labels{labels}-order{order}"] = Entry(command, [TEXT_RECIPE])
        for name, script in variants.items():
            command = f"{script} --order 1 --labels {labels}"
            runs[f"recipe-{name}-labels{labels}-order1"] = Entry(command, [TEXT_RECIPE])
    return runs


RUNS = omniglot_runs() | contrastive_runs() | few_shot_runs() | colour_runs()
RUNS |= class_incremental_runs() | meta_aug_runs() | meta_aug_studies() | recipe_runs()


def is_embedding(name: str) -> bool:
    return name.endswith("-embedding")


def source_of(name: str) -> str | None:
    """The run whose model this one loads."""
    needs = RUNS[name].needs
    return None if needs is None or is_embedding(needs) else needs


def with_needs(names: Iterable[str]) -> set[str]:
    """These runs, and all that must be made before them."""
    runs = set(names)
    needs = {RUNS[name].needs for name in runs}
    return runs | with_needs(filter(None, needs)) if runs else runs


def stage(name: str) -> int:
    """Embeddings come first, and the runs that load another's model last."""
    if is_embedding(name):
        return 1
    return 3 if source_of(name) else 2


def home(name: str, budget: str) -> str | None:
    """The budget that a run is filed under: `paper` if a CPU makes it at its full size."""
    if budget != "cpu":
        return budget
    reductions = [part.cpu for part in RUNS[source_of(name) or name].parts]
    if None in reductions:
        return None
    return "cpu" if any(reductions) else "paper"


def folder(name: str, budget: str, seed: int | str) -> str:
    return f"{home(name, budget)}/{name}-{seed}"


def words(name: str, budget: str) -> list[str]:
    added = [part.flags(budget) for part in RUNS[name].parts]
    return " ".join([RUNS[name].command, *added]).split()


def script_and_method(name: str) -> tuple[str, str | None]:
    """The file that a run starts, and the word after it unless that is a flag."""
    script, word, *_ = RUNS[name].command.removeprefix("-m ").split()
    path = script.removesuffix(".py").replace(".", "/") + ".py"
    return path, None if word.startswith("--") else word


def options(name: str, budget: str) -> dict[str, list[str]]:
    """A run's flags as keys of its `config`, with their values. Of two, the later one counts."""
    found = re.findall(r"--([\w-]+)((?: (?!--)\S+)*)", " ".join(words(name, budget)))
    return {flag.replace("-", "_"): values.split() for flag, values in found}


def minutes(name: str, budget: str, seed: int = 0) -> float:
    if seed and is_embedding(name):
        return 0.3  # k-means alone
    return sum(part.minutes[BUDGETS.index(budget)] for part in RUNS[name].parts)


def cost_text(minutes: float, budget: str) -> str:
    time = f"{max(2, minutes):.0f} minutes" if minutes < 120 else f"{minutes / 60:.0f} hours"
    if budget == "paper":
        return f"{time} of one H100 (a guess, never timed)"
    return f"about {time} of one CPU core"
