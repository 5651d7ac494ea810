"""The evidence of an entity partition's latest events, which no model snapshot covers yet.

An entity partition commits independently of the model, and never aggregates a committed event
again. Its commit therefore stores this log, from which the next owner reports those events.
"""

from collections import deque

from streamkm.alerting.evidence import Evidence

_MAX_ENCODED_BYTES = 1 << 16  # before compression; it is part of every commit


class EvidenceLog:
    """Consecutive evidence that ends at the partition's latest event.

    Args:
        encoded: The result of `to_bytes`, or empty.
    """

    def __init__(self, encoded: bytes = b"") -> None:
        self._parts = deque([Evidence.from_bytes(encoded)] if encoded else [])

    def add_evidence(self, parts: list[Evidence]) -> None:
        """Append the evidence of the next events."""
        self._parts.extend(parts)

    def get_latest(self, event_count: int) -> list[Evidence]:
        """Return the evidence of the last `event_count` events, as far as the log has it."""
        parts: list[Evidence] = []
        for part in reversed(self._parts):
            if event_count <= 0:
                break
            skipped_count = part.event_count - event_count
            parts.append(part.skip_events(skipped_count) if skipped_count > 0 else part)
            event_count -= part.event_count
        return parts[::-1]

    def retain_latest(self, event_count: int) -> None:
        """Drop all but the evidence of the last `event_count` events."""
        self._parts = deque(self.get_latest(event_count))

    def to_bytes(self) -> bytes:
        """Return the thinned evidence, or an empty string if no event is unusual."""
        if all(part.records is None for part in self._parts):
            return b""
        return Evidence.merge(self._parts, _MAX_ENCODED_BYTES).to_bytes()
