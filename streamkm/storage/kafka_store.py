"""The `SnapshotStore` of a group, in Kafka. A write is committed once it has been read back."""

import logging
import math
import uuid

import msgspec

from streamkm.config import Config
from streamkm.errors import SnapshotError
from streamkm.kafka.base import Producer, Reader, Transport
from streamkm.kafka.topic_admin import SEGMENT_SECONDS
from streamkm.storage import chunks, history, reports, snapshot, timeline, topics
from streamkm.storage.base import ActivityState, CommittedSnapshot
from streamkm.storage.feature_change import drop_outdated_sample
from streamkm.storage.history import HistoryIndex, SnapshotHistory
from streamkm.storage.model_log import ModelLog, build_claim_key
from streamkm.storage.reports import Report
from streamkm.storage.snapshot import Sections
from streamkm.timing import Clock, IntervalTimer, TokenBucket

log = logging.getLogger(__name__)

SNAPSHOT_BYTES_PER_SECOND = 250_000
# Seconds for a write to be read back, and for another writer's snapshot to follow its claim.
CONFIRMATION_TIMEOUT = 5.0
_CLAIM_RETRY_INTERVAL = 0.5  # seconds after a claim that was read back but lost
_POLL_INTERVAL = 0.05  # seconds; a poll on every batch would cost throughput
_MAX_POLL_MESSAGES = 256
_BURST_SECONDS = 2
_HISTORY_ONLY_SECTIONS = ("sample", timeline.SECTION)
_MARKER_STEP_SECONDS = SEGMENT_SECONDS + 60  # the minute allows for other writers' clock skew
_MAX_MARKER_SECONDS = 3300  # by default a broker refuses a timestamp over an hour ahead


