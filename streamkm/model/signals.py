"""Compiled statistics of the drift detector: recent windows of events against a baseline.

Terms, in the order in which they are computed:

* A *level* is an effect size that is 0 when nothing has changed: a center's shift in its own
  standard deviations, the logarithm of an inertia ratio, or the change in the square root of a
  share or of the outlier rate. The square root makes the sampling noise equal for all shares.
* The *band* of a level is the range that is known to be usual. It is [0, 0] unless the model learns
  weekly cycles. The *excess* is the part of a level outside its band.
* The *score* of a signal is its largest excess, scaled so that 1 means both a relevant effect size
  and `_SIGNIFICANT_ERRORS` standard errors. It uses the exponentially decayed recent sums.
* The *evidence* of a signal is the same excess in the latest window alone, in standard errors.
  Windows are independent, so a change-point test can run on successive values.

The enums index the arrays of `DriftDetector`. Their values are part of the snapshot format.
"""

from enum import IntEnum

import numpy as np

from streamkm.model.arrays import Array
from streamkm.model.jit import jit_fastmath
from streamkm.model.layout import STATISTIC_COUNT, Statistic

SIGNALS = ("centre", "inertia", "share", "outliers")  # the documented name of each `Signal`


class Signal(IntEnum):
    """The drift signals. A change in an earlier one can also explain the later ones."""

    CENTER = 0
    INERTIA = 1
    SHARE = 2
    OUTLIERS = 3


class Period(IntEnum):
    """The first axis of `tables`: the events that a table sums."""

    WINDOW = 0  # the window that is being filled
    RECENT = 1  # the completed windows, exponentially decayed
    BASELINE = 2


class ClusterCount(IntEnum):
    """The rows of `cluster_counts`. Expected counts come from each partition's baseline shares."""

    WINDOW_EXPECTED = 0
    RECENT_OBSERVED = 1
    RECENT_EXPECTED = 2
    RECENT_SQUARED_WEIGHTS = 3  # sum of squared decay factors of the inliers, for standard errors


class Counter(IntEnum):
    """The elements of `counters`."""

    WINDOW_EVENTS = 0
    IS_DEVIATING = 1  # 1 if the last window differed from the baseline, otherwise 0
    SETTLING_WINDOWS = 2  # windows left in which the bands widen to include an accepted change
    BASELINE_OUTLIERS = 3
    BASELINE_EVENTS = 4
    RECENT_OUTLIERS = 5
    RECENT_EVENTS = 6
    RECENT_SQUARED_WEIGHTS = 7  # sum of squared decay factors of the events, for standard errors
    RESTATEMENT_VARIANCE = 8  # the squared error that restating has left in the baseline's shares


class Band(IntEnum):
    """The rows of `bands`. The last two exist only when the model learns weekly cycles."""

    LOW = 0
    HIGH = 1
    WEEK_LOW = 2
    WEEK_HIGH = 3


class _Measure(IntEnum):
    """The columns of `results`, which has one row for each `Signal`."""

    SCORE = 0
    EVIDENCE = 1  # NaN if the window has no events of the cluster with the highest score


_SIGNAL_COUNT, _MEASURE_COUNT = len(Signal), len(_Measure)

# The baseline. While windows deviate from it, it stops growing early, so as not to absorb a change.
BASELINE_WINDOWS, _MIN_BASELINE_WINDOWS = 16, 1
_BASELINE_INLIERS, _MIN_BASELINE_INLIERS = 256.0, 32.0  # a rare cluster keeps adding up to these
_DEVIATING_SCORE, _DEVIATING_SHARE_SCORE = 0.85, 0.3
# Scores average several windows, so the first window after a change shows only in its evidence.
_DEVIATING_EVIDENCE = 3.5

# The decay of the recent sums at each window. A rare cluster decays more slowly, so that its sums
# hold about `_RECENT_INLIERS` events.
_RECENT_DECAY, _MAX_RECENT_DECAY = 0.7, 0.97
_RECENT_INLIERS = 48
_MIN_RECENT_COUNT, _MIN_BASELINE_COUNT = 12, 24  # inliers, for the normal approximation to hold

