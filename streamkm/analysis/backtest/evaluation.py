"""Counts a replay's incidents, and matches them with the labeled windows."""

from collections import Counter
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal, get_args

import numpy as np

from streamkm.alerting.incident_format import build_incident_json, to_datetime
from streamkm.alerting.records import IncidentRecord, Severity
from streamkm.analysis.backtest.labels import NORMAL_CODE, Labels
from streamkm.analysis.backtest.replay import Replay
from streamkm.analysis.backtest.windows import find_windows
from streamkm.errors import InputError

SEVERITIES: tuple[Severity, ...] = get_args(Severity.__value__)
SECONDS_PER_DAY = 86400
_TIME_TOLERANCE = 1e-6  # seconds; a notice rounds its times to microseconds

# "already_open": no incident opened in the window, but an earlier one was open at its start.
type Outcome = Literal["detected", "already_open", "missed"]


@dataclass(kw_only=True)
class TimelineIncident:
    """An incident between the positions `start` and `end`, which are times or offsets.

    Attributes:
        label: The label of the window in which it opened, which can be a benign one.
        is_false: Whether it opened outside every anomalous window; None without labels.
    """

    record: IncidentRecord
    start: float
    end: float
    label: str | None = None
    is_false: bool | None = None


@dataclass(kw_only=True)
class Window:
    """An anomaly between the positions `start` and `end`, inclusive.

    Attributes:
        first_offset: The offset of its first event.
        last_offset: The offset of its last event.
        incident: The number of the first incident that opened in it.
        delay: The distance from `start` to that incident's start, in seconds or in rows.
    """

    label: str
    start: float
    end: float
    first_offset: int
    last_offset: int
    outcome: Outcome = "missed"
    incident: int | None = None
    delay: float | None = None


