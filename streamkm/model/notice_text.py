"""Builds the model's notices: which clusters and features changed, and by how much.

Messages give changes in standard deviations or as ratios. The model's own values may be logarithms
of the user's, so they are never printed.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamkm.model.arrays import Array, safe_divide
from streamkm.model.drift import DriftDetector
from streamkm.model.layout import Statistic
from streamkm.model.notice import Notice
from streamkm.model.refit import RefitResult
from streamkm.model.rescale import UnitChange
from streamkm.model.scorer import Scorer
from streamkm.model.signals import MIN_CENTER_EFFECT, ClusterCount, Counter, Period

_MAX_LISTED = 5  # clusters or features in one message
_MAX_SIZE_RATIO = 3  # a change that is this many times smaller than the largest is not listed
_LISTED_ERRORS = 5  # standard errors; a little below the detector's, so that its finding is listed
_MIN_LISTED_EFFECT = 0.15  # of a unit change: a factor's distance from 1, or standard deviations


@dataclass
class _Description:
    text: str
    clusters: tuple[int, ...]
    columns: tuple[int, ...]
    details: dict[str, Any]


def _select_largest(sizes: Array, min_size: float = 0.0) -> tuple[int, ...]:
    """Return the index of the largest of `sizes`, then others that are comparable to it."""
    ranked = np.argsort(-sizes, kind="stable")[:_MAX_LISTED]
    cutoff = min(max(min_size, sizes.max() / _MAX_SIZE_RATIO), sizes.max())
    return tuple(ranked[sizes[ranked] >= cutoff].tolist())


def _compute_shares(detector: DriftDetector) -> tuple[Array, Array]:
    """Return (k,) the clusters' shares in the baseline, and (k,) those in the recent windows."""
    observed = detector.cluster_counts[ClusterCount.RECENT_OBSERVED]
    expected = detector.cluster_counts[ClusterCount.RECENT_EXPECTED]
    return safe_divide(expected, expected.sum()), safe_divide(observed, observed.sum())


def compute_feature_shift(detector: DriftDetector, scorer: Scorer) -> Array:
    """Return (d,) the shift of each column's mean from the baseline, in standard deviations."""
    before, after = _compute_shares(detector)
    center_effects = after @ detector.compute_center_shifts()
    share_effects = (after - before) @ (scorer.centers - scorer.typical_values)
    return safe_divide(center_effects + share_effects, scorer.feature_deviations)


def format_share_change(before: float, after: float) -> str:
    """Return "15.2% -> 14.6%", with enough decimals to give the difference two digits."""
    difference = max(100 * abs(after - before), 1e-4)
    decimals = max(0, 1 - math.floor(math.log10(difference)))
    return f"{before:.{decimals}%} -> {after:.{decimals}%}"


def build_drift_notice(
    detector: DriftDetector,
    scorer: Scorer,
    drifted: list[str],
    *,
    position: int,
    recent_rows: Array,
    unit_change: UnitChange | None,
) -> Notice:
    """Describe the change that `detector` has just confirmed.

    Args:
        detector: The detector, before it accepts the change.
        scorer: The scorer that it measured with.
        drifted: The signals that drifted, the most explanatory first.
        position: The event count at the end of the last window.
        recent_rows: (m, d) sampled events from after the change; may be empty.
        unit_change: The change of units that explains them, if any.
    """
    signal = "centre" if unit_change else drifted[0]
    if unit_change:
        change = _describe_unit_change(detector, unit_change)
    else:
        change = _DESCRIBERS[signal](detector, scorer)
        if "outliers" in drifted and signal != "centre":
            change.columns = _find_outlier_columns(scorer, recent_rows) or change.columns
    features = tuple(scorer.settings.names[column] for column in change.columns)
    suffix = f" Features: {', '.join(features)}." if features and signal != "centre" else ""
    return Notice(
        kind="drift",
        position=position,
        message=f"{change.text}.{suffix}",
        signal=signal,
        clusters=change.clusters,
        features=features,
        details={"signals": drifted, "scores": detector.scores} | change.details,
    )


def _compute_center_scores(detector: DriftDetector) -> tuple[Array, Array]:
    """Return (k, d) the centers' unusual shifts, and their sizes, where 1 is significant."""
    k, d = detector.inverse_deviations.shape
    shifts = detector.compute_excess_levels()[: k * d].reshape(k, d)
    thresholds = np.maximum(MIN_CENTER_EFFECT, _LISTED_ERRORS * detector.compute_standard_errors())
    return shifts, np.abs(shifts) / thresholds[:, None]


