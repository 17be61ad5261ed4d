"""Embeddings, clusters, tasks, splits and image augmentation."""

import colorsys
import copy
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import default_rng

import common
import fusion_tasks
import meml
from harness.device import choose_compute
from harness.files import read_tensors
from harness.messages import UserError
from tests.conftest import DATA_DIR, EXACT, real_data, write_classes


def load(dataset, shape=common.GREY):
    return common.load_images(str(dataset), shape, DATA_DIR or Path("data"), Path("cache"))


def assert_disjoint(data):
    train, validation, test = (set(split.labels) - {-1} for split in (data.train, data.validation, data.test))
    assert train and validation and test
    assert not train & validation and not train & test and not validation & test


def test_splits_of_glyphs_and_of_a_folder_are_disjoint(photos):
    assert_disjoint(load("glyphs"))
    assert_disjoint(load(photos))


@real_data
def test_omniglot_is_split_1100_100_423():
    data = load("omniglot")
    assert_disjoint(data)
    assert data.about["classes"] == [1100, 100, 423]
    assert data.about["images"] == [22000, 2000, 8460]
    assert data.train.pixels.shape[1:] == (1, 28, 28)
    assert 0.05 < data.train.pixels.float().mean() / 255 < 0.12  # ink is light


def test_a_folders_own_splits_are_kept(tmp_path):
    for split, classes in {"Train": "abcd", "val": "ef", "test": "ghi"}.items():
        write_classes(tmp_path / "set" / split, classes, 3)
    assert load(tmp_path / "set").about["classes"] == [4, 2, 3]


def test_a_class_may_be_named_train_and_classes_may_differ_in_size(tmp_path):
    for size, name in enumerate(["bike", "boat", "bus", "car", "plane", "train"], 4):
        write_classes(tmp_path / "set", [name], size)
    data = load(tmp_path / "set")
    assert data.about["classes"] == [2, 2, 2]
    assert len(meml.usable_classes(data.validation)[0]) == len(meml.usable_classes(data.test)[0]) == 2


def test_an_unlabelled_test_folder_joins_the_training_images(tmp_path):
    write_classes(tmp_path / "set/train", "abcdefgh", 3)
    write_classes(tmp_path / "set", ["test"], 5)
    assert load(tmp_path / "set").about["images"] == [17, 6, 6]


@pytest.mark.parametrize("second", ["test", "val"])
def test_splits_that_share_classes_are_divided_again_by_class(tmp_path, second):
    for split in ("train", second):
        write_classes(tmp_path / "set" / split, "abcdefgh", 3)
    data = load(tmp_path / "set")
    assert_disjoint(data)
    assert data.about["classes"] == [4, 2, 2]
    assert data.about["images"] == [24, 12, 12]


@pytest.mark.parametrize("seed", range(20))
def test_a_task_splits_its_cluster_and_adds_ten_other_images(seed):
    rng = default_rng(seed)
    clusters = rng.permutation(np.arange(8).repeat(rng.integers(2, 30, 8)))
    pixels = torch.arange(len(clusters), dtype=torch.uint8).view(-1, 1, 1, 1)
    task = fusion_tasks.Tasks(pixels, common.groups(clusters), np.bincount(clusters)).sample(rng)
    support, query = ((images.flatten() * 255).round().long().numpy() for images in (task.support, task.query))
    cluster = task.support_labels[0].item()
    size = (clusters == cluster).sum()
    assert (clusters[support] == cluster).all() and len(support) == 2 * size // 3
    assert clusters[query].tolist() == task.query_labels.tolist()
    assert (clusters[query] != cluster).sum() == 10
    assert len({*support, *query}) == size + 10


def test_oracle_tasks_have_support_10_and_query_15():
    tasks, _ = fusion_tasks.make_tasks(load("glyphs").train, Namespace(oracle=True), choose_compute("cpu", "fp32"))
    task = tasks.sample(default_rng(0))
    assert (len(task.support), len(task.query)) == (10, 15)


def test_colour_tasks_take_10_to_30_images_in_proportion():
    assert fusion_tasks.task_sizes(np.array([50, 150, 250]), whole=False).tolist() == [10, 20, 30]
    assert fusion_tasks.task_sizes(np.array([1, 7, 400]), whole=False).tolist() == [1, 7, 30]


def test_acai_critic_guesses_the_share_and_the_autoencoder_fools_it():
    model, images, share = fusion_tasks.ACAI(1), torch.rand(4, 1, 28, 28), torch.tensor([0.0, 0.1, 0.3, 0.5])
    x = model.prepare(images)
    code = model.encoder(x)
    assert code.shape == (4, 16, 4, 4)
    mixed = torch.stack([share[i] * code[i] + (1 - share[i]) * code[3 - i] for i in range(4)])
    rebuilt = model.decoder(code)
    guess, real = (model.critic(y).flatten(1).mean(1) for y in (model.decoder(mixed), 0.2 * x + 0.8 * rebuilt))
    expected = ((rebuilt - x) ** 2).mean() + 0.5 * (guess**2).mean(), ((guess - share) ** 2).mean() + (real**2).mean()
    torch.testing.assert_close(model.losses(images, share), expected)


