"""Adapts a model's state to an outdated summary, new settings, new units or a rollback."""

import copy

import msgspec
import numpy as np

from streamkm.config.model_settings import ModelSettings, make_default_names
from streamkm.errors import ConfigError, SnapshotError
from streamkm.model import notice_text, update
from streamkm.model.activity import compute_cluster_activity
from streamkm.model.arrays import Array, safe_divide
from streamkm.model.bursts import convert_examples
from streamkm.model.layout import STATISTIC_COUNT
from streamkm.model.notice import Notice
from streamkm.model.proposal import MAX_NO_IMPROVEMENT
from streamkm.model.rearrangement import (
    NO_ORIGIN,
    build_removal_notices,
    list_generations,
    rearrange_clusters,
)
from streamkm.model.rescale import UnitChange
from streamkm.model.sample import Reservoir
from streamkm.model.schedule import RefitSchedule
from streamkm.model.search_kernel import compute_merge_costs
from streamkm.model.state import ModelState
from streamkm.model.summary import Summary
lazy from streamkm.model.model import Model


def select_valid_tables(state: ModelState, summary: Summary) -> Array:
    """Return the summary's tables for the current k, with zeros for outdated generations.

    Returns:
        (slices, k, d + STATISTIC_COUNT)

    Raises:
        SnapshotError: The summary has another number of features.
    """
    (k, d), tables = state.scorer.centers.shape, summary.tables
    if tables.shape[2] != d + STATISTIC_COUNT:
        raise SnapshotError(
            f"A summary has {tables.shape[2] - STATISTIC_COUNT} feature columns, expected {d}."
        )
    valid_tables = np.zeros((len(tables), k, d + STATISTIC_COUNT))
    common_k = min(k, tables.shape[1])
    valid_tables[:, :common_k] = tables[:, :common_k]
    versions = np.array(summary.scorer_versions)[:, None]
    valid_tables[(versions < state.min_versions) | (versions > state.scorer.version)] = 0
    return valid_tables


def check_compatible(old: ModelSettings, new: ModelSettings) -> None:
    """Check that a model with the settings `old` can take `new`. Unnamed columns may get names.

    Raises:
        ConfigError: The features, the metric or `pca` differ.
    """
    is_unnamed = old.names == make_default_names(len(new.names))
    for name, old_value, new_value in (
        ("features", list(new.names if is_unnamed else old.names), list(new.names)),
        ("metric", old.metric, new.metric),
        ("pca", old.pca, new.pca),
    ):
        if old_value != new_value:
            raise ConfigError(
                f"The stored model has the {name} {old_value}, not {new_value}. Restore that "
                "setting, or start a new model."
            )


def apply_settings(model: Model, settings: ModelSettings) -> list[Notice]:
    """Implement `Model.apply_settings`."""
    old = model.settings
    if settings.is_k_auto and model.is_seeded:
        settings = msgspec.structs.replace(settings, k=old.k, vacant_clusters=old.vacant_clusters)
    if settings == old:
        return []
    check_compatible(old, settings)
    if not model.is_seeded:
        model.replace_state(ModelState.create_blank(settings), *model.copy_sample())
        return []
    notices, state = model.finish_pending_changes(), model.state
    is_empty = find_empty_clusters(model) & (settings.k < old.k)
    rows, weights = copy_sample_without(model, is_empty)
    if (settings.k, settings.is_cyclic) == (old.k, old.is_cyclic):
        state.scorer.settings = state.drift_detector.baseline_scorer.settings = settings
    else:
        state.weights[is_empty] = 0
        origins, merged_clusters = _merge_clusters(state, settings.k)
        state, resize_notices = rearrange_clusters(
            state, settings, origins, changed_clusters=merged_clusters
        )
        notices += resize_notices
        state.schedule.is_requested = True
    model.replace_state(state, rows, weights)
    needs_refit = msgspec.structs.replace(settings, frozen=old.frozen, names=old.names) != old
    if len(rows) and needs_refit:
        has_new_clusters = settings.cluster_count > old.cluster_count and not settings.frozen
        notices += model.refit_on_rows(
            rows,
            weights,
            unsampled_fraction=1.0,
            max_no_improvement=MAX_NO_IMPROVEMENT if has_new_clusters else 0,
        )
    return notices


def find_empty_clusters(model: Model) -> Array:
    """Return (k,) the clusters whose events have stopped, and which `empty` does not keep."""
    state, settings = model.state, model.settings
    activity = compute_cluster_activity(list(state.partitions.values()), settings.k, state.age)
    return activity.is_empty & (settings.empty != "keep")


def copy_sample_without(model: Model, clusters: Array) -> tuple[Array, Array]:
    """Return `Model.copy_sample` without the inliers of the (k,) mask `clusters`."""
    rows, weights = model.copy_sample()
    if not (len(rows) and clusters.any()):
        return rows, weights
    result = model.state.scorer.assign_rows(rows)
    is_kept = result.outlier | ~clusters[result.cluster]
    return rows[is_kept], weights[is_kept]


