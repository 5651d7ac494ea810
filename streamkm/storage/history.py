"""The history topic: complete snapshots with their sample, which are rarely written or read.

With a separate topic, followers never download them, and frequent small snapshots cannot evict a
large one from a broker with size-based retention. Keys are reused slots, so compaction alone
bounds the topic.
"""

import hashlib
import logging
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property

import msgspec
from msgspec.structs import replace

from streamkm.config import Config
from streamkm.errors import SnapshotError, TransportError
from streamkm.kafka.base import Producer, Transport
from streamkm.storage import chunks, snapshot
from streamkm.storage.base import ActivityState
from streamkm.storage.snapshot import Sections
from streamkm.timing import Clock, TokenBucket

log = logging.getLogger(__name__)

SECTION = "history"
HISTORY_BYTES_PER_SECOND = 100_000
_MIN_INTERVAL, _MAX_INTERVAL = 5.0, 60.0  # seconds between samples while events arrive
_SIGNIFICANT_EVENT_COUNT = 256  # fewer new events hardly change a large sample
_BURST_SECONDS = 20  # about one large sample, so that two brief pauses do not write two
_POLL_SECONDS = 0.1
_POLL_MESSAGES = 64


class HistoryEntry(msgspec.Struct, frozen=True):
    """The location of one complete snapshot in the history topic."""

    number: int
    time: float
    event_count: int = msgspec.field(name="events")
    slot: str
    partition: int
    first_offset: int = msgspec.field(name="first")
    last_offset: int = msgspec.field(name="last")
    message_count: int = msgspec.field(name="messages")
    digest: bytes  # a stale leader may have overwritten the slot


class HistoryIndex(msgspec.Struct, frozen=True):
    """The entries of the history topic. Every snapshot in the model topic has this section."""

    latest: HistoryEntry | None = None
    retained: tuple[HistoryEntry, ...] = msgspec.field(default=(), name="kept")  # oldest first
    marker_time: float = 0.0  # the timestamp of the markers that followed the last erasure

    @classmethod
    def from_sections(cls, sections: Sections) -> HistoryIndex:
        """Decode the history section, or return an empty index if there is none."""
        if SECTION not in sections:
            return cls()
        return snapshot.decode_section(SECTION, sections[SECTION], cls)

    @property
    def entries(self) -> list[HistoryEntry]:
        """The retained entries, then the latest, without duplicates."""
        return list(dict.fromkeys([*self.retained, *filter(None, [self.latest])]))


