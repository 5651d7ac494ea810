"""Stream time resists a wrong minority of timestamps, and follows real gaps."""

import msgspec
import numpy as np
import pytest

from streamkm.config.model_settings import ModelSettings, make_default_names
from streamkm.model.clock import StreamClock, select_probes
from streamkm.model.model import Model
from streamkm.model.summary import Summary
from tests.support.local_group import LocalGroup
from tests.support.streams import DAY, make_blobs

START, YEAR_2099, WEEK = 1.8e9, 4.07e9, 7 * DAY
SEGMENTS = np.array([[0.0, 0], [20, 0], [0, 20], [20, 20], [40, 10]])
EVENT_COUNT = 12_000
TIMES = START + 60.0 * np.arange(EVENT_COUNT)
ROWS = make_blobs(np.random.default_rng(0), SEGMENTS, EVENT_COUNT)[0]


def create_model():
    model = Model(ModelSettings(names=make_default_names(2), k=5, half_life=WEEK, timed=True))
    model.seed_centers(ROWS[:1000])
    return model


def learn_stream(model, times, batch_size=100, partition_count=1):
    """Send batches of `ROWS` to the partitions in turn, and return the notices."""
    notices = []
    for index, start in enumerate(range(0, len(times), batch_size)):
        batch_times = times[start : start + batch_size]
        summary = model.score_batch(ROWS[start : start + len(batch_times)], batch_times)[1]
        notices += model.apply_summary(summary, index % partition_count)
    return notices


def assert_unaffected(times, **options):
    expected, actual = create_model(), create_model()
    learn_stream(expected, TIMES[: len(times)], **options)
    assert learn_stream(actual, times, **options) == []
    np.testing.assert_allclose(
        actual.copy_scorer().centers, expected.copy_scorer().centers, atol=0.05
    )
    assert not actual.generations.any()
    assert actual.stream_time == pytest.approx(expected.stream_time, abs=DAY)
    assert actual.state.decayed_event_count == pytest.approx(
        expected.state.decayed_event_count, rel=0.1
    )


def corrupt_times(is_wrong, kind):
    wrong = {
        "2099": YEAR_2099,
        "1970": 0.0,
        "milliseconds": 1000 * TIMES,
        "month": TIMES + 60 * DAY,
    }
    return np.where(is_wrong, wrong[kind], TIMES)


@pytest.mark.parametrize("kind", ["2099", "1970", "milliseconds", "month"])
@pytest.mark.parametrize(
    ("start", "length", "batch_size"),
    [(5000, 3, 1), (5000, 100, 100), (5000, 700, 50), (5000, 1000, 1000), (0, 1, 1), (0, 100, 20)],
)
def test_run_of_wrong_timestamps_has_no_effect(kind, start, length, batch_size):
    indices = np.arange(EVENT_COUNT)
    times = corrupt_times((start <= indices) & (indices < start + length), kind)
    assert_unaffected(times[: 6000 if batch_size == 1 else None], batch_size=batch_size)


