"""The image datasets' readers, the division of their classes, and downloads."""

import contextlib
import gzip
import hashlib
import io
import pickle
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.random import default_rng
from PIL import Image

from harness import decoding, download, image_files
from harness.image_sets import ORIGINALS, class_folder, read_image_set, read_labelled_set
from harness.messages import UserError
from tests.conftest import DATA_DIR, Trap, command, real_data, write_classes

MNIST_FILES = [
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
]


def load(dataset, grey=False, data_dir="data"):
    return read_image_set(str(dataset), grey, Path(data_dir), Path("cache"))


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture(autouse=True)
def publish(server, monkeypatch):
    """Downloads go to the server on loopback, which has the files that a test publishes."""
    checksums = {}
    monkeypatch.setattr(download, "source", lambda dataset: (server.url, checksums))

    def publish(files):
        server.pages = {f"/{name}": (content, {}) for name, content in files.items()}
        checksums.update({name: md5(content) for name, content in files.items()})

    return publish


# Dividing classes


def assert_disjoint(data):
    train, validation, test = (set(data.labels[rows]) - {-1} for rows in data.splits)
    assert train and validation and test
    assert not train & validation and not train & test and not validation & test


def test_splits_of_glyphs_and_of_a_folder_are_disjoint(photos):
    glyphs = load("glyphs", grey=True)
    assert glyphs.about["classes"] == [100, 20, 42]
    assert_disjoint(glyphs)
    assert_disjoint(load(photos))


@real_data
def test_omniglot_is_split_1100_100_423():
    data = load("omniglot", grey=True, data_dir=DATA_DIR)
    assert_disjoint(data)
    assert data.about["classes"] == [1100, 100, 423]
    assert data.about["images"] == [22000, 2000, 8460]
    assert data.pixels.shape[1:] == (1, 28, 28)
    assert 0.05 < data.pixels.float().mean() / 255 < 0.12  # ink is light


def test_a_folders_own_splits_are_kept():
    for split, classes in {"Train": "abcd", "val": "ef", "test": "ghi"}.items():
        write_classes(Path("set", split), classes, 3)
    assert load("set").about["classes"] == [4, 2, 3]


def test_a_class_may_be_named_train_and_classes_may_differ_in_size():
    for size, name in enumerate(["bike", "boat", "bus", "car", "plane", "train"], 4):
        write_classes(Path("set"), [name], size)
    data = load("set")
    assert data.about["classes"] == [2, 2, 2]
    assert np.bincount(data.labels).tolist() == [4, 5, 6, 7, 8, 9]


def test_an_unlabelled_test_folder_joins_the_training_images():
    write_classes(Path("set/train"), "abcdefgh", 3)
    write_classes(Path("set"), ["test"], 5)
    assert load("set").about["images"] == [17, 6, 6]


@pytest.mark.parametrize("second", ["test", "val"])
def test_splits_that_share_classes_are_divided_again_by_class(second):
    for split in ("train", second):
        write_classes(Path("set", split), "abcdefgh", 3)
    data = load("set")
    assert_disjoint(data)
    assert data.about["classes"] == [4, 2, 2]
    assert data.about["images"] == [24, 12, 12]


def test_nothing_is_held_out_of_fewer_than_six_classes():
    assert load(write_classes(Path("set"), "abcde", 2)).about["images"] == [10, 0, 0]


# The publishers' files


