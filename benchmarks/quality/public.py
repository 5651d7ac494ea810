"""streamkm on the public files. A table is a list of rows, of which the first is the header."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.quality.datasets import BATCH_SIZE, SEED_COUNT, load_labeled_rows
from streamkm import StreamKMeans
from tests.support.streams import process_in_batches

CUSTOMERS = {
    "online_shoppers": ",",
    "cc_general": ",",
    "bank_marketing_semicolon": ";",
    "online_retail_rfm": ",",
}
CUSTOMER_BATCH_SIZES = (100, 1000, 8192, 65_536)
INSECTS_CHANGE = 14_028


def fit_centers(rows, k, seed):
    """Return the centers after one pass over `rows`."""
    model = StreamKMeans(k, half_life=None, scale="none", random_state=seed)
    process_in_batches(model, rows, BATCH_SIZE)
    return model.cluster_centers_


def score_rows(rows, seed):
    """Return each row's score from before the model learned it."""
    return process_in_batches(StreamKMeans(random_state=seed), rows, BATCH_SIZE).score


def _measure_library_outlier_rates(path, separator):
    frame = pd.read_csv(path, sep=separator).drop(columns="CustomerID", errors="ignore")
    frame = frame.select_dtypes("number").dropna(axis=1, how="all")
    rows = frame.to_numpy(float)
    return [
        max(
            process_in_batches(StreamKMeans(random_state=s), rows, batch).outlier.mean()
            for s in range(SEED_COUNT)
        )
        for batch in CUSTOMER_BATCH_SIZES
    ]


def run_command(*arguments):
    """Run `streamkm` with `arguments`, and return its standard output."""
    command = [sys.executable, "-m", "streamkm", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def _measure_command_outlier_rate(path):
    with tempfile.TemporaryDirectory() as directory:
        config, output = Path(directory, "config.yaml"), Path(directory, "results.jsonl")
        config.write_bytes(run_command("init", path))
        quiet = ["--set=http.port=0", "--set=log.level=error"]
        run_command("run", "-c", config, "--input", path, "--output", output, *quiet)
        return pd.read_json(output, lines=True)["outlier"].mean()


def measure_customers(data_directory):
    """Yield the table of outlier rates on the customer files."""
    library = [f"Library, batches of {batch:,}" for batch in CUSTOMER_BATCH_SIZES]
    yield ["File", *library, "`streamkm init`, then `run`"]
    for name, separator in CUSTOMERS.items():
        path = data_directory / f"cust_{name}.csv.gz"
        shares = (
            *_measure_library_outlier_rates(path, separator),
            _measure_command_outlier_rate(path),
        )
        yield [name, *(f"{share:.2%}" for share in shares)]


def measure_insects(data_directory):
    """Yield the table of drift notices on the Insects stream."""
    rows, _ = load_labeled_rows(data_directory, "drift_insects_gradual")
    yield ["Seed", "Drift notices before the change", "Delay of the next", "Notices after that"]
    for seed in range(SEED_COUNT):
        notices = process_in_batches(StreamKMeans(random_state=seed), rows, BATCH_SIZE).notices
        delays = np.array([n.position for n in notices if n.kind == "drift"]) - INSECTS_CHANGE
        later = delays[delays >= 0]
        yield [
            seed,
            (delays < 0).sum(),
            f"{later[0]:,}" if len(later) else "missed",
            len(later[1:]),
        ]
