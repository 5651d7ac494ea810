"""The endpoints that edit the group's model. They work as `streamkm model` does, on any worker."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor

import msgspec
from aiohttp import web

from streamkm.alerting.records import Decision
from streamkm.config import Config
from streamkm.errors import InputError
from streamkm.server.access import check_same_origin
from streamkm.server.responses import (
    CLUSTER_PATTERN,
    create_json_response,
    require_cluster,
    require_profile,
)
from streamkm.server.status import Status
lazy from streamkm.storage import edits


class _NameRequest(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    generation: int | None = None  # if set, the request fails for any other generation


class _DecisionRequest(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    decision: Decision


class EditRoutes:
    """The handlers that write.

    Args:
        config: The worker's configuration.
        status: Its state.
        executor: One thread, which waits until the group has committed an edit.
        is_file_run: Whether there is no group. A file run holds the lock of its model file.
    """

    def __init__(
        self, config: Config, status: Status, executor: Executor, *, is_file_run: bool
    ) -> None:
        self._config, self._status, self._executor = config, status, executor
        self._is_file_run = is_file_run

    def list_routes(self) -> list[web.RouteDef]:
        """Return the definitions of these routes."""
        return [
            web.post(f"/api/segments/{CLUSTER_PATTERN}/name", self.name_segment),
            web.post("/api/incidents/decision", self.decide_incident),
        ]

    async def name_segment(self, request: web.Request) -> web.Response:
        """Set or remove a segment's name, and respond once that is durable."""
        body = await self._parse_request(request, _NameRequest)
        cluster, generation = require_cluster(request, self._status.profile)
        if body.generation not in (None, generation):
            raise web.HTTPConflict(
                text=f"Cluster {cluster} has generation {generation}, not {body.generation}. It "
                "describes another segment, so check its profile before naming it."
            )
        await self._run_edit(lambda: edits.set_segment_name(self._config, None, cluster, body.name))
        return create_json_response({"cluster": cluster, "name": body.name.strip() or None})

    async def decide_incident(self, request: web.Request) -> web.Response:
        """Accept or reject an incident, and respond once that is durable."""
        body = await self._parse_request(request, _DecisionRequest)
        require_profile(self._status.profile)
        await self._run_edit(
            lambda: edits.decide_incident(self._config, None, body.key, body.decision)
        )
        return create_json_response(body)

    async def _parse_request[T](self, request: web.Request, body_type: type[T]) -> T:
        check_same_origin(request)
        if self._is_file_run:
            raise web.HTTPConflict(
                text="A file run's model cannot be edited while it runs. Afterwards, use "
                "`streamkm model name` or `streamkm incidents` with --model."
            )
        try:
            return msgspec.json.decode(await request.read(), type=body_type)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"The request body is invalid: {error}.") from None

    async def _run_edit(self, submit_edit: Callable[[], object]) -> None:
        await asyncio.wrap_future(self._executor.submit(submit_edit))
