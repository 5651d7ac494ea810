"""A single-process model: buffers rows until it can be seeded, then scores and learns."""

from typing import Any, Self

import msgspec
import numpy as np

from streamkm.estimators import inputs
from streamkm.estimators.initialization import Init, choose_centers
from streamkm.estimators.units import UnitConverter
from streamkm.model import arrays
from streamkm.model.arrays import Array
from streamkm.model.engine import choose_engine
from streamkm.model.model import Model
from streamkm.model.scorer import UNWEIGHTED, Result
from streamkm.pipeline.stepping import score_step
from streamkm.storage import snapshot
from streamkm.storage.snapshot import FEATURES_SECTION, Sections

_PENDING_SECTION = "held"  # the name is part of the snapshot format


class _PendingBatch(msgspec.Struct):
    rows: np.ndarray
    times: np.ndarray | None
    weights: np.ndarray


class Learner:
    """The learned state of an estimator.

    Args:
        model: A new or a seeded model.
        init: How to choose the initial centers, if `model` is not seeded.
    """

    def __init__(self, model: Model, init: Init = "k-means++") -> None:
        self.model = model
        self.units = UnitConverter(model.settings.names)
        self._init = init
        self._pending_batches: list[_PendingBatch] = []
        self._engine_arguments: tuple[str, int | None] = "cpu", 1

    @property
    def row_count(self) -> int:
        """The number of rows seen, including those buffered before seeding."""
        return self.model.event_count + sum(len(batch.rows) for batch in self._pending_batches)

    def set_engine(self, backend: str, thread_count: int | None) -> None:
        """Score with `backend` on at most `thread_count` threads."""
        self.model.engine = inputs.add_empty_row_check(choose_engine(backend, thread_count))
        self._engine_arguments = backend, thread_count

    def convert_input(self, X: Any) -> Any:
        """Return `X` as a (n_samples, n_features) array or CSR matrix, in the model's units."""
        matrix = inputs.convert_matrix(X, self.units.names)
        return self.units.to_model(matrix)

    def process_batch(
        self, rows: Array, times: Array | None, weights: Array = UNWEIGHTED
    ) -> Result:
        """Score `rows`, then learn from them. Before seeding, every cluster is -1.

        Args:
            rows: (n_samples, n_features) The batch, in the model's units.
            times: (n_samples,) Epoch seconds, or None.
            weights: (n_samples,) The sample weights, or an empty array for none.
        """
        model = self.model
        if not model.is_seeded and not self._try_seed(rows, times, weights):
            undefined = np.full(len(rows), np.nan)
            clusters, is_outlier = np.full(len(rows), -1, np.int32), np.zeros(len(rows), bool)
            return Result(clusters, undefined, undefined.copy(), is_outlier)
        position = model.state.scorer.position
        result, summary = score_step(model, rows, times, weights, model.engine)
        if summary.event_count == len(rows):
            result.notices = model.apply_summary(summary)
            return result
        model.state.scorer.position = position
        inputs.validate_values(rows, model.settings.names)  # an error must leave no step learned
        results = []
        while len(rows):
            result, summary = score_step(model, rows, times, weights, model.engine)
            result.notices = model.apply_summary(summary)
            results.append(result)
            rest = slice(summary.event_count, None)
            rows, weights, times = rows[rest], weights[rest], None if times is None else times[rest]
        return Result.concatenate(results)

    def to_sections(self) -> Sections:
        """Return the sections of a snapshot."""
        sections = self.model.to_sections()
        if self._pending_batches:
            sections[_PENDING_SECTION] = arrays.encode_msgpack(self._pending_batches)
        if self.units.section:
            sections[FEATURES_SECTION] = self.units.section
        return sections

    @classmethod
    def from_sections(cls, sections: Sections) -> Self:
        """Restore a learner from the sections of a library's or a worker's snapshot."""
        learner = cls(Model.from_sections(sections))
        learner.units = UnitConverter(learner.model.settings.names, sections.get(FEATURES_SECTION))
        if _PENDING_SECTION in sections:
            data = sections[_PENDING_SECTION]
            learner._pending_batches = arrays.decode_msgpack(data, list[_PendingBatch])
        return learner

    # Copying and serialization go through a snapshot. Decoding one validates it and allocates
    # writable arrays, which the kernel needs, whichever buffers the serializer provides.
    def __getstate__(self) -> tuple[bytes, Init, tuple[str, int | None]]:
        return snapshot.encode_snapshot(self.to_sections()), self._init, self._engine_arguments

    def __setstate__(self, state: tuple[bytes, Init, tuple[str, int | None]]) -> None:
        data, init, engine_arguments = state
        restored = self.from_sections(snapshot.decode_snapshot(data, "The serialized estimator"))
        vars(self).update(vars(restored), _init=init if isinstance(init, str) else np.array(init))
        self.set_engine(*engine_arguments)

    def _try_seed(self, rows: Array, times: Array | None, weights: Array) -> bool:
        """Seed the model and learn the pending batches, or buffer `rows` and return False."""
        model = self.model
        inputs.validate_values(rows, model.settings.names)
        weights = weights if len(weights) else np.ones(len(rows))
        batches = [*self._pending_batches, _PendingBatch(np.array(rows, float), times, weights)]
        all_weights = np.concatenate([batch.weights for batch in batches])
        if np.count_nonzero(all_weights) < (model.settings.k if isinstance(self._init, str) else 1):
            if len(rows):
                self._pending_batches = batches
            return False
        all_rows = np.concatenate([batch.rows for batch in batches])
        if model.settings.half_life is not None and not model.settings.frozen:
            # The order of the rows matters, so the centers must describe the start of the stream.
            indices = np.flatnonzero(all_weights)[: model.warmup_row_count]
            all_rows, all_weights = all_rows[indices], all_weights[indices]
        centers = choose_centers(self._init, all_rows, all_weights, model.settings)
        model.seed_centers(all_rows, all_weights, centers)
        summaries = [
            model.score_batch(batch.rows, batch.times, batch.weights)[1]
            for batch in self._pending_batches
        ]
        self._pending_batches = []
        for summary in summaries:
            model.apply_summary(summary)
        return True
