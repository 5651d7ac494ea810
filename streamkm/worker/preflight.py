"""The checks of `streamkm check`, in the order of a worker's startup."""

from collections.abc import Iterator
from pathlib import Path

from streamkm.config import Config
from streamkm.errors import StreamKMError, TransportError
from streamkm.features.batch import Batch
from streamkm.features.missing import find_absent_features, find_blank_fields
from streamkm.features.schema import Schema
from streamkm.formats.decoder import Decoder, make_decoder
from streamkm.kafka import create_cluster
from streamkm.kafka.cluster import Cluster
from streamkm.kafka.recent_messages import read_recent_messages
from streamkm.sources.kafka import decode_messages
from streamkm.storage.file_store import FileSnapshotStore
from streamkm.storage.model_lookup import open_store
from streamkm.storage.snapshot import read_snapshot
from streamkm.storage.topics import get_group_topics, get_model_topic
from streamkm.worker.change_preview import CheckResult, preview_changes
from streamkm.worker.kafka_run import choose_schema

_SAMPLED_MESSAGE_COUNT = 1000  # enough to reveal an absent feature, and quick to read
_MAX_REPORTED_REJECTS = 3


def run_checks(config: Config) -> Iterator[CheckResult]:
    """Check the configuration, connection, topics, recent messages and stored model.

    Nothing is written, and no group is joined. An error that prevents further checks is yielded
    as the last result.
    """
    kafka = config.kafka
    try:
        schema = Schema.from_config(config)
        decoder = make_decoder(schema, config.input, config.limits, kafka.topic)
        feature_count = len(schema.features)
        yield "ok", f"Configuration: {feature_count} features, read as {config.input.format}."
        with create_cluster(kafka) as cluster:
            metadata = cluster.fetch_metadata(kafka.topic)
            brokers = f"{metadata.broker_count} broker(s)"
            if cluster.is_embedded:
                brokers = "the embedded broker"
            yield "ok", f"Connection: {brokers} at {','.join(kafka.servers)}, with {kafka.client}."
            if kafka.sasl and not kafka.tls:
                yield "note", "kafka.tls is off, so SASL authentication is sent unencrypted."
            if not metadata.partition_count:
                yield "FAIL", f"{kafka.topic} does not exist. Create it, or change kafka.topic."
                return
            yield "ok", f"Input: {kafka.topic} has {metadata.partition_count} partition(s)."
            yield from _check_topics(config, cluster, schema)
            yield from _check_messages(config, cluster, schema, decoder)
            if cluster.fetch_partition_count(get_model_topic(config).name):
                yield from _check_model(config, schema)
    except StreamKMError as error:
        yield "FAIL", str(error)


def run_file_checks(config: Config, model_path: Path) -> Iterator[CheckResult]:
    """Check the configuration against the model file `model_path`, which is not changed."""
    try:
        sections = read_snapshot(model_path)
        schema = choose_schema(config, sections)
        yield "ok", f"Configuration: {len(schema.features)} features."
        yield from preview_changes(
            sections,
            config,
            schema,
            recovery_hint=FileSnapshotStore.recovery_hint,
            has_event_time=schema.time_field is not None,
        )
    except StreamKMError as error:
        yield "FAIL", str(error)


def _check_topics(config: Config, cluster: Cluster, schema: Schema) -> Iterator[CheckResult]:
    valid_names, missing_names = list[str](), list[str]()
    for topic in get_group_topics(config, schema, 1):
        try:
            cluster.check_topic(topic)
            exists = cluster.fetch_partition_count(topic.name) > 0
            (valid_names if exists else missing_names).append(topic.name)
        except TransportError as error:
            yield "FAIL", str(error)
    if valid_names:
        yield "ok", f"Topics: {', '.join(valid_names)}."
    if missing_names:
        yield "note", f"The first worker will try to create {', '.join(missing_names)}."


def _check_messages(
    config: Config, cluster: Cluster, schema: Schema, decoder: Decoder
) -> Iterator[CheckResult]:
    topic, batches, rejects = config.kafka.topic, list[Batch](), list[str]()
    for messages in read_recent_messages(
        cluster, topic, _SAMPLED_MESSAGE_COUNT, include_headers=decoder.needs_headers
    ):
        for batch in decode_messages(decoder, messages, config.batch.max_events):
            batches.append(batch)
            for reject in batch.rejects:
                offset = messages.offsets[reject.message_index]
                rejects.append(f"{topic}/{messages.partition}@{offset}: {reject.detail}")
    event_count = sum(map(len, batches))
    filtered_count = sum(batch.filtered_counts.total() for batch in batches)
    if not (event_count or rejects or filtered_count):
        yield "note", f"{topic} has no events yet, so the features could not be checked."
        return
    summary = f"Messages: the latest hold {event_count:,} events and {len(rejects):,} rejects."
    yield "FAIL" if len(rejects) > event_count else "ok", summary
    if filtered_count:
        yield "note", f"The configuration filters out {filtered_count:,} more events."
    for description in rejects[:_MAX_REPORTED_REJECTS]:
        yield "note", description
    for name in find_absent_features(schema, batches):
        yield "FAIL", f'No event has the feature "{name}". Check its spelling, or set its `path`.'
    for setting, path in find_blank_fields(schema, batches).items():
        yield "FAIL", f'No event has a value for "{path}". Check {setting}.'


def _check_model(config: Config, schema: Schema) -> Iterator[CheckResult]:
    with open_store(config) as store:
        if "model" in (sections := store.load_sections()):
            yield from preview_changes(
                sections, config, schema, recovery_hint=store.recovery_hint, has_event_time=True
            )
