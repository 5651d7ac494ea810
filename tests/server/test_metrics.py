import dataclasses
import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from streamkm.model.notice import Notice
from streamkm.server.metrics import (
    DELIVERY_METRICS,
    DRIFT_SIGNALS,
    ENTITY_METRICS,
    MODEL_METRICS,
    WORKER_METRICS,
    create_registry,
)
from streamkm.server.status import Status
from tests.support.tools import require_program

ROOT = Path(__file__).parents[2]
METRIC_NAMES = {
    f"streamkm_{metric.name}"
    for metric in WORKER_METRICS + DELIVERY_METRICS + ENTITY_METRICS + MODEL_METRICS
}


def scrape_metrics(status):
    """Return the value of each series, keyed by (name, *label values)."""
    text = generate_latest(create_registry(status)).decode()
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_scrape_reports_status_counters(status):
    status.count_batch(100, 3, 0.002, latency=0.04)
    status.count_batch(50, 0, 0.002, latency=-5)
    status.count_reject("malformed", 2)
    status.count_filtered("no_id", 5)
    status.count_missing({"spend": 7})
    status.count_notice(Notice(kind="reseed", position=0, message=""))
    status.count_notice(Notice(kind="drift", position=0, message="", signal="share"))
    expected = {
        ("streamkm_events_total",): 150,
        ("streamkm_outliers_total",): 3,
        ("streamkm_reseeds_total",): 1,
        ("streamkm_rejected_total", "malformed"): 2,
        ("streamkm_filtered_total", "no_id"): 5,
        ("streamkm_filtered_total", "where"): 0,
        ("streamkm_missing_values_total", "spend"): 7,
        ("streamkm_drift_notices_total", "share"): 1,
        ("streamkm_latency_seconds_bucket", "0.025"): 50,
        ("streamkm_latency_seconds_bucket", "0.05"): 150,
        ("streamkm_latency_seconds_sum",): 4,
        ("streamkm_batch_duration_seconds_count",): 2,
    }
    assert expected.items() <= scrape_metrics(status).items()


def test_only_leader_exports_model_metrics(status):
    series = scrape_metrics(status)
    assert series["streamkm_inertia",] == status.profile.stats.inertia > 0
    assert {key[1] for key in series if key[0] == "streamkm_drift_score"} == set(DRIFT_SIGNALS)
    assert sum(series["streamkm_cluster_share", cluster] for cluster in "01") == pytest.approx(1)
    status.is_leader = False
    leader_only_names = {key[0] for key in series.keys() - scrape_metrics(status).keys()}
    assert leader_only_names == {f"streamkm_{metric.name}" for metric in MODEL_METRICS}


def test_drift_peak_is_exported_for_one_minute(status):
    now = status.clock()
    scores = dict.fromkeys(DRIFT_SIGNALS, 0.0) | {"centre": 1.7}
    status.clock = lambda: now
    status.count_notice(
        Notice(kind="drift", position=900, message="", signal="centre", details={"scores": scores})
    )
    status.set_profile(status.profile)  # Its scores are low, as after a reset of the baseline.
    status.clock = lambda: now + 59
    assert scrape_metrics(status)["streamkm_drift_score", "centre"] == 1.7
    status.clock = lambda: now + 61
    assert scrape_metrics(status)["streamkm_drift_score", "centre"] < 1
    samples = status.history.get_timeline().samples
    assert {sample.event_count: sample.drift for sample in samples}[900] == scores


def test_only_leader_counts_open_incidents(status):
    status.open_incident_count = 2
    assert scrape_metrics(status)["streamkm_open_incidents",] == 2
    status.is_leader = False
    assert scrape_metrics(status)["streamkm_open_incidents",] == 0


def test_scrape_during_startup():
    series = scrape_metrics(Status())
    assert (series["streamkm_ready",], series["streamkm_events_total",]) == (0, 0)


def test_series_count_depends_only_on_configuration(status):
    initial_keys = scrape_metrics(status).keys()
    status.count_reject("text from an event")
    status.count_notice(Notice(kind="drift", position=0, message="", signal="centre"))
    status.count_batch(10, 1, 1e9, latency=1e9)
    assert scrape_metrics(status).keys() == initial_keys
    assert len(initial_keys) < 80 + 6 * 2 + 2 * 3  # as documented, for 2 clusters and 3 features
    assert sum(key[0] == "streamkm_feature_shift" for key in initial_keys) == 3  # of 5 columns


def test_checkpoint_age_increases_only_with_pending_events(status):
    assert status.get_uncheckpointed_age() == 0
    status.count_batch(1, 0, 0.0)
    first_age = scrape_metrics(status)["streamkm_checkpoint_age_seconds",]
    status.count_batch(1, 0, 0.0)
    assert status.get_uncheckpointed_age() > first_age > 0
    status.count_checkpoint()
    assert status.get_uncheckpointed_age() == 0


@pytest.mark.integration
def test_labels_are_escaped_and_pass_promtool(status, start_server):
    name = '"} 1\nforged_total{a="\\'
    status.profile = dataclasses.replace(status.profile, segment_names={1: name})
    assert scrape_metrics(status)["streamkm_cluster_info", "1", name] == 1
    text = start_server().get("/metrics").text
    assert "\nforged" not in text
    command = [require_program("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=text, text=True, capture_output=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_docs_list_every_metric():
    docs = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"^\| `(streamkm_\w+)", docs, re.MULTILINE)) == METRIC_NAMES


@pytest.mark.parametrize("path", ["prometheus/rules.yaml", "grafana/dashboards/streamkm.json"])
def test_rules_and_dashboard_use_existing_metrics(path):
    text = (ROOT / "deploy" / path).read_text()
    used_names = set(re.findall(r"(streamkm_\w+?)(?:_bucket|_sum|_count)?\b", text))
    assert used_names
    assert used_names <= METRIC_NAMES
