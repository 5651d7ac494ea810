"""Incidents as snapshot format 1 stored them. The field names are that format."""

from collections import Counter

import msgspec
import numpy as np

from streamkm.alerting.outliers import TOP_FEATURE_COUNT
from streamkm.alerting.records import Deviation, IncidentRecord


class _Format1Burst(msgspec.Struct):
    count: int
    direction: list[float]  # the sum of its outliers' unit vectors, and one more value
    # Each feature's share of their squared distances.
    feature_contributions: dict[str, float] = msgspec.field(name="blame")
    ids: list[str]
    row: list[float]


class Format1Incident(msgspec.Struct):
    """A group of outliers. `began` and `active` are its first and last times."""

    burst: _Format1Burst
    began: float
    active: float
    number: int = 0  # 0 until it opens
    adopted: int = 0

    def is_open(self) -> bool:
        """Return whether it has opened, and has not been adopted."""
        return bool(self.number and not self.adopted)

    @property
    def channel(self) -> int:
        """The channel in which its outliers deviate most."""
        column = int(np.abs(self.burst.direction[:-1]).argmax())
        return 2 * column + (self.burst.direction[column] < 0)

    def build_record(self, key: str) -> IncidentRecord:
        """Return its record. The format has no values and no opening event."""
        features = Counter(self.burst.feature_contributions).most_common(TOP_FEATURE_COUNT)
        return IncidentRecord(
            key=key,
            number=self.number,
            start_time=self.began,
            count=self.burst.count,
            deviations=[Deviation(name, None, None) for name, _ in features],
            example_ids=self.burst.ids,
        )
