"""The outliers of the last few periods with their event times, to tell a burst from a pattern.

A *period* is a day, or the half-life if that is shorter. The sample cannot answer this question:
it has no times, and holds only a few rows of a rare group.
"""

from enum import IntEnum

import numpy as np

from streamkm.model import kernel
from streamkm.model.arrays import Array, subsample_evenly
from streamkm.model.search import compute_squared_distances

PERIOD_COUNT = 3  # successive periods with traffic make a group normal
MIN_PERIOD_SHARE = 1 / 5  # of its busiest period; less is isolated events, not the group's traffic
MAX_SUMMARY_ROWS = 128  # outliers in one summary

_MIN_CAPACITY, _MAX_CAPACITY, _MAX_CELLS = 256, 2048, 1 << 16
_BUCKETS_PER_PERIOD = 24  # each keeps an equal share of the rows, so a burst displaces no history
_MAX_TESTED_POINTS = 128  # are compared with the log; the others follow the nearest of them
_LASTING_NEIGHBORS = 32  # enough that each period of a steady group has its share of them
_DAILY_NEIGHBORS = 12  # a job with three outliers a day still supplies most of them
_MAX_PHASE_DIFFERENCE = 1 / 12  # of a period: a daily job runs within two hours of its usual time
_MIN_IN_PHASE_SHARE = 3 / 4  # scattered outliers give 1/6


class OutlierColumn(IntEnum):
    """The last columns of a table of outliers. The first d columns are the row."""

    WEIGHT = -2  # the number of outliers that the row represents
    TIME = -1  # epoch seconds


def build_outlier_table(rows: Array, times: Array, is_outlier: Array) -> Array | None:
    """Return (m, d + 2) a bounded sample of the outliers among `rows` (n, d), or None for none."""
    indices = is_outlier.nonzero()[0]
    if not len(indices):
        return None
    sampled = subsample_evenly(indices, MAX_SUMMARY_ROWS)
    table = np.empty((len(sampled), rows.shape[1] + len(OutlierColumn)))
    table[:, : OutlierColumn.WEIGHT] = rows[sampled]
    table[:, OutlierColumn.WEIGHT] = len(indices) / len(sampled)
    table[:, OutlierColumn.TIME] = times[sampled]
    return table


def merge_outlier_tables(tables: list[Array], max_rows: int = MAX_SUMMARY_ROWS) -> Array | None:
    """Return at most `max_rows` rows of `tables`, reweighted to represent all; None for none."""
    if not tables:
        return None
    table = np.concatenate(tables)
    sampled = subsample_evenly(table, max_rows)
    sampled[:, OutlierColumn.WEIGHT] *= len(table) / len(sampled)
    return sampled


