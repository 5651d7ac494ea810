"""Refits the model on its sample: the scale, the centers, their numbers and the thresholds.

Online k-means stays in its first local optimum, so the sample is searched for a better one. The
user documentation calls this a repair.
"""

from dataclasses import dataclass, replace

import numpy as np

from streamkm.model.arrays import Array
from streamkm.model.bursts import copy_normal_scorer
from streamkm.model.calibration import Calibration, calibrate_scorer, compute_resolution
from streamkm.model.completion import complete_sample
from streamkm.model.coreset import LabeledSample
from streamkm.model.isolation import find_isolated_points, find_unsupported_outliers
from streamkm.model.matching import match_clusters
from streamkm.model.proposal import RefitOptions, find_unmoved_centers, propose_centers
from streamkm.model.scorer import Scorer
from streamkm.model.search import Clustering, LocalSearch, estimate_row_work
from streamkm.model.space import fit_space
from streamkm.model.spreads import MAX_RARE_SHARE
from streamkm.model.update import compute_moments

# While most events are outliers, their group's weight grows fast, so it needs less to be a segment.
_OUTLIER_MAJORITY_DIVISOR = 3
# A dense group of outliers is not sampling noise, so the allowances for noise are divided by this.
_NEW_SEGMENT_DIVISOR = 10
_ACCEPTED_VOTE = 1 / 8  # an accepted group also has a few rows beyond its examples
_MAX_BURST_RATIO = 1 / 10  # to the weight of the nearest cluster; with more, that cluster is frozen
_MIN_CLUSTER_ROWS = 16  # a thinned cluster with fewer is frozen too
_MIN_CORE_ROWS = 2048  # a smaller sample cannot tell the core of a wide cluster from its tail
_ADOPTION_OUTLIER_SHARE = 1 / 10  # of a cluster's weight; more former outliers are announced


@dataclass(frozen=True, kw_only=True)
class RefitResult:
    """The outcome of a refit on n rows.

    Attributes:
        scorer: The new scorer.
        calibration: What is usual on the sample, under that scorer.
        is_moved: (k,) the centers that were replaced.
        weight_sums: (k,) the sample weight of each cluster; valid where `is_moved`.
        is_reseeded: (k,) the clusters that describe another segment than before.
        is_discarded: (k,) the clusters that were provisional, and whose segments were removed.
        has_adopted: (k,) the clusters that accept rows which were outliers.
        is_dropped: (n,) the rows of empty clusters and decided bursts, which leave the sample.
        gain: The fraction of the cost that was saved.
        has_searched: Whether a swap of centers could have helped.
        work: The work done, in the unit of `search.estimate_row_work`.
    """

    scorer: Scorer
    calibration: Calibration
    is_moved: Array
    weight_sums: Array
    is_reseeded: Array
    is_discarded: Array
    has_adopted: Array
    is_dropped: Array
    gain: float
    has_searched: bool
    work: float


def refit_model(scorer: Scorer, rows: Array, weights: Array, options: RefitOptions) -> RefitResult:
    """Fit a new scorer to a weighted sample.

    Args:
        scorer: The current scorer, which is not modified. It may have no active clusters.
        rows: (n, d) the sample; NaN is a missing value.
        weights: (n,) their weights.
        options: What the refit may change.
    """
    refit = _Refit(scorer, rows, weights, options)
    refit.classify_outliers()
    refit.fit_scale()
    refit.search_centers()
    refit.exclude_bursts()
    refit.move_centers()
    return refit.calibrate_result()


