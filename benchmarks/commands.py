"""Wall-clock times of start-up, the analysis commands and the HTTP API."""

import http.client
import json
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.brokers import start_broker
from benchmarks.streams import DEFAULT, encode_messages, write_file
from benchmarks.tables import (
    format_thousands,
    get_cpu_seconds,
    measure_interleaved,
    print_header,
    print_row,
)
from tests.support.broker import CLIENTS
from tests.support.http import HttpClient
from tests.support.process import COMMAND, Process
from tests.support.worker_group import WorkerGroup, is_ready

ROW_COUNT = 100_000
ANALYSIS_COMMANDS = [
    "init events.csv",
    "run -c config.yaml --input events.csv --output results.jsonl",
    "run -c config.yaml --input events.csv --output auto.jsonl --set model.k=auto",
    "backtest events.csv -c config.yaml",
    "predict events.csv --model model --output labels.jsonl",
    "inspect --model model",
    "report --model model --output report.html",
    "suggest-k events.csv -c config.yaml",
]


def time_command(command, directory=None):
    start_time = time.perf_counter()
    subprocess.run([*COMMAND, *command.split()], cwd=directory, capture_output=True, check=True)
    return time.perf_counter() - start_time


@contextmanager
def create_workspace():
    """Yield a directory with events.csv, config.yaml and a model trained on them."""
    with tempfile.TemporaryDirectory() as name:
        write_file(DEFAULT.generate_frame(ROW_COUNT), Path(name, "events.csv"))
        Path(name, "config.yaml").write_text(json.dumps(DEFAULT.settings))
        time_command(f"{ANALYSIS_COMMANDS[1]} --model model", name)
        yield Path(name)


@contextmanager
def start_ready_worker(directory, client):
    """Yield the worker of a new group once it is ready, and its start-up time in seconds."""
    with start_broker() as broker:
        group = WorkerGroup(broker, Process, directory, client, checkpoint={}, **DEFAULT.settings)
        start_time = time.perf_counter()
        with group.start_worker("--model", directory / "model") as worker:
            worker.wait_until(lambda: is_ready(worker))
            yield worker, time.perf_counter() - start_time


def benchmark_startup():
    def time_until_ready(client):
        with start_ready_worker(directory, client) as (_, elapsed):
            return elapsed

    print_header("From the launch of", "Until", "Seconds")
    print_row(
        "`streamkm --help`",
        "its exit",
        f"{measure_interleaved([partial(time_command, '--help')], 9)[0]:.2f}",
    )
    with create_workspace() as directory:
        durations = measure_interleaved([partial(time_until_ready, client) for client in CLIENTS])
    for client, elapsed in zip(CLIENTS, durations, strict=True):
        print_row(f"`streamkm run`, {client}", "ready, with the group's join", f"{elapsed:.2f}")


def benchmark_analysis():
    print_header(f"On {ROW_COUNT:,} rows, start-up included", "Seconds")
    with create_workspace() as directory:
        durations = measure_interleaved(
            [partial(time_command, command, directory) for command in ANALYSIS_COMMANDS]
        )
    for command, elapsed in zip(ANALYSIS_COMMANDS, durations, strict=True):
        print_row(f"`streamkm {command}`", f"{elapsed:.1f}")


def benchmark_api():
    def time_request(body):
        start_time = time.perf_counter()
        connection.request("POST", "/api/assign", body)
        response = connection.getresponse()
        response.read()
        return time.perf_counter() - start_time if response.status == 200 else None

    print_header("Events in a post", "Median ms", "p99 ms", "Thousands of events a CPU second")
    with ExitStack() as stack:
        worker, _ = stack.enter_context(
            start_ready_worker(stack.enter_context(create_workspace()), CLIENTS[0])
        )
        connection = stack.enter_context(
            closing(http.client.HTTPConnection(*HttpClient.for_worker(worker).address))
        )
        for size in (1, 100, 1000):
            (body,) = encode_messages(DEFAULT.generate_frame(size), "json", size)
            worker.wait_until(partial(time_request, body))
            start_cpu = get_cpu_seconds(worker.popen.pid)
            latencies = sorted(1000 * time_request(body) for _ in range(1000))
            rate = size * len(latencies) / (get_cpu_seconds(worker.popen.pid) - start_cpu)
            print_row(
                f"{size:,}",
                f"{latencies[500]:.2f}",
                f"{latencies[990]:.2f}",
                format_thousands(rate),
            )
