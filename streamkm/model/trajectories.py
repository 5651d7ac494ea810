"""Estimates each cluster's position and velocity from sampled rows, one row at a time.

Each cluster has an alpha-beta filter, whose gains are those of a least-squares line through its
last `MEMORY` rows (an expanding-memory polynomial filter). The memory grows
with every row, and shrinks when the cluster is fast or the residuals are biased.

A *waypoint* is a mean of a cluster's rows that differs significantly from the previous waypoint.
Consecutive waypoints in one direction form a *streak*. A step change gives two or three waypoints
and ends; only motion keeps extending a streak.

Filters that share one segment also wander on a stationary stream, because many partitions of it are
equally good. So each cluster measures its *gain*: how much nearer the rows are to the filters than
to fixed reference centers. Wandering gains nothing. A cluster makes *progress* when its gain is
significant, and its position then becomes its reference.

Time is the stream position in events. Distances are between rows multiplied by the scale factors,
and a *radius* is a cluster's root mean squared residual.
"""

from enum import IntEnum

import msgspec
import numpy as np

from streamkm.model.arrays import Array
from streamkm.model.jit import jit_fastmath

# Rows. The lower bound follows a cluster that moves a radius in ten of its rows.
_MIN_MEMORY, _MAX_MEMORY = 10.0, 1024.0
# A memory of more than two radii overshoots at a turn. So does one of more than a radius, if the
# cluster moves that far before the test for bias can react, which takes about this many rows.
_REACTION_ROWS = 20.0
_BIAS_ROWS, _VARIANCE_ROWS, _INTERVAL_ROWS = 8.0, 64.0, 32.0  # time constants of moving averages
_GAIN_ROWS, _MAX_GAIN = 64.0, 3.0  # the time constant, and a limit so that no one row decides
_MIN_GAIN = 0.4  # squared radii; filters that wander within one segment stay below it
# Filters that converge after a step change also gain, but their residuals are larger than usual.
_MAX_VARIANCE_RATIO = 1.4
# The radius is at least this share of the usual variance, so that a filter gains nothing from
# rows without noise, or from leaving a part of its cluster.
_MIN_VARIANCE_RATIO = 0.4
# A row is near a boundary within this fraction of the boundary's distance from its center.
_BOUNDARY_WIDTH, _BOUNDARY_ROWS, _INITIAL_BOUNDARY_SHARE = 0.25, 64.0, 0.2
_MAX_SQUARED_BIAS = 0.4  # squared radii: 2.5 standard errors of the average in one dimension
_BIASED_MEMORY_FACTOR = 0.7  # for each row while the residuals are biased
_MAX_EXTRAPOLATION_ROWS = 8.0  # a cluster that misses this many rows stops where it is

# The rows in a waypoint: enough for a normal mean, and few enough to show the start of a motion.
_MIN_WAYPOINT_ROWS, _MAX_WAYPOINT_ROWS = 12.0, 256.0
_MIN_WAYPOINT_RADII, _WAYPOINT_ERRORS = 0.25, 1.7  # the distance between waypoints exceeds both
_MAX_INTERVAL_GROWTH = 1.5  # so that one late progress, after a stop, does not set the interval
_MIN_STREAK_COSINE = 0.5
# Of the other clusters' usual traffic, the share that must have been active since the previous
# waypoint. A single time series, or a sorted stream, visits the clusters one after another.
_MIN_CONCURRENT_SHARE = 1 / 3


class Vector(IntEnum):
    """The first axis of `Trajectories.vectors`. The values are part of the snapshot format."""

    POSITION = 0  # as of `Scalar.ROW_TIME`
    VELOCITY = 1  # for each event of the stream
    BIAS = 2  # the moving average of the residuals
    VARIANCE = 3  # the moving average of their squares
    MEAN = 4  # of the rows since the last waypoint
    WAYPOINT = 5
    DIRECTION = 6  # the last waypoint minus the one before it
    SAMPLE_CENTER = 7  # the center around which the model's sample holds the cluster's rows
    REFERENCE = 8  # an earlier center, against which `Scalar.GAIN` is measured


