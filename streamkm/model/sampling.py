"""Random draws that depend only on an event's position in the stream, and on the seed."""

import numpy as np

from streamkm.model.arrays import Array
from streamkm.model.jit import jit_exact
from streamkm.model.layout import CANDIDATE_COLUMN_COUNT, CandidateColumn


@jit_exact
def _hash_position(position: int, seed: int) -> float:
    """Map an event's position to [0, 1) by SplitMix64, so no draw depends on batch boundaries."""
    x = (np.uint64(position) + np.uint64(seed) * np.uint64(1 << 40)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64(x >> np.uint64(11))) * 2.0**-53


@jit_exact
def select_candidates(
    rows: Array, weights: Array, position: int, window_size: int, sampling_rate: float, seed: int
) -> Array:
    """Select rows for the reservoir, each with the probability `sampling_rate` times its weight.

    Args:
        rows: (n, d) The batch.
        weights: (n,) The rows' weights, or an empty array for 1 each.
        position: The stream position of the first row.
        window_size: A slice ends at each stream position that is a multiple of this.
        sampling_rate: The probability of selecting a row of weight 1.
        seed: The model's seed.

    Returns:
        (candidates, d + CANDIDATE_COLUMN_COUNT) See `CandidateColumn`.
    """
    n, d = rows.shape
    indices, count = np.empty(n + 1, np.int64), 0
    for i in range(n):
        indices[count] = i
        probability = sampling_rate * weights[i] if len(weights) else sampling_rate
        count += _hash_position(position + i, seed) < probability
    candidates = np.empty((count, d + CANDIDATE_COLUMN_COUNT))
    slice_index, slice_end = 0, window_size - position % window_size
    for c in range(count):
        i = indices[c]
        while i >= slice_end:
            slice_index, slice_end = slice_index + 1, slice_end + window_size
        for f in range(d):
            candidates[c, f] = rows[i, f]
        weight = weights[i] if len(weights) else 1.0
        candidates[c, CandidateColumn.WEIGHT] = max(weight, 1 / sampling_rate)
        candidates[c, CandidateColumn.SLICE] = slice_index
    return candidates


@jit_exact
def draw_uniforms(positions: Array, seed: int) -> Array:
    """Return (n,) a number in [0, 1) for each position, independent of `select_candidates`."""
    uniforms = np.empty(len(positions))
    for i in range(len(positions)):
        uniforms[i] = _hash_position(-1 - positions[i], seed)
    return uniforms
