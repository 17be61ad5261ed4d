"""The classifier of `beyond learn`, on vectors that are made up."""

import pytest
import torch
import torch.nn.functional as F
from numpy.random import default_rng
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression

from beyond import classifier, examples
from beyond.suggestions import choose
from experiments import own_files

CENTRES = torch.randn(40, 48, generator=torch.Generator().manual_seed(0))


def blobs(sizes, spread, seed):
    labels = torch.repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(labels), 48, generator=torch.Generator().manual_seed(seed))
    return F.normalize(CENTRES[labels] + spread * noise), labels


def fit(x, y, pool=None, names=None):
    pool = x[:0] if pool is None else pool
    return classifier.fit(torch.cat([x, pool]), F.pad(y, (0, len(pool)), value=-1), names)[0]


def accuracy(scorer, x, y):
    return (scorer.scores(x).argmax(1) == y).float().mean().item()


def test_the_regression_is_kernel_ridge_and_its_large_form_is_close(monkeypatch):
    x, y = blobs([100] * 4, 2, 1)
    test, truth = blobs([100] * 4, 2, 2)
    ridge = KernelRidge(alpha=classifier.RIDGE, kernel="rbf", gamma=classifier.LOCALITY / 2)
    expected = torch.tensor(ridge.fit(x, F.one_hot(y)).predict(test)).float()
    landmarks, weights = classifier.regress(x, y)
    assert torch.allclose(classifier.kernel(test, landmarks) @ weights, expected, atol=1e-3)
    monkeypatch.setattr(classifier, "LANDMARKS", 200)
    landmarks, weights = classifier.regress(x, y)
    answers = (classifier.kernel(test, landmarks) @ weights).argmax(1)
    assert len(landmarks) == 200
    assert (answers == truth).sum() >= (expected.argmax(1) == truth).sum() - 8


@pytest.mark.parametrize("shots", [1, 5, 50])
def test_it_is_level_with_logistic_regression(shots):
    x, y = blobs([shots] * 10, 2, 1)
    test, truth = blobs([200] * 10, 2, 2)
    baseline = LogisticRegression(alpha=0.01).fit(x, y).score(test, truth)
    assert accuracy(fit(x, y), test, truth) > baseline - 0.01


@pytest.mark.parametrize("sizes", [[60] * 8, [60] * 16, [200, 100, 60, 40, 30, 20, 20, 20]])
def test_unlabelled_vectors_help_one_label(sizes):
    x, y = blobs([1] * 8, 1.5, 1)
    test = blobs([200] * 8, 1.5, 2)
    assert accuracy(fit(x, y, blobs(sizes, 1.5, 3)[0]), *test) > accuracy(fit(x, y), *test) + 0.05


@pytest.mark.parametrize("shots", [1, 3])
@pytest.mark.parametrize("sizes", [[0] * 14 + [60] * 6, [150, 150], [2] * 14])
def test_a_heap_that_has_too_little_of_most_classes_changes_nothing(shots, sizes):
    x, y = blobs([shots] * 14, 1.2, 1)
    test, _ = blobs([20] * 20, 1.2, 2)
    pool, _ = blobs(sizes, 1.2, 3)
    assert torch.allclose(fit(x, y, pool).confidences(test), fit(x, y).confidences(test), atol=1e-3)


def test_a_gain_that_costs_a_class_is_not_taken():
    truth = torch.tensor([0] * 20 + [1] * 2)
    answers = F.one_hot(torch.ones_like(truth))
    assert classifier.clearly_better(F.one_hot(truth), answers, truth)
    assert not classifier.clearly_better(answers.flip(1), answers, truth)


def test_names_count_only_where_they_fit():
    x, y = blobs([1] * 20, 2, 1)
    test = blobs([50] * 20, 2, 2)
    alone = accuracy(fit(x, y), *test)
    assert accuracy(fit(x, y, names=blobs([1] * 20, 1, 3)[0]), *test) > alone + 0.12
    assert accuracy(fit(x, y, names=F.normalize(CENTRES[20:])), *test) > alone - 0.01


