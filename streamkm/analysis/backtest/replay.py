"""What a backtest records while a file is replayed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamkm.alerting.records import IncidentRecord


@dataclass(frozen=True, kw_only=True)
class Replay:
    """The n scored events of a file, in file order, and the incidents that they opened.

    Attributes:
        offsets: Shape (n,), ascending. The row of the file that holds each event, from 0.
        times: Shape (n,). Epoch seconds, or None if the events have no time.
        id_hashes: Shape (n,). The hash of each id, or NaN.
        series: The titles and values (n,) to plot: the score, then the first features.
        incidents: Each incident's final record, in order of opening.
        closing_indices: By incident number, the index of the event at which it closed.
        reject_count: The number of rejected rows.
    """

    offsets: NDArray[np.int64]
    times: NDArray[np.float64] | None
    id_hashes: NDArray[np.float64]
    series: list[tuple[str, NDArray[np.float32]]]
    incidents: list[IncidentRecord]
    closing_indices: dict[int, int]
    reject_count: int

    @property
    def positions(self) -> NDArray[np.float64]:
        """Shape (n,). Each event's coordinate on the timeline: its time, or else its offset."""
        return self.offsets.astype(np.float64) if self.times is None else self.times
