"""Detects drift in a population of entities, by comparing whole sweeps with a baseline sweep.

Successive sweeps hold the same entities, so they are not the independent windows that
`DriftDetector` assumes. Both sweeps are scored with the baseline's scorer, so that centers which
follow a change do not hide it.
"""

import msgspec
import numpy as np

from streamkm.model.arrays import Array, check_layout, safe_divide
from streamkm.model.notice import Notice
from streamkm.model.notice_text import format_share_change
from streamkm.model.scorer import Scorer
from streamkm.model.update import compute_moments

# The changes that score 1, before the allowance for sampling noise.
_MAX_MOVED_SHARE = 0.15  # of the entities, in other clusters
_MAX_CENTER_SHIFT = 0.5  # standard deviations of a feature over all entities
_MAX_INERTIA_RATIO = 2.0
_MAX_OUTLIER_INCREASE = 0.05  # of the entities
_NOISE_ERRORS = 4  # standard errors
# Lifetime aggregates grow steadily, so they pass one baseline after another. A change continues
# such a trend if its direction is this similar, unless it is sudden: a score has risen in one sweep
# by this much, and by this many times as much as at the last drift.
_MIN_TREND_COSINE, _MIN_SUDDEN_STEP, _MIN_SUDDEN_STEP_RATIO = 0.5, 0.5, 4
_MAX_NOTICE_INTERVAL = 8  # in drifts of one trend


class SweepStatistics(msgspec.Struct):
    """A sweep's sample, as the baseline's scorer measures it.

    Attributes:
        counts: (k,) The sampled entities in each cluster.
        means: (k, d) Their mean.
        mean_cost: The mean squared distance, capped at the thresholds.
        outlier_share: The share of outliers.
    """

    counts: np.ndarray
    means: np.ndarray
    mean_cost: float
    outlier_share: float

    @classmethod
    def measure_rows(cls, scorer: Scorer, rows: Array) -> SweepStatistics:
        """Measure the sampled entities `rows` (n, d)."""
        result, rows = scorer.assign_rows(rows), scorer.prepare_rows(rows)
        k, inlier_weights = len(scorer.centers), (~result.outlier).astype(np.float64)
        counts, means, _ = compute_moments(rows, inlier_weights, result.cluster, k)
        mean_cost = float(scorer.compute_costs(result).mean())
        return cls(counts, means, mean_cost, float(result.outlier.mean()))

    @property
    def shares(self) -> Array:
        """(k,) Each cluster's share of the inliers."""
        return safe_divide(self.counts, self.counts.sum())


class Trend(msgspec.Struct, frozen=True):
    """Consecutive drifts in one direction.

    Attributes:
        direction: The change of each column's mean at the last one, as a unit vector.
        step: The largest rise of a score in the sweep that completed it.
        drift_count: Their number.
    """

    direction: list[float]
    step: float
    drift_count: int = 1

    def add_drift(self, direction: Array, step: float) -> Trend:
        """Return this trend continued by a drift, or the new trend that the drift starts."""
        is_sudden = step >= max(_MIN_SUDDEN_STEP, _MIN_SUDDEN_STEP_RATIO * self.step)
        is_similar = (
            len(self.direction) == len(direction)
            and direction @ self.direction >= _MIN_TREND_COSINE
        )
        drift_count = self.drift_count + 1 if is_similar and not is_sudden else 1
        return Trend(direction.tolist(), step, drift_count)


