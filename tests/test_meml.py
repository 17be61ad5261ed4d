"""The mathematics of MEML, MEMLX, OML and ANML, and of the meta-test."""

import copy
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import default_rng
from torch import nn

import baselines
import harness
import meml
from common import Images, Splits, augmented_sets, groups
from fusion_tasks import Task, Tasks
from harness.convolution import FastConv2d
from harness.device import Compute, choose_compute
from harness.episodes import climb
from harness.speedups import accelerate
from tests.conftest import ROOT, command, cuda

SMALL = meml.Settings(grey=True, filters=8)
CPU = Compute(torch.device("cpu"), bf16=False)
METHODS = {"meml": meml.Method(), "oml": baselines.OML, "anml": baselines.ANML}


def random_task(support=4, shape=(1, 28, 28), dtype=torch.float64):
    images = torch.rand(support + 5, *shape, dtype=dtype) / 4
    query_labels = torch.tensor([2, 2, 0, 1, 4])
    return Task(images[:support], torch.full((support,), 2), images[support:], query_labels)


def random_tasks(sizes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(64, (sum(sizes), 1, 28, 28), dtype=torch.uint8, generator=generator)
    members = groups(np.repeat(np.arange(len(sizes)), sizes))
    return Tasks(pixels.to(device), members, np.array(sizes))


def recording(seen, task_loss=meml.meml_loss):
    """A task loss that notes each task, the model as it then was, and the loss."""

    def record(model, task, inner_lr):
        loss = task_loss(model, task, inner_lr)
        seen.append((task, copy.deepcopy(model), loss.item()))
        return loss

    return record


# The networks


@pytest.mark.parametrize(("grey", "filters", "size"), [(True, 256, 256), (False, 64, 576)])
def test_networks_are_those_of_table_12(grey, filters, size):
    model = meml.build_model(meml.Settings(grey=grey, filters=filters), 11)
    images = torch.rand(2, 1, 28, 28) if grey else torch.rand(2, 3, 84, 84)
    assert model.features(images).shape == (2, size)
    assert [layer.weight.shape for layer in model.head] == [(1024, size), (11, 1024)]


def test_features_are_signed_unless_the_last_relu_is_kept():
    images = torch.rand(4, 1, 28, 28)
    features = []
    for last_relu in (False, True):
        torch.manual_seed(0)
        features.append(meml.build_model(replace(SMALL, last_relu=last_relu), 5).features(images))
    assert features[0].min() < 0
    assert torch.equal(features[0].relu(), features[1])


def test_anml_gates_2304_features_with_112_channels():
    model = baselines.build_anml(meml.Settings(), 5)
    assert model.features(torch.rand(2, 1, 28, 28)).shape == (2, 2304)
    assert model.features.modulator[0].out_channels == 112


# The equations


def test_meta_example_on_a_worked_example():
    features = torch.tensor([[0.0, 8.0], [math.log(3), 4.0]])
    first_feature = nn.Linear(2, 1, bias=False)
    first_feature.weight.data = torch.tensor([[1.0, 0.0]])  # so the coefficients are 1/4 and 3/4
    expected = torch.tensor([[0.75 * math.log(3), 5.0]])
    torch.testing.assert_close(meml.meta_example(features, first_feature), expected)
    torch.testing.assert_close(meml.meta_example(features.flip(0), first_feature), expected)
    assert meml.meta_example(features, None)[0, 1] == 6


def test_the_inner_step_is_the_optimisers_step():
    head = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 4))
    x = torch.randn(2, 3)
    y = torch.tensor([1, 3])
    stepped = meml.inner_step(head, dict(head.named_parameters()), x, y, 0.3)
    F.cross_entropy(head(x), y).backward()
    torch.optim.SGD(head.parameters(), 0.3).step()
    torch.testing.assert_close(stepped, dict(head.named_parameters()))


