"""The mathematics of Meta-Aug, and its commands from end to end."""

import copy
import dataclasses
import json
import random
from argparse import Namespace
from pathlib import Path

import pytest
import torch

import baselines
import common
import meta_aug
from meta_aug import Episode
from harness import encoder as encoder_module
from harness.device import Compute, adam
from harness.encoder import Encoder
from harness.files import read_tensors
from harness.messages import UserError
from tests import plain_texts as plain
from tests import tiny
from tests.conftest import EXACT, command, cuda, run_with_breaks

CPU = Compute(torch.device("cpu"), bf16=False)
TOPICS = list(tiny.TOPICS)


def settings(**changes):
    values = {"deviations": meta_aug.DEVIATIONS, "inner_lr": 0.01, "memory": 3, "seed": 0, "max_tokens": 16}
    values |= {"no_augmentation": False, "no_prototype_labels": False, "meta_augmentation": "strong"}
    return Namespace(**values | {"no_synonyms": True, "workers": 0} | changes)


@pytest.fixture
def model(tiny_encoder, monkeypatch):
    monkeypatch.setitem(encoder_module.TOKENS_A_PASS, "cpu", 50)  # so that a few texts already make several pieces
    return meta_aug.Model(Encoder(tiny_encoder, 16, CPU), 5)


def two_tasks():
    rng, episodes = random.Random(0), []
    for task, classes in enumerate([[0, 1], [2, 3, 4]]):
        labels = classes * 7
        episodes.append(Episode([tiny.sentence(TOPICS[k], rng) for k in labels], labels, classes, task))
        episodes += [Episode([tiny.sentence(TOPICS[k], rng) for k in labels], None, classes, task) for _ in range(2)]
    return episodes


def weights(module):
    return {name: parameter.detach().clone() for name, parameter in module.named_parameters()}


def test_grouped_encoding_equals_padded_encoding(model):
    texts = [*two_tasks()[0].texts, "", "cat " * 99, "", "ὦ 猫"]
    torch.testing.assert_close(model.embed(texts), plain.embed(model, texts), atol=1e-5, rtol=0)


def test_bf16_vectors_are_close_to_fp32(tiny_encoder):
    texts = [*two_tasks()[0].texts, "", "cat " * 99]
    exact, rounded = (Encoder(tiny_encoder, 16, Compute(CPU.device, bf16))(texts) for bf16 in (False, True))
    assert 0 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.02


def test_literal_episodes_equal_algorithm_1_written_plainly(model):
    args, slow = settings(deviations=[]), copy.deepcopy(model)
    augment = meta_aug.Augmenter(args)
    optimisers = [torch.optim.SGD(each.parameters(), 0.05) for each in (model, slow)]
    for augment.step, episode in enumerate(two_tasks()):
        adapted, _ = meta_aug.learn_from(model, episode, augment, args)
        meta_aug.outer_step(model, adapted, optimisers[0], augment, args)
        plain.literal_episode(slow, optimisers[1], episode, augment, args.inner_lr, args.memory)
        assert model.memory == slow.memory
    torch.testing.assert_close(model.prototypes, slow.prototypes, atol=1e-4, rtol=0)
    torch.testing.assert_close(weights(model), weights(slow), atol=1e-5, rtol=0)


def test_outer_gradient_is_the_first_order_one(model):
    args = settings()
    adapted, _ = meta_aug.learn_from(model, two_tasks()[0], meta_aug.Augmenter(args), args)
    texts, labels = model.remembered()
    assert not torch.equal(adapted.weight, model.head.weight)
    loss = torch.nn.functional.cross_entropy(model.logits(plain.embed(model, texts), adapted), labels)
    at_adapted = [*model.encoder.parameters(), *model.projection.parameters(), *adapted.parameters()]
    expected = torch.autograd.grad(loss, at_adapted, allow_unused=True)
    assert meta_aug.outer_gradient(model, adapted, texts, labels).item() == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected), atol=1e-5, rtol=1e-3)


