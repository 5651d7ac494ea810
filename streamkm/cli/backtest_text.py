"""Prints a backtest: its figures, a timeline and two tables."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from streamkm.analysis.backtest import tables
from streamkm.analysis.backtest.evaluation import SEVERITIES, Evaluation
from streamkm.cli.incidents_text import SEVERITY_STYLES, create_console

MAX_TABLE_ROWS = 50
_FILE_WIDTH = 120  # of output that is not a terminal, so that a table row is one line
_TITLE_WIDTH = 10  # of a timeline row
_MIN_TIMELINE_WIDTH = 40  # fits its first and last times


def print_backtest(evaluation: Evaluation) -> None:
    """Print `evaluation` to standard output, in the terminal's width."""
    console = create_console()
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    console.print(f"{tables.describe_input(evaluation)}\n")
    figures = Table.grid(Column(), Column(justify="right", style="bold"), Column(), padding=(0, 2))
    for figure in tables.list_figures(evaluation):
        figures.add_row(*figure)
    console.print(figures, "")
    _print_timeline(console, evaluation)
    _print_table(console, tables.build_incident_table(evaluation, is_compact=True))
    _print_table(console, tables.build_window_table(evaluation))


def _print_timeline(console: Console, evaluation: Evaluation) -> None:
    width = max(console.width - _TITLE_WIDTH - 1, _MIN_TIMELINE_WIDTH)
    scale = (width - 1) / (evaluation.end - evaluation.start or 1)

    def print_row(title: str, spans: Iterable[tuple[float, float]], style: str) -> None:
        cells = [(".", "dim")] * width
        for span in spans:
            first, last = (round((position - evaluation.start) * scale) for position in span)
            for index in range(max(first, 0), min(last + 1, width)):
                cells[index] = "#", style
        console.print(Text.assemble(title.ljust(_TITLE_WIDTH), *cells), soft_wrap=True)

    for severity in reversed(SEVERITIES):
        spans = [(i.start, i.end) for i in evaluation.incidents if i.record.severity == severity]
        print_row(severity, spans, SEVERITY_STYLES[severity])
    if evaluation.windows is not None:
        print_row("labeled", [(w.start, w.end) for w in evaluation.windows], "blue")
    first, last = (
        tables.format_position(evaluation, p) for p in (evaluation.start, evaluation.end)
    )
    console.print(" " * _TITLE_WIDTH + first + last.rjust(width - len(first)), soft_wrap=True)


def _print_table(console: Console, content: tables.TextTable) -> None:
    if not content.rows:
        return
    columns = (Column(heading, overflow="fold") for heading in content.headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for row in content.rows[:MAX_TABLE_ROWS]:
        table.add_row(*(Text(cell, SEVERITY_STYLES.get(cell, "")) for cell in row))
    console.print(f"\n{content.title}", style="bold")
    console.print(table)
    if (omitted_count := len(content.rows) - MAX_TABLE_ROWS) > 0:
        console.print(f"{omitted_count:,} more rows are omitted. --json lists all.")
