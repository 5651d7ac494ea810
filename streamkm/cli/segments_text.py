"""Prints a model's segments as tables that fit the terminal's width."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from streamkm.analysis.center_table import (
    build_center_rows,
    build_medoid_rows,
    format_number,
    format_percent,
    get_units_footnote,
)
from streamkm.analysis.means import FeatureMeans, estimate_log_feature_means
from streamkm.analysis.model_profile import ModelProfile
from streamkm.analysis.profiles import Center, ModelOverview, SegmentProfile, Subsegment
from streamkm.analysis.traits import STRONG_DEVIATION
from streamkm.features.schema import Schema
from streamkm.logs import escape_control_characters

type _Segments = Sequence[SegmentProfile | Subsegment]
type _Grid = list[list[Text]]  # rows of cells; the first row and the first column are headings

_COLUMN_GAP = 2  # characters: one of padding, and one for the invisible border
_MARKER_WIDTH = 2  # of "++" and "--"
_MAX_COLUMN_FRACTION = 0.4  # of the terminal's width, so that two columns always fit


def print_overview(profile: ModelProfile, overview: ModelOverview) -> None:
    """Print the totals, segments, centers, medoids and subsegments in `overview`."""
    schema, clusters = profile.schema, overview.clusters
    console = Console(markup=False, highlight=False, emoji=False)
    outlier_rate = overview.outlier_count / max(overview.event_count, 1)
    entities = f"{overview.entity_count:,} entities, " if overview.entity_count else ""
    console.print(
        f"{entities}{overview.event_count:,} events, {format_percent(outlier_rate)} outliers, "
        f"inertia {format_number(overview.inertia)}\n"
    )
    labels = [str(segment.cluster) for segment in clusters]
    console.print(_build_segment_table(labels, clusters))

    means = estimate_log_feature_means(profile, [segment.cluster for segment in clusters])
    center_grid = _build_center_grid(schema, overview.overall_center, labels, clusters, means)
    _print_grid(console, center_grid, "Centres (+ above All, - below All; ++ and -- when far)")
    if len(center_grid) > 1 and (footnote := get_units_footnote(profile)):
        console.print(f"\n{footnote}", style="dim")

    medoid_rows = [["Feature", *labels], *build_medoid_rows(schema, clusters)]
    medoid_grid = [[_make_text(cell) for cell in row] for row in medoid_rows]
    member = "entity" if schema.learns_from_entities else "event"
    _print_grid(console, medoid_grid, f"Medoids (the most typical real {member} of each cluster)")

    for segment in clusters:
        if subsegments := segment.subsegments:
            labels = [f"{segment.cluster}.{index + 1}" for index in range(len(subsegments))]
            title = f"Sub-segments, compared with all of cluster {segment.cluster}"
            console.print(f"\n{title}", style="bold")
            console.print(_build_segment_table(labels, subsegments))
            _print_grid(console, _build_center_grid(schema, segment.center, labels, subsegments))


def make_table(*columns: Column) -> Table:
    """Return an empty table in the style that all commands use."""
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, _COLUMN_GAP - 1, 0, 0))


def _make_text(value: str, style: str = "") -> Text:
    return Text(escape_control_characters(value), style)


def _build_segment_table(labels: list[str], segments: _Segments) -> Table:
    generations = [
        segment.generation if isinstance(segment, SegmentProfile) else 0 for segment in segments
    ]
    has_generations = any(generations)
    table = make_table(
        Column("Cluster", justify="right"),
        *([Column("Gen.", justify="right")] if has_generations else []),
        Column("Share", justify="right"),
        Column("Segment", overflow="fold"),
    )
    for label, generation, segment in zip(labels, generations, segments, strict=True):
        description = _make_text(segment.description)
        if isinstance(segment, SegmentProfile) and segment.name:
            description = Text.assemble(_make_text(segment.name, "bold"), ": ", description)
        generation_cells = [str(generation)] if has_generations else []
        table.add_row(label, *generation_cells, format_percent(segment.share), description)
    return table


def _build_center_grid(
    schema: Schema,
    overall_center: Center,
    labels: list[str],
    segments: _Segments,
    log_feature_means: FeatureMeans | None = None,
) -> _Grid:
    headings = [Text(label + " " * _MARKER_WIDTH) for label in labels]
    grid = [[Text("Feature"), Text("All"), *headings]]
    for row in build_center_rows(schema, overall_center, segments, log_feature_means):
        is_labeled = schema.log_mask.any() and row.statistic != "share" and row.overall is not None
        label = f"{row.column} ({row.statistic})" if is_labeled else row.column
        texts = map(row.format_value, row.values)
        cells = map(_add_deviation_marker, texts, row.deviations, strict=True)
        grid.append([_make_text(label), Text(row.format_value(row.overall)), *cells])
    return grid


def _add_deviation_marker(cell: str, deviation: float) -> Text:
    sign = "+" if deviation > 0 else "-" if deviation < 0 else ""
    marker = sign * (2 if abs(deviation) >= STRONG_DEVIATION else 1)
    return Text(cell + marker.ljust(_MARKER_WIDTH), {"+": "yellow", "-": "cyan", "": ""}[sign])


def _print_grid(console: Console, grid: _Grid, title: str | None = None) -> None:
    """Print `grid`, unless it has only headings. Columns that do not fit go in further tables."""
    if len(grid) < 2:
        return
    if title:
        console.print(f"\n{title}", style="bold", end="")
    max_width = int(console.width * _MAX_COLUMN_FRACTION)
    widths = [
        min(max(cell_len(cell.plain) for cell in column), max_width)
        for column in zip(*grid, strict=True)
    ]
    # Rich's right alignment would strip the trailing spaces that align marked and unmarked cells.
    for row in grid:
        for cell, width in zip(row[1:], widths[1:], strict=True):
            cell.pad_left(max(width - cell_len(cell.plain), 0))
    for indices in _paginate_columns(widths, console.width):
        table = make_table(*(Column(grid[0][i], width=widths[i], overflow="fold") for i in indices))
        for row in grid[1:]:
            table.add_row(*(row[i] for i in indices))
        console.print()
        console.print(table)


def _paginate_columns(widths: list[int], terminal_width: int) -> Iterator[list[int]]:
    """Yield the column indices of each table. Every table starts with the heading column."""
    indices = [0]
    for index in range(1, len(widths)):
        table_width = sum(widths[i] + _COLUMN_GAP for i in (*indices, index)) - 1
        if len(indices) > 1 and table_width > terminal_width:
            yield indices
            indices = [0]
        indices.append(index)
    yield indices
