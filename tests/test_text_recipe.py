"""Our recipe for Meta-Aug's problem."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from beyond import texts
from harness.files import read_tensors
from tests import tiny
from tests.conftest import EXACT, run_with_breaks


def test_the_discriminant_learnt_task_by_task_is_scikit_learns():
    labels = torch.arange(4).repeat_interleave(30)
    x = (torch.randn(4, 6)[labels] + torch.randn(120, 6)).double() @ torch.randn(6, 6).double()
    state = {}
    for classes, features in zip(torch.arange(4).split(2), x.split(60), strict=True):
        texts.add_task(state, features, F.one_hot(labels[:60]).double(), classes)
    expected = (
        LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(x, labels).predict_proba(x)
    )
    assert texts.discriminant(state, 0.1)(x).numpy() == pytest.approx(expected, abs=1e-6)


def test_the_text_recipe_resumes_and_keeps_no_text(tiny_encoder, benchmark, monkeypatch):
    argv = f"--encoder {tiny_encoder} --data-dir {benchmark}".split()
    argv += ["--train-size", "200", "--test-size", "100", *EXACT]
    whole = texts.main([*argv, "--out", "whole"])
    assert whole["history"][0]["accuracy"]["yelp"] > 70
    run_with_breaks(monkeypatch, texts.main, [*argv, "--out", "broken"], every=7)
    assert texts.main([*argv, "--out", "broken"])["history"] == whole["history"]
    kept = read_tensors(Path("whole/checkpoint.pt"))
    assert kept["means"].shape == (38, 32) and set(kept) == {
        "means",
        "offsets",
        "classes",
        "scatter",
        "count",
        "names",
    }


def task(seed, labels=1):
    """Four classes, the labelled texts first."""
    truth, generator = torch.arange(4).repeat(100), torch.Generator().manual_seed(seed)
    centres = torch.randn(4, 30, generator=torch.Generator().manual_seed(99))
    return (
        (centres[truth] + 1.8 * torch.randn(400, 30, generator=generator)).double(),
        truth,
        truth[: 4 * labels],
    )


@pytest.mark.parametrize("seed", range(3))
def test_spreading_keeps_the_labels_balances_the_rest_and_beats_the_nearest_label(seed):
    features, truth, labels = task(seed)
    shares = texts.spread(features, labels, torch.zeros(4, 30).double(), [])
    assert torch.equal(shares[:4], torch.eye(4).double())
    assert shares.sum(0).tolist() == pytest.approx([100] * 4, rel=0.15)
    nearest = torch.cdist(features, features[:4]).argmin(1)
    assert (shares.argmax(1) == truth).sum() > (nearest == truth).sum() + 40


def test_an_earlier_task_outweighs_two_swapped_labels():
    (first, truth, _), (second, _, labels), state = task(0), task(1), {}
    texts.add_task(
        state, first + 5, F.one_hot(truth).double(), torch.arange(4)
    )  # 5: its own offset
    earlier = texts.earlier_means(state, torch.arange(4), 30)
    assert (
        texts.spread(second, labels[[1, 0, 2, 3]], earlier, []).argmax(1) == truth
    ).double().mean() > 0.8
    assert not texts.earlier_means(state, torch.tensor([7]), 30).any()


def test_every_ingredient_of_the_text_recipe_changes_its_answers(tiny_encoder, benchmark):
    argv = f"--encoder {tiny_encoder} --data-dir {benchmark} --labels 1".split()
    argv += ["--train-size", "120", "--test-size", "150"]
    changes = [[], ["--unlabelled", "0"], *(["--without", name] for name in texts.INGREDIENTS)]
    assert len({str(texts.main([*argv, *words, *EXACT])["history"]) for words in changes}) == len(
        changes
    )


def test_a_users_texts_are_never_cached(tiny_encoder):
    own = tiny.write_task("own.csv", ["pets", "sky"], 2, 5)
    assert texts.main(["--encoder", tiny_encoder, "--tasks", own, "--test", own])["metrics"]
    assert not list(Path("runs").rglob("vectors-*"))
