"""What defines each class-incremental method, and the command from end to end."""

import copy
import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import default_rng
from scipy.optimize import minimize

import harness
import meml
from common import Images
from experiments import class_incremental, search
from experiments import incremental_methods as methods
from experiments.learner import Buffer, Learner, build_model, shift_and_mirror
from harness import UserError
from harness.files import read_tensors
from harness.speedups import InBf16
from tests.conftest import DATA_DIR, EXACT, command, real_data, run_with_breaks, write_classes


def digits(count, seed=0):
    """Ten patterns under noise."""
    labels = np.arange(count) % 10
    patterns = default_rng(0).integers(0, 2, (10, 7, 7)).repeat(4, 1).repeat(4, 2) * 150
    return (patterns[labels] + default_rng(seed).integers(0, 50, (count, 28, 28))).astype(
        np.uint8
    ), labels


@pytest.fixture
def mnist():
    Path("small/mnist").mkdir(parents=True)
    for part, (images, labels) in {"train": digits(400), "t10k": digits(100, 1)}.items():
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            content = gzip.compress(header + array.astype(np.uint8).tobytes())
            Path(f"small/mnist/{part}-{name}-ubyte.gz").write_bytes(content)
    return ["--data-dir", "small", *EXACT]


def settings_of(words):
    kind = class_incremental.Settings
    return harness.read_flags(kind, words.split(), None, class_incremental.presets)


def make_learner(words):
    pixels, labels = digits(200)
    model = build_model("mnist", attention="meml" in words)
    return Learner(model, Images(torch.tensor(pixels)[:, None], labels), settings_of(words))


