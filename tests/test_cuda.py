"""Every method takes a few steps on a card: a real one if there is one, and always a pretend one.

`bash run_all.sh test -k cuda` runs these. They make their own data, and download nothing.
"""

import importlib
import math
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

import harness
import meml
from experiments import ablations, class_incremental, few_shot
from harness import plots, runs
from tests import pretend_card, tiny
from tests.conftest import cuda, run_with_breaks, write_classes
from tests.pretend_card import CardError

# A graph is recorded when a shape comes again, which the equal tasks of --oracle make sure of.
COLOUR = "--dataset {data}/photos"
GREY = f"{COLOUR} --grey"
TEST = "--ways 2 --test-draws 1"
TRAIN = "--filters 4 --steps 3"
ORACLE = f"{GREY} {TRAIN} {TEST} --oracle --no-finetune"
CLUSTERS = "--embedding-steps 3 --clusters 2"
CLUSTERED = f"{GREY} {TRAIN} {TEST} {CLUSTERS} --embedding deepcluster --no-finetune"
FEW_SHOT = f"{COLOUR} {TRAIN} --ways 2 --shots 1 --tasks 1 --inner-steps 1 --test-tasks 1"
RECIPE = "--rounds 1 --epochs 1 --train-size 16"
SMALL_TEXTS = "--only agnews --train-size 30 --test-size 8 --encoder {data}/text-encoder"
META_AUG = f"{SMALL_TEXTS} --no-synonyms --workers 0"

WITH_GRAPHS = {
    "meml": f"meml {GREY} {TRAIN} {TEST} --oracle --schedule anneal",
    "memlx": f"meml {COLOUR} {TRAIN} {TEST} --oracle --no-finetune --memlx",
    "oml": f"baselines oml {ORACLE}",
    "anml": f"baselines anml {ORACLE}",
    "acai": f"fusion_tasks {GREY} {CLUSTERS} --embedding acai",
    "recipe": f"beyond.images {GREY} {TEST} {RECIPE} --meta-example --no-finetune",
}
WITHOUT_GRAPHS = {
    "deepcluster": f"meml {CLUSTERED}",
    "contrastive": f"fusion_tasks {COLOUR} {CLUSTERS} --embedding contrastive",
    "frozen-images": f"baselines frozen {GREY} {TEST} --features pixels --no-finetune",
    "meta-aug": f"meta_aug {META_AUG}",
    "meta-aug-literal": f"meta_aug {META_AUG} --literal",
    "pscl": f"baselines pscl {META_AUG}",
    "ss-mtl": f"baselines ss-mtl {META_AUG}",
    "fscl": f"baselines fscl {META_AUG}",
    "frozen-texts": f"baselines frozen {SMALL_TEXTS}",
    "recipe-texts": f"beyond.texts {SMALL_TEXTS}",
}
for name in ablations.methods():
    if name.startswith("sela"):
        flags = CLUSTERED.replace("--embedding deepcluster", "")
        WITHOUT_GRAPHS[name] = f"experiments.ablations {name} {flags}"
    elif name == "threshold":
        WITHOUT_GRAPHS[name] = f"experiments.ablations {name} {CLUSTERED}"
    else:
        WITH_GRAPHS[name] = f"experiments.ablations {name} {ORACLE}"
for name in few_shot.METHODS:
    flags = f"{CLUSTERS} --embedding deepcluster" if name.startswith("cactus") else ""
    table = WITHOUT_GRAPHS if name == "cactus-unbalanced" else WITH_GRAPHS
    table[f"few-shot-{name}"] = f"experiments.few_shot {name} {FEW_SHOT} {flags}"
for name in class_incremental.METHODS:
    flags = "--batch 2" + " --buffer 10" * (name not in class_incremental.NO_BUFFER)
    WITHOUT_GRAPHS[f"incremental-{name}"] = f"experiments.class_incremental {name} {flags}"
COMMANDS = WITH_GRAPHS | WITHOUT_GRAPHS

TOO_SLOW_TO_PRETEND = {"meta-aug-workers": f"meta_aug {SMALL_TEXTS} --no-synonyms --workers 2"}
for name in ("memlx", "icarl", "ewc"):  # between them, all that ResNet-18 is asked to do
    flags = "--dataset cifar10 --epochs 1"
    TOO_SLOW_TO_PRETEND[f"cifar10-{name}"] = f"experiments.class_incremental {name} {flags}"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    write_classes(folder / "photos", "abcdefghij", images=10)
    for dataset in ("mnist", "cifar10"):
        for split in ("train", "test"):
            write_classes(folder / dataset / split, "0123456789", images=2)
    tiny.write_benchmark(folder / "text")
    tiny.write_task(folder / "texts.csv", ["pets", "food"], labelled=3, unlabelled=3)
    tiny.build_encoder(folder / "text-encoder")
    tiny.build_photo_encoder(folder / "photo-encoder")
    return folder


