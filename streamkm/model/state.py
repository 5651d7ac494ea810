"""Everything that a model stores, apart from its sample."""

import statistics

import msgspec
import numpy as np

from streamkm.config.model_settings import ModelSettings
from streamkm.errors import SnapshotError
from streamkm.model import arrays
from streamkm.model.activity import ActivityRow, PartitionActivity
from streamkm.model.bursts import BurstState
from streamkm.model.clock import JUMP_VOTES, PartitionClock, StreamClock
from streamkm.model.drift import DriftDetector
from streamkm.model.k_schedule import KSchedule
from streamkm.model.population import PopulationDrift
from streamkm.model.schedule import RefitSchedule
from streamkm.model.scorer import Scorer
from streamkm.model.signals import SIGNALS
from streamkm.model.trajectories import Trajectories


class ModelState(msgspec.Struct):
    """The "model" section of a snapshot. The encoded field names are the stored format.

    Attributes:
        scorer: The centers, scale and thresholds.
        drift_detector: The drift baseline and the recent windows.
        weights: (k,) each cluster's decayed event weight.
        radii: (k,) each cluster's root mean squared distance, in the scorer's space.
        generation_starts: (k,) the event count at which each cluster's generation began.
        min_versions: (k,) the first scorer version whose summaries apply to that generation.
        drift_counts: The number of drift notices, by signal.
        schedule: Decides when to refit.
        partitions: The activity of each input partition.
        retired_generations: The last generation of each cluster number that a lower k removed.
        k_schedule: Decides when an automatic k is reviewed and changed.
        age: The half-lives that have passed.
        clock: Stream time, when the half-life is a duration.
        decayed_event_count: The size of the remembered stream.
        event_count: All events so far.
        outlier_count: The outliers among them.
        reseed_count: New generations so far.
        cost_sum: The decayed sum of squared distances.
        cost_event_count: The decayed number of events in `cost_sum`.
        population: The drift baseline of a model that learns from sweeps, after warm-up.
        trajectories: The motion filters, while they run.
        change_position: The event count when the scorer last stopped fitting the stream, if ever.
        bursts: The provisional, accepted and rejected bursts of outliers.
    """

    scorer: Scorer = msgspec.field(name="view")
    drift_detector: DriftDetector = msgspec.field(name="watch")
    weights: np.ndarray
    radii: np.ndarray
    generation_starts: np.ndarray = msgspec.field(name="born")
    min_versions: np.ndarray = msgspec.field(name="stamps")
    drift_counts: dict[str, int] = msgspec.field(name="drifts")
    schedule: RefitSchedule
    partitions: dict[int, PartitionActivity] = msgspec.field(default_factory=dict, name="sources")
    retired_generations: dict[int, int] = msgspec.field(default_factory=dict, name="retired")
    k_schedule: KSchedule = msgspec.field(default_factory=KSchedule)
    age: float = 0.0
    clock: StreamClock = msgspec.field(default_factory=StreamClock)
    decayed_event_count: float = msgspec.field(default=0.0, name="memory")
    event_count: int = msgspec.field(default=0, name="events")
    outlier_count: int = msgspec.field(default=0, name="outliers")
    reseed_count: int = msgspec.field(default=0, name="reseeds")
    cost_sum: float = msgspec.field(default=0.0, name="cost")
    cost_event_count: float = msgspec.field(default=0.0, name="costed")
    population: PopulationDrift | None = None
    trajectories: Trajectories | None = None
    change_position: int | None = None
    bursts: BurstState = msgspec.field(default_factory=BurstState)

    @classmethod
    def create_blank(cls, settings: ModelSettings) -> ModelState:
        """Return the state of a model that has seen no rows."""
        k, scorer = settings.k, Scorer.create_blank(settings)
        return cls(
            scorer=scorer,
            drift_detector=DriftDetector.create_blank(scorer),
            weights=np.zeros(k),
            radii=np.zeros(k),
            generation_starts=np.zeros(k, np.int64),
            min_versions=np.zeros(k, np.int64),
            drift_counts=dict.fromkeys(SIGNALS, 0),
            schedule=RefitSchedule(),
        )

    def create_rng(self) -> np.random.Generator:
        """Return a generator that depends only on the seed and the position in the stream."""
        scorer = self.scorer
        return np.random.default_rng([scorer.settings.seed, self.event_count, scorer.version])

    @classmethod
    def from_bytes(cls, data: bytes) -> ModelState:
        """Decode a stored state, and check the shape of every array.

        Raises:
            SnapshotError: `data` is corrupt.
        """
        state = arrays.decode_msgpack(data, cls)
        expected = cls.create_blank(state.scorer.settings)
        detector, expected_detector = state.drift_detector, expected.drift_detector
        for scorer, expected_scorer in (
            (state.scorer, expected.scorer),
            (detector.baseline_scorer, expected_detector.baseline_scorer),
        ):
            scorer.validate_layout()
            expected_scorer.cluster_order = scorer.cluster_order  # its length varies
        arrays.check_layout(state, expected)
        if state.population is not None:
            state.population.validate_layout(state.scorer)
        if state.trajectories is not None:
            blank_trajectories = Trajectories.create_blank(*state.scorer.centers.shape)
            arrays.check_layout(state.trajectories, blank_trajectories)
        if (pending := detector.pending_refit) is not None:
            arrays.check_layout(pending.inverse_deviations, expected_detector.inverse_deviations)
            arrays.check_layout(pending.is_reseeded, expected.scorer.is_active)
        for activity in state.partitions.values():
            arrays.check_layout(activity, PartitionActivity.create_blank(len(state.weights), 0))
        if state.drift_counts.keys() != expected.drift_counts.keys():
            raise SnapshotError(
                f"Corrupt snapshot: drift signals={list(state.drift_counts)}, expected "
                f"{list(SIGNALS)}."
            )
        if state.clock.time is None:
            state.clock = _migrate_clock(arrays.decode_msgpack(data, _Format1State), state)
        return state


class _Format1Partition(msgspec.Struct):
    probes: list[float] = []  # the latest event times


class _Format1State(msgspec.Struct):
    """The fields that held stream time in snapshot format 1."""

    time: float | None = None
    partitions: dict[int, _Format1Partition] = msgspec.field(default_factory=dict, name="sources")


def _migrate_clock(stored: _Format1State, state: ModelState) -> StreamClock:
    """Convert format 1 times. Each rests on five events, so few votes are needed to overturn it."""
    clock = StreamClock(time=stored.time)
    for partition, stored_partition in stored.partitions.items():
        if stored_partition.probes:
            counts = state.partitions[partition].statistics[ActivityRow.DECAYED_COUNT]
            decayed_count = max(float(counts.sum()), 1.0)
            votes = min(decayed_count, JUMP_VOTES / 2)
            clock.partitions[partition] = PartitionClock(
                time=statistics.median_low(stored_partition.probes),
                event_count=votes,
                decayed_count=decayed_count,
                weight=votes,
            )
            clock.event_count += votes
    return clock
