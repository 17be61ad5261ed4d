"""The five text datasets of Zhang, Zhao and LeCun (2015), and a built-in stand-in made of docstrings."""

import csv
import heapq
import importlib.util
import random
import re
import shutil
import tarfile
from pathlib import Path

from harness.download import download
from harness.files import atomic, cached, digest
from harness.messages import UserError

Rows = list[tuple[str, int]]  # a text, and its class within its dataset, from 0

URL = "https://s3.amazonaws.com/fast-ai-nlp"
DATASETS = {  # the folder, the archive's MD5, and the number of classes
    "yelp": ("yelp_review_full_csv", "a4acce1892d0f927165488f62860cabe", 5),
    "agnews": ("ag_news_csv", "2c2d85915f1ca34b29e754ce3b403c81", 4),
    "dbpedia": ("dbpedia_csv", "531dab845dd933d0d7b04e82bffe6d96", 14),
    "amazon": ("amazon_review_full_csv", "289723722b64d337a40f809edd29d0f0", 5),
    "yahoo": ("yahoo_answers_csv", "672a634b0a8a1314138321e7d075a64e", 10),
}


def locate(name: str, split: str, data_dir: Path) -> Path:
    """`train.csv` or `test.csv` of a dataset, which is downloaded and unpacked if it is not there."""
    folder, md5, _ = DATASETS[name]
    home = data_dir if any(data_dir.glob(f"{folder}*")) else data_dir / "text"
    path = home / folder / f"{split}.csv"
    if not path.exists():
        archive = download(f"{URL}/{folder}.tgz", home / f"{folder}.tgz", md5)
        try:
            with tarfile.open(archive) as tar:
                for member in tar:
                    if Path(member.name).name in ("train.csv", "test.csv") and (source := tar.extractfile(member)):
                        with atomic(path.with_name(Path(member.name).name)) as file:
                            shutil.copyfileobj(source, file)
        except (tarfile.TarError, EOFError) as error:
            raise UserError(f"{archive} is not a whole archive: delete it to download it again") from error
    return path


def sample(name: str, split: str, size: int, data_dir: Path, cache: Path) -> tuple[Rows, int]:
    """Up to `size` rows in a random order, and how many the file has. A smaller sample is the start of a larger."""
    path, classes = locate(name, split, data_dir), DATASETS[name][2]

    def read() -> tuple[Rows, int]:
        rng = random.Random(0)
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file)
            try:
                kept = heapq.nsmallest(size, filter(None, reader), key=lambda _: rng.random())  # holds `size` rows
                rows = [(" ".join(row[1:]).replace("\\n", " ").strip(), int(row[0]) - 1) for row in kept]
            except (ValueError, csv.Error) as error:
                raise UserError(f"{path} is not rows of a class number and texts: {error}") from error
        if not rows or not all(0 <= label < classes for _, label in rows):
            raise UserError(f"{path} should hold rows of the classes 1 to {classes}")
        return rows, reader.line_num

    info = path.stat()
    rows, total = cached(cache / f"texts-{digest(str(path.resolve()), info.st_size, info.st_mtime_ns, size)}.pt", read)
    return rows, total


# A task for each library, and a class for each of these parts of it
DOCSTRINGS = {
    "scipy": ("stats", "signal", "linalg", "optimize"),
    "torch": ("distributed", "onnx", "ao"),
    "others": ("matplotlib", "nltk", "sklearn"),
}


def docstrings(task: str, per_class: int) -> Rows:
    """Paragraphs of prose from the docstrings of installed libraries, shuffled. Nothing is imported."""
    rng, rows = random.Random(0), []
    for label, part in enumerate(DOCSTRINGS[task]):
        library, *below = (part,) if task == "others" else (task, part)
        spec = importlib.util.find_spec(library)
        assert spec and spec.origin
        found: set[str] = set()
        for path in Path(spec.origin).parent.joinpath(*below).rglob("*.py"):
            if "tests" not in path.parts:
                for docstring in path.read_text(encoding="utf-8").split('"""')[1::2]:
                    paragraphs = (" ".join(block.split()) for block in docstring.split("\n\n"))
                    found.update(text for text in paragraphs if re.fullmatch(r"[A-Z][\w ,.'()`-]{80,300}\.", text))
        prose = sorted(text for text in found if "--" not in text)
        rows += [(text, label) for text in rng.sample(prose, min(per_class, len(prose)))]
    rng.shuffle(rows)
    return rows