class KafkaSnapshotStore:
    """Stores snapshots in the model and history topics, and reports in the summaries topic.

    Attributes:
        history: The complete snapshots, with their samples.
        marker_time: The timestamp for the segment markers, set by `erase_history`.
        features_digest: Identifies the worker's features. Reports with another one are ignored.
    """

    recovery_hint = "use another kafka.group, or discard the model with `streamkm model reset`"

    def __init__(
        self, config: Config, transport: Transport, producer: Producer, clock: Clock
    ) -> None:
        self._transport, self._producer, self._clock = transport, producer, clock
        self._max_bytes = config.kafka.max_message_bytes
        self._topic = topics.get_model_topic(config).name
        self._report_topic = topics.get_summaries_topic(config).name
        self.history = SnapshotHistory(
            topics.get_history_topic(config).name, config, transport, producer, clock
        )
        self._reader = transport.create_reader(self._topic)
        self._log = ModelLog(self._reader, self._topic, clock)
        self._report_reader: Reader | None = None
        self._assembler = chunks.ChunkAssembler()
        self._poll_timer = IntervalTimer(_POLL_INTERVAL, clock)
        self._receive_timer = IntervalTimer(_POLL_INTERVAL, clock)
        self._rate_limiter = TokenBucket(SNAPSHOT_BYTES_PER_SECOND, _BURST_SECONDS, clock)
        self._sequence = 0
        self._claimed_at = self._published_at = -math.inf
        self._token = uuid.uuid4().bytes
        self._index = HistoryIndex()
        self.marker_time: float | None = None  # for the markers that must follow an erasure
        self.features_digest = ""

    @property
    def latest_snapshot(self) -> CommittedSnapshot | None:
        """The latest committed snapshot, without its sample."""
        return self._log.latest_snapshot

    @property
    def epoch(self) -> int | None:
        """The offset of the latest claim if it is this store's, else None."""
        return self._log.epoch if self._log.token == self._token else None

    @property
    def committed_versions(self) -> set[tuple[int, int]]:
        """The epoch and sequence of each recently committed snapshot."""
        return set(self._log.committed_versions)

    def poll(self) -> None:
        """Read the model topic. Raises TransportError while a broker refuses this producer."""
        self._producer.retry_refused()
        if not (self._poll_timer.is_due() or self._is_write_in_flight()):
            return
        self._log.poll()
        if self.epoch is None:
            self._close_report_reader()
        elif self._has_epoch_snapshot() and (keys := self._log.pop_obsolete_keys()):
            self._producer.send(self._topic, keys, [None] * len(keys), partition=0)

    def claim_leadership(self) -> None:
        """Append a claim to the model topic, unless an earlier claim is still pending."""
        now = self._clock.get_monotonic_time()
        # The latest claimant, which may be a `streamkm model` command, may write one snapshot.
        is_other_claim_pending = (
            self._log.token
            and not self._has_epoch_snapshot()
            and now - self._log.claimed_at < CONFIRMATION_TIMEOUT
        )
        is_claim_confirmed = self._log.claimed_at >= self._claimed_at
        retry_interval = _CLAIM_RETRY_INTERVAL if is_claim_confirmed else CONFIRMATION_TIMEOUT
        if not is_other_claim_pending and now - self._claimed_at >= retry_interval:
            self._claimed_at = now
            self._producer.send(self._topic, [build_claim_key()], [self._token], partition=0)

    def resign_leadership(self) -> None:
        """Replace the token, which invalidates this store's earlier claims."""
        self._token = uuid.uuid4().bytes

    def load_sections(self) -> Sections:
        """Return the latest snapshot with its sample, or raise SnapshotError if it is corrupt."""
        if self._log.corruption:
            raise SnapshotError(
                f"{self._topic} has no usable model: {self._log.corruption}. Restore one with "
                "`streamkm model import`, or start over with `streamkm model reset`."
            )
        sections = self.latest_snapshot.sections if self.latest_snapshot else {}
        self._index = self.history.repair_index(HistoryIndex.from_sections(sections))
        self._published_at = -math.inf
        complete = self.history.read_latest_snapshot(self._index)
        complete = drop_outdated_sample(complete, sections)
        restored = {name: complete[name] for name in _HISTORY_ONLY_SECTIONS if name in complete}
        return restored | sections

    def can_publish(self, *, is_urgent: bool) -> bool:
        """Return False while a write is in flight or, unless `is_urgent`, over the byte rate."""
        return not self._is_write_in_flight() and (is_urgent or self._rate_limiter.get_tokens() > 0)

    def is_sample_due(
        self, event_count: int, activity: ActivityState, *, has_changed: bool
    ) -> bool:
        """Return whether the history topic is due for a complete snapshot."""
        return self.history.is_write_due(self._index, event_count, activity)

    def publish_snapshot(self, sections: Sections, event_count: int) -> int:
        """Write any sample to the history, send the snapshot, and return its sequence number."""
        if "sample" in sections:
            self._index = self.history.write_snapshot(self._index, sections, event_count)
        small_sections = {
            name: section
            for name, section in sections.items()
            if name not in _HISTORY_ONLY_SECTIONS
        }
        payload = snapshot.encode_snapshot(
            small_sections | {history.SECTION: msgspec.msgpack.encode(self._index)}
        )
        committed_sequence = self.latest_snapshot.sequence if self.latest_snapshot else 0
        self._sequence = max(self._sequence, committed_sequence) + 1
        name = self._log.format_snapshot_name(self._sequence)
        self._producer.send(
            self._topic, *chunks.split_payload(name, payload, self._max_bytes), partition=0
        )
        self._rate_limiter.consume_tokens(len(payload))
        self._published_at = self._clock.get_monotonic_time()
        return self._sequence

    def erase_history(self) -> None:
        """Delete every stored sample, and set `marker_time`."""
        self.history.erase_snapshots()
        # A broker rolls a segment for a timestamp over segment.ms later than the segment's first,
        # and that can be the marker of an earlier erasure.
        now = self._clock.get_wall_time()
        sections = self.latest_snapshot.sections if self.latest_snapshot else {}
        previous = HistoryIndex.from_sections(sections).marker_time
        self.marker_time = min(max(now, previous) + _MARKER_STEP_SECONDS, now + _MAX_MARKER_SECONDS)
        self._index = HistoryIndex(marker_time=self.marker_time)

    def send_report(self, report: Report) -> None:
        """Send `report` to the summaries topic."""
        name = f"{uuid.uuid4().hex}.{self.features_digest}"
        messages = chunks.split_payload(name, reports.encode_report(report), self._max_bytes)
        self._producer.send(self._report_topic, *messages, partition=0)

    def receive_reports(self) -> list[Report]:
        """Return new reports. Reading starts at the first call; followers resend earlier ones."""
        if self._report_reader is None:
            self._report_reader = self._transport.create_reader(self._report_topic)
            try:
                self._report_reader.seek(0, self._report_reader.fetch_offset_range(0)[1])
            except BaseException:
                self._close_report_reader()
                raise
        if not self._receive_timer.is_due():
            return []
        received = []
        for messages in self._report_reader.poll(_MAX_POLL_MESSAGES, 0):
            for key, value in zip(messages.keys, messages.values, strict=True):
                digest = (key or b"").partition(b"#")[0].partition(b".")[2]
                if digest and digest != self.features_digest.encode():
                    continue  # its worker will read those events again with the new features
                try:
                    if payload := self._assembler.add_message(key or b"", value or b""):
                        received.append(reports.decode_report(payload))
                except ValueError, SnapshotError:
                    log.warning("Skipping a message of %s: not a valid report.", self._report_topic)
        return received

    def close(self) -> None:
        """Close the readers, but not the transport or the producer."""
        self._close_report_reader()
        self._reader.close()

    def _is_write_in_flight(self) -> bool:
        is_confirmed = (
            self._has_epoch_snapshot()
            and self.latest_snapshot is not None
            and self.latest_snapshot.sequence >= self._sequence
        )
        return (
            not is_confirmed
            and self._clock.get_monotonic_time() - self._published_at < CONFIRMATION_TIMEOUT
        )

    def _has_epoch_snapshot(self) -> bool:
        """Return whether the latest claim has been followed by a snapshot."""
        return self.latest_snapshot is not None and self.latest_snapshot.epoch == self._log.epoch

    def _close_report_reader(self) -> None:
        if self._report_reader is not None:
            self._report_reader.close()
            self._report_reader = None
