"""Compares each value with the history of its own series: one feature of one entity.

A series has several signals: its value, moving averages, the residuals from its daily and weekly
cycles and from a correlated feature, and its volatility. Each signal keeps the range that it has
covered, and deviates when it leaves that range by a margin. A range needs no assumption about the
distribution, so a heavy tail only widens it.

The result depends only on the entity's own events in their order, and never on the model. The
compiled functions share this file with their constants, because numba's cache notices changes to a
function's own file only.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamkm.model.jit import jit_exact

type Floats = NDArray[np.float64]

DAY_SECONDS = 86400.0
CALM_EVENTS = 24  # a deviation has ended after this many ordinary values
WARMUP_EVENTS = 100  # a signal only learns from its first values
_SLOTS_PER_DAY = 48
_SLOT_SECONDS = DAY_SECONDS / _SLOTS_PER_DAY
_MEAN_SLOTS = 15 * _SLOTS_PER_DAY  # today and two weeks
_EXTREME_SLOTS = 3 * _SLOTS_PER_DAY  # today and two days
_FIRST_DAY_MARGIN = 3.0  # until then, the daily cycle itself widens the range
# The range of a few independent averages is too narrow. After this many, the margin is still twice
# its final value.
_EARLY_RANGE_SPANS = 16
_RANGE_HALF_LIFE_DAYS, _RANGE_HALF_LIFE_EVENTS = 56, 8000  # the longer of the two applies
# An excursion of up to this fraction of the range is learned. A larger one is a fault, and widens
# the range by only `_FAULT_GROWTH`, so that a repeat deviates too.
_MAX_LEARNED_GROWTH, _FAULT_GROWTH = 0.5, 0.2
_SPIKE_LEARNING_RATE = 0.1  # of a spike's excess, so that a constant series can get a range
# Of the excess of a fault, for each recent one, so that a series of bursts is learned.
_REPEAT_LEARNING_RATE, _REPEAT_HALF_LIFE = 0.25, 2 * DAY_SECONDS
# A residual is mostly 0, so its range is at least this multiple of the noise, and this fraction of
# the value's range.
_MIN_NOISE_MULTIPLE, _MIN_RANGE_FRACTION = 3.0, 0.2
# A deviation continues down to this fraction of its margin. It ends at once when three values in a
# row are below this fraction of their average's excess, since that average would lag.
_HYSTERESIS_FRACTION, _RECOVERY_FRACTION = 0.5, 0.1
_RELATIVE_TOLERANCE = 1e-9  # covers the rounding errors of a constant series
_NOISE_EVENTS, _CORRELATION_EVENTS = 1000, 10_000  # the lengths of two moving averages
_MIN_CORRELATION = 0.8
# A residual above this multiple of the noise is ignored if the last two days reached the same
# value at this time, to within the noise plus this fraction of the residual.
_RECURRENCE_NOISE_MULTIPLE, _RECURRENCE_TOLERANCE = 4.0, 0.25
# A deviation that has lasted this long has a usual strength, averaged over this many events. One
# that exceeds it by this factor and this many margins is another fault on top of it.
_ESTABLISHED_SECONDS, _STRENGTH_EVENTS = 6 * 3600, 100
_SUPERIMPOSED_FACTOR, _SUPERIMPOSED_MARGINS = 2.0, 2.0
# A series can be shifted from last week without deviating, while other entities keep that shift's
# incident open. A deviation of this multiple of the shift is another fault too.
_SHIFT_FACTOR, _MIN_SHIFT_SLOTS = 3.0, 4
# A jump in time of more than this many seconds and intervals needs this many events in a row.
_JUMP_SECONDS, _JUMP_INTERVALS, _JUMP_EVENTS = DAY_SECONDS, 100, 3


class Source(IntEnum):
    """What a signal averages."""

    VALUE = 0
    DAILY = 1  # the distance from what two of the last seven days reached at this time of day
    WEEKLY = 2  # the distance from the last two weeks at this time of the week
    CHANGE = 3  # the absolute difference from the previous value
    CORRELATION = 4  # the residual of a regression on the most correlated other feature


# Each signal's source, the events in its moving average, its margin as a fraction of its range, and
# the margin that is added for each factor of e in the number of series. The last is largest for
# the signals that one spike can move. The first two signals bound the ranges of the residuals.
_SIGNALS = np.array(
    [
        (Source.VALUE, 1, 0.08, 0.2),
        (Source.VALUE, 4, 0.15, 0.04),
        (Source.VALUE, 16, 0.15, 0.04),
        (Source.DAILY, 1, 0.2, 0.5),
        (Source.DAILY, 4, 0.25, 0.02),
        (Source.DAILY, 16, 0.12, 0.05),
        (Source.WEEKLY, 16, 0.4, 0.04),
        (Source.CHANGE, 48, 0.1, 0.2),
        (Source.CORRELATION, 16, 0.4, 0.04),
    ],
    [("source", np.int64), ("span", np.int64), ("margin", float), ("margin_slope", float)],
)
_SMOOTHED_SIGNAL, _SIGNAL_COUNT, _SOURCE_COUNT = 1, len(_SIGNALS), len(Source)

# The two dtypes are the stored format. All of their fields are float64, and start at 0.
_SIGNAL_DTYPE = np.dtype(
    [
        ("count", float),
        ("first_time", float),
        ("previous_inputs", float, 2),
        ("average", float),
        ("low", float),  # the learned range
        ("high", float),
        ("recent_low", float),  # the range of the averages that have not been learned yet
        ("recent_high", float),
        ("calm_countdown", float),  # above 0 during a deviation
        ("deviation_time", float),  # when that deviation started
        ("repeat_count", float),  # the decayed number of deviations before it
    ]
)
_SERIES_DTYPE = np.dtype(
    [
        ("count", float),
        ("time", float),
        ("interval", float),  # the moving average of the seconds between events
        ("jump_count", float),
        ("value", float),
        ("noise", float),  # the moving average of `Source.CHANGE`
        ("mean", float),
        ("deviation_time", float),  # when the latest deviation of any signal started
        ("last_deviation_time", float),
        ("usual_strength", float),  # the moving average during that deviation
        ("slot_count", float),  # the events in the present slot
        ("signals", float, (_SIGNAL_COUNT, _SIGNAL_DTYPE.itemsize // 8)),
        ("slot_means", float, _MEAN_SLOTS),  # three ring buffers, with NaN for an empty slot
        ("slot_lows", float, _EXTREME_SLOTS),
        ("slot_highs", float, _EXTREME_SLOTS),
    ]
)
_SERIES_WIDTH = _SERIES_DTYPE.itemsize // 8
_SIGNALS_START = _SERIES_DTYPE.fields["signals"][1] // 8  # type: ignore[index]
_SIGNALS_STOP = _SERIES_DTYPE.fields["slot_means"][1] // 8  # type: ignore[index]

type Series = np.void  # of `_SERIES_DTYPE`
type Signal = np.void  # of `_SIGNAL_DTYPE`


class Comparison(NamedTuple):
    """n events against the baselines of their b features. Each array has the shape (n, b).

    Attributes:
        strengths: The largest excess of a signal over its range, in margins. It is negative
            below the range, and 0 for an ordinary value.
        expected: The usual values.
        intervals: The usual seconds between two values of each series.
        is_superimposed: Whether the value is far beyond a deviation or a shift that has lasted.
    """

    strengths: Floats
    expected: Floats
    intervals: Floats
    is_superimposed: NDArray[np.bool_]


def copy_series(source: Floats, target: Floats, sources: list[int], source_count: int) -> None:
    """Copy baselines between two tables' states (n, width), for a change of features.

    Args:
        source: The old state, with `source_count` series in each row.
        target: The new state, whose series are empty.
        sources: For each new series, the old one that it continues, or a negative number.
        source_count: The number of old series.
    """
    old, new = (
        state[:, state.shape[1] - count * get_series_width(count) :].reshape(
            (len(state), count, get_series_width(count)), copy=False
        )
        for state, count in ((source, source_count), (target, len(sources)))
    )
    kept = np.flatnonzero(np.array(sources) >= 0)
    origins = np.array(sources, int)[kept]
    new[:, kept, :_SERIES_WIDTH] = old[:, origins, :_SERIES_WIDTH]
    new[:, kept[:, None], _SERIES_WIDTH + kept] = old[:, origins[:, None], _SERIES_WIDTH + origins]


def get_series_width(feature_count: int) -> int:
    """Return the float64 values of one series' state, which ends with its covariances."""
    return _SERIES_WIDTH + feature_count


