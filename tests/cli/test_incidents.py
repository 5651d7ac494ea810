import json

import pytest

from tests.support.incident_stream import SETTINGS, make_incident_events, write_csv
from tests.support.process import run_cli, wait_until
from tests.support.receiver import HttpReceiver
from tests.support.worker_group import split_into_batches


@pytest.mark.integration
def test_list_and_reject_in_model_file(tmp_path):
    events = make_incident_events(6000, range(4000, 4040))
    path = write_csv(tmp_path / "in.csv", [e | {"id": "[red]\x1b[2J\x9b"} for e in events])
    model = "--model", tmp_path / "model"
    completed = run_cli("run", "--input", path, *model, *(f"--set={s}" for s in SETTINGS))
    assert completed.returncode == 0, completed.stderr

    rejected = json.loads(run_cli("incidents", "reject", 1, *model, "--json").stdout)
    assert json.loads(run_cli("incidents", "list", *model, "--json").stdout) == [rejected]
    assert (rejected["state"], rejected["decision"]) == ("closed", "rejected")
    assert rejected["example_ids"][0] == "[red]\x1b[2J\x9b"
    text = run_cli("incidents", "list", *model).stdout
    assert text.startswith(f"{rejected['key']}  {rejected['severity']}  closed")
    assert "[red]" in text
    assert text.replace("\n", "").isprintable()

    refused = run_cli("incidents", "accept", 99, *model)
    assert (refused.returncode, "incidents list" in refused.stderr) == (1, True)


def test_accept_in_running_group_closes_and_delivers(group):
    with HttpReceiver() as receiver:
        worker_group = group(
            time_field="t",
            outliers={"incident_gap": "1h"},
            alerts={"webhook": {"url": receiver.url}},
        )
        events = make_incident_events(4040, range(4000, 4040))
        worker_group.produce(split_into_batches(events, 500))
        worker_group.wait_until_counted(len(events), worker_group.start_worker())
        (incident,) = json.loads(worker_group.run_cli("incidents", "list", "--open", "--json"))
        assert incident["key"] == receiver.wait_for_bodies(1)[0]["key"]

        assert "is accepted" in worker_group.run_cli("incidents", "accept", incident["key"])
        assert (
            worker_group.run_cli("incidents", "list", "--open") == "There are no open incidents.\n"
        )
        wait_until(lambda: receiver.accepted_bodies[-1]["state"] == "closed")
        assert receiver.accepted_bodies[-1]["reason"] == "accepted"


def test_model_reset_closes_open_incidents(group):
    with HttpReceiver() as receiver:
        worker_group = group(
            time_field="t",
            outliers={"incident_gap": "1h"},
            alerts={"webhook": {"url": receiver.url}},
        )
        worker_group.produce(split_into_batches(make_incident_events(4040, range(4000, 4040)), 500))
        worker_group.start_worker()
        key = receiver.wait_for_bodies(1)[0]["key"]
        worker_group.run_cli("model", "reset", "--yes")
        wait_until(lambda: receiver.accepted_bodies[-1]["state"] == "closed")
        notice = receiver.accepted_bodies[-1]
        assert (notice["key"], notice["reason"]) == (key, "model_replaced")
