"""A replay through a group of two workers opens the incidents of a file run."""

from collections import Counter

import pytest

from benchmarks.quality.incidents import collect_notices, select_opened
from benchmarks.quality.service import FAULTS, FEATURES, generate_service
from tests.support.local_group import LocalGroup
from tests.support.worker_group import get_metric, is_ready, split_into_batches

SETTINGS = {
    "features": {name: {"log": True, "baseline": True} for name in FEATURES},
    "id_field": "host",
    "time_field": "time",
}
OVERRIDES = [f"{name}={value}" for name, value in SETTINGS.items()]
HOST_COUNT, BATCH_SIZE = 4, 100


@pytest.fixture(scope="module")
def service():
    """The events of each of two partitions, and the incidents that a file run opens."""
    rows = generate_service(1, day_count=10, host_count=HOST_COUNT, first_fault_day=3).to_rows()
    events = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    incidents = select_opened(collect_notices(rows, settings=OVERRIDES))
    assert len(incidents) >= 6
    return [events[::2], events[1::2]], incidents


def get_event(incident, partitions):
    return partitions[incident["partition"]][BATCH_SIZE * incident["offset"] + incident["row"]]


def assert_same_times(notices, expected):
    incidents = {incident["id"]: incident for incident in select_opened(notices)}.values()
    assert sorted(i["began"] for i in incidents) == [i["began"] for i in expected]


def assert_same_incidents(notices, service):
    partitions, expected = service
    assert_same_times(notices, expected)
    for incident in select_opened(notices):
        event = get_event(incident, partitions)
        deviation = incident["deviations"][0]
        assert event[deviation["feature"]] == pytest.approx(deviation["value"])


@pytest.mark.parametrize("delay", [0, 5, 30], ids=["together", "slow", "beyond_idle_timeout"])
def test_one_partition_lags(service, delay):
    group = LocalGroup(*OVERRIDES, partitions=2, workers=2)
    for partition, events in enumerate(service[0]):
        for batch in split_into_batches(events, BATCH_SIZE):
            group.produce_events(batch, partition)
        group.run_for(delay)
    group.run_for(40)
    notices = group.read_output("alerts")
    if delay < 30:
        assert_same_incidents(notices, service)
    else:  # the first host to report opens an incident, and it still opens only once
        labels = Counter(get_event(i, service[0])["label"] for i in select_opened(notices))
        counts = [labels[fault[0]] for fault in FAULTS]
        assert max(counts) == 1
        assert sum(counts) >= len(FAULTS) - 1  # the drop in traffic is during the first weekend


def crash_worker(group, index):
    _, transport = group.workers.pop(index)
    transport.fake_producer.close()
    transport.fake_consumer.close()


@pytest.mark.parametrize(
    ("rows_per_message", "has_crash"), [(1, False), (1000, False), (7, True)], ids=str
)
def test_unkeyed_backlog(service, rows_per_message, has_crash):
    partitions, expected = service
    events = [event for pair in zip(*partitions, strict=True) for event in pair]
    group = LocalGroup(*OVERRIDES, partitions=3, workers=2)
    for _, transport in group.workers:  # the workers read at different rates
        poll_size = (3000 if transport is group.workers[0][1] else 700) // rows_per_message + 1
        transport.limit = lambda max_messages, poll_size=poll_size: min(max_messages, poll_size)
    for index, batch in enumerate(split_into_batches(events, rows_per_message)):
        group.produce_events(batch, index % 3)
    if has_crash:
        while not group.kafka.logs["g.alerts", 0].records:
            group.run_for(0.5)
        group.run_for(1)
        assert 0 < group.load_checkpoint().model.event_count < len(events)
        crash_worker(group, 0)
    group.run_for(40)
    assert group.load_checkpoint().model.event_count == len(events)
    assert_same_times(group.read_output("alerts"), expected)


def test_evidence_survives_a_crash_between_the_entity_commit_and_the_snapshot():
    group = LocalGroup("features={x: {baseline: true}}", "time_field=time")
    events = [{"id": "a", "time": 1.7e9 + 600 * i, "x": i % 5} for i in range(701)]
    events[-1]["x"] = 1000
    group.feed_batches(events[:-1])
    group.workers[0][0].checkpointer.is_due = lambda: False
    group.feed_batches(events[-1:])
    crash_worker(group, 0)
    group.start_worker()
    group.run_for(10)
    assert len(group.read_output("assignments")) == len(events)  # no event was aggregated again
    [incident] = select_opened(group.read_output("alerts"))
    assert incident["deviations"][0]["value"] == 1000


@pytest.mark.apache_kafka
def test_two_workers_on_apache_kafka(service, group):
    workers = group(partitions=2, **SETTINGS)
    first, second = workers.start_worker(), workers.start_worker()
    for worker in (first, second):
        worker.wait_until(
            lambda w=worker: is_ready(w) and get_metric(w, "streamkm_partitions") == 1
        )
    for partition, events in enumerate(service[0]):
        workers.produce(split_into_batches(events, BATCH_SIZE), partition=partition)
    workers.wait_until_counted(sum(map(len, service[0])), first)
    first.wait_until(lambda: is_settled(workers.load_checkpoint().progress))
    assert_same_incidents([record.json for record in workers.read("alerts")], service)


def is_settled(progress):
    return not (progress.incidents.pending_records or progress.outbox)
