"""Without --raw-rows, an export or a report holds the values of no single event."""

import numpy as np
import pytest
from msgspec.structs import replace

from streamkm import StreamKMeans
from streamkm.config import load_config
from streamkm.errors import InputError
from streamkm.storage import edits, snapshot
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.export import build_export
from tests.support.file_job import HEADER, FileJob
from tests.support.local_group import LocalGroup
from tests.support.process import run_cli
from tests.support.worker_group import CENTERS, make_events

SINGLE_EVENT = [7654.321, 9876.543]


def make_rows(count, seed=0):
    rng = np.random.default_rng(seed)
    return CENTERS[np.arange(count) % 4] + rng.normal(size=(count, 2))


def train_model(directory, rows, *settings):
    job = FileJob(directory)
    lines = (f"{index},{x},{y}\n" for index, (x, y) in enumerate(rows.tolist()))
    job.input.write_text(HEADER + "".join(lines))
    job.run(*settings)
    return job


def find_exposed_values(sections, rows):
    """Return the values of `rows` that any section holds as a float64, in either byte order."""
    data = b"".join(sections.values())
    return [
        value
        for value in rows.ravel().tolist()
        if any(np.array(value, dtype).tobytes() in data for dtype in ("<f8", ">f8"))
    ]


def fit_with_single_event(path):
    rows = np.vstack([make_rows(400), SINGLE_EVENT])
    estimator = StreamKMeans(n_clusters=5, init=np.vstack([CENTERS, SINGLE_EVENT])).fit(rows)
    assert np.bincount(estimator.labels_).tolist() == [100, 100, 100, 100, 1]
    estimator.save(path)
    return rows


@pytest.mark.integration
def test_cluster_of_one_event_is_left_out(tmp_path):
    rows = fit_with_single_event(model_path := tmp_path / "model")
    edits.set_segment_name(load_config(None, []), model_path, 4, "single")
    edits.set_segment_name(load_config(None, []), model_path, 0, "regulars")
    completed = run_cli("model", "export", tmp_path / "export", "--model", model_path)
    assert "would show their values: 4." in completed.stderr
    export = snapshot.read_snapshot(tmp_path / "export")
    assert find_exposed_values(export, rows) == []
    checkpoint = ModelCheckpoint.from_sections(export)
    scorer = checkpoint.model.copy_scorer()
    assert scorer.is_active.tolist() == [True, True, True, True, False]
    assert scorer.generations.tolist() == [0, 0, 0, 0, 1]
    assert (
        max(
            scorer.centers.max(),
            scorer.space.standardization[0].max(),
            scorer.feature_deviations.max(),
        )
        < 25
    )
    assert scorer.assign_rows(rows[:400]).cluster.tolist() == [0, 1, 2, 3] * 100
    assert [name.name for name in checkpoint.segment_names] == ["regulars"]

    raw_export = build_export(snapshot.read_snapshot(model_path), raw_rows=True)
    assert ModelCheckpoint.from_sections(raw_export).model.copy_scorer().centers[
        4
    ] == pytest.approx(SINGLE_EVENT)


@pytest.mark.parametrize("raw_rows", [False, True])
@pytest.mark.integration
def test_report_shows_a_cluster_of_one_event_only_with_raw_rows(tmp_path, raw_rows):
    fit_with_single_event(tmp_path / "model")
    options = "--model", tmp_path / "model", "--output", tmp_path / "report.html"
    assert run_cli("report", *options, *["--raw-rows"] * raw_rows).returncode == 0
    data = (tmp_path / "report.html").read_text().split('id="data"')[1].split("</script>")[0]
    assert ("7654" in data) == raw_rows


@pytest.mark.parametrize("row_count", [3, 4, 5, 7, 9, 13, 40, 513, 1025])
@pytest.mark.parametrize("setting", ["model.k=4", "model.k=9", "model.frozen=true"])
def test_export_holds_no_input_value_and_resumes_learning(tmp_path, row_count, setting):
    rows = make_rows(row_count, seed=row_count)
    job = train_model(tmp_path, rows, setting)
    export = build_export(snapshot.read_snapshot(job.model), raw_rows=False)
    assert find_exposed_values(export, rows) == []
    scorer = ModelCheckpoint.from_sections(export).model.copy_scorer()
    assert not np.isclose(scorer.centers[:, None], rows, rtol=1e-6).all(axis=2).any()

    group = LocalGroup(setting, workers=0)
    group.start_worker(initial=export)
    group.feed_batches(make_events(2000), make_events(2000, 2000))
    model = group.load_checkpoint().model
    assert model.event_count == row_count + 4000
    assert model.settings.frozen or model.copy_scorer().is_active.all()