# The smallest effect sizes that count as drift.
MIN_CENTER_EFFECT = 0.6  # standard deviations in one feature
_MIN_POOLED_INERTIA_EFFECT, _MIN_CLUSTER_INERTIA_EFFECT = 0.15, 0.33  # log ratios: +16% and +39%
_MIN_SHARE_EFFECT = 0.095  # Cohen's w; it is 0.2 or more when a tenth of the traffic moves
_MIN_OUTLIER_EFFECT = 0.1  # from none to 1%, or from 5% to 10%
_SIGNIFICANT_ERRORS = 5.5  # standard errors; high, because every level is tested at every window
# The score from which a window's evidence is recorded. Outliers are diluted in their first window.
_MIN_EVIDENCE_SCORE, _MIN_OUTLIER_EVIDENCE_SCORE = 0.5, 0.2

_MIN_MEAN_COST = 1e-13  # below this, a cluster's squared distances are rounding errors
_HEAVY_TAIL_FACTOR = 1.2  # the baseline underestimates the variance of heavy-tailed costs

# The evidence of one window of additional outliers, so that a burst across two is not drift.
_MAX_BURST_EVIDENCE = 2.6
_DISPLACED_EXPECTED_COUNT = 10  # inliers in a window, for their absence to be significant
_DISPLACED_INLIER_SHARE = 0.1  # of those, the most that a displaced cluster still receives
_DISPLACED_OUTLIER_FACTOR = 4  # the outliers must account for 1/4 of the missing inliers
_DISPLACED_COST_RATIO = 2.0  # of inliers that are only the near tail of a moved segment
_DISPLACED_OUTLIER_RATE = 0.98  # leaves too few inliers in a window to examine


def count_levels(k: int, d: int) -> int:
    """Return the length of `levels` for k clusters and d features.

    In order, it holds k * d center shifts, k inertia ratios, the pooled inertia ratio, k share
    changes and the change of the outlier rate.
    """
    return k * d + 2 * k + 2


@jit_fastmath
def _get_baseline_size(counters: Array, window_size: int) -> int:
    """Return the number of events at which the baseline stops growing."""
    is_deviating = counters[Counter.IS_DEVIATING] != 0
    return (_MIN_BASELINE_WINDOWS if is_deviating else BASELINE_WINDOWS) * window_size


@jit_fastmath
def accumulate_slice(
    table: Array,
    tables: Array,
    cluster_counts: Array,
    counters: Array,
    baseline_counts: Array,
    window_size: int,
) -> bool:
    """Add one slice of a summary to the current window.

    Args:
        table: (k, d + STATISTIC_COUNT) the slice.
        tables: See `DriftDetector`; updated in place.
        cluster_counts: Likewise.
        counters: Likewise.
        baseline_counts: (k,) the baseline of the slice's partition; updated while it is incomplete.
            Shares are expected per partition, so that uneven consumption is not drift.
        window_size: Events in a window.

    Returns:
        Whether the window is full.
    """
    k, column_count = table.shape
    inlier_count, outlier_count, baseline_total = 0.0, 0.0, 0.0
    for j in range(k):
        inlier_count += table[j, Statistic.INLIER_COUNT]
        outlier_count += table[j, Statistic.OUTLIER_COUNT]
        baseline_total += baseline_counts[j]
    if baseline_total < _get_baseline_size(counters, window_size):
        baseline_total += inlier_count
        for j in range(k):
            baseline_counts[j] += table[j, Statistic.INLIER_COUNT]
    for j in range(k):
        if baseline_total > 0:
            expected_count = inlier_count * baseline_counts[j] / baseline_total
            cluster_counts[ClusterCount.WINDOW_EXPECTED, j] += expected_count
        if table[j, Statistic.INLIER_COUNT] + table[j, Statistic.OUTLIER_COUNT] > 0:
            for f in range(column_count):
                tables[Period.WINDOW, j, f] += table[j, f]
    counters[Counter.WINDOW_EVENTS] += inlier_count + outlier_count
    return bool(counters[Counter.WINDOW_EVENTS] >= window_size)


