"""Access control for HTTP requests.

Without `http.token`, the page and the API are served only on a loopback address. With it, they
require the token on every address. Metrics and health checks never require it.
"""

import hmac
from base64 import b64decode

from aiohttp import web

from streamkm.config.base import Secret
from streamkm.server.address import is_loopback

PUBLIC_PATHS = frozenset({"/metrics", "/healthz", "/readyz"})


def check_access(request: web.Request, token: Secret | None, *, on_loopback: bool) -> None:
    """Check that `request` is authorized.

    Args:
        request: The incoming request.
        token: The value of `http.token`.
        on_loopback: Whether the server is bound to a loopback address.

    Raises:
        web.HTTPUnauthorized: The path requires the token, and it is missing or wrong.
        web.HTTPForbidden: The Host header is not allowed, or the path requires a token to be set.
    """
    if token and hmac.compare_digest(_parse_token(request), token.get_value().encode()):
        return
    # DNS rebinding: a website can resolve its own name to 127.0.0.1 in a visitor's browser.
    if on_loopback and not is_loopback(_parse_host(request)):
        raise web.HTTPForbidden(
            text="The Host header must name localhost or a loopback address. To use another "
            "name, set http.token and send it."
        )
    if request.path in PUBLIC_PATHS:
        return
    if token:
        raise web.HTTPUnauthorized(
            text='Send http.token as "Authorization: Bearer TOKEN", or as a browser\'s password.',
            headers={"WWW-Authenticate": 'Basic realm="streamkm", charset="UTF-8"'},
        )
    if not on_loopback:
        raise web.HTTPForbidden(
            text="http.host is not a loopback address, so the page and the API require a token. "
            "Set http.token."
        )


def check_same_origin(request: web.Request) -> None:
    """Check that no other website can have made a visitor's browser send `request`.

    A browser attaches its stored password to such a request, and reaches loopback addresses. But it
    sends JSON to another origin only after a CORS preflight, which this server never grants.

    Raises:
        web.HTTPForbidden: The browser states that the request comes from another origin.
        web.HTTPUnsupportedMediaType: The body is not declared as JSON.
    """
    headers = request.headers
    if site := headers.get("Sec-Fetch-Site"):
        is_same_origin = site == "same-origin"
    else:  # browsers omit that header for plain HTTP, except on loopback
        hosts = {"", headers.get("Host"), headers.get("X-Forwarded-Host")}
        is_same_origin = headers.get("Origin", "").rpartition("/")[2] in hosts
    if not is_same_origin:
        raise web.HTTPForbidden(
            text="Requests from another origin cannot edit the model. A reverse proxy must pass on "
            "the Host header, or set X-Forwarded-Host."
        )
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text='Send "Content-Type: application/json".')


def _parse_host(request: web.Request) -> str:
    """Return the Host header without its port and without the brackets of an IPv6 address."""
    host = request.headers.get("Host", "localhost")  # HTTP/1.0 may omit it, but no browser does.
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _parse_token(request: web.Request) -> bytes:
    """Return the bearer token or the basic password, or b"" if the request has neither."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    try:
        if scheme.lower() == "basic":
            return b64decode(value).partition(b":")[2]
        return value.strip().encode() if scheme.lower() == "bearer" else b""
    except ValueError:
        return b""
