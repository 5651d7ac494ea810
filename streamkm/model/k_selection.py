"""Selection of k: cluster a sample at each k in a range, compare the results, recommend one."""

from statistics import median
from typing import Literal

import msgspec
import numpy as np

from streamkm.errors import InputError
from streamkm.model.arrays import Array
from streamkm.model.clustering import (
    THOROUGH_SEARCH_ROUNDS,
    find_isolated_points,
    fit_label_series,
    reduce_dimensions,
)
from streamkm.model.separation import count_separated_groups
from streamkm.model.validity_indices import Clustering, compute_silhouettes

Shape = Literal["round", "not_round", "no_gaps"]

QUICK_SEARCH_ROUNDS = 2  # Each fit starts from the previous one, so few swaps remain.

_QUICK_SILHOUETTE_POINTS = 400  # Their mean silhouette has a standard error of about 0.01.
_LOOKAHEAD = 2  # Each k is compared with the next two, so the fits extend past the range.
_SHARP_ELBOW = 2.0  # Subdividing uniform data gives elbow scores near 1.
_MIN_CONFIRMED_SHARE = 0.8  # The share of the groups at k that must persist at higher k.
_CONFIRMING_FITS = 5  # The number of higher k whose median group count is that confirmation.
# Splitting one round cluster lowers log inertia by about this much, divided by k and by the number
# of dimensions. A smaller decrease indicates a poor local optimum, and must not create an elbow.
_MIN_SPLIT_GAIN = 0.25


class Candidate(msgspec.Struct, frozen=True):
    """The quality measures of the clustering at one k.

    Attributes:
        elbow: The decrease in log inertia at this k, divided by the larger of the next two.
        group_count: The number of clusters after merging those with no gap between them.
    """

    k: int
    inertia: float
    elbow: float
    silhouette: float
    calinski_harabasz: float
    davies_bouldin: float
    group_count: int = msgspec.field(name="groups")


class Suggestion(msgspec.Struct, frozen=True):
    """The recommended k. `suggest-k --json` prints this structure.

    Attributes:
        event_count: The number of events that were clustered.
        outlier_count: The number of isolated events that were excluded.
    """

    k: int
    shape: Shape
    advice: str
    event_count: int = msgspec.field(name="events")
    outlier_count: int = msgspec.field(name="outliers")
    candidates: list[Candidate]