@jit_fastmath
def _add_window_to_recent(tables: Array, cluster_counts: Array, counters: Array) -> None:
    window, recent = tables[Period.WINDOW], tables[Period.RECENT]
    squared_weights = cluster_counts[ClusterCount.RECENT_SQUARED_WEIGHTS]
    observed = cluster_counts[ClusterCount.RECENT_OBSERVED]
    expected = cluster_counts[ClusterCount.RECENT_EXPECTED]
    outlier_count = 0.0
    for j in range(len(window)):
        count = window[j, Statistic.INLIER_COUNT]
        decay = min(max(1 - count / _RECENT_INLIERS, _RECENT_DECAY), _MAX_RECENT_DECAY)
        for f in range(window.shape[1]):
            recent[j, f] = decay * recent[j, f] + window[j, f]
        squared_weights[j] = decay * decay * squared_weights[j] + count
        observed[j] = _RECENT_DECAY * observed[j] + count
        expected[j] = _RECENT_DECAY * expected[j] + cluster_counts[ClusterCount.WINDOW_EXPECTED, j]
        outlier_count += window[j, Statistic.OUTLIER_COUNT]
    event_count = counters[Counter.WINDOW_EVENTS]
    counters[Counter.RECENT_OUTLIERS] = (
        _RECENT_DECAY * counters[Counter.RECENT_OUTLIERS] + outlier_count
    )
    counters[Counter.RECENT_EVENTS] = _RECENT_DECAY * counters[Counter.RECENT_EVENTS] + event_count
    counters[Counter.RECENT_SQUARED_WEIGHTS] = (
        _RECENT_DECAY * _RECENT_DECAY * counters[Counter.RECENT_SQUARED_WEIGHTS] + event_count
    )


@jit_fastmath
def _add_window_to_baseline(tables: Array, counters: Array, window_size: int) -> None:
    """Add the window to an incomplete baseline, or only to its clusters with too few events."""
    window, baseline = tables[Period.WINDOW], tables[Period.BASELINE]
    is_incomplete = counters[Counter.BASELINE_EVENTS] < _get_baseline_size(counters, window_size)
    min_count = _MIN_BASELINE_INLIERS if counters[Counter.IS_DEVIATING] else _BASELINE_INLIERS
    counters[Counter.BASELINE_EVENTS] += counters[Counter.WINDOW_EVENTS] * is_incomplete
    for j in range(len(window)):
        counters[Counter.BASELINE_OUTLIERS] += window[j, Statistic.OUTLIER_COUNT] * is_incomplete
        if is_incomplete or baseline[j, Statistic.INLIER_COUNT] < min_count:
            for f in range(window.shape[1]):
                baseline[j, f] += window[j, f]


@jit_fastmath
def _compute_excess(level: float, bands: Array, index: int) -> float:
    return float(level - min(max(level, bands[Band.LOW, index]), bands[Band.HIGH, index]))


@jit_fastmath
def _has_enough_events(tables: Array, j: int) -> bool:
    return bool(
        tables[Period.RECENT, j, Statistic.INLIER_COUNT] >= _MIN_RECENT_COUNT
        and tables[Period.BASELINE, j, Statistic.INLIER_COUNT] >= _MIN_BASELINE_COUNT
        and tables[Period.RECENT, j, Statistic.WEIGHT_SUM] > 0
        and tables[Period.BASELINE, j, Statistic.WEIGHT_SUM] > 0
    )


@jit_fastmath
def _compute_mean_errors(tables: Array, cluster_counts: Array, j: int) -> tuple[float, float]:
    """Return the standard errors of cluster j's recent and window means, against the baseline's.

    They are for a quantity with a standard deviation of 1.
    """
    recent_count = tables[Period.RECENT, j, Statistic.INLIER_COUNT]
    window_count = tables[Period.WINDOW, j, Statistic.INLIER_COUNT]
    baseline_count = tables[Period.BASELINE, j, Statistic.INLIER_COUNT]
    squared_weights = cluster_counts[ClusterCount.RECENT_SQUARED_WEIGHTS, j]
    return (
        np.sqrt(squared_weights / recent_count**2 + 1 / baseline_count),
        np.sqrt(1 / max(window_count, 1e-9) + 1 / baseline_count),
    )