@pytest.mark.parametrize("relu_in_head", [False, True])
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_meta_gradient_agrees_with_finite_differences(method, relu_in_head):
    model = method.build_model(SMALL, 5)
    if relu_in_head:
        size = model.head[0].in_features
        model.head = nn.Sequential(nn.Linear(size, 16), nn.ReLU(), nn.Linear(16, 5))
    model.double()
    task = random_task()
    for parameter in model.parameters():  # zero biases would put dead units on the ReLU's corner
        parameter.data += 0.01 * torch.randn_like(parameter)
    method.task_loss(model, task, 0.01).backward()
    for name, parameter in model.named_parameters():
        direction = torch.randn_like(parameter)
        start = parameter.detach().clone()
        losses = []
        for shift in (1e-7, -1e-7, 0):
            parameter.data.copy_(start + shift * direction)
            losses.append(method.task_loss(model, task, 0.01).item())
        slope = (losses[0] - losses[1]) / 2e-7
        ours = (parameter.grad * direction).sum().item()
        assert ours == pytest.approx(slope, rel=1e-4, abs=1e-7), name


def test_attention_gets_a_gradient():
    model = meml.build_model(SMALL, 5).double()
    meml.meml_loss(model, random_task(), 0.1).backward()
    assert model.attention[1].weight.grad.norm() > 1e-6
    assert model.attention[3].weight.grad.norm() > 1e-6


def test_oml_takes_a_step_on_each_image_in_turn():
    model = baselines.OML.build_model(SMALL, 5).double()
    task = random_task()
    loss = baselines.oml_loss(model, task, 0.1)
    optimiser = torch.optim.SGD(model.head.parameters(), 0.1)
    for image in task.support.split(1):
        optimiser.zero_grad()
        F.cross_entropy(model(image), task.support_labels[:1]).backward()
        optimiser.step()
    torch.testing.assert_close(loss, F.cross_entropy(model(task.query), task.query_labels))


# Meta-training


@pytest.mark.parametrize("seed", range(5))
def test_a_step_resets_its_class_and_takes_the_hardest_support_and_query(seed):
    torch.manual_seed(seed)
    model = meml.build_model(SMALL, 3)
    rows_before = model.head[1].weight.clone()
    tasks = random_tasks([6, 9, 12])
    seen = []
    settings = replace(SMALL, memlx=True, steps=1, seed=seed)
    meml.meta_train(model, tasks, settings, task_loss=recording(seen))
    [(trained_on, at_the_step, _)] = seen

    rng = default_rng([seed, 0])
    task = tasks.sample(rng)
    changed = (at_the_step.head[1].weight != rows_before).any(dim=1)
    assert changed.nonzero().flatten().tolist() == task.support_labels[:1].tolist()
    rng.standard_normal(1024, np.float32)  # the new row
    for images, labels, kept in ((*task[:2], trained_on.support), (*task[2:], trained_on.query)):
        candidates = augmented_sets(images, rng)
        losses = [F.cross_entropy(at_the_step(copies), labels).item() for copies in candidates]
        assert torch.equal(kept, candidates[np.argmax(losses)])


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize("memlx", [False, True])
def test_clusters_of_one_or_two_images_train(method, memlx):
    model = method.build_model(SMALL, 3)
    before = nn.utils.parameters_to_vector(model.features.parameters())
    settings = replace(SMALL, memlx=memlx, steps=6)
    meml.meta_train(model, random_tasks([1, 2, 1]), settings, task_loss=method.task_loss)
    after = nn.utils.parameters_to_vector(model.features.parameters())
    assert after.isfinite().all() and not torch.equal(before, after)


def test_annealing_holds_the_rate_and_then_lowers_it_to_zero():
    optimiser = harness.adam([torch.zeros(1, requires_grad=True)], 1)
    rates = []
    for done in (0, 0.5, 0.75, 1):
        harness.anneal(optimiser, 0.2, done)
        rates.append(optimiser.param_groups[0]["lr"])
    assert rates == pytest.approx([0.2, 0.2, 0.1, 0])


def test_meta_training_beats_the_untrained_control_on_the_glyphs():
    flags = ["--dataset", "glyphs", "--filters", "32", "--ways", "20", "--test-draws", "3"]
    control = baselines.main(["frozen", *flags])["metrics"]
    trained = meml.main([*flags, "--steps", "600", "--embedding-steps", "20"])["metrics"]
    assert trained["finetune@20"] > control["finetune@20"] + 10


def test_the_docs_program_trains_on_its_own_tensors_with_no_run_folder():
    page = (ROOT / "docs/change-a-method.md").read_text()
    [program] = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "import" in code
    ]
    assert len(list(filter(None, program.splitlines()))) <= 20
    process = command("-c", program)
    before, after = map(float, re.findall(r"\d+\.\d+", process.stdout))
    assert after > before + 20, process.stderr
    assert not list(Path().iterdir())


