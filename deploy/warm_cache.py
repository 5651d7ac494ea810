"""Populates numba's cache, so that a worker starts without compiling its kernels."""

import json
import random
import subprocess
import sys
import tempfile

import numpy as np

from streamkm.config.features import LimitsConfig
from streamkm.formats.registry.nodes import NULL_NODE, NodeTable
from streamkm.formats.registry.tree import TreeParser


def compile_worker_kernels(features: str, event_count: int, *settings: str) -> None:
    """Run a worker with `features` and further `settings` on `event_count` synthetic events."""
    rng = random.Random(0)
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        for index in range(event_count):
            # Drift and outliers make the worker compile the kernels of refits and alerts too.
            center = 10 * (rng.randrange(4) + index // 20_000)
            deviation = 1 if index % 500 else 500
            x, y = rng.gauss(center, deviation), rng.gauss(-center, deviation)
            print(
                json.dumps({"id": f"u{index % 5}", "t": 1.7e9 + index, "x": x, "y": y}), file=file
            )
        file.flush()
        command = [sys.executable, "-m", "streamkm", "run", "--input", file.name, "--output", "-"]
        common_settings = f"features={features}", "id_field=id", "model.k=4", "log.level=error"
        command += [f"--set={setting}" for setting in (*common_settings, *settings)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def compile_registry_parser() -> None:
    """Call the parser of Avro and Protobuf messages, which a file run does not use."""
    trees = TreeParser(LimitsConfig()).parse_trees(
        [b""], NodeTable(), root_nodes=np.array([NULL_NODE]), prefix_sizes=np.array([0])
    )
    next(trees)


if __name__ == "__main__":
    compile_worker_kernels("[x, y]", 60_000)
    compile_worker_kernels("{x: {baseline: true}, y: null}", 2000, "time_field=t")
    compile_registry_parser()
