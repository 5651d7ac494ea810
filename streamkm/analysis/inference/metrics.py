"""Proposes the features of metrics, and the id that tells their series apart."""

from collections.abc import Sequence

import numpy as np

from streamkm.analysis.inference import names
from streamkm.analysis.inference.aggregates import ProposedFeature
from streamkm.analysis.inference.fields import Field
from streamkm.analysis.inference.profile import FieldAdvice, FieldProfile
from streamkm.analysis.inference.selection import has_repeats
from streamkm.features.schema import MAX_BASELINES

_SERIES_WORDS = {
    *("host", "hostname", "instance", "node", "pod", "container", "server", "service", "machine"),
    *("device", "sensor", "series", "metric"),
}
# A number with such a name annotates the metrics, and would reveal the incidents.
_ANNOTATION_WORDS = names.OUTCOME_WORDS - {"y"} | {"window", "anomaly", "incident", "version"}
_MIN_SERIES_GAIN = 1.1  # a field is part of the id if it multiplies the distinct (id, time) pairs


def select_constant_time(fields: list[FieldAdvice]) -> FieldAdvice | None:
    """Return the time field of a sample that ends within the first scrape of many series."""
    constants = (advice for advice in fields if advice.distinct_count == 1)
    return next((a for a in constants if set(names.split_words(a.name)) <= names.TIME_WORDS), None)


def select_series_id(
    fields: list[FieldAdvice], time_field: FieldAdvice | None
) -> FieldAdvice | None:
    """Return the field, or the expression of several, that has one value for each series."""
    # With many series, a sample can end before any of them has a second row.
    has_shared_times = time_field is not None and _has_duplicates(time_field)
    candidates = [
        advice
        for advice in fields
        if (_has_duplicates(advice) and (_is_named_like_series(advice) or _is_label(advice)))
        or (has_shared_times and advice is not time_field and _is_series_name(advice))
    ]
    parts = [advice for advice in candidates if _is_named_like_series(advice)]
    parts = sorted(parts, key=lambda advice: -advice.distinct_count)[:1]
    while time_field and candidates:
        best = max(candidates, key=lambda advice: _count_distinct([time_field, *parts, advice]))
        if _count_distinct([time_field, *parts, best]) < _MIN_SERIES_GAIN * _count_distinct(
            [time_field, *parts]
        ):
            break
        parts.append(best)
    if len(parts) < 2:
        return next(iter(parts), None)
    arguments = ", ".join(advice.field.sql for advice in parts)
    field = Field("/".join(advice.name for advice in parts), {}, f"concat_ws('/', {arguments})")
    return FieldAdvice(
        field,
        "id",
        "several labels",
        distinct_count=_count_distinct(parts),
        present_count=max(advice.present_count for advice in parts),
    )


def propose_baselines(
    fields: list[FieldAdvice], row_count: int, *, entity_count: int
) -> dict[str, ProposedFeature]:
    """Return a feature with a baseline for each of the `fields` that is a measurement, by name.

    Args:
        fields: The fields, other than the id and the time.
        row_count: The rows of the sample.
        entity_count: The distinct ids in the sample.
    """
    profiles = [(advice, FieldProfile(advice.field, row_count)) for advice in fields]
    metrics = [pair for pair in profiles if _is_metric(*pair)][:MAX_BASELINES]
    features = {}
    for advice, profile in metrics:
        low, high = profile.valid_numbers.min(), profile.valid_numbers.max()
        # Among many series the spikes of heavy tails add up, and a logarithm shortens them. One
        # series keeps its own scale, on which a peak stands out most.
        has_log = entity_count * len(metrics) > 1 and low >= 0
        options = (
            (advice.field.source_options if advice.field.expression else {})
            | {name: option for name, option in advice.options.items() if name == "absent"}
            | ({"log": True} if has_log else {})
            | {"baseline": True}
        )
        features[advice.name] = ProposedFeature(options, f"{low:,.6g} to {high:,.6g}", (advice,))
    return features


def _is_metric(advice: FieldAdvice, profile: FieldProfile) -> bool:
    """Return whether a field is a number. It may be constant in a short sample, as errors are."""
    if not (profile.is_numeric and len(profile.valid_numbers)):
        return False
    if profile.words[-1] in _ANNOTATION_WORDS | names.CODE_WORDS | names.POSITION_WORDS:
        return False
    if advice.role == "unused":
        return profile.words == ["y"] or np.ptp(profile.valid_numbers) == 0
    return advice.role == "feature" and not _is_named_like_series(advice)


def _has_duplicates(advice: FieldAdvice) -> bool:
    return advice.present_count >= 2 * advice.distinct_count > 0


def _is_series_name(advice: FieldAdvice) -> bool:
    """Return whether a field such as `pod` or `sensor_id` can name series, even without repeats."""
    is_measurement = advice.is_number and advice.role == "feature"
    is_series_word = names.get_id_owner(advice.name) in _SERIES_WORDS
    return is_series_word and advice.distinct_count > 1 and not is_measurement


def _is_named_like_series(advice: FieldAdvice) -> bool:
    is_number = advice.is_number and advice.distinct_count > advice.present_count / 10
    return names.get_id_owner(advice.name) in _SERIES_WORDS and not is_number


def _is_label(advice: FieldAdvice) -> bool:
    is_category = advice.role == "feature" and bool({"categories", "hash"} & advice.options.keys())
    return (advice.role == "id" or is_category) and has_repeats(advice)


def _count_distinct(fields: Sequence[FieldAdvice]) -> int:
    """Return the number of distinct combinations of the values of `fields`."""
    rows = fields[0].field.cells
    return len({tuple(str(advice.field.cells.get(row)) for advice in fields) for row in rows})
