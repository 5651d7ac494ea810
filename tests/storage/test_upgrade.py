"""State that a released version stored opens with every field, and resumes."""

import hashlib
import json
import shutil
import statistics
from contextlib import closing

import msgspec
import numpy as np
import pytest

from streamkm import StreamKMeans
from streamkm.kafka import create_cluster
from streamkm.storage import snapshot
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.file_records import decode_records, encode_records
from streamkm.storage.history import HistoryIndex
from streamkm.storage.timeline import Timeline
from streamkm.storage.topics import get_state_topics
from tests.storage.fixtures.record import FEATURES, FILE_SETTINGS, FIXTURE_DIRECTORY
from tests.support.local_group import LocalGroup
from tests.support.process import run_cli
from tests.support.worker_group import CENTERS, WorkerGroup, make_events


@pytest.fixture(params=sorted(path.name for path in FIXTURE_DIRECTORY.glob("v*/")))
def release_directory(request):
    return FIXTURE_DIRECTORY / request.param


def flatten_fields(value, path=()):
    """Return every leaf of a decoded section, keyed by its path."""
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {p: v for key, item in items for p, v in flatten_fields(item, (*path, key)).items()}
    return {path: value}


def assert_incidents_survive(stored_section, rewritten_section):
    stored = msgspec.msgpack.decode(stored_section)["incidents"]["tracked"]
    incidents = msgspec.msgpack.decode(rewritten_section)["incidents"]["incidents"]
    assert [
        (i["number"], i["began"], i["active"], i["burst"]["count"], i["burst"]["ids"])
        for i in stored
        if i["number"] and not i["adopted"]
    ] == [
        (r["number"], r["start_time"], i["last_time"], r["count"], r["example_ids"])
        for i in incidents
        for r in [i["record"]]
    ]


def assert_fields_survive(stored_sections, rewritten_sections):
    for name, section in stored_sections.items():
        expected = flatten_fields(msgspec.msgpack.decode(section), (name,))
        actual = flatten_fields(msgspec.msgpack.decode(rewritten_sections[name]), (name,))
        if name == "model" and ("model", "time") in expected:  # format 1: migrated into `clock`
            assert actual["model", "clock", "time"] == expected.pop(("model", "time"))
            stored = msgspec.msgpack.decode(section)["sources"]
            for partition in (key for key, source in stored.items() if source["probes"]):
                migrated_time = actual["model", "clock", "partitions", partition, "time"]
                assert migrated_time == statistics.median_low(stored[partition]["probes"])
            expected = {path: value for path, value in expected.items() if "probes" not in path}
        if name == "progress":  # migrated into `incidents`; the usual rate is learned again
            assert_incidents_survive(section, rewritten_sections[name])
            migrated_paths = [("incidents", "tracked"), ("incidents", "usual")]
            expected = {p: value for p, value in expected.items() if p[1:3] not in migrated_paths}
        assert {path: actual.get(path, "absent") for path in expected} == expected


def rewrite_sections(sections):
    """Decode each section into the present classes, and encode it again."""
    return ModelCheckpoint.from_sections(sections).to_sections() | {
        **encode_records(decode_records(sections)),
        "timeline": Timeline.from_bytes(sections.get("timeline")).to_bytes(),
        "history": msgspec.msgpack.encode(HistoryIndex.from_sections(sections)),
    }


def read_group_topics(release_directory):
    return msgspec.msgpack.decode((release_directory / "group_topics.msgpack").read_bytes())


def restore_local_group(release_directory):
    group = LocalGroup(FEATURES, partitions=2, workers=0)
    for topic, partition, records in read_group_topics(release_directory):
        for key, value in records:
            group.kafka.write(topic, partition, key, value)
    group.start_worker()
    return group


def relocate_format_1_files(sections, input_path, output_path):
    """Format 1 identifies files by absolute path, so restate a recorded run for these paths."""
    progress, content = msgspec.msgpack.decode(sections["progress"]), input_path.read_bytes()
    # The fingerprint covers the path, the first 64 KiB and the last 64 KiB.
    digest = hashlib.sha256(bytes(input_path.resolve()) + content + content).hexdigest()[:32]
    output_length = progress["outputs"]["/data/results.jsonl"]
    output_path.write_text("\n" * output_length)
    progress |= {"source": f"{len(content)}:{digest}", "outputs": {str(output_path): output_length}}
    return sections | {"progress": msgspec.msgpack.encode(progress)}


