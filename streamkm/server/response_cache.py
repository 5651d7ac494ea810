"""Caches an expensive response body, so that its CPU cost is independent of the client count."""

import time
from collections.abc import Callable

# A body is reused for this multiple of the CPU time that it took to build, which limits the cost to
# 2.5% of a core, but for at least MIN_TTL and at most MAX_TTL seconds.
TTL_PER_CPU_SECOND = 40
MIN_TTL = 1.0
MAX_TTL = 20.0


class CachedResponse:
    """A response body that is rebuilt on demand after it expires. Not thread-safe.

    Args:
        build_body: Returns a current body.
    """

    def __init__(self, build_body: Callable[[], bytes]) -> None:
        self._build_body = build_body
        self._body = b""
        self._expires_at = 0.0

    def get_body(self) -> bytes:
        """Return the cached body, after rebuilding it if it has expired."""
        if time.monotonic() >= self._expires_at:
            cpu_start = time.thread_time()
            self._body = self._build_body()
            ttl = TTL_PER_CPU_SECOND * (time.thread_time() - cpu_start)
            self._expires_at = time.monotonic() + max(min(ttl, MAX_TTL), MIN_TTL)
        return self._body
