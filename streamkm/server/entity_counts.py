"""A worker's counts of entities and transitions, under a bounded set of cluster labels."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import permutations

lazy import numpy as np

lazy from streamkm.entities.transitions import Cause, Transitions
lazy from streamkm.server.transition_log import TransitionLog

# Flows need one series for each pair of labels. This limit keeps a worker below 500 of them.
MAX_CLUSTER_LABELS = 20
# Index -1 is the label of an entity without a cluster, before its first or after its last one.
CLUSTER_LABELS = (*map(str, range(MAX_CLUSTER_LABELS)), "other", "none")


class EntityCounts:
    """Counts of the partitions that this worker owns. As in `Status`, only the loop writes.

    Attributes:
        transition_log: Set by the HTTP server of a file run, which has no transitions topic.
    """

    def __init__(self) -> None:
        self._partitions: dict[int, tuple[int, Sequence[int]]] = {}
        self.transition_log: TransitionLog | None = None
        self._cause_counts: Counter[int] = Counter()
        self._flow_counts: Counter[tuple[str, str]] = Counter()

    def set_partition(
        self, partition: int, entity_count: int, member_counts: Sequence[int]
    ) -> None:
        """Replace a partition's counts. Call it after a sweep and after restoring the partition.

        Args:
            partition: The partition of entities.
            entity_count: Its size.
            member_counts: (k,) Its entities in each cluster; empty without a model.
        """
        self._partitions[partition] = entity_count, member_counts

    def retain_partitions(self, partitions: Collection[int]) -> None:
        """Remove the counts of all other partitions, which their new owners report."""
        self._partitions = {
            index: counts for index, counts in self._partitions.items() if index in partitions
        }

    def count_transitions(self, transitions: Transitions) -> None:
        """Count written transitions.

        One with the cause `model` is not a flow, because its old segment does not exist any more.
        """
        if self.transition_log:
            self.transition_log.add_transitions(transitions)
        self._cause_counts.update(dict(enumerate(np.bincount(transitions.causes).tolist())))
        is_flow, label_count = transitions.causes != Cause.MODEL, len(CLUSTER_LABELS)
        from_indices, to_indices = (
            np.minimum(segments[is_flow, 0], MAX_CLUSTER_LABELS).astype(np.intp) % label_count
            for segments in (transitions.from_segments, transitions.to_segments)
        )
        pair_counts = np.bincount(from_indices * label_count + to_indices)
        for pair in np.flatnonzero(pair_counts).tolist():
            from_index, to_index = divmod(pair, label_count)
            labels = CLUSTER_LABELS[from_index], CLUSTER_LABELS[to_index]
            self._flow_counts[labels] += int(pair_counts[pair])

    def get_entity_count(self) -> int:
        """Return the number of entities, with or without a cluster."""
        return sum(entity_count for entity_count, _ in self._partitions.copy().values())

    def get_member_counts(self) -> dict[str, int]:
        """Return the number of entities by cluster label."""
        counts: Counter[str] = Counter()
        for _, member_counts in self._partitions.copy().values():
            for cluster, count in enumerate(member_counts):
                counts[_get_cluster_label(cluster)] += count
        return counts

    def get_cause_counts(self) -> dict[str, int]:
        """Return the number of transitions for every cause."""
        return {cause.name.lower(): self._cause_counts[cause] for cause in Cause}

    def get_flow_counts(self, clusters: Iterable[int]) -> dict[tuple[str, str], int]:
        """Return the number of transitions by the labels of the old and the new cluster.

        Every pair of `clusters` is included, so that Prometheus detects its first increase.
        """
        labels = dict.fromkeys([*map(_get_cluster_label, clusters), CLUSTER_LABELS[-1]])
        return dict.fromkeys(permutations(labels, 2), 0) | self._flow_counts


def _get_cluster_label(cluster: int) -> str:
    return CLUSTER_LABELS[min(cluster, MAX_CLUSTER_LABELS)]
