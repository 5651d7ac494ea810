"""Decides, event by event, when the model's evidence is enough for an incident.

Each channel has a one-sided cumulative sum (CUSUM; Page, "Continuous Inspection Schemes", 1954) of
its evidence above twice its usual rate. An extreme event adds as much as several outliers.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamkm.alerting.evidence import Records
from streamkm.model.jit import jit_exact

_MAX_COUNTERS = 64  # more channels share counters, which bounds the snapshot's size
_MIN_COMPONENT_RATIO = 0.5  # an event counts in each column with this part of its largest deviation
_BASELINE_EVENTS = 100_000  # the length of the moving average of a channel's usual rate
_PRIOR_RATE, _PRIOR_EVENTS = 0.01, 100  # that average before any evidence
_MAX_BASELINE_RATE = 0.03  # of an incident's events, so that it does not become the baseline
_BASELINE_FACTOR = 2  # evidence up to this multiple of the usual rate is noise
_TIMEOUT_EVENTS, _INTERVAL_EVENTS = 30, 100  # on a slow stream, a timeout lasts this many events
_CRITICAL_FACTOR = 5  # far events, in multiples of outliers.incident_events

EXTREME_WEIGHT = 10  # in outliers; the default of outliers.incident_events
_EXTREME_WARMUP_EVENTS, _MIN_EXTREME_SCORE = 512, 10.0
# An extreme score exceeds the highest ordinary one by a factor in this range. The factor is that
# score over a typical outlier's, to this power, so it is large for a heavy tail.
_MIN_EXTREME_FACTOR, _MAX_EXTREME_FACTOR, _TAIL_EXPONENT = 2.0, 10.0, 2.5
_TAIL_EVENTS, _TYPICAL_OUTLIERS = 1_000_000, 100  # the memories of those two scores
_EXTREME_TAIL_GROWTH = 1.25  # so that a second extreme event is still extreme
_MAX_ISOLATED_LEVEL = 3  # above this sum, an event is part of a burst, and not of the tail

# The two dtypes are the stored format: one `_STREAM_DTYPE`, followed by the counters.
_STREAM_DTYPE = np.dtype(
    [
        ("position", "<f8"),  # the events so far
        ("interval", "<f8"),  # the seconds between two of them
        ("interval_position", "<f8"),  # the start of the next measurement of `interval`
        ("interval_time", "<f8"),
        ("tail_score", "<f8"),
        ("typical_log_score", "<f8"),
        ("outlier_count", "<f8"),
    ]
)
_COUNTER_DTYPE = np.dtype(
    [
        ("level", "<f8"),  # the cumulative sum
        ("position", "<f8"),  # of its last evidence
        ("time", "<f8"),
        ("timeout", "<f8"),
        ("usual_weight", "<f8"),  # the decayed sum of its evidence
        ("unreported_count", "<f8"),
        ("far_count", "<f8"),
    ]
)


def select_incident_records(state: bytearray, records: Records, threshold: int) -> Records:
    """Return the records at which a cumulative sum is at `threshold`, and update `state`.

    Args:
        state: The sums. Empty at first.
        records: The next records of the stream. Each `position` is the number of events since the
            record before it. They are changed: a selected record's `count` includes the evidence
            that led to it, and its `channel`, `timeout` and `is_critical` are final.
        threshold: The setting outliers.incident_events.
    """
    counter_count = min(2 * records["values"].shape[1], _MAX_COUNTERS)
    size = _STREAM_DTYPE.itemsize + counter_count * _COUNTER_DTYPE.itemsize
    if len(state) != size:
        state[:] = bytes(size)
    records["timeout"] += records["duration"]
    is_selected = _accumulate_evidence(
        np.frombuffer(state, _STREAM_DTYPE, 1),
        np.frombuffer(state, _COUNTER_DTYPE, offset=_STREAM_DTYPE.itemsize),
        # Plain arrays, since each width of `records` would be compiled separately.
        tuple(records[name].astype(float) for name in ("time", "position", "weight", "strength")),
        records["is_far"].copy(),
        records["direction"].copy(),
        results := np.column_stack(
            [records[name] for name in ("channel", "count", "timeout", "is_critical")]
        ),
        threshold,
    )
    records["channel"], records["count"], records["timeout"], records["is_critical"] = results.T
    records["timeout"] -= records["duration"]
    return records[is_selected]


def convert_state(state: bytearray, sources: NDArray[np.intp]) -> bytearray:
    """Return the `state` of `select_incident_records` for other feature columns.

    A blank state would take the evidence of an ongoing incident for the usual rate.

    Args:
        state: The sums of the old columns.
        sources: (d,) The old index of each new column, or -1 for an added one.
    """
    if not state:
        return state
    old_counters = np.frombuffer(state, _COUNTER_DTYPE, offset=_STREAM_DTYPE.itemsize)
    counters = np.zeros(min(2 * len(sources), _MAX_COUNTERS), _COUNTER_DTYPE)
    channels = np.flatnonzero(sources.repeat(2) >= 0)
    old_channels = 2 * sources[channels // 2] + channels % 2
    counters[channels % len(counters)] = old_counters[old_channels % len(old_counters)]
    return state[: _STREAM_DTYPE.itemsize] + counters.tobytes()


@jit_exact
def _advance_stream(stream: np.void, event_count: float, time: float, timeout: float) -> None:
    stream["position"] += event_count
    stream["tail_score"] *= math.exp(-event_count / _TAIL_EVENTS)
    measured_count = stream["position"] - stream["interval_position"]
    if stream["interval_position"] == 0 or measured_count >= _INTERVAL_EVENTS:
        if stream["interval_position"]:  # a pause or a wrong time can only raise it gradually
            interval = abs(time - stream["interval_time"]) / measured_count
            stream["interval"] = min(interval, max(4 * stream["interval"], timeout))
        stream["interval_position"], stream["interval_time"] = stream["position"], time


@jit_exact
def _is_extreme(stream: np.void, score: float) -> bool:
    tail_ratio = stream["tail_score"] / math.exp(stream["typical_log_score"])
    factor = min(max(tail_ratio**_TAIL_EXPONENT, _MIN_EXTREME_FACTOR), _MAX_EXTREME_FACTOR)
    limit = max(factor * stream["tail_score"], _MIN_EXTREME_SCORE)
    limit *= 1 + 2 * _EXTREME_WARMUP_EVENTS / stream["position"]  # an early tail is still growing
    return bool(stream["position"] > _EXTREME_WARMUP_EVENTS and score > limit)


@jit_exact
def _learn_tail(stream: np.void, score: float, is_extreme: bool) -> None:
    if is_extreme:
        score = _EXTREME_TAIL_GROWTH * max(stream["tail_score"], _MIN_EXTREME_SCORE / 2)
    stream["tail_score"] = max(stream["tail_score"], score)
    stream["outlier_count"] = min(stream["outlier_count"] + 1, _TYPICAL_OUTLIERS)
    difference = math.log(max(score, 1.0)) - stream["typical_log_score"]
    stream["typical_log_score"] += difference / stream["outlier_count"]


@jit_exact
def _drain_counter(counter: np.void, position: float, time: float) -> float:
    """Subtract the usual evidence since the counter's last. Return the events in between."""
    event_count: float = position - counter["position"]
    counter["usual_weight"] *= math.exp(-event_count / _BASELINE_EVENTS)
    remembered_count = -_BASELINE_EVENTS * math.expm1(-position / _BASELINE_EVENTS)
    weight = counter["usual_weight"] + _PRIOR_RATE * _PRIOR_EVENTS
    counter["level"] -= _BASELINE_FACTOR * event_count * weight / (remembered_count + _PRIOR_EVENTS)
    if counter["level"] <= 0 or abs(time - counter["time"]) > counter["timeout"]:
        counter["level"] = counter["unreported_count"] = counter["far_count"] = 0
    counter["position"], counter["time"] = position, time
    return event_count


