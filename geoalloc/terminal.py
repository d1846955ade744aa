"""Tables on stdout, with no number cut off and no user's text read as markup."""

import textwrap
from collections.abc import Collection, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

WIDTH = 80  # the tables are laid out for this many columns


def console() -> Console:
    width = max(WIDTH, Console().width)
    return Console(width=width, markup=False, emoji=False, highlight=False)


def print_table(
    out: Console,
    headings: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    text: str | Collection[str],
) -> None:
    """Every column holds numbers but those headed as in `text`, which fold if space runs out."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        if heading in ([text] if isinstance(text, str) else text):
            table.add_column(heading, overflow="fold")
        else:
            table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    out.print(table)


def print_notes(out: Console, notes: Iterable[str]) -> None:
    wrapper = textwrap.TextWrapper(out.width, subsequent_indent="  ", break_on_hyphens=False)
    for note in notes:
        out.print(wrapper.fill(note))


def duration(hours: float) -> str:
    if hours < 1:
        return f"{3600 * hours:.3g} seconds" if hours < 1 / 30 else f"{60 * hours:.2g} minutes"
    days = f", or {hours / 24:.1f} days" if hours > 48 else ""
    return f"{hours:,.3g} hours{days}" if hours < 1000 else f"{hours:,.0f} hours{days}"
