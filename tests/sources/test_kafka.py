"""A poll's partitions give the same batches whether they are decoded together or apart."""

import json
import random
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from streamkm.config import load_config
from streamkm.features.schema import Schema
from streamkm.formats.decoder import make_decoder
from streamkm.sources.kafka import TopicSource
from tests.support.fake_kafka import FakeClock, FakeKafka, FakeTransport

PARTITION_COUNT = 5
SETTINGS = [
    'features={"x": {}, "y": {"expression": "2 * z"}}',
    "input.where=x IS DISTINCT FROM 0",
    "batch.max_events=16",
]


def read_partitions(kafka, *, is_joint):
    """Return each partition's rows, rejects and end offset, and the totals of the counters."""
    config = load_config(None, SETTINGS)
    decoder = make_decoder(Schema.from_config(config), config.input, config.limits)
    decoder.has_fixed_cost = is_joint
    transport, counters = FakeTransport(kafka), SimpleNamespace(rebalance_count=0)
    source = TopicSource(config, decoder, transport, counters, FakeClock())
    kafka.rebalance([transport.fake_consumer])
    items, end_offsets, totals = defaultdict(list), {}, Counter()
    for _ in range(10):
        for part in source.poll_batches():
            batch, offsets = part.batch, part.get_offsets(part.batch.message_indices)
            keys = [part.keys[index] for index in batch.message_indices]
            items[part.partition] += zip(offsets, keys, map(str, batch.rows.tolist()), strict=True)
            items[part.partition] += [
                (part.get_offsets(reject.message_index), part.keys[reject.message_index], "reject")
                for reject in batch.rejects
            ]
            assert part.end_offset > end_offsets.get(part.partition, 0)
            end_offsets[part.partition] = part.end_offset
            totals += batch.filtered_counts + Counter(missing=batch.missing_counts.sum())
        for partition in list(source.partitions_to_seek):
            source.seek(partition, 0)
    return {partition: sorted(rows) for partition, rows in items.items()}, end_offsets, totals


@pytest.mark.parametrize("seed", range(12))
def test_joint_decoding_equals_decoding_by_partition(seed):
    rng, kafka = random.Random(seed), FakeKafka(PARTITION_COUNT)
    events = [{"x": 0}, "invalid", {"x": 1, "z": 2}, {"x": 3}, [{"x": 4, "z": 5}] * 3]
    for partition in range(PARTITION_COUNT):
        for index in range(rng.choice([1, 2, 25])):
            value = json.dumps(rng.choice(events[: 1 + seed % len(events)])).encode()
            kafka.write("features", partition, b"%d/%d" % (partition, index), value)
    actual = read_partitions(kafka, is_joint=True)
    assert actual == read_partitions(kafka, is_joint=False)
    assert actual[1] == {p: kafka.logs["features", p].end_offset for p in range(PARTITION_COUNT)}
