"""Write the tables, the figures and the verdicts on the papers' claims, from a folder of result.json files alone.

bash run_all.sh report                                        # runs/tables/results.md and claims.md
bash run_all.sh report --to tables.tex fusion-1 meta-aug-2    # some tables, as LaTeX
bash run_all.sh report --out docs/records --to docs/results.md
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

from common import interval
from experiments import claims, compare, grid
from experiments.records import Records
from experiments.tables import Cell, Table, tables
from harness import plots
from harness.files import atomic
from harness.messages import say

RESULTS = (
    "A cell is our mean over seeds, with their standard deviation and their number, and then the paper's figure in "
    "brackets: 50.0 ±1.0 (3) [52.0]. The paper's figures are at its own full budget. A dash has not been run. A gain "
    "is over the untrained network on the same draws; from one seed, its ± is the 95% interval over those draws."
)
CLAIMS = (
    "A difference is the mean over seeds of a paired difference, with its 95% interval and the number of seeds. A "
    "verdict needs three seeds, and both sides must beat the untrained control. It holds for its budget and data "
    "alone, which stand beside the table that it names. The intervals are not widened for the number of claims."
)
SMOKE = "These runs only show that every command works. Their figures mean nothing: never quote them."


class Section(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header
    notes: list[str]
    picture: Path | None = None


def cell_text(cell: Cell | None, records: Records) -> str:
    if cell is None:
        return ""
    readings, values = list(records.readings(cell).values()), list(records.by_seed(cell).values())
    if not values:
        text = "-"
    elif isinstance(readings[0], list) and len(values) == 1 and len(readings[0]) > 1:
        text = f"{values[0]:+.1f} ±{interval(readings[0]):.1f} ({len(readings[0])} draws)"
    else:
        text = f"{mean(values):.1f}" + (f" ±{stdev(values):.1f}" if len(values) > 1 else "") + f" ({len(values)})"
    return text if cell.paper is None else f"{text} [{cell.paper:g}]"


def row_label(label: str, row: list[Cell | None], records: Records) -> str:
    """With the number of clusters, which depends on the copy of the data."""
    found = records.of([cell.runs[0] for cell in row if cell])
    counts = dict.fromkeys(str(record["clusters"]["count"]) for record in found if record.get("clusters"))
    return f"{label}, k = {' and '.join(counts)}" if counts and "k = " not in label else label


def copies(runs: list[str], records: Records) -> list[str]:
    found = records.of(runs)
    return sorted({part["data"]["copy"] for record in found for part in (record, record.get("trained", record))})


def notes(name: str, table: Table, records: Records) -> list[str]:
    """The command, budget, data and hardware."""
    runs, budget = table.runs(), records.budget
    entries = [grid.RUNS[run] for own in runs for run in (own, grid.source_of(own)) if run]
    added = [] if budget == "paper" else [getattr(cost, budget) for entry in entries for cost in entry.costs]
    size = f"Reduced by: {', '.join(f'`{flags}`' for flags in dict.fromkeys(added) if flags)}." if any(added) else ""
    lines = [f"`bash run_all.sh --budget {budget} {name}`. {size}".strip(), *filter(None, [table.note])]
    if found := records.of(runs):
        encoders = {f"{c['encoder']} at {c['max_tokens']} tokens" for r in found if "encoder" in (c := r["config"])}
        machines = [machine for r in found for machine in (r["environment"], *r.get("earlier_environments", []))]
        hardware = {
            f"{m['processor']}, {m['precision']}"
            + f", {m['instructions']}, threads: {m['threads']}" * (m["device"] == "cpu")
            for m in machines
        }
        parts = {"Data": set(copies(runs, records)), "Encoder": encoders, "Hardware": hardware}
        lines.append(" ".join(f"{what}: {'; '.join(sorted(items))}." for what, items in parts.items() if items))
    return lines


def draw(table: Table, records: Records, path: Path) -> Path | None:
    title = f"{table.title}\n{records.budget} budget; {'; '.join(copies(table.runs(), records))}"
    rows = {
        row_label(label, row, records): [list(records.by_seed(cell).values()) if cell else [] for cell in row]
        for label, row in table.rows.items()
    }
    if table.picture == "attention":
        sheets = records.folder.glob(f"{grid.folder(table.runs()[0], records.budget, '[0-9]*')}/attention.png")
        return min(sheets, default=None)
    if table.picture == "scatter":
        points = {label: (mean(row[0]), mean(row[1])) for label, row in rows.items() if row[0]}
        plots.scatter(path, title, table.columns[0], points)
    else:
        curves = {
            label: {x: (mean(v), stdev(v) if len(v) > 1 else None) for x, v in zip(table.xs, row, strict=False) if v}
            for label, row in rows.items()
        }
        plots.accuracy_curves(path, title, table.picture, {label: curve for label, curve in curves.items() if curve})
    return path


def budgets_of(name: str, shelves: list[Records]) -> Iterator[tuple[Table, Records]]:
    """The table at each budget that has a run of its own for it, or else at the first budget."""
    offered = [(table, records) for records in shelves if (table := tables(records.budget).get(name))]
    own = [(t, r) for t, r in offered if any(r.runs[run] and grid.home(run, r.budget) == r.budget for run in t.runs())]
    yield from own or offered[:1]


def result_sections(names: list[str], shelves: list[Records], page: Path) -> Iterator[Section]:
    for name in names:
        for table, records in budgets_of(name, shelves):
            rows = [
                [row_label(label, row, records), *(cell_text(cell, records) for cell in row)]
                for label, row in table.rows.items()
            ]
            path = page.parent / "figures" / f"{name}-{records.budget}.png"
            picture = draw(table, records, path) if table.picture and records.of(table.runs()) else None
            title = f"{table.title} ({records.budget} budget)"
            yield Section(title, [["", *table.columns], *rows], notes(name, table, records), picture)


def claim_rows(claim: claims.Claim, shelves: list[Records]) -> Iterator[list[str]]:
    """A row for each budget at which both sides have been run."""
    for table, records in budgets_of(claim.table, shelves):
        cells = claim.cells(table)
        first, second, *controls = map(records.by_seed, cells)
        gap = compare.paired(first, second)
        text = compare.verdict(first, second, controls, ("**held**", "**reversed**"))
        if claim.within and not text.startswith("untested"):
            size = abs(gap.mean) if claim.either_way else gap.mean
            sure = abs(size - claim.within) > gap.interval
            text = "unclear" if not sure else "**held**" if size < claim.within else "**failed**"
        if gap.seeds:
            where = f"{claim.table}, {records.budget} budget, {table.columns[claim.columns[0]]}"
            yield [claim.text, where, "; ".join(copies([*cells[0].runs, *cells[1].runs], records)), str(gap), text]


def claim_sections(names: list[str], shelves: list[Records]) -> Iterator[Section]:
    """The verdicts come first, and the claims that have not been run last."""
    for title, listed in claims.CLAIMS.items():
        rows = []
        for claim in (claim for claim in listed if claim.table in names):
            rows += list(claim_rows(claim, shelves)) or [[claim.text, claim.table, "", "-", "untested: not run"]]
        rows.sort(key=lambda row: (row[-1].startswith("untested"), row[-2] == "-"))
        counts = Counter(row[-1].strip("*").partition(":")[0] for row in rows)
        if rows:
            header = ["Claim", "Measured on", "Data", "Difference", "Verdict"]
            yield Section(f"{title}: {', '.join(f'{n} {word}' for word, n in counts.items())}", [header, *rows], [])


def markdown(title: str, legend: str, sections: list[Section], page: Path) -> str:
    blocks = [f"# {title}", f"`bash run_all.sh report --out FOLDER` writes this page from a folder of runs. {legend}"]
    for section in sections:
        rows = [section.rows[0], ["---"] * len(section.rows[0]), *section.rows[1:]]
        blocks += [f"## {section.title}", "\n".join(f"| {' | '.join(row)} |" for row in rows), "\n".join(section.notes)]
        if section.picture:
            blocks.append(f"![{section.title}]({Path(os.path.relpath(section.picture, page.parent)).as_posix()})")
    return "\n\n".join(filter(None, blocks)) + "\n"


def tex(text: str) -> str:
    special = {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "±": r"$\pm$", "-": "-{}", "[": "{[}", "]": "{]}"}
    escaped = re.sub(r"[\\~^±\[\]&%$#_{}]|-(?=-)", lambda found: special.get(found[0], f"\\{found[0]}"), text)
    return re.sub(r"\*\*(.*?)\*\*", r"\\textbf{\1}", re.sub(r"`(.*?)`", r"\\texttt{\1}", escaped))


def latex(title: str, legend: str, sections: list[Section], page: Path) -> str:
    """A part of a document, to \\input. It needs the packages booktabs and adjustbox."""
    lines = [rf"\section*{{{title}}}", tex(legend)]
    for section in sections:
        head, *rows = (" & ".join(map(tex, row)) + r" \\" for row in section.rows)
        lines += [
            "",
            rf"\subsection*{{{tex(section.title)}}}",
            r"\begin{adjustbox}{max size={\linewidth}{0.9\textheight}}",
        ]
        lines += [rf"\begin{{tabular}}{{{'l' * len(section.rows[0])}}}", r"\toprule", head, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{adjustbox}", ""]
        lines += [r"\begin{flushleft}\small", *map(tex, section.notes), r"\end{flushleft}"] * bool(section.notes)
        if section.picture:
            path = Path(os.path.relpath(section.picture, page.parent)).as_posix()
            lines += ["", rf"\includegraphics[width=0.8\linewidth]{{{path}}}"]
    return "\n".join(lines) + "\n"


def write(folder: Path, budgets: list[str], names: list[str], page: Path) -> None:
    """`page`, and `claims` beside it, as LaTeX if its name ends in .tex."""
    shelves, form = [Records(folder, budget) for budget in budgets], latex if page.suffix == ".tex" else markdown
    warning, second = (
        f"**{SMOKE}** " * ("smoke" in budgets),
        page.with_stem(page.stem.removesuffix("results") + "claims"),
    )
    pages = {
        page: form("Results", warning + RESULTS, list(result_sections(names, shelves, page)), page),
        second: form("The papers' claims", warning + CLAIMS, list(claim_sections(names, shelves)), page),
    }
    for path, text in pages.items():
        with atomic(path) as file:
            file.write(text.encode())
    say(f"Wrote {page} and {second}")