class Scalar(IntEnum):
    """The rows of `Trajectories.scalars`. The values are part of the snapshot format."""

    MEMORY = 0
    ROW_TIME = 1  # of the cluster's last row
    ROW_INTERVAL = 2  # the moving average of the time between its rows
    MEAN_ROWS = 3
    WAYPOINT_ROWS = 4  # 0 before the first waypoint
    WAYPOINT_TIME = 5
    WAYPOINT_INTERVAL = 6  # the time between the last two waypoints
    STREAK_LENGTH = 7
    STREAK_START_TIME = 8
    PATH_RADII = 9  # the length of the path since the streak, or the motion, started
    TREND_RADII = 10  # how far the fitted line moves within the memory
    SQUARED_RADIUS = 11
    GAIN = 12  # in squared radii: the moving average of the squared distance that the filters save
    PROGRESS_TIME = 13  # when the gain last showed that the cluster has left its reference
    PROGRESS_INTERVAL = 14  # the time that this took
    PROGRESS_COUNT = 15  # how often that has happened within the streak
    BOUNDARY_SHARE = 16  # the moving average of whether a row is near another cluster's boundary


class Trajectories(msgspec.Struct):
    """The state of the filters. The field names are part of the snapshot format.

    Attributes:
        vectors: (len(Vector), k, d) in the units of the rows.
        scalars: (len(Scalar), k).
        is_moving: (k,) the clusters whose motion is confirmed. Only their centers follow a filter.
        end_times: (k,) when each motion ends, unless it is confirmed again.
        start_time: When the filters started.
        start_age: The model's age then, in half-lives.
        min_end_time: The filters run at least until then.
        sample_time: When the model's sample was last translated.
        has_drifted: The drift detector has reported a change while the filters ran.
    """

    vectors: np.ndarray
    scalars: np.ndarray
    is_moving: np.ndarray
    end_times: np.ndarray
    start_time: int = 0
    start_age: float = 0.0
    min_end_time: int = 0
    sample_time: int = 0
    has_drifted: bool = False

    @classmethod
    def create_blank(cls, k: int, d: int) -> Trajectories:
        """Return filters for k clusters and d features. `reset_clusters` initializes them."""
        return cls(
            vectors=np.zeros((len(Vector), k, d)),
            scalars=np.zeros((len(Scalar), k)),
            is_moving=np.zeros(k, bool),
            end_times=np.zeros(k),
        )

    def reset_clusters(self, clusters: Array, centers: Array, deviations: Array, time: int) -> None:
        """Restart the filters of the mask `clusters` (k,) at `centers` and `deviations` (k, d)."""
        self.vectors[:, clusters] = self.scalars[:, clusters] = 0
        for vector in (Vector.POSITION, Vector.MEAN, Vector.SAMPLE_CENTER, Vector.REFERENCE):
            self.vectors[vector, clusters] = centers[clusters]
        self.vectors[Vector.VARIANCE, clusters] = deviations[clusters] ** 2
        self.scalars[Scalar.MEMORY, clusters] = _MIN_MEMORY
        for scalar in (Scalar.ROW_TIME, Scalar.WAYPOINT_TIME, Scalar.PROGRESS_TIME):
            self.scalars[scalar, clusters] = time
        self.scalars[Scalar.ROW_INTERVAL, clusters] = len(clusters)
        self.scalars[Scalar.BOUNDARY_SHARE, clusters] = _INITIAL_BOUNDARY_SHARE


@jit_fastmath
def _get_extrapolation_time(scalars: Array, j: int, time: float) -> float:
    limit = _MAX_EXTRAPOLATION_ROWS * scalars[Scalar.ROW_INTERVAL, j]
    return float(min(time - scalars[Scalar.ROW_TIME, j], limit))


@jit_fastmath
def _find_nearest(
    row: Array, time: float, vectors: Array, scalars: Array, clusters: Array, factors: Array
) -> tuple[int, float, bool]:
    """Find the one of `clusters` that is predicted nearest to `row`.

    Returns:
        The cluster, its squared distance, and whether the row is near its boundary with another.
    """
    nearest, second, min_squared, second_squared = -1, -1, np.inf, np.inf
    for j in clusters:
        elapsed, squared = _get_extrapolation_time(scalars, j, time), 0.0
        position, velocity = vectors[Vector.POSITION, j], vectors[Vector.VELOCITY, j]
        for f in range(len(factors)):
            square = ((row[f] - position[f] - velocity[f] * elapsed) * factors[f]) ** 2
            squared += square if square > 0 else 0.0  # NaN is a missing value
        if squared < min_squared:
            nearest, second, min_squared, second_squared = j, nearest, squared, min_squared
        elif squared < second_squared:
            second, second_squared = j, squared
    squared_gap, positions = 0.0, vectors[Vector.POSITION]
    for f in range(len(factors) if second >= 0 else 0):
        squared_gap += ((positions[nearest, f] - positions[second, f]) * factors[f]) ** 2
    return nearest, min_squared, second_squared - min_squared < _BOUNDARY_WIDTH * squared_gap


