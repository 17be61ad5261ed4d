import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from harness import runs
from tests import tiny

ROOT = Path(__file__).resolve().parents[1]
DATA_DIR = os.environ.get("DATA_DIR") and Path(os.environ["DATA_DIR"]).resolve()
real_data = pytest.mark.skipif(not DATA_DIR, reason="DATA_DIR is not set")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

EXACT = ["--device", "cpu", "--precision", "fp32"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Every test works in a folder of its own, on one thread, from a known seed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    torch.manual_seed(0)


def command(*words):
    """Run `python WORDS` as a user would, and return the finished process."""
    words = [str(ROOT / word) if str(word).endswith(".py") else str(word) for word in words]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, env=environment, check=False
    )


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Trap:
    """Makes the folder "sprung" if it is ever unpickled."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)


def write_classes(folder, classes, images=8, seed=0):
    """A folder for each class, whose images are one coarse pattern under noise."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        pattern = (
            np.random.default_rng(list(name.encode()))
            .integers(0, 200, (4, 4, 3))
            .repeat(8, 0)
            .repeat(8, 1)
        )
        for i in range(images):
            Image.fromarray((pattern + rng.integers(0, 56, pattern.shape)).astype(np.uint8)).save(
                folder / name / f"{i}.png"
            )
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_classes(
        tmp_path_factory.mktemp("data") / "photos", [f"class {i:02}" for i in range(16)]
    )


@pytest.fixture
def server():
    """A web server on loopback. `pages[path]` is (body, headers)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in web.pages:
                self.send_error(404)
                return
            body, headers = web.pages[self.path]
            self.send_response(200)
            for key, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    web = HTTPServer(("127.0.0.1", 0), Handler)
    web.pages, web.url = {}, f"http://127.0.0.1:{web.server_port}"
    threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
    yield web
    web.shutdown()
    web.server_close()


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return tiny.build_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def benchmark(tmp_path_factory):
    return tiny.write_benchmark(tmp_path_factory.mktemp("texts") / "text")


def run_with_breaks(monkeypatch, main, argv, every):
    """Stop the run after every few checkpoints, and start it again. Returns the phases stopped."""
    write, phases = runs.write_tensors, []

    def write_and_stop(path, content):
        write(path, content)
        if path.parent.name == "progress":
            phases.append(path.stem)
            if len(phases) % every == 0:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runs, "SAVE_EVERY", 0)
        patch.setattr(runs, "write_tensors", write_and_stop)
        while True:
            try:
                main(argv)
                return set(phases[every - 1 :: every])
            except KeyboardInterrupt:
                continue
