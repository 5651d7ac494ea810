"""The `init` and `n_init` parameters: initial centers, and the restarts of `fit`."""

from typing import Any, Literal

import numpy as np

from streamkm.config.model_settings import MAX_VALUE, ModelSettings
from streamkm.errors import ConfigError
from streamkm.estimators import inputs
from streamkm.estimators.parameters import validate_integer
from streamkm.model import offline, threads
from streamkm.model.arrays import Array
from streamkm.model.scorer import check_values
from streamkm.model.search import Clustering, LocalSearch

type Init = Literal["k-means++", "random"] | Array

_AUTO_RANDOM_RESTARTS = 10  # as in scikit-learn's KMeans


def validate_init(init: Any, settings: ModelSettings) -> Init:
    """Return `init` as the name of a method, or as a new (n_clusters, n_features) array.

    Raises:
        ConfigError: `init` is an unknown method, is not `settings.k` finite centers, or is
            not k-means++ although k is automatic.
    """
    is_default = init is None or (isinstance(init, str) and init == "k-means++")
    if settings.is_k_auto and not is_default:
        raise ConfigError('n_clusters is "auto", which needs init="k-means++". Change either.')
    if init is None or isinstance(init, str) or callable(init):
        if init not in (None, "k-means++", "random"):
            raise ConfigError(
                f'init is {init!r}. Use "k-means++", "random" or an array of centers.'
            )
        return "random" if init == "random" else "k-means++"
    centers = np.array(inputs.convert_matrix(init, settings.names), np.float64)
    if len(centers) != settings.k:
        raise ConfigError(f"init has {len(centers)} centers, but n_clusters is {settings.k}.")
    if not (np.abs(centers) < MAX_VALUE).all():
        raise ConfigError(f"init contains NaN, an infinity or a value above {MAX_VALUE:.0e}.")
    return centers


def choose_centers(
    init: Init, rows: Array, weights: Array, settings: ModelSettings
) -> Array | None:
    """Return the (n_clusters, n_features) initial centers, or None for the model's k-means++.

    Args:
        init: The result of `validate_init`.
        rows: (n_samples, n_features) The rows that "random" draws from. If fewer than n_clusters
            of them are complete, the result is None.
        weights: (n_samples,) Their weights.
        settings: Provides the number of clusters and the seed.
    """
    if not isinstance(init, str):
        return init
    if init == "k-means++":
        return None
    check_values(rows, settings.names)
    weights = weights * ~np.isnan(rows).any(axis=1)  # a center needs every coordinate
    if np.count_nonzero(weights) < settings.k:
        return None
    centers: Array = rows[_draw_indices(np.random.default_rng(settings.seed), weights, settings.k)]
    return centers.astype(np.float64)


def create_restarts(
    init: Init, *, n_init: Any, tol: float, max_iter: Any, n_threads: int | None
) -> offline.LloydRestarts:
    """Return the restarts of `fit` for these parameters. Explicit centers are run once."""
    method = init if isinstance(init, str) else None
    if n_init == "auto":
        n_init = _AUTO_RANDOM_RESTARTS if method == "random" else 1
    return offline.LloydRestarts(
        n_init=validate_integer("n_init", n_init) if method else 1,
        tol=float(tol),
        max_iter=validate_integer("max_iter", max_iter),
        n_threads=n_threads or threads.count_available_threads(),
        initialize=_initialize_randomly if method == "random" else LocalSearch.seed_centers,
    )


def _initialize_randomly(search: LocalSearch, cluster_count: int) -> Clustering:
    return search.assign_points(
        search.points[_draw_indices(search.rng, search.weights, cluster_count)]
    )


def _draw_indices(rng: np.random.Generator, weights: Array, count: int) -> Array:
    """Draw `count` indices in proportion to `weights`, without replacement if there are enough."""
    replace = bool(np.count_nonzero(weights) < count)
    return rng.choice(len(weights), count, replace=replace, p=weights / weights.sum())
