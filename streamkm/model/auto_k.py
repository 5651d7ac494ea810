"""`k: auto`: chooses the number of clusters, and changes it when the stream has changed.

A review applies the method of `suggest-k` to the sample, and splits or merges clusters. Between
reviews, a refit would give a new segment the center of another one, and would move the center of an
empty cluster into a segment. So while the data has round clusters, each refit is preceded by adding
a cluster for each group of outliers and removing the empty ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from streamkm.model import k_changes, migration
from streamkm.model.activity import EMPTY_HALF_LIVES, compute_cluster_activity
from streamkm.model.arrays import Array
from streamkm.model.clustering import find_isolated_points, fit_labels, reduce_dimensions
from streamkm.model.completion import complete_sample
from streamkm.model.isolation import find_unsupported_outliers
from streamkm.model.k_estimate import (
    MAX_AUTO_K,
    KEstimate,
    count_groups,
    count_labeled_groups,
    draw_row_indices,
    estimate_k,
)
from streamkm.model.k_schedule import EARLY_EVENT_COUNT, MIN_EARLY_INTERVAL, OutlierWait
from streamkm.model.notice import Notice
from streamkm.model.rearrangement import build_removal_notices
from streamkm.model.space import fit_space
from streamkm.model.state import ModelState
from streamkm.model.threads import limit_blas_threads
lazy from streamkm.model.model import Model

_MIN_REVIEW_ROWS = 32
_LATEST_ROWS_PER_CLUSTER = 48  # enough to show a gap
_MAX_ADDED_CLUSTERS = 8  # before one refit
# A group of outliers waits for this many drift windows, in which a change of units or another drift
# is confirmed. Its rate is checked halfway and at the end.
_WAIT_WINDOWS, _CHECK_WINDOWS = 4, 2
_MIN_RATE_RATIO = 0.5  # of the outlier rate to the group's share of the sample, while it continues
# Events that fit this much worse than the sample can be a new segment inside a wide threshold.
_MIN_COST_RATIO = 2.0
# A model that is newer than its half-life has no use for a longer silence than this share of its
# age, or this many drift windows if that is more.
_SILENT_AGE_SHARE, _MIN_SILENT_WINDOWS = 1 / 8, 2
_MAX_EXCLUDED_SHARE = 1 / 2  # of the sample's weight; with more, a review would describe the past
_SWEEP_GROWTH = 0.25  # of the event count; the longest interval between reviews of entities


class _ReviewSample(NamedTuple):
    """n rows of the sample, for a review."""

    rows: Array  # (n, d) without missing values
    points: Array  # (n, p)
    weights: Array  # (n,)
    labels: Array  # (n,) their clusters in the model
    is_latest: Array  # (n,) the rows of the latest events

    @property
    def cluster_count(self) -> int:
        """The number of clusters that have rows."""
        return len(np.unique(self.labels))


def choose_first_k(model: Model, rows: Array, weights: Array) -> None:
    """Give the unseeded `model` the k of its first rows.

    Args:
        model: The model.
        rows: (n, d) from `Scorer.prepare_rows`; NaN is a missing value.
        weights: (n,) their weights, of which at least one is above 0.
    """
    settings, rng = model.settings, model.state.create_rng()
    indices = draw_row_indices(rng, weights > 0, rows.shape[1])
    rows, weights = rows[indices], weights[indices]
    with limit_blas_threads():
        _, rows = complete_sample(model.state.scorer, rows, weights, rng)
        points = fit_space(settings, rows, weights).to_points(rows).astype(np.float64)
        estimate = estimate_k(points, weights, current_k=None, seed=settings.seed)
    state = ModelState.create_blank(msgspec.structs.replace(settings, k=estimate.k))
    state.k_schedule.has_clusters = estimate.has_clusters
    state.k_schedule.is_guess = len(rows) < model.warmup_row_count
    state.k_schedule.record_review(len(rows), 0.0, len(rows))
    model.replace_state(state, rows[:0], weights[:0])


def refit_on_stream(model: Model, *, is_refit_due: bool, is_final: bool = False) -> list[Notice]:
    """Refit `model` and review its k, as far as each is due. Return the notices.

    Args:
        model: A model that has just learned from events.
        is_refit_due: Whether its refit schedule calls for a refit.
        is_final: Whether the input has ended, so that no evidence can follow.
    """
    state, schedule = model.state, model.state.k_schedule
    position, is_early = state.event_count, state.event_count < EARLY_EVENT_COUNT
    can_review_early = schedule.can_review_early(position, _get_timed_age(model), is_final=is_final)
    is_review_due = schedule.is_due(position, _get_timed_age(model)) or (
        can_review_early and (is_final or _has_cost_risen(state))
    )
    if len(state.scorer.cluster_order) < model.settings.cluster_count:  # after a discard
        is_refit_due |= state.schedule.events_since_refit >= MIN_EARLY_INTERVAL
    is_refit_due |= bool(_find_ended_clusters(model).any())
    if schedule.outlier_wait and not is_final:
        check_interval = _CHECK_WINDOWS * model.settings.window_size
        is_refit_due = position >= schedule.outlier_wait.check_position + check_interval
        is_review_due &= is_refit_due
    if not (is_refit_due or is_review_due) or position < state.schedule.paused_until:
        return []

    added_count, is_in_group = _find_outlier_groups(model)
    if not added_count or is_early or is_final:
        schedule.outlier_wait = None
    elif not _wait_for_outliers(model, is_in_group):
        added_count = 0
    if schedule.outlier_wait:
        return []
    version, old_count = state.scorer.version, model.settings.cluster_count
    was_requested = state.schedule.is_requested
    notices = _refit_with_new_clusters(model, added_count, model.refit_on_sample)
    if was_requested or notices:
        schedule.record_change(state.decayed_event_count)
    if is_review_due or (can_review_early and model.state.scorer.version != version):
        notices += _review_k(model, is_early=is_early)
    return _build_resize_notices(model, old_count) + notices


def refit_on_sweep(model: Model, refit: Callable[[], list[Notice]]) -> list[Notice]:
    """Call `refit`, which fits `model` to its sample of entities, and review k if that is due."""
    state, schedule = model.state, model.state.k_schedule
    position, old_count = state.event_count, model.settings.cluster_count
    notices = _refit_with_new_clusters(model, _find_outlier_groups(model)[0], refit)
    if notices:
        schedule.record_change(state.decayed_event_count)
    # Aggregates change most while few events are behind them, and a sweep holds no noise that
    # later events would remove.
    has_grown = position >= (1 + _SWEEP_GROWTH) * schedule.position
    timed_age = _get_timed_age(model)
    if schedule.is_due(position, timed_age) or (
        has_grown and schedule.has_token(position, timed_age)
    ):
        is_early = position < EARLY_EVENT_COUNT
        if review_notices := _review_k(model, is_early=is_early, trusts_decisive=has_grown):
            notices += review_notices + refit()
    return _build_resize_notices(model, old_count) + notices


def add_inactive_cluster(model: Model) -> list[Notice]:
    """Give an automatic k one more number for an accepted burst, so that it takes no segment's."""
    old_count, is_active = model.settings.cluster_count, model.state.scorer.is_active
    can_grow = model.settings.is_k_auto and is_active.sum() == old_count < MAX_AUTO_K
    if not (can_grow and _has_resting_clusters(model.state)):
        return []
    notices = k_changes.set_clusters(model, is_active, added_count=1)
    return _build_resize_notices(model, old_count) + notices


