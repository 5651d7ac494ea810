"""Arithmetic means of the features with `log: true`, whose centers are means of logarithms."""

from collections.abc import Sequence

import numpy as np

from streamkm.analysis.model_profile import ModelProfile
from streamkm.storage.redaction import MIN_EVENT_COUNT

type FeatureMeans = dict[str, list[float | None]]


def estimate_log_feature_means(profile: ModelProfile, clusters: Sequence[int]) -> FeatureMeans:
    """Estimate the mean of each numeric feature with `log: true` from the model's sample.

    Returns:
        By feature name, the mean of all clusters together and then that of each of `clusters`.
        A cluster with too few values to hide them has None, and is not in the overall mean.
        Empty if the model has no sample, or if its rows are not in original units.
    """
    schema, scorer, rows = profile.schema, profile.scorer, profile.sample_rows
    features = [each for each in schema.features if each.options.log and each.kind == "number"]
    if not (features and len(rows)) or scorer.settings.metric == "cosine":
        return {}
    labels, k = scorer.assign_rows(rows).cluster, len(scorer.is_active)
    original_rows = schema.to_original_units(rows)
    means: FeatureMeans = {}
    for feature in features:
        values = original_rows[:, feature.start]
        is_present = ~np.isnan(values)
        is_shown = np.bincount(labels[is_present], minlength=k) >= MIN_EVENT_COUNT
        weights = profile.sample_weights * (is_present & is_shown[labels])
        weight_sums = np.bincount(labels, weights, k)
        sums = np.bincount(labels, weights * np.nan_to_num(values), k)
        totals = [(sums.sum(), weight_sums.sum()), *((sums[j], weight_sums[j]) for j in clusters)]
        if weight_sums.any():
            means[feature.name] = [float(a / b) if b else None for a, b in totals]
    return means
