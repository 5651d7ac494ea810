"""Tracks the offsets that a worker has processed beyond those of the latest snapshot."""

from msgspec.structs import replace

from streamkm.sources.base import Source
from streamkm.storage.checkpoint import Progress
from streamkm.storage.reports import OffsetRangeSummary

# Summaries are resent after this many seconds without a new snapshot offset. It doubles each time.
INITIAL_RESEND_TIMEOUT, MAX_RESEND_TIMEOUT = 3.0, 30.0


class PartitionTracker:
    """One partition's summaries, which cover `snapshot_offset` to `end_offset` without a gap.

    They are retained until a snapshot covers them, so that they can be resent to a new leader.

    Attributes:
        snapshot_offset: The partition's offset in the latest snapshot.
        end_offset: The next offset to process.
        sealed_summaries: The summaries whose results have been acknowledged.
        open_summary: The summary of the batches since the last checkpoint, if any.
    """

    def __init__(self, snapshot_offset: int) -> None:
        self.snapshot_offset = self.end_offset = snapshot_offset
        self.sealed_summaries: list[OffsetRangeSummary] = []
        self.open_summary: OffsetRangeSummary | None = None
        self._sent_count = 0
        self._sent_at, self._resend_timeout = 0.0, INITIAL_RESEND_TIMEOUT

    @property
    def summaries(self) -> list[OffsetRangeSummary]:
        """The sealed summaries and the open one, in offset order."""
        return self.sealed_summaries + ([self.open_summary] if self.open_summary else [])

    def add_summary(self, summary: OffsetRangeSummary) -> None:
        """Append the summary that starts at `end_offset` to the open summary."""
        if self.open_summary is None:
            self.open_summary = replace(
                summary, summaries=list(summary.summaries), evidence=list(summary.evidence)
            )
        else:
            self.open_summary.append_range(summary)
        self.end_offset = summary.end

    def seal_summary(self) -> None:
        """Seal the open summary. Its results must have been acknowledged."""
        if self.open_summary:
            self.sealed_summaries.append(self.open_summary)
            self.open_summary = None

    def try_release_summaries(self, snapshot_offset: int, now: float) -> bool:
        """Drop the summaries below `snapshot_offset`. Return False if none ends at that offset."""
        if snapshot_offset == self.snapshot_offset:
            return True
        end_offsets = [summary.end for summary in self.sealed_summaries]
        if snapshot_offset not in end_offsets:
            return False
        covered_count = end_offsets.index(snapshot_offset) + 1
        del self.sealed_summaries[:covered_count]
        self.snapshot_offset = snapshot_offset
        self._sent_count = max(self._sent_count - covered_count, 0)
        self._sent_at, self._resend_timeout = now, INITIAL_RESEND_TIMEOUT
        return True

    def has_unsent_summaries(self, now: float) -> bool:
        """Return whether a checkpoint at the monotonic time `now` would send a summary."""
        is_all_sent = self._sent_count == len(self.sealed_summaries) and not self.open_summary
        return not is_all_sent or self._is_resend_due(now)

    def take_unsent_summaries(self, now: float) -> list[OffsetRangeSummary]:
        """Return the unsent sealed summaries, or all after the resend timeout; mark them sent."""
        if self._is_resend_due(now):
            self._sent_count = 0
            self._resend_timeout = min(2 * self._resend_timeout, MAX_RESEND_TIMEOUT)
        if not self._sent_count:
            self._sent_at = now
        unsent = self.sealed_summaries[self._sent_count :]
        self._sent_count = len(self.sealed_summaries)
        return unsent

    def mark_unsent(self) -> None:
        """Resend every sealed summary at the next checkpoint."""
        self._sent_count, self._resend_timeout = 0, INITIAL_RESEND_TIMEOUT

    def _is_resend_due(self, now: float) -> bool:
        return self._sent_count > 0 and now - self._sent_at > self._resend_timeout


class OffsetTracker:
    """Positions `source` in its partitions, and holds the summaries that no snapshot covers.

    Attributes:
        partitions: A tracker for each positioned partition, and for each revoked partition that
            still has summaries.
        uncommitted_offsets: The snapshot's offsets, if the consumer group's may differ from them.
    """

    def __init__(self, source: Source) -> None:
        self.partitions: dict[int, PartitionTracker] = {}
        self.uncommitted_offsets: dict[int, int] = {}
        self._source = source
        self._committed_offsets: dict[int, int] = {}
        self._assigned_since_checkpoint: set[int] = set()

    @property
    def has_summaries(self) -> bool:
        """Whether any processed offset is beyond the latest snapshot."""
        return any(tracker.summaries for tracker in self.partitions.values())

    @property
    def has_open_summaries(self) -> bool:
        """Whether any batch has been processed since the last checkpoint."""
        return any(tracker.open_summary for tracker in self.partitions.values())

    @property
    def max_sealed_count(self) -> int:
        """The largest number of sealed summaries in one partition."""
        return max((len(t.sealed_summaries) for t in self.partitions.values()), default=0)

    @property
    def revoked_partitions(self) -> set[int]:
        """The partitions that have been revoked since the last checkpoint."""
        return self._assigned_since_checkpoint - self._source.assigned_partitions

    def seal_summaries(self) -> None:
        """Seal every open summary. Their results must have been acknowledged."""
        for tracker in self.partitions.values():
            tracker.seal_summary()

    def reset_revoked_partitions(self) -> None:
        """Empty `revoked_partitions`, at the end of a checkpoint."""
        self._assigned_since_checkpoint = set(self._source.assigned_partitions)

    def release_summaries(self, snapshot_offsets: dict[int, int], now: float) -> None:
        """Drop the summaries that a new snapshot covers.

        If a snapshot's offset is not at a summary boundary, the leader has counted another
        worker's summary. The partition is then dropped, and is read again from that offset.
        """
        self.partitions = {
            partition: tracker
            for partition, tracker in self.partitions.items()
            if tracker.try_release_summaries(snapshot_offsets.get(partition, 0), now)
        }

    def seek_partitions(self, progress: Progress | None) -> set[int]:
        """Seek each assigned partition that has no valid position.

        Args:
            progress: The latest snapshot's offsets, or None if they cannot be used yet.

        Returns:
            The assigned partitions whose buffered batches are obsolete.
        """
        source, assigned = self._source, self._source.assigned_partitions
        self.partitions = {
            partition: tracker
            for partition, tracker in self.partitions.items()
            if partition in assigned or tracker.summaries
        }
        self.uncommitted_offsets = {}
        obsolete = source.partitions_to_seek | (assigned - self.partitions.keys())
        if progress is None:
            return obsolete
        offsets = {partition: progress.offsets.get(partition, 0) for partition in assigned}
        for partition in obsolete:
            tracker = self.partitions.setdefault(partition, PartitionTracker(offsets[partition]))
            if summaries := tracker.summaries:
                leader_epoch = summaries[-1].leader_epoch
            else:
                leader_epoch = progress.leader_epochs.get(partition, -1)
            self._committed_offsets = {}  # a commit during the rebalance may have failed
            source.seek(partition, tracker.end_offset, leader_epoch)
        if offsets != self._committed_offsets:
            self.uncommitted_offsets = offsets
        self._assigned_since_checkpoint |= assigned
        return obsolete

    def commit_offsets(self) -> None:
        """Commit `uncommitted_offsets` to the consumer group."""
        if self.uncommitted_offsets:
            self._source.commit_offsets(self.uncommitted_offsets)
            self._committed_offsets, self.uncommitted_offsets = self.uncommitted_offsets, {}
