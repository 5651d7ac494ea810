"""Each function of kafka_python/workarounds.py has a test that fails without it on Apache Kafka.

Those that are not in this file:

- observe_connections: test_consumer.py, test_connection_error_is_reported_until_broker_restarts
- get_position, seek_with_epoch: test_consumer.py, test_unknown_leader_epoch_is_fatal
- replace_record_parser: test_unreadable_input.py, test_non_utf8_header_name_loses_no_message
- append_records, Delivery: test_record_writer.py, the tests of a split batch

The test of embedded.retry_unknown_brokers is
test_consumer.py, test_clients_follow_leader_failover_and_failback.
"""

import gc
import os
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka.admin import AdminClient

from streamkm.kafka import create_cluster
from tests.support.apache_kafka.cluster import KafkaCluster
from tests.support.process import wait_until


@pytest.fixture
def open_reader(closing):
    def open_at_start(config):
        reader = closing(closing(create_cluster(config)).create_reader(config.topic))
        reader.seek(0, 0)
        return reader

    return open_at_start


@pytest.mark.apache_kafka
def test_reader_does_not_create_a_missing_topic(closing):
    with KafkaCluster(properties={"auto.create.topics.enable": "true"}) as broker:
        config = broker.make_config(client="kafka-python")
        reader = closing(closing(create_cluster(config)).create_reader("misspelled"))
        reader.seek(0, 0)
        for _ in range(20):
            assert reader.poll(10, 0.1) == []
        topics = AdminClient({"bootstrap.servers": broker.address})
        assert "misspelled" not in topics.list_topics(timeout=60).topics


def test_large_response_is_read_in_few_calls(broker, open_reader, monkeypatch):
    config = broker.make_config(client="kafka-python")
    broker.produce(config.topic, [os.urandom(900_000)])
    receive, read_sizes = socket.socket.recv_into, []

    def receive_recorded(self, *arguments):
        read_sizes.append(size := receive(self, *arguments))
        return size

    monkeypatch.setattr(socket.socket, "recv_into", receive_recorded)
    reader = open_reader(config)
    wait_until(lambda: reader.poll(10, 0.05))
    assert max(read_sizes) > 4096


def test_empty_poll_creates_no_reference_cycle(broker, open_reader):
    class Batch:
        pass

    def poll_with_batch():
        batch = Batch()
        reader.poll(10, 0.002)
        return weakref.ref(batch)

    reader = open_reader(broker.make_config(client="kafka-python"))
    gc.disable()
    try:
        references = [poll_with_batch() for _ in range(100)]
        # The I/O thread can still hold the latest few.
        assert sum(reference() is not None for reference in references) <= 2
    finally:
        gc.enable()


def test_record_without_key_and_value_is_sent(broker, closing):
    config = broker.make_config(client="kafka-python")
    producer = closing(closing(create_cluster(config)).create_producer())
    producer.send(config.topic, [None], [None])  # KafkaProducer.send refuses it
    producer.flush(60)
    assert [record.value for record in broker.read_records(config.topic, 1)] == [None]


def test_queued_records_are_sent_without_flush(broker, closing):
    # With these settings, nothing else wakes an idle sender within the test's timeouts.
    timeouts = {"request_timeout": "299s", "delivery_timeout": "5m"}
    options = {"metadata_max_age_ms": "600000"}
    config = broker.make_config(client="kafka-python", options=options, **timeouts)
    producer = closing(closing(create_cluster(config)).create_producer())
    for message_count in (1, 2):
        producer.send(config.topic, [None], [b"value"])
        assert len(broker.read_records(config.topic, message_count, timeout=20)) == message_count


def test_closing_a_producer_drops_its_queued_messages(broker, closing):
    config = broker.make_config(client="kafka-python", options={"linger_ms": "60000"})
    producer = closing(create_cluster(config)).create_producer()
    producer.send(config.topic, [None], [b"flushed"])
    producer.flush(60)
    producer.send(config.topic, [None], [b"queued"])
    producer.close()
    assert [record.value for record in broker.read_records(config.topic, 1)] == [b"flushed"]


def test_rebalance_during_long_poll_notifies_listener(broker, closing, join_group):
    config = broker.make_config(client="kafka-python", topic=broker.create_topic(2))
    cluster = closing(create_cluster(config))
    member = join_group(cluster)
    member.poll_until(lambda: member.partitions)
    second_member = join_group(cluster)
    with ThreadPoolExecutor(1) as executor:
        joined = executor.submit(second_member.poll_until, lambda: second_member.partitions)
        wait_until(lambda: member.poll(timeout=2) or joined.done(), interval=0)
    member.poll_until(lambda: member.partitions and len(member.partitions) == 1)
    assert sorted(member.partitions + second_member.partitions) == [0, 1]
