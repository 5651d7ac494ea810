"""The settings of a partition of entities."""

import math
from dataclasses import dataclass

import numpy as np

from streamkm.config.entities import EntitiesConfig
from streamkm.entities.aggregates import Floats
from streamkm.entities.layout import Aggregate, AggregateSpec
from streamkm.entities.units import convert_to_model_units
from streamkm.errors import ConfigError
from streamkm.features.baselines import get_series_width
from streamkm.features.schema import Schema
from streamkm.model.arrays import Array

SECONDS_PER_DAY = 86400.0
_SWEEPS_PER_DURATION = 24  # a half-life then decays by 3% between two sweeps


@dataclass(frozen=True, kw_only=True)
class EntitySettings:
    """What a partition aggregates, and when it sweeps. Durations are in seconds.

    Attributes:
        specs: The aggregate of each of the d feature columns.
        log_mask: (d,) Whether the model takes the signed logarithm of each column.
        fill_values: (d,) The replacement for an undefined aggregate, or NaN to leave it missing.
        plain_columns: The columns without an aggregate, which take each event's own value.
        has_ids: False if there is one aggregate over the whole stream, and no membership.
        has_times: Whether the events have a time.
        learns_from_entities: Whether the model learns from sweeps instead of events.
        ttl: The time without events after which a sweep deletes an entity.
        sweep_interval: The event time between sweeps. Infinite if no feature depends on time.
        max_entities: The most entities that one worker may hold.
        expected_count: The approximate number of entities, which sets the baselines' margins.
    """

    specs: tuple[AggregateSpec, ...]
    log_mask: Array
    fill_values: Floats
    plain_columns: tuple[int, ...] = ()
    has_ids: bool = True
    has_times: bool = True
    learns_from_entities: bool = True
    ttl: float = math.inf
    sweep_interval: float = math.inf
    max_entities: int = 1 << 31
    expected_count: int = 1

    @classmethod
    def from_schema(
        cls, schema: Schema, config: EntitiesConfig, *, has_times: bool
    ) -> EntitySettings:
        """Return the settings for a `schema` with aggregates.

        Raises:
            ConfigError: A feature or `config` depends on time, and `has_times` is False.
        """
        columns = schema.column_features
        series_width = get_series_width(len(schema.baseline_columns))
        specs = tuple(
            AggregateSpec(
                Aggregate[(feature.aggregate or "last").upper()],
                window=feature.options.window_seconds,
                half_life=feature.options.half_life_seconds,
                baseline_width=series_width * feature.options.baseline,
            )
            for feature in columns
        )
        ttl = float(config.ttl or math.inf)
        if not has_times:
            timed_settings = [
                f"features.{feature.name}"
                for feature, spec in zip(columns, specs, strict=True)
                if spec.baseline_width or choose_sweep_interval((spec,), math.inf) < math.inf
            ] + ["entities.ttl"] * (ttl < math.inf)
            if timed_settings:
                raise ConfigError(
                    f"{timed_settings[0]} depends on event time, but the rows of a file have none. "
                    "Set time_field."
                )
        policies = [feature.options.missing for feature in columns]
        return cls(
            specs=specs,
            log_mask=schema.log_mask,
            fill_values=np.array([np.nan if isinstance(p, str) else p for p in policies], float),
            plain_columns=tuple(i for i, feature in enumerate(columns) if not feature.aggregate),
            has_ids=schema.id_field is not None,
            has_times=has_times,
            learns_from_entities=schema.learns_from_entities,
            ttl=ttl,
            sweep_interval=float(
                config.sweep_interval_seconds or choose_sweep_interval(specs, ttl)
            ),
            max_entities=config.max_entities,
            expected_count=1 if schema.id_field is None else config.expected_count,
        )

    @property
    def depends_on_time(self) -> bool:
        """Whether the features of an entity can change without an event."""
        return choose_sweep_interval(self.specs, math.inf) < math.inf

    def to_model_units(self, features: Floats) -> Floats:
        """Apply the `missing` policies and the logarithms to `features` (n, d), in place."""
        return convert_to_model_units(features, self.fill_values, self.log_mask)


def choose_sweep_interval(specs: tuple[AggregateSpec, ...], ttl: float) -> float:
    """Return the interval that follows the fastest change of a silent entity, at most a day."""
    shortest = min(ttl, *(min(spec.window, spec.half_life) for spec in specs))
    counts_days = {Aggregate.DAYS_SINCE_LAST, Aggregate.DAYS_SINCE_FIRST} & {
        spec.aggregate for spec in specs
    }
    if math.isinf(shortest) and not counts_days:
        return math.inf
    return min(shortest / _SWEEPS_PER_DURATION, SECONDS_PER_DAY)
