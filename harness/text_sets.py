"""Where texts come from: Zhang et al.'s five datasets, docstrings, a user's files, and WordNet."""

import csv
import heapq
import importlib.util
import io
import random
import re
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

lazy import nltk

from harness.download import download
from harness.files import atomic, cached, digest
from harness.messages import UserError, say
from harness.settings import RunSettings, dashed, flag, refuse
from harness.text_files import add_classes, describe_labels, read_texts

Rows = list[tuple[str, int]]  # texts, each with its class, or with -1 if it has none

URL = "https://s3.amazonaws.com/fast-ai-nlp"
DATASETS = {  # the folder, the archive's MD5, and the number of classes
    "yelp": ("yelp_review_full_csv", "a4acce1892d0f927165488f62860cabe", 5),
    "agnews": ("ag_news_csv", "2c2d85915f1ca34b29e754ce3b403c81", 4),
    "dbpedia": ("dbpedia_csv", "531dab845dd933d0d7b04e82bffe6d96", 14),
    "amazon": ("amazon_review_full_csv", "289723722b64d337a40f809edd29d0f0", 5),
    "yahoo": ("yahoo_answers_csv", "672a634b0a8a1314138321e7d075a64e", 10),
}
SHARED_CLASSES = {"yelp": "stars", "amazon": "stars"}
ORDERS = {  # Table 1 of the Meta-Aug paper
    1: ("yelp", "agnews", "dbpedia", "amazon", "yahoo"),
    2: ("dbpedia", "yahoo", "agnews", "amazon", "yelp"),
    3: ("yelp", "yahoo", "amazon", "dbpedia", "agnews"),
    4: ("agnews", "yelp", "amazon", "yahoo", "dbpedia"),
}
DOCSTRINGS = {  # a task for each library, and a class for each of these parts of it
    "scipy": ("stats", "signal", "linalg", "optimize"),
    "torch": ("distributed", "onnx", "ao"),
    "others": ("matplotlib", "nltk", "sklearn"),
}
TRAIN_ROWS = 11_500
VALIDATION_ROWS = 1_500
TEST_ROWS = 7_600
SMALLEST_ORIGINAL = 120_000  # training rows. A shorter file is a stand-in

BERT = "google-bert/bert-base-uncased"
SMALL_ENCODER = "sentence-transformers/paraphrase-MiniLM-L3-v2"
QUICK = {"encoder": SMALL_ENCODER, "max_tokens": 32, "train_size": 1000, "test_size": 1000}


@dataclass(frozen=True)
class TextSettings(RunSettings):
    """Data and encoder"""

    order: int | None = flag(1, "of the five datasets (Table 1)", choices=ORDERS)
    only: str | None = flag(None, "a single task, for A_single of Eq. 13", choices=DATASETS)
    docstrings: bool = flag(False, "three built-in tasks, from installed libraries' docstrings")
    tasks: tuple[Path, ...] = flag((), "your own files, one a task, in order")
    test: tuple[Path, ...] = flag((), "for --tasks. With one a task, each counts from its task on")
    text_columns: tuple[str, ...] = flag(("text",), "of your files, joined")
    label_column: str = flag("label", "of your files")
    encoding: str | None = flag(None, "of your files (default: UTF-8)", recorded=False)
    labels: int | None = flag(5, "labelled texts a class; the paper has 1 and 5")
    train_size: int = flag(TRAIN_ROWS, "texts a task, labelled and not (Fig. 2)")
    test_size: int = flag(TEST_ROWS, "test texts a task")
    split: Literal["test", "validation"] = flag("test", "use validation while you choose settings")
    encoder: str = flag(BERT, "a Hugging Face name or a folder")
    max_tokens: int = flag(200, "read of each text", least=4)
    quick: bool = flag(False, "a 3-layer encoder, 32 tokens, and both sizes 1000")
    singles: tuple[Path, ...] = flag(
        (), "a finished --only run for each task: print forgetting", recorded=False
    )

    def task_names(self) -> tuple[str, ...]:
        if self.docstrings:
            return tuple(DOCSTRINGS)
        return (self.only,) if self.only else ORDERS[self.order or 1]


def text_presets(settings: TextSettings) -> dict[str, Any]:
    """What --quick changes. What the chosen source of texts does not use is refused and emptied."""
    sources = [name for name in ("tasks", "docstrings", "only", "order") if name in settings.typed]
    presets: dict[str, Any] = dict(QUICK) if settings.quick else {}
    if sources and sources[0] != "order":
        refuse(settings, sources[1:], f"with {dashed(sources[0])}")
        presets["order"] = None
    if settings.tasks:
        unused = ["labels", "train_size", "test_size"]
        refuse(settings, [*unused, "split", "singles"], "with --tasks")
        return presets | dict.fromkeys(unused)
    refuse(settings, ["test", "text_columns", "label_column", "encoding"], "without --tasks")
    if settings.docstrings:
        refuse(settings, ["split", "singles"], "with --docstrings")
    return presets


