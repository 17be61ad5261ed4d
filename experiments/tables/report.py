"""The tables, the figures and the verdicts on the claims, from records alone."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean, stdev

from experiments import compare
from experiments.tables import grid
from experiments.tables.claims import CLAIMS, Claim
from experiments.tables.layouts import Cell, Table, runs_of, tables
from experiments.tables.markup import Section, write_page
from experiments.tables.records import Shelf, compact, read_records, split_name, write_records
from harness import UserError, plots, say
from harness.image_runs import interval

PUBLISHED = Path("docs/records.jsonl")
PUBLISHED_BUDGETS = ["paper", "cpu"]
ORIGIN = "`bash run_all.sh report` writes this page from the records of finished runs."
RESULTS_LEGEND = (
    "A cell is our mean over seeds, with their standard deviation and their number, and then the "
    "paper's figure in brackets: 50.0 ±1.0 (3) [52.0]. From one seed of a meta-test, the ± is the "
    "95% interval over its episodes. The paper's figures are at its own full budget. A gain is "
    "over the untrained network, on the episodes that both runs have. A dash has not been run."
)
CLAIMS_LEGEND = (
    "A difference is the mean over seeds of a paired difference, on the episodes that both sides "
    "have, with its 95% interval and the number of seeds. A verdict needs three seeds, and both "
    "sides must beat the untrained control. It holds for its budget and data alone, which stand "
    "beside the table that it names. The intervals are not widened for the number of claims."
)
OTHER_CLUSTERS = (
    "**These rows do not compare:** their embedding was trained more than once, and gave other "
    "clusters. Make them again with one cache."
)
SMOKE_WARNING = (
    "**These runs only show that every command works. "
    "Their figures mean nothing: never quote them.**"
)

# The page of results


def cell_text(cell: Cell | None, shelf: Shelf) -> str:
    if cell is None:
        return ""
    readings = list(shelf.readings(cell).values())
    means = shelf.means(cell)
    if not readings:
        text = "-"
    elif len(readings) > 1:
        text = f"{mean(means):.1f} ±{stdev(means):.1f} ({len(means)})"
    elif len(readings[0]) > 1:
        text = f"{means[0]:.1f} ±{interval(readings[0]):.1f} ({len(readings[0])} episodes)"
    else:
        text = f"{means[0]:.1f} (1)"
    return text if cell.paper is None else f"{text} [{cell.paper:g}]"


def row_label(label: str, row: list[Cell | None], shelf: Shelf) -> str:
    """With the number of clusters, which depends on the copy of the data."""
    records = shelf.of(cell.runs[0] for cell in row if cell)
    counts = [str(record["clusters"]["count"]) for record in records if record.get("clusters")]
    if not counts or "k = " in label:
        return label
    return f"{label}, k = {' and '.join(dict.fromkeys(counts))}"


def joined(items: Iterable[str]) -> str:
    return "; ".join(sorted(set(items)))


def data_used(runs: list[str], shelf: Shelf) -> str:
    records = shelf.of(runs)
    records += [record["trained"] for record in records if "trained" in record]
    return joined(record["data"]["copy"] for record in records)


def hardware(machine: dict[str, str]) -> str:
    text = f"{machine['processor']}, {machine['precision']}"
    if machine["device"] == "cpu":
        text += f", {machine['instructions']}, threads: {machine['threads']}"
    return text


def provenance(name: str, runs: list[str], shelf: Shelf) -> str:
    """A table's command, sizes, data and hardware."""
    sources = filter(None, map(grid.source_of, runs))
    parts = [part for run in [*runs, *sources] for part in grid.RUNS[run].parts]
    reductions = dict.fromkeys(part.flags(shelf.budget) for part in parts)
    records = shelf.of(runs)
    texts = [record["config"] for record in records if "encoder" in record["data"]]
    machines = [record["environment"] for record in records]
    machines += [old for record in records for old in record.get("earlier_environments", [])]
    facts = {
        "Reduced by": ", ".join(f"`{flags}`" for flags in reductions if flags),
        "Data": data_used(runs, shelf),
        "Encoder": joined(f"{run['encoder']} at {run['max_tokens']} tokens" for run in texts),
        "Hardware": joined(map(hardware, machines)),
    }
    sentences = [f"{what}: {text}." for what, text in facts.items() if text]
    return " ".join([f"`bash run_all.sh --budget {shelf.budget} {name}`.", *sentences])


def cost_of_one_seed(runs: list[str], shelf: Shelf) -> str:
    """Of those that have no record yet. It is a CPU's time wherever a CPU makes the same runs."""
    missing = grid.with_needs(run for run in runs if not shelf.runs[run])
    missing = {run for run in missing if not shelf.runs[run]}
    budget = shelf.budget
    if all(grid.home(run, "cpu") == budget for run in missing):
        budget = "cpu"
    return grid.cost_text(sum(grid.minutes(run, budget) for run in sorted(missing)), budget)


