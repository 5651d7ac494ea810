"""The part of a model that scoring needs: the transform, the centers and the thresholds."""

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import msgspec
import numpy as np

from streamkm.config.model_settings import MAX_VALUE, ModelSettings
from streamkm.errors import InputError, SnapshotError
from streamkm.model import arrays, kernel, sampling
from streamkm.model.arrays import Array, safe_divide
from streamkm.model.clock import select_probes
from streamkm.model.engine import Engine, choose_engine
from streamkm.model.incomplete import IncompleteRows, find_incomplete, split_rows
from streamkm.model.kernel import MAX_COORDINATE, SKIP_WEIGHT, KernelArgs
from streamkm.model.layout import ClusterParameter
from streamkm.model.notice import Notice
from streamkm.model.outlier_log import build_outlier_table
from streamkm.model.space import Space, get_column_weights, normalize_rows
from streamkm.model.spreads import Spreads
from streamkm.model.summary import Summary
from streamkm.model.threads import is_small_batch

UNWEIGHTED = np.empty(0)  # as a `weights` argument: 1 for each row
_ENCLOSING_MARGIN = 1.01  # covers the rounding error of a squared distance
# An acceptance covers this many cluster radii around an example, or this share of the example's
# deviation in each feature. That is less than a rejection covers, so that it hides no other fault.
_ACCEPTED_RADII, _ACCEPTED_DISTANCE_SHARE = 2, 1 / 4
_MIN_SEMI_AXIS = 1e-6  # for clusters of identical rows
_TYPICAL_SCORE = 1.0
_SERIAL_ENGINE = choose_engine(threads=1)
_get_blank_spreads = functools.lru_cache(maxsize=4)(Spreads.create_blank)


@dataclass(slots=True)
class Result:
    """The scores of a batch of n rows.

    Attributes:
        cluster: (n,) The nearest cluster.
        distance: (n,) The distance to its center, over the features that are present.
        score: (n,) The anomaly score, which is about 1 for a typical row.
        outlier: (n,) Whether the row is outside the limits of every cluster.
        notices: The notices that learning from the batch raised.
    """

    cluster: Array
    distance: Array
    score: Array
    outlier: Array
    notices: list[Notice] = field(default_factory=list)

    @classmethod
    def concatenate(cls, results: list[Result]) -> Result:
        """Join the `results` of consecutive batches. There must be at least one."""
        if len(results) == 1:
            return results[0]
        return cls(
            cluster=np.concatenate([result.cluster for result in results]),
            distance=np.concatenate([result.distance for result in results]),
            score=np.concatenate([result.score for result in results]),
            outlier=np.concatenate([result.outlier for result in results]),
            notices=[notice for result in results for notice in result.notices],
        )


def check_values(rows: Array, names: tuple[str, ...], first_row: int = 0) -> None:
    """Check that every value is in range. NaN is a missing value, and is valid.

    Args:
        rows: (n, d) The values.
        names: The d column names, for the error message.
        first_row: The index of `rows[0]` in the caller's input, for the error message.

    Raises:
        InputError: Names the first value that is infinite or too large.
    """
    is_out_of_range = np.abs(rows, dtype=np.float64) >= MAX_VALUE
    if is_out_of_range.any():
        row, column = np.unravel_index(is_out_of_range.argmax(), is_out_of_range.shape)
        raise InputError(
            f"Row {first_row + row}: {names[column]!r} is {rows[row, column]}. Values must be "
            f"finite and smaller than {MAX_VALUE:.0e}. Drop such rows, or use NaN for a missing "
            "value. The model is unchanged."
        )


