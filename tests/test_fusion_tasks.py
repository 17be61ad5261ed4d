"""Embeddings, clusters, tasks and image augmentation."""

import colorsys
import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import default_rng

import common
import fusion_tasks
import harness
import meml
from harness.files import read_tensors
from harness.image_runs import interval
from harness.messages import UserError
from tests.conftest import EXACT, ROOT, write_classes


def load(dataset):
    return fusion_tasks.load_data(fusion_tasks.TaskSettings(dataset=str(dataset), grey=True))


@pytest.mark.parametrize("seed", range(20))
def test_a_task_splits_its_cluster_and_adds_ten_other_images(seed):
    rng = default_rng(seed)
    clusters = rng.permutation(np.arange(8).repeat(rng.integers(2, 30, 8)))
    pixels = torch.arange(len(clusters), dtype=torch.uint8).view(-1, 1, 1, 1)
    task = fusion_tasks.Tasks(pixels, common.groups(clusters), np.bincount(clusters)).sample(rng)
    support, query = (
        (images.flatten() * 255).round().long().numpy() for images in (task.support, task.query)
    )
    cluster = task.support_labels[0].item()
    size = (clusters == cluster).sum()
    assert (clusters[support] == cluster).all() and len(support) == 2 * size // 3
    assert clusters[query].tolist() == task.query_labels.tolist()
    assert (clusters[query] != cluster).sum() == 10
    assert len({*support, *query}) == size + 10


def test_oracle_tasks_have_support_10_and_query_15():
    tasks = fusion_tasks.make_tasks(
        load("glyphs").train, meml.Settings(), harness.Run(), oracle=True
    )
    task = tasks.sample(default_rng(0))
    assert (len(task.support), len(task.query)) == (10, 15)


def test_colour_tasks_take_10_to_30_images_in_proportion():
    assert fusion_tasks.task_sizes(np.array([50, 150, 250]), whole=False).tolist() == [10, 20, 30]
    assert fusion_tasks.task_sizes(np.array([1, 7, 400]), whole=False).tolist() == [1, 7, 30]


def test_acai_critic_guesses_the_share_and_the_autoencoder_fools_it():
    model, images, share = (
        fusion_tasks.ACAI(1),
        torch.rand(4, 1, 28, 28),
        torch.tensor([0.0, 0.1, 0.3, 0.5]),
    )
    x = model.prepare(images)
    code = model.encoder(x)
    assert code.shape == (4, 16, 4, 4)
    mixed = torch.stack([share[i] * code[i] + (1 - share[i]) * code[3 - i] for i in range(4)])
    rebuilt = model.decoder(code)
    guess, real = (
        model.critic(y).flatten(1).mean(1) for y in (model.decoder(mixed), 0.2 * x + 0.8 * rebuilt)
    )
    expected = (
        ((rebuilt - x) ** 2).mean() + 0.5 * (guess**2).mean(),
        ((guess - share) ** 2).mean() + (real**2).mean(),
    )
    torch.testing.assert_close(model.losses(images, share), expected)


def test_whitened_features_are_unit_length_and_uncorrelated(monkeypatch):
    monkeypatch.setattr(fusion_tasks, "kmeans", lambda points, count, seed: points)
    white = fusion_tasks.whitened_kmeans(torch.randn(2000, 6) @ torch.randn(6, 6) + 3, 2, 0)
    torch.testing.assert_close(white.norm(dim=1), torch.ones(2000))
    torch.testing.assert_close(white.T @ white / 2000, torch.eye(6) / 6, atol=0.02, rtol=0)


def test_purity_and_nmi_on_a_worked_example():
    assert common.cluster_quality(np.array([1, 1, 0, 0, 0]), np.array([0, 0, 1, 1, -1])) == {
        "purity": 100,
        "nmi": 100,
    }
    assert common.cluster_quality(np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1])) == {
        "purity": 50,
        "nmi": 0,
    }


def test_interval_is_students():
    assert interval([1.0, 2.0, 3.0]) == pytest.approx(4.3027 / 3**0.5, rel=1e-4)


@pytest.mark.parametrize("embedding", ["acai", "contrastive"])
def test_shuffled_training_labels_change_nothing(photos, monkeypatch, embedding):
    data, weights, results = load(photos), [], []
    shuffled = copy.deepcopy(data)
    default_rng(0).shuffle(shuffled.train.labels)
    for name, version in {"true": data, "shuffled": shuffled}.items():
        monkeypatch.setattr(fusion_tasks, "load_data", lambda *_, version=version: version)
        flags = f"--grey --memlx --steps 8 --filters 8 --embedding {embedding} --embedding-steps 2"
        flags += f" --no-finetune --cache-dir {name}-cache"
        results.append(meml.main(["--dataset", str(photos), *flags.split(), "--out", name, *EXACT]))
        weights.append(read_tensors(Path(name, "checkpoint.pt"))["model"])
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert results[0]["draws"] == results[1]["draws"]
    assert results[0]["clusters"]["nmi"] != results[1]["clusters"]["nmi"]


