"""An incident as users see it: in notices, in `streamkm incidents list` and on the page."""

from typing import Literal

import msgspec

from streamkm.model.notice import Notice

type Severity = Literal["warning", "critical"]
type Decision = Literal["accepted", "rejected"]
type NoticeState = Literal["opened", "escalated", "closed"]
type CloseReason = Literal["quiet", "adopted", "accepted", "end_of_input", "model_replaced"]

_CLOSE_DESCRIPTIONS: dict[CloseReason, str] = {
    "quiet": "The events are back at their baseline",
    "adopted": "The deviation has lasted or recurred, and has been learned",
    "accepted": "It has been accepted as normal",
    "end_of_input": "The input has ended",
    "model_replaced": "The model has been reset or replaced",
}


class Deviation(msgspec.Struct, frozen=True):
    """A feature's value and its usual value, in the user's units. A category has its label."""

    feature: str
    value: float | str | None
    baseline: float | str | None


class IncidentRecord(msgspec.Struct, kw_only=True):
    """One incident. The field names are part of the snapshot format.

    Attributes:
        key: `<model id>/incident/<number>`.
        number: Counts the model's incidents from 1.
        state: Whether its events continue.
        severity: It can rise while the incident is open, and never falls.
        start_time: The time of the event that opened it, in epoch seconds.
        end_time: The time of its last event; None while it is open.
        count: The number of its events.
        deviations: Up to three features, the most deviating first.
        example_ids: Up to five distinct ids, as JSON text.
        partition: The input partition of the event that opened it; None if that is unknown.
        offset: The offset of that event.
        row: Its index in its message.
        decision: What a person has decided, if anything.
        reason: Why it closed.
    """

    key: str
    number: int
    state: Literal["open", "closed"] = "open"
    severity: Severity = "warning"
    start_time: float
    end_time: float | None = None
    count: int = 0
    deviations: list[Deviation] = []
    example_ids: list[str] = []
    partition: int | None = None
    offset: int | None = None
    row: int | None = None
    decision: Decision | None = None
    reason: CloseReason | None = None

    def build_notice(self, state: NoticeState, *, position: int, time: float) -> Notice:
        """Return the notice of a change at `time`, in epoch seconds, and the count `position`."""
        features = tuple(deviation.feature for deviation in self.deviations)
        detail = _CLOSE_DESCRIPTIONS[self.reason] if self.reason else f"Severity: {self.severity}"
        return Notice(
            kind="incident",
            position=position,
            message=f"Incident {self.number} {state}: {self.count:,} similar "
            f"event{'s' * (self.count != 1)}, unusual in {', '.join(features)}. {detail}.",
            features=features,
            details={
                "incident": self.number,
                "state": state,
                "severity": self.severity,
                "count": self.count,
                "began": self.start_time,
                "seconds": abs(time - self.start_time),
                "deviations": msgspec.to_builtins(self.deviations),
                "example_ids": list(self.example_ids),
                "partition": self.partition,
                "offset": self.offset,
                "row": self.row,
                "decision": self.decision,
                **({"reason": self.reason, "ended": self.end_time} if self.reason else {}),
            },
        )

    def build_drift_notice(self, *, position: int) -> Notice:
        """Return the notice that this deviation from a baseline is becoming the new baseline."""
        features = tuple(deviation.feature for deviation in self.deviations)
        return Notice(
            kind="drift",
            position=position,
            message=f"The level of {', '.join(features)} has changed: incident {self.number} has "
            "lasted 12 hours. Its baseline will follow, unless the incident is rejected.",
            signal="centre",
            features=features,
            details={
                "scores": {},
                "incident": self.number,
                "deviations": msgspec.to_builtins(self.deviations),
            },
        )