def _has_cost_risen(state: ModelState) -> bool:
    event_count, costs = state.schedule.events_since_refit, state.schedule.inertia_cusum
    max_cost = _MIN_COST_RATIO * costs.reference * event_count
    return event_count >= MIN_EARLY_INTERVAL and costs.total > max_cost


def _has_resting_clusters(state: ModelState) -> bool:
    """Return whether the data has round clusters, and none moves and leaves outliers behind."""
    return state.k_schedule.has_clusters and not _is_moving(state)


def _is_moving(state: ModelState) -> bool:
    return state.trajectories is not None and bool(state.trajectories.is_moving.any())


def _find_ended_clusters(model: Model) -> Array:
    """Return (k,) the clusters that are not empty yet, but silent for much of the model's life.

    Most clusters, by number and by weight, must still receive events, which excludes a sorted
    input. A half-life that is a duration applies in full, because it has to span daily cycles.
    """
    state, settings, is_ended = model.state, model.settings, np.zeros(model.settings.k, bool)
    if settings.half_life is None or settings.timed or settings.empty == "keep":
        return is_ended
    min_silence = _MIN_SILENT_WINDOWS * settings.window_size / settings.half_life
    min_silence = max(min_silence, _SILENT_AGE_SHARE * state.age)
    partitions = list(state.partitions.values())
    if min_silence >= EMPTY_HALF_LIVES or all(p.max_silence < min_silence for p in partitions):
        return is_ended
    activity = compute_cluster_activity(
        partitions, settings.k, state.age, empty_half_lives=min_silence
    )
    is_active = state.scorer.is_active
    is_minority = activity.is_silent[is_active].mean() < 1 / 2
    is_minority &= state.weights @ activity.is_silent < state.weights.sum() / 2
    if is_minority and _has_resting_clusters(state):
        is_ended = activity.is_empty & is_active & ~state.bursts.find_pinned(state.scorer)
    return is_ended


