"""Delivery to a real Alertmanager with the shipped routes, whose receivers are local webhooks."""

import re
import subprocess
import time
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from streamkm.alerting.delivery.alertmanager import MIN_FIRING_SECONDS, REFRESH_INTERVAL
from tests.support.http import HttpClient
from tests.support.incident_stream import SETTINGS, make_incident_events, write_csv
from tests.support.process import run_cli, wait_until
from tests.support.tools import require_program

pytestmark = pytest.mark.integration

SHIPPED_CONFIG = Path(__file__).parents[3] / "deploy/prometheus/alertmanager.yaml"


@pytest.fixture
def alertmanager_url(receiver, tmp_path):
    config = yaml.safe_load(SHIPPED_CONFIG.read_text())
    config["route"]["routes"][0]["group_interval"] = "1s"  # the delay of a resolution
    for entry in config["receivers"]:
        entry["webhook_configs"] = [{"url": receiver.url}]
    (tmp_path / "alertmanager.yaml").write_text(yaml.safe_dump(config))
    command = [
        require_program("prometheus-alertmanager", "alertmanager"),
        "--config.file=alertmanager.yaml",
        "--storage.path=data",
        "--web.listen-address=127.0.0.1:0",
        "--web.external-url=http://127.0.0.1",
        "--cluster.listen-address=",
    ]
    log = tmp_path / "alertmanager.log"
    with log.open("w") as output, subprocess.Popen(command, cwd=tmp_path, stderr=output) as process:
        try:
            listening = re.compile(r'"Listening on".* address=(\S+)')
            address = wait_until(lambda: listening.search(log.read_text()), 60, log.read_text)[1]
            yield f"http://{address}"
        finally:
            process.kill()


def list_notifications(receiver):
    return [
        (body["receiver"], body["status"], body["groupLabels"]["incident"])
        for body in receiver.accepted_bodies
    ]


def list_active_alerts(url):
    return HttpClient(url).get("/api/v2/alerts").json


@pytest.mark.parametrize("start_offset", [-1e8, 1e6], ids=["replay", "future"])
def test_incidents_are_routed_escalated_and_resolved(
    make_harness, receiver, alertmanager_url, start_offset
):
    harness = make_harness(alertmanager=alertmanager_url)
    fields = {"start_time": time.time() + start_offset}
    harness.enqueue_notice(1, "opened", **fields)
    harness.enqueue_notice(2, "opened", severity="critical", **fields)
    receiver.wait_for_bodies(2)
    assert sorted(list_notifications(receiver)) == [
        ("pager", "firing", "m/incident/2"),
        ("tickets", "firing", "m/incident/1"),
    ]
    annotations = receiver.accepted_bodies[0]["commonAnnotations"]
    assert annotations["description"] == "latency 412 (baseline 80.5)\nplan <b> (baseline free)"
    assert annotations["example_ids"] == '"h1", 17'

    harness.enqueue_notice(1, "escalated", severity="critical", **fields)
    receiver.wait_for_bodies(4)
    assert sorted(list_notifications(receiver)[2:]) == [
        ("pager", "firing", "m/incident/1"),
        ("tickets", "resolved", "m/incident/1"),
    ]
    harness.clock.offset += MIN_FIRING_SECONDS
    for number in 1, 2:
        harness.enqueue_notice(number, "closed", severity="critical", **fields)
    receiver.wait_for_bodies(6)
    assert sorted(list_notifications(receiver)[4:]) == [
        ("pager", "resolved", "m/incident/1"),
        ("pager", "resolved", "m/incident/2"),
    ]
    assert list_active_alerts(alertmanager_url) == []


def test_open_incident_is_refreshed_until_leadership_ends(make_harness, alertmanager_url):
    harness = make_harness(alertmanager=f"{alertmanager_url}/api/v2/alerts/")

    def wait_for_refresh(count):
        records = [harness.make_record(1, count=count), harness.make_record(2, state="closed")]
        harness.dispatcher.update_open_incidents(SimpleNamespace(list_incidents=lambda: records))
        harness.clock.offset += REFRESH_INTERVAL
        wait_until(
            lambda: (
                [alert["annotations"]["count"] for alert in list_active_alerts(alertmanager_url)]
                == [str(count)]
            )
        )
        return datetime.fromisoformat(list_active_alerts(alertmanager_url)[0]["endsAt"]).timestamp()

    first_expiry = wait_for_refresh(5)
    assert time.time() + 4 * REFRESH_INTERVAL < first_expiry < (last_expiry := wait_for_refresh(9))

    harness.dispatcher.load_queues({})
    harness.clock.offset += REFRESH_INTERVAL
    harness.enqueue_notice(3, "opened")  # a refresh that is due would precede it
    wait_until(lambda: len(list_active_alerts(alertmanager_url)) == 2)
    expiries = [alert["endsAt"] for alert in list_active_alerts(alertmanager_url)]
    assert datetime.fromisoformat(min(expiries)).timestamp() == last_expiry


def test_file_run_notifies_of_an_incident_that_closes_at_once(receiver, alertmanager_url, tmp_path):
    path = write_csv(tmp_path / "in.csv", make_incident_events(6000, range(4000, 4040)))
    settings = [*SETTINGS, f"alerts.alertmanager.url={alertmanager_url}"]
    completed = run_cli("run", "--input", path, *(f"--set={setting}" for setting in settings))
    assert completed.returncode == 0, completed.stderr
    assert list_active_alerts(alertmanager_url) == []

    def list_statuses(name):
        return [status for target, status, _ in list_notifications(receiver) if target == name]

    wait_until(lambda: ["firing", "resolved"] in (list_statuses("pager"), list_statuses("tickets")))
    assert receiver.accepted_bodies[0]["commonAnnotations"]["features"].startswith("x")