def test_the_estimate_is_of_examples_that_were_held_out():
    x, y = blobs([10] * 20, 2.5, 1)
    scorer, right = classifier.fit(x, y)
    assert len(right) == 200 and accuracy(scorer, x, y) == 1
    true_accuracy = accuracy(scorer, *blobs([100] * 20, 2.5, 2))
    assert right.float().mean().item() == pytest.approx(true_accuracy, abs=0.07)


@pytest.mark.parametrize("spread", [2, 3, 4])
def test_confidence_tracks_accuracy(spread):
    scorer = fit(*blobs([8] * 20, spread, 1))
    x, y = blobs([100] * 20, spread, 2)
    confidence = scorer.confidences(x).amax(1).mean().item()
    assert confidence == pytest.approx(accuracy(scorer, x, y), abs=0.07)


def test_one_label_of_classes_that_overlap_is_cautious():
    scorer = fit(*blobs([1] * 5, 4, 1))
    x, y = blobs([200] * 5, 4, 2)
    confidences = scorer.confidences(x).amax(1)
    assert confidences.max() < 0.8
    assert confidences.mean().item() == pytest.approx(accuracy(scorer, x, y), abs=0.1)


@pytest.mark.parametrize("sizes", [[1], [8], [8, 8], [8] * 5])
def test_what_is_unlike_every_class_has_a_low_confidence(sizes):
    def crowded(sizes, seed):  # as an encoder's vectors are, which all point much the same way
        x, y = blobs(sizes, 0.7, seed)
        return F.normalize(x + 0.2), y

    scorer = fit(*crowded(sizes, 1))
    unlike = scorer.confidences(crowded([0] * 10 + [10] * 30, 2)[0]).amax(1)
    like = scorer.confidences(crowded([100], 3)[0]).amax(1)
    assert unlike.mean() < 0.3 and like.mean() > 2 * unlike.mean()


def test_past_the_limits_the_same_examples_stay_in_any_order(monkeypatch):
    monkeypatch.setattr(examples, "MAX_LABELLED", 20)
    monkeypatch.setattr(examples, "MAX_UNLABELLED", 5)
    rows = [(str(i), label) for i, label in enumerate([0] * 50 + [1] * 3 + [-1] * 30)]

    def add(held, rows):
        texts, labels = zip(*rows, strict=True)
        return examples.add_examples(
            held, texts, labels, lambda new: torch.tensor([[int(text)] for text in new])
        )

    whole = add(examples.NO_EXAMPLES, rows)
    in_parts = add(add(examples.NO_EXAMPLES, rows[40:]), rows[:60])
    assert all(map(torch.equal, whole, in_parts, strict=True))
    assert (whole.labels + 1).bincount().tolist() == [5, 17, 3]
    assert whole.labels.tolist() == [rows[int(row)][1] for row in whole.vectors]


def test_suggestions_cover_the_groups_that_no_class_explains():
    heap, groups = blobs([40] * 8, 0.7, 1)
    chosen = choose(heap, heap[:, :0], heap[:0], 8)
    assert sorted(groups[row] for row, _ in chosen) == list(range(8))
    x, y = blobs([5] * 5, 0.7, 2)
    chosen = choose(heap, fit(x, y).confidences(heap), x, 8)
    assert sorted(groups[row] for row, _ in chosen[:3]) == [5, 6, 7]
    assert chosen[0][1].startswith("typical") and chosen[-1][1] == "doubtful"


def test_the_measurements_run_and_months_equal_one_file():
    names = blobs([1] * 14, 2, 3)[0]
    data = own_files.Data(*blobs([60] * 14, 2, 1), *blobs([30] * 14, 2, 2), names)
    months = own_files.months(data, default_rng(0))
    assert months["months"] == months["backwards"] == months["one file"] > 0.5
    figures = own_files.accuracy(data, 1, default_rng(0))
    assert figures["with both"] > figures["labels alone"]
    off_topic, _ = blobs([0] * 20 + [50] * 4, 1, 4)
    assert own_files.harm(data, 1, default_rng(0), "off-topic", off_topic)["change"] == 0
