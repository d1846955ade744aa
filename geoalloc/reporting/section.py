"""One part of a report as plain text, and its form in the terminal, HTML, Markdown and LaTeX.

Nothing that goes into a section is markup. Each format escapes it, so users' names stay text.
"""

import base64
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Formatter
from typing import TYPE_CHECKING, Any

from geoalloc.terminal import console, print_notes, print_table

if TYPE_CHECKING:
    from pandas import DataFrame

_WORDS = ("rule", "protocol", "verdict", "widths", "settings", "term")  # other columns hold numbers
# An underscore inside a word is plain text already, as is a dash that starts no list.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|^[-+](?=[- ])|:(?=\S)")
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
        **{"`": r"\textasciigrave{}", "[": "{[}", "]": "{]}", "*": "{*}"},
        **{"Δ": r"$\Delta$", "λ": r"$\lambda$", "±": r"$\pm$", "†": r"\dag{}"},
    }
)


@dataclass(frozen=True)
class Section:
    """Every format shows the fields in this order."""

    title: str
    sentences: Sequence[str] = ()
    command: str = ""
    figures: Sequence[str] = ()  # the names of their files, which only the page shows
    tables: Sequence["DataFrame"] = ()  # of text, from `text_table`
    notes: Sequence[str] = ()
    parts: Sequence["Section"] = ()
    folded: bool = False  # on the page, until the reader opens it


def records(frame: "DataFrame") -> list[dict[str, Any]]:
    """Each row by column. On a frame of few rows, `to_dict` takes twenty times as long."""
    columns = frame.columns.tolist()
    return [dict(zip(columns, row, strict=True)) for row in frame.to_numpy(dtype=object).tolist()]


def text_table(frame: "DataFrame", columns: Mapping[str, str], spec: str = ".4f") -> "DataFrame":
    """The frame's rows as text. `columns` gives each heading a template, such as "{delta:+{spec}}".

    A cell whose template lacks a figure takes the next one after a "|", or else a dash.
    """
    import pandas as pd  # here, so that the verbs which print a section start fast

    def cell(templates: str, row: dict[Any, Any]) -> str:
        for template in templates.split("|"):
            values = (row[key] for _, key, _, _ in Formatter().parse(template) if key)
            if not any(
                each is None or (isinstance(each, float) and math.isnan(each)) for each in values
            ):
                return template.format_map(row | {"spec": spec})
        return "-"

    cells = [[cell(each, row) for each in columns.values()] for row in records(frame)]
    return pd.DataFrame(cells, columns=[*columns], dtype=object)


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def spaced(numbers: Sequence[int]) -> str:
    return " ".join(map(str, numbers))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def print_section(section: Section) -> None:
    out = console()
    out.print(section.title, style="bold")
    print_notes(out, section.sentences)
    if section.command:
        out.print(f"\n    {section.command}", soft_wrap=True)  # unbroken, so that it can be pasted
    for table in section.tables:
        out.print()
        print_table(out, [*table], table.to_numpy().tolist(), text=_WORDS)
    if section.notes:
        out.print()
        print_notes(out, section.notes)
    out.print()


def html(sections: Sequence[Section], figures: Mapping[str, Path]) -> str:
    """A page that needs no other file. The first section is its title and its first screen."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("geoalloc.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    images = {name: base64.b64encode(path.read_bytes()).decode() for name, path in figures.items()}
    page = templates.get_template("page.html.jinja")
    return page.render(sections=sections, images=images, words=_WORDS)


def markdown(sections: Sequence[Section]) -> str:
    return "\n\n".join(block for each in sections for block in _markdown(each, "##")) + "\n"


def _markdown(section: Section, level: str) -> Iterator[str]:
    def escaped(text: str) -> str:
        text = _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))
        return re.sub(r"^(\d+)([.)] )", r"\1\\\2", text)  # which would start a numbered list

    yield f"{level} {escaped(section.title)}"
    yield from map(escaped, section.sentences)
    if section.command:
        yield "    " + section.command.replace("\n", "\n    ")
    for table in section.tables:
        headings, *rows = ([*map(escaped, row)] for row in ([*table], *table.to_numpy()))
        sides = ["---" if heading in _WORDS else "---:" for heading in table]
        yield "\n".join(f"| {' | '.join(row)} |" for row in (headings, sides, *rows))
    if section.notes:
        yield "\n".join(f"- {escaped(note)}" for note in section.notes)
    for part in section.parts:
        yield from _markdown(part, f"{level}#")


def latex(sections: Sequence[Section]) -> str:
    """A float for each section. A name in a script other than Latin needs a Unicode engine."""

    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(_LATEX))

    lines = [r"% Needs \usepackage{booktabs}."]
    for section in sections:
        caption = ": ".join([section.title, *section.sentences]).removesuffix(".")
        lines.append(rf"\begin{{table*}}\centering\caption{{{escaped(caption)}.}}")
        lines.append(r"\footnotesize\setlength{\tabcolsep}{2.8pt}")
        for table in section.tables:
            sides = "".join("l" if heading in _WORDS else "r" for heading in table)
            lines.append(rf"\par\medskip\begin{{tabular}}{{{sides}}}\toprule")
            lines.append(" & ".join(map(escaped, table)) + r" \\ \midrule")
            for name, *cells in table.to_numpy():
                signed = (re.sub(r"(?<!e)-(?=\d)", "$-$", escaped(cell)) for cell in cells)
                lines.append(" & ".join([escaped(name), *signed]) + r" \\")
            lines.append(r"\bottomrule\end{tabular}")
        lines.append(rf"\par\smallskip\raggedright {escaped(' '.join(section.notes))}")
        lines.append(r"\end{table*}")
    return "\n".join(lines) + "\n"
