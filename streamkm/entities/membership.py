"""Assigns entities to segments, with hysteresis."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from streamkm.entities.aggregates import Floats
from streamkm.entities.index import ABSENT, RowIndices
from streamkm.entities.layout import Header
from streamkm.entities.table import UNASSIGNED
from streamkm.features.string_column import jit_inline
from streamkm.model.arrays import Array
from streamkm.model.incomplete import IncompleteRows, find_incomplete
from streamkm.model.jit import jit_exact
from streamkm.model.scorer import Result, Scorer

HYSTERESIS_RATIO = 0.9  # an entity moves when another center is within this of its own's distance
_MAX_DISTANCE_CELLS = 1 << 20  # in one matrix of distances
_FILTER_SLOTS_PER_ROW = 16  # in `_select_observations`; a collision costs only time


class SegmentModel(NamedTuple):
    """The model that entities are assigned with.

    Attributes:
        scorer: A seeded scorer whose generations are durable.
        model_id: When it changes, every stored membership is outdated.
        names: The segment names by cluster.
    """

    scorer: Scorer
    model_id: str
    names: Mapping[int, str]


class Moves(NamedTuple):
    """The m observations that changed a membership."""

    rows: RowIndices  # (m,) of their entities
    old_segments: Array  # (m, 2) the stored cluster and generation before
    new_segments: Array  # (m, 2)
    was_current: Array  # (m,) whether the old segment still exists
    times: Floats  # (m,) never before the entity's previous transition


class _Observations(NamedTuple):
    """The m observations that may change a membership."""

    rows: RowIndices  # (m,)
    times: Floats  # (m,)
    clusters: Array  # (m,) the nearest, until `_move_entities` replaces it by the entity's own
    points: Array  # (m, p) as in `model.kernel`
    partial_indices: Array  # (m,) into `partial_distances`, or -1 without a missing value
    partial_distances: Floats  # (incomplete rows, k) squared, over the features that are present


def count_members(state: Floats, scorer: Scorer) -> Array:
    """Return (k,) the rows of a table's `state` in the current generation of each cluster."""
    return _count_members(state, _get_active_generations(scorer))


def update_memberships(
    state: Floats,
    rows: RowIndices,
    *,
    features: Floats,
    times: Floats,
    result: Result,
    scorer: Scorer,
    ratio: float,
) -> Moves:
    """Apply n observations of entities in order.

    Args:
        state: The table's state, whose membership columns are updated.
        rows: (n,) The row of each observation's entity, or `ABSENT` to skip it.
        features: (n, d) The observations, in the model's units.
        times: (n,) Their event times.
        result: Their scores. Where an entity stays in a cluster that is not the nearest, `cluster`
            and `distance` are changed to that cluster's.
        scorer: The scorer of `result`.
        ratio: `HYSTERESIS_RATIO`, or 1 for none.
    """
    generations = _get_active_generations(scorer)
    selected = _select_observations(state, rows, result.cluster, generations)
    squared_ratio = ratio if scorer.settings.metric == "cosine" else ratio**2
    chunk_size, parts = _MAX_DISTANCE_CELLS // len(generations), []
    for start in range(0, max(len(selected), 1), chunk_size):
        indices = selected[start : start + chunk_size]
        prepared = scorer.prepare_rows(features.take(indices, axis=0))
        observations = _Observations(
            rows[indices],
            times[indices],
            result.cluster[indices],
            scorer.space.to_points(prepared),
            *_compute_partial_distances(prepared, scorer),
        )
        moves, held, squared_distances = _move_entities(
            state, observations, scorer.center_points, generations, squared_ratio
        )
        result.cluster[indices[held]] = observations.clusters[held]
        distances = np.sqrt(squared_distances) * scorer.space.distance_unit
        result.distance[indices[held]] = scorer.to_metric_distance(distances)
        parts.append(moves)
    return Moves(*map(np.concatenate, zip(*parts, strict=True)))


def _get_active_generations(scorer: Scorer) -> Floats:
    """Return (k,) the generation of each cluster, or NaN for an inactive one."""
    return np.where(scorer.is_active, scorer.generations, np.nan)


def _compute_partial_distances(prepared_rows: Floats, scorer: Scorer) -> tuple[Array, Floats]:
    """Return the last two fields of `_Observations`."""
    partial_indices = np.full(len(prepared_rows), -1)
    if not np.isnan(prepared_rows).any():
        return partial_indices, np.empty((0, len(scorer.generations)))
    indices = find_incomplete(prepared_rows)
    partial_indices[indices] = np.arange(len(indices))
    incomplete_rows = IncompleteRows(scorer, prepared_rows[indices])
    return partial_indices, incomplete_rows.compute_squared_distances()


