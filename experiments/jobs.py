"""The Python side of run_all.sh: which runs some tables need, which of them are still to do, and their report.

list      every run's command, one a line. A line's number depends on the arguments alone
fetch     the data, encoders and WordNet that those runs need
plan      the devices and, for each stage, the numbers of the lines that are still to do
report    the tables, the figures and the claims
finish    the report, and then each run that did not finish, with its log
"""

import functools
import itertools
import shlex
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import common
import meta_aug
from beyond.features import DEFAULTS
from experiments import grid, report
from experiments.records import Records
from experiments.tables import tables
from harness import flags, text_sets
from harness.colour_sets import COPIES
from harness.device import usable_cores
from harness.encoder import load_pretrained
from harness.fingerprint import ROOT, fingerprint
from harness.flags import CACHE
from harness.messages import UserError, run_command, say
from harness.runs import differences
from harness.wordnet import require_wordnet


class Job(NamedTuple):
    name: str
    seed: int
    folder: Path
    words: list[str]  # what follows `python`. The last is the folder


def jobs(args: Namespace) -> list[Job]:
    """By stage, then by seed, so that a first seed of every table is done early."""
    chosen = tables(args.budget)
    wanted = {run for name in args.tables for run in chosen[name].runs()}
    for _ in range(2):  # a loaded model, and then its embedding
        wanted |= {needs for run in wanted if (needs := grid.RUNS[run].needs)}
    found = []
    for name in sorted(wanted):
        for seed in range(args.seeds):
            words = [*grid.words(name, args.budget), "--seed", str(seed)]
            if source := grid.source_of(name):
                words += ["--load", str(args.out / grid.folder(source, args.budget, seed))]
            words += ["--no-model"] * grid.trains_encoder(name)  # or the whole grid would keep over 100 GB of them
            words += ["--data-dir", str(args.data_dir)] if args.data_dir else []
            words += ["--accept-new-code"] * args.accept_new_code
            folder = args.out / grid.folder(name, args.budget, seed)
            found.append(Job(name, seed, folder, [*words, "--out", str(folder)]))
    return sorted(found, key=lambda job: (grid.stage(job.name), job.seed))


def possible(args: Namespace, job: Job) -> bool:
    """SlimageNet64 has to be downloaded by hand. Without it, its table is made only if it is asked for by name."""
    folders = (data_folder(args) / str(name) / "train" for name in ("slimagenet64", *COPIES["slimagenet64"][2:]))
    return args.named or not job.name.startswith("slimagenet64") or any(folder.is_dir() for folder in folders)


def data_folder(args: Namespace) -> Path:
    return args.data_dir or flags.data_folder()


def list_jobs(args: Namespace) -> None:
    for job in jobs(args):
        print(shlex.join(["python", *job.words]))


def fetch(args: Namespace) -> None:
    """Reading a dataset downloads it, checks it, and leaves it decoded in the cache. One failure stops no other."""
    data_dir = data_folder(args)
    steps: dict[str, Callable[[], object]] = {}
    for job in (job for job in jobs(args) if possible(args, job)):
        options, command = grid.options(job.name, args.budget), grid.RUNS[job.name].command
        if "order" in options or "only" in options:
            usual = DEFAULTS["texts"] if "beyond" in command else meta_aug.BERT
            encoder = options.get("encoder", [meta_aug.SMALL_ENCODER if "quick" in options else usual])[0]
            steps |= {encoder: functools.partial(load_pretrained, encoder, "input_ids"), "WordNet": require_wordnet}
            steps |= {name: functools.partial(text_sets.locate, name, "test", data_dir) for name in text_sets.DATASETS}
        elif "class_incremental" in command:
            name = options["dataset"][0]
            steps[name] = functools.partial(common.load_labelled_images, name, "test", None, None, data_dir, CACHE)
        else:
            name = options.get("dataset", ["omniglot"])[0]
            shape = common.GREY if name in common.GREY_SETS else common.COLOUR
            steps[name] = functools.partial(common.load_images, name, shape, data_dir, CACHE)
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


@functools.cache
def code_of(script: str) -> dict[str, str]:
    return fingerprint(ROOT / script)


def refuse_old_code(job: Job, made_by: dict[str, str]) -> None:
    script = f"{job.words[1].replace('.', '/')}.py" if job.words[0] == "-m" else job.words[0]
    if files := differences(made_by, code_of(script)):
        raise UserError(
            f"{job.folder} was made by other code ({', '.join(files)} changed since): choose another --out, delete "
            "the old runs, or pass --accept-new-code to use them as they are"
        )


