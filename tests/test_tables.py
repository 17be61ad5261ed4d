"""The list of runs, run_all.sh, the report and the paired comparison."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scipy.stats import ttest_rel

from experiments import compare
from experiments.tables import claims, grid, jobs, markup
from experiments.tables.layouts import tables
from experiments.tables.records import read_records
from harness.files import read_json, write_json
from harness.formats import FORMAT
from harness.messages import UserError
from tests.conftest import ROOT, contents
from tests.test_class_incremental import mnist  # noqa: F401


def listed(capsys, *argv):
    jobs.main(["list", *argv])
    return capsys.readouterr().out.splitlines()


def parsed(values):
    items = [json.loads(value) if value[0].isdigit() else value for value in values]
    return items if len(items) > 1 else [*items, True][0]


def write_record(name, budget, seed, accuracy, more=None, **config):
    """What a class-incremental run of the list would leave, changed by `more`."""
    options = {key: parsed(values) for key, values in grid.options(name, budget).items()}
    script, method = grid.script_and_method(name)
    record = {
        "format": FORMAT,
        "config": options | {"method": method, "seed": seed, **config},
        "data": {"copy": "MNIST", "digest": "0"},
        "code": jobs.code_of(script),
        "environment": {"device": "cuda", "processor": "Card_1", "precision": "fp32"},
        "seconds": {"task 1": 1},
        "metrics": {"accuracy": accuracy},
    }
    folder = Path("runs/tables", grid.folder(name, budget, seed))
    write_json(folder / "result.json", record | (more or {}))
    return str(folder)


def write_meta_test(name, seed, episodes, budget="cpu", **more):
    scores = {
        "metrics": {"finetune@200": sum(episodes) / len(episodes)},
        "draws": {"finetune@200": episodes},
        "clusters": {"count": 1100, "purity": 29, "nmi": 69},
    }
    return write_record(name, budget, seed, None, scores | more)


def page_text(path="runs/tables/results.md"):
    """Without the spaces that line its columns up."""
    return re.sub(" +", " ", Path(path).read_text())


def test_the_list_covers_both_papers_and_has_no_idle_run():
    every = tables("paper")
    wanted = [f"meta-aug-{n}" for n in (2, 3, 4, 5, "figure-2", "figure-3")] + [
        "fusion-4-mnist",
        "fusion-4-cifar10",
    ]
    wanted += [f"fusion-{n}" for n in (1, 2, 3, 5, 6, 7, 9, 10, 11)]
    assert set(every) >= {*wanted, *(f"fusion-figure-{n}" for n in (3, 4, 5, 6, 7, 9, 10))}
    used = {
        run for budget in grid.BUDGETS for table in tables(budget).values() for run in table.runs()
    }
    assert used | {grid.RUNS[run].needs for run in used} - {None} == set(grid.RUNS)
    assert set(tables("smoke")) == set(every) == {*tables("cpu"), "fusion-4-cifar10"}


@pytest.mark.parametrize("budget", grid.BUDGETS)
def test_no_run_is_listed_twice_and_each_follows_what_it_needs(capsys, budget):
    lines = [shlex.split(line) for line in listed(capsys, "--budget", budget, "--seeds", "2")]
    folders = [words[-1] for words in lines]
    assert len(set(folders)) == len(lines)
    for number, words in enumerate(lines):
        name = Path(words[-1]).name.rpartition("-")[0]
        if needs := grid.RUNS[name].needs:
            own = (
                words[words.index("--load") + 1]
                if "--load" in words
                else f"runs/tables/{grid.folder(needs, budget, 0)}"
            )
            assert folders.index(own) < number
    if budget == "paper":
        assert len({tuple(words[:-1]) for words in lines}) == len(lines)


@pytest.mark.parametrize("budget", grid.BUDGETS)
def test_every_claim_names_cells_that_exist(budget):
    offered = tables(budget)
    for claim in (claim for listed in claims.CLAIMS.values() for claim in listed):
        if claim.table in offered or budget != "cpu":
            first, second, *controls = claim.cells(offered[claim.table])
            assert first.runs != second.runs and len(controls) == len(claim.controls)


def test_line_numbers_stay_when_runs_finish(capsys):
    before = listed(capsys, "fusion-figure-3")
    write_record("mnist-er-500", "paper", 0, 80)
    assert listed(capsys, "fusion-figure-3") == before
    jobs.main(["plan", "--budget", "cpu", "fusion-figure-3"])
    out, err = capsys.readouterr()
    assert "20 of 21 runs" in err
    (skipped,) = set(range(1, 22)) - set(map(int, out.splitlines()[1].split()))
    assert before[skipped - 1].endswith("paper/mnist-er-500-0")


def test_without_a_gpu_the_bare_command_names_the_other_budgets(monkeypatch):
    monkeypatch.setattr(jobs.torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match=r"no GPU.*--budget cpu.*--budget smoke"):
        jobs.main(["plan"])


def test_a_run_of_older_code_is_not_skipped_in_silence():
    path = Path(write_record("mnist-er-500", "paper", 0, 80), "result.json")
    record = read_json(path)
    write_json(path, record | {"code": record["code"] | {"meml.py": "older"}})
    with pytest.raises(UserError, match=r"mnist-er-500-0 was made by other code \(meml.py"):
        jobs.main(["plan", "--budget", "cpu", "fusion-figure-3"])
    jobs.main(["plan", "--budget", "cpu", "fusion-figure-3", "--accept-new-code"])


def test_a_cell_has_ours_beside_the_papers_and_a_dash_for_a_missing_run():
    for seed, accuracy in enumerate((80, 82, 84)):
        write_record("mnist-er-500", "paper", seed, accuracy)
    write_record("mnist-gem-200", "paper", 0, 70)
    write_record("mnist-er-200", "smoke", 0, 33.3)
    jobs.main(["report"])
    page = page_text()
    assert "| ER | - [78.23] | 82.0 ±2.0 (3) [88.67] |" in page
    assert "33.3 (1)" not in page and "Data: MNIST. Hardware: Card_1, fp32." in page
    assert Path("runs/tables/figures/fusion-figure-3-paper.png").exists()
    jobs.main(["report", "--to", "page.tex", "fusion-4-mnist"])
    assert r"82.0 $\pm$2.0 (3) {[}88.67{]}" in Path("page.tex").read_text()
    assert r"Card\_1" in Path("page.tex").read_text()
    jobs.main(["report", "--budget", "smoke"])
    assert "never quote" in Path("runs/tables/smoke-results.md").read_text()


@pytest.mark.parametrize(
    "config", [{"buffer": 200}, {"seed": 1}, {"method": "derpp"}, {"epochs": 9}]
)
def test_a_record_under_another_runs_name_is_refused(config):
    folder = write_record("mnist-er-500", "paper", 0, 80)
    record = read_json(Path(folder, "result.json"))
    write_json(
        Path(folder, "result.json"),
        record | {"config": record["config"] | config, "typed": [*config]},
    )
    with pytest.raises(UserError, match="mnist-er-500-0"):
        jobs.main(["report"])


def test_the_paired_interval_is_scipys():
    first, second = [61, 70, 82, 55], [60, 67, 80, 55.5]
    gap = compare.paired(dict(enumerate([*first, 99])), dict(enumerate(second)))
    assert (gap.mean - gap.interval, gap.mean + gap.interval) == pytest.approx(
        ttest_rel(first, second).confidence_interval()
    )


@pytest.mark.parametrize(
    ("ours", "rival", "control", "expected"),
    [
        ((62, 72, 82.5), (60, 70, 80), (20, 20, 20), "**held**"),
        ((60, 70, 80), (62, 72, 82.5), (20, 20, 20), "**reversed**"),
        ((62, 69, 82), (60, 70, 80), (20, 20, 20), "no clear difference"),
        ((62, 72), (60, 70), (20, 20), "untested: fewer than 3 seeds"),
        ((22, 22, 22.1), (20, 20, 20), (21, 21, 21), "untested: not both beat the control"),
        (
            (62, 72, 82.5),
            (60, 70, 80),
            (20,),
            "untested: the control has fewer than 3 of these seeds",
        ),
    ],
)
def test_a_verdict_needs_three_seeds_that_beat_the_control(capsys, ours, rival, control, expected):
    sides = {"mnist-meml-200": ours, "mnist-er-200": rival, "mnist-sgd": control}
    a, b, c = (
        [write_record(name, "paper", *pair) for pair in enumerate(scores)]
        for name, scores in sides.items()
    )
    jobs.main(["report", "--to", "results.md", "fusion-4-mnist"])
    (line,) = re.findall(r"MEML, tuned, beats ER on .*buffer 200.*", page_text("claims.md"))
    assert line.endswith(f"| {expected} |")
    compare.main([*a, "--against", *b, "--control", *c])
    assert (
        capsys.readouterr()
        .out.strip()
        .endswith({"**held**": "better", "**reversed**": "worse"}.get(expected, expected))
    )


@pytest.mark.parametrize(
    ("digest", "expected"),
    [("same", "**held**"), ("other", "untested: the two sides have other clusters")],
)
def test_runs_on_two_trainings_of_an_embedding_give_no_verdict(digest, expected):
    for seed in range(3):
        ours, theirs = ({"count": 1100, "digest": f"{name}{seed}"} for name in ("same", digest))
        write_meta_test("omniglot-meml", seed, [30 + seed / 10], clusters=ours)
        write_meta_test("omniglot-oml", seed, [28], clusters=theirs)
        write_meta_test("omniglot-untrained", seed, [3], clusters=None)
    jobs.main(["report", "--to", "results.md", "fusion-1"])
    (line,) = re.findall(r"\| MEML beats OML on Omniglot .*", page_text("claims.md"))
    assert line.endswith(f"| {expected} |")
    assert ("do not compare" in page_text("results.md")) == (digest == "other")


def test_the_claims_page_counts_its_verdicts_and_lists_what_was_not_run_last():
    for name, scores in {
        "mnist-memlx-500": (62, 72, 82.5),
        "mnist-er-500": (60, 70, 80),
        "mnist-sgd": (1, 1, 1),
    }.items():
        for seed, score in enumerate(scores):
            write_record(name, "paper", seed, score)
    jobs.main(["report", "--to", "results.md", "fusion-4-mnist"])
    lines = page_text("claims.md").splitlines()
    start = lines.index("## FUSION: 1 held, 14 untested")
    assert lines[start + 4].startswith("| MEMLX, tuned, beats ER on Sequential MNIST |")
    assert lines[start + 6].startswith("Not run, of `fusion-4-mnist`: MEML, tuned, beats ER")


def test_runs_that_do_not_pair_are_refused():
    ours = [
        write_record("mnist-meml-200", "paper", 0, 80),
        write_record("mnist-meml-200", "paper", 1, 80, lr=9),
    ]
    with pytest.raises(UserError, match="more than its seed: in lr"):
        compare.main([*ours, "--against", *ours])
    with pytest.raises(UserError, match="another split"):
        compare.main(
            [ours[0], "--against", write_record("mnist-er-200", "paper", 0, 80, split="validation")]
        )


def test_the_published_pages_are_what_the_committed_records_give():
    shutil.copy(ROOT / "docs/records.jsonl", ".")
    shutil.copytree(ROOT / "docs/figures", "figures")
    jobs.main(["report", "--out", "records.jsonl"])
    for name in ("results.md", "claims.md"):
        assert Path(name).read_text() == (ROOT / "docs" / name).read_text()
    shown = set(re.findall(r"\]\(figures/(.*)\)", Path("results.md").read_text()))
    assert shown == {path.name for path in (ROOT / "docs/figures").glob("*-*.png")}
    assert not any(name.startswith("smoke/") for name in read_records(Path("records.jsonl")))


def test_what_has_not_run_is_left_off_the_page_and_named_with_its_cost():
    write_meta_test("omniglot-memlx", 0, [20, 22])
    write_meta_test("omniglot-untrained", 0, [1, 1])
    jobs.main(["report"])
    page = page_text()
    titles = re.findall("^## (.*)", page, re.MULTILINE)
    assert titles == ["FUSION's Table 1: Omniglot (cpu budget)", "Not run"]
    assert "| | finetune@200 | gain, finetune@200 |" in page and "| OML" not in page
    assert re.search(r"Not run: Oracle OML;.* MEML. One seed would take about \d+ minutes", page)
    assert re.search(r"`--budget cpu fusion-figure-4` \| about \d+ minutes of one CPU core", page)
    assert re.search(r"`--budget paper fusion-4-cifar10` \| \d+ hours of one H100", page)


def test_a_run_of_one_size_at_both_budgets_is_shown_once():
    write_record("mini_imagenet-recipe", "cpu", 0, None, {"metrics": {"finetune@10": 33}})
    jobs.main(["report"])
    assert page_text().count("33.0 (1)") == 1
    write_record("mini_imagenet-untrained", "cpu", 0, None, {"metrics": {"finetune@10": 11}})
    jobs.main(["report"])
    assert page_text().count("33.0 (1)") == 1 and "| 33.0 (1) | 22.0 (1) |" in page_text()


def test_differences_pair_the_first_episodes_that_both_runs_have(capsys):
    runs = {"meml": [30, 32, 90, 90], "mean": [28, 30], "mean-relu": [20, 22], "untrained": [1] * 4}
    folders = {
        name: [write_meta_test(f"omniglot-{name}", seed, episodes) for seed in range(3)]
        for name, episodes in runs.items()
    }
    jobs.main(["report"])
    cells = ["29.0", "21.0", "10.0", "8.0", "2.0"]  # signed, ReLU, the lead, and its two parts
    assert " | ".join(f"{cell} ±0.0 (3)" for cell in cells) in page_text()
    (line,) = re.findall("Attention beats the mean.*", page_text("runs/tables/claims.md"))
    assert line.endswith("| +2.0 ±0.0 (3) | **held** |")
    compare.main([*folders["meml"], "--against", *folders["mean"]])
    assert "31.0     29.0  +2.0 ±0.0 (3)" in capsys.readouterr().out


def test_runs_of_both_formats_compare_and_share_a_cell(capsys):
    old = write_record("mnist-er-200", "paper", 0, 80, {"format": 1}, test_size=None)
    write_record("mnist-er-200", "paper", 1, 82, test_size=10_000)
    compare.main(
        [write_record("mnist-meml-200", "paper", 0, 83, test_size=10_000), "--against", old]
    )
    assert "+3.0 (1)" in capsys.readouterr().out
    jobs.main(["report"])
    assert "| ER | 81.0 ±1.4 (2) [78.23] |" in page_text()


def test_a_run_from_before_signed_features_is_not_shown_as_signed():
    config = {"dataset": "omniglot", "filters": 256, "method": "meml", "oracle": False, "seed": 0}
    write_meta_test("omniglot-meml", 0, [14, 14], "paper", format=1, config=config)
    with pytest.raises(UserError, match=r"omniglot-meml-0.*before signed features"):
        jobs.main(["report"])


def test_a_loaded_model_counts_as_the_run_that_trained_it_and_its_note_is_printed():
    config = {"dataset": "omniglot", "memlx": True, "method": "meml", "seed": 0}
    loaded = {
        "config": config | {"memlx": False, "load": "elsewhere"},
        "typed": ["load"],
        "trained": {"config": config, "data": {"copy": "Omniglot"}},
        "note": "Trained on another machine.",
    }
    write_meta_test("omniglot-memlx", 0, [35, 35], "paper", **loaded)
    jobs.main(["report"])
    assert "\n`omniglot-memlx`: Trained on another machine.\n" in page_text()


def test_publish_merges_runs_without_paths_smoke_runs_or_photos(tmp_path, capsys):
    write_record("mnist-er-200", "paper", 0, 80)
    write_record("mnist-er-200", "paper", 1, 10, load=str(tmp_path / "model"))
    jobs.main(["publish"])
    published = Path("docs/records.jsonl")
    published.write_text(published.read_text().replace('-0",', '-0","note":"Kept.",'))
    shutil.rmtree(write_record("mnist-er-200", "paper", 1, 0))
    write_record("mnist-er-200", "paper", 2, 0)
    jobs.main(["publish"])
    write_record("mnist-er-200", "paper", 2, 90)
    write_record("mnist-er-200", "smoke", 0, 33)
    Path(write_record("mnist-sgd", "paper", 0, 20)).rename("runs/tables/paper/misspelt-0")
    for name in ("omniglot-meml", "mini_imagenet-meml"):
        Path(write_meta_test(name, 0, [30, 32]), "attention.png").write_text(name)
    jobs.main(["publish"])
    assert "misspelt-0 is left out" in capsys.readouterr().err
    names = [json.loads(line)["name"] for line in published.read_text().splitlines()]
    mnist_runs = [f"paper/mnist-er-200-{seed}" for seed in range(3)]
    assert names == ["cpu/mini_imagenet-meml-0", "cpu/omniglot-meml-0", *mnist_runs]
    assert str(tmp_path) not in published.read_text() and ".py" not in published.read_text()
    page = page_text("docs/results.md")
    assert "| ER | 60.0 ±43.6 (3) [78.23] |" in page and "Kept." in page
    assert "(figures/fusion-figure-10-cpu.png)" in page
    assert list(contents("docs/figures").values()) == [b"omniglot-meml"]

    before = contents("docs")
    write_record("mnist-er-200", "paper", 3, 80, {"data": {"copy": "Another"}})
    with pytest.raises(UserError, match="other copies of the data"):
        jobs.main(["publish"])
    assert contents("docs") == before


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("{", "line 1, is not a record"),
        ('{"format": 1}', "line 1, is not a record"),
        ('{"name": "a", "format": 99}', "upgrade"),
        ('{"name": "a", "format": 1}\n' * 2, "line 2, is a second record of a"),
        ('{"name": "paper/mnist-sgd-0", "format": 1}', "lacks its config"),
    ],
)
def test_a_bad_line_of_records_is_named(line, problem):
    Path("bad.jsonl").write_text(line)
    with pytest.raises(UserError, match=f"bad.jsonl.*{problem}"):
        jobs.main(["report", "--out", "bad.jsonl"])


@pytest.mark.parametrize("words", ["report --seeds 2", "publish --budget cpu", "publish --to a.md"])
def test_a_flag_that_would_be_ignored_is_refused(words):
    with pytest.raises(UserError, match="has no effect"):
        jobs.main(words.split())


def test_latex_is_escaped_in_cells_and_in_notes():
    text = "**a_b** `--k` 5% & [1]"
    markup.write_page(Path("page.tex"), [markup.Section("A", [["", "007"], ["x", text]], [text])])
    page = Path("page.tex").read_text()
    assert page.count(r"\textbf{a\_b} \texttt{-{}-k} 5\% \& {[}1{]}") == 2 and "007" in page


@pytest.mark.skipif(not shutil.which("xargs"), reason="run_all.sh needs bash and xargs")
def test_run_all_goes_on_past_a_failure_lists_it_and_then_does_only_that(mnist, tmp_path):  # noqa: F811
    shutil.copy(ROOT / "run_all.sh", ".")
    for path in [
        *ROOT.glob("*.py"),
        *(ROOT / name for name in ("harness", "experiments", "beyond")),
    ]:
        Path(path.name).symlink_to(path)
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    Path(".venv/bin/python").chmod(0o755)
    for path in (Path("requirements.txt"), Path(".venv/requirements.txt")):
        path.touch()  # an environment that is up to date
    for name in ("hal", "gem", "mer", "meml", "memlx"):
        write_record(f"mnist-{name}-500", "smoke", 0, 50)
    Path("runs/tables").rename("my runs")
    (blocker := Path("my runs/smoke/mnist-derpp-500-0")).mkdir()
    (blocker / "notes.txt").touch()

    def run_all():
        words = [
            "bash",
            "run_all.sh",
            "--budget",
            "smoke",
            "--out",
            "my runs",
            "--data-dir",
            "small",
            "fusion-figure-3",
        ]
        return subprocess.run(
            words, capture_output=True, text=True, env=os.environ | {"VENV": ".venv"}, check=False
        )

    first = run_all()
    assert first.returncode == 1 and "2 of 7 runs are to do" in first.stderr
    assert (
        "mnist-derpp-500-0.log: error: my runs/smoke/mnist-derpp-500-0 holds other files"
        in first.stderr
    )
    finished = contents("my runs/smoke/mnist-er-500-0")
    (blocker / "notes.txt").unlink()
    second = run_all()
    assert second.returncode == 0 and "1 of 7 runs are to do" in second.stderr
    assert finished and contents("my runs/smoke/mnist-er-500-0") == finished
    assert Path("my runs/smoke-results.md").exists()
