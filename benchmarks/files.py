"""`streamkm run --input` against pyarrow's reader with scikit-learn.

Each runs in its own process after one warm-up run, so that start-up time is excluded.
"""

import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.peers import run_pyarrow_sklearn
from benchmarks.streams import DEFAULT, DRIFT, LARGE, OUTLIERS, write_file
from benchmarks.tables import (
    format_ratio,
    format_thousands,
    measure_interleaved,
    print_header,
    print_row,
)
lazy from streamkm.cli.app import build_app

ROW_COUNT = 1_000_000
CASES = [
    *((format, DEFAULT, ROW_COUNT) for format in ("csv", "tsv.gz", "jsonl", "parquet")),
    ("csv", OUTLIERS, ROW_COUNT),
    *((format, DRIFT, ROW_COUNT) for format in ("csv", "parquet")),
    *((format, LARGE, ROW_COUNT // 4) for format in ("csv", "parquet")),
]


def run_streamkm(path, output, spec):
    config, model = path.with_name("config.yaml"), path.with_name("model")
    config.write_text(json.dumps(spec.settings | {"log": {"level": "error"}}))
    model.unlink(missing_ok=True)
    arguments = "run", "-c", config, "--input", path, "--output", output, "--model", model
    build_app()(list(map(str, arguments)), standalone_mode=False)


def run_peer(path, output, spec):
    run_pyarrow_sklearn(path, output, spec.names, spec.k)


def measure_rate(run, path, spec, row_count):
    output, start_time = path.with_name("results.jsonl"), time.process_time()
    run(path, output, spec)
    elapsed = time.process_time() - start_time
    with output.open("rb") as file:
        line_count = sum(block.count(b"\n") for block in iter(partial(file.read, 1 << 22), b""))
    assert line_count == row_count, f"{line_count} results for {row_count} rows"
    output.unlink()
    return row_count / elapsed


def main(cases=CASES):
    print_header("Format", "Rows", "Stream", "streamkm", "pyarrow + scikit-learn", "Ratio")
    create_pool = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with (
        create_pool() as streamkm_pool,
        create_pool() as peer_pool,
        tempfile.TemporaryDirectory() as directory,
    ):

        def measure_case(format, spec, row_count, **options):
            write_file(spec.generate_frame(row_count), path := Path(directory, f"events.{format}"))
            measurements = [
                lambda: streamkm_pool.submit(
                    measure_rate, run_streamkm, path, spec, row_count
                ).result(),
                lambda: peer_pool.submit(measure_rate, run_peer, path, spec, row_count).result(),
            ]
            return measure_interleaved(measurements, **options)

        for format in dict.fromkeys(case[0] for case in cases):
            measure_case(format, DRIFT, 200_000, round_count=1)
        for format, spec, row_count in cases:
            rates = measure_case(format, spec, row_count)
            print_row(
                format, f"{row_count:,}", spec, *map(format_thousands, rates), format_ratio(*rates)
            )
