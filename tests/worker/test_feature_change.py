"""Changes of the features in file runs, and in the rolling restart of a group."""

import json
from collections import defaultdict

import pytest

from streamkm.config import load_config
from streamkm.sinks.file import FilePaths
from streamkm.storage import edits, snapshot
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.file_entity_store import FileEntityStore
from streamkm.storage.segment_names import get_current_names
from streamkm.worker.file_run import run_file
from streamkm.worker.preflight import run_checks, run_file_checks
from tests.support import entity_groups
from tests.support.file_job import FileJob, make_csv_rows, read_json_lines
from tests.support.process import wait_until
from tests.support.worker_group import CENTERS, get_metric, is_ready, make_events

OLD_AGGREGATES = entity_groups.FEATURES | {
    "amounts": {"aggregate": "count_distinct", "path": "amount"},
    "weekly": {"aggregate": "count", "window": "7d"},
}
NEW_AGGREGATES = {
    "later_total": {"aggregate": "sum", "expression": "amount + 0"},
    "weekly": OLD_AGGREGATES["weekly"],
    "total": OLD_AGGREGATES["total"] | {"log": True},
    "count": OLD_AGGREGATES["count"],
}


def get_names(checkpoint):
    return get_current_names(checkpoint.segment_names, checkpoint.model.state.scorer)


def name_segments(config, path, model):
    """Name each segment after its index in `CENTERS`, and return the names by cluster."""
    clusters = model.assign_rows(CENTERS).cluster.tolist()
    for index, cluster in enumerate(clusters):
        edits.set_segment_name(config, path, cluster, str(index))
    return {cluster: str(index) for index, cluster in enumerate(clusters)}


def make_timed_purchases(count, seed):
    return [event | {"time": 1.7e9 + seed} for event in entity_groups.make_purchases(count, seed)]


def assert_aggregates_continue(records, earlier_events, later_events):
    assert entity_groups.get_totals(records) == entity_groups.compute_totals(
        earlier_events + later_events
    )
    later_totals = defaultdict(int)
    for event in later_events:
        later_totals[str(event["id"])] += event["amount"]
    for entity_id, record in records.items():
        assert (record["later_total"], record["weekly"]) == (
            later_totals[entity_id],
            record["count"],
        )
        assert "amounts" not in record


def test_file_run_resumes_with_other_features(tmp_path):
    job = FileJob(tmp_path)
    job.input.write_text(job.input.read_text()[:-3])  # the last line is completed later
    job.run()
    names = name_segments(load_config(None, []), job.model, job.load_model())
    job.input.write_text("id,x,y\n" + make_csv_rows(3000) + make_csv_rows(2000, 3000))
    features = "features={y: , sum: {expression: x + y}, x: }"

    stored = job.model.read_bytes()
    preview = "\n".join(m for _, m in run_file_checks(load_config(None, [features]), job.model))
    assert "Feature sum: added." in preview
    assert "4 of 4 keep their numbers and names" in preview
    assert job.model.read_bytes() == stored

    job.run(features)
    job.assert_complete(5000)
    checkpoint = ModelCheckpoint.from_sections(snapshot.read_snapshot(job.model))
    assert (checkpoint.schema.names, get_names(checkpoint)) == (("y", "sum", "x"), names)
    assert not checkpoint.model.state.scorer.space.unknown_columns
    assert sum(result["outlier"] for result in read_json_lines(job.output)) < 25


def test_check_previews_the_names_that_a_lower_k_ends(tmp_path):
    job = FileJob(tmp_path)
    job.run()
    name_segments(load_config(None, []), job.model, job.load_model())
    preview = [m for _, m in run_file_checks(load_config(None, ["model.k=3"]), job.model)]
    assert "k changes from 4 to 3." in preview
    assert sum("loses its name" in message for message in preview) == 2


def test_file_of_entities_keeps_its_aggregates(tmp_path):
    model_path, inputs = tmp_path / "model", [make_timed_purchases(2000, seed) for seed in (0, 1)]
    for events, features in zip(inputs, (OLD_AGGREGATES, NEW_AGGREGATES), strict=True):
        (path := tmp_path / "in.jsonl").write_text("".join(json.dumps(e) + "\n" for e in events))
        settings = [
            f"features={json.dumps(features)}",
            "id_field=id",
            "time_field=time",
            "model.k=3",
        ]
        paths = FilePaths(str(path), str(tmp_path / "out"))
        run_file(load_config(None, settings), paths, model_path, lambda: False)
    assert_aggregates_continue(entity_groups.collect_records(FileEntityStore(model_path)), *inputs)
    assert (
        ModelCheckpoint.from_sections(snapshot.read_snapshot(model_path)).model.event_count == 4000
    )


