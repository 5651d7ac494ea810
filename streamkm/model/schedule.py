"""Decides when the model is refitted, from counts of events and work. No clock is read.

A *routine* refit runs at an interval that grows while refits gain little, or on request. An
*urgent* one runs when outliers or inertia accumulate above their usual rates. Each kind has a token
bucket of work (see `search`), which events refill, so that refits take a bounded share of the CPU.
"""

import math

import msgspec

from streamkm.config.model_settings import ModelSettings
from streamkm.model.refit import RefitResult
from streamkm.model.search import MIN_POINTS_PER_CLUSTER

# The capacity of each token bucket, and its refill rate as a share of the work of scoring.
_ROUTINE_CAPACITY, _ROUTINE_REFILL_SHARE = 2e8, 0.04
_URGENT_CAPACITY, _URGENT_REFILL_SHARE = 2e9, 0.25
_URGENT_REFILL_PER_EVENT = 20  # so that a model with very cheap scoring can still adapt
_SEARCH_BUDGET = 6e7  # work
_MIN_SEARCH_PASSES = 20  # over the smallest subsample: a few rounds, however large k is
_MIN_CORESET_ROWS, _CORESET_ROWS_PER_CLUSTER = 2048, 64  # a cluster's radius is then within 9%
_EVENTS_PER_CORESET_ROW = 4

MAX_INTERVAL_GROWTH = 6  # the factor by which the routine interval backs off
_USEFUL_GAIN = 0.05  # of one cluster's cost: resets the routine interval
_URGENT_GAIN = 0.5  # of one cluster's cost: such a refit is charged to the urgent bucket

_OUTLIER_RATE_EVENTS = 256  # the time constant of `recent_outlier_rate`
_MIN_EXCESS_OUTLIERS = 5.0  # fewer cannot form a group
# The excess inertia that makes a refit urgent, as a share of the remembered stream's inertia. It is
# higher while the urgent bucket is empty.
_EXCESS_INERTIA_SHARE, _THROTTLED_EXCESS_INERTIA_SHARE = 0.004, 0.012
_THROTTLED_REQUEST_DIVISOR = 32  # then a request also waits for 1/32 of the remembered events
# The CUSUM reference values lie above the measured rates, so that the sums drain without a change.
_INERTIA_SLACK, _OUTLIER_SLACK, _MIN_OUTLIER_RATE = 1.04, 1.5, 0.001
_MAX_ACCEPTED_INERTIA_RATIO = 1.5  # of the stream's inertia to the sample's
_THRESHOLD_BACKOFF = 1.5  # after a refit that did not help, a sum must grow by this factor


class Cusum(msgspec.Struct):
    """A one-sided cumulative sum (CUSUM) of a quantity's excess over its reference value.

    Attributes:
        reference: The amount per event that counts as usual.
        level: The cumulative excess; never negative.
        backoff_threshold: The level that must be passed after a refit that did not reduce it.
        total: The plain sum of the quantity since the last refit.
    """

    reference: float = msgspec.field(default=0.0, name="usual")
    level: float = 0.0
    backoff_threshold: float = msgspec.field(default=0.0, name="bar")
    total: float = 0.0

    def add_batch(self, amount: float, event_count: int) -> None:
        """Add the sum `amount` of the quantity over `event_count` events."""
        self.total += amount
        level = self.level + amount - event_count * self.reference
        self.level = level if level > 0 else 0.0
        if self.backoff_threshold > _THRESHOLD_BACKOFF * self.level:
            self.backoff_threshold = _THRESHOLD_BACKOFF * self.level

    def exceeds_threshold(self, threshold: float) -> bool:
        """Return whether the level is above both `threshold` and `backoff_threshold`."""
        return self.level > threshold and self.level > self.backoff_threshold

    def record_refit(self, reference: float, *, is_resolved: bool) -> None:
        """Set a new `reference`. Reset the level if the refit removed its cause, or back off."""
        self.reference, self.total = reference, 0.0
        if is_resolved:
            self.level = 0.0
        self.backoff_threshold = _THRESHOLD_BACKOFF * self.level


