"""A bounded, weighted reservoir sample of raw rows that represents the decayed stream.

A row's weight is the number of events that it represents, and decays as they do. When the reservoir
is full, a light row is kept with a probability proportional to its weight, and its weight is raised
to compensate. So recent rows are preferred, sums over the sample are unbiased, and candidates from
many workers merge by union.
"""

import msgspec
import numpy as np

from streamkm.config.model_settings import ModelSettings
from streamkm.errors import SnapshotError
from streamkm.model import arrays
from streamkm.model.arrays import Array
from streamkm.model.jit import jit_fastmath
from streamkm.model.layout import CandidateColumn
from streamkm.model.outlier_log import OutlierLog

_MIN_AUTO_K = 16  # an automatic k must find the clusters that the model does not have yet
_RETAINED_FRACTION = 0.8  # of a full reservoir's rows, so that thinning is infrequent
_NEGLIGIBLE_WEIGHT = 1e-4  # relative to the weight of a typical row
_MAX_REFERENCE_LAG = 32  # half-lives; stored weights grow by a factor of 2 with each
_MIN_DECAY_EXPONENT = -200  # keeps decayed weights and their squares above 0
_MAX_SAMPLING_RATE = 1e9  # selects every row that has a weight
_MAX_SOLVER_ITERATIONS, _SOLVER_RATIO = 8, 0.98  # the minimum weight is needed only within 2%


