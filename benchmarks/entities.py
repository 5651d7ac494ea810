"""A worker against a Kafka Streams application, with and without entities, on Apache Kafka.

Both write one result for each event, and no other output. With entities, both keep six aggregates
for each customer with a changelog. Only the worker also learns the centers, sweeps, and passes the
events through a repartition topic. Needs Java, Maven and `make build/kafka`.
"""

import json
import resource
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from signal import SIGTERM

import numpy as np
import polars as pl
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from benchmarks import entity_operations
from benchmarks.peers import PARTITIONS
from benchmarks.tables import (
    format_ratio,
    format_thousands,
    get_cpu_seconds,
    print_header,
    print_row,
)
from streamkm.storage.entities.partitioner import compute_partitions
from tests.support.apache_kafka.cluster import KafkaCluster
from tests.support.process import Process
from tests.support.worker_group import WorkerGroup

PEER_DIRECTORY = Path(__file__).with_name("kafka_streams")
PEER_JAR_DIRECTORY = Path(__file__).parents[1] / "build" / "kafka-streams"
JAVA_OPTIONS = (
    "-Xms2g",
    "-Xmx2g",
    "-XX:+UseParallelGC",
    "-XX:+UseCompactObjectHeaders",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
)

ENTITY_COUNT, K = 1_000_000, 8
# The job, the events in a message, and the measured events as a multiple of the entities.
CASES = ("entities", 500, 3), ("entities", 1, 1), ("events", 500, 5), ("events", 1, 2)
CHECKPOINT_SECONDS = 5  # also the peer's commit interval
# For the warm-up's last commit, and for the two sweeps of a partition that has become idle.
WARMUP_PAUSE_SECONDS = {"entities": 11, "events": 1}
RESULT_TIMEOUT = 300  # seconds
EVENT_FEATURES = [f"x{column}" for column in range(8)]  # as in Peer.java
JOB_SETTINGS = {
    "entities": {"features": entity_operations.FEATURES, "time_field": "time"},
    "events": {"features": EVENT_FEATURES},
}


def generate_events(job, customers, first_day, day_count):
    """Return a frame with one event for each of `customers`, in order of time."""
    frame = entity_operations.generate_purchases(customers, first_day, day_count)
    if job == "entities":
        return frame
    noise = np.random.default_rng(first_day).normal(0, 0.5, (len(frame), len(EVENT_FEATURES)))
    values = (generate_centers(job)[customers % K] + noise).round(3)
    return frame.select("customer").hstack(pl.from_numpy(values, EVENT_FEATURES, orient="row"))


def generate_centers(job):
    return np.random.default_rng(0).uniform(0, 6, (K, len(JOB_SETTINGS[job]["features"])))


def encode_messages(frame, events_per_message):
    """Return (partition, key, value) for the events of `frame`.

    Each customer is in the partition that Kafka's default partitioner gives its id. A message with
    several events has no key.
    """
    partitions = compute_partitions(entity_operations.get_ids(frame), PARTITIONS)
    if events_per_message == 1:
        values = frame.write_ndjson().encode().splitlines()
        return list(zip(partitions.tolist(), frame["customer"], values, strict=True))
    chunks = [
        (index, partition, chunk.write_json().encode())
        for partition in range(PARTITIONS)
        for index, chunk in enumerate(
            frame.filter(partitions == partition).iter_slices(events_per_message)
        )
    ]
    return [(partition, None, value) for _, partition, value in sorted(chunks)]


def start_worker(job, broker, topic, directory):
    group = WorkerGroup(
        broker,
        Process,
        directory,
        "kafka-python",
        kafka={"session_timeout": "45s"},
        id_field="customer",
        model={"k": K},
        checkpoint={"interval": f"{CHECKPOINT_SECONDS}s"},
        outputs={"assignments": f"{topic}.out", "alerts": False, "transitions": False},
        **JOB_SETTINGS[job],
    )
    return group.start_worker(f"--set=kafka.topic={topic}")


