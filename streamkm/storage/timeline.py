"""The snapshot sections that hold the history of the live page and the report.

The timeline is large, and is stored with the sample. The journal is small, and is in every
snapshot, so a notice is always either in the outbox or in the journal.
"""

import msgspec

from streamkm.storage.snapshot import decode_section
lazy from streamkm.model.stats import ModelStats

SECTION, JOURNAL_SECTION = "timeline", "journal"


class MetricSample(msgspec.Struct, frozen=True):
    """The model's inertia and drift scores at one time."""

    time: float  # epoch seconds on the worker's clock
    event_count: int = msgspec.field(name="events")
    inertia: float
    drift: dict[str, float]
    event_time: float | None = None  # of the latest events, if they have one

    @classmethod
    def from_stats(
        cls, stats: ModelStats, time: float, event_time: float | None = None
    ) -> MetricSample:
        """Return the sample of `stats` at `time` and `event_time`, in epoch seconds."""
        return cls(time, stats.events, float(stats.inertia), dict(stats.drift), event_time)


class TimelineAlert(msgspec.Struct, frozen=True):
    """One line about an outlier, an incident or a notice. The message holds no event's values."""

    time: float  # the event time, if there is one
    kind: str
    message: str
    id: str | None = None  # the event's id
    # Each cluster that the message mentions, with its generation at that time.
    segments: tuple[tuple[int, int], ...] = ()

    def remove_id(self) -> TimelineAlert:
        """Return a copy without the event's id."""
        return msgspec.structs.replace(self, id=None)


class SegmentSample(msgspec.Struct, frozen=True, array_like=True):
    """The sizes and centers of m segments at one time."""

    event_count: int
    event_time: float | None
    weight_sum: float  # the number of entities, or of recent events
    # (m, 3 + c) little-endian float32: the cluster, its generation and its share, and then its
    # center in original units, in the c columns of `SegmentTrends.column_names`.
    table: bytes


class SegmentTrends(msgspec.Struct, frozen=True):
    """Samples of the segments over the model's life, by ascending event count."""

    column_names: tuple[str, ...] = ()
    samples: tuple[SegmentSample, ...] = ()


class Timeline(msgspec.Struct, frozen=True):
    """Metric samples, alerts and segment trends, oldest first."""

    samples: tuple[MetricSample, ...] = msgspec.field(default=(), name="moments")
    alerts: tuple[TimelineAlert, ...] = ()
    trends: SegmentTrends = SegmentTrends()

    def remove_ids(self) -> Timeline:
        """Return a copy whose alerts have no event ids."""
        alerts = tuple(alert.remove_id() for alert in self.alerts)
        return msgspec.structs.replace(self, alerts=alerts)

    def to_bytes(self) -> bytes:
        """Return the snapshot section. It omits event ids, because an export can contain it."""
        return msgspec.msgpack.encode(self.remove_ids())

    @classmethod
    def from_bytes(cls, section: bytes | None) -> Timeline:
        """Invert `to_bytes`. An absent `section` gives an empty timeline."""
        return decode_section(SECTION, section, cls) if section else cls()


class Journal(msgspec.Struct, frozen=True):
    """The latest alerts with their event ids, and the latest event time. No export contains it."""

    alerts: tuple[TimelineAlert, ...] = ()
    event_time: float | None = None

    def to_bytes(self) -> bytes:
        """Return the snapshot section."""
        return msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, section: bytes) -> Journal:
        """Invert `to_bytes`, or raise SnapshotError."""
        return decode_section(JOURNAL_SECTION, section, cls)
