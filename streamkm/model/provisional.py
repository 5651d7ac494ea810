"""Decides whether a burst of outliers becomes normal: by its traffic, or by a person's decision.

Each function changes the model in place, and returns the notices that this raised.
"""

import itertools
import math

import numpy as np

from streamkm.model import auto_k, bursts, kernel, notice_text
from streamkm.model.arrays import Array, subsample_evenly
from streamkm.model.k_estimate import count_labeled_groups
from streamkm.model.layout import Statistic
from streamkm.model.notice import Notice
from streamkm.model.outlier_log import (
    OutlierColumn,
    find_active_periods,
    find_daily_rows,
)
from streamkm.model.scorer import Scorer
from streamkm.model.search_kernel import compute_merge_costs
from streamkm.model.spreads import MAX_RARE_SHARE
from streamkm.model.summary import Summary
lazy from streamkm.model.model import Model

_REVIEWS_PER_PERIOD = 8  # searches of the outlier log
_MAX_REVIEWED_ROWS = 128  # from the latest period
_MAX_EXAMPLE_ROWS = 32  # that describe one accepted or rejected burst
_MAX_STORED_VALUES, _MIN_STORED_ROWS = 1 << 13, 128  # bound the snapshot; the oldest go first
# Between nearer centers, a gap is only that between the values of a discrete feature.
_MIN_DISTINCT_RADII = 3
# A burst has ended only if the clusters from before it receive this share of the traffic again.
# In a sorted input they never do, and its segments are kept.
_MIN_RESUMED_SHARE = 1 / 4


def review_bursts(model: Model, summary: Summary, tables: Array) -> list[Notice]:
    """Record a summary that the model has learned, and decide on the bursts for which it is time.

    Args:
        model: The model.
        summary: The summary.
        tables: (slices, k, d + STATISTIC_COUNT) Its tables, without outdated generations.
    """
    state, notices = model.state, []
    if state.bursts.start_age is None:
        state.bursts.start_age = state.age
    if np.count_nonzero(state.scorer.is_provisional):
        notices += _review_traffic(model, tables[:, :, Statistic.WEIGHT_SUM].sum(0))
    if summary.outliers is not None and (now := state.clock.time) is not None:
        period = bursts.get_period_seconds(model.settings)
        model.reservoir.outlier_log.add_outliers(summary.outliers, now, period)
        if state.age >= state.bursts.next_review_age:
            interval = bursts.get_period_half_lives(model.settings) / _REVIEWS_PER_PERIOD
            state.bursts.next_review_age = state.age + interval
            notices += _review_log(model, now, period)
    return notices


def accept_rows(model: Model, rows: Array) -> list[Notice]:
    """Make events like `rows` normal: confirm their provisional cluster, or use a free center.

    Without either, and in a frozen model, the scorer stores examples of them instead.

    Args:
        model: A seeded model.
        rows: (n, d) Examples of one burst, in the model's units; NaN is a missing value.
    """
    state, scorer = model.state, model.state.scorer
    if not len(rows):
        return []
    state.bursts.rejected_rows = _remove_similar_examples(scorer, state.bursts.rejected_rows, rows)
    is_involved = _find_involved_clusters(scorer, rows)
    if is_involved.any():
        return confirm_clusters(model, is_involved)
    rows = scorer.prepare_rows(rows[scorer.assign_rows(rows).outlier])
    if not len(rows):
        return []
    log = model.reservoir.outlier_log
    logged = log.table[: log.row_count, : OutlierColumn.WEIGHT]
    if len(logged):
        similar = logged[bursts.find_similar_rows(scorer, logged, rows)]
        rows = np.concatenate([rows, similar[scorer.assign_rows(similar).outlier]])
    notices = [] if model.settings.frozen else auto_k.add_inactive_cluster(model)
    is_free = ~model.state.scorer.is_active
    is_free[list(model.settings.vacant_clusters)] = False
    if is_free.any() and not model.settings.frozen:
        return notices + _create_normal_cluster(model, rows, int(is_free.argmax()))
    return notices + _store_accepted_rows(model, rows)


