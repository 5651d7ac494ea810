import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamkm import StreamKMeans
from streamkm.config.model_settings import ModelSettings, make_default_names
from streamkm.errors import ConfigError
from streamkm.model.engine import choose_engine
from streamkm.model.layout import CandidateColumn, Statistic
from streamkm.model.model import Model
from streamkm.model.summary import Summary
from tests.support import reference_engine
from tests.support.streams import make_blobs, make_centers

property_settings = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def create_seeded_model(rng, k, d, **options):
    model = Model(ModelSettings(names=make_default_names(d), k=k, **options))
    true_centers = make_centers(rng, 5, d)
    model.seed_centers(make_blobs(rng, true_centers, 600)[0])
    return model, true_centers


@property_settings
@given(
    seed=st.integers(0, 1000),
    n=st.integers(1, 5) | st.integers(1, 1500),
    k=st.integers(1, 20),
    d=st.integers(2, 90),
    position=st.integers(0, 5000),
    metric=st.sampled_from(["euclidean", "cosine", "mahalanobis"]),
    pca=st.sampled_from([None, None, 2]),
    is_weighted=st.booleans(),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_kernel_matches_array_reference(seed, n, k, d, position, metric, pca, is_weighted, dtype):
    rng = np.random.default_rng(seed)
    model, true_centers = create_seeded_model(rng, k, d, metric=metric, pca=pca)
    rows = make_blobs(rng, true_centers, n)[0].astype(dtype)
    rows[::50] += 40 * rng.normal(size=rows[::50].shape)
    weights = rng.random(n) if is_weighted else np.empty(0)
    outputs = []
    for engine in (choose_engine(threads=1), reference_engine.score_rows):
        scorer = model.copy_scorer()
        scorer.position = position
        outputs.append(scorer.score_batch(rows, None, weights, engine))
    (result, summary), (expected_result, expected_summary) = outputs
    np.testing.assert_array_equal(result.cluster, expected_result.cluster)
    np.testing.assert_array_equal(scorer.predict_labels(rows), expected_result.cluster)
    np.testing.assert_array_equal(result.outlier, expected_result.outlier)
    np.testing.assert_allclose(result.distance, expected_result.distance, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(result.score, expected_result.score, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(summary.tables, expected_summary.tables, rtol=1e-4, atol=1e-5)


def test_separate_close_centers_despite_distant_center():
    rng = np.random.default_rng(0)
    rows, true_labels = make_blobs(rng, [[0, 0], [12, 12], [1e6, 1e6]], 3000)
    model = StreamKMeans(3, scale="none", random_state=0).partial_fit(rows)
    assert len(set(zip(true_labels, model.predict(rows), strict=True))) == 3


def test_prefix_search_finds_center_that_differs_only_in_last_feature():
    rng = np.random.default_rng(0)
    true_centers = np.repeat(5 * rng.normal(size=(4, 64)), 2, axis=0)
    true_centers[::2, -1] += 40
    rows, true_labels = make_blobs(rng, true_centers, 2000)
    model = StreamKMeans(8, scale="none", init=true_centers, random_state=0).partial_fit(rows)
    np.testing.assert_array_equal(model.predict(rows), model.transform(rows).argmin(axis=1))
    assert len(set(zip(true_labels, model.assign(rows).cluster, strict=True))) == 8


def test_float32_rows_keep_precision_far_from_origin():
    rng = np.random.default_rng(0)
    rows = (make_blobs(rng, [[0, 0], [12, 12]], 2000)[0] + 1e6).astype(np.float32)
    model = StreamKMeans(2, random_state=0).partial_fit(rows)
    expected = model.assign(rows.astype(np.float64))
    np.testing.assert_allclose(model.assign(rows).distance, expected.distance, atol=1e-5)


def test_row_within_any_threshold_is_inlier():
    rng = np.random.default_rng(0)
    rows = np.vstack([rng.normal(0, 3, (2000, 1)), rng.normal(25, 2, (2000, 1))])
    model = StreamKMeans(2, scale="none", random_state=0).partial_fit(rng.permutation(rows))
    probes = np.linspace(-40, 60, 500)[:, None]
    exceeds_all_thresholds = (model.transform(probes) > model.thresholds_).all(axis=1)
    np.testing.assert_array_equal(model.assign(probes).outlier, exceeds_all_thresholds)
    assert 0 < exceeds_all_thresholds.sum() < 500


def test_output_is_independent_of_thread_count():
    rng = np.random.default_rng(0)
    rows = make_blobs(rng, make_centers(rng, 30, 24), 90_000)[0]
    runs = []
    for thread_count in (1, 3):
        model = StreamKMeans(30, random_state=0, n_threads=thread_count)
        results = [model.process(part) for part in np.array_split(rows, 4)]
        runs.append((results[-1].distance, model.cluster_centers_, model.predict(rows)))
    for serial, parallel in zip(*runs, strict=True):
        np.testing.assert_array_equal(serial, parallel)


def test_reject_unknown_backend():
    with pytest.raises(ConfigError, match="cpu or cupy"):
        choose_engine("tpu")


@property_settings
@given(seed=st.integers(0, 1000), sizes=st.lists(st.integers(0, 3000), min_size=1, max_size=8))
def test_merged_summaries_equal_summary_of_all_rows(seed, sizes):
    rng = np.random.default_rng(seed)
    model, true_centers = create_seeded_model(rng, 5, 3)
    parts = [make_blobs(rng, true_centers, size)[0] for size in sizes]
    scorer = model.copy_scorer()
    merged = Summary.merge([scorer.score_batch(part)[1] for part in parts])
    merged = Summary.from_bytes(merged.subsample_candidates(100).to_bytes())
    expected = model.copy_scorer().score_batch(np.concatenate(parts))[1]
    np.testing.assert_allclose(merged.tables.sum(0), expected.tables.sum(0), rtol=1e-5, atol=1e-6)
    assert (
        merged.event_count
        == merged.tables[:, :, [Statistic.INLIER_COUNT, Statistic.OUTLIER_COUNT]].sum()
        == sum(sizes)
    )
    assert merged.candidates[:, CandidateColumn.WEIGHT].sum() == pytest.approx(sum(sizes))