class SnapshotHistory:
    """Reads and writes the history `topic` of the group in `config`."""

    def __init__(
        self, topic: str, config: Config, transport: Transport, producer: Producer, clock: Clock
    ) -> None:
        self._topic, self._config, self._clock = topic, config, clock
        self._transport, self._producer = transport, producer
        self._rate_limiter = TokenBucket(HISTORY_BYTES_PER_SECOND, _BURST_SECONDS, clock)
        self._last_payload_bytes = 0
        # For `erase_snapshots`, by partition: the next offset to read, and the live keys.
        self._scanned_offsets: dict[int, int] = {}
        self._live_keys: dict[int, set[bytes]] = {}

    def is_write_due(self, index: HistoryIndex, event_count: int, activity: ActivityState) -> bool:
        """Return whether a model with `event_count` events should follow `index.latest`."""
        if index.latest is None:
            return event_count > 0
        new_count = event_count - index.latest.event_count
        age = abs(self._clock.get_wall_time() - index.latest.time)
        is_significant = new_count >= min(_SIGNIFICANT_EVENT_COUNT, event_count / 20)
        if not new_count or activity == "shutting_down":
            return bool(new_count)
        if activity != "busy":
            # Only at the start of an idle period, so that an idle group writes nothing.
            return activity == "quiet" and is_significant and self._rate_limiter.get_tokens() > 0
        min_interval = max(_MIN_INTERVAL, self._last_payload_bytes / HISTORY_BYTES_PER_SECOND)
        return age >= (min_interval if is_significant else _MAX_INTERVAL)

    def write_snapshot(
        self, index: HistoryIndex, sections: Sections, event_count: int
    ) -> HistoryIndex:
        """Write `sections` durably to a slot that `index` does not use, and return a new index."""
        settings, now = self._config.checkpoint, self._clock.get_wall_time()
        last_retained_time = index.retained[-1].time if index.retained else 0.0
        is_retained = bool(
            settings.history
            and event_count
            and now - last_retained_time >= settings.history_interval
        )
        used_slots = {entry.slot for entry in index.entries}
        slots = (f"{'kept' if is_retained else 'latest'}/{n}" for n in range(len(used_slots) + 1))
        slot = next(slot for slot in slots if slot not in used_slots)
        # A separate partition keeps frequent snapshots from evicting the retained ones.
        partition = 1 if is_retained and self.partition_count > 1 else 0

        payload, kafka = snapshot.encode_snapshot(sections), self._config.kafka
        keys, values = chunks.split_payload(slot, payload, kafka.max_message_bytes)
        offsets = [
            self._producer.send_and_wait(self._topic, partition, key, value, kafka.request_timeout)
            for key, value in zip(keys, values, strict=True)
        ]
        self._last_payload_bytes = len(payload)
        self._rate_limiter.consume_tokens(len(payload))
        number = index.latest.number + 1 if index.latest else 1
        entry = HistoryEntry(
            number=number,
            time=now,
            event_count=event_count,
            slot=slot,
            partition=partition,
            first_offset=offsets[0],
            last_offset=offsets[-1],
            message_count=len(offsets),
            digest=_compute_digest(payload),
        )
        retained = (*index.retained, entry)[-settings.history :] if is_retained else index.retained
        return replace(index, latest=entry, retained=retained)

    def read_snapshot(self, entry: HistoryEntry) -> Sections | None:
        """Return the sections of `entry`, or None if they are no longer in the topic."""
        if (located := self._resolve_partition(entry)) is None:
            return None
        assembler = chunks.ChunkAssembler()
        try:
            for _, key, value in self._read_range(
                located.partition, entry.first_offset, entry.last_offset + 1
            ):
                payload = assembler.add_message(key, value or b"")
                if payload and _compute_digest(payload) == entry.digest:
                    return snapshot.decode_snapshot(payload, self._topic)
        except SnapshotError:  # a stale leader's chunks are interleaved with this snapshot's
            pass
        return None

    def repair_index(self, index: HistoryIndex) -> HistoryIndex:
        """Return `index` with each unknown partition resolved, less the entries that are lost."""
        retained = tuple(filter(None, map(self._resolve_partition, index.retained)))
        latest = index.latest and (
            self._resolve_partition(index.latest) or replace(index.latest, partition=0)
        )
        return replace(index, latest=latest, retained=retained)

    def read_latest_snapshot(self, index: HistoryIndex) -> Sections:
        """Return the newest readable snapshot of `index`, or no sections if there is none."""
        for entry in reversed(index.entries):
            if sections := self.read_snapshot(entry):
                return sections
        if index.latest:
            log.warning("%s has lost the model's sample. New events will refill it.", self._topic)
        return {}

    def erase_snapshots(self) -> None:
        """Send a tombstone for every key in the topic.

        The index is not enough: a slot can have chunks of an earlier, larger snapshot, and a
        corrupt model has no index. A repeated call reads only the messages added since.
        """
        for partition in range(self.partition_count):
            keys = self._live_keys.setdefault(partition, set())
            start = self._scanned_offsets.get(partition, 0)
            for offset, key, value in self._read_range(partition, start):
                (keys.discard if value is None else keys.add)(key)
                self._scanned_offsets[partition] = offset + 1
            self._producer.send(self._topic, sorted(keys), [None] * len(keys), partition=partition)

    @cached_property
    def partition_count(self) -> int:
        """The topic's partition count. A broker may not know a new topic yet, so this retries."""
        deadline = self._clock.get_monotonic_time() + self._config.kafka.request_timeout
        while not (count := self._transport.fetch_partition_count(self._topic)):
            if self._clock.get_monotonic_time() > deadline:
                raise TransportError(
                    f"The topic {self._topic} does not exist. Restart a worker to create it."
                )
            self._clock.sleep(_POLL_SECONDS)
        return count

    def _resolve_partition(self, entry: HistoryEntry) -> HistoryEntry | None:
        """Resolve a partition of -1, which format 1 can hold: the client chose the partition."""
        if entry.partition >= 0:
            return entry
        candidates = (replace(entry, partition=p) for p in range(self.partition_count))
        return next(filter(self.read_snapshot, candidates), None)

    def _read_range(
        self, partition: int, start: int, end: int = sys.maxsize
    ) -> Iterator[tuple[int, bytes, bytes | None]]:
        """Yield the offset, key and value of each message from `start` up to at least `end`."""
        timeout = self._config.kafka.request_timeout
        with closing(self._transport.create_reader(self._topic)) as reader:
            log_start, log_end = reader.fetch_offset_range(partition)
            start, end = max(start, log_start), min(end, log_end)
            if start >= end:
                return
            reader.seek(partition, start)
            deadline = self._clock.get_monotonic_time() + timeout
            while reader.get_position(partition) < end:
                if self._clock.get_monotonic_time() > deadline:
                    raise TransportError(
                        reader.get_connection_error() or f"Cannot read {self._topic}."
                    )
                for messages in reader.poll(min(end - start, _POLL_MESSAGES), _POLL_SECONDS):
                    keys = (key or b"" for key in messages.keys)
                    yield from zip(messages.offsets, keys, messages.values, strict=True)
                    deadline = self._clock.get_monotonic_time() + timeout


def _compute_digest(payload: bytes) -> bytes:
    """Hash the header only, which holds the checksum of the rest."""
    return hashlib.sha256(payload[:64]).digest()[:12]
