"""The model: seeds its centers, learns from summaries, and refits itself when that is due."""

import math
from collections.abc import Mapping

import msgspec
import numpy as np

from streamkm.config.model_settings import ModelSettings
from streamkm.errors import NotFittedError, SnapshotError
from streamkm.model import arrays, auto_k, migration, misfit, notice_text, provisional, update
from streamkm.model.activity import PartitionActivity, compute_cluster_activity
from streamkm.model.aging import compute_ages
from streamkm.model.arrays import Array, safe_divide
from streamkm.model.bursts import BurstRules
from streamkm.model.completion import has_new_columns
from streamkm.model.engine import choose_engine
from streamkm.model.layout import Statistic
from streamkm.model.monitor import DriftMonitor
from streamkm.model.notice import Notice
from streamkm.model.proposal import MAX_NO_IMPROVEMENT, Optimizer, RefitOptions
from streamkm.model.refit import RefitResult, refit_model
from streamkm.model.sample import Reservoir
from streamkm.model.schedule import MAX_INTERVAL_GROWTH
from streamkm.model.scorer import UNWEIGHTED, Result, Scorer, check_values
from streamkm.model.search import estimate_row_work
from streamkm.model.space import WINSORIZED_FRACTION
from streamkm.model.state import ModelState
from streamkm.model.stats import ModelStats
from streamkm.model.summary import Summary
from streamkm.model.threads import limit_blas_threads
from streamkm.model.tracking import EARLY_EVENT_COUNT, CenterTracker

_MIN_WARMUP_ROWS, _WARMUP_ROWS_PER_CLUSTER = 512, 8
_MAX_WARMUP_FACTOR = 4  # a batch that takes the model this far past warm-up needs no warm-up refit
_MIN_BURST_WARMUP_FACTOR = 2  # until this far past warm-up, a new segment is not a burst
_MAX_INERTIA_HALF_LIFE = 20_000  # events; short enough for the reported inertia to show a change
# A gap in stream time that leaves less weight than this also leaves a sample of very few rows.
_GAP_DECAY = 0.25
_OFFLINE_SEARCH_PASSES = 200  # over the rows: the additional budget of a fit to a whole data set
# After a change, the model learns every MIN_CHANGE_STEP events, and later every quarter of the
# events since the change. It then adapts at most that much later than with single events.
MIN_CHANGE_STEP, _STEP_DIVISOR = 64, 4
# Without a half-life, shorter steps spend the refit budget on the early segments of a sorted input.
_MIN_ONE_PASS_STEP = 256


