"""Rows with missing values are assigned, flagged and learned on their present features."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from streamkm.config.model_settings import ModelSettings, make_default_names
from streamkm.errors import InputError
from streamkm.model import offline
from streamkm.model.model import Model
from streamkm.model.scorer import Scorer
from streamkm.storage import snapshot
from tests.storage.fixtures.record import FIXTURE_DIRECTORY
from tests.support import reference_engine
from tests.support.segments import (
    add_anomalies,
    create_model,
    generate_segments,
    remove_cells,
    run_model,
)

TRANSFORM_OPTIONS = [
    {},
    {"scale": "none"},
    {"metric": "cosine"},
    {"metric": "mahalanobis"},
    {"pca": 3},
    {"metric": "cosine", "pca": 3},
    {"metric": "mahalanobis", "pca": 3},
]


def get_change_notices(result, start):
    return [notice.message for notice in result.notices if notice.position > start]


@pytest.mark.parametrize("options", TRANSFORM_OPTIONS, ids=str)
@pytest.mark.parametrize("missing_rate", [0.002, 0.1])
def test_missing_values_do_not_raise_outlier_rate(missing_rate, options):
    rng = np.random.default_rng(0)
    segments = generate_segments(rng, 40_000)
    rows = remove_cells(rng, segments.rows, missing_rate)
    result = run_model(create_model(**options), rows)
    is_incomplete = np.isnan(rows).any(axis=1)
    assert is_incomplete.sum() > 250
    assert result.outlier[is_incomplete].mean() <= result.outlier[~is_incomplete].mean() + 0.005
    assert result.outlier.mean() < 0.002
    assert get_change_notices(result, 5000) == []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("direction", ["one_feature", "random"])
@pytest.mark.parametrize("missing_rate", [0, 0.02])
def test_flag_anomalies_at_12_deviations(missing_rate, direction, seed):
    rng = np.random.default_rng(seed)
    segments = generate_segments(rng, 30_000)
    rows, anomalies = add_anomalies(rng, segments, direction, missing_rate)
    result = run_model(create_model(), rows)
    assert result.outlier[anomalies].sum() >= 95
    assert np.delete(result.outlier, anomalies).mean() < 0.001


@pytest.mark.parametrize("options", TRANSFORM_OPTIONS, ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_keep_segments_during_long_feature_outage(seed, options):
    rng = np.random.default_rng(seed)
    segments = generate_segments(rng, 100_000)
    rows = segments.rows.copy()
    rows[20_000:80_000, seed] = np.nan
    model = create_model(half_life=5000, **options)
    before = run_model(model, rows[:20_000])
    expected_clusters = model.assign_rows(segments.centers).cluster
    during, after = run_model(model, rows[20_000:80_000]), run_model(model, rows[80_000:])
    assert during.outlier.mean() <= before.outlier.mean() + 0.002
    assert after.outlier[:2000].mean() <= before.outlier.mean() + 0.005
    assert get_change_notices(during, 0) + get_change_notices(after, 0) == []
    np.testing.assert_array_equal(model.assign_rows(segments.centers).cluster, expected_clusters)


def test_keep_segments_that_differ_only_in_missing_feature():
    rng = np.random.default_rng(0)
    centers = np.array([[0, 0, 0], [30, 0, 0], [0, 30, 0], [15, 0, 30.0]])
    labels = rng.choice(4, 100_000, p=[0.4, 0.1, 0.25, 0.25])
    rows = centers[labels] + rng.normal(size=(len(labels), 3))
    rows[20_000:80_000, 0] = np.nan
    model = create_model(k=4, feature_count=3, half_life=5000)
    result = run_model(model, rows)
    assert result.outlier.mean() < 0.001
    assert get_change_notices(result, 5000) == []
    is_complete = ~np.isnan(rows[:, 0])
    assert adjusted_rand_score(labels[is_complete], result.cluster[is_complete]) > 0.999


@pytest.mark.parametrize("options", TRANSFORM_OPTIONS, ids=str)
def test_add_feature_that_was_missing_at_seeding(options):
    rng = np.random.default_rng(0)
    segments = generate_segments(rng, 40_000)
    rows = segments.rows.copy()
    rows[:20_000, 3] = np.nan
    model = create_model(**options)
    result = run_model(model, rows)
    assert result.outlier.mean() < 0.002
    assert get_change_notices(result, 5000) == []
    probes = segments.centers.copy()
    assert not model.assign_rows(probes).outlier.any()
    probes[:, 3] += 1000 * segments.deviations[:, 3]
    assert model.assign_rows(probes).outlier.all()


@pytest.mark.parametrize("options", TRANSFORM_OPTIONS, ids=str)
def test_scoring_methods_agree_on_incomplete_rows(options):
    rng = np.random.default_rng(0)
    rows = remove_cells(rng, generate_segments(rng, 3000).rows, 0.2)
    rows[7] = np.nan
    settings = ModelSettings(names=make_default_names(4), k=5, **options)
    scorer = Scorer.from_bytes(offline.fit_model(settings, rows).copy_scorer().to_bytes())
    result, summary = scorer.copy().score_batch(rows)
    assert np.isfinite(summary.tables).all()
    assert np.isfinite(result.score).all()
    assert (result.distance[7], result.outlier[7]) == (0, False)
    np.testing.assert_array_equal(scorer.predict_labels(rows), result.cluster)
    np.testing.assert_allclose(
        scorer.compute_distances(rows).min(1), result.distance, rtol=1e-3, atol=1e-4
    )
    np.testing.assert_allclose(scorer.compute_memberships(rows).sum(1), 1)
    assert not scorer.compute_contributions(rows, result.cluster)[np.isnan(rows)].any()
    assert np.isfinite(scorer.project_rows(rows)).all()
    for index in range(20):
        expected = result.cluster[index], result.score[index]
        assert scorer.assign_row(rows[index]) == pytest.approx(expected, rel=1e-3)
    array_result, array_summary = scorer.copy().score_batch(
        rows, engine=reference_engine.score_rows
    )
    np.testing.assert_array_equal(array_result.cluster, result.cluster)
    np.testing.assert_array_equal(array_result.outlier, result.outlier)
    np.testing.assert_allclose(array_summary.tables, summary.tables, rtol=1e-3, atol=1e-5)


def test_distance_uses_only_present_features():
    rng = np.random.default_rng(0)
    rows = remove_cells(rng, generate_segments(rng, 3000).rows, 0.2)
    scorer = offline.fit_model(
        ModelSettings(names=make_default_names(4), k=5, scale="none"), rows
    ).copy_scorer()
    expected = np.sqrt(np.nansum(np.square(rows[:, None] - scorer.centers), axis=2))
    np.testing.assert_allclose(scorer.compute_distances(rows), expected, rtol=1e-3, atol=1e-2)


def test_missing_values_do_not_bias_centers_scale_or_thresholds():
    rng = np.random.default_rng(0)
    segments = generate_segments(rng, 20_000)
    settings = ModelSettings(names=make_default_names(4), k=5)
    complete = offline.fit_model(settings, segments.rows).copy_scorer()
    incomplete = offline.fit_model(settings, remove_cells(rng, segments.rows, 0.2)).copy_scorer()
    clusters, expected = (
        scorer.predict_labels(segments.centers) for scorer in (incomplete, complete)
    )
    errors = (incomplete.centers[clusters] - segments.centers) / segments.deviations
    assert np.abs(errors).max() < 0.15
    np.testing.assert_allclose(
        incomplete.feature_deviations, complete.feature_deviations, rtol=0.05
    )
    np.testing.assert_allclose(
        incomplete.thresholds[clusters], complete.thresholds[expected], rtol=0.5
    )


def test_adopt_new_segment_with_missing_values():
    rng = np.random.default_rng(0)
    segments = generate_segments(rng, 60_000, k=6)
    is_kept = segments.labels != np.where(np.arange(60_000) < 20_000, 5, 0)
    model = create_model(half_life=5000)
    result = run_model(model, remove_cells(rng, segments.rows[is_kept], 0.1))
    assert result.outlier[-5000:].mean() < 0.002
    assert len(set(model.assign_rows(segments.centers[1:]).cluster)) == 5


@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_reject_infinity_in_batch_with_missing_values(value):
    rows = generate_segments(np.random.default_rng(0), 1000).rows
    model = create_model()
    model.seed_centers(rows)
    rows[3, 0], rows[5, 1] = np.nan, value
    for method in (
        model.score_batch,
        model.assign_rows,
        model.copy_scorer().predict_labels,
        create_model().seed_centers,
    ):
        with pytest.raises(InputError, match="Row 5"):
            method(rows)


def test_snapshot_preserves_missing_values_in_sample():
    rng = np.random.default_rng(0)
    rows = remove_cells(rng, generate_segments(rng, 20_000).rows, 0.1)
    rows[:, 2] = np.nan
    model = create_model()
    run_model(model, rows[:10_000])
    restored = Model.from_sections(model.to_sections())
    np.testing.assert_array_equal(restored.copy_sample()[0], model.copy_sample()[0])
    np.testing.assert_array_equal(
        restored.assign_rows(rows).distance, model.assign_rows(rows).distance
    )


def test_format_1_model_scores_incomplete_rows_before_refit():
    model = Model.from_sections(snapshot.read_snapshot(FIXTURE_DIRECTORY / "v1" / "file_run.skm"))
    scorer, rows = model.copy_scorer(), model.copy_sample()[0]
    assert scorer.spreads is None
    rows = rows[~scorer.assign_rows(rows).outlier]
    rows[:, 0] = np.nan
    result, summary = scorer.score_batch(rows)
    assert not result.outlier.any()
    assert np.isfinite(summary.tables).all()
    assert scorer.assign_rows(rows + 1e6).outlier.all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", TRANSFORM_OPTIONS, ids=str)
def test_results_are_finite_for_any_missing_pattern(options):
    rng = np.random.default_rng(0)
    for batch_size in (1, 3, 10, 40, 300):
        rows = generate_segments(rng, 8 * batch_size).rows
        rows = remove_cells(rng, rows, rng.choice([0, 0.3, 0.95, 1], 4))
        model = create_model(**options)
        result = run_model(model, rows, batch_size)
        assert np.isfinite([result.distance, result.score]).all()
        assert np.isfinite(model.copy_scorer().centers).all()
        assert model.event_count == len(rows)
