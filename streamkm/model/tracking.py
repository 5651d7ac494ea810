"""Makes the centers of moving clusters follow them, and reports when a motion starts and ends.

A stationary stream pays only for the tests of `misfit`. A misfit starts the filters of
`trajectories`, which run on the sample candidates and change nothing at first. When `motion`
confirms that a cluster moves, its center follows its filter, and its rows in the sample are
translated with the center, so that a refit sees the cluster's shape and not its path.
"""

import copy
import math

import numpy as np

from streamkm.model import misfit, motion, trajectories
from streamkm.model.arrays import Array, safe_divide, subsample_evenly
from streamkm.model.notice import Notice
from streamkm.model.sample import Reservoir
from streamkm.model.signals import Period
from streamkm.model.state import ModelState
from streamkm.model.summary import Summary
from streamkm.model.trajectories import Scalar, Trajectories, Vector

# The first centers may have been fitted to paths, with no misfit, so the filters run for this long.
EARLY_EVENT_COUNT = 8192
_MAINTENANCE_INTERVAL = 128  # events
_MIN_RUN_WINDOWS = 2  # the filters run for this long after a misfit
_STREAK_INTERVALS = 3  # and for this many waypoint intervals after an unconfirmed streak grew
_MAX_DRIFT_RUN = 1 << 17  # events that they run after a drift notice, at most
_STARVED_ROWS = 24  # a filter that misses this many expected rows has lost its cluster
_MAX_LOST_OUTLIER_RATE = (
    0.05  # above it, a starved cluster may be in an outage, and keeps its center
)
_ROWS_PER_RADIUS = 512  # for each cluster: enough candidates for a filter's longest useful memory
# The filters are slower than the kernel. Until a motion is confirmed, a large model samples fewer
# rows for them: this many center values for each event, but no less than the lowest rate.
_MAX_CELLS_PER_EVENT, _MIN_CANDIDATE_RATE = 1024, 1 / 128
_STEP_RADII = 0.1  # how far a cluster may move while one scorer is used
_MIN_STEP_SIZE, _MAX_STEP_SIZE = 8, 8192  # events, while the filters run
_MAX_SAMPLE_LAG_RADII = 0.25  # the sample is translated once it can be this far behind


