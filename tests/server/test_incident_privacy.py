"""The ids and values of an incident's events, in reports, in exports and after a deletion."""

import json
import struct

import numpy as np
import pytest

from streamkm.storage.checkpoint import Progress
from streamkm.storage.snapshot import read_snapshot
from tests.support.models import run_command
from tests.support.process import run_cli

pytestmark = pytest.mark.integration

DELETED_ID, OTHER_ID = "card/7 <b>", 900_123
OUTLIER_VALUE = 7300.0  # has two significant digits, so rounding would not hide it


@pytest.fixture(scope="module")
def model_bytes(tmp_path_factory):
    """A model file with entities and one incident, whose first event is DELETED_ID's."""
    directory, rng = tmp_path_factory.mktemp("incident"), np.random.default_rng(0)
    values = rng.normal(rng.choice([10, 30], 6000)).tolist()
    events = [{"id": index % 200, "x": x} for index, x in enumerate(values)]
    events[5000:5002] = [{"id": DELETED_ID, "x": OUTLIER_VALUE}, {"id": OTHER_ID, "x": 7411.5}]
    settings = {
        "features": {"x": None, "last_x": {"path": "x", "aggregate": "last"}},
        "id_field": "id",
        "model": {"k": 2, "learn_from": "events"},
        "outliers": {"incident_events": 1},
    }
    (directory / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    (directory / "config.yaml").write_text(json.dumps(settings))
    arguments = "-c", "config.yaml", "--input", "events.jsonl", "--output", "results.jsonl"
    completed = run_cli("run", *arguments, "--model", "model.skm", cwd=directory)
    assert completed.returncode == 0, completed.stderr
    return (directory / "model.skm").read_bytes()


@pytest.fixture
def model_path(model_bytes, tmp_path):
    path = tmp_path / "model.skm"
    path.write_bytes(model_bytes)
    return path


def read_report_data(model_path, *options):
    """Write a report, and return the text of its embedded JSON."""
    path = model_path.with_name("report.html")
    run_command("report", "--model", model_path, "-o", path, *options)
    return path.read_text().partition('type="application/json">')[2].partition("</script>")[0]


def test_default_report_has_no_id_or_value_of_an_incident(model_path):
    default_text, raw_text = (read_report_data(model_path, *each) for each in ([], ["--raw-rows"]))
    for text in ("card/7", f'"{OTHER_ID}"', f":{OUTLIER_VALUE}"):
        assert text in raw_text
        assert text not in default_text
    assert "above its baseline" in default_text


def test_default_export_has_no_id_or_value_of_an_incident(model_path, model_bytes):
    export_path = model_path.with_name("export.skm")
    run_command("model", "export", export_path, "--model", model_path)
    assert DELETED_ID.encode() in model_bytes
    for data in (DELETED_ID.encode(), *(struct.pack(each, OUTLIER_VALUE) for each in ("<d", ">d"))):
        assert data not in export_path.read_bytes()


def test_deleted_id_is_in_no_section_of_the_model(model_path):
    def list_example_ids():
        incidents = Progress.from_sections(read_snapshot(model_path)).incidents.list_incidents()
        return {json.loads(each) for incident in incidents for each in incident.example_ids}

    assert {DELETED_ID, OTHER_ID} <= list_example_ids()
    run_command("entities", "delete", DELETED_ID, "--model", model_path)
    assert DELETED_ID.encode() not in model_path.read_bytes()
    assert OTHER_ID in list_example_ids()
    run_command("entities", "delete", str(OTHER_ID), "--model", model_path)
    assert OTHER_ID not in list_example_ids()
