"""Moves the clusters of a model to other numbers, without using any generation twice.

An inactive cluster always has a generation that no result has shown, so a refit can activate it.
"""

from collections.abc import Collection

import msgspec
import numpy as np

from streamkm.config.model_settings import ModelSettings
from streamkm.model import notice_text
from streamkm.model.activity import ActivityRow, PartitionActivity
from streamkm.model.arrays import Array
from streamkm.model.notice import Notice
from streamkm.model.scorer import Scorer
from streamkm.model.spreads import Spreads
from streamkm.model.state import ModelState

NO_ORIGIN = -1


def rearrange_clusters(
    state: ModelState,
    settings: ModelSettings,
    origins: Array,
    *,
    changed_clusters: Collection[int] = (),
) -> tuple[ModelState, list[Notice]]:
    """Return the state with other clusters, and the reseed and removal notices.

    `state` must not be used afterwards. The drift baseline restarts.

    Args:
        state: The state, without a pending refit.
        settings: The new settings, with the same columns.
        origins: (k,) for each new number, the old cluster that it starts as a copy of, or
            `NO_ORIGIN` for an inactive one.
        changed_clusters: The new numbers that describe another segment than their origin does.
    """
    old, blank = state.scorer, ModelState.create_blank(settings)
    kept = np.flatnonzero(origins != NO_ORIGIN)
    sources = origins[kept]
    scorer = _rearrange_scorer(old, blank.scorer, kept, sources)

    common_k, retired = min(settings.k, old.settings.k), state.retired_generations
    retired |= list_generations(old, first_cluster=common_k)
    is_same = origins == np.arange(settings.k)
    is_same[list(changed_clusters)] = False
    scorer.generations[:common_k] = old.generations[:common_k]
    scorer.generations[:common_k] += old.is_active[:common_k] & ~is_same[:common_k]
    scorer.generations[common_k:] = [retired.get(j, -1) + 1 for j in range(common_k, settings.k)]
    reseeded = np.flatnonzero(scorer.is_active & ~is_same).tolist()

    blank.weights[kept], blank.radii[kept] = state.weights[sources], state.radii[sources]
    blank.generation_starts[kept] = state.generation_starts[sources]
    blank.generation_starts[list(changed_clusters)] = state.event_count
    blank.drift_detector.inverse_deviations[kept] = state.drift_detector.inverse_deviations[sources]
    copied_rows = slice(ActivityRow.BASELINE_COUNT)
    for partition, old_activity in state.partitions.items():
        activity = PartitionActivity.create_blank(settings.k, old_activity.age)
        activity.statistics[copied_rows, kept] = old_activity.statistics[copied_rows, sources]
        blank.partitions[partition] = activity
    state = msgspec.structs.replace(
        state,
        weights=blank.weights,
        radii=blank.radii,
        generation_starts=blank.generation_starts,
        partitions=blank.partitions,
        reseed_count=state.reseed_count + len(reseeded),
    )
    blank.drift_detector.baseline_scorer = scorer.copy()
    blank.drift_detector.reset_clusters(scorer.is_active, state.age)
    state.scorer, state.drift_detector, state.population = scorer, blank.drift_detector, None
    state.min_versions = np.full(settings.k, scorer.version)

    notices = []
    for cluster in reseeded:
        notice = notice_text.build_reseed_notice(
            scorer, cluster, reason="resize", position=state.event_count
        )
        if cluster not in changed_clusters:
            notice = _add_previous_number(notice, old, int(origins[cluster]))
        notices.append(notice)
    return state, notices + build_removal_notices(old, scorer, state.event_count)


def build_removal_notices(old: Scorer, new: Scorer, position: int) -> list[Notice]:
    """Return a notice for each number that is active in `old` and not in `new`."""
    k = len(new.cluster_order)
    return [
        Notice(
            kind="removal",
            position=position,
            clusters=(cluster,),
            message=f"Removed cluster {cluster} (generation {old.generations[cluster]}), "
            f"because k={k}.",
            details={"generation": int(old.generations[cluster]), "k": k},
        )
        for cluster in np.setdiff1d(
            np.flatnonzero(old.is_active), np.flatnonzero(new.is_active)
        ).tolist()
    ]


def list_generations(scorer: Scorer, first_cluster: int) -> dict[int, int]:
    """Return the generation by cluster, from `first_cluster` on."""
    return dict(enumerate(scorer.generations[first_cluster:].tolist(), first_cluster))


def _add_previous_number(notice: Notice, old: Scorer, origin: int) -> Notice:
    """Say that the segment of `notice` is the old cluster `origin`, so that its name follows."""
    previous = {"previous_cluster": origin, "previous_generation": int(old.generations[origin])}
    return msgspec.structs.replace(
        notice,
        message=f"{notice.message} It is the segment that was cluster {origin}.",
        details=notice.details | previous,
    )


def _rearrange_scorer(old: Scorer, blank: Scorer, kept: Array, sources: Array) -> Scorer:
    """Return `blank` with the clusters `sources` of `old` under the numbers `kept`."""
    spreads = Spreads.create_blank(
        len(blank.centers), blank.centers.shape[1], blank.center_points.shape[1]
    )
    for array, old_array in zip(
        msgspec.structs.astuple(spreads), msgspec.structs.astuple(old.get_spreads()), strict=True
    ):
        array[kept] = old_array[sources]
    scorer = msgspec.structs.replace(
        blank,
        space=old.space,
        version=old.version + 1,
        sampling_rate=old.sampling_rate,
        position=old.position,
        accepted_rows=old.accepted_rows,
        cluster_order=kept.astype(np.int32),
        major_count=len(kept),
        local_weight=old.local_weight,
        global_weight=old.global_weight,
        spreads=spreads if old.spreads else None,
    )
    scorer.centers[:] = old.centers[sources[0]]  # inactive clusters need a finite center too
    scorer.centers[kept], scorer.is_active[kept] = old.centers[sources], True
    scorer.is_provisional[kept] = old.is_provisional[sources]
    scorer.cluster_parameters[:, kept] = old.cluster_parameters[:, sources]
    scorer.update_center_points(scorer.is_active)
    return scorer
