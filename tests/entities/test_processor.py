"""What only live input has: tombstones, idle time, a replaced model and stored changes."""

import json
from compression import zstd

import numpy as np
import pytest

from streamkm.config import load_config
from streamkm.config.model_settings import ModelSettings
from streamkm.entities.codec import decode_block, encode_block
from streamkm.entities.layout import RecordList
from streamkm.entities.partition import EntityPartition
from streamkm.entities.settings import EntitySettings
from streamkm.entities.timestamps import format_timestamps
from streamkm.entities.transitions import list_items
from streamkm.entities.units import convert_to_model_units
from streamkm.errors import SnapshotError
from streamkm.features.batch import Batch, Tombstone
from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.features.string_column import StringColumn
from streamkm.model.arrays import encode_msgpack, signed_log
from streamkm.model.model import Model
from streamkm.pipeline.batch_processor import BatchProcessor, ScoringContext
from streamkm.pipeline.entity_processor import EntityProcessor
from streamkm.timing import Clock


class Harness:
    """A partition with one windowed sum, and centers at 0 and 100."""

    def __init__(self):
        config = load_config(None, ["id_field=id", "features={x: {aggregate: sum, window: 1h}}"])
        schema = Schema.from_config(config)
        settings = EntitySettings.from_schema(schema, config.entities, has_times=True)
        self.partition = EntityPartition(settings, tracks_changes=True)
        batch_processor = BatchProcessor(schema, config.outputs, source_name="test")
        self.processor = EntityProcessor(
            self.partition, batch_processor, schema, seed_event_count=1, clock=Clock()
        )
        model, centers = Model(ModelSettings(names=("x",), k=2)), np.array([[0.0], [100.0]])
        model.seed_centers(np.repeat(centers, 20, 0), centers=centers)
        self.context = ScoringContext(model.copy_scorer(), {0: "Low", 1: "High"})
        self.clusters, self.segments = [], []

    def send(self, *messages, model_id="a"):
        """Process (id, value) messages, where None is a tombstone. Return the transitions."""
        indices = np.flatnonzero([value is not None for _, value in messages])
        batch = Batch(
            message_range=range(len(messages)),
            rows=np.array([messages[i][1] for i in indices], float)[:, None],
            message_indices=indices,
            row_indices=0 * indices,
            is_single=indices >= 0,
            missing_counts=np.zeros(1, int),
            rejects=[],
            ids=StringColumn.from_items([messages[i][0] for i in indices]),
            tombstones=[Tombstone(i, key) for i, (key, x) in enumerate(messages) if x is None],
        )
        self.processor.add_batch(SourceBatch(0, batch, len(messages), np.full(len(indices), 1e9)))
        if self.context is None:
            self.processor.aggregate_for_seeding()
        records = []
        while output := self.processor.process_next(self.context, model_id):
            if output.batch and output.batch.result_fields:
                self.clusters += output.batch.result_fields["cluster"].tolist()
            for transitions in output.transitions:
                records += map(json.loads, transitions.encode_json_lines().splitlines())
                self.segments += transitions.encode_segments()
        return [(r["id"], r["from_name"], r["to_name"], r["cause"]) for r in records]


def test_hysteresis_keeps_an_entity_until_another_center_is_clearly_nearer():
    harness = Harness()
    transitions = harness.send((b"1", 40), (b"1", 12), (b"2", 52), (b"1", 2), (b"1", -6))
    assert harness.clusters == [0, 0, 1, 1, 1]
    assert transitions[2:] == [("1", "Low", "High", "event")]


def test_tombstone_deletes_between_the_events_of_a_batch():
    harness = Harness()
    assert harness.send((b"1", 90), (b"9", None), (b"1", None), (b"1", 5), (b"1", None)) == [
        ("1", None, "High", "first"),
        ("1", "High", None, "expired"),
        ("1", None, "Low", "first"),
        ("1", "Low", None, "expired"),
    ]
    assert [value and json.loads(value)["cluster"] for value in harness.segments] == [
        1,
        None,
        0,
        None,
    ]
    changes = harness.partition.take_changes()
    assert (len(changes.rows), set(changes.deleted_ids)) == (0, {b"1"})


def test_deletion_without_a_model_is_reported():
    harness = Harness()
    harness.send((b"1", 90))
    harness.context = None
    assert harness.send((b"1", None)) == [("1", "High", None, "expired")]
    assert harness.processor.can_checkpoint


def test_idle_time_moves_a_silent_entity():
    harness = Harness()
    harness.send((b"1", 90))
    harness.partition.record_wall_time(7200, is_idle=False)
    assert harness.send() == []
    harness.partition.record_wall_time(7200, is_idle=True)
    assert harness.send() == [("1", "High", "Low", "time")]


def test_replaced_model_reassigns_every_entity():
    harness = Harness()
    harness.send((b"1", 90))
    assert harness.send(model_id="b") == [("1", "High", "High", "model")]
    assert harness.send(model_id="b") == []


def test_stored_block_is_validated():
    harness = Harness()
    harness.send((b"1", 90), (b"22", 3))
    table = harness.partition.table
    block = table.export_block(harness.partition.take_changes().rows)
    data = encode_block(block)
    restored = EntityPartition(harness.partition.settings).table
    rows = restored.import_block(decode_block(data, table.layout))
    assert restored.compute_features(rows, 1e9).tolist() == [[90], [3]]
    with pytest.raises(SnapshotError):
        decode_block(data[:-3], table.layout)
    for value in (-1, 1e6, np.nan, 0.5):
        block.state[0, table.layout.columns["offset"][0] + RecordList.START] = value
        with pytest.raises(SnapshotError):
            decode_block(encode_block(block), table.layout)


def test_block_with_columns_of_floats_is_readable():
    harness = Harness()
    harness.send((b"1", 5.0), (b"22", 90.0))
    table = harness.partition.table
    block = table.export_block(table.index.list_rows())
    lengths = np.array([1, 2], np.int32)
    stored = {"ids": b"122", "id_lengths": lengths, "columns": block.state.T, "arena": block.arena}
    for data in (zstd.compress(encode_msgpack(stored)), encode_block(block)):
        np.testing.assert_array_equal(decode_block(data, table.layout).state, block.state)


def test_timestamps_equal_those_of_numpy():
    times = np.random.default_rng(0).uniform(-6e10, 4e11, 2000)
    times[::2] = times[::2] // 86400 * 86400 - times[::2] % 2 // 1
    microseconds = np.rint(times * 1e6).astype(np.int64).view("datetime64[us]")
    expected = [f"{text.removesuffix('.000000')}Z" for text in np.datetime_as_string(microseconds)]
    assert [text.decode() for text in list_items(format_timestamps(times))] == expected


def test_model_units_equal_the_signed_logarithm():
    rng = np.random.default_rng(0)
    values = rng.lognormal(0, 8, (500, 3)) * rng.choice([-1, 0, 1, np.nan], (500, 3))
    expected = np.column_stack([signed_log(values[:, :2]), values[:, 2]])
    expected[np.isnan(values[:, 0]), 0] = signed_log(7.0)
    fill_values, log_mask = np.array([7, np.nan, np.nan]), np.array([True, True, False])
    np.testing.assert_allclose(
        convert_to_model_units(values, fill_values, log_mask), expected, 1e-15
    )
