"""Groups evidence into incidents, so that one deviation pages once.

The leader stores the tracker in the snapshot, together with the offsets of the evidence. An
incident therefore covers the whole group, and a crash counts no event twice.

Times are on the tracker's clock: event time, or the event count for a file without times.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from streamkm.alerting.cusum import convert_state
from streamkm.alerting.evidence import Records, find_runs, get_column
from streamkm.alerting.outliers import TOP_FEATURE_COUNT, to_feature_values
from streamkm.alerting.records import CloseReason, Decision, Deviation, IncidentRecord, NoticeState
from streamkm.alerting.stored_incidents import Format1Incident
from streamkm.config.model_settings import MAX_COLUMNS
from streamkm.errors import InputError
from streamkm.features.changes import FeatureChange
from streamkm.features.schema import Schema
from streamkm.model.arrays import Array
from streamkm.model.notice import Notice
from streamkm.model.scorer import Scorer

MAX_EXAMPLE_IDS = 5
MAX_CLOSED_COUNT = 50
_MAX_EXAMPLE_ROWS, _MAX_CLOSED_VALUES = 4, 2048  # bound the snapshot's size
_MIN_COSINE_SIMILARITY = 0.5  # between the directions of two outliers of one incident
_MIN_FEATURE_SHARE = 0.1  # of the top feature's squared deviation, for a feature to be listed
# Evidence in many directions must not page once for each.
_MAX_OPEN_FROM_MODEL, _MAX_OPEN_FROM_BASELINES = 3, 16
_ONSET_FRACTION = 0.5  # of a timeout; features that start to deviate within it share an incident
_ACCEPTED_STRENGTH_FACTOR = 2  # a repeat of an accepted deviation may be this much stronger
_REMOVED_COLUMN = MAX_COLUMNS  # no evidence has it
_DAY_SECONDS = 86400.0
# A deviation from a baseline that lasts this long is drift, unless it may be the first weekend.
_DRIFT_SECONDS, _WEEK_SECONDS = _DAY_SECONDS / 2, 7 * _DAY_SECONDS


class IncidentSettings(msgspec.Struct, frozen=True):
    """The leader's `outliers` settings. Followers read them from the snapshot."""

    incident_events: int = 10
    incident_gap: float = 60.0
    alert_score: float | None = None


class TimedNotice(NamedTuple):
    """A notice, with the time of its change in epoch seconds."""

    notice: Notice
    time: float


class NoticeContext(NamedTuple):
    """What notices need.

    Attributes:
        position: The model's event count.
        wall_time: The present in epoch seconds. It is the time of a notice if events have none.
    """

    position: int
    wall_time: float


