"""Feeds summaries to the drift detector, and keeps its measurements valid across refits.

A large change makes the model refit within a few hundred events, before the detector has seen
enough windows. After the refit the events look ordinary. So the scorer from before the refit stays
as `Scorer.reference`, and the detector measures through it until the evidence is decided.
"""

import numpy as np

from streamkm.model import motion, notice_text
from streamkm.model.activity import PartitionActivity
from streamkm.model.arrays import Array, safe_divide
from streamkm.model.completion import complete_sample
from streamkm.model.drift import PendingRefit
from streamkm.model.layout import CandidateColumn, Statistic
from streamkm.model.notice import Notice
from streamkm.model.refit import RefitResult
from streamkm.model.rescale import UnitChange, detect_unit_change
from streamkm.model.sample import Reservoir
from streamkm.model.scorer import Scorer
from streamkm.model.settling import BaselineSample
from streamkm.model.signals import Counter, Period, Signal
from streamkm.model.state import ModelState
from streamkm.model.summary import Summary
from streamkm.model.trajectories import Trajectories

# Windows measured with a reference scorer: the one that the refit interrupted and a whole one,
# and more while they show evidence.
_MIN_REFERENCE_WINDOWS, _MAX_REFERENCE_WINDOWS = 2, 8
# The share of events that become sample candidates, whatever the sample needs. They tell which
# features a change is in.
_MIN_CANDIDATE_RATE, _SUSPECT_CANDIDATE_RATE = 1 / 32, 1 / 2
# A shorter baseline can absorb a change of units without a notice. It also results from a stream
# that keeps changing, in which a fit can be coincidence.
_MIN_STABLE_WINDOWS = 4
_SUSPECT_OUTLIER_RATE = 0.25  # one window of outliers after `_MIN_STABLE_WINDOWS` gives 0.36
_RISING_OUTLIER_RATE = 0.1  # of the latest events; a refit can come 64 events after a change
_BASELINE_EVENTS = int(Counter.BASELINE_EVENTS)  # read for every batch; an enum index is slower


