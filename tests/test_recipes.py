"""Our recipes for the papers' two problems."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import beyond
from beyond import images, texts
from support.files import read_tensors
from tests.conftest import EXACT, run_with_breaks


def test_the_discriminant_learnt_task_by_task_is_scikit_learns():
    labels = torch.arange(4).repeat_interleave(30)
    x = (torch.randn(4, 6)[labels] + torch.randn(120, 6)).double() @ torch.randn(6, 6).double()
    state = {}
    for classes, features in zip(torch.arange(4).split(2), x.split(60), strict=True):
        texts.add_task(state, features, F.one_hot(labels[:60]).double(), classes)
    expected = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(x, labels).predict_proba(x)
    assert texts.discriminant(state, 0.1)(x).numpy() == pytest.approx(expected, abs=1e-6)


def test_the_text_recipe_resumes_and_keeps_no_text(tiny_encoder, benchmark, monkeypatch):
    argv = f"--encoder {tiny_encoder} --data-dir {benchmark} --train-size 200 --test-size 100".split() + EXACT
    whole = texts.main([*argv, "--out", "whole"])
    assert whole["history"][0]["accuracy"]["yelp"] > 70
    run_with_breaks(monkeypatch, texts.main, [*argv, "--out", "broken"], every=7)
    assert texts.main([*argv, "--out", "broken"])["history"] == whole["history"]
    kept = read_tensors(Path("whole/checkpoint.pt"))
    assert kept["means"].shape == (38, 32) and set(kept) == {"means", "classes", "scatter", "count", "names"}


def test_contrastive_loss_against_a_loop():
    first, second = torch.randn(2, 3, 5)
    views, losses = [*first, *second], []
    for i, view in enumerate(views):
        scores = {
            j: np.exp(F.cosine_similarity(view, other, dim=0).item() / 0.1) for j, other in enumerate(views) if j != i
        }
        losses.append(-np.log(scores[(i + 3) % 6] / sum(scores.values())))
    assert images.contrastive_loss(first, second).item() == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize("colour", [["--grey"], []])
def test_the_image_recipe_resumes_and_serves_as_an_encoder(photos, monkeypatch, colour):
    argv = [*f"--dataset {photos} --rounds 1 --epochs 2 --test-draws 1 --no-finetune".split(), *colour, *EXACT]
    images.main([*argv, "--out", "whole"])
    run_with_breaks(monkeypatch, images.main, [*argv, "--out", "broken"], every=3)
    torch.testing.assert_close(
        *(read_tensors(Path(name, "checkpoint.pt")) for name in ("whole", "broken")), atol=0, rtol=0
    )
    beyond.learn(photos, "model", encoder="whole")
    shutil.rmtree("whole")
    assert beyond.test("model", photos).accuracy > 90
