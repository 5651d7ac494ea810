"""The compiled hot path: nearest centers and per-cluster sums, one cache-sized tile at a time.

A *row* is an event in the units of the input. A *point* is a row or a center after centering,
scaling and projection, in float32. Distances are between points. Shapes use n for the number of
rows, d for the features of a row, p for the dimensions of a point, and k for the clusters.

Compiled functions that call each other share this file, because numba's disk cache detects changes
only in a function's own file. No function checks its indices.
"""

from typing import Any, NamedTuple, cast

import numpy as np

from streamkm.config.model_settings import MAX_VALUE
from streamkm.model import simd
from streamkm.model.arrays import Array
from streamkm.model.jit import jit_fastmath, jit_helper
from streamkm.model.layout import (
    STATISTIC_COUNT,
    ClusterParameter,
    Standardization,
    Statistic,
)
from streamkm.model.simd import LANE_COUNT, Vector

TILE_SIZE = 128  # rows; a tile fits in the CPU's cache
MAX_COORDINATE = 1e15  # points are clipped to this, so that their squares fit in float32
SKIP_WEIGHT = -1.0  # a row with this weight is scored, but is added to no table

# The search first compares a prefix of the dimensions: this fraction, and at least this many.
_PREFIX_DIVISOR, _MIN_PREFIX_SIZE = 8, 8
_BOUND_MARGIN = np.float32(0.999)  # exceeds the rounding error of a float32 sum of squares
_CENTER_GROUP_SIZE = 4  # centers compared at once; their sums fill half of the AVX2 registers
_MAX_SCALAR_ROW_COUNT = 3  # up to this many rows, one lane for each wastes more than it saves
_NEGLIGIBLE_COST = 1e-13  # relative to the squared norms: about the square of float32's precision
# After a draw, its cluster's preference is divided by this, so that the next draws go elsewhere.
_PREFERENCE_DIVISOR, _MIN_PREFERENCE = 16, 1e-9
_ZERO = cast(int, np.int64(0))  # numba would compile the callee once more for a literal 0

type _Index = int | np.integer[Any]  # an unsigned one needs no check for wraparound

# is_valid, labels (n,), distances (n,), scores (n,), is_outlier (n,), tables. It is a plain tuple
# because numba returns a named tuple through a Python call.
type KernelOutput = tuple[bool, Array, Array, Array, Array, Array]


class KernelArgs(NamedTuple):
    """The model's arguments to `score_rows` and `score_row`, in order.

    `Scorer`, `Space` and `Spreads` document the fields. Callers unpack the tuple, because numba
    takes twice as long to dispatch a call with a named tuple as with its fields.
    """

    standardization: Array
    projection: Array
    center_points: Array
    cluster_parameters: Array
    cluster_order: Array
    precisions: Array
    major_count: int
    distance_unit: float
    local_weight: float
    global_weight: float


class _Centers(NamedTuple):
    """The centers that `_find_nearest` searches."""

    points: Array  # (k, p)
    order: Array  # the indices to search; a tie goes to the earlier one
    major_count: int  # the leading ones, to which `_Tile.nearest_major` refers
    precisions: Array  # (k, p), or (0, p) to skip the standardized distances


class _Tile(NamedTuple):
    """The points of up to TILE_SIZE rows, and the squared distances that the search finds."""

    scaled: Array  # the rows before the projection, if there is one
    points: Array  # (rows, p rounded up to whole vectors), padded with 0
    nearest: Array
    second_nearest: Array  # a lower bound, if the search used a prefix
    nearest_major: Array
    origin: Array
    standardized: Array  # to the nearest center; 1 on its ellipsoid
    indices: Array  # the rows that remain to be searched
    lanes: Array  # (p + 4, LANE_COUNT) rows as columns, then the results of `_rank_lanes`


