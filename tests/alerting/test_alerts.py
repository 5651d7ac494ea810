"""Outlier alerts and incidents."""

import numpy as np
import pytest

from tests.support.local_group import LocalGroup
from tests.support.worker_group import make_events, split_into_batches


def make_burst(count, x, y, first_id=10_000):
    noise = np.random.default_rng(count).normal(scale=0.2, size=(count, 2)).tolist()
    return [{"id": first_id + i, "x": x + dx, "y": y + dy} for i, (dx, dy) in enumerate(noise)]


def create_trained_group(*settings, frozen=True, **options):
    group = LocalGroup(*settings, **options)
    group.feed_batches(*split_into_batches(make_events(5000), 500))
    count = len(group.workers)
    group.settings.append(f"model.frozen={frozen}")
    group.restart_workers()
    for _ in range(count - 1):
        group.start_worker()
    group.run_for()
    return group


def test_outlier_alert_uses_original_units():
    features = "features={x: {log: true}, y: null, plan: {categories: [free, paid]}, z: null}"
    group = LocalGroup(features, "model.k=1")
    noise = np.random.default_rng(0).normal(size=(2000, 3)).tolist()
    group.feed_batches([{"x": 100 + a, "y": b, "z": c, "plan": "free"} for a, b, c in noise])
    group.feed_batches({"id": "007", "x": 5000, "y": 0.5, "plan": "free"})
    alert, result = group.read_output("alerts", "outlier")[-1], group.read_output("assignments")[-1]
    assert alert["event"] == {"x": 5000, "y": 0.5, "plan": "free", "z": None}
    assert (alert["id"], alert["cluster"], alert["offset"]) == ("007", 0, 1)
    assert alert["threshold"] < alert["distance"] == pytest.approx(result["distance"])
    top = alert["features"][0]
    assert (top["feature"], top["value"]) == ("x", 5000)
    assert (top["usual"], top["share"]) == pytest.approx((100, 1), rel=0.01)


def test_alert_score_alerts_on_inliers():
    group = create_trained_group("outliers.alert_score=1.5", "outliers.threshold=1000")
    high_score_ids = {row["id"] for row in group.read_output("assignments") if row["score"] >= 1.5}
    assert 0 < len(high_score_ids) < 5000
    assert {alert["id"] for alert in group.read_output("alerts", "high_score")} == high_score_ids


def test_large_burst_across_workers_opens_one_incident():
    group = create_trained_group("outliers.alerts_per_second=50", partitions=3, workers=3)
    for index, batch in enumerate(split_into_batches(make_burst(10_000, 200, 20), 250)):
        group.produce_events(batch + make_events(250, 20_000 + 250 * index), index % 3)
        group.run_for(0.1)
    group.run_for(30)
    group.restart_workers()
    group.run_for(40)

    opened, closed = group.read_output("alerts", "incident")
    assert (opened["state"], closed["state"], closed["reason"]) == ("opened", "closed", "quiet")
    assert opened["key"] == closed["key"]
    assert 10_000 <= closed["count"] <= 10_005  # a baseline outlier may have the same direction
    assert closed["features"] == ["x"]
    assert all(10_000 <= example < 20_000 for example in closed["example_ids"])
    assert 500 <= len(group.read_output("alerts", "outlier")) < 2500
    assert sum(row["outlier"] for row in group.read_output("assignments")) >= 10_000


def test_bursts_in_different_directions_are_different_incidents():
    group = create_trained_group()
    group.feed_batches(make_burst(100, 200, 20) + make_burst(50, 0, -200))
    incidents = group.read_output("alerts", "incident")
    assert [(i["row"], i["features"]) for i in incidents] == [(0, ["x"]), (100, ["y"])]
    assert len({incident["key"] for incident in incidents}) == 2


def test_only_outliers_above_baseline_open_an_incident():
    group = LocalGroup("outliers.threshold=0.3")  # which about one event in a hundred passes
    group.feed_batches(*split_into_batches(make_events(40_000), 500))
    assert len(group.read_output("alerts", "outlier")) > 200
    assert group.read_output("alerts", "incident") == []
    group.feed_batches(make_events(440, 40_000) + make_burst(60, 200, 20))
    assert len(group.read_output("alerts", "incident")) == 1


def test_adopted_incident_closes_with_its_cluster():
    half_life = "model.half_life=2s"  # three such periods confirm a provisional cluster
    group = create_trained_group(half_life, frozen=False, partitions=2, workers=2)
    for index, batch in enumerate(split_into_batches(make_burst(8000, 200, 20), 200)):
        group.produce_events(batch + make_events(200, 20_000 + 200 * index), index % 2)
        group.run_for(0.2)
    group.run_for(100)
    opened, closed = group.read_output("alerts", "incident")
    last = [row for row in group.read_output("assignments") if 10_000 <= row["id"] < 20_000][-1]
    assert (closed["key"], closed["reason"]) == (opened["key"], "adopted")
    assert (closed["clusters"], last["outlier"]) == ([last["cluster"]], False)
