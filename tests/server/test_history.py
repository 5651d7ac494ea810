from itertools import pairwise

from streamkm.server.history import MAX_HISTORY_SECONDS, MAX_SAMPLES, History
from streamkm.storage.timeline import MetricSample, TimelineAlert


def make_sample(time, drift_score=0.1):
    return MetricSample(time=float(time), event_count=0, inertia=1.0, drift={"share": drift_score})


def get_retained_times(times):
    history = History()
    for time in times:
        history.add_sample(make_sample(time))
    return [sample.time for sample in history.get_timeline().samples]


def test_short_run_retains_every_sample():
    assert get_retained_times(range(100)) == list(range(100))


def test_long_run_is_downsampled_evenly():
    times = get_retained_times(range(20_000))
    assert MAX_SAMPLES / 3 < len(times) <= MAX_SAMPLES
    assert times[0] < 200
    assert times[-1] == 19_999
    assert max(later - earlier for earlier, later in pairwise(times)) < 200


def test_samples_expire_after_one_day():
    times = get_retained_times(range(0, 3 * 86400, 60))
    assert 0.99 * MAX_HISTORY_SECONDS < times[-1] - times[0] <= MAX_HISTORY_SECONDS


def test_samples_stay_sorted_when_clock_is_set_back():
    assert get_retained_times([10, 20, 30, 15, 16]) == [10, 15, 16]


def test_downsampling_retains_drift_peak():
    history = History()
    for time in range(20_000):
        history.add_sample(make_sample(time, drift_score=3.0 if time == 5003 else 0.1))
    assert max(sample.drift["share"] for sample in history.get_timeline().samples) == 3.0


def test_outlier_burst_evicts_no_notice_across_restart():
    history = History()
    history.add_alert(TimelineAlert(time=0, kind="drift", message="spend moved"))
    for time in range(1, 1000):
        history.add_alert(TimelineAlert(time=time, kind="outlier", message="far"))
    alerts = History(history.get_timeline()).get_timeline().alerts
    assert (alerts[0].kind, alerts[-1].time) == ("drift", 999)
    assert len(alerts) <= 50


def test_older_stored_timeline_does_not_replace_own_samples_or_ids():
    history = History()
    history.merge_sections({}, "model")
    history.add_sample(make_sample(1))
    older_sections = history.to_sections(include_timeline=True)
    history.add_sample(make_sample(2))
    history.add_alert(TimelineAlert(time=2, kind="drift", message="spend moved"))
    history.add_alert(TimelineAlert(time=3, kind="outlier", message="far", id="card-7"))
    sections = older_sections | history.to_sections(include_timeline=False)
    expected = history.get_timeline()
    history.merge_sections(sections, "model")
    assert history.get_timeline() == expected

    restarted = History()
    restarted.merge_sections(sections, "model")
    assert restarted.get_timeline().alerts == expected.alerts
    restarted.merge_sections({}, "another model")
    assert restarted.get_timeline() == History().get_timeline()


def test_journal_without_ids_neither_duplicates_nor_replaces_own_outliers():
    history = History()
    outlier = TimelineAlert(time=3, kind="outlier", message="far", id="card-7")
    history.add_alert(outlier)
    sections = history.to_sections(include_timeline=True, include_ids=False)
    assert not any(b"card-7" in section for section in sections.values())
    history.merge_sections(sections, "model")
    assert history.get_timeline().alerts == (outlier,)
