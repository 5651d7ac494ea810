"""Tests whether clusters are separated by gaps in density, or only by a k-means boundary.

Two neighboring clusters are separated if the density drops somewhere on the line between their
centers. Unlike the validity indices, this does not depend on cluster sizes or distances.
"""

import numpy as np
from scipy.spatial.distance import cdist

from streamkm.model.arrays import Array
from streamkm.model.jit import jit_fastmath, jit_helper
from streamkm.model.validity_indices import Clustering

_NEIGHBOR_COUNT = 5  # Only adjacent clusters can be connected, so each is tested against a few.
# Density is measured in overlapping windows on the line, whose ends 0 and 1 are the two centers.
# A window is three bins wide, and the middle bins of the first and the last are at the ends.
_BINS_PER_LINE = 10
_BIN_COUNT = _BINS_PER_LINE + 3
_MAX_GAP_DENSITY = 0.7  # The density in a gap, relative to the sparser end of the line.
_MIN_STANDARD_ERRORS = 2.0  # So that sampling noise creates no gaps in a small sample.
_CYLINDER_SHARE = 0.8  # Of each of the two clusters. Other points in that cylinder count too.


def count_separated_groups(clustering: Clustering) -> int:
    """Count the clusters that remain after merging neighbors with no gap between them."""
    k, order = clustering.k, np.argsort(clustering.labels.astype(np.int16), kind="stable")
    labels, weights = clustering.labels[order], clustering.weights[order]
    boundaries = labels.searchsorted(np.arange(k + 1))
    # Directions in which no centers differ contain only noise, which would widen the cylinders.
    basis = np.linalg.qr((clustering.centers[1:] - clustering.centers[0]).T)[0]
    centers = clustering.centers @ basis
    squared_distances = cdist(centers, clustering.points[order] @ basis, "sqeuclidean")
    squared_lengths = cdist(centers, centers, "sqeuclidean")
    # Each point biases its own center toward itself, which creates false gaps if there are few
    # points in many dimensions. The positions on the line are corrected for this.
    biases = weights * clustering.distances[order] ** 2 / clustering.sizes[labels]
    neighbors = np.argsort(squared_lengths, axis=1)[:, 1 : _NEIGHBOR_COUNT + 1].tolist()
    pairs = {(min(a, b), max(a, b)) for a in range(k) for b in neighbors[a]}
    groups, (positions, squared_offsets) = np.arange(k), np.empty((2, len(labels)))
    for a, b in pairs:
        if groups[a] == groups[b]:
            continue
        squared_length = squared_lengths[a, b]
        _project_on_line(
            squared_distances[a], squared_distances[b], squared_length, positions, squared_offsets
        )
        max_squared_offset = 0.0
        for cluster, sign in ((a, 1), (b, -1)):
            members = slice(boundaries[cluster], boundaries[cluster + 1])
            member_offsets = squared_offsets[members]
            member_offsets.partition(rank := int(_CYLINDER_SHARE * len(member_offsets)))
            max_squared_offset = max(max_squared_offset, member_offsets[rank])
            member_offsets[:] = 0  # members count wherever they are
            positions[members] += biases[members] * (sign / squared_length)
        max_squared_offset += 1e-9 * squared_length
        if not _has_gap(positions, weights, squared_offsets, max_squared_offset):
            groups[groups == groups[b]] = groups[a]
    return len(np.unique(groups))


@jit_fastmath
def _project_on_line(
    squared_to_start: Array,
    squared_to_end: Array,
    squared_length: float,
    positions: Array,
    squared_offsets: Array,
) -> None:
    """Write each point's position on a line from 0 to 1, and its squared distance from the line.

    The arrays have the shape (n,). The first two are the squared distances to the line's ends.
    """
    for i in range(len(positions)):
        position = (squared_to_start[i] - squared_to_end[i]) / (2 * squared_length) + 0.5
        positions[i] = position
        squared_offsets[i] = squared_to_start[i] - position * position * squared_length


@jit_fastmath
def _has_gap(
    positions: Array, weights: Array, squared_offsets: Array, max_squared_offset: float
) -> bool:
    """Return whether the density of the points near the line drops significantly between its ends.

    The arrays have the shape (n,). See `_project_on_line`.
    """
    bins = np.zeros(_BIN_COUNT)
    for i in range(len(positions)):
        index = positions[i] * _BINS_PER_LINE + 1.5
        if squared_offsets[i] <= max_squared_offset and 0 <= index < _BIN_COUNT:
            bins[int(index)] += weights[i]
    middle_count = np.inf
    for window in range(2, _BINS_PER_LINE - 1):
        middle_count = min(middle_count, _sum_window(bins, window))
    end_count = min(
        max(_sum_window(bins, 0), _sum_window(bins, 1)),
        max(_sum_window(bins, _BINS_PER_LINE - 1), _sum_window(bins, _BINS_PER_LINE)),
    )
    standard_error = np.sqrt(end_count + middle_count)
    is_significant = end_count - middle_count > _MIN_STANDARD_ERRORS * standard_error
    return bool(middle_count < _MAX_GAP_DENSITY * end_count and is_significant)


@jit_helper
def _sum_window(bins: Array, window: int) -> float:
    return float(bins[window] + bins[window + 1] + bins[window + 2])