def figure_path(name: str, budget: str, beside: Path) -> Path:
    return beside.parent / "figures" / f"{name}-{budget}.png"


def attention_sheet(name: str, shelf: Shelf) -> Path | None:
    """The picture that the run drew itself, or the copy of it that `publish` made."""
    (run,) = tables(shelf.budget)[name].runs()
    folders = [shelf.source / grid.folder(run, shelf.budget, seed) for seed in shelf.runs[run]]
    paths = [folder / "attention.png" for folder in folders]
    if not shelf.source.is_dir():
        paths = [figure_path(name, shelf.budget, shelf.source)]
    return min((path for path in paths if path.exists()), default=None)


def draw(name: str, table: Table, shelf: Shelf, page: Path) -> Path | None:
    if not table.picture:
        return None
    if table.picture == "attention":
        return attention_sheet(name, shelf)
    path = figure_path(name, shelf.budget, page)
    title = f"{table.title}\n{shelf.budget} budget; {data_used(table.runs(), shelf)}"
    means = {label: [shelf.means(cell) for cell in row] for label, row in table.rows.items()}
    if table.picture == "scatter":
        points = {label: (mean(xs), mean(ys)) for label, (xs, ys) in means.items()}
        plots.scatter(path, title, table.columns[0], points)
        return path
    curves: dict[str, dict[int, tuple[float, float | None]]] = defaultdict(dict)
    for label, row in means.items():
        for x, seeds in zip(table.xs, row, strict=False):
            if seeds:
                curves[label][x] = (mean(seeds), stdev(seeds) if len(seeds) > 1 else None)
    plots.accuracy_curves(path, title, table.picture, curves)
    return path


def measured_runs(table: Table, shelf: Shelf) -> list[str]:
    return runs_of([cell for row in table.rows.values() for cell in row if shelf.readings(cell)])


def shelves_to_show(name: str, shelves: list[Shelf]) -> list[Shelf]:
    """The budgets at which a table has a result of its own, and one that no other budget shows."""
    folders = {}
    for shelf in shelves:
        table = tables(shelf.budget).get(name)
        runs = measured_runs(table, shelf) if table else []
        if table and set(runs) - set(table.borrowed):
            folders[shelf] = {grid.folder(run, shelf.budget, 0) for run in runs}
    shown: list[Shelf] = []
    for shelf in sorted(folders, key=lambda shelf: -len(folders[shelf])):
        if not any(folders[shelf] <= folders[larger] for larger in shown):
            shown.append(shelf)
    return [shelf for shelf in shelves if shelf in shown]


def result_section(name: str, shelf: Shelf, page: Path) -> Section:
    """A table without the rows and columns of which nothing has run."""
    table = tables(shelf.budget)[name]
    rows = {label: row for label, row in table.rows.items() if any(map(shelf.readings, row))}
    columns = zip(*rows.values(), strict=True)
    kept = [i for i, column in enumerate(columns) if any(map(shelf.readings, column))]
    texts = [["", *(table.columns[i] for i in kept)]]
    for label, row in rows.items():
        texts.append([row_label(label, row, shelf), *(cell_text(row[i], shelf) for i in kept)])

    runs = measured_runs(table, shelf)
    notes = [table.note] if table.note else []
    for run in runs:
        remarks = joined(record["note"] for record in shelf.of([run]) if "note" in record)
        if remarks:
            notes.append(f"`{run}`: {remarks}")
    if shelf.clusters_differ(runs):
        notes.append(OTHER_CLUSTERS)
    absent = {label: row for label, row in table.rows.items() if label not in rows}
    if absent:
        cost = cost_of_one_seed(runs_of([*row for row in absent.values()]), shelf)
        notes.append(f"Not run: {'; '.join(absent)}. One seed would take {cost}, in all.")
    notes.append(provenance(name, runs, shelf))
    picture = draw(name, table._replace(rows=rows), shelf, page)
    return Section(f"{table.title} ({shelf.budget} budget)", texts, notes, picture)


def result_sections(names: list[str], shelves: list[Shelf], page: Path) -> Iterator[Section]:
    absent = []
    for name in names:
        shown = shelves_to_show(name, shelves)
        yield from (result_section(name, shelf, page) for shelf in shown)
        offered = [shelf for shelf in shelves if name in tables(shelf.budget)]
        if offered and not shown:
            cheapest = offered[-1]
            table = tables(cheapest.budget)[name]
            command = f"`--budget {cheapest.budget} {name}`"
            absent.append([table.title, command, cost_of_one_seed(table.runs(), cheapest)])
    if absent:
        yield Section("Not run", [["", "`bash run_all.sh`", "One seed would take"], *absent])


