"""Every run that a table needs: its name, its command, and what each budget adds to that command."""

import re
from typing import NamedTuple

from beyond import texts
from common import ORDERS
from experiments.class_incremental import BUFFERS, METHODS, NO_BUFFER, TUNED

BUDGETS = ("paper", "cpu", "smoke")


class Cost(NamedTuple):
    """One part of a run: the flags that reduce it, and its minutes at each budget.

    The `paper` minutes are guesses for an H100. The others are for one AVX2 core.
    """

    cpu: str | None  # "" if a CPU can afford the paper's size, and None if no smaller size means anything
    smoke: str
    minutes: tuple[float, float, float]

    def times(self, factor: float) -> "Cost":
        return self._replace(minutes=(self.minutes[0] * factor, self.minutes[1] * factor, self.minutes[2]))


class Entry(NamedTuple):
    command: str  # what follows `python`, at the paper's budget
    costs: tuple[Cost, ...]
    needs: str | None = None  # an embedding, or the run whose model this one loads


GREY_NET = Cost("--filters 64", "--filters 8", (0, 0, 0))
GREY_TRAINING = Cost("--steps 2000 --outer-lr 3e-4", "--steps 5", (3, 1.1, 0))
GREY_TEST = Cost("--ways 10 50", "--ways 2 --test-draws 1", (0.5, 1, 0.15))
COLOUR_NET = Cost("--filters 16", "--filters 8", (0, 0, 0))
COLOUR_TRAINING = Cost("--steps 1200 --outer-lr 3e-4", "--steps 5", (10, 0.7, 0))
COLOUR_TEST = Cost("", "--ways 2 --test-draws 1", (0.3, 0.5, 0.15))
ACAI = Cost("", "--embedding-steps 2 --clusters 50", (0, 0, 0))
OWN_EMBEDDING = Cost("--embedding deepcluster --embedding-steps 200", ACAI.smoke, (1, 1.5, 0.3))
DEEPCLUSTER = Cost("--embedding-steps 200", "--embedding-steps 1", (0, 0, 0))
MNIST = Cost("", "--train-size 500 --test-size 200", (0.3, 0.3, 0.1))
CIFAR = Cost(None, "--train-size 100 --test-size 100 --epochs 1", (15, 0, 0.7))
FEW_SHOT = Cost("--steps 400 --tasks 1 --test-tasks 200", "--steps 2 --tasks 1 --test-tasks 2", (6, 1, 0.15))
TINY_TEXTS = "--encoder google/bert_uncased_L-2_H-128_A-2 --max-tokens 16 --train-size 80 --test-size 20"
TEXTS = Cost("--quick", TINY_TEXTS, (5, 5, 0.2))
IMAGE_RECIPE = Cost("", "--train-size 500 --epochs 1 --split validation --ways 2 --test-draws 1", (1, 29, 0.6))
TEXT_RECIPE = Cost("", TINY_TEXTS, (0.3, 0.4, 0.2))  # once the first of them has filled the cache

IMAGE_METHODS = {  # the command, and its time against MEML's
    "oml": ("baselines.py oml", 2.5),
    "anml": ("baselines.py anml", 8),
    "meml": ("meml.py", 1),
    "memlx": ("meml.py --memlx", 1.8),
}
TEXT_METHODS = {  # likewise, against Meta-Aug's
    "meta-aug": ("meta_aug.py", 1),
    "literal": ("meta_aug.py --literal", 1),
    "pscl": ("baselines.py pscl --literal", 0.3),  # a head that is set from prototypes would make it `frozen`
    "ss-mtl": ("baselines.py ss-mtl", 1),
    "frozen": ("baselines.py frozen", 0.15),
    "trained-head": ("meta_aug.py --without prototype-head", 1),
    "no-augmentation": ("meta_aug.py --without prototype-head --no-augmentation", 0.7),
    "head-labels": ("meta_aug.py --without prototype-head --no-prototype-labels", 1),
    "neither": ("meta_aug.py --without prototype-head --no-prototype-labels --no-augmentation", 0.7),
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
    **{f"no-{name}": f"--without {name}" for name in texts.INGREDIENTS},
    "augmented": "--augment",
}
CLUSTERS = (64, 128, 256, 512)  # FUSION's Figure 7
TRAIN_SIZES, MEMORIES = (500, 2000, 5000, 10_000), (1, 3, 5, 10)  # Meta-Aug's Figures 2 and 3


