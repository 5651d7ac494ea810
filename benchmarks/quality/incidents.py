"""Incidents on the Numenta Anomaly Benchmark and on services, through `init` and a file run."""

import csv
import gzip
import itertools
import json
import math
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.quality.service import generate_service
from streamkm.analysis.inference.infer import infer_config_text
from streamkm.analysis.inference.sample import read_file_events
from streamkm.config import Config, load_config
from streamkm.sinks.file import FilePaths
from streamkm.worker.file_run import run_file

BENIGN_LABELS = ("normal", "nightly_job")
SAMPLE_ROWS = 500
FALSE_POSITIVE_WEIGHT = 0.11  # of the benchmark's standard profile
PLAIN_SETTINGS = "features=[rps, latency_ms, errors, cpu]", "id_field=host", "time_field=time"


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)


def read_csv(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        return list(csv.reader(file))


def collect_notices(rows, sample_row_count=None, settings=()):
    """Run the CSV `rows`, with `init --mode metrics` on the first ones unless that is None."""
    with tempfile.TemporaryDirectory() as name:
        directory, config_path = Path(name), None
        if sample_row_count is not None:
            write_csv(sample_path := directory / "sample.csv", rows[: 1 + sample_row_count])
            source = read_file_events(str(sample_path), Config())
            config_path = directory / "metrics.yaml"
            config_path.write_text(infer_config_text(source, "sample", Config(), mode="metrics"))
        write_csv(directory / "input.csv", rows)
        paths = FilePaths(
            input=str(directory / "input.csv"),
            output=str(directory / "results.jsonl"),
            alerts=str(directory / "alerts.jsonl"),
        )
        config = load_config(config_path, ["outliers.alerts_per_second=0", *settings])
        run_file(config, paths, None, lambda: False)
        return list(map(json.loads, (directory / "alerts.jsonl").read_text().splitlines()))


def select_opened(notices):
    return [each for each in notices if each["kind"] == "incident" and each["state"] == "opened"]


def compute_sigmoid(position):
    return -1.0 if position > 3 else 2 / (1 + math.exp(5 * position)) - 1


def score_series(detections, window_numbers, unscored_count):
    """Return the raw score, the scored windows, those detected, and the false detections."""
    windows = [
        np.flatnonzero(window_numbers == number)[[0, -1]]
        for number in range(1, window_numbers.max() + 1)
    ]
    detections = [index for index in detections if index >= unscored_count]
    total, window_count, detected_count = 0.0, 0, 0
    for start, end in (window for window in windows if window[1] >= unscored_count):
        first = min((index for index in detections if start <= index <= end), default=None)
        window_count, detected_count = window_count + 1, detected_count + (first is not None)
        if first is None:
            total -= 1
        else:
            total += compute_sigmoid(-(end - first + 1) / (end - start + 1)) / compute_sigmoid(-1)
    false_detections = [index for index in detections if not window_numbers[index]]
    for index in false_detections:
        distances = [(index - end) / (end - start) for start, end in windows if end < index]
        total += FALSE_POSITIVE_WEIGHT * (compute_sigmoid(distances[-1]) if distances else -1)
    return total, window_count, detected_count, len(false_detections)


def measure_nab(data_directory):
    """Return a row for the series that the constants were chosen on, the others, and all."""
    scores = []
    series_rows = read_csv(data_directory / "metrics_nab.csv.gz")[1:]
    for _, group in itertools.groupby(series_rows, key=lambda row: row[0]):
        rows = list(group)
        unscored_count = min(750, int(0.15 * len(rows)))
        events = [["timestamp", "value"], *(row[1:3] for row in rows)]
        detections = [
            each["offset"] for each in select_opened(collect_notices(events, unscored_count))
        ]
        window_numbers = np.array([int(row[3]) for row in rows])
        scores.append(score_series(detections, window_numbers, unscored_count))
    table = []
    for name, subset in (("Tuning", scores[::2]), ("Held out", scores[1::2]), ("All", scores)):
        total, window_count, detected_count, false_count = np.sum(subset, axis=0)
        table.append(
            {
                "Series": f"{name} ({len(subset)})",
                "Score": f"{50 * (total + window_count) / window_count:.1f}",
                "Windows detected": f"{detected_count:.0f} of {window_count:.0f}",
                "False incidents": f"{false_count:.0f}",
            }
        )
    return to_table(table)


def measure_service(name, rows, *, is_plain=False, seed=0):
    """Return a table row for four weeks of per-minute `rows`, whose last column is the label."""
    settings = [f"model.seed={seed}", *(PLAIN_SETTINGS if is_plain else ())]
    events, labels = [row[:-1] for row in rows], [row[-1] for row in rows[1:]]
    notices = collect_notices(events, None if is_plain else SAMPLE_ROWS, settings)
    host_count = len({row[1] for row in rows[1:]})
    offsets = [each["offset"] for each in select_opened(notices)]
    delays = {
        labels[offset]: offset // host_count - labels.index(labels[offset]) // host_count
        for offset in reversed(offsets)
        if labels[offset] not in BENIGN_LABELS
    }
    late_offsets = [offset for offset in offsets if offset >= len(labels) / 4]
    return {
        "Service": name,
        "Faults opened": f"{len(delays)} of {len(set(labels) - set(BENIGN_LABELS))}",
        "Longest delay": f"{max(delays.values(), default=0)} min",
        "False after a week": sum(labels[offset] in BENIGN_LABELS for offset in late_offsets),
        "All incidents": len(offsets),
        "Drift notices": sum(each["kind"] == "drift" for each in notices),
    }


def measure_services(data_directory):
    """Return a row for each seed of metrics_service, and for each generated service."""
    rows = read_csv(data_directory / "metrics_service.csv.gz")
    table = [measure_service(f"metrics_service, seed {seed}", rows, seed=seed) for seed in range(3)]
    for seed in range(3):
        name = f"metrics_service, plain features, seed {seed}"
        table.append(measure_service(name, rows, is_plain=True, seed=seed))
    for seed in range(10, 13):  # the constants were chosen on seeds 0 to 5
        table.append(measure_service(f"Generated, seed {seed}", generate_service(seed).to_rows()))
    return to_table(table)


def to_table(rows):
    """Return a header, followed by the values of each dictionary in `rows`."""
    return [list(rows[0]), *(list(row.values()) for row in rows)]
