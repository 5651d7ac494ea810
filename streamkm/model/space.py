"""The learned transform from rows to points: centering, scaling, whitening and PCA."""

from typing import Self

import msgspec
import numpy as np

from streamkm.config.model_settings import MAX_VALUE, ModelSettings
from streamkm.model import kernel
from streamkm.model.arrays import Array, safe_divide, subsample_evenly
from streamkm.model.jit import jit_fastmath
from streamkm.model.layout import Standardization
from streamkm.model.neighbors import fill_from_neighbors
from streamkm.model.search import compute_median

WINSORIZED_FRACTION = 0.035  # at each end of a column, of the rows that differ from its median
_MIN_WINSORIZED_ROWS = 16  # fewer rows do not show which values are extreme
_MIN_FIT_ROWS, _MAX_FIT_ROWS = 512, 4096  # the deviations are then within about 3% and 1%
_FIT_CELLS = 1 << 17  # between those bounds: the more columns, the more their errors cancel
_QUANTILE_ROWS = 1024
_CONSTANT_DEVIATION = 1e-14  # relative to the median: a smaller one is float64 rounding
_MIN_RELATIVE_RIDGE, _MIN_RIDGE = 1e-4, 1e-12  # added to the variances before whitening
# A smaller change of distances, or of the origin relative to a typical distance, is sampling noise.
# Adopting it would only move the cluster boundaries.
_DISTANCE_TOLERANCE, _ORIGIN_TOLERANCE = 0.03, 0.1
_COMPARISON_ROWS = 256


