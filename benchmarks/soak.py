"""One worker's memory over a long run: python -m benchmarks.soak [--minutes 4]

The stream drifts and contains outliers, and the metrics are read every second.
"""

import argparse
import itertools
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import confluent_kafka

from benchmarks.brokers import start_broker
from benchmarks.streams import StreamSpec, encode_messages
from benchmarks.tables import print_header, print_row
from tests.support.broker import CLIENTS
from tests.support.process import Process
from tests.support.worker_group import WorkerGroup, get_metric

SPEC = StreamSpec(16, 64, drift=True, outliers=True)
EVENTS_PER_MESSAGE = 500
RATE = 100_000  # events per second
SAMPLE_COUNT = 8  # columns of the table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--client", choices=CLIENTS, default=CLIENTS[0])
    parser.add_argument("--minutes", type=float, default=4)
    options = parser.parse_args()
    values = itertools.cycle(
        encode_messages(SPEC.generate_frame(500_000), "json", EVENTS_PER_MESSAGE)
    )
    with ExitStack() as stack:
        broker = stack.enter_context(start_broker())
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        group = WorkerGroup(
            broker, Process, directory, options.client, 4, checkpoint={}, **SPEC.settings
        )
        worker = stack.enter_context(group.start_worker())
        producer = confluent_kafka.Producer({"bootstrap.servers": broker.address, "log_level": 0})
        start_time, event_counts, peak_sizes = time.monotonic(), [], []
        for sample_index in range(1, SAMPLE_COUNT + 1):
            minute, peak_bytes = options.minutes * sample_index / SAMPLE_COUNT, 0
            while time.monotonic() < start_time + 60 * minute:
                for index in range(RATE // EVENTS_PER_MESSAGE):
                    producer.produce(group.topic, next(values), partition=index % 4)
                producer.flush()
                peak_bytes = max(peak_bytes, get_metric(worker, "process_resident_memory_bytes"))
                time.sleep(1 - (time.monotonic() - start_time) % 1)
            event_counts.append(f"{get_metric(worker, 'streamkm_events_total') / 1e6:.0f}")
            peak_sizes.append(f"{peak_bytes / 1e6:.0f}")
        print_header("Million events", *event_counts)
        print_row("Peak MB since the previous column", *peak_sizes)


if __name__ == "__main__":
    main()
