import gzip
import json

import pytest
import yaml

from tests.support.events import encode_ipc
from tests.support.process import run_cli

pytestmark = pytest.mark.integration

EVENTS = [{"user_id": f"u{i}", "spend": i % 7, "stats": {"dwell": i % 11}} for i in range(60)]


@pytest.mark.parametrize(
    ("name", "id_field", "excluded_column"),
    [
        ("online_shoppers", None, "Month"),
        ("cc_general", "CUST_ID", "TESTING"),
        ("bank_marketing_semicolon", None, "y"),
        ("online_retail_rfm", "CustomerID", "CustomerID"),
    ],
)
def test_inferred_configuration_runs_unedited_on_customer_files(
    public_data, tmp_path, name, id_field, excluded_column
):
    path, config = public_data / f"cust_{name}.csv.gz", tmp_path / "config.yaml"
    config.write_text(run_cli("init", path, check=True).stdout)
    inferred = yaml.safe_load(config.read_text())
    assert (inferred.get("id_field"), excluded_column in inferred["features"]) == (id_field, False)
    results = run_cli("run", "-c", config, "--input", path, check=True).stdout.splitlines()
    assert len(results) == len(gzip.decompress(path.read_bytes()).splitlines()) - 1
    clusters = {json.loads(line)["cluster"] for line in results}
    assert clusters == set(range(len(clusters)))
    assert 3 <= len(clusters) <= 12  # k is automatic


@pytest.mark.parametrize("format", ["json", "arrow"])
def test_infer_from_topic(broker, format):
    topic = broker.create_topic()
    table = encode_ipc({name: [event[name] for event in EVENTS] for name in EVENTS[0]})
    broker.produce(
        topic, [b"{bad", None, *([table] if format == "arrow" else [*EVENTS[:9], EVENTS[9:]])]
    )
    settings = [f"kafka={json.dumps(broker.make_settings(topic))}", f"input.format={format}"]
    completed = run_cli("init", topic, *(f"--set={setting}" for setting in settings), check=True)
    inferred = yaml.safe_load(completed.stdout)
    assert (list(inferred["features"]), inferred["id_field"]) == (
        ["spend", "stats.dwell"],
        "user_id",
    )
    assert (inferred["kafka"]["topic"], inferred.get("input", {}).get("format", "json")) == (
        topic,
        format,
    )
    assert "from 60 events" in completed.stdout


def test_key_is_the_id_and_single_events_select_the_confluent_client(broker):
    topic = broker.create_topic()
    values = [{"spend": event["spend"]} for event in EVENTS]
    broker.produce(topic, values, keys=[event["user_id"].encode() for event in EVENTS])
    setting = f"--set=kafka={json.dumps(broker.make_settings(topic))}"
    inferred = yaml.safe_load(run_cli("init", topic, setting, check=True).stdout)
    assert (inferred["id_field"], inferred["kafka"]["client"]) == ("$key", "confluent")


def test_mistyped_file_name_is_not_treated_as_a_topic(dead_address):
    completed = run_cli("init", "evnts.csv", "--set", f"kafka.bootstrap_servers={dead_address}")
    assert completed.returncode == 1
    assert "Cannot read evnts.csv: No such file" in completed.stderr
