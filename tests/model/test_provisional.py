"""Bursts of outliers: provisional centers, daily jobs, decisions, and masking by a wide cluster."""

import msgspec
import numpy as np
import pandas as pd
import pytest

from streamkm.config.model_settings import ModelSettings, make_default_names
from streamkm.model import provisional
from streamkm.model.model import Model
from streamkm.model.outlier_log import MAX_SUMMARY_ROWS, OutlierColumn, OutlierLog
from tests.support.streams import DAY, make_blobs

HOUR = 3600
HOURLY_EVENTS = 400
CENTERS = np.array([[0.0, 0, 0], [12, 0, 0], [0, 12, 0], [0, 0, 12]])
FAULT = np.array([60.0, 60, 0])


class Stream:
    """Feeds a model hour by hour, and records its notices."""

    def __init__(self, seed=0, **settings):
        settings = {"k": 4, "half_life": 7.0 * DAY, "timed": True, "seed": seed} | settings
        self.model = Model(ModelSettings(names=make_default_names(3), **settings))
        self.rng, self.time, self.notices = np.random.default_rng(seed), 1.8e9, []
        self.model.seed_centers(self.make_rows(CENTERS, 1000))

    def make_rows(self, centers, count):
        return make_blobs(self.rng, np.atleast_2d(centers), count)[0]

    def send_rows(self, rows, times):
        """Return whether each row is an outlier, and whether it is evidence of an incident."""
        result, summary = self.model.score_batch(rows, times)
        is_evidence = result.outlier | self.model.state.scorer.is_provisional[result.cluster]
        self.notices += self.model.apply_summary(summary)
        return result.outlier, is_evidence

    def run_hours(self, hours, fault=None, share=0.5):
        """Return the share of the events around `fault`, or of all events, that are evidence."""
        evidence = []
        for _ in range(2 * hours):
            rows = self.make_rows(CENTERS, HOURLY_EVENTS // 2)
            is_measured = np.ones(len(rows), bool)
            if fault is not None:
                is_measured = self.rng.random(len(rows)) < share
                rows[is_measured] = self.make_rows(fault, is_measured.sum())
            times = self.time + np.linspace(0, HOUR / 2, len(rows), endpoint=False)
            evidence.append(self.send_rows(rows, times)[1][is_measured])
            self.time += HOUR / 2
        return np.concatenate(evidence).mean()

    def is_outlier(self, center):
        return self.model.assign_rows(self.make_rows(center, 200)).outlier.mean() > 0.9

    def count_provisional(self):
        return self.model.state.scorer.is_provisional.sum()

    def restart_model(self):
        self.model = Model.from_sections(self.model.to_sections())


@pytest.fixture
def stream():
    stream = Stream()
    stream.run_hours(72)
    stream.notices.clear()
    return stream


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_outage_is_provisional_and_is_discarded(stream, share):
    before = stream.model.copy_scorer()
    assert stream.run_hours(6, FAULT, share) > 0.99
    assert stream.count_provisional() >= 1
    assert not stream.is_outlier(FAULT)
    assert any(n.kind == "reseed" and n.details["provisional"] for n in stream.notices)

    stream.restart_model()
    assert stream.run_hours(66) < 0.002
    after = stream.model.copy_scorer()
    assert stream.count_provisional() == 0
    assert stream.is_outlier(FAULT)
    assert np.linalg.norm(stream.model.copy_sample()[0] - FAULT, axis=1).min() > 30
    np.testing.assert_allclose(after.centers, before.centers, atol=0.3)
    discards = [n for n in stream.notices if n.details.get("reason") == "discard"]
    assert discards
    for notice in discards:
        assert after.generations[notice.clusters[0]] >= before.generations[notice.clusters[0]] + 2
    assert stream.run_hours(1, FAULT, share) > 0.99


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("k", [1, 4])
def test_nearby_outage_is_not_absorbed(k, seed):
    stream = Stream(seed, k=k)
    stream.run_hours(72)
    fault = [-8.0, 0, 0] if k == 4 else [-30.0, 0, 0]
    assert stream.run_hours(6, fault) > 0.9
    stream.run_hours(66)
    assert stream.run_hours(1, fault) > 0.9


@pytest.mark.parametrize("fault", [FAULT, [-8.0, 0, 0]], ids=["far", "near"])
def test_segment_that_lasts_for_days_becomes_normal(stream, fault):
    assert stream.run_hours(36, fault, 0.2) > 0.9
    stream.run_hours(36, fault, 0.2)
    assert stream.run_hours(6, fault, 0.2) < 0.05
    assert stream.count_provisional() == 0


@pytest.mark.parametrize("share", [0.03, 1.0], ids=["too small for a repair", "large"])
def test_nightly_job_is_learned(stream, share):
    evidence = []
    for _ in range(8):
        evidence.append(stream.run_hours(1, FAULT, share))
        stream.run_hours(23)
        stream.restart_model()
    assert min(evidence[:2]) > 0.99
    assert max(evidence[4:]) < 0.2


def test_small_nightly_job_takes_no_center_of_a_segment(stream):
    generations = stream.model.generations.copy()
    for _ in range(5):
        evidence_share = stream.run_hours(1, FAULT, share=0.02)
        stream.run_hours(23)
    assert evidence_share < 0.2
    assert np.array_equal(stream.model.generations, generations)


def test_isolated_events_do_not_confirm_provisional_cluster(stream):
    stream.run_hours(6, FAULT)
    stream.run_hours(66, FAULT, share=0.001)
    assert stream.is_outlier(FAULT)


@pytest.mark.parametrize("share", [0.01, 0.5], ids=["no center", "provisional center"])
def test_accepted_burst_is_normal(stream, share):
    stream.run_hours(3, FAULT, share)
    examples = stream.make_rows(FAULT, 5)
    examples[0, 2] = np.nan
    assert provisional.accept_rows(stream.model, examples)
    assert stream.run_hours(1, FAULT) < 0.1
    assert stream.run_hours(48) < 0.002
    assert stream.run_hours(1, FAULT) < 0.1


@pytest.mark.parametrize("frozen", [False, True])
def test_accepted_burst_takes_no_center_of_a_segment(stream, frozen):
    stream.run_hours(3, FAULT, share=0.01)
    stream.model.apply_settings(msgspec.structs.replace(stream.model.settings, frozen=frozen))
    before = stream.model.copy_scorer()
    provisional.accept_rows(stream.model, stream.make_rows(FAULT, 5))
    assert np.array_equal(stream.model.state.scorer.centers, before.centers)

    stream.restart_model()
    assert stream.run_hours(24, FAULT, share=0.2) < 0.02
    after = stream.model.state.scorer
    assert np.array_equal(after.generations, before.generations)
    assert np.array_equal(after.assign_rows(CENTERS).cluster, before.assign_rows(CENTERS).cluster)
    assert stream.model.assign_rows(stream.make_rows(FAULT, 50)).score.max() < 2
    assert stream.is_outlier(FAULT / 2)

    provisional.reject_rows(stream.model, stream.make_rows(FAULT, 5))
    assert stream.is_outlier(FAULT)


def test_acceptance_covers_no_deviation_in_other_features(stream):
    stream.model.apply_settings(msgspec.structs.replace(stream.model.settings, frozen=True))
    job = CENTERS[0] + np.eye(len(FAULT))[0] * 400
    provisional.accept_rows(stream.model, stream.make_rows(job, 20))
    assert not stream.is_outlier(job)
    assert stream.is_outlier(job + np.eye(len(FAULT))[1] * 40)


def test_accepted_burst_gets_the_center_of_a_segment_that_it_replaces(stream):
    provisional.accept_rows(stream.model, stream.make_rows(FAULT, 5))
    centers = np.vstack([CENTERS[1:], FAULT])
    for hour in range(24 * 5):
        times = np.full(100, stream.time + hour * HOUR)
        stream.send_rows(stream.make_rows(centers, 100), times)
    assert len(set(stream.model.assign_rows(centers).cluster)) == 4
    assert not stream.model.state.scorer.assign_rows(centers).outlier.any()


@pytest.mark.parametrize("share", [0.01, 0.5], ids=["no center", "provisional center"])
def test_rejected_burst_is_never_learned(stream, share):
    stream.run_hours(3, FAULT, share)
    provisional.reject_rows(stream.model, stream.make_rows(FAULT, 5))
    stream.restart_model()
    assert stream.is_outlier(FAULT)
    assert stream.run_hours(96, FAULT, 0.3) == 1
    assert stream.is_outlier(FAULT)
    assert stream.run_hours(1) < 0.01

    provisional.accept_rows(stream.model, stream.make_rows(FAULT, 5))
    assert stream.run_hours(6, FAULT, 0.3) < 0.05


def test_event_count_decides_without_times():
    stream = Stream(half_life=100_000, timed=False)
    stream.run_hours(50)
    assert stream.run_hours(6, FAULT) > 0.99
    stream.run_hours(55)  # 22,000 events
    assert stream.is_outlier(FAULT)
    assert stream.run_hours(40, FAULT) > 0.99
    stream.run_hours(20, FAULT)
    assert stream.run_hours(1, FAULT) < 0.01


def test_sorted_input_keeps_its_segments():
    stream = Stream(k=7, half_life=1e5, timed=False)
    stream.run_hours(8)
    for center, hours in ((FAULT, 5), (-FAULT, 60)):
        stream.run_hours(hours, center, share=1.0)
    assert not stream.is_outlier(FAULT)


def test_outlier_log_keeps_total_weight_and_old_rows():
    log, rng = OutlierLog(feature_count=1), np.random.default_rng(0)
    for hour in range(60):
        for _ in range(50 if hour == 59 else 1):
            table = np.column_stack(
                [
                    rng.normal(size=MAX_SUMMARY_ROWS),
                    np.tile([1, hour * HOUR], (MAX_SUMMARY_ROWS, 1)),
                ]
            )
            log.add_outliers(table, now=hour * HOUR, period=DAY)
    table = log.get_recent(now=59 * HOUR, period=DAY)
    hours = (table[:, OutlierColumn.TIME] // HOUR).astype(int)
    totals = np.bincount(hours, table[:, OutlierColumn.WEIGHT]) / MAX_SUMMARY_ROWS
    np.testing.assert_allclose(totals, [1] * 59 + [50])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_nightly_job_does_not_mask_latency_incidents(public_data, seed):
    frame = pd.read_csv(public_data / "metrics_service.csv.gz", parse_dates=["time"])
    names = ("rps", "latency_ms", "errors", "cpu")
    rows = frame[list(names)].to_numpy()
    times = (frame["time"] - frame["time"][0]).dt.total_seconds().to_numpy()
    stream = Stream()
    stream.model = Model(ModelSettings(names=names, half_life=7.0 * DAY, timed=True, seed=seed))
    stream.model.seed_centers(rows[:250])
    batches = [slice(start, start + 250) for start in range(0, len(rows), 250)]
    frame["is_evidence"] = np.concatenate([stream.send_rows(rows[b], times[b])[1] for b in batches])
    shares = frame[times > 7 * DAY].groupby("label")["is_evidence"].mean()
    assert shares[["latency_x5", "latency_x5_six_hours", "latency_x5_repeat"]].min() > 0.9
    is_learned = (frame["label"] == "nightly_job") & (times > 4 * DAY)
    assert frame["is_evidence"][is_learned & (times < 17 * DAY)].mean() < 0.05  # then cpu drifts
    assert frame["is_evidence"][is_learned & (times > 22 * DAY)].mean() < 0.3  # after the outage
    assert shares["normal"] < 0.003


def test_outage_is_discarded_with_automatic_k():
    stream = Stream(is_k_auto=True)
    stream.run_hours(72)
    assert stream.run_hours(16, FAULT) > 0.99
    assert stream.count_provisional() == 1
    assert stream.run_hours(66) < 0.002
    assert stream.is_outlier(FAULT)
    assert stream.model.state.scorer.is_active.sum() == len(CENTERS)
