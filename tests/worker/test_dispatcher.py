"""Incident delivery in file runs and in groups."""

import json
from signal import SIGKILL

import pytest

from streamkm.config import load_config
from streamkm.errors import TransportError
from streamkm.sinks.file import FilePaths
from streamkm.storage import snapshot
from streamkm.storage.delivery_queues import decode_queues
from streamkm.storage.model_lookup import load_sections
from streamkm.worker import dispatcher
from streamkm.worker.file_run import run_file
from tests.support.file_job import read_json_lines
from tests.support.incident_stream import SETTINGS, make_incident_events, write_csv
from tests.support.local_group import LocalGroup
from tests.support.process import wait_until
from tests.support.receiver import HttpReceiver
from tests.support.worker_group import get_metric, split_into_batches

ANOMALOUS_RANGES = range(4000, 4040), range(8000, 8040)
EVENTS = make_incident_events(12_000, *ANOMALOUS_RANGES)
AGGREGATE_SETTINGS = [
    "features={x: {aggregate: last}, y: {aggregate: last}}",
    "id_field=segment",
    "model.learn_from=events",
]


@pytest.fixture
def receiver():
    with HttpReceiver() as server:
        yield server


def select_incidents(notices):
    return [notice for notice in notices if notice["kind"] == "incident"]


def remove_duplicates(notices):
    return list({notice["id"]: notice for notice in notices}.values())


def run_to_webhook(directory, url, *settings, model=None):
    """Run on EVENTS, and return the incident notices of the alerts file."""
    config = load_config(None, [*SETTINGS, f"alerts.webhook.url={url}", *settings])
    input_path, alerts_path = write_csv(directory / "in.csv", EVENTS), directory / "alerts"
    paths = FilePaths(str(input_path), str(directory / "out"), alerts=str(alerts_path))
    run_file(config, paths, model, lambda: False)
    return select_incidents(read_json_lines(alerts_path))


@pytest.mark.parametrize("settings", [[], AGGREGATE_SETTINGS], ids=["events", "aggregates"])
def test_file_run_posts_each_incident_notice(tmp_path, receiver, settings):
    notices = run_to_webhook(tmp_path, receiver.url, *settings)
    assert {notice["state"] for notice in notices} >= {"opened", "closed"}
    assert receiver.accepted_bodies == notices


def test_next_file_run_delivers_stored_notices_once(tmp_path, receiver, monkeypatch, caplog):
    model = tmp_path / "model"
    receiver.set_status(503)
    with monkeypatch.context() as patch:
        patch.setattr(dispatcher, "STORED_DRAIN_TIMEOUT", 0.0)
        notices = run_to_webhook(tmp_path, receiver.url, model=model)
    assert f"not delivered: {len(notices)} to alerts.webhook.url" in caplog.text
    with HttpReceiver() as restored:
        for _ in range(2):
            run_to_webhook(tmp_path, restored.url, model=model)
        assert restored.accepted_bodies == notices != []
    assert decode_queues(snapshot.read_snapshot(model)) == {"webhook": []}


def test_file_run_without_model_fails_if_notices_are_lost(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(dispatcher, "UNSTORED_DRAIN_TIMEOUT", 0.0)
    receiver.is_responding.clear()
    with pytest.raises(TransportError, match=r"not delivered: \d+ to alerts.webhook.url"):
        run_to_webhook(tmp_path, receiver.url)
    assert len(read_json_lines(tmp_path / "out")) == len(EVENTS)


@pytest.mark.parametrize("settings", [[], AGGREGATE_SETTINGS], ids=["events", "aggregates"])
def test_outage_with_repeated_crashes_loses_no_notice(receiver, settings, request):
    receiver.set_status(503)
    group = LocalGroup(*SETTINGS, *settings, f"alerts.webhook.url={receiver.url}")
    request.addfinalizer(lambda: group.workers[0][0].coordinator.dispatcher.close())
    for index, batch in enumerate(split_into_batches(EVENTS, 500)):
        group.produce_events(batch)
        group.run_for(2.5 + 0.1 * (index % 7))
        if index % 2:
            worker, transport = group.workers.pop()
            worker.coordinator.dispatcher.close()
            transport.fake_consumer.close()
            group.start_worker()
    group.run_for(10)
    assert group.load_checkpoint().model.event_count == len(EVENTS)
    wait_until(lambda: receiver.requests)

    def is_queue_empty():
        group.run_for(1)
        is_empty = decode_queues(group.open_store().load_sections()) == {"webhook": []}
        return is_empty and not group.workers[0][0].coordinator.leader.checkpoint.progress.outbox

    receiver.set_status(200)
    wait_until(is_queue_empty)
    expected = remove_duplicates(group.read_output("alerts", "incident"))
    assert len(expected) >= 2
    assert remove_duplicates(receiver.accepted_bodies) == expected


def test_webhook_outage_across_leader_kill_loses_no_notice(receiver, group):
    receiver.set_status(503)
    worker_group = group(time_field="t", alerts={"webhook": {"url": f"{receiver.url}/s3cret"}})
    worker_group.produce(split_into_batches(EVENTS[:6000], 500))
    leader = worker_group.start_worker()
    worker_group.wait_until_counted(6000, leader)
    leader.wait_until(lambda: get_metric(leader, "streamkm_delivery_failures_total"))
    leader.stop(SIGKILL)

    worker_group.produce(split_into_batches(EVENTS[6000:], 500))
    successor = worker_group.start_worker()
    worker_group.wait_until_counted(len(EVENTS), successor)
    successor.wait_until(lambda: not worker_group.load_checkpoint().progress.outbox)
    expected = remove_duplicates(select_incidents(r.json for r in worker_group.read("alerts")))
    # The topic's partitions keep only the order within each incident.
    expected.sort(key=lambda notice: int(notice["id"].rpartition("/")[2]))
    assert [notice["state"] for notice in expected].count("opened") >= len(ANOMALOUS_RANGES)

    worker_group.run_cli("model", "reset", "--yes")
    queued = decode_queues(load_sections(worker_group.config, None))["webhook"]
    assert [json.loads(notice.body) for notice in queued][: len(expected)] == expected
    receiver.set_status(200)
    assert receiver.wait_for_bodies(len(expected))[: len(expected)] == expected
    assert "s3cret" not in leader.output + successor.output + worker_group.run_cli("check")