def start_peer(job, broker, topic, directory):
    return Process(
        PEER_DIRECTORY / "Peer.java",
        broker.address,
        topic,
        directory,
        1000 * CHECKPOINT_SECONDS,
        job,
        json.dumps(generate_centers(job).tolist()),
        command=("java", *JAVA_OPTIONS, "-cp", f"{PEER_JAR_DIRECTORY}/*"),
    )


def measure_rate(start_pipeline, job, broker, warmup, measured):
    """Return the events per CPU second of a pipeline, for phases of (messages, event_count).

    With entities the measurement ends with its exit, so it includes the last changelog writes.
    """
    with ExitStack() as stack:
        topic = broker.create_topic(PARTITIONS)
        output = broker.create_topic(PARTITIONS, f"{topic}.out")
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        process = stack.enter_context(start_pipeline(job, broker, topic, directory))
        settings = {"bootstrap.servers": broker.address, "log_level": 0}
        producer = Producer(settings | {"linger.ms": 100, "queue.buffering.max.messages": 0})
        reader_settings = {"group.id": "results", "fetch.queue.backoff.ms": 10}
        reader = stack.enter_context(Consumer(settings | reader_settings))
        reader.assign([TopicPartition(output, p, OFFSET_BEGINNING) for p in range(PARTITIONS)])

        def run_phase(messages, event_count):
            for partition, key, value in messages:
                producer.produce(topic, value, key, partition)
            producer.flush()
            wait_for_results(reader, process, event_count)

        run_phase(*warmup)
        time.sleep(WARMUP_PAUSE_SECONDS[job])
        start_seconds, exited_seconds = get_cpu_seconds(process.popen.pid), get_exited_cpu_seconds()
        run_phase(*measured)
        end_seconds = get_cpu_seconds(process.popen.pid)
        if job == "entities":
            assert process.stop() in (0, 128 + SIGTERM), process.output
            end_seconds = get_exited_cpu_seconds() - exited_seconds
        return measured[1] / (end_seconds - start_seconds)


def get_exited_cpu_seconds():
    """Return the CPU time of all child processes that have exited."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def wait_for_results(reader, process, expected_count):
    result_count = 0

    def has_all_results():
        nonlocal result_count
        messages = reader.consume(100_000, 0.2)
        result_count += sum(message.value().count(b'"cluster"') for message in messages)
        return result_count >= expected_count

    process.wait_until(has_all_results, RESULT_TIMEOUT)
    assert result_count == expected_count, f"{result_count=}, {expected_count=}"


def generate_phases(job, events_per_message, day_count, entity_count):
    """Return the (messages, event_count) of the warm-up, and of the measured phase.

    The first day creates every entity, and excludes start-up and JIT compilation. Each later day
    has as many events as there are entities, and causes one sweep in the worker.
    """
    rng = np.random.default_rng(0)
    frames = (
        generate_events(job, rng.permutation(entity_count), 0, 1),
        generate_events(
            job, rng.integers(entity_count, size=day_count * entity_count), 1, day_count
        ),
    )
    return [(encode_messages(frame, events_per_message), len(frame)) for frame in frames]


def main(entity_count=ENTITY_COUNT):
    command = ["mvn", "--quiet", "--batch-mode", "dependency:copy-dependencies"]
    command.append(f"-DoutputDirectory={PEER_JAR_DIRECTORY}")
    subprocess.run(command, cwd=PEER_DIRECTORY, check=True)
    print_header("Entities", "Events a message", "streamkm", "Kafka Streams", "Ratio")
    for job, events_per_message, day_count in CASES:
        phases = generate_phases(job, events_per_message, day_count, entity_count)
        with KafkaCluster() as broker:
            rates = [
                measure_rate(start, job, broker, *phases) for start in (start_worker, start_peer)
            ]
        label = f"{entity_count:,}" if job == "entities" else "None"
        print_row(label, events_per_message, *map(format_thousands, rates), format_ratio(*rates))
    print()
    entity_operations.main(entity_count)
