"""The compiled partitioner and record encoder of the kafka-python adapter."""

import random

import numpy as np
import pytest
from kafka.partitioner.default import murmur2
from kafka.record.default_records import DefaultRecordBatchBuilder

from streamkm.kafka import create_cluster
from streamkm.kafka.base import DeliveryError
from streamkm.kafka.kafka_python.record_writer import RecordWriter


def make_fields(rng, count=300):
    sizes = [0, 1, 2, 3, 4, 5, 63, 64, 130, 9000]
    return [rng.choice([None, rng.randbytes(rng.choice(sizes))]) for _ in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_records_equal_those_of_the_library_builder(seed):
    rng = random.Random(seed)
    keys, values = make_fields(rng), make_fields(rng)
    headers = [("é", b"x" * rng.randrange(200))] * rng.randrange(3)
    base_timestamp, timestamp = rng.randrange(1 << 42), rng.randrange(1 << 42)
    batch_size = rng.choice([5000, 100_000, 1 << 24])
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, batch_size)
    builder.append(0, base_timestamp, None, None, [])
    initial_size, expected_count = builder.size(), 0
    for key, value in zip(keys, values, strict=True):
        if builder.append(expected_count + 1, timestamp, key, value, headers) is None:
            break
        expected_count += 1
    data, count = RecordWriter(keys, values, headers, timestamp).encode_records(
        np.arange(len(keys)),
        offset_delta=1,
        base_timestamp=base_timestamp,
        max_bytes=batch_size - initial_size,
    )
    assert (count, bytes(data)) == (expected_count, bytes(builder.build()[initial_size:]))


@pytest.mark.parametrize("partition_count", [1, 7, 1000])
def test_partitions_equal_those_of_the_library_partitioner(partition_count):
    keys, expected = make_fields(random.Random(partition_count)), {}
    for index, key in enumerate(keys):
        partition = 0 if key is None else (murmur2(key) & 0x7FFFFFFF) % partition_count
        expected.setdefault(partition, []).append(index)
    groups = RecordWriter(keys, keys, (), 1).group_by_partition(partition_count, 0)
    assert {partition: indices.tolist() for partition, indices in groups} == expected


@pytest.fixture
def small_topic_producer(broker, closing):
    """A producer whose batches are over its topic's max.message.bytes, and that topic."""
    config = broker.make_config(client="kafka-python")
    broker.set_topic_settings(config.topic, {"max.message.bytes": "20000"})
    return closing(closing(create_cluster(config)).create_producer()), config.topic


@pytest.mark.apache_kafka
def test_flush_waits_for_every_part_of_a_split_batch(broker, small_topic_producer):
    producer, topic = small_topic_producer
    values = [b"%1000d" % index for index in range(100)]
    producer.send(topic, [None] * len(values), values)
    producer.flush(20)
    assert [record.value for record in broker.read_records(topic)] == values


@pytest.mark.apache_kafka
def test_failure_of_one_record_in_a_split_batch_is_reported(small_topic_producer):
    producer, topic = small_topic_producer
    producer.send(topic, [None] * 3, [b"first", bytes(30_000), b"last"])
    with pytest.raises(DeliveryError):
        producer.flush(20)