def _find_outlier_groups(model: Model) -> tuple[int, Array]:
    """Return the number of new segments among the outliers, and (n,) their rows in the sample."""
    state, scorer = model.state, model.state.scorer
    rows, weights = model.reservoir.get_weighted_rows(state.age)
    max_count = min(_MAX_ADDED_CLUSTERS, MAX_AUTO_K - int(scorer.is_active.sum()))
    is_warming_up = state.event_count < model.warmup_row_count
    if not (_has_resting_clusters(state) and len(rows) and max_count > 0) or is_warming_up:
        return 0, np.zeros(len(rows), bool)
    result, rng = scorer.assign_rows(rows), state.create_rng()
    points = scorer.project_rows(rows) / scorer.space.distance_unit
    is_in_group = result.outlier & ~find_unsupported_outliers(
        scorer,
        points,
        weights,
        labels=result.cluster,
        is_outlier=result.outlier,
        min_share=model.settings.min_segment_share,
        is_whole_dataset=False,
        rng=rng,
    )
    rules = model.get_burst_rules(is_enabled=True)
    group_rows = rows[is_in_group]
    is_decided = rules.find_rejected(scorer, group_rows) | scorer.find_accepted(group_rows)
    is_in_group[is_in_group] = ~is_decided
    if not is_in_group.any():
        return 0, is_in_group
    indices = draw_row_indices(rng, is_in_group, rows.shape[1])
    group_count = count_groups(points[indices], weights[indices], max_count, model.settings.seed)
    return group_count, is_in_group


def _wait_for_outliers(model: Model, is_in_group: Array) -> bool:
    """Start, continue or end the wait. Return whether the outliers `is_in_group` have lasted.

    If they have stopped, their rows leave the sample, so that no refit gives them a center.
    """
    state, schedule, position = model.state, model.state.k_schedule, model.state.event_count
    wait = schedule.outlier_wait or OutlierWait(position, position, state.outlier_count)
    rows, weights = model.copy_sample()
    expected_count = (position - wait.check_position) * np.average(is_in_group, weights=weights)
    has_stopped = state.outlier_count - wait.outlier_count < _MIN_RATE_RATIO * expected_count
    has_lasted = position - wait.start_position >= _WAIT_WINDOWS * model.settings.window_size
    if has_stopped:
        model.reservoir.replace_rows(rows[~is_in_group], weights[~is_in_group], state.age)
    wait.check_position, wait.outlier_count = position, state.outlier_count
    schedule.outlier_wait = None if has_stopped or has_lasted else wait
    return has_lasted and not has_stopped


