"""Incidents in file runs: from the model's evidence, and from baselines."""

import itertools

import numpy as np
import pytest

from benchmarks.quality.incidents import collect_notices, select_opened, write_csv
from benchmarks.quality.service import DAY_MINUTES, START_TIME, generate_service
from streamkm.config import load_config
from streamkm.errors import ConfigError, InputError
from streamkm.sinks.file import FilePaths
from streamkm.storage import edits
from streamkm.worker.file_run import run_file
from tests.support.file_job import read_json_lines

PLAIN = ["features=[x, y]", "model.k=3"]
BASELINES = ["features={x: {baseline: true}, y: {baseline: true}}", "time_field=time"]
DAY_ROWS = 288  # of a series with one row every five minutes


def to_rows(values, interval=300, first_index=0):
    times = START_TIME + interval * (first_index + np.arange(len(values)))
    return [["time", "x", "y"], *np.column_stack([times, values]).round(3).tolist()]


def make_noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 2))


def make_daily_series(day_count):
    days = np.arange(day_count * DAY_ROWS) / DAY_ROWS
    return make_noise(len(days)) + np.outer(np.sin(2 * np.pi * days), [20, 0]) + 100


def list_incidents(values, settings, state="opened", interval=300):
    notices = collect_notices(to_rows(values, interval), settings=settings)
    return [each for each in notices if each["kind"] == "incident" and each["state"] == state]


def list_offsets(values, settings):
    return [incident["offset"] for incident in list_incidents(values, settings)]


@pytest.mark.parametrize("max_events", [100, 8192])
def test_one_extreme_event_opens_an_incident_each_time(max_events):
    values = make_noise(40_000)
    values[[15_123, 31_000], 1] = -80
    incidents = list_incidents(values, [*PLAIN, f"batch.max_events={max_events}"])
    assert [(i["offset"], i["severity"], i["count"]) for i in incidents] == [
        (15_123, "critical", 1),
        (31_000, "critical", 1),
    ]
    (deviation,) = incidents[0]["deviations"]
    assert (deviation["feature"], deviation["value"]) == ("y", -80)
    assert abs(deviation["baseline"]) < 2


def test_sustained_mild_deviation_opens_a_warning():
    values = make_noise(20_000)
    values[15_000:15_300, 0] += 3.5
    (incident,) = list_incidents(values, PLAIN)
    assert (incident["severity"], incident["features"][0]) == ("warning", "x")
    assert 15_000 < incident["offset"] < 15_150


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("distribution", ["lognormal", "student"])
def test_heavy_tails_open_no_incident(distribution, seed):
    rng, shape = np.random.default_rng(seed), (30_000, 2)
    values = rng.lognormal(size=shape) if distribution == "lognormal" else rng.standard_t(3, shape)
    assert list_offsets(values, PLAIN) == []


@pytest.mark.parametrize("threshold", [10, 25])
def test_incident_events_counts_ordinary_outliers(threshold):
    values = make_noise(12_000)
    values[10_000:10_040] = [7, 0]
    offsets = list_offsets(values, [*PLAIN, f"outliers.incident_events={threshold}"])
    assert offsets == [10_000 + threshold - 1]


def test_high_scores_are_evidence_without_outliers():
    values = make_noise(12_000)
    values[10_000:10_040] = [7, 0]
    assert list_offsets(values, [*PLAIN, "outliers.threshold=1000"]) == [10_019]


def test_deviation_in_many_features_is_one_incident():
    values = np.random.default_rng(0).normal(size=(8000, 40))
    values[6000:6060] += 2.5
    names = [f"f{index}" for index in range(40)]
    settings = [f"features=[{', '.join(names)}]", "model.k=2"]
    (incident,) = select_opened(collect_notices([names, *values.tolist()], settings=settings))
    assert 6000 <= incident["offset"] < 6030


def test_outage_stays_open_and_its_repeat_opens_another():
    values, start, repeat = make_daily_series(14), 9 * DAY_ROWS, 12 * DAY_ROWS
    values[start : start + 72, 1] += 30
    values[repeat : repeat + 6, 1] += 30
    closed = list_incidents(values, BASELINES, "closed")[-2:]
    assert [(i["offset"], i["severity"]) for i in closed] == [
        (start, "critical"),
        (repeat, "critical"),
    ]
    assert 6 * 3600 < closed[0]["seconds"] < 9 * 3600