class Model:
    """A streaming k-means model. Score a batch, then pass its summary to `apply_summary`.

    It is not thread-safe. Give other threads the results of `copy_scorer`, `copy_sample` and
    `compute_stats`.

    Attributes:
        state: Everything that the model stores, apart from its sample.
        reservoir: The weighted sample of rows that refits use.
        engine: Runs the scoring kernel.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self._set_state(ModelState.create_blank(settings))
        self.engine = choose_engine(threads=1)

    def _set_state(self, state: ModelState) -> None:
        """Replace the state, and empty the sample."""
        self.state, self.reservoir = state, Reservoir(state.scorer.settings)
        self._monitor = DriftMonitor(state, self.reservoir)
        self._tracker = CenterTracker(state, self.reservoir)

    @property
    def settings(self) -> ModelSettings:
        """The current settings."""
        return self.state.scorer.settings

    @property
    def is_seeded(self) -> bool:
        """Whether the model has centers, and can score."""
        return len(self.state.scorer.cluster_order) > 0

    @property
    def event_count(self) -> int:
        """The number of events in all summaries so far."""
        return self.state.event_count

    @property
    def generations(self) -> Array:
        """(k,) how often each cluster number has been given to another segment."""
        return self.state.scorer.generations

    @property
    def stream_time(self) -> float | None:
        """The accepted event time in seconds. None without timestamps or a timed half-life."""
        return self.state.clock.time

    @property
    def warmup_row_count(self) -> int:
        """The number of rows from which thresholds can distinguish clusters from outliers."""
        return max(_MIN_WARMUP_ROWS, _WARMUP_ROWS_PER_CLUSTER * self.settings.k)

    def seed_centers(
        self, rows: Array, weights: Array = UNWEIGHTED, centers: Array | None = None
    ) -> None:
        """Fit the first centers, scale and thresholds. The rows are not counted as events.

        Args:
            rows: (n, d) the first rows; NaN is a missing value.
            weights: (n,) their weights; 1 by default.
            centers: (k, d) centers to use instead of k-means++.

        Raises:
            InputError: `rows` has the wrong width, or a value out of range.
        """
        check_values(rows, self.settings.names)
        rows = self.state.scorer.prepare_rows(rows).astype(np.float64, copy=False)
        weights = weights if len(weights) else np.ones(len(rows))
        if self.settings.is_k_auto and centers is None:
            auto_k.choose_first_k(self, rows, weights)
        state, scorer = self.state, self.state.scorer
        indices = state.create_rng().permutation(np.flatnonzero(weights))
        indices = indices[: len(self.reservoir.rows)]
        rows, weights = rows[indices], weights[indices]
        if centers is not None:
            scorer.centers[:], scorer.is_active[:] = scorer.prepare_rows(centers), True
            scorer.cluster_order = np.arange(len(centers), dtype=np.int32)
        max_no_improvement = MAX_NO_IMPROVEMENT if centers is None else 0

        # The first refit finds thresholds on a few rows. The second uses them on all rows.
        head = slice(2 * self.warmup_row_count)
        self.refit_on_rows(
            rows[head], weights[head], is_warming_up=True, max_no_improvement=max_no_improvement
        )
        is_stable = False
        if len(rows) >= self.warmup_row_count:
            is_stable = not self.refit_on_rows(rows, weights, max_no_improvement=max_no_improvement)
        state.scorer.generations[:] = state.weights[:] = state.reseed_count = 0
        state.schedule.interval = len(rows) * (MAX_INTERVAL_GROWTH if is_stable else 2)

    def score_batch(
        self, rows: Array, times: Array | None = None, weights: Array = UNWEIGHTED
    ) -> tuple[Result, Summary]:
        """Score `rows` (n, d) and summarize them, without learning. See `Scorer.score_batch`."""
        return self._get_scorer().score_batch(rows, times, weights, self.engine)

    def assign_rows(self, rows: Array) -> Result:
        """Score `rows` (n, d) without changing the model."""
        return self._get_scorer().score_rows(rows, self.engine)

    def copy_scorer(self) -> Scorer:
        """Return a scorer that later learning does not change."""
        return self._get_scorer().copy()

    def _get_scorer(self) -> Scorer:
        if not len(self.state.scorer.cluster_order):
            raise NotFittedError("The model is not fitted yet: it has not received any rows.")
        return self.state.scorer

    def begin_step(self) -> float:
        """Return how many events the present scorer should score before the model learns."""
        state = self.state
        if not state.event_count:
            self._tracker.start_filters(EARLY_EVENT_COUNT)
        if state.change_position is None or state.scorer.settings.frozen:
            return self._tracker.max_step_size
        step_size = (state.event_count - state.change_position) / _STEP_DIVISOR
        return min(max(step_size, self._get_min_step_size()), self._tracker.max_step_size)

    def count_valid_events(self, summary: Summary) -> int:
        """Return how many leading events of `summary` the present scorer fits.

        If the stream changes within the first slice, this records the change, and returns the size
        of the step that follows it.

        Args:
            summary: The next events, from the present scorer and not yet applied.
        """
        state, tables = self.state, summary.tables
        if state.scorer.settings.frozen:
            return summary.event_count
        index = misfit.find_outlier_rise(tables, state.schedule.recent_outlier_rate)
        index = min(index, self._tracker.find_new_misfit(summary))
        if index == len(tables):
            return summary.event_count
        if index:
            return int(sum(summary.count_events()[:index]))
        self._tracker.record_change()
        return min(self._get_min_step_size(), summary.event_count)

    def _get_min_step_size(self) -> int:
        return _MIN_ONE_PASS_STEP if self.settings.half_life is None else MIN_CHANGE_STEP

    def apply_summary(self, summary: Summary, partition: int = 0) -> list[Notice]:
        """Count a summary's events, learn from them, and refit if that is due.

        Args:
            summary: From this model's scorer, or from an earlier version of it.
            partition: The input partition of the events.

        Returns:
            The drift, reseed and adoption notices that this raised.
        """
        state, scorer, event_count = self.state, self.state.scorer, summary.event_count
        settings, schedule, tracker = scorer.settings, state.schedule, self._tracker
        if not event_count:
            return []
        if summary.has_only_counts:
            scorer.position = state.event_count = state.event_count + event_count
            state.outlier_count += int(summary.tables[:, :, Statistic.OUTLIER_COUNT].sum())
            return []
        if partition not in state.partitions:
            state.partitions[partition] = PartitionActivity.create_blank(settings.k, state.age)
        activity = state.partitions[partition]

        # 1. Only slices from the current scorer measure its fit. Older ones can still move centers.
        versions, tables = summary.scorer_versions, summary.tables
        is_current = versions.count(scorer.version) == len(versions)
        is_current &= tables.shape[1] == settings.k
        current_tables, measured_count = tables, event_count
        if not is_current:
            tables = migration.select_valid_tables(state, summary)
            current_tables = tables[np.equal(versions, scorer.version)]
            count_columns = [Statistic.INLIER_COUNT, Statistic.OUTLIER_COUNT]
            measured_count = int(current_tables[:, :, count_columns].sum())
        outlier_count, cost = update.sum_outliers_and_cost(
            current_tables, scorer.cluster_parameters
        )

        # 2. Advance the age, test for drift, and update the totals.
        ages = compute_ages(state, partition, summary)
        age = float(ages[-1])
        decay = 2.0 ** (state.age - age)
        cost_decay = min(decay, 2.0 ** (-event_count / _MAX_INERTIA_HALF_LIFE))
        state.cost_sum = state.cost_sum * cost_decay + cost * scorer.space.distance_unit**2
        state.cost_event_count = state.cost_event_count * cost_decay + measured_count
        notices, unit_change = self._monitor.observe_summary(summary, activity, age)
        scorer.position = state.event_count = state.event_count + event_count
        state.outlier_count += int(
            outlier_count if is_current else summary.tables[:, :, Statistic.OUTLIER_COUNT].sum()
        )
        if settings.frozen:
            state.age = activity.age = age
            return notices
        if unit_change is not None:
            notices += tracker.stop_filters()
        elif notices:
            tracker.record_drift()

        # 3. Move the centers and extend the sample.
        if settings.timed:
            tables = state.bursts.exclude_edges(tables, scorer.is_provisional)
        is_moved = update.update_centers(
            tables, ages, state.age, scorer.centers, state.weights, scorer.cluster_parameters
        )
        scorer.update_center_points(is_moved)
        candidates = summary.candidates
        if state.trajectories is not None:
            candidates, motion_notices = tracker.observe_summary(summary)
            notices += motion_notices
        self.reservoir.add_candidates(candidates, ages, state.event_count)
        if unit_change is None:
            notices += tracker.run_maintenance(event_count)
        sampling_rate = self.reservoir.compute_sampling_rate(age)
        scorer.sampling_rate = max(
            sampling_rate, self._monitor.min_candidate_rate, tracker.min_candidate_rate
        )

        # 4. Update the schedule.
        schedule.is_requested |= scorer.spreads is None  # a format 1 model has not measured them
        schedule.is_requested |= has_new_columns(scorer, summary.candidates, self.reservoir)
        if settings.half_life is not None and is_current:
            age_per_event = 0 if settings.timed else 1 / settings.half_life
            schedule.is_requested |= activity.record_counts(tables, ages, age_per_event)
        warmup_count = self.warmup_row_count
        decayed_count = state.decayed_event_count * decay + event_count
        if decay < _GAP_DECAY and decayed_count < warmup_count <= state.decayed_event_count:
            schedule.paused_until = state.event_count + warmup_count
        state.age, state.decayed_event_count = age, decayed_count
        schedule.events_since_refit += event_count
        row_work = estimate_row_work(*scorer.center_points.shape)
        schedule.record_batch(measured_count, outlier_count, cost, row_work)

        # 5. Convert or refit the model.
        if unit_change is None:
            notices += provisional.review_bursts(self, summary, tables)
        if unit_change is not None:
            notices += migration.convert_units(state, self.reservoir, unit_change)
        elif settings.is_k_auto:
            is_due = schedule.is_due(settings, decayed_count, state.event_count < warmup_count)
            notices += auto_k.refit_on_stream(self, is_refit_due=is_due)
        elif schedule.is_due(settings, decayed_count, state.event_count < warmup_count):
            notices += self.refit_on_sample()
        return notices

    def finish_input(self) -> list[Notice]:
        """Refit at the end of a finite input, and return the notices."""
        if self.settings.is_k_auto and not self.settings.frozen:
            return auto_k.refit_on_stream(self, is_refit_due=True, is_final=True)
        return self.refit_on_sample()

    def refit_on_sample(self) -> list[Notice]:
        """Refit now, if there are new events."""
        state, schedule, warmup_count = self.state, self.state.schedule, self.warmup_row_count
        self._tracker.translate_sample()
        rows, weights = self.reservoir.get_weighted_rows(state.age)
        if self.settings.frozen or not len(rows) or not schedule.events_since_refit:
            return []
        if state.event_count < schedule.paused_until:
            return []
        is_warming_up = (
            state.event_count - schedule.events_since_refit < warmup_count
            and state.event_count < _MAX_WARMUP_FACTOR * warmup_count
        )
        fraction = max(0.0, 1 - self.reservoir.row_count / max(1, state.event_count))
        notices = self.refit_on_rows(
            rows, weights, is_warming_up=is_warming_up, unsampled_fraction=fraction
        )
        if is_warming_up and state.event_count >= warmup_count:
            # Warm-up has ended. Refit again, so that isolated rows can form segments.
            rows, weights = self.reservoir.get_weighted_rows(state.age)
            notices += self.refit_on_rows(rows, weights, unsampled_fraction=fraction)
        return notices

    def refit_on_rows(
        self,
        rows: Array,
        weights: Array,
        *,
        is_warming_up: bool = False,
        unsampled_fraction: float = 0.0,
        max_no_improvement: int = MAX_NO_IMPROVEMENT,
        optimizer: Optimizer | None = None,
        min_swap_gain: float = 0.0,
        winsorized_fraction: float = WINSORIZED_FRACTION,
        start: Scorer | None = None,
    ) -> list[Notice]:
        """Refit on `rows` (n, d) with `weights` (n,). `RefitOptions` describes the other arguments.

        Returns:
            The reseed and adoption notices.
        """
        state, settings = self.state, self.settings
        old_scorer, schedule = state.scorer, state.schedule
        activity = compute_cluster_activity(list(state.partitions.values()), settings.k, state.age)
        is_lost = self._tracker.find_lost_clusters()
        activity = msgspec.structs.replace(activity, is_empty=activity.is_empty | is_lost)
        row_work = estimate_row_work(*old_scorer.center_points.shape)
        budget = schedule.compute_search_budget(settings.k, row_work)
        if optimizer:
            budget += _OFFLINE_SEARCH_PASSES * len(rows) * row_work
        has_outlier_majority = schedule.recent_outlier_rate > 0.5
        is_mature = state.event_count > _MIN_BURST_WARMUP_FACTOR * self.warmup_row_count
        is_stream = settings.half_life is not None and optimizer is None
        options = RefitOptions(
            bursts=self.get_burst_rules(is_enabled=is_mature and is_stream),
            start=start,
            max_rows=schedule.compute_max_rows(
                settings, has_changed=state.change_position is not None
            )
            if is_mature and is_stream
            else math.inf,
            activity=activity,
            relative_ages=1 - state.generation_starts / max(1, state.event_count),
            rng=state.create_rng(),
            budget=budget,
            unsampled_fraction=unsampled_fraction,
            has_outlier_majority=has_outlier_majority and settings.half_life is not None,
            is_warming_up=is_warming_up,
            max_no_improvement=max_no_improvement,
            optimizer=optimizer,
            min_swap_gain=min_swap_gain,
            winsorized_fraction=winsorized_fraction,
        )
        with limit_blas_threads():
            result = refit_model(old_scorer, rows, weights, options)

        self._store_refit(result)
        self._tracker.record_refit(is_moved=result.is_moved, is_reseeded=result.is_reseeded)
        state.bursts.record_scorer(old_scorer, result.scorer, state.weights, state.age)
        if result.is_dropped.any():
            is_kept = ~result.is_dropped
            self.reservoir.replace_rows(rows[is_kept], weights[is_kept], state.age)
        has_other_columns = result.scorer.space.unknown_columns != old_scorer.space.unknown_columns
        if is_warming_up or not state.event_count or has_other_columns:
            self._restart_measurements(result)
        else:
            self._monitor.record_refit(old_scorer, result, is_empty=activity.is_empty)
        decayed_count = max(state.decayed_event_count, 1.0) if state.event_count else len(rows)
        schedule.record_refit(
            result,
            is_warming_up=is_warming_up,
            is_sample_complete=unsampled_fraction == 0,
            row_work=row_work,
            decayed_event_count=decayed_count,
        )
        return notice_text.build_refit_notices(
            old_scorer, result, was_empty=activity.is_empty, position=state.event_count
        )

    def get_burst_rules(self, *, is_enabled: bool) -> BurstRules:
        """Return what a refit needs to know about bursts. See `BurstRules` for `is_enabled`."""
        state = self.state
        return BurstRules(
            state=state.bursts,
            log=self.reservoir.outlier_log,
            now=state.clock.time if self.settings.timed else None,
            age=state.age,
            is_enabled=is_enabled,
        )

    def _store_refit(self, result: RefitResult) -> None:
        state, is_reseeded = self.state, result.is_reseeded
        state.scorer, state.radii = result.scorer, result.calibration.radii
        state.weights[result.is_moved] = result.weight_sums[result.is_moved]
        update.update_rarities(state.weights, state.scorer.cluster_parameters)
        state.generation_starts[is_reseeded] = state.event_count
        state.min_versions[is_reseeded] = state.scorer.version
        state.reseed_count += int(is_reseeded.sum())
        for activity in state.partitions.values():
            activity.reset_clusters(is_reseeded)

    def _restart_measurements(self, result: RefitResult) -> None:
        """Restart the drift baseline and the inertia, whose earlier values are not comparable."""
        state = self.state
        self._monitor.restart_baseline(result.calibration.deviations)
        state.cost_sum = result.calibration.mean_cost * state.scorer.space.distance_unit**2
        state.cost_event_count = 1.0
        if result.is_reseeded.any():
            state.drift_detector.reset_clusters(result.is_reseeded, state.age)

    def apply_settings(self, settings: ModelSettings) -> list[Notice]:
        """Change the settings. Clusters that survive a new k keep their numbers where possible.

        Returns:
            The reseed and removal notices.

        Raises:
            ConfigError: `settings` has other features, another metric or another `pca`.
        """
        return migration.apply_settings(self, settings)

    def finish_pending_changes(self) -> list[Notice]:
        """Complete what must precede a change of the clusters or columns. Return its notices."""
        notices = self._tracker.stop_filters()
        self._monitor.apply_pending_refit()
        return notices

    def replace_state(self, state: ModelState, rows: Array, weights: Array) -> None:
        """Continue with `state`, and with the sample `rows` (n, d), which have `weights` (n,)."""
        sampling_rate = self.reservoir.compute_sampling_rate(self.state.age)
        outlier_log, old_width = self.reservoir.outlier_log, self.reservoir.rows.shape[1]
        self._set_state(state)
        if len(self.settings.names) == old_width:
            self.reservoir.outlier_log = outlier_log
        self.reservoir.replace_rows(rows, weights, state.age)
        self.reservoir.min_weight = max(self.reservoir.min_weight, 1 / sampling_rate)

    def roll_back_from(self, newer: Model) -> list[Notice]:
        """Make this earlier model the successor of `newer`, with its counts and settings."""
        notices = self.finish_pending_changes() + migration.roll_back(self.state, newer.state)
        return notices + self.apply_settings(newer.settings)

    def copy_sample(self) -> tuple[Array, Array]:
        """Return the sample's rows (n, d), and (n,) the decayed event count of each."""
        rows, weights = self.reservoir.get_weighted_rows(self.state.age)
        return rows.copy(), weights

    def compute_stats(self) -> ModelStats:
        """Return the totals and measurements that metrics and the status page show."""
        state, scorer, detector = self.state, self.state.scorer, self.state.drift_detector
        population = state.population
        shifts = (population or detector).compute_center_shifts() * scorer.space.scale_factors
        axes = scorer.space.projection
        distances = np.linalg.norm(shifts @ axes if len(axes) else shifts, axis=1)
        scores = population.compute_scores() if population else detector.scores
        is_moving = self._tracker.is_moving
        scores["centre"] = max(scores["centre"], float(is_moving.any()))
        return ModelStats(
            events=state.event_count,
            outliers=state.outlier_count,
            reseeds=state.reseed_count,
            drifts=dict(state.drift_counts),
            inertia=state.cost_sum / state.cost_event_count if state.cost_event_count else 0.0,
            weight_sum=float(state.weights.sum()),
            shares=safe_divide(state.weights, state.weights.sum()),
            radii=scorer.to_metric_distance(state.radii * scorer.space.distance_unit),
            movement=np.where(
                is_moving, self._tracker.get_path_lengths(), safe_divide(distances, state.radii)
            ),
            feature_shift=population.compute_feature_shift()
            if population
            else notice_text.compute_feature_shift(detector, scorer),
            drift=scores,
            moving_clusters=tuple(np.flatnonzero(is_moving).tolist()),
        )

    def to_sections(self, include_sample: bool = True) -> dict[str, bytes]:
        """Return the snapshot sections "model" and, if `include_sample`, "sample"."""
        sections = {"model": arrays.encode_msgpack(self.state)}
        return sections | {"sample": self.reservoir.to_bytes()} if include_sample else sections

    @classmethod
    def from_sections(cls, sections: Mapping[str, bytes]) -> Model:
        """Restore the result of `to_sections`. Other sections are ignored.

        Raises:
            SnapshotError: The section "model" is missing, or a section is corrupt.
        """
        if "model" not in sections:
            raise SnapshotError(f"The snapshot holds no model: its sections are {list(sections)}.")
        state = ModelState.from_bytes(sections["model"])
        model = cls(state.scorer.settings)
        model._set_state(state)
        model.reservoir.reference_age = state.age
        if "sample" in sections:
            model.reservoir.restore_from_bytes(sections["sample"], state.age)
        return model
