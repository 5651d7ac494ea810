"""`GET /api/entities/{id}`. `tests/worker/entities/test_group.py` covers it in a group."""

import json
import subprocess

from streamkm.server import page_routes
from streamkm.server.entity_client import EntityClient
from streamkm.server.entity_lookups import LookupQueue
from tests.support.entity_groups import FEATURES, compute_totals, make_purchases
from tests.support.worker_group import http_get


def test_model_without_aggregates_has_no_entities(start_server):
    response = start_server().get("/api/entities/1")
    assert (response.status, "no entities" in response.text) == (404, True)


def test_lookup_requires_the_token(start_server):
    assert start_server("http.token=0123456789abcdef").get("/api/entities/1").status == 401


def test_segment_of_events_without_an_entity_has_example_events(start_server, monkeypatch):
    async def fetch_no_members(*_):
        return []

    monkeypatch.setattr(page_routes, "has_entities", lambda schema: True)
    monkeypatch.setattr(EntityClient, "fetch_members", fetch_no_members)
    members = start_server().get("/page/segments/0/members").json
    assert [member["id"] for member in members] == [None] * 8


def test_abandoned_lookup_is_not_passed_to_the_loop():
    queue = LookupQueue()
    queue.submit_lookup(b"abandoned").cancel()
    queue.submit_lookup(b"waiting")
    assert [lookup.query for lookup in queue.take_lookups()] == [b"waiting"]


def test_file_run_answers_lookups(start, tmp_path):
    config_path, events = tmp_path / "config.yaml", make_purchases(600)
    events.append({"id": "a/b c", "amount": 3})
    config_path.write_text(
        json.dumps({"features": FEATURES, "id_field": "id", "http": {"port": 0}})
    )
    arguments = "run", "-c", config_path, "--input", "-", "--output", tmp_path / "results.jsonl"
    process = start(*arguments, stdin=subprocess.PIPE)
    with process.popen.stdin as pipe:
        pipe.write("".join(json.dumps(event) + "\n" for event in events).encode())
        pipe.flush()
        process.wait_until(lambda: http_get(process, "/api/entities/a%2Fb%20c").status == 200, 120)
        record = json.loads(http_get(process, "/api/entities/7").text)
        assert (record["count"], record["total"]) == compute_totals(events)["7"]
        assert http_get(process, "/api/entities/unknown").status == 404