@jit_fastmath
def _find_nearest_reference(
    row: Array, references: Array, clusters: Array, factors: Array
) -> tuple[int, float]:
    nearest, min_squared = -1, np.inf
    for j in clusters:
        squared = 0.0
        for f in range(len(factors)):
            square = ((row[f] - references[j, f]) * factors[f]) ** 2
            squared += square if square > 0 else 0.0
        if squared < min_squared:
            nearest, min_squared = j, squared
    return nearest, min_squared


@jit_fastmath
def _update_gain(scalars: Array, j: int, saved_cost: float) -> None:
    if scalars[Scalar.SQUARED_RADIUS, j] > 0:
        gain = min(max(saved_cost / scalars[Scalar.SQUARED_RADIUS, j], -_MAX_GAIN), _MAX_GAIN)
        scalars[Scalar.GAIN, j] += (gain - scalars[Scalar.GAIN, j]) / _GAIN_ROWS


@jit_fastmath
def _record_progress(
    vectors: Array, scalars: Array, j: int, deviations: Array, factors: Array
) -> None:
    """Count that cluster `j` has left its reference, and make its position the next one."""
    time = scalars[Scalar.ROW_TIME, j]
    elapsed, previous = (
        time - scalars[Scalar.PROGRESS_TIME, j],
        scalars[Scalar.PROGRESS_INTERVAL, j],
    )
    max_interval = _MAX_INTERVAL_GROWTH * previous if previous else elapsed
    scalars[Scalar.PROGRESS_INTERVAL, j] = min(elapsed, max_interval)
    scalars[Scalar.PROGRESS_TIME, j], scalars[Scalar.GAIN, j] = time, 0
    usual_variance = 0.0
    for f in range(len(factors)):
        vectors[Vector.REFERENCE, j, f] = vectors[Vector.POSITION, j, f]
        usual_variance += (deviations[j, f] * factors[f]) ** 2
    is_converging = scalars[Scalar.SQUARED_RADIUS, j] > _MAX_VARIANCE_RATIO * usual_variance
    scalars[Scalar.PROGRESS_COUNT, j] = (
        0 if is_converging else scalars[Scalar.PROGRESS_COUNT, j] + 1
    )


@jit_fastmath
def _update_filter(
    row: Array,
    time: float,
    vectors: Array,
    scalars: Array,
    j: int,
    deviations: Array,
    factors: Array,
) -> None:
    """Add `row` to the filter and the mean of cluster `j`."""
    elapsed, memory = _get_extrapolation_time(scalars, j, time), scalars[Scalar.MEMORY, j]
    scalars[Scalar.ROW_INTERVAL, j] += (elapsed - scalars[Scalar.ROW_INTERVAL, j]) / _INTERVAL_ROWS
    interval = scalars[Scalar.ROW_INTERVAL, j]
    position_gain = (4 * memory - 2) / (memory * (memory + 1))
    velocity_gain = 6 / (memory * (memory + 1) * interval)
    mean_rows = min(scalars[Scalar.MEAN_ROWS, j] + 1, _MAX_WAYPOINT_ROWS)
    squared_radius, squared_bias, squared_speed = 1e-300, 0.0, 1e-300
    for f in range(len(factors)):
        predicted = vectors[Vector.POSITION, j, f] + vectors[Vector.VELOCITY, j, f] * elapsed
        value = predicted if np.isnan(row[f]) else row[f]
        residual = value - predicted
        vectors[Vector.POSITION, j, f] = predicted + position_gain * residual
        vectors[Vector.VELOCITY, j, f] += velocity_gain * residual
        vectors[Vector.MEAN, j, f] += (value - vectors[Vector.MEAN, j, f]) / mean_rows
        vectors[Vector.BIAS, j, f] += (residual - vectors[Vector.BIAS, j, f]) / _BIAS_ROWS
        variance = vectors[Vector.VARIANCE, j, f]
        vectors[Vector.VARIANCE, j, f] += (residual**2 - variance) / _VARIANCE_ROWS
        min_variance = _MIN_VARIANCE_RATIO * deviations[j, f] ** 2
        squared_radius += max(vectors[Vector.VARIANCE, j, f], min_variance) * factors[f] ** 2
        squared_bias += (vectors[Vector.BIAS, j, f] * factors[f]) ** 2
        squared_speed += (vectors[Vector.VELOCITY, j, f] * factors[f]) ** 2
    is_biased = squared_bias > _MAX_SQUARED_BIAS * squared_radius
    memory = memory * _BIASED_MEMORY_FACTOR if is_biased else memory + 1
    rows_per_radius = np.sqrt(squared_radius / squared_speed) / interval
    max_memory = min(rows_per_radius + max(rows_per_radius - _REACTION_ROWS, 0.0), _MAX_MEMORY)
    scalars[Scalar.MEMORY, j] = max(min(memory, max_memory), _MIN_MEMORY)
    scalars[Scalar.TREND_RADII, j] = scalars[Scalar.MEMORY, j] / rows_per_radius
    scalars[Scalar.ROW_TIME, j], scalars[Scalar.MEAN_ROWS, j] = time, mean_rows
    scalars[Scalar.SQUARED_RADIUS, j] = squared_radius