@jit_fastmath
def _score_centers(
    tables: Array,
    cluster_counts: Array,
    inverse_deviations: Array,
    bands: Array,
    levels: Array,
    result: Array,
) -> None:
    """Set the center levels, and the `result` of the cluster and feature with the top score."""
    k, d = tables.shape[1], tables.shape[2] - STATISTIC_COUNT
    window, recent, baseline = tables[Period.WINDOW], tables[Period.RECENT], tables[Period.BASELINE]
    for j in range(k):
        if not _has_enough_events(tables, j):
            for f in range(d):
                levels[j * d + f] = 0.0
            continue
        error, window_error = _compute_mean_errors(tables, cluster_counts, j)
        recent_scale = 1 / recent[j, Statistic.WEIGHT_SUM]
        baseline_scale = 1 / baseline[j, Statistic.WEIGHT_SUM]
        threshold = max(MIN_CENTER_EFFECT, _SIGNIFICANT_ERRORS * error)
        # Counting the levels that beat the top score vectorizes; searching for the largest does
        # not, and few clusters need it. Unsigned indices spare the check for negative ones.
        min_excess, contender_count = result[_Measure.SCORE] * threshold, 0
        offset = np.uint64(j * d)
        for f in range(np.uint64(d)):
            shift = recent[j, f] * recent_scale - baseline[j, f] * baseline_scale
            level, index = shift * inverse_deviations[j, f], offset + np.uint64(f)
            levels[index] = level
            is_above = level > bands[Band.HIGH, index] + min_excess
            contender_count += is_above | (level < bands[Band.LOW, index] - min_excess)
        max_excess, column = 0.0, 0
        for f in range(d if contender_count else 0):
            excess = _compute_excess(levels[j * d + f], bands, j * d + f)
            if abs(excess) > abs(max_excess):
                max_excess, column = excess, f
        score = abs(max_excess) / threshold
        if score > result[_Measure.SCORE]:
            result[_Measure.SCORE], result[_Measure.EVIDENCE] = score, np.nan
            if window[j, Statistic.WEIGHT_SUM] > 0:
                window_mean = window[j, column] / window[j, Statistic.WEIGHT_SUM]
                shift = window_mean - baseline[j, column] * baseline_scale
                level = shift * inverse_deviations[j, column]
                excess = _compute_excess(level, bands, j * d + column)
                result[_Measure.EVIDENCE] = np.sign(max_excess) * excess / window_error


@jit_fastmath
def _score_inertia(
    tables: Array, cluster_counts: Array, bands: Array, levels: Array, result: Array
) -> None:
    """Set the inertia levels, and the `result` of the one with the top score. Only a rise counts.

    Index k stands for all clusters pooled, which shows a smaller rise than any single cluster.
    """
    k, d = tables.shape[1], tables.shape[2] - STATISTIC_COUNT
    window, recent, baseline = tables[Period.WINDOW], tables[Period.RECENT], tables[Period.BASELINE]
    ratio_sum, total_count, variance_sum = 0.0, 0.0, 0.0
    window_ratio_sum, window_total_count, window_variance_sum = 0.0, 0.0, 0.0
    for j in range(k + 1):
        index = k * d + j
        levels[index] = 0.0
        if j == k:
            if total_count == 0:
                break
            min_effect = _MIN_POOLED_INERTIA_EFFECT
            ratio, error = ratio_sum / total_count, np.sqrt(variance_sum) / total_count
            window_ratio = window_ratio_sum / max(window_total_count, 1e-9)
            window_error = np.sqrt(window_variance_sum + 1e-9) / max(window_total_count, 1e-9)
        else:
            if not _has_enough_events(tables, j):
                continue
            baseline_count = baseline[j, Statistic.INLIER_COUNT]
            usual_cost = baseline[j, Statistic.COST_SUM] / baseline_count
            if usual_cost < _MIN_MEAN_COST:
                continue
            min_effect = _MIN_CLUSTER_INERTIA_EFFECT
            count = recent[j, Statistic.INLIER_COUNT]
            window_count = window[j, Statistic.INLIER_COUNT]
            ratio = recent[j, Statistic.COST_SUM] / count / usual_cost
            window_ratio = window[j, Statistic.COST_SUM] / max(window_count, 1) / usual_cost
            # The costs' coefficient of variation is measured: it is far from a Gaussian's for
            # features with long tails.
            second_moment = baseline[j, Statistic.SQUARED_COST_SUM] / baseline_count
            variation = _HEAVY_TAIL_FACTOR * np.sqrt(max(second_moment / usual_cost**2 - 1, 1e-4))
            error, window_error = _compute_mean_errors(tables, cluster_counts, j)
            error, window_error = error * variation, window_error * variation
            ratio_sum += count * ratio
            total_count += count
            variance_sum += (count * error) ** 2
            window_ratio_sum += window_count * window_ratio
            window_total_count += window_count
            window_variance_sum += (window_count * window_error) ** 2
        levels[index] = np.log(max(ratio, 1e-9))
        threshold = max(min_effect, _SIGNIFICANT_ERRORS * error)
        score = (levels[index] - bands[Band.HIGH, index]) / threshold
        if score > result[_Measure.SCORE]:
            window_excess = np.log(max(window_ratio, 1e-9)) - bands[Band.HIGH, index]
            result[_Measure.SCORE], result[_Measure.EVIDENCE] = score, window_excess / window_error


