"""The section for the HTTP endpoints that receive incidents."""

from contextlib import suppress
from urllib.parse import urlsplit

from streamkm.config.base import Secret, Section
from streamkm.errors import ConfigError


class EndpointConfig(Section, frozen=True):
    """An HTTP endpoint. It is disabled while `url` is unset or empty."""

    url: Secret | None = None  # its user information, path and query can each hold a credential

    def __post_init__(self) -> None:
        if self.url and not _is_http_url(self.url.get_value()):
            raise ConfigError(
                "url is not an HTTP URL. Write http:// or https://, a host, and optionally a port "
                "and a path, without spaces. Percent-encode any / ? # or @ in a password."
            )


class AlertsConfig(Section, frozen=True):
    """The destinations of incident notices, besides the alerts topic or file."""

    webhook: EndpointConfig = EndpointConfig()
    alertmanager: EndpointConfig = EndpointConfig()


def _is_http_url(text: str) -> bool:
    with suppress(ValueError):  # its message can quote a part of the URL
        parts = urlsplit(text)
        has_address = bool(parts.hostname) and parts.port != 0
        has_valid_characters = text.isprintable() and " " not in text and "#" not in text
        return parts.scheme in ("http", "https") and has_address and has_valid_characters
    return False