@jit_inline
def _get_current_cluster(state: Floats, row: int, generations: Floats) -> int:
    """Return an entity's cluster, or `UNASSIGNED` unless its generation is the current one."""
    cluster = int(state[row, Header.CLUSTER.value])
    exists = 0 <= cluster < len(generations)
    is_current = exists and generations[cluster] == state[row, Header.GENERATION.value]
    return cluster if is_current else UNASSIGNED


@jit_inline
def _get_squared_distance(
    observations: _Observations, index: int, center_points: Array, cluster: int
) -> float:
    partial_index = observations.partial_indices[index]
    if partial_index >= 0:
        return float(observations.partial_distances[partial_index, cluster])
    total = 0.0
    for axis in range(center_points.shape[1]):
        difference = np.float64(observations.points[index, axis]) - center_points[cluster, axis]
        total += difference * difference
    return total


@jit_exact
def _count_members(state: Floats, generations: Floats) -> Array:
    counts = np.zeros(len(generations), np.int64)
    for row in range(len(state)):
        cluster = _get_current_cluster(state, row, generations)
        if cluster != UNASSIGNED:
            counts[cluster] += 1
    return counts


@jit_exact
def _select_observations(
    state: Floats, rows: RowIndices, nearest: Array, generations: Floats
) -> Array:
    """Return the indices of each entity's observations from its first with another center."""
    slot_count = 1
    while slot_count < _FILTER_SLOTS_PER_ROW * len(rows):
        slot_count *= 2
    may_have_moved = np.zeros(slot_count, np.bool_)  # by the low bits of the row
    indices, count = np.empty(len(rows), np.int64), 0
    for index, row in enumerate(rows):
        if row != ABSENT:
            slot = row & (slot_count - 1)
            may_have_moved[slot] |= _get_current_cluster(state, row, generations) != nearest[index]
            indices[count] = index
            count += may_have_moved[slot]
    return indices[:count]


@jit_exact
def _move_entities(
    state: Floats,
    observations: _Observations,
    center_points: Array,
    generations: Floats,
    squared_ratio: float,
) -> tuple[Moves, Array, Floats]:
    """Update the membership columns of `state`.

    Returns:
        The moves; the indices of the observations whose entity stays in a cluster that is not the
        nearest; and their squared distances to that cluster, between points.
    """
    size, move_count, held_count = len(observations.rows), 0, 0
    rows, times, was_current = np.empty(size, np.int64), np.empty(size), np.empty(size, np.bool_)
    old_segments, new_segments = np.empty((size, 2), np.int64), np.empty((size, 2), np.int64)
    held, held_distances = np.empty(size, np.int64), np.empty(size)
    for index, row in enumerate(observations.rows):
        nearest, time = observations.clusters[index], observations.times[index]
        cluster = _get_current_cluster(state, row, generations)
        if cluster == nearest:
            continue
        if cluster != UNASSIGNED and squared_ratio < 1:
            own_distance = _get_squared_distance(observations, index, center_points, cluster)
            min_distance = _get_squared_distance(observations, index, center_points, nearest)
            if min_distance >= squared_ratio * own_distance:
                observations.clusters[index] = cluster
                held[held_count], held_distances[held_count] = index, own_distance
                held_count += 1
                continue
        if state[row, Header.CLUSTER.value] != UNASSIGNED:
            time = max(time, state[row, Header.SINCE.value])
        rows[move_count], times[move_count] = row, time
        was_current[move_count] = cluster != UNASSIGNED
        old_segments[move_count, 0] = state[row, Header.CLUSTER.value]
        old_segments[move_count, 1] = state[row, Header.GENERATION.value]
        new_segments[move_count, 0], new_segments[move_count, 1] = nearest, generations[nearest]
        move_count += 1
        state[row, Header.CLUSTER.value] = nearest
        state[row, Header.GENERATION.value] = generations[nearest]
        state[row, Header.SINCE.value] = time
    moves = Moves(
        rows[:move_count],
        old_segments[:move_count],
        new_segments[:move_count],
        was_current[:move_count],
        times[:move_count],
    )
    return moves, held[:held_count], held_distances[:held_count]
