"""Answers the HTTP server's queries. Workers ask each other through the lookups topic."""

import uuid
from contextlib import ExitStack, closing, suppress

import msgspec

from streamkm.entities.queries import Query, answer_query
from streamkm.kafka.base import Transport
from streamkm.server.entity_lookups import LOOKUP_TIMEOUT, EntityRecord, Lookup
from streamkm.storage import topics
from streamkm.storage.entities.partitioner import compute_partition
from streamkm.timing import IntervalTimer
from streamkm.worker.entities.task import EntityTask, TaskResources
from streamkm.worker.entities.task_manager import TaskManager

_POLL_INTERVAL = 0.02  # seconds
_RESEND_INTERVAL = 1.0  # seconds; the partition may have had no owner
_MAX_POLL_MESSAGES = 256


class _Request(msgspec.Struct, tag="request"):
    token: bytes
    query: Query = msgspec.field(name="entity_id")


class _Response(msgspec.Struct, tag="response"):
    token: bytes
    record: EntityRecord | None


_decode_message = msgspec.msgpack.Decoder(_Request | _Response).decode


class LookupService:
    """Serves this worker's lookups, and other workers' lookups of the tasks of `manager`.

    Args:
        resources: The worker's shared objects.
        manager: Holds the tasks.
        transport: Creates the reader.
        stack: Closes it.
    """

    def __init__(
        self, resources: TaskResources, manager: TaskManager, transport: Transport, stack: ExitStack
    ) -> None:
        self._resources, self._manager, self._clock = resources, manager, resources.clock
        self._topic = topics.get_lookups_topic(resources.config).name
        self._reader = stack.enter_context(closing(transport.create_reader(self._topic)))
        self._is_positioned = False
        self._poll_timer = IntervalTimer(_POLL_INTERVAL, self._clock)
        self._resend_timer = IntervalTimer(_RESEND_INTERVAL, self._clock)
        self._pending: dict[bytes, tuple[Lookup, float]] = {}  # by token, with the deadline

    def serve_lookups(self) -> None:
        """Answer or forward the new lookups, and process the messages of the lookups topic."""
        if not self._is_positioned:
            self._reader.seek(0, self._reader.fetch_offset_range(0)[1])
            self._is_positioned = True
        now = self._clock.get_monotonic_time()
        if self._resend_timer.is_due():
            pending, self._pending = self._pending, {}
            for token, (lookup, deadline) in pending.items():
                if now < deadline:
                    self._route_lookup(token, lookup, deadline)
        for lookup in self._resources.status.entity_lookups.take_lookups():
            self._route_lookup(uuid.uuid4().bytes, lookup, now + LOOKUP_TIMEOUT)
        if self._poll_timer.is_due():
            for messages in self._reader.poll(_MAX_POLL_MESSAGES, 0):
                for value in messages.values:
                    with suppress(msgspec.DecodeError):  # as for the producer's markers
                        self._handle_message(_decode_message(value or b""))

    def _route_lookup(self, token: bytes, lookup: Lookup, deadline: float) -> None:
        if task := self._find_task(lookup.query):
            lookup.future.set_result(self._answer_query(task, lookup.query))
        else:
            self._pending[token] = lookup, deadline
            self._send_message(_Request(token, lookup.query))

    def _handle_message(self, message: _Request | _Response) -> None:
        if isinstance(message, _Response):
            if message.token in self._pending:
                self._pending.pop(message.token)[0].future.set_result(message.record)
        elif task := self._find_task(message.query):
            self._send_message(_Response(message.token, self._answer_query(task, message.query)))

    def _send_message(self, message: _Request | _Response) -> None:
        value = msgspec.msgpack.encode(message)
        # A larger message would stop the worker. The lookup times out instead.
        if len(value) <= self._resources.config.kafka.max_message_bytes:
            self._resources.producer.send(self._topic, [None], [value], partition=0)

    def _find_task(self, query: Query) -> EntityTask | None:
        table = self._manager.table
        if table is None:
            return None
        if isinstance(query, bytes):
            return self._manager.tasks.get(compute_partition(query, table.partition_count))
        return self._manager.tasks.get(query.partition)

    def _answer_query(self, task: EntityTask, query: Query) -> EntityRecord | None:
        return answer_query(task.partition, query, self._resources.schema)
