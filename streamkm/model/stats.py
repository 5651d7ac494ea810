"""The measurements that a model reports to metrics and to the status page."""

from dataclasses import dataclass

from streamkm.model.arrays import Array


@dataclass(frozen=True)
class ModelStats:
    """A copy of a model's totals and measurements.

    Attributes:
        events: The number of events so far.
        outliers: The number of outliers among them.
        reseeds: The number of new generations so far.
        drifts: The number of drift notices, by signal.
        inertia: The decayed mean squared distance before learning, capped at each threshold.
        weight_sum: The size of the decayed stream, or the number of entities.
        shares: (k,) each cluster's share of the decayed stream.
        radii: (k,) the root mean squared distance to each center.
        movement: (k,) each center's shift from the drift baseline, in radii. For a moving cluster,
            the length of its path since the motion started.
        feature_shift: (d,) each column's shift from the drift baseline, in standard deviations.
        drift: The score of each signal; 1 is significant.
        moving_clusters: The clusters that are in continuous motion.
    """

    events: int
    outliers: int
    reseeds: int
    drifts: dict[str, int]
    inertia: float
    shares: Array
    radii: Array
    movement: Array
    feature_shift: Array
    drift: dict[str, float]
    weight_sum: float = 0.0
    moving_clusters: tuple[int, ...] = ()