@jit_fastmath
def _has_concurrent_clusters(scalars: Array, j: int, weights: Array) -> bool:
    active_weight, total_weight = 0.0, 0.0
    for other in range(len(weights)):
        if other != j:
            is_active = scalars[Scalar.ROW_TIME, other] > scalars[Scalar.WAYPOINT_TIME, j]
            active_weight += weights[other] * is_active
            total_weight += weights[other]
    return active_weight >= _MIN_CONCURRENT_SHARE * total_weight


@jit_fastmath
def _update_waypoint(
    vectors: Array,
    scalars: Array,
    j: int,
    factors: Array,
    weights: Array,
    is_moving: bool,
) -> None:
    """Make the mean of cluster `j` its next waypoint, if it is far enough from the last one."""
    mean, waypoint = vectors[Vector.MEAN, j], vectors[Vector.WAYPOINT, j]
    direction, time = vectors[Vector.DIRECTION, j], scalars[Scalar.ROW_TIME, j]
    mean_rows, waypoint_rows = scalars[Scalar.MEAN_ROWS, j], scalars[Scalar.WAYPOINT_ROWS, j]
    squared_radius = scalars[Scalar.SQUARED_RADIUS, j]
    if waypoint_rows:
        squared, previous_squared, dot_product = 0.0, 0.0, 0.0
        for f in range(len(factors)):
            shift, previous_shift = (mean[f] - waypoint[f]) * factors[f], direction[f] * factors[f]
            squared += shift**2
            previous_squared += previous_shift**2
            dot_product += shift * previous_shift
        squared_noise = _WAYPOINT_ERRORS**2 * (1 / mean_rows + 1 / waypoint_rows)
        if squared <= (_MIN_WAYPOINT_RADII**2 + squared_noise) * squared_radius:
            return
        is_aligned = dot_product > _MIN_STREAK_COSINE * np.sqrt(squared * previous_squared)
        is_concurrent = _has_concurrent_clusters(scalars, j, weights)
        if not (is_aligned and is_concurrent):
            scalars[Scalar.STREAK_LENGTH, j] = 0
            has_progressed = scalars[Scalar.PROGRESS_TIME, j] > scalars[Scalar.WAYPOINT_TIME, j]
            scalars[Scalar.PROGRESS_COUNT, j] = min(
                scalars[Scalar.PROGRESS_COUNT, j], has_progressed
            )
            scalars[Scalar.STREAK_START_TIME, j] = scalars[Scalar.WAYPOINT_TIME, j]
            scalars[Scalar.PATH_RADII, j] *= is_moving
        scalars[Scalar.STREAK_LENGTH, j] += is_concurrent
        scalars[Scalar.PATH_RADII, j] += np.sqrt(squared / squared_radius)
    for f in range(len(factors)):
        direction[f] = mean[f] - waypoint[f] if waypoint_rows else 0.0
        waypoint[f] = mean[f]
    scalars[Scalar.WAYPOINT_INTERVAL, j] = time - scalars[Scalar.WAYPOINT_TIME, j]
    scalars[Scalar.WAYPOINT_TIME, j] = time
    scalars[Scalar.WAYPOINT_ROWS, j], scalars[Scalar.MEAN_ROWS, j] = mean_rows, 0