def test_export_of_large_clusters_scores_like_the_model(tmp_path):
    job = train_model(tmp_path, rows := make_rows(2000))
    export = build_export(snapshot.read_snapshot(job.model), raw_rows=False)
    expected, actual = (
        job.load_model().assign_rows(rows),
        ModelCheckpoint.from_sections(export).model.assign_rows(rows),
    )
    assert np.array_equal(actual.cluster, expected.cluster)
    assert np.array_equal(actual.score, expected.score)


def test_export_of_two_events_is_refused(tmp_path):
    job = train_model(tmp_path, make_rows(2))
    with pytest.raises(InputError, match="--raw-rows"):
        build_export(snapshot.read_snapshot(job.model), raw_rows=False)


def fit_with_sparse_feature(path, value_rows, *, is_common_elsewhere):
    """Fit a third feature that, in the segment of row 0, only the rows `value_rows` have."""
    rows = np.column_stack([make_rows(3000), np.random.default_rng(1).normal(size=3000)])
    rows[:: 4 if is_common_elsewhere else 1, 2] = np.nan
    rows[value_rows, 2] = SINGLE_EVENT[: len(value_rows)]
    estimator = StreamKMeans(n_clusters=4, random_state=0)
    for start in range(0, len(rows), 600):
        estimator.partial_fit(rows[start : start + 600])
    estimator.save(path)
    return rows


@pytest.mark.parametrize("is_common_elsewhere", [False, True])
@pytest.mark.parametrize("value_rows", [[0], [0, 4], [2800], [0, 2800]], ids=str)
def test_export_hides_feature_of_one_or_two_events(tmp_path, value_rows, is_common_elsewhere):
    path = tmp_path / "model"
    rows = fit_with_sparse_feature(path, value_rows, is_common_elsewhere=is_common_elsewhere)
    export = build_export(snapshot.read_snapshot(path), raw_rows=False)
    assert find_exposed_values(export, rows[value_rows]) == []
    state = ModelCheckpoint.from_sections(export).model.state
    scorer, inverse_deviations = state.scorer, state.drift_detector.inverse_deviations[:, 2]
    # The rare values exceed 7,000, and the others are standard normal or absent.
    limit = 5 if is_common_elsewhere else 0
    assert np.abs(scorer.centers[:, 2]).max() <= limit
    assert scorer.get_spreads().deviations[:, 2].max() <= limit
    assert abs(scorer.space.standardization[0, 2]) <= limit
    assert scorer.feature_deviations[2] <= limit
    assert (inverse_deviations > 1 / 5).all() or not inverse_deviations.any()
    result = scorer.assign_rows(np.delete(rows, value_rows, axis=0))
    assert len(set(result.cluster.tolist())) == 4
    assert result.outlier.mean() < 0.01


def test_export_with_scattered_missing_values_scores_like_the_model(tmp_path):
    rows = make_rows(3000)
    rows[::37, 0] = rows[5::37, 1] = np.nan
    StreamKMeans(n_clusters=4, random_state=0).fit(rows).save(tmp_path / "model")
    sections = snapshot.read_snapshot(tmp_path / "model")
    expected, actual = (
        ModelCheckpoint.from_sections(stored).model.assign_rows(rows).score
        for stored in (sections, build_export(sections, raw_rows=False))
    )
    assert np.array_equal(actual, expected)


def test_export_omits_the_scorer_from_before_a_refit(tmp_path):
    rows = fit_with_single_event(tmp_path / "model")
    checkpoint = ModelCheckpoint.from_sections(snapshot.read_snapshot(tmp_path / "model"))
    state = checkpoint.model.state
    state.scorer.reference = replace(state.scorer.copy(), reference=None)
    assert set(SINGLE_EVENT) <= set(find_exposed_values(checkpoint.to_sections(), rows))
    assert find_exposed_values(build_export(checkpoint.to_sections(), raw_rows=False), rows) == []
