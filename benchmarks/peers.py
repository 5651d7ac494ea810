"""Hand-written equivalents of a worker: decode, scale, learn, and write the same fields.

They keep no state, check no input and send no alerts. The imports are lazy, so that a peer
can run in its own environment: python -m benchmarks.peers NAME FORMAT ADDRESS TOPIC D K N
"""

import io
import math
import sys
from collections import deque
from itertools import chain, compress, count, islice, repeat
from operator import attrgetter, itemgetter

import msgspec
import numpy as np
lazy import fastavro
lazy import polars as pl
lazy import pyarrow as pa
lazy import sklearn
lazy from confluent_kafka import Consumer, Message, Producer
lazy from google.protobuf import message_factory
lazy from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
lazy from kafka import KafkaConsumer, KafkaProducer
lazy from pyarrow import csv, json, parquet
lazy from quixstreams import Application, message_context
lazy from quixstreams.models.topics import TopicAdmin, TopicConfig
lazy from river.cluster import KMeans
lazy from river.preprocessing import StandardScaler as RiverScaler
lazy from sklearn.cluster import MiniBatchKMeans
lazy from sklearn.preprocessing import StandardScaler
lazy from threadpoolctl import threadpool_limits

lazy from streamkm.worker.tuning import tune_process

BATCH_SIZE, PARTITIONS = 8192, 4
ENVELOPED_JSON, JSON_WITH_SQL = "enveloped json", "json + expression"

encode_json = msgspec.json.Encoder().encode
decode_json = msgspec.json.Decoder().decode  # untyped, because river takes dictionaries


class Result(msgspec.Struct, gc=False):
    """The fields of a worker's result."""

    id: int
    cluster: int
    generation: int
    distance: float
    score: float
    outlier: bool
    partition: int
    offset: int
    row: int


class SklearnLearner:
    def __init__(self, k):
        sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
        threadpool_limits(1)  # more threads cost more CPU for each event
        tune_process()  # the settings of malloc and the garbage collector that a worker has
        self.scaler, self.mean_distance = StandardScaler(copy=False), None
        self.model = MiniBatchKMeans(k, n_init=1, compute_labels=False, random_state=0)

    def process(self, rows):
        """Learn from `rows` (n, d), and return their clusters, distances, scores and flags."""
        rows = self.scaler.partial_fit(rows).transform(rows)
        cluster = self.model.partial_fit(rows).predict(rows)
        rows -= self.model.cluster_centers_[cluster]
        distance = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        self.mean_distance = 0.9 * (self.mean_distance or distance.mean()) + 0.1 * distance.mean()
        score = distance / self.mean_distance
        return cluster, distance, score, score > 3

    def process_table(self, table, names):
        """Process an Arrow table, and return the first six result fields as columns."""
        rows = np.empty((len(table), len(names)), np.float32)
        for index, name in enumerate(names):
            rows[:, index] = table[name].to_numpy()
        cluster, distance, score, outlier = self.process(rows)
        return {
            "id": table["id"],
            "cluster": cluster,
            "generation": np.zeros_like(cluster),
            "distance": distance,
            "score": score,
            "outlier": outlier,
        }


class ExpressionLearner(SklearnLearner):
    """Adds the feature that a worker computes with an SQL expression."""

    def process(self, rows):
        return super().process(np.column_stack([rows, rows[:, 0] * rows[:, 1]]))


class RiverLearner:
    def __init__(self, k):
        self.scaler, self.mean_distance = RiverScaler(), 1.0
        self.model = KMeans(k, halflife=0.01, seed=0)

    def process(self, event, partition, offset, row):
        event_id = event.pop("id")
        self.scaler.learn_one(event)
        x = self.scaler.transform_one(event)
        cluster = self.model.learn_predict_one(x)
        distance = math.dist(x.values(), itemgetter(*x)(self.model.centers[cluster]))
        self.mean_distance += 0.001 * (distance - self.mean_distance)
        score = distance / self.mean_distance
        return Result(event_id, cluster, 0, distance, score, score > 3, partition, offset, row)

    def process_message(self, value, partition, offset):
        if isinstance(value, dict):
            return self.process(value, partition, offset, 0)
        return [self.process(event, partition, offset, row) for row, event in enumerate(value)]


def build_avro_schema(names):
    fields = [{"name": "id", "type": "long"}] + [{"name": n, "type": "double"} for n in names]
    return {"type": "record", "name": "Event", "fields": fields}