# The speed-ups change nothing


@pytest.mark.parametrize(
    ("size", "kernel", "stride"),
    [(28, 3, 2), (13, 3, 1), (11, 3, 2), (5, 3, 1), (3, 3, 1), (20, 3, 1), (1, 1, 2)],
)
@pytest.mark.parametrize("precision", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_fast_convolution_equals_the_librarys(size, kernel, stride, precision):
    error = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2e-2}[precision]
    dtype = torch.promote_types(precision, torch.float32)
    conv = FastConv2d(5, 7, kernel, stride).to(dtype)
    x = torch.randn(3, 5, size, size, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", enabled=precision == torch.bfloat16):
        ours = conv(x).to(dtype)
    theirs = F.conv2d(x, conv.weight, conv.bias, stride)
    direction = torch.randn_like(theirs)
    fast, slow = (
        [y, *torch.autograd.grad(y, [x, conv.weight, conv.bias], direction)] for y in (ours, theirs)
    )
    for got, expected in zip(fast, slow, strict=True):
        assert (got - expected).norm() <= error * expected.norm()


@pytest.mark.parametrize(
    ("name", "grey"), [("meml", True), ("meml", False), ("oml", True), ("anml", True)]
)
def test_an_accelerated_model_has_the_plain_ones_gradient(name, grey):
    plain = METHODS[name].build_model(replace(SMALL, grey=grey), 5).double()
    fast = accelerate(copy.deepcopy(plain), CPU)
    assert any(isinstance(layer, FastConv2d) for layer in fast.modules())
    task = random_task(shape=(1, 28, 28) if grey else (3, 84, 84))
    for model in (plain, fast):
        METHODS[name].task_loss(model, task, 0.01).backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (plain, fast)))


def test_a_convolution_that_a_reader_has_changed_is_left_to_the_library():
    changes = [{"padding": 1}, {"dilation": 2}, {"groups": 2}, {"bias": False}, {"stride": (1, 2)}]
    layers = accelerate(nn.Sequential(*(nn.Conv2d(2, 2, 3, **change) for change in changes)), CPU)
    assert {type(layer) for layer in layers} == {nn.Conv2d}


