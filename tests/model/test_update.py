import numpy as np
import pytest

from streamkm import StreamKMeans
from streamkm.config.model_settings import ModelSettings, make_default_names
from streamkm.model.model import Model
from tests.support.streams import make_blobs, make_centers, process_in_batches


@pytest.mark.parametrize(("half_life", "expected_center"), [(None, 0.5), (10, 2 / 3), (1e-6, 1)])
def test_weights_decay_by_event_count(half_life, expected_center):
    model = StreamKMeans(1, half_life, scale="none")
    model.partial_fit(np.zeros((10, 1))).partial_fit(np.ones((10, 1)))
    assert model.cluster_centers_[0, 0] == pytest.approx(expected_center)


@pytest.mark.parametrize(
    ("elapsed_seconds", "expected_center"), [(0, 0.5), (3600, 2 / 3), (1e9, 1)]
)
def test_weights_decay_by_event_time(elapsed_seconds, expected_center):
    model = StreamKMeans(1, "1h", scale="none")
    model.partial_fit(np.zeros((10, 1)), times=0).partial_fit(
        np.ones((10, 1)), times=elapsed_seconds
    )
    assert model.cluster_centers_[0, 0] == pytest.approx(expected_center)


@pytest.mark.parametrize("seed", range(3))
def test_update_matches_numpy_reference(seed):
    rng = np.random.default_rng(seed)
    true_centers = make_centers(rng, 4, 3, gap=20)
    model = StreamKMeans(4, 3000, scale="none", outlier_threshold=1e6, init=true_centers)
    expected, weights = true_centers.copy(), np.zeros(4)
    for size in rng.integers(50, 900, 30):
        rows, row_weights = make_blobs(rng, true_centers, size)[0], rng.random(size)
        nearest = np.linalg.norm(rows[:, None] - expected, axis=2).argmin(1)
        weights *= 2 ** (-size / 3000)
        for j in np.unique(nearest):
            is_member = nearest == j
            weights[j] += row_weights[is_member].sum()
            mean = np.average(rows[is_member], axis=0, weights=row_weights[is_member])
            expected[j] += row_weights[is_member].sum() / weights[j] * (mean - expected[j])
        np.testing.assert_array_equal(
            model.process(rows, sample_weight=row_weights).cluster, nearest
        )
        np.testing.assert_allclose(model.cluster_centers_, expected, atol=1e-9)


@pytest.mark.parametrize("batch", [10, 300, 20_000])
def test_decay_is_independent_of_batch_size(batch):
    rows = np.repeat([0.0, 1.0], [18_000, 2000])[:, None]
    model = StreamKMeans(1, 2000, scale="none", outlier_threshold=10, random_state=0)
    process_in_batches(model, rows, batch)
    assert model.cluster_centers_[0, 0] == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("batch", [1, 100])
def test_ignore_single_future_timestamp(batch):
    rows = np.repeat([0.0, 1.0], [2000, 100])[:, None]
    times = 1.8e9 + np.arange(2100.0)
    corrupt_times = times.copy()
    corrupt_times[1950] = 4.07e9
    actual_centers = []
    for timestamps in (times, corrupt_times):
        model = StreamKMeans(1, "100s", scale="none", outlier_threshold=10, random_state=0)
        process_in_batches(model, rows, batch, timestamps)
        actual_centers.append(model.cluster_centers_[0, 0])
    assert actual_centers == pytest.approx([0.5, 0.5], abs=0.02)


@pytest.mark.parametrize("jump", [3.6e9, -1e9])
def test_continue_learning_after_time_jump(jump):
    rng = np.random.default_rng(0)
    true_centers = np.array([[0.0, 0], [10, 10]])
    model, times = StreamKMeans(2, "1h", random_state=0), 1.8e9 + np.arange(40_000.0)
    process_in_batches(model, make_blobs(rng, true_centers, 5000)[0], times=times[:5000])
    clusters = model.predict(true_centers)
    process_in_batches(model, make_blobs(rng, true_centers + 1, 40_000)[0], times=times + jump)
    np.testing.assert_allclose(model.cluster_centers_[clusters], true_centers + 1, atol=0.15)
    assert np.isfinite([*model.shares_, model.inertia_]).all()


def test_sample_is_bounded_and_represents_decayed_stream():
    model = Model(ModelSettings(names=make_default_names(1), k=1, half_life=20_000, threshold=1e9))
    is_recent = np.arange(300_000) >= 280_000
    values = (np.random.default_rng(0).normal(size=300_000).round(3) + 1e-4 * is_recent)[:, None]
    model.seed_centers(values[:500])
    for batch in np.split(values, 600):
        model.apply_summary(model.score_batch(batch)[1])
    rows, weights = model.copy_sample()
    assert len(rows) <= 4096
    assert weights.sum() == pytest.approx(20_000 / np.log(2), rel=0.1)
    assert weights[
        np.abs(rows - rows.round(3))[:, 0] > 5e-5
    ].sum() / weights.sum() == pytest.approx(0.5, abs=0.05)
