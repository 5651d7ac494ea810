"""Throughput, latency, state traffic, model age and recovery time of a group of workers.

Worker processes consume a stream with 16 features, k=64 and 500 JSON events per message.
The broker, the producer and the workers share this machine's cores.
"""

import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from signal import SIGKILL
from typing import NamedTuple

import confluent_kafka
import numpy as np

from benchmarks.brokers import start_broker
from benchmarks.streams import StreamSpec, encode_messages
from benchmarks.tables import format_thousands, get_cpu_seconds, print_header, print_row
from tests.support.process import Process, wait_until
from tests.support.worker_group import WorkerGroup, get_metric, is_ready

SPEC = StreamSpec(16, 64)
EVENTS_PER_MESSAGE = 500
DISTINCT_MESSAGE_COUNT = 1000  # sent in a cycle
WARMUP_MESSAGE_COUNT = 2000  # excludes seeding and the first refits from the measurements
MAX_IN_FLIGHT = 200  # messages, divided among the partitions
LIGHT_RATE = 20_000  # events per second, while workers join or recover
TIMEOUT = 300  # seconds; allows for an empty kernel cache
MESSAGE_KEY = struct.Struct("qqd")  # sequence number, partition and send time
SATURATION_SECONDS = 4
SAMPLE_INTERVAL = 0.25  # seconds between samples of the model's age


class GroupCase(NamedTuple):
    """A group, and the seconds at half load, which must cover several summaries a partition."""

    worker_count: int
    partition_count: int
    client: str
    seconds: float


CASES = [
    GroupCase(1, 8, "kafka-python", 8),
    GroupCase(1, 8, "confluent", 8),
    GroupCase(2, 8, "confluent", 8),
    GroupCase(8, 64, "confluent", 30),
]


class LoadGenerator:
    """Produces events in a thread, and records when each message's results arrive.

    Attributes:
        rate: Events per second, or None to send as fast as results arrive.
        sent_count: The number of messages sent.
        timings: The send time and result time of each answered message, by sequence number.
        latest_send_times: For each partition, the send time of the latest answered message.
        send_times: For each partition, the send time of each offset.
    """

    def __init__(self, group):
        self.rate, self.sent_count, self.timings = LIGHT_RATE, 0, {}
        self.latest_send_times = [0.0] * group.partitions
        self.send_times = [[] for _ in range(group.partitions)]
        self._group, self._is_stopping = group, False
        self._in_flight_counts = [0] * group.partitions
        frame = SPEC.generate_frame(DISTINCT_MESSAGE_COUNT * EVENTS_PER_MESSAGE)
        self._values = encode_messages(frame, "json", EVENTS_PER_MESSAGE)
        # Created before any worker starts, because a worker would also try to create it.
        self._results_topic = group.broker.create_topic(
            group.partitions, f"{group.name}.assignments"
        )
        self._future = ThreadPoolExecutor(1).submit(self._run)

    def wait_until(self, condition):
        """Wait for `condition()`. An exception in the generator's thread is raised here."""
        wait_until(lambda: self._future.result() if self._future.done() else condition(), TIMEOUT)

    def close(self):
        self._is_stopping = True
        self._future.result()

    def _run(self):
        settings = {"bootstrap.servers": self._group.broker.address, "log_level": 0}
        producer = confluent_kafka.Producer(settings | {"linger.ms": 0, "enable.idempotence": True})
        low_latency = {"fetch.wait.max.ms": 2, "fetch.queue.backoff.ms": 2}
        with confluent_kafka.Consumer(settings | low_latency | {"group.id": "load"}) as consumer:
            consumer.assign(
                [
                    confluent_kafka.TopicPartition(self._results_topic, partition, 0)
                    for partition in range(self._group.partitions)
                ]
            )
            next_time = time.monotonic()
            while not self._is_stopping:
                while min(self._in_flight_counts) < MAX_IN_FLIGHT / self._group.partitions:
                    now, rate = time.monotonic(), self.rate
                    if now < next_time:
                        break
                    self._send_message(producer, now)
                    # Catch up on at most 10 ms, so that a stall does not cause a burst.
                    interval = EVENTS_PER_MESSAGE / rate if rate else 0
                    next_time = max(next_time, now - 0.01) + interval
                producer.poll(0)
                for message in consumer.consume(1000, 0.002):
                    self._record_result(message)

    def _send_message(self, producer, now):
        partition_count = self._group.partitions
        rotation = ((self.sent_count + step) % partition_count for step in range(partition_count))
        partition = min(rotation, key=self._in_flight_counts.__getitem__)
        key = MESSAGE_KEY.pack(self.sent_count, partition, now)
        value = self._values[self.sent_count % len(self._values)]
        producer.produce(self._group.topic, value, key, partition)
        self._in_flight_counts[partition] += 1
        self.send_times[partition].append(now)
        self.sent_count += 1

    def _record_result(self, message):
        if message.error():
            raise confluent_kafka.KafkaException(message.error())
        sequence, partition, send_time = MESSAGE_KEY.unpack(message.key())
        if sequence not in self.timings:  # results are repeated after a failure
            self.timings[sequence] = send_time, time.monotonic()
            self._in_flight_counts[partition] -= 1
            self.latest_send_times[partition] = send_time


