"""The mathematics of Meta-Aug, and its commands from end to end."""

import copy
import dataclasses
import json
import random
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import baselines
import common
import harness
import meta_aug
from beyond.meta_aug_run import load_meta_aug_run
from harness import Encoder, Run, UserError
from harness import encoder as encoder_module
from harness.device import Compute
from harness.files import read_tensors
from harness.text_sets import NLTK_PACKAGES, ORDERS, nltk_has
from meta_aug import Embedded, Episode
from tests import plain_texts as plain
from tests import tiny
from tests.conftest import EXACT, ROOT, command, cuda, run_with_breaks

CPU = Compute(torch.device("cpu"), bf16=False)
TOPICS = list(tiny.TOPICS)
SETTINGS = meta_aug.Settings(inner_lr=0.01, memory=3, max_tokens=16, no_synonyms=True)


def train(model, episodes, after_step=lambda step, labels: None, **changes):
    settings = dataclasses.replace(SETTINGS, **changes)
    meta_aug.train(model, episodes, settings, Run(CPU), after_step)


@pytest.fixture
def model(tiny_encoder, monkeypatch):
    monkeypatch.setitem(encoder_module.TOKENS_A_PASS, "cpu", 50)  # a few texts make many pieces
    return meta_aug.Model(Encoder(tiny_encoder, 16, CPU), 5)


def two_tasks():
    rng, episodes = random.Random(0), []
    for task, classes in enumerate([[0, 1], [2, 3, 4]]):
        labels = classes * 7
        episodes.append(
            Episode([tiny.sentence(TOPICS[k], rng) for k in labels], labels, classes, task)
        )
        episodes += [
            Episode([tiny.sentence(TOPICS[k], rng) for k in labels], None, classes, task)
            for _ in range(2)
        ]
    return episodes


def weights(module):
    return {name: parameter.detach().clone() for name, parameter in module.named_parameters()}


def test_grouped_encoding_equals_padded_encoding(model):
    texts = [*two_tasks()[0].texts, "", "cat " * 99, "", "ὦ 猫"]
    torch.testing.assert_close(model.embed(texts), plain.embed(model, texts), atol=1e-5, rtol=0)


def test_bf16_vectors_are_close_to_fp32(tiny_encoder):
    texts = [*two_tasks()[0].texts, "", "cat " * 99]
    exact, rounded = (
        Encoder(tiny_encoder, 16, Compute(CPU.device, bf16))(texts) for bf16 in (False, True)
    )
    assert 0 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.02


def test_literal_episodes_equal_algorithm_1_written_plainly(model, monkeypatch):
    monkeypatch.setattr(harness, "adam", torch.optim.SGD)  # Adam would magnify the rounding
    slow = copy.deepcopy(model)
    optimiser = torch.optim.SGD(slow.parameters(), 0.05)
    episodes = two_tasks()

    def take_the_same_step(step, labels):
        augment = partial(meta_aug.augmenter(SETTINGS), step=step)
        plain.literal_episode(slow, optimiser, episodes[step], augment, 0.01, 3)
        assert model.memory == slow.memory

    train(model, episodes, take_the_same_step, literal=True, outer_lr=0.05)
    assert len(slow.memory) == 5
    torch.testing.assert_close(model.prototypes, slow.prototypes, atol=1e-4, rtol=0)
    torch.testing.assert_close(weights(model), weights(slow), atol=1e-5, rtol=0)