def test_mild_deviation_escalates_when_it_grows():
    values, start = make_daily_series(12), 10 * DAY_ROWS
    values[start : start + 60, 1] += 1.8
    values[start + 60 : start + 70, 1] += 40
    opened, escalated, closed = [
        notice
        for notice in collect_notices(to_rows(values), settings=BASELINES)
        if notice["kind"] == "incident" and notice["offset"] >= start
    ]
    assert (opened["severity"], escalated["severity"]) == ("warning", "critical")
    assert (escalated["state"], closed["state"]) == ("escalated", "closed")
    assert opened["key"] == escalated["key"] == closed["key"]


def test_fault_during_a_lasting_deviation_opens_another_incident():
    values, start = make_daily_series(12), 10 * DAY_ROWS
    values[start:, 1] += 2.5
    values[start + DAY_ROWS : start + DAY_ROWS + 12, 1] += 30
    shift, fault = [offset for offset in list_offsets(values, BASELINES) if offset >= start]
    assert start <= shift < start + 12
    assert 0 <= fault - (start + DAY_ROWS) < 3


def test_fault_of_one_host_does_not_join_the_deploy_of_the_others():
    rows = generate_service(11, day_count=28).to_rows()[: 1 + 19 * 4 * DAY_MINUTES]
    incidents = select_opened(collect_notices(rows, sample_row_count=300))
    deploy, fault = (rows[1 + incident["offset"]][-1] for incident in incidents[-2:])
    assert (deploy, fault) == ("normal", "one_host_cpu")
    assert [incident["features"] for incident in incidents[-2:]] == [["cpu"], ["cpu"]]


def test_new_baselines_of_hourly_noise_are_quiet():
    settings = [*BASELINES, "entities.expected_count=5"]
    incidents = [
        list_incidents(make_noise(720, seed), settings, interval=3600) for seed in range(8)
    ]
    assert sum(map(len, incidents)) < len(incidents)


def test_usual_value_at_an_unusual_time_is_an_incident():
    values, peak = make_daily_series(6), 5 * DAY_ROWS + DAY_ROWS // 4
    values[peak : peak + 6, 0] -= 35
    incident = list_incidents(values, BASELINES)[-1]
    assert incident["offset"] == peak
    assert incident["deviations"][0]["baseline"] == pytest.approx(120, abs=2)


def test_weekend_level_on_a_weekday_is_an_incident():
    values, wednesday = make_noise(24 * DAY_ROWS) + 100, 23 * DAY_ROWS + 100
    is_weekend = np.arange(len(values)) // DAY_ROWS % 7 >= 5
    values[:, 0] -= 10 * np.convolve(is_weekend, np.full(36, 1 / 36), "same")  # within three hours
    values[wednesday : wednesday + 36, 0] -= 10
    late_offsets = [offset for offset in list_offsets(values, BASELINES) if offset > 14 * DAY_ROWS]
    assert late_offsets == [pytest.approx(wednesday + 10, abs=10)]


def test_broken_correlation_is_an_incident():
    noise, start = make_noise(6 * DAY_ROWS), 5 * DAY_ROWS
    values = np.outer(noise[:, 0], [10, 10]) + make_noise(len(noise), seed=1) * 0.2 + 100
    values[start : start + 60, 1] = values[start : start + 60, 0] + np.linspace(0, 40, 60).clip(
        0, 30
    )
    assert any(start < offset < start + 60 for offset in list_offsets(values, BASELINES))


def test_wrong_time_does_not_erase_the_baseline():
    values, fault = make_daily_series(6), 5 * DAY_ROWS + DAY_ROWS // 4
    values[fault : fault + 6, 0] -= 35
    rows = to_rows(values)
    rows[fault - 50][0] -= 4e8
    rows[fault - 20][0] += 2e7
    assert select_opened(collect_notices(rows, settings=BASELINES))[-1]["offset"] == fault


