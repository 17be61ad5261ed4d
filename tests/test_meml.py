"""The mathematics of MEML, MEMLX, OML and ANML, and of the meta-test."""

import copy
from argparse import Namespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import default_rng
from torch import nn

import baselines
import meml
from common import Images, Splits, augmented_sets, groups
from fusion_tasks import Task, Tasks
from harness.convolution import Conv2d
from harness.device import Compute, adam, choose_compute
from harness.runs import Run
from tests import plain_images as plain
from tests.conftest import cuda

SMALL = Namespace(grey=True, filters=8, inner_lr=0.1, memlx=False)
CPU = Compute(torch.device("cpu"), bf16=False)
METHODS = {
    "meml": (meml.build_model, meml.meml_loss),
    "oml": (baselines.build_oml, baselines.oml_loss),
    "anml": (baselines.build_anml, baselines.anml_loss),
}


def random_task(support=4, shape=(1, 28, 28), dtype=torch.float64):
    images = torch.rand(support + 5, *shape, dtype=dtype) / 4
    return Task(images[:support], torch.full((support,), 2), images[support:], torch.tensor([2, 2, 0, 1, 4]))


def random_tasks(sizes, device="cpu"):
    pixels = torch.randint(64, (sum(sizes), 1, 28, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return Tasks(pixels.to(device), groups(np.repeat(np.arange(len(sizes)), sizes)), np.array(sizes))


@pytest.mark.parametrize(
    ("size", "kernel", "stride"), [(28, 3, 2), (13, 3, 1), (11, 3, 2), (5, 3, 1), (3, 3, 1), (20, 3, 1), (1, 1, 2)]
)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_fast_convolution_equals_the_librarys(size, kernel, stride, dtype, error):
    conv = Conv2d(5, 7, kernel, stride).to(dtype)
    x = torch.randn(3, 5, size, size, dtype=dtype, requires_grad=True)
    outputs = conv(x), F.conv2d(x, conv.weight, conv.bias, stride)
    direction = torch.randn_like(outputs[1])
    fast, slow = ([y, *torch.autograd.grad(y, [x, conv.weight, conv.bias], direction)] for y in outputs)
    for ours, theirs in zip(fast, slow, strict=True):
        assert (ours - theirs).norm() <= error * theirs.norm()


@pytest.mark.parametrize(("grey", "shape", "size"), [(True, (1, 28, 28), 256), (False, (3, 84, 84), 576)])
def test_networks_are_those_of_table_12(grey, shape, size):
    model = meml.build_model(Namespace(grey=grey, filters=256 if grey else 64), 11)
    assert model.features(torch.rand(2, *shape)).shape == (2, size)
    assert [layer.weight.shape for layer in model.head] == [(1024, size), (11, 1024)]


def test_anml_gates_2304_features_with_112_channels():
    model = baselines.build_anml(Namespace(filters=256), 5)
    assert model.features(torch.rand(2, 1, 28, 28)).shape == (2, 2304)
    assert model.features.modulator[0].out_channels == 112


@pytest.mark.parametrize("method", METHODS)
def test_meta_gradient_agrees_with_finite_differences(method):
    build, loss_of = METHODS[method]
    model, task = build(SMALL, 5).double(), random_task()
    for parameter in model.parameters():  # zero biases would put dead units exactly on the ReLU's corner
        parameter.data += 0.01 * torch.randn_like(parameter)
    loss_of(model, task, 0.01).backward()
    for name, parameter in model.named_parameters():
        direction, start, losses = torch.randn_like(parameter), parameter.detach().clone(), []
        for shift in (1e-7, -1e-7, 0):
            parameter.data.copy_(start + shift * direction)
            losses.append(loss_of(model, task, 0.01).item())
        slope = (losses[0] - losses[1]) / 2e-7
        assert (parameter.grad * direction).sum().item() == pytest.approx(slope, rel=1e-4, abs=1e-7), name


def test_attention_gets_a_gradient():
    model = meml.build_model(SMALL, 5).double()
    meml.meml_loss(model, random_task(), 0.1).backward()
    assert model.attention[0].weight.grad.norm() > 1e-6
    assert model.attention[2].weight.grad.norm() > 1e-6


@pytest.mark.parametrize(("method", "oracle"), [("meml", plain.meml_loss), ("oml", plain.oml_loss)])
@pytest.mark.parametrize("grey", [True, False])
def test_fast_step_equals_the_plain_one(method, oracle, grey):
    build, loss_of = METHODS[method]
    fast = build(Namespace(grey=grey, filters=8), 5).double()
    slow = copy.deepcopy(fast)
    step = meml.training_step(fast, adam(fast.parameters(), 1e-3), loss_of, SMALL)
    optimiser = torch.optim.Adam(slow.parameters(), 1e-3)
    for number in range(3):
        task = random_task(shape=(1, 28, 28) if grey else (3, 84, 84))
        slow.head[1].weight.data[2] = torch.from_numpy(default_rng(number).standard_normal(1024, np.float32))
        slow.head[1].weight.data[2] *= (2 / 1024) ** 0.5
        loss = oracle(slow, task, 0.1)
        plain.outer_step(slow, optimiser, loss)
        assert step(task, default_rng(number)).item() == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(fast.state_dict(), slow.state_dict(), rtol=0, atol=1e-5)


def test_bf16_loss_is_close_to_fp32():
    model, task = meml.build_model(SMALL, 5), random_task(dtype=torch.float32)
    exact = meml.meml_loss(model, task, 0.01).item()
    rounded = meml.meml_loss(Compute(CPU.device, bf16=True).place(model), task, 0.01).item()
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize(("capabilities", "bf16"), [({"avx2": True}, False), ({"avx512_bf16": True}, True)])
def test_auto_precision_follows_the_processor(monkeypatch, capabilities, bf16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert choose_compute("cpu", "auto").bf16 is bf16


def test_meta_example_is_a_weighted_mean_in_any_order():
    attention, features = meml.build_model(SMALL, 5).attention, torch.rand(6, 8)
    example = meml.meta_example(features, attention)
    assert (features.amin(0) <= example).all() and (example <= features.amax(0)).all()
    torch.testing.assert_close(example, meml.meta_example(features.flip(0), attention))
    torch.testing.assert_close(meml.meta_example(features[:1], attention), features[:1])


@pytest.mark.parametrize("seed", range(5))
def test_memlx_trains_on_the_hardest_support_and_the_hardest_query(seed):
    torch.manual_seed(seed)
    model, task, seen = meml.build_model(SMALL, 5), random_task(dtype=torch.float32), []

    def record(model, task, inner_lr):
        seen.append(task)
        return meml.meml_loss(model, task, inner_lr)

    frozen = torch.optim.SGD(model.parameters(), lr=0)
    meml.training_step(model, frozen, record, Namespace(inner_lr=0.1, memlx=True))(task, default_rng(seed))
    rng = default_rng(seed)
    meml.redraw(rng, 1, model.last_weight())
    for images, labels, kept in ((*task[:2], seen[0].support), (*task[2:], seen[0].query)):
        assert torch.equal(kept, plain.hardest(model, augmented_sets(images, rng), labels))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("memlx", [False, True])
def test_clusters_of_one_or_two_images_train(method, memlx):
    build, loss_of = METHODS[method]
    model, tasks, rng = build(SMALL, 3), random_tasks([1, 2, 1]), default_rng(0)
    before = copy.deepcopy(model.features.state_dict())
    step = meml.training_step(model, adam(model.parameters(), 1e-3), loss_of, Namespace(inner_lr=0.1, memlx=memlx))
    assert all(step(tasks.sample(rng), rng).isfinite() for _ in range(6))
    assert any(not torch.equal(before[key], value) for key, value in model.features.state_dict().items())


@cuda
def test_cuda_graphs_take_the_same_steps_as_the_cpu():
    losses = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        model, tasks, rng = meml.build_model(SMALL, 3).to(device), random_tasks([3, 6, 9], device), default_rng(0)
        args = Namespace(inner_lr=0.01, memlx=True)
        step = meml.training_step(model, adam(model.parameters(), 1e-4), meml.meml_loss, args)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            losses.append([step(tasks.sample(rng), rng).item() for _ in range(20)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)


# Meta-test


def patterned(classes, images=20):
    pixels = torch.randint(128, (classes, 1, 1, 28, 28)) + torch.randint(128, (classes, images, 1, 28, 28))
    return Images(pixels.flatten(0, 1).byte(), np.arange(classes).repeat(images))


def run_meta_test(model, tmp_path, ways=(2, 5)):
    data = Splits(patterned(2), patterned(3), patterned(7), {})
    args = Namespace(ways=list(ways), split="test", seed=0, no_finetune=False, test_draws=2)
    with Run(tmp_path / "run", {}, CPU) as run:
        return meml.meta_test(model, data, args, run)[0]


def test_finetune_equals_one_image_at_a_time():
    model = meml.build_model(Namespace(grey=True, filters=16), 5).double()
    images = (patterned(12, 8).pixels.double() / 255).view(2, 6, 8, 1, 28, 28)
    features = model.features(images.flatten(0, 2)).detach().view(2, 6, 8, -1)
    last = torch.randn(2, 9, 1024, dtype=torch.float64) / 32
    fast = meml.finetune(model.head, last, features[:, :, :4], features[:, :, 4:], 1e-4, [3, 6])
    slow = [[plain.finetune(model, last[i], x[:n, :4], x[:n, 4:], 1e-4) for n in (3, 6)] for i, x in enumerate(images)]
    assert fast.numpy() == pytest.approx(np.array(slow))


def test_meta_test_leaves_the_model_unchanged(tmp_path):
    model = meml.build_model(SMALL, 5)
    before = copy.deepcopy(model.state_dict())
    run_meta_test(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("n", [2, 8, 10, 20, 30, 40, 200])
def test_constant_predictor_scores_exactly_100_over_n(n):
    always_the_last = F.one_hot(torch.tensor(n - 1), 423).expand(3, n, 5, -1)
    assert meml.accuracy(always_the_last).tolist() == pytest.approx([100 / n] * 3, rel=1e-12)


def test_constant_features_score_100_over_n(tmp_path):
    blind = meml.Model(nn.Sequential(nn.Flatten(), nn.Threshold(2, 1), nn.AvgPool1d(98)), meml.build_head(8, 5))
    expected = {"finetune@2": 50, "finetune@5": 20, "prototype@2": 50, "prototype@5": 20}
    assert run_meta_test(blind, tmp_path) == {metric: [score] * 2 for metric, score in expected.items()}


def test_prototypes_of_separable_classes_are_always_right(tmp_path):
    result = run_meta_test(meml.Model(nn.Sequential(nn.Flatten()), nn.Sequential(nn.Linear(784, 5))), tmp_path)
    assert result["prototype@5"] == [100, 100]
    assert len(result["finetune@5"]) == 2


def test_rates_come_from_the_validation_classes_alone(tmp_path):
    model, rates = meml.build_model(SMALL, 5), []
    validation = patterned(3, 4)
    for name in ("a", "b"):
        data = Splits(patterned(2), validation, patterned(7, 4), {})
        args = Namespace(ways=[2, 3, 7], split="test", seed=0, no_finetune=False, test_draws=1)
        with Run(tmp_path / name, {}, CPU) as run:
            rates.append(meml.meta_test(model, data, args, run)[1])
    assert rates[0] == rates[1]
    assert rates[0][7] == rates[0][3]


def test_draws_are_fresh_and_never_test_on_a_learnt_image():
    images = Images(torch.arange(200, dtype=torch.uint8).view(-1, 1, 1, 1), np.arange(10).repeat(20))
    pool = meml.Pool(meml.Model(nn.Flatten(), nn.Sequential()), images, [0], CPU.device)
    learn, test = ((part[..., 0] * 255).round().long() for part in pool.draw(range(6), 4))
    assert learn.shape == (6, 4, 15) and test.shape == (6, 4, 5)
    rows = torch.cat([learn, test], dim=2)
    assert all(len(draw.unique()) == 80 for draw in rows)
    assert (rows // 20 == rows[..., :1] // 20).all()
    assert len({tuple((draw[:, 0] // 20).tolist()) for draw in rows}) == 6
