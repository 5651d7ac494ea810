"""Detects clusters that have stopped receiving events, separately for each input partition.

Each partition predicts how many of its events every cluster should receive, from the cluster's
recent share. Predicted events that do not arrive add to the cluster's *deficit*. A cluster with a
significant deficit is *silent*, and one that stays silent for `EMPTY_HALF_LIVES` is *empty*. A
partition that sends nothing predicts nothing, so consumer lag never makes a cluster empty.
"""

from enum import IntEnum

import msgspec
import numpy as np

from streamkm.model.arrays import Array, safe_divide
from streamkm.model.jit import jit_fastmath
from streamkm.model.layout import Statistic

_SILENT_DEFICIT = 10.0  # events; none of 10 expected ones arrives by chance with probability e^-10
_MAX_DEFICIT = 20 * _SILENT_DEFICIT  # bounded, so that a cluster recovers when its events return
# The deficit that one event removes: a cluster with 1/20 of its usual share is not silent.
_DEFICIT_PER_EVENT = 20.0
EMPTY_HALF_LIVES = 0.5  # of silence until a cluster is empty, or a partition counts as stalled
_SILENT_SHARE = 0.9  # of a cluster's traffic, in partitions that must agree that it is silent
_STALLED_SHARE = 0.5  # of a cluster's traffic, in stalled partitions that make its state unknown


class ActivityRow(IntEnum):
    """The rows of `PartitionActivity.statistics`. The values are part of the snapshot format."""

    DECAYED_COUNT = 0  # inliers, decayed by the model's half-life
    DEFICIT = 1  # expected inliers that did not arrive
    SILENT_HALF_LIVES = 2  # how long the cluster has been silent
    BASELINE_COUNT = 3  # inliers in the drift baseline; the drift detector maintains this row


class PartitionActivity(msgspec.Struct):
    """The events that one input partition has sent to each cluster.

    Attributes:
        statistics: (len(ActivityRow), k) indexed by `ActivityRow`.
        age: The model's age in half-lives when this partition last sent events.
    """

    statistics: np.ndarray = msgspec.field(name="lines")
    age: float = 0.0

    @classmethod
    def create_blank(cls, k: int, age: float) -> PartitionActivity:
        """Return the activity of a partition that has sent nothing."""
        return cls(np.zeros((len(ActivityRow), k)), age)

    @property
    def baseline_counts(self) -> Array:
        """(k,) a writable view of the `BASELINE_COUNT` row."""
        return self.statistics[ActivityRow.BASELINE_COUNT]  # type: ignore[no-any-return]

    @property
    def max_silence(self) -> float:
        """The longest silence of a cluster, in half-lives."""
        return float(self.statistics[ActivityRow.SILENT_HALF_LIVES].max())

    def reset_clusters(self, clusters: Array) -> None:
        """Clear the activity of `clusters`, a (k,) mask. The drift baseline is kept."""
        self.statistics[: ActivityRow.BASELINE_COUNT, clusters] = 0

    def record_counts(self, tables: Array, ages: Array, age_per_event: float) -> bool:
        """Record the events that each cluster received in one summary.

        Args:
            tables: (slices, k, d + STATISTIC_COUNT) the summary's tables.
            ages: (slices,) the model's age at each slice.
            age_per_event: Half-lives for each event; 0 when the half-life is a duration.

        Returns:
            Whether a cluster has just become empty in this partition.
        """
        has_new_empty = _update_statistics(tables, ages, self.age, age_per_event, self.statistics)
        self.age = float(ages[-1])
        return has_new_empty


@jit_fastmath
def _update_statistics(
    tables: Array, ages: Array, previous_age: float, age_per_event: float, statistics: Array
) -> bool:
    decayed_counts = statistics[ActivityRow.DECAYED_COUNT]
    deficits = statistics[ActivityRow.DEFICIT]
    silences = statistics[ActivityRow.SILENT_HALF_LIVES]
    has_new_empty = False
    # Capped, because the time for which a partition was stalled says nothing about its clusters.
    elapsed = min((ages[-1] - previous_age) / len(tables), EMPTY_HALF_LIVES / 2)
    for s in range(len(tables)):
        event_count, total = 0.0, 1e-300
        for j in range(len(decayed_counts)):
            event_count += (
                tables[s, j, Statistic.INLIER_COUNT] + tables[s, j, Statistic.OUTLIER_COUNT]
            )
            total += decayed_counts[j]
        step = max(elapsed, event_count * age_per_event)
        decay = 2.0**-step
        for j in range(len(decayed_counts)):
            count, was_silent = tables[s, j, Statistic.INLIER_COUNT], deficits[j] >= _SILENT_DEFICIT
            expected_count = event_count * decayed_counts[j] / total
            deficit = deficits[j] + expected_count - _DEFICIT_PER_EVENT * count
            deficits[j] = min(max(deficit, 0.0), _MAX_DEFICIT)
            previous_silence = silences[j]
            is_still_silent = was_silent and deficits[j] >= _SILENT_DEFICIT
            silences[j] = previous_silence + step if is_still_silent else 0.0
            has_new_empty |= previous_silence < EMPTY_HALF_LIVES <= silences[j]
            decayed_counts[j] = decayed_counts[j] * decay + count
    return has_new_empty


class ClusterActivity(msgspec.Struct, frozen=True):
    """The state of each cluster over all partitions, as (k,) masks.

    Attributes:
        is_silent: Its partitions continue to send events, but none for this cluster.
        is_empty: It has been silent for `EMPTY_HALF_LIVES`.
        is_stalled: Its partitions are lagging or idle, so its state is unknown.
    """

    is_silent: Array
    is_empty: Array
    is_stalled: Array

    @property
    def has_pending_empty(self) -> bool:
        """Whether a cluster is silent but not yet empty, so that its center may soon be free."""
        return bool((self.is_silent & ~self.is_empty).any())


def compute_cluster_activity(
    partitions: list[PartitionActivity],
    k: int,
    age: float,
    *,
    empty_half_lives: float = EMPTY_HALF_LIVES,
) -> ClusterActivity:
    """Combine `partitions`, each weighted by its share of a cluster's events.

    Args:
        partitions: The activity of each input partition.
        k: The number of clusters.
        age: The model's age in half-lives.
        empty_half_lives: The silence after which a cluster is empty.
    """
    statistics = np.array([partition.statistics for partition in partitions])
    statistics = statistics.reshape(-1, len(ActivityRow), k)
    counts = statistics[:, ActivityRow.DECAYED_COUNT]
    shares = safe_divide(counts, counts.sum(0))
    is_silent = statistics[:, ActivityRow.DEFICIT] >= _SILENT_DEFICIT
    is_empty = statistics[:, ActivityRow.SILENT_HALF_LIVES] >= empty_half_lives
    is_stalled = np.array([age - each.age > EMPTY_HALF_LIVES for each in partitions], bool)
    return ClusterActivity(
        is_silent=(shares * is_silent).sum(0) > _SILENT_SHARE,
        is_empty=(shares * is_empty).sum(0) > _SILENT_SHARE,
        is_stalled=shares[is_stalled].sum(0) > _STALLED_SHARE,
    )