class _Refit:
    """The intermediate results of `refit_model`, which calls each step once, in order.

    The constructor assigns the rows, and reduces them to the coreset `sample` of m rows.

    Attributes:
        scorer: The model's scorer.
        old: The scorer that the refit starts from. It differs where `options.start` does.
        new: The result, which the steps modify.
        is_replaced: (k,) the clusters to which `options.start` gives another segment, or none.
        is_empty: (k,) the empty clusters that may be relocated.
        labels: (m,) each row's cluster; in `new` once the search has run.
    """

    def __init__(self, scorer: Scorer, rows: Array, weights: Array, options: RefitOptions) -> None:
        self.scorer, self.settings, self.bursts = scorer, scorer.settings, options.bursts
        old, self.all_rows = complete_sample(options.start or scorer, rows, weights, options.rng)
        self.old, self.new = old, old.copy()
        self.is_replaced = old.generations != scorer.generations
        self.is_replaced |= old.is_active & ~scorer.is_active
        self.is_empty = options.activity.is_empty & old.is_active & ~self.is_replaced
        self.is_empty &= scorer.settings.empty != "keep"

        # Drop the rows of empty clusters, whose segments no longer exist, and rejected ones.
        is_missing = None if self.all_rows is rows else np.isnan(rows)
        sample = _assign_sample(old, scorer, self.all_rows, weights, is_missing, options)
        is_dropped = self.is_empty[sample.labels] & ~sample.is_outlier
        if self.bursts.state.rejected_rows:
            novel_rows = sample.rows[sample.is_novel]
            is_dropped[sample.is_novel] |= self.bursts.find_rejected(old, novel_rows)
        # Accepted rows take no segment's center, unless they have replaced a segment.
        if old.accepted_rows and not (
            options.activity.is_silent.any() or options.has_outlier_majority
        ):
            is_dropped[sample.is_outlier] |= old.find_accepted(sample.rows[sample.is_outlier])
        if is_dropped.all():
            is_dropped[:] = False
        self.is_dropped, self.all_weights = is_dropped, weights * ~is_dropped
        self.sample = sample.select_coreset(~is_dropped, options.max_rows, options.rng)
        sampled_fraction = (1 - options.unsampled_fraction) * self.sample.retained_fraction
        self.options = replace(options, unsampled_fraction=1 - sampled_fraction)
        self.labels = self.sample.labels.copy()

    def classify_outliers(self) -> None:
        """Set `points` (m, p), and the masks `is_isolated`, `is_accepted` and `is_burst` (m,)."""
        sample, options, old = self.sample, self.options, self.old
        if options.is_warming_up:
            space = fit_space(self.settings, sample.rows, sample.weights)
            self.points = space.to_points(sample.rows)
            self.is_isolated = find_isolated_points(self.points, options.rng)
        else:
            self.points = old.space.to_points(sample.rows)
            divisor = _OUTLIER_MAJORITY_DIVISOR if options.has_outlier_majority else 1
            self.is_isolated = find_unsupported_outliers(
                old,
                self.points,
                sample.weights,
                labels=sample.labels,
                is_outlier=sample.is_outlier,
                min_share=self.settings.min_segment_share / divisor,
                is_whole_dataset=options.optimizer is not None,
                rng=options.rng,
            )
            if (sample.is_outlier & ~self.is_isolated).any():
                fraction = options.unsampled_fraction / _NEW_SEGMENT_DIVISOR
                self.options = replace(options, unsampled_fraction=fraction)
        self.is_accepted = old.find_accepted(sample.rows)
        self.is_burst = sample.is_novel & self.bursts.is_enabled & ~self.is_accepted
        if self.bursts.has_times:
            is_tested = self.is_burst & sample.is_outlier
            self.is_burst[is_tested] = ~self.bursts.find_lasting(old, self.points[is_tested])

    def fit_scale(self) -> None:
        """Set `new.space`. A small change is ignored, because it would only move the boundaries."""
        sample, options, is_used = self.sample, self.options, ~self.is_isolated
        if self.bursts.has_times and sample.weights @ self.is_burst < sample.weights.sum() / 2:
            is_used &= ~self.is_burst
        rows, weights = sample.select_typical(is_used)
        space = fit_space(self.settings, rows, weights, options.winsorized_fraction)
        if options.is_warming_up or not space.is_similar_to(self.old.space, sample.rows):
            self.new.space, self.points = space, space.to_points(sample.rows)
            self.new.update_center_points(self.new.is_active)

    def search_centers(self) -> None:
        """Set `current` and `proposed`, the clusterings of the rows that are not isolated."""
        old, options, settings, sample = self.old, self.options, self.settings, self.sample
        self.fitted = fitted = ~self.is_isolated if self.is_isolated.any() else slice(None)
        self.search = search = LocalSearch(
            self.points[fitted], sample.weights[fitted], options.rng, settings.is_spherical
        )
        self.current = None
        if old.is_active.any():
            resolution = compute_resolution(self.new)[old.is_active]
            self.current = search.assign_points(self.new.center_points[old.is_active], resolution)
        # With an automatic k, a discarded center was an additional one.
        is_vacant = self.is_replaced & ~old.is_active & settings.is_k_auto
        is_vacant[list(settings.vacant_clusters)] = True
        self.proposed = propose_centers(
            search,
            self.current,
            old,
            options,
            is_inlier=~sample.is_outlier[fitted],
            is_empty=self.is_empty,
            is_pinned=self._find_pinned_clusters(),
            k=settings.k - int(is_vacant.sum()),
        )
        self.is_moved, self.is_reseeded = np.zeros(settings.k, bool), np.zeros(settings.k, bool)
        self.is_trusted = ~self.is_isolated if options.is_warming_up else ~sample.is_outlier
        if self.proposed is not None:
            self._number_clusters(self.proposed, is_vacant)

    def _find_pinned_clusters(self) -> Array:
        """Return (k,) the accepted clusters and, during a burst, the rare normal ones.

        A burst would take over a rare cluster next to it, whose rows would be discarded with it.
        """
        is_pinned = self.bursts.state.find_pinned(self.old)
        if self.bursts.has_times and (self.is_burst & ~self.is_isolated).any():
            weights = self.sample.weights * ~self.sample.is_novel
            weight_sums = np.bincount(self.labels, weights, len(is_pinned))
            is_rare = (weight_sums > 0) & (weight_sums < MAX_RARE_SHARE * weights.sum())
            is_pinned |= is_rare & ~self.old.is_provisional
        return is_pinned

    def _number_clusters(self, proposed: Clustering, is_vacant: Array) -> None:
        """Give `proposed` the old numbers. Find the moved, reseeded and provisional clusters."""
        old, search, k, labels = self.old, self.search, self.settings.k, self.labels
        is_outlier, fixed_numbers = self.sample.is_outlier, np.full(len(proposed.centers), -1)
        if self.current is not None:
            active, fraction = np.flatnonzero(old.is_active), self.options.unsampled_fraction
            is_unmoved = find_unmoved_centers(search, self.current, proposed, fraction)
            fixed_numbers[: len(active)] = np.where(is_unmoved, active, -1)
        numbers, is_same_segment = match_clusters(
            old_labels=labels[self.fitted],
            new_labels=proposed.labels,
            weights=search.weights,
            inlier_weights=search.weights * ~is_outlier[self.fitted] * old.is_active.any(),
            relative_ages=self.options.relative_ages,
            fixed_numbers=fixed_numbers,
            is_vacant=is_vacant,
        )
        labels[self.fitted] = numbers[proposed.labels]
        weights = self.sample.weights * ~self.is_isolated
        half_sums = np.bincount(labels, weights, k) / 2
        self.is_moved[numbers] = (fixed_numbers < 0) & (half_sums[numbers] > 0)
        self.is_reseeded[numbers] = ~is_same_segment
        self.is_reseeded |= np.bincount(labels, weights * is_outlier, k) > half_sums
        self.is_reseeded = self.is_moved & (self.is_reseeded | ~old.is_active)
        self.is_trusted |= self.is_reseeded[labels] & ~self.is_isolated
        # Accepted rows count less, so that they do not make an adjacent outage normal.
        votes = weights * np.where(self.is_accepted, _ACCEPTED_VOTE, 1)
        has_burst_majority = (
            np.bincount(labels, votes * self.is_burst, k) > np.bincount(labels, votes, k) / 2
        )
        is_decided = self.is_reseeded | (
            self.is_moved & old.is_provisional & self.bursts.is_enabled
        )
        self.new.is_provisional[is_decided] = has_burst_majority[is_decided]

    def exclude_bursts(self) -> None:
        """Set `is_excluded` (m,), the bursts that have no center, and `is_frozen` (k,).

        The edge of such a burst can lie inside a normal cluster. A cluster that followed the edge
        would soon enclose the rest, so it is frozen: it keeps its center and its limits.
        """
        labels, weights, k = self.labels, self.sample.weights, self.settings.k
        self.is_excluded = self.is_burst & ~self.new.is_provisional[labels] & self.bursts.has_times
        self.fit_weights = weights * ~(self.is_isolated | self.is_excluded)
        self.weight_sums = np.bincount(labels, self.fit_weights, k)
        self.is_frozen = np.zeros(k, bool)
        if self.bursts.has_times:
            burst_sums = np.bincount(labels, weights * self.is_excluded, k)
            self.is_frozen = burst_sums > _MAX_BURST_RATIO * self.weight_sums
            # Thinning can leave a rare cluster with fewer rows than its limits were fitted to.
            row_counts = np.bincount(labels, self.fit_weights > 0, k)
            self.is_frozen |= row_counts < np.minimum(_MIN_CLUSTER_ROWS, self.weight_sums / 2)
            self.is_frozen &= ~self.is_reseeded & ~self.is_replaced
        self.is_moved &= ~self.is_frozen

    def move_centers(self) -> None:
        """Set the centers, the generations and the version of `new`."""
        old, new, is_moved = self.old, self.new, self.is_moved
        if self.proposed is not None:
            means = compute_moments(self.sample.rows, self.fit_weights, self.labels, len(is_moved))[
                1
            ]
            new.centers[is_moved], new.is_active[is_moved] = means[is_moved], True
            new.centers[~new.is_active] = new.centers[new.is_active.argmax()]
            new.update_center_points(is_moved)
            new.generations += self.is_reseeded & old.is_active & ~self.is_replaced
        if self.options.start is not None:
            is_moved |= (old.centers != self.scorer.centers).any(1) & new.is_active
            self.is_reseeded |= self.is_replaced & new.is_active
        if is_moved.any() or new.space is not old.space or self.is_replaced.any():
            new.version += 1

    def calibrate_result(self) -> RefitResult:
        """Fit the thresholds. They must not grow over outliers that wait for a free center."""
        sample, options, k = self.sample, self.options, self.settings.k
        is_waiting = sample.is_outlier & ~self.is_trusted & options.activity.has_pending_empty
        knows_cores = self.bursts.is_enabled and len(self.all_rows) > _MIN_CORE_ROWS
        calibration = calibrate_scorer(
            self.new,
            self.old,
            rows=sample.rows,
            points=self.points,
            weights=sample.weights,
            is_trusted=self.is_trusted,
            is_excluded=self.is_excluded | is_waiting,
            is_isolated=self.is_isolated if knows_cores else None,
            is_frozen=self.is_frozen,
            is_missing=sample.is_missing,
        )
        if sample.retained_fraction < 1 and self.is_moved.any():
            _refine_centers(self.new, self.all_rows, self.all_weights, self.is_moved)
        was_outlier = sample.is_outlier & ~self.is_isolated
        has_adopted = _find_adopting_clusters(calibration, sample.weights, was_outlier, k)
        return RefitResult(
            scorer=self.new,
            calibration=calibration,
            is_moved=self.is_moved,
            weight_sums=self.weight_sums,
            is_reseeded=self.is_reseeded,
            is_discarded=self.is_replaced & self.scorer.is_provisional,
            has_adopted=has_adopted & (not options.is_warming_up),
            is_dropped=self.is_dropped,
            gain=self._compute_gain(),
            has_searched=self.search.has_searched,
            work=self.search.work
            + _estimate_overhead(len(sample.rows), sample.rows.shape[1], k, self.points.shape[1]),
        )

    def _compute_gain(self) -> float:
        if self.proposed is None or self.current is None:
            return 0.0
        weights = self.fit_weights[self.fitted]
        cost = float(self.current.nearest_squared @ weights)
        return max(1 - float(self.proposed.nearest_squared @ weights) / cost, 0.0) if cost else 0.0