@jit_exact
def _accumulate_evidence(
    streams: NDArray[np.void],
    counters: NDArray[np.void],
    inputs: tuple[NDArray[np.float64], ...],
    is_far: NDArray[np.bool_],
    directions: NDArray[np.float32],
    results: NDArray[np.float64],
    threshold: int,
) -> NDArray[np.bool_]:
    stream, (times, event_counts, weights, scores) = streams[0], inputs
    is_selected = np.zeros(len(times), np.bool_)
    min_level = threshold - 0.5  # the nearest whole number of outliers
    for index, time in enumerate(times):
        channel, count, timeout, _ = results[index]
        _advance_stream(stream, max(event_counts[index], 1), time, timeout)
        timeout = max(timeout, _TIMEOUT_EVENTS * stream["interval"])
        is_extreme = is_far[index] and _is_extreme(stream, scores[index])
        max_magnitude = previous_level = 0.0
        for component in directions[index]:
            max_magnitude = max(max_magnitude, abs(component))
        for column, component in enumerate(directions[index]):
            if not abs(component) >= _MIN_COMPONENT_RATIO * max_magnitude:
                continue
            column_channel = 2 * column + (component < 0)
            counter = counters[column_channel % len(counters)]
            if counter["position"] == stream["position"]:
                continue  # two of its channels share this counter
            event_count = _drain_counter(counter, stream["position"], time)
            previous_level = max(previous_level, counter["level"])
            counter["level"] += weights[index] + is_extreme * (EXTREME_WEIGHT - 1)
            is_incident = counter["level"] >= min_level
            max_usual_weight = _MAX_BASELINE_RATE * event_count if is_incident else np.inf
            counter["usual_weight"] += min(weights[index], max_usual_weight)
            counter["level"], counter["timeout"] = min(counter["level"], threshold), timeout
            counter["unreported_count"] += count
            counter["far_count"] += count * is_far[index]
            if is_incident and (column_channel == channel or not is_selected[index]):
                is_selected[index], results[index, 0] = True, column_channel
                results[index, 1], results[index, 2] = counter["unreported_count"], timeout
                is_sustained = counter["far_count"] >= _CRITICAL_FACTOR * threshold
                results[index, 3] = is_extreme or is_sustained
        if is_selected[index]:
            for counter in counters:
                counter["unreported_count"] *= counter["position"] != stream["position"]
        if previous_level < _MAX_ISOLATED_LEVEL:
            _learn_tail(stream, scores[index], is_extreme)
    return is_selected