class Scorer(msgspec.Struct):
    """Scores rows against a set of clusters. The `kernel` module defines rows, points and shapes.

    Every `rows` argument has the shape (n, d), with NaN for a missing value. The scoring methods
    raise `InputError` for another number of columns, and for an infinite or oversized value.

    Attributes:
        settings: The model's settings.
        space: The transform from rows to points.
        centers: (k, d) In the units of the rows.
        is_active: (k,) False for a cluster that has not been seeded.
        generations: (k,) How often each cluster index has been reassigned to another segment.
        center_points: (k, p) The centers as points.
        cluster_parameters: (3, k) See `ClusterParameter`.
        cluster_order: The indices of the active clusters, by descending weight.
        major_count: The number of leading clusters in that order that hold most of the weight.
        local_weight: The anomaly score's factor on the distance to the nearest major cluster.
        global_weight: Its factor on the distance to the origin.
        version: Increases with each repair or change of scale.
        sampling_rate: The probability that a row of weight 1 becomes a sample candidate.
        position: The number of events scored.
        reference: The scorer from before a refit, while drift is measured through it.
        spreads: None until a refit has measured them.
        is_provisional: (k,) The clusters that were created for a burst of outliers, and are not
            normal yet. Their events are not outliers, but remain evidence of an incident.
        accepted_rows: Examples of events that are normal although no center is free for them, each
            with d values.
    """

    settings: ModelSettings
    space: Space
    centers: np.ndarray = msgspec.field(name="centres")
    is_active: np.ndarray = msgspec.field(name="active")
    generations: np.ndarray
    center_points: np.ndarray = msgspec.field(name="points")
    cluster_parameters: np.ndarray = msgspec.field(name="clusters")
    cluster_order: np.ndarray = msgspec.field(name="order")
    major_count: int = msgspec.field(default=1, name="majors")
    local_weight: float = msgspec.field(default=1.0, name="local")
    global_weight: float = msgspec.field(default=0.0, name="overall")
    version: int = msgspec.field(default=0, name="stamp")
    sampling_rate: float = msgspec.field(default=1.0, name="rate")
    position: int = 0
    reference: Scorer | None = None
    spreads: Spreads | None = None
    is_provisional: np.ndarray = msgspec.field(default_factory=lambda: np.zeros(0, bool))
    accepted_rows: list[list[float]] = []

    def __post_init__(self) -> None:
        if not self.is_provisional.size:  # a new scorer, or a snapshot without this field
            self.is_provisional = np.zeros(self.settings.k, bool)

    @classmethod
    def create_blank(cls, settings: ModelSettings) -> Self:
        """Create a scorer for `settings` that has no active cluster."""
        k, space = settings.k, Space.create_blank(settings)
        return cls(
            settings=settings,
            space=space,
            centers=np.zeros((k, len(settings.names))),
            is_active=np.zeros(k, bool),
            generations=np.zeros(k, np.int64),
            center_points=np.zeros((k, space.projection.shape[1]), np.float32),
            cluster_parameters=np.zeros((len(ClusterParameter), k), np.float32),
            cluster_order=np.zeros(0, np.int32),
        )

    def assign_rows(self, rows: Array, engine: Engine = _SERIAL_ENGINE) -> Result:
        """Score `rows` by the clusters alone, without summarizing them or advancing `position`."""
        return self._run_engine(self.prepare_rows(rows), UNWEIGHTED, 0, engine)[0]

    def score_rows(self, rows: Array, engine: Engine = _SERIAL_ENGINE) -> Result:
        """Return the result of `score_batch`: that of `assign_rows`, with accepted rows normal."""
        result = self.assign_rows(rows, engine)
        self._clear_accepted_outliers(rows, result)
        return result

    def find_accepted(self, rows: Array) -> Array:
        """Return (n,) whether each of `rows` is near one of `accepted_rows`."""
        if not (self.accepted_rows and len(rows)):
            return np.zeros(len(rows), bool)
        examples = self.to_filled_points(np.array(self.accepted_rows))
        center_points = self.center_points[self.is_active]
        labels = kernel.assign_points(examples, np.ones(len(examples)), center_points)[0]
        # An ellipsoid, or an example that is far in one feature would accept any other values.
        semi_axes = np.maximum(
            _ACCEPTED_RADII * np.median(self.get_spreads().radii[self.is_active]),
            _ACCEPTED_DISTANCE_SHARE * np.abs(examples - center_points[labels]),
        )
        points = self.to_filled_points(rows)
        nearest = kernel.assign_points(points, np.ones(len(points)), examples)[0]
        ratios = (points - examples[nearest]) / np.maximum(semi_axes[nearest], _MIN_SEMI_AXIS)
        return np.asarray(np.square(ratios, dtype=np.float64).sum(1) <= 1)

    def to_filled_points(self, rows: Array) -> Array:
        """Return (n, p) the points of `rows`, with a missing value from the nearest center."""
        return (self.project_rows(rows) / self.space.distance_unit).astype(np.float32)

    def _clear_accepted_outliers(self, rows: Array, result: Result) -> None:
        if self.accepted_rows:
            indices = np.flatnonzero(result.outlier)
            indices = indices[self.find_accepted(rows[indices])]
            result.outlier[indices], result.score[indices] = False, _TYPICAL_SCORE

    def predict_labels(self, rows: Array, engine: Engine = _SERIAL_ENGINE) -> Array:
        """Return (n,) `assign_rows(rows, engine).cluster`, with less work for a small batch."""
        if is_small_batch(len(rows), self.center_points.shape):
            labels = kernel.predict_labels(
                self.prepare_rows(rows),
                self.space.standardization,
                self.space.projection,
                self.center_points,
                self.cluster_order,
            )
            if len(labels) == len(rows):
                return labels
        return self.assign_rows(rows, engine).cluster

    def assign_row(self, values: Sequence[float]) -> tuple[int, float]:
        """Return the cluster and the anomaly score of one row, which must have d `values`."""
        row = np.array(values, np.float64)
        if self.settings.metric == "cosine":
            row = self.prepare_rows(row[None])[0]
        cluster, score = kernel.score_row(row, *self._get_kernel_args())
        if cluster >= 0 and not self.accepted_rows:
            return cluster, score
        result = self.score_rows(row[None])
        return int(result.cluster[0]), float(result.score[0])

    def score_batch(
        self,
        rows: Array,
        times: Array | None = None,
        weights: Array = UNWEIGHTED,
        engine: Engine = _SERIAL_ENGINE,
    ) -> tuple[Result, Summary]:
        """Score the next batch of the stream, and advance `position`.

        Args:
            rows: (n, d) The batch.
            times: (n,) Event times in seconds, used if the half-life is a duration.
            weights: (n,) The rows' weights, or `UNWEIGHTED`.
            engine: The result of `choose_engine`.

        Returns:
            The scores, and the summary from which the model learns.
        """
        rows, settings, position = self.prepare_rows(rows), self.settings, self.position
        row_count, window_size = len(rows), settings.window_size
        result, tables = self._run_engine(rows, weights, window_size, engine)
        self._clear_accepted_outliers(rows, result)
        candidates = sampling.select_candidates(
            rows, weights, position, window_size, self.sampling_rate, settings.seed
        )
        probes, outliers = [], None
        if times is not None and settings.timed and row_count:
            starts = range(-(position % window_size), row_count, window_size)
            probes = [select_probes(times[max(0, start) : start + window_size]) for start in starts]
            outliers = build_outlier_table(rows, times, result.outlier)
        self.position += row_count
        summary = Summary(row_count, tables, [self.version] * len(tables), probes, candidates)
        summary.outliers = outliers
        if self.reference is not None:
            reference = msgspec.structs.replace(
                self.reference, position=position, sampling_rate=0.0
            )
            summary.reference = reference.score_batch(rows, weights=weights, engine=engine)[1]
        return result, summary

    def prepare_rows(self, rows: Array) -> Array:
        """Return `rows` as the model stores them: contiguous, and of length 1 for cosine."""
        settings = self.settings
        if rows.ndim != 2 or rows.shape[1] != len(settings.names):
            raise InputError(
                f"The model has {len(settings.names)} columns, but the batch has the shape "
                f"{rows.shape}."
            )
        rows = np.ascontiguousarray(rows)
        if settings.metric == "cosine":
            column_weights = get_column_weights(settings)
            if self.space.unknown_columns:
                column_weights[list(self.space.unknown_columns)] = 0
            return normalize_rows(rows, column_weights)
        return rows

    def _run_engine(
        self, rows: Array, weights: Array, window_size: int, engine: Engine
    ) -> tuple[Result, Array]:
        """Return the scores and the statistics tables of prepared `rows`."""
        window_offset = self.position % window_size if window_size else 0
        is_valid, labels, distances, scores, is_outlier, tables = engine(
            rows, weights, window_offset, window_size, self._get_kernel_args()
        )
        if not is_valid:
            check_values(rows, self.settings.names)
            return self._run_with_missing_values(rows, weights, window_size, engine)
        return Result(labels, self.to_metric_distance(distances), scores, is_outlier), tables

    def _run_with_missing_values(
        self, rows: Array, weights: Array, window_size: int, engine: Engine
    ) -> tuple[Result, Array]:
        """Run `engine` with placeholders for the incomplete rows, then score those on the CPU."""
        indices = find_incomplete(rows)
        weights = weights if len(weights) else np.ones(len(rows))
        engine_rows, engine_weights = rows.copy(), weights.astype(np.float64)
        engine_rows[indices], engine_weights[indices] = 0, SKIP_WEIGHT
        result, tables = self._run_engine(engine_rows, engine_weights, window_size, engine)
        for chunk, incomplete in self._iterate_incomplete(rows, indices):
            squared = incomplete.compute_squared_distances()
            scores = incomplete.score_rows(squared)
            distances = np.sqrt(scores.squared_distance) * self.space.distance_unit
            result.cluster[chunk], result.outlier[chunk] = scores.cluster, scores.is_outlier
            result.distance[chunk] = self.to_metric_distance(distances)
            result.score[chunk] = scores.score
            if not window_size:
                continue
            uniforms = sampling.draw_uniforms(self.position + chunk, self.settings.seed)
            labels = np.where(scores.is_outlier, scores.cluster, incomplete.draw_clusters(uniforms))
            costs = incomplete.compute_costs(squared, labels).astype(np.float32)
            filled_rows = incomplete.fill_from_centers(labels)
            columns = filled_rows, weights[chunk], labels, scores.is_outlier, costs
            row_slices = (self.position % window_size + chunk) // window_size
            slices, starts = np.unique(row_slices, return_index=True)
            for index, start, stop in zip(slices, starts, [*starts[1:], len(chunk)], strict=True):
                kernel.add_to_table(tables[index], *(column[start:stop] for column in columns))
        return result, tables

    def _iterate_incomplete(
        self, rows: Array, indices: Array
    ) -> Iterator[tuple[Array, IncompleteRows]]:
        """Yield chunks of `indices`, each with its part of the prepared `rows`."""
        for chunk in split_rows(indices, max(self.centers.shape)):
            yield chunk, IncompleteRows(self, rows[chunk])

    def _get_kernel_args(self) -> KernelArgs:
        space = self.space
        fields = (
            space.standardization,
            space.projection,
            self.center_points,
            self.cluster_parameters,
            self.cluster_order,
            (self.spreads or self.get_spreads()).precisions,
            self.major_count,
            space.distance_unit,
            self.local_weight,
            self.global_weight,
        )
        return tuple.__new__(KernelArgs, fields)  # skips the constructor, which is Python code

    def get_spreads(self) -> Spreads:
        """Return the spreads within the clusters, or blank ones if no refit has measured them."""
        return self.spreads or _get_blank_spreads(*self.centers.shape, self.center_points.shape[1])

    def to_metric_distance(self, distance: Array) -> Array:
        """Convert Euclidean distances to the reported ones: 1 - cosine for the cosine metric."""
        return distance**2 / 2 if self.settings.metric == "cosine" else distance

    def compute_costs(self, result: Result) -> Array:
        """Return (n,) the squared distances of `result` between points, capped at the threshold."""
        squared = 2 * result.distance if self.settings.metric == "cosine" else result.distance**2
        costs: Array = np.minimum(
            squared / self.space.distance_unit**2, self.squared_thresholds[result.cluster]
        )
        return costs

    def update_center_points(self, has_moved: Array) -> None:
        """Recompute the points of the centers for which `has_moved` (k,) is True."""
        kernel.update_center_points(
            has_moved,
            self.centers,
            self.space.standardization,
            self.space.projection,
            self.settings.is_spherical,
            self.center_points,
            self.cluster_parameters,
        )

    def set_active_clusters(self, is_active: Array) -> None:
        """Score only with the clusters `is_active` (k,), of which there must be at least one."""
        kept, added = self.cluster_order[is_active[self.cluster_order]], is_active & ~self.is_active
        self.cluster_order = np.append(kept, np.flatnonzero(added)).astype(np.int32)
        self.is_active, self.major_count = is_active, max(1, min(self.major_count, len(kept)))

    def enclose_rows(self, cluster: int, rows: Array) -> None:
        """Replace the limits of `cluster` with a sphere around the complete `rows` (n, d)."""
        residuals = self.space.to_points(rows) - self.center_points[cluster]
        squared = np.square(residuals).sum(1).max()
        self.squared_thresholds[cluster] = _ENCLOSING_MARGIN * squared + np.finfo(np.float32).eps
        precisions = self.get_spreads().precisions.copy()
        precisions[cluster] = 0
        self.spreads = msgspec.structs.replace(self.get_spreads(), precisions=precisions)

    @property
    def squared_thresholds(self) -> Array:
        """(k,) The squared radius of each cluster's sphere, between points. A writable view."""
        return self.cluster_parameters[ClusterParameter.SQUARED_THRESHOLD]  # type: ignore[no-any-return]

    @property
    def rarities(self) -> Array:
        """(k,) The term that each cluster adds to the anomaly score of its rows."""
        return self.cluster_parameters[ClusterParameter.RARITY]  # type: ignore[no-any-return]

    @property
    def thresholds(self) -> Array:
        """(k,) The distance up to which an event is never an outlier.

        An automatic threshold is the limit along the cluster's narrowest feature. It is infinite
        while there are too few rows to estimate it.
        """
        squared = np.minimum(self.squared_thresholds, self.get_spreads().compute_inner_limits())
        distances = np.sqrt(squared, dtype=np.float64) * self.space.distance_unit
        return self.to_metric_distance(distances)

    @property
    def typical_values(self) -> Array:
        """(d,) See `Space`."""
        return self.space.typical_values

    @property
    def feature_deviations(self) -> Array:
        """(d,) See `Space`."""
        return self.space.feature_deviations

    def project_rows(self, rows: Array) -> Array:
        """Return (n, p) `rows` in the space where distances are measured.

        A missing value is taken from the center of the row's cluster.
        """
        rows = self.prepare_rows(rows)
        points = self.space.to_points(rows)
        for chunk, incomplete in self._iterate_incomplete(rows, find_incomplete(rows)):
            labels = incomplete.score_rows(incomplete.compute_squared_distances()).cluster
            points[chunk] = self.space.to_points(incomplete.fill_from_centers(labels))
        return points.astype(np.float64) * self.space.distance_unit

    def compute_distances(self, rows: Array) -> Array:
        """Return (n, k) the distances from `rows` to the centers; infinite for an inactive one."""
        check_values(rows, self.settings.names)
        rows = self.prepare_rows(rows)
        points = self.space.to_points(rows).astype(np.float64)
        centers = self.center_points.astype(np.float64)
        squared = np.square(points).sum(1)[:, None] - 2 * points @ centers.T
        squared += np.where(self.is_active, np.square(centers).sum(1), np.inf)
        for chunk, incomplete in self._iterate_incomplete(rows, find_incomplete(rows)):
            squared[chunk] = incomplete.compute_squared_distances()
        return self.to_metric_distance(np.sqrt(np.maximum(squared, 0)) * self.space.distance_unit)

    def compute_contributions(self, rows: Array, clusters: Array) -> Array:
        """Return (n, d) each column's fraction of the squared distance to `clusters` (n,).

        A missing value's fraction is 0.
        """
        rows, projection = self.prepare_rows(rows), self.space.projection
        differences = (rows - self.centers[clusters]) * self.space.scale_factors
        differences = np.clip(differences, -MAX_COORDINATE, MAX_COORDINATE)
        projected = differences @ projection @ projection.T if len(projection) else differences
        terms = np.abs(differences * projected)
        for chunk, incomplete in self._iterate_incomplete(rows, find_incomplete(rows)):
            terms[chunk] = incomplete.compute_contributions(clusters[chunk])
        return safe_divide(terms, terms.sum(1, keepdims=True))

    def compute_memberships(self, rows: Array) -> Array:
        """Return (n, k) soft memberships by inverse squared distance, as in fuzzy c-means."""
        distances = self.compute_distances(rows)
        squared = distances if self.settings.metric == "cosine" else distances**2
        nearest = squared.min(1, keepdims=True)
        similarities = np.where(squared == nearest, 1.0, safe_divide(nearest, squared))
        return similarities / similarities.sum(1, keepdims=True)

    def copy(self) -> Self:
        """Return a copy that shares only the members that are never modified in place."""
        duplicate = copy.copy(self)
        duplicate.centers = self.centers.copy()
        duplicate.is_active = self.is_active.copy()
        duplicate.is_provisional = self.is_provisional.copy()
        duplicate.generations = self.generations.copy()
        duplicate.center_points = self.center_points.copy()
        duplicate.cluster_parameters = self.cluster_parameters.copy()
        return duplicate

    def validate_layout(self) -> None:
        """Raise `SnapshotError` if the kernel could index outside this decoded scorer's arrays."""
        expected = Scorer.create_blank(self.settings)
        arrays.check_layout(self.is_active, expected.is_active, "is_active")
        expected.cluster_order = np.flatnonzero(self.is_active).astype(np.int32)
        arrays.check_layout(self, expected)
        if self.reference is not None:
            self.reference.validate_layout()
            arrays.check_layout(self.reference.centers, self.centers, "reference.centers")
        arrays.check_layout(self.get_spreads(), expected.get_spreads())
        if not set(self.space.unknown_columns) <= set(range(len(self.settings.names))):
            raise SnapshotError(
                f"Corrupt snapshot: unknown_columns={self.space.unknown_columns}, expected indices "
                f"below {len(self.settings.names)}."
            )
        if not np.array_equal(np.sort(self.cluster_order), expected.cluster_order):
            raise SnapshotError(
                f"Corrupt snapshot: cluster_order={self.cluster_order.tolist()}, expected a "
                f"permutation of {expected.cluster_order.tolist()}."
            )
        if self.position < 0:
            raise SnapshotError(f"Corrupt snapshot: position={self.position}, expected >= 0.")

    def to_bytes(self) -> bytes:
        """Return the encoding that `from_bytes` reads."""
        return arrays.encode_msgpack(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Decode and validate the result of `to_bytes`. Raise `SnapshotError` if it is corrupt."""
        scorer = arrays.decode_msgpack(data, cls)
        scorer.validate_layout()
        return scorer
