"""The record parser and the bounded decompression of the kafka-python adapter."""

import random
import tracemalloc

import pytest
from kafka import codec as kafka_codecs
from kafka.record import MemoryRecords, MemoryRecordsBuilder

from streamkm.kafka.base import UnreadableBatch
from streamkm.kafka.kafka_python.compression import decompress_records
from streamkm.kafka.kafka_python.record_reader import parse_headers
from streamkm.kafka.kafka_python.records import RecordParser
from tests.support.log_segments import CODECS, CONTROL, TRANSACTIONAL, make_batch, make_record

ENCODERS = {
    "gzip": kafka_codecs.gzip_encode,
    "snappy": kafka_codecs.snappy_encode,
    "snappy-unframed": lambda data: kafka_codecs.snappy_encode(data, xerial_compatible=False),
    "lz4": kafka_codecs.lz4_encode,
    "zstd": kafka_codecs.zstd_encode,
}
MAX_BATCH_BYTES = 1 << 20
# By message format. Format 1 has no zstd, and format 0's lz4 frames are invalid.
CODEC_COUNTS = {0: 3, 1: 4, 2: 5}


def parse_records(data, fetch_offset=0, aborted_transactions=()):
    parser = RecordParser(
        data,
        fetch_offset=fetch_offset,
        leader_epoch=-1,
        aborted_transactions=aborted_transactions,
        max_batch_bytes=MAX_BATCH_BYTES,
        check_crcs=True,
    )
    records = []
    while not parser.is_exhausted:
        chunk = parser.take_records(7)
        assert len(chunk) <= 7
        records += chunk
    return [
        item if isinstance(item, UnreadableBatch) else (*item[:4], parse_headers(item[4]))
        for item in records
    ], parser.next_offset


def assert_first_batch_is_too_large(data):
    tracemalloc.start()
    (unreadable, record), _ = parse_records(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (unreadable[:3], record[2]) == ((0, 0, "too_large"), b"next")
    assert peak_bytes < 8 * MAX_BATCH_BYTES


def compress_batch(codec, data, count):
    return make_batch(ENCODERS[codec](data), count, attributes=CODECS[codec.split("-")[0]])


@pytest.mark.parametrize(
    ("version", "codec"),
    [(version, codec) for version, count in CODEC_COUNTS.items() for codec in range(count)],
)
def test_records_equal_those_of_the_library_parser(version, codec):
    rng = random.Random(codec)
    builder = MemoryRecordsBuilder(version, codec, batch_size=MAX_BATCH_BYTES)
    for _ in range(200):
        key, value = (rng.choice([None, rng.randbytes(rng.randrange(300))]) for _ in range(2))
        headers = [("é", rng.choice([None, b"x"]))] * rng.randrange(3) if version == 2 else []
        builder.append(rng.randrange(1, 1 << 42), key, value, headers)
    builder.close()
    data = bytes(builder.buffer())
    if version < 2 and codec:
        data = (199).to_bytes(8) + data[8:]  # a broker gives the wrapper the last offset
    expected = [
        (record.offset, record.key, record.value, record.timestamp or -1, record.headers or None)
        for batch in MemoryRecords(data)
        for record in batch
    ]
    assert parse_records(data + data[:30]) == (expected, 200)
    assert parse_records(data, fetch_offset=150) == (expected[150:], 200)


@pytest.mark.parametrize("codec", ENCODERS)
def test_decompression_stops_at_the_limit(codec):
    data = compress_batch(codec, make_record(0, bytes(32 * MAX_BATCH_BYTES)), 1)
    data += make_batch(make_record(0, b"next"), 1, base_offset=1)
    assert_first_batch_is_too_large(data)


@pytest.mark.parametrize(
    ("version", "codec"), [(0, "gzip"), (1, "gzip"), (1, "snappy"), (1, "lz4")]
)
def test_legacy_decompression_stops_at_the_limit(version, codec):
    builder = MemoryRecordsBuilder(version, CODECS[codec], batch_size=MAX_BATCH_BYTES)
    builder.append(1, None, bytes(32 * MAX_BATCH_BYTES))
    builder.close()
    data = bytes(builder.buffer()) + make_batch(make_record(0, b"next"), 1, base_offset=1)
    assert_first_batch_is_too_large(data)


@pytest.mark.parametrize("codec", ["gzip", "lz4", "zstd"])
def test_concatenated_frames_are_decompressed(codec):
    values = [b"first" * 30_000, b"second", b"third"]
    frames = [ENCODERS[codec](make_record(index, value)) for index, value in enumerate(values)]
    records, _ = parse_records(make_batch(b"".join(frames), 3, attributes=CODECS[codec]))
    assert [record[2] for record in records] == values


@pytest.mark.parametrize("codec", ENCODERS)
def test_multi_chunk_output_is_complete(codec):
    data = random.Random(0).randbytes(1000) * 3500
    codec_id = CODECS[codec.split("-")[0]]
    assert decompress_records(codec_id, ENCODERS[codec](data), len(data)) == data


@pytest.mark.parametrize("codec", [*ENCODERS, "none"])
def test_corrupt_records_never_hide_the_next_batch(codec):
    rng = random.Random(codec)
    records = b"".join(make_record(index, b"value %d" % index) for index in range(5))
    unreadable_count = 0
    for _ in range(200):
        data = bytearray(ENCODERS.get(codec, bytes)(records))
        data[rng.randrange(len(data))] = rng.randrange(256)
        data = data[: rng.choice([None, rng.randrange(len(data))])]
        batch = make_batch(bytes(data), 5, attributes=CODECS[codec.split("-")[0]])
        items, next_offset = parse_records(
            batch + make_batch(make_record(0, b"next"), 1, base_offset=5)
        )
        assert (items[-1][:3], next_offset) == ((5, None, b"next"), 6)
        unreadable_count += UnreadableBatch in map(type, items)
    assert unreadable_count > 50


def test_empty_control_batch_does_not_end_an_aborted_transaction():
    def make_transactional_batch(offset, data, count=1, attributes=0):
        attributes |= TRANSACTIONAL
        return make_batch(data, count, attributes=attributes, base_offset=offset, producer_id=7)

    batches = [
        make_transactional_batch(0, make_record(0, b"aborted")),
        make_transactional_batch(1, b"", count=0, attributes=CONTROL),
        make_transactional_batch(2, make_record(0, b"aborted")),
        make_transactional_batch(3, make_record(0, bytes(6), key=bytes(4)), attributes=CONTROL),
        make_transactional_batch(4, make_record(0, b"committed")),
    ]
    records, _ = parse_records(b"".join(batches), aborted_transactions=[(0, 7)])
    assert [record[2] for record in records] == [b"committed"]
