"""Converts between the estimators' parameters and the model's settings."""

import numbers
from typing import Any

import numpy as np

from streamkm.config.model_settings import DEFAULT_K, ModelSettings, parse_duration
from streamkm.errors import ConfigError


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise a ConfigError that names the parameter `name`."""
    if not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(f"{name} is {value!r}. Use an integer >= {minimum}.")
    return int(value)


def _validate_number(name: str, value: Any, alternatives: str) -> float:
    if not isinstance(value, numbers.Real):
        raise ConfigError(f"{name} is {value!r}. Use a number above 0, {alternatives}.")
    return float(value)


def count_seed_rows(n_clusters: Any) -> int:
    """Return the number of rows that seed a model with `n_clusters`, an integer or "auto"."""
    return DEFAULT_K if n_clusters == "auto" else validate_integer("n_clusters", n_clusters)


def draw_seed(random_state: Any) -> int:
    """Return the model's seed for an integer, a NumPy generator or None."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(1 << 31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(1 << 31))
    return validate_integer("random_state", random_state, 0)


def to_settings(parameters: dict[str, Any], names: tuple[str, ...], seed: int) -> ModelSettings:
    """Validate the estimator's `parameters`, and return settings for the features `names`."""
    half_life, pca = parameters["half_life"], parameters["pca"]
    threshold = parameters["outlier_threshold"]
    is_timed = isinstance(half_life, str)
    if is_timed:
        half_life = parse_duration(half_life)
    elif half_life is not None:
        half_life = _validate_number("half_life", half_life, 'a duration such as "1h", or None')
    is_k_auto = parameters["n_clusters"] == "auto"
    if not is_k_auto and not isinstance(parameters["n_clusters"], numbers.Integral):
        raise ConfigError(
            f'n_clusters is {parameters["n_clusters"]!r}. Use an integer >= 1, or "auto".'
        )
    if threshold == "auto":
        threshold = None
    else:
        threshold = _validate_number("outlier_threshold", threshold, 'or "auto"')
    return ModelSettings(
        names=names,
        k=count_seed_rows(parameters["n_clusters"]),
        is_k_auto=is_k_auto,
        half_life=half_life,
        timed=is_timed,
        scale=parameters["scale"],
        metric=parameters["metric"],
        pca=None if pca is None else validate_integer("pca", pca),
        threshold=threshold,
        empty=parameters["empty"],
        frozen=bool(parameters["frozen"]),
        seed=seed,
    )


def to_parameters(settings: ModelSettings) -> dict[str, Any]:
    """Return the constructor arguments of an estimator with these `settings`."""
    half_life: Any = settings.half_life
    if settings.timed:
        half_life = f"{np.format_float_positional(half_life, trim='-')}s"
    return {
        "n_clusters": "auto" if settings.is_k_auto else settings.k,
        "half_life": half_life,
        "scale": settings.scale,
        "metric": settings.metric,
        "outlier_threshold": settings.threshold or "auto",
        "random_state": settings.seed,
        "pca": settings.pca,
        "empty": settings.empty,
        "frozen": settings.frozen,
    }