@contextmanager
def start_group(case):
    """Yield a WorkerGroup, its workers and a LoadGenerator at full rate, after the warm-up."""
    with ExitStack() as stack:
        group = WorkerGroup(
            broker=stack.enter_context(start_broker()),
            start=lambda *arguments: stack.enter_context(Process(*arguments)),
            directory=Path(stack.enter_context(tempfile.TemporaryDirectory())),
            client=case.client,
            partitions=case.partition_count,
            checkpoint={},
            **SPEC.settings,
        )
        load = stack.enter_context(closing(LoadGenerator(group)))
        workers = [group.start_worker() for _ in range(case.worker_count)]
        for worker in workers:
            worker.wait_until(
                lambda w=worker: is_ready(w) and get_metric(w, "streamkm_events_total"), TIMEOUT
            )
        load.rate, final_count = None, len(load.timings) + WARMUP_MESSAGE_COUNT
        load.wait_until(lambda: len(load.timings) > final_count)
        yield group, workers, load


def measure_throughput(load):
    """Return the events per second of wall time at the full rate."""
    initial_count, start_time = len(load.timings), time.monotonic()
    time.sleep(SATURATION_SECONDS)
    message_count = len(load.timings) - initial_count
    return message_count * EVENTS_PER_MESSAGE / (time.monotonic() - start_time)


def sample_model_ages(group, load, offset_reader):
    """Return, for each partition, the seconds since its oldest uncounted message was sent.

    A worker commits an offset when it receives a snapshot that has counted the messages before it.
    """
    partitions = [confluent_kafka.TopicPartition(group.topic, p) for p in range(group.partitions)]
    offsets = [max(item.offset, 0) for item in offset_reader.committed(partitions, TIMEOUT)]
    now = time.monotonic()
    return [
        max(now - times[offset], 0) if offset < len(times) else 0
        for offset, times in zip(offsets, load.send_times, strict=True)
    ]


def measure_state(group, load, seconds):
    """Return the bytes per second written to the state topics, and samples of the model's age."""
    settings = {"bootstrap.servers": group.broker.address, "group.id": group.name, "log_level": 0}
    with ExitStack() as stack:
        offset_reader = stack.enter_context(confluent_kafka.Consumer(settings))  # it never joins
        settle_time = time.monotonic()  # the model first counts the messages of the previous load
        wait_until(
            lambda: (
                max(sample_model_ages(group, load, offset_reader)) < time.monotonic() - settle_time
            ),
            TIMEOUT,
            interval=SAMPLE_INTERVAL,
        )
        topics = (f"{group.name}.{suffix}" for suffix in ("model", "summaries", "history"))
        tails = [stack.enter_context(group.broker.open_tail(topic)) for topic in topics]
        for tail in tails:
            tail.wait_until(lambda _, tail=tail: tail.is_at_end).clear()
        start_time, ages = time.monotonic(), []
        while time.monotonic() < start_time + seconds:
            time.sleep(SAMPLE_INTERVAL)
            ages += sample_model_ages(group, load, offset_reader)
            byte_count = sum(len(record.value or b"") for tail in tails for record in tail.poll())
        return byte_count / (time.monotonic() - start_time), ages


def measure_at_rate(group, workers, load, rate, seconds):
    """Return the cells for latency, state traffic, model age and CPU use at `rate`."""

    def wait_for_results(sequences):
        load.wait_until(lambda: all(sequence in load.timings for sequence in sequences))

    def read_cpu_seconds():
        return np.array([get_cpu_seconds(worker.popen.pid) for worker in workers])

    load.rate = rate
    wait_for_results(range(load.sent_count))  # clears the backlog
    first_sequence, initial_cpu_seconds = load.sent_count, read_cpu_seconds()
    state_rate, ages = measure_state(group, load, seconds)
    cpu_seconds = read_cpu_seconds() - initial_cpu_seconds
    sequences = range(first_sequence, load.sent_count)
    wait_for_results(sequences)  # so that the slowest messages are included
    send_times, result_times = np.array([load.timings[sequence] for sequence in sequences]).T
    return (
        "{:.0f} / {:.0f}".format(*np.percentile(1000 * (result_times - send_times), [50, 99])),
        f"{state_rate / 1e6:.2f}",
        f"{np.median(ages):.1f} / {max(ages):.1f}",
        f"{cpu_seconds[workers.index(find_leader(workers))] / cpu_seconds.sum():.0%}",
    )


def find_leader(workers):
    return wait_until(lambda: next((w for w in workers if get_metric(w, "streamkm_leader")), None))


def measure_recovery(workers, load):
    """Kill the leader, and return the seconds until every partition has a new result."""
    load.rate = LIGHT_RATE
    time.sleep(1)
    find_leader(workers).stop(SIGKILL)
    kill_time = time.monotonic()
    load.wait_until(lambda: min(load.latest_send_times) > kill_time)
    return time.monotonic() - kill_time


def main(cases=CASES):
    print_header(
        *("Workers", "Partitions", "Client", "Full load, thousands/s", "Latency ms, median / p99"),
        *(
            "State MB/s",
            "Model age s, median / max",
            "Leader's CPU share",
            "Resident MB",
            "Recovery s",
        ),
    )
    for case in cases:
        with start_group(case) as (group, workers, load):
            rate = measure_throughput(load)
            cells = measure_at_rate(group, workers, load, rate / 2, case.seconds)
            memory_bytes = max(get_metric(w, "process_resident_memory_bytes") for w in workers)
            recovery = f"{measure_recovery(workers, load):.1f}" if len(workers) > 1 else ""
            print_row(
                *case[:3], format_thousands(rate), *cells, f"{memory_bytes / 1e6:.0f}", recovery
            )
