"""Carrying a model over to other features."""

import numpy as np
import pytest
from msgspec.structs import replace

from streamkm.config.features import FeatureOptions
from streamkm.errors import ConfigError
from streamkm.features.changes import FeatureChange
from streamkm.features.schema import Schema
from streamkm.model.arrays import signed_log
from streamkm.storage import segment_names
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.feature_change import convert_sections, drop_outdated_sample
from tests.support.models import fit_model
from tests.support.streams import make_blobs

# Segments 2 and 3 differ only in c.
CENTERS = np.array([[20.0, 20, 20], [60, 20, 20], [20, 60, 20], [20, 60, 60]])
ROWS = make_blobs(np.random.default_rng(0), CENTERS, 3000)[0]
PLANS = FeatureOptions(categories=("free", "pro"))


def create_checkpoint(**options):
    """Return a checkpoint in which each segment is named after its index in `CENTERS`."""
    schema = Schema(("a", "b", "c"))
    checkpoint = ModelCheckpoint(fit_model(schema, ROWS, k=4, **options).model, schema)
    scorer = checkpoint.model.copy_scorer()
    for index, cluster in enumerate(scorer.assign_rows(CENTERS).cluster.tolist()):
        checkpoint.segment_names = segment_names.assign_name(
            checkpoint.segment_names, scorer, cluster, str(index)
        )
    return checkpoint


def convert(checkpoint, features, include_sample=True):
    sections = checkpoint.to_sections(include_sample=include_sample)
    return ModelCheckpoint.from_sections(convert_sections(sections, Schema(features), "reset it"))


def get_names(checkpoint, rows):
    scorer = checkpoint.model.copy_scorer()
    names = segment_names.get_current_names(checkpoint.segment_names, scorer)
    return [names.get(cluster) for cluster in scorer.assign_rows(rows).cluster.tolist()]


@pytest.mark.parametrize("include_sample", [True, False])
@pytest.mark.parametrize("options", [{}, {"metric": "mahalanobis"}, {"pca": 3}], ids=str)
def test_reordering_keeps_centers_labels_and_outliers(options, include_sample):
    old = create_checkpoint(**options)
    new = convert(old, ("c", "a", "b"), include_sample)
    before, after = old.model.assign_rows(ROWS), new.model.assign_rows(ROWS[:, [2, 0, 1]])
    assert np.allclose(new.model.state.scorer.centers, old.model.state.scorer.centers[:, [2, 0, 1]])
    assert np.array_equal(after.cluster, before.cluster)
    assert after.outlier.mean() < 0.01
    assert new.model.assign_rows(np.array([[40.0, 40, 40]])).outlier.all()
    assert get_names(new, CENTERS[:, [2, 0, 1]]) == ["0", "1", "2", "3"]
    assert new.model.event_count == len(ROWS)
    assert new.model.reservoir.row_count == len(ROWS) * include_sample


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "mahalanobis"])
def test_added_feature_joins_the_distance_and_keeps_names(metric):
    checkpoint = convert(create_checkpoint(metric=metric), ("new", "a", "b", "c"))
    centers, model = np.column_stack([[5, 10, 15, 20], CENTERS]), checkpoint.model
    for seed in range(20):
        result, summary = model.score_batch(
            make_blobs(np.random.default_rng(seed), centers, 200)[0]
        )
        assert result.outlier.mean() < 0.05
        assert not [n for n in model.apply_summary(summary) if n.kind != "adoption"]
    scorer = model.copy_scorer()
    assert not scorer.space.unknown_columns
    assert get_names(checkpoint, centers) == ["0", "1", "2", "3"]
    actual = scorer.centers[scorer.assign_rows(centers).cluster]
    assert np.allclose(actual, scorer.prepare_rows(centers), rtol=0.1)


def test_removed_feature_ends_only_the_segments_that_it_separated():
    checkpoint = convert(create_checkpoint(), ("a", "b"))
    assert get_names(checkpoint, CENTERS[:, :2]) == ["0", "1", None, None]
    notices = [pending.notice for pending in checkpoint.progress.outbox]
    assert notices[0].details == {"changes": {"c": "removed"}}
    assert [notice.details["reason"] for notice in notices[1:]] == ["features"] * 2


def test_log_option_converts_centers_in_both_directions():
    old = create_checkpoint()
    logged = convert(old, {"a": FeatureOptions(log=True), "b": None, "c": None})
    rows = np.column_stack([signed_log(ROWS[:, 0]), ROWS[:, 1:]])
    result = logged.model.assign_rows(rows)
    assert np.array_equal(result.cluster, old.model.assign_rows(ROWS).cluster)
    assert result.outlier.mean() < 0.01
    restored = convert(logged, ("a", "b", "c"))
    assert np.allclose(
        restored.model.state.scorer.centers, old.model.state.scorer.centers, atol=0.01
    )
    assert get_names(restored, CENTERS) == ["0", "1", "2", "3"]


def test_columns_are_matched_by_name_path_and_category():
    old = Schema({"a": None, "b": None, "plan": PLANS, "text": FeatureOptions(hash=2)})
    new = Schema(
        {
            "plan": replace(PLANS, categories=("pro", "team")),
            "amount": FeatureOptions(path="a"),
            "text": FeatureOptions(hash=3),
        }
    )
    change, nan = FeatureChange(old, new), np.nan
    converted = change.convert_rows(np.array([[1.0, 2, 0, 1, 1, 0], [3, 4, nan, nan, 0, 1]]))
    expected = [[1, 0, 1, nan, nan, nan], [nan, nan, 3, nan, nan, nan]]
    assert np.array_equal(converted, expected, equal_nan=True)
    assert change.describe_changes() == {
        "b": "removed",
        "text": "redefined",
        "plan": "categories changed",
        "amount": "renamed from a",
    }


@pytest.mark.parametrize(
    ("options", "features", "message"),
    [
        ({}, ("x", "y"), r"none of its features \(a, b, c\) remains.*reset it"),
        (
            {},
            {"a": None, "n": FeatureOptions(aggregate="count")},
            "only one of them has aggregates",
        ),
        ({"metric": "cosine"}, {"a": FeatureOptions(log=True), "b": None}, "only directions"),
        ({"pca": 3}, ("a", "b"), "pca is 3"),
    ],
)
def test_impossible_change_is_refused(options, features, message):
    with pytest.raises(ConfigError, match=message):
        convert(create_checkpoint(**options), features)


def test_sample_from_before_a_change_is_not_restored():
    old = create_checkpoint()
    complete, latest = old.to_sections(), convert(old, ("c", "b", "a")).to_sections()
    assert "sample" not in drop_outdated_sample(complete, latest)
    assert "sample" in drop_outdated_sample(latest, latest)


@pytest.mark.parametrize("seed", range(5))
def test_lower_k_keeps_the_names_of_surviving_segments_only(seed):
    checkpoint = create_checkpoint(seed=seed, scale="none")
    centers, model = CENTERS, checkpoint.model
    notices = model.apply_settings(replace(model.settings, k=3))
    checkpoint.enqueue_notices(notices, 0)
    clusters = model.assign_rows(centers).cluster.tolist()
    expected = [str(i) if clusters.count(j) == 1 else None for i, j in enumerate(clusters)]
    assert get_names(checkpoint, centers) == expected
    assert expected.count(None) == 2