class Space(msgspec.Struct, frozen=True):
    """The transform `(row - origin) * scale_factors @ projection`.

    Attributes:
        standardization: (2, d) `origin` and `scale_factors`, packed for the kernel.
        projection: (d, p) float32, or (0, p) for no projection.
        typical_values: (d,) Medians, or means for the columns of a category or a vector.
        feature_deviations: (d,) Winsorized standard deviations.
        distance_unit: The reported distance for a distance of 1 between points.
        unknown_columns: The columns that had no values to fit. Their scale factor is 0.
    """

    standardization: np.ndarray = msgspec.field(name="frame")
    projection: np.ndarray
    typical_values: np.ndarray = msgspec.field(name="typical")
    feature_deviations: np.ndarray = msgspec.field(name="spread")
    distance_unit: float = msgspec.field(name="unit")
    unknown_columns: tuple[int, ...] = ()

    @classmethod
    def create_blank(cls, settings: ModelSettings) -> Self:
        """Create an unfitted transform with the array shapes that `settings` imply."""
        d = len(settings.names)
        projection_shape = d if _has_projection(settings) else 0, settings.pca or d
        return cls(
            standardization=np.zeros((len(Standardization), d)),
            projection=np.zeros(projection_shape, np.float32),
            typical_values=np.zeros(d),
            feature_deviations=np.zeros(d),
            distance_unit=1.0,
        )

    @property
    def origin(self) -> Array:
        """(d,) The row that is mapped to the zero point."""
        return self.standardization[Standardization.ORIGIN]  # type: ignore[no-any-return]

    @property
    def scale_factors(self) -> Array:
        """(d,) The factor on each column's difference from `origin`."""
        return self.standardization[Standardization.SCALE_FACTOR]  # type: ignore[no-any-return]

    def to_points(self, rows: Array) -> Array:
        """Transform `rows` (n, d) to float32 points (n, p). NaN is mapped to the origin."""
        rows = np.ascontiguousarray(rows, np.float64)
        return kernel.to_points(rows, self.standardization, self.projection)

    def is_similar_to(self, other: Space, rows: Array) -> bool:
        """Return whether `other` has about the same origin and distances among `rows` (n, d)."""
        if self.unknown_columns != other.unknown_columns:
            return False
        rows = subsample_evenly(rows, _COMPARISON_ROWS)
        distances, other_distances = (space._measure_pairs(rows) for space in (self, other))
        changes = safe_divide(distances - other_distances, (distances + other_distances) / 2)
        origins = other.to_points(np.stack([self.origin, other.origin]))
        origin_shift = np.linalg.norm(origins[0] - origins[1].astype(np.float64))
        return bool(
            np.sqrt(np.mean(changes**2)) < _DISTANCE_TOLERANCE
            and origin_shift <= _ORIGIN_TOLERANCE * compute_median(other_distances)
        )

    def _measure_pairs(self, rows: Array) -> Array:
        """Return (n,) the distance from each row to the row n // 2 indices before it."""
        points = self.to_points(rows).astype(np.float64)
        distances: Array = np.linalg.norm(points - np.roll(points, len(rows) // 2, 0), axis=1)
        return distances


def get_column_weights(settings: ModelSettings) -> Array:
    """Return (d,) a new array of the configured column weights, which are 1 by default."""
    return np.array(settings.weights or [1.0] * len(settings.names), np.float64)


@jit_fastmath
def normalize_rows(rows: Array, column_weights: Array) -> Array:
    """Return `rows` (n, d) scaled to a weighted length of 1 over the values that are not NaN.

    A zero row is unchanged. So is a row with a value out of range, which the kernel then rejects.
    """
    normalized = np.empty(rows.shape)
    for i in range(len(rows)):
        squared_norm, is_out_of_range = 0.0, False
        for f in range(rows.shape[1]):
            square = (rows[i, f] * column_weights[f]) ** 2
            squared_norm += square if square > 0 else 0.0
            is_out_of_range |= abs(rows[i, f]) >= MAX_VALUE
        factor = 1.0 if is_out_of_range or squared_norm == 0 else 1 / np.sqrt(squared_norm)
        for f in range(rows.shape[1]):
            normalized[i, f] = rows[i, f] * factor
    return normalized


def fit_space(
    settings: ModelSettings,
    rows: Array,
    weights: Array,
    winsorized_fraction: float = WINSORIZED_FRACTION,
) -> Space:
    """Fit the transform. Columns are winsorized, so that no extreme value dominates a scale.

    Args:
        settings: Provides the metric, the scaling, the column weights and the PCA dimension.
        rows: (n, d) A column that is NaN in every row is excluded from the distance.
        weights: (n,) The rows' weights.
        winsorized_fraction: The share of the rows that is clipped at each end of a column.
    """
    rows = fill_from_neighbors(rows)
    is_unknown = np.isnan(rows[0])
    if is_unknown.any():
        rows = np.where(is_unknown, 0.0, rows)
    d, max_rows = rows.shape[1], _MIN_FIT_ROWS  # without scaling, the estimates hardly matter
    if settings.scale == "standard" or _has_projection(settings):
        max_rows = max(_MIN_FIT_ROWS, min(_MAX_FIT_ROWS, _FIT_CELLS // d), 4 * d)
    lower, median, upper = _compute_winsor_limits(
        subsample_evenly(rows, min(max_rows, _QUANTILE_ROWS)), winsorized_fraction
    )
    fractions = subsample_evenly(weights, max_rows)
    fractions = fractions / fractions.sum()
    varies_only_in_tail = lower == upper  # winsorizing would make such a column constant
    centered = np.clip(
        subsample_evenly(rows, max_rows) - median,
        np.where(varies_only_in_tail, -np.inf, lower - median),
        np.where(varies_only_in_tail, np.inf, upper - median),
    )
    mean = fractions @ centered
    variances = np.maximum(fractions @ np.square(centered) - mean**2, 0)

    origin, factors, distance_unit = median + mean, get_column_weights(settings) * ~is_unknown, 1.0
    groups = np.unique(settings.groups or np.arange(d), return_inverse=True)[1]
    if settings.metric == "cosine":
        origin = np.zeros_like(origin)
    elif settings.scale == "standard" or settings.metric == "mahalanobis":
        deviations = np.sqrt(np.bincount(groups, variances))[groups]
        # A constant column is scaled by its value, so that a later change counts relatively.
        is_constant = deviations <= _CONSTANT_DEVIATION * np.abs(median)
        factors /= np.where(is_constant, np.where(median == 0, 1, np.abs(median)), deviations)
    elif (total_deviation := np.sqrt((variances * factors**2)[~varies_only_in_tail].sum())) > 0:
        # Keeps any input within the range of float32. A power of 2 adds no rounding error.
        distance_unit = float(2 ** np.round(np.log2(total_deviation)))
        factors /= distance_unit

    projection = Space.create_blank(settings).projection
    if _has_projection(settings):
        scaled = (centered - mean * (settings.metric != "cosine")) * factors
        projection = _fit_projection(settings, scaled * np.sqrt(fractions)[:, None])
    return Space(
        standardization=np.stack([origin, factors]),
        projection=projection,
        typical_values=np.where(np.bincount(groups)[groups] > 1, median + mean, median),
        feature_deviations=np.sqrt(variances),
        distance_unit=distance_unit,
        unknown_columns=tuple(np.flatnonzero(is_unknown).tolist()),
    )


def _has_projection(settings: ModelSettings) -> bool:
    return settings.pca is not None or settings.metric == "mahalanobis"


def _compute_winsor_limits(rows: Array, fraction: float) -> tuple[Array, Array, Array]:
    """Return the lower limit, the median and the upper limit, each (d,), of `rows` (n, d)."""
    n, d = rows.shape
    sorted_columns = np.sort(np.ascontiguousarray(rows.T))
    median, columns = sorted_columns[:, n // 2].copy(), np.arange(d)
    varying_counts = (sorted_columns != median[:, None]).sum(1)
    clipped_counts = np.maximum(fraction * varying_counts, 1).astype(np.intp)
    clipped_counts *= n >= _MIN_WINSORIZED_ROWS
    lower = sorted_columns[columns, clipped_counts]
    return lower, median, sorted_columns[columns, n - 1 - clipped_counts]


def _fit_projection(settings: ModelSettings, weighted_rows: Array) -> Array:
    """Return (d, p) the principal axes of `weighted_rows` (n, d), whitened for Mahalanobis."""
    n, d = weighted_rows.shape
    variances, axes = np.linalg.eigh(weighted_rows.T @ weighted_rows)
    largest = slice(None, -(settings.pca or d) - 1, -1)
    variances, axes = variances[largest], axes[:, largest]
    if settings.metric == "mahalanobis":
        # Few rows, or collinear columns, leave axes with no variance to divide by.
        ridge = max(variances.mean() * max(_MIN_RELATIVE_RIDGE, (d / n) ** 2), _MIN_RIDGE)
        axes = axes / np.sqrt(np.maximum(variances, 0) + ridge)
    return np.ascontiguousarray(axes, np.float32)
