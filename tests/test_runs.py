"""Run folders, and the image commands from end to end."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

import baselines
import fusion_tasks
import harness
import meml
from harness import runs
from harness.files import atomic, read_tensors
from harness.messages import UserError
from tests.conftest import EXACT, ROOT, Trap, command, contents, run_with_breaks, write_classes


def small(photos, *more):
    return [
        "--dataset",
        str(photos),
        "--grey",
        "--filters",
        "8",
        "--test-draws",
        "2",
        *EXACT,
        *more,
    ]


def oracle(photos, *more):
    return small(photos, "--oracle", "--steps", "3", "--no-finetune", "--out", "run", *more)


def assert_same_run(first, second):
    results = [json.loads(Path(folder, "result.json").read_text()) for folder in (first, second)]
    for result in results:
        del result["seconds"], result["megabytes"], result["environment"]
    assert results[0] == results[1]
    weights = [read_tensors(Path(folder, "checkpoint.pt"))["model"] for folder in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("embedding", ["ACAI", "DeepCluster", "contrastive"])
def test_a_run_stopped_in_every_phase_ends_as_an_unbroken_one(photos, monkeypatch, embedding):
    argv = small(
        photos,
        "--memlx",
        "--steps",
        "5",
        "--embedding-steps",
        "3",
        "--embedding",
        embedding.lower(),
    )
    meml.main([*argv, "--out", "whole", "--cache-dir", "cache-1"])
    phases = run_with_breaks(
        monkeypatch, meml.main, [*argv, "--out", "broken", "--cache-dir", "cache-2"], every=2
    )
    assert phases == {embedding, "meta-train", "learning rates", "test episodes"}
    assert_same_run("whole", "broken")
    assert not Path("broken/progress").exists()


def test_a_killed_process_resumes_to_the_same_result(photos):
    argv = small(photos, "--oracle", "--steps", "150", "--no-finetune")
    script = "import sys, meml, harness.runs; harness.runs.SAVE_EVERY = 0; meml.main(sys.argv[1:])"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, "-c", script, *argv, "--out", "killed"], env=environment
    ) as process:
        while not Path("killed/progress/meta-train.pt").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    resumed = command("meml.py", *argv, "--out", "killed")
    assert resumed.returncode == 0 and "Resuming meta-train" in resumed.stderr
    assert resumed.stderr.endswith("Saved in killed\n")  # no library has the last word
    assert resumed.stdout.startswith("Oracle MEML, 150 steps") and "prototype" in resumed.stdout
    meml.main([*argv, "--out", "whole"])
    assert_same_run("whole", "killed")


def test_a_finished_run_is_never_overwritten(photos, capsys):
    first = meml.main(oracle(photos))
    before = contents("run")
    assert {"checkpoint.pt", "accuracy.png", "attention.png"} <= {path.name for path in before}
    assert {"format", "config", "environment", "seconds", "data", "metrics"} <= set(first)
    assert meml.main(oracle(photos))["metrics"] == first["metrics"]
    assert "stored result" in capsys.readouterr().err
    with pytest.raises(
        UserError, match=r"run was made with other settings \(seed was 0, and is now 1\)"
    ):
        meml.main(oracle(photos, "--seed", "1"))
    with pytest.raises(UserError, match="other settings"):
        baselines.main(["oml", *oracle(photos)])
    assert contents("run") == before


def test_other_data_is_refused(photos):
    shutil.copytree(photos, "mine")
    meml.main(oracle("mine"))
    Image.new("L", (9, 9)).save("mine/class 03/0.png")
    with pytest.raises(UserError, match="made with other data"):
        meml.main(oracle("mine"))


def test_edited_code_never_gets_the_old_result_unsaid(photos, monkeypatch, capsys):
    script, source = Path("meml.py").resolve(), (ROOT / "meml.py").read_text()
    monkeypatch.setattr(meml, "__file__", str(script))
    script.write_text(source)
    meml.main(oracle(photos))
    script.write_text(
        source.replace("# Eq. 5", "# a note").replace("Pool a cluster", "Pool one cluster")
    )
    meml.main(oracle(photos))
    script.write_text(source.replace("mT @ features", "mT @ features.relu()"))
    with pytest.raises(UserError, match=r"made by other code \(meml.py changed"):
        meml.main(oracle(photos))
    assert "harness/convolution.py" in meml.main(oracle(photos, "--accept-new-code"))["code"]
    assert "made by other code" in capsys.readouterr().err


def test_a_folder_of_other_files_and_a_folder_in_use_are_refused(photos):
    Path("run").mkdir()
    with runs.FileLock("run/.lock"), pytest.raises(UserError, match="in use"):
        meml.main(oracle(photos))
    Path("run/thesis.txt").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        meml.main(oracle(photos))


def test_a_non_finite_loss_stops_the_run(photos):
    with pytest.raises(UserError, match=r"meta-train diverged: its loss is (nan|inf) at step \d"):
        meml.main(oracle(photos, "--outer-lr", "1e30"))
    assert not Path("run/result.json").exists() and not Path("run/progress/meta-train.pt").exists()


def test_a_long_run_says_so_and_names_quick(monkeypatch, capsys):
    clock = iter(range(0, 1000, 6))
    monkeypatch.setattr(runs.time, "monotonic", lambda: next(clock))

    def begin(run):
        next(step for step in run.resumable("meta-train", 6000) if step == 3)

    harness.run_once(meml.Settings(), {}, meml.__file__, begin)
    assert "about 10.0 hours. It resumes if stopped. --quick" in capsys.readouterr().err


def test_a_large_checkpoint_is_written_less_often(monkeypatch):
    monkeypatch.setattr(runs, "SAVE_BYTES", 100_000)

    def steps_saved(name, size):
        now, saved = [0], set()
        monkeypatch.setattr(runs.time, "monotonic", lambda: now[0])
        run = runs.Run(folder=Path(name))
        for _ in run.resumable("train", 14, weights=torch.zeros(size, dtype=torch.uint8)):
            now[0] += 10
            saved |= {read_tensors(path)["step"] for path in Path(name).glob("progress/*.pt")}
        return saved

    assert steps_saved("small", 10) == {3, 6, 9, 12}
    assert steps_saved("large", 290_000) == {3, 12}


def test_a_failed_write_keeps_the_old_file():
    Path("file").write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), atomic(Path("file")) as file:
        file.write(b"new" * (1 // 0))
    assert contents(".") == {Path("file"): b"old"}


def test_loading_never_runs_code_and_names_damage(photos):
    meml.main(oracle(photos))
    load = ["--load", "run", "--no-finetune"]
    with pytest.raises(UserError, match="is a run of meml"):
        baselines.main(["oml", *load])
    torch.save(Trap(), "run/checkpoint.pt")
    with pytest.raises(UserError, match=r"checkpoint\.pt is damaged"):
        meml.main(load)
    assert not Path("sprung").exists()
    Path("run/result.json").write_text('{"format": 99, "config": {}}')
    with pytest.raises(UserError, match="has format 99"):
        meml.main(load)


def test_load_repeats_the_meta_test_and_takes_other_data(photos):
    trained = meml.main(small(photos, "--oracle", "--steps", "3", "--out", "run"))
    before = contents("run")
    assert meml.main(["--load", "run", "--test-draws", "2", *EXACT])["draws"] == trained["draws"]
    assert (
        "prototype@40"
        in meml.main(["--load", "run", "--dataset", "glyphs", "--no-finetune"])["metrics"]
    )
    assert contents("run") == before


@pytest.mark.parametrize("method", ["oml", "anml"])
def test_baselines_train_on_memls_tasks(photos, method):
    argv = small(photos, "--steps", "2", "--embedding-steps", "1", "--no-finetune")
    ours, theirs = meml.main(argv), baselines.main([method, *argv])
    assert ours["clusters"] == theirs["clusters"]
    assert ours["metrics"].keys() == theirs["metrics"].keys()


@pytest.mark.parametrize(
    "features", [["pixels"], ["untrained"], ["embedding", "--embedding-steps", "1"]]
)
def test_frozen_controls(photos, features):
    result = baselines.main(
        ["frozen", "--dataset", str(photos), "--grey", "--test-draws", "1", "--features", *features]
    )
    assert result["metrics"]["prototype@4"] > 50 and "finetune@4" in result["metrics"]


def test_a_flat_folder_of_colour_photos_trains_without_a_meta_test(tmp_path, capsys):
    write_classes(tmp_path, ["loose"], 12)
    assert (
        meml.main(
            ["--dataset", "loose", "--steps", "2", "--filters", "4", "--embedding-steps", "1"]
        )["metrics"]
        == {}
    )
    assert "too few classes to meta-test" in capsys.readouterr().err


def test_fusion_tasks_reports_and_draws_its_clusters(photos, capsys):
    fusion_tasks.main(
        [
            "--dataset",
            str(photos),
            "--grey",
            "--embedding-steps",
            "1",
            "--clusters",
            "10",
            "--out",
            "run",
        ]
    )
    assert "10 clusters of" in (out := capsys.readouterr().out) and "purity" in out and "NMI" in out
    assert Image.open("run/clusters.png").width > 500


@pytest.mark.parametrize(
    ("main", "words"),
    [
        (meml.main, "--oracle --clusters 5"),
        (meml.main, "--load run --steps 5"),
        (meml.main, "--grey"),
        (baselines.main, "oml --memlx"),
        (baselines.main, "anml --last-relu"),
        (baselines.main, "frozen --steps 5"),
        (baselines.main, "frozen --features pixels --filters 5"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(main, words):
    with pytest.raises(UserError, match="has no effect"):
        main([*words.split(), "--dataset", "glyphs"])


def test_bad_input_is_one_line_and_a_non_zero_exit():
    Path("empty").mkdir()
    process = command("meml.py", "--dataset", "empty")
    assert (process.returncode, process.stdout, process.stderr) == (
        1,
        "",
        f"error: {Path.cwd() / 'empty'} holds no images\n",
    )


def test_a_card_that_torch_cannot_use_is_named_and_not_passed_over(monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: a card'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"has a GPU that torch .* cannot use.*--device cpu"):
        meml.main(["--dataset", "glyphs"])


def test_typed_flags_come_after_the_presets_and_settings_are_frozen():
    argv = ["--dataset", "cub", "--quick", "--steps", "60000"]
    settings = harness.read_flags(meml.Settings, argv, None, meml.presets)
    assert (settings.steps, settings.inner_lr, settings.test_draws) == (60_000, 0.1, 5)
    with pytest.raises(AttributeError):
        settings.steps = 1


# Format 1: a finished run, and the same run stopped half way, both made by version 0.1.0

FORMAT_1 = "--dataset six --grey --oracle --filters 4 --steps 6 --test-draws 2".split() + EXACT


def old_run(name):
    folder = Path(shutil.copytree(ROOT / "tests/fixtures" / name, name))
    for path in folder.glob("*.json"):
        path.write_text(path.read_text().replace('"six"', json.dumps(str(Path("six").resolve()))))
    return folder


def answers_of(folder):
    model = harness.load_model(meml.Settings(load=folder), meml.build_model, harness.Run())
    features = model.features(torch.linspace(0, 1, 3 * 784).view(3, 1, 28, 28))
    return model.head(meml.meta_example(features, model.attention))[0].tolist()


@pytest.mark.parametrize("name", ["run-1-meml", "run-1-meml-stopped"])
def test_a_run_of_format_1_opens_with_its_recorded_answers(tmp_path, name):
    write_classes(tmp_path / "six", "abcdef")
    folder = old_run(name)
    argv = [*FORMAT_1, "--out", name, "--accept-new-code"]
    with pytest.raises(UserError, match="last_relu was True"):
        meml.main(argv)
    assert set(meml.main([*argv, "--last-relu"])["metrics"]) == {"finetune@2", "prototype@2"}
    recorded = json.loads((ROOT / "tests/fixtures/run-1-meml/answers.json").read_text())
    assert answers_of(folder) == pytest.approx(recorded, abs=1e-5)
    assert meml.main(["--load", name, "--no-finetune"])["trained"]["config"]["last_relu"]