@jit_helper
def _round_to_vectors(size: int) -> int:
    return -(-size // LANE_COUNT) * LANE_COUNT


@jit_fastmath
def _allocate_tile(row_count: int, projected_count: int, dimension_count: int) -> _Tile:
    """Return a tile for points that are projected from `projected_count` features, or 0."""
    size = min(row_count, TILE_SIZE)
    distances = np.empty((5, size), np.float32)
    return _Tile(
        np.empty((size, _round_to_vectors(projected_count)), np.float32),
        np.empty((size, _round_to_vectors(dimension_count)), np.float32),
        distances[0],
        distances[1],
        distances[2],
        distances[3],
        distances[4],
        np.empty(size, np.uint32),
        np.empty((dimension_count + 4, LANE_COUNT), np.float32),
    )


@jit_helper
def _compute_squared_distance(a: Array, i: _Index, b: Array, j: _Index) -> np.float32:
    total = simd.broadcast(0)
    for f in range(0, b.shape[1], LANE_COUNT):
        difference = simd.load(a, i, f) - simd.load(b, j, f)
        total += difference * difference
    return simd.sum_lanes(total)  # type: ignore[no-any-return]


@jit_helper
def _measure_point(
    points: Array, i: _Index, center_points: Array, precisions: Array, j: _Index
) -> tuple[np.float32, np.float32, np.float32]:
    """Return three squared distances of `points[i]`: to center `j`, standardized, and to 0."""
    plain = standardized = origin = simd.broadcast(0)
    for f in range(0, center_points.shape[1], LANE_COUNT):
        point = simd.load(points, i, f)
        difference = point - simd.load(center_points, j, f)
        plain += difference * difference
        if len(precisions):
            standardized += difference * difference * simd.load(precisions, j, f)
            origin += point * point
    return simd.sum_lanes(plain), simd.sum_lanes(standardized), simd.sum_lanes(origin)


@jit_helper
def _add_squared_difference(total: Vector, values: Vector, coordinate: float) -> Vector:
    difference = values - simd.broadcast(coordinate)
    return total + difference * difference


@jit_helper
def _rank_lanes(lanes: Array, dimension_count: int, centers: _Centers) -> None:
    """Search for 16 points at once, in the first `dimension_count` rows of `lanes`.

    The last four rows of `lanes` receive the labels, and the nearest, the second nearest and the
    nearest major squared distance.
    """
    center_points, order, major_count, _ = centers
    nearest = second = major = simd.broadcast(np.inf)
    label, last = simd.broadcast(order[0]), len(order) - 1
    for first in range(0, len(order), _CENTER_GROUP_SIZE):
        a, b = np.uint32(order[first]), np.uint32(order[min(first + 1, last)])
        c, d = np.uint32(order[min(first + 2, last)]), np.uint32(order[min(first + 3, last)])
        total_a = total_b = total_c = total_d = simd.broadcast(0)
        for f in range(dimension_count):
            values = simd.load(lanes, f, 0)
            total_a = _add_squared_difference(total_a, values, center_points[a, f])
            total_b = _add_squared_difference(total_b, values, center_points[b, f])
            total_c = _add_squared_difference(total_c, values, center_points[c, f])
            total_d = _add_squared_difference(total_d, values, center_points[d, f])
        totals = total_a, total_b, total_c, total_d
        for offset in range(_CENTER_GROUP_SIZE):
            rank = first + offset
            if rank <= last:
                total = totals[offset]
                farther = simd.select_if_less(total, nearest, nearest, total)
                second = simd.select_if_less(farther, second, farther, second)
                label = simd.select_if_less(total, nearest, simd.broadcast(order[rank]), label)
                nearest = simd.select_if_less(total, nearest, total, nearest)
                if rank == major_count - 1:
                    major = nearest
    simd.store(lanes, len(lanes) - 4, 0, label)
    simd.store(lanes, len(lanes) - 3, 0, nearest)
    simd.store(lanes, len(lanes) - 2, 0, second)
    simd.store(lanes, len(lanes) - 1, 0, major)


@jit_helper
def _rank_point(points: Array, i: _Index, centers: _Centers, lanes: Array, lane: int) -> None:
    """Write the results of `_rank_lanes` over all dimensions for `points[i]` alone, to `lane`."""
    label, nearest = centers.order[0], np.float32(np.inf)
    second = major = nearest
    for rank, j in enumerate(centers.order):
        total = _compute_squared_distance(points, i, centers.points, j)
        second = min(second, max(nearest, total))
        if total < nearest:
            label, nearest = j, total
        if rank == centers.major_count - 1:
            major = nearest
    lanes[-4, lane], lanes[-3, lane], lanes[-2, lane], lanes[-1, lane] = (
        label,
        nearest,
        second,
        major,
    )


@jit_helper
def _search_rows(
    tile: _Tile, count: int, dimension_count: int, centers: _Centers, labels: Array
) -> tuple[int, int]:
    """Search for the first `count` of `tile.indices`, in the first `dimension_count` dimensions.

    A distance over a prefix is a lower bound. So a row is resolved if its whole distance to the
    center that is nearest in the prefix is below the bound of every other center.

    Returns:
        The number of unresolved rows, which are moved to the start of `tile.indices`, and the
        number of those that a longer prefix could resolve.
    """
    points, indices, lanes = tile.points, tile.indices, tile.lanes
    is_prefix, unresolved_count, ambiguous_count = dimension_count < centers.points.shape[1], 0, 0
    last = count - 1
    for start in range(0, count, LANE_COUNT):
        lane_count = min(LANE_COUNT, count - start)
        if len(labels) <= _MAX_SCALAR_ROW_COUNT:
            for lane in range(lane_count):
                _rank_point(points, np.int64(indices[lane]), centers, lanes, lane)
        else:
            for lane in range(0, LANE_COUNT, simd.BLOCK_SIZE):
                # Spare lanes repeat the last row.
                a, b = indices[min(start + lane, last)], indices[min(start + lane + 1, last)]
                c, d = indices[min(start + lane + 2, last)], indices[min(start + lane + 3, last)]
                for f in range(0, dimension_count, simd.BLOCK_SIZE):
                    simd.transpose_block(points, (a, b, c, d), f, lanes, lane)
            _rank_lanes(lanes, dimension_count, centers)
        for lane in range(lane_count):
            i, label = indices[start + lane], np.uint32(lanes[-4, lane])
            nearest, second, major = lanes[-3, lane], lanes[-2, lane], lanes[-1, lane]
            is_major = (major == nearest) | (centers.major_count == 0)
            if is_prefix or len(centers.precisions):
                nearest, tile.standardized[i], tile.origin[i] = _measure_point(
                    points, i, centers.points, centers.precisions, label
                )
            labels[i], tile.nearest[i], tile.second_nearest[i] = label, nearest, second
            tile.nearest_major[i] = nearest if is_major else major
            is_ambiguous = is_prefix & (nearest >= second * _BOUND_MARGIN)
            indices[unresolved_count] = i
            unresolved_count += is_ambiguous | (is_prefix & (not is_major))
            ambiguous_count += is_ambiguous
    return unresolved_count, ambiguous_count


@jit_helper
def _find_nearest(tile: _Tile, centers: _Centers, labels: Array, prefix_size: int) -> int:
    """Write the nearest center of the first `len(labels)` points to `labels`, and fill `tile`.

    The labels do not depend on `prefix_size`, the number of dimensions that are compared first.
    Where clusters are far apart, most rows need no more. 0 selects the initial size.

    Returns:
        The prefix size for the next tile, which is larger if this one left many rows unresolved.
    """
    count, p = len(labels), centers.points.shape[1]
    for i in range(count):
        tile.indices[i] = i
    prefix_size = prefix_size or max(_MIN_PREFIX_SIZE, p // _PREFIX_DIVISOR)
    dimension_count = prefix_size if 2 * prefix_size <= p and count > _MAX_SCALAR_ROW_COUNT else p
    while count:  # at most twice, since all dimensions resolve every row
        count, ambiguous_count = _search_rows(tile, count, dimension_count, centers, labels)
        if ambiguous_count * p > len(labels) * prefix_size:
            prefix_size *= 2
        dimension_count = p
    return prefix_size


@jit_helper
def _flag_outliers(
    tile: _Tile, centers: _Centers, squared_thresholds: Array, labels: Array, is_outlier: Array
) -> None:
    """Fill `is_outlier` after `_find_nearest`, and cap `tile.nearest` at the threshold.

    An inlier is within both the threshold and the ellipsoid of some cluster.
    """
    for i in range(len(labels)):
        own_threshold = squared_thresholds[np.uint64(labels[i])]
        is_outlier[i] = tile.nearest[i] > own_threshold or not tile.standardized[i] <= 1
        if not is_outlier[i]:
            continue
        tile.nearest[i] = min(tile.nearest[i], own_threshold)
        for j in centers.order:
            if tile.second_nearest[i] * _BOUND_MARGIN > squared_thresholds[j]:
                continue
            squared, standardized, _ = _measure_point(
                tile.points, np.uint32(i), centers.points, centers.precisions, np.uint32(j)
            )
            if squared <= squared_thresholds[j] and standardized <= 1:
                is_outlier[i] = False
                break


@jit_fastmath
def _convert_standardization(standardization: Array, rows: Array) -> Array:
    """Return the origins, factors and offsets of `_standardize_rows` in the dtype of `rows`.

    The offset restores what rounding takes from an origin, so that float32 rows need no conversion.
    """
    d, limit = rows.shape[1], np.finfo(rows.dtype).max
    scaling = np.empty((3, _round_to_vectors(d)), rows.dtype)
    for f in range(d, scaling.shape[1]):
        scaling[0, f] = scaling[1, f] = scaling[2, f] = 0
    for f in range(d):
        origin = standardization[Standardization.ORIGIN, f]
        factor = standardization[Standardization.SCALE_FACTOR, f]
        scaling[0, f], scaling[1, f] = min(max(origin, -limit), limit), min(factor, limit)
        scaling[2, f] = min(max((scaling[0, f] - origin) * factor, -limit), limit)
    return scaling


@jit_helper
def _standardize_rows(rows: Array, scaling: Array, output: Array) -> bool:
    """Center and scale `rows` into `output`. Return False if a value is NaN or out of range.

    `scaling` is a result of `_convert_standardization`, and `output` is an array of a tile.
    """
    lower, upper = simd.broadcast(-MAX_COORDINATE), simd.broadcast(MAX_COORDINATE)
    squares = simd.broadcast(0)
    for i in range(len(rows)):
        for f in range(0, rows.shape[1], LANE_COUNT):
            values = simd.load(rows, i, f)
            squares += simd.to_float32(values) * simd.to_float32(values)
            centered = values - simd.load(scaling, 0, f)
            scaled = simd.to_float32(centered * simd.load(scaling, 1, f) + simd.load(scaling, 2, f))
            scaled = simd.select_if_less(scaled, lower, lower, scaled)
            simd.store(output, i, f, simd.select_if_less(upper, scaled, upper, scaled))
    if simd.sum_lanes(squares) < np.inf:  # then every value is far below MAX_VALUE
        return True
    for i in range(len(rows)):
        for f in range(rows.shape[1]):
            if not abs(rows[i, f]) < MAX_VALUE:
                return False
    return True


@jit_helper
def _copy_points(source: Array, output: Array) -> None:
    """Copy `source` to the start of `output`, which is an array of a tile."""
    for i in range(len(source)):
        for f in range(0, source.shape[1], LANE_COUNT):
            simd.store(output, i, f, simd.load(source, i, f))


@jit_helper
def _project_rows(scaled: Array, row_count: int, projection: Array, output: Array) -> None:
    """Write `scaled[:row_count] @ projection` to `output`, four rows at a time."""
    for a in range(0, row_count, 4):
        b, c, d = min(a + 1, row_count - 1), min(a + 2, row_count - 1), min(a + 3, row_count - 1)
        for column in range(0, projection.shape[1], LANE_COUNT):
            total_a = total_b = total_c = total_d = simd.broadcast(0)
            for f in range(len(projection)):
                factors = simd.load(projection, f, column)
                total_a += factors * simd.broadcast(scaled[a, f])
                total_b += factors * simd.broadcast(scaled[b, f])
                total_c += factors * simd.broadcast(scaled[c, f])
                total_d += factors * simd.broadcast(scaled[d, f])
            simd.store(output, a, column, total_a)
            simd.store(output, b, column, total_b)
            simd.store(output, c, column, total_c)
            simd.store(output, d, column, total_d)


@jit_helper
def _fill_tile(rows: Array, scaling: Array, projection: Array, tile: _Tile) -> bool:
    """Write the points of `rows` to `tile`. Return False if a value is NaN or out of range.

    A NaN is mapped to the origin.
    """
    scaled = tile.scaled if len(projection) else tile.points
    is_valid = _standardize_rows(rows, scaling, scaled)
    if not is_valid:
        for i in range(len(rows)):
            for f in range(rows.shape[1]):
                if np.isnan(rows[i, f]):
                    scaled[i, f] = 0
    if len(projection):
        _project_rows(scaled, len(rows), projection, tile.points)
    return is_valid


@jit_fastmath
def add_to_table(
    table: Array, rows: Array, weights: Array, labels: Array, is_outlier: Array, costs: Array
) -> None:
    """Add rows to the statistics table of one slice.

    Args:
        table: (k, d + STATISTIC_COUNT) Modified in place.
        rows: (n, d) Complete rows.
        weights: (n,) Their weights, or an empty array for 1 each.
        labels: (n,) Their clusters.
        is_outlier: (n,) An outlier is only counted.
        costs: (n,) Their squared distances, capped at the threshold.
    """
    for i in range(len(rows)):
        j, weight = np.uint64(labels[i]), weights[i] if len(weights) else 1.0
        if weight == SKIP_WEIGHT:
            continue
        if is_outlier[i]:
            table[j, Statistic.OUTLIER_COUNT] += 1
            continue
        cost = np.float64(costs[i])
        for f in range(rows.shape[1]):
            table[j, f] += weight * rows[i, f]
        table[j, Statistic.WEIGHT_SUM] += weight
        table[j, Statistic.INLIER_COUNT] += 1
        table[j, Statistic.COST_SUM] += cost
        table[j, Statistic.SQUARED_COST_SUM] += cost * cost


@jit_fastmath
def score_rows(
    rows: Array,
    weights: Array,
    window_offset: int,
    window_size: int,
    standardization: Array,
    projection: Array,
    center_points: Array,
    cluster_parameters: Array,
    cluster_order: Array,
    precisions: Array,
    major_count: int,
    distance_unit: float,
    local_weight: float,
    global_weight: float,
) -> KernelOutput:
    """Score rows, and sum them into one statistics table for each slice.

    The arguments after `window_size` are the fields of `KernelArgs`.

    Args:
        rows: (n, d) The batch.
        weights: (n,) The rows' weights, or an empty array for 1 each.
        window_offset: The number of events in the current window before the first row.
        window_size: A slice ends at the end of each window. With 0, no table is computed.

    Returns:
        A `KernelOutput`, whose tables have the shape (slices, k, d + STATISTIC_COUNT). If a value
        is NaN or out of range, `is_valid` is False and the arrays are undefined.
    """
    (n, d), (k, p) = rows.shape, center_points.shape
    labels, is_outlier = np.empty(n, np.int32), np.empty(n, np.bool_)
    distances, scores = np.empty(n), np.empty(n, np.float32)
    slice_count = (window_offset + n - 1) // window_size + 1 if window_size and n else 0
    tables = np.zeros((slice_count, k, d + STATISTIC_COUNT))
    tile = _allocate_tile(n, len(projection), p)
    scaling = _convert_standardization(standardization, rows)
    nearest, major, origin = tile.nearest, tile.nearest_major, tile.origin
    thresholds = cluster_parameters[ClusterParameter.SQUARED_THRESHOLD]
    rarities = cluster_parameters[ClusterParameter.RARITY]
    centers = _Centers(center_points, cluster_order, major_count, precisions)
    start = prefix_size = _ZERO
    while start < n:
        stop = min(n, start + TILE_SIZE)
        if window_size:  # a tile lies within one slice
            stop = min(stop, start + window_size - (window_offset + start) % window_size)
        tile_rows, tile_labels = rows[start:stop], labels[start:stop]
        if not _fill_tile(tile_rows, scaling, projection, tile):
            return False, labels, distances, scores, is_outlier, tables
        prefix_size = _find_nearest(tile, centers, tile_labels, prefix_size)
        tile_distances, tile_scores = distances[start:stop], scores[start:stop]
        for i in range(stop - start):
            tile_distances[i] = np.sqrt(nearest[i]) * distance_unit
            tile_scores[i] = np.sqrt(major[i]) * local_weight + np.sqrt(origin[i]) * global_weight
        for i in range(stop - start):
            tile_scores[i] += rarities[np.uint64(tile_labels[i])]
        tile_outliers = is_outlier[start:stop]
        _flag_outliers(tile, centers, thresholds, tile_labels, tile_outliers)
        if window_size:
            table = tables[(window_offset + start) // window_size]
            add_to_table(table, tile_rows, weights[start:stop], tile_labels, tile_outliers, nearest)
        start = stop
    return True, labels, distances, scores, is_outlier, tables


@jit_fastmath
def score_row(row: Array, *kernel_args: Any) -> tuple[int, float]:
    """Return the cluster and score of `row` (d,), without the cost of returning arrays to Python.

    `kernel_args` are the fields of `KernelArgs`. The cluster is -1 if a value is NaN or out of
    range.
    """
    is_valid, labels, _, scores, _, _ = score_rows(
        row.reshape(1, len(row)), row[:0], _ZERO, _ZERO, *kernel_args
    )
    return labels[0] if is_valid else -1, scores[0]


@jit_fastmath
def predict_labels(
    rows: Array,
    standardization: Array,
    projection: Array,
    center_points: Array,
    cluster_order: Array,
) -> Array:
    """Return (n,) the labels of `score_rows`, or an empty array if a value is NaN or too large."""
    labels = np.empty(len(rows), np.int32)
    tile = _allocate_tile(len(rows), len(projection), center_points.shape[1])
    centers, prefix_size = _Centers(center_points, cluster_order, _ZERO, center_points[:0]), _ZERO
    scaling = _convert_standardization(standardization, rows)
    for start in range(0, len(rows), TILE_SIZE):
        if not _fill_tile(rows[start : start + TILE_SIZE], scaling, projection, tile):
            return labels[:0]
        prefix_size = _find_nearest(tile, centers, labels[start : start + TILE_SIZE], prefix_size)
    return labels


@jit_fastmath
def assign_points(
    points: Array, weights: Array, center_points: Array
) -> tuple[Array, Array, Array, Array]:
    """Run the assignment step of Lloyd's algorithm.

    Args:
        points: (n, p) float32.
        weights: (n,) The points' weights.
        center_points: (k, p) float32.

    Returns:
        The labels (n,), the squared distances to the nearest (n,) and the second nearest (n,)
        center, and each cluster's weighted sum (k, p + 1), whose last column is the weight.
    """
    (n, p), k = points.shape, len(center_points)
    labels, nearest, second_nearest = np.empty(n, np.int32), np.empty(n), np.empty(n)
    sums, order, tile = np.zeros((k, p + 1)), np.empty(k, np.int32), _allocate_tile(n, _ZERO, p)
    for j in range(k):
        order[j] = j
    centers = _Centers(center_points, order, _ZERO, center_points[:0])
    for start in range(0, n, TILE_SIZE):
        tile_points, tile_labels = (
            points[start : start + TILE_SIZE],
            labels[start : start + TILE_SIZE],
        )
        _copy_points(tile_points, tile.points)
        _find_nearest(tile, centers, tile_labels, p)
        for i in range(len(tile_points)):
            label, weight = np.uint64(tile_labels[i]), weights[start + i]
            nearest[start + i] = tile.nearest[i]
            second_nearest[start + i] = tile.second_nearest[i]
            for f in range(p):
                sums[label, f] += weight * tile_points[i, f]
            sums[label, p] += weight
    return labels, nearest, second_nearest, sums


@jit_fastmath
def select_far_points(
    points: Array,
    weights: Array,
    labels: Array,
    nearest_squared: Array,
    preferences: Array,
    uniforms: Array,
) -> Array:
    """Select points for new centers by greedy k-means++.

    Each step draws several points by their weighted squared distance, and selects the one that
    reduces the cost most.

    Args:
        points: (n, p) float32.
        weights: (n,) The points' weights.
        labels: (n,) Their current clusters.
        nearest_squared: (n,) Their squared distances to the current centers.
        preferences: (k,) A factor on the probability of each cluster's points. Modified in place.
        uniforms: (count, trials) Random numbers in [0, 1), sorted within each row.

    Returns:
        (count,) indices into `points`, or fewer once every point coincides with a center.
    """
    (n, p), (count, trial_count) = points.shape, uniforms.shape
    selected, drawn = np.empty(count, np.int64), np.empty(trial_count, np.int64)
    nearest, trial_nearest, min_cost = nearest_squared.copy(), np.empty((trial_count, n)), 0.0
    for i in range(n):
        for f in range(p):
            min_cost += _NEGLIGIBLE_COST * weights[i] * points[i, f] * points[i, f]
    for step in range(count):
        cost, total = 0.0, 0.0
        for i in range(n):
            cost += nearest[i] * weights[i]
            total += nearest[i] * weights[i] * preferences[labels[i]]
        if not cost > min_cost:
            return selected[:step]
        index, cumulative = -1, 0.0
        for trial in range(trial_count):  # `uniforms` is sorted, so one pass draws all trials
            while cumulative <= uniforms[step, trial] * total and index < n - 1:
                index += 1
                cumulative += nearest[index] * weights[index] * preferences[labels[index]]
            drawn[trial] = index
        best_trial, best_cost = 0, np.inf
        for trial in range(trial_count):
            index, updated, cost = drawn[trial], trial_nearest[trial], 0.0
            for i in range(n):
                updated[i] = min(nearest[i], _compute_squared_distance(points, i, points, index))
                cost += updated[i] * weights[i]
            if cost < best_cost:
                best_trial, best_cost = trial, cost
        selected[step] = drawn[best_trial]
        cluster = labels[selected[step]]
        preferences[cluster] = max(preferences[cluster] / _PREFERENCE_DIVISOR, _MIN_PREFERENCE)
        for i in range(n):
            nearest[i] = trial_nearest[best_trial, i]
    return selected


@jit_fastmath
def to_points(rows: Array, standardization: Array, projection: Array) -> Array:
    """Transform `rows` (n, d) to points (n, p). A missing value is mapped to the origin."""
    n, p = len(rows), projection.shape[1] if len(projection) else rows.shape[1]
    points, tile = np.empty((n, p), np.float32), _allocate_tile(n, len(projection), p)
    scaling = _convert_standardization(standardization, rows)
    for start in range(0, n, TILE_SIZE):
        _fill_tile(rows[start : start + TILE_SIZE], scaling, projection, tile)
        for i in range(min(TILE_SIZE, n - start)):
            point = points[start + i]
            for f in range(p):
                point[f] = tile.points[i, f]
    return points


@jit_fastmath
def update_center_points(
    has_moved: Array,
    centers: Array,
    standardization: Array,
    projection: Array,
    is_spherical: bool,
    center_points: Array,
    cluster_parameters: Array,
) -> None:
    """Recompute `center_points` (k, p) and their norms from `centers` (k, d) where `has_moved`.

    If `is_spherical`, the points are normalized to length 1.
    """
    points = to_points(centers, standardization, projection)
    for j in range(len(centers)):
        if not has_moved[j]:
            continue
        squared_norm = np.float32(0)
        for f in range(center_points.shape[1]):
            center_points[j, f] = points[j, f]
            squared_norm += points[j, f] * points[j, f]
        if is_spherical and squared_norm > 0:
            for f in range(center_points.shape[1]):
                center_points[j, f] /= np.sqrt(squared_norm)
            squared_norm = np.float32(1)
        cluster_parameters[ClusterParameter.HALF_SQUARED_NORM, j] = squared_norm / 2
