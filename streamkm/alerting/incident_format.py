"""Converts incident records to text and JSON, and reads them back from their notices."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from streamkm.alerting.records import (
    CloseReason,
    Decision,
    Deviation,
    IncidentRecord,
    NoticeState,
    Severity,
)
from streamkm.features.values import escape_text

# An event time can be outside the range of `datetime`.
_MIN_TIMESTAMP = datetime(1, 1, 2, tzinfo=UTC).timestamp()
_MAX_TIMESTAMP = datetime(9999, 12, 31, tzinfo=UTC).timestamp()
_MIN_GROUPED_NUMBER, _MAX_GROUPED_NUMBER = 1e3, 1e12  # these are shown as whole numbers


class IncidentNotice(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of an incident notice's JSON that describe the incident."""

    key: str
    incident: int
    state: NoticeState
    time: datetime
    position: int
    began: datetime
    count: int
    example_ids: list[msgspec.Raw]
    # The pending notices of an older snapshot lack these.
    severity: Severity = "warning"
    ended: datetime | None = None
    deviations: list[Deviation] = []
    partition: int | None = None
    offset: int | None = None
    row: int | None = None
    decision: Decision | None = None
    reason: CloseReason | None = None

    @classmethod
    def from_json(cls, body: bytes) -> IncidentNotice:
        """Decode a notice as it is written to the alerts output."""
        return msgspec.json.decode(body, type=cls)

    def to_record(self) -> IncidentRecord:
        """Return the incident as it was when the notice was raised."""
        is_closed = self.state == "closed"
        return IncidentRecord(
            key=self.key,
            number=self.incident,
            state="closed" if is_closed else "open",
            severity=self.severity,
            start_time=self.began.timestamp(),
            end_time=(self.ended or self.time).timestamp() if is_closed else None,
            count=self.count,
            deviations=self.deviations,
            example_ids=[bytes(text).decode() for text in self.example_ids],
            partition=self.partition,
            offset=self.offset,
            row=self.row,
            decision=self.decision,
            reason=self.reason,
        )


def to_datetime(epoch_seconds: float) -> datetime:
    """Return the UTC time, clipped to the years 1 to 9999."""
    return datetime.fromtimestamp(min(max(epoch_seconds, _MIN_TIMESTAMP), _MAX_TIMESTAMP), UTC)


def build_incident_json(record: IncidentRecord) -> dict[str, Any]:
    """Return `record` for msgspec's JSON encoder, with ISO 8601 times and the ids as sent."""
    return msgspec.structs.asdict(record) | {
        "start_time": to_datetime(record.start_time),
        "end_time": None if record.end_time is None else to_datetime(record.end_time),
        "example_ids": [msgspec.Raw(text) for text in record.example_ids],
    }


def format_time(epoch_seconds: float) -> str:
    """Return the UTC time to the second, such as "2026-03-02 14:05:00"."""
    return to_datetime(epoch_seconds).replace(tzinfo=None).isoformat(" ", "seconds")


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest unit of which there are at least two, such as "5.5h"."""
    for unit, unit_seconds in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= 2 * unit_seconds:
            return f"{round(seconds / unit_seconds, 1):g}{unit}"
    return f"{round(seconds, 1):g}s"


def format_deviations(record: IncidentRecord) -> list[str]:
    """Return one line for each deviation, such as "latency 412 (baseline 80.5)"."""
    return [
        f"{escape_text(deviation.feature)} {format_feature_value(deviation.value)} "
        f"(baseline {format_feature_value(deviation.baseline)})"
        for deviation in record.deviations
    ]


def format_example_ids(record: IncidentRecord) -> str:
    """Return the ids as JSON texts with commas, truncated and with control characters escaped."""
    return ", ".join(map(escape_text, record.example_ids))


def format_feature_value(value: float | str | None) -> str:
    """Return a number with three or more significant digits, a category's label, or "missing"."""
    if value is None or isinstance(value, str):
        return "missing" if value is None else escape_text(value)
    is_grouped = _MIN_GROUPED_NUMBER <= abs(value) < _MAX_GROUPED_NUMBER
    return f"{value:,.0f}" if is_grouped else f"{value:.4g}"
