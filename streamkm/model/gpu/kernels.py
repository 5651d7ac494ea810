"""The GPU's counterparts of the functions in `model/kernel.py`, which defines the terms.

CuPy translates each function to CUDA. It runs once for each index that `jit.grid` returns.
"""

import warnings
from typing import Any

import cupy
from cupyx import jit

from streamkm.config.model_settings import MAX_VALUE
from streamkm.model.kernel import MAX_COORDINATE, SKIP_WEIGHT
from streamkm.model.layout import STATISTIC_COUNT, ClusterParameter, Standardization, Statistic

# CuPy warns about a decorator whose name lacks "rawkernel".
with warnings.catch_warnings(action="ignore", category=FutureWarning):  # "experimental"
    _rawkernel, _device_rawkernel = jit.rawkernel(), jit.rawkernel(device=True)

# Bounds the float32 rounding error of a matrix product, relative to the squared norms. Within it,
# a distance is recomputed by subtraction.
_PRODUCT_TOLERANCE = 1e-5
_INFINITY = float("inf")

# CuPy's translator accepts integer constants, but no enumerations.
_ORIGIN, _SCALE_FACTOR = map(int, Standardization)
_HALF_SQUARED_NORM, _SQUARED_THRESHOLD, _RARITY = map(int, ClusterParameter)
_WEIGHT_SUM, _INLIER_COUNT, _OUTLIER_COUNT, _COST_SUM, _SQUARED_COST_SUM = (
    STATISTIC_COUNT + column for column in Statistic
)


@_rawkernel  # type: ignore[untyped-decorator]
def standardize_values(rows: Any, standardization: Any, points: Any, invalid_count: Any) -> None:
    """Center and scale one value of `rows` (n, d) into `points` (n, d), or count it as invalid."""
    index, d = cupy.int64(jit.grid(1)), rows.shape[1]
    if index >= rows.size:
        return
    i, f = index // d, index % d
    value = cupy.float64(rows[i, f])
    if not cupy.abs(value) < MAX_VALUE:
        jit.atomic_add(invalid_count, 0, 1)
        value = standardization[_ORIGIN, f]
    value = (value - standardization[_ORIGIN, f]) * standardization[_SCALE_FACTOR, f]
    points[i, f] = cupy.float32(cupy.minimum(cupy.maximum(value, -MAX_COORDINATE), MAX_COORDINATE))


@_device_rawkernel  # type: ignore[untyped-decorator]
def _measure_point(points: Any, i: int, center_points: Any, precisions: Any, j: int) -> Any:
    """Return three squared distances of `points[i]`: to center `j`, standardized, and to 0."""
    plain, standardized, origin = cupy.float32(0), cupy.float32(0), cupy.float32(0)
    for f in range(points.shape[1]):
        difference = points[i, f] - center_points[j, f]
        plain += difference * difference
        standardized += difference * difference * precisions[j, f]
        origin += points[i, f] * points[i, f]
    return plain, standardized, origin


@_rawkernel  # type: ignore[untyped-decorator]
def score_point(
    points: Any,
    products: Any,
    center_points: Any,
    parameters: Any,
    order: Any,
    precisions: Any,
    major_count: int,
    distance_unit: float,
    local_weight: float,
    global_weight: float,
    labels: Any,
    distances: Any,
    scores: Any,
    is_outlier: Any,
    costs: Any,
) -> None:
    """Turn one point's column of `products` (k, n) into its entries of the last five arrays."""
    i = cupy.int64(jit.grid(1))
    if i >= points.shape[0]:
        return

    # Rank the centers by |c|²/2 - c·x, which orders them as the distance does.
    minimum, second, label = cupy.float32(_INFINITY), cupy.float32(_INFINITY), order[0]
    major_label = label
    for rank in range(order.size):
        j = order[rank]
        value = parameters[_HALF_SQUARED_NORM, j] - products[j, i]
        second = cupy.minimum(second, cupy.maximum(minimum, value))
        if value < minimum:
            minimum, label = value, j
            if rank < major_count:
                major_label = j
    nearest, standardized, origin = _measure_point(points, i, center_points, precisions, label)
    major = nearest
    if major_label != label:
        major, _, _ = _measure_point(points, i, center_points, precisions, major_label)

    tolerance = _PRODUCT_TOLERANCE * (origin + parameters[_HALF_SQUARED_NORM, label])
    if second - minimum <= tolerance:
        for rank in range(order.size):
            j = order[rank]
            if parameters[_HALF_SQUARED_NORM, j] - products[j, i] - minimum <= tolerance:
                squared, ratio, _ = _measure_point(points, i, center_points, precisions, j)
                if squared < nearest:
                    nearest, standardized, label = squared, ratio, j
                if rank < major_count:
                    major = cupy.minimum(major, squared)

    is_inlier = nearest <= parameters[_SQUARED_THRESHOLD, label] and standardized <= 1
    if not is_inlier:
        for rank in range(order.size):
            j = order[rank]
            half_norm, threshold = (
                parameters[_HALF_SQUARED_NORM, j],
                parameters[_SQUARED_THRESHOLD, j],
            )
            estimate = origin + 2 * (half_norm - products[j, i])
            if not is_inlier and estimate <= threshold + _PRODUCT_TOLERANCE * (origin + half_norm):
                squared, ratio, _ = _measure_point(points, i, center_points, precisions, j)
                is_inlier = squared <= threshold and ratio <= 1

    labels[i], is_outlier[i] = label, not is_inlier
    distances[i] = cupy.sqrt(nearest) * distance_unit
    scores[i] = cupy.float32(
        cupy.sqrt(major) * local_weight
        + cupy.sqrt(origin) * global_weight
        + parameters[_RARITY, label]
    )
    costs[i] = cupy.minimum(nearest, parameters[_SQUARED_THRESHOLD, label])


@_rawkernel  # type: ignore[untyped-decorator]
def add_value_to_tables(
    rows: Any,
    weights: Any,
    labels: Any,
    is_outlier: Any,
    costs: Any,
    window_offset: int,
    window_size: int,
    tables: Any,
) -> None:
    """Add one value of `rows` (n, d) to `tables`. A row's first value also adds its statistics."""
    index, d = cupy.int64(jit.grid(1)), rows.shape[1]
    if index >= rows.size:
        return
    i, f = index // d, index % d
    weight = weights[i] if weights.size > 0 else cupy.float64(1)
    if weight == SKIP_WEIGHT:
        return
    sums = tables[(window_offset + i) // window_size][labels[i]]
    if is_outlier[i]:
        if f == 0:
            jit.atomic_add(sums, d + _OUTLIER_COUNT, 1.0)
        return
    jit.atomic_add(sums, f, weight * rows[i, f])
    if f == 0:
        cost = cupy.float64(costs[i])
        jit.atomic_add(sums, d + _WEIGHT_SUM, weight)
        jit.atomic_add(sums, d + _INLIER_COUNT, 1.0)
        jit.atomic_add(sums, d + _COST_SUM, cost)
        jit.atomic_add(sums, d + _SQUARED_COST_SUM, cost * cost)
