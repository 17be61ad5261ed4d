"""What defines each class-incremental method, and the command from end to end."""

import copy
import gzip
import hashlib
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import default_rng
from scipy.optimize import minimize

import meml
from common import Images
from experiments import class_incremental, rivals, search
from experiments.learner import Buffer, Learner, build_model
from harness import image_sets
from harness.device import Layers
from harness.files import read_tensors
from harness.messages import UserError
from tests import plain_images as plain
from tests.conftest import DATA_DIR, EXACT, command, real_data, run_with_breaks, write_classes


def digits(count, seed=0):
    """Ten patterns under noise."""
    labels = np.arange(count) % 10
    patterns = default_rng(0).integers(0, 2, (10, 7, 7)).repeat(4, 1).repeat(4, 2) * 150
    return (patterns[labels] + default_rng(seed).integers(0, 50, (count, 28, 28))).astype(np.uint8), labels


def idx_files():
    arrays = [array.astype(np.uint8) for array in (*digits(400), *digits(100, 1))]
    files = [bytes([0, 0, 8, a.ndim]) + np.array(a.shape, ">u4").tobytes() + a.tobytes() for a in arrays]
    return dict(zip(image_sets.MNIST_MD5, map(gzip.compress, files), strict=True))


@pytest.fixture
def mnist():
    Path("small/mnist").mkdir(parents=True)
    for name, content in idx_files().items():
        Path("small/mnist", name).write_bytes(content)
    return ["--data-dir", "small", *EXACT]


def learner(method, **changes):
    args = Namespace(method=method, dataset="mnist", seed=0, given=set(), tuned=False, **{"buffer": None} | changes)
    class_incremental.fill_settings(args)
    pixels, labels = digits(200)
    return Learner(
        build_model("mnist", attention="meml" in method), Images(torch.tensor(pixels)[:, None], labels), args
    )


