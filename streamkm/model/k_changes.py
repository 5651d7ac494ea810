"""The ways in which an automatic k changes: clusters are added, removed, split or merged."""

import msgspec
import numpy as np

from streamkm.config.model_settings import ModelSettings
from streamkm.model import migration
from streamkm.model.arrays import Array
from streamkm.model.notice import Notice
from streamkm.model.rearrangement import NO_ORIGIN, rearrange_clusters
from streamkm.model.update import compute_moments
lazy from streamkm.model.model import Model

# A segment survives a split or a merge if its rows are more than these shares of the weight of
# the new cluster and of the old one.
_MIN_SHARE_OF_NEW, _MIN_SHARE_OF_OLD = 1 / 2, 1 / 3


def set_clusters(model: Model, kept_clusters: Array, added_count: int = 0) -> list[Notice]:
    """Keep the clusters of the (k,) mask `kept_clusters`, and let the next refit add others.

    The rows of the other active clusters leave the sample.

    Returns:
        The removal notices.
    """
    notices = model.finish_pending_changes()
    origins = {j: j for j in np.flatnonzero(kept_clusters).tolist()}
    origins |= dict.fromkeys(_list_free_numbers(origins, added_count), NO_ORIGIN)
    rows, weights = migration.copy_sample_without(model, ~kept_clusters)
    state, removal_notices = rearrange_clusters(
        model.state, *_build_layout(model.settings, origins)
    )
    model.replace_state(state, rows, weights)
    return notices + removal_notices


def apply_labels(
    model: Model,
    rows: Array,
    weights: Array,
    *,
    old_labels: Array,
    new_labels: Array,
    can_renumber: bool,
) -> list[Notice]:
    """Replace the clusters that `old_labels` has by those of `new_labels`.

    Args:
        model: The model, without pending changes. Its other clusters stay as they are.
        rows: (n, d) sampled rows without missing values.
        weights: (n,) their weights.
        old_labels: (n,) their clusters in `model`.
        new_labels: (n,) their new clusters, from 0 without a gap.
        can_renumber: Whether surviving segments may move to lower numbers, to leave none vacant.

    Returns:
        The reseed and removal notices.
    """
    k, new_count = model.settings.k, int(new_labels.max()) + 1
    overlaps = np.bincount(new_labels * k + old_labels, weights, new_count * k).reshape(-1, k)
    main_origins, is_survivor = overlaps.argmax(axis=1), _find_survivors(overlaps)
    untouched = np.flatnonzero(model.state.scorer.is_active & (overlaps.sum(axis=0) == 0)).tolist()

    # Survivors keep their numbers. The other clusters take the lowest free ones.
    cluster_origins = [*main_origins.tolist(), *untouched]
    numbers = np.array(cluster_origins)
    needs_number = np.append(~is_survivor, np.zeros(len(untouched), bool))
    if can_renumber:
        needs_number |= numbers >= len(numbers)
    taken = dict.fromkeys(numbers[~needs_number].tolist(), 0)
    numbers[needs_number] = _list_free_numbers(taken, int(needs_number.sum()))
    layout = _build_layout(
        model.settings, dict(zip(numbers.tolist(), cluster_origins, strict=True))
    )
    numbers = numbers[:new_count]
    replaced_weight, sample = model.state.weights[np.unique(old_labels)].sum(), model.copy_sample()
    state, notices = rearrange_clusters(
        model.state, *layout, changed_clusters=numbers[~is_survivor].tolist()
    )

    # The thresholds enclose the new clusters' rows, until the refit below has calibrated them.
    scorer = state.scorer
    weight_sums, scorer.centers[numbers], _ = compute_moments(rows, weights, new_labels, new_count)
    state.weights[numbers] = weight_sums * replaced_weight / weight_sums.sum()
    scorer.update_center_points(scorer.is_active)
    for label, cluster in enumerate(numbers.tolist()):
        scorer.enclose_rows(cluster, rows[new_labels == label])
    model.replace_state(state, *sample)
    return notices + model.refit_on_rows(*sample, unsampled_fraction=1.0, max_no_improvement=0)


def _find_survivors(overlaps: Array) -> Array:
    """Return (m,) the new clusters that continue one old cluster, and have absorbed no other.

    Args:
        overlaps: (m, k) the weight that each new cluster shares with each old one.
    """
    new_sizes, old_sizes = overlaps.sum(axis=1), overlaps.sum(axis=0)
    new_clusters, origins = np.arange(len(overlaps)), overlaps.argmax(axis=1)
    destinations, shared = overlaps.argmax(axis=0), overlaps.max(axis=1)
    source_counts = np.bincount(destinations[old_sizes > 0], minlength=len(overlaps))
    is_survivor: Array = (source_counts == 1) & (destinations[origins] == new_clusters)
    is_survivor &= shared > _MIN_SHARE_OF_NEW * new_sizes
    is_survivor &= shared > _MIN_SHARE_OF_OLD * old_sizes[origins]
    return is_survivor


def _list_free_numbers(origins: dict[int, int], count: int) -> list[int]:
    return [j for j in range(len(origins) + count) if j not in origins][:count]


def _build_layout(settings: ModelSettings, origins: dict[int, int]) -> tuple[ModelSettings, Array]:
    """Return the arguments of `rearrange_clusters`. A number that `origins` lacks is vacant."""
    k = max(origins) + 1
    vacant = tuple(j for j in range(k) if j not in origins)
    return (
        msgspec.structs.replace(settings, k=k, vacant_clusters=vacant),
        np.array([origins.get(j, NO_ORIGIN) for j in range(k)]),
    )