def test_model_file_keeps_every_field(release_directory):
    sections = snapshot.read_snapshot(release_directory / "file_run.skm")
    tracker = ModelCheckpoint.from_sections(sections).progress.incidents
    assert [(record.state, record.count) for record in tracker.list_incidents()] == [("open", 12)]
    assert_fields_survive(sections, rewrite_sections(sections))


@pytest.mark.integration
def test_interrupted_file_run_resumes(release_directory, tmp_path):
    model_path, output_path = tmp_path / "model.skm", tmp_path / "results.jsonl"
    sections = snapshot.read_snapshot(release_directory / "file_run.skm")
    if release_directory.name == "v1":
        sections = relocate_format_1_files(sections, release_directory / "events.csv", output_path)
    else:  # later formats identify files by content
        shutil.copyfile(release_directory / "results.jsonl", output_path)
    snapshot.write_snapshot(model_path, sections)
    previous_output = output_path.read_text()
    completed = run_cli(
        *("run", "--input", release_directory / "events.csv"),
        *("--model", model_path, "--output", output_path),
        *(f"--set={setting}" for setting in FILE_SETTINGS),
    )
    assert completed.returncode == 0, completed.stderr
    assert output_path.read_text().startswith(previous_output)
    results = list(map(json.loads, output_path.read_text().removeprefix(previous_output).split()))
    assert [result["offset"] for result in results] == list(range(900, 1012))
    assert {result["name"] for result in results} == {"regulars", None}
    assert not any(result["outlier"] for result in results)
    assert "Incident 1 closed: 12 " in completed.stderr
    assert StreamKMeans.load(model_path).n_samples_seen_ == 1012


@pytest.mark.parametrize("file_name", ["library.skm", "library_unseeded.skm"])
def test_library_snapshot_keeps_every_field(release_directory, file_name, tmp_path):
    StreamKMeans.load(release_directory / file_name).save(tmp_path / file_name)
    assert_fields_survive(
        snapshot.read_snapshot(release_directory / file_name),
        snapshot.read_snapshot(tmp_path / file_name),
    )


@pytest.mark.parametrize(
    ("file_name", "event_count"), [("library.skm", 14_000), ("library_unseeded.skm", 2)]
)
def test_library_snapshot_resumes(release_directory, file_name, event_count):
    estimator = StreamKMeans.load(release_directory / file_name)
    rows = np.array([[event["x"] + 1.5, event["y"]] for event in make_events(1000)])
    times = {"times": 1.8e9 + np.arange(14_000, 15_000)} if event_count > 2 else {}
    result = estimator.process(rows, **times)
    assert result.outlier.mean() < 0.01
    assert estimator.n_samples_seen_ == event_count + 1000
    errors = np.linalg.norm(estimator.cluster_centers_[:, None] - CENTERS - [1.5, 0], axis=2)
    assert errors.min(axis=0).max() < 0.5


def test_group_topics_keep_every_field(release_directory):
    sections = restore_local_group(release_directory).open_store().load_sections()
    assert sections.keys() >= {"model", "sample", "progress", "names", "history", "timeline"}
    assert_fields_survive(sections, rewrite_sections(sections))


def test_group_delivers_pending_notice_and_closes_open_incident(release_directory):
    group = restore_local_group(release_directory)
    (pending,) = group.load_checkpoint().progress.outbox
    group.run_for(120)
    opened, closed = group.read_output("alerts", "incident")
    assert (opened["id"], opened["state"]) == (pending.id, "opened")
    assert (closed["key"], closed["count"]) == (opened["key"], 12)
    assert closed["id"] != opened["id"]


def test_group_resumes_on_broker(release_directory, private_broker, start, tmp_path, client):
    features = {"x": None, "y": {"weight": 2}, "plan": {"categories": ["free", "paid"]}}
    group = WorkerGroup(
        private_broker, start, tmp_path, client, features=features, kafka={"group": "g"}
    )
    group.topic = private_broker.create_topic(2, "features")
    with closing(create_cluster(group.config.kafka)) as cluster:
        cluster.ensure_topics(get_state_topics(group.config))
    for topic, partition, records in read_group_topics(release_directory):
        if records:
            keys, values = zip(*records, strict=True)
            private_broker.produce(topic, values, keys, partition)

    worker = group.start_worker("--set", "kafka.topic=features")
    group.wait_until_counted(912, worker)
    results = group.read_results(100)
    assert sorted(result["id"] for result in results) == list(range(812, 912))
    assert {result["name"] for result in results} == {"regulars", None}