def test_outer_gradient_is_the_first_order_one(model):
    train(model, two_tasks()[:1])
    texts, labels = model.read_memory()
    features = meta_aug.embed_lists(model, [texts])
    adapted = meta_aug.inner_loop(model, model.head, features, labels.flip(0), 0.01)
    assert not torch.equal(adapted.weight, model.head.weight)
    expected_loss = F.cross_entropy(model.logits(plain.embed(model, texts), adapted), labels)
    at_adapted = [*model.encoder.parameters(), *model.projection.parameters()]
    at_adapted += adapted.parameters()
    expected = torch.autograd.grad(expected_loss, at_adapted, allow_unused=True)
    optimiser = torch.optim.SGD(model.parameters(), 0)
    loss = meta_aug.outer_step(model, adapted, texts, labels, optimiser)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-4)
    gradients = [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(gradients, list(expected), atol=1e-5, rtol=1e-3)


def test_inner_loop_leaves_the_encoder_untouched_and_memory_within_budget(model, monkeypatch):
    def check_memory(step, labels):
        assert all(1 <= len(set(texts)) == len(texts) <= 3 for texts in model.memory.values())

    before = weights(model)
    monkeypatch.setattr(meta_aug, "outer_step", lambda *_: torch.zeros(()))
    train(model, two_tasks(), check_memory, without=("stay-near",))
    for name, parameter in model.named_parameters():
        assert parameter.grad is None
        assert name.startswith("head") or torch.equal(parameter, before[name])


@torch.no_grad()
def class_means(model, given):
    by_class = [[text for text, label in given if label == k] for k in range(5)]
    return torch.stack([model.embed(texts).mean(0) for texts in by_class])


def test_a_prototype_is_the_mean_of_all_its_texts_and_follows_the_network(model):
    episodes = two_tasks()
    given = []

    def note_labels(step, labels):
        assert set(labels.tolist()) <= set(episodes[step].classes)
        given.extend(zip(episodes[step].texts, labels.tolist(), strict=True))

    train(model, episodes, note_labels, outer_lr=0)
    model.projection[-1].bias.data += 3  # the network changes
    texts, labels = model.read_memory()
    drift = meta_aug.drift(model, Embedded(texts, model.embed(texts).detach(), labels))
    expected = class_means(model, given)
    torch.testing.assert_close(model.prototypes + drift, expected, atol=1e-4, rtol=0)


def test_a_guess_never_evicts_a_true_label(model):
    episodes = two_tasks()
    opening = episodes[0]
    episodes[0] = opening._replace(texts=opening.texts[:4], labels=opening.labels[:4])
    train(model, episodes)
    for label in (0, 1):
        assert set(opening.texts[label:4:2]) < set(model.memory[label])  # and one guess


def test_the_surest_texts_are_the_quarter_with_the_likeliest_labels(model):
    model.counts += 1
    features = torch.zeros(8, 5)
    features[:, 2] = torch.tensor([1.0, 7, 3, 9, 0, 2, 8, 4])
    labels = torch.tensor([2, 2, 2, 0, 2, 2, 2, 2])
    sure = meta_aug.surest(model, torch.nn.Identity(), Embedded(list("abcdefgh"), features, labels))
    assert (sure.texts, sure.labels.tolist()) == (["g", "b"], [2, 2])


@pytest.mark.parametrize("lr", [3e-5, 1e-2])
def test_steps_of_one_size_in_one_direction_end_at_stay_nears_reach(model, lr):
    weight = model.projection[0].weight
    first = weight.detach().clone()
    first_weights = [each.detach().clone() for each in model.weights_of_h()]
    for _ in range(300):
        weight.data += lr
        meta_aug.pull_back(model, first_weights, lr)
    torch.testing.assert_close(weight, first + meta_aug.REACH, atol=1e-5, rtol=0)


def test_a_shared_class_is_split_for_training_and_merged_for_a_test():
    tasks = [
        common.TextTask("shops", [("good shop", 0), ("bad shop", 1)], ["fine shop"]),
        common.TextTask("books", [("bad book", 1), ("news", 2)], ["dull book"]),
    ]
    truth = {"fine shop": 0, "dull book": 1}
    stream = common.split_shared_classes(common.Stream(tasks, {}, ["+", "-", "news"], truth, {}))
    assert stream.classes == ["+", "-", "news", "-"]
    assert stream.tasks[0] == tasks[0]
    assert stream.tasks[1].labelled == [("bad book", 3), ("news", 2)]
    assert stream.truth == {"fine shop": 0, "dull book": 3}
    scores = torch.tensor([[2.0, 0, 1, 3], [2, 1, 0, -torch.inf]])
    merged = common.merging_classes(lambda texts: scores, stream.classes)(["one", "two"])
    assert merged.tolist() == [[2, 3, 1], [2, 1, 0]]


def test_the_default_strong_augmentation_runs_where_wordnet_is_present(files, monkeypatch):
    if not all(map(nltk_has, NLTK_PACKAGES)):
        pytest.skip("WordNet is not installed")
    read = []
    forward = Encoder.forward

    def note_texts(encoder, texts):
        read.extend(texts)
        return forward(encoder, texts)

    monkeypatch.setattr(Encoder, "forward", note_texts)
    assert meta_aug.main(files)["metrics"]["accuracy"] > 60
    vocabulary = " ".join([tiny.FILLERS, *tiny.TOPICS.values()]).split()
    assert len(set(" ".join(read).split()) - set(vocabulary)) > 20  # the synonyms


def test_a_head_from_prototypes_answers_the_nearest(model):
    model.prototypes.normal_()
    meta_aug.set_head(model.head, model.prototypes, meta_aug.SOFT)
    x = torch.randn(100, model.head.in_features)
    assert torch.equal(model.head(x).argmax(1), torch.cdist(x, model.prototypes).argmin(1))


def test_with_equal_lengths_the_nearest_prototype_is_by_cosine():
    prototypes = torch.tensor([[6.0, 0], [0, 2], [0, 0]])  # the last class has not come yet
    assert meta_aug.equal_lengths(prototypes).tolist() == [[4, 0], [0, 4], [0, 0]]


def test_inference_changes_nothing_and_ignores_a_texts_neighbours(model):
    episodes = two_tasks()
    train(model, episodes, outer_lr=1e-3)
    before = copy.deepcopy(model.state_dict())
    texts = episodes[0].texts + episodes[-1].texts
    classify = meta_aug.classifier(model, SETTINGS)
    together = classify(texts)
    assert together.isfinite().all()  # every class of every task competes
    torch.testing.assert_close(
        together, torch.cat([classify([text]) for text in texts]), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_equations_12_and_13_on_a_worked_example():
    assert common.macro_accuracy([0, 0, 0, 1, 9], [0, 0, 0, 4, 4]) == 50
    single, continual = {"a": 80.0, "b": 60.0, "c": 40.0}, {"a": 50.0, "b": 55.0, "c": 45.0}
    log = harness.TaskLog({})
    log.end_task("c", continual)
    assert log.finish(Run(CPU))["metrics"] == {"accuracy": 50}
    assert common.forgetting(single, continual) == 30


# Commands


@pytest.fixture
def small(tiny_encoder, benchmark):
    words = f"--encoder {tiny_encoder} --max-tokens 16 --data-dir {benchmark}"
    return [*words.split(), "--train-size", "100", "--test-size", "40", *EXACT]


@pytest.fixture
def files(tiny_encoder):
    tasks = (
        tiny.write_task("jan.csv", TOPICS[:2], 2, 50),
        tiny.write_task("feb.csv", TOPICS[2:], 2, 40),
    )
    test = tiny.write_task("test.csv", TOPICS, 20, 0)
    return [
        "--tasks",
        *tasks,
        "--test",
        test,
        "--encoder",
        tiny_encoder,
        "--max-tokens",
        "16",
        *EXACT,
    ]


def stored(folder):
    """All that a run has learnt."""
    checkpoint = read_tensors(Path(folder, "checkpoint.pt"))
    tensors = {key: value.tolist() for key, value in checkpoint["model"].items()}
    return tensors, checkpoint["memory"], Path(folder, "encoder/model.safetensors").read_bytes()


def test_the_benchmark_has_33_classes_and_190_labels_in_one_pass(small, capsys):
    result = meta_aug.main([*small, "--order", "2", "--no-synonyms", "--out", "run"])
    assert result["data"]["labelled"] == [70, 50, 20, 25, 25]
    assert result["data"]["unlabelled"] == [30, 50, 80, 75, 75]
    assert [len(entry["accuracy"]) for entry in result["history"]] == [1, 2, 3, 4, 5]
    assert all(set(entry["right"]) == {"pseudo-labels", "memory"} for entry in result["history"])
    memory = stored("run")[1]
    assert len(memory) == 38 and sum(map(len, memory.values())) == 190
    assert all(entry["right"]["memory"] == 100 for entry in result["history"])  # the true labels
    loaded = load_meta_aug_run(Path("run"), CPU)
    assert len(loaded.classes) == loaded.logits(["a text"]).shape[1] == 33
    assert Path("run/accuracy.png").exists()
    printed = capsys.readouterr()
    assert "63.4" in printed.out.splitlines()[-1] and "--no-synonyms" in printed.err


def test_as_printed_the_memory_has_165_texts(small):
    meta_aug.main([*small, "--literal", "--no-synonyms", "--out", "run"])
    assert [len(texts) for texts in stored("run")[1].values()] == [5] * 33


def test_replacing_the_hidden_labels_changes_no_weight(small, monkeypatch):
    argv, load = [*small, "--no-synonyms"], common.load_stream
    true = meta_aug.main([*argv, "--out", "true"])

    def falsified(args):
        stream = load(args)
        return dataclasses.replace(stream, truth=dict.fromkeys(stream.truth, 0))

    monkeypatch.setattr(common, "load_stream", falsified)
    false = meta_aug.main([*argv, "--out", "false"])
    assert stored("true") == stored("false")
    assert true["metrics"] == false["metrics"]
    assert true["history"][0]["right"] != false["history"][0]["right"]


def test_no_task_identity_is_used_at_test_time(files):
    rows = Path("test.csv").read_text().splitlines(keepends=True)
    Path("old.csv").write_text("".join(rows[:41]))
    Path("new.csv").write_text("".join(rows[:1] + rows[41:]))
    pooled = meta_aug.main([*files, "--no-synonyms"])["metrics"]["accuracy"]
    for tests in (["old.csv", "new.csv"], ["new.csv", "old.csv"]):
        parts = meta_aug.main([*files, "--no-synonyms", "--test", *tests])["history"][-1][
            "accuracy"
        ]
        assert (2 * parts["old.csv"] + 3 * parts["new.csv"]) / 5 == pytest.approx(pooled, abs=0.01)


def test_each_ablation_flag_changes_the_computation(small):
    variants = [
        "",
        "--no-augmentation",
        "--no-prototype-labels",
        "--meta-augmentation none",
        "--meta-augmentation weak",
        "--train-size 90",
        "--memory 1",
        "--labels 1",
        "--only agnews",
        "--inner-lr 0.1",
        "--literal",
        *(f"--without {name}" for name in meta_aug.DEVIATIONS),
    ]
    learnt = []
    for number, words in enumerate(variants):
        synonyms = ["--no-synonyms"] * (words != "--no-augmentation")
        meta_aug.main(
            [
                *small,
                "--test-size",
                "2",
                "--outer-lr",
                "1e-2",
                *synonyms,
                *words.split(),
                "--out",
                str(number),
            ]
        )
        scores = load_meta_aug_run(Path(str(number)), CPU).logits(["a text"])
        learnt.append(repr(scores.tolist()))
    assert len(set(learnt)) == len(variants)


def test_a_stopped_run_ends_as_an_unbroken_one(files, monkeypatch):
    whole = meta_aug.main([*files, "--no-synonyms", "--out", "whole"])
    phases = run_with_breaks(
        monkeypatch, meta_aug.main, [*files, "--no-synonyms", "--out", "broken"], every=1
    )
    assert phases == {"train", "test 1", "test 2"}
    assert stored("whole") == stored("broken")
    assert json.loads(Path("broken/result.json").read_text())["history"] == whole["history"]


def test_a_checkpoint_with_other_classes_is_refused_in_one_line(small, monkeypatch):
    argv = [*small, "--no-synonyms", "--out", "run"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(common, "split_shared_classes", lambda stream: stream)  # as in format 1
        patch.setattr(harness.TaskLog, "finish", lambda *_: 1 / 0)
        meta_aug.main(argv)
    with pytest.raises(UserError, match="a model of another shape"):
        meta_aug.main(argv)


def test_the_command_learns_users_files_and_workers_change_nothing(files):
    process = command("meta_aug.py", *files, "--no-synonyms", "--workers", "1", "--out", "ahead")
    assert process.returncode == 0, process.stderr
    assert float(process.stdout.split()[-1]) > 60
    meta_aug.main([*files, "--no-synonyms", "--out", "inline"])
    assert stored("ahead") == stored("inline")


@cuda
def test_cuda_scores_as_the_cpu_does(files):
    scores = [
        meta_aug.main([*files, "--no-synonyms", "--device", name, "--out", name])
        for name in ("cpu", "cuda")
    ]
    assert scores[1]["metrics"]["accuracy"] == pytest.approx(
        scores[0]["metrics"]["accuracy"], abs=3
    )


def test_a_later_file_may_have_no_label_but_the_first_may_not(files):
    tiny.write_task("blank.csv", TOPICS[:2], 0, 10)
    assert meta_aug.main([*files, "--no-synonyms", "--tasks", "jan.csv", "feb.csv", "blank.csv"])[
        "metrics"
    ]
    with pytest.raises(UserError, match=r"blank\.csv has no label"):
        meta_aug.main([*files, "--no-synonyms", "--tasks", "blank.csv", "jan.csv", "--out", "run"])
    with pytest.raises(UserError, match="cannot load the encoder"):
        meta_aug.main([*files, "--no-synonyms", "--encoder", str(Path.cwd()), "--out", "run"])
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("words", "steps", "labelled"),
    [("pscl", 5, 190), ("pscl --equal-steps", 10, 380), ("ss-mtl", 10, 190), ("fscl", 10, 500)],
)
def test_baselines_differ_in_their_episodes_alone(small, monkeypatch, words, steps, labelled):
    seen = []
    real_train = meta_aug.train

    def note_episodes(model, episodes, *others, **saved):
        seen.extend(episodes)
        real_train(model, episodes, *others, **saved)

    monkeypatch.setattr(meta_aug, "train", note_episodes)
    result = baselines.main([*words.split(), *small, "--no-synonyms"])
    assert len(result["history"][-1]["accuracy"]) == 5
    assert (len(seen), sum(len(episode.labels or []) for episode in seen)) == (steps, labelled)
    assert all(episode.labels for episode in seen) == (words != "ss-mtl")


def test_frozen_is_the_nearest_mean_of_the_labelled_texts(files, tiny_encoder):
    stream = common.load_stream(harness.read_flags(harness.TextSettings, files, None))
    encoder, labelled = (
        Encoder(tiny_encoder, 16, CPU),
        stream.tasks[0].labelled + stream.tasks[1].labelled,
    )
    means = torch.stack(
        [encoder([text for text, label in labelled if label == k]).mean(0) for k in range(5)]
    )
    right = [
        torch.cosine_similarity(encoder([text]), means).argmax() == k
        for text, k in stream.tests["test.csv"]
    ]
    assert baselines.main(["frozen", *files])["metrics"]["accuracy"] == pytest.approx(sum(right))


def test_forgetting_is_measured_against_single_task_runs(small, capsys):
    argv = [*small, "--no-synonyms"]
    single = [
        meta_aug.main([*argv, "--only", name, "--out", name])["metrics"]["accuracy"]
        for name in ORDERS[1]
    ]
    result = meta_aug.main([*argv, "--singles", *ORDERS[1]])
    lost = sum(single) - sum(result["history"][-1]["accuracy"].values())
    assert f"forgetting {lost:.1f}" in capsys.readouterr().out
    with pytest.raises(UserError, match="lacks a run of agnews"):
        meta_aug.main([*argv, "--singles", "yelp"])


def test_the_built_in_docstrings_need_no_data(tiny_encoder):
    argv = f"frozen --docstrings --encoder {tiny_encoder} --data-dir nowhere"
    argv += " --train-size 30 --test-size 30"
    assert baselines.main(argv.split())["data"]["labelled"] == [20, 15, 15]


@pytest.mark.parametrize(
    "words",
    [
        "--test a.csv",
        "--tasks a.csv --labels 1",
        "--no-augmentation --no-synonyms",
        "--literal --without own-classes",
        "--outer-lr 0 --without stay-near",
        "--without prototype-head equal-lengths",
        "--order 2 --only yelp",
        "--encoding cp1252",
        "--docstrings --singles run",
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(words):
    with pytest.raises(UserError, match="has no effect"):
        meta_aug.main([*words.split(), "--no-synonyms"])


def test_files_in_another_encoding_are_read_with_the_flag():
    Path("jan.csv").write_bytes("text,label\ncafé noir,thé\n".encode("cp1252"))
    flags = ["--tasks", "jan.csv", "--encoding", "cp1252"]
    stream = common.load_stream(harness.read_flags(meta_aug.Settings, flags, None))
    assert (stream.classes, stream.tasks[0].labelled) == (["thé"], [("café noir", 0)])


def test_a_run_of_format_1_opens_with_its_recorded_answers():
    shutil.copytree(ROOT / "tests/fixtures/run-1-meta-aug", ".", dirs_exist_ok=True)
    recorded = json.loads(Path("answers.json").read_text())
    run = load_meta_aug_run(Path("run"), CPU)
    assert run.classes == recorded["classes"]
    assert (run.text_columns, run.label_column) == (["text"], "label")
    probabilities = run.logits(recorded["texts"]).softmax(dim=1)
    expected = torch.tensor(recorded["probabilities"])
    torch.testing.assert_close(probabilities, expected, atol=1e-4, rtol=0)

    argv = recorded["command"].split()
    with pytest.raises(UserError, match="--accept-new-code"):
        meta_aug.main(argv)
    repeated = meta_aug.main([*argv, "--accept-new-code"])
    assert (repeated["format"], repeated["metrics"]["accuracy"]) == (1, recorded["accuracy"])
    with pytest.raises(UserError, match="other settings"):
        meta_aug.main([*argv, "--accept-new-code", "--literal"])
