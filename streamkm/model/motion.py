"""Decides from the filters of `trajectories` which clusters move, and describes their motion.

A cluster is *separate* if few of its rows are near another cluster. Otherwise it is one of several
that share a segment. Their filters creep for a long time after a step change, so they need more
evidence of motion.
"""

from typing import Literal

import numpy as np

from streamkm.model.arrays import Array, subsample_evenly
from streamkm.model.notice import Notice
from streamkm.model.sample import Reservoir
from streamkm.model.state import ModelState
from streamkm.model.trajectories import Scalar, Trajectories, Vector

# Gaussian segments 4 standard deviations apart have 6%, and parts of one segment have 20% or more.
_MAX_BOUNDARY_SHARE = 0.1
_MAX_WIDESPREAD_BOUNDARY_SHARE = 0.16  # looser, because many clusters must pass it at once
_MIN_STREAK_LENGTH = 4  # one more than a step change can give
# The progress count that confirms the first motion. A filter that covers several segments can gain
# once or twice by finding a better optimum, but not together with most of the traffic.
_MIN_SINGLE_PROGRESS, _MIN_SHARED_PROGRESS, _WIDESPREAD_SHARE = 4, 7, 0.7
# A trend confirms a motion before its streak is long. A step change of this size resets the memory,
# and a smaller one, which can pass for a trend, leaves a shorter path.
_MIN_TREND_RADII, _TREND_ERRORS = 0.8, 4.0
_EARLY_EVENT_COUNT = 2048  # a widespread trend needs no path yet: there is no baseline to step from
# With a half-life of a day or more, a streak that takes this long may be part of a daily or weekly
# cycle, which the clusters must span instead of following.
_MIN_CYCLE_SECONDS, _MAX_CYCLE_SECONDS = 1800, 7 * 86400
# A motion ends unless it is confirmed again within this many intervals of its waypoints or its
# progress, which suffice after a turn, and within this many drift windows.
_END_INTERVALS, _MIN_END_WINDOWS = 10, 3
_SAMPLE_ROWS_PER_CLUSTER, _MIN_SAMPLE_COST_RATIO = 256, 1.25  # the ratio has an error of 10%
_MAX_LISTED = 5  # clusters or features in one message


def find_separate_clusters(paths: Trajectories) -> Array:
    """Return (k,) the clusters that do not share their segment with another."""
    is_separate: Array = paths.scalars[Scalar.BOUNDARY_SHARE] < _MAX_BOUNDARY_SHARE
    return is_separate


def find_streaking_clusters(paths: Trajectories) -> Array:
    """Return (k,) the clusters that move, or whose last waypoints were in one direction."""
    is_streaking: Array = paths.is_moving | (paths.scalars[Scalar.STREAK_LENGTH] > 1)
    return is_streaking


