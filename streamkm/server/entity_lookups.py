"""Passes queries about entities from the HTTP server's thread to the worker's loop."""

from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

from streamkm.entities.queries import Query

LOOKUP_TIMEOUT = 5.0  # seconds; a partition has no owner during a rebalance or a restore
MAX_PENDING_LOOKUPS = 256  # bounds the time that the loop spends on them in one iteration

type EntityRecord = dict[str, Any]


class Lookup(NamedTuple):
    """A query, and the future for its result from `answer_query`."""

    query: Query
    future: Future[EntityRecord | None]


class LookupQueue:
    """The lookups that the loop has not taken yet. Each method is called by one thread."""

    def __init__(self) -> None:
        self._lookups: deque[Lookup] = deque(maxlen=MAX_PENDING_LOOKUPS)

    def submit_lookup(self, query: Query) -> Future[EntityRecord | None]:
        """Queue a lookup. If the queue is full, its oldest lookup is never answered."""
        lookup = Lookup(query, Future())
        self._lookups.append(lookup)
        return lookup.future

    def take_lookups(self) -> list[Lookup]:
        """Remove the queued lookups, and return those that a client still waits for."""
        lookups = [self._lookups.popleft() for _ in range(len(self._lookups))]
        return [lookup for lookup in lookups if lookup.future.set_running_or_notify_cancel()]
