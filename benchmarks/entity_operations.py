"""The CPU time of sweeps, lookups, exports and restores of an entity partition, in memory."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.tables import print_header, print_row
from streamkm.config import load_config
from streamkm.config.model_settings import ModelSettings
from streamkm.entities.membership import SegmentModel
from streamkm.entities.partition import EntityPartition
from streamkm.entities.records import find_record, iterate_records
from streamkm.entities.settings import EntitySettings
from streamkm.features.schema import Schema
from streamkm.features.string_column import StringColumn
from streamkm.kafka.base import MessageBatch
from streamkm.model.model import Model
from streamkm.sinks.entity_export import export_entities
from streamkm.storage.entities.changelog_reader import TableRestorer
from streamkm.storage.entities.changelog_writer import BlockSender, ChangelogWriter
from streamkm.storage.entities.commit import BlockId, EntityCommit
from streamkm.storage.entities.table_info import EntityTableInfo
from streamkm.storage.entities.versions import BlockConverter

START_TIME = 1_700_000_000
K, BATCH_SIZE, LOOKUP_COUNT = 8, 8192, 2000
COMMITS_PER_DAY = 4  # a day has one event for each entity
HISTORY_DAYS = 2, 20  # after which a restore is measured
FEATURES = {  # as in Peer.java
    "recency": {"aggregate": "days_since_last"},
    "tenure": {"aggregate": "days_since_first"},
    "frequency": {"aggregate": "count", "log": True},
    "monetary": {"aggregate": "sum", "path": "amount", "log": True},
    "basket": {"aggregate": "mean", "path": "quantity"},
    "largest": {"aggregate": "max", "path": "amount", "log": True},
}


def generate_purchases(customers, first_day, day_count):
    """Return a frame with one purchase of each of the integers `customers`, in order of time."""
    rng = np.random.default_rng(first_day)
    days = np.linspace(first_day, first_day + day_count, len(customers))
    return pl.DataFrame(
        {
            "customer": pl.select(pl.format("c{}", pl.Series(customers))).to_series(),
            "time": (START_TIME + 86_400 * days).astype(np.int64),
            "amount": rng.lognormal(2 + customers % 5 * 0.7, 0.4).round(2),
            "quantity": 1 + rng.poisson(customers % 3 * 4),
        }
    )


class MemoryChangelog:
    """The `Producer` of one changelog partition. It keeps the messages that it is sent."""

    def __init__(self):
        self.messages = []

    def send(self, topic, keys, values, partition):
        self.messages += zip(keys, values, strict=True)

    def is_full(self):
        return False


class StoredPartition:
    """A partition of `entity_count` entities, and its changelog."""

    def __init__(self, entity_count):
        settings = [f"features={json.dumps(FEATURES)}", "id_field=customer", "time_field=time"]
        config = load_config(None, settings)
        self.schema, self.entity_count, self.day_count = Schema.from_config(config), entity_count, 0
        self.settings = EntitySettings.from_schema(self.schema, config.entities, has_times=True)
        self.partition = EntityPartition(self.settings, tracks_changes=True)
        self.changelog, self.commit = MemoryChangelog(), EntityCommit(0, 0)
        sender = BlockSender(
            self.changelog,
            topic="changelog",
            partition=0,
            first_block_id=BlockId(0, 0, 0),
            max_message_bytes=config.kafka.max_message_bytes,
        )
        self.writer = ChangelogWriter(self.partition, self.commit, sender, now=0)

    def add_day(self):
        """Aggregate and commit a day of events. The first day creates every entity."""
        rng = np.random.default_rng(self.day_count)
        customers = rng.choice(self.entity_count, self.entity_count, replace=self.day_count > 0)
        frame = generate_purchases(customers, self.day_count, 1).with_columns(one=1.0)
        for commit_frame in frame.iter_slices(-(-len(frame) // COMMITS_PER_DAY)):
            for batch in commit_frame.iter_slices(BATCH_SIZE):
                self.partition.add_events(
                    get_ids(batch),
                    batch["time"].to_numpy(),
                    np.column_stack([batch[each.get("path", "one")] for each in FEATURES.values()]),
                    message_indices=np.arange(len(batch)),
                    wall_time=time.time(),
                    stops_for_sweep=False,
                )
            self.writer.write_changes(now=0, timeout=0)
        self.commit.changelog, self.day_count = self.writer.build_index(0), self.day_count + 1
        live_ids = set(self.commit.iterate_block_ids())  # the others get tombstones
        messages = self.changelog.messages
        messages[:] = [message for message in messages if BlockId.parse_key(message[0]) in live_ids]

    def restore_table(self):
        table = EntityPartition(self.settings).table
        keys, values = map(list, zip(*self.changelog.messages, strict=True))
        messages = MessageBatch(0, [0] * len(keys), keys, values, [0] * len(keys))
        converter = BlockConverter(EntityTableInfo(0, self.schema.to_bytes(), ()))
        TableRestorer(self.commit, table, converter).apply_messages(messages)
        assert len(table) == self.entity_count

    def sweep_table(self, model):
        """Run both passes of a sweep."""
        self.partition.schedule_final_sweeps()
        while self.partition.is_sweeping:
            self.partition.sweep_slice(model)

    def fit_model(self):
        sample = self.partition.build_seed_summary().sample
        model = Model(ModelSettings(names=tuple(FEATURES), k=K))
        model.seed_centers(sample)
        return SegmentModel(model.copy_scorer(), "model", {})

    def look_up_entities(self):
        for customer in np.random.default_rng(0).integers(self.entity_count, size=LOOKUP_COUNT):
            assert find_record(self.partition, b"c%d" % customer, self.schema, {})

    def export_table(self, suffix):
        with tempfile.TemporaryDirectory() as directory:
            chunks = iterate_records(self.partition, self.schema, {}, None)
            export_entities(Path(directory, f"entities{suffix}"), self.schema, chunks)


def get_ids(frame):
    return StringColumn.from_arrow(frame["customer"].to_arrow().cast("string"))


def measure_cpu_seconds(function, *arguments):
    start_time = time.process_time()
    function(*arguments)
    return time.process_time() - start_time


def measure_operations(entity_count):
    """Return the CPU seconds of each operation, by its description."""
    stored, seconds = StoredPartition(entity_count), {}
    for day_count in HISTORY_DAYS:
        while stored.day_count < day_count:
            stored.add_day()
        row_ratio = stored.commit.changelog.row_count / entity_count
        label = f"Restore after {day_count} events an entity ({row_ratio:.1f} stored rows each)"
        seconds[label] = measure_cpu_seconds(stored.restore_table)
    model = stored.fit_model()
    stored.sweep_table(model)  # the first assignment of every entity
    stored.add_day()
    seconds["Sweep, both passes"] = measure_cpu_seconds(stored.sweep_table, model)
    seconds[f"{LOOKUP_COUNT:,} lookups"] = measure_cpu_seconds(stored.look_up_entities)
    for suffix in ".parquet", ".jsonl", ".csv":
        seconds[f"Export to `{suffix}`"] = measure_cpu_seconds(stored.export_table, suffix)
    return seconds


def main(entity_count=1_000_000):
    measure_operations(BATCH_SIZE * 5)  # loads the compiled functions
    entity_counts = entity_count // 4, entity_count
    small, large = map(measure_operations, entity_counts)
    print_header("CPU seconds", *(f"{count:,} entities" for count in entity_counts))
    for label, *seconds in zip(large, small.values(), large.values(), strict=True):
        print_row(label, *(f"{value:.2f}" for value in seconds))