def _refit_with_new_clusters(
    model: Model, added_count: int, refit: Callable[[], list[Notice]]
) -> list[Notice]:
    """Remove the empty clusters, and call `refit` with `added_count` inactive ones to activate."""
    if not _has_resting_clusters(model.state):
        return refit()
    is_removed = migration.find_empty_clusters(model) | _find_ended_clusters(model)
    notices, is_kept = [], model.state.scorer.is_active & ~is_removed
    if is_kept.any() and (added_count or is_kept.sum() != model.settings.cluster_count):
        notices += _build_discard_notices(model)
        notices += k_changes.set_clusters(model, is_kept, added_count)
    notices += refit()
    if (is_active := model.state.scorer.is_active).sum() != model.settings.cluster_count:
        notices += k_changes.set_clusters(model, is_active)
    return notices


def _review_k(model: Model, *, is_early: bool, trusts_decisive: bool = False) -> list[Notice]:
    """Estimate k from the sample, and apply a change whose evidence has lasted.

    Args:
        model: The model, just after a refit.
        is_early: Whether every change applies at once.
        trusts_decisive: Whether a decisive estimate applies at once.
    """
    state, schedule, notices = model.state, model.state.k_schedule, []
    progress = state.event_count, _get_timed_age(model), state.decayed_event_count
    is_routine = not (is_early or trusts_decisive or schedule.streak)
    sample = _draw_review_sample(model, is_early=is_early, is_routine=is_routine)
    if len(sample.rows) < _MIN_REVIEW_ROWS:
        schedule.postpone_review(*progress)
        return []
    seed = int(state.create_rng().integers(1 << 31))
    takes_knee = schedule.is_guess and len(sample.rows) >= model.warmup_row_count
    schedule.is_guess &= not takes_knee
    target = _choose_k(
        sample,
        has_clusters=schedule.has_clusters,
        model_k=model.settings.cluster_count,
        takes_knee=takes_knee,
        seed=seed,
    )
    direction = int(np.sign(target.k - sample.cluster_count))
    # An early sample holds a moving cluster's path from before the motion was confirmed.
    is_unreliable = is_early and _is_moving(state) and not target.has_clusters
    if is_unreliable or (not direction and target.has_clusters == schedule.has_clusters):
        schedule.streak = 0
    elif (
        schedule.add_evidence(direction, is_decisive=target.is_decisive)
        or is_early
        or (trusts_decisive and target.is_decisive)
    ):
        schedule.has_clusters, schedule.streak = target.has_clusters, 0
        if direction:
            notices = _apply_k(model, sample, target.k, seed=seed, can_renumber=is_early)
    schedule.record_review(*progress)
    return notices


def _choose_k(
    sample: _ReviewSample, *, has_clusters: bool, model_k: int, takes_knee: bool, seed: int
) -> KEstimate:
    """Return the estimate for `sample`, limited by what its present clusters show.

    Args:
        sample: The rows.
        has_clusters: Whether the present k is a number of round clusters.
        model_k: The model's number of clusters, including those that `sample` omits.
        takes_knee: Whether data without clusters gets the knee, however near the present k is.
        seed: The random seed.
    """
    points, weights, current_k = sample.points, sample.weights, sample.cluster_count
    with limit_blas_threads():
        estimate = estimate_k(
            points, weights, current_k=current_k if has_clusters else None, seed=seed
        )
        group_count = count_labeled_groups(points, weights, sample.labels)
        if group_count < current_k and has_clusters:
            # The paths of moving clusters can join in the sample, while the latest rows are apart.
            latest_points, latest_weights = points[sample.is_latest], weights[sample.is_latest]
            latest_count = count_groups(latest_points, latest_weights, current_k, seed)
            group_count = max(group_count, latest_count)
    if estimate.has_clusters:
        # k-means splits a large cluster before it separates a small one, so the estimate can lack
        # a small segment. Clusters with a gap between them are never merged.
        return estimate._replace(k=max(estimate.k, group_count))
    if has_clusters and group_count == current_k > 1:
        return KEstimate(current_k, has_clusters=True)
    # The knee varies from sample to sample, so it only replaces a k that is far too low.
    return estimate if takes_knee or 2 * model_k < estimate.k else KEstimate(current_k)