def test_inner_loop_leaves_the_encoder_untouched_and_memory_within_budget(model):
    args, before = settings(), weights(model)
    for episode in two_tasks():
        meta_aug.learn_from(model, episode, meta_aug.Augmenter(args), args)
        assert all(1 <= len(set(texts)) == len(texts) <= args.memory for texts in model.memory.values())
    for name, parameter in model.named_parameters():
        assert parameter.grad is None
        assert name.startswith("head") or torch.equal(parameter, before[name])


def test_a_prototype_is_the_mean_of_all_its_texts_and_follows_the_network(model):
    args, given = settings(), []
    for episode in two_tasks():
        _, labels = meta_aug.learn_from(model, episode, meta_aug.Augmenter(args), args)
        assert set(labels.tolist()) <= set(episode.classes)
        given += zip(episode.texts, labels.tolist(), strict=True)
    model.projection[-1].bias.data += 3  # the network changes
    texts, labels = model.remembered()
    model.prototypes += meta_aug.drift(model, model.embed(texts).detach(), labels)
    means = torch.stack([model.embed([text for text, label in given if label == k]).mean(0) for k in range(5)])
    torch.testing.assert_close(model.prototypes, means, atol=1e-4, rtol=0)


def test_a_head_from_prototypes_answers_the_nearest(model):
    model.prototypes.normal_()
    meta_aug.set_rows(model.head, model.prototypes, list(range(5)))
    x = torch.randn(100, model.head.in_features)
    assert torch.equal(model.head(x).argmax(1), torch.cdist(x, model.prototypes).argmin(1))


def test_inference_changes_nothing_and_ignores_a_texts_neighbours(model):
    args, episodes = settings(), two_tasks()
    augment, optimiser = meta_aug.Augmenter(args), adam(model.parameters(), 1e-3)
    for episode in episodes:
        meta_aug.outer_step(model, meta_aug.learn_from(model, episode, augment, args)[0], optimiser, augment, args)
    before, texts = copy.deepcopy(model.state_dict()), episodes[0].texts + episodes[-1].texts
    classify = meta_aug.classifier(model, args)
    together = classify(texts)
    assert together.isfinite().all()  # every class of every task competes
    torch.testing.assert_close(together, torch.cat([classify([text]) for text in texts]), atol=1e-4, rtol=0)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_equations_12_and_13_on_a_worked_example():
    assert common.macro_accuracy([0, 0, 0, 1, 9], [0, 0, 0, 4, 4]) == 50
    single, continual = {"a": 80.0, "b": 60.0, "c": 40.0}, {"a": 50.0, "b": 55.0, "c": 45.0}
    assert common.average_accuracy(continual) == 50
    assert common.forgetting(single, continual) == 30


# Commands


@pytest.fixture
def small(tiny_encoder, benchmark):
    words = f"--encoder {tiny_encoder} --max-tokens 16 --data-dir {benchmark} --train-size 100 --test-size 40"
    return [*words.split(), *EXACT]


@pytest.fixture
def files(tiny_encoder):
    tasks = tiny.write_task("jan.csv", TOPICS[:2], 2, 50), tiny.write_task("feb.csv", TOPICS[2:], 2, 40)
    test = tiny.write_task("test.csv", TOPICS, 20, 0)
    return ["--tasks", *tasks, "--test", test, "--encoder", tiny_encoder, "--max-tokens", "16", *EXACT]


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
    assert len(memory) == 33 and sum(map(len, memory.values())) == 165
    assert Path("run/accuracy.png").exists()
    printed = capsys.readouterr()
    assert "63.4" in printed.out.splitlines()[-1] and "--no-synonyms" in printed.err


def test_replacing_the_hidden_labels_changes_no_weight(small, monkeypatch):
    argv, load = [*small, "--no-synonyms"], meta_aug.load_stream
    true = meta_aug.main([*argv, "--out", "true"])

    def falsified(args):
        stream = load(args)
        return dataclasses.replace(stream, truth=dict.fromkeys(stream.truth, 0))

    monkeypatch.setattr(meta_aug, "load_stream", falsified)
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
        parts = meta_aug.main([*files, "--no-synonyms", "--test", *tests])["history"][-1]["accuracy"]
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
            [*small, "--test-size", "2", "--outer-lr", "1e-2", *synonyms, *words.split(), "--out", str(number)]
        )
        learnt.append(repr(stored(str(number))[:2]))
    assert len(set(learnt)) == len(variants)