def build_proto_file(names):
    file = FileDescriptorProto(name="event.proto", syntax="proto3")
    event = file.message_type.add(name="Event")
    event.field.add(name="id", number=1, type=FieldDescriptorProto.TYPE_INT64)
    for number, name in enumerate(names, 2):
        event.field.add(name=name, number=number, type=FieldDescriptorProto.TYPE_DOUBLE)
    return file


def build_proto_class(names):
    return message_factory.GetMessages([build_proto_file(names)])["Event"]


def _create_decoder(format, names, is_batched):
    """Return a function that decodes a message, and the getter factory for its events' fields.

    The schema is known in advance, so JSON is decoded to typed structs.
    """
    if format == "avro":
        read, schema = fastavro.schemaless_reader, fastavro.parse_schema(build_avro_schema(names))
        return lambda value: read(io.BytesIO(value[5:]), schema), itemgetter
    if format == "protobuf":
        parse = build_proto_class(names).FromString
        return lambda value: parse(value[6:]), attrgetter
    fields = [("id", int), *((name, float) for name in names)]
    event = msgspec.defstruct("Event", fields, gc=False)
    if format == ENVELOPED_JSON:
        return _create_envelope_decoder(event, is_batched), attrgetter
    decode = msgspec.json.Decoder(list[event] if is_batched else event).decode
    return (lambda value: decode(value[5:])) if format == "json-schema" else decode, attrgetter


def _create_envelope_decoder(event_class, is_batched):
    """Return a function from a message to the events that the filter keeps, or to None."""
    fields = [("op", str), ("after", event_class | None)]
    payload_class = msgspec.defstruct("Payload", fields, gc=False)
    envelope_class = msgspec.defstruct("Envelope", [("payload", payload_class)], gc=False)
    decode = msgspec.json.Decoder(list[envelope_class] if is_batched else envelope_class).decode
    if is_batched:
        return lambda value: [e.payload.after for e in decode(value) if e.payload.op != "d"]
    return lambda value: payload.after if (payload := decode(value).payload).op != "d" else None


def _process_objects(learner, values, partitions, offsets, names, getter):
    """Return the encoded results of each of the decoded `values`."""
    is_batched = isinstance(values[0], list)
    events = list(chain.from_iterable(values)) if is_batched else values
    cells = chain.from_iterable(map(getter(*names), events))
    rows = np.fromiter(cells, np.float32, len(events) * len(names)).reshape(len(events), -1)
    clusters, distances, scores, outliers = (iter(c.tolist()) for c in learner.process(rows))
    columns = map(getter("id"), events), clusters, repeat(0), distances, scores, outliers
    if not is_batched:
        return map(encode_json, map(Result, *columns, partitions, offsets, repeat(0)))
    outputs = []
    for value, partition, offset in zip(values, partitions, offsets, strict=True):
        results = map(Result, *columns, repeat(partition), repeat(offset), count())
        outputs.append(encode_json(list(islice(results, len(value)))))
    return outputs


def _process_tables(learner, values, positions, names):
    tables = [pa.ipc.open_stream(value).read_all() for value in values]
    columns = learner.process_table(pa.concat_tables(tables).combine_chunks(), names)
    sizes = list(map(len, tables))
    partition, offset = np.repeat(positions, sizes, axis=0).T
    row = np.concatenate(list(map(np.arange, sizes)))
    results = pa.table(columns | {"partition": partition, "offset": offset, "row": row})
    for stop, size in zip(np.cumsum(sizes), sizes, strict=False):
        with pa.ipc.new_stream(sink := io.BytesIO(), results.schema) as writer:
            writer.write_table(results.slice(stop - size, size))
        yield sink.getvalue()


def _create_processor(format, names, k, events_per_message, getters):
    """Return a function from messages to the values and the keys of their results.

    `getters` read a message's value, key, partition and offset.
    """
    learner_class = (
        ExpressionLearner if format in (ENVELOPED_JSON, JSON_WITH_SQL) else SklearnLearner
    )
    learner, (get_value, get_key, get_partition, get_offset) = learner_class(k), getters
    decode, getter = _create_decoder(format, names, events_per_message > 1)

    def process_messages(messages):
        values = map(get_value, messages)
        values = list(values if format == "arrow" else map(decode, values))
        if format == ENVELOPED_JSON:
            messages, values = list(compress(messages, values)), list(filter(None, values))
        partitions, offsets = map(get_partition, messages), map(get_offset, messages)
        if format == "arrow":
            positions = list(zip(partitions, offsets, strict=True))
            results = _process_tables(learner, values, positions, names)
        else:
            results = values and _process_objects(
                learner, values, partitions, offsets, names, getter
            )
        return results, map(get_key, messages)

    return process_messages


