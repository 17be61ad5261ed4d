"""Learn classes from your own photos or texts, add more later without the old data, and predict.

python -m beyond learn photos/ --out MODEL                # a folder for each class
python -m beyond learn jan.csv --out MODEL                # text,label; most labels may be blank
python -m beyond learn feb.csv --load MODEL --out MODEL2  # go on learning. MODEL stays as it is
python -m beyond predict MODEL2 new.csv > answers.csv     # or with a run of meta_aug.py
python -m beyond test MODEL2 labelled.csv
python -m beyond suggest [MODEL2] new.csv > next.csv      # fill in its labels, and learn it
python -m beyond info MODEL2
"""

import csv
import io
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
lazy from sklearn.metrics import ConfusionMatrixDisplay

from beyond import api
from beyond.features import DEFAULTS
from beyond.inputs import readable
from harness import plots
from harness.files import atomic
from harness.messages import say
from harness.settings import BriefParser, number
from harness.text_files import Row, column_names, guarded


def print_estimate(model: api.Info) -> None:
    if model.interval:
        low, high = model.interval
        basis = f"95% interval {low:.0f} to {high:.0f}, from {model.held_out:,} held-out examples"
        print(f"Estimated accuracy: {model.estimate:.1f}% ({basis})")
    else:
        print("Estimated accuracy: none yet. It takes two classes, and two examples of one")


def learn(**options: Any) -> None:
    """Make a model from photos or texts, or a new one from an earlier model and more of them."""
    learnt = api.learn(**options)
    for title, is_new in (("New classes", True), ("More examples of", False)):
        counts = [item for item in learnt.labelled.items() if (item[0] in learnt.new) == is_new]
        if counts:
            print(f"{title}:", ", ".join(f"{name} ({count:,})" for name, count in counts))
    if learnt.unlabelled:
        print(f"Unlabelled {learnt.about.kind}: {learnt.unlabelled:,}")
    classes = "1 class" if len(learnt.classes) == 1 else f"{len(learnt.classes):,} classes"
    print(f"{options['out']} knows {classes}. Labelled examples in it: {sum(learnt.kept):,}")
    print_estimate(learnt)


def info(model: Path) -> None:
    """Say what a model knows and holds."""
    held = api.info(model)
    about = held.about
    print(f"A model of {about.kind}, with the encoder {about.encoder}")
    if about.kind == "texts":
        print(f"Columns: {' + '.join(about.text_columns)}, and {about.label_column}")
    if about.format_1_vectors:
        print("It began in format 1, and counts up to 10 stand-ins for each class of that time")
    print_estimate(held)
    print("Vectors held:")
    for name, count in zip(held.classes, held.kept, strict=True):
        print(f"{count:>9,}  {name}")
    print(f"{held.kept_unlabelled:>9,}  (unlabelled)")


