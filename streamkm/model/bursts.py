"""What a model remembers about bursts of outliers, and how that restricts a refit.

A refit may give a burst a center, which is then provisional. It may not let a normal cluster absorb
the burst. The `provisional` module decides later whether the burst becomes normal.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from streamkm.config.model_settings import ModelSettings
from streamkm.model import kernel
from streamkm.model.arrays import Array
from streamkm.model.jit import jit_fastmath
from streamkm.model.layout import Statistic
from streamkm.model.outlier_log import (
    MIN_PERIOD_SHARE,
    PERIOD_COUNT,
    OutlierColumn,
    OutlierLog,
    find_active_periods,
)
from streamkm.model.scorer import Scorer

_DAY_SECONDS = 86400.0
# Without event times, a period is this many events, or this share of a longer half-life.
_MIN_PERIOD_EVENTS, _PERIOD_HALF_LIVES = 10_000, 0.1
# The first period is shorter, so that a daily job falls well inside each later one.
_FIRST_PERIOD_FRACTION = 0.75
# A new center's weight can be the sum of many periods, so only this share counts for the first.
_INITIAL_WEIGHT_SHARE = 1 / 4
_OUTLIER_SHARE_EVENTS = 32  # the time constant of `outlier_shares`
_MAX_OUTLIER_SHARE = 1 / 2  # with more, a center does not learn
# Rows are similar within this many cluster radii, or this share of their distance to the clusters.
_SIMILAR_RADII, _SIMILAR_DISTANCE_SHARE = 2, 1 / 2


def get_period_half_lives(settings: ModelSettings) -> float:
    """Return the length of a period in half-lives; infinite for a model that never forgets."""
    if settings.half_life is None:
        return math.inf
    if settings.timed:
        return min(1.0, _DAY_SECONDS / settings.half_life)
    return max(_PERIOD_HALF_LIVES, _MIN_PERIOD_EVENTS / settings.half_life)


def get_period_seconds(settings: ModelSettings) -> float:
    """Return the length of a period of a model whose half-life is a duration."""
    return min(_DAY_SECONDS, settings.half_life or math.inf)


class ClusterTraffic(msgspec.Struct, kw_only=True):
    """The traffic of one provisional cluster. Ages are in half-lives.

    Attributes:
        generation: The generation that this describes.
        period_end: The model's age at which the present period ends.
        weight: The event weight in the present period.
        peak_weight: The highest weight of an earlier period.
        period_count: The successive earlier periods with traffic.
    """

    generation: int
    period_end: float
    weight: float = 0.0
    peak_weight: float = 0.0
    period_count: int = 0

    @property
    def has_traffic(self) -> bool:
        """Whether the present period has more than isolated events."""
        return self.weight > MIN_PERIOD_SHARE * self.peak_weight

    @property
    def has_lasted(self) -> bool:
        """Whether the cluster has had traffic in `PERIOD_COUNT` successive periods."""
        return self.period_count + self.has_traffic >= PERIOD_COUNT

    def start_period(self, age: float, period: float) -> None:
        """End the present period. A gap in the stream counts as no further period."""
        self.period_count = self.period_count + 1 if self.has_traffic else 0
        self.peak_weight, self.weight = max(self.peak_weight, self.weight), 0.0
        self.period_end += period * (1 + (age - self.period_end) // period)


class BurstState(msgspec.Struct):
    """The stored state of provisional, accepted and rejected bursts.

    Attributes:
        traffic: By the number of each provisional cluster.
        pinned_generations: The generation of each cluster that was created for accepted rows. It
            keeps its center until it is empty, however small it is.
        rejected_rows: Examples of events that must never be learned, each with d values.
        normal_centers: (k, d) The centers from before the first present provisional cluster.
        normal_generations: Their generations.
        next_review_age: The model's age at which the outlier log is next searched.
        start_age: The model's age when its units or columns last changed; None just after that.
        outlier_shares: (k,) The share of outliers among the latest events nearest to each center.
    """

    traffic: dict[int, ClusterTraffic] = {}
    pinned_generations: dict[int, int] = {}
    rejected_rows: list[list[float]] = []
    normal_centers: list[list[float]] = []
    normal_generations: list[int] = []
    next_review_age: float = 0.0
    start_age: float | None = 0.0
    outlier_shares: np.ndarray | None = None

    def exclude_edges(self, tables: Array, is_provisional: Array) -> Array:
        """Return `tables` without the weight of the inliers that are the edge of a burst.

        While most events near a center are outliers, the others must not draw it toward them.

        Args:
            tables: (slices, k, d + STATISTIC_COUNT) A summary's tables. They are not modified.
            is_provisional: (k,) The clusters that describe a burst, and may follow it.
        """
        shares = self.outlier_shares
        if shares is None or shares.shape != is_provisional.shape:
            shares = self.outlier_shares = np.zeros(len(is_provisional))
        return _exclude_edges(tables, is_provisional, shares)

    def convert_rows(self, convert: Callable[[Array], Array]) -> None:
        """Follow a change of the model's units or columns, which `convert` applies to rows."""
        self.rejected_rows = convert_examples(self.rejected_rows, convert)
        self.normal_centers, self.normal_generations, self.start_age = [], [], None

    def find_pinned(self, scorer: Scorer) -> Array:
        """Return (k,) the clusters of `scorer` that are in `pinned_generations`."""
        is_pinned = np.zeros(len(scorer.generations), bool)
        for cluster, generation in self.pinned_generations.items():
            if cluster < len(is_pinned):
                is_pinned[cluster] = scorer.generations[cluster] == generation
        return is_pinned

    def record_scorer(self, old: Scorer, new: Scorer, weights: Array, age: float) -> None:
        """Make `traffic` describe the provisional clusters of `new`, which replaces `old`.

        Args:
            old: The earlier scorer. A part of one of its provisional clusters continues its count.
            new: The model's scorer.
            weights: (k,) The weights of its clusters.
            age: The model's age.
        """
        clusters, earlier = np.flatnonzero(new.is_provisional).tolist(), self.traffic
        if not clusters:
            self.normal_centers, self.normal_generations = [], []
        elif not old.is_provisional.any():
            self.normal_centers = old.centers.tolist()
            self.normal_generations = old.generations.tolist()
        self.traffic = {}
        for j in clusters:
            generation = int(new.generations[j])
            if j in earlier and earlier[j].generation == generation:
                self.traffic[j] = earlier[j]
                continue
            weight = _INITIAL_WEIGHT_SHARE * float(weights[j])
            period_end = age + _FIRST_PERIOD_FRACTION * get_period_half_lives(new.settings)
            traffic = ClusterTraffic(generation=generation, period_end=period_end, weight=weight)
            result = old.assign_rows(new.centers[j : j + 1])
            parent = earlier.get(int(result.cluster[0]))
            if parent is not None and parent.period_count and not result.outlier[0]:
                traffic.period_end, traffic.period_count = parent.period_end, parent.period_count
                traffic.weight, traffic.peak_weight = 0.0, weight
            self.traffic[j] = traffic


