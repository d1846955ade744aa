"""deltas.md and deltas.tex: the paper's Table 1, with the tests beside it."""

import re
from collections.abc import Iterator, Sequence

from geoalloc.reporting.comparisons.comparison import Comparison
from geoalloc.reporting.comparisons.notes import table_notes
from geoalloc.reporting.comparisons.verdicts import sentence
from geoalloc.reporting.findings import Findings
from geoalloc.reporting.tables.delta_table import HEADINGS, PAPER, TESTS, delta_table
from geoalloc.reporting.tables.fit_section import fit_legend
from geoalloc.reporting.tables.section import Section, Table

# An underscore inside a word is plain text already, as is a dash that starts no list.
_MARKDOWN = re.compile(
    r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|^[-+](?=[- ])|(?<=\d)[.)](?= )|:(?=\S)"
)
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
        **{"`": r"\textasciigrave{}", "[": "{[}", "]": "{]}", "*": "{*}"},
        **{"Δ": r"$\Delta$", "λ": r"$\lambda$", "±": r"$\pm$", "†": r"\dag{}"},
    }
)


def markdown(findings: Findings) -> str:
    blocks = [block for each in findings.overview for block in _markdown_section(each, "##")]
    for comparison in findings.comparisons:
        blocks += _markdown_blocks(comparison)
        if fit := findings.fit_sections[comparison.id]:
            blocks += _markdown_section(fit, "###")
    return "\n\n".join([*blocks, *map(_markdown_text, findings.footer)]) + "\n"


def latex(findings: Findings) -> str:
    """A name in a script other than Latin is kept as it is, and so needs a Unicode engine."""
    lines = [r"% Needs \usepackage{booktabs}."]
    # The fit is not among these tables.
    footer = [note for note in findings.footer if note != fit_legend(findings.metric)]
    for comparison in findings.comparisons:
        lines += _latex_lines(comparison, [*footer, *table_notes(comparison)])
    return "\n".join(lines) + "\n"


def _markdown_blocks(comparison: Comparison) -> Iterator[str]:
    yield f"## {_markdown_text(comparison.title)}"
    if comparison.label:
        yield _markdown_text(comparison.label)
    yield _markdown_table(delta_table(comparison, HEADINGS))
    sentences = [sentence(comparison, row) for row in comparison.contenders]
    yield from _markdown_list(sentences + table_notes(comparison))


def _markdown_section(section: Section, level: str) -> Iterator[str]:
    yield f"{level} {_markdown_text(section.title)}"
    yield from map(_markdown_text, section.sentences)
    yield from map(_markdown_table, section.tables)
    yield from _markdown_list(section.notes)


def _markdown_table(table: Table) -> str:
    headings, *cells = ([*map(_markdown_text, row)] for row in (table.headings, *table.cells))
    alignment = ["---"] + ["---:"] * (len(headings) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, alignment, *cells))


def _markdown_list(notes: Sequence[str]) -> Iterator[str]:
    if notes:
        yield "\n".join(f"- {_markdown_text(note)}" for note in notes)


def _latex_lines(comparison: Comparison, notes: Sequence[str]) -> Iterator[str]:
    caption = ": ".join(filter(None, (comparison.title, comparison.label)))
    yield rf"\begin{{table*}}\centering\caption{{{_latex_text(caption)}.}}"
    yield r"\footnotesize\setlength{\tabcolsep}{2.8pt}"
    for columns in (PAPER, ("rule", *TESTS)):  # side by side, they would not fit a page
        table = delta_table(comparison, columns)
        yield rf"\par\medskip\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}\toprule"
        yield " & ".join(map(_latex_text, table.headings)) + r" \\ \midrule"
        for name, *figures in table.cells:
            signed = (re.sub(r"-(?=\d)", "$-$", _latex_text(figure)) for figure in figures)
            yield " & ".join([_latex_text(name), *signed]) + r" \\"
        yield r"\bottomrule\end{tabular}"
    yield rf"\par\smallskip\raggedright {_latex_text(' '.join(notes))}"
    yield r"\end{table*}"


def _markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def _latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(_LATEX))