@jit_fastmath
def _count_window_inliers(tables: Array) -> float:
    """Return the inliers in the window, plus an epsilon that makes it safe to divide by."""
    count = 1e-9
    for j in range(tables.shape[1]):
        count += tables[Period.WINDOW, j, Statistic.INLIER_COUNT]
    return count


@jit_fastmath
def _score_shares(
    tables: Array,
    cluster_counts: Array,
    counters: Array,
    bands: Array,
    levels: Array,
    result: Array,
) -> None:
    """Set the share levels and `result`, by a Freeman-Tukey (chi-squared) test."""
    k, offset = tables.shape[1], len(levels) - tables.shape[1] - 1
    observed = cluster_counts[ClusterCount.RECENT_OBSERVED]
    expected = cluster_counts[ClusterCount.RECENT_EXPECTED]
    window_observed = tables[Period.WINDOW, :, Statistic.INLIER_COUNT]
    window_expected = cluster_counts[ClusterCount.WINDOW_EXPECTED]
    total, window_total = 1e-9, _count_window_inliers(tables)
    for j in range(k):
        total += observed[j]
    recent_events = max(counters[Counter.RECENT_EVENTS], 1e-9)
    baseline_events = max(counters[Counter.BASELINE_EVENTS], 1e-9)
    variance = (
        counters[Counter.RECENT_SQUARED_WEIGHTS] / recent_events / total + 1 / baseline_events
    )
    squared_norm, dot_product = 0.0, 0.0
    for j in range(k):
        level = np.sqrt(observed[j] / total) - np.sqrt(expected[j] / total)
        window_root = np.sqrt(window_observed[j] / window_total)
        window_level = window_root - np.sqrt(window_expected[j] / window_total)
        levels[offset + j] = level
        excess = _compute_excess(level, bands, offset + j)
        squared_norm += excess**2
        dot_product += excess * _compute_excess(window_level, bands, offset + j)
    # Cohen's w, minus the part that sampling noise contributes with k - 1 degrees of freedom.
    effect = np.sqrt(max(4 * squared_norm - (k - 1) * variance, 0.0))
    restatement_variance = min(3 * counters[Counter.RESTATEMENT_VARIANCE], _MIN_SHARE_EFFECT**2)
    min_effect = np.sqrt(_MIN_SHARE_EFFECT**2 + restatement_variance)
    critical_value = 16 + 4.5 * np.sqrt(2 * k)  # a far tail of chi-squared, above its mean
    result[_Measure.SCORE] = effect / max(min_effect, np.sqrt(critical_value * variance))
    # The window's change, projected on the direction of the recent change.
    window_variance = 1 / window_total + 1 / baseline_events
    result[_Measure.EVIDENCE] = 2 * dot_product / np.sqrt((squared_norm + 1e-18) * window_variance)


@jit_fastmath
def _is_displaced(tables: Array, cluster_counts: Array, event_count: float) -> bool:
    """Return whether the window's outliers replace a cluster's usual events, or only add to them.

    During a burst, the inliers look as usual. When a segment moves, its cluster has no inliers, or
    only some near the threshold.
    """
    window, baseline = tables[Period.WINDOW], tables[Period.BASELINE]
    outlier_count, total_cost, usual_total_cost = window[:, Statistic.OUTLIER_COUNT].sum(), 0.0, 0.0
    for j in range(len(window)):
        count, cost = window[j, Statistic.INLIER_COUNT], window[j, Statistic.COST_SUM]
        earlier_count = cluster_counts[ClusterCount.RECENT_OBSERVED, j] - count
        expected_count = min(cluster_counts[ClusterCount.WINDOW_EXPECTED, j], earlier_count)
        if (
            _DISPLACED_EXPECTED_COUNT <= expected_count <= _DISPLACED_OUTLIER_FACTOR * outlier_count
            and count <= _DISPLACED_INLIER_SHARE * expected_count
        ):
            return True
        baseline_count = max(baseline[j, Statistic.INLIER_COUNT], 1.0)
        usual_cost = count * baseline[j, Statistic.COST_SUM] / baseline_count
        if 2 * count >= _DISPLACED_EXPECTED_COUNT and cost > _DISPLACED_COST_RATIO * usual_cost > 0:
            return True
        total_cost, usual_total_cost = total_cost + cost, usual_total_cost + usual_cost
    return bool(
        outlier_count >= _DISPLACED_OUTLIER_RATE * event_count
        or total_cost > _DISPLACED_COST_RATIO * usual_total_cost > 0
    )