@dataclass
class TextSets:
    train: list[tuple[str, Rows]]  # each task's name and rows, in order
    tests: dict[str, Rows]
    classes: list[str]
    copy: str  # for the run's record: which copy of the data


def read_text_sets(settings: TextSettings) -> TextSets:
    return read_user_files(settings) if settings.tasks else read_named_sets(settings)


def read_user_files(settings: TextSettings) -> TextSets:
    found = TextSets([], {}, [], "files " + ", ".join(path.name for path in settings.tasks))

    def read(path: Path) -> tuple[list[str], list[str]]:
        return read_texts(path, settings.text_columns, settings.label_column, settings.encoding)

    def numbered(texts: list[str], labels: list[str]) -> Rows:
        numbers = {name: number for number, name in enumerate(found.classes)} | {"": -1}
        return [(text, numbers[name]) for text, name in zip(texts, labels, strict=True)]

    for path in settings.tasks:
        texts, labels = read(path)
        add_classes(found.classes, labels, path)
        if not found.classes:
            need = "the first task needs at least one for each of its classes"
            raise UserError(f"{path} has no label, and {need}")
        shuffled = random.Random(settings.seed).sample(numbered(texts, labels), len(texts))
        found.train.append((path.name, shuffled))  # files are often sorted
        say(f"{path}: {describe_labels(labels)}")
    for path in settings.test:
        texts, labels = read(path)
        unknown = sorted(set(labels) - {"", *found.classes})
        if unknown:
            raise UserError(f"{path} has the label '{unknown[0]}', which no task has")
        if not any(labels):
            raise UserError(f"{path} has no label to test on")
        name = str(path) if path.name in found.tests else path.name
        found.tests[name] = [(text, k) for text, k in numbered(texts, labels) if k >= 0]
    return found


def read_named_sets(settings: TextSettings) -> TextSets:
    """The paper's datasets or the built-in ones, with their classes numbered across all tasks."""
    stems = {name: SHARED_CLASSES.get(name, name) for name in settings.task_names()}
    counts = {stem: class_count(name) for name, stem in stems.items()}
    classes = [f"{stem} {k + 1}" for stem in sorted(counts) for k in range(counts[stem])]
    copy = "built-in docstrings" if settings.docstrings else "Zhang et al.'s datasets"
    found = TextSets([], {}, classes, copy)
    for name, stem in stems.items():
        train, test, stand_in = train_and_test(name, settings)
        for size, rows in (("train_size", train), ("test_size", test)):
            if size in settings.typed and getattr(settings, size) > len(rows):
                available = f"the {len(rows):,} texts that {name} has for it"
                raise UserError(f"{dashed(size)} is more than {available}")
        first = classes.index(f"{stem} 1")
        found.train.append((name, [(text, first + k) for text, k in train]))
        found.tests[name] = [(text, first + k) for text, k in test[: settings.test_size]]
        if stand_in:
            found.copy = f"{copy} (a stand-in copy)"
    return found


def class_count(name: str) -> int:
    return len(DOCSTRINGS[name]) if name in DOCSTRINGS else DATASETS[name][2]


def train_and_test(name: str, settings: TextSettings) -> tuple[Rows, Rows, bool]:
    """The rows to learn from, the rows to score, and whether the dataset is a stand-in."""
    if name in DOCSTRINGS:
        rows = docstrings(name, 400)
        cut = 3 * len(rows) // 4
        return rows[:cut], rows[cut:], False
    folders = settings.data_dir, settings.cache_dir
    if settings.split == "test":
        train, total = sample(name, "train", max(TRAIN_ROWS, settings.train_size), *folders)
        test, _ = sample(name, "test", max(TEST_ROWS, settings.test_size), *folders)
        return train, test, total < SMALLEST_ORIGINAL
    rows, total = sample(name, "train", TRAIN_ROWS, *folders)
    if len(rows) <= VALIDATION_ROWS:
        raise UserError(f"{name} has too few rows to hold {VALIDATION_ROWS} out for validation")
    return rows[:-VALIDATION_ROWS], rows[-VALIDATION_ROWS:], total < SMALLEST_ORIGINAL