@pytest.mark.parametrize("kind", ["2099", "1970", "milliseconds", "month"])
@pytest.mark.parametrize("wrong_partition", [0, 3])
def test_partition_with_wrong_clock_has_no_effect(kind, wrong_partition):
    times = corrupt_times(np.arange(EVENT_COUNT) // 100 % 4 == wrong_partition, kind)
    assert_unaffected(times, partition_count=4)


@pytest.mark.parametrize("seed", range(30))
def test_any_wrong_minority_leaves_same_segments(seed):
    rng = np.random.default_rng(seed)
    run_length, wrong_share = rng.choice([1, 3, 20]), rng.choice([0.01, 0.2, 0.4])
    is_wrong = np.repeat(rng.random(EVENT_COUNT // run_length) < wrong_share, run_length)
    times = corrupt_times(is_wrong, rng.choice(["2099", "1970", "milliseconds"]))
    if seed % 3 == 0:
        times = np.where(is_wrong, rng.uniform(0, YEAR_2099, EVENT_COUNT), TIMES)
    assert_unaffected(
        times, batch_size=int(rng.choice([7, 64, 500])), partition_count=int(rng.choice([1, 2, 5]))
    )


@pytest.mark.parametrize("partition_count", [1, 4])
@pytest.mark.parametrize("batch_size", [5, 500])
def test_real_gap_of_one_week_counts_as_one_week(batch_size, partition_count):
    times, model = START + np.arange(8000.0), create_model()
    times[4000:] += WEEK
    learn_stream(model, times, batch_size, partition_count)
    assert model.state.age == pytest.approx(1 + 8000 / WEEK, abs=0.01)


@pytest.mark.parametrize("times", [[1, np.nan, 2], [np.nan, 2, 1], [1, 2, np.inf], [2, 1e200, 1]])
def test_probes_ignore_unusable_timestamps(times):
    assert select_probes(np.array(times)) == [1, 2]


def test_slow_stream_keeps_pace():
    times, model = START + 1200.0 * np.arange(1500), create_model()
    times[[100, 700, 701, 702]] = YEAR_2099
    learn_stream(model, times, batch_size=1)
    assert model.stream_time == pytest.approx(times[-1], abs=3600)
    assert model.state.age == pytest.approx((times[-1] - START) / WEEK, abs=0.01)


def test_partitions_replayed_in_sequence_age_model_once():
    model = create_model()
    for partition in range(3):
        for start in range(0, EVENT_COUNT, 500):
            batch = slice(start, start + 500)
            times = START + 4 * (TIMES[batch] - START)
            assert model.apply_summary(model.score_batch(ROWS[batch], times)[1], partition) == []
    assert model.state.age == pytest.approx(4 * 60 * EVENT_COUNT / WEEK, rel=0.1)


def test_merged_summaries_ignore_wrong_last_batches():
    model, times = create_model(), TIMES.copy()
    times[np.arange(EVENT_COUNT) % 4000 >= 3700] = YEAR_2099
    for span in np.split(np.arange(EVENT_COUNT), 3):
        scorer = model.copy_scorer()
        parts = [scorer.score_batch(ROWS[batch], times[batch])[1] for batch in np.split(span, 800)]
        model.apply_summary(Summary.from_bytes(Summary.merge(parts).to_bytes()))
    assert model.stream_time == pytest.approx(TIMES[11_700], abs=3600)
    assert model.state.age == pytest.approx(60 * 11_700 / WEEK, abs=0.02)


def test_clock_recovers_from_sustained_wrong_majority():
    clock = StreamClock()
    for times in (TIMES[:2000], np.full(5000, YEAR_2099), TIMES[2000:]):
        for batch in np.split(times, len(times) // 100):
            clock.observe_batch(0, [select_probes(batch)], [100], half_life=WEEK)
        assert clock.time == pytest.approx(times[-1], abs=3600)


def test_format_1_clock_stuck_at_2099_recovers():
    model = create_model()
    learn_stream(model, TIMES[:4000], partition_count=2)
    stored = msgspec.msgpack.decode(model.to_sections()["model"])
    del stored["clock"]
    stored["time"] = YEAR_2099
    stored["sources"][0]["probes"] = TIMES[3995:4000].tolist()
    stored["sources"][1] |= {"probes": [YEAR_2099]}
    model = Model.from_sections(model.to_sections() | {"model": msgspec.msgpack.encode(stored)})
    age = model.state.age
    assert learn_stream(model, TIMES[4000:]) == []
    assert model.stream_time == pytest.approx(TIMES[-1], abs=3600)
    assert model.state.age - age == pytest.approx(60 * 8000 / WEEK, abs=0.1)


@pytest.mark.parametrize(("partition", "wrong_count"), [(1, 1), (0, 3)], ids=["idle", "busy"])
@pytest.mark.parametrize("workers", [1, 2])
def test_events_dated_2099_have_no_effect_on_group(partition, wrong_count, workers):
    group = LocalGroup("time_field=t", "model.k=5", partitions=2, workers=workers)
    events = [
        {"id": index, "x": x, "y": y, "t": time}
        for index, ((x, y), time) in enumerate(
            zip(ROWS[:6000].tolist(), TIMES.tolist(), strict=False)
        )
    ]
    group.feed_batches(*(events[start : start + 200] for start in range(0, 3000, 200)))
    group.run_for(2)
    earlier_age = group.load_checkpoint().model.state.age  # which starts when the model is seeded
    group.feed_batches(*[[events[0] | {"t": YEAR_2099}]] * wrong_count, partition=partition)
    group.feed_batches(*(events[start : start + 200] for start in range(3000, 6000, 200)))
    group.restart_workers()
    model = group.load_checkpoint().model
    assert model.event_count == 6000 + wrong_count
    assert not model.generations.any()
    assert model.assign_rows(SEGMENTS).distance.max() < 0.05
    assert model.stream_time == pytest.approx(TIMES[6000], abs=4 * 3600)
    assert model.state.age - earlier_age == pytest.approx(60 * 3000 / WEEK, abs=0.02)
