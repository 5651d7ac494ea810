"""Fits a model to sweeps of entities. A sweep replaces the sample, so each entity counts once."""

from functools import partial

import numpy as np

from streamkm.model import auto_k, update
from streamkm.model.arrays import Array
from streamkm.model.model import Model
from streamkm.model.notice import Notice
from streamkm.model.population import PopulationDrift
from streamkm.model.search import LLOYD_TOLERANCE, Clustering, LocalSearch
from streamkm.model.summary import SweepSummary

_MAX_LLOYD_ITERATIONS = 30
# Another local optimum moves many entities at once, so it must save this share of the inertia.
_MIN_SWAP_GAIN = 0.02
_OVERFIT_FACTOR = 2  # times k / n: the further share that few entities allow by chance
# Less than on a stream, which must withstand bursts: however active an entity is, it is one row.
_WINSORIZED_FRACTION = 0.005
_MAX_NO_IMPROVEMENT = 4  # failed swaps in each sweep


class SweepLearner:
    """Keeps the latest sweep of each partition, and fits a model to their union.

    Entities are partitioned by a hash, so the partitions that have reported represent the rest.
    """

    def __init__(self) -> None:
        self._samples: dict[int, SweepSummary] = {}  # the latest with a sample, by partition
        self._latest: dict[int, SweepSummary] = {}
        self._unlearned_count = 0

    def apply_sweep(self, model: Model, summary: SweepSummary) -> list[Notice]:
        """Seed or refit `model`, and return its notices. A summary may be lost or repeated."""
        self._latest[summary.partition] = summary
        notices = []
        if summary.sample is not None and summary.sample.shape[1] == len(model.settings.names):
            self._samples[summary.partition] = summary
            self._unlearned_count += 1
            if self._unlearned_count >= summary.partition_count or model.state.population is None:
                self._unlearned_count = 0
                notices = self._learn_samples(model)
        if not model.settings.frozen:
            self._set_member_counts(model)
        return notices

    def _learn_samples(self, model: Model) -> list[Notice]:
        rows, weights = self._merge_samples(len(model.reservoir.rows))
        if not len(rows):
            return []
        if not (is_seeded := model.is_seeded):
            model.seed_centers(rows, weights)
        state = model.state
        rows, notices = state.scorer.prepare_rows(rows), []
        is_warming_up = len(rows) < min(model.warmup_row_count, weights.sum() + 1)
        if is_seeded and is_warming_up and weights.sum() < state.decayed_event_count / 2:
            return []  # such as an imported model whose table is still nearly empty
        population = state.population
        if population is not None and (notice := population.observe_rows(rows, state.event_count)):
            state.drift_counts[str(notice.signal)] += 1
            notices.append(notice)
        has_drifted = population is not None and population.has_drifted
        if not model.settings.frozen:
            model.reservoir.replace_rows(rows, weights, state.age)
            refit = partial(self._refit_model, model, rows, weights, is_warming_up=is_warming_up)
            is_k_reviewed = model.settings.is_k_auto and is_seeded
            notices += auto_k.refit_on_sweep(model, refit) if is_k_reviewed else refit()
            state = model.state  # a change of k replaces it
        if not is_seeded:
            state.scorer.generations[:] = state.reseed_count = 0
            notices = []
        is_comparable = state.population is not None and np.array_equal(
            state.population.scorer.generations, state.scorer.generations
        )
        if is_warming_up:
            state.population = None
        elif has_drifted or not is_comparable:
            state.population = PopulationDrift.from_rows(state.scorer, rows, population)
        return notices

    def _merge_samples(self, max_rows: int) -> tuple[Array, Array]:
        """Return at most `max_rows` rows (n, d), and (n,) the entities that each represents."""
        rows, weights = [], []
        for _, summary in sorted(self._samples.items()):
            assert summary.sample is not None
            sample = summary.sample[: max(max_rows // len(self._samples), 1)]
            rows.append(sample)
            weights.append(np.full(len(sample), max(summary.entity_count / max(len(sample), 1), 1)))
        return np.concatenate(rows), np.concatenate(weights)

    def _refit_model(
        self, model: Model, rows: Array, weights: Array, *, is_warming_up: bool
    ) -> list[Notice]:
        state = model.state
        notices = model.refit_on_rows(
            rows,
            weights,
            is_warming_up=is_warming_up,
            winsorized_fraction=_WINSORIZED_FRACTION,
            optimizer=_run_lloyd,
            max_no_improvement=_MAX_NO_IMPROVEMENT,
            min_swap_gain=_MIN_SWAP_GAIN
            + _OVERFIT_FACTOR * model.settings.cluster_count / len(rows),
        )
        scorer = state.scorer
        result = scorer.assign_rows(rows)
        state.weights[:] = np.bincount(result.cluster, weights, len(state.weights))
        update.update_rarities(state.weights, scorer.cluster_parameters)
        costs = scorer.compute_costs(result) * scorer.space.distance_unit**2
        state.cost_sum, state.cost_event_count = float(np.average(costs, weights=weights)), 1.0
        state.decayed_event_count = float(weights.sum())
        return notices

    def _set_member_counts(self, model: Model) -> None:
        """Replace the clusters' estimated weights with exact counts, if all are current."""
        summaries, generations = self._latest.values(), model.generations.tolist()
        if all(
            each.generations == generations and sum(each.member_counts) == each.entity_count
            for each in summaries
        ) and any(each.entity_count for each in summaries):
            model.state.weights[:] = np.sum([each.member_counts for each in summaries], axis=0)


def _run_lloyd(search: LocalSearch, start: Clustering) -> Clustering:
    return search.run_lloyd(start, _MAX_LLOYD_ITERATIONS, LLOYD_TOLERANCE / len(start.centers))