def reject_rows(model: Model, rows: Array) -> list[Notice]:
    """Never learn events like `rows`, and discard their provisional cluster.

    Args:
        model: A seeded model.
        rows: (n, d) Examples of one burst, in the model's units; NaN is a missing value.
    """
    state, scorer = model.state, model.state.scorer
    if not len(rows):
        return []
    is_involved = _find_involved_clusters(scorer, rows)
    sample = model.copy_sample()[0]
    members = sample[_find_burst_rows(scorer, sample, is_involved)]
    rows = scorer.prepare_rows(rows[bursts.copy_normal_scorer(scorer).assign_rows(rows).outlier])
    for examples in (rows, members):
        state.bursts.rejected_rows = _append_examples(
            state.bursts.rejected_rows, examples, _MAX_EXAMPLE_ROWS // 2
        )
    scorer.accepted_rows = _remove_similar_examples(scorer, scorer.accepted_rows, rows)
    return discard_clusters(model, is_involved) if is_involved.any() else []


def confirm_clusters(model: Model, is_confirmed: Array) -> list[Notice]:
    """Make the provisional clusters `is_confirmed` (k,) normal."""
    state, scorer = model.state, model.state.scorer
    old = scorer.copy()
    scorer.is_provisional[is_confirmed] = False
    state.bursts.record_scorer(old, scorer, state.weights, state.age)
    return [
        notice_text.build_confirmation_notice(cluster, state.event_count)
        for cluster in np.flatnonzero(is_confirmed).tolist()
    ]


def discard_clusters(model: Model, is_discarded: Array) -> list[Notice]:
    """Remove the provisional clusters `is_discarded` (k,) and their rows, and refit the rest."""
    state, scorer = model.state, model.state.scorer
    rows, weights = model.copy_sample()
    is_kept = ~_find_burst_rows(scorer, rows, is_discarded)
    if not is_kept.any() or not (scorer.is_active & ~is_discarded).any():
        return []  # nothing else is left to describe
    rows, weights = rows[is_kept], weights[is_kept]
    model.reservoir.replace_rows(rows, weights, state.age)
    start = scorer.copy()
    start.is_provisional[is_discarded], start.squared_thresholds[is_discarded] = False, 0
    start.generations[is_discarded] += 1
    start.set_active_clusters(scorer.is_active & ~is_discarded)
    state.weights[is_discarded] = 0
    restored = _restore_normal_centers(model, start, is_discarded)
    points = scorer.to_filled_points(rows)
    if restored and _compute_cost(restored, points, weights) < _compute_cost(
        start, points, weights
    ):
        start = restored
    return model.refit_on_rows(rows, weights, unsampled_fraction=1.0, start=start)


