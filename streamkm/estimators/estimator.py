"""`StreamKMeans`: the model as a scikit-learn estimator."""

import copy
import os
import time
from operator import attrgetter
from typing import Any, Self

import msgspec
import numpy as np
from sklearn import exceptions
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.utils import Tags

from streamkm import errors
from streamkm.config.model_settings import ModelSettings, make_default_names
from streamkm.errors import InputError
from streamkm.estimators import initialization, inputs, parameters
from streamkm.estimators.learner import Learner
from streamkm.model import drift, offline
from streamkm.model.arrays import Array
from streamkm.model.model import Model
from streamkm.model.notice import Notice
from streamkm.model.scorer import Result
from streamkm.storage import snapshot

# The parameters that apply to a fitted model. `process` compares them before every batch, and
# `get_params` would take longer than a small batch does.
_get_runtime_parameters = attrgetter(
    "n_clusters",
    "half_life",
    "scale",
    "metric",
    "outlier_threshold",
    "pca",
    "empty",
    "frozen",
    "n_threads",
    "backend",
)


class NotFittedError(errors.NotFittedError, exceptions.NotFittedError):  # type: ignore[misc]
    """The estimator has no centers yet. It is both streamkm's error and scikit-learn's."""


class StreamKMeans(
    ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    ClusterMixin,  # type: ignore[misc]
    BaseEstimator,  # type: ignore[misc]
):
    """Streaming k-means with forgetting, cluster repair, outlier flags and drift detection.

    Every `X` has the shape (n_samples, n_features), and is an array, a list of rows, a pandas or
    polars frame, or a sparse matrix. NaN is a missing value, but every row needs at least one
    feature. A changed parameter takes effect at the next batch. Instances are not thread-safe.

    Args:
        n_clusters: The number of clusters, or "auto" to choose it from the data and to follow its
            changes. Surviving clusters keep their numbers, so a removal can leave one vacant.
        half_life: The half-life of an event's weight: a number of events, a duration such as
            "1h", or None for no decay.
        scale: "standard" to standardize each feature, or "none".
        metric: "euclidean", "cosine" or "mahalanobis".
        outlier_threshold: A distance, or "auto" for one threshold per cluster.
        random_state: An integer seed, a NumPy `Generator` or `RandomState`, or None.
        pca: The number of principal components to keep, or None for no PCA.
        empty: How an empty cluster is reseeded: "far", "split", "random" or "keep".
        frozen: Whether to score and detect drift without learning.
        init: "k-means++" (or None), "random", or centers of shape (n_clusters, n_features).
        n_init: The number of restarts of `fit`. "auto" is 10 for "random" and 1 otherwise.
        tol: The relative decrease in inertia below which a restart of `fit` has converged.
        max_iter: The maximum number of Lloyd iterations per restart of `fit`.
        n_threads: The maximum number of threads, or None for the available CPUs.
        backend: "cpu", or "cupy" to score on a GPU.

    Attributes:
        labels_: (n_samples,) The cluster of each row of the latest batch.
        n_iter_: The number of Lloyd iterations of the best restart of `fit`.
        n_features_in_: The number of features.
        feature_names_in_: (n_features,) The column names, if the first `X` had any.

    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> model = StreamKMeans(n_clusters=2, random_state=0)
    >>> for _ in range(10):
    ...     result = model.process(rng.normal(size=(500, 2)) + rng.choice([0, 10], (500, 1)))
    >>> np.sort(model.cluster_centers_[:, 0]).round().astype(int).tolist()
    [0, 10]
    >>> model.assign([[10, 10], [50, -50]]).outlier.tolist()
    [False, True]
    """

    _learner: Learner | None = None
    _applied_parameters: tuple[Any, ...] = ()

    def __init__(
        self,
        n_clusters: int | str = 8,
        half_life: float | str | None = 100_000,
        scale: str = "standard",
        metric: str = "euclidean",
        outlier_threshold: float | str = "auto",
        random_state: Any = None,
        *,
        pca: int | None = None,
        empty: str = "far",
        frozen: bool = False,
        init: Any = None,
        n_init: int | str = 3,
        tol: float = 1e-4,
        max_iter: int = 300,
        n_threads: int | None = None,
        backend: str = "cpu",
    ) -> None:
        self.n_clusters, self.half_life, self.scale = n_clusters, half_life, scale
        self.metric, self.outlier_threshold = metric, outlier_threshold
        self.random_state, self.pca, self.empty, self.frozen = random_state, pca, empty, frozen
        self.init, self.n_init, self.tol, self.max_iter = init, n_init, tol, max_iter
        self.n_threads, self.backend = n_threads, backend

    def process(self, X: Any, *, times: Any = None, sample_weight: Any = None) -> Result:
        """Score a batch with the current model, then learn from it.

        Args:
            X: (n_samples, n_features) The batch.
            times: (n_samples,) or a scalar. Epoch seconds or datetimes, used when `half_life` is a
                duration. The default is the time of this call.
            sample_weight: (n_samples,) or a scalar. Non-negative weights; 1 by default.

        Returns:
            `cluster`, `distance`, `score` and `outlier`, each (n_samples,), and the `notices` that
            learning raised. `cluster` is -1 until `n_clusters` rows have been seen, or 8 for
            "auto".

        Raises:
            InputError: The batch is invalid. The model is unchanged.
            ConfigError: A parameter is invalid, or cannot change on a fitted model.
        """
        learner, notices = self._learner, []
        if learner is None:
            matrix, settings = self._validate_first_batch(X)
            learner = Learner(Model(settings), initialization.validate_init(self.init, settings))
            drift.preload_detector()
        else:
            matrix = learner.convert_input(X)
        row_count, names = matrix.shape[0], learner.model.settings.names
        weights = inputs.convert_weights(sample_weight, row_count)
        timestamps = None
        if isinstance(self.half_life, str):
            timestamps = inputs.convert_times(time.time() if times is None else times, row_count)
        if self._learner is None or self._applied_parameters != _get_runtime_parameters(self):
            inputs.validate_values(matrix, names)
            notices = self._apply_parameters(learner)
        if type(matrix) is np.ndarray:
            result = learner.process_batch(matrix, timestamps, weights)
        else:
            result = Result.concatenate(
                [
                    learner.process_batch(
                        rows, None if timestamps is None else timestamps[block], weights[block]
                    )
                    for block, rows in inputs.iterate_dense_blocks(matrix, names)
                ]
            )
        result.notices[:0] = notices
        self.labels_ = result.cluster
        return result

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, times: Any = None
    ) -> Self:
        """Call `process` with these arguments and return the estimator. `y` is ignored."""
        self.process(X, times=times, sample_weight=sample_weight)
        return self

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Discard the model and fit a new one, from which `process` can continue.

        Args:
            X: (n_samples, n_features) The training data.
            y: Ignored.
            sample_weight: (n_samples,) or a scalar. Non-negative weights; 1 by default.

        Raises:
            InputError: `X` is invalid, or has fewer rows than `n_clusters`.
            ConfigError: A parameter is invalid.
        """
        matrix, settings = self._validate_first_batch(X)
        row_count = matrix.shape[0]
        weights = inputs.convert_weights(1 if sample_weight is None else sample_weight, row_count)
        min_count = 1 if settings.is_k_auto else settings.k
        if (weighted_count := np.count_nonzero(weights)) < min_count:
            raise InputError(
                f"n_samples={weighted_count} should be >= n_clusters={min_count}. Rows with a "
                "sample_weight of zero are not counted."
            )
        init = initialization.validate_init(self.init, settings)
        restarts = initialization.create_restarts(
            init, n_init=self.n_init, tol=self.tol, max_iter=self.max_iter, n_threads=self.n_threads
        )
        training_matrix = matrix
        if not isinstance(matrix, np.ndarray):  # fit one random dense block, and stream the rest
            order = np.random.default_rng(settings.seed).permutation(row_count)
            training_matrix, weights = matrix[order], weights[order]
        blocks = inputs.iterate_dense_blocks(training_matrix, settings.names)
        block, rows = next(blocks)
        centers = initialization.choose_centers(init, rows, weights[block], settings)
        unfrozen_settings = msgspec.structs.replace(settings, frozen=False)
        learner = Learner(
            offline.fit_model(unfrozen_settings, rows, weights[block], restarts, centers)
        )
        for block, rows in blocks:
            learner.process_batch(rows, None, weights[block])
        self._apply_parameters(learner)
        self.labels_, self.n_iter_ = self.predict(matrix), restarts.iteration_count
        return self

    def assign(self, X: Any) -> Result:
        """Return the result that `process` would return for `X`, without learning."""
        learner = self._get_fitted_learner()
        blocks = inputs.iterate_dense_blocks(learner.convert_input(X), learner.model.settings.names)
        return Result.concatenate([learner.model.assign_rows(rows) for _, rows in blocks])

    def predict(self, X: Any) -> Array:
        """Return the nearest cluster of each row of `X`, with the shape (n_samples,)."""
        learner = self._get_fitted_learner()
        scorer = learner.model.state.scorer
        if inputs.is_float_matrix(X, len(scorer.settings.names)):
            return scorer.predict_labels(learner.units.to_model(X), learner.model.engine)
        return self.assign(X).cluster

    def transform(self, X: Any) -> Any:
        """Return the distances from `X` to the centers, with the shape (n_samples, n_clusters)."""
        learner = self._get_fitted_learner()
        scorer = learner.model.state.scorer
        matrix = learner.convert_input(X)
        inputs.reject_empty_rows(matrix)
        blocks = inputs.iterate_dense_blocks(matrix, scorer.settings.names)
        return np.concatenate([scorer.compute_distances(rows) for _, rows in blocks])

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Call `fit` with these arguments and return `labels_`, with the shape (n_samples,)."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Call `fit` with these arguments and return `transform(X)`."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negated sum of squared distances to the nearest centers, for model selection.

        The arguments are those of `fit`. The anomaly score of each row is `assign(X).score`.
        """
        squared_distances = self.assign(X).distance ** 2
        weights = inputs.convert_weights(sample_weight, len(squared_distances))
        return -float(squared_distances @ weights if len(weights) else squared_distances.sum())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot to `path`, for `load` or a worker. It contains sampled input rows."""
        if self._learner is None:
            raise NotFittedError("This StreamKMeans is not fitted yet: there is nothing to save.")
        self._apply_parameters(self._learner)
        snapshot.write_snapshot(path, self._learner.to_sections())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return an estimator that continues from the snapshot at `path`.

        Raises:
            SnapshotError: The file is missing, corrupt or from a newer release.
        """
        learner = Learner.from_sections(snapshot.read_snapshot(path))
        estimator = cls(**parameters.to_parameters(learner.model.settings))
        estimator._apply_parameters(learner)
        return estimator

    @property
    def cluster_centers_(self) -> Array:
        """(n_clusters, n_features) The centers, in the units of the input; NaN where vacant."""
        learner = self._get_fitted_learner()
        centers = learner.units.from_model(learner.model.state.scorer.centers)
        centers[list(learner.model.settings.vacant_clusters)] = np.nan
        return centers

    @property
    def n_clusters_(self) -> int:
        """The present number of clusters, without vacant numbers."""
        return self._get_fitted_learner().model.settings.cluster_count

    @property
    def n_samples_seen_(self) -> int:
        """The exact number of rows seen, outliers included."""
        return self._learner.row_count if self._learner else 0

    @property
    def generations_(self) -> Array:
        """(n_clusters,) How often each cluster number has been reassigned to another segment."""
        return self._get_fitted_learner().model.generations.copy()

    @property
    def thresholds_(self) -> Array:
        """(n_clusters,) The outlier threshold of each cluster, as a distance."""
        return self._get_fitted_learner().model.state.scorer.thresholds

    @property
    def shares_(self) -> Array:
        """(n_clusters,) The decayed fraction of the rows in each cluster."""
        return self._get_fitted_learner().model.compute_stats().shares

    @property
    def inertia_(self) -> float:
        """The decayed mean squared distance, measured before learning."""
        return self._get_fitted_learner().model.compute_stats().inertia

    @property
    def drift_(self) -> dict[str, float]:
        """The score of each drift signal, where 1 is a significant change."""
        return self._get_fitted_learner().model.compute_stats().drift

    @property
    def _n_features_out(self) -> int:
        return self._get_fitted_learner().model.settings.k

    def __sklearn_is_fitted__(self) -> bool:
        return self._learner is not None and self._learner.model.is_seeded

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `state` can belong to another instance (copy.copy) or be memory-mapped (joblib).
        for name, value in state.items():
            is_array = isinstance(value, np.ndarray)
            setattr(self, name, np.array(value) if is_array else copy.deepcopy(value))

    def _get_fitted_learner(self) -> Learner:
        if self._learner is None or not self._learner.model.is_seeded:
            raise NotFittedError(
                f"This StreamKMeans is not fitted yet: it has seen {self.n_samples_seen_} rows and "
                f"needs {parameters.count_seed_rows(self.n_clusters)}. Call process, partial_fit "
                "or fit first."
            )
        return self._learner

    def _validate_first_batch(self, X: Any) -> tuple[Any, ModelSettings]:
        """Return `X` as a matrix, and the settings of a new model with its columns."""
        matrix = inputs.convert_matrix(X, None)
        inputs.reject_empty_rows(matrix)
        names = inputs.get_column_names(X) or make_default_names(matrix.shape[1])
        seed = parameters.draw_seed(self.random_state)
        return matrix, parameters.to_settings(self.get_params(), names, seed)

    def _apply_parameters(self, learner: Learner) -> list[Notice]:
        """Reconfigure the model of `learner` with the current parameters, and keep `learner`."""
        previous = learner.model.settings
        settings = parameters.to_settings(self.get_params(), previous.names, previous.seed)
        learner.set_engine(self.backend, self.n_threads)
        notices = learner.model.apply_settings(
            msgspec.structs.replace(settings, weights=previous.weights, groups=previous.groups)
        )
        self._learner, self._applied_parameters = learner, _get_runtime_parameters(self)
        self.n_features_in_ = len(previous.names)
        self.__dict__.pop("feature_names_in_", None)
        if previous.names != make_default_names(len(previous.names)):
            self.feature_names_in_ = np.array(previous.names, object)
        return notices