def task_rows(learner, task):
    return np.flatnonzero(learner.labels // 2 == task)


def test_the_reservoir_is_uniform():
    held = np.zeros(40)
    for seed in range(1500):
        buffer = Buffer(10)
        rng = default_rng(seed)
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
    past = 10 * rng.normal(size=(4, 9))
    gradient = rng.normal(size=9)
    constraints = {"type": "ineq", "fun": lambda g: past @ g}
    nearest = minimize(
        lambda g: ((g - gradient) ** 2).sum(), gradient, constraints=constraints, tol=1e-12
    ).x
    assert methods.project(torch.tensor(gradient), torch.tensor(past), 0).numpy() == pytest.approx(
        nearest, abs=1e-3
    )
    assert (
        past @ methods.project(torch.tensor(gradient), torch.tensor(past), 0.5).numpy() > -1e-2
    ).all()


def test_ewcs_fisher_is_a_sum_over_examples_and_its_pull_is_the_penaltys_gradient():
    learner = make_learner("ewc")
    rows = task_rows(learner, 0)
    methods.ewc_after(learner, rows)
    each = torch.stack(
        [learner.gradient(learner.loss(rows[i : i + 1])) ** 2 for i in range(len(rows))]
    )
    torch.testing.assert_close(learner.kept["importance"], each.mean(0))
    learner.task = 1
    learner.weights += 0.1 * torch.randn_like(learner.weights)
    moved = torch.nn.utils.parameters_to_vector(learner.parameters) - learner.kept["weights"]
    penalty = 90 * (each.mean(0) * moved**2).sum()
    torch.testing.assert_close(methods.penalty_gradient(learner), learner.gradient(penalty))


def test_ewcs_fisher_takes_a_network_with_batch_norm_in_bf16():
    learner = make_learner("ewc")
    learner.model.features = torch.nn.Sequential(
        torch.nn.Conv2d(1, 100, 28), torch.nn.BatchNorm2d(100), torch.nn.Flatten()
    )
    learner = Learner(learner.model, Images(learner.pixels, learner.labels), learner.settings)
    plain = methods.fisher(learner, np.arange(4))
    learner.model.features.__class__ = InBf16
    assert torch.equal(methods.fisher(learner, np.arange(4)), plain)
    assert isinstance(learner.model.features, InBf16)


def test_sis_path_adds_up_to_the_fall_in_the_loss():
    learner = make_learner("si --lr 1e-3")
    rows = task_rows(learner, 0)
    losses = [methods.si(learner, rows).item() for _ in range(10)]
    assert learner.kept["path"].sum().item() == pytest.approx(
        losses[0] - learner.loss(rows).item(), rel=0.05
    )


def test_derpp_stores_the_logits_that_an_example_had_and_is_drawn_back_to_them():
    learner = make_learner("derpp --beta 0 --alpha 1")
    first = task_rows(learner, 0)[:10]
    second = task_rows(learner, 1)[:10]
    logits = learner.model(learner.batch(first)[0]).detach()
    methods.derpp(learner, first)
    torch.testing.assert_close(learner.kept["logits"][:10], logits)
    expected = learner.loss(second) + F.mse_loss(learner.model(learner.batch(first)[0]), logits)
    torch.testing.assert_close(methods.derpp(learner, second), expected)


def test_mer_moves_part_of_the_way_of_er():
    moves = []
    for method, flags in {"er": "", "mer": "--beta 0.5 --gamma 0.4"}.items():
        torch.manual_seed(0)
        learner = make_learner(f"{method} --lr 0.1 {flags}")
        start = learner.weights.clone()
        getattr(methods, method)(learner, np.arange(1))
        moves.append(learner.weights - start)
    torch.testing.assert_close(moves[1], 0.2 * moves[0])


def test_hal_is_penalised_for_how_far_a_step_would_move_its_anchors():
    learner = make_learner("hal --alpha 5")
    methods.hal(learner, task_rows(learner, 0))
    methods.hal_after(learner, task_rows(learner, 0))
    anchors = learner.kept["anchors"]
    rows = task_rows(learner, 1)
    learner.task = 1
    assert anchors.shape == (2, 1, 28, 28)
    stepped = copy.deepcopy(learner.model)
    images, labels = learner.batch(rows, learner.buffer.rows)
    loss = F.cross_entropy(stepped(images), labels)
    loss.backward()
    torch.optim.SGD(stepped.parameters(), learner.settings.lr).step()
    expected = loss + 5 * F.mse_loss(learner.model(anchors), stepped(anchors))
    torch.testing.assert_close(methods.hal(learner, rows), expected)


def test_herding_is_greedy_and_icarl_shares_its_buffer():
    features = torch.randn(30, 4)
    chosen = []
    for _ in range(6):
        gaps = {
            i: (features[[*chosen, i]].mean(0) - features.mean(0)).norm()
            for i in range(30)
            if i not in chosen
        }
        chosen.append(min(gaps, key=gaps.get))
    assert methods.herd(features, 6) == chosen
    learner = make_learner("icarl --buffer 20")
    for learner.task in range(2):
        methods.icarl_after(learner, task_rows(learner, learner.task))
    assert (
        np.bincount(learner.labels[learner.buffer.rows]).tolist() == [5] * 4
        and len(learner.kept["means"]) == 4
    )


def test_lwfs_distillation_has_no_gradient_at_the_old_weights_and_some_elsewhere():
    def after(alpha, steps):
        torch.manual_seed(0)
        learner = make_learner(f"lwf --alpha {alpha}")
        methods.keep_weights(learner, None)
        learner.task = 1
        for _ in range(steps):
            methods.lwf(learner, task_rows(learner, 1))
        return learner.weights

    torch.testing.assert_close(after(0, 1), after(1, 1))
    assert (after(0, 5) - after(1, 5)).abs().max() > 1e-5


def test_memls_rehearsal_takes_an_inner_step_for_each_class():
    model = build_model("mnist", attention=True).double()
    images = torch.rand(9, 1, 28, 28).double()
    labels = torch.tensor([2, 2, 2, 3, 3, 0, 1, 2, 0])
    features = model.features(images)
    weights = list(model.head.parameters())
    for rows in (slice(0, 3), slice(3, 5)):
        example = (model.attention(features[rows]).softmax(0) * features[rows]).sum(0, keepdim=True)
        loss = F.cross_entropy(F.linear(example, *weights), labels[rows][:1])
        weights = [
            w - 0.1 * g
            for w, g in zip(
                weights, torch.autograd.grad(loss, weights, create_graph=True), strict=True
            )
        ]
    losses = (
        meml.rehearsal_loss(model, images, labels, [3, 2], 0.1),
        F.cross_entropy(F.linear(features, *weights), labels),
    )
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, list(model.parameters())) for loss in losses)
    )


