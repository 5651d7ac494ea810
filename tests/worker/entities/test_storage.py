"""What one worker leaves in the entity topics over time, on the in-memory Kafka."""

import json
import logging

import pytest
from msgspec.structs import replace

from streamkm.errors import ConfigError, InputError, SnapshotError
from streamkm.features.schema import Schema
from streamkm.sources.kafka import TopicSource
from streamkm.storage.entities import changelog_writer
from streamkm.storage.topics import get_group_topics
from streamkm.worker.entities import committer, field_check
from tests.support import entity_groups
from tests.support.fake_kafka import FakeClock, FakeKafka, FakeTransport
from tests.worker.entity_simulation import make_config, open_store, read_topic
from tests.worker.simulation import make_worker


class Harness:
    """One worker at a time on a FakeKafka with `partition_count` partitions."""

    def __init__(self, *overrides, partition_count=1):
        self.kafka, self.clock, self.events = FakeKafka(partition_count), FakeClock(), []
        self.start_worker(*overrides)

    def start_worker(self, *overrides):
        """Replace the worker, as after a crash."""
        config = make_config(*overrides)
        self.config = replace(config, kafka=replace(config.kafka, max_message_bytes=1_000_000))
        self.transport = FakeTransport(self.kafka)
        self.kafka.rebalance([])
        self.worker, self.status = make_worker(self.config, self.transport, self.clock)

    def run_iterations(self, count=20, seconds=0.6):
        for _ in range(count):
            self.clock.time += seconds
            self.worker.run_iteration()
            self.transport.fake_producer.deliver_messages()

    def produce_events(self, count, entity_count=200):
        events = entity_groups.make_purchases(count, len(self.events), entity_count)
        self.events += events
        self.kafka.write("features", 0, None, json.dumps(events).encode())

    def open_store(self):
        return open_store(self.config, self.kafka, self.worker.coordinator.snapshot.checkpoint)

    def load_records(self):
        return entity_groups.collect_records(self.open_store())

    def is_exact(self):
        expected = entity_groups.compute_totals(self.events)
        return entity_groups.get_totals(self.load_records()) == expected

    def get_last_segments(self):
        return entity_groups.get_last_memberships(read_topic(self.kafka, "g.segments"))


@pytest.fixture
def harness():
    harness = Harness()
    harness.produce_events(1000)
    harness.run_iterations()
    return harness


@pytest.mark.parametrize("restart_interval", [1000, 3])
def test_restore_size_is_bounded_by_the_entities(harness, monkeypatch, restart_interval):
    monkeypatch.setattr(changelog_writer, "BLOCK_ROWS", 64)
    changelog, row_counts = harness.kafka.logs["g.changelog", 0], []
    for step in range(1, 200):
        harness.produce_events(20)
        harness.run_iterations(1)
        if step % restart_interval == 0:
            harness.start_worker()
            harness.run_iterations(8)
        row_counts.append(harness.open_store().fetch_commit(0).changelog.row_count)
    harness.run_iterations()
    changelog.compact(tombstones=True)
    assert max(row_counts) <= 8 * 200 < len(harness.events)
    assert len(changelog.records) < changelog.end_offset / 8
    assert harness.is_exact()


def test_commits_are_less_frequent_over_the_traffic_budget(monkeypatch):
    monkeypatch.setattr(committer, "CHANGELOG_BYTES_PER_SECOND", 500)
    harness = Harness()
    for _ in range(200):
        harness.produce_events(200)
        harness.run_iterations(1)
    sizes = [len(record.value or b"") for record in read_topic(harness.kafka, "g.changelog")]
    assert sum(sizes) <= 500 * (harness.clock.time + 4) + max(sizes)
    harness.run_iterations(60)
    assert harness.is_exact()


def test_deleted_entity_leaves_an_idle_changelog_within_an_hour(harness):
    harness.kafka.write("features", 0, b"7", None)
    harness.run_iterations()
    changelog = harness.kafka.logs["g.changelog", 0]
    deletion_offset = changelog.end_offset
    harness.run_iterations(120, seconds=30)
    changelog.compact(tombstones=True)
    assert changelog.records[0].offset > deletion_offset
    harness.events = [event for event in harness.events if event["id"] != 7]
    assert harness.is_exact()
    assert "7" not in harness.get_last_segments()


