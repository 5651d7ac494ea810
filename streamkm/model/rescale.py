"""Recognizes a change of units: the same segments, with features multiplied or offset.

Ordinary refits cannot follow such a change. Their sample mixes both units, so the new scale
flattens the feature in the old rows and merges their clusters. The model is converted instead.

A conversion removes the clusters from their old positions. In a sorted stream, each new segment can
resemble the last one with an offset, so a change must be more than a good fit to be accepted.
"""

from dataclasses import dataclass, replace

import msgspec
import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from streamkm.model.arrays import Array, safe_divide, subsample_evenly
from streamkm.model.scorer import Scorer
from streamkm.model.update import compute_moments

_MIN_ROWS, _MAX_ROWS = 16, 1024  # recent rows to fit on
_MAX_SAMPLE_ROWS = 4096  # enough for the clusters' shares
_FIT_ITERATIONS = 5
_MIN_DISTINCT_VALUES = 3  # in a changed column; a factor and an offset can produce any two values
_MAX_COUNTER_DECREASES = 0.1  # for each increase; independent values have as many of both
_MAX_OUTLIER_SHARE = 0.15  # of the converted rows; the others give the factors and offsets
_MAX_COST_RATIO = 1.6  # mean squared distance of the converted rows, over the usual one
_MIN_COVERED_SHARE = 0.6  # of the usual traffic, in the clusters that converted rows fall into
_MAX_VARIANCE_RATIO = 2.5  # within the clusters, of a converted column against the usual one
_MIN_SPREAD = 0.02  # of a column's overall spread: the error that a fitted factor may have
_MIN_DISPLACEMENT = 4.0  # standard deviations within a cluster; centers track a smaller change
_MIN_SEGMENT_GAP = 6.0  # standard deviations between centers; in one Gaussian they are up to 5
_MIN_EXPLAINED_VARIANCE = 0.75  # by segments; the outer centers of one cloud explain far less
_MIN_PURE_FACTOR = 2.0  # or its inverse
_MAX_PURE_OFFSET = (
    0.25  # of a converted column's magnitude: the error that a fitted offset may have
)
_EXTREME_FACTOR = 8.0  # or its inverse
_EXTREME_OFFSET = 100.0  # standard deviations of the whole stream; new segments are rarely so far
_MIN_MISMATCH = 0.5  # of a column's mean in standard deviations, plus the log of its spread ratio


@dataclass(frozen=True)
class UnitChange:
    """`new value = factors * old value + offsets`, for the model that `scorer` describes."""

    scorer: Scorer
    columns: tuple[int, ...]  # those that changed
    factors: Array  # (d,) 1 for the other columns
    offsets: Array  # (d,) 0 for the other columns

    def convert_rows(self, rows: Array) -> Array:
        """Return `rows` (n, d) in the new units."""
        return np.asarray(rows * self.factors + self.offsets)

    def convert_scorer(self) -> Scorer:
        """Return a scorer that gives converted rows the results that `scorer` gave the old ones."""
        scorer, (origin, scale) = self.scorer.copy(), self.scorer.space.standardization
        scorer.centers = self.convert_rows(scorer.centers)
        scorer.space = msgspec.structs.replace(
            scorer.space,
            standardization=np.stack([self.convert_rows(origin), scale / self.factors]),
            typical_values=self.convert_rows(scorer.typical_values),
            feature_deviations=scorer.feature_deviations * self.factors,
        )
        if scorer.spreads is not None:
            deviations = scorer.spreads.deviations * self.factors
            scorer.spreads = msgspec.structs.replace(scorer.spreads, deviations=deviations)
        return scorer

    def convert_sample(self, rows: Array) -> Array:
        """Return `rows` (n, d), which mix both units, in the new units."""
        is_new = (
            self.convert_scorer().assign_rows(rows).distance
            < self.scorer.assign_rows(rows).distance
        )
        return np.where(is_new[:, None], rows, self.convert_rows(rows))


