"""Compiled tests of whether a scorer has stopped fitting the stream, from statistics tables."""

import numpy as np

from streamkm.model.arrays import Array
from streamkm.model.jit import jit_fastmath
from streamkm.model.layout import Standardization, Statistic

# A center lags if the mean of its n inliers is farther from it than sqrt(a² + b² / n) times their
# root mean squared distance. The first term is an effect size; the second is in standard errors.
_MIN_LAG_RADII, _LAG_ERRORS = 0.2, 5.0
_MIN_SQUARED_LAG = 1e-10  # between points; less is rounding error
# A rise of the outlier rate must pass the usual rate by this factor or this difference, and then a
# margin for noise and for rates too low to matter.
_RISE_FACTOR, _RISE_DIFFERENCE = 2.0, 0.2
_RISE_MARGIN, _RISE_MARGIN_EVENTS = 0.01, 4.0
_COST_RISE_FACTOR, _COST_RISE_ERRORS = 1.25, 5.0  # the mean cost must pass the usual one by both


@jit_fastmath
def _has_raised_cost(table: Array, usual_cost: float) -> bool:
    count, cost, squared_cost = 1e-9, 0.0, 0.0
    for j in range(len(table)):
        count += table[j, Statistic.INLIER_COUNT]
        cost += table[j, Statistic.COST_SUM]
        squared_cost += table[j, Statistic.SQUARED_COST_SUM]
    excess = cost - count * (_COST_RISE_FACTOR * usual_cost + _MIN_SQUARED_LAG)
    return bool(excess > _COST_RISE_ERRORS * np.sqrt(squared_cost))


@jit_fastmath
def find_misfit_table(
    tables: Array, centers: Array, standardization: Array, projection: Array, usual_cost: float
) -> int:
    """Return the index of the first table with a lagging center or a raised cost, or `len(tables)`.

    Args:
        tables: (tables, k, d + STATISTIC_COUNT) see `Statistic`.
        centers: (k, d) the scorer's centers.
        standardization: (2, d) see `Space`.
        projection: (d, p) or (0, p); see `Space`.
        usual_cost: The mean squared distance between points of the preceding events.
    """
    factors, (k, d) = standardization[Standardization.SCALE_FACTOR], centers.shape
    for index in range(len(tables)):
        if _has_raised_cost(tables[index], usual_cost):
            return index
        for j in range(k):
            row = tables[index, j]
            count, weight = row[Statistic.INLIER_COUNT], row[Statistic.WEIGHT_SUM]
            if count <= _LAG_ERRORS**2 or weight <= 0:
                continue
            squared_lag, inverse = 0.0, 1 / weight
            for axis in range(projection.shape[1] if len(projection) else 0):
                lag = 0.0
                for f in range(d):
                    lag += (row[f] * inverse - centers[j, f]) * factors[f] * projection[f, axis]
                squared_lag += lag**2
            for f in range(0 if len(projection) else d):
                squared_lag += ((row[f] * inverse - centers[j, f]) * factors[f]) ** 2
            min_ratio = _MIN_LAG_RADII**2 + _LAG_ERRORS**2 / count
            if squared_lag > min_ratio * row[Statistic.COST_SUM] / count + _MIN_SQUARED_LAG:
                return index
    return len(tables)


@jit_fastmath
def find_outlier_rise(tables: Array, usual_rate: float) -> int:
    """Return the index of the first table with clearly more outliers than usual, or `len(tables)`.

    Args:
        tables: (tables, k, d + STATISTIC_COUNT) see `Statistic`.
        usual_rate: The share of outliers among the preceding events.
    """
    max_rate = min(_RISE_FACTOR * usual_rate, usual_rate + _RISE_DIFFERENCE) + _RISE_MARGIN
    for index in range(len(tables)):
        outlier_count, inlier_count = 0.0, 0.0
        for j in range(tables.shape[1]):
            outlier_count += tables[index, j, Statistic.OUTLIER_COUNT]
            inlier_count += tables[index, j, Statistic.INLIER_COUNT]
        if outlier_count > max_rate * (outlier_count + inlier_count) + _RISE_MARGIN_EVENTS:
            return index
    return len(tables)