def suggest_k(
    points: Array, weights: Array, min_k: int, max_k: int, seed: int = 0, *, is_quick: bool = False
) -> Suggestion:
    """Recommend a number of clusters from `min_k` to `max_k`.

    Args:
        points: Shape (n, p), in the space where the model measures distance.
        weights: Shape (n,).
        min_k: The lowest k to evaluate, at least 2.
        max_k: The highest k to evaluate. It is lowered if there are too few points.
        seed: The random seed.
        is_quick: Shorten each fit and estimate the silhouette, for a review of an automatic k.

    Raises:
        InputError: There are too few points for `min_k` clusters.
    """
    is_isolated = find_isolated_points(points, seed)  # One extreme value dominates every index.
    points, weights = points[~is_isolated], weights[~is_isolated]
    distinct_count = len(np.unique(points, axis=0))
    max_k = min(max_k, distinct_count, len(points) // 2)
    if max_k < min_k:
        raise InputError(
            f"Too few events for k={min_k}: {len(points):,} events, {distinct_count:,} of them "
            "distinct. Provide more events" + (", or lower --min-k." if min_k > 2 else ".")
        )
    weights = normalize_weights(weights)

    k_values = range(min_k - 1, max_k + _LOOKAHEAD + 1)
    all_labels = fit_label_series(
        reduce_dimensions(points, max_k),
        weights,
        [min(k, distinct_count) for k in k_values],
        seed=seed,
        max_no_improvement=QUICK_SEARCH_ROUNDS if is_quick else THOROUGH_SEARCH_ROUNDS,
    )
    clusterings = {
        k: Clustering(points, weights, labels)
        for k, labels in zip(k_values, all_labels, strict=True)
    }
    group_counts = {k: count_separated_groups(clustering) for k, clustering in clusterings.items()}
    candidates = _build_candidates(
        clusterings,
        group_counts,
        range(min_k, max_k + 1),
        silhouette_step=1 + is_quick * len(points) // _QUICK_SILHOUETTE_POINTS,
    )

    best = _select_best_candidate(candidates)
    final_group_counts = [group_counts[k] for k in range(max_k, max_k + _LOOKAHEAD + 1)]
    shape: Shape
    if _has_round_clusters(best, group_counts):
        k, shape = best.k, "round"
    else:
        k, shape = find_knee(candidates), "not_round" if min(final_group_counts) > 1 else "no_gaps"

    advice = _build_advice(k, shape, group_counts[k])
    is_at_limit = max(final_group_counts) > max_k or (shape == "round" and k == max_k)
    if is_at_limit and max_k < distinct_count:
        advice += " There may be more clusters than were tried: raise --max-k."
    elif 1 < best.group_count < min_k:
        advice += " There may be fewer clusters than were tried: lower --min-k."
    return Suggestion(
        k=k,
        shape=shape,
        advice=advice,
        event_count=len(points),
        outlier_count=int(is_isolated.sum()),
        candidates=candidates,
    )


def normalize_weights(weights: Array) -> Array:
    """Scale `weights` (n,) to sum to the effective sample size, which the gap test assumes."""
    return np.asarray(weights * weights.sum() / (weights @ weights))


def _build_candidates(
    clusterings: dict[int, Clustering],
    group_counts: dict[int, int],
    k_values: range,
    *,
    silhouette_step: int,
) -> list[Candidate]:
    """Evaluate each of `k_values`. `clusterings` also has one lower k and `_LOOKAHEAD` higher."""
    inertias = np.array([clustering.compute_inertia() for clustering in clusterings.values()])
    gains = -np.diff(np.log(inertias + 1e-12 * inertias[0] + 1e-300))
    dimension_count = clusterings[k_values[0]].points.shape[1]
    min_gains = _MIN_SPLIT_GAIN / (np.array(k_values) * dimension_count)
    elbows = np.maximum(gains[:-2], 0) / np.maximum.reduce([gains[1:-1], gains[2:], min_gains])
    silhouettes = compute_silhouettes([clusterings[k] for k in k_values], silhouette_step)
    return [
        Candidate(
            k=k,
            inertia=clusterings[k].compute_inertia(),
            elbow=elbow,
            silhouette=silhouette,
            calinski_harabasz=clusterings[k].compute_calinski_harabasz(),
            davies_bouldin=clusterings[k].compute_davies_bouldin(),
            group_count=group_counts[k],
        )
        for k, elbow, silhouette in zip(k_values, elbows.tolist(), silhouettes, strict=True)
    ]


def _select_best_candidate(candidates: list[Candidate]) -> Candidate:
    """Select the most separated clusters, unless the indices agree on a sharp elbow at a higher k.

    The indices alone miss small clusters next to large ones, and clusters within a distant group.
    Gaps alone miss clusters that overlap.
    """
    indices = np.array(
        [
            (c.elbow, max(c.silhouette, 0), c.calinski_harabasz, 1 / (c.davies_bouldin + 1e-9))
            for c in candidates
        ]
    )
    index_scores = (indices / (indices.max(axis=0) + 1e-300)).mean(axis=1)
    # Each group adds 1, and each split without a gap subtracts 1. The indices break ties.
    gap_scores = np.array([c.group_count - (c.k - c.group_count) for c in candidates])
    best_by_gaps = candidates[np.argmax(gap_scores + index_scores)]
    best_by_indices = candidates[np.argmax(index_scores)]
    if best_by_indices.k > best_by_gaps.k and best_by_indices.elbow >= _SHARP_ELBOW:
        return best_by_indices
    return best_by_gaps


def _has_round_clusters(best: Candidate, group_counts: dict[int, int]) -> bool:
    """Check the groups of `best` at higher k, where the arcs of a ring prove to be connected."""
    higher_counts = [count for k, count in group_counts.items() if k >= best.k + _LOOKAHEAD]
    confirmed_count = min(best.group_count, median(higher_counts[:_CONFIRMING_FITS]))
    is_confirmed = confirmed_count >= _MIN_CONFIRMED_SHARE * best.k
    return is_confirmed or (best.elbow >= _SHARP_ELBOW and best.group_count > best.k / 2)


def find_knee(candidates: list[Candidate]) -> int:
    """Return the k at which the inertia curve is furthest below the chord between its ends."""
    inertias = np.array([candidate.inertia for candidate in candidates])
    chord = np.linspace(inertias[0], inertias[-1], len(inertias))
    return candidates[np.argmax(chord - inertias)].k


def _build_advice(k: int, shape: Shape, group_count: int) -> str:
    if shape == "round":
        separation = " with gaps between them" if group_count == k else ", some of which overlap"
        return f"The data falls into {k} clusters{separation}."
    cause = (
        "It has gaps, but around groups of other shapes; DBSCAN can follow those."
        if shape == "not_round"
        else "It shows no gaps: it is one mass, or shapes that k-means cannot follow."
    )
    return (
        f"The data has no round clusters in this range of k. {cause} k-means can still slice it "
        f"into segments of similar points, and past {k} each new one adds little."
    )
