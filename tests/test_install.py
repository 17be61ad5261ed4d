"""The commands that pip installs, and how run_all.sh treats an environment that is there."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import harness
from tests.conftest import ROOT

SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


def test_a_command_ignores_the_common_py_of_the_folder_that_it_runs_in():
    Path("common.py").write_text("raise SystemExit('the wrong common.py')")
    module, function = SCRIPTS["meml"].split(":")
    Path("bin").mkdir()
    launcher = f"import sys\nfrom {module} import {function}\nsys.exit({function}())"  # as pip's
    Path("bin/meml").write_text(launcher)
    Path("empty").mkdir()
    process = subprocess.run(
        [sys.executable, "bin/meml", "--dataset", "empty"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        check=False,
    )
    assert process.returncode == 1
    assert process.stderr == f"error: {Path.cwd() / 'empty'} holds no images\n"


@pytest.mark.parametrize(
    ("name", "module"), [("meml", "meml"), ("meta-aug", "meta_aug"), ("beyond", "beyond.commands")]
)
def test_a_command_runs_its_main_and_does_not_exit_with_the_record(name, module, monkeypatch):
    started = []
    monkeypatch.setattr(harness, "run_command", lambda main: started.append(main.__module__))
    assert EntryPoint(name, SCRIPTS[name], "console_scripts").load()() is None
    assert started == [module]


def set_up(versions, *, conda=False, pip_status=0):
    """`run_all.sh setup` on an environment with these packages, whose pip only says its words."""
    Path("repository").mkdir()
    for name in ("run_all.sh", "requirements.txt"):
        shutil.copy(ROOT / name, "repository")
    for name, version in (versions | {"pip": "25.0"}).items():
        Path(f"mine/lib/{name}-{version}.dist-info").mkdir(parents=True)
        Path(f"mine/lib/{name}-{version}.dist-info/METADATA").write_text(f"Version: {version}")
    Path("mine/lib/pip.py").write_text(f"import sys; print(*sys.argv[1:]); sys.exit({pip_status})")
    Path("mine/conda-meta" if conda else "mine/include").mkdir()
    Path("mine/bin").mkdir()
    python = Path("mine/bin/python")
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -S "$@"\n')
    python.chmod(0o755)
    variables = {"VENV": "mine", "PYTHON": "false", "PYTHONPATH": str(Path("mine/lib").resolve())}
    words = ["bash", "repository/run_all.sh", "setup"]
    return subprocess.run(
        words, capture_output=True, text=True, env=os.environ | variables, check=False
    )


needs_bash = pytest.mark.skipif(sys.platform == "win32", reason="run_all.sh needs bash")


@needs_bash
def test_an_existing_environment_keeps_its_torch():
    process = set_up({"torch": "2.16.0+cu130", "torchvision": "0.29.2+cu130"}, conda=True)
    assert process.returncode == 0
    assert process.stderr == "install -r requirements.txt torch==2.16.0+cu130\n"
    assert not Path("mine/pyvenv.cfg").exists()


@needs_bash
@pytest.mark.parametrize(("version", "conda"), [("2.16.0+cpu", False), ("2.16.0", True)])
def test_a_torch_from_elsewhere_gets_no_torchvision_from_pypi(version, conda):
    process = set_up({"torch": version}, conda=conda)
    assert process.returncode == 1
    assert process.stderr.startswith("error: ")
    assert "install torchvision" in process.stderr


@needs_bash
def test_a_failed_install_is_named_and_not_marked_as_finished():
    process = set_up({"torch": "2.4.0"}, pip_status=1)
    assert process.returncode == 1
    assert process.stderr.endswith("and keep its torch 2.4.0\n")
    assert not Path("mine/requirements.txt").exists()
