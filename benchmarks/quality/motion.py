"""Agreement with the true clusters on streams whose clusters move, against river's `KMeans`."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from river.cluster import KMeans

from benchmarks.quality.datasets import load_labeled_rows
from benchmarks.quality.public import run_command
from streamkm import StreamKMeans
from tests.support.motion import GENERATED_STREAMS, compute_windowed_ari
from tests.support.streams import process_in_batches

PUBLIC_STREAMS = ("2cdt", "moving_squares")
BATCH_SIZES = (100, 65_536)
RIVER_STEP_SIZES = (0.05, 0.3)


def _iterate_streams(data_directory):
    for name in PUBLIC_STREAMS:
        yield name, *load_labeled_rows(data_directory, f"drift_{name}")
    for name, make_stream in GENERATED_STREAMS.items():
        yield name, *make_stream(np.random.default_rng(0))


def _label_with_river(rows, k, step_size):
    """Return river's predictions before learning, on rows scaled to suit its random centers."""
    model, labels = KMeans(k, halflife=step_size, mu=0, sigma=0.1, seed=0), []
    head = rows[:500]
    for row in ((rows - head.mean(axis=0)) / head.std(axis=0).mean()).tolist():
        labels.append(model.learn_predict_one(dict(enumerate(row))))
    return np.array(labels)


def _label_with_command(rows, k):
    with tempfile.TemporaryDirectory() as directory:
        events, output = Path(directory, "events.csv"), Path(directory, "results.jsonl")
        frame = pd.DataFrame(rows).add_prefix("x")
        frame.to_csv(events, index=False)
        settings = [f"features=[{','.join(frame)}]", f"model.k={k}", "model.scale=none"]
        settings += ["http.port=0", "log.level=error"]
        run_command("run", "--input", events, "--output", output, *(f"--set={s}" for s in settings))
        return pd.read_json(output, lines=True)["cluster"].to_numpy()


def measure_tracking(data_directory):
    """Yield the table of the mean ARI of each stream, and the number of its drift notices."""
    library = [f"Library, batches of {batch_size:,}" for batch_size in BATCH_SIZES]
    yield ["Stream", *library, "`streamkm run`", "river KMeans", "Drift notices"]
    for name, rows, labels in _iterate_streams(data_directory):
        k = len(np.unique(labels))
        results = [
            process_in_batches(StreamKMeans(k, scale="none", random_state=0), rows, batch_size)
            for batch_size in BATCH_SIZES
        ]
        predictions = [*(result.cluster for result in results), _label_with_command(rows, k)]
        scores = [compute_windowed_ari(labels, predicted) for predicted in predictions]
        river_score = max(
            compute_windowed_ari(labels, _label_with_river(rows, k, step_size))
            for step_size in RIVER_STEP_SIZES
        )
        notice_count = max(sum(n.kind == "drift" for n in result.notices) for result in results)
        yield [name, *(f"{score:.3f}" for score in [*scores, river_score]), notice_count]
