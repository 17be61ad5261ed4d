"""Run folders, downloads, and the image commands from end to end."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from PIL import Image

import baselines
import common
import fusion_tasks
import meml
from harness import image_sets, runs
from harness.download import download
from harness.files import atomic, read_tensors
from harness.messages import UserError
from tests.conftest import EXACT, ROOT, Trap, command, contents, run_with_breaks, write_classes


def small(photos, *more):
    return ["--dataset", str(photos), "--grey", "--filters", "8", "--test-draws", "2", *EXACT, *more]


def oracle(photos, *more):
    return small(photos, "--oracle", "--steps", "3", "--no-finetune", "--out", "run", *more)


def assert_same_run(first, second):
    results = [json.loads(Path(folder, "result.json").read_text()) for folder in (first, second)]
    for result in results:
        del result["seconds"], result["megabytes"], result["environment"]
    assert results[0] == results[1]
    weights = [read_tensors(Path(folder, "checkpoint.pt"))["model"] for folder in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("embedding", ["ACAI", "DeepCluster"])
def test_a_run_stopped_in_every_phase_ends_as_an_unbroken_one(photos, monkeypatch, embedding):
    argv = small(photos, "--memlx", "--steps", "5", "--embedding-steps", "3", "--embedding", embedding.lower())
    meml.main([*argv, "--out", "whole", "--cache-dir", "cache-1"])
    phases = run_with_breaks(monkeypatch, meml.main, [*argv, "--out", "broken", "--cache-dir", "cache-2"], every=2)
    assert phases == {embedding, "meta-train", "choose rates", "meta-test"}
    assert_same_run("whole", "broken")
    assert not Path("broken/progress").exists()


def test_a_killed_process_resumes_to_the_same_result(photos):
    argv = small(photos, "--oracle", "--steps", "150", "--no-finetune")
    script = "import sys, meml, support.runs; support.runs.SAVE_EVERY = 0; meml.main(sys.argv[1:])"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", script, *argv, "--out", "killed"], env=environment) as process:
        while not Path("killed/progress/meta-train.pt").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    resumed = command("meml.py", *argv, "--out", "killed")
    assert resumed.returncode == 0 and "Resuming meta-train" in resumed.stderr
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
    with pytest.raises(UserError, match=r"run was made with other settings \(seed was 0, and is now 1\)"):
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
    script.write_text(source.replace("# Eq. 5", "# a note").replace("Pool one cluster", "Pool a cluster"))
    meml.main(oracle(photos))
    script.write_text(source.replace("weights.mT @ features", "weights.mT @ features.relu()"))
    with pytest.raises(UserError, match=r"made by other code \(meml.py changed"):
        meml.main(oracle(photos))
    assert "support/convolution.py" in meml.main(oracle(photos, "--accept-new-code"))["code"]
    assert "made by other code" in capsys.readouterr().err


def test_a_folder_of_other_files_and_a_folder_in_use_are_refused(photos):
    Path("run").mkdir()
    with runs.FileLock("run/.lock"), pytest.raises(UserError, match="in use"):
        meml.main(oracle(photos))
    Path("run/thesis.txt").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        meml.main(oracle(photos))


def test_a_non_finite_loss_stops_the_run(photos):
    with pytest.raises(UserError, match=r"meta-train diverged, with a loss of (nan|inf) at step \d"):
        meml.main(oracle(photos, "--outer-lr", "1e30"))
    assert not Path("run/result.json").exists() and not Path("run/progress/meta-train.pt").exists()


def test_a_long_run_says_so_and_names_quick(monkeypatch, capsys):
    clock = iter(range(0, 1000, 6))
    monkeypatch.setattr(runs.time, "monotonic", lambda: next(clock))
    args = Namespace(out=Path("run"), quick=False, accept_new_code=False, given=set())
    with runs.open_run(args, meml.__file__, {}, meml.choose_compute("cpu", "fp32")) as run:
        next(step for step in run.steps("meta-train", 6000) if step == 3)
    assert "about 10.0 hours. It resumes if stopped. --quick" in capsys.readouterr().err


def test_a_large_checkpoint_is_written_less_often(monkeypatch):
    monkeypatch.setattr(runs, "SAVE_BYTES", 100_000)

    def steps_saved(name, size):
        now, saved = [0], set()
        monkeypatch.setattr(runs.time, "monotonic", lambda: now[0])
        with runs.Run(Path(name), {}, meml.choose_compute("cpu", "fp32")) as run:
            for _ in run.steps("train", 14, weights=[torch.zeros(size, dtype=torch.uint8)]):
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
    assert "prototype@40" in meml.main(["--load", "run", "--dataset", "glyphs", "--no-finetune"])["metrics"]
    assert contents("run") == before


@pytest.mark.parametrize("method", ["oml", "anml"])
def test_baselines_train_on_memls_tasks(photos, method):
    argv = small(photos, "--steps", "2", "--embedding-steps", "1", "--no-finetune")
    ours, theirs = meml.main(argv), baselines.main([method, *argv])
    assert ours["clusters"] == theirs["clusters"]
    assert ours["metrics"].keys() == theirs["metrics"].keys()


@pytest.mark.parametrize("features", [["pixels"], ["untrained"], ["embedding", "--embedding-steps", "1"]])
def test_frozen_controls(photos, features):
    result = baselines.main(
        ["frozen", "--dataset", str(photos), "--grey", "--test-draws", "1", "--features", *features]
    )
    assert result["metrics"]["prototype@4"] > 50 and "finetune@4" in result["metrics"]


def test_a_flat_folder_of_colour_photos_trains_without_a_meta_test(tmp_path, capsys):
    write_classes(tmp_path, ["loose"], 12)
    assert (
        meml.main(["--dataset", "loose", "--steps", "2", "--filters", "4", "--embedding-steps", "1"])["metrics"] == {}
    )
    assert "too few classes to meta-test" in capsys.readouterr().err


def test_fusion_tasks_reports_and_draws_its_clusters(photos, capsys):
    fusion_tasks.main(
        ["--dataset", str(photos), "--grey", "--embedding-steps", "1", "--clusters", "10", "--out", "run"]
    )
    assert "10 clusters of" in (out := capsys.readouterr().out) and "purity" in out and "NMI" in out
    assert Image.open("run/clusters.png").width > 500


@pytest.mark.parametrize(
    ("main", "words"),
    [
        (meml.main, "--oracle --clusters 5"),
        (meml.main, "--load run --steps 5"),
        (meml.main, "--grey"),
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


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ((b"<html>Sign in</html>", {"Content-Type": "text/html"}), "a web page"),
        ((b"the d", {"Content-Length": 8}), "cut-off"),
        (None, "404"),
    ],
)
def test_a_bad_download_is_never_kept(server, page, cause):
    server.pages = {"/file": page} if page else {}
    with pytest.raises(UserError, match=cause):
        download(f"{server.url}/file", Path("data/file"), hashlib.md5(b"the data").hexdigest())
    assert contents(".") == {}


def test_omniglot_is_downloaded_once_and_reads_as_its_unpacked_folders(server, monkeypatch, tmp_path):
    sums = {}
    for name in image_sets.OMNIGLOT_MD5:
        folder = write_classes(tmp_path / "unpacked/omniglot" / Path(name).stem / "Greek", ["char01", "char02"], 3)
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for path in folder.rglob("*.png"):
                archive.write(path, path.relative_to(folder.parents[1]))
        server.pages[f"/{name}"], sums[name] = (buffer.getvalue(), {}), hashlib.md5(buffer.getvalue()).hexdigest()
    monkeypatch.setattr(image_sets, "OMNIGLOT_URL", server.url)
    monkeypatch.setattr(image_sets, "OMNIGLOT_MD5", sums)
    pixels, folders = image_sets.read_omniglot(Path("data"), *common.GREY, Path("cache"))
    server.pages.clear()
    for home in ("data", "unpacked"):
        again = image_sets.read_omniglot(Path(home), *common.GREY, Path("cache"))
        assert torch.equal(again[0], pixels) and again[1] == folders
    assert pixels.shape == (12, 1, 28, 28) and len(set(folders)) == 4