class Evaluation:
    """The figures of a backtest.

    Args:
        replay: The scored events and their incidents.
        labels: The labels of the file's rows, if any.

    Attributes:
        has_times: Whether positions are epoch seconds. Otherwise they are offsets.
        start: The lowest position of an event.
        end: The highest one.
        incidents: In order of opening.
        windows: The anomalous windows in order of their start, or None without labels.
    """

    def __init__(self, replay: Replay, labels: Labels | None) -> None:
        self.replay, self.has_times = replay, replay.times is not None
        self.start, self.end = float(replay.positions.min()), float(replay.positions.max())
        self.incidents = list(map(self._locate_incident, replay.incidents))
        self.windows = None if labels is None else self._match_windows(labels)

    @property
    def day_count(self) -> float | None:
        """The days from the first event to the last, or None if no time passes."""
        return ((self.end - self.start) / SECONDS_PER_DAY or None) if self.has_times else None

    @property
    def delays(self) -> list[float]:
        """The delay of each detected window."""
        return [window.delay for window in self.windows or () if window.delay is not None]

    @property
    def recall(self) -> float | None:
        """The share of the windows in which an incident opened, or None without windows."""
        return len(self.delays) / len(self.windows) if self.windows else None

    @property
    def false_incident_count(self) -> int:
        """The number of incidents that opened outside every anomalous window."""
        return sum(bool(incident.is_false) for incident in self.incidents)

    def count_by_severity(self) -> dict[str, int]:
        """Return the number of incidents with each final severity, and the "total"."""
        counts = Counter(incident.record.severity for incident in self.incidents)
        return {**{name: counts[name] for name in SEVERITIES}, "total": counts.total()}

    def count_by_date(self) -> dict[str, dict[str, int]]:
        """Return the counts by severity of each UTC date on which an incident opened."""
        counts: dict[str, dict[str, int]] = {}
        for incident in self.incidents if self.has_times else ():
            date = to_datetime(incident.start).date().isoformat()
            counts.setdefault(date, dict.fromkeys(SEVERITIES, 0))[incident.record.severity] += 1
        return dict(sorted(counts.items()))

    def to_json(self) -> dict[str, Any]:
        """Return the output of `backtest --json`, for msgspec's JSON encoder."""
        counts, day_count, delays = self.count_by_severity(), self.day_count, self.delays
        result: dict[str, Any] = {
            "event_count": len(self.replay.offsets),
            "reject_count": self.replay.reject_count,
            **self._build_period(self.start, self.end),
            "day_count": day_count,
            "incident_counts": counts,
            "incidents_per_day": day_count and {s: n / day_count for s, n in counts.items()},
            "incidents_by_date": self.count_by_date(),
        }
        if self.windows is not None:
            delay_name = "delay_seconds" if self.has_times else "delay_rows"
            result |= {
                "recall": self.recall,
                "false_incidents": self.false_incident_count,
                f"median_{delay_name}": median(delays) if delays else None,
                f"max_{delay_name}": max(delays, default=None),
                "windows": [self._build_window_json(window, delay_name) for window in self.windows],
            }
        return result | {"incidents": list(map(self._build_incident_json, self.incidents))}

    def _locate_incident(self, record: IncidentRecord) -> TimelineIncident:
        if self.has_times:
            start, end = record.start_time, record.end_time or self.end
        else:
            end = float(self.replay.offsets[self.replay.closing_indices[record.number]])
            start = end if record.offset is None else float(record.offset)
        return TimelineIncident(record=record, start=start, end=max(start, end))

    def _match_windows(self, labels: Labels) -> list[Window]:
        """Return the anomalous windows, and set the `label` and `is_false` of each incident."""
        replay, positions = self.replay, self.replay.positions
        if replay.offsets[-1] >= len(labels.codes):
            raise InputError("The file grew after its labels were read. Backtest a copy of it.")
        codes = labels.codes[replay.offsets]
        incidents = sorted(self.incidents, key=lambda incident: incident.start)
        starts = np.array([incident.start for incident in incidents])
        latest_ends = np.maximum.accumulate([-np.inf, *(incident.end for incident in incidents)])
        for incident in incidents:
            incident.is_false = True
        windows = []
        for code, first, last in find_windows(
            codes, codes != NORMAL_CODE, positions, replay.id_hashes
        ):
            window = Window(
                label=labels.names[code],
                start=float(positions[first]),
                end=float(positions[last]),
                first_offset=int(replay.offsets[first]),
                last_offset=int(replay.offsets[last]),
            )
            low = starts.searchsorted(window.start - _TIME_TOLERANCE)
            opened = incidents[low : starts.searchsorted(window.end + _TIME_TOLERANCE)]
            for incident in opened:
                if incident.is_false:
                    incident.label, incident.is_false = window.label, not labels.is_anomalous[code]
            if opened:
                window.outcome, window.incident = "detected", opened[0].record.number
                window.delay = round(max(opened[0].start - window.start, 0.0), 6)
            elif latest_ends[low] >= window.start:
                window.outcome = "already_open"
            if labels.is_anomalous[code]:
                windows.append(window)
        return windows

    def _build_period(self, start: float, end: float) -> dict[str, Any]:
        positions = {"start_time": start, "end_time": end}
        return {name: to_datetime(p) if self.has_times else None for name, p in positions.items()}

    def _build_window_json(self, window: Window, delay_name: str) -> dict[str, Any]:
        return {
            "label": window.label,
            **self._build_period(window.start, window.end),
            "first_offset": window.first_offset,
            "last_offset": window.last_offset,
            "outcome": window.outcome,
            "incident": window.incident,
            delay_name: window.delay,
        }

    def _build_incident_json(self, incident: TimelineIncident) -> dict[str, Any]:
        fields = build_incident_json(incident.record)
        del fields["key"], fields["decision"]  # they refer to a stored model
        fields |= self._build_period(incident.start, incident.end)
        if self.windows is not None:
            fields |= {"label": incident.label, "is_false": incident.is_false}
        return fields