def tar(files, compression="gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def jpeg():
    buffer = io.BytesIO()
    Image.new("L", (50, 30)).save(buffer, "jpeg")
    return buffer.getvalue()


def test_every_file_that_is_looked_for_has_an_address_and_a_checksum(monkeypatch):
    monkeypatch.undo()  # the real table, which is only read
    wanted = {name: files for name, (_, _, files) in ORIGINALS.items() if files}
    wanted["mnist"] = MNIST_FILES
    wanted["omniglot"] = ["images_background.zip", "images_evaluation.zip"]
    for dataset, files in wanted.items():
        address, checksums = download.source(dataset)
        assert address.startswith("https://") and not address.endswith("/")
        assert list(checksums) == files
        assert {len(checksum) for checksum in checksums.values()} == {32}


def test_omniglot_is_downloaded_once_and_reads_as_its_unpacked_folders(publish, server):
    files = {}
    for half in ("images_background", "images_evaluation"):
        write_classes(Path("unpacked/omniglot", half, "Greek"), ["char01", "char02"], 3)
        archive = shutil.make_archive(half, "zip", "unpacked/omniglot", half)
        with zipfile.ZipFile(archive, "a") as opened:
            opened.writestr(f"__MACOSX/{half}/._0.png", "not an image")
        files[f"{half}.zip"] = Path(archive).read_bytes()
    publish(files)
    first = load("omniglot", grey=True)
    server.pages.clear()
    for home in ("data", "unpacked"):
        assert load("omniglot", grey=True, data_dir=home).about == first.about
    assert first.pixels.shape == (12, 1, 28, 28)
    assert len(set(first.labels)) == 4
    assert first.about["copy"] == "Omniglot (a reduced copy)"


def test_mnist_is_downloaded(publish):
    images = default_rng(0).integers(0, 256, (30, 28, 28), np.uint8)
    digits = np.arange(30, dtype=np.uint8) % 10
    arrays = [images[:20], digits[:20], images[20:], digits[20:]]
    files = {}
    for name, array in zip(MNIST_FILES, arrays, strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        files[name] = gzip.compress(header + array.tobytes())
    publish(files)
    pixels, labels, is_test, copy = read_labelled_set("mnist", Path("data"), Path("cache"))
    assert np.array_equal(pixels[:, 0], images)
    assert np.array_equal(labels, digits)
    assert is_test.tolist() == [False] * 20 + [True] * 10
    assert copy == "MNIST"


@pytest.mark.parametrize("protocol", [2, 4])
def test_mini_imagenet_is_read_from_its_pickles(publish, protocol):
    images = default_rng(0).integers(0, 256, (6, 84, 84, 3), np.uint8)
    files = {}
    for i, name in enumerate(download.MINI_IMAGENET):
        content = {"image_data": images, "class_dict": {f"n{i}1": [0, 1, 2], f"n{i}2": [3, 4, 5]}}
        files[name] = pickle.dumps(content, protocol)
        if protocol == 2:  # as the originals, which NumPy 1 wrote
            files[name] = files[name].replace(b"cnumpy._core.", b"cnumpy.core.")
            assert b"c_codecs\nencode" in files[name]
    publish(files)
    data = load("mini_imagenet")
    assert data.about["classes"] == [2, 2, 2]
    assert data.about["copy"] == "Mini-ImageNet"
    assert np.array_equal(data.pixels[data.splits[2]].permute(0, 2, 3, 1), images)


def test_a_pickle_never_runs_code(publish):
    publish(dict.fromkeys(download.MINI_IMAGENET, pickle.dumps({"image_data": Trap()})))
    with pytest.raises(UserError, match="only arrays are read"):
        load("mini_imagenet")
    assert not Path("sprung").exists()


def red(count):
    return np.tile(np.repeat(np.array([255, 0, 0], np.uint8), 1024), (count, 1))


def test_cifar_100_is_split_by_class(publish):
    names = ["apple", "train", "otter", "sea", "fox", "rose"]
    batch = pickle.dumps({"data": red(6), "fine_labels": list(range(6))}, 2)
    meta = pickle.dumps({"fine_label_names": names}, 2)
    files = {"meta": meta, "train": batch, "test": batch, "file.txt~": b""}
    files = {f"cifar-100-python/{name}": content for name, content in files.items()}
    publish({"cifar-100-python.tar.gz": tar(files)})
    data = load("cifar100")
    assert data.about["images"] == [4, 4, 4]
    assert data.about["classes"] == [2, 2, 2]
    assert data.pixels[0, :, 5, 5].tolist() == [255, 0, 0]


@pytest.mark.filterwarnings("error")
def test_cifar_10_is_split_by_image(publish):
    batch = pickle.dumps({"data": red(10), "labels": list(range(10))}, 2)
    flags = pickle.NEWFALSE + pickle.NEWTRUE
    assert batch.count(flags) == 1
    batch = batch.replace(flags, b"K\x00K\x01")  # old NumPy wrote a dtype's flags as 0 and 1
    names = list("abcdefghij")
    files = dict.fromkeys(["data_batch_1", "test_batch", "data_batch_2"], batch)
    files |= {"batches.meta": pickle.dumps({"label_names": names}, 2), "readme.html": b"<html>"}
    files = {f"cifar-10-batches-py/{name}": content for name, content in files.items()}
    publish({"cifar-10-python.tar.gz": tar(files)})
    pixels, labels, is_test, _ = read_labelled_set("cifar10", Path("data"), Path("cache"))
    assert pixels.shape == (30, 3, 32, 32)
    assert labels[is_test].tolist() == list(range(10))


def test_cub_is_read_from_its_archive(publish):
    names = [f"CUB_200_2011/images/{k:03}.Bird/{i}.jpg" for k in range(1, 9) for i in range(2)]
    files = dict.fromkeys(names, jpeg()) | {"CUB_200_2011/images.txt": b"", "attributes.txt": b""}
    publish({"CUB_200_2011.tgz": tar(files)})
    about = load("cub").about
    assert about["classes"] == [4, 2, 2]
    assert load("cub", data_dir="data/cub").about == about  # at the top of the data folder


@pytest.mark.parametrize("where", ["data", "data/SlimageNet64", "data/slimagenet64"])
def test_slimagenet_is_found_wherever_its_archive_is_unpacked(where):
    assert class_folder("slimagenet64", Path("data")) is None
    with pytest.raises(UserError, match=r"SlimageNet64 is missing: download SlimageNet64\.tar"):
        load("slimagenet64")
    classes = ["train/a", "train/b", "train/c", "val/d", "val/e", "test/f", "test/g"]
    archive = tar({f"SlimageNet64/{name}/0.JPEG": jpeg() for name in classes}, "bz2")
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        opened.extractall(where, filter="data")
    about = load("slimagenet64").about
    assert about["classes"] == [3, 2, 2]
    assert about["copy"] == "SlimageNet64 (a reduced copy)"


def test_reduced_copies_and_stand_ins_say_so():
    for folder in ("mini_imagenet", "tiny_imagenet"):
        write_classes(Path("data", folder, "train"), [f"n{i}" for i in range(16)], 1)
        write_classes(Path("data", folder, "test"), "xy", 1)
    assert "reduced" in load("mini_imagenet").about["copy"]
    about = load("slimagenet64").about
    assert "stand-in" in about["copy"]
    assert about["classes"] == [14, 2, 2]


@pytest.mark.parametrize(
    ("dataset", "files"),
    [
        ("omniglot", ["images_background.zip", "images_evaluation.zip"]),
        ("mnist", MNIST_FILES),
        *((name, ORIGINALS[name][2]) for name in ("mini_imagenet", "cifar100", "cub")),
    ],
)
def test_a_damaged_file_is_named(dataset, files):
    Path("data", dataset).mkdir(parents=True)
    for name in files:
        Path("data", dataset, name).write_bytes(tar({"a.jpg": jpeg()})[:200])
    with pytest.raises(UserError, match=f"{files[0]} cannot be read .*delete it"):
        if dataset == "mnist":
            read_labelled_set(dataset, Path("data"), Path("cache"))
        else:
            load(dataset)


# The cache


def test_images_are_decoded_again_only_when_they_or_the_decoding_code_change(monkeypatch):
    def decodings():
        load("set")
        return len(list(Path("cache").glob("*.pt")))

    write_classes(Path("set"), "ab", 2)
    code = Path(shutil.copy(image_files.__file__, "image_files.py"))
    monkeypatch.setattr(image_files, "__file__", str(code))
    assert decodings() == 1
    code.write_bytes(code.read_bytes() + b"# a comment\n")
    assert decodings() == 1
    code.write_bytes(code.read_bytes() + b"MAX_PIXELS = 1\n")
    assert decodings() == 2
    Image.new("RGB", (5, 5)).save("set/a/0.png")
    assert decodings() == 3
    before = load("set").pixels
    monkeypatch.setattr(decoding, "open_image", None)  # a cached folder opens no image
    assert torch.equal(load("set").pixels, before)


def test_reading_what_is_present_imports_no_downloader(photos):
    program = (
        "import sys, pathlib, harness.image_sets as sets; here = pathlib.Path();"
        "sets.read_image_set(sys.argv[1], True, here, here);"
        "print({'torchvision', 'gdown'} & set(sys.modules))"
    )
    assert command("-c", program, photos).stdout.strip() == "set()"


# Downloads

CONTENT = default_rng(0).bytes(1 << 21)


@pytest.fixture
def flaky():
    """A server on loopback that honours Range, and hangs up after half of CONTENT."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
            web.starts.append(start)
            self.send_response(206 if start else 200)
            if start:
                self.send_header(
                    "Content-Range", f"bytes {start}-{len(CONTENT) - 1}/{len(CONTENT)}"
                )
            self.send_header("Content-Length", str(len(CONTENT) - start))
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # the client may want the headers alone
                self.wfile.write(CONTENT[start : start + len(CONTENT) // 2])

        def log_message(self, *_):
            pass

    web = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    web.starts = []
    web.url = f"http://127.0.0.1:{web.server_port}/file"
    threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
    yield web
    web.shutdown()
    web.server_close()


def test_a_broken_connection_is_retried_from_where_it_broke(flaky):
    assert download.download(flaky.url, Path("data/file"), md5(CONTENT)).read_bytes() == CONTENT
    assert flaky.starts == [0, len(CONTENT) // 2]
    assert not Path("data/file.partial").exists()


def test_a_later_command_resumes_a_failed_download(flaky, monkeypatch):
    monkeypatch.setattr(download, "RETRIES", 0)
    with pytest.raises(UserError, match=r"incomplete.*Try again"):
        download.download(flaky.url, Path("data/file"), md5(CONTENT))
    assert not Path("data/file").exists()
    assert download.download(flaky.url, Path("data/file"), md5(CONTENT)).read_bytes() == CONTENT
    assert flaky.starts[-1] == len(CONTENT) // 2


def test_commands_that_start_together_download_once(flaky):
    with ThreadPoolExecutor(3) as pool:
        call = (download.download, flaky.url, Path("data/file"), md5(CONTENT))
        tries = [pool.submit(*call) for _ in range(3)]
    assert all(one.result().read_bytes() == CONTENT for one in tries)
    assert flaky.starts.count(0) == 1


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ((b"<html>Sign in</html>", {"Content-Type": "text/html"}), "a web page"),
        ((b"the d", {"Content-Length": 8}), "incomplete"),
        (None, "404"),
    ],
)
def test_a_bad_download_is_never_used(server, monkeypatch, page, cause):
    monkeypatch.setattr(download, "RETRIES", 0)
    server.pages = {"/file": page} if page else {}
    with pytest.raises(UserError, match=cause) as caught:
        download.download(f"{server.url}/file", Path("data/file"), md5(b"the data"))
    assert "\n" not in str(caught.value)
    assert not list(Path("data").rglob("file"))
