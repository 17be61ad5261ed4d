"""Learn classes from your own photos or texts, add more later without the old data, and predict.

python -m beyond learn photos/ --out MODEL                  # a folder for each class
python -m beyond learn jan.csv --out MODEL                  # columns text,label; most labels may be blank
python -m beyond learn feb.csv --load MODEL --out MODEL2    # go on learning. MODEL stays as it is
python -m beyond predict MODEL2 new.csv > answers.csv       # MODEL2 may also be a run of meta_aug.py
python -m beyond test MODEL2 labelled.csv
"""

import csv
import io
import sys
from pathlib import Path
from typing import Any

import beyond
from beyond.features import DEFAULTS
from harness import plots
from harness.files import atomic
from harness.messages import run_command, say
from harness.settings import BriefParser
from harness.text_files import Row


def as_text(cell: str) -> str:
    """A spreadsheet runs a cell that begins with one of these as a formula, unless an apostrophe comes first."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def learn(**options: Any) -> None:
    learnt = beyond.learn(**options)
    new = set(learnt.new)
    for title, wanted in (("New classes", True), ("More examples of", False)):
        if named := [f"{name} ({count:,})" for name, count in learnt.labelled.items() if (name in new) == wanted]:
            print(f"{title}: {', '.join(named)}")
    if learnt.unlabelled:
        print(f"Unlabelled texts: {learnt.unlabelled:,}")
    print(f"{options['out']} knows {len(learnt.classes):,} classes")
    if learnt.estimate is not None:
        print(f"Leave-one-out accuracy: {learnt.estimate:.1f}% of {learnt.held_out:,} labelled examples")
    elif learnt.labelled:
        print("Leave-one-out accuracy: none, because it takes two classes, and two examples of one")


def predict(**options: Any) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for number, (item, label, confidence) in enumerate(beyond.predict(**options)):
        header, cells = (
            ([*item.header, "predicted"], item.cells) if isinstance(item, Row) else (["path", "label"], [str(item)])
        )
        if number == 0:
            writer.writerow(map(as_text, [*header, "confidence"]))
        writer.writerow(map(as_text, [*cells, label, "" if confidence is None else f"{confidence:.3f}"]))


def test(out: Path | None, **options: Any) -> None:
    tested = beyond.test(**options)
    width = max(map(len, [*tested.per_class, "all"]))
    for name, (accuracy, count) in tested.per_class.items():
        print(f"{name:<{width}} {accuracy:5.1f}% of {count:,}" + "  (never learnt)" * (name in tested.unknown))
    print(f"{'all':<{width}} {tested.accuracy:5.1f}% of {tested.confusion.total():,}")
    print(f"Confidence is {tested.calibration_error:.1f} points from accuracy, on average")
    out = out or Path("runs", f"test-{options['model'].resolve().name}-{options['data'].resolve().name}")
    names = sorted({name for pair in tested.confusion for name in pair})
    counts = [[tested.confusion[true, answer] for answer in names] for true in names]
    rows = [[name, *map(str, row)] for name, row in zip(names, counts, strict=True)]
    csv.writer(text := io.StringIO()).writerows(map(as_text, row) for row in [["true \\ predicted", *names], *rows])
    with atomic(out / "confusion.csv") as file:
        file.write(text.getvalue().encode("utf-8-sig"))
    plots.confusion(out / "confusion.png", f"{options['model'].name} on {options['data'].name}", names, counts)
    say(f"The confusion matrix is in {out}")


def main(argv: list[str]) -> None:
    parser = BriefParser(prog="python -m beyond", description=__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="learn | predict | test")
    for command in (learn, predict, test):
        subparser = subparsers.add_parser(command.__name__, description=__doc__)
        subparser.set_defaults(command=command)
        add = subparser.add_argument
        if command is learn:
            add("data", type=Path, nargs="?", help="a folder that holds a folder for each class, or a CSV file")
            add("--out", type=Path, required=True, metavar="MODEL", help="a new folder for the model")
            add("--load", type=Path, metavar="MODEL", help="start from this model")
            add(
                "--encoder",
                help=f"a Hugging Face name or folder, or an image run (default: {' or '.join(DEFAULTS.values())})",
            )
            add("--forget", action="append", default=[], metavar="CLASS", help="remove this class; may be repeated")
        else:
            add("model", type=Path)
            add("data", type=Path, help="a folder of photos, or a CSV file")
        if command is predict:
            add("--min-confidence", type=float, default=0, help="leave less certain answers blank (0 to 1)")
        else:
            add("--label-column", metavar="NAME", help="default: label, or the one that the model was learnt with")
        if command is test:
            add("--out", type=Path, help="a folder for the confusion matrix (default: under runs/)")
        add("--text-columns", nargs="+", metavar="NAME", help="joined (default: text, or the model's)")
        add("--device", help="cpu, cuda or cuda:N (default: CUDA if present)")
        add("--precision", choices=["auto", "fp32", "bf16"], default="auto", help="auto: fp32")
    options = vars(parser.parse_args(argv))
    options.pop("command")(**options)


if __name__ == "__main__":
    run_command(main)
