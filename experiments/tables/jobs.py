"""Which runs some tables need, which of them are still to do, and their report.

list      every run's command, one a line. A line's number depends on the arguments alone
fetch     the data, encoders and WordNet that those runs need
plan      the devices and, for each stage, the numbers of the lines that are still to do
report    the tables, the figures and the claims
finish    the report, and then each run that did not finish, with its log
publish   merge a folder of runs into docs/records.jsonl, and rewrite the pages in docs/
"""

import itertools
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import common
from experiments.tables import grid, report
from experiments.tables.layouts import tables
from experiments.tables.records import Shelf, read_records
from harness import UserError, image_sets, refuse, run_command, say, text_sets
from harness.device import usable_cores
from harness.encoder import load_pretrained
from harness.fingerprint import ROOT, fingerprint
from harness.runs import differences
from harness.settings import CACHE, BriefParser, data_folder, number
lazy from beyond.features import DEFAULTS

ARRAY_SIZE = 1000  # as many tasks as a Slurm array takes by default


@dataclass(frozen=True)
class Request:
    """The command line."""

    typed: frozenset[str]
    tables: list[str]
    seeds: int
    budget: str = "paper"
    out: Path = Path("runs/tables")
    data_dir: Path = field(default_factory=data_folder)
    jobs: int | None = None
    to: Path | None = None
    accept_new_code: bool = False
    cluster: bool = False


class Job(NamedTuple):
    name: str
    seed: int
    folder: Path
    words: list[str]  # what follows `python`. The last is the folder


def make_job(name: str, seed: int, request: Request) -> Job:
    words = [*grid.words(name, request.budget), "--seed", str(seed)]
    source = grid.source_of(name)
    if source:
        words += ["--load", str(request.out / grid.folder(source, request.budget, seed))]
    script, method = grid.script_and_method(name)
    if script == "meta_aug.py" or method in ("pscl", "ss-mtl", "fscl"):
        words.append("--no-model")  # or the whole grid would keep over 100 GB of encoders
    if "data_dir" in request.typed:
        words += ["--data-dir", str(request.data_dir)]
    if request.accept_new_code:
        words.append("--accept-new-code")
    folder = request.out / grid.folder(name, request.budget, seed)
    return Job(name, seed, folder, [*words, "--out", str(folder)])


def all_jobs(request: Request) -> list[Job]:
    """By stage, then by seed, so that a first seed of every table is done early."""
    offered = tables(request.budget)
    names = grid.with_needs(run for table in request.tables for run in offered[table].runs())
    jobs = [make_job(name, seed, request) for name in names for seed in range(request.seeds)]
    return sorted(jobs, key=lambda job: (grid.stage(job.name), job.seed, job.name))


def possible(job: Job, request: Request) -> bool:
    """SlimageNet64 is downloaded by hand. Without it, its table is tried only if it is named."""
    if "tables" in request.typed or not job.name.startswith("slimagenet64"):
        return True
    return image_sets.class_folder("slimagenet64", request.data_dir) is not None


def list_jobs(request: Request) -> None:
    for job in all_jobs(request):
        print(shlex.join(["python", *job.words]))


def downloads(name: str, request: Request) -> dict[str, Callable[[], object]]:
    """Reading a dataset downloads it, checks it, and leaves it decoded in the cache."""
    options = grid.options(name, request.budget)
    script, _ = grid.script_and_method(name)
    data_dir = request.data_dir
    dataset = options.get("dataset", ["omniglot"])[0]
    if script == "experiments/class_incremental.py":
        return {dataset: partial(image_sets.read_labelled_set, dataset, data_dir, CACHE)}
    if "order" not in options and "only" not in options:
        load = partial(common.load_images, data_dir=data_dir, cache_dir=CACHE)
        return {dataset: partial(load, dataset, grey=dataset in image_sets.GREY_SETS)}
    encoder = text_sets.SMALL_ENCODER if "quick" in options else text_sets.BERT
    if script == "beyond/texts.py":
        encoder = DEFAULTS["texts"]
    encoder = options.get("encoder", [encoder])[0]
    return {
        encoder: partial(load_pretrained, encoder, "input_ids"),
        "WordNet": text_sets.require_wordnet,
        **{task: partial(text_sets.locate, task, "test", data_dir) for task in text_sets.DATASETS},
    }


def fetch(request: Request) -> None:
    """One failure stops no other download."""
    steps: dict[str, Callable[[], object]] = {}
    for job in all_jobs(request):
        if possible(job, request):
            steps |= downloads(job.name, request)
    missing = []
    for name, step in steps.items():
        try:
            step()
        except (UserError, OSError) as error:
            missing.append(name)
            say(f"{name}: {error}")
    if missing:
        raise UserError(f"could not get {', '.join(missing)}. The runs that need them will fail")
    say(f"Ready: {', '.join(steps)}")


@cache
def code_of(script: str) -> dict[str, str]:
    return fingerprint(ROOT / script)


def jobs_to_do(every: list[Job], request: Request) -> dict[int, Job]:
    """By their numbers in the list. A finished run of other code is not skipped in silence."""
    records = read_records(request.out) if request.out.is_dir() else {}
    shelf = Shelf(records, request.budget, request.out)
    to_do = {}
    for line, job in enumerate(every, 1):
        record = shelf.runs[job.name].get(job.seed)
        if not record and possible(job, request):
            to_do[line] = job
        if record and not request.accept_new_code:
            script, _ = grid.script_and_method(job.name)
            changed = ", ".join(differences(record["code"], code_of(script)))
            if changed:
                raise UserError(
                    f"{job.folder} was made by other code ({changed} changed since): choose "
                    "another --out, delete the old runs, or pass --accept-new-code to keep them"
                )
    return to_do


