"""A page as Markdown or as LaTeX."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tabulate import LATEX_ESCAPE_RULES, tabulate

from harness.files import atomic


class Section(NamedTuple):
    """Its texts may hold Markdown's `code` and **bold**."""

    title: str
    rows: Sequence[Sequence[str]] = ()  # the first is the header
    notes: Sequence[str] = ()  # paragraphs
    picture: Path | None = None

    def table(self, style: str) -> str:
        return tabulate(self.rows, "firstrow", style, disable_numparse=True)


def link(picture: Path, page: Path) -> str:
    return Path(os.path.relpath(picture, page.parent)).as_posix()


def markdown(sections: list[Section], page: Path) -> list[str]:
    blocks: list[str] = []
    for section in sections:
        blocks.append(f"## {section.title}" if blocks else f"# {section.title}")
        if section.rows:
            blocks.append(section.table("pipe"))
        blocks += section.notes
        if section.picture:
            blocks.append(f"![{section.title}]({link(section.picture, page)})")
    return blocks


def typeset(escaped: str) -> str:
    """What tabulate's escapes leave to do. LaTeX would join the two dashes of a flag."""
    for plain, safe in {"±": r"$\pm$", "--": "-{}-", "[": "{[}", "]": "{]}"}.items():
        escaped = escaped.replace(plain, safe)
    escaped = re.sub(r"`(.*?)`", r"\\texttt{\1}", escaped)
    return re.sub(r"\*\*(.*?)\*\*", r"\\textbf{\1}", escaped)


def tex(text: str) -> str:
    return typeset(text.translate(str.maketrans(LATEX_ESCAPE_RULES)))


def latex(sections: list[Section], page: Path) -> list[str]:
    """A part of a document, to \\input. It needs the packages booktabs and adjustbox."""
    blocks: list[str] = []
    for section in sections:
        level = "subsection" if blocks else "section"
        blocks.append(rf"\{level}*{{{tex(section.title)}}}")
        if section.rows:
            box = r"\begin{adjustbox}{max size={\linewidth}{0.9\textheight}}"
            table = typeset(section.table("latex_booktabs"))
            blocks.append("\n".join([box, table, r"\end{adjustbox}"]))
        for note in section.notes:
            blocks.append(rf"\begin{{flushleft}}\small {tex(note)}\end{{flushleft}}")
        if section.picture:
            path = link(section.picture, page)
            blocks.append(rf"\includegraphics[width=0.8\linewidth]{{{path}}}")
    return blocks


def write_page(page: Path, sections: list[Section]) -> None:
    """The first section gives the page its title."""
    form = latex if page.suffix == ".tex" else markdown
    text = "\n\n".join(form(sections, page)) + "\n"
    with atomic(page) as file:
        file.write(text.encode())
