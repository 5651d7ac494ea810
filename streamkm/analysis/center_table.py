"""Formats centers and medoids as table rows, for both the terminal and the page."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import msgspec

from streamkm.features.schema import Feature, FeatureValue, Schema, format_category
lazy from streamkm.analysis.model_profile import ModelProfile
lazy from streamkm.analysis.profiles import Center, SegmentProfile, Subsegment

MISSING_TEXT = "-"
_MAX_CATEGORY_ROWS = 6  # per feature, so that one large category does not fill the table
_MIN_GROUPED_NUMBER = 10_000  # a smaller number has no thousands separator, as it may be a year

type Statistic = Literal["mean", "geometric mean", "share"]


class CenterRow(msgspec.Struct, frozen=True):
    """One row of the table of centers.

    Attributes:
        column: The feature's name, or `feature=category`.
        statistic: What the values are. A feature with `log: true` can have two rows.
        overall: The value of all segments together, or None if it is missing.
        values: The value of each segment, likewise.
        deviations: For each segment, the deviation of its trait in this row, or 0 if it has none.
    """

    column: str
    statistic: Statistic
    overall: float | None
    values: list[float | None]
    deviations: list[float]

    def format_value(self, value: float | None) -> str:
        """Format one of this row's values."""
        if value is None:
            return MISSING_TEXT
        # A rounding error below zero would print as -0%.
        return f"{math.fabs(value):.0%}" if self.statistic == "share" else format_number(value)


def format_number(value: float) -> str:
    """Format `value` with at least three significant digits, and an exponent only if extreme."""
    magnitude = abs(value)
    if magnitude and not 1e-3 <= magnitude < 1e10:
        return f"{value:.3g}"
    if magnitude >= 100:
        return f"{value:,.0f}" if round(magnitude) >= _MIN_GROUPED_NUMBER else f"{value:.0f}"
    return f"{value + 0:.3g}"  # -0.0 + 0 is 0.0


def format_percent(share: float) -> str:
    """Format a `share` in [0, 1] as a percentage, without rounding a positive one to zero."""
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def get_units_footnote(profile: ModelProfile) -> str:
    """Return a note on the units of the centers of `profile`, or "" if they are plain means."""
    if profile.scorer.settings.metric == "cosine":
        return "With the cosine metric, these are of events scaled to length 1, not original units."
    if profile.schema.log_mask.any():
        return (
            "The center of a feature with log: true is near its geometric mean. Its arithmetic "
            "mean is estimated from the model's sample."
        )
    return ""


def build_center_rows(
    schema: Schema,
    overall: Center,
    segments: Sequence[SegmentProfile | Subsegment],
    log_feature_means: Mapping[str, list[float | None]] | None = None,
) -> list[CenterRow]:
    """Build a row for each number, each boolean and the most common values of each category.

    Vector features have no rows. A feature that has never had a value has one row of None.

    Args:
        schema: The model's features.
        overall: The center of all `segments` together.
        segments: The columns of the table.
        log_feature_means: From `estimate_log_feature_means`. Each adds a row without deviations,
            before the center's.
    """
    segment_deviations = [
        {(trait.feature, trait.category): trait.deviation for trait in segment.traits}
        for segment in segments
    ]
    rows = []
    for feature in schema.features:
        centers = [overall[feature.name], *(segment.center[feature.name] for segment in segments)]
        for column, category, values in _split_feature(feature, centers):
            key = feature.name, category
            deviations = [by_trait.get(key, 0.0) for by_trait in segment_deviations]
            if means := (log_feature_means or {}).get(feature.name):
                rows.append(CenterRow(column, "mean", means[0], means[1:], [0.0] * len(segments)))
            statistic = _get_statistic(feature)
            rows.append(CenterRow(column, statistic, values[0], values[1:], deviations))
    return rows


def _get_statistic(feature: Feature) -> Statistic:
    if feature.kind != "number":
        return "share"
    return "geometric mean" if feature.options.log else "mean"


def _split_feature(
    feature: Feature, centers: list[FeatureValue | None]
) -> Iterator[tuple[str, str | None, list[float | None]]]:
    """Yield the column name, the category and the values in `centers` of each row of `feature`."""
    if feature.kind == "vector":
        return
    if None in centers:
        yield feature.name, None, [None] * len(centers)
    elif feature.kind == "category":
        shares = [value for value in centers if isinstance(value, dict)]
        max_shares = {label: max(share[label] for share in shares) for label in feature.labels}
        most_common = sorted(max_shares, key=lambda label: -max_shares[label])[:_MAX_CATEGORY_ROWS]
        for column_name, category in zip(feature.column_names, feature.labels, strict=True):
            if category in most_common:
                yield column_name, category, [share[category] for share in shares]
    else:
        yield feature.name, None, [value for value in centers if isinstance(value, float)]


def build_medoid_rows(schema: Schema, profiles: Sequence[SegmentProfile]) -> list[list[str]]:
    """Build a row for each non-vector feature: its name, and its value in each medoid.

    Returns:
        The rows, or an empty list if none of `profiles` has a medoid.
    """
    if not any(profile.medoid for profile in profiles):
        return []
    medoids = [profile.medoid or {} for profile in profiles]
    return [
        [feature.name, *(_format_event_value(medoid.get(feature.name)) for medoid in medoids)]
        for feature in schema.features
        if feature.kind != "vector"
    ]


def _format_event_value(value: object) -> str:
    if value is None:
        return MISSING_TEXT
    return format_number(value) if isinstance(value, float) else format_category(value)
