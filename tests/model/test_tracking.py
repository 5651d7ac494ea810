"""Centers follow continuous motion, and only that. The motion is reported as one condition."""

import copy

import numpy as np
import pandas as pd
import pytest

from streamkm import StreamKMeans
from tests.support.motion import (
    compute_windowed_ari,
    make_orbiting_rows,
    make_rotating_rows,
    make_translating_rows,
)
from tests.support.streams import (
    DAY,
    make_blobs,
    make_centers,
    make_drifted_rows,
    process_in_batches,
)


def create_model(k, **parameters):
    return StreamKMeans(k, **{"scale": "none", "random_state": 0} | parameters)


def list_motion_phases(notices):
    return [notice.details["motion"] for notice in notices if "motion" in notice.details]


@pytest.mark.parametrize(("name", "min_ari"), [("2cdt", 0.82), ("moving_squares", 0.97)])
@pytest.mark.parametrize("batch_size", [100, 65_536])
def test_track_public_stream(public_data, name, min_ari, batch_size):
    frame = pd.read_csv(public_data / f"drift_{name}.csv.gz")[:16_000]
    labels = frame.pop("label").to_numpy()
    result = process_in_batches(create_model(labels.max() + 1), frame.to_numpy(), batch_size)
    assert compute_windowed_ari(labels, result.cluster) > min_ari
    assert list_motion_phases(result.notices) == ["started"]


@pytest.mark.parametrize(("name", "min_ari"), [("2cdt", 0.75), ("moving_squares", 0.9)])
def test_track_public_stream_with_automatic_k(public_data, name, min_ari):
    frame = pd.read_csv(public_data / f"drift_{name}.csv.gz")[:16_000]
    labels, model = frame.pop("label").to_numpy(), create_model("auto")
    clusters = process_in_batches(model, frame.to_numpy(), 1000).cluster
    assert model.n_clusters_ == labels.max() + 1
    assert compute_windowed_ari(labels[13_000:], clusters[13_000:]) > min_ari


@pytest.mark.parametrize(("seed", "batch_size"), [(0, 50), (1, 1000), (2, 65_536)])
@pytest.mark.parametrize(
    ("make_rows", "k", "d", "speed"),
    [
        (make_translating_rows, 3, 2, 0.02),
        (make_translating_rows, 6, 16, 0.002),
        (make_rotating_rows, 4, 2, 0.01),
        (make_orbiting_rows, 8, 2, 0.005),
    ],
)
def test_track_generated_stream(make_rows, k, d, speed, seed, batch_size):
    rows, labels = make_rows(np.random.default_rng(seed), k, d, speed, n=10_000)
    result = process_in_batches(create_model(k), rows, batch_size)
    assert compute_windowed_ari(labels, result.cluster) > 0.95
    assert result.outlier.mean() < 0.01
    assert list_motion_phases(result.notices) == ["started"]


@pytest.mark.parametrize(
    "parameters",
    [{"half_life": 200}, {"half_life": "7d"}, {"scale": "standard"}, {"pca": 3}],
    ids=str,
)
def test_track_with_other_settings_and_missing_values(parameters):
    rng = np.random.default_rng(3)
    rows, labels = make_translating_rows(rng, 4, 4, 0.005, n=6000)
    rows[rng.random(len(rows)) < 0.05, 1] = np.nan
    times = 1.8e9 + 0.1 * np.arange(len(rows))
    result = process_in_batches(create_model(4, **parameters), rows, 500, times)
    assert compute_windowed_ari(labels, result.cluster) > 0.95
    assert list_motion_phases(result.notices) == ["started"]


def test_motion_is_one_condition_from_start_to_end():
    rng = np.random.default_rng(0)
    rows, labels = make_translating_rows(rng, 4, 3, 0.005, n=40_000, start=12_000, stop=22_000)
    model = create_model(4)
    before = process_in_batches(model, rows[:12_000], 4000)
    (start,) = model.process(rows[12_000:22_000]).notices
    stats = model._learner.model.compute_stats()
    after = process_in_batches(model, rows[22_000:], 4000)
    (end,) = after.notices

    assert (start.kind, start.signal, end.kind) == ("drift", "centre", "drift_end")
    assert start.position < 13_500 < 22_000 < end.position < 32_000
    assert stats.moving_clusters == (0, 1, 2, 3)
    assert stats.drift["centre"] >= 1
    assert stats.movement == pytest.approx(50 / np.sqrt(3), rel=0.3)
    assert model._learner.model.compute_stats().moving_clusters == ()
    assert np.array_equal(
        [np.bincount(before.cluster[labels[:12_000] == j]).argmax() for j in range(4)],
        [np.bincount(after.cluster[labels[22_000:] == j]).argmax() for j in range(4)],
    )