def test_learners_weights_are_the_models():
    learner = make_learner("sgd")
    before = copy.deepcopy(learner.model)
    methods.sgd(learner, np.arange(10))
    images, labels = learner.batch(np.arange(10))
    F.cross_entropy(before(images), labels).backward()
    torch.optim.SGD(before.parameters(), 0.03).step()
    torch.testing.assert_close(learner.model.state_dict(), before.state_dict())


@pytest.mark.parametrize("method", class_incremental.METHODS)
def test_only_rehearsal_and_joint_training_remember(mnist, method):
    more = {
        "hal": "--batch 10",
        "mer": "--lr 0.03 --epochs 1",
        "er": "--lr 0.05",
        "meml": "--lr 0.1",
        "memlx": "--lr 0.1",
    }
    result = class_incremental.main(
        [method, *mnist, "--epochs", "3", *more.get(method, "").split()]
    )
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


def test_cifars_augmentation_moves_whole_pixels_by_up_to_four():
    images = torch.zeros(500, 1, 32, 32)
    images[:, :, 16, 8] = 1
    brightness, places = shift_and_mirror(images, default_rng(0)).flatten(1).max(dim=1)
    torch.testing.assert_close(brightness, torch.ones(500))
    assert set((places // 32).tolist()) == set(range(12, 21))
    assert set((places % 32).tolist()) == {*range(4, 13), *range(19, 28)}


def test_validation_images_are_neither_trained_on_nor_test_images(mnist):
    def images(split):
        train, scored, _ = class_incremental.load_data(settings_of(f"er --data-dir small {split}"))
        return [{image.numpy().tobytes() for image in part.pixels} for part in (train, scored)]

    train, validation = images("--split validation")
    whole, test = images("")
    assert (len(train), len(validation), len(test)) == (360, 40, 100)
    assert train | validation == whole and not whole & test


def test_settings_follow_the_nearest_buffer_and_typed_flags_win():
    assert settings_of("derpp").replay == 128
    assert settings_of("derpp --buffer 600").replay == 10
    assert settings_of("derpp --buffer 600 --replay 7").replay == 7
    assert settings_of("meml").out == Path("runs/incremental-meml")  # runs/meml is meml.py's


@pytest.mark.parametrize(
    "words", ["sgd --buffer 200", "er --alpha 1", "gem --replay 5", "gem --tuned"]
)
def test_a_flag_that_would_be_ignored_is_refused(words):
    with pytest.raises(UserError, match="has no effect"):
        class_incremental.main(words.split())


@real_data
def test_the_command_on_real_mnist():
    process = command(
        "-m",
        "experiments.class_incremental",
        "er",
        "--buffer",
        "500",
        "--data-dir",
        DATA_DIR,
        *EXACT,
    )
    assert "60,000 images of MNIST; 10,000 test images" in process.stdout
    assert float(process.stdout.splitlines()[1].split()[1]) > 80


@pytest.mark.parametrize(("lucky_seeds", "chosen"), [(range(200), " --lr=0.06"), ([100], "")])
def test_the_search_keeps_only_a_gain_that_fresh_seeds_repeat(
    monkeypatch, capsys, lucky_seeds, chosen
):
    def accuracy(argv):
        settings = settings_of(" ".join(argv))
        return 90 + (settings.lr == 0.06 and settings.seed in lucky_seeds)

    monkeypatch.setattr(search, "accuracy", accuracy)
    search.main(["er", "--buffer", "200"])
    assert capsys.readouterr().out.splitlines()[-1] == f"chosen: er --buffer=200 --tuned{chosen}"


def test_the_search_varies_only_what_the_method_uses():
    flags = search.neighbours(["er", "--batch=1", "--replay=10", "--lr=0.1"])
    assert " ".join(flags) == "--batch=1 --batch=2 --replay=5 --replay=20 --lr=0.05 --lr=0.2"


def test_the_search_scores_validation_images_and_survives_a_divergence(mnist):
    assert search.accuracy(["er", "--lr=0.1", *mnist]) > 50
    assert search.accuracy(["derpp", "--lr=1e9", *mnist]) == 0
