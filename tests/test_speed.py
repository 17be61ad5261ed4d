"""The benchmark measures what it says it does. No test here depends on how long anything takes."""

import re

import pytest
import torch

import harness
import meml
from experiments import speed, speed_commands
from harness.convolution import FastConv2d
from harness.device import Compute
from harness.encoder import Encoder
from harness.messages import UserError

CPU = Compute(torch.device("cpu"), bf16=False)


def test_the_plain_form_has_no_speed_ups_and_leaves_them_in_place(monkeypatch):
    seen = []

    def note(run):
        model = run.accelerate(meml.build_model(meml.Settings(grey=True), 5))
        fast_layers = any(isinstance(layer, FastConv2d) for layer in model.modules())
        fused = harness.adam(model.parameters(), 1).defaults["fused"]
        seen.append((fast_layers, bool(fused), harness.Encoder is Encoder))
        return 1

    monkeypatch.setattr(FastConv2d, "suits", lambda layer: isinstance(layer, torch.nn.Conv2d))
    speed.compare("anything", note, CPU)
    assert seen == [(False, False, False), (True, True, True)]


def test_each_step_of_the_scripts_loop_is_timed():
    run = speed.TimedRun(CPU)
    speed.step_seconds(meml.Method(), meml.Settings(grey=True, filters=4, steps=3), run)
    assert len(run.times) == len(run.losses) == 3


def test_the_plain_encoder_gives_the_same_vectors(tiny_encoder):
    texts = [" ".join(["cat", "soup", "goal"][i % 3 :] * i) for i in range(1, 20)]
    plain = speed.PlainEncoder(tiny_encoder, 32, CPU)(texts)
    torch.testing.assert_close(plain, Encoder(tiny_encoder, 32, CPU)(texts))


def test_the_text_part_compares_both_forms(tiny_encoder, benchmark, monkeypatch, capsys):
    without_wordnet = speed.meta_aug.Settings(no_synonyms=True)
    monkeypatch.setattr(speed.meta_aug, "Settings", lambda: without_wordnet)
    speed.main(["episode", "--encoder", tiny_encoder, "--data-dir", benchmark, "--device", "cpu"])
    assert len(re.findall(r"plain +[\d.]+ m?s +ours +[\d.]+ m?s", capsys.readouterr().out)) == 2


def test_a_command_that_fails_is_not_timed():
    with pytest.raises(UserError, match=r"failed: .*No module named absent"):
        speed_commands.measure(["absent"], CPU.device)


@pytest.mark.parametrize("words", ["stpes", "steps --seed 1", "steps --encoder x"])
def test_an_unknown_part_or_an_idle_flag_is_refused(words):
    with pytest.raises(UserError, match=r"no part named|no effect"):
        speed.main(words.split())
