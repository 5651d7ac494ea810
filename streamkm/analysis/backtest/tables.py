"""The text of a backtest's summary and tables, which the terminal and the HTML report share."""

from statistics import median
from typing import NamedTuple

from streamkm.alerting.incident_format import (
    format_deviations,
    format_duration,
    format_example_ids,
    format_time,
)
from streamkm.analysis.backtest.evaluation import Evaluation, TimelineIncident, Window
from streamkm.features.values import escape_text

_OUTCOME_TEXTS = {"detected": "detected", "already_open": "already open", "missed": "missed"}


class TextTable(NamedTuple):
    """A titled table. A cell can have several lines, and has no other control character."""

    title: str
    headings: list[str]
    rows: list[list[str]]


def format_position(evaluation: Evaluation, position: float) -> str:
    """Return a time in UTC or, if the events have no time, an offset."""
    return format_time(position) if evaluation.has_times else f"offset {position:,.0f}"


def describe_input(evaluation: Evaluation) -> str:
    """Return the event count and the period, as one sentence."""
    replay, day_count = evaluation.replay, evaluation.day_count
    rejects = f" and {replay.reject_count:,} rejects" if replay.reject_count else ""
    text = f"{len(replay.offsets):,} events{rejects}"
    if day_count is None:
        return f"{text}. Incidents per day need a time_field whose values advance."
    start, end = format_time(evaluation.start), format_time(evaluation.end)
    return f"{text} over {day_count:,.1f} days, from {start} to {end} UTC."


def list_figures(evaluation: Evaluation) -> list[tuple[str, str, str]]:
    """Return the name, value and detail of each headline figure."""
    figures, day_count = [], evaluation.day_count
    for severity, count in evaluation.count_by_severity().items():
        rate = f"{count / day_count:,.2f} per day" if day_count else ""
        figures.append((f"{severity.capitalize()} incidents", f"{count:,}", rate))
    if evaluation.windows is not None:
        delays, recall = evaluation.delays, evaluation.recall
        detected = f"{len(delays):,} of {len(evaluation.windows):,} windows"
        figures.append(("Recall", "none" if recall is None else f"{recall:.0%}", detected))
        false_count = evaluation.false_incident_count
        rate = f"{false_count / day_count:,.2f} per day" if day_count else ""
        figures.append(("False incidents", f"{false_count:,}", rate))
        if delays:
            longest = f"at most {_format_distance(evaluation, max(delays))}"
            figures.append(("Median delay", _format_distance(evaluation, median(delays)), longest))
    return figures


def build_incident_table(evaluation: Evaluation, *, is_compact: bool) -> TextTable:
    """Return a row for each incident. A compact one has the largest deviation only, and no ids."""
    has_labels = evaluation.windows is not None
    include_ids = not is_compact and any(i.record.example_ids for i in evaluation.incidents)
    headings = ["#", "Opened", "Duration", "Severity", "Deviations"]
    headings += ["Example ids"] * include_ids + ["Label"] * has_labels
    rows = [
        [
            str(incident.record.number),
            format_position(evaluation, incident.start),
            _format_distance(evaluation, incident.end - incident.start),
            incident.record.severity,
            "\n".join(format_deviations(incident.record)[: 1 if is_compact else None]),
            *[format_example_ids(incident.record)] * include_ids,
            *[_describe_label(incident)] * has_labels,
        ]
        for incident in evaluation.incidents
    ]
    return TextTable("Incidents", headings, rows)


def build_window_table(evaluation: Evaluation) -> TextTable:
    """Return a row for each anomalous window. There are none without labels."""
    headings = ["Label", "Start", "Duration", "Outcome", "Incident", "Delay"]
    rows = [_build_window_row(evaluation, window) for window in evaluation.windows or ()]
    return TextTable("Labeled windows", headings, rows)


def _build_window_row(evaluation: Evaluation, window: Window) -> list[str]:
    return [
        escape_text(window.label),
        format_position(evaluation, window.start),
        _format_distance(evaluation, window.end - window.start),
        _OUTCOME_TEXTS[window.outcome],
        str(window.incident or ""),
        "" if window.delay is None else _format_distance(evaluation, window.delay),
    ]


def _describe_label(incident: TimelineIncident) -> str:
    if incident.label is None:
        return "none: false"
    return escape_text(incident.label) + ": false" * bool(incident.is_false)


def _format_distance(evaluation: Evaluation, distance: float) -> str:
    return format_duration(distance) if evaluation.has_times else f"{distance:,.0f} rows"
