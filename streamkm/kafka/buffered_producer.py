"""The producer logic that both client adapters share: queue accounting and failure handling."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from streamkm.errors import TransportError
from streamkm.kafka.base import DeliveryError, Headers
from streamkm.kafka.connection_settings import ConnectionSettings

BytesColumn = Sequence[bytes | None]

# The key of messages that carry no data. Every reader of a state topic ignores it.
MARKER_KEY = b"marker"
# How long `retry_refused` blocks the worker's loop. A slower response is seen by the next call.
_RETRY_WAIT_SECONDS = 1.0
# A flush checks this often for a failure, instead of waiting for the remaining messages.
_FAILURE_CHECK_SECONDS = 0.05


class DeliveryFailure(NamedTuple):
    """Why a message was not delivered.

    Attributes:
        cause: The client's error.
        refused_topic: The message's topic, if the broker responded with an error that is not
            retriable, such as TOPIC_AUTHORIZATION_FAILED. None after a timeout.
    """

    cause: object
    refused_topic: str | None = None


class _SendRequest(NamedTuple):
    topic: str
    keys: BytesColumn
    values: BytesColumn
    headers: Headers
    partition: int | None


class ClientProducer(Protocol):
    """The producer of a client library. Its methods raise only TransportError.

    Attributes:
        message_overhead_bytes: The memory of a queued message, excluding its key and value.
        failure: The first delivery failure, or None.
    """

    message_overhead_bytes: int
    failure: DeliveryFailure | None

    def enqueue_messages(
        self,
        topic: str,
        keys: BytesColumn,
        values: BytesColumn,
        headers: Headers,
        partition: int | None,
        timestamp_ms: int | None = None,
    ) -> None:
        """Queue messages as `base.Producer.send` does. `timestamp_ms` defaults to the present."""

    def enqueue_with_receipt(
        self, topic: str, partition: int, key: bytes, value: bytes
    ) -> list[int]:
        """Queue one message, and return a list that receives its offset on acknowledgement."""

    def wait_for_delivery(self, timeout: float) -> int:
        """Wait up to `timeout` for the queue to empty. Return the number of messages left."""

    def close(self) -> None:
        """Discard the queued messages and close the client."""


class BufferedProducer:
    """An implementation of `base.Producer`, which documents the methods.

    Args:
        settings: The connection settings.
        create_client: Creates the client library's producer, initially and after each failure.
    """

    def __init__(
        self,
        settings: ConnectionSettings,
        create_client: Callable[[ConnectionSettings], ClientProducer],
    ) -> None:
        self._settings, self._create_client = settings, create_client
        self._client: ClientProducer | None = create_client(settings)
        # The message count and byte count of each unacknowledged request, oldest first.
        self._pending_requests: deque[tuple[int, int]] = deque()
        self._pending_messages = self._pending_bytes = 0
        # An error that `send_and_wait` has raised, and the next `flush` must raise too.
        self._deferred_error: DeliveryError | None = None
        # By topic: the size and content of the largest request since the queue was last empty.
        self._largest_requests: dict[str, tuple[int, _SendRequest]] = {}
        self._refused_request: _SendRequest | None = None
        self._refusal_message = ""

    def send(
        self,
        topic: str,
        keys: BytesColumn,
        values: BytesColumn,
        headers: Headers = (),
        partition: int | None = None,
    ) -> None:
        """Queue one message for each key and value, without blocking."""
        if values:
            self._enqueue_request(_SendRequest(topic, keys, values, headers, partition))

    def send_marker(self, topic: str, partition: int, timestamp: float) -> None:
        """Queue a tombstone for `MARKER_KEY` with `timestamp`, in epoch seconds."""
        request = _SendRequest(topic, [MARKER_KEY], [None], (), partition)
        self._enqueue_request(request, timestamp_ms=round(timestamp * 1000))

    def retry_refused(self) -> None:
        """Report a failed delivery, or resend the request that a broker refused.

        A worker reads no input while this raises. Otherwise each attempt would repeat its output
        to the topics that do accept it. The largest unacknowledged request for the topic is the
        one to resend, because it also reproduces MESSAGE_TOO_LARGE.

        Raises:
            DeliveryError: A message failed. No flush may follow it, as is the case for a claim.
            TransportError: The broker has not accepted the request yet.
        """
        if self._refused_request is None:
            self._poll_deliveries(0)
            self._raise_failure()
            return
        try:
            if not self._pending_requests:
                self._enqueue_request(self._refused_request)
            self._wait_until_empty(time.monotonic() + _RETRY_WAIT_SECONDS)
        except TransportError:
            raise TransportError(self._refusal_message) from None
        self._refused_request = None

    def is_full(self) -> bool:
        """Return whether the unacknowledged messages exceed `kafka.queue_bytes`."""
        if self._pending_bytes > self._settings.config.queue_bytes:
            self._poll_deliveries(0)
        return self._pending_bytes > self._settings.config.queue_bytes

    def send_and_wait(
        self, topic: str, partition: int, key: bytes, value: bytes, timeout: float
    ) -> int:
        """Send one message after all earlier ones are acknowledged, and return its offset."""
        deadline = time.monotonic() + timeout
        try:
            self._wait_until_empty(deadline)
        except DeliveryError as error:
            self._deferred_error = error
            raise
        client = self._register_request(_SendRequest(topic, [key], [value], (), partition))
        # A late retry must not overwrite `key`, so it sends padding of the same size.
        padding = _SendRequest(topic, [MARKER_KEY], [bytes(len(value))], (), partition)
        self._largest_requests[topic] = len(value), padding
        receipt = client.enqueue_with_receipt(topic, partition, key, value)
        self._wait_until_empty(deadline)
        return receipt[0]

    def flush(self, timeout: float) -> None:
        """Wait up to `timeout` until all messages are acknowledged."""
        deferred_error, self._deferred_error = self._deferred_error, None
        if deferred_error is not None:
            raise deferred_error
        self._wait_until_empty(time.monotonic() + timeout)

    def close(self) -> None:
        """Discard the queued messages and close the client. A later send creates a new one."""
        if self._client is not None:
            self._client.close()
        self._client, self._pending_messages, self._pending_bytes = None, 0, 0
        self._pending_requests.clear()
        self._largest_requests.clear()

    def _enqueue_request(self, request: _SendRequest, timestamp_ms: int | None = None) -> None:
        try:
            self._register_request(request).enqueue_messages(*request, timestamp_ms)
        except TransportError as error:
            if error.retriable and self._client is not None:  # such as an unauthorized topic
                self._refused_request, self._refusal_message = request, str(error)
                self.close()
            raise DeliveryError(str(error), retriable=error.retriable) from None

    def _register_request(self, request: _SendRequest) -> ClientProducer:
        """Check the message sizes, count the request as pending, and return the client."""
        topic, keys, values = request.topic, request.keys, request.values
        max_bytes = self._settings.config.max_message_bytes
        sizes = [list(map(len, filter(None, column))) for column in (keys, values)]
        byte_count = sum(map(sum, sizes))
        if byte_count > max_bytes and sum(max(column, default=0) for column in sizes) > max_bytes:
            largest_bytes = max(
                len(key or b"") + len(value or b"") for key, value in zip(keys, values, strict=True)
            )
            if largest_bytes > max_bytes:
                raise DeliveryError(
                    f"A message of {largest_bytes:,} bytes for {topic} is over the limit of "
                    f"{max_bytes:,}. Raise kafka.max_message_bytes, and the topic's "
                    "max.message.bytes.",
                    retriable=False,
                )
        self._poll_deliveries(0)
        client = self._client = self._client or self._create_client(self._settings)
        if byte_count >= self._largest_requests.get(topic, (0,))[0]:
            self._largest_requests[topic] = byte_count, request
        byte_count += client.message_overhead_bytes * len(values)
        self._pending_requests.append((len(values), byte_count))
        self._pending_messages += len(values)
        self._pending_bytes += byte_count
        return client

    def _poll_deliveries(self, timeout: float) -> int:
        """Remove the acknowledged requests, and return the number of unacknowledged messages."""
        queued_count = self._client.wait_for_delivery(timeout) if self._client else 0
        requests = self._pending_requests
        while requests and self._pending_messages - requests[0][0] >= queued_count:
            message_count, byte_count = requests.popleft()
            self._pending_messages -= message_count
            self._pending_bytes -= byte_count
        return queued_count

    def _wait_until_empty(self, deadline: float) -> None:
        while self._client is not None:
            timeout = min(_FAILURE_CHECK_SECONDS, max(0, deadline - time.monotonic()))
            queued_count = self._poll_deliveries(timeout)
            self._raise_failure()
            if not queued_count:
                self._largest_requests.clear()
                return
            if time.monotonic() >= deadline:
                cause = f"{queued_count:,} messages are still not acknowledged"
                raise self._settings.make_error(cause)

    def _raise_failure(self) -> None:
        if self._client is None or (failure := self._client.failure) is None:
            return
        message = f"A message was not delivered. {self._settings.format_error(failure.cause)}"
        if failure.refused_topic is not None:
            self._refused_request = self._largest_requests[failure.refused_topic][1]
            self._refusal_message = message
        self.close()  # a failure can leave an idempotent producer unusable
        raise DeliveryError(message)