class RefitSchedule(msgspec.Struct):
    """The state that decides when the next refit runs.

    Attributes:
        outlier_cusum: Of the outlier count.
        inertia_cusum: Of the squared distance.
        cost_variation: The squared distance's coefficient of variation, at the last refit.
        events_since_refit: Events since the last refit.
        interval: Events between routine refits.
        routine_tokens: The work left in the routine bucket; negative after an expensive refit.
        urgent_tokens: The same for the urgent bucket.
        is_requested: Drift, an empty cluster or a new setting calls for a refit.
        recent_outlier_rate: The share of outliers among the latest events.
        paused_until: The model's event count before which the sample is too small for a refit.
    """

    outlier_cusum: Cusum = msgspec.field(default_factory=Cusum, name="pile")
    inertia_cusum: Cusum = msgspec.field(default_factory=Cusum, name="strain")
    cost_variation: float = msgspec.field(default=1.0, name="variation")
    events_since_refit: int = msgspec.field(default=0, name="since")
    interval: float = 0.0
    routine_tokens: float = msgspec.field(default=_ROUTINE_CAPACITY, name="routine")
    urgent_tokens: float = msgspec.field(default=_URGENT_CAPACITY, name="urgent")
    is_requested: bool = msgspec.field(default=False, name="asked")
    recent_outlier_rate: float = msgspec.field(default=0.0, name="blind")
    paused_until: int = 0

    def record_batch(
        self, event_count: int, outlier_count: float, cost: float, row_work: float
    ) -> None:
        """Refill the token buckets and update the sums.

        Args:
            event_count: The batch's events that the current scorer scored.
            outlier_count: The outliers among them.
            cost: The sum of their squared distances, each capped at its threshold.
            row_work: The work of scoring one event.
        """
        routine_refill = event_count * _ROUTINE_REFILL_SHARE * row_work
        urgent_refill = event_count * (_URGENT_REFILL_PER_EVENT + _URGENT_REFILL_SHARE * row_work)
        self.routine_tokens = min(_ROUTINE_CAPACITY, self.routine_tokens + routine_refill)
        self.urgent_tokens = min(_URGENT_CAPACITY, self.urgent_tokens + urgent_refill)
        excess_outliers = outlier_count - event_count * self.recent_outlier_rate
        self.recent_outlier_rate += excess_outliers / max(event_count, _OUTLIER_RATE_EVENTS)
        self.outlier_cusum.add_batch(outlier_count, event_count)
        self.inertia_cusum.add_batch(cost, event_count)

    def is_due(
        self, settings: ModelSettings, decayed_event_count: float, is_warming_up: bool
    ) -> bool:
        """Return whether to refit now. During warm-up, only the interval counts."""
        is_interval_over = self.events_since_refit >= self.interval
        if is_warming_up:
            return is_interval_over
        if (self.is_requested or is_interval_over) and self.routine_tokens > 0:
            return True
        return self._is_urgent(settings, decayed_event_count)

    def _is_urgent(self, settings: ModelSettings, decayed_event_count: float) -> bool:
        outliers, inertia = self.outlier_cusum, self.inertia_cusum
        # Without a half-life, the thresholds grow with the stream, which bounds the refits already.
        has_tokens = self.urgent_tokens > 0 or settings.half_life is None
        # The level that noise alone can reach, in units of one event's usual cost.
        noise_level = self.cost_variation * min(200.0, 0.02 * decayed_event_count + 20)
        share = _EXCESS_INERTIA_SHARE if has_tokens else _THROTTLED_EXCESS_INERTIA_SHARE
        max_inertia = inertia.reference * max(noise_level, decayed_event_count * share)
        min_wait = decayed_event_count / _THROTTLED_REQUEST_DIVISOR
        if self.is_requested and (has_tokens or self.events_since_refit > min_wait):
            # A request ignores the backoff: an empty cluster, for example, can now be reused.
            return outliers.level > _MIN_EXCESS_OUTLIERS or inertia.level > max_inertia
        half_segment = 0.5 * settings.min_segment_share * decayed_event_count
        max_outliers = max(_MIN_EXCESS_OUTLIERS, half_segment)
        return outliers.exceeds_threshold(max_outliers) or inertia.exceeds_threshold(max_inertia)

    def compute_max_rows(self, settings: ModelSettings, *, has_changed: bool) -> float:
        """Return the size of the coreset for a refit on a stream.

        Refits follow each other closely while the stream changes, and a precise result would soon
        be outdated. So the work of each is in proportion to the events since the last one. A model
        that never forgets is refitted on its whole sample, because its result is final. So is one
        whose stream has not changed: centers that share a segment would otherwise keep converging
        after the refit, which looks like drift.
        """
        if settings.half_life is None or not has_changed:
            return math.inf
        min_rows = max(_MIN_CORESET_ROWS, _CORESET_ROWS_PER_CLUSTER * settings.k)
        return max(min_rows, self.events_since_refit / _EVENTS_PER_CORESET_ROW)

    def compute_search_budget(self, k: int, row_work: float) -> float:
        """Return the work that one local search over `k` clusters may do."""
        return max(_SEARCH_BUDGET, _MIN_SEARCH_PASSES * MIN_POINTS_PER_CLUSTER * k * row_work)

    def record_refit(
        self,
        result: RefitResult,
        *,
        is_warming_up: bool,
        is_sample_complete: bool,
        row_work: float,
        decayed_event_count: float,
    ) -> None:
        """Charge a refit to its bucket, and set the next interval and reference values.

        Args:
            result: The refit's result.
            is_warming_up: Whether the model was warming up.
            is_sample_complete: Whether the sample held every event of the stream.
            row_work: The work of scoring one event.
            decayed_event_count: The size of the remembered stream, which is the shortest interval.
        """
        settings, calibration = result.scorer.settings, result.calibration
        is_interval_over = self.events_since_refit >= self.interval
        is_urgent = self._is_urgent(settings, decayed_event_count)
        is_routine = (is_interval_over or self.is_requested) and not is_urgent
        is_useful = is_warming_up or result.gain > _USEFUL_GAIN / settings.k

        if is_useful or (result.has_searched and is_sample_complete):
            self.interval = decayed_event_count
        elif is_routine and is_interval_over:
            refill_events = result.work / (_ROUTINE_REFILL_SHARE * row_work)
            longer_interval = min(MAX_INTERVAL_GROWTH * self.interval, refill_events)
            self.interval = max(longer_interval, decayed_event_count)

        if is_routine and not is_warming_up and result.gain < _URGENT_GAIN / settings.k:
            self.routine_tokens -= result.work
        else:
            self.urgent_tokens = max(self.urgent_tokens - result.work, -result.work)

        usual_cost = calibration.mean_cost
        if not is_useful and self.events_since_refit:
            # A higher inertia that the refit could not reduce becomes the usual one.
            stream_cost = self.inertia_cusum.total / self.events_since_refit
            usual_cost = max(usual_cost, min(stream_cost, _MAX_ACCEPTED_INERTIA_RATIO * usual_cost))
        self.inertia_cusum.record_refit(_INERTIA_SLACK * usual_cost, is_resolved=is_useful)
        self.outlier_cusum.record_refit(
            _OUTLIER_SLACK * calibration.outlier_rate + _MIN_OUTLIER_RATE,
            is_resolved=is_warming_up or bool(result.has_adopted.any()),
        )
        self.events_since_refit, self.is_requested = 0, False
        self.cost_variation = calibration.cost_variation
