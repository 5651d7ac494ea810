"""The CPU time that an open page costs a worker with 1M entities: `python -m benchmarks.page`.

The worker reads a pipe. Events trickle in, so that its model and the page change at each refresh.
"""

import itertools
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support.http import HttpClient
from tests.support.process import Process

ENTITY_COUNT, FEATURE_COUNT = 1_000_000, 6
MEASURED_SECONDS, POLL_INTERVAL = 20, 2.0  # the interval is that of assets/app.js
TRICKLE_EVENT_COUNT = 200  # before each poll
# What each view requests at a refresh. The page loads members only once, so this overestimates.
VIEW_PATHS = {
    "No page": [],
    "Overview": ["/page.json", "/page/flows"],
    "Segment": ["/page.json", "/page/flows", "/page/segments/0/trend", "/page/segments/0/members"],
    "Entity": ["/page.json", "/page/entity?id=7"],
}


def encode_events(ids, rng):
    """Return one CSV line for each of `ids` (n,), with values around one of 40 centers."""
    centers = np.random.default_rng(0).integers(10, 1000, (40, FEATURE_COUNT))
    values = centers[ids % len(centers)] + rng.integers(10, size=(len(ids), FEATURE_COUNT))
    rows = np.column_stack([ids, values]).tolist()
    return "".join(",".join(map(str, row)) + "\n" for row in rows).encode()


def read_cpu_seconds(pid):
    """Return the CPU time of all threads of the process `pid`, on Linux."""
    paths = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def measure_core_share(worker, client, paths, rng):
    """Return the worker's share of a core while `paths` are polled."""
    start_time, start_cpu = time.monotonic(), read_cpu_seconds(worker.popen.pid)
    while time.monotonic() - start_time < MEASURED_SECONDS:
        ids = rng.integers(ENTITY_COUNT, size=TRICKLE_EVENT_COUNT)
        worker.popen.stdin.write(encode_events(ids, rng))
        worker.popen.stdin.flush()
        for path in paths:
            assert client.get(path).status == 200, path
        time.sleep(POLL_INTERVAL)
    return (read_cpu_seconds(worker.popen.pid) - start_cpu) / (time.monotonic() - start_time)


def measure_views(k, directory):
    """Return the worker's share of a core with each view open, for a model of `k` clusters."""
    names, rng = [f"x{index}" for index in range(FEATURE_COUNT)], np.random.default_rng(1)
    config = {
        "id_field": "id",
        "features": {name: {"aggregate": "mean", "log": True} for name in names},
        "model": {"k": k},
        "http": {"port": 0},
    }
    (directory / "config.yaml").write_text(json.dumps(config))
    arguments = "run", "-c", "config.yaml", "--input", "-", "--output", "/dev/null"
    with Process(*arguments, stdin=subprocess.PIPE, cwd=directory) as worker:
        worker.popen.stdin.write(",".join(["id", *names]).encode() + b"\n")
        for ids in np.array_split(np.arange(ENTITY_COUNT), 100):
            worker.popen.stdin.write(encode_events(ids, rng))
        worker.popen.stdin.flush()
        client = HttpClient.for_worker(worker)
        worker.wait_until(
            lambda: client.get(f"/api/entities/{ENTITY_COUNT - 1}").status == 200, 600
        )
        for path in itertools.chain(*VIEW_PATHS.values()):  # loads the compiled code
            client.get(path)
        measure_core_share(worker, client, [], rng)  # the last sweep finishes meanwhile
        return {
            view: measure_core_share(worker, client, paths, rng)
            for view, paths in VIEW_PATHS.items()
        }


def main():
    """Print the worker's share of a core with each view open."""
    for k in (5, 40):
        with tempfile.TemporaryDirectory() as directory:
            shares = measure_views(k, Path(directory))
        print(f"k={k}:", ", ".join(f"{view} {share:.1%}" for view, share in shares.items()))


if __name__ == "__main__":
    main()
