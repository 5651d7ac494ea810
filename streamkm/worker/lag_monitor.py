"""Recommends the faster Kafka client when the default one cannot keep up."""

import logging

from streamkm.features.batch import Batch
from streamkm.timing import Clock, IntervalTimer

log = logging.getLogger(__name__)

# The warning needs this many messages of lag in this many consecutive checks.
_MIN_LAG, _MIN_LAGGING_CHECKS = 10_000, 10
# kafka-python's cost is per message, so it dominates below this many events in a message.
_MAX_EVENTS_PER_MESSAGE = 10
_WINDOW_SECONDS, _WARNING_INTERVAL = 60, 600


class LagMonitor:
    """Measures the events per message in windows of one minute. `client` is `kafka.client`."""

    def __init__(self, client: str, clock: Clock) -> None:
        self._is_default_client = client == "kafka-python"
        self._window_timer = IntervalTimer(_WINDOW_SECONDS, clock)
        self._warning_timer = IntervalTimer(_WARNING_INTERVAL, clock)
        self._event_count = self._message_count = self._lagging_check_count = 0

    def record_batch(self, batch: Batch) -> None:
        """Count a batch's events and messages."""
        self._event_count += len(batch)
        self._message_count += len(batch.message_range)

    def check_lag(self, lag: int) -> None:
        """Warn about a lasting `lag`, in messages, that the client causes. Call once a second."""
        self._lagging_check_count = self._lagging_check_count + 1 if lag > _MIN_LAG else 0
        has_small_messages = 0 < self._event_count < _MAX_EVENTS_PER_MESSAGE * self._message_count
        if (
            self._is_default_client
            and has_small_messages
            and self._lagging_check_count >= _MIN_LAGGING_CHECKS
            and self._warning_timer.is_due()
        ):
            log.warning(
                "This worker is %s messages behind. With so few events in a message, the "
                "kafka-python client can take most of its time. Set kafka.client: confluent, which "
                "is faster if the producers send small record batches, or raise their linger.ms, "
                "or send several events in each message.",
                f"{lag:,}",
            )
        if self._window_timer.is_due():
            self._event_count = self._message_count = 0
