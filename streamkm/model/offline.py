"""Fits a model to rows that are all in memory, so that it can then continue on a stream."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from streamkm.config.model_settings import ModelSettings
from streamkm.model.activity import PartitionActivity
from streamkm.model.arrays import Array
from streamkm.model.model import Model
from streamkm.model.search import Clustering, LocalSearch
from streamkm.model.signals import BASELINE_WINDOWS

_DEFAULT_TOL, _DEFAULT_MAX_ITER = 1e-4, 300  # as in scikit-learn's KMeans
_MAX_NO_IMPROVEMENT = 12  # more than on a stream, because there is no later refit


class LloydRestarts:
    """An `Optimizer` that runs Lloyd's algorithm from several starts, and returns the best result.

    Args:
        n_init: The number of starts. The first is the clustering that the optimizer is given.
        tol: Stop when an iteration would gain less than this fraction of the cost.
        max_iter: The most iterations for each start.
        n_threads: The number of starts that run at once.
        initialize: Chooses k centers for each start after the first.

    Attributes:
        iteration_count: The iterations that the best start took.
    """

    def __init__(
        self,
        n_init: int,
        tol: float,
        max_iter: int,
        n_threads: int = 1,
        initialize: Callable[[LocalSearch, int], Clustering] = LocalSearch.seed_centers,
    ) -> None:
        self.n_init, self.tol, self.max_iter, self.n_threads = n_init, tol, max_iter, n_threads
        self.initialize = initialize
        self.iteration_count = 0

    def __call__(self, search: LocalSearch, first_start: Clustering) -> Clustering:
        """Return the clustering of `search.points` with the lowest cost."""
        k = len(first_start.centers)

        def run_start(index: int, rng: np.random.Generator) -> tuple[Clustering, int]:
            subsearch = LocalSearch(search.points, search.weights, rng, search.is_spherical)
            start = self.initialize(subsearch, k) if index else first_start
            result = subsearch.run_lloyd(start, self.max_iter, self.tol)
            return result, min(subsearch.iteration_count + 1, self.max_iter)

        with ThreadPoolExecutor(self.n_threads) as pool:
            runs = pool.map(run_start, range(self.n_init), search.rng.spawn(self.n_init))
            complete_runs = [run for run in runs if len(run[0].centers) == k]
        best, self.iteration_count = min(complete_runs, key=lambda run: run[0].cost)
        return best


def fit_model(
    settings: ModelSettings,
    rows: Array,
    weights: Array | None = None,
    n_init: int | LloydRestarts = 3,
    centers: Array | None = None,
) -> Model:
    """Run Lloyd's algorithm from several starts, then the local search on the best result.

    All rows have the same age. Scattered outliers are excluded, as they are on a stream.

    Args:
        settings: The model's settings.
        rows: (n, d) the data set; NaN is a missing value.
        weights: (n,) non-negative weights; 1 by default.
        n_init: The number of starts, or a configured optimizer.
        centers: (k, d) the first start; k-means++ by default.
    """
    if not isinstance(n_init, LloydRestarts):
        n_init = LloydRestarts(n_init, _DEFAULT_TOL, _DEFAULT_MAX_ITER)
    model, event_count = Model(settings), len(rows)
    weights = np.ones(event_count) if weights is None else np.asarray(weights, np.float64)
    model.seed_centers(rows, weights, centers)
    if not weights.all():
        rows, weights = rows[weights > 0], weights[weights > 0]
    rows = model.state.scorer.prepare_rows(rows).astype(np.float64, copy=False)
    model.refit_on_rows(rows, weights, max_no_improvement=_MAX_NO_IMPROVEMENT, optimizer=n_init)

    state, scorer = model.state, model.state.scorer
    result = scorer.assign_rows(rows)
    decayed_count = float(event_count)
    if settings.half_life is not None and not settings.timed:
        # Cap the weight at that of an endless stream, so that it is forgotten at the same rate.
        decayed_count = min(decayed_count, settings.half_life / math.log(2))
    state.decayed_event_count = state.schedule.interval = decayed_count
    weights = weights * (decayed_count / event_count)
    state.weights[:] = np.bincount(result.cluster, weights * ~result.outlier, model.settings.k)
    model.reservoir.replace_rows(rows, weights, state.age)
    _fit_baseline(model, rows)
    scorer.sampling_rate = model.reservoir.compute_sampling_rate(state.age)
    scorer.position = state.event_count = event_count
    scorer.generations[:] = state.reseed_count = 0
    state.outlier_count = int(result.outlier.sum())
    costs = scorer.compute_costs(result) * scorer.space.distance_unit**2
    state.cost_sum, state.cost_event_count = float(np.average(costs, weights=weights)), 1.0
    return model


def _fit_baseline(model: Model, rows: Array) -> None:
    """Fill the drift baseline from `rows`, so that a stream that differs from them is drift."""
    state, window_size = model.state, model.settings.window_size
    indices = np.random.default_rng(model.settings.seed).permutation(len(rows))
    activity = state.partitions[0] = PartitionActivity.create_blank(model.settings.k, state.age)
    state.scorer.position = 0
    _, summary = model.score_batch(rows[indices[: BASELINE_WINDOWS * window_size]])
    for table in summary.tables:
        state.drift_detector.add_slice(
            table, activity, window_size, state.age, restate_baseline=lambda: None
        )
    state.drift_detector.clear_recent_windows()