def _find_shifted_columns(detector: DriftDetector) -> tuple[int, ...]:
    scores = _compute_center_scores(detector)[1].max(axis=0)
    return _select_largest(scores, 1) if scores.max() >= 1 else ()


def _find_outlier_columns(scorer: Scorer, rows: Array) -> tuple[int, ...]:
    """Return the columns that contribute most to the distance of the outliers among `rows`."""
    result = scorer.assign_rows(rows)
    if not result.outlier.any():
        return ()
    return _select_largest(
        scorer.compute_contributions(rows[result.outlier], result.cluster[result.outlier]).sum(0)
    )


def _list_shifts(scorer: Scorer, shifts: Array, clusters: Iterable[int]) -> list[dict[str, Any]]:
    """Return the largest of `shifts` (k, d) in each of `clusters`, as JSON objects."""
    pairs = ((j, int(np.abs(shifts[j]).argmax())) for j in clusters)
    names = scorer.settings.names
    return [
        {"cluster": j, "feature": names[f], "deviations": float(shifts[j, f])} for j, f in pairs
    ]


def _describe_unit_change(detector: DriftDetector, change: UnitChange) -> _Description:
    scorer = change.scorer
    shifts = (change.convert_rows(scorer.centers) - scorer.centers) * detector.inverse_deviations
    clusters = tuple(np.flatnonzero(scorer.is_active).tolist())
    mean_shifts = safe_divide(
        change.convert_rows(scorer.typical_values) - scorer.typical_values,
        scorer.feature_deviations,
    )
    parts = []
    for column in change.columns:
        factor, shift = change.factors[column], mean_shifts[column]
        effects = []
        if abs(factor - 1) > _MIN_LISTED_EFFECT:
            effects.append(f"spread multiplied by {float(f'{factor:.2g}'):g}")
        if abs(shift) > _MIN_LISTED_EFFECT or not effects:
            effects.append(f"median moved by {shift:+,.1f} standard deviations")
        parts.append(f"{scorer.settings.names[column]} ({', '.join(effects)})")
    return _Description(
        text=f"Scale changed in every cluster: {', '.join(parts)}",
        clusters=clusters,
        columns=change.columns,
        details={"shifts": _list_shifts(scorer, shifts, clusters[:_MAX_LISTED]), "rescaled": True},
    )


def _describe_centers(detector: DriftDetector, scorer: Scorer) -> _Description:
    shifts, scores = _compute_center_scores(detector)
    clusters = _select_largest(scores.max(axis=1), 1)
    moves = _list_shifts(scorer, shifts, clusters)
    template = "cluster {cluster} by {deviations:+.1f} standard deviations in {feature}"
    text = "Centres moved: " + ", ".join(template.format_map(move) for move in moves)
    return _Description(text, clusters, _find_shifted_columns(detector), {"shifts": moves})


def _describe_inertia(detector: DriftDetector, scorer: Scorer) -> _Description:
    k, d = scorer.centers.shape
    ratios = np.exp(detector.compute_excess_levels()[k * d : k * d + k + 1])
    clusters = _select_largest(np.log(ratios[:k]))
    parts = ", ".join(f"cluster {j} to {ratios[j]:.2f} times its baseline" for j in clusters)
    columns = _find_shifted_columns(detector)
    return _Description(f"Inertia rose: {parts}", clusters, columns, {"ratio": float(ratios[k])})


def _describe_shares(detector: DriftDetector, scorer: Scorer) -> _Description:
    before, after = _compute_shares(detector)
    excess = detector.compute_excess_levels()[-scorer.settings.k - 1 : -1]
    # With cycles, a share may be unusual for the week and still be near its baseline.
    clusters = _select_largest(np.abs(after - before) * (excess != 0))
    parts = ", ".join(f"cluster {j} {format_share_change(before[j], after[j])}" for j in clusters)
    shares = [
        {"cluster": j, "before": float(before[j]), "after": float(after[j])} for j in clusters
    ]
    columns = _select_largest(np.abs(compute_feature_shift(detector, scorer)))
    return _Description(f"Traffic shares changed: {parts}", clusters, columns, {"shares": shares})


def _describe_outliers(detector: DriftDetector, scorer: Scorer) -> _Description:
    counters = detector.counters
    before = float(counters[Counter.BASELINE_OUTLIERS] / counters[Counter.BASELINE_EVENTS])
    after = float(counters[Counter.RECENT_OUTLIERS] / counters[Counter.RECENT_EVENTS])
    clusters = _select_largest(detector.tables[Period.RECENT, :, Statistic.OUTLIER_COUNT])
    rates = format_share_change(before, after)
    text = f"Outlier rate rose: {rates}, most often nearest to cluster {clusters[0]}"
    details = {"before": before, "after": after}
    return _Description(text, clusters, _find_shifted_columns(detector), details)