def print_table(rows: Iterable[tuple[Row | Path, dict[str, str]]]) -> None:
    """Each input's own cells, and then ours, which replace any columns of the same names."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    places = None
    for item, ours in rows:
        row = item if isinstance(item, Row) else Row(["path"], [str(item)], "", "")
        if places is None:
            names = column_names(row.header)
            places = [place for place, name in enumerate(names) if name not in column_names(ours)]
            writer.writerow(map(guarded, [*(row.header[place] for place in places), *ours]))
        writer.writerow(map(guarded, [*(row.cells[place] for place in places), *ours.values()]))


def answer_cells(answer: api.Prediction) -> dict[str, str]:
    title = "predicted" if isinstance(answer.input, Row) else "label"
    ranked = [(answer.label, answer.confidence), *answer.runners_up]
    cells = {}
    for rank, (label, confidence) in enumerate(ranked, 1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells[title + suffix] = label
        cells["confidence" + suffix] = "" if confidence is None else f"{confidence:.3f}"
    return cells


def predict(**options: Any) -> None:
    """Write an answer for each photo or row, as CSV."""
    print_table((answer.input, answer_cells(answer)) for answer in api.predict(**options))


def suggest(**options: Any) -> None:
    """Write what to label next, as CSV. Fill in its labels, and give it to `learn`."""
    about, chosen = api.suggest(**options)
    print_table((item, {about.label_column: "", "why": reason}) for item, reason in chosen)


def test(out: Path | None, **options: Any) -> None:
    """Score a model on labelled photos or texts."""
    tested = api.test(**options)
    width = max(map(len, [*tested.per_class, "all"]))
    for name, (accuracy, count) in tested.per_class.items():
        note = "  (never learnt)" if name in tested.unknown else ""
        print(f"{name:<{width}} {accuracy:5.1f}% of {count:,}{note}")
    print(f"{'all':<{width}} {tested.accuracy:5.1f}% of {tested.confusion.total():,}")
    print(f"Confidence is {tested.calibration_error:.1f} points from accuracy, on average\n")
    titles = ["--min-confidence", "known classes answered", "answers right", "others left blank"]
    print(*titles, sep="  ")
    for least, coverage in tested.coverage.items():
        cells = [f"{least:g}", *("-" if share is None else f"{share:.1f}%" for share in coverage)]
        print(
            *(cell.rjust(len(title)) for cell, title in zip(cells, titles, strict=True)), sep="  "
        )

    model = readable(options["model"].resolve().name)
    data = readable(options["data"].resolve().name)
    out = out or Path("runs", f"test-{model}-{data}")
    save_confusion(out, f"{model} on {data}", tested.confusion)
    say(f"The confusion matrix is in {out}")


def save_confusion(folder: Path, title: str, confusion: Counter[tuple[str, str]]) -> None:
    labels = sorted({name for pair in confusion for name in pair})
    counts = np.array([[confusion[true, answer] for answer in labels] for true in labels])
    names = [label or "(blank)" for label in labels]
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(map(guarded, ["true \\ predicted", *names]))
    writer.writerows([guarded(name), *row] for name, row in zip(names, counts, strict=True))
    with atomic(folder / "confusion.csv") as file:
        file.write(table.getvalue().encode("utf-8-sig"))

    side = min(24, 5 + 0.2 * len(names))
    shares = 100 * counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    display = ConfusionMatrixDisplay(shares, display_labels=[name[:30] for name in names])
    with plots.picture(folder / "confusion.png", f"{title} (% of a row)", (side, side)) as axes:
        is_small = len(names) <= 20
        options = {"cmap": "Blues", "values_format": ".0f", "xticks_rotation": 90}
        display.plot(ax=axes, include_values=is_small, colorbar=not is_small, **options)
        if len(names) > 100:
            axes.set(xticks=[], yticks=[])


def main(argv: list[str]) -> None:
    name = "beyond" if Path(sys.argv[0]).stem == "beyond" else "python -m beyond"
    parser = BriefParser(prog=name, description=__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for command in (learn, predict, test, suggest, info):
        words = command.__doc__
        parsers[command] = subparsers.add_parser(command.__name__, help=words, description=words)
        parsers[command].set_defaults(command=command)

    def add(commands: list[Any], name: str, help: str, **options: Any) -> None:
        for command in commands:
            parsers[command].add_argument(name, help=help, **options)

    readers = [learn, predict, test, suggest]
    data = "a folder of photos, or a CSV or .xlsx table"
    encoder = f"a Hugging Face name or folder, or an image run ({' or '.join(DEFAULTS.values())})"
    repeated = {"action": "append", "default": []}
    add([predict, test, info], "model", "a folder that `learn` made", type=Path)
    add([suggest], "model", "without one, nothing counts as known", type=Path, nargs="?")
    add([predict, test, suggest], "data", data, type=Path)
    add([learn], "data", data, type=Path, nargs="?")
    add([learn], "--out", "a new folder for the model", type=Path, required=True, metavar="MODEL")
    add([learn], "--load", "start from this model", type=Path, metavar="MODEL")
    add([learn], "--forget", "remove this class", metavar="CLASS", **repeated)
    add([learn], "--rename", "or merge into NEW", nargs=2, metavar=("OLD", "NEW"), **repeated)
    add([learn, suggest], "--encoder", encoder)
    add([predict, test], "--min-confidence", "answer only from this up", type=float, default=0)
    add([predict], "--top-k", "how many answers a row", type=int, default=1, metavar="N")
    add([test], "--out", "a folder for the confusion matrix (default: under runs/)", type=Path)
    add([suggest], "--count", "how many (default: 20)", type=number(int), default=20, metavar="N")
    add(readers, "--text-columns", "default: text, or the model's", nargs="+", metavar="NAME")
    add([learn, test, suggest], "--label-column", "default: label, or the model's", metavar="NAME")
    add(readers, "--encoding", "of a CSV file, such as cp1252 (default: UTF-8)", metavar="NAME")
    add(readers, "--device", "cpu, cuda or cuda:N (default: CUDA if present)")
    add(readers, "--precision", "auto is fp32", choices=["auto", "fp32", "bf16"], default="auto")
    options = vars(parser.parse_args(argv))
    options.pop("command")(**options)
