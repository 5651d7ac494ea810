"""Connects the leader's incident notices and snapshots to the delivery threads.

A notice moves from the outbox to each destination's queue within one snapshot, and leaves a queue
only after its acknowledgment. A crash can therefore repeat a delivery, but cannot lose one.
"""

import logging
from collections.abc import Callable
from pathlib import Path

import msgspec

from streamkm.alerting.delivery.alertmanager import AlertmanagerDestination
from streamkm.alerting.delivery.destination import Destination
from streamkm.alerting.delivery.queue import QueuedNotice
from streamkm.alerting.delivery.sender import Sender
from streamkm.alerting.incidents import IncidentTracker
from streamkm.config import Config
from streamkm.errors import TransportError
from streamkm.server.status import Status
from streamkm.storage import delivery_queues, snapshot
from streamkm.storage.checkpoint import PendingNotice
from streamkm.storage.snapshot import Sections
from streamkm.timing import Clock
from streamkm.worker.publisher import build_notice_record

log = logging.getLogger(__name__)

# The seconds without a delivery after which a file run ends. Without a model file the queue would
# be lost, so the run outlasts an outage of one minute.
STORED_DRAIN_TIMEOUT, UNSTORED_DRAIN_TIMEOUT = 10.0, 75.0
_SHUTDOWN_DRAIN_SHARE = 0.6  # of checkpoint.stop_timeout, after a signal
_DRAIN_POLL_INTERVAL = 0.02  # seconds


class IncidentDispatcher:
    """Owns a `Sender` for each configured destination. Only a leader's queues hold notices.

    Args:
        config: Supplies the `alerts` section.
        status: Receives the senders' metrics.
        clock: The time source.
    """

    def __init__(self, config: Config, status: Status, clock: Clock) -> None:
        self._clock, self._stop_timeout = clock, config.checkpoint.stop_timeout
        self._alertmanager: AlertmanagerDestination | None = None
        destinations = []
        if url := config.alerts.webhook.url:
            destinations.append(Destination("webhook", url))
        if url := config.alerts.alertmanager.url:
            self._alertmanager = AlertmanagerDestination(url, config.kafka.group, clock)
            destinations.append(self._alertmanager)
        self._senders = {d.name: Sender(d, clock) for d in destinations}
        self._unconfigured_queues: delivery_queues.QueuesByDestination = {}
        self._encoded_sections: Sections = {}  # cached, because a full queue is large
        status.delivery_stats = {name: sender.stats for name, sender in self._senders.items()}

    @property
    def has_changes(self) -> bool:
        """Whether a queue has changed since `to_sections` or `load_queues`."""
        return any(sender.has_changes for sender in self._senders.values())

    def load_queues(self, sections: Sections) -> None:
        """Deliver the queues in a new leader's `sections`. Empty `sections` stop the delivery."""
        queues = delivery_queues.decode_queues(sections)
        self._encoded_sections = delivery_queues.select_section(sections)
        for name, sender in self._senders.items():
            sender.load_queue(queues.pop(name, []))
        self._unconfigured_queues = {name: queue for name, queue in queues.items() if queue}
        for name, queue in self._unconfigured_queues.items():
            log.warning(
                "%d incident notices stay queued until alerts.%s.url is set.", len(queue), name
            )
        if self._alertmanager:
            self._alertmanager.open_incidents = []

    def to_sections(self) -> Sections:
        """Encode the queues for a snapshot."""
        if self.has_changes:
            queues = {name: sender.copy_for_snapshot() for name, sender in self._senders.items()}
            queues |= self._unconfigured_queues
            self._encoded_sections = delivery_queues.encode_queues(queues)
        return self._encoded_sections

    def enqueue_notices(self, pending_notices: list[PendingNotice]) -> None:
        """Queue the incident notices among `pending_notices`, which a durable snapshot holds."""
        for pending in pending_notices:
            if self._senders and pending.notice.kind == "incident":
                record = build_notice_record(pending)
                notice = QueuedNotice(
                    id=pending.id,
                    key=record["key"],
                    body=msgspec.json.encode(record),
                    enqueue_time=self._clock.get_wall_time(),
                )
                for sender in self._senders.values():
                    sender.add_notice(notice)

    def update_open_incidents(self, incidents: IncidentTracker) -> None:
        """Refresh the open `incidents` of the latest durable snapshot from now on."""
        if self._alertmanager:
            records = incidents.list_incidents()
            self._alertmanager.open_incidents = [r for r in records if r.state == "open"]

    def drain_queues(self, model_path: Path | None, stop: Callable[[], bool]) -> None:
        """Wait for the deliveries at the end of a file run, and store those that remain.

        Args:
            model_path: The run's locked model file, if any.
            stop: Returns True once a signal has asked the run to stop.

        Raises:
            TransportError: Notices remain, and there is no model file to store them in.
        """
        if not (self.has_changes or self._count_queued()):
            return
        if model_path is None or not model_path.exists():
            if undelivered := self._wait_for_deliveries(UNSTORED_DRAIN_TIMEOUT, stop):
                raise TransportError(
                    f"{undelivered} Check the endpoint. With --model, the next run delivers them."
                )
            return
        if undelivered := self._wait_for_deliveries(STORED_DRAIN_TIMEOUT, stop):
            log.warning("%s The next run with %s delivers them.", undelivered, model_path)
        snapshot.write_snapshot(model_path, snapshot.read_snapshot(model_path) | self.to_sections())

    def close(self) -> None:
        """End the delivery threads."""
        for sender in self._senders.values():
            sender.close()

    def _count_queued(self) -> int:
        return sum(sender.stats.queued_count for sender in self._senders.values())

    def _wait_for_deliveries(self, timeout: float, stop: Callable[[], bool]) -> str | None:
        """Wait until no notice is delivered for `timeout` seconds. Describe those that remain."""
        clock, previous_count = self._clock, 0
        progress_time = running_time = clock.get_monotonic_time()
        while queued_count := self._count_queued():
            now = clock.get_monotonic_time()
            if queued_count != previous_count:
                previous_count, progress_time = queued_count, now
            if not stop():
                running_time = now
            is_stop_due = now - running_time >= _SHUTDOWN_DRAIN_SHARE * self._stop_timeout
            if is_stop_due or now - progress_time >= timeout:
                counts = [
                    f"{sender.stats.queued_count} to alerts.{name}.url"
                    for name, sender in self._senders.items()
                    if sender.stats.queued_count
                ]
                return f"Incident notices were not delivered: {' and '.join(counts)}."
            clock.sleep(_DRAIN_POLL_INTERVAL)
        return None
