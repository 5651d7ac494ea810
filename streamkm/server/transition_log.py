"""Finds an entity's recent transitions: in the group's topic, or in the memory of a file run."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Any

import msgspec

from streamkm.config import Config
from streamkm.errors import TransportError
lazy from streamkm.entities.transitions import Transitions
lazy from streamkm.kafka import create_cluster
lazy from streamkm.storage.entities.partitioner import compute_partition

SEARCHED_TRANSITION_COUNT = 100_000  # of all entities of a partition; bounds one search
MAX_LISTED_TRANSITIONS = 20
_MAX_BATCH_COUNT = 8192  # a small batch takes about a kilobyte, whatever its length
_POLL_TIMEOUT, _MAX_POLL_MESSAGES = 0.1, 10_000


class TransitionLog:
    """The latest transitions of a file run. One thread adds them, and any thread may search."""

    def __init__(self) -> None:
        self._batches: deque[Transitions] = deque()
        self._transition_count = 0

    def add_transitions(self, transitions: Transitions) -> None:
        """Append `transitions`, and drop the oldest batches that are beyond the limits."""
        batches = self._batches
        batches.append(transitions)
        self._transition_count += len(transitions)
        while (
            self._transition_count - len(batches[0]) >= SEARCHED_TRANSITION_COUNT
            or len(batches) > _MAX_BATCH_COUNT
        ):
            self._transition_count -= len(batches.popleft())

    def find_transitions(self, entity_id: bytes) -> list[dict[str, Any]]:
        """Return the latest records of the entity with a canonical id, newest first."""
        return _decode_latest(
            line
            for batch in self._batches.copy()
            if entity_id in (keys := batch.list_keys())
            for key, line in zip(keys, batch.encode_json_lines().splitlines(), strict=True)
            if key == entity_id
        )


def read_topic_transitions(
    config: Config, topic: str, entity_id: bytes, entity_partition_count: int
) -> list[dict[str, Any]]:
    """Return an entity's latest records in the transitions `topic`, newest first.

    Args:
        config: The group's configuration.
        topic: Only the end of the entity's partition is read.
        entity_id: The canonical id.
        entity_partition_count: The number of entity partitions, which share those of `topic`.

    Raises:
        TransportError: The topic cannot be read within `kafka.request_timeout`.
    """
    deadline, values = time.monotonic() + config.kafka.request_timeout, list[bytes]()
    with (
        closing(create_cluster(config.kafka)) as cluster,
        closing(cluster.create_reader(topic)) as reader,
    ):
        partition = compute_partition(entity_id, entity_partition_count)
        partition %= max(cluster.fetch_partition_count(topic), 1)
        start_offset, end_offset = reader.fetch_offset_range(partition)
        reader.seek(partition, max(start_offset, end_offset - SEARCHED_TRANSITION_COUNT))
        while reader.get_position(partition) < end_offset:
            if time.monotonic() > deadline:
                raise TransportError(reader.get_connection_error() or f"Cannot read {topic}.")
            for messages in reader.poll(_MAX_POLL_MESSAGES, _POLL_TIMEOUT):
                pairs = zip(messages.keys, messages.values, strict=True)
                values += [value for key, value in pairs if key == entity_id and value]
    return _decode_latest(values)


def _decode_latest(values: Iterable[bytes]) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    for value in values:
        with suppress(msgspec.DecodeError):  # another application's record
            record = msgspec.json.decode(value, type=dict[str, Any])
            if not record.get("time") or record not in records[-MAX_LISTED_TRANSITIONS:]:
                records.append(record)  # a crash can repeat records
    return records[::-1][:MAX_LISTED_TRANSITIONS]
