"""Writes a backtest as one HTML file. It has no scripts, and escapes all text from the input."""

from collections.abc import Iterable
from html import escape
from importlib import resources
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from streamkm.alerting.incident_format import format_feature_value
from streamkm.analysis.backtest import tables
from streamkm.analysis.backtest.evaluation import SECONDS_PER_DAY, SEVERITIES, Evaluation
from streamkm.features.values import escape_text
from streamkm.server.page import write_private_html

MAX_TABLE_ROWS = 2000
_WIDTH, _HEIGHT = 1200, 100  # of each plot's coordinate system; one bucket of events for each x
_MIN_SPAN_WIDTH = 3  # so that a short incident is visible
_TICK_COUNT = 5
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_HIGHLIGHTED_VALUES = (*SEVERITIES, "detected", "missed")  # backtest.css colors these cells


def write_backtest_report(path: Path, evaluation: Evaluation, input_name: str) -> None:
    """Write the report. Only its owner can read it, since it shows event values and ids."""
    style = "".join(
        resources.read_text("streamkm.server", "assets", name, encoding="utf-8")
        for name in ("page.css", "backtest.css")
    )
    title = escape(f"Backtest of {escape_text(input_name)}")
    figures = "".join(
        f"<div><dt>{name}</dt><dd>{value}<small>{detail}</small></dd></div>"
        for name, value, detail in tables.list_figures(evaluation)
    )
    html = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{title}</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<header><h1>stream<span>km</span></h1><span id="status">{title}</span></header>
<main>
<section><dl class="figures">{figures}</dl>
<p class="note">{tables.describe_input(evaluation)}</p></section>
<section><h2>Timeline</h2><div class="lanes">{_Timeline(evaluation).render_lanes()}</div></section>
{_render_table(tables.build_window_table(evaluation))}
{_render_table(tables.build_incident_table(evaluation, is_compact=False))}
</main>
</body>
</html>
"""
    write_private_html(path, html)


class _Timeline:
    """Renders plots that share one horizontal axis."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        self._scale = (_WIDTH - 1) / (evaluation.end - evaluation.start or 1)

    def render_lanes(self) -> str:
        """Return the incidents, windows, daily counts and series, then the axis."""
        evaluation, lanes = self._evaluation, []
        spans = {severity: self._render_incidents(severity) for severity in SEVERITIES}
        for severity in reversed(SEVERITIES):
            lanes.append(_render_lane(severity.capitalize(), "", spans[severity], "spans"))
        if evaluation.windows is not None:
            windows = (
                self._render_span(w.start, w.end, w.outcome, f"{w.label}: {w.outcome}")
                for w in evaluation.windows
            )
            lanes.append(_render_lane("Labeled", "", "".join(windows), "spans"))
        if evaluation.day_count and evaluation.incidents:
            lanes.append(self._render_daily_counts())
        shading = f'<g class="shading">{"".join(spans.values())}</g>'
        buckets = ((evaluation.replay.positions - evaluation.start) * self._scale).astype(np.intp)
        for title, values in evaluation.replay.series:
            lanes.append(_render_series(title, values, buckets, shading))
        ticks = "".join(
            f"<small>{tables.format_position(evaluation, position)}</small>"
            for position in np.linspace(evaluation.start, evaluation.end, _TICK_COUNT).tolist()
        )
        return "\n".join([*lanes, f'<div></div><div class="ticks">{ticks}</div>'])

    def _render_incidents(self, severity: str) -> str:
        return "".join(
            self._render_span(i.start, i.end, severity, f"Incident {i.record.number}")
            for i in self._evaluation.incidents
            if i.record.severity == severity
        )

    def _render_daily_counts(self) -> str:
        counts_by_date = self._evaluation.count_by_date()
        max_count = max(sum(counts.values()) for counts in counts_by_date.values())
        bars, margin = [], 0.05 * SECONDS_PER_DAY
        for date, counts in counts_by_date.items():
            start, top = float(np.datetime64(date, "s").astype(np.int64)), float(_HEIGHT)
            for severity, count in reversed(counts.items()):
                top -= (height := _HEIGHT * count / max_count)
                bar = self._render_span(
                    start + margin,
                    start + SECONDS_PER_DAY - margin,
                    severity,
                    f"{date}: {count} {severity}",
                    top=top,
                    height=height,
                )
                bars.append(bar)
        return _render_lane("Incidents per day", f"0 to {max_count:,}", "".join(bars))

    def _render_span(
        self,
        start: float,
        end: float,
        css_class: str,
        tooltip: str,
        *,
        top: float = 0,
        height: float = _HEIGHT,
    ) -> str:
        width = max((end - start) * self._scale, _MIN_SPAN_WIDTH)
        left = ((start + end) / 2 - self._evaluation.start) * self._scale - width / 2
        return (
            f'<rect class="{css_class}" x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" '
            f'height="{height:.1f}"><title>{escape(escape_text(tooltip))}</title></rect>'
        )


def _render_series(
    title: str, values: NDArray[np.float32], buckets: NDArray[np.intp], shading: str
) -> str:
    """Plot the minimum to the maximum of `values` (n,) in each of their `buckets` (n,)."""
    lows, highs = np.full((2, _WIDTH), np.nan)
    np.fmin.at(lows, buckets, values)
    np.fmax.at(highs, buckets, values)
    if not len(indices := np.flatnonzero(~np.isnan(lows))):
        return _render_lane(title, "no values", shading)
    low, high = float(np.nanmin(lows)), float(np.nanmax(highs))
    scale = _HEIGHT / (high - low or 1)
    path = "".join(
        f"M{index} {(high - highs[index]) * scale:.1f}V{(high - lows[index]) * scale:.1f}"
        for index in indices.tolist()
    )
    value_range = f"{format_feature_value(low)} to {format_feature_value(high)}"
    return _render_lane(title, value_range, f'{shading}<path d="{path}"/>')


def _render_lane(title: str, detail: str, shapes: str, css_class: str = "") -> str:
    title = escape(escape_text(title))
    return (
        f'<div>{title}<small>{detail}</small></div><svg class="{css_class}" role="img" '
        f'aria-label="{title}" viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none">'
        f"{shapes}</svg>"
    )


def _render_table(table: tables.TextTable) -> str:
    if not table.rows:
        return ""
    headings = "".join(f"<th>{heading}</th>" for heading in table.headings)
    rows = "\n".join(map(_render_row, table.rows[:MAX_TABLE_ROWS]))
    count = f"{len(table.rows):,}"
    if len(table.rows) > MAX_TABLE_ROWS:
        count = f"the first {MAX_TABLE_ROWS:,} of {count}; --json lists all"
    return (
        f'<section><h2>{table.title} <small>{count}</small></h2><div class="scroll">'
        f'<table class="listing"><thead><tr>{headings}</tr></thead><tbody>\n{rows}</tbody></table>'
        "</div></section>"
    )


def _render_row(cells: Iterable[str]) -> str:
    rendered = (
        f'<td data-value="{cell}">{cell}</td>'
        if cell in _HIGHLIGHTED_VALUES
        else f"<td>{escape(cell)}</td>"
        for cell in cells
    )
    return f"<tr>{''.join(rendered)}</tr>"