def test_bf16_loss_is_close_to_fp32():
    model = meml.build_model(SMALL, 5)
    task = random_task(dtype=torch.float32)
    exact = meml.meml_loss(model, task, 0.01).item()
    rounded = meml.meml_loss(accelerate(model, Compute(CPU.device, bf16=True)), task, 0.01).item()
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize("bf16", [False, True])
def test_auto_precision_follows_the_processor(monkeypatch, bf16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": bf16})
    assert choose_compute("cpu", "auto").bf16 is bf16


@cuda
def test_cuda_graphs_take_the_same_steps_as_the_cpu():
    settings = replace(SMALL, inner_lr=0.01, memlx=True, steps=20, schedule="anneal")
    weights = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        run = harness.Run(choose_compute(device, "fp32"))
        model = run.accelerate(meml.build_model(settings, 3))
        meml.meta_train(model, random_tasks([3, 6, 9], device), settings, run)
        weights.append(model.head[0].weight.cpu())
    assert (weights[0] - weights[1]).abs().mean() < 1e-4


# Meta-test


def patterned(classes, images=20):
    patterns = torch.randint(128, (classes, 1, 1, 28, 28))
    pixels = patterns + torch.randint(128, (classes, images, 1, 28, 28))
    return Images(pixels.flatten(0, 1).byte(), np.arange(classes).repeat(images))


def episodes_of(features, validation, test, **settings):
    data = Splits(patterned(2), validation, test, {})
    return harness.Episodes(features, data, meml.Settings(**settings), harness.Run(CPU))


def run_meta_test(model):
    episodes = episodes_of(model.features, patterned(3, 4), patterned(7), ways=(2, 5), test_draws=2)
    return meml.meta_test(model.head, episodes, episodes.run)


def test_finetune_sees_one_image_at_a_time_and_class_after_class():
    head = meml.build_head(16, 5).double()
    features = (torch.randn(6, 1, 16) + torch.randn(6, 24, 16)).double()
    episode = harness.Episode(features[:, :4], features[:, 4:], outputs=9, seed=[3])
    plain = meml.with_new_classes(head, 9, default_rng([3]))
    assert plain[1].weight.shape == (9, 1024) and torch.equal(plain[0].weight, head[0].weight)
    optimiser = torch.optim.Adam(plain.parameters(), 1e-3)
    for row, example in enumerate(episode.support.flatten(0, 1)):
        optimiser.zero_grad()
        F.cross_entropy(plain(example), torch.tensor(row // 4)).backward()
        optimiser.step()
    right = plain(episode.query).argmax(dim=2) == torch.arange(6)[:, None]
    assert 20 < meml.finetune(head, episode, 1e-3) == pytest.approx(100 * right.sum().item() / 120)


def test_the_prototype_is_the_mean_that_is_nearest_by_cosine():
    support = torch.tensor([[[20.0, 1], [20, -1]], [[1, 1], [1, 1]]])
    query = torch.tensor([[[1.0, 0]], [[20, 12]]])  # by distance, both would be wrong
    assert meml.prototype(harness.Episode(support, query, 2, [0])) == 100


def test_meta_test_leaves_the_model_unchanged():
    model = meml.build_model(SMALL, 5)
    before = copy.deepcopy(model.state_dict())
    run_meta_test(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("n", [2, 8, 10, 20, 30, 40, 200])
def test_constant_predictor_scores_exactly_100_over_n(n):
    always_the_last = F.one_hot(torch.tensor(n - 1), 423).expand(n, 5, -1)
    assert meml.accuracy(always_the_last) == pytest.approx(100 / n, rel=1e-12)


def test_constant_features_score_100_over_n():
    constant = nn.Sequential(nn.Flatten(), nn.Threshold(2, 1), nn.AvgPool1d(98))
    scores = run_meta_test(meml.Model(constant, meml.build_head(8, 5)))
    assert scores["prototype@2"] == scores["finetune@2"] == [50, 50]
    assert scores["prototype@5"] == scores["finetune@5"] == [20, 20]


def test_prototypes_of_separable_classes_are_always_right():
    scores = run_meta_test(meml.Model(nn.Flatten(), nn.Sequential(nn.Linear(784, 5))))
    assert scores["prototype@5"] == [100, 100]
    assert len(scores["finetune@5"]) == 2


def test_rates_are_chosen_at_each_n_on_validation_classes_and_their_turns():
    validation = patterned(3, 4)
    turned = torch.cat([validation.pixels.rot90(turn, (2, 3)) for turn in range(4)]) / 255
    allowed = {image.numpy().tobytes() for image in turned}

    def peaks_at_a_hundredth_over_n(episode, lr):
        images = torch.cat([episode.support, episode.query], dim=1).flatten(0, 1)
        assert {image.numpy().tobytes() for image in images} <= allowed
        return 90 - math.log(lr * 100 * len(episode.support)) ** 2

    episodes = episodes_of(nn.Flatten(), validation, patterned(20, 4), ways=(2, 10, 20))
    rates = episodes.choose_learning_rates(peaks_at_a_hundredth_over_n)
    assert rates == pytest.approx({2: 1 / 200, 10: 1 / 1000, 20: 1 / 1200}, rel=0.02)


@pytest.mark.parametrize("score", [lambda lr: 50, lambda lr: lr, lambda lr: 1 / lr])
def test_the_climb_ends_on_a_plateau_and_at_either_limit(score):
    assert 5e-8 < climb(score, 1e-4) < 0.15


def test_episodes_are_fresh_and_never_test_on_a_learnt_image():
    numbered = torch.arange(200, dtype=torch.uint8).view(-1, 1, 1, 1)
    images = Images(numbered, np.arange(10).repeat(20))
    episodes = episodes_of(nn.Flatten(), images, images)
    classes = set()
    for number in range(6):
        support, query, *_ = episodes.sample(number, 4)
        assert support.shape == (4, 15, 1) and query.shape == (4, 5, 1)
        rows = (255 * torch.cat([support, query], dim=1)[..., 0]).round().long()
        assert len(rows.unique()) == 80
        assert (rows // 20 == rows[:, :1] // 20).all()
        classes.add(tuple((rows[:, 0] // 20).tolist()))
    assert len(classes) == 6