@jit_fastmath
def _exclude_edges(tables: Array, is_provisional: Array, outlier_shares: Array) -> Array:
    result = tables.copy()
    for s in range(len(tables)):
        for j in range(len(outlier_shares)):
            outlier_count = tables[s, j, Statistic.OUTLIER_COUNT]
            count = outlier_count + tables[s, j, Statistic.INLIER_COUNT]
            excess = outlier_count - count * outlier_shares[j]
            outlier_shares[j] += excess / max(count, _OUTLIER_SHARE_EVENTS)
            if outlier_shares[j] > _MAX_OUTLIER_SHARE and not is_provisional[j]:
                result[s, j, Statistic.WEIGHT_SUM] = 0
    return result


@dataclass(frozen=True, kw_only=True)
class BurstRules:
    """The view of a model's bursts that one refit needs.

    Attributes:
        state: The model's burst state.
        log: Its outlier log.
        now: Stream time in seconds, or None without event times.
        age: The model's age in half-lives.
        is_enabled: Whether new groups of outliers count as bursts. They do not while the model
            is too new to know what is normal, or is fitted to a whole data set.
    """

    state: BurstState
    log: OutlierLog
    now: float | None
    age: float
    is_enabled: bool

    @property
    def has_times(self) -> bool:
        """Whether event times can tell a burst from a lasting change of a normal cluster."""
        return self.is_enabled and self.now is not None

    def find_rejected(self, scorer: Scorer, rows: Array) -> Array:
        """Return (n,) whether each of `rows` (n, d) is similar to a rejected row."""
        if not self.state.rejected_rows or not len(rows):
            return np.zeros(len(rows), bool)
        return find_similar_rows(scorer, rows, np.array(self.state.rejected_rows))

    def find_lasting(self, scorer: Scorer, points: Array) -> Array:
        """Return (n,) whether outliers like `points` (n, p) have lasted for long enough.

        If the model or its units are newer than that, they must have occurred throughout.
        """
        start_age = self.state.start_age
        if self.now is None or start_age is None or self.age <= start_age or not len(points):
            return np.zeros(len(points), bool)
        period = get_period_seconds(scorer.settings)
        period *= min(
            1.0, (self.age - start_age) / get_period_half_lives(scorer.settings) / PERIOD_COUNT
        )
        log = self.log.get_recent(self.now, period)
        log_points = scorer.to_filled_points(log[:, : OutlierColumn.WEIGHT])
        return np.asarray(
            find_active_periods(points, log_points, log, now=self.now, period=period).all(0)
        )


def convert_examples(
    examples: list[list[float]], convert: Callable[[Array], Array]
) -> list[list[float]]:
    """Return the stored rows `examples` after `convert`, which takes an array (n, d)."""
    return convert(np.array(examples)).tolist() if examples else []


def copy_normal_scorer(scorer: Scorer) -> Scorer:
    """Return `scorer` without its provisional clusters, unless it has no others."""
    is_normal = scorer.is_active & ~scorer.is_provisional
    normal = scorer.copy()
    if is_normal.any():
        normal.set_active_clusters(is_normal)
    return normal


def compute_similarity_radii(scorer: Scorer, points: Array) -> Array:
    """Return (n,) the distance within which a point is similar to each outlier in `points`."""
    is_normal = copy_normal_scorer(scorer).is_active
    squared = kernel.assign_points(points, np.ones(len(points)), scorer.center_points[is_normal])[1]
    cluster_radius = np.median(scorer.get_spreads().radii[is_normal])
    radii = np.maximum(_SIMILAR_RADII * cluster_radius, _SIMILAR_DISTANCE_SHARE * np.sqrt(squared))
    return np.asarray(radii)


def find_similar_rows(scorer: Scorer, rows: Array, examples: Array) -> Array:
    """Return (n,) whether each of `rows` (n, d) is similar to one of the outliers `examples`."""
    points, example_points = scorer.to_filled_points(rows), scorer.to_filled_points(examples)
    nearest, squared, _, _ = kernel.assign_points(points, np.ones(len(points)), example_points)
    return np.asarray(squared <= compute_similarity_radii(scorer, example_points)[nearest] ** 2)
