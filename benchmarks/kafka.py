"""Workers and their peers on Kafka. Each is a process with its own topics."""

import itertools
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from confluent_kafka import Consumer, Producer, TopicPartition

from benchmarks.brokers import start_broker
from benchmarks.peers import ENVELOPED_JSON, JSON_WITH_SQL, PARTITIONS
from benchmarks.streams import DEFAULT, DELETION_PREFIX, DRIFT, LARGE, encode_messages
from benchmarks.tables import (
    format_ratio,
    format_thousands,
    get_cpu_seconds,
    measure_interleaved,
    print_header,
    print_row,
)
from tests.support.broker import CLIENTS
from tests.support.process import Process, wait_until
from tests.support.registry import MockRegistry
from tests.support.worker_group import WorkerGroup

BURST_BYTES = 4_000_000 * PARTITIONS  # the embedded broker retains 5 MiB per partition
ROUND_CPU_SECONDS = 0.4
SLOW_BURST_EVENTS = 10_000  # for a peer that runs Python code for each event
SKLEARN, KAFKA_PYTHON_SKLEARN = "confluent_sklearn", "kafka_python_sklearn"
RIVER, QUIX = "kafka_python_river", "quix_river"
QUIX_PYTHON = os.environ.get("QUIX_PYTHON")  # Quix pins an older confluent-kafka
RIVER_PEERS = {RIVER: "kafka-python + river"} | (
    {QUIX: "Quix Streams + river"} if QUIX_PYTHON else {}
)

# The format, the events in a message and the stream.
CASES = [
    ("json", 500, DEFAULT),
    ("json", 500, DRIFT),
    ("json", 100, LARGE),
    (JSON_WITH_SQL, 500, DEFAULT),
    (ENVELOPED_JSON, 500, DEFAULT),
    ("arrow", 500, DEFAULT),
    *(
        (format, 1, DEFAULT)
        for format in ("json", ENVELOPED_JSON, "json-schema", "avro", "protobuf")
    ),
]
RIVER_CASES = [("json", 500, DEFAULT), ("json", 1, DEFAULT)]


class BurstProducer:
    """Sends bursts of messages to a process, and waits for all results after each burst."""

    def __init__(self, broker, topic, process, values, events_per_message, max_events, stack):
        self.topic, self.process, self.events_per_message = topic, process, events_per_message
        self.values, self.sent_count, self.expected_count = itertools.cycle(values), 0, 0
        self.burst_size = min(
            BURST_BYTES // (max(map(len, values)) + 16), max_events // events_per_message
        )
        settings = {"bootstrap.servers": broker.address, "log_level": 0}
        self.producer = Producer(settings | {"linger.ms": 500, "queue.buffering.max.messages": 0})
        self.offset_reader = stack.enter_context(Consumer(settings | {"group.id": "offset-reader"}))
        self.outputs = [TopicPartition(f"{topic}.out", p) for p in range(PARTITIONS)]

    def send_burst(self, count):
        for index, value in enumerate(itertools.islice(self.values, count)):
            self.producer.produce(self.topic, value, partition=index * PARTITIONS // count)
            self.expected_count += not value.startswith(DELETION_PREFIX)
        self.producer.flush()
        self.sent_count += count
        wait_until(self._has_all_results, 120, lambda: self.process.output, interval=0.01)

    def _has_all_results(self):
        assert self.process.is_running, self.process.output
        return (
            sum(self.offset_reader.get_watermark_offsets(p)[1] for p in self.outputs)
            >= self.expected_count
        )

    def measure_rate(self):
        """Return the events per CPU second of one round."""
        pid = self.process.popen.pid
        start_time, initial_count = get_cpu_seconds(pid), self.sent_count
        while (elapsed := get_cpu_seconds(pid) - start_time) < ROUND_CPU_SECONDS:
            self.send_burst(self.burst_size)
        return (self.sent_count - initial_count) * self.events_per_message / elapsed


def build_settings(format, spec, registry):
    """Return the settings with which a worker reads `format`."""
    if format == ENVELOPED_JSON:
        return spec.envelope_settings
    if format == JSON_WITH_SQL:
        features = {name: {} for name in spec.names} | {"total": {"expression": "f0 * f1"}}
        return spec.settings | {"features": features}
    registry_settings = {} if format in ("json", "arrow") else {"registry": {"url": registry.url}}
    return spec.settings | {"input": {"format": format} | registry_settings}


def start_pipeline(name, format, events_per_message, spec, broker, registry, stack):
    """Start the peer `name`, or a worker with the client `name`. Return its topic and process."""
    topic = broker.create_topic(PARTITIONS)
    output = broker.create_topic(PARTITIONS, f"{topic}.out")
    if name in CLIENTS:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = build_settings(format, spec, registry)
        settings |= {"checkpoint": {}, "outputs": {"assignments": output}}
        group = WorkerGroup(broker, Process, directory, name, **settings)
        return topic, stack.enter_context(group.start_worker(f"--set=kafka.topic={topic}"))
    python = QUIX_PYTHON if name == QUIX else sys.executable
    arguments = name, format, broker.address, topic, spec.feature_count, spec.k, events_per_message
    peer = Process(*arguments, command=(python, "-m", "benchmarks.peers"))
    return topic, stack.enter_context(peer)


def measure_rates(format, events_per_message, spec, names):
    with ExitStack() as stack:
        broker, registry = stack.enter_context(start_broker()), stack.enter_context(MockRegistry())
        started = [
            start_pipeline(name, format, events_per_message, spec, broker, registry, stack)
            for name in names
        ]
        count = 50_000 if events_per_message == 1 else 8_000_000 // max(spec.feature_count, 16)
        values = encode_messages(spec.generate_frame(count), format, events_per_message, registry)
        producers = []
        for name, (topic, process) in zip(names, started, strict=True):
            is_slow = name in RIVER_PEERS or (name, events_per_message) == (KAFKA_PYTHON_SKLEARN, 1)
            max_events = SLOW_BURST_EVENTS if is_slow else count
            producers.append(
                BurstProducer(broker, topic, process, values, events_per_message, max_events, stack)
            )
        for producer in producers:  # warm-up: excludes start-up, the group join and seeding
            producer.send_burst(producer.burst_size)
            producer.send_burst(producer.burst_size)
        return measure_interleaved([producer.measure_rate for producer in producers])


def main(cases=CASES):
    """Print the rates in thousands of events a CPU second, and each client's ratios."""
    print_header(
        *("Stream", "Events a message", "Confluent peer", "kafka-python peer"),
        *("Confluent client", "× confluent peer"),
        *("Default client", "× confluent peer", "× kafka-python peer"),
    )
    river_rows = []
    for case in cases:
        format, events_per_message, spec = case
        river_peers = RIVER_PEERS if case in RIVER_CASES else {}
        names = ["confluent", "kafka-python", SKLEARN, KAFKA_PYTHON_SKLEARN, *river_peers]
        confluent, default, peer, slow_peer, *river_rates = measure_rates(*case, names)
        print_row(
            format if spec == DEFAULT else f"{format}, {spec}",
            events_per_message,
            *map(format_thousands, (peer, slow_peer, confluent)),
            format_ratio(confluent, peer),
            format_thousands(default),
            *(format_ratio(default, rate) for rate in (peer, slow_peer)),
        )
        river_rows += [
            (title, events_per_message, format_thousands(rate), format_ratio(default, rate))
            for title, rate in zip(river_peers.values(), river_rates, strict=True)
        ]
    if river_rows:
        print()
        print_header("Peer, on JSON", "Events a message", "Its rate", "Default client × that")
        for row in river_rows:
            print_row(*row)