@pytest.fixture
def pretend(monkeypatch):
    # These three only save time.
    monkeypatch.setattr(plots, "picture", lambda *args: nullcontext(Mock()))
    monkeypatch.setattr(plots, "accuracy_curves", Mock())
    monkeypatch.setattr(runs, "fingerprint", lambda script: {})
    with pretend_card.install(monkeypatch) as card:
        yield card


def parse(line, data, device, precision):
    """A command's `main`, and its arguments."""
    module, *words = (word.format(data=data) for word in line.split())
    words += ["--device", device, "--precision", precision, "--out", precision]
    words += ["--data-dir", str(data), "--cache-dir", str(data / f"cache-{device}")]
    return importlib.import_module(module).main, words


def take_steps(line, data, device, precision):
    main, argv = parse(line, data, device, precision)
    result = main(argv)
    assert result["environment"]["device"] == device.split(":")[0]
    assert result["metrics"]
    assert all(map(math.isfinite, result["metrics"].values()))


def use_models(data, device, precision):
    """`beyond`'s commands, with each kind of encoder, and with a run of Meta-Aug."""

    def beyond(line):
        words = [word.format(data=data) for word in line.split()]
        main = importlib.import_module("beyond.commands").main
        main([*words, "--device", device, "--precision", precision])

    take_steps(COMMANDS["oml"].replace("baselines oml", "meml"), data, device, "fp32")
    take_steps(COMMANDS["pscl"], data, device, "auto")
    encoders = {"{data}/photo-encoder": "photos", "fp32": "photos"}
    encoders["{data}/text-encoder"] = "texts.csv"
    for number, (encoder, examples) in enumerate(encoders.items()):
        beyond(f"learn {{data}}/{examples} --encoder {encoder} --out model-{number}")
        beyond(f"predict model-{number} {{data}}/{examples}")
    beyond("suggest model-2 {data}/texts.csv --count 2")
    beyond("predict auto {data}/texts.csv")


def resume(line, data, device, monkeypatch):
    main, argv = parse(line, data, device, "fp32")
    assert run_with_breaks(monkeypatch, main, argv, every=2)


RESUMED = ["oml", "incremental-derpp", "meta-aug"]


# On a real card


@cuda
@pytest.mark.parametrize("name", COMMANDS | TOO_SLOW_TO_PRETEND)
def test_a_method_runs_on_the_card(name, data, capsys):
    for precision in ("fp32", "bf16") if torch.cuda.is_bf16_supported(False) else ("fp32",):
        take_steps((COMMANDS | TOO_SLOW_TO_PRETEND)[name], data, "cuda", precision)
    assert "without CUDA graphs" not in capsys.readouterr().err


@cuda
def test_models_learn_and_predict_on_the_card(data):
    use_models(data, "cuda", "auto")


@cuda
@pytest.mark.parametrize("name", RESUMED)
def test_a_run_resumes_on_the_card(name, data, monkeypatch):
    resume(COMMANDS[name], data, "cuda", monkeypatch)


# On a pretend one, which has a cache of its own because it is called cuda:0


@pytest.mark.parametrize("name", COMMANDS)
def test_a_method_runs_on_a_pretend_card(name, data, pretend):
    take_steps(COMMANDS[name], data, "cuda:0", "fp32")
    assert pretend.graphs or name not in WITH_GRAPHS


def test_models_learn_and_predict_on_a_pretend_card(data, pretend):
    use_models(data, "cuda:0", "auto")


@pytest.mark.parametrize("name", RESUMED)
def test_a_run_resumes_on_a_pretend_card(name, data, pretend, monkeypatch):
    resume(COMMANDS[name], data, "cuda:0", monkeypatch)


FAULTS = {
    "a tensor left on the host": lambda x: x + torch.zeros(x.shape),
    "a card's index into the host": lambda x: x + torch.zeros(9)[x.argmin(dim=1)],
    "NumPy": lambda x: x + x.detach().numpy().sum(),
    "a number read in a graph": lambda x: x * x.sum().item(),
    "a list read in a graph": lambda x: x * len(x.tolist()),
    "a branch in a graph": lambda x: x if x.sum() > 0 else -x,
    "a mask in a graph": lambda x: x + x[x > 0].sum(),
    "a copy in a graph": lambda x: x + torch.zeros(x.shape).to(x.device),
    "noise in a graph": lambda x: x + torch.rand_like(x),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_pretend_card_finds_a_planted_fault(fault, data, pretend, monkeypatch):
    pool = meml.meta_example
    monkeypatch.setattr(meml, "meta_example", lambda *args: FAULTS[fault](pool(*args)))
    with pytest.raises(CardError):
        take_steps(f"meml {ORACLE}", data, "cuda:0", "fp32")


def test_a_step_that_cannot_be_recorded_goes_on_without_graphs(pretend, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=RuntimeError("no capture")))
    double = harness.graphed(lambda x: 2 * x)
    assert [double(torch.tensor(x, device="cuda")).item() for x in (1, 2, 3)] == [2, 4, 6]
    message = "Going on without CUDA graphs, which is slower: no capture\n"
    assert capsys.readouterr().err == message
