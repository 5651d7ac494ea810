"""The thread that delivers one destination's queue."""

import logging
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from streamkm.alerting.delivery.destination import Destination
from streamkm.alerting.delivery.endpoint import BodyRefusedError
from streamkm.alerting.delivery.queue import MAX_QUEUE_BYTES, DeliveryQueue, QueuedNotice
from streamkm.errors import TransportError
from streamkm.timing import Backoff, Clock, IntervalTimer

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.1  # seconds between checks of the backoff and of the destination's timers
_OVERFLOW_LOG_INTERVAL = 60  # seconds


@dataclass
class DeliveryStats:
    """The metrics of one destination.

    Attributes:
        delivered_count: The notices that the endpoint has acknowledged.
        failure_count: The failed requests.
        dropped_count: The notices that were removed from a full queue.
        queued_count: The notices in the queue.
        oldest_enqueue_time: When the oldest of them was queued, in epoch seconds; None if empty.
    """

    delivered_count: int = 0
    failure_count: int = 0
    dropped_count: int = 0
    queued_count: int = 0
    oldest_enqueue_time: float | None = None


class Sender:
    """Sends one request at a time, and retries with exponential backoff. Thread-safe.

    No method waits for a request. One thread serves every term of leadership, so that a request
    from an earlier term cannot overtake a later one.

    Args:
        destination: Makes the requests.
        clock: Times the backoff.

    Attributes:
        stats: The current metrics.
        has_changes: Whether the queue has changed since `copy_for_snapshot` or `load_queue`.
    """

    def __init__(self, destination: Destination, clock: Clock) -> None:
        self.destination, self.stats, self.has_changes = destination, DeliveryStats(), False
        self._queue, self._lock = DeliveryQueue(), threading.Lock()
        self._backoff = Backoff(clock)
        self._overflow_timer = IntervalTimer(_OVERFLOW_LOG_INTERVAL, clock)
        self._closed = threading.Event()
        threading.Thread(target=self._run_loop, name=destination.name, daemon=True).start()

    def load_queue(self, notices: Iterable[QueuedNotice]) -> None:
        """Replace the queue with the `notices` of a snapshot."""
        with self._lock:
            self._queue = DeliveryQueue(notices)
            self._record_change()
            self.has_changes = False

    def add_notice(self, notice: QueuedNotice) -> None:
        """Queue `notice`. A full queue drops its oldest notices."""
        with self._lock:
            dropped_count = self._queue.add_notice(notice)
            self.stats.dropped_count += dropped_count
            self._record_change()
        if dropped_count and self._overflow_timer.is_due():
            log.error(
                "The queue of alerts.%s.url exceeds %d bytes, so its oldest notices are dropped. "
                "Restore the endpoint.",
                self.destination.name,
                MAX_QUEUE_BYTES,
            )

    def copy_for_snapshot(self) -> list[QueuedNotice]:
        """Return the unacknowledged notices, oldest first, and reset `has_changes`."""
        with self._lock:
            self.has_changes = False
            return self._queue.list_notices()

    def close(self) -> None:
        """End the thread after its current request."""
        self._closed.set()

    def _run_loop(self) -> None:
        while not self._closed.is_set():
            try:
                if self._backoff.is_waiting or not self._send_next_request():
                    self._closed.wait(_POLL_INTERVAL)
                else:
                    self._backoff.record_success()
            except TransportError as error:
                self.stats.failure_count += 1
                self._backoff.record_failure(error)

    def _send_next_request(self) -> bool:
        """Make one request if any is due, and return whether one was made."""
        if self.destination.refresh_if_due():
            return True
        with self._lock:
            candidates = self._queue.list_candidates()
        if (notice := next(filter(self.destination.can_send, candidates), None)) is None:
            return False
        try:
            self.destination.send_notice(notice)
        except BodyRefusedError:
            with self._lock:
                self._queue.defer_incident(notice.key)
            raise
        with self._lock:
            self._queue.remove_notice(notice)
            self.stats.delivered_count += 1
            self._record_change()
        return True

    def _record_change(self) -> None:
        oldest = self._queue.get_oldest()
        self.has_changes = True
        self.stats.oldest_enqueue_time = oldest.enqueue_time if oldest else None
        self.stats.queued_count = len(self._queue)
