"""The protocol of a webhook, which other destinations extend."""

from streamkm.alerting.delivery.endpoint import Endpoint
from streamkm.alerting.delivery.queue import QueuedNotice
from streamkm.config.base import Secret


class Destination:
    """Posts each notice's JSON unchanged. Only its sender's thread calls the methods.

    Args:
        name: The key under `alerts`, which is also the label of its metrics.
        url: The URL to post to.
    """

    def __init__(self, name: str, url: Secret) -> None:
        self.name = name
        self._endpoint = Endpoint(f"alerts.{name}.url", url)

    def can_send(self, notice: QueuedNotice) -> bool:
        """Return whether `notice` may be sent now."""
        return True

    def send_notice(self, notice: QueuedNotice) -> None:
        """Deliver `notice`, or raise TransportError."""
        self._endpoint.post_json(notice.body)

    def refresh_if_due(self) -> bool:
        """Repeat what the receiver would let expire, and return whether a request was made.

        Raises:
            TransportError: The request failed.
        """
        return False