def test_slow_motion_is_one_condition_with_short_half_life():
    rows, _ = make_translating_rows(np.random.default_rng(0), 3, 2, 0.0005, n=50_000, start=10_000)
    notices = process_in_batches(create_model(3, half_life=200), rows, 100).notices
    assert list_motion_phases(notices) == ["started"]
    assert sum(notice.kind == "drift" for notice in notices) <= 3


@pytest.mark.parametrize("parameters", [{"half_life": None}, {"frozen": True}], ids=str)
def test_no_tracking_without_forgetting(parameters):
    rows, _ = make_translating_rows(np.random.default_rng(0), 3, 2, 0.005, n=6000)
    assert not list_motion_phases(process_in_batches(create_model(3, **parameters), rows).notices)


@pytest.mark.parametrize("shift", [2, 4, 30])
@pytest.mark.parametrize(("segment_count", "k"), [(4, 4), (1, 8), (3, 8)])
def test_step_change_is_not_motion(segment_count, k, shift):
    rng = np.random.default_rng(shift)
    rows, _ = make_blobs(rng, make_centers(rng, segment_count, 2, gap=60), 24_000)
    rows[20_000:, 0] += shift
    notices = process_in_batches(create_model(k), rows).notices
    assert not list_motion_phases(notices)
    assert any(notice.kind == "drift" for notice in notices)


def test_outage_of_moving_cluster_is_flagged():
    rows, labels = make_translating_rows(np.random.default_rng(0), 4, 2, 0.005, n=12_000)
    is_outage = (labels == 0) & (np.arange(len(rows)) // 200 == 50)
    rows[is_outage] += 40
    result = process_in_batches(create_model(4), rows, 1000)
    assert result.outlier[is_outage].all()
    assert compute_windowed_ari(labels[10_500:], result.cluster[10_500:]) > 0.95


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("segment_count", "k", "d"), [(1, 3, 1), (1, 8, 2), (3, 8, 4), (12, 4, 3)])
def test_stationary_stream_is_not_motion(segment_count, k, d, seed):
    rng = np.random.default_rng(seed)
    rows, _ = make_blobs(rng, make_centers(rng, segment_count, d), 10_000)
    assert not list_motion_phases(process_in_batches(create_model(k), rows).notices)


def test_daily_cycle_is_not_motion():
    rng, times = np.random.default_rng(0), 1.8e9 + 12.0 * np.arange(21_600)
    rows, _ = make_blobs(rng, make_centers(rng, 3, 2, gap=30), len(times))
    rows[:, 0] += 5 * np.sin(2 * np.pi * times / DAY)
    result = process_in_batches(create_model(3, half_life="7d"), rows, 100, times)
    assert not list_motion_phases(result.notices)


def test_restored_model_continues_motion_identically():
    rows, _ = make_rotating_rows(np.random.default_rng(0), 4, 2, 0.01, n=5000)
    model = create_model(4)
    model.process(rows[:3000])
    restored = copy.deepcopy(model)
    expected, actual = model.process(rows[3000:]), restored.process(rows[3000:])
    np.testing.assert_array_equal(actual.cluster, expected.cluster)
    assert not actual.notices


def test_change_of_k_ends_motion():
    rows, _ = make_rotating_rows(np.random.default_rng(0), 4, 2, 0.01, n=3100)
    model = create_model(4).partial_fit(rows[:3000])
    notices = model.set_params(n_clusters=5).process(rows[3000:]).notices
    assert list_motion_phases(notices) == ["ended"]


@pytest.mark.parametrize("change", ["centre", "share", "inertia"])
@pytest.mark.parametrize(("half_life", "start"), [(200, 8000), (100_000, 3000)])
def test_report_drift_with_short_half_life_and_early(change, half_life, start):
    rng = np.random.default_rng(1)
    centers = make_centers(rng, 4, 2)
    rows = np.vstack(
        [make_blobs(rng, centers, start)[0], make_drifted_rows(rng, centers, 5000, change)]
    )
    notices = process_in_batches(StreamKMeans(4, half_life, random_state=1), rows).notices
    (notice,) = [notice for notice in notices if notice.kind == "drift"]
    assert (notice.signal, notice.position > start) == (change, True)


def test_motion_keeps_a_mostly_constant_feature_constant_in_the_sample():
    rng = np.random.default_rng(0)
    rows = make_translating_rows(rng, 3, 2, 0.005, n=6000)[0]
    is_varying = rng.random(len(rows)) < 0.05
    model = create_model(3)
    result = process_in_batches(model, np.c_[rows, is_varying * rng.random(len(rows))], 500)
    assert list_motion_phases(result.notices) == ["started"]
    assert np.mean(model._learner.model.copy_sample()[0][:, 2] == 0) > 0.9
