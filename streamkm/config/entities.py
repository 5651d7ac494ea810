"""The `entities` section: expiry, sweeps and the size limit of the entity table."""

from typing import Annotated

from msgspec import Meta

from streamkm.config.base import Duration, Section, parse_positive_duration
from streamkm.errors import ConfigError


class EntitiesConfig(Section, frozen=True):
    """Settings that apply when a feature has an aggregate or a baseline."""

    ttl: Duration | None = None  # event time without events after which an entity is deleted
    sweep_interval: str = "auto"  # or a duration of event time
    max_entities: Annotated[int, Meta(ge=1, le=1 << 31)] = 20_000_000  # in one worker
    # The approximate number of entities. With more, a baseline needs a larger deviation.
    expected_count: Annotated[int, Meta(ge=1, le=1 << 31)] = 8
    optional_fields: tuple[str, ...] = ()  # paths that may have no value in the first events

    def __post_init__(self) -> None:
        if self.ttl is not None and self.ttl <= 0:
            raise ConfigError("ttl is 0. Use a duration such as 730d, or null for no expiry.")
        if self.sweep_interval != "auto":
            parse_positive_duration("sweep_interval", self.sweep_interval)

    @property
    def sweep_interval_seconds(self) -> float | None:
        """The sweep interval in seconds, or None for `auto`."""
        return None if self.sweep_interval == "auto" else Duration.parse_text(self.sweep_interval)