def locate(name: str, split: str, data_dir: Path) -> Path:
    """`train.csv` or `test.csv` of a dataset, which is downloaded and unpacked if it is missing."""
    folder, md5, _ = DATASETS[name]
    home = data_dir if any(data_dir.glob(f"{folder}*")) else data_dir / "text"
    path = home / folder / f"{split}.csv"
    if not path.exists():
        archive = download(f"{URL}/{folder}.tgz", home / f"{folder}.tgz", md5)
        try:
            unpack_splits(archive, path.parent)
        except (tarfile.TarError, EOFError) as error:
            cure = "delete it to download it again"
            raise UserError(f"{archive} is not a whole archive: {cure}") from error
    return path


def unpack_splits(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            name = Path(member.name).name
            source = tar.extractfile(member) if name in ("train.csv", "test.csv") else None
            if source:
                with atomic(folder / name) as file:
                    shutil.copyfileobj(source, file)


def sample(name: str, split: str, size: int, data_dir: Path, cache: Path) -> tuple[Rows, int]:
    """Up to `size` random rows, and how many the file has. A larger sample extends a smaller."""
    path = locate(name, split, data_dir)
    classes = class_count(name)

    def read() -> tuple[Rows, int]:
        rng = random.Random(0)
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file)
            try:
                # The heap holds `size` rows, however long the file is.
                kept = heapq.nsmallest(size, filter(None, reader), key=lambda _: rng.random())
                labels = [int(row[0]) - 1 for row in kept]
            except (ValueError, csv.Error) as error:
                cause = f"is not rows of a class number and texts: {error}"
                raise UserError(f"{path} {cause}") from error
        if not labels or not all(0 <= label < classes for label in labels):
            raise UserError(f"{path} should hold rows of the classes 1 to {classes}")
        # AG News ends a line with a lone backslash, so there "fishing\nations" is two words.
        line_break = r"\\+" if name == "agnews" else r"\\n"
        texts = [re.sub(line_break, " ", " ".join(row[1:])).strip() for row in kept]
        return list(zip(texts, labels, strict=True)), reader.line_num

    info = path.stat()
    version = digest(str(path.resolve()), info.st_size, info.st_mtime_ns, size)
    rows, total = cached(cache / f"rows-{version}.pt", read)
    return rows, total


def docstrings(task: str, per_class: int) -> Rows:
    """Paragraphs from the docstrings of installed libraries, shuffled. Nothing is imported."""
    rng = random.Random(0)
    rows = []
    for label, part in enumerate(DOCSTRINGS[task]):
        library, *below = (part,) if task == "others" else (task, part)
        spec = importlib.util.find_spec(library)
        assert spec and spec.origin
        prose = prose_under(Path(spec.origin).parent.joinpath(*below))
        rows += [(text, label) for text in rng.sample(prose, min(per_class, len(prose)))]
    rng.shuffle(rows)
    return rows


def prose_under(folder: Path) -> list[str]:
    paragraphs: set[str] = set()
    for path in folder.rglob("*.py"):
        if "tests" not in path.parts:
            for docstring in path.read_text(encoding="utf-8").split('"""')[1::2]:
                paragraphs.update(" ".join(block.split()) for block in docstring.split("\n\n"))
    sentences = re.compile(r"[A-Z][\w ,.'()`-]{80,300}\.")
    return sorted(text for text in paragraphs if sentences.fullmatch(text) and "--" not in text)


NLTK_PACKAGES = ("wordnet", "averaged_perceptron_tagger_eng")


def require_wordnet() -> None:
    """Call this before nlpaug does: it would download a tagger that current nltk cannot use."""
    for package in NLTK_PACKAGES:
        if nltk_has(package):
            continue
        say(f"Downloading nltk's {package}")
        try:
            nltk.download(package, quiet=True, raise_on_error=True, print_error_to=io.StringIO())
        except (ValueError, OSError) as error:
            # nltk refuses a proxy and a group-writable folder, and its message has the cure.
            reason = " ".join(str(error).split()).rstrip(".")
            command = f"python -m nltk.downloader -d FOLDER {' '.join(NLTK_PACKAGES)}"
            raise UserError(
                f"synonyms need nltk's {package}, and nltk says: {reason}. Mend that; or run "
                f"'{command}' elsewhere and set NLTK_DATA to a copy; or pass --no-synonyms"
            ) from error


def nltk_has(package: str) -> bool:
    for name in (f"corpora/{package}", f"corpora/{package}.zip", f"taggers/{package}"):
        try:
            return bool(nltk.data.find(name))
        except LookupError:
            continue
    return False