def detect_unit_change(
    scorer: Scorer,
    recent_rows: Array,
    sample_rows: Array,
    sample_weights: Array,
    *,
    is_stable: bool,
) -> UnitChange | None:
    """Return the change of units that explains `recent_rows`, or None if there is none.

    Args:
        scorer: The model from before the change.
        recent_rows: (m, d) events from after the change.
        sample_rows: (n, d) the model's sample. Its inliers describe the old units.
        sample_weights: (n,) their weights.
        is_stable: The stream was stationary for several windows before the change.
    """
    if len(recent_rows) < _MIN_ROWS or scorer.settings.metric == "cosine":
        return None
    sample_rows = subsample_evenly(sample_rows, _MAX_SAMPLE_ROWS)
    sample_weights = subsample_evenly(sample_weights, _MAX_SAMPLE_ROWS)
    result = scorer.assign_rows(sample_rows)
    weight_sums = np.bincount(result.cluster, sample_weights * ~result.outlier, scorer.settings.k)
    shares, spreads = safe_divide(weight_sums, weight_sums.sum()), scorer.get_spreads()
    usual_cost = float(shares @ spreads.radii**2)
    rows = subsample_evenly(recent_rows, _MAX_ROWS)
    factors, offsets = _match_moments(scorer, rows, shares)
    mean = shares @ scorer.centers
    mismatch = np.abs(np.log(factors)) + safe_divide(
        np.abs(mean * (factors - 1) + offsets), scorer.feature_deviations
    )
    mismatch[list(scorer.space.unknown_columns)] = 0
    worst_column = (int(mismatch.argmax()),)
    mismatched_columns = tuple(np.flatnonzero(mismatch > _MIN_MISMATCH).tolist())
    for columns in dict.fromkeys([worst_column, mismatched_columns or worst_column]):
        distinct_counts = (np.isfinite(np.unique(rows[:, column])).sum() for column in columns)
        if min(distinct_counts) < _MIN_DISTINCT_VALUES:
            continue
        if any(_is_counter(rows[:, column]) for column in columns):
            continue
        start = _select_columns(scorer, columns, factors, offsets)
        if _has_old_units(start, rows, shares):
            return None
        masked_rows = rows.copy()
        masked_rows[:, columns] = np.nan
        # The first assignment comes from the marginal moments, or from the other columns alone.
        starts = [start.convert_scorer().assign_rows(rows)]
        starts += [scorer.assign_rows(masked_rows)] if len(columns) < len(mean) else []
        changes = [_fit_change(scorer, rows, columns, each.cluster) for each in starts]
        costs = [_compute_cost(change, rows, shares) for change in changes]
        if min(costs) <= _MAX_COST_RATIO * usual_cost:
            change = changes[int(np.argmin(costs))]
            is_certain = _is_certain(change, shares, is_stable=is_stable)
            return change if is_certain and _is_large(change, shares) else None
    return None


def _is_counter(values: Array) -> bool:
    """Return whether consecutive `values` only rise, like a date, whose range says nothing."""
    differences = np.diff(values)
    return bool(np.sum(differences < 0) < _MAX_COUNTER_DECREASES * np.sum(differences > 0))


def _is_certain(change: UnitChange, shares: Array, *, is_stable: bool) -> bool:
    """Return whether `change` is too specific to be a new segment that fits by coincidence."""
    has_segments, is_extreme = _has_separate_segments(change, shares), _is_extreme(change)
    if not is_stable:
        return has_segments and (is_extreme or _is_pure_factor(change))
    # An extreme change may still be a new segment, which an unlimited memory must keep.
    return has_segments or (is_extreme and change.scorer.settings.half_life is not None)


def _is_pure_factor(change: UnitChange) -> bool:
    """Return whether the columns were only multiplied. Sorted segments differ by an offset."""
    scorer = change.scorer
    magnitudes = change.factors * (np.abs(scorer.typical_values) + scorer.feature_deviations)
    has_factor = np.abs(np.log(change.factors)) > np.log(_MIN_PURE_FACTOR)
    has_offset = np.abs(change.offsets) > _MAX_PURE_OFFSET * magnitudes
    return bool((has_factor & ~has_offset)[list(change.columns)].all())


def _is_extreme(change: UnitChange) -> bool:
    """Return whether some columns changed far more than a daily cycle could, and others did not."""
    scorer, columns = change.scorer, list(change.columns)
    has_large_factor = np.abs(np.log(change.factors)) > np.log(_EXTREME_FACTOR)
    moves = np.abs(change.convert_rows(scorer.typical_values) - scorer.typical_values)
    is_extreme = has_large_factor | (moves > _EXTREME_OFFSET * scorer.feature_deviations)
    return len(columns) < len(moves) and bool(is_extreme[columns].all())