class DriftMonitor:
    """Raises the drift notices of one model.

    Attributes:
        min_candidate_rate: The lowest sampling rate that leaves enough rows to explain a change.
    """

    def __init__(self, state: ModelState, reservoir: Reservoir) -> None:
        self._state, self._reservoir = state, reservoir
        self._window_slices: list[tuple[Array, int]] = []  # candidates, and a slice index of theirs
        self._baseline_sample = BaselineSample(capacity=len(reservoir.rows))
        self._update_candidate_rate()

    def observe_summary(
        self, summary: Summary, activity: PartitionActivity, age: float
    ) -> tuple[list[Notice], UnitChange | None]:
        """Add the slices of `summary` that were scored by the scorer that the detector uses.

        Args:
            summary: The summary, before the model learns from it.
            activity: The partition that sent it.
            age: The model's age after it.

        Returns:
            The drift notices, and the change of units that the last of them reports, if any.
        """
        state, notices = self._state, []
        if state.scorer.reference is not None and self._has_moving_clusters():
            self.apply_pending_refit()  # the reference does not follow them
        detector, scorer = state.drift_detector, state.scorer.reference or state.scorer
        measured = (
            summary.reference if scorer is not state.scorer and summary.reference else summary
        )
        if measured.tables.shape[1] != scorer.settings.k:
            return [], None
        window_size, has_candidates = scorer.settings.window_size, len(summary.candidates) > 0
        for index, version in enumerate(measured.scorer_versions):
            if version != scorer.version:
                continue
            if has_candidates:
                self._window_slices.append((summary.candidates, index))
            baseline_count = detector.counters.item(_BASELINE_EVENTS)
            if baseline_count == 0:
                self._baseline_sample.clear_rows()
            if state.trajectories is not None and self._has_moving_clusters():
                self._exclude_motion(state.trajectories)
            drifted = detector.add_slice(
                measured.tables[index], activity, window_size, age, self._restate_before_notice
            )
            if drifted is None:
                continue
            if self._has_drifted() and detector.counters.item(_BASELINE_EVENTS) > baseline_count:
                self._baseline_sample.add_candidates(self._collect_window_candidates())
            change = None
            if drifted or self._has_early_outliers():
                rows = self._collect_recent_rows(summary.candidates, index)
                change = self._detect_unit_change(scorer, rows)
            if drifted or change:
                count_columns = [Statistic.INLIER_COUNT, Statistic.OUTLIER_COUNT]
                counts = measured.tables[: index + 1, :, count_columns]
                position = state.event_count + int(counts.sum())
                notice = notice_text.build_drift_notice(
                    detector,
                    scorer,
                    drifted or ["outliers"],
                    position=position,
                    recent_rows=rows,
                    unit_change=change,
                )
                notices.append(notice)
                state.drift_counts[str(notice.signal)] += 1
                state.schedule.is_requested = True
                if change is not None:
                    self._baseline_sample.clear_rows()
                    if not self._is_stable():  # the baseline can include events in the new units
                        detector.restart_baseline(scorer, state.partitions.values())
                    return notices, change
                self.apply_pending_refit()
                detector.accept_change(state.scorer, state.partitions.values())
            elif (pending := detector.pending_refit) is not None:
                pending.window_count += 1
                limit = _MAX_REFERENCE_WINDOWS if detector.has_evidence else _MIN_REFERENCE_WINDOWS
                # A change of units can only be fitted to a window that lies wholly after it.
                if pending.window_count >= limit + self._has_early_outliers():
                    self.apply_pending_refit()
            self._window_slices.clear()
            self._update_candidate_rate()
            if scorer is not (state.scorer.reference or state.scorer):
                break  # the other slices were measured through the released reference
        return notices, None

    def record_refit(self, old_scorer: Scorer, result: RefitResult, *, is_empty: Array) -> None:
        """Apply a refit to the detector, at once or after the pending evidence is decided.

        Args:
            old_scorer: The scorer that the refit replaced.
            result: The refit's result, whose scorer is the model's.
            is_empty: (k,) the clusters that were empty before it.
        """
        scorer, detector = self._state.scorer, self._state.drift_detector
        earlier = detector.pending_refit
        deviations = result.calibration.deviations
        detector.pending_refit = pending = PendingRefit(
            inverse_deviations=safe_divide(np.ones_like(deviations), deviations),
            is_reseeded=result.is_reseeded.copy(),
            is_reported=bool((result.has_adopted | is_empty)[result.is_reseeded].any()),
        )
        hides_change = scorer.version != old_scorer.version or bool(result.has_adopted.any())
        hides_change |= detector.has_evidence  # wider thresholds alone can hide its outliers
        has_baseline = detector.counters[Counter.BASELINE_EVENTS] > 0
        has_outliers = self._state.schedule.recent_outlier_rate > _RISING_OUTLIER_RATE
        if earlier is not None:
            pending.is_reseeded |= earlier.is_reseeded
            pending.is_reported |= earlier.is_reported
            pending.window_count = earlier.window_count
        elif hides_change and (has_baseline or has_outliers):
            scorer.reference = old_scorer
            self._update_candidate_rate()
        else:
            self.apply_pending_refit()

    def apply_pending_refit(self) -> None:
        """Move the detector from the reference scorer to the model's, if a refit is pending."""
        state, detector = self._state, self._state.drift_detector
        if (pending := detector.pending_refit) is None:
            return
        detector.pending_refit = state.scorer.reference = None
        detector.inverse_deviations = pending.inverse_deviations
        if state.scorer.version != detector.baseline_scorer.version:
            self._restate_baseline()
        if pending.is_reseeded.any():
            detector.reset_clusters(pending.is_reseeded, state.age)
        if pending.is_reported:
            detector.accept_change(state.scorer, state.partitions.values())

    def restart_baseline(self, deviations: Array) -> None:
        """Discard the baseline. `deviations` (k, d) are the clusters' standard deviations."""
        state = self._state
        self._window_slices.clear()
        state.drift_detector.pending_refit = state.scorer.reference = None
        state.drift_detector.inverse_deviations = safe_divide(np.ones_like(deviations), deviations)
        state.drift_detector.restart_baseline(state.scorer, state.partitions.values())

    def _update_candidate_rate(self) -> None:
        detector = self._state.drift_detector
        is_suspect = detector.pending_refit is not None or detector.has_evidence
        is_suspect |= self._has_drifted() and not self._is_stable()  # for `_baseline_sample`
        self.min_candidate_rate = _SUSPECT_CANDIDATE_RATE if is_suspect else _MIN_CANDIDATE_RATE

    def _collect_window_candidates(self) -> list[Array]:
        return [part[part[:, CandidateColumn.SLICE] == s] for part, s in self._window_slices]

    def _collect_recent_rows(self, candidates: Array, index: int) -> Array:
        """Return the candidate rows of the last window, and of `candidates` after slice `index`."""
        later = candidates[candidates[:, CandidateColumn.SLICE] > index]
        parts = [*self._collect_window_candidates(), later]
        return np.concatenate(parts)[:, : CandidateColumn.WEIGHT]

    def _exclude_motion(self, paths: Trajectories) -> None:
        """Discard the evidence that a continuous motion causes. The tracker has reported it."""
        detector = self._state.drift_detector
        is_shared = ~motion.find_separate_clusters(paths)
        is_affected = motion.find_streaking_clusters(paths)
        if (is_shared & paths.is_moving).any():  # clusters that share a segment trade its events
            is_affected |= is_shared
            detector.history[Signal.SHARE] = 0
        detector.tables[Period.RECENT :, is_affected] = 0

    def _has_moving_clusters(self) -> bool:
        paths = self._state.trajectories
        return paths is not None and bool(paths.is_moving.any())

    def _has_drifted(self) -> bool:
        return any(self._state.drift_counts.values())

    def _is_stable(self) -> bool:
        baseline_count = self._state.drift_detector.counters[Counter.BASELINE_EVENTS]
        return bool(baseline_count >= _MIN_STABLE_WINDOWS * self._state.scorer.settings.window_size)

    def _has_early_outliers(self) -> bool:
        """Return whether outliers are frequent, and the baseline may have absorbed them."""
        counters = self._state.drift_detector.counters
        max_count = _SUSPECT_OUTLIER_RATE * counters[Counter.RECENT_EVENTS]
        return bool(counters[Counter.RECENT_OUTLIERS] > max_count) and not self._is_stable()

    def _detect_unit_change(self, scorer: Scorer, recent_rows: Array) -> UnitChange | None:
        state = self._state
        rows, weights = self._reservoir.get_weighted_rows(state.age)
        if state.scorer.settings.frozen or not len(rows):
            return None
        return detect_unit_change(
            scorer.copy(), recent_rows, rows, weights, is_stable=self._is_stable()
        )

    def _restate_before_notice(self) -> None:
        self._restate_baseline()
        state = self._state
        self._baseline_sample.correct_shares(state.drift_detector, state.partitions.values())

    def _restate_baseline(self) -> None:
        state = self._state
        scorer = state.scorer.reference or state.scorer
        rows, weights = self._reservoir.get_weighted_rows(state.age)
        if len(rows):
            _, rows = complete_sample(scorer, rows, weights, state.create_rng())
            state.drift_detector.restate_baseline(scorer, rows, weights, state.partitions.values())