# The page of claims


def claim_rows(claim: Claim, shelves: list[Shelf]) -> Iterator[list[str]]:
    """A row for each budget at which both sides have been run."""
    for shelf in shelves:
        table = tables(shelf.budget)[claim.table]
        cells = claim.cells(table)
        first, second, *controls = compare.on_shared_episodes(list(map(shelf.readings, cells)))
        gap = compare.paired(first, second)
        verdict = compare.verdict(first, second, controls, better="**held**", worse="**reversed**")
        if shelf.clusters_differ(runs_of(cells)):
            verdict = "untested: the two sides have other clusters"
        if claim.within and not verdict.startswith("untested"):
            size = abs(gap.mean) if claim.either_way else gap.mean
            verdict = "**held**" if size < claim.within else "**failed**"
            if abs(size - claim.within) <= gap.interval:
                verdict = "unclear"
        if gap.seeds:
            columns = " against ".join(dict.fromkeys(table.columns[i] for i in claim.columns))
            where = f"{claim.table}, {shelf.budget} budget, {columns}"
            yield [claim.text, where, data_used(runs_of(cells[:2]), shelf), str(gap), verdict]


def claim_section(title: str, claims: list[Claim], shelves: list[Shelf]) -> Section:
    """The verdicts come first. Claims with no run are named last, a line for each table."""
    shown = {name: shelves_to_show(name, shelves) for name in {claim.table for claim in claims}}
    rows = []
    absent = []
    for claim in claims:
        measured = list(claim_rows(claim, shown[claim.table]))
        rows += measured
        if not measured:
            absent.append(claim)
    rows.sort(key=lambda row: row[-1].startswith("untested"))
    counts = Counter(row[-1].strip("*").partition(":")[0] for row in rows)
    counts += Counter(untested=len(absent))
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    notes = []
    for table in dict.fromkeys(claim.table for claim in absent):
        texts = dict.fromkeys(claim.text for claim in absent if claim.table == table)
        notes.append(f"Not run, of `{table}`: {'; '.join(texts)}.")
    header = ["Claim", "Measured on", "Data", "Difference", "Verdict"]
    return Section(f"{title}: {summary}", [header, *rows] if rows else [], notes)


def write(source: Path, budgets: list[str], names: list[str], page: Path) -> None:
    """`page`, and the claims beside it, as LaTeX if its name ends in .tex."""
    records = read_records(source)
    shelves = [Shelf(records, budget, source) for budget in budgets]
    opening = [SMOKE_WARNING, ORIGIN] if "smoke" in budgets else [ORIGIN]
    results = [Section("Results", notes=[*opening, RESULTS_LEGEND])]
    results += result_sections(names, shelves, page)
    verdicts = [Section("The papers' claims", notes=[*opening, CLAIMS_LEGEND])]
    for title, listed in CLAIMS.items():
        claims = [claim for claim in listed if claim.table in names]
        if claims:
            verdicts.append(claim_section(title, claims, shelves))
    claims_page = page.with_stem(page.stem.removesuffix("results") + "claims")
    write_page(page, results)
    write_page(claims_page, verdicts)
    say(f"Wrote {page} and {claims_page}")


def publish(folder: Path) -> None:
    """Merge a folder's runs into the published records, and write the pages from those."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder of runs")
    records = read_records(PUBLISHED) if PUBLISHED.exists() else {}
    incoming = read_records(folder)
    for name, record in incoming.items():
        budget = name.partition("/")[0]
        if budget in PUBLISHED_BUDGETS and not split_name(name, budget):
            say(f"{folder / name} is left out: `run_all.sh list` has no run with that folder")
        elif budget != "smoke" and not compact(record).items() <= records.get(name, {}).items():
            records[name] = compact(record)  # otherwise it is there already, perhaps with a note
    new_shelves = [Shelf(incoming, budget, folder) for budget in PUBLISHED_BUDGETS]
    for budget in PUBLISHED_BUDGETS:  # refuse what cannot be shown, before anything is written
        shelf = Shelf(records, budget, PUBLISHED)
        for table in tables(budget).values():
            measured_runs(table, shelf)
    write_records(PUBLISHED, records)
    for shelf in new_shelves:
        sheet = attention_sheet("fusion-figure-10", shelf)  # Figure 9's photos are ImageNet's
        if sheet:
            copy = figure_path("fusion-figure-10", shelf.budget, PUBLISHED)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(sheet, copy)
    write(PUBLISHED, PUBLISHED_BUDGETS, list(tables("paper")), PUBLISHED.with_name("results.md"))
