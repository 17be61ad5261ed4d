"""The ablations of the FUSION paper, and transfer between datasets."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.random import default_rng

import common
import meml
from experiments import ablations, sela
from harness.files import read_tensors
from tests.conftest import EXACT, write_classes


def test_a_grey_model_is_tested_on_colour_photos_and_the_reverse(photos):
    small = ["--oracle", "--steps", "1", "--filters", "4", "--no-finetune", *EXACT]
    for number, (first, second) in enumerate([("glyphs", str(photos)), (str(photos), "glyphs")]):
        meml.main(["--dataset", first, *small, "--out", str(number)])
        assert (
            "prototype@2"
            in meml.main(["--load", str(number), "--dataset", second, "--no-finetune"])["metrics"]
        )


def test_sinkhorns_marginals_are_even():
    plan = common.sinkhorn(3 * torch.randn(60, 4) + torch.tensor([9, 0, 0, -9]), 100).exp()
    torch.testing.assert_close(plan.sum(1), torch.ones(60))
    torch.testing.assert_close(plan.sum(0), torch.full((4,), 15.0), atol=1e-2, rtol=0)


def test_balancing_weights_on_a_worked_example():
    assert ablations.balancing_weights(np.array([2, 3, 5])) == pytest.approx([1, 1 / 3, 0])
    assert ablations.balancing_weights(np.array([4, 4])).tolist() == [1, 1]


def test_augmentation_fills_every_task_to_20():
    sizes = np.array([1, 7, 20])
    tasks = ablations.PaddedTasks(
        torch.zeros(28, 1, 8, 8, dtype=torch.uint8),
        common.groups(np.arange(3).repeat(sizes)),
        sizes,
    )
    for seed in range(9):
        task = tasks.sample(default_rng(seed))
        assert len(task.support) == 13 and (task.query_labels == task.support_labels[0]).sum() == 7


def test_reduced_data_is_as_large_balanced_as_unbalanced():
    images = common.Images(torch.zeros(200), np.arange(10).repeat(20))
    even, uneven = (
        ablations.three_quarters(images, default_rng(0), balanced=flag).labels
        for flag in (True, False)
    )
    assert np.bincount(even).tolist() == [15] * 10
    assert len(uneven) == 150 and np.bincount(uneven).std() > 0


def test_every_ablation_trains_other_weights(tmp_path):
    photos = write_classes(tmp_path / "photos", "abcdefgh", 14)
    argv = f"--dataset {photos} --grey --steps 4 --filters 4 --embedding-steps 1".split()
    argv += ["--no-finetune", "--test-draws", "1", "--clusters", "3", *EXACT]
    write_classes(tmp_path / "photos", ["large", "larger"], 30)
    meml.main([*argv, "--out", "meml"])
    for name in ablations.methods():
        assert ablations.main([name, *argv, "--out", name])["metrics"]
    sums = {
        read_tensors(Path(name, "checkpoint.pt"))["model"]["features.0.weight"]
        .double()
        .sum()
        .item()
        for name in ["meml", *ablations.methods()]
    }
    assert len(sums) == 1 + len(ablations.methods())


def test_selas_clusters_are_not_deepclusters(photos):
    argv = f"--dataset {photos} --grey --embedding-steps 2".split()
    deepcluster = meml.fusion_tasks.main([*argv, "--embedding", "deepcluster"])
    assert sela.main(argv)["clusters"]["digest"] != deepcluster["clusters"]["digest"]
