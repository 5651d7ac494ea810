"""Converts aggregates to the model's units, in one pass over the array."""

import numpy as np

from streamkm.config.model_settings import MAX_VALUE
from streamkm.entities.aggregates import Floats
from streamkm.model.arrays import Array
from streamkm.model.jit import jit_exact

_MAX_FEATURE_VALUE = 0.99 * MAX_VALUE  # a sum of valid values can exceed the model's range


@jit_exact
def convert_to_model_units(features: Floats, fill_values: Floats, log_mask: Array) -> Floats:
    """Fill missing values, apply `signed_log` and clip to the model's range, in place.

    Args:
        features: (n, d) The aggregates in original units, with NaN where undefined.
        fill_values: (d,) The replacement for NaN in each column, which may be NaN.
        log_mask: (d,) Whether the model takes the logarithm of each column.

    Returns:
        `features`.
    """
    for row in range(features.shape[0]):
        for column in range(features.shape[1]):
            value = features[row, column]
            if np.isnan(value):
                value = fill_values[column]
            magnitude = abs(value)
            if log_mask[column]:  # from 1 upward, `log` is as exact as `log1p` and twice as fast
                magnitude = np.log(1 + magnitude) if magnitude >= 1 else np.log1p(magnitude)
            if magnitude > _MAX_FEATURE_VALUE:
                magnitude = _MAX_FEATURE_VALUE
            features[row, column] = np.copysign(magnitude, value)
    return features
