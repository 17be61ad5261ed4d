"""Our recipe for FUSION's problem."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import beyond
import harness
import meml
from beyond import images
from common import Images, Splits
from harness.files import read_tensors
from tests.conftest import EXACT, run_with_breaks


def test_every_ingredient_changes_the_result(photos):
    argv = f"--dataset {photos} --grey --rounds 1 --epochs 1 --clusters 30 --no-finetune".split()
    changes = [[], ["--meta-example"], ["--train-size", "40"]]
    changes += [["--without", name] for name in images.Ingredient.__args__]
    sums = set()
    probe = torch.rand(1, 1, 28, 28)
    for number, words in enumerate(changes):
        command = [*argv, *words, "--test-draws", "1", "--out", f"run{number}", *EXACT]
        images.main(command)
        settings = harness.read_flags(images.Settings, command, None)
        model = images.build_model(settings, 30)
        model.load_state_dict(read_tensors(Path(f"run{number}/checkpoint.pt"))["model"])
        sums.add(model.eval()(probe).sum().item())
    assert len(sums) == len(changes)


def test_photos_get_the_contrastive_round_alone_unless_rounds_are_asked_for(photos):
    def rounds(*words):
        argv = ["--dataset", str(photos), *words]
        return harness.read_flags(images.Settings, argv, None, images.presets).rounds

    assert (rounds(), rounds("--quick"), rounds("--grey")) == (0, 0, 5)
    assert rounds("--rounds", "2", "--clusters", "4") == 2
    with pytest.raises(harness.UserError, match="--clusters has no effect with --rounds 0"):
        rounds("--clusters", "4")


def test_few_shot_scores_of_separable_classes():
    labels = np.arange(20).repeat(20)
    data = Images(F.one_hot(torch.from_numpy(labels)).byte().view(-1, 20, 1, 1), labels)
    model = meml.Model(nn.Flatten(), nn.Sequential())
    splits = Splits(data, data, data, {})
    episodes = harness.Episodes(
        model.features, splits, images.Settings(test_draws=2), harness.Run()
    )
    assert images.few_shot(model, episodes) == {"1-shot@20": [100] * 2, "5-shot@20": [100] * 2}


@pytest.mark.parametrize("colour", [["--grey"], []])
def test_it_resumes_and_serves_as_an_encoder(photos, monkeypatch, colour):
    argv = f"--dataset {photos} --rounds 1 --epochs 2 --test-draws 1 --no-finetune".split()
    argv += [*colour, *EXACT]
    images.main([*argv, "--out", "whole"])
    run_with_breaks(monkeypatch, images.main, [*argv, "--out", "broken"], every=3)
    weights = [read_tensors(Path(name, "checkpoint.pt")) for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    beyond.learn(photos, "model", encoder="whole")
    shutil.rmtree("whole")
    assert beyond.test("model", photos).accuracy > 90


def test_a_checkpoint_laid_out_as_in_format_1_resumes(photos, monkeypatch):
    argv = f"--dataset {photos} --grey --rounds 1 --epochs 6 --no-finetune".split() + EXACT
    images.main([*argv, "--out", "whole"])
    save = harness.Run.save

    def save_as_format_1(run, phase, done, state):
        if done < 3:
            return 0
        run.seconds["train"] = run.seconds.pop(phase)
        state["state"] = {"clusters": state.pop("clusters")}
        save(run, "train", done, state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(harness.runs, "SAVE_EVERY", 0)
        patch.setattr(harness.Run, "save", save_as_format_1)
        images.main([*argv, "--out", "old"])
    monkeypatch.setattr(images.fusion_tasks, "contrastive_loss", None)  # the first round is over
    images.main([*argv, "--out", "old"])
    weights = [read_tensors(Path(name, "checkpoint.pt")) for name in ("whole", "old")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