def test_segments_topic_follows_a_smaller_k_and_expiry(harness):
    assert {cluster for cluster, _ in harness.get_last_segments().values()} == {0, 1, 2}
    harness.start_worker("model.k=2", "entities.ttl=1h")
    harness.run_iterations()
    assert harness.get_last_segments() == entity_groups.get_memberships(harness.load_records())
    assert {cluster for cluster, _ in harness.get_last_segments().values()} == {0, 1}
    harness.run_iterations(100, seconds=60)
    assert harness.get_last_segments() == harness.load_records() == {}


def test_slow_input_partition_delays_expiry():
    harness = Harness("time_field=time", "entities.ttl=10d", partition_count=2)

    def produce_days(partition, entity_id, days):
        events = [{"id": entity_id, "amount": 1, "time": 1e9 + day * 86400} for day in days]
        harness.kafka.write("features", partition, None, json.dumps(events).encode())

    ids = [f"{name}{index}" for name in ("slow", "silent", "fast") for index in range(4)]
    for entity_id in ids:
        produce_days(0, entity_id, [0])
    harness.run_iterations()
    # Partition 0 reaches day 40, while the events of those days wait in partition 1.
    harness.transport.limit = lambda _: 1
    for entity_id in ids[8:]:
        produce_days(0, entity_id, range(1, 41))
    for day in range(1, 41):
        for entity_id in ids[:4]:
            produce_days(1, entity_id, [day])
    harness.run_iterations(200)
    counts = {entity_id: record["count"] for entity_id, record in harness.load_records().items()}
    assert counts == dict.fromkeys(ids[:4] + ids[8:], 41)


def test_misspelled_field_stops_a_new_group_before_any_event_is_counted():
    harness = Harness("features.total.path=misspelled")
    harness.produce_events(field_check.MAX_CHECKED_EVENTS)
    with pytest.raises(InputError, match=r'"misspelled". Check features.total'):
        harness.run_iterations()
    assert not read_topic(harness.kafka, "g.repartition")


@pytest.mark.parametrize("lag", [0, 1000])
def test_event_time_follows_the_wall_clock_only_without_a_backlog(harness, monkeypatch, lag):
    monkeypatch.setattr(TopicSource, "get_lag", lambda _: lag)
    state = harness.worker.task_manager.tasks[0].partition.state
    start_time = state.clock.time
    harness.run_iterations(10, seconds=6)
    assert state.clock.time - start_time == pytest.approx(0 if lag else 60)


def test_tombstone_before_any_event_does_not_stall_the_input():
    harness = Harness()
    harness.kafka.write("features", 0, b"7", None)
    harness.run_iterations(seconds=10)
    harness.produce_events(100)
    harness.run_iterations()
    assert harness.is_exact()


def test_lost_blocks_are_reported_and_later_ones_are_aggregated(harness, caplog):
    repartition = harness.kafka.logs["g.repartition", 0]
    harness.produce_events(10)
    harness.run_iterations(1)
    repartition.delete_before(repartition.end_offset)
    del harness.events[-10:]
    harness.produce_events(11)
    harness.run_iterations()
    assert harness.status.lost_offset_count == 1
    (error,) = (record for record in caplog.records if record.levelno == logging.ERROR)
    assert "Retention deleted g.repartition/0" in error.getMessage()
    assert harness.is_exact()


def test_lost_changelog_block_stops_the_worker(harness):
    changelog = harness.kafka.logs["g.changelog", 0]
    changelog.delete_before(changelog.end_offset)
    harness.start_worker()
    with pytest.raises(SnapshotError, match="has lost the block"):
        harness.run_iterations(40)
    with pytest.raises(SnapshotError, match="has lost the block"):
        harness.load_records()


def test_results_have_the_key_and_shape_of_their_input(harness):
    event = {"id": "u", "amount": 1}
    harness.kafka.write("features", 0, b"one", json.dumps(event).encode())
    harness.kafka.write("features", 0, b"many", json.dumps([event, event]).encode())
    harness.run_iterations()
    single, batch = harness.kafka.logs["g.assignments", 0].records[-2:]
    assert (single.key, json.loads(single.value)["offset"]) == (b"one", 1)
    assert (batch.key, [result["row"] for result in json.loads(batch.value)]) == (b"many", [0, 1])


@pytest.mark.parametrize("setting", ["kafka.topic=g.changelog", "outputs.alerts=g.repartition"])
def test_entity_topics_cannot_be_the_input_or_an_output(setting):
    config = make_config(setting)
    with pytest.raises(ConfigError, match="holds the group's entities"):
        get_group_topics(config, Schema.from_config(config), 1)
