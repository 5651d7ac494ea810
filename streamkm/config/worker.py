"""The sections for batching, the model, outliers, output topics and checkpoints."""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from streamkm.config.base import Duration, Section
from streamkm.config.kafka import check_topic_name
from streamkm.config.model_settings import (
    MAX_CLUSTERS,
    EmptyStrategy,
    Metric,
    Scale,
    parse_duration,
)
from streamkm.errors import ConfigError

Positive = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(ge=1)]
LearnFrom = Literal["auto", "events", "entities"]
OutputName = Literal["assignments", "alerts", "rejects", "segments", "transitions"]

# A half-life shorter than the daily and weekly cycles would forget segments between occurrences.
AUTO_SECONDS = 7 * 86400.0
AUTO_EVENTS = 100_000.0


class BatchConfig(Section, frozen=True):
    """The size and the maximum delay of a batch."""

    max_events: Count = 8192
    max_wait: Duration = Duration(0.02)


class ModelConfig(Section, frozen=True):
    """Model settings. None keeps a stored model's value, or the default for a new model."""

    k: Annotated[int, Meta(ge=1, le=MAX_CLUSTERS)] | Literal["auto"] | None = None
    half_life: Positive | str | None = "auto"  # events, a duration, "auto", or null for never
    scale: Scale | None = None
    metric: Metric | None = None
    pca: Annotated[int, Meta(ge=0)] | None = None  # components to keep; 0 for no PCA
    empty: EmptyStrategy | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    frozen: bool = False
    threads: Annotated[int, Meta(ge=1, le=256)] = 1
    backend: Literal["cpu", "cupy"] = "cpu"
    warm_wait: Duration = Duration(2)  # the maximum wait for enough events to seed the model
    learn_from: LearnFrom = "auto"  # entities where there is an id_field and an aggregate

    def __post_init__(self) -> None:
        try:
            self.resolve_half_life(has_timestamps=True)
        except ConfigError:
            raise ConfigError(
                f"half_life is {self.half_life!r}. Write auto, a number of events, a duration "
                "such as 7d, or null to never forget."
            ) from None

    def resolve_half_life(self, *, has_timestamps: bool) -> tuple[float | None, bool]:
        """Return the half-life, and whether it is in seconds instead of events.

        Args:
            has_timestamps: Whether events have times, which selects the unit of "auto".
        """
        if self.half_life == "auto":
            return (AUTO_SECONDS, True) if has_timestamps else (AUTO_EVENTS, False)
        if not isinstance(self.half_life, str):
            return self.half_life, False
        if self.half_life.lower() == "none":
            return None, False
        return parse_duration(self.half_life), True


class OutliersConfig(Section, frozen=True):
    """Outlier thresholds, alerts and incidents."""

    threshold: Positive | Literal["auto"] | None = None  # None as in ModelConfig
    alert_score: Positive | None = None  # also alert on an event whose score reaches this
    alerts_per_second: Annotated[int, Meta(ge=0)] = 1000  # the excess counts only in incidents
    incident_events: Count = 10  # similar outliers above the usual rate that open an incident
    incident_gap: Duration = Duration(60)  # the least event time without evidence that closes one


class OutputsConfig(Section, frozen=True):
    """A topic is a name, true for `<group>.<setting>`, or false for none."""

    assignments: bool | str = True
    alerts: bool | str = True
    rejects: bool | str = True
    segments: bool | str = False  # compacted, with each id's latest segment
    transitions: bool | str = True  # written only when the model learns from entities
    runner_up: bool = False
    memberships: bool = False

    def __post_init__(self) -> None:
        for name in get_args(OutputName):
            if isinstance(topic := getattr(self, name), str):
                check_topic_name(name, topic)

    def get_topic(self, output: OutputName, group: str) -> str | None:
        """Return the topic of `output` for the consumer `group`, or None if it is disabled."""
        setting: bool | str = getattr(self, output)
        return f"{group}.{output}" if setting is True else setting or None


class CheckpointConfig(Section, frozen=True):
    """Checkpoint frequency, model history and the shutdown timeout."""

    interval: Duration = Duration(0.5)
    history: Annotated[int, Meta(ge=0, le=1000)] = 24  # older models kept for a rollback
    history_interval: Duration = Duration(3600)
    stop_timeout: Duration = Duration(10)  # from SIGTERM to exit