@jit_fastmath
def _score_outliers(
    tables: Array,
    cluster_counts: Array,
    counters: Array,
    bands: Array,
    levels: Array,
    result: Array,
) -> None:
    """Set the level of the outlier rate, and its `result`. Only a rise counts."""
    recent_events = max(counters[Counter.RECENT_EVENTS], 1e-9)
    baseline_events = max(counters[Counter.BASELINE_EVENTS], 1e-9)
    baseline_root = np.sqrt(counters[Counter.BASELINE_OUTLIERS] / baseline_events)
    levels[-1] = np.sqrt(counters[Counter.RECENT_OUTLIERS] / recent_events) - baseline_root
    variance = counters[Counter.RECENT_SQUARED_WEIGHTS] / recent_events**2 + 1 / baseline_events
    threshold = max(_MIN_OUTLIER_EFFECT, _SIGNIFICANT_ERRORS * (np.sqrt(variance) / 2))
    result[_Measure.SCORE] = max(levels[-1] - bands[Band.HIGH, -1], 0.0) / threshold

    event_count = max(counters[Counter.WINDOW_EVENTS], 1.0)
    window_root = np.sqrt(max(1 - _count_window_inliers(tables) / event_count, 0.0))
    evidence = 2 * (window_root - baseline_root - bands[Band.HIGH, -1]) * np.sqrt(event_count)
    if evidence > _MAX_BURST_EVIDENCE and not _is_displaced(tables, cluster_counts, event_count):
        evidence = _MAX_BURST_EVIDENCE
    result[_Measure.EVIDENCE] = evidence


@jit_fastmath
def score_signals(
    tables: Array,
    cluster_counts: Array,
    counters: Array,
    inverse_deviations: Array,
    bands: Array,
    levels: Array,
    history: Array,
    window_size: int,
) -> float:
    """Complete the current window, and update `levels` and `history`.

    The arrays are those of `DriftDetector`, and are updated in place. With `window_size` 0, no
    window is completed: only the levels and scores are computed again.

    Returns:
        The highest score of any signal.
    """
    if window_size:
        _add_window_to_recent(tables, cluster_counts, counters)
    results = np.zeros((_SIGNAL_COUNT, _MEASURE_COUNT))
    _score_centers(
        tables, cluster_counts, inverse_deviations, bands, levels, results[Signal.CENTER]
    )
    _score_inertia(tables, cluster_counts, bands, levels, results[Signal.INERTIA])
    _score_shares(tables, cluster_counts, counters, bands, levels, results[Signal.SHARE])
    _score_outliers(tables, cluster_counts, counters, bands, levels, results[Signal.OUTLIERS])
    max_score, has_evidence = 0.0, False
    for signal in range(_SIGNAL_COUNT):
        score, evidence = results[signal, _Measure.SCORE], results[signal, _Measure.EVIDENCE]
        history[signal, 0], max_score = score, max(max_score, score)
        has_evidence |= evidence > _DEVIATING_EVIDENCE
        if window_size and not np.isnan(evidence):
            for column in range(1, history.shape[1] - 1):
                history[signal, column] = history[signal, column + 1]
            is_outliers = signal == Signal.OUTLIERS
            min_score = _MIN_OUTLIER_EVIDENCE_SCORE if is_outliers else _MIN_EVIDENCE_SCORE
            history[signal, -1] = evidence if score > min_score else 0.0
    if window_size:
        share_score = results[Signal.SHARE, _Measure.SCORE]
        is_deviating = max_score > _DEVIATING_SCORE or share_score > _DEVIATING_SHARE_SCORE
        counters[Counter.IS_DEVIATING] = is_deviating or has_evidence
        _add_window_to_baseline(tables, counters, window_size)
        counters[Counter.WINDOW_EVENTS] = 0.0
        for j in range(tables.shape[1]):
            cluster_counts[ClusterCount.WINDOW_EXPECTED, j] = 0.0
            for f in range(tables.shape[2]):
                tables[Period.WINDOW, j, f] = 0.0
    return max_score
