"""The bounded queue of the notices that one destination has not acknowledged."""

from collections import Counter
from collections.abc import Iterable

import msgspec

# About 5,000 notices. Every snapshot contains the queue, so its size must be bounded.
MAX_QUEUE_BYTES = 4 << 20


class QueuedNotice(msgspec.Struct, frozen=True):
    """An incident notice that awaits delivery. The field names are part of the snapshot format.

    Attributes:
        id: The notice's id, which is the same in a redelivery.
        key: The incident's key. The notices of one key are delivered in order.
        body: The notice as JSON.
        enqueue_time: The wall time at which it was queued, in epoch seconds.
    """

    id: str
    key: str
    body: bytes
    enqueue_time: float


class DeliveryQueue:
    """A FIFO queue of at most MAX_QUEUE_BYTES of notice bodies. Not thread-safe."""

    def __init__(self, notices: Iterable[QueuedNotice] = ()) -> None:
        self._notices = {notice.id: notice for notice in notices}
        self._byte_count = sum(len(notice.body) for notice in self._notices.values())
        self._refusal_counts = Counter[str]()  # by incident key

    def __len__(self) -> int:
        return len(self._notices)

    def list_notices(self) -> list[QueuedNotice]:
        """Return the notices, oldest first."""
        return list(self._notices.values())

    def get_oldest(self) -> QueuedNotice | None:
        """Return the notice that was queued first, or None if the queue is empty."""
        return next(iter(self._notices.values()), None)

    def add_notice(self, notice: QueuedNotice) -> int:
        """Append `notice` unless it is queued, and return how many of the oldest were dropped."""
        if self._notices.setdefault(notice.id, notice) is not notice:
            return 0
        self._byte_count += len(notice.body)
        dropped_count = 0
        while self._byte_count > MAX_QUEUE_BYTES and (oldest := self.get_oldest()):
            self.remove_notice(oldest)
            dropped_count += 1
        return dropped_count

    def remove_notice(self, notice: QueuedNotice) -> None:
        """Remove `notice` if it is still queued."""
        if self._notices.pop(notice.id, None):
            self._byte_count -= len(notice.body)
            del self._refusal_counts[notice.key]

    def defer_incident(self, key: str) -> None:
        """Order the notices of `key` after the others, because the endpoint refuses their body."""
        self._refusal_counts[key] += 1

    def list_candidates(self) -> list[QueuedNotice]:
        """Return the oldest notice of each incident, in the order in which to try them."""
        first_by_key: dict[str, QueuedNotice] = {}
        for notice in self._notices.values():
            first_by_key.setdefault(notice.key, notice)
        return sorted(first_by_key.values(), key=lambda notice: self._refusal_counts[notice.key])