def run_confluent_sklearn(format, address, topic, names, k, events_per_message):
    settings = {"bootstrap.servers": address, "log_level": 0}
    consumer_settings = {
        "group.id": topic,
        "auto.offset.reset": "earliest",
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": 50,
    }
    producer_settings = {
        "enable.idempotence": True,
        "linger.ms": 20,
        "delivery.report.only.error": True,
        "queue.buffering.max.messages": 0,
    }
    consumer, producer = (
        Consumer(settings | consumer_settings),
        Producer(settings | producer_settings),
    )
    consumer.subscribe([topic])
    getters = Message.value, Message.key, Message.partition, Message.offset
    process_messages = _create_processor(format, names, k, events_per_message, getters)
    while True:
        if messages := consumer.consume(BATCH_SIZE // events_per_message, 0.05):
            deque(map(producer.produce, repeat(f"{topic}.out"), *process_messages(messages)), 0)
        producer.poll(0)


def _create_kafka_python_clients(address, topic):
    settings = {"bootstrap_servers": address, "api_version": (2, 1), "metrics_enabled": False}
    consumer_settings = {
        "auto_offset_reset": "earliest",
        "check_crcs": False,
        "fetch_max_wait_ms": 50,
    }
    sizes = {"max_partition_fetch_bytes": 1 << 22, "receive_message_max_bytes": 1 << 26}
    consumer = KafkaConsumer(topic, group_id=topic, **settings, **consumer_settings, **sizes)
    return consumer, KafkaProducer(linger_ms=20, batch_size=1 << 18, **settings)


def run_kafka_python_sklearn(format, address, topic, names, k, events_per_message):
    consumer, producer = _create_kafka_python_clients(address, topic)
    getters = map(attrgetter, ("value", "key", "partition", "offset"))
    process_messages = _create_processor(format, names, k, events_per_message, getters)
    while True:
        batches = consumer.poll(50, BATCH_SIZE // events_per_message).values()
        if messages := list(chain.from_iterable(batches)):
            deque(map(producer.send, repeat(f"{topic}.out"), *process_messages(messages)), 0)


def run_kafka_python_river(format, address, topic, names, k, events_per_message):
    consumer, producer = _create_kafka_python_clients(address, topic)
    learner, output = RiverLearner(k), f"{topic}.out"
    for message in consumer:
        result = learner.process_message(
            decode_json(message.value), message.partition, message.offset
        )
        producer.send(output, encode_json(result), message.key)


def run_quix_river(format, address, topic, names, k, events_per_message):
    # Quix describes each topic's configuration, which the embedded broker does not support.
    TopicAdmin.inspect_topics = lambda _, topic_names, **__: dict.fromkeys(
        topic_names, TopicConfig(PARTITIONS, 1)
    )
    app = Application(
        address,
        consumer_group=topic,
        auto_offset_reset="earliest",
        auto_create_topics=False,
        loglevel="ERROR",
        consumer_extra_config={"fetch.queue.backoff.ms": 10},
    )
    learner = RiverLearner(k)

    def process_value(value):
        context = message_context()
        return encode_json(
            learner.process_message(decode_json(value), context.partition, context.offset)
        )

    source = app.topic(topic, value_deserializer="bytes")
    sink = app.topic(f"{topic}.out", value_serializer="bytes")
    app.dataframe(source).apply(process_value).to_topic(sink)
    app.run()


def run_pyarrow_sklearn(path, output, names, k):
    """Process a file. Polars writes the results, as the fastest available JSON Lines writer."""
    if path.suffix == ".parquet":
        tables = parquet.ParquetFile(path).iter_batches(BATCH_SIZE, use_threads=False)
    elif path.suffix == ".jsonl":
        tables = json.open_json(path, json.ReadOptions(use_threads=False, block_size=1 << 22))
    else:
        tables = csv.open_csv(
            path,
            csv.ReadOptions(use_threads=False, block_size=1 << 22),
            csv.ParseOptions(delimiter="\t" if ".tsv" in path.name else ","),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.float32())),
        )
    learner, row_count = SklearnLearner(k), 0
    with open(output, "wb") as file:
        for table in tables:
            results = pl.DataFrame(learner.process_table(table, names))
            offset = pl.int_range(row_count, row_count := row_count + len(table))
            results.with_columns(partition=0, offset=offset, row=0).write_ndjson(file)


if __name__ == "__main__":
    name, format, address, topic, *numbers = sys.argv[1:]
    feature_count, k, events_per_message = map(int, numbers)
    globals()[f"run_{name}"](
        format, address, topic, [f"f{i}" for i in range(feature_count)], k, events_per_message
    )
