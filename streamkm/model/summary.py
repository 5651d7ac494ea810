"""The statistics of a batch. Summaries can be merged, and the model learns from nothing else."""

from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np

from streamkm.errors import SnapshotError
from streamkm.model import arrays
from streamkm.model.clock import merge_probes
from streamkm.model.layout import (
    CANDIDATE_COLUMN_COUNT,
    STATISTIC_COUNT,
    CandidateColumn,
    Statistic,
)
from streamkm.model.outlier_log import merge_outlier_tables

_MAX_MERGED_CELLS = 1 << 12  # slices are pooled until their tables fit in 32 KiB, to bound messages


class Summary(msgspec.Struct):
    """Consecutive events, in slices that end at window boundaries.

    The slices make the position of a drift notice independent of the batch size.

    Attributes:
        event_count: The number of events.
        tables: (slices, k, d + STATISTIC_COUNT) See `Statistic`.
        scorer_versions: For each slice, the version of the scorer that computed it.
        time_probes: For each slice, the result of `select_probes`. Empty without event times.
        candidates: (candidates, d + CANDIDATE_COLUMN_COUNT) Sampled rows. See `CandidateColumn`.
        reference: The same events, scored by `Scorer.reference`.
        outliers: (m, d + 2) Sampled outliers with their event times. See `OutlierColumn`.
    """

    event_count: int = msgspec.field(name="events")
    tables: np.ndarray
    scorer_versions: list[int] = msgspec.field(name="stamps")
    time_probes: list[list[float]] = msgspec.field(name="times")
    candidates: np.ndarray
    reference: Summary | None = None
    outliers: np.ndarray | None = None

    @classmethod
    def from_counts(cls, event_count: int, outlier_count: int = 0) -> Self:
        """Return a summary without feature columns. The model only adds it to its totals."""
        tables = np.zeros((1, 1, STATISTIC_COUNT))
        tables[0, 0, Statistic.INLIER_COUNT] = event_count - outlier_count
        tables[0, 0, Statistic.OUTLIER_COUNT] = outlier_count
        return cls(event_count, tables, [0], [], np.empty((0, CANDIDATE_COLUMN_COUNT)))

    @property
    def has_only_counts(self) -> bool:
        """Whether this is a result of `from_counts`, or a merge of such results."""
        return bool(self.tables.shape[2] == STATISTIC_COUNT)

    def count_events(self) -> list[float]:
        """Return the number of events in each slice."""
        if len(self.tables) == 1:
            return [self.event_count]
        inlier_counts = self.tables[:, :, Statistic.INLIER_COUNT]
        outlier_counts = self.tables[:, :, Statistic.OUTLIER_COUNT]
        return (inlier_counts + outlier_counts).sum(1).tolist()  # type: ignore[no-any-return]

    @classmethod
    def merge(cls, summaries: Sequence[Summary]) -> Summary:
        """Add consecutive `summaries` of one stream. The size of the tables stays bounded."""
        summaries = [summary for summary in summaries if summary.event_count] or summaries[:1]
        if len(summaries) == 1 and summaries[0].tables.size <= _MAX_MERGED_CELLS:
            return summaries[0]
        versions = [version for summary in summaries for version in summary.scorer_versions]
        k = max(summary.tables.shape[1] for summary in summaries)
        column_count = summaries[0].tables.shape[2]
        slice_count = min(len(versions), max(1, _MAX_MERGED_CELLS // (k * column_count)))
        targets = np.arange(len(versions)) * slice_count // max(1, len(versions))
        merged = cls(
            event_count=sum(summary.event_count for summary in summaries),
            tables=np.zeros((slice_count, k, column_count)),
            scorer_versions=[max(versions, default=0)] * slice_count,
            time_probes=[],
            candidates=np.concatenate([summary.candidates for summary in summaries]),
        )
        first_slice = first_candidate = 0
        # For each merged slice, the probes and the event count of each slice in it.
        probe_groups: list[list[tuple[list[float], float]]] = [[] for _ in range(slice_count)]
        for summary in summaries:
            event_counts = summary.count_events() if summary.time_probes else []
            for index, table in enumerate(summary.tables):
                target, version = targets[first_slice + index], summary.scorer_versions[index]
                merged.tables[target, : len(table)] += table
                merged.scorer_versions[target] = min(merged.scorer_versions[target], version)
                if summary.time_probes:
                    probe_groups[target].append((summary.time_probes[index], event_counts[index]))
            stop = first_candidate + len(summary.candidates)
            slice_indices = merged.candidates[first_candidate:stop, CandidateColumn.SLICE]
            slice_indices[:] = targets[first_slice + slice_indices.astype(np.intp)]
            first_slice, first_candidate = first_slice + len(summary.tables), stop
        if any(probe_groups):
            merged.time_probes = [
                group[0][0] if len(group) == 1 else merge_probes(group) for group in probe_groups
            ]
        merged.outliers = merge_outlier_tables(
            [summary.outliers for summary in summaries if summary.outliers is not None]
        )
        if references := [summary.reference for summary in summaries if summary.reference]:
            merged.reference = cls.merge(references)
        return merged

    def subsample_candidates(self, max_rows: int) -> Summary:
        """Return a summary with at most `max_rows` candidates, reweighted to represent the rest."""
        count = len(self.candidates)
        if count <= max_rows:
            return self
        indices = np.random.default_rng(self.event_count).choice(count, max_rows, replace=False)
        candidates = self.candidates[np.sort(indices)]
        candidates[:, CandidateColumn.WEIGHT] *= count / max(1, max_rows)
        return msgspec.structs.replace(self, candidates=candidates)

    def to_bytes(self) -> bytes:
        """Return the encoding that `from_bytes` reads."""
        return arrays.encode_msgpack(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Decode the result of `to_bytes`. Raise `SnapshotError` if it is corrupt."""
        return arrays.decode_msgpack(data, cls)


class SweepSummary(msgspec.Struct, kw_only=True):
    """One partition's entities at the end of a sweep. It replaces that partition's last summary.

    Attributes:
        partition: The partition of entities.
        partition_count: The number of partitions.
        entity_count: This one's size.
        time: Its event time in epoch seconds, or None if it has none.
        generations: (k,) The generations that `member_counts` refers to; empty without a model.
        member_counts: (k,) The entities in each cluster.
        sample: (m, d) Features in the model's units. Every prefix is a uniform sample of the
            entities. None if the model is not to learn from the sweep.
    """

    partition: int
    partition_count: int = 1
    entity_count: int
    time: float | None
    generations: list[int]
    member_counts: list[int]
    sample: np.ndarray | None

    def to_bytes(self) -> bytes:
        """Return the encoding that `from_bytes` reads."""
        return arrays.encode_msgpack(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Decode the result of `to_bytes`. Raise `SnapshotError` if it is corrupt."""
        summary = arrays.decode_msgpack(data, cls)
        sample = summary.sample
        has_valid_sample = sample is None or (sample.ndim == 2 and sample.dtype == np.float64)
        if not has_valid_sample or len(summary.generations) != len(summary.member_counts):
            raise SnapshotError("Corrupt sweep summary: its arrays have the wrong shapes.")
        return summary