def test_generated_service_with_an_inferred_configuration():
    service = generate_service(20, day_count=24, host_count=3)
    rows = service.to_rows()
    notices = collect_notices(rows, sample_row_count=300)
    incidents = [i for i in select_opened(notices) if i["offset"] > 3 * 7 * DAY_MINUTES]
    labels = [rows[1 + incident["offset"]][-1] for incident in incidents]
    faults = [label for label in labels if label not in ("normal", "nightly_job")]
    assert faults == ["latency", "errors", "traffic_drop", "one_host_cpu", "outage", "repeat"]
    assert len(labels) <= len(faults) + 3
    assert [each["features"] for each in notices if each["kind"] == "drift"] == [["cpu"]]


@pytest.mark.parametrize(
    "settings", [BASELINES, [*PLAIN, "time_field=time"]], ids=["baselines", "plain"]
)
def test_opening_notice_depends_on_no_later_event(settings):
    values = make_daily_series(8)
    values[1500:1560, 1] += 30
    values[2000:2030, 0] -= 70

    def describe_incidents(row_count, *more_settings):
        incidents = list_incidents(values[:row_count], [*settings, *more_settings])
        fields = "offset", "time", "severity", "count", "features"
        return [[incident[name] for name in fields] for incident in incidents]

    expected = describe_incidents(len(values))
    assert len(expected) >= 2
    assert describe_incidents(expected[-1][0] + 1) == expected
    assert describe_incidents(expected[-2][0] + 1) == expected[:-1]
    if settings is BASELINES:
        assert describe_incidents(len(values), "batch.max_events=37", "model.seed=5") == expected


class ResumedRuns:
    """Runs consecutive parts of `values` as separate files with one model file."""

    def __init__(self, directory, values):
        self.directory, self.values, self.row_count = directory, values, 0
        self.config, self.model_path = load_config(None, BASELINES), directory / "model"

    def run_until(self, row_count):
        """Return the keys of the incidents that open, by the index of their row in `values`."""
        start, self.row_count = self.row_count, row_count
        paths = [str(self.directory / f"{start}.{name}") for name in ("csv", "out", "alerts")]
        write_csv(paths[0], to_rows(self.values[start:row_count], first_index=start))
        run_file(
            self.config, FilePaths(*paths[:2], alerts=paths[2]), self.model_path, lambda: False
        )
        notices = read_json_lines(self.directory / f"{start}.alerts")
        return {start + incident["offset"]: incident["key"] for incident in select_opened(notices)}


@pytest.mark.parametrize(
    ("decision", "expected_days"), [(None, [5]), ("accepted", []), ("rejected", [5, 6, 7, 8])]
)
def test_daily_deviation_is_learned_unless_it_is_rejected(tmp_path, decision, expected_days):
    values = make_daily_series(9)
    for day, index in itertools.product(range(4, 9), range(100, 104)):
        values[day * DAY_ROWS + index, 1] += 200
    runs = ResumedRuns(tmp_path, values)
    key = runs.run_until(5 * DAY_ROWS)[4 * DAY_ROWS + 100]
    if decision:
        edits.decide_incident(runs.config, runs.model_path, key, decision)
    offsets = runs.run_until(len(values))
    assert [row // DAY_ROWS for row in offsets if 100 <= row % DAY_ROWS < 104] == expected_days


def test_baseline_survives_a_change_of_other_features(tmp_path):
    values, peak = make_daily_series(6), 5 * DAY_ROWS + DAY_ROWS // 4
    values[peak : peak + 6, 0] -= 35
    runs = ResumedRuns(tmp_path, values)
    runs.run_until(5 * DAY_ROWS)
    runs.config = load_config(None, ["features={y: null, x: {baseline: true}}", "time_field=time"])
    assert list(runs.run_until(len(values))) == [peak]


def test_baseline_needs_times():
    with pytest.raises(ConfigError, match=r"features\.x depends on event time"):
        collect_notices(to_rows(make_noise(10)), settings=BASELINES[:1])
    with pytest.raises(InputError, match="no field that looks like a time"):
        collect_notices([["x", "y"], *make_noise(50).tolist()], sample_row_count=50)
