"""Stored models stay loadable: from an older release, and on a broker that keeps little."""

import json

import numpy as np
import pytest

from streamkm.storage import chunks, snapshot
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.history import HistoryIndex
from streamkm.storage.model_lookup import load_sections
from tests.storage.fixtures.record import FIXTURE_DIRECTORY
from tests.support.local_group import LocalGroup
from tests.support.worker_group import make_events, split_into_batches


def test_group_snapshot_of_format_1_loads_and_keeps_learning():
    sections = snapshot.read_snapshot(FIXTURE_DIRECTORY / "v1" / "group_snapshot.skm")
    checkpoint = ModelCheckpoint.from_sections(sections)
    assert (checkpoint.model.event_count, checkpoint.progress.offsets) == (1515, {0: 4})
    assert checkpoint.schema.names == ("x", "y", "plan=free", "plan=paid")
    assert len(checkpoint.model.copy_sample()[0]) > 1000
    assert [record.count for record in checkpoint.progress.incidents.list_incidents()] == [15]
    assert HistoryIndex.from_sections(sections).latest

    features = "features={x: null, y: {weight: 2}, plan: {categories: [free, paid]}}"
    group = LocalGroup(features, workers=0)
    group.start_worker(
        initial={name: part for name, part in sections.items() if name != "progress"}
    )
    group.feed_batches({"x": 0.1, "y": -0.2, "plan": "free"})
    assert [(r["name"], r["outlier"]) for r in group.read_output("assignments")] == [
        ("regulars", False)
    ]


@pytest.mark.parametrize("size", [1, 511, 512, 513, 1024, 5000])
def test_payload_is_assembled_only_from_all_its_chunks(size):
    payload = np.random.default_rng(size).bytes(size)
    messages = list(zip(*chunks.split_payload("name", payload, 1024), strict=True))
    assert max(len(key) + len(value) for key, value in messages) <= 1024
    for lost_index in [None, *range(len(messages))]:
        assembler = chunks.ChunkAssembler()
        payloads = [
            assembler.add_message(*message) for i, message in enumerate(messages) if i != lost_index
        ]
        assert list(filter(None, payloads)) == ([payload] if lost_index is None else [])


def test_history_entries_and_topic_are_bounded():
    group = LocalGroup("checkpoint={history: 3, history_interval: 4s}")
    for batch in split_into_batches(make_events(6000), 300):
        group.feed_batches(batch)
    store, log = group.open_store(), group.kafka.logs["g.history", 0]
    log.compact()
    retained = HistoryIndex.from_sections(store.latest_snapshot.sections).retained
    assert [
        ModelCheckpoint.from_sections(store.history.read_snapshot(s)).model.event_count
        for s in retained
    ] == [5400, 5700, 6000]
    assert len(log.records) <= 3 + 3


def test_large_model_loads_from_broker_with_five_megabyte_retention(own_group):
    names = [f"f{i}" for i in range(80)]
    worker_group = own_group(
        features=names, id_field=None, model={"k": 64}, checkpoint={"interval": "0"}
    )
    rng, worker, event_count = np.random.default_rng(0), worker_group.start_worker(), 0
    centers = rng.normal(size=(64, 80)) * 5

    def produce_rows(count):
        rows = centers[rng.integers(64, size=count)] + rng.normal(size=(count, 80))
        worker_group.produce(
            [json.dumps(part).encode() for part in split_into_batches(rows.round(1).tolist(), 1000)]
        )
        worker_group.wait_until_counted(event_count + count, worker)
        return count

    event_count += produce_rows(5000)
    event_count += produce_rows(5000)
    while worker_group.read("model")[0].offset == 0:  # until the broker has begun to drop messages
        event_count += produce_rows(10)
    assert worker.stop() == 0
    assert len(load_sections(worker_group.config, None)["sample"]) > 2e6
    worker = worker_group.start_worker()
    produce_rows(10)
    assert "lost" not in worker.output
