"""How the aggregates of an entity are laid out in its row of float64 state."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

WINDOW_BUCKETS = 128  # a window's far edge is exact to within one bucket
EXACT_DISTINCT_COUNT = 4096  # larger counts are estimates, with a standard error of 1.6%


class Aggregate(IntEnum):
    """An aggregate function. The comment on each lists the values of its accumulator."""

    COUNT = 0  # weight
    SUM = 1  # weighted sum
    MEAN = 2  # weight, mean
    STD = 3  # weight, mean, weighted sum of squared deviations, sum of squared weights
    MIN = 4  # value
    MAX = 5  # value
    LAST = 6  # event time, value
    DAYS_SINCE_LAST = 7  # event time
    DAYS_SINCE_FIRST = 8  # event time
    COUNT_DISTINCT = 9  # none: each distinct value is a record


class Header(IntEnum):
    """The columns of the state that precede the aggregates."""

    LAST_SEEN = 0  # the latest event time, and the time to which weights have been decayed
    CLUSTER = 1  # -1 until the entity is first assigned
    GENERATION = 2
    SINCE = 3  # the event time of the latest transition


class RecordList(IntEnum):
    """The state of an aggregate that keeps a sorted list of records in the arena."""

    START = 0
    LENGTH = 1
    CAPACITY = 2


class Record(IntEnum):
    """The values of one record: a window's bucket, or a distinct value."""

    KEY = 0  # the bucket's number, or the value's hash
    TIME = 1  # of the record's latest event
    ACCUMULATOR = 2  # the first value of a bucket's accumulator


class AggregateSpec(NamedTuple):
    """How one feature column is aggregated. Durations are in seconds, and at most one is set."""

    aggregate: Aggregate
    window: float = math.inf
    half_life: float = math.inf
    baseline_width: int = 0  # the values of its baseline, which follow all the aggregates


_ACCUMULATOR_WIDTHS = {
    Aggregate.MEAN: 2,
    Aggregate.STD: 4,
    Aggregate.LAST: 2,
    Aggregate.COUNT_DISTINCT: 0,
}
MAX_ACCUMULATOR_WIDTH = max(_ACCUMULATOR_WIDTHS.values())
_COLUMN_DTYPE = np.dtype(
    [
        ("aggregate", np.int64),
        ("window", np.float64),
        ("half_life", np.float64),
        ("offset", np.int64),  # of the accumulator, or of the `RecordList`, in the state
        ("record_width", np.int64),  # 0 for an aggregate that keeps no records
    ]
)


class StateLayout(NamedTuple):
    """The layout of a table, in a form that compiled code can read.

    Attributes:
        columns: One structured value for each feature column, of shape (d,).
        width: The number of float64 values in an entity's state.
        baseline_offset: The first of them after the aggregates.
    """

    columns: NDArray[np.void]
    width: int
    baseline_offset: int


def build_state_layout(specs: Sequence[AggregateSpec]) -> StateLayout:
    """Allocate consecutive state columns to the aggregate of each feature column."""
    columns, offset = [], len(Header)
    for spec in specs:
        accumulator_width = _ACCUMULATOR_WIDTHS.get(spec.aggregate, 1)
        has_records = spec.window < math.inf or spec.aggregate == Aggregate.COUNT_DISTINCT
        record_width = Record.ACCUMULATOR + accumulator_width if has_records else 0
        columns.append((spec.aggregate, spec.window, spec.half_life, offset, record_width))
        offset += len(RecordList) if has_records else accumulator_width
    width = offset + sum(spec.baseline_width for spec in specs)
    return StateLayout(np.array(columns, _COLUMN_DTYPE), width, offset)
