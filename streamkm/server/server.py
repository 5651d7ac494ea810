"""Runs a worker's HTTP server on a background thread."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

# A file run usually starts no server, so it should not pay for importing these.
lazy import asyncio

from streamkm.config import Config
from streamkm.server.address import is_loopback, open_listener
from streamkm.server.status import Status
lazy from streamkm.server.connections import serve_until_stopped
lazy from streamkm.server.routes import create_application

log = logging.getLogger(__name__)

_JOIN_TIMEOUT = 2  # In seconds. The thread is a daemon, so it cannot block the process's exit.


@contextmanager
def serve_http(
    config: Config, status: Status, *, is_file_run: bool = False
) -> Iterator[str | None]:
    """Serve HTTP in the background for the duration of the `with` block.

    Args:
        config: The worker's configuration.
        status: The state that the endpoints report.
        is_file_run: If true, the server starts only if `http.port` is set.

    Yields:
        The server's URL, or None if no server was started.

    Raises:
        ConfigError: The address cannot be bound.
    """
    http = config.http
    if not http.enabled or (is_file_run and http.port is None):
        yield None
        return

    with open_listener(http) as listener:
        host, port = listener.getsockname()[:2]
        app = create_application(
            config, status, on_loopback=is_loopback(host), is_file_run=is_file_run
        )
        stop: Future[None] = Future()
        coroutine = serve_until_stopped(stop, app, listener, max_connections=http.max_connections)
        thread = threading.Thread(target=asyncio.run, args=(coroutine,), name="http", daemon=True)
        thread.start()
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("Serving on %s", url)
        if not is_loopback(host) and not http.token:
            log.info("Only metrics and health are served. For the page and API, set http.token.")
        try:
            yield url
        finally:
            stop.set_result(None)
            thread.join(timeout=_JOIN_TIMEOUT)
