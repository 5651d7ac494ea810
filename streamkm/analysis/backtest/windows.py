"""Joins labeled events into windows, each of which is one anomaly to detect."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class WindowBounds(NamedTuple):
    """A window's label code, and the indices of its first and last events in time."""

    code: int
    first_index: int
    last_index: int


def find_windows(
    codes: NDArray[np.int32],
    is_labeled: NDArray[np.bool_],
    positions: NDArray[np.float64],
    id_hashes: NDArray[np.float64],
) -> list[WindowBounds]:
    """Return the windows of the labeled events, in order of their start.

    Two events with the same label are in one window if no event lies strictly between them in time,
    or if they are consecutive events of one id. The normal events of other hosts therefore do not
    split the window of one host.

    Args:
        codes: Shape (n,). Each event's label code.
        is_labeled: Shape (n,). Whether the event belongs to a window.
        positions: Shape (n,). Its time, or its offset if events have no time.
        id_hashes: Shape (n,). The hash of its id, or NaN.
    """
    ranks = np.unique(positions, return_inverse=True)[1]
    # The highest rank at which an event with the same label continues each event's window.
    max_next_ranks = ranks + 1
    by_id = np.lexsort((ranks, id_hashes))
    current, following = by_id[:-1], by_id[1:]
    continues = (id_hashes[current] == id_hashes[following]) & (codes[current] == codes[following])
    np.maximum.at(max_next_ranks, current[continues], ranks[following[continues]])

    indices = np.flatnonzero(is_labeled)
    if not len(indices):
        return []
    indices = indices[np.lexsort((ranks[indices], codes[indices]))]
    shifts = codes[indices].astype(np.int64) * (len(ranks) + 1)  # separates the labels' ranks
    limits = np.maximum.accumulate(max_next_ranks[indices] + shifts)
    starts = np.flatnonzero((ranks[indices] + shifts)[1:] > limits[:-1]) + 1
    firsts, lasts = indices[np.append(0, starts)], indices[np.append(starts - 1, -1)]
    windows = map(
        WindowBounds, codes[firsts].tolist(), firsts.tolist(), lasts.tolist(), strict=True
    )
    return sorted(windows, key=lambda window: positions[window.first_index])