def _assign_sample(
    start: Scorer,
    scorer: Scorer,
    rows: Array,
    weights: Array,
    is_missing: Array | None,
    options: RefitOptions,
) -> LabeledSample:
    """Label `rows` (n, d) with the clusters of `start`, which replaces the model's `scorer`."""
    labels, is_outlier = np.zeros(len(rows), np.int32), np.zeros(len(rows), bool)
    if start.is_active.any():
        result = start.assign_rows(rows)
        labels, is_outlier = result.cluster, result.outlier
    is_novel = is_outlier | start.is_provisional[labels]
    if options.bursts.has_times and start.is_provisional.any():
        # A provisional cluster's sphere can also enclose rows that are nearer to a normal center.
        is_novel = copy_normal_scorer(start).assign_rows(rows).outlier
    if options.start is not None:  # the rows of a replaced center are still known
        is_known = ~copy_normal_scorer(scorer).assign_rows(rows).outlier
        is_outlier, is_novel = is_outlier & ~is_known, is_novel & ~is_known
    return LabeledSample(
        rows=rows,
        weights=weights,
        labels=labels,
        is_outlier=is_outlier,
        is_novel=is_novel,
        is_missing=is_missing,
    )


def _refine_centers(scorer: Scorer, rows: Array, weights: Array, is_moved: Array) -> None:
    """Replace the centers `is_moved` (k,), from a coreset, with the means of all their inliers."""
    result = scorer.assign_rows(rows)
    weights = weights * (is_moved[result.cluster] & ~result.outlier)
    weight_sums, means, _ = compute_moments(rows, weights, result.cluster, len(is_moved))
    scorer.centers[weight_sums > 0] = means[weight_sums > 0]
    scorer.update_center_points(is_moved)


def _find_adopting_clusters(
    calibration: Calibration, weights: Array, was_outlier: Array, k: int
) -> Array:
    """Return (k,) the clusters in which the rows `was_outlier` are a notable share of inliers."""
    inlier_weights = weights * calibration.is_inlier
    adopted_sums = np.bincount(calibration.labels, inlier_weights * was_outlier, k)
    weight_sums = np.bincount(calibration.labels, inlier_weights, k)
    return adopted_sums > _ADOPTION_OUTLIER_SHARE * weight_sums


def _estimate_overhead(row_count: int, d: int, k: int, p: int) -> float:
    """Return a refit's work outside the search: a fixed part, the scale and two assignments."""
    return 3e5 + row_count * (100 + 3 * d + 2 * estimate_row_work(k, p))
