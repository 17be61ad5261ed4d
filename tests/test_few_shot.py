"""N-way K-shot learning: its gradients, its tasks, and its commands."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import default_rng

from common import Images
from experiments import few_shot
from fusion_tasks import Task
from harness import UserError
from harness.files import read_json, read_tensors
from tests.conftest import EXACT, run_with_breaks, write_classes


def random_task(ways):
    labels = torch.arange(ways).repeat_interleave(2)
    support, query = torch.rand(2, 2 * ways, 1, 28, 28).double()
    return Task(support, labels, query, labels)


@pytest.fixture
def small(tmp_path):
    photos = write_classes(tmp_path / "photos", "abcdefgh", 10)
    sizes = "--ways 2 --steps 2 --tasks 2 --test-tasks 3 --filters 8 --inner-lr 0.4"
    return ["--dataset", str(photos), *sizes.split(), *EXACT]


@pytest.mark.parametrize("method", ["maml", "anil", "meml"])
def test_the_meta_gradient_agrees_with_finite_differences(method):
    settings = few_shot.Settings(method, filters=4, ways=3, inner_steps=2, inner_lr=0.1)
    model = few_shot.build_model(settings).double()
    task = random_task(3)

    def loss():
        logits = few_shot.learn_support(model, task, settings)(task.query)
        return F.cross_entropy(logits, task.query_labels)

    loss().backward()
    for name, parameter in model.named_parameters():
        direction = torch.randn_like(parameter)
        start = parameter.detach().clone()
        losses = []
        for shift in (1e-8, -1e-8, 0):
            parameter.data.copy_(start + shift * direction)
            losses.append(loss().item())
        slope = (losses[0] - losses[1]) / 2e-8
        predicted = (parameter.grad * direction).sum().item()
        assert predicted == pytest.approx(slope, rel=1e-3, abs=1e-6), name


def test_a_test_with_fewer_ways_steps_the_first_outputs_at_a_lower_rate():
    settings = few_shot.Settings("anil", filters=4, ways=6, inner_steps=1, inner_lr=0.3)
    model = few_shot.build_model(settings).double()
    torch.nn.init.normal_(model.head[0].weight)
    task = random_task(2)
    logits = few_shot.learn_support(few_shot.with_ways(model, 2), task, settings)(task.query)
    F.cross_entropy(model(task.support)[:, :2], task.support_labels).backward()
    torch.optim.SGD(model.head.parameters(), lr=0.1).step()
    torch.testing.assert_close(logits, model(task.query)[:, :2])
    assert len(model.head[0].weight) == 6


def test_unbalanced_tasks_keep_small_clusters_and_vary_their_shots():
    images = Images(torch.arange(81.0), np.arange(5).repeat([1, 2, 10, 20, 48]))
    assert few_shot.Episodes(images, ways=2, shots=5).shots.tolist() == [5, 5, 5]
    episodes = few_shot.Episodes(images, ways=4, shots=5, balanced=False)
    assert episodes.shots.tolist() == [1, 2, 5, 12]
    task = episodes.sample(default_rng(0))
    assert sorted(task.support_labels.bincount().tolist()) == [1, 2, 5, 12]
    assert not set(task.support.tolist()) & set(task.query.tolist())


@pytest.mark.parametrize("method", few_shot.METHODS)
def test_every_method_learns_plain_classes(small, method):
    clustering = ["--embedding-steps", "1", "--clusters", "3"] if "cactus" in method else []
    assert few_shot.main([method, *small, *clustering])["metrics"]["2-way 5-shot"] > 70


def test_a_stopped_run_ends_as_an_unbroken_one(small, monkeypatch):
    whole = few_shot.main(["memlx", *small, "--out", "whole"])
    run_with_breaks(monkeypatch, few_shot.main, ["memlx", *small, "--out", "broken"], every=1)
    weights = [read_tensors(Path(name, "checkpoint.pt")) for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert read_json(Path("broken/result.json"))["metrics"] == whole["metrics"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--clusters 3", "no effect"), ("--ways 3", "have enough images")],
)
def test_bad_flags_are_refused_before_a_run_begins(small, flags, message):
    with pytest.raises(UserError, match=message):
        few_shot.main(["maml", *small, *flags.split(), "--out", "run"])
    assert not Path("run").exists()
