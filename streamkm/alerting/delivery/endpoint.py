"""Posts JSON to a URL that must never appear in an error or a log."""

from functools import cached_property
from http import HTTPStatus

lazy import httpx2

from streamkm.config.base import Secret
from streamkm.errors import TransportError

_REQUEST_TIMEOUT = 10.0  # seconds to connect, to write, and to wait for the response
# These statuses depend on the body, so the endpoint may accept another one.
_BODY_ERROR_STATUSES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.CONTENT_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_CONTENT,
)


class BodyRefusedError(TransportError):
    """The endpoint is reachable, but refuses the body of this request."""


class Endpoint:
    """An HTTP endpoint. Redirects are not followed, and response bodies are not read.

    Args:
        setting: The name of the setting that holds `url`, which errors show in its place.
        url: The URL. Its user information is sent as basic authentication.
    """

    def __init__(self, setting: str, url: Secret) -> None:
        self._setting, self._url = setting, url

    @cached_property
    def _client(self) -> httpx2.Client:
        headers = {"Content-Type": "application/json", "User-Agent": "streamkm"}
        return httpx2.Client(headers=headers, timeout=_REQUEST_TIMEOUT, follow_redirects=False)

    def post_json(self, body: bytes) -> None:
        """Post `body`, and return if the response has a 2xx status.

        Raises:
            BodyRefusedError: The status is 400, 413 or 422.
            TransportError: The request failed, or the response has another status.
        """
        try:
            with self._client.stream("POST", self._url.get_value(), content=body) as response:
                status = response.status_code
        except httpx2.ConnectError as error:  # the text comes from the socket or the TLS library
            raise TransportError(f"Cannot connect to {self._setting}: {error}.") from None
        except Exception as error:  # any other text can quote the URL, or a response that does
            message = f"The request to {self._setting} failed with {type(error).__name__}."
            raise TransportError(message) from None
        if not response.is_success:
            message = f"{self._setting} responded with HTTP status {status}."
            if response.is_redirect:
                message += " Redirects are not followed, so configure the final URL."
            raise (BodyRefusedError if status in _BODY_ERROR_STATUSES else TransportError)(message)