def compare_with_baselines(
    state: Floats,
    rows: NDArray[np.int64],
    *,
    times: Floats,
    values: Floats,
    is_rejected: NDArray[np.bool_],
    series_count: int,
) -> Comparison:
    """Compare events with their entities' baselines in order, and update the baselines.

    Args:
        state: The entity table. Each row ends with the state of its b series.
        rows: (n,) The row of each event's entity, or a negative number if it has none.
        times: (n,) Epoch seconds.
        values: (n, b) In the model's units, with NaN for a missing value.
        is_rejected: (n, b) Whether a deviation is a known fault, which must not be learned.
        series_count: The number of series in the stream. More series need stronger evidence.
    """
    margins = _SIGNALS["margin"] + _SIGNALS["margin_slope"] * math.log(series_count)
    strengths, expected, intervals = np.zeros((3, *values.shape))
    comparison = Comparison(strengths, expected, intervals, np.zeros(values.shape, bool))
    _compare_events(
        state,
        rows,
        np.array(times, np.float64),
        np.array(values, np.float64, order="C"),
        np.array(is_rejected, order="C"),
        margins,
        comparison,
    )
    return comparison


@jit_exact
def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@jit_exact
def _advance_time(block: Floats, series: Series, time: float) -> bool:
    """Move a series to `time`. Return False if that time is not credible yet."""
    elapsed = time - series["time"]
    is_jump = abs(elapsed) > max(_JUMP_SECONDS, _JUMP_INTERVALS * series["interval"])
    if series["count"] > 1 and is_jump:
        series["jump_count"] += 1
        if series["jump_count"] < _JUMP_EVENTS:
            return False
    series["jump_count"] = 0
    if series["count"] == 0 or (is_jump and elapsed < 0):
        for index in range(len(block)):
            block[index] = np.nan if _SIGNALS_STOP <= index < _SERIES_WIDTH else 0.0
        series["time"] = time
    elif elapsed > 0:
        old_slot, new_slot = int(series["time"] // _SLOT_SECONDS), int(time // _SLOT_SECONDS)
        for slot in range(max(old_slot, new_slot - _MEAN_SLOTS) + 1, new_slot + 1):
            series["slot_count"] = 0
            series["slot_means"][slot % _MEAN_SLOTS] = np.nan
            series["slot_lows"][slot % _EXTREME_SLOTS] = np.nan
            series["slot_highs"][slot % _EXTREME_SLOTS] = np.nan
        interval = series["interval"] or elapsed  # one long pause must not replace it
        series["interval"] = interval + (min(elapsed, 4 * interval) - interval) / CALM_EVENTS
        series["time"] = time
    return True


@jit_exact
def _get_past_mean(series: Series, days: int) -> float:
    """Return the mean at this time `days` ago, interpolated between two slots, or NaN."""
    position = series["time"] / _SLOT_SECONDS - days * _SLOTS_PER_DAY - 0.5
    slot = math.floor(position)
    before: float = series["slot_means"][slot % _MEAN_SLOTS]
    after: float = series["slot_means"][(slot + 1) % _MEAN_SLOTS]
    if np.isnan(before) or np.isnan(after):
        return after if np.isnan(before) else before
    return float(before + (after - before) * (position - slot))


@jit_exact
def _compute_daily_band(series: Series) -> tuple[float, float]:
    """Return the second lowest and second highest mean of the last seven days at this time.

    One outage therefore has no effect, and both weekdays and weekends are inside the band. It
    also covers what the last two weeks reached on this day. With fewer than three days it covers
    them all, and with none it is NaN.
    """
    lowest = second_lowest = np.inf
    highest = second_highest = -np.inf
    day_count = 0
    for days in range(1, 8):
        mean = _get_past_mean(series, days)
        if not np.isnan(mean):
            day_count += 1
            lowest, second_lowest = min(lowest, mean), _clamp(mean, lowest, second_lowest)
            highest, second_highest = max(highest, mean), _clamp(mean, second_highest, highest)
    if day_count < 3:
        return (lowest, highest) if day_count else (np.nan, np.nan)
    last_week, earlier = _get_past_mean(series, 7), _get_past_mean(series, 14)
    if np.isnan(last_week + earlier):
        return second_lowest, second_highest
    return min(second_lowest, max(last_week, earlier)), max(second_highest, min(last_week, earlier))


@jit_exact
def _compute_weekly_residual(series: Series, value: float) -> float:
    """Return the distance from the range of three predictions, or NaN in the first eight days."""
    yesterday, last_week = _get_past_mean(series, 1), _get_past_mean(series, 7)
    adjusted = last_week + yesterday - _get_past_mean(series, 8)  # follows a change of level
    earlier = _get_past_mean(series, 14)
    earlier = yesterday if np.isnan(earlier) else earlier
    if np.isnan(adjusted):
        return np.nan
    low, high = min(last_week, earlier, adjusted), max(last_week, earlier, adjusted)
    return value - _clamp(value, low, high)


@jit_exact
def _is_recurring(series: Series, value: float, residual: float) -> bool:
    """Return whether a large `residual` also occurred near this time on the last two days."""
    if not abs(residual) > _RECURRENCE_NOISE_MULTIPLE * series["noise"]:
        return False
    tolerance = _RECURRENCE_TOLERANCE * abs(residual) + series["noise"]
    extremes = series["slot_highs"] if residual > 0 else series["slot_lows"]
    slot, known_day_count = int(series["time"] // _SLOT_SECONDS), 0
    for days in (1, 2):
        is_known = is_reached = False
        for neighbor in range(slot - 1, slot + 2):
            extreme = extremes[(neighbor - days * _SLOTS_PER_DAY) % _EXTREME_SLOTS]
            is_known |= not np.isnan(extreme)
            is_reached |= (value - extreme) * np.sign(residual) <= tolerance
        if is_known and not is_reached:
            return False
        known_day_count += is_known
    return known_day_count > 0


@jit_exact
def _add_to_slot(series: Series, value: float) -> None:
    slot = int(series["time"] // _SLOT_SECONDS)
    means, lows, highs = series["slot_means"], series["slot_lows"], series["slot_highs"]
    mean_index, index = slot % _MEAN_SLOTS, slot % _EXTREME_SLOTS
    if series["slot_count"] == 0:
        means[mean_index] = lows[index] = highs[index] = value
    series["slot_count"] += 1
    means[mean_index] += (value - means[mean_index]) / series["slot_count"]
    lows[index], highs[index] = min(lows[index], value), max(highs[index], value)


@jit_exact
def _update_average(signal: Signal, value: float, span: int, time: float) -> None:
    """Add a value. An average takes the median of three, so that one spike cannot move it."""
    previous = signal["previous_inputs"]
    if signal["count"] == 0:
        signal["first_time"], previous[0], previous[1] = time, value, value
    median = _clamp(value, min(previous[0], previous[1]), max(previous[0], previous[1]))
    limit = _clamp(signal["average"], signal["low"], signal["high"])
    if signal["calm_countdown"] and signal["average"] != limit:
        excess = signal["average"] - limit
        fractions = (
            (value - limit) / excess,
            (previous[0] - limit) / excess,
            (previous[1] - limit) / excess,
        )
        if max(fractions) < _RECOVERY_FRACTION:
            signal["average"] = limit
    previous[0], previous[1] = value, previous[0]
    signal["count"] += 1
    step = 1 / min(signal["count"], span)
    signal["average"] += step * ((median if span > 1 else value) - signal["average"])
    if signal["count"] <= span:
        signal["recent_low"] = signal["recent_high"] = signal["average"]
    signal["recent_low"] = min(signal["recent_low"], signal["average"])
    signal["recent_high"] = max(signal["recent_high"], signal["average"])


@jit_exact
def _limit_growth(signal: Signal, excess: float, width: float, span: int) -> float:
    """Return how far an excursion by `excess` extends a range of `width`."""
    if excess <= _MAX_LEARNED_GROWTH * width:
        return max(excess, 0.0)
    rate: float = min(_REPEAT_LEARNING_RATE * signal["repeat_count"], 1.0)
    if span == 1:
        return max(_MAX_LEARNED_GROWTH * width, max(rate, _SPIKE_LEARNING_RATE) * excess)
    return max(_FAULT_GROWTH * width, rate * excess)


@jit_exact
def _learn_recent_range(signal: Signal, width: float, span: int) -> None:
    signal["high"] += _limit_growth(signal, signal["recent_high"] - signal["high"], width, span)
    signal["low"] -= _limit_growth(signal, signal["low"] - signal["recent_low"], width, span)
    signal["recent_low"] = signal["recent_high"] = _clamp(
        signal["average"], signal["low"], signal["high"]
    )


@jit_exact
def _test_signal(
    series: Series, signals: NDArray[np.void], index: int, margin: float, is_rejected: bool
) -> float:
    """Return a signal's strength, as in `Comparison`, and update its range."""
    signal, source, span = signals[index], _SIGNALS[index]["source"], _SIGNALS[index]["span"]
    time, average = series["time"], signal["average"]
    is_seasonal = source in (Source.DAILY.value, Source.WEEKLY.value)
    is_first_day = time - signal["first_time"] < DAY_SECONDS
    if signal["count"] < WARMUP_EVENTS + span or (is_first_day and source != Source.VALUE):
        signal["low"], signal["high"] = signal["recent_low"], signal["recent_high"]
        return 0.0
    width = max(signal["high"] - signal["low"], _RELATIVE_TOLERANCE * (1 + abs(series["mean"])))
    if source != Source.VALUE:
        value_width = signals[_SMOOTHED_SIGNAL]["high"] - signals[_SMOOTHED_SIGNAL]["low"]
        width = max(width, _MIN_NOISE_MULTIPLE * series["noise"], _MIN_RANGE_FRACTION * value_width)
    excess = average - _clamp(average, signal["low"], signal["high"])
    margin *= 1 + _EARLY_RANGE_SPANS * span / signal["count"]
    strength = excess / (width * (_FIRST_DAY_MARGIN if is_first_day else margin))
    if excess == 0:
        half_lives = series["interval"] / (_RANGE_HALF_LIFE_DAYS * DAY_SECONDS)
        decay = math.log(2) * min(half_lives, 1 / _RANGE_HALF_LIFE_EVENTS)
        signal["low"] += decay * (average - signal["low"])
        signal["high"] += decay * (average - signal["high"])

    # A range grows only after a deviation, or else it would follow a slow ramp.
    is_ending = signal["calm_countdown"] == 1
    if abs(strength) > (_HYSTERESIS_FRACTION if signal["calm_countdown"] else 1):
        if signal["calm_countdown"] == 0:
            half_lives = (time - signal["deviation_time"]) / _REPEAT_HALF_LIFE
            repeat_count = (signal["repeat_count"] + 1) * 0.5**half_lives
            signal["deviation_time"], signal["repeat_count"] = (
                time,
                repeat_count * (not is_rejected),
            )
        signal["calm_countdown"] = CALM_EVENTS
        # A level that lasts a day is the new normal. The slots learn it for the seasonal signals.
        if time - signal["deviation_time"] > DAY_SECONDS and not (is_seasonal or is_rejected):
            _learn_recent_range(signal, np.inf, span)
            signal["calm_countdown"] = 0
        return float(strength)
    signal["calm_countdown"] = max(signal["calm_countdown"] - 1, 0)
    if is_ending or (signal["calm_countdown"] == 0 and signal["count"] % CALM_EVENTS == 0):
        _learn_recent_range(signal, np.inf if is_first_day else width, span)
    return 0.0


@jit_exact
def _exceeds_lasting_shift(series: Series, direction: float) -> bool:
    """Return whether the value is far beyond a shift in the six hours before its deviation."""
    means, week_slots = series["slot_means"], 7 * _SLOTS_PER_DAY
    end_slot = int(series["deviation_time"] // _SLOT_SECONDS) - 1  # averages deviate with a delay
    total_shift, slot_count = 0.0, 0
    for slot in range(end_slot - int(_ESTABLISHED_SECONDS // _SLOT_SECONDS), end_slot):
        shift = direction * (means[slot % _MEAN_SLOTS] - means[(slot - week_slots) % _MEAN_SLOTS])
        if shift <= series["noise"]:
            return False
        if not np.isnan(shift):
            total_shift, slot_count = total_shift + shift, slot_count + 1
    distance: float = direction * (series["value"] - _get_past_mean(series, 7))
    return slot_count >= _MIN_SHIFT_SLOTS and distance > _SHIFT_FACTOR * total_shift / slot_count


@jit_exact
def _is_superimposed(series: Series, strength: float) -> bool:
    """Return whether a deviation's `strength` is far above its usual one, and update that."""
    if series["time"] - series["last_deviation_time"] > CALM_EVENTS * series["interval"]:
        series["deviation_time"], series["usual_strength"] = series["time"], abs(strength)
    series["last_deviation_time"] = series["time"]
    limit = _SUPERIMPOSED_FACTOR * series["usual_strength"] + _SUPERIMPOSED_MARGINS
    is_established = series["time"] - series["deviation_time"] > _ESTABLISHED_SECONDS
    if is_established and abs(strength) > limit:
        return True
    # It rises quickly, because a deviation's first strength is only 1.
    step = 1 / (CALM_EVENTS if abs(strength) > series["usual_strength"] else _STRENGTH_EVENTS)
    series["usual_strength"] += step * (abs(strength) - series["usual_strength"])
    return not is_established and _exceeds_lasting_shift(series, np.sign(strength))


@jit_exact
def _compute_correlation_residual(blocks: Floats, offsets: Floats, feature: int) -> float:
    """Return the residual of a regression, given (b,) the values' `offsets` from their means."""
    covariances = blocks[:, _SERIES_WIDTH:]
    best_fit, residual = _MIN_CORRELATION**2 * covariances[feature, feature], np.nan
    for other in range(len(offsets)):
        slope = covariances[feature, other] / covariances[other, other]
        if other != feature and slope * covariances[feature, other] > best_fit:
            best_fit = slope * covariances[feature, other]
            residual = offsets[feature] - slope * offsets[other]
    return residual


@jit_exact
def _compare_value(
    block: Floats, value: float, inputs: Floats, margins: Floats, is_rejected: bool
) -> tuple[float, float, float, bool]:
    """Update one series. `inputs` has its correlation residual, and receives the other sources.

    Returns:
        The strength of the other signals, that of the correlation, the expected value, and whether
        the value is part of a deviation or of a daily job.
    """
    series = block[:_SERIES_WIDTH].view(_SERIES_DTYPE)[0]
    signals = block[_SIGNALS_START:_SIGNALS_STOP].view(_SIGNAL_DTYPE)
    low, high = _compute_daily_band(series)
    expected = series["mean"] if np.isnan(low) else (low + high) / 2
    residual = np.nan if np.isnan(low) else value - _clamp(value, low, high)
    change = abs(value - series["value"]) if series["count"] else 0.0
    inputs[Source.VALUE.value], inputs[Source.CHANGE.value] = value, change
    inputs[Source.DAILY.value] = residual
    inputs[Source.WEEKLY.value] = _compute_weekly_residual(series, value)
    series["count"] += 1
    series["value"] = value
    series["noise"] += (change - series["noise"]) / min(series["count"], _NOISE_EVENTS)
    strength = correlation_strength = 0.0
    is_deviating = not is_rejected and _is_recurring(series, value, residual)
    for index in range(0 if is_deviating else _SIGNAL_COUNT):  # a daily job changes no signal
        signal, source = signals[index], _SIGNALS[index]["source"]
        if np.isnan(inputs[source]):
            continue
        _update_average(signal, inputs[source], _SIGNALS[index]["span"], series["time"])
        if source == Source.CHANGE and is_deviating:  # or it would outlast the deviation
            signal["average"] = _clamp(signal["average"], signal["low"], signal["high"])
        signal_strength = _test_signal(series, signals, index, margins[index], is_rejected)
        if source == Source.CORRELATION:
            correlation_strength = signal_strength
            continue
        is_deviating |= signal["calm_countdown"] > 0 and source != Source.CHANGE
        if abs(signal_strength) > abs(strength):
            strength = signal_strength
    _add_to_slot(series, expected if is_rejected and strength else value)
    return strength, correlation_strength, expected, is_deviating


@jit_exact
def _compare_events(
    state: Floats,
    rows: NDArray[np.int64],
    times: Floats,
    values: Floats,
    is_rejected: NDArray[np.bool_],
    margins: Floats,
    out: Comparison,
) -> None:
    feature_count = values.shape[1]
    width = _SERIES_WIDTH + feature_count
    inputs, offsets = np.empty(_SOURCE_COUNT), np.empty(feature_count)
    for event in range(len(rows)):
        if rows[event] < 0:
            continue
        blocks = state[rows[event]][-feature_count * width :].reshape(feature_count, width)
        for feature in range(feature_count):
            series = blocks[feature][:_SERIES_WIDTH].view(_SERIES_DTYPE)[0]
            is_usable = not np.isnan(values[event, feature]) and _advance_time(
                blocks[feature], series, times[event]
            )
            offsets[feature] = values[event, feature] - series["mean"] if is_usable else np.nan
        is_deviating, correlated_feature, correlated_strength = False, 0, 0.0
        for feature in range(feature_count):
            if np.isnan(offsets[feature]):
                continue
            inputs[Source.CORRELATION.value] = _compute_correlation_residual(
                blocks, offsets, feature
            )
            strength, correlation_strength, expected, has_deviation = _compare_value(
                blocks[feature],
                values[event, feature],
                inputs,
                margins,
                is_rejected[event, feature],
            )
            out.strengths[event, feature], out.expected[event, feature] = strength, expected
            is_deviating |= strength != 0 or has_deviation
            if abs(correlation_strength) > abs(correlated_strength):
                correlated_feature, correlated_strength = feature, correlation_strength
        # A broken correlation cannot tell which of its features is at fault, so it comes last.
        if not is_deviating:
            out.strengths[event, correlated_feature] = correlated_strength
        for feature in range(feature_count):
            block = blocks[feature]
            series = block[:_SERIES_WIDTH].view(_SERIES_DTYPE)[0]
            out.intervals[event, feature] = series["interval"]
            strength = out.strengths[event, feature]
            if strength:
                out.is_superimposed[event, feature] = _is_superimposed(series, strength)
            if is_deviating:  # the broken correlation must not outlast the deviation either
                block[_SIGNALS_START:_SIGNALS_STOP].view(_SIGNAL_DTYPE)[-1]["average"] = 0
            elif not np.isnan(offsets[feature]):
                step = 1 / min(series["count"], _CORRELATION_EVENTS)
                series["mean"] += step * offsets[feature]
                for other in range(feature_count):
                    product = (1 - step) * offsets[feature] * offsets[other]
                    if not np.isnan(product):
                        block[_SERIES_WIDTH + other] += step * (
                            product - block[_SERIES_WIDTH + other]
                        )
