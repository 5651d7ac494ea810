"""Decides when a checkpoint is due, and commits it in the order that the guarantees need."""

import math

from streamkm.server.status import Status
from streamkm.storage.base import ActivityState, SnapshotStore
from streamkm.storage.checkpoint import PendingNotice
from streamkm.timing import Clock
from streamkm.worker.coordinator import LEADER_PARTITION, GroupCoordinator
from streamkm.worker.leader import Leader
from streamkm.worker.offset_tracker import OffsetTracker
from streamkm.worker.publisher import Publisher
from streamkm.worker.summary_sender import SummarySender

FLUSH_TIMEOUT = (
    3.0  # seconds; after it the loop pauses the input, polls to stay joined, and retries
)


class Checkpointer:
    """Makes a worker's progress durable.

    Args:
        interval: The minimum number of seconds between checkpoints that are not urgent.
        coordinator: Holds the leader's state and the latest durable snapshot.
        offset_tracker: Holds the summaries that no snapshot covers.
        publisher: Writes results and notices.
        summary_sender: Sends a follower's summaries.
        store: Stores a leader's snapshots.
        status: Counts the checkpoints, and provides the timeline that is stored with the sample.
        clock: The time source.
    """

    def __init__(
        self,
        interval: float,
        *,
        coordinator: GroupCoordinator,
        offset_tracker: OffsetTracker,
        publisher: Publisher,
        summary_sender: SummarySender,
        store: SnapshotStore,
        status: Status,
        clock: Clock,
    ) -> None:
        self._interval, self._written_at = interval, -math.inf
        self._coordinator, self._offset_tracker = coordinator, offset_tracker
        self._publisher, self._summary_sender, self._store = publisher, summary_sender, store
        self._status, self._clock = status, clock

    @property
    def is_complete(self) -> bool:
        """Whether a durable snapshot covers all this worker's work, and no notice is pending."""
        leader = self._coordinator.leader
        if leader and (self._has_unsaved_changes(leader) or leader.checkpoint.progress.outbox):
            return False
        return not self._offset_tracker.has_summaries

    def is_due(self) -> bool:
        """Return whether any step of `commit_checkpoint` has work to do."""
        return bool(
            self._is_write_due()
            or self._get_unsent_notices()
            or self._offset_tracker.uncommitted_offsets
        )

    def commit_checkpoint(
        self, timeout: float = FLUSH_TIMEOUT, *, is_shutting_down: bool = False
    ) -> None:
        """Run the steps of a checkpoint that are due. A crash after any step loses nothing.

        The worker does not block until a write is durable. Steps 4 and 5 use the latest snapshot
        that has been read back, so for the write in step 3 they run in a later call.

        Args:
            timeout: The seconds to wait for acknowledgments in step 1.
            is_shutting_down: Write regardless of the interval, and include the sample.

        Raises:
            TransportError: A write failed, or was not acknowledged in time.
        """
        coordinator, offset_tracker = self._coordinator, self._offset_tracker
        if is_shutting_down or self._is_write_due():
            # 1. Wait until every result, reject and alert has been acknowledged.
            self._publisher.flush(timeout)

            # 2. Seal the summaries of those events. A snapshot may now include their offsets.
            offset_tracker.seal_summaries()

            # 3. A follower sends its summaries to the leader. The leader writes the model, the
            #    offsets and the pending notices in one snapshot, which is the commit point. While
            #    its previous snapshot is in flight, the write waits for the next checkpoint.
            if coordinator.leader is None:
                self._send_summaries()
            elif self._store.can_publish(is_urgent=True):
                is_resigning = LEADER_PARTITION in offset_tracker.revoked_partitions
                self._write_snapshot(
                    coordinator.leader, is_final_snapshot=is_shutting_down or is_resigning
                )
            offset_tracker.reset_revoked_partitions()
            self._written_at = self._clock.get_monotonic_time()
            self._status.count_checkpoint()

        # 4. Send the durable snapshot's notices. The next snapshot omits them, after its step 1,
        #    and holds those that a webhook or Alertmanager has not acknowledged in their queues.
        if coordinator.leader and (notices := self._get_unsent_notices()):
            self._publisher.write_notices(notices, coordinator.model_id)
            coordinator.dispatcher.enqueue_notices(notices)
            coordinator.leader.sent_notice_ids.update(notice.id for notice in notices)

        # 5. Commit the durable snapshot's offsets to the consumer group, for lag monitoring only.
        offset_tracker.commit_offsets()

    def _is_write_due(self) -> bool:
        leader, offset_tracker = self._coordinator.leader, self._offset_tracker
        now = self._clock.get_monotonic_time()
        # Another worker waits for a revoked partition, and scoring waits for a new generation.
        is_urgent = bool(
            offset_tracker.revoked_partitions or (leader and leader.has_new_generations)
        )
        if not is_urgent and now - self._written_at < self._interval:
            return False
        if leader is None:
            trackers = offset_tracker.partitions.values()
            has_unsent = any(tracker.has_unsent_summaries(now) for tracker in trackers)
            return has_unsent and (is_urgent or self._summary_sender.can_send)
        needs_snapshot = (
            self._has_unsaved_changes(leader)
            or bool(leader.sent_notice_ids)
            or self._coordinator.dispatcher.has_changes
            or offset_tracker.has_open_summaries
            or self._should_include_sample(leader, leader.activity_state)
        )
        return needs_snapshot and self._store.can_publish(is_urgent=is_urgent)

    def _send_summaries(self) -> None:
        snapshot = self._coordinator.snapshot
        self._summary_sender.send_summaries(
            self._offset_tracker.partitions.values(),
            partition_count=len(snapshot.progress.offsets) if snapshot else 1,
        )

    def _write_snapshot(self, leader: Leader, *, is_final_snapshot: bool) -> None:
        leader.remove_sent_notices()
        leader.check_segment_names()
        include_sample = self._should_include_sample(
            leader, "shutting_down" if is_final_snapshot else leader.activity_state
        )
        dispatcher = self._coordinator.dispatcher
        if not (include_sample or dispatcher.has_changes or self._has_unsaved_changes(leader)):
            return
        sections = leader.checkpoint.to_sections(include_sample=include_sample)
        sections |= self._status.history.to_sections(
            include_timeline=include_sample, include_ids=not leader.checkpoint.schema.has_aggregates
        )
        sections |= dispatcher.to_sections()
        event_count = leader.checkpoint.model.event_count
        leader.record_snapshot(self._store.publish_snapshot(sections, event_count))

    def _get_unsent_notices(self) -> list[PendingNotice]:
        leader, snapshot = self._coordinator.leader, self._coordinator.snapshot
        return leader.select_unsent_notices(snapshot) if leader and snapshot else []

    def _has_unsaved_changes(self, leader: Leader) -> bool:
        return not leader.is_durable(self._store.latest_snapshot)

    def _should_include_sample(self, leader: Leader, activity: ActivityState) -> bool:
        event_count = leader.checkpoint.model.event_count
        return self._store.is_sample_due(event_count, activity, has_changed=leader.has_changes)
