"""An automatic k: its first choice, its changes, and what stays the same through them."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from streamkm import RiverKMeans, StreamKMeans
from streamkm.analysis.model_profile import ModelProfile
from streamkm.config import load_config
from streamkm.errors import ConfigError
from streamkm.model import provisional
from streamkm.model.k_schedule import KSchedule
from streamkm.server.metrics import create_registry
from streamkm.server.status import Status
from streamkm.sinks.file import FilePaths
from streamkm.storage import snapshot
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.export import build_export
from streamkm.worker.file_run import run_file
from tests.support.models import run_command, run_json_command
from tests.support.streams import make_blobs, process_in_batches

GRID = np.array([[x, y] for x in (0.0, 12, 24) for y in (0.0, 12, 24)])
HALF_LIFE = 5000


def process_blobs(model, centers, row_count, seed=0):
    rows = make_blobs(np.random.default_rng(seed), centers, row_count)[0]
    return process_in_batches(model, rows, 1000)


def list_k_changes(notices):
    return [notice.details["k"] for notice in notices if notice.kind == "resize"]


def get_segments(model, centers):
    """Return the cluster and generation of each of `centers`."""
    clusters = model.predict(centers)
    return list(zip(clusters.tolist(), model.generations_[clusters].tolist(), strict=True))


def assert_outputs_show_clusters(path, expected):
    """Check `inspect`, an export and the metrics of the model file `path`, and write a report."""
    export_path = path.with_suffix(".export")
    run_command("model", "export", export_path, "--model", path)
    run_command("report", "--model", path, "--output", path.with_suffix(".html"))
    for model_path in (path, export_path):
        overview = run_json_command("inspect", "--model", model_path)
        assert sorted(segment["cluster"] for segment in overview["clusters"]) == expected
    status = Status("group", ["x0", "x1"])
    status.is_leader = True
    status.set_profile(ModelProfile.from_sections(snapshot.read_snapshot(path)))
    samples = [sample for family in create_registry(status).collect() for sample in family.samples]
    assert sorted({int(s.labels["cluster"]) for s in samples if "cluster" in s.labels}) == expected


@pytest.fixture(scope="module")
def mature_model():
    model = StreamKMeans("auto", half_life=HALF_LIFE, random_state=0)
    process_blobs(model, GRID[:7], 12_000)
    return model


@pytest.fixture
def model(mature_model):
    """A model of the first 7 segments of `GRID`, whose changes of k need lasting evidence."""
    return copy.deepcopy(mature_model)


@pytest.mark.parametrize(("k", "feature_count"), [(2, 3), (11, 40), (30, 6)])
def test_fit_finds_k(k, feature_count):
    rng = np.random.default_rng(k)
    rows, labels = make_blobs(rng, rng.normal(0, 12, (k, feature_count)), 2500)
    model = StreamKMeans("auto", random_state=0).fit(rows)
    assert model.n_clusters_ == len(model.cluster_centers_) == k
    assert len(set(zip(labels, model.labels_, strict=True))) == k
    assert clone(model).n_clusters == "auto"


@pytest.mark.slow
def test_sorted_input_ends_at_its_k_without_vacant_numbers():
    centers = GRID[[0, 4, 2, 6]]  # each feature separates some, so they are round when standardized
    rows, labels = make_blobs(np.random.default_rng(0), centers, 1800, [0.4, 0.3, 0.25, 0.05])
    model = StreamKMeans("auto", random_state=0)
    process_in_batches(model, rows[labels.argsort()], 300)
    assert model.n_clusters_ == len(model.cluster_centers_) == len(set(model.predict(rows))) == 4


def test_follows_seven_segments_to_nine_and_back(model):
    segments = get_segments(model, GRID[:7])
    assert list_k_changes(process_blobs(model, GRID, 15_000, seed=1).notices) == [9]
    assert len(set(model.predict(GRID))) == 9
    assert list_k_changes(process_blobs(model, GRID[:7], 15_000, seed=2).notices) == [7]
    assert get_segments(model, GRID[:7]) == segments


@pytest.mark.parametrize("phase_size", [4000, 12_000])
def test_follows_a_stream_that_is_shorter_than_the_default_half_life(phase_size):
    model, cluster_counts = StreamKMeans("auto", random_state=0), []
    for seed, k in enumerate((7, 9, 7)):
        process_blobs(model, GRID[:k], phase_size, seed)
        cluster_counts.append((model.n_clusters_, len(model.cluster_centers_)))
    assert cluster_counts == [(7, 7), (9, 9), (7, 7)]


def test_sorted_input_keeps_a_large_segment_that_small_ones_follow():
    rows, labels = make_blobs(
        np.random.default_rng(0), GRID[[0, 4, 2, 6]], 4000, [0.45] * 2 + [0.05] * 2
    )
    model = StreamKMeans("auto", scale="none", random_state=0)
    process_in_batches(model, rows[labels.argsort()], 1000)
    assert model.n_clusters_ == len(set(model.predict(GRID[[0, 4, 2, 6]]))) == 4


@pytest.mark.parametrize(("offset", "is_knee"), [(0, True), (12, False)])
def test_flag_is_a_gap_only_if_a_continuous_feature_has_one(offset, is_knee):
    rng = np.random.default_rng(0)
    flags = rng.integers(2, size=(1500, 1))
    rows = np.hstack([flags, flags, rng.normal(size=(1500, 2)) + offset * flags])
    k = StreamKMeans("auto", random_state=0).fit(rows).n_clusters_
    assert k > 3 if is_knee else k == 2


def test_provisional_regimes_do_not_raise_the_k_of_one_mass():
    rng, model = np.random.default_rng(0), StreamKMeans("auto", random_state=0)
    process_in_batches(model, rng.normal(size=(9000, 3)), 1000)
    k = model.n_clusters_
    for offset in (20, 40, 60):
        process_in_batches(model, rng.normal(offset, size=(7000, 3)), 1000)
        assert model.n_clusters_ <= k


def test_removal_leaves_a_vacant_number_that_returns_with_a_new_generation(model, tmp_path):
    segments = get_segments(model, GRID[:7])
    index = segments.index(min(segments))
    remaining = np.delete(GRID[:7], index, axis=0)
    notices = process_blobs(model, remaining, 8000).notices
    assert [notice.clusters for notice in notices if notice.kind == "removal"] == [(0,)]
    assert (model.n_clusters_, np.isnan(model.cluster_centers_[:, 0]).sum()) == (6, 1)
    assert get_segments(model, remaining) == segments[:index] + segments[index + 1 :]

    model.save(path := tmp_path / "model.skm")
    assert_outputs_show_clusters(path, list(range(1, 7)))
    model = StreamKMeans.load(path)
    process_blobs(model, np.vstack([remaining, GRID[8:]]), 10_000)
    assert get_segments(model, GRID[8:]) == [(0, segments[index][1] + 1)]


def test_rollback_restores_k_without_reusing_a_generation(model):
    older = copy.deepcopy(model)
    process_blobs(model, GRID[1:8], 10_000)  # one segment ends and one begins
    ended, added = get_segments(older, GRID[:1])[0], get_segments(model, GRID[7:8])[0]
    older._learner.model.roll_back_from(model._learner.model)
    assert get_segments(older, GRID[1:7]) == get_segments(model, GRID[1:7])
    process_blobs(older, GRID[:8], 10_000)
    assert older.n_clusters_ == 8
    assert not {ended, added} & set(get_segments(older, GRID[:8]))


@pytest.mark.slow
def test_segment_that_divides_gradually_is_split_and_merged_again(model):
    others, notices = get_segments(model, GRID[1:7]), []
    for gap in (2, 4, 6, *[7] * 5, 6, 4, 2, *[0] * 11):
        centers = np.vstack([GRID[1:7], GRID[0] + [[-gap / 2, 0], [gap / 2, 0]]])
        notices += process_blobs(model, centers, 3000, seed=len(notices) + gap).notices
    assert list_k_changes(notices) == [8, 7]
    assert get_segments(model, GRID[1:7]) == others


@pytest.mark.parametrize("outage_size", [300, 6000])
def test_outage_does_not_become_a_lasting_segment(model, outage_size):
    segments = get_segments(model, GRID[:7])
    process_blobs(model, [[-40, -40]], outage_size // 6)
    process_blobs(model, np.vstack([GRID[:7], [[-40, -40]]]), outage_size)
    process_blobs(model, GRID[:7], 15_000, seed=1)
    assert (model.n_clusters_, get_segments(model, GRID[:7])) == (7, segments)
    assert model.assign([[-40, -40]]).outlier.all()


def test_accepted_burst_gets_an_additional_cluster(model):
    segments = get_segments(model, GRID[:7])
    rows = make_blobs(np.random.default_rng(0), [[-40, -40]], 20)[0]
    assert list_k_changes(provisional.accept_rows(model._learner.model, rows)) == [8]
    assert get_segments(model, GRID[:7]) == segments
    assert not model.assign(rows).outlier.any()


def test_rejected_burst_gets_no_cluster_and_is_not_exported(model):
    rows = make_blobs(np.random.default_rng(0), [[-40, -40]], 20)[0]
    provisional.reject_rows(model._learner.model, rows)
    assert not list_k_changes(
        process_blobs(model, np.vstack([GRID[:7], [[-40, -40]]]), 7000).notices
    )
    assert model.assign(rows).outlier.all()
    export = build_export(model._learner.to_sections(), raw_rows=False)
    assert not any(row[0].tobytes()[::-1] in export["model"] for row in rows)


def test_change_of_units_keeps_k_and_numbers(model):
    clusters = model.predict(GRID[:7])
    rows = make_blobs(np.random.default_rng(1), GRID[:7], 10_000)[0]
    notices = process_in_batches(model, rows * [100, 1], 500).notices
    assert not list_k_changes(notices)
    assert np.array_equal(model.predict(GRID[:7] * [100, 1]), clusters)


@pytest.mark.slow
def test_k_of_uniform_rows_is_stable():
    rows = np.random.default_rng(0).random((200_000, 2))
    model = StreamKMeans("auto", random_state=0)
    assert len(list_k_changes(process_in_batches(model, rows, 10_000).notices)) <= 2
    assert 4 <= model.n_clusters_ <= 12


def test_number_of_reviews_is_bounded_when_the_stream_keeps_changing():
    schedule, review_count = KSchedule(), 0
    for position in range(1000, 100_000_000, 1000):
        schedule.record_change(remembered_count=0)
        if schedule.is_due(position, timed_age=0):
            schedule.record_review(position, timed_age=0, remembered_count=0)
            review_count += 1
    assert review_count < 300


def test_switching_between_fixed_and_automatic_k_keeps_the_segments(model):
    segments = get_segments(model, GRID[:7])
    for n_clusters in (7, "auto"):
        process_blobs(model.set_params(n_clusters=n_clusters), GRID[:7], 100)
        assert get_segments(model, GRID[:7]) == segments


@pytest.mark.parametrize("rows", [[[1.0, 2]], [[1.0, 2]] * 50, [[1.0, 2], [3, np.nan]] * 9])
def test_few_distinct_rows_get_at_most_as_many_clusters(rows):
    model = StreamKMeans("auto", random_state=0).fit(rows)
    process_in_batches(model, np.array(rows * 40), 50)
    assert 1 <= model.n_clusters_ <= len({row[0] for row in rows})


@pytest.mark.parametrize(
    "options", [{"n_clusters": "many"}, {"n_clusters": "auto", "init": "random"}]
)
def test_invalid_parameters_are_refused(options):
    with pytest.raises(ConfigError, match='"auto"'):
        StreamKMeans(**options).fit(GRID)


def test_river_estimator_finds_k():
    model = RiverKMeans("auto", seed=0)
    for x, y in make_blobs(np.random.default_rng(0), GRID[:5], 1000)[0].tolist():
        model.learn_one({"x": x, "y": y})
    assert sorted(model.centers) == sorted(model.predict_one({"x": x, "y": y}) for x, y in GRID[:5])


@pytest.mark.parametrize("aggregate", [None, "mean"])
def test_file_run_finds_k_of_events_and_of_entities(tmp_path, aggregate):
    rng, ids = np.random.default_rng(0), np.tile(np.arange(1200), 5)
    rows = GRID[ids % 6] + rng.normal(size=(len(ids), 2))
    pd.DataFrame({"id": ids, "x": rows[:, 0], "y": rows[:, 1]}).to_csv(tmp_path / "in", index=False)
    features = json.dumps({name: {"aggregate": aggregate} for name in "xy"})
    config = load_config(None, [f"features={features}", "id_field=id", "model.k=auto"])
    paths = FilePaths(str(tmp_path / "in"), str(tmp_path / "out"))
    run_file(config, paths, tmp_path / "model", lambda: False)
    model = ModelCheckpoint.from_sections(snapshot.read_snapshot(tmp_path / "model")).model
    assert model.settings.cluster_count == len(set(model.assign_rows(GRID[:6]).cluster)) == 6
