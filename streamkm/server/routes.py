"""The HTTP endpoints.

Health checks and metrics are handled on the event loop. The page's data, the assignment API, reads
from the brokers and edits each have one thread, so that no number of clients can delay a probe or
starve the worker's main loop.
"""

import asyncio
import logging
from concurrent.futures import Executor, ThreadPoolExecutor

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from streamkm.analysis.profiles import build_overview
from streamkm.config import Config
from streamkm.errors import InputError, StreamKMError
from streamkm.logs import escape_control_characters
from streamkm.server.access import check_access
from streamkm.server.assign import Assigner
from streamkm.server.edit_routes import EditRoutes
from streamkm.server.entity_client import EntityClient
from streamkm.server.metrics import create_registry
from streamkm.server.page_routes import PageRoutes
from streamkm.server.response_cache import CachedResponse
from streamkm.server.responses import (
    JSON_CONTENT_TYPE,
    create_json_response,
    require_entities,
    require_profile,
)
from streamkm.server.status import Status

log = logging.getLogger(__name__)

_THREAD_NAMES = "page", "assign", "broker", "edit"


class Routes:
    """The handlers of the probes, the metrics and the read-only API.

    Args:
        config: The worker's configuration, whose `http` section has the limits.
        status: The state that they report.
        entity_client: Reaches the entity partitions.
        page_executor: One thread, which describes the model.
        assign_executor: One thread, which scores posted events.
    """

    def __init__(
        self,
        config: Config,
        status: Status,
        *,
        entity_client: EntityClient,
        page_executor: Executor,
        assign_executor: Executor,
    ) -> None:
        self._http, self._status, self._entity_client = config.http, status, entity_client
        self._page_executor, self._assign_executor = page_executor, assign_executor
        self._registry = create_registry(status)
        self._assigner = Assigner(config.limits, config.http.max_events, config.outputs)
        self._model_response = CachedResponse(
            lambda: msgspec.json.encode(build_overview(require_profile(status.profile)))
        )

    def list_routes(self) -> list[web.RouteDef]:
        """Return the definitions of these routes."""
        return [
            web.get("/healthz", self.get_health),
            web.get("/readyz", self.get_readiness),
            web.get("/metrics", self.get_metrics),
            web.get("/api/model", self.get_model),
            web.get("/api/entities/{id:.+}", self.get_entity),
            web.post("/api/assign", self.assign_events),
        ]

    async def get_health(self, _: web.Request) -> web.Response:
        """Respond with 503 if the main loop has stalled for longer than `http.stall_after`."""
        if (age := self._status.get_heartbeat_age()) > self._http.stall_after:
            return web.Response(status=503, text=f"the main loop has stalled for {age:.0f} s\n")
        return web.Response(text="ok\n")

    async def get_readiness(self, request: web.Request) -> web.Response:
        """Respond with 503 and the reason if the worker is not ready or not healthy."""
        if (reason := self._status.not_ready_reason) is not None:
            return web.Response(status=503, text=f"{escape_control_characters(reason)}\n")
        return await self.get_health(request)

    async def get_metrics(self, _: web.Request) -> web.Response:
        """Respond with the metrics in the Prometheus text format."""
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(self._registry), headers=headers)

    async def get_model(self, _: web.Request) -> web.Response:
        """Respond with the segment profiles, without medoids."""
        require_profile(self._status.profile)
        body = await asyncio.wrap_future(self._page_executor.submit(self._model_response.get_body))
        return web.Response(body=body, content_type=JSON_CONTENT_TYPE)

    async def assign_events(self, request: web.Request) -> web.Response:
        """Respond with a result or a reject for each event in the body of `request`."""
        events = await self._read_body(request)
        profile = require_profile(self._status.profile)
        future = self._assign_executor.submit(self._assigner.assign_events, profile, events)
        headers = {"streamkm-model": self._status.model_id}
        body = await asyncio.wrap_future(future)
        return web.Response(body=body, content_type=JSON_CONTENT_TYPE, headers=headers)

    async def get_entity(self, request: web.Request) -> web.Response:
        """Respond with one entity's segment and features, from whichever worker holds it."""
        require_entities(self._status.profile)
        record = await self._entity_client.fetch_entity(request.match_info["id"])
        return create_json_response(record)

    async def _read_body(self, request: web.Request) -> bytes:
        max_bytes = self._http.max_body_bytes
        too_large_error = web.HTTPRequestEntityTooLarge(
            max_size=max_bytes,
            actual_size=request.content_length or 0,
            text=f"The body exceeds {max_bytes:,} bytes. Send fewer events per request, or raise "
            "http.max_body_bytes.",
        )
        if (request.content_length or 0) > max_bytes:
            raise too_large_error
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise web.HTTPUnsupportedMediaType(
                text="Content-Encoding is not supported. Send the body uncompressed."
            )
        try:
            return await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise too_large_error from None


def create_application(
    config: Config, status: Status, *, on_loopback: bool, is_file_run: bool
) -> web.Application:
    """Create the aiohttp application, with access control and JSON error responses.

    Args:
        config: The worker's configuration.
        status: The state that the endpoints report.
        on_loopback: Whether the server is bound to a loopback address.
        is_file_run: Whether the worker has no group.
    """

    @web.middleware
    async def handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            check_access(request, config.http.token, on_loopback=on_loopback)
            response = await handler(request)
        except web.HTTPError as error:
            response = web.json_response({"error": error.text}, status=error.status)
            for name in {"Allow", "Retry-After", "WWW-Authenticate"} & set(error.headers):
                response.headers[name] = error.headers[name]
        except InputError as error:
            response = web.json_response({"error": str(error)}, status=400)
        except StreamKMError as error:  # of an edit or a read on the group's topics
            response = web.json_response({"error": str(error)}, status=503)
        except ConnectionError, web.RequestPayloadError:
            response = web.json_response({"error": "The request body is truncated."}, status=400)
        except Exception:
            # The path of an entity has its id, which does not belong in the log.
            log.exception("The request for %s failed.", "/".join(request.path.split("/")[:3]))
            response = web.json_response({"error": "See the worker's log."}, status=500)
        response.headers.setdefault("Cache-Control", "no-store")
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    executors = {name: ThreadPoolExecutor(1, f"http-{name}") for name in _THREAD_NAMES}

    async def shut_down_executors(_: web.Application) -> None:
        for executor in executors.values():
            executor.shutdown(wait=False, cancel_futures=True)

    entity_client = EntityClient(status)
    routes = Routes(
        config,
        status,
        entity_client=entity_client,
        page_executor=executors["page"],
        assign_executor=executors["assign"],
    )
    page_routes = PageRoutes(
        config,
        status,
        entity_client=entity_client,
        page_executor=executors["page"],
        broker_executor=executors["broker"],
        is_file_run=is_file_run,
    )
    edit_routes = EditRoutes(config, status, executors["edit"], is_file_run=is_file_run)
    app = web.Application(middlewares=[handle_request], client_max_size=config.http.max_body_bytes)
    app.on_cleanup.append(shut_down_executors)
    app.add_routes([*routes.list_routes(), *page_routes.list_routes(), *edit_routes.list_routes()])
    return app