@jit_fastmath
def filter_rows(
    candidates: Array,
    start_time: int,
    end_time: int,
    vectors: Array,
    scalars: Array,
    is_moving: Array,
    clusters: Array,
    factors: Array,
    deviations: Array,
    squared_thresholds: Array,
    weights: Array,
) -> Array:
    """Add consecutive rows to the filters. `Trajectories` describes the arrays that are updated.

    Args:
        candidates: (m, d + CANDIDATE_COLUMN_COUNT) see `Summary`.
        start_time: The rows are taken to be evenly spaced from this time.
        end_time: The time of the last row.
        clusters: The indices of the active clusters.
        factors: (d,) the scale factors.
        deviations: (k, d) the usual standard deviations within the clusters.
        squared_thresholds: (k,) a row farther from its nearest cluster moves no filter.
        weights: (k,) the clusters' usual traffic.

    Returns:
        `candidates`, with the inliers of each moving cluster translated to its `SAMPLE_CENTER`.
    """
    translated = candidates.copy()
    for i in range(len(candidates)):
        row, time = candidates[i], start_time + (i + 1) * (end_time - start_time) / len(candidates)
        j, squared, is_at_boundary = _find_nearest(row, time, vectors, scalars, clusters, factors)
        if j < 0 or squared > squared_thresholds[j]:
            continue
        share = scalars[Scalar.BOUNDARY_SHARE, j]
        scalars[Scalar.BOUNDARY_SHARE, j] += (is_at_boundary - share) / max(
            _BOUNDARY_ROWS, scalars[Scalar.MEMORY, j] / 3
        )
        # Both clusters count the row, or each would count only the rows that favor its filter.
        other, cost = _find_nearest_reference(row, vectors[Vector.REFERENCE], clusters, factors)
        _update_gain(scalars, j, cost - squared)
        if other != j and other >= 0:
            _update_gain(scalars, other, cost - squared)
        if is_moving[j]:
            elapsed = _get_extrapolation_time(scalars, j, time)
            for f in range(len(factors)):
                predicted = (
                    vectors[Vector.POSITION, j, f] + vectors[Vector.VELOCITY, j, f] * elapsed
                )
                translated[i, f] += vectors[Vector.SAMPLE_CENTER, j, f] - predicted
        _update_filter(row, time, vectors, scalars, j, deviations, factors)
        if scalars[Scalar.GAIN, j] > _MIN_GAIN:
            _record_progress(vectors, scalars, j, deviations, factors)
        if scalars[Scalar.MEAN_ROWS, j] >= _MIN_WAYPOINT_ROWS:
            _update_waypoint(vectors, scalars, j, factors, weights, is_moving[j])
    return translated


@jit_fastmath
def predict_centers(
    time: float, vectors: Array, scalars: Array, is_moving: Array, centers: Array
) -> None:
    """Set the moving clusters' rows of `centers` (k, d) to their predicted positions at `time`."""
    for j in range(len(centers)):
        if is_moving[j]:
            elapsed = _get_extrapolation_time(scalars, j, time)
            for f in range(centers.shape[1]):
                velocity = vectors[Vector.VELOCITY, j, f]
                centers[j, f] = vectors[Vector.POSITION, j, f] + velocity * elapsed


@jit_fastmath
def compute_crossing_time(vectors: Array, clusters: Array, factors: Array) -> float:
    """Return the time in which the fastest of the mask `clusters` (k,) moves by its radius."""
    min_squared_time = 1e36
    for j in range(len(clusters)):
        squared_radius, squared_speed = 0.0, 0.0
        for f in range(len(factors) * clusters[j]):
            squared_radius += vectors[Vector.VARIANCE, j, f] * factors[f] ** 2
            squared_speed += (vectors[Vector.VELOCITY, j, f] * factors[f]) ** 2
        if squared_radius < min_squared_time * squared_speed:
            min_squared_time = squared_radius / squared_speed
    return float(np.sqrt(min_squared_time))