def _apply_k(
    model: Model, sample: _ReviewSample, k: int, *, seed: int, can_renumber: bool
) -> list[Notice]:
    notices = model.finish_pending_changes()
    is_kept = ~find_isolated_points(sample.points, seed)
    rows, points, weights, old_labels, _ = (array[is_kept] for array in sample)
    with limit_blas_threads():
        labels = fit_labels(reduce_dimensions(points, k), weights, k, seed)
    return notices + k_changes.apply_labels(
        model,
        rows,
        weights,
        old_labels=old_labels,
        new_labels=np.unique(labels, return_inverse=True)[1],
        can_renumber=can_renumber,
    )


def _draw_review_sample(model: Model, *, is_early: bool, is_routine: bool) -> _ReviewSample:
    """Draw rows without those of bursts and of the clusters that were created for accepted ones.

    A new model keeps its outliers and provisional clusters: they include whole segments while k
    is too low, or while a sorted input is read. In one mass with event times they are an incident.
    No rows are drawn while bursts are most of the sample.
    """
    state, scorer, rng = model.state, model.state.scorer, model.state.create_rng()
    rows, weights = model.reservoir.get_weighted_rows(state.age)
    result = scorer.assign_rows(rows)
    is_eligible = ~state.bursts.find_pinned(scorer)[result.cluster]
    if not is_early or (model.settings.timed and not state.k_schedule.has_clusters):
        is_eligible &= ~(result.outlier | scorer.is_provisional[result.cluster])
    if weights @ ~is_eligible > _MAX_EXCLUDED_SHARE * weights.sum():
        is_eligible[:] = False
    indices = draw_row_indices(rng, is_eligible, rows.shape[1], is_routine=is_routine)
    is_latest = indices >= np.sort(indices)[-_LATEST_ROWS_PER_CLUSTER * model.settings.k :][:1]
    _, rows = complete_sample(scorer, rows[indices], weights[indices], rng)
    rows = np.nan_to_num(rows)  # only a column that the distance ignores is still NaN
    points = scorer.space.to_points(rows).astype(np.float64)
    return _ReviewSample(rows, points, weights[indices], result.cluster[indices], is_latest)


def _get_timed_age(model: Model) -> float:
    return model.state.age if model.settings.timed else 0.0


def _build_discard_notices(model: Model) -> list[Notice]:
    """Announce the removal of the provisional clusters that a refit has deactivated."""
    scorer, before = model.state.scorer, model.copy_scorer()
    before.is_active[:] = True
    before.is_active[list(model.settings.vacant_clusters)] = False
    before.generations -= ~scorer.is_active
    return build_removal_notices(before, scorer, model.event_count)


def _build_resize_notices(model: Model, old_count: int) -> list[Notice]:
    if (count := model.settings.cluster_count) == old_count:
        return []
    cause = f"The events form {count} segments"
    if not model.state.k_schedule.has_clusters:
        cause = f"The events form no separate segments, and past {count} each cluster adds little"
    notice = Notice(
        kind="resize",
        position=model.event_count,
        message=f"Changed k from {old_count} to {count}. {cause}.",
        details={"k": count, "previous_k": old_count},
    )
    return [notice]