def task_rows(s, task):
    return np.flatnonzero(s.labels // 2 == task)


def test_the_reservoir_is_uniform():
    held = np.zeros(40)
    for seed in range(1500):
        buffer, rng = Buffer(10), default_rng(seed)
        for batch in np.arange(40).reshape(-1, 8):
            buffer.offer(batch, rng)
        assert len(set(buffer.rows)) == 10
        held[buffer.rows] += 1
    assert np.abs(held / 1500 - 0.25).max() < 0.04


def test_rings_keep_each_tasks_latest():
    buffer = Buffer(15)
    for task in range(2):
        for batch in (100 * task + np.arange(8)).reshape(-1, 2):
            buffer.keep_latest(batch, task)
    assert buffer.rows.tolist() == [5, 6, 7, 105, 106, 107]


@pytest.mark.parametrize("seed", range(10))
def test_gems_gradient_is_the_nearest_that_meets_its_constraints(seed):
    rng = default_rng(seed)
    past, gradient = 10 * rng.normal(size=(4, 9)), rng.normal(size=9)
    constraints = {"type": "ineq", "fun": lambda g: past @ g}
    nearest = minimize(lambda g: ((g - gradient) ** 2).sum(), gradient, constraints=constraints, tol=1e-12).x
    assert rivals.project(torch.tensor(gradient), torch.tensor(past), 0).numpy() == pytest.approx(nearest, abs=1e-3)
    assert (past @ rivals.project(torch.tensor(gradient), torch.tensor(past), 0.5).numpy() > -1e-2).all()


def test_ewcs_fisher_is_a_sum_over_examples_and_its_pull_is_the_penaltys_gradient():
    s = learner("ewc")
    rows = task_rows(s, 0)
    rivals.ewc_after(s, rows)
    each = torch.stack([s.gradient(s.loss(rows[i : i + 1])) ** 2 for i in range(len(rows))])
    torch.testing.assert_close(s.kept["importance"], each.mean(0))
    s.task = 1
    s.weights += 0.1 * torch.randn_like(s.weights)
    penalty = 90 * (each.mean(0) * (torch.nn.utils.parameters_to_vector(s.parameters) - s.kept["weights"]) ** 2).sum()
    torch.testing.assert_close(rivals.pull_back(s), s.gradient(penalty))


def test_ewcs_fisher_takes_a_network_with_batch_norm_in_bf16():
    s = learner("ewc")
    s.model.features = Layers(torch.nn.Conv2d(1, 100, 28), torch.nn.BatchNorm2d(100), torch.nn.Flatten())
    s = Learner(s.model, Images(s.pixels, s.labels), s.args)
    plain = rivals.fisher(s, np.arange(4))
    s.model.features.bf16 = True
    assert torch.equal(rivals.fisher(s, np.arange(4)), plain)
    assert s.model.features.bf16


def test_sis_path_adds_up_to_the_fall_in_the_loss():
    s = learner("si", lr=1e-3)
    rows = task_rows(s, 0)
    losses = [rivals.si(s, rows).item() for _ in range(10)]
    assert s.kept["path"].sum().item() == pytest.approx(losses[0] - s.loss(rows).item(), rel=0.05)


def test_derpp_stores_the_logits_that_an_example_had_and_is_drawn_back_to_them():
    s = learner("derpp", beta=0, alpha=1)
    first, second = task_rows(s, 0)[:10], task_rows(s, 1)[:10]
    logits = s.model(s.batch(first)[0]).detach()
    rivals.derpp(s, first)
    torch.testing.assert_close(s.kept["logits"][:10], logits)
    expected = s.loss(second) + F.mse_loss(s.model(s.batch(first)[0]), logits)
    torch.testing.assert_close(rivals.derpp(s, second), expected)


def test_mer_moves_part_of_the_way_of_er():
    moves = []
    for method, changes in (("er", {}), ("mer", {"beta": 0.5, "gamma": 0.4})):
        torch.manual_seed(0)
        s = learner(method, lr=0.1, **changes)
        start = s.weights.clone()
        getattr(rivals, method)(s, np.arange(1))
        moves.append(s.weights - start)
    torch.testing.assert_close(moves[1], 0.2 * moves[0])


def test_hal_is_penalised_for_how_far_a_step_would_move_its_anchors():
    s = learner("hal", alpha=5)
    rivals.hal(s, task_rows(s, 0))
    rivals.hal_after(s, task_rows(s, 0))
    anchors, rows, s.task = s.kept["anchors"], task_rows(s, 1), 1
    assert anchors.shape == (2, 1, 28, 28)
    stepped, (images, labels) = copy.deepcopy(s.model), s.batch(rows, s.buffer.rows)
    (loss := F.cross_entropy(stepped(images), labels)).backward()
    torch.optim.SGD(stepped.parameters(), s.args.lr).step()
    expected = loss + 5 * F.mse_loss(s.model(anchors), stepped(anchors))
    torch.testing.assert_close(rivals.hal(s, rows), expected)


def test_herding_is_greedy_and_icarl_shares_its_buffer():
    features, chosen = torch.randn(30, 4), []
    for _ in range(6):
        gaps = {i: (features[[*chosen, i]].mean(0) - features.mean(0)).norm() for i in range(30) if i not in chosen}
        chosen.append(min(gaps, key=gaps.get))
    assert rivals.herd(features, 6) == chosen
    s = learner("icarl", buffer=20)
    for s.task in range(2):
        rivals.icarl_after(s, task_rows(s, s.task))
    assert np.bincount(s.labels[s.buffer.rows]).tolist() == [5] * 4 and len(s.kept["means"]) == 4


def test_lwfs_distillation_has_no_gradient_at_the_old_weights_and_some_elsewhere():
    def after(alpha, steps):
        torch.manual_seed(0)
        s = learner("lwf", alpha=alpha)
        rivals.keep_weights(s, None)
        s.task = 1
        for _ in range(steps):
            rivals.lwf(s, task_rows(s, 1))
        return s.weights

    torch.testing.assert_close(after(0, 1), after(1, 1))
    assert (after(0, 5) - after(1, 5)).abs().max() > 1e-5


def test_memls_rehearsal_takes_an_inner_step_for_each_class():
    model = build_model("mnist", attention=True).double()
    images, labels = torch.rand(9, 1, 28, 28).double(), torch.tensor([2, 2, 2, 3, 3, 0, 1, 2, 0])
    features, weights = model.features(images), list(model.head.parameters())
    for rows in (slice(0, 3), slice(3, 5)):
        example = (model.attention(features[rows]).softmax(0) * features[rows]).sum(0, keepdim=True)
        loss = F.cross_entropy(plain.head(weights, example), labels[rows][:1])
        weights = [
            w - 0.1 * g for w, g in zip(weights, torch.autograd.grad(loss, weights, create_graph=True), strict=True)
        ]
    losses = (
        meml.rehearsal_loss(model, images, labels, [3, 2], 0.1),
        F.cross_entropy(plain.head(weights, features), labels),
    )
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


def test_learners_weights_are_the_models():
    s = learner("sgd")
    before = copy.deepcopy(s.model)
    rivals.sgd(s, np.arange(10))
    images, labels = s.batch(np.arange(10))
    F.cross_entropy(before(images), labels).backward()
    torch.optim.SGD(before.parameters(), 0.03).step()
    torch.testing.assert_close(s.model.state_dict(), before.state_dict())


@pytest.mark.parametrize("method", class_incremental.METHODS)
def test_only_rehearsal_and_joint_training_remember(mnist, method):
    more = {
        "hal": "--batch 10",
        "mer": "--lr 0.03 --epochs 1",
        "er": "--lr 0.05",
        "meml": "--lr 0.1",
        "memlx": "--lr 0.1",
    }
    result = class_incremental.main([method, *mnist, "--epochs", "3", *more.get(method, "").split()])
    first_task = result["history"][-1][0]
    if method in ("sgd", "lwf", "ewc", "si"):
        assert first_task <= 50 and result["history"][0][0] > 90
    else:
        assert first_task > 90


@pytest.mark.parametrize("method", ["derpp", "hal", "icarl", "si"])
def test_a_stopped_run_ends_as_an_unbroken_one(mnist, monkeypatch, method):
    argv = [method, *mnist, "--batch", "30"]
    class_incremental.main([*argv, "--out", "whole"])
    run_with_breaks(monkeypatch, class_incremental.main, [*argv, "--out", "broken"], every=3)
    torch.testing.assert_close(
        *(read_tensors(Path(name, "checkpoint.pt")) for name in ("whole", "broken")), atol=0, rtol=0
    )


def test_resnet_trains_on_cifar_folders(tmp_path):
    for split in ("train", "test"):
        write_classes(tmp_path / "small/cifar10" / split, "abcdefghij", 2)
    argv = "memlx --dataset cifar10 --data-dir small --epochs 1 --replay 2"
    assert len(class_incremental.main([*argv.split(), *EXACT])["history"][-1]) == 5


def test_mnist_is_downloaded(server, monkeypatch):
    files = idx_files()
    server.pages = {f"/{name}": (content, {}) for name, content in files.items()}
    monkeypatch.setattr(image_sets, "MNIST_URL", server.url)
    monkeypatch.setattr(image_sets, "MNIST_MD5", {name: hashlib.md5(data).hexdigest() for name, data in files.items()})
    pixels, folders = image_sets.read_mnist(Path("data"), Path("cache"))
    assert np.array_equal(pixels[:400, 0], digits(400)[0]) and folders[403] == "test/3"


@pytest.mark.parametrize("words", ["sgd --buffer 200", "er --alpha 1", "gem --replay 5"])
def test_a_flag_that_would_be_ignored_is_refused(words):
    with pytest.raises(UserError, match="has no effect"):
        class_incremental.main(words.split())


@real_data
def test_the_command_on_real_mnist():
    process = command("-m", "experiments.class_incremental", "er", "--buffer", "500", "--data-dir", DATA_DIR, *EXACT)
    assert "60,000 images of MNIST; 10,000 test images" in process.stdout
    assert float(process.stdout.splitlines()[1].split()[1]) > 80


def test_the_search_finds_the_best_rate(monkeypatch, capsys):
    def accuracy(argv):
        flags = dict(word.split("=") for word in argv[1:])
        return 95 - 3 * np.log(float(flags["--lr"]) / 0.1) ** 2

    monkeypatch.setattr(search, "accuracy", accuracy)
    search.main(["er", "--trials", "15"])
    assert all("--lr=0.1" in line for line in capsys.readouterr().out.splitlines()[-3:])


def test_the_search_scores_validation_images_and_survives_a_divergence(mnist):
    assert search.accuracy(["er", "--lr=0.1", *mnist]) > 50
    assert search.accuracy(["derpp", "--lr=1e9", *mnist]) == 0
