"""`RiverKMeans`: the model as a river clusterer, one event at a time."""

import copy
import math
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from river import base

from streamkm.config.model_settings import MAX_VALUE
from streamkm.errors import InputError
from streamkm.estimators.estimator import StreamKMeans
from streamkm.estimators.inputs import convert_matrix
from streamkm.estimators.parameters import count_seed_rows
from streamkm.model.notice import Notice
from streamkm.model.scorer import Scorer

type Event = Mapping[Any, Any]

_MAX_BATCH_SIZE = 128  # amortizes the fixed cost of a batch, and bounds the lag of the centers
_BATCH_DIVISOR = 8  # a batch is at most 1/8 of the events seen, so that a new model lags less
_MAX_NOTICES = 100


class RiverKMeans(base.Clusterer):
    """Streaming k-means for river pipelines.

    The features are the keys of the first `n_clusters` events, or 8 for "auto". An absent key,
    None and NaN are missing values: the event is assigned and learned on its other features. An
    event with no feature is not learned, because river's models must tolerate any change of keys.
    Events are learned in batches of up to 128, so the centers lag by that many.

    Args:
        n_clusters: The number of clusters, or "auto" to choose it from the data.
        half_life: The half-life of an event's weight: a number of events, a duration such as
            "1h", or None for no decay.
        scale: "standard" to standardize each feature, or "none".
        metric: "euclidean", "cosine" or "mahalanobis".
        outlier_threshold: A distance, or "auto" for one threshold per cluster.
        seed: The random seed.

    Attributes:
        notices: The latest 100 notices of the model.

    >>> model = RiverKMeans(n_clusters=2, seed=0)
    >>> for index in range(1000):
    ...     model.learn_one({"spend": 100 * (index % 2) + index % 7, "visits": index % 2})
    >>> cluster = model.predict_one({"spend": 104, "visits": 1})
    >>> round(model.centers[cluster]["spend"])
    103
    """

    def __init__(
        self,
        n_clusters: int | str = 8,
        half_life: float | str | None = 100_000,
        scale: str = "standard",
        metric: str = "euclidean",
        outlier_threshold: float | str = "auto",
        seed: int | None = None,
    ) -> None:
        self.n_clusters, self.half_life, self.scale = n_clusters, half_life, scale
        self.metric, self.outlier_threshold, self.seed = metric, outlier_threshold, seed
        self.notices: deque[Notice] = deque(maxlen=_MAX_NOTICES)
        self._estimator = StreamKMeans(
            n_clusters=n_clusters,
            half_life=half_life,
            scale=scale,
            metric=metric,
            outlier_threshold=outlier_threshold,
            random_state=seed,
        )
        self._seed_events: list[Event] = []
        self._keys: list[Any] = []
        self._get_values: Callable[[Event], Any] = len  # replaced once the keys are known
        self._scorer: Scorer | None = None
        self._pending_rows: list[Sequence[float]] = []
        self._batch_size = 1

    def learn_one(self, x: Event) -> None:
        """Learn from the event `x`, a mapping from feature names to numbers.

        Raises:
            InputError: A value is infinite or not a number.
        """
        if self._scorer is None:
            values = {key: _validate_value(key, value) for key, value in x.items()}
            if event := {key: value for key, value in values.items() if not math.isnan(value)}:
                self._seed_events.append(event)
            if len(self._seed_events) >= count_seed_rows(self.n_clusters):
                self._seed_model()
        elif row := self._convert_event(x):
            self._pending_rows.append(row)
            if len(self._pending_rows) >= self._batch_size:
                self._learn_rows(self._pending_rows)

    def learn_many(self, X: Any) -> None:
        """Learn from `X`, a pandas or polars frame of shape (n_samples, n_features)."""
        columns = list(X.columns)
        if self._scorer is None or set(columns) != set(self._keys):
            for values in convert_matrix(X, None).tolist():
                self.learn_one(dict(zip(columns, values, strict=True)))
        else:
            self._learn_rows(self._pending_rows)
            rows = convert_matrix(X[self._keys], None)
            self._learn_rows(rows[~np.isnan(rows).all(axis=1)])

    def predict_one(self, x: Event) -> int:
        """Return the cluster nearest to `x`, or -1 before seeding or if `x` has no feature."""
        if self._scorer is None or not (row := self._convert_event(x)):
            return -1
        return self._scorer.assign_row(row)[0]

    def score_one(self, x: Event) -> float:
        """Return the anomaly score of `x`: about 1 if typical, and 0 where the cluster is -1."""
        if self._scorer is None or not (row := self._convert_event(x)):
            return 0.0
        return self._scorer.assign_row(row)[1]

    @property
    def centers(self) -> dict[int, dict[Any, float]]:
        """The center of each cluster, as a mapping from feature names to values."""
        if (scorer := self._scorer) is None:
            return {}
        return {
            j: dict(zip(self._keys, center, strict=True))
            for j, center in enumerate(scorer.centers.tolist())
            if j not in scorer.settings.vacant_clusters
        }

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scorer": None}  # it is part of `_estimator`

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(copy.deepcopy(state))  # copy.copy passes the original's own objects
        if self._estimator.__sklearn_is_fitted__():
            self._refresh_scorer()

    def _seed_model(self) -> None:
        events = self._seed_events
        self._keys = sorted({key for event in events for key in event}, key=repr)
        self._learn_rows([[event.get(key, math.nan) for key in self._keys] for event in events])
        self._get_values, self._seed_events = itemgetter(*self._keys), []

    def _learn_rows(self, rows: Any) -> None:
        if len(rows):
            self.notices.extend(self._estimator.process(np.array(rows, np.float64)).notices)
            self._refresh_scorer()
            self._pending_rows = []
            row_count = self._estimator.n_samples_seen_
            self._batch_size = min(_MAX_BATCH_SIZE, 1 + row_count // _BATCH_DIVISOR)

    def _refresh_scorer(self) -> None:
        self._scorer = self._estimator._get_fitted_learner().model.state.scorer

    def _convert_event(self, x: Event) -> Sequence[float]:
        """Return the values of `x` in feature order, or an empty list if all are missing."""
        try:
            row: Sequence[float] = self._get_values(x)
            if len(x) == len(row) and sum(map(abs, row)) < MAX_VALUE:
                return row
        except KeyError, TypeError:
            pass  # the slow path handles missing values and reports invalid ones
        if unknown_keys := x.keys() - self._keys:
            warnings.warn(
                f"RiverKMeans ignores {min(unknown_keys, key=repr)!r}, which was not in the first "
                f"{count_seed_rows(self.n_clusters)} events.",
                stacklevel=3,
            )
        row = [_validate_value(key, x.get(key)) for key in self._keys]
        return [] if all(map(math.isnan, row)) else row


def _validate_value(key: Any, value: Any) -> float:
    try:
        if value is None or not abs(value) >= MAX_VALUE:
            return math.nan if value is None else float(value)
    except TypeError:
        pass
    raise InputError(f"{key!r} is {value!r}, which is not a finite number. The model is unchanged.")