def omniglot_runs() -> dict[str, Entry]:
    costs, embedding = (GREY_NET, GREY_TRAINING, GREY_TEST), "omniglot-embedding"
    runs = {
        embedding: Entry("fusion_tasks.py --dataset omniglot", (ACAI._replace(minutes=(0.5, 14, 0.4)),)),
        "omniglot-untrained": Entry("baselines.py frozen --dataset omniglot", (GREY_NET, GREY_TEST)),
    }
    for name, (script, factor) in IMAGE_METHODS.items():
        training = GREY_TRAINING._replace(cpu="--steps 2000") if name == "anml" else GREY_TRAINING  # its rate is higher
        own = (GREY_NET, training.times(factor), GREY_TEST)
        runs[f"omniglot-{name}"] = Entry(f"{script} --dataset omniglot", (*own, ACAI), embedding)
        runs[f"omniglot-oracle-{name}"] = Entry(f"{script} --dataset omniglot --oracle", own)
    for name in ("oml-single", "mean", "threshold", "augment", "loss-weight"):
        runs[f"omniglot-{name}"] = Entry(
            f"-m experiments.ablations {name} --dataset omniglot", (*costs, ACAI), embedding
        )
    for name in ("balanced-data", "unbalanced-data"):  # each seed has other images, and so an embedding of its own
        runs[f"omniglot-{name}"] = Entry(f"-m experiments.ablations {name} --dataset omniglot", (*costs, OWN_EMBEDDING))
    few_shot = "-m experiments.few_shot"
    for name, factor in {"maml": 7, "anil": 1, "meml": 1, "memlx": 2}.items():
        runs[f"few-shot-{name}"] = Entry(f"{few_shot} {name}", (FEW_SHOT.times(factor),))
    runs["few-shot-untrained"] = Entry(
        f"{few_shot} anil --steps 0", (Cost("--test-tasks 200", "--test-tasks 2", (0.3, 0.3, 0.1)),)
    )
    for name in ("cactus-balanced", "cactus-unbalanced"):
        for shots, factor in {5: 7, 15: 18}.items():
            runs[f"{name}-{shots}"] = Entry(
                f"{few_shot} {name} --shots {shots}", (FEW_SHOT.times(factor), ACAI), embedding
            )
    return runs


def colour_runs() -> dict[str, Entry]:
    runs, costs = {}, (COLOUR_NET, COLOUR_TRAINING, COLOUR_TEST)
    embedding = (DEEPCLUSTER._replace(minutes=(3, 2, 0.3)),)
    for dataset in ("mini_imagenet", "slimagenet64", "cifar100", "cub"):
        runs[f"{dataset}-untrained"] = Entry(f"baselines.py frozen --dataset {dataset}", (COLOUR_NET, COLOUR_TEST))
        runs[f"{dataset}-oracle-oml"] = Entry(f"baselines.py oml --dataset {dataset} --oracle", costs)
    for dataset in ("mini_imagenet", "slimagenet64"):
        data, fewer = f"--dataset {dataset}", list[Cost]()
        if dataset == "mini_imagenet":
            data, fewer = f"{data} --clusters 256", [Cost("--clusters 64", "", (0, 0, 0))]
        runs[f"{dataset}-embedding"] = Entry(f"fusion_tasks.py {data}", (*embedding, *fewer))
        for name in ("oml", "meml", "memlx"):
            script, factor = IMAGE_METHODS[name]
            own = (COLOUR_NET, COLOUR_TRAINING.times(factor), COLOUR_TEST)
            runs[f"{dataset}-{name}"] = Entry(f"{script} {data}", (*own, DEEPCLUSTER, *fewer), f"{dataset}-embedding")
            runs[f"{dataset}-oracle-{name}"] = Entry(f"{script} --dataset {dataset} --oracle", own)
    clustered, mini = (*costs, DEEPCLUSTER), "--dataset mini_imagenet"
    for k in CLUSTERS:
        runs[f"mini_imagenet-{k}"] = Entry(f"meml.py {mini} --clusters {k}", clustered, "mini_imagenet-embedding")
    runs["sela-embedding"] = Entry(f"-m experiments.sela {mini}", embedding)
    for name, words in {"oml": "sela-oml", "64": "sela --clusters 64", "256": "sela --clusters 256"}.items():
        runs[f"sela-{name}"] = Entry(f"-m experiments.ablations {words} {mini}", clustered, "sela-embedding")
    runs["cub-grey-untrained"] = Entry("baselines.py frozen --dataset cub --grey", (GREY_NET, COLOUR_TEST))
    for source, target in {"mini_imagenet": "cifar100", "omniglot": "cub"}.items():
        for name in (f"{source}-meml", f"{source}-oracle-meml"):
            runs[f"{name}-to-{target}"] = Entry(f"meml.py --dataset {target}", (COLOUR_TEST,), name)
    return runs