def compute_end_times(state: ModelState, paths: Trajectories) -> Array:
    """Return (k,) until when the present evidence shows each cluster to be moving; 0 for none."""
    scalars, settings = paths.scalars, state.scorer.settings
    trend_errors = np.sqrt(12 / scalars[Scalar.MEMORY])  # of a least-squares line, in radii
    min_trends = np.maximum(_TREND_ERRORS * trend_errors, _MIN_TREND_RADII)
    has_trend = scalars[Scalar.TREND_RADII] > min_trends
    has_sign = has_trend | (scalars[Scalar.PROGRESS_COUNT] > 0)
    has_sign &= scalars[Scalar.BOUNDARY_SHARE] < _MAX_WIDESPREAD_BOUNDARY_SHARE
    is_widespread = state.weights @ has_sign > _WIDESPREAD_SHARE * state.weights.sum()
    if not (is_widespread and state.event_count <= _EARLY_EVENT_COUNT):
        has_trend &= scalars[Scalar.PATH_RADII] > _MIN_TREND_RADII
    is_separate = find_separate_clusters(paths)
    min_streaks = np.where(is_separate & has_trend, 1, _MIN_STREAK_LENGTH)
    min_progress = 0 if paths.is_moving.any() else 1 if is_widespread else _MIN_SINGLE_PROGRESS
    min_progress_counts = np.where(is_separate, min_progress, _MIN_SHARED_PROGRESS)
    is_confirmed = scalars[Scalar.STREAK_LENGTH] >= min_streaks
    is_confirmed &= scalars[Scalar.PROGRESS_COUNT] >= min_progress_counts
    if settings.is_cyclic and settings.half_life:
        run_seconds = (state.age - paths.start_age) * settings.half_life
        streak_events = state.event_count - scalars[Scalar.STREAK_START_TIME]
        seconds = streak_events * run_seconds / max(state.event_count - paths.start_time, 1)
        is_cycle = (seconds > _MIN_CYCLE_SECONDS) & (seconds < _MAX_CYCLE_SECONDS)
        is_confirmed &= paths.is_moving | ~is_cycle
    streak_durations = scalars[Scalar.WAYPOINT_TIME] - scalars[Scalar.STREAK_START_TIME]
    waypoint_intervals = streak_durations / np.maximum(scalars[Scalar.STREAK_LENGTH], 1)
    intervals = scalars[Scalar.PROGRESS_INTERVAL]
    is_shorter = (waypoint_intervals < intervals) | (intervals == 0)
    intervals = np.where(is_separate & is_shorter, waypoint_intervals, intervals)
    times = np.where(is_separate, scalars[Scalar.WAYPOINT_TIME], scalars[Scalar.PROGRESS_TIME])
    durations = np.maximum(_END_INTERVALS * intervals, _MIN_END_WINDOWS * settings.window_size)
    end_times: Array = is_confirmed * (times + durations)
    return end_times


def differs_from_sample(state: ModelState, paths: Trajectories, reservoir: Reservoir) -> bool:
    """Return whether a filter that has made progress fits the sample worse than its latest rows.

    If it does not, the stream is unchanged, and the filters have only found another local optimum.
    """
    scorer, k = state.scorer.copy(), len(state.weights)
    rows, weights = (
        subsample_evenly(values, _SAMPLE_ROWS_PER_CLUSTER * k)
        for values in reservoir.get_weighted_rows(state.age)
    )
    weights = weights * ~scorer.assign_rows(rows).outlier
    scorer.centers[:] = paths.vectors[Vector.POSITION]
    scorer.update_center_points(scorer.is_active)
    labels = scorer.assign_rows(rows).cluster
    costs = np.nansum(((rows - scorer.centers[labels]) * scorer.space.scale_factors) ** 2, axis=1)
    limits = _MIN_SAMPLE_COST_RATIO * paths.scalars[Scalar.SQUARED_RADIUS]
    excess_costs = np.bincount(labels, weights * (costs - limits[labels]), k)
    return bool(((excess_costs > 0) & (paths.scalars[Scalar.PROGRESS_COUNT] > 0)).any())


def build_motion_notice(
    state: ModelState, paths: Trajectories, phase: Literal["started", "ended"]
) -> Notice:
    """Announce that the motion of the clusters `paths.is_moving` has started or ended."""
    scorer, clusters = state.scorer, np.flatnonzero(paths.is_moving).tolist()
    lengths = paths.scalars[Scalar.PATH_RADII]
    parts = ", ".join(f"cluster {j} by {lengths[j]:.1f} radii" for j in clusters[:_MAX_LISTED])
    features: tuple[str, ...] = ()
    message = f"Centres have stopped moving: {parts} in total."
    if phase == "started":
        shifts = paths.vectors[Vector.DIRECTION, clusters] * scorer.space.scale_factors
        sizes = np.abs(shifts).max(axis=0)
        columns = [f for f in np.argsort(-sizes)[:_MAX_LISTED] if sizes[f] >= sizes.max() / 2]
        features = tuple(scorer.settings.names[f] for f in columns)
        message = f"Centres are moving continuously: {parts} so far, in {', '.join(features)}."
    return Notice(
        kind="drift" if phase == "started" else "drift_end",
        position=state.event_count,
        message=message,
        signal="centre",
        clusters=tuple(clusters),
        features=features,
        details={"signals": ["centre"], "motion": phase},
    )