def test_a_stopped_run_ends_as_an_unbroken_one(files, monkeypatch):
    whole = meta_aug.main([*files, "--no-synonyms", "--out", "whole"])
    phases = run_with_breaks(monkeypatch, meta_aug.main, [*files, "--no-synonyms", "--out", "broken"], every=1)
    assert phases == {"train", "test 1", "test 2"}
    assert stored("whole") == stored("broken")
    assert json.loads(Path("broken/result.json").read_text())["history"] == whole["history"]


def test_the_command_learns_users_files_and_workers_change_nothing(files):
    process = command("meta_aug.py", *files, "--no-synonyms", "--workers", "1", "--out", "ahead")
    assert process.returncode == 0, process.stderr
    assert float(process.stdout.split()[-1]) > 60
    meta_aug.main([*files, "--no-synonyms", "--out", "inline"])
    assert stored("ahead") == stored("inline")


@cuda
def test_cuda_scores_as_the_cpu_does(files):
    scores = [meta_aug.main([*files, "--no-synonyms", "--device", name, "--out", name]) for name in ("cpu", "cuda")]
    assert scores[1]["metrics"]["accuracy"] == pytest.approx(scores[0]["metrics"]["accuracy"], abs=3)


def test_a_later_file_may_have_no_label_but_the_first_may_not(files):
    tiny.write_task("blank.csv", TOPICS[:2], 0, 10)
    assert meta_aug.main([*files, "--no-synonyms", "--tasks", "jan.csv", "feb.csv", "blank.csv"])["metrics"]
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
    seen, learn_from = [], meta_aug.learn_from
    monkeypatch.setattr(meta_aug, "learn_from", lambda *args: seen.append(args[1]) or learn_from(*args))
    result = baselines.main([*words.split(), *small, "--no-synonyms"])
    assert len(result["history"][-1]["accuracy"]) == 5
    assert (len(seen), sum(len(episode.labels or []) for episode in seen)) == (steps, labelled)
    assert all(episode.labels for episode in seen) == (words != "ss-mtl")


def test_frozen_is_the_nearest_mean_of_the_labelled_texts(files, tiny_encoder):
    stream = common.load_files([Path("jan.csv"), Path("feb.csv")], [Path("test.csv")], ["text"], "label", 0)
    encoder, labelled = Encoder(tiny_encoder, 16, CPU), stream.tasks[0].labelled + stream.tasks[1].labelled
    means = torch.stack([encoder([text for text, label in labelled if label == k]).mean(0) for k in range(5)])
    right = [torch.cosine_similarity(encoder([text]), means).argmax() == k for text, k in stream.tests["test.csv"]]
    assert baselines.main(["frozen", *files])["metrics"]["accuracy"] == pytest.approx(sum(right))


def test_forgetting_is_measured_against_single_task_runs(small, capsys):
    argv = [*small, "--no-synonyms"]
    single = [meta_aug.main([*argv, "--only", name, "--out", name])["metrics"]["accuracy"] for name in common.ORDERS[1]]
    result = meta_aug.main([*argv, "--singles", *common.ORDERS[1]])
    assert f"forgetting {sum(single) - sum(result['history'][-1]['accuracy'].values()):.1f}" in capsys.readouterr().out
    with pytest.raises(UserError, match="lacks a run of agnews"):
        meta_aug.main([*argv, "--singles", "yelp"])


def test_the_built_in_docstrings_need_no_data(tiny_encoder):
    argv = f"frozen --docstrings --encoder {tiny_encoder} --train-size 30 --test-size 30 --data-dir nowhere"
    assert baselines.main(argv.split())["data"]["labelled"] == [20, 15, 15]


@pytest.mark.parametrize(
    "words",
    ["--test a.csv", "--tasks a.csv --labels 1", "--no-augmentation --no-synonyms", "--literal --without own-classes"],
)
def test_a_flag_that_would_be_ignored_is_refused(words):
    with pytest.raises(UserError, match="has no effect"):
        meta_aug.main([*words.split(), "--no-synonyms"])
