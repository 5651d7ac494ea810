"""`inspect`, `suggest-k` and `report` on the model of a running group."""

import json

import numpy as np
import pytest

from streamkm.analysis.model_profile import ModelProfile
from streamkm.config import load_config
from streamkm.errors import ConfigError, NotFittedError, SnapshotError
from streamkm.storage.model_lookup import load_sections
from tests.support.models import run_command, run_json_command


def test_commands_read_model_of_running_group(broker, start, tmp_path):
    kafka = broker.make_settings()
    config_path = tmp_path / "group.yaml"
    settings = {"features": ["x", "y"], "model": {"k": 2}, "http": {"enabled": False}}
    config_path.write_text(json.dumps({"kafka": kafka, **settings}))
    rng = np.random.default_rng(0)
    rows = rng.choice([[0, 0], [20, 0], [0, 20], [20, 20]], 2000) + rng.normal(size=(2000, 2))
    broker.produce(kafka["topic"], [batch.tolist() for batch in np.split(rows, 20)])
    worker = start("run", "-c", config_path)

    def has_counted_all_rows():
        try:
            return run_json_command("inspect", "-c", config_path)["events"] == len(rows)
        except SnapshotError, NotFittedError:
            return False

    def has_stored_sample():
        sections = load_sections(load_config(config_path, []), None)
        return len(ModelProfile.from_sections(sections).sample_rows) > len(rows) / 2

    worker.wait_until(has_counted_all_rows, timeout=180)
    worker.wait_until(has_stored_sample)  # The sample is published after the counts.
    assert run_json_command("suggest-k", "-c", config_path, "--max-k=6")["k"] == 4
    run_command("report", "-c", config_path, "-o", tmp_path / "report.html")
    assert '"event_count":2000' in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("command", ["inspect", "report", "suggest-k"])
def test_command_requires_config_or_model_file(command, monkeypatch):
    # If the check fails, the command must not connect to the default broker address.
    monkeypatch.delattr("streamkm.storage.model_lookup.create_cluster")
    with pytest.raises(ConfigError, match=r"-c\b.*--model"):
        run_command(command)