def compute_capacity(settings: ModelSettings) -> int:
    """Return the reservoir's size in rows.

    Sampling noise limits what a refit can find, so narrow rows, which are cheap, get a larger one.
    """
    k, feature_count = settings.k, len(settings.names)
    if settings.is_k_auto:
        k = max(k, _MIN_AUTO_K)
    narrow_capacity = min(512 * k, (1 << 18) // feature_count, 1 << 15)  # at most 2 MiB
    memory_limit = (1 << 23) // feature_count  # 64 MiB
    return max(4 * k, min(max(4096, 64 * k, narrow_capacity), memory_limit))


class _StoredReservoir(msgspec.Struct):
    rows: np.ndarray
    weights: np.ndarray
    row_count: int = msgspec.field(name="size")
    min_weight: float = msgspec.field(name="floor")
    reference_age: float = msgspec.field(name="age")
    outliers: np.ndarray | None = None


@jit_fastmath
def _append_candidates(
    candidates: Array,
    start: int,
    slice_ages: Array,
    reference_age: float,
    rows: Array,
    weights: Array,
    row_count: int,
) -> int:
    """Copy `candidates[start:]` to `rows[row_count:]` until it is full. Return how many fitted."""
    count = min(len(candidates) - start, len(rows) - row_count)
    slice_index, growth = -1, 1.0
    for i in range(count):
        if candidates[start + i, CandidateColumn.SLICE] != slice_index:
            slice_index = int(candidates[start + i, CandidateColumn.SLICE])
            age = slice_ages[min(max(slice_index, 0), len(slice_ages) - 1)]
            growth = 2.0 ** (age - reference_age)
        for f in range(rows.shape[1]):
            rows[row_count + i, f] = candidates[start + i, f]
        weights[row_count + i] = candidates[start + i, CandidateColumn.WEIGHT] * growth
    return count


@jit_fastmath
def _thin_rows(
    rows: Array, weights: Array, uniforms: Array, target_count: int
) -> tuple[int, float]:
    """Compact about `target_count` rows to the front. Return their count and minimum weight."""
    min_weight = 0.0
    for weight in weights:
        min_weight += weight / target_count
    # Solve sum(min(1, weight / min_weight)) = target_count.
    for _ in range(_MAX_SOLVER_ITERATIONS):
        light_weight_sum, heavy_count = 0.0, 0
        for weight in weights:
            light_weight_sum += weight if weight < min_weight else 0.0
            heavy_count += weight >= min_weight
        estimate = light_weight_sum / max(1, target_count - heavy_count)
        if not 0 < estimate < _SOLVER_RATIO * min_weight:
            break
        min_weight = estimate
    row_count = len(rows)
    for i in range(row_count - 1, -1, -1):
        if uniforms[i] * min_weight < weights[i]:
            weights[i] = max(weights[i], min_weight)
        else:
            row_count -= 1
            weights[i] = weights[row_count]
            for f in range(rows.shape[1]):
                rows[i, f] = rows[row_count, f]
    return row_count, min_weight


class Reservoir:
    """The sample from which a model is refitted. Every age is in half-lives.

    Attributes:
        rows: (capacity, d) The first `row_count` are in use.
        weights: (capacity,) The weights that the rows would have at `reference_age`.
        min_weight: A lighter row is admitted with a probability proportional to its weight.
        outlier_log: Recent outliers with their times, if the half-life is a duration.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self.rows = np.empty((compute_capacity(settings), len(settings.names)))
        self.weights = np.empty(len(self.rows))
        self.row_count = 0
        self.min_weight = 0.0
        self.reference_age = 0.0
        self.seed = settings.seed
        self.outlier_log = OutlierLog(len(settings.names))

    def add_candidates(self, candidates: Array, slice_ages: Array, position: int) -> None:
        """Add a summary's candidates, thinning the reservoir whenever it is full.

        Args:
            candidates: (candidates, d + CANDIDATE_COLUMN_COUNT) See `Summary`.
            slice_ages: (slices,) The age of each slice of the summary.
            position: The stream position, which seeds the thinning.
        """
        if slice_ages[-1] - self.reference_age > _MAX_REFERENCE_LAG:
            self._set_reference_age(float(slice_ages[-1]))
        start, rows, weights = 0, self.rows, self.weights
        while start < len(candidates):
            if self.row_count == len(rows):
                uniforms = np.random.default_rng([self.seed, position, start]).random(len(rows))
                target_count = int(_RETAINED_FRACTION * len(rows))
                self.row_count, self.min_weight = _thin_rows(rows, weights, uniforms, target_count)
            count = _append_candidates(
                candidates, start, slice_ages, self.reference_age, rows, weights, self.row_count
            )
            self.row_count += count
            start += count

    def _set_reference_age(self, age: float) -> None:
        decay = 2.0 ** (self.reference_age - age)
        self.weights[: self.row_count] *= decay
        self.min_weight, self.reference_age = self.min_weight * decay, age

    def compute_sampling_rate(self, age: float) -> float:
        """Return the probability that a row of weight 1 is admitted at `age`. It can exceed 1."""
        min_weight: float = self.min_weight * 2.0 ** (self.reference_age - age)
        return 1 / min_weight if min_weight > 1 / _MAX_SAMPLING_RATE else _MAX_SAMPLING_RATE

    def get_weighted_rows(self, age: float) -> tuple[Array, Array]:
        """Return the rows (n, d) whose weight is not negligible, and their weights (n,) at `age`.

        The rows may be a view of the reservoir.
        """
        rows, weights = self.rows[: self.row_count], self.weights[: self.row_count]
        total = weights.sum()
        if not total > 0:
            return rows[:0], weights[:0]
        is_kept = weights > _NEGLIGIBLE_WEIGHT * (weights @ (weights / total)) / self.row_count
        if not is_kept.all():
            rows, weights = rows[is_kept], weights[is_kept]
        return rows, weights * 2.0 ** max(self.reference_age - age, _MIN_DECAY_EXPONENT)

    def replace_rows(self, rows: Array, weights: Array, age: float) -> None:
        """Replace the contents with `rows` (n, d), which have `weights` (n,) at `age`."""
        self._set_reference_age(age)
        self.row_count = 0
        candidates = np.column_stack([rows, weights, np.zeros(len(rows))])
        self.add_candidates(candidates, np.array([age]), position=0)

    def to_bytes(self) -> bytes:
        """Return the snapshot section that `restore_from_bytes` reads."""
        stored = _StoredReservoir(
            rows=self.rows[: self.row_count],
            weights=self.weights[: self.row_count],
            row_count=self.row_count,
            min_weight=self.min_weight,
            reference_age=self.reference_age,
            outliers=self.outlier_log.table[: self.outlier_log.row_count],
        )
        return arrays.encode_msgpack(stored)

    def restore_from_bytes(self, data: bytes, age: float) -> None:
        """Replace the contents with the result of `to_bytes`, for a model of the given `age`.

        Raises:
            SnapshotError: `data` is corrupt, or has another number of features.
        """
        stored = arrays.decode_msgpack(data, _StoredReservoir)
        expected_shape = stored.row_count, self.rows.shape[1]
        if stored.rows.shape != expected_shape or stored.weights.shape != expected_shape[:1]:
            raise SnapshotError(
                f"Corrupt snapshot: the sample has rows of shape {stored.rows.shape} and weights "
                f"of shape {stored.weights.shape}, expected {expected_shape} and "
                f"{expected_shape[:1]}."
            )
        if not np.isfinite(stored.weights).all():
            raise SnapshotError("Corrupt snapshot: a weight in the sample is not finite.")
        if stored.outliers is not None:
            log = self.outlier_log
            used_rows = log.table[: len(stored.outliers)]
            arrays.check_layout(stored.outliers, used_rows, "the outlier log")
            used_rows[:], log.row_count = stored.outliers, len(used_rows)
        self.reference_age, self.min_weight = min(stored.reference_age, age), stored.min_weight
        self.replace_rows(stored.rows, stored.weights, self.reference_age)
