"""The live page, and the JSON under `/page/` that its views load. That JSON is not a stable API."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor

import msgspec
from aiohttp import web

from streamkm.config import Config
from streamkm.server import page
from streamkm.server.entity_client import EntityClient
from streamkm.server.page_data import (
    build_entity_data,
    build_example_events,
    build_flow_data,
    has_entities,
)
from streamkm.server.page_state import PageState
from streamkm.server.response_cache import CachedResponse
from streamkm.server.responses import (
    CLUSTER_PATTERN,
    JSON_CONTENT_TYPE,
    create_json_response,
    require_cluster,
    require_entities,
    require_profile,
)
from streamkm.server.status import Status
from streamkm.server.transition_log import TransitionLog, read_topic_transitions
from streamkm.server.trends import select_segment_trend
from streamkm.storage.topics import get_membership_topics
lazy from streamkm.entities.records import parse_entity_id


class PageRoutes:
    """The read-only handlers of the page.

    Args:
        config: The worker's configuration.
        status: The state that the page shows.
        entity_client: Reaches the entity partitions.
        page_executor: One thread, for all computations.
        broker_executor: One thread, for reads that block during a broker outage.
        is_file_run: Whether there is no group.
    """

    def __init__(
        self,
        config: Config,
        status: Status,
        *,
        entity_client: EntityClient,
        page_executor: Executor,
        broker_executor: Executor,
        is_file_run: bool,
    ) -> None:
        self._config, self._status, self._entity_client = config, status, entity_client
        self._page_executor, self._broker_executor = page_executor, broker_executor
        self._state = PageState(config, status, broker_executor, is_file_run=is_file_run)
        self._response = CachedResponse(lambda: msgspec.json.encode(self._state.build_page_data()))
        if is_file_run:
            status.entities.transition_log = TransitionLog()

    def list_routes(self) -> list[web.RouteDef]:
        """Return the definitions of these routes."""
        return [
            web.get("/", self.get_page),
            web.get("/plotly.js", self.get_plotly_script),
            web.get("/page.json", self.get_page_data),
            web.get("/page/flows", self.get_flows),
            web.get(f"/page/segments/{CLUSTER_PATTERN}/trend", self.get_trend),
            web.get(f"/page/segments/{CLUSTER_PATTERN}/members", self.get_members),
            # The id is in the query, because a browser normalizes a path such as "..".
            web.get("/page/entity", self.get_entity),
            web.get("/page/transitions", self.get_transitions),
        ]

    async def get_page(self, _: web.Request) -> web.Response:
        """Respond with the HTML of the live page."""
        headers = {"Content-Security-Policy": page.build_live_policy()}
        return web.Response(text=page.render_live_page(), content_type="text/html", headers=headers)

    async def get_plotly_script(self, _: web.Request) -> web.Response:
        """Stream plotly.js from its file, so that a slow client holds no copy of it in memory."""
        return web.Response(
            body=page.get_plotly_path().open("rb"),
            content_type="text/javascript",
            headers={"Cache-Control": "private, max-age=86400", "Content-Disposition": "inline"},
        )

    async def get_page_data(self, _: web.Request) -> web.Response:
        """Respond with the JSON that the live page polls."""
        body = await self._run_on_page_thread(self._response.get_body)
        return web.Response(body=body, content_type=JSON_CONTENT_TYPE)

    async def get_flows(self, _: web.Request) -> web.Response:
        """Respond with the group's number of transitions between each pair of segments."""
        require_entities(self._status.profile)
        flows = await self._entity_client.fetch_flows()
        profile = require_profile(self._status.profile)
        return await self._respond_with(lambda: build_flow_data(profile, flows))

    async def get_trend(self, request: web.Request) -> web.Response:
        """Respond with a segment's size and center over time."""
        segment = require_cluster(request, self._status.profile)
        return await self._respond_with(
            lambda: select_segment_trend(self._state.get_timeline().trends, *segment)
        )

    async def get_members(self, request: web.Request) -> web.Response:
        """Respond with some entities of a segment, or some sampled events if it has none."""
        cluster, generation = require_cluster(request, self._status.profile)
        schema = require_profile(self._status.profile).schema
        if has_entities(schema):
            records = await self._entity_client.fetch_members(cluster, generation)
            # A segment of events can have no entity whose latest event is in it.
            if records or schema.learns_from_entities:
                return create_json_response([build_entity_data(schema, each) for each in records])
        return await self._respond_with(
            lambda: build_example_events(require_profile(self._state.get_profile()), cluster)
        )

    async def get_entity(self, request: web.Request) -> web.Response:
        """Respond with the entity whose id is the query parameter `id`."""
        schema = require_entities(self._status.profile)
        record = await self._entity_client.fetch_entity(request.query.get("id", ""))
        return create_json_response(build_entity_data(schema, record))

    async def get_transitions(self, request: web.Request) -> web.Response:
        """Respond with the recent transitions of the entity `id`, or null if none are recorded."""
        schema = require_entities(self._status.profile)
        entity_id = parse_entity_id(request.query.get("id", ""))
        if transition_log := self._status.entities.transition_log:
            return await self._respond_with(lambda: transition_log.find_transitions(entity_id))
        if not (topic := get_membership_topics(self._config, schema).get("transitions")):
            return create_json_response(None)
        future = self._broker_executor.submit(
            read_topic_transitions,
            self._config,
            topic=topic,
            entity_id=entity_id,
            entity_partition_count=self._entity_client.get_partition_count(),
        )
        return create_json_response(await asyncio.wrap_future(future))

    async def _respond_with(self, build_value: Callable[[], object]) -> web.Response:
        return create_json_response(await self._run_on_page_thread(build_value))

    async def _run_on_page_thread[T](self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._page_executor.submit(function))