def test_embeddings_are_cached_by_content_and_settings(tmp_path):
    def embeddings(folder, steps):
        flags = [
            "--dataset",
            folder,
            "--grey",
            "--embedding-steps",
            steps,
            "--out",
            f"{folder}-{steps}",
            *EXACT,
        ]
        fusion_tasks.main(flags)
        return len(list(Path("runs/cache").glob("acai-*")))

    for folder, seed in {"a": 0, "copy": 0, "other": 1}.items():
        write_classes(tmp_path / folder, "xyz", 4, seed)
    assert [
        embeddings(*run) for run in (("a", "0"), ("copy", "0"), ("other", "0"), ("a", "1"))
    ] == [1, 1, 2, 3]


def test_an_embedding_is_learnt_again_only_when_its_own_code_changes():
    for name in ("fusion_tasks.py", "common.py"):
        shutil.copy(ROOT / name, name)
    program = "import fusion_tasks as f, harness.fingerprint as h\n"
    program += "print(h.code_digest(f.ACAI, f.train_acai), h.code_digest(f.train_deepcluster))"

    def digests_after(*edits):
        for name, old, new in edits:
            assert old in Path(name).read_text()
            Path(name).write_text(Path(name).read_text().replace(old, new))
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.check_output([sys.executable, "-Bc", program], env=environment).split()

    acai, deepcluster = digests_after()
    unrelated = [
        ("fusion_tasks.py", "a reduced budget", "a small budget"),
        ("fusion_tasks.py", "min(10, len(outside))", "min(5, len(outside))"),
        ("common.py", "RandomWordAug", "OtherAug"),
        ("common.py", "rng.uniform(0.4, 1,", "rng.uniform(0.5, 1,"),  # DeepCluster's crops
    ]
    edited = digests_after(*unrelated)
    assert edited[0] == acai and edited[1] != deepcluster
    assert digests_after(("fusion_tasks.py", "1.04 * inputs", "1.05 * inputs"))[0] != acai


def test_the_eight_turns_are_distinct():
    image = torch.arange(4.0).view(1, 1, 2, 2)
    turns = {tuple(fusion_tasks.turn(image, number).flatten().tolist()) for number in range(8)}
    assert len(turns) == 8


def test_ward_finds_clusters_that_no_neighbour_links():
    truth = torch.randperm(90) % 3
    found = fusion_tasks.ward(10 * torch.eye(3)[truth] + torch.rand(90, 3), 3, seed=0)
    assert len(set(zip(truth.tolist(), found.tolist(), strict=True))) == 3


def test_contrastive_loss_against_a_loop():
    first, second = torch.randn(2, 3, 5)
    views = [*first, *second]
    losses = []
    for i, view in enumerate(views):
        scores = [np.exp(F.cosine_similarity(view, other, dim=0).item() / 0.1) for other in views]
        losses.append(-np.log(scores[(i + 3) % 6] / (sum(scores) - scores[i])))
    loss = fusion_tasks.contrastive_loss(first, second, 0.1).item()
    assert loss == pytest.approx(np.mean(losses), rel=1e-4)


def test_fewer_images_than_clusters_is_refused_with_nothing_written(photos):
    with pytest.raises(UserError, match="photos has 80 images, fewer than the 99 clusters"):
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


def test_recolour_turns_a_fifth_grey_and_jitters_the_rest_strongly():
    images = torch.tensor([0.6, 0.4, 0.3]).view(1, 3, 1, 1).expand(2000, -1, 2, 2)
    colours = common.recolour(images, default_rng(0))[:, :, 0, 0]
    assert (colours.std(dim=1) < 1e-6).float().mean() == pytest.approx(0.2, abs=0.03)
    assert colours.mean(dim=1).min() < 0.5 * images.mean()


def test_jitter_moves_the_hue_by_about_0_02_at_most():
    colour = torch.tensor([0.6, 0.4, 0.3])
    jittered = common.jitter(colour.view(1, 3, 1, 1).expand(200, -1, 2, 2), default_rng(0))[
        :, :, 0, 0
    ]
    shifts = (
        np.array([colorsys.rgb_to_hsv(*rgb)[0] for rgb in jittered.tolist()])
        - colorsys.rgb_to_hsv(*colour.tolist())[0]
    )
    assert 0.015 < np.abs(shifts).max() < 0.024


@pytest.mark.parametrize("outside", ["border", "zeros"])
def test_resampling_is_the_librarys(outside):
    images, affine = torch.rand(5, 3, 9, 14), default_rng(0).normal(size=(2, 3, 5))
    grid = F.affine_grid(
        torch.tensor(affine).float().permute(2, 0, 1), list(images.shape), align_corners=False
    )
    expected = F.grid_sample(images, grid, padding_mode=outside, align_corners=False)
    assert torch.allclose(common.resample(images, affine, outside), expected, atol=1e-5)