def produce_to_all(group, events):
    for partition in range(group.partitions):
        group.produce(events[partition :: group.partitions], partition=partition)


def assert_rollback_keeps_features(group, event_count, names):
    """Roll back to the oldest model with centers, which is from before the change."""
    entry = next(entry for entry in edits.list_history(group.config) if entry.event_count)
    assert entry.event_count <= 4000
    edits.roll_back_model(group.config, entry.number)
    checkpoint = group.wait_until_counted(event_count)
    assert (checkpoint.model.settings.names, get_names(checkpoint)) == (("z", "x", "y"), names)


def wait_until_all_read(workers):
    wait_until(
        lambda: all(is_ready(w) and get_metric(w, "streamkm_partitions") for w in workers), 120
    )


@pytest.mark.apache_kafka
@pytest.mark.parametrize("k", [4, "auto"])
def test_group_gains_a_feature_in_a_rolling_restart(group, k):
    group, event_count = (
        group(
            partitions=4,
            model={"k": k},
            checkpoint={"history_interval": "1s", "history": 1000},
        ),
        0,
    )

    def produce_events(count):
        nonlocal event_count
        events = make_events(count, event_count)
        produce_to_all(group, [event | {"z": event["x"] - event["y"]} for event in events])
        event_count += count

    old_workers = [group.start_worker() for _ in range(2)]
    produce_events(4000)
    names = name_segments(group.config, None, group.wait_until_counted(4000, old_workers[0]).model)
    wait_until_all_read(old_workers)
    features = "features=[z, x, y]"
    checks = list(run_checks(load_config(group.path, [features])))
    assert ("ok", "Segments: 4 of 4 keep their numbers and names.") in checks

    def produce_until(condition):
        wait_until(lambda: produce_events(100) or condition(), 120)

    assert old_workers[0].stop() == 0
    new_worker = group.start_worker("--set", features)
    produce_until(lambda: group.load_checkpoint().schema.names == ("z", "x", "y"))
    produce_until(lambda: get_metric(new_worker, "streamkm_events_total"))
    wait_until_all_read([new_worker, old_workers[1]])
    old_count = get_metric(old_workers[1], "streamkm_events_total")
    produce_until(lambda: get_metric(old_workers[1], "streamkm_events_total") > old_count)
    assert old_workers[1].stop() == 0
    group.start_worker("--set", features)
    produce_events(2000)

    checkpoint = group.wait_until_counted(event_count, new_worker)
    assert (checkpoint.schema.names, get_names(checkpoint)) == (("z", "x", "y"), names)
    assert not checkpoint.model.state.scorer.space.unknown_columns
    results = group.read_results(event_count)
    assert {result["id"] for result in results} == set(range(event_count))
    assert_rollback_keeps_features(group, event_count, names)
    later_results = [result for result in results if result["id"] >= 4000]
    assert all(result["name"] == names.get(result["cluster"]) for result in later_results)
    # In its first 8,192 events, an automatic k can add a cluster and remove it again.
    assert k == "auto" or all(result["name"] for result in later_results)


@pytest.mark.apache_kafka
def test_group_of_entities_keeps_its_aggregates_in_a_rolling_restart(group):
    group = group(partitions=4, features=OLD_AGGREGATES, time_field="time", model={"k": 3})
    earlier_events, later_events = (make_timed_purchases(2000, seed) for seed in (0, 1))
    old_worker = group.start_worker()
    produce_to_all(group, earlier_events)
    group.wait_until_counted(2000, old_worker)

    (new_path := group.path.with_suffix(".new.yaml")).write_text(
        json.dumps(json.loads(group.path.read_text()) | {"features": NEW_AGGREGATES})
    )
    new_worker = group.start_worker("-c", new_path)
    new_worker.wait_until(lambda: "later_total" in group.load_checkpoint().schema.names, 120)
    produce_to_all(group, later_events[:1000])
    wait_until_all_read([old_worker, new_worker])
    produce_to_all(group, later_events[1000:])
    group.wait_until_counted(4000, new_worker)
    assert [old_worker.stop(), new_worker.stop()] == [0, 0]
    assert_aggregates_continue(
        entity_groups.load_records(group.config), earlier_events, later_events
    )