class Incident(msgspec.Struct, kw_only=True):
    """An incident's record, and what is needed to continue it.

    Attributes:
        record: What users see.
        start_time: The time of its first evidence.
        last_time: The time of its last evidence.
        timeout: The timeout of the evidence that opened it.
        expiry_times: For each of its channels, the time at which it ends without more evidence.
        direction: The direction of the opening event. Empty for a baseline's deviation.
        example_rows: A few of its events, in the model's units.
        has_outliers: False if its evidence is only high scores or deviations from baselines.
        is_drift: Whether it has been reported as drift.
        peak_strength: The largest strength of its evidence.
    """

    record: IncidentRecord
    start_time: float
    last_time: float
    timeout: float
    expiry_times: dict[int, float] = {}
    direction: list[float] = []
    example_rows: list[list[float]] = []
    has_outliers: bool = False
    is_drift: bool = False
    peak_strength: float = 0.0

    @property
    def expiry_time(self) -> float:
        """The time at which its last channel ends."""
        return max(self.expiry_times.values())

    def covers_time(self, channel: int, time: float) -> bool:
        """Return whether `channel` was deviating in this incident at `time`."""
        return self.start_time - self.timeout <= time <= self.expiry_times.get(channel, -math.inf)

    def add_run(self, run: Records) -> None:
        """Add consecutive records of one channel."""
        record, channel = self.record, int(run["channel"][0])
        record.count += int(run["count"].sum())
        if len(record.example_ids) < MAX_EXAMPLE_IDS:
            new_ids = (text.decode() for text in dict.fromkeys(run["id"].tolist()) if text)
            record.example_ids = list(dict.fromkeys([*record.example_ids, *new_ids]))
            del record.example_ids[MAX_EXAMPLE_IDS:]
        self.start_time = min(self.start_time, float(run["time"].min()))
        end_times = run["time"] + run["duration"]
        self.last_time = max(self.last_time, float(end_times.max()))
        expiry_time = float((end_times + run["timeout"]).max())
        self.expiry_times[channel] = max(self.expiry_times.get(channel, -math.inf), expiry_time)
        self.example_rows[_MAX_EXAMPLE_ROWS - 1 :] = [run["values"][len(run) // 2].tolist()]
        self.has_outliers |= bool(run["is_outlier"].any())
        self.peak_strength = max(self.peak_strength, float(run["strength"].max()))


class IncidentTracker(msgspec.Struct):
    """Opens, escalates and closes incidents. The field names are part of the snapshot format.

    Attributes:
        incidents: The open incidents and the latest closed ones, by ascending number.
        model_id: The prefix of their keys.
        settings: The leader's settings.
        opened_count: The number of the last incident.
        event_count: The events that have been checked for evidence.
        first_time: The time of the first batch, or None.
        time: The latest time that a partition has reached, or None.
        wall_time: When it did so, on live input.
        has_times: False if the clock is the event count.
        cusum_state: The state of `cusum.select_incident_records`.
        pending_records: The evidence that waits for slower partitions.
        quiet_counts: The events of each partition since its last evidence.
    """

    incidents: list[Incident] = []
    model_id: str = ""
    settings: IncidentSettings = IncidentSettings()
    opened_count: int = msgspec.field(default=0, name="opened")
    event_count: int = msgspec.field(default=0, name="seen")
    first_time: float | None = None
    time: float | None = None
    wall_time: float | None = None
    has_times: bool = True
    cusum_state: bytearray = msgspec.field(default_factory=bytearray)
    pending_records: bytes = b""
    quiet_counts: dict[int, int] = {}
    format_1_incidents: list[Format1Incident] = msgspec.field(default_factory=list, name="tracked")

    def attach_to_model(self, model_id: str) -> None:
        """Set the prefix of the keys, and migrate the open incidents of an older snapshot."""
        self.model_id = model_id
        for stored in filter(Format1Incident.is_open, self.format_1_incidents):
            self.time, timeout = stored.active, self.settings.incident_gap
            incident = Incident(
                record=stored.build_record(self._format_key(stored.number)),
                start_time=stored.began,
                last_time=stored.active,
                timeout=timeout,
                expiry_times={stored.channel: stored.active + timeout},
                example_rows=[stored.burst.row],
                has_outliers=True,
            )
            self.incidents.append(incident)
        self.format_1_incidents = []

    def convert_columns(self, change: FeatureChange) -> None:
        """Carry the incidents over to other features. Pending evidence is dropped."""
        self.cusum_state = convert_state(self.cusum_state, change.sources)
        self.pending_records = b""
        new_columns = {old: new for new, old in enumerate(change.sources.tolist())}
        for incident in self.incidents:
            if incident.example_rows:
                incident.example_rows = change.convert_rows(
                    np.array(incident.example_rows)
                ).tolist()
            incident.direction = []
            expiry_times, incident.expiry_times = incident.expiry_times, {}
            for channel, time in expiry_times.items():
                column = get_column(channel)
                shift = 2 * (new_columns.get(column, _REMOVED_COLUMN) - column)
                incident.expiry_times[channel + shift] = time

    @property
    def open_incidents(self) -> list[Incident]:
        """The incidents that have not closed."""
        return [incident for incident in self.incidents if incident.record.state == "open"]

    def list_incidents(self) -> list[IncidentRecord]:
        """Return the open incidents and the latest closed ones, by ascending number."""
        return [incident.record for incident in self.incidents]

    def add_records(
        self, records: Records, schema: Schema, context: NoticeContext
    ) -> list[TimedNotice]:
        """Add evidence that is strong enough for an incident, in time order. Return the notices."""
        if schema.baseline_columns:
            records = records[~self._find_accepted(records)]
        order, is_start = find_runs(records)
        runs = np.split(order, np.flatnonzero(is_start)[1:]) if len(records) else []
        notices = []
        for indices in sorted(runs, key=lambda indices: indices[0]):
            run = records[indices]
            notices += self.close_expired(float(run["time"][0]), math.inf, context)
            notices += self._add_run(run, schema, context)
        return notices

    def _add_run(self, run: Records, schema: Schema, context: NoticeContext) -> list[TimedNotice]:
        first = run[0]
        incident = self._find_incident(run, has_baselines=bool(schema.baseline_columns))
        state: NoticeState | None = None
        if incident is None:
            incident, state = self._open_incident(first, schema, context), "opened"
        record = incident.record
        if record.state == "closed":  # a slow partition reports an incident that is already known
            record.count += int(run["count"].sum())
            return []
        if first["is_critical"] and record.severity != "critical":
            record.severity, state = "critical", state or "escalated"
        if state or (schema.baseline_columns and first["channel"] not in incident.expiry_times):
            deviations = _describe_deviations(first, schema)
            names = {deviation.feature for deviation in deviations}
            others = [each for each in record.deviations if each.feature not in names]
            ranked = deviations + others if state else others + deviations
            record.deviations = ranked[:TOP_FEATURE_COUNT]
        incident.add_run(run[:1])
        record.count = max(record.count, 1)
        notices = (
            [self._build_notice(record, state, float(first["time"]), context)] if state else []
        )
        if len(run) > 1:  # after the notice, which must not depend on later events
            incident.add_run(run[1:])
        if schema.baseline_columns and self._is_new_drift(incident):
            incident.is_drift = True
            notice = record.build_drift_notice(position=context.position)
            notices.append(TimedNotice(notice, incident.start_time + _DRIFT_SECONDS))
        return notices

    def _is_new_drift(self, incident: Incident) -> bool:
        has_weekly_cycle = incident.start_time >= (self.first_time or 0) + _WEEK_SECONDS
        has_lasted = incident.last_time >= incident.start_time + _DRIFT_SECONDS
        return (
            has_weekly_cycle and has_lasted and not (incident.is_drift or incident.record.decision)
        )

    def _find_incident(self, run: Records, *, has_baselines: bool) -> Incident | None:
        """Return the incident that `run` belongs to, or None if it opens one."""
        first, end_time = run[0], float(run["time"][-1])
        channel, time = int(first["channel"]), float(first["time"])
        for incident in reversed(self.incidents):
            if incident.covers_time(channel, time) and (
                incident.record.state == "open" or end_time <= incident.expiry_time
            ):
                return incident
        candidates = [i for i in self.open_incidents if time >= i.start_time - i.timeout]
        if has_baselines:
            max_open = _MAX_OPEN_FROM_BASELINES
            margins = [_ONSET_FRACTION * i.timeout - abs(time - i.start_time) for i in candidates]
        else:
            max_open = _MAX_OPEN_FROM_MODEL
            margins = [
                np.dot(i.direction or 0, first["direction"]).sum() - _MIN_COSINE_SIMILARITY
                for i in candidates
            ]
        if candidates and (max(margins) >= 0 or len(candidates) >= max_open):
            return candidates[int(np.argmax(margins))]
        return None

    def _open_incident(self, first: np.void, schema: Schema, context: NoticeContext) -> Incident:
        self.opened_count += 1
        time = float(first["time"])
        record = IncidentRecord(
            key=self._format_key(self.opened_count),
            number=self.opened_count,
            start_time=self._to_epoch_seconds(time, context),
            partition=int(first["partition"]),
            offset=int(first["offset"]),
            row=int(first["row"]),
        )
        incident = Incident(
            record=record,
            start_time=time,
            last_time=time,
            timeout=float(first["timeout"]),
            direction=[] if schema.baseline_columns else first["direction"].tolist(),
        )
        self.incidents.append(incident)
        return incident

    def close_expired(
        self, earliest: float, latest: float, context: NoticeContext
    ) -> list[TimedNotice]:
        """Close the incidents that ended before `earliest`, or that start after `latest`.

        The second kind is left by a wrong time, and by a file whose times run backward.
        """
        return [
            self._close_incident(incident, "quiet", incident.expiry_time, context)
            for incident in sorted(self.open_incidents, key=lambda each: each.expiry_time)
            if incident.expiry_time < earliest or incident.start_time - _DAY_SECONDS > latest
        ]

    def close_all(self, reason: CloseReason, context: NoticeContext) -> list[TimedNotice]:
        """Close every incident, at the end of a finite input or of the model."""
        notices = [self._close_incident(i, reason, None, context) for i in self.open_incidents]
        for incident in self.incidents:  # the next input can have the same times
            incident.expiry_times = dict.fromkeys(incident.expiry_times, -math.inf)
        return notices

    def close_adopted(self, scorer: Scorer, context: NoticeContext) -> list[TimedNotice]:
        """Close the incidents whose outliers have become normal for `scorer`."""
        notices = []
        for incident in (each for each in self.open_incidents if each.has_outliers):
            result = scorer.assign_rows(np.array(incident.example_rows))
            if not (result.outlier | scorer.is_provisional[result.cluster]).any():
                notice, time = self._close_incident(incident, "adopted", None, context)
                clusters = (int(result.cluster[-1]),)
                notices.append(
                    TimedNotice(msgspec.structs.replace(notice, clusters=clusters), time)
                )
        return notices

    def apply_decision(
        self, key: str, decision: Decision, context: NoticeContext
    ) -> tuple[Incident, list[TimedNotice]]:
        """Accept or reject the incident with this `key` or number. Return it, and the notices.

        Raises:
            InputError: `list_incidents` has no such incident.
        """
        for incident in self.incidents:
            record = incident.record
            if key in (record.key, str(record.number)):
                record.decision = decision
                if decision == "accepted" and record.state == "open":
                    return incident, [self._close_incident(incident, "accepted", None, context)]
                return incident, []
        raise InputError(f"There is no incident {key!r}. `streamkm incidents list` shows the keys.")

    def find_rejected(self, times: Array, columns: tuple[int, ...]) -> Array:
        """Return (n, b) whether a deviation of `columns` at `times` (n,) must not be learned.

        That holds while a rejected incident is open, and later at the same time of day.
        """
        is_rejected = np.zeros((len(times), len(columns)), bool)
        for incident in self.incidents:
            if incident.record.decision == "rejected":
                start = incident.start_time - incident.timeout
                duration = incident.last_time + incident.timeout - start
                is_covered = (times - start) % _DAY_SECONDS <= duration
                is_covered |= incident.record.state == "open"
                has_column = np.isin(columns, list(map(get_column, incident.expiry_times)))
                is_rejected |= is_covered[:, None] & has_column
        return is_rejected

    def _find_accepted(self, records: Records) -> Array:
        """Return whether each record is no stronger than an accepted deviation of its channel."""
        is_accepted = np.zeros(len(records), bool)
        for incident in self.incidents:
            if incident.record.decision == "accepted":
                is_accepted |= np.isin(records["channel"], list(incident.expiry_times)) & (
                    records["strength"] <= _ACCEPTED_STRENGTH_FACTOR * incident.peak_strength
                )
        return is_accepted

    def _close_incident(
        self, incident: Incident, reason: CloseReason, time: float | None, context: NoticeContext
    ) -> TimedNotice:
        """Close `incident` at `time`, or at the latest time if that is None."""
        record, incident.direction = incident.record, []
        record.state, record.reason = "closed", reason
        record.end_time = self._to_epoch_seconds(incident.last_time, context)
        if time is None:
            time = max(incident.last_time, self.time or -math.inf)
        self._trim_history()
        return self._build_notice(record, "closed", time, context)

    def _trim_history(self) -> None:
        """Forget the oldest closed incidents. Those with a decision are the last to go."""
        closed = [each for each in reversed(self.incidents) if each.record.state == "closed"]
        value_count = 0
        for incident in closed[1:]:
            value_count += sum(map(len, incident.example_rows))
            if value_count > _MAX_CLOSED_VALUES:
                incident.example_rows = []
        closed[1:] = sorted(closed[1:], key=lambda each: each.record.decision is None)
        forgotten_numbers = {each.record.number for each in closed[MAX_CLOSED_COUNT:]}
        self.incidents = [i for i in self.incidents if i.record.number not in forgotten_numbers]

    def _format_key(self, number: int) -> str:
        return f"{self.model_id}/incident/{number}"

    def _to_epoch_seconds(self, time: float, context: NoticeContext) -> float:
        return time if self.has_times else context.wall_time

    def _build_notice(
        self, record: IncidentRecord, state: NoticeState, time: float, context: NoticeContext
    ) -> TimedNotice:
        time = self._to_epoch_seconds(time, context)
        return TimedNotice(record.build_notice(state, position=context.position, time=time), time)


def _describe_deviations(record: np.void, schema: Schema) -> list[Deviation]:
    """Return the features in which one record deviates, the largest first."""
    if schema.baseline_columns:
        indices = [schema.groups[get_column(int(record["channel"]))]]
    else:
        shares = np.bincount(schema.groups, np.square(record["direction"]))
        ranked = np.argsort(-shares, kind="stable")[:TOP_FEATURE_COUNT].tolist()
        indices = [index for index in ranked if shares[index] >= _MIN_FEATURE_SHARE * shares.max()]
    values, baselines = to_feature_values(np.array([record["values"], record["baselines"]]), schema)
    return [
        Deviation(feature.name, None, None)
        if (feature := schema.features[index]).kind == "vector"
        else Deviation(feature.name, values[index], baselines[index])
        for index in indices
    ]
