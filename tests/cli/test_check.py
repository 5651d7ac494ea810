import json
from contextlib import closing

import pytest

from streamkm.config import load_config
from streamkm.worker.preflight import run_checks
from tests.support.process import run_cli
from tests.support.proxy import Proxy
from tests.support.worker_group import http_get

VALID_EVENT = {"id": 1, "spend": 2, "visits": 3}


def make_overrides(kafka, *extra_overrides):
    return [
        f"kafka={json.dumps(kafka)}",
        "features=[spend, visits]",
        "id_field=id",
        *extra_overrides,
    ]


def make_flags(kafka, *extra_overrides):
    return [f"--set={override}" for override in make_overrides(kafka, *extra_overrides)]


def collect_messages(kafka, expected_status, *extra_overrides):
    """Run the checks in this process, and join the messages that have `expected_status`."""
    results = run_checks(load_config(None, make_overrides(kafka, *extra_overrides)))
    return "\n".join(message for status, message in results if status == expected_status)


@pytest.fixture
def proxy(own_broker):
    with closing(Proxy(own_broker)) as server:
        yield server


def test_valid_setup_passes_without_committing_offsets(broker, client):
    kafka = broker.make_settings(client=client)
    broker.produce(kafka["topic"], [VALID_EVENT, b"{bad\x1b[2J", VALID_EVENT])
    completed = run_cli("check", *make_flags(kafka))
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert "2 events and 1 rejects" in completed.stdout
    assert f"note  {kafka['topic']}/0@1: " in completed.stdout
    assert "\x1b" not in completed.stdout
    assert broker.fetch_committed_offsets(kafka["group"], kafka["topic"]) == {}


def test_absent_feature_fails(broker):
    kafka = broker.make_settings()
    broker.produce(kafka["topic"], [{"spend": 2, "visit_count": 3}] * 5)
    completed = run_cli("check", *make_flags(kafka))
    assert completed.returncode == 1
    assert 'FAIL  No event has the feature "visits"' in completed.stdout


@pytest.mark.parametrize("setting", ["id_field", "time_field"])
def test_misspelled_id_or_time_field_fails(broker, setting):
    kafka = broker.make_settings()
    broker.produce(kafka["topic"], [{"spend": 2, "visits": 3}, VALID_EVENT | {"at": 1.7e9}])
    assert not collect_messages(kafka, "FAIL", "time_field=at")
    assert f'"typo". Check {setting}.' in collect_messages(kafka, "FAIL", f"{setting}=typo")


def test_empty_topic_and_partly_missing_feature_pass(broker):
    kafka = broker.make_settings()
    assert not collect_messages(kafka, "FAIL")
    assert "has no events yet" in collect_messages(kafka, "note")
    broker.produce(kafka["topic"], [{"spend": 2}] * 5 + [VALID_EVENT])
    assert not collect_messages(kafka, "FAIL")


def test_wrong_message_format_fails(broker):
    kafka = broker.make_settings()
    broker.produce(kafka["topic"], [b"\x00\x00\x00\x00\x07avro"] * 3)
    assert "0 events and 3 rejects" in collect_messages(kafka, "FAIL")


def test_feature_change_is_previewed_and_fails_without_a_common_feature(broker, start):
    kafka = broker.make_settings()
    broker.produce(kafka["topic"], [VALID_EVENT | {"spend": spend} for spend in range(20)])
    worker = start("run", *make_flags(kafka, "features=[spend]", "http.port=0"))
    worker.wait_until(
        lambda: broker.fetch_committed_offsets(kafka["group"], kafka["topic"]) == {0: 20}, 240
    )
    assert not collect_messages(kafka, "FAIL")
    assert "Feature visits: added." in collect_messages(kafka, "note")
    assert "The stored model does not fit" in collect_messages(kafka, "FAIL", "features=[visits]")


def test_missing_input_topic_fails_and_is_not_created(proxy):
    kafka = proxy.broker.make_settings(topic="absent", bootstrap_servers=proxy.address)
    for _ in range(2):
        assert "absent does not exist" in collect_messages(kafka, "FAIL")


def test_uncompacted_model_topic_fails(proxy):
    kafka = proxy.broker.make_settings(group="g", bootstrap_servers=proxy.address)
    proxy.topics[proxy.broker.create_topic(name="g.model")] = {"cleanup.policy": "delete"}
    assert "g.model has cleanup.policy=delete" in collect_messages(kafka, "FAIL")
    assert "will try to create g.history" in collect_messages(kafka, "note")


@pytest.mark.parametrize("command", ["check", "run"])
def test_wrong_password_is_reported_and_not_printed(proxy, client, start, command):
    proxy.mechanism, proxy.secret = "PLAIN", "right"
    sasl = {"username": "user", "password": "${PASSWORD}"}
    kafka = proxy.broker.make_settings(bootstrap_servers=proxy.address, client=client, sasl=sasl)
    flags = make_flags(kafka, "log.level=debug", "http.port=0")
    process = start(command, *flags, env={"PASSWORD": "hunter2"})
    process.wait_for_output("Check kafka.sasl.username")
    if command == "run":
        response = http_get(process, "/readyz")
        assert response.status == 503
        assert "hunter2" not in response.text
        assert process.stop() == 0
    else:
        assert process.popen.wait(60) == 1
    assert "hunter2" not in process.output