def _has_separate_segments(change: UnitChange, shares: Array) -> bool:
    """Return whether separate segments explain most of the variance of a changed column.

    Any single cloud maps onto any other, and so does a column in which all segments are alike.
    Segments that differ in the column do not keep their arrangement by accident.
    """
    scorer, is_used = change.scorer, shares > 0
    if is_used.sum() < 2:
        return False
    within_variance = shares @ scorer.get_spreads().deviations ** 2
    shares = shares[is_used]
    centers = scorer.centers[is_used] - shares @ scorer.centers[is_used]
    units = np.maximum(np.sqrt(within_variance), _MIN_SPREAD * scorer.feature_deviations)
    # Several centers can share one segment, so group them first.
    tree = linkage(safe_divide(centers, units), "single")
    segments = fcluster(tree, _MIN_SEGMENT_GAP, "distance") - 1
    segment_shares, segment_means, _ = compute_moments(centers, shares, segments, len(centers))
    explained = safe_divide(
        segment_shares @ segment_means**2, shares @ centers**2 + within_variance
    )
    return bool(explained[list(change.columns)].max() > _MIN_EXPLAINED_VARIANCE)


def _has_old_units(change: UnitChange, rows: Array, shares: Array) -> bool:
    """Return whether the usual segments are still among `rows`, so that the others are new ones."""
    inliers = rows[~change.scorer.assign_rows(rows).outlier]
    if len(inliers) <= _MAX_OUTLIER_SHARE * len(rows):
        return False
    identity = replace(change, factors=np.ones_like(change.factors), offsets=0 * change.offsets)
    return bool(np.isfinite(_compute_cost(identity, inliers, shares)))


def _match_moments(scorer: Scorer, rows: Array, shares: Array) -> tuple[Array, Array]:
    """Return the factors and offsets (d,) that give the clusters the mean and spread of `rows`."""
    old_mean = shares @ scorer.centers
    old_variance = shares @ (
        (scorer.centers - old_mean) ** 2 + scorer.get_spreads().deviations ** 2
    )
    _, (mean,), (variance,) = compute_moments(
        np.ascontiguousarray(rows), np.ones(len(rows)), np.zeros(len(rows), np.int32), 1
    )
    factors = np.sqrt(safe_divide(variance, old_variance))
    factors[factors == 0] = 1
    return factors, np.where(np.isnan(rows).all(axis=0), 0, mean - factors * old_mean)


def _select_columns(
    scorer: Scorer, columns: tuple[int, ...], factors: Array, offsets: Array
) -> UnitChange:
    is_selected = np.isin(np.arange(len(factors)), columns)
    return UnitChange(scorer, columns, np.where(is_selected, factors, 1), offsets * is_selected)


def _fit_change(scorer: Scorer, rows: Array, columns: tuple[int, ...], labels: Array) -> UnitChange:
    """Alternate between matching the moments of `rows` and assigning them, starting at `labels`."""
    is_inlier = np.ones(len(rows), bool)
    for _ in range(_FIT_ITERATIONS):
        shares = np.bincount(labels[is_inlier], minlength=scorer.settings.k) / is_inlier.sum()
        change = _select_columns(scorer, columns, *_match_moments(scorer, rows[is_inlier], shares))
        result = change.convert_scorer().assign_rows(rows)
        labels = result.cluster
        cutoff = np.quantile(result.distance, 1 - _MAX_OUTLIER_SHARE)
        is_inlier = ~result.outlier | (result.distance <= cutoff)
    return change


def _compute_cost(change: UnitChange, rows: Array, shares: Array) -> float:
    """Return the mean squared distance of `rows` under `change`; infinite if they do not fit."""
    scorer = change.convert_scorer()
    result = scorer.assign_rows(rows)
    covered_share = shares[np.unique(result.cluster[~result.outlier])].sum()
    if result.outlier.mean() > _MAX_OUTLIER_SHARE or covered_share < _MIN_COVERED_SHARE:
        return np.inf
    columns, labels = list(change.columns), result.cluster[~result.outlier]
    residuals = np.ma.masked_invalid(rows[~result.outlier] - scorer.centers[labels])[:, columns]
    floor = (_MIN_SPREAD * scorer.feature_deviations[columns]) ** 2
    actual = (residuals**2).mean(axis=0).filled(0) + floor
    usual = (scorer.get_spreads().deviations[labels][:, columns] ** 2).mean(axis=0) + floor
    if (np.maximum(actual, usual) > _MAX_VARIANCE_RATIO * np.minimum(actual, usual)).any():
        return np.inf
    return float(scorer.compute_costs(result)[~result.outlier].mean())


def _is_large(change: UnitChange, shares: Array) -> bool:
    """Return whether `change` alters the clusters by more than their centers can track."""
    scorer = change.scorer
    variance = shares @ scorer.get_spreads().deviations ** 2
    squared_move = shares @ (change.convert_rows(scorer.centers) - scorer.centers) ** 2
    squared_move += variance * (change.factors - 1) ** 2
    return _is_extreme(change) or bool((squared_move > _MIN_DISPLACEMENT**2 * variance).any())
