"""Queries the entity partitions from the server's event loop, through the worker's loop."""

import asyncio
import time
from itertools import batched

from aiohttp import web

from streamkm.entities.queries import MAX_MEMBER_COUNT, FlowsQuery, MembersQuery, Query
from streamkm.server.entity_lookups import LOOKUP_TIMEOUT, MAX_PENDING_LOOKUPS, EntityRecord
from streamkm.server.status import Status
lazy from streamkm.entities.flows import Flow
lazy from streamkm.entities.records import parse_entity_id

_FLOWS_TTL = 5.0  # seconds for which all viewers share one response from each partition
_MAX_CONCURRENT_QUERIES = MAX_PENDING_LOOKUPS // 4
_MAX_MEMBER_PARTITIONS = 16  # searched for example members; ids are hashed, so any will do


class EntityClient:
    """Sends queries to the owners of the entity partitions of `status`.

    Every method raises `web.HTTPServiceUnavailable` if an owner does not answer in time.
    """

    def __init__(self, status: Status) -> None:
        self._status = status
        self._flows: list[Flow] = []
        self._flows_expire_at, self._flows_lock = 0.0, asyncio.Lock()

    def get_partition_count(self) -> int:
        """Return the number of entity partitions. A file run has one."""
        snapshot = self._status.snapshot
        table = snapshot.progress.entity_table if snapshot else None
        return table.partition_count if table else 1

    async def fetch_entity(self, id_text: str) -> EntityRecord:
        """Return the record of the entity `id_text`, or raise `web.HTTPNotFound`."""
        if record := await self._send_query(parse_entity_id(id_text)):
            return record
        raise web.HTTPNotFound(text="There is no entity with this id.")

    async def fetch_flows(self) -> list[Flow]:
        """Return the flows of every partition."""
        async with self._flows_lock:
            if time.monotonic() >= self._flows_expire_at:
                flows: list[Flow] = []
                queries = map(FlowsQuery, range(self.get_partition_count()))
                for batch in batched(queries, _MAX_CONCURRENT_QUERIES, strict=False):
                    for answer in await asyncio.gather(*map(self._send_query, batch)):
                        flows += map(Flow._make, answer.get("flows", ()))
                self._flows, self._flows_expire_at = flows, time.monotonic() + _FLOWS_TTL
        return self._flows

    async def fetch_members(self, cluster: int, generation: int) -> list[EntityRecord]:
        """Return the records of up to `MAX_MEMBER_COUNT` entities of a segment."""
        members: list[EntityRecord] = []
        for partition in range(min(self.get_partition_count(), _MAX_MEMBER_PARTITIONS)):
            answer = await self._send_query(MembersQuery(partition, cluster, generation))
            members += answer.get("members", ())
            if len(members) >= MAX_MEMBER_COUNT:
                break
        return members[:MAX_MEMBER_COUNT]

    async def _send_query(self, query: Query) -> EntityRecord:
        future = self._status.entity_lookups.submit_lookup(query)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), LOOKUP_TIMEOUT) or {}
        except TimeoutError:
            raise web.HTTPServiceUnavailable(
                text=f"The owner of an entity partition did not answer within {LOOKUP_TIMEOUT:g} "
                "s. Retry after the group has rebalanced.",
                headers={"Retry-After": "1"},
            ) from None
