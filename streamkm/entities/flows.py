"""Counts the transitions between each pair of segments. A partition stores them with its state."""

import heapq
from typing import NamedTuple

import numpy as np

from streamkm.entities.table import UNASSIGNED
from streamkm.entities.transitions import Cause, Transitions
from streamkm.model.arrays import Array

type FlowCounts = dict[int, int]  # by a key that packs both clusters and both generations

MAX_FLOW_COUNT = 1024  # bounds the size of a commit; beyond it, the smaller half is dropped
_FIELD_BITS = 16  # for each cluster and generation in a key
GENERATION_MODULUS = 1 << _FIELD_BITS
_FIELD_MASK = GENERATION_MODULUS - 1


class Flow(NamedTuple):
    """The number of transitions from one segment to another.

    A cluster is `UNASSIGNED` before an entity's first segment and after its expiry. Generations are
    modulo `GENERATION_MODULUS`.
    """

    from_cluster: int
    from_generation: int
    to_cluster: int
    to_generation: int
    transition_count: int


def add_flows(counts: FlowCounts, transitions: Transitions) -> None:
    """Add `transitions` to `counts`.

    One with the cause `model` is not a flow, because the model has changed and not the entity.
    """
    if not len(transitions):
        return
    from_keys, to_keys = map(_pack_segments, (transitions.from_segments, transitions.to_segments))
    keys = (from_keys << 2 * _FIELD_BITS | to_keys)[transitions.causes != Cause.MODEL]
    distinct_keys, key_counts = np.unique(keys, return_counts=True)
    for key, count in zip(distinct_keys.tolist(), key_counts.tolist(), strict=True):
        counts[key] = counts.get(key, 0) + count
    if len(counts) > MAX_FLOW_COUNT:
        for key in heapq.nsmallest(len(counts) - MAX_FLOW_COUNT // 2, counts, counts.__getitem__):
            del counts[key]


def list_flows(counts: FlowCounts) -> list[Flow]:
    """Return the flows in `counts`."""
    return [
        Flow(*_unpack_segment(key >> 2 * _FIELD_BITS), *_unpack_segment(key), count)
        for key, count in counts.items()
    ]


def _pack_segments(segments: Array) -> Array:
    """Return (n,) one integer for each cluster and generation in `segments` (n, 2)."""
    clusters, generations = segments.astype(np.int64, copy=False).T
    keys = (clusters - UNASSIGNED) << _FIELD_BITS | generations % GENERATION_MODULUS
    return np.where(clusters == UNASSIGNED, 0, keys)


def _unpack_segment(key: int) -> tuple[int, int]:
    return (key >> _FIELD_BITS & _FIELD_MASK) + UNASSIGNED, key & _FIELD_MASK