def runs_at_a_time(gpus: int) -> int:
    if not gpus:
        return usable_cores()
    on_each = int(torch.cuda.get_device_properties(0).total_memory / 16e9)
    return min(usable_cores(), gpus * max(1, min(4, on_each)))


def plan(request: Request) -> None:
    """Print the GPUs and the runs at a time, and then a line of numbers for each array of runs."""
    gpus = torch.cuda.device_count()
    if request.cluster:
        gpus = 1 if request.budget == "paper" else 0
    elif not gpus and "budget" not in request.typed:
        raise UserError(
            "there is no GPU here, and the paper's budget would take months. Use --budget cpu "
            "(reduced; days for all its tables, so name some), --budget smoke (only checks the "
            "commands), or --budget paper"
        )
    every = all_jobs(request)
    to_do = jobs_to_do(every, request)
    if not all(possible(job, request) for job in every):
        reason = f"SlimageNet64 is not in {request.data_dir}"
        say(f"fusion-10 is left out: {reason}. docs/data.md says where to get it.")
    slots = 1 if request.cluster else request.jobs or runs_at_a_time(gpus)
    where = "" if request.cluster else f", {slots} at a time"
    say(f"{len(to_do)} of {len(every)} runs are to do{where}.")
    if to_do:
        minutes = sum(grid.minutes(job.name, request.budget, job.seed) for job in to_do.values())
        say(f"In all they take {grid.cost_text(minutes, request.budget)}.")
    print(gpus, slots)
    arrays = {line: (grid.stage(job.name), line // ARRAY_SIZE) for line, job in to_do.items()}
    for _, lines in itertools.groupby(arrays, arrays.get):
        print(*lines)


def write_pages(request: Request, budgets: list[str]) -> None:
    """Without --to the page has every table, so that making one does not remove the others."""
    folder = request.out if request.out.is_dir() else request.out.parent
    page = folder / ("smoke-results.md" if "smoke" in budgets else "results.md")
    named = request.to and "tables" in request.typed
    names = request.tables if named else list(tables("paper"))
    report.write(request.out, budgets, names, request.to or page)


def write_report(request: Request) -> None:
    refuse(request, ["seeds", "jobs", "data_dir", "accept_new_code", "cluster"], "on report")
    if "tables" in request.typed and not request.to:
        raise UserError("a report of some tables needs a page of its own: add --to PAGE.md")
    write_pages(request, [request.budget] if "budget" in request.typed else ["paper", "cpu"])


def finish(request: Request) -> None:
    if request.out.is_dir():
        write_pages(request, ["smoke"] if request.budget == "smoke" else ["paper", "cpu"])
    tried = [job for job in all_jobs(request) if possible(job, request)]
    failed = [job for job in tried if not (job.folder / "result.json").exists()]
    for job in failed:
        log = Path(f"{job.folder}.log")
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        say(f"{log}: {lines[-1] if lines else 'it never started'}")
    if failed:
        advice = "their logs are named above. The same command resumes them"
        raise UserError(f"{len(failed)} runs did not finish: {advice}")


def publish(request: Request) -> None:
    if "tables" in request.typed:
        raise UserError("publish takes no tables: it writes them all")
    refuse(request, sorted(request.typed - {"out"}), "on publish")
    report.publish(request.out)


ACTIONS = {
    "list": list_jobs,
    "fetch": fetch,
    "plan": plan,
    "report": write_report,
    "finish": finish,
    "publish": publish,
}


def main(argv: list[str]) -> None:
    every = " ".join(tables("paper"))
    parser = BriefParser(prog="run_all.sh", description=__doc__, epilog=f"tables: {every}")
    add = parser.add_argument
    add("action", choices=ACTIONS)
    add("tables", nargs="*", metavar="TABLE", help="default: all that the budget has")
    add("--budget", choices=grid.BUDGETS, help="default: paper")
    add("--seeds", type=number(int), help="default: 3, and 1 for smoke")
    add(
        "--out",
        type=Path,
        help="the folder of runs (default: runs/tables); for report, or a .jsonl",
    )
    add("--data-dir", type=Path, help="default: $DATA_DIR, or data")
    add("--jobs", type=number(int), help="runs at a time (default: one a core, up to four a GPU)")
    add("--to", type=Path, metavar="PAGE", help=".md or .tex (default: results.md among the runs)")
    add("--accept-new-code", action="store_true", help="keep and resume runs of other code")
    add("--cluster", action="store_true", help="set by `slurm`: the GPUs are on other machines")
    typed = {key: value for key, value in vars(parser.parse_intermixed_args(argv)).items() if value}
    action = ACTIONS[typed.pop("action")]
    budget = typed.get("budget", "paper")
    defaults: dict[str, Any] = {
        "tables": list(tables(budget)),
        "seeds": 1 if budget == "smoke" else 3,
    }
    request = Request(frozenset(typed), **(defaults | typed))
    for name in request.tables:
        if name not in tables("paper"):
            raise UserError(f"{name} is no table. These are: {every}")
        if name not in tables(budget):
            raise UserError(f"{name} has no {budget} budget")
    if request.to and request.to.suffix not in (".md", ".tex"):
        raise UserError(f"--to {request.to}: its name should end in .md or .tex")
    action(request)


if __name__ == "__main__":
    run_command(main)