def plan(args: Namespace) -> None:
    gpus = torch.cuda.device_count()
    if not (gpus or args.budget_given or args.cluster):
        raise UserError(
            "there is no GPU here, and the paper's budget would take months. Use --budget cpu (reduced; days for all "
            "its tables, so name some), --budget smoke (only checks the commands), or --budget paper"
        )
    every, records = jobs(args), Records(args.out, args.budget)
    to_do: dict[int, Job] = {}
    for number, job in enumerate(every, 1):
        if not (record := records.runs[job.name].get(job.seed)):
            to_do |= {number: job} if possible(args, job) else {}
        elif not args.accept_new_code:
            refuse_old_code(job, record["code"])
    if not all(possible(args, job) for job in every):
        say(f"fusion-10 is left out: SlimageNet64 is not in {data_folder(args)}. docs/data.md says where to get it.")
    a_card = max(1, min(4, torch.cuda.get_device_properties(0).total_memory // 16e9)) if gpus else 0
    cores = usable_cores()
    slots = args.jobs or int(min(cores, gpus * a_card or cores))
    minutes = sum(grid.minutes(job.name, args.budget, job.seed) for job in to_do.values())
    time = f"{minutes / 60:.0f} hours" if minutes > 120 else f"{minutes:.0f} minutes" if minutes > 1.5 else "a minute"
    took = f"A guess, never timed: {time} of one H100" if args.budget == "paper" else f"About {time} of one CPU core"
    where = "" if args.cluster else f", {slots} at a time"
    say(f"{len(to_do)} of {len(every)} runs are to do{where}." + f" {took}, in all." * bool(to_do))
    print(int(args.budget == "paper") if args.cluster else gpus, slots)
    # A line for each stage, and for each thousand: that is as many as a Slurm array takes by default.
    for _, numbers in itertools.groupby(to_do, lambda number: (grid.stage(to_do[number].name), number // 1000)):
        print(*numbers)


def write_report(args: Namespace) -> None:
    """Without --to, the page has every table, so that making one table does not remove the others from it."""
    smoke = args.budget == "smoke"
    page = args.to or args.out / ("smoke-results.md" if smoke else "results.md")
    if page.suffix not in (".md", ".tex"):
        raise UserError(f"--to {page}: its name should end in .md or .tex")
    if not args.out.is_dir():
        raise UserError(f"{args.out} is not a folder of runs")
    names = args.tables if args.to else list(tables("paper"))
    budgets = [args.budget] if smoke or (args.budget_given and args.action == "report") else ["paper", "cpu"]
    report.write(args.out, budgets, names, page)


def finish(args: Namespace) -> None:
    if args.out.is_dir():
        write_report(args)
    failed = [job for job in jobs(args) if possible(args, job) and not (job.folder / "result.json").exists()]
    for job in failed:
        log = Path(f"{job.folder}.log")
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        say(f"{log}: {lines[-1] if lines else 'it never started'}")
    if failed:
        raise UserError(f"{len(failed)} runs did not finish: their logs are named above. The same command resumes them")


ACTIONS = {"list": list_jobs, "fetch": fetch, "plan": plan, "report": write_report, "finish": finish}


def main(argv: list[str]) -> None:
    names = list(tables("paper"))
    parser = flags.BriefParser(prog="run_all.sh", description=__doc__, epilog=f"tables: {' '.join(names)}")
    add = parser.add_argument
    add("action", choices=ACTIONS)
    add("tables", nargs="*", metavar="TABLE", help="default: all that the budget has")
    add("--budget", choices=grid.BUDGETS, help="default: paper")
    add("--seeds", type=flags.at_least(1), help="default: 3, and 1 for smoke")
    add("--out", type=Path, default=Path("runs/tables"), help="the folder of runs (default: runs/tables)")
    add("--data-dir", type=Path, help="default: $DATA_DIR, or data")
    add("--jobs", type=flags.at_least(1), help="runs at a time (default: one a core, or up to four a GPU)")
    add("--to", type=Path, metavar="PAGE", help="the report, .md or .tex (default: results.md among the runs)")
    add("--accept-new-code", action="store_true", help="keep and resume runs although the code has changed")
    add("--cluster", action="store_true", help="set by 'run_all.sh slurm': the GPUs are on other machines")
    args = parser.parse_intermixed_args(argv)
    args.budget_given, args.named = bool(args.budget), bool(args.tables)
    if args.action == "report":
        args.given = {key for key, value in vars(args).items() if value}
        flags.refuse(
            args, ["seeds", "jobs", "data_dir", "accept_new_code"], "on report, which reads every run there is"
        )
        if args.named and not args.to:
            raise UserError("a report of some tables needs a page of its own: add --to PAGE.md")
    flags.fill(args, budget="paper", seeds=1 if args.budget == "smoke" else 3)
    offered = tables(args.budget)
    for name in args.tables:
        if name not in offered:
            reason = f"has no {args.budget} budget" if name in names else f"is no table. These are: {' '.join(names)}"
            raise UserError(f"{name} {reason}")
    args.tables = args.tables or (names if args.action == "report" else list(offered))
    ACTIONS[args.action](args)


if __name__ == "__main__":
    run_command(main)
