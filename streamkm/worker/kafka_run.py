"""Assembles a Kafka worker and runs it. `file_run` does the same for a file."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from streamkm.config import Config
from streamkm.errors import ConfigError, TransportError
from streamkm.features.changes import compute_digest
from streamkm.features.schema import Schema
from streamkm.model import drift
from streamkm.server.server import serve_http
from streamkm.server.status import Status
from streamkm.storage import snapshot
from streamkm.storage.checkpoint import ModelCheckpoint, extract_portable_sections
from streamkm.storage.snapshot import Sections
from streamkm.timing import Backoff, Clock
from streamkm.worker.loop import Worker
from streamkm.worker.signals import StopSignal
from streamkm.worker.tuning import tune_process
lazy from streamkm.formats.decoder import make_decoder
lazy from streamkm.kafka import create_cluster
lazy from streamkm.sinks.kafka import TopicSink
lazy from streamkm.sources.kafka import TopicSource
lazy from streamkm.storage.kafka_store import KafkaSnapshotStore
lazy from streamkm.storage.topics import ensure_group_topics
lazy from streamkm.worker.entities.loop import EntityWorker
lazy from streamkm.worker.group_features import GroupFeatures

log = logging.getLogger(__name__)

_STOP_POLL_INTERVAL = 0.05  # seconds between checks for a signal during a backoff


def run_kafka(config: Config, model: Path | None, stop: StopSignal) -> None:
    """Run a worker on the input topic until `stop` is set, reconnecting after failures.

    Args:
        config: The worker's configuration.
        model: A model file that a group without a model starts from.
        stop: Returns True once a signal has asked the worker to stop.
    """
    stored = snapshot.read_snapshot(model) if model else {}
    schema, clock = choose_schema(config, stored), Clock()
    status = Status(config.kafka.group, [feature.name for feature in schema.features])
    with serve_http(config, status):
        backoff, features = Backoff(clock), GroupFeatures(config, schema)
        while not stop():
            status.record_heartbeat()
            if backoff.is_waiting:
                clock.sleep(_STOP_POLL_INTERVAL)
                continue
            with ExitStack() as stack:
                try:
                    worker = _create_worker(config, features, stored, status, stack)
                except TransportError as error:
                    status.not_ready_reason = str(error)
                    status.transport_error_count += 1
                    backoff.record_failure(error)
                    continue
                stack.callback(worker.coordinator.dispatcher.close)
                tune_process()
                # The import overlaps with joining the consumer group.
                threading.Thread(target=drift.preload_detector, name="preload").start()
                try:
                    worker.run(stop)
                except ConfigError:
                    if not features.adopt_features():
                        raise
    log.info("Stopped after %s.", format_counts(status))


def _create_worker(
    config: Config, features: GroupFeatures, stored: Sections, status: Status, stack: ExitStack
) -> Worker:
    """Connect to the cluster and create the group's topics. `stack` closes the clients."""
    schema = features.schema
    clock, decoder = Clock(), make_decoder(schema, config.input, config.limits, config.kafka.topic)
    transport = stack.enter_context(closing(create_cluster(config.kafka)))
    ensure_group_topics(config, schema, transport)
    producer = stack.enter_context(closing(transport.create_producer()))
    features.publish_features(transport, producer)
    sink = TopicSink(config, decoder, producer, has_aggregates=schema.has_aggregates)
    store = stack.enter_context(closing(KafkaSnapshotStore(config, transport, producer, clock)))
    store.features_digest = compute_digest(schema)
    source = stack.enter_context(closing(TopicSource(config, decoder, transport, status, clock)))
    worker_class: Callable[..., Worker] = Worker
    if schema.has_aggregates:
        worker_class = partial(
            EntityWorker, transport=transport, producer=producer, stack=stack, seed=stored
        )
    return worker_class(
        config,
        schema,
        source=source,
        sink=sink,
        store=store,
        status=status,
        clock=clock,
        initial_sections=extract_portable_sections(stored, include_sample=True),
    )


def choose_schema(config: Config, stored: Sections) -> Schema:
    """Return the configured features, or the stored model's if `config` names none."""
    if stored and not config.features:
        return ModelCheckpoint.from_sections(stored).schema
    return Schema.from_config(config)


def format_counts(status: Status) -> str:
    """Return a run's totals as text, such as "9 events, 1 outlier and 0 rejects"."""
    counts = {
        "event": status.event_count,
        "outlier": status.outlier_count,
        "reject": status.reject_counts.total(),
    }
    return "{}, {} and {}".format(*(f"{n:,} {word}{'s' * (n != 1)}" for word, n in counts.items()))