_DESCRIBERS = {
    "centre": _describe_centers,
    "inertia": _describe_inertia,
    "share": _describe_shares,
    "outliers": _describe_outliers,
}


def build_reseed_notice(
    scorer: Scorer,
    cluster: int,
    *,
    reason: str,
    position: int,
    is_adopted: bool = False,
    old_center: Array | None = None,
) -> Notice:
    """Announce the new generation of `cluster` in `scorer`.

    Args:
        scorer: The model after the reseed.
        cluster: The cluster's number.
        reason: "birth", "discard", "empty", "repair", "rescale", "resize" or "rollback".
        position: The model's event count.
        is_adopted: Whether the cluster holds events that were outliers.
        old_center: (d,) the previous generation's center, to name the features that moved.
    """
    generation = int(scorer.generations[cluster])
    is_provisional = bool(scorer.is_provisional[cluster])
    message = f"Reseeded cluster {cluster} (generation {generation}, reason={reason})"
    if old_center is not None:
        shifts = safe_divide(scorer.centers[cluster] - old_center, scorer.feature_deviations)
        moves = [
            f"{scorer.settings.names[f]} {shifts[f]:+.2g}" for f in _select_largest(np.abs(shifts))
        ]
        message += f": {', '.join(moves)} standard deviations" if shifts.any() else ""
    return Notice(
        kind="reseed",
        position=position,
        clusters=(cluster,),
        message=f"{message}."
        + " Its events were outliers." * is_adopted
        + " It is provisional." * is_provisional,
        details={
            "generation": generation,
            "reason": reason,
            "adopted": is_adopted,
            "provisional": is_provisional,
        },
    )


def build_removal_notices(old_scorer: Scorer, k: int, position: int) -> list[Notice]:
    """Return a notice for each active cluster of `old_scorer` whose number is `k` or more."""
    return [
        Notice(
            kind="removal",
            position=position,
            clusters=(cluster,),
            message=f"Removed cluster {cluster} (generation {generation}), because k={k}.",
            details={"generation": generation, "k": k},
        )
        for cluster, generation in enumerate(old_scorer.generations.tolist())
        if cluster >= k and old_scorer.is_active[cluster]
    ]


def build_refit_notices(
    old_scorer: Scorer, result: RefitResult, *, was_empty: Array, position: int
) -> list[Notice]:
    """Return the reseed and adoption notices of a refit.

    Args:
        old_scorer: The model before the refit.
        result: The refit's result.
        was_empty: (k,) the clusters that were empty before the refit.
        position: The model's event count.
    """
    reasons = np.where(old_scorer.is_active, np.where(was_empty, "empty", "repair"), "birth")
    reasons = np.where(result.is_discarded, "discard", reasons)
    notices = [
        build_reseed_notice(
            result.scorer,
            j,
            reason=str(reasons[j]),
            position=position,
            is_adopted=bool(result.has_adopted[j]),
            old_center=old_scorer.centers[j] if old_scorer.is_active[j] else None,
        )
        for j in np.flatnonzero(result.is_reseeded).tolist()
    ]
    is_expanded = result.has_adopted & ~result.is_reseeded & ~result.scorer.is_provisional
    expanded = np.flatnonzero(is_expanded).tolist()
    return notices + [_build_adoption_notice(j, position) for j in expanded]


def build_confirmation_notice(cluster: int, position: int) -> Notice:
    """Announce that the provisional `cluster` has become normal."""
    return Notice(
        kind="adoption",
        position=position,
        clusters=(cluster,),
        message=f"Confirmed the provisional cluster {cluster}. Its events are normal.",
        details={"adopted": True},
    )


def build_acceptance_notice(position: int) -> Notice:
    """Announce that events have become normal without a center of their own."""
    return Notice(
        kind="adoption",
        position=position,
        message="A group of outliers has become normal. No center is free for it, so its events "
        "are labeled with the nearest cluster.",
        details={"adopted": True},
    )


def _build_adoption_notice(cluster: int, position: int) -> Notice:
    """Announce that `cluster` keeps its generation, and includes events that were outliers."""
    return Notice(
        kind="adoption",
        position=position,
        clusters=(cluster,),
        message=f"Expanded cluster {cluster} to include events that were outliers.",
        details={"adopted": True},
    )