def _merge_clusters(state: ModelState, k: int) -> tuple[Array, list[int]]:
    """Merge the cheapest pairs of clusters in `state` until at most `k` remain.

    Returns:
        The `origins` of `rearrange_clusters`, and the new numbers of the clusters that have
        absorbed another. A cluster without weight is dropped instead of being absorbed.
    """
    scorer, weights = state.scorer, state.weights
    remaining, merged = np.flatnonzero(scorer.is_active).tolist(), set[int]()
    while len(remaining) > k:
        costs, nearest = compute_merge_costs(scorer.center_points[remaining], weights[remaining])
        cheapest = int(costs.argmin())
        pair = [remaining[cheapest], remaining[nearest[cheapest]]]
        removed, kept = sorted(pair, key=lambda j: (weights[j] > 0, j < k, weights[j]))
        remaining.remove(removed)
        if weights[removed] > 0 or not weights.any():
            merged.add(kept)
            weights[kept] += weights[removed]
            step_size = safe_divide(weights[removed], weights[kept])
            scorer.centers[kept] += step_size * (scorer.centers[removed] - scorer.centers[kept])
            scorer.squared_thresholds[kept] = scorer.squared_thresholds[pair].max()
            scorer.update_center_points(np.arange(len(weights)) == kept)
            scorer.spreads = None
    out_of_range = iter([j for j in remaining if j >= k])
    origins = [j if j in remaining else next(out_of_range, NO_ORIGIN) for j in range(k)]
    return np.array(origins), [j for j, origin in enumerate(origins) if origin in merged]


def convert_units(state: ModelState, reservoir: Reservoir, change: UnitChange) -> list[Notice]:
    """Restore the clusters from before `change`, and convert them and `reservoir` to the new units.

    Every cluster gets a new generation, because its number labeled other segments' events between
    the change and its detection.

    Returns:
        The reseed notices.
    """
    old, scorer = state.scorer, change.convert_scorer()
    rows, weights = reservoir.get_weighted_rows(state.age)
    rows = change.convert_sample(rows)
    state.bursts.convert_rows(change.convert_rows)
    scorer.accepted_rows = convert_examples(old.accepted_rows, change.convert_rows)
    reservoir.replace_rows(rows, weights, state.age)
    scorer.generations = old.generations + scorer.is_active
    scorer.version, scorer.position = old.version + 1, old.position
    scorer.sampling_rate = old.sampling_rate
    result = scorer.assign_rows(rows)
    state.weights[:] = np.bincount(result.cluster, weights * ~result.outlier, len(state.weights))
    update.update_rarities(state.weights, scorer.cluster_parameters)
    state.scorer, state.radii = scorer, scorer.get_spreads().radii.copy()
    state.generation_starts[:], state.min_versions[:] = state.event_count, scorer.version
    state.reseed_count += int(scorer.is_active.sum())
    state.schedule = RefitSchedule(is_requested=True)  # to refit the scale and the thresholds
    for activity in state.partitions.values():
        activity.reset_clusters(scorer.is_active)
    state.drift_detector.convert_units(scorer, change.factors, change.offsets)
    state.drift_detector.accept_change(scorer, state.partitions.values())
    return _build_reseed_notices(state, np.flatnonzero(scorer.is_active), reason="rescale")


def roll_back(state: ModelState, newer: ModelState) -> list[Notice]:
    """Make an earlier `state` the successor of `newer`, without using any generation twice.

    Returns:
        The reseed and removal notices.
    """
    scorer, common_k = state.scorer, min(len(state.weights), len(newer.weights))
    generations, newer_generations = scorer.generations, newer.scorer.generations
    changed = np.flatnonzero(
        (generations[:common_k] != newer_generations[:common_k])
        | (scorer.is_active[:common_k] != newer.scorer.is_active[:common_k])
    )
    generations[changed] = np.maximum(generations[changed], newer_generations[changed]) + 1
    for j in range(common_k, len(generations)):  # a removal has ended these generations
        generations[j] = max(generations[j], newer.retired_generations.get(j, 0)) + 1
    changed = np.append(changed, np.arange(common_k, len(generations)))
    reseeded = changed[scorer.is_active[changed]]
    scorer.version = max(scorer.version, newer.scorer.version) + 1
    state.drift_detector.baseline_scorer.version = state.min_versions[:] = scorer.version
    scorer.position = state.event_count = newer.event_count
    state.outlier_count = newer.outlier_count
    state.reseed_count = newer.reseed_count + len(reseeded)
    state.drift_counts = dict(newer.drift_counts)
    state.bursts.rejected_rows = newer.bursts.rejected_rows
    scorer.accepted_rows = newer.scorer.accepted_rows
    removed_generations = list_generations(newer.scorer, first_cluster=common_k)
    state.retired_generations = newer.retired_generations | removed_generations
    state.clock = copy.deepcopy(newer.clock)  # the earlier model does not age by the time between
    notices = _build_reseed_notices(state, reseeded, reason="rollback")
    return notices + build_removal_notices(newer.scorer, scorer, state.event_count)


def _build_reseed_notices(state: ModelState, clusters: Array, reason: str) -> list[Notice]:
    return [
        notice_text.build_reseed_notice(state.scorer, j, reason=reason, position=state.event_count)
        for j in clusters.tolist()
    ]
