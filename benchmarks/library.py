"""The library compared with scikit-learn, river and FAISS, in events per CPU second on one core."""

import itertools
import os
import sys
import time
from functools import partial
from statistics import geometric_mean

import faiss
import numpy as np
from river import cluster
from sklearn.cluster import MiniBatchKMeans
from threadpoolctl import threadpool_limits

from benchmarks.tables import (
    format_ratio,
    format_thousands,
    measure_interleaved,
    print_header,
    print_row,
)
from streamkm import RiverKMeans, StreamKMeans

SHAPES = [(3, 5), (10, 12), (24, 100), (50, 10), (300, 40), (384, 4), (128, 256)]
BATCH_SIZES = (64, 1024, 8192)
ROW_COUNT = 1 << 17
ROUND_SECONDS = 0.15


def generate_rows(d, k, dtype=np.float64, row_count=ROW_COUNT, seed=1):
    """Return rows (row_count, d) from `k` Gaussian clusters with unit variance."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(k, d)) * (3 if d > 4 else 4 * k ** (1 / d))
    rows = centers[rng.integers(k, size=row_count)] + rng.normal(size=(row_count, d))
    return rows.astype(dtype)


def measure_rate(call, batches, size, duration=ROUND_SECONDS, clock=time.process_time):
    """Return the events per second of `call` on batches of `size` from the iterator `batches`."""
    start_time, count = clock(), 0
    while (elapsed := clock() - start_time) < duration:
        for batch in itertools.islice(batches, 1 + 512 // size):
            call(batch)
            count += size
    return count / elapsed


def measure_stream(call, batches):
    """Return the events per CPU second of one pass of `call` over `batches`."""
    start_time = time.process_time()
    for batch in batches:
        call(batch)
    return sum(map(len, batches)) / (time.process_time() - start_time)


def split_batches(rows, size):
    return np.split(rows, len(rows) // size)


def create_streamkm(k, **params):
    return StreamKMeans(k, **{"scale": "none", "random_state": 0, **params})


def create_sklearn(k):
    return MiniBatchKMeans(k, n_init=1, random_state=0)


def create_event_loop(model):
    """Return a function that predicts and learns events one at a time with a river model."""

    def process_events(events):
        for event in events:
            model.predict_one(event)
            model.learn_one(event)

    return process_events


def convert_to_events(rows):
    return [dict(enumerate(values)) for values in rows.tolist()]


def measure_river(rows, k):
    call, events = create_event_loop(cluster.KMeans(k, seed=0)), convert_to_events(rows[:200])
    call(events[:1])
    start_time = time.process_time()
    count = 0
    while time.process_time() - start_time < ROUND_SECONDS:
        call([events[count % 200]] * (size := 1 + 4000 // (k * rows.shape[1])))
        count += size
    return count / (time.process_time() - start_time)


def benchmark_process():
    """Time models that have seen ROW_COUNT events, with refits, drift and sampling enabled."""
    print_header(
        "Features",
        "k",
        f"`process`, thousands/s at {BATCH_SIZES[-1]:,}",
        *(f"× scikit-learn at {size:,}" for size in BATCH_SIZES),
        f"The same without segments, at {BATCH_SIZES[-1]:,}",
    )
    all_ratios = []
    for d, k in SHAPES:
        rows = generate_rows(d, k, np.float32)
        noise = np.random.default_rng(0).standard_normal(rows.shape, np.float32)
        rates = measure_steady_rates(rows, k, BATCH_SIZES)
        rates += measure_steady_rates(noise, k, BATCH_SIZES[-1:])
        all_ratios.append([rate / peer_rate for rate, peer_rate in rates])
        print_row(d, k, format_thousands(rates[-2][0]), *(format_ratio(*pair) for pair in rates))
    means = (f"{geometric_mean(column):.1f}×" for column in zip(*all_ratios, strict=True))
    print_row("Geometric mean", "", "", *means)


def measure_steady_rates(rows, k, batch_sizes):
    """Return the rates of `process` and of scikit-learn for each batch size, after one pass."""
    calls = create_streamkm(k).process, create_sklearn(k).partial_fit
    for call in calls:
        measure_stream(call, split_batches(rows, 2048))
    return [
        measure_interleaved(
            [
                partial(measure_rate, call, itertools.cycle(split_batches(rows, size)), size)
                for call in calls
            ]
        )
        for size in batch_sizes
    ]


def benchmark_hard_streams():
    """Time whole streams from the first event, including seeding and every refit."""
    print_header(
        "Stream (16 features, k=32, batches of 1,024)",
        "Events",
        "`process`, thousands/s",
        "× scikit-learn",
    )
    rng, row_count = np.random.default_rng(0), 8 * ROW_COUNT
    steady = generate_rows(16, 32, row_count=row_count)
    scattered = steady + 100 * rng.normal(size=steady.shape) * (rng.random((row_count, 1)) < 0.05)
    sliding = steady + np.linspace(0, 20, row_count)[:, None] * (np.arange(16) == 0)
    unclustered = rng.normal(size=steady.shape)
    replaced = np.vstack([generate_rows(16, 32, seed=seed) for seed in range(8)])
    for name, rows in (
        ("Steady", steady[:20_480]),
        ("Steady", steady[:ROW_COUNT]),
        ("Steady", steady),
        ("No segments at all", unclustered),
        ("5% far outliers", scattered),
        ("Every center moves 20 deviations", sliding),
        ("Every segment is replaced, 7 times", replaced),
    ):
        batches = split_batches(rows, 1024)
        streamkm_rate, peer_rate = measure_interleaved(
            [
                lambda batches=batches: measure_stream(create_streamkm(32).process, batches),
                lambda batches=batches: measure_stream(create_sklearn(32).partial_fit, batches),
            ]
        )
        print_row(
            name,
            f"{len(rows):,}",
            format_thousands(streamkm_rate),
            format_ratio(streamkm_rate, peer_rate),
        )


def benchmark_settings():
    """Time whole streams with settings other than the default, and one with missing values."""
    rows = generate_rows(64, 32, row_count=4 * ROW_COUNT)
    with_gaps = np.where(np.random.default_rng(0).random(rows.shape) < 0.002, np.nan, rows)
    cases = {
        "Default": (rows, {}),
        "Cosine": (rows, {"metric": "cosine"}),
        "Mahalanobis": (rows, {"metric": "mahalanobis"}),
        "`pca=16`": (rows, {"pca": 16}),
        "Automatic k": (rows, {"n_clusters": "auto"}),
        "0.2% missing": (with_gaps, {}),
    }

    def measure_case(rows, params):
        model = StreamKMeans(**{"n_clusters": 32, "random_state": 0, **params})
        return measure_stream(model.process, split_batches(rows, 1024))

    rates = measure_interleaved([partial(measure_case, *case) for case in cases.values()])
    print_header("64 features, k=32", *cases)
    print_row("`process`, thousands/s", *map(format_thousands, rates))


def measure_wall_clock(model, threads, call, rows):
    model.set_params(n_threads=threads).process(rows)
    return measure_rate(
        call, itertools.repeat(rows), len(rows), 2 * ROUND_SECONDS, time.perf_counter
    )


def benchmark_other_methods():
    print_header(
        "Features",
        "k",
        "`predict` × FAISS, 64 rows",
        "`predict` × FAISS, 8,192 rows",
        "`RiverKMeans` × river",
        "`assign`, 2 threads × 1",
        "`process`, 2 threads × 1",
    )
    for d, k in SHAPES:
        rows = generate_rows(d, k, np.float32)
        model, index = create_streamkm(k), faiss.IndexFlatL2(d)
        measure_stream(model.process, split_batches(rows, 2048))
        index.add(model.cluster_centers_.astype(np.float32))
        cells = []
        for size in (64, 8192):
            calls = (model.predict, partial(index.search, k=1))
            measurements = [
                partial(measure_rate, call, itertools.cycle(split_batches(rows, size)), size)
                for call in calls
            ]
            cells.append(format_ratio(*measure_interleaved(measurements)))
        call = create_event_loop(RiverKMeans(k, scale="none", seed=0))
        events = convert_to_events(rows[:8192])
        call(events)
        groups = itertools.cycle([events[start : start + 512] for start in range(0, 8192, 512)])
        measurements = [partial(measure_rate, call, groups, 512), partial(measure_river, rows, k)]
        cells.append(format_ratio(*measure_interleaved(measurements)))

        for call in (model.assign, model.process):
            measurements = [
                partial(measure_wall_clock, model, threads, call, rows) for threads in (2, 1)
            ]
            cells.append(format_ratio(*measure_interleaved(measurements)))
        print_row(d, k, *cells)


TABLES = (benchmark_process, benchmark_hard_streams, benchmark_settings, benchmark_other_methods)


def main(tables=TABLES):
    with threadpool_limits(1):
        faiss.omp_set_num_threads(1)
        for dtype in (np.float64, np.float32):  # compile before timing
            measure_stream(
                create_streamkm(4).process, split_batches(generate_rows(2, 4, dtype), 2048)
            )
        for table in tables:
            table()
            print()


if __name__ == "__main__":
    if "OPENBLAS_CORETYPE" in os.environ:
        print("OPENBLAS_CORETYPE is set, so BLAS may not run its best kernel.\n", file=sys.stderr)
    main([globals()[f"benchmark_{name}"] for name in sys.argv[1:]] or TABLES)