class PopulationDrift(msgspec.Struct):
    """The baseline sweep and the latest one.

    Attributes:
        scorer: The model as of the baseline.
        baseline: The sweep after the last drift, or after warm-up.
        latest: The latest sweep.
        trend: The drifts before the baseline.
    """

    scorer: Scorer
    baseline: SweepStatistics
    latest: SweepStatistics
    trend: Trend = msgspec.field(default_factory=lambda: Trend([], 0.0))

    @classmethod
    def from_rows(
        cls, scorer: Scorer, rows: Array, previous: PopulationDrift | None = None
    ) -> PopulationDrift:
        """Start a baseline from the sampled entities `rows` (n, d), in the trend of `previous`."""
        statistics = SweepStatistics.measure_rows(scorer, rows)
        trend = previous.trend if previous else Trend([], 0.0)
        return cls(scorer.copy(), statistics, statistics, trend)

    @property
    def has_drifted(self) -> bool:
        """Whether the latest sweep differs from the baseline, which must then be replaced."""
        return max(self.compute_scores().values()) >= 1

    def observe_rows(self, rows: Array, position: int) -> Notice | None:
        """Measure the next sweep's sample `rows` (n, d), at the event count `position`.

        Returns:
            A notice for a new drift, and for the 2nd, the 4th and every 8th of one trend.
        """
        old_scores = self.compute_scores()
        self.latest = SweepStatistics.measure_rows(self.scorer, rows)
        if not self.has_drifted:
            return None
        step = max(score - old_scores[name] for name, score in self.compute_scores().items())
        shift = self.compute_feature_shift()
        self.trend = self.trend.add_drift(safe_divide(shift, float(np.linalg.norm(shift))), step)
        drift_count = self.trend.drift_count
        is_due = drift_count.bit_count() == 1 or drift_count % _MAX_NOTICE_INTERVAL == 0
        return self.build_notice(position) if is_due else None

    def validate_layout(self, model_scorer: Scorer) -> None:
        """Raise `SnapshotError` unless the decoded arrays have the shapes of `model_scorer`'s."""
        self.scorer.validate_layout()
        check_layout(self.scorer.centers, model_scorer.centers, "population.centers")
        for statistics in (self.baseline, self.latest):
            check_layout(statistics.means, model_scorer.centers, "population.means")
            check_layout(statistics.counts, model_scorer.centers[:, 0], "population.counts")

    def compute_center_shifts(self) -> Array:
        """Return (k, d) the change of each cluster's mean, in the units of the rows."""
        is_in_both = (self.baseline.counts > 0) & (self.latest.counts > 0)
        return (self.latest.means - self.baseline.means) * is_in_both[:, None]  # type: ignore[no-any-return]

    def compute_feature_shift(self) -> Array:
        """Return (d,) the change of each column's mean, in standard deviations."""
        before, after = (each.shares @ each.means for each in (self.baseline, self.latest))
        return safe_divide(after - before, self.scorer.feature_deviations)

    def compute_scores(self) -> dict[str, float]:
        """Return the score of each signal, the most explanatory first. 1 is drift."""
        before, after = self.baseline, self.latest
        error = np.sqrt(1 / max(before.counts.sum(), 1) + 1 / max(after.counts.sum(), 1))
        moved_share = np.abs(after.shares - before.shares).sum() / 2
        cost_ratio = after.mean_cost / before.mean_cost if before.mean_cost else 1.0
        outlier_increase = max(after.outlier_share - before.outlier_share, 0)
        return {
            "centre": float(self._score_centers().max()),
            "share": float(moved_share / max(_MAX_MOVED_SHARE, _NOISE_ERRORS * error / 2)),
            "outliers": outlier_increase / _MAX_OUTLIER_INCREASE,
            "inertia": max(cost_ratio - 1, 0) / (_MAX_INERTIA_RATIO - 1),
        }

    def build_notice(self, position: int) -> Notice | None:
        """Return a notice if the latest sweep has drifted. `position` is the event count."""
        scores, before, after = self.compute_scores(), self.baseline, self.latest
        if not (signals := [name for name, score in scores.items() if score >= 1]):
            return None
        names, shifts = self.scorer.settings.names, self._standardize_shifts()
        cluster = int(np.abs(after.shares - before.shares).argmax())
        column = int(np.abs(self.compute_feature_shift()).argmax())
        details: dict[str, object]
        if signals[0] == "centre":
            cluster, column = map(
                int, np.unravel_index(self._score_centers().argmax(), shifts.shape)
            )
            shift = float(shifts[cluster, column])
            text = f"Centres moved: cluster {cluster} by {shift:+.1f} standard deviations"
            details = {
                "shifts": [{"cluster": cluster, "feature": names[column], "deviations": shift}]
            }
        elif signals[0] == "share":
            old, new = float(before.shares[cluster]), float(after.shares[cluster])
            text = f"Entity shares changed: cluster {cluster} {format_share_change(old, new)}"
            details = {"shares": [{"cluster": cluster, "before": old, "after": new}]}
        elif signals[0] == "outliers":
            old, new = before.outlier_share, after.outlier_share
            text = f"The share of outlying entities rose: {format_share_change(old, new)}"
            details = {"before": old, "after": new}
        else:
            details = {"ratio": after.mean_cost / before.mean_cost}
            text = f"Inertia over entities rose to {details['ratio']:.2f} times its baseline"
        return Notice(
            kind="drift",
            position=position,
            message=f"{text}. Features: {names[column]}.",
            signal=signals[0],
            clusters=(cluster,),
            features=(names[column],),
            details={"signals": signals, "scores": scores} | details,
        )

    def _standardize_shifts(self) -> Array:
        return safe_divide(self.compute_center_shifts(), self.scorer.feature_deviations)

    def _score_centers(self) -> Array:
        counts = np.maximum([self.baseline.counts, self.latest.counts], 1)
        limits = np.maximum(_MAX_CENTER_SHIFT, _NOISE_ERRORS * np.sqrt((1 / counts).sum(axis=0)))
        return np.abs(self._standardize_shifts()) / limits[:, None]  # type: ignore[no-any-return]