class CenterTracker:
    """Tracks the moving clusters of one model. Its stored state is `ModelState.trajectories`.

    Attributes:
        min_candidate_rate: The lowest sampling rate that the filters need.
        max_step_size: The most events that the present centers should score.
    """

    def __init__(self, state: ModelState, reservoir: Reservoir) -> None:
        self._state, self._reservoir = state, reservoir
        settings = state.scorer.settings
        self._is_enabled = settings.half_life is not None and not settings.frozen
        self._update_rates()

    @property
    def is_moving(self) -> Array:
        """(k,) the clusters whose motion is confirmed."""
        paths = self._state.trajectories
        return np.zeros(len(self._state.weights), bool) if paths is None else paths.is_moving.copy()

    def get_path_lengths(self) -> Array:
        """Return (k,) how far each moving cluster has traveled, in radii; 0 for the others."""
        paths = self._state.trajectories
        lengths: Array = self.is_moving * (paths.scalars[Scalar.PATH_RADII] if paths else 0.0)
        return lengths

    def find_new_misfit(self, summary: Summary) -> int:
        """Return the first slice of `summary`, the next events, at which a motion may begin.

        Returns:
            Its index, or the number of slices if there is none or the change is already recorded.
        """
        state, slice_count = self._state, len(summary.tables)
        if not self._is_enabled or self._has_recorded_change():
            return slice_count
        index = self._find_misfit_table(summary.tables)
        if state.trajectories is not None and index == slice_count > 1:
            paths = copy.deepcopy(state.trajectories)
            self._filter_rows(paths, summary, state.event_count)
            return 0 if paths.scalars[Scalar.PROGRESS_TIME].max() > state.event_count else index
        return index

    def record_change(self) -> None:
        """Record that the scorer has stopped fitting the stream, and start the filters."""
        self._state.change_position = self._state.event_count
        self.start_filters()

    def record_drift(self) -> None:
        """Start the filters after a drift notice. A slow motion can cause those without a lag."""
        state = self._state
        self.start_filters(
            min(2 * (state.event_count - (state.change_position or 0)), _MAX_DRIFT_RUN)
        )
        if state.trajectories is not None:
            state.trajectories.has_drifted = True

    def start_filters(self, min_event_count: int = 0) -> None:
        """Run the filters for `min_event_count` more events, or for the default time if longer."""
        state, scorer = self._state, self._state.scorer
        if not self._is_enabled:
            return
        if (paths := state.trajectories) is None:
            paths = state.trajectories = Trajectories.create_blank(*scorer.centers.shape)
            paths.start_time, paths.start_age = state.event_count, state.age
            self._reset_clusters(paths, np.ones_like(paths.is_moving))
        run_length = max(min_event_count, _MIN_RUN_WINDOWS * scorer.settings.window_size)
        paths.min_end_time = max(paths.min_end_time, state.event_count + run_length)
        self._update_rates()
        scorer.sampling_rate = max(scorer.sampling_rate, self.min_candidate_rate)

    def stop_filters(self) -> list[Notice]:
        """Discard the filters, and return the notice of the end of a motion, if there was one."""
        state, paths = self._state, self._state.trajectories
        notices = self._end_motions(paths, paths.is_moving.copy()) if paths else []
        state.trajectories = None
        self._update_rates()
        return notices

    def observe_summary(self, summary: Summary) -> tuple[Array, list[Notice]]:
        """Update the running filters and the moving centers, after the model has counted `summary`.

        Returns:
            The candidates to add to the sample, and the notice of a motion's start, if any.
        """
        scorer, time, paths = self._state.scorer, self._state.event_count, self._state.trajectories
        assert paths is not None
        start_time, notices = time - summary.event_count, []
        candidates = self._filter_rows(paths, summary, start_time)
        if paths.scalars[Scalar.PROGRESS_COUNT].any() or paths.is_moving.any():
            notices = self._confirm_motions(paths)
        self._update_rates()
        next_time = time + min(self.max_step_size, summary.event_count) / 2
        trajectories.predict_centers(
            next_time, paths.vectors, paths.scalars, paths.is_moving, scorer.centers
        )
        scorer.update_center_points(paths.is_moving)
        return candidates, notices

    def run_maintenance(self, event_count: int) -> list[Notice]:
        """Start or stop the filters, and translate the sample, where the last events make it due.

        Args:
            event_count: The size of the last summary, whose candidates are in the sample.

        Returns:
            The notice of a motion's end, if any.
        """
        state, time = self._state, self._state.event_count
        is_window_end = time % state.scorer.settings.window_size < event_count
        # `find_new_misfit` has tested a summary that is longer than the interval.
        is_due = time % _MAINTENANCE_INTERVAL < event_count < _MAINTENANCE_INTERVAL
        if not ((is_window_end or is_due) and self._is_enabled):
            return []
        if (
            self._find_misfit_table(state.drift_detector.tables[: Period.BASELINE])
            < Period.BASELINE
        ):
            if not self._has_recorded_change():
                self.record_change()
            self.start_filters()
        if (paths := state.trajectories) is None:
            return []
        is_lost = self.find_lost_clusters()
        state.schedule.is_requested |= bool(is_lost.any())
        if (is_starved := self._find_starved_clusters(paths) & ~(is_lost | paths.is_moving)).any():
            self._reset_clusters(paths, is_starved)
        if not is_window_end:
            return []
        crossing_time = self._compute_crossing_time(paths, paths.is_moving)
        if time - paths.sample_time > _MAX_SAMPLE_LAG_RADII * crossing_time:
            self.translate_sample()
        notices = self._end_motions(paths, paths.is_moving & (paths.end_times <= time))
        intervals = _STREAK_INTERVALS * paths.scalars[Scalar.WAYPOINT_INTERVAL]
        is_recent = paths.is_moving | (time < paths.scalars[Scalar.WAYPOINT_TIME] + intervals)
        is_needed = (is_recent & motion.find_streaking_clusters(paths)).any()
        return notices if is_needed or time < paths.min_end_time else notices + self.stop_filters()

    def translate_sample(self) -> None:
        """Move each moving cluster's sampled inliers, and its drift baseline, to its center."""
        state, paths = self._state, self._state.trajectories
        if paths is None or not paths.is_moving.any():
            return
        scorer, is_moving, reservoir = state.scorer, paths.is_moving, self._reservoir
        sample_centers = paths.vectors[Vector.SAMPLE_CENTER]
        sample_scorer = scorer.copy()
        sample_scorer.centers[is_moving] = sample_centers[is_moving]
        sample_scorer.update_center_points(is_moving)
        offsets = scorer.centers - sample_scorer.centers
        rows = reservoir.rows[: reservoir.row_count]
        result = sample_scorer.assign_rows(rows)
        is_translated = ~(result.outlier[:, None] | self._find_typical_values(rows))
        rows[:] = scorer.prepare_rows(rows + offsets[result.cluster] * is_translated)
        baseline_scorer = state.drift_detector.baseline_scorer
        baseline_scorer.centers += offsets
        baseline_scorer.update_center_points(is_moving)
        sample_centers[:], paths.sample_time = scorer.centers, state.event_count

    def find_lost_clusters(self) -> Array:
        """Return (k,) the clusters whose events another moving center has taken, for a refit."""
        state, paths, is_moving = self._state, self._state.trajectories, self.is_moving
        has_outliers = state.schedule.recent_outlier_rate > _MAX_LOST_OUTLIER_RATE
        if paths is None or not is_moving.any() or has_outliers:
            return np.zeros_like(is_moving)
        is_early = state.event_count < EARLY_EVENT_COUNT
        is_lost: Array = self._find_starved_clusters(paths) & (is_moving | is_early)
        return is_lost

    def record_refit(self, *, is_moved: Array, is_reseeded: Array) -> None:
        """Restart the filters of `is_reseeded` (k,), and note where `is_moved` (k,) now are."""
        if (paths := self._state.trajectories) is None:
            return
        centers, vectors = self._state.scorer.centers, paths.vectors
        self._reset_clusters(paths, is_reseeded | self.find_lost_clusters())
        is_stationary = is_moved & ~paths.is_moving
        vectors[Vector.REFERENCE, is_stationary] = centers[is_stationary]
        vectors[Vector.SAMPLE_CENTER, is_moved] = centers[is_moved]

    def _has_recorded_change(self) -> bool:
        """Return whether a change has been recorded since the running filters started."""
        paths, position = self._state.trajectories, self._state.change_position
        return paths is not None and position is not None and position >= paths.start_time

    def _find_misfit_table(self, tables: Array) -> int:
        state, scorer, space = self._state, self._state.scorer, self._state.scorer.space
        usual_cost = state.cost_sum / (state.cost_event_count or 1.0) / space.distance_unit**2
        return misfit.find_misfit_table(
            tables, scorer.centers, space.standardization, space.projection, usual_cost
        )

    def _filter_rows(self, paths: Trajectories, summary: Summary, start_time: int) -> Array:
        """Add the candidates of `summary` to `paths`, and return them as the sample needs them."""
        scorer, candidates = self._state.scorer, summary.candidates
        is_translated = paths.is_moving.any()
        if not is_translated:  # the sample can take many more rows than the filters need
            row_count = math.ceil(self.min_candidate_rate * summary.event_count)
            candidates = subsample_evenly(candidates, row_count)
        translated = trajectories.filter_rows(
            candidates=candidates,
            start_time=start_time,
            end_time=start_time + summary.event_count,
            vectors=paths.vectors,
            scalars=paths.scalars,
            is_moving=paths.is_moving,
            clusters=scorer.cluster_order,
            factors=scorer.space.scale_factors,
            deviations=scorer.get_spreads().deviations,
            squared_thresholds=self._compute_squared_thresholds(),
            weights=self._state.weights,
        )
        if not is_translated:
            return summary.candidates
        rows, translated_rows = (a[:, : scorer.centers.shape[1]] for a in (candidates, translated))
        np.copyto(translated_rows, rows, where=self._find_typical_values(rows))
        return translated

    def _find_typical_values(self, rows: Array) -> Array:
        """Return (n, d) the cells of `rows` that equal their column's median, and must stay equal.

        A column that is mostly constant would otherwise be scaled by the noise of the offsets.
        """
        return np.asarray(rows == self._state.scorer.space.typical_values)

    def _compute_squared_thresholds(self) -> Array:
        """Return (k,) the outlier thresholds for the filters' distance, which is not projected."""
        scorer = self._state.scorer
        if not len(scorer.space.projection):
            return scorer.squared_thresholds
        spreads = scorer.get_spreads()
        squared_radii = spreads.deviations**2 @ scorer.space.scale_factors**2
        ratios = np.where(spreads.radii > 0, safe_divide(squared_radii, spreads.radii**2), 1)
        return np.asarray(scorer.squared_thresholds * ratios, np.float32)

    def _confirm_motions(self, paths: Trajectories) -> list[Notice]:
        """Mark the clusters that are found to move. Return a notice if they are the first."""
        state, was_moving = self._state, paths.is_moving.any()
        end_times = motion.compute_end_times(state, paths)
        is_first = not was_moving and end_times.max() > state.event_count
        if is_first and not (
            paths.has_drifted or motion.differs_from_sample(state, paths, self._reservoir)
        ):
            return []
        np.maximum(paths.end_times, end_times, out=paths.end_times)
        is_new = (paths.end_times > state.event_count) & ~paths.is_moving
        paths.is_moving |= is_new
        paths.vectors[Vector.SAMPLE_CENTER, is_new] = state.scorer.centers[is_new]
        if not is_first:
            return []
        state.drift_counts["centre"] += 1
        return [motion.build_motion_notice(state, paths, "started")]

    def _end_motions(self, paths: Trajectories, has_ended: Array) -> list[Notice]:
        """Unmark the moving clusters `has_ended` (k,). Return a notice if they are the last."""
        state, notices = self._state, []
        if has_ended.any():
            self.translate_sample()
            if np.array_equal(has_ended, paths.is_moving):
                notices.append(motion.build_motion_notice(state, paths, "ended"))
                state.drift_detector.accept_change(state.scorer, state.partitions.values())
            paths.is_moving &= ~has_ended
        return notices

    def _find_starved_clusters(self, paths: Trajectories) -> Array:
        state = self._state
        row_counts = (state.event_count - paths.scalars[Scalar.ROW_TIME]) * self.min_candidate_rate
        is_starved: Array = row_counts * state.weights > _STARVED_ROWS * state.weights.sum()
        return is_starved

    def _reset_clusters(self, paths: Trajectories, clusters: Array) -> None:
        scorer, time = self._state.scorer, self._state.event_count
        paths.reset_clusters(clusters, scorer.centers, scorer.get_spreads().deviations, time)

    def _compute_crossing_time(self, paths: Trajectories, clusters: Array) -> float:
        factors = self._state.scorer.space.scale_factors
        return max(trajectories.compute_crossing_time(paths.vectors, clusters, factors), 1.0)

    def _update_rates(self) -> None:
        state, paths = self._state, self._state.trajectories
        self.min_candidate_rate, self.max_step_size = 0.0, math.inf
        if paths is None:
            return
        time_scale = min(
            self._compute_crossing_time(paths, motion.find_streaking_clusters(paths)),
            state.event_count - max(state.change_position or 0, paths.start_time) + 1,
        )
        rate = min(1.0, _ROWS_PER_RADIUS * len(state.weights) / time_scale)
        self.max_step_size = _MAX_STEP_SIZE
        if paths.is_moving.any():
            step_size = _STEP_RADII * self._compute_crossing_time(paths, paths.is_moving)
            self.max_step_size = min(max(step_size, _MIN_STEP_SIZE), _MAX_STEP_SIZE)
        else:
            max_rate = _MAX_CELLS_PER_EVENT / state.scorer.centers.size
            rate = min(rate, max(max_rate, _MIN_CANDIDATE_RATE))
        self.min_candidate_rate = rate
