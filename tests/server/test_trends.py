import dataclasses
from itertools import pairwise

import pytest

from streamkm.server.trends import MAX_SAMPLES, add_segment_sample, select_segment_trend
from streamkm.storage.timeline import SegmentTrends, Timeline
from tests.server.browser import fit_wide_model
from tests.support.models import get_customer_model


def record_trends(profile, event_counts, trends=None):
    trends = trends or SegmentTrends()
    for event_count in event_counts:
        trends = add_segment_sample(
            trends,
            schema=profile.schema,
            scorer=profile.scorer,
            stats=dataclasses.replace(profile.stats, events=event_count),
            event_time=float(event_count),
        )
    return trends


def test_trend_has_share_and_center_in_original_units():
    profile = get_customer_model().create_profile()
    cluster = int(profile.stats.shares.argmin())
    trends = Timeline.from_bytes(Timeline(trends=record_trends(profile, [5])).to_bytes()).trends
    (point,) = select_segment_trend(trends, cluster, 0)
    assert (point["share"], point["center"]["spend"]) == pytest.approx((0.1, 900), rel=0.1)
    assert select_segment_trend(trends, cluster, 1) == []


def test_long_history_is_bounded_and_evenly_spaced():
    trends = record_trends(get_customer_model().create_profile(), range(1, 3001))
    counts = [sample.event_count for sample in trends.samples]
    assert (len(counts), counts[0], counts[-1]) == (MAX_SAMPLES, 1, 3000)
    assert max(b - a for a, b in pairwise(counts)) < 3 * 3000 / MAX_SAMPLES


def test_size_is_bounded_for_a_wide_model_and_changed_columns_restart_it():
    narrow_trends = record_trends(get_customer_model().create_profile(), [1])
    profile = fit_wide_model(k=40, feature_count=30).create_profile()
    trends = record_trends(profile, range(2, 200), narrow_trends)
    assert trends.samples[0].event_count == 2
    assert len(Timeline(trends=trends).to_bytes()) < 100_000
