"""The colour datasets, the ablations, and N-way K-shot learning."""

import hashlib
import io
import pickle
import tarfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import default_rng
from PIL import Image

import common
import meml
from experiments import ablations, few_shot
from harness import colour_sets
from harness.files import read_tensors
from harness.messages import UserError
from tests.conftest import EXACT, Trap, write_classes


def load(name):
    return common.load_images(name, common.COLOUR, Path("data"), Path("cache"))


def archive(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def publish(server, monkeypatch):
    def publish(name, *contents):
        files = dict(zip((url.rpartition("/")[2] for url in colour_sets.SOURCES[name]), contents, strict=True))
        server.pages = {f"/{file}": (content, {}) for file, content in files.items()}
        sums = {f"{server.url}/{file}": hashlib.md5(content).hexdigest() for file, content in files.items()}
        monkeypatch.setitem(colour_sets.SOURCES, name, sums)

    return publish


def test_mini_imagenet_is_read_from_its_pickles(publish):
    images = default_rng(0).integers(0, 256, (6, 84, 84, 3), np.uint8)
    parts = [{"image_data": images, "class_dict": {f"n{i}1": [0, 1, 2], f"n{i}2": [3, 4, 5]}} for i in range(3)]
    publish("mini_imagenet", *(pickle.dumps(part, protocol=4) for part in parts))
    data = load("mini_imagenet")
    assert data.about["classes"] == [2, 2, 2] and data.about["copy"] == "Mini-ImageNet"
    assert np.array_equal(data.test.pixels.permute(0, 2, 3, 1), images)


def test_a_pickle_never_runs_code(publish):
    publish("mini_imagenet", *[pickle.dumps({"image_data": Trap()})] * 3)
    with pytest.raises(UserError, match="only arrays are read"):
        load("mini_imagenet")
    assert not Path("sprung").exists()


def red(count):
    return np.tile(np.repeat(np.array([255, 0, 0], np.uint8), 1024), (count, 1))


def test_cifar_100_is_split_by_class(publish):
    names = ["apple", "train", "otter", "sea", "fox", "rose"]
    batch = {"data": red(6), "fine_labels": list(range(6))}
    files = {"meta": {"fine_label_names": names}, "train": batch, "test": batch}
    files = {f"cifar-100-python/{name}": pickle.dumps(content, protocol=4) for name, content in files.items()}
    publish("cifar100", archive(files | {"cifar-100-python/file.txt~": b""}))
    data = load("cifar100")
    assert data.about["images"] == [4, 4, 4] and data.about["classes"] == [2, 2, 2]
    assert data.train.pixels[0, :, 5, 5].tolist() == [255, 0, 0]


def test_cifar_10_is_split_by_image(publish):
    batch = {"data": red(10), "labels": list(range(10))}
    files = {
        "batches.meta": {"label_names": list("abcdefghij")},
        "data_batch_1": batch,
        "data_batch_2": batch,
        "test_batch": batch,
    }
    files = {f"cifar-10-batches-py/{name}": pickle.dumps(content, protocol=4) for name, content in files.items()}
    publish("cifar10", archive(files | {"cifar-10-batches-py/readme.html": b"<html>"}))
    _, test, about = common.load_labelled_images("cifar10", "test", None, None, Path("data"), Path("cache"))
    assert about["images"] == [20, 10] and test.labels.tolist() == list(range(10))


def test_cub_is_read_from_its_archive(publish):
    Image.new("L", (50, 30)).save(buffer := io.BytesIO(), "jpeg")
    files = {f"CUB_200_2011/images/{k:03}.Bird/{i}.jpg": buffer.getvalue() for k in range(1, 9) for i in range(2)}
    publish("cub", archive(files | {"CUB_200_2011/images.txt": b"", "attributes.txt": b""}))
    assert load("cub").about["classes"] == [4, 2, 2]


def test_reduced_copies_and_stand_ins_say_so(tmp_path):
    with pytest.raises(UserError, match="SlimageNet64 is missing"):
        load("slimagenet64")
    for folder in ("mini_imagenet", "tiny_imagenet"):
        write_classes(tmp_path / "data" / folder / "train", [f"n{i}" for i in range(16)], 1)
        write_classes(tmp_path / "data" / folder / "test", "xy", 1)
    assert "reduced" in load("mini_imagenet").about["copy"]
    about = load("slimagenet64").about
    assert "stand-in" in about["copy"] and about["classes"] == [14, 2, 2]


def test_a_grey_model_is_tested_on_colour_photos_and_the_reverse(photos):
    small = ["--oracle", "--steps", "1", "--filters", "4", "--no-finetune", *EXACT]
    for number, (first, second) in enumerate([("glyphs", str(photos)), (str(photos), "glyphs")]):
        meml.main(["--dataset", first, *small, "--out", str(number)])
        assert "prototype@2" in meml.main(["--load", str(number), "--dataset", second, "--no-finetune"])["metrics"]


def test_sinkhorns_marginals_are_even():
    plan = common.sinkhorn(3 * torch.randn(60, 4) + torch.tensor([9, 0, 0, -9]), 100).exp()
    torch.testing.assert_close(plan.sum(1), torch.ones(60))
    torch.testing.assert_close(plan.sum(0), torch.full((4,), 15.0), atol=1e-2, rtol=0)


def test_balancing_weights_on_a_worked_example():
    assert ablations.balancing_weights(np.array([2, 3, 5])) == pytest.approx([1, 1 / 3, 0])
    assert ablations.balancing_weights(np.array([4, 4])).tolist() == [1, 1]


def test_augmentation_fills_every_task_to_20():
    sizes = np.array([1, 7, 20])
    tasks = ablations.FilledTasks(
        torch.zeros(28, 1, 8, 8, dtype=torch.uint8), common.groups(np.arange(3).repeat(sizes)), sizes
    )
    for seed in range(9):
        task = tasks.sample(default_rng(seed))
        assert len(task.support) == 13 and (task.query_labels == task.support_labels[0]).sum() == 7


def test_reduced_data_is_as_large_balanced_as_unbalanced():
    images = common.Images(torch.zeros(200), np.arange(10).repeat(20))
    even, uneven = (ablations.three_quarters(images, default_rng(0), balanced=flag).labels for flag in (True, False))
    assert np.bincount(even).tolist() == [15] * 10
    assert len(uneven) == 150 and np.bincount(uneven).std() > 0


def test_every_ablation_trains_other_weights(tmp_path):
    photos = write_classes(tmp_path / "photos", "abcdefgh", 14)
    argv = f"--dataset {photos} --grey --steps 4 --filters 4 --embedding-steps 1 --no-finetune --test-draws 1".split()
    argv += ["--clusters", "3", *EXACT]
    write_classes(tmp_path / "photos", ["large", "larger"], 30)
    meml.main([*argv, "--out", "meml"])
    for name in ablations.methods():
        assert ablations.main([name, *argv, "--out", name])["metrics"]
    sums = {
        read_tensors(Path(name, "checkpoint.pt"))["model"]["features.0.weight"].double().sum().item()
        for name in ["meml", *ablations.methods()]
    }
    assert len(sums) == 1 + len(ablations.methods())


@pytest.mark.parametrize("method", ["maml", "anil", "meml"])
def test_few_shot_meta_gradient_agrees_with_finite_differences(method):
    args = Namespace(method=method, filters=4, ways=3, inner_steps=2, inner_lr=0.1)
    model, labels = few_shot.build_model(args).double(), torch.arange(3).repeat_interleave(2)
    task = meml.Task(torch.rand(6, 1, 28, 28).double(), labels, torch.rand(6, 1, 28, 28).double(), labels)

    def loss():
        return F.cross_entropy(few_shot.query_logits(model, task, 3, args), labels)

    loss().backward()
    for name, parameter in model.named_parameters():
        direction, start, losses = torch.randn_like(parameter), parameter.detach().clone(), []
        for shift in (1e-8, -1e-8, 0):
            parameter.data.copy_(start + shift * direction)
            losses.append(loss().item())
        slope = (losses[0] - losses[1]) / 2e-8
        assert (parameter.grad * direction).sum().item() == pytest.approx(slope, rel=1e-3, abs=1e-6), name


def test_unbalanced_tasks_keep_small_clusters_and_vary_their_shots():
    members = common.groups(np.arange(5).repeat([1, 2, 10, 20, 48]))
    assert few_shot.usable(members, 5, 2, balanced=True)[1].tolist() == [5, 5, 5]
    kept, shots = few_shot.usable(members, 5, 2, balanced=False)
    assert shots.tolist() == [1, 2, 5, 12]
    task = few_shot.draw(torch.arange(81.0), kept, shots, 4, default_rng(0))
    assert sorted(task.support_labels.bincount().tolist()) == [1, 2, 5, 12]
    assert not set(task.support.tolist()) & set(task.query.tolist())


@pytest.mark.parametrize("method", few_shot.METHODS)
def test_few_shot_commands(tmp_path, method):
    photos = write_classes(tmp_path / "photos", "abcdefgh", 10)
    argv = f"{method} --dataset {photos} --ways 2 --steps 2 --tasks 2 --test-tasks 3 --filters 8 --inner-lr 0.4".split()
    argv += ["--embedding-steps", "1", "--clusters", "3"] if "cactus" in method else []
    assert few_shot.main([*argv, *EXACT])["metrics"]["2-way 5-shot"] > 70