class OutlierLog:
    """A bounded table of recent outliers.

    Attributes:
        table: (capacity, d + 2) See `OutlierColumn`. The first `row_count` rows are in use.
    """

    def __init__(self, feature_count: int) -> None:
        capacity = max(_MIN_CAPACITY, min(_MAX_CAPACITY, _MAX_CELLS // feature_count))
        self.table = np.empty((capacity, feature_count + len(OutlierColumn)))
        self.row_count = 0

    def add_outliers(self, table: Array, now: float, period: float) -> None:
        """Append at most `MAX_SUMMARY_ROWS` rows. `now` and `period` are in seconds."""
        if self.row_count + len(table) > len(self.table):
            self._thin_rows(now, period)
        self.table[self.row_count : self.row_count + len(table)] = table
        self.row_count += len(table)

    def get_recent(self, now: float, period: float) -> Array:
        """Return (m, d + 2) the outliers of the last `PERIOD_COUNT` periods.

        Stream time can lag, so rows up to one period after `now` are included.
        """
        table = self.table[: self.row_count]
        elapsed = now - table[:, OutlierColumn.TIME]
        return table[(-period < elapsed) & (elapsed < PERIOD_COUNT * period)]

    def _thin_rows(self, now: float, period: float) -> None:
        """Free half of the capacity, by subsampling the time buckets that have the most rows."""
        table = self.get_recent(now, period)
        buckets = table[:, OutlierColumn.TIME] // (period / _BUCKETS_PER_PERIOD)
        _, indices, counts = np.unique(buckets, return_inverse=True, return_counts=True)
        quotas = np.arange(1, len(self.table) // 2 + 1)
        totals = np.minimum(counts, quotas[:, None]).sum(1)
        quota = int(np.count_nonzero(totals <= len(self.table) // 2))
        self.row_count = 0
        for index in range(len(counts)):
            rows = table[indices == index]
            weights = rows[:, OutlierColumn.WEIGHT]
            if len(rows) > quota:  # systematic sampling by weight
                step = weights.sum() / quota
                rows = rows[np.cumsum(weights).searchsorted((np.arange(quota) + 0.5) * step)]
                rows[:, OutlierColumn.WEIGHT] = step
            self.table[self.row_count : self.row_count + len(rows)] = rows
            self.row_count += len(rows)


def find_active_periods(
    points: Array, log_points: Array, log: Array, *, now: float, period: float
) -> Array:
    """Return (PERIOD_COUNT, n) the periods in which outliers like each point had traffic.

    The latest period is first.

    Args:
        points: (n, p) The points to test.
        log_points: (m, p) The points of `log`.
        log: (m, d + 2) The result of `OutlierLog.get_recent`.
        now: Stream time in seconds.
        period: In seconds.
    """
    if not len(log):
        return np.zeros((PERIOD_COUNT, len(points)), bool)
    tested = subsample_evenly(points, _MAX_TESTED_POINTS)
    neighbors = _find_neighbors(tested, log_points, _LASTING_NEIGHBORS)[0]
    elapsed = (now - log[neighbors, OutlierColumn.TIME]) / period
    is_active = _compare_periods(elapsed, log[neighbors, OutlierColumn.WEIGHT])
    return is_active[:, kernel.assign_points(points, np.ones(len(points)), tested)[0]]


def find_daily_rows(
    log_points: Array, log: Array, max_distances: Array, *, indices: Array, period: float
) -> Array:
    """Return the rows of `log` that recur with one of the rows `indices` at its time of day.

    Args:
        log_points: (m, p) The points of `log`.
        log: (m, d + 2) The result of `OutlierLog.get_recent`.
        max_distances: (n,) For each of `indices`, the distance within which outliers are similar.
        indices: (n,) Rows from the latest period.
        period: In seconds.

    Returns:
        Indices into `log`; empty if nothing recurs.
    """
    neighbors, squared = _find_neighbors(log_points[indices], log_points, _DAILY_NEIGHBORS)
    times, weights = log[:, OutlierColumn.TIME], log[neighbors, OutlierColumn.WEIGHT]
    elapsed = (times[indices, None] - times[neighbors]) / period
    is_similar = np.abs(elapsed - elapsed.round()) <= _MAX_PHASE_DIFFERENCE
    is_similar &= squared <= max_distances[:, None] ** 2
    is_daily = is_similar.sum(1) >= _MIN_IN_PHASE_SHARE * _DAILY_NEIGHBORS
    is_daily &= _compare_periods(elapsed.round(), weights * is_similar).all(0)
    if not is_daily.any():
        return indices[:0]
    # Another job gets its own center later, so only rows near the first one are returned.
    first = is_daily.argmax()
    separations = np.linalg.norm(log_points[indices] - log_points[indices[first]], axis=1)
    is_daily &= separations <= max_distances[first]
    return np.unique(neighbors[is_daily][is_similar[is_daily]])


def _find_neighbors(points: Array, log_points: Array, count: int) -> tuple[Array, Array]:
    """Return (n, count) the nearest `log_points` to each point, and their squared distances."""
    squared, count = compute_squared_distances(points, log_points), min(count, len(log_points))
    neighbors = np.argpartition(squared, count - 1)[:, :count]
    return neighbors, np.take_along_axis(squared, neighbors, axis=1)


def _compare_periods(elapsed_periods: Array, weights: Array) -> Array:
    """Return (PERIOD_COUNT, n) the periods that have their share of `weights` (n, neighbors)."""
    periods = np.maximum(np.floor(elapsed_periods), 0)
    sums = np.stack([(weights * (periods == index)).sum(1) for index in range(PERIOD_COUNT)])
    return np.asarray(sums > MIN_PERIOD_SHARE * sums.max(0))
