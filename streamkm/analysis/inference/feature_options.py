"""Inference of the options of a feature: its encoding, its logarithm and its missing values."""

import dataclasses
import re
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkm.analysis.inference import names
from streamkm.analysis.inference.fields import Field, iterate_elements
from streamkm.analysis.inference.profile import (
    MIN_TYPE_FRACTION,
    FieldAdvice,
    FieldProfile,
    estimate_fraction,
)
from streamkm.features.schema import format_category, normalize_category
from streamkm.features.values import (
    FloatLiteral,
    format_value,
)
from streamkm.model.arrays import signed_log

MAX_REJECT_FRACTION = 0.01  # rows that are more frequent than this are ordinary, not corrupt
MAX_LISTED_CATEGORIES = 24
_MAX_CODE_COUNT = 240  # more distinct integers are a quantity, whatever the field's name
_MAX_CATEGORY_LENGTH = 80  # longer values are hashed, to keep the configuration readable
_MAX_ABSENT_MARKERS = 3  # more distinct words among numbers are errors, not missing values
# `log` is suggested above this skewness, if it reduces the skewness to below this fraction.
_MIN_SKEW, _MAX_LOG_SKEW_RATIO = 2, 0.75
_HASH_COLUMNS = 16
# Two standardized categories are far apart, and at full weight would dominate the numbers.
_CATEGORY_WEIGHT = 0.5
_MARKER = re.compile(r"(?!.?(nan|inf|true|false|yes|no$))\D{1,20}", re.IGNORECASE)  # as "unknown"
_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?[\d.,]+|-?[\d.,]+\s?([$€£¥%]|EUR|USD|GBP)")
_BOOLEANS = ({"true", "false"}, {"yes", "no"}, {"y", "n"}, {"t", "f"}, {"0", "1"})


def infer_feature(profile: FieldProfile) -> FieldAdvice:
    """Suggest the options of a number, a boolean or a category."""
    field, present_count = profile.field, len(profile.values)
    is_code = profile.words[-1] in names.CODE_WORDS and profile.distinct_count <= _MAX_CODE_COUNT
    if any(profile.spellings <= pair for pair in _BOOLEANS):
        options = {"boolean": True, "weight": _CATEGORY_WEIGHT}
        advice = FieldAdvice(field, "feature", "true or false", options)
    elif not profile.is_numeric or (profile.is_integer and is_code):
        values = [value for value in field.cells.values() if value != ""]
        advice = _infer_categories(field, values, profile.is_numeric)
        present_count = len(values)  # "NA" is a category
    elif description := names.describe_technical_number(field.name):
        advice = FieldAdvice(field, "unused", f"named like {description}")
    else:
        advice = _infer_number(field, profile.numbers, profile.valid_numbers)
        present_count -= _handle_invalid_values(advice, profile)
    if advice.role == "feature" and (missing_count := len(profile.numbers) - present_count):
        advice.reason += f"; missing from {missing_count:,} of the rows"
    return advice


def _handle_invalid_values(advice: FieldAdvice, profile: FieldProfile) -> int:
    """Read frequent invalid values of a numeric feature as missing, and return their count."""
    markers = sorted(set(map(format_category, profile.invalid_values)))
    count = len(profile.invalid_values)
    if not count:
        return 0
    if len(markers) <= _MAX_ABSENT_MARKERS and all(map(_MARKER.fullmatch, markers)):
        advice.options["absent"] = markers
        return count
    advice.reason += f"; values such as {format_value(markers[0])}"
    if count <= MAX_REJECT_FRACTION * len(profile.numbers):
        advice.reason += f" reject {count:,} of the rows"
        return 0
    advice.reason += " are not numbers"
    expression = f"TRY_CAST({advice.field.sql} AS DOUBLE)"
    advice.field = dataclasses.replace(advice.field, expression=expression)
    return count


def infer_vector(field: Field, values: list[Any]) -> FieldAdvice:
    """Suggest a vector feature, if `values` are lists of numbers of one length."""
    size = Counter(len(value) for value in values if isinstance(value, list)).most_common(1)

    def is_vector(value: Any) -> bool:
        has_length = isinstance(value, list) and len(value) == size[0][0] > 0
        return has_length and all(isinstance(item, int | float) for item in value)

    if estimate_fraction(values, is_vector) < 1:
        if any(iterate_elements(field)):
            return FieldAdvice(
                field, "unused", "a list of objects; input.explode makes each an event"
            )
        return FieldAdvice(field, "unused", "a list, but not of one length and all numbers")
    reason = "a vector; for an embedding, set model.metric to cosine"
    return FieldAdvice(field, "feature", reason, {"vector": size[0][0]})


def _infer_categories(field: Field, values: list[Any], is_numeric: bool) -> FieldAdvice:
    values = [value.text if isinstance(value, FloatLiteral) else value for value in values]
    texts = [text for text in map(format_category, values) if text]
    spellings: dict[str, str] = {}  # the most frequent one of each category
    counts: Counter[str] = Counter()
    for text, count in Counter(texts).most_common():
        spellings.setdefault(category := normalize_category(text), text)
        counts[category] += count
    common = counts.most_common(MAX_LISTED_CATEGORIES)
    reason = f"{len(counts):,} {'codes, inferred from its name' if is_numeric else 'categories'}"
    if not is_numeric and estimate_fraction(texts, _WITH_UNIT.fullmatch) > 0.5:
        return FieldAdvice(
            field, "unused", f"numbers with a unit, as in {format_value(texts[0])}: remove it"
        )
    if len(counts) > len(texts) / 2 and len(counts) > MAX_LISTED_CATEGORIES:
        return FieldAdvice(field, "unused", "text that seldom repeats")
    coverage = sum(count for _, count in common) / len(texts)
    if coverage < MIN_TYPE_FRACTION or any(len(text) > _MAX_CATEGORY_LENGTH for text, _ in common):
        options = {"hash": _HASH_COLUMNS, "weight": _CATEGORY_WEIGHT}
        return FieldAdvice(field, "feature", f"{reason}, too many to list", options)
    if len(common) < len(counts):
        reason += f"; those listed cover {coverage:.1%} of the rows"
    listed = [spellings[text] for text, _ in common]
    return FieldAdvice(field, "feature", reason, {"categories": listed, "weight": _CATEGORY_WEIGHT})


def _infer_number(
    field: Field, numbers: NDArray[np.float64], valid_numbers: NDArray[np.float64]
) -> FieldAdvice:
    value_range = f"{valid_numbers.min():,.6g} to {valid_numbers.max():,.6g}"
    logs = signed_log(numbers)
    skew, log_skew = _compute_skew(valid_numbers), _compute_skew(logs[~np.isnan(logs)])
    if abs(skew) > _MIN_SKEW and abs(log_skew) < _MAX_LOG_SKEW_RATIO * abs(skew):
        reason = f"{value_range}, with a long tail (median {np.median(valid_numbers):,.6g})"
        return FieldAdvice(field, "feature", reason, {"log": True}, numbers=logs)
    return FieldAdvice(field, "feature", value_range, numbers=numbers)


def _compute_skew(values: NDArray[np.float64]) -> float:
    deviation = values.std()
    scores = (values - values.mean()) / (deviation or 1.0)
    return float((scores * scores * scores).mean())