def test_whitened_features_are_unit_length_and_uncorrelated():
    white = fusion_tasks.whiten(torch.randn(2000, 6) @ torch.randn(6, 6) + 3)
    torch.testing.assert_close(white.norm(dim=1), torch.ones(2000))
    torch.testing.assert_close(white.T @ white / 2000, torch.eye(6) / 6, atol=0.02, rtol=0)


def test_purity_and_nmi_on_a_worked_example():
    assert common.cluster_quality(np.array([1, 1, 0, 0, 0]), np.array([0, 0, 1, 1, -1])) == {"purity": 100, "nmi": 100}
    assert common.cluster_quality(np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1])) == {"purity": 50, "nmi": 0}


def test_interval_is_students():
    assert common.interval([1.0, 2.0, 3.0]) == pytest.approx(4.3027 / 3**0.5, rel=1e-4)


def test_shuffled_training_labels_change_nothing_in_an_unsupervised_run(photos, monkeypatch):
    data, weights, results = load(photos), [], []
    shuffled = copy.deepcopy(data)
    default_rng(0).shuffle(shuffled.train.labels)
    for name, version in {"true": data, "shuffled": shuffled}.items():
        monkeypatch.setattr(fusion_tasks, "load_images", lambda *_, version=version: version)
        flags = f"--grey --memlx --steps 8 --filters 8 --embedding-steps 2 --no-finetune --cache-dir {name}-cache"
        results.append(meml.main(["--dataset", str(photos), *flags.split(), "--out", name, *EXACT]))
        weights.append(read_tensors(Path(name, "checkpoint.pt"))["model"])
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert results[0]["draws"] == results[1]["draws"]
    assert results[0]["clusters"]["nmi"] != results[1]["clusters"]["nmi"]


def test_embeddings_are_cached_by_content_and_settings(tmp_path):
    def embeddings(folder, steps):
        flags = ["--dataset", folder, "--grey", "--embedding-steps", steps, "--out", f"{folder}-{steps}", *EXACT]
        fusion_tasks.main(flags)
        return len(list(Path("runs/cache").glob("acai-*")))

    for folder, seed in {"a": 0, "copy": 0, "other": 1}.items():
        write_classes(tmp_path / folder, "xyz", 4, seed)
    assert [embeddings(*run) for run in (("a", "0"), ("copy", "0"), ("other", "0"), ("a", "1"))] == [1, 1, 2, 3]


def test_fewer_images_than_clusters_is_refused_with_nothing_written(photos):
    with pytest.raises(UserError, match="photos has 80 training images, fewer than the 99 clusters"):
        fusion_tasks.main(["--dataset", str(photos), "--clusters", "99", "--out", "run"])
    assert not Path("run").exists()


@pytest.mark.parametrize("channels", [1, 3])
def test_augmentations_keep_the_range_and_follow_the_seed(channels):
    images = torch.rand(32, channels, 12, 12)
    sets = common.augmented_sets(images, default_rng(1))
    assert sets.shape == (3, *images.shape) and sets.min() >= 0 and sets.max() <= 1
    assert torch.equal(sets, common.augmented_sets(images, default_rng(1)))
    for changed in (sets - images).abs().flatten(2).amax(2) > 1e-4:
        assert changed.sum() >= 16
    for flipped, image in zip(sets[0], images, strict=True):
        assert any(torch.equal(flipped, image.flip(axes)) for axes in ([], [1], [2], [1, 2]))


def test_jitter_moves_the_hue_by_about_0_02_at_most():
    colour = torch.tensor([0.6, 0.4, 0.3])
    jittered = common.jitter(colour.view(1, 3, 1, 1).expand(200, -1, 2, 2), default_rng(0))[:, :, 0, 0]
    shifts = (
        np.array([colorsys.rgb_to_hsv(*rgb)[0] for rgb in jittered.tolist()]) - colorsys.rgb_to_hsv(*colour.tolist())[0]
    )
    assert 0.015 < np.abs(shifts).max() < 0.024


@pytest.mark.parametrize("outside", ["border", "zeros"])
def test_resampling_is_the_librarys(outside):
    images, affine = torch.rand(5, 3, 9, 14), default_rng(0).normal(size=(2, 3, 5))
    grid = F.affine_grid(torch.tensor(affine).float().permute(2, 0, 1), list(images.shape), align_corners=False)
    expected = F.grid_sample(images, grid, padding_mode=outside, align_corners=False)
    assert torch.allclose(common.resample(images, affine, outside), expected, atol=1e-5)
