"""Our recipes for the papers' two problems."""

import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import beyond
import meml
from beyond import images, texts
from common import Images
from harness.device import choose_compute
from harness.encoder import Encoder, remembering
from harness.files import read_tensors
from tests import tiny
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
    assert kept["means"].shape == (38, 32) and set(kept) == {"means", "offsets", "classes", "scatter", "count", "names"}


def task(seed, labels=1):
    """Four classes, the labelled texts first."""
    truth, generator = torch.arange(4).repeat(100), torch.Generator().manual_seed(seed)
    centres = torch.randn(4, 30, generator=torch.Generator().manual_seed(99))
    return (centres[truth] + 1.8 * torch.randn(400, 30, generator=generator)).double(), truth, truth[: 4 * labels]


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
    texts.add_task(state, first + 5, F.one_hot(truth).double(), torch.arange(4))  # the task's own offset is no matter
    earlier = texts.earlier_means(state, torch.arange(4), 30)
    assert (texts.spread(second, labels[[1, 0, 2, 3]], earlier, []).argmax(1) == truth).double().mean() > 0.8
    assert not texts.earlier_means(state, torch.tensor([7]), 30).any()


def test_every_ingredient_of_the_text_recipe_changes_its_answers(tiny_encoder, benchmark):
    argv = f"--encoder {tiny_encoder} --data-dir {benchmark} --train-size 120 --test-size 150 --labels 1".split()
    changes = [[], ["--unlabelled", "0"], *(["--without", name] for name in texts.INGREDIENTS)]
    assert len({str(texts.main([*argv, *words, *EXACT])["history"]) for words in changes}) == len(changes)


def test_cached_vectors_are_the_encoders_and_a_users_texts_are_never_cached(tiny_encoder):
    encoder, some = Encoder(tiny_encoder, 16, choose_compute("cpu", "fp32")), ["cat dog", "the sun", "cat dog"]
    first = remembering(encoder, Path("cache"))(some)
    torch.testing.assert_close(first, encoder(some))
    encoder.pieces = None  # a second run encodes nothing
    assert torch.equal(remembering(encoder, Path("cache"))(some[::-1]), first.flip(0))
    own = tiny.write_task("own.csv", ["pets", "sky"], 2, 5)
    texts.main(["--encoder", tiny_encoder, "--tasks", own, "--test", own])
    assert not list(Path("runs").rglob("*.sqlite"))


def test_the_eight_turns_are_distinct():
    image = torch.arange(4.0).view(1, 1, 2, 2)
    assert len({tuple(images.turn(image, number).flatten().tolist()) for number in range(8)}) == 8


def test_ward_finds_clusters_that_no_neighbour_links():
    truth = torch.randperm(90) % 3
    found = images.ward(10 * torch.eye(3)[truth] + torch.rand(90, 3), 3)
    assert len(set(zip(truth.tolist(), found.tolist(), strict=True))) == 3


def test_every_ingredient_of_the_image_recipe_changes_its_features(photos):
    argv = [*f"--dataset {photos} --grey --rounds 1 --epochs 1 --test-draws 1 --no-finetune".split(), *EXACT]
    changes = [[], ["--meta-example"], ["--train-size", "40"], *(["--without", name] for name in images.INGREDIENTS)]
    sums, probe = set(), torch.rand(1, 1, 28, 28)
    for number, words in enumerate(changes):
        images.main([*argv, *words, "--clusters", "30", "--out", f"run{number}"])
        model, _ = meml.load_model(Path(f"run{number}"), "beyond.images", images.build_model)
        sums.add(model.eval()(probe).sum().item())
    assert len(sums) == len(changes)


def test_few_shot_scores_of_separable_classes():
    labels = np.arange(20).repeat(20)
    data = Images(F.one_hot(torch.from_numpy(labels)).byte(), labels)
    model, args = meml.Model(torch.nn.Identity(), torch.nn.Sequential()), Namespace(seed=0, test_draws=2)
    pool = meml.Pool(model, data, [0], torch.device("cpu"))
    assert images.few_shot(model, args, pool) == {"1-shot@20": [100] * 2, "5-shot@20": [100] * 2}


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