def _append_examples(examples: list[list[float]], rows: Array, count: int) -> list[list[float]]:
    """Return `examples` with `count` of `rows` (n, d), and without the oldest beyond the limit."""
    max_count = max(_MIN_STORED_ROWS, _MAX_STORED_VALUES // rows.shape[1])
    return [*examples, *subsample_evenly(rows, count).tolist()][-max_count:]


def _remove_similar_examples(
    scorer: Scorer, examples: list[list[float]], rows: Array
) -> list[list[float]]:
    """Return `examples` without those that are similar to one of `rows` (n, d)."""
    if not (examples and len(rows)):
        return examples
    is_similar = bursts.find_similar_rows(scorer, np.array(examples), rows)
    return list(itertools.compress(examples, ~is_similar))


def _review_traffic(model: Model, weights: Array) -> list[Notice]:
    """Add a summary's `weights` (k,), and confirm or discard the clusters for which it is time."""
    state, scorer = model.state, model.state.scorer
    generations = {j: traffic.generation for j, traffic in state.bursts.traffic.items()}
    clusters = scorer.is_provisional.nonzero()[0]
    if generations != dict(
        zip(clusters.tolist(), scorer.generations[clusters].tolist(), strict=True)
    ):
        state.bursts.record_scorer(scorer, scorer, state.weights, state.age)  # after a migration
    is_confirmed, is_discarded = np.zeros((2, len(weights)), bool)
    for j, traffic in state.bursts.traffic.items():
        if state.age >= traffic.period_end:
            is_older = ~scorer.is_provisional & (
                state.generation_starts <= state.generation_starts[j]
            )
            has_resumed = weights[is_older].sum() > _MIN_RESUMED_SHARE * weights.sum()
            is_discarded[j] = has_resumed and not traffic.has_traffic
            traffic.start_period(state.age, bursts.get_period_half_lives(scorer.settings))
        traffic.weight += weights.item(j)
        is_confirmed[j] = traffic.has_lasted
    notices = confirm_clusters(model, is_confirmed) if np.count_nonzero(is_confirmed) else []
    return notices + (discard_clusters(model, is_discarded) if is_discarded.any() else [])


def _review_log(model: Model, now: float, period: float) -> list[Notice]:
    """Act on the outliers that have no center: those that have ended, lasted, or recur daily."""
    state, scorer = model.state, model.state.scorer
    log = model.reservoir.outlier_log.get_recent(now, period)
    rows = log[:, : OutlierColumn.WEIGHT]
    is_pending = scorer.score_rows(rows).outlier
    is_pending &= ~model.get_burst_rules(is_enabled=True).find_rejected(scorer, rows)
    if not is_pending.any():
        return []
    log, rows = log[is_pending], rows[is_pending]
    points = scorer.to_filled_points(rows)
    is_active = find_active_periods(points, points, log, now=now, period=period)
    if not is_active[0].all():
        _remove_ended_rows(model, points, has_ended=~is_active[0])

    is_latest = log[:, OutlierColumn.TIME] > now - period
    lasting_count = log[is_latest & is_active.all(0), OutlierColumn.WEIGHT].sum()
    period_half_lives = bursts.get_period_half_lives(scorer.settings)
    period_event_count = state.decayed_event_count * math.log(2) * period_half_lives
    if lasting_count > scorer.settings.min_segment_share * period_event_count:
        state.schedule.is_requested = True

    tested = subsample_evenly(np.flatnonzero(is_latest), _MAX_REVIEWED_ROWS)
    radii = bursts.compute_similarity_radii(scorer, points[tested])
    daily = find_daily_rows(points, log, radii, indices=tested, period=period)
    if not len(daily):
        return []
    notices = auto_k.add_inactive_cluster(model)
    if _is_distinct_segment(model, cluster := _find_cheapest_cluster(model)):
        return notices + _store_accepted_rows(model, rows[daily])
    return notices + _create_normal_cluster(model, rows[daily], cluster)


def _remove_ended_rows(model: Model, log_points: Array, *, has_ended: Array) -> None:
    """Remove the sample's outliers whose nearest one of `log_points` (m, p) `has_ended` (m,)."""
    scorer, (rows, weights) = model.state.scorer, model.copy_sample()
    is_removed = scorer.assign_rows(rows).outlier
    points = scorer.to_filled_points(rows[is_removed])
    is_removed[is_removed] = has_ended[
        kernel.assign_points(points, np.ones(len(points)), log_points)[0]
    ]
    if is_removed.any():
        model.reservoir.replace_rows(rows[~is_removed], weights[~is_removed], model.state.age)


def _find_involved_clusters(scorer: Scorer, rows: Array) -> Array:
    """Return (k,) the provisional clusters that hold one of `rows` (n, d), or similar events."""
    result = scorer.assign_rows(rows)
    is_involved = bursts.find_similar_rows(scorer, scorer.centers, rows)
    is_involved[result.cluster[~result.outlier]] = True
    return np.asarray(is_involved & scorer.is_provisional)


def _find_burst_rows(scorer: Scorer, rows: Array, clusters: Array) -> Array:
    """Return (n,) the `rows` that are nearest to `clusters` (k,), and in no normal cluster."""
    is_abnormal = bursts.copy_normal_scorer(scorer).assign_rows(rows).outlier
    return np.asarray(clusters[scorer.assign_rows(rows).cluster] & is_abnormal)


def _restore_normal_centers(model: Model, scorer: Scorer, is_discarded: Array) -> Scorer | None:
    """Return `scorer` with the centers from before the burst, or None if they do not apply."""
    stored, restored = model.state.bursts, scorer.copy()
    centers = np.array(stored.normal_centers)
    if scorer.is_provisional.any() or centers.shape != scorer.centers.shape:
        return None
    if scorer.settings.is_k_auto:  # the burst had an additional center, not another cluster's
        return None
    restored.generations += ~is_discarded & (scorer.generations != stored.normal_generations)
    restored.centers = centers
    restored.set_active_clusters(scorer.is_active | is_discarded)
    restored.update_center_points(restored.is_active)
    return restored


def _compute_cost(scorer: Scorer, points: Array, weights: Array) -> float:
    squared = kernel.assign_points(points, weights, scorer.center_points[scorer.is_active])[1]
    return float(np.minimum(squared, scorer.squared_thresholds.max()) @ weights)


def _find_cheapest_cluster(model: Model) -> int:
    """Return an inactive cluster, or else the one whose removal raises the inertia least."""
    state, scorer = model.state, model.state.scorer
    costs, active = np.zeros(len(state.weights)), scorer.is_active
    costs[active] = compute_merge_costs(scorer.center_points[active], state.weights[active])[0]
    costs[state.bursts.find_pinned(scorer) | scorer.is_provisional] = np.inf
    costs[list(scorer.settings.vacant_clusters)] = np.inf
    return int(np.nan_to_num(costs, nan=np.inf).argmin())


def _is_distinct_segment(model: Model, cluster: int) -> bool:
    """Return whether `cluster` is not rare, and has a gap to the cluster that would absorb it."""
    state, scorer = model.state, model.state.scorer
    if state.weights[cluster] <= MAX_RARE_SHARE * state.weights.sum():
        return False
    distances = scorer.compute_distances(scorer.centers[[cluster]])[0]
    pair = distances.argsort()[:2]
    separation = np.linalg.norm(np.ptp(scorer.center_points[pair], axis=0))
    if (
        len(pair) == 2
        and separation < _MIN_DISTINCT_RADII * scorer.get_spreads().radii[pair].mean()
    ):
        return False
    rows, weights = model.copy_sample()
    result = scorer.assign_rows(rows)
    is_member = np.isin(result.cluster, pair) & ~result.outlier
    if len(np.unique(labels := result.cluster[is_member])) < 2:
        return bool(cluster in labels)
    points = scorer.to_filled_points(rows[is_member]).astype(np.float64)
    return count_labeled_groups(points, weights[is_member], labels) > 1


def _store_accepted_rows(model: Model, rows: Array) -> list[Notice]:
    """Make events like the prepared outliers `rows` (n, d) normal, without a center."""
    scorer = model.state.scorer
    scorer.accepted_rows = _append_examples(scorer.accepted_rows, rows, _MAX_EXAMPLE_ROWS)
    return [notice_text.build_acceptance_notice(model.event_count)]


def _create_normal_cluster(model: Model, rows: Array, cluster: int) -> list[Notice]:
    """Give the prepared outliers `rows` (n, d) the center of `cluster`."""
    state, scorer = model.state, model.state.scorer
    rows = subsample_evenly(rows, _MAX_EXAMPLE_ROWS)
    rows = np.where(np.isnan(rows), scorer.centers[scorer.assign_rows(rows).cluster], rows)
    start, active = scorer.copy(), scorer.is_active
    is_created = np.arange(len(active)) == cluster
    start.generations[cluster] += active[cluster]
    start.centers[cluster], start.is_provisional[cluster] = rows.mean(0), False
    start.set_active_clusters(active | is_created)
    start.update_center_points(is_created)
    start.enclose_rows(cluster, rows)
    state.bursts.pinned_generations[cluster] = int(start.generations[cluster])

    # The rows get the weight of sampled ones, or the next thinning would remove most of them.
    sample, weights = model.copy_sample()
    row_weight = weights.mean() if len(weights) else 1.0
    model.reservoir.replace_rows(
        np.concatenate([sample, rows]), np.append(weights, [row_weight] * len(rows)), state.age
    )
    return model.refit_on_rows(*model.copy_sample(), unsampled_fraction=1.0, start=start)