def class_incremental_runs() -> dict[str, Entry]:
    runs = {}
    for dataset, cost in {"mnist": MNIST, "cifar10": CIFAR}.items():
        for method in METHODS:
            command = f"-m experiments.class_incremental {method} --dataset {dataset}"
            costs: tuple[Cost, ...] = (cost.times({"mer": 5, "gem": 3, "hal": 2, "memlx": 2}.get(method, 1)),)
            if method == "ewc":  # after ten steps the gradients are still large, and the paper's penalty diverges
                costs += (Cost("", "--alpha 1", (0, 0, 0)),)
            if method in NO_BUFFER:
                runs[f"{dataset}-{method}"] = Entry(command, costs)
            for buffer in () if method in NO_BUFFER or (dataset, method) == ("cifar10", "mer") else BUFFERS:
                runs[f"{dataset}-{method}-{buffer}"] = Entry(f"{command} --buffer {buffer}", costs)
                if dataset == "mnist" and method in TUNED:
                    runs[f"{dataset}-{method}-tuned-{buffer}"] = Entry(f"{command} --buffer {buffer} --tuned", costs)
    return runs


def text_runs() -> dict[str, Entry]:
    runs = {f"only-{name}": Entry(f"meta_aug.py --only {name} --labels 5", (TEXTS.times(0.2),)) for name in ORDERS[1]}
    for order in ORDERS:
        runs[f"fscl-order{order}"] = Entry(f"baselines.py fscl --order {order}", (TEXTS,))
        for labels in (1, 5):
            data, suffix = f"--order {order} --labels {labels}", f"labels{labels}-order{order}"
            for name, (script, factor) in TEXT_METHODS.items():
                runs[f"{name}-{suffix}"] = Entry(f"{script} {data}", (TEXTS.times(factor),))
            runs[f"recipe-{suffix}"] = Entry(f"-m beyond.texts {data}", (TEXT_RECIPE,))
    for labels in (1, 5):
        data = f"--order 1 --labels {labels}"
        same_encoder = "--encoder intfloat/e5-small-v2 --max-tokens 128"
        runs[f"recipe-frozen-labels{labels}-order1"] = Entry(
            f"baselines.py frozen {data} {same_encoder}", (TEXT_RECIPE,)
        )
        for size in TRAIN_SIZES:
            cost = TEXTS._replace(minutes=(size / 2300, size / 230, 0.3))
            runs[f"size{size}-labels{labels}"] = Entry(f"meta_aug.py {data} --train-size {size}", (cost,))
        for size in set(MEMORIES) - {5}:
            runs[f"memory{size}-labels{labels}"] = Entry(f"meta_aug.py {data} --memory {size}", (TEXTS,))
        for name, words in TEXT_INGREDIENTS.items():
            runs[f"recipe-{name}-labels{labels}-order1"] = Entry(f"-m beyond.texts {data} {words}", (TEXT_RECIPE,))
    return runs


def image_recipe_runs() -> dict[str, Entry]:
    command = "-m beyond.images --dataset omniglot"
    runs = {"recipe-images": Entry(command, (IMAGE_RECIPE,))}
    for name, words in IMAGE_INGREDIENTS.items():
        cost = IMAGE_RECIPE._replace(minutes=(0.5, 5, 0.6))
        runs[f"recipe-images-{name}"] = Entry(f"{command} --quick --ways 200 {words}".strip(), (cost,))
    return runs


RUNS = omniglot_runs() | colour_runs() | class_incremental_runs() | text_runs() | image_recipe_runs()


def is_embedding(name: str) -> bool:
    return name.endswith("-embedding")


def trains_encoder(name: str) -> bool:
    script, method, *_ = RUNS[name].command.split()
    return script == "meta_aug.py" or method in ("pscl", "ss-mtl", "fscl")


def source_of(name: str) -> str | None:
    """The run whose model this one loads."""
    return needs if (needs := RUNS[name].needs) and not is_embedding(needs) else None


def stage(name: str) -> int:
    """Embeddings come first, and the runs that load another's model last."""
    return 1 if is_embedding(name) else 3 if source_of(name) else 2


def home(name: str, budget: str) -> str | None:
    """The budget that a run is filed under. One that a CPU makes at the paper's size is the paper's run."""
    reductions = [cost.cpu for cost in RUNS[source_of(name) or name].costs]
    return budget if budget != "cpu" else None if None in reductions else "cpu" if any(reductions) else "paper"


def folder(name: str, budget: str, seed: int | str) -> str:
    return f"{home(name, budget)}/{name}-{seed}"


def words(name: str, budget: str) -> list[str]:
    added = [] if budget == "paper" else [getattr(cost, budget) for cost in RUNS[name].costs]
    return " ".join([RUNS[name].command, *added]).split()


def options(name: str, budget: str) -> dict[str, list[str]]:
    """The flags of a run as keys of its `config`, each with its values. A flag that comes twice has the later ones."""
    found = re.findall(r"--([\w-]+)((?: (?!--)\S+)*)", " ".join(words(name, budget)))
    return {flag.replace("-", "_"): values.split() for flag, values in found}


def minutes(name: str, budget: str, seed: int) -> float:
    if seed and is_embedding(name):
        return 0.3  # k-means alone
    return sum(cost.minutes[BUDGETS.index(budget)] for cost in RUNS[name].costs)
