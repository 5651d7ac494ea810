"""The unusual events of a range of the input, as a worker reports them to the leader.

Evidence is a structured array with one record for each unusual event. A *channel* is one direction
of one feature column: `2 * column` for a value above its baseline, and `2 * column + 1` below it.
A deviation on top of a lasting one has `SUPERIMPOSED` added, and so belongs to another incident.
"""

import functools
from collections.abc import Collection
from compression import zstd
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamkm.errors import SnapshotError

type Records = NDArray[np.void]  # of `get_record_dtype`

SUPERIMPOSED = 1 << 20
MAX_ID_BYTES = 128  # a longer id is not listed as an example
_MIN_THINNED_COUNT = 32  # even the widest records keep the start of a burst


def get_column(channel: int) -> int:
    """Return the feature column of a channel."""
    return channel % SUPERIMPOSED // 2


@functools.cache
def get_record_dtype(width: int) -> np.dtype[np.void]:
    """Return the stored format of a record with `width` feature columns."""
    return np.dtype(
        [
            ("time", "<f8"),  # epoch seconds, or NaN
            ("timeout", "<f8"),  # the seconds without further evidence that end its deviation
            ("duration", "<f8"),  # the seconds until the last event that the record stands for
            ("position", "<i8"),  # the events of the range up to and including this one
            ("partition", "<i8"),
            ("offset", "<i8"),
            ("row", "<i8"),
            ("channel", "<i8"),  # the one that deviates most
            ("count", "<i8"),  # the events that the record stands for
            ("weight", "<f8"),  # their number in outliers
            ("strength", "<f8"),  # the score, or the absolute strength against a baseline
            ("is_outlier", "?"),  # or in a provisional cluster
            ("is_far", "?"),  # far beyond the threshold of its cluster
            ("is_critical", "?"),
            ("id", f"S{MAX_ID_BYTES}"),  # JSON text
            ("values", "<f8", (width,)),  # in the model's units
            ("baselines", "<f8", (width,)),
            ("direction", "<f4", (width,)),  # a unit vector from the baselines to the values
        ]
    )


class Evidence(NamedTuple):
    """The evidence among consecutive events of one partition.

    Attributes:
        event_count: The number of all events, unusual or not.
        latest_time: The event time at their end, in epoch seconds; None if they have no times.
        records: The unusual events in order, or None if there are none.
    """

    event_count: int
    latest_time: float | None = None
    records: Records | None = None

    @classmethod
    def merge(cls, parts: Collection[Evidence], max_bytes: int) -> Evidence:
        """Join consecutive `parts`, and thin the records to about `max_bytes`."""
        event_count, latest_time, arrays = 0, None, []
        for part in parts:
            if part.records is not None:
                arrays.append(part.records.copy())
                arrays[-1]["position"] += event_count
            event_count += part.event_count
            latest_time = latest_time if part.latest_time is None else part.latest_time
        records = thin_records(np.concatenate(arrays), max_bytes) if arrays else None
        return cls(event_count, latest_time, records)

    def skip_events(self, count: int) -> Evidence:
        """Return the evidence after the first `count` events."""
        records = self.records
        if records is not None:
            records = records[records["position"] > count]
            records["position"] -= count
        has_records = records is not None and len(records)
        return Evidence(
            self.event_count - count, self.latest_time, records if has_records else None
        )

    def to_bytes(self) -> bytes:
        """Return the encoding that `from_bytes` reads."""
        records = self.records
        width = 0 if records is None else records["values"].shape[1]
        data = b"" if records is None else zstd.compress(records.tobytes(), 1)
        return msgspec.msgpack.encode((self.event_count, self.latest_time, width, data))

    @classmethod
    def from_bytes(cls, encoded: bytes) -> Evidence:
        """Invert `to_bytes`. Raises ValueError or SnapshotError for any other input."""
        fields = msgspec.msgpack.decode(encoded, type=tuple[int, float | None, int, bytes])
        event_count, latest_time, width, data = fields
        if not data:
            return cls(event_count, latest_time)
        try:
            records = np.frombuffer(zstd.decompress(data), get_record_dtype(width))
        except zstd.ZstdError as error:
            raise SnapshotError(f"Corrupt incident evidence: {error}") from None
        return cls(event_count, latest_time, records)


def find_runs(records: Records) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Group records into runs: those of one channel without a timeout between them.

    A run's first critical record starts another run, so that it is processed at its own time.

    Returns:
        The indices that sort `records` by channel, and whether each of those starts a run.
    """
    order = np.argsort(records["channel"], kind="stable")
    channels, times = records["channel"][order], records["time"][order]
    max_gaps = records["duration"] + records["timeout"]
    is_start = np.ones(len(order), bool)
    is_start[1:] = (np.diff(channels) != 0) | (abs(np.diff(times)) > max_gaps[order[:-1]])
    critical_indices = np.flatnonzero(records["is_critical"][order])
    _, first_indices = np.unique(np.cumsum(is_start)[critical_indices], return_index=True)
    is_start[critical_indices[first_indices]] = True
    return order, is_start


def thin_records(records: Records, max_bytes: int) -> Records:
    """Return about `max_bytes` of `records`, in order, with the same total counts and weights.

    The first and the last record of each run remain, unless the runs alone exceed the limit. Half
    of the capacity goes to the records that follow the starts of runs, which open incidents.
    """
    capacity = max(max_bytes // records.itemsize, _MIN_THINNED_COUNT)
    if len(records) <= capacity:
        return records
    order, is_start = find_runs(records)
    indices = np.arange(len(order))
    ranks = indices - np.maximum.accumulate(indices * is_start)
    is_kept = is_start | np.roll(is_start, -1)
    if is_kept.sum() > capacity:  # the longest runs remain
        run_numbers = np.cumsum(is_start) - 1
        longest_runs = np.argsort(-np.bincount(run_numbers), kind="stable")[: capacity // 2]
        is_kept &= np.isin(run_numbers, longest_runs)
        is_counted = np.isin(run_numbers, longest_runs)
    else:
        is_counted = np.ones(len(order), bool)
        is_kept[np.argsort(ranks, kind="stable")[: capacity // 2]] = True
        is_kept[:: 2 * len(order) // capacity + 1] = True
    kept = records[order[is_kept]]
    for name in ("count", "weight"):
        totals: Any = np.cumsum(records[name][order] * is_counted)[is_kept]
        kept[name] = np.diff(totals, prepend=0)
    end_times = np.where(is_counted, (records["time"] + records["duration"])[order], -np.inf)
    kept["duration"] = np.fmax(
        np.maximum.reduceat(end_times, np.flatnonzero(is_kept)) - kept["time"], 0
    )
    return kept[np.argsort(order[is_kept])]
