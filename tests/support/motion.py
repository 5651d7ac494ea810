"""Synthetic streams whose segments move, for tests and benchmarks. Each has a spread of 1."""

from functools import partial

import numpy as np
from sklearn.metrics import adjusted_rand_score

from tests.support.streams import make_blobs, make_centers

ARI_WINDOW = 500


def compute_windowed_ari(labels, predicted):
    """Return the mean adjusted Rand index of the windows of `ARI_WINDOW` rows after the first."""
    starts = range(ARI_WINDOW, len(labels), ARI_WINDOW)
    windows = [slice(start, start + ARI_WINDOW) for start in starts]
    return float(np.mean([adjusted_rand_score(labels[w], predicted[w]) for w in windows]))


def make_translating_rows(rng, k, d, speed, *, n=20_000, start=0, stop=None, gap=6):
    """Return rows (n, d) and labels (n,) of k segments that move together in a straight line.

    They move by `speed` for each event, from the row `start` to the row `stop`.
    """
    rows, labels = make_blobs(rng, make_centers(rng, k, d, gap), n)
    direction = rng.normal(size=d)
    distances = speed * (np.clip(np.arange(n), start, stop) - start)
    return rows + np.outer(distances, direction / np.linalg.norm(direction)), labels


def make_rotating_rows(rng, k, d, speed, *, n=20_000, gap=6):
    """Return rows (n, d) and labels (n,) of k segments that follow each other on a circle."""
    rows, labels = make_blobs(rng, np.zeros((k, d)), n)
    radius = gap / (2 * np.sin(np.pi / k))
    angles = 2 * np.pi * labels / k + speed * np.arange(n) / radius
    rows[:, :2] += radius * np.column_stack([np.cos(angles), np.sin(angles)])
    return rows, labels


def make_orbiting_rows(rng, k, d, speed, *, n=20_000, gap=6):
    """Return rows (n, d) and labels (n,). Segment 0 circles the others, which are stationary."""
    centers = make_centers(rng, k, d, gap)
    radius = np.linalg.norm(centers[:, :2], axis=1).max() + gap
    centers[0] = 0
    rows, labels = make_blobs(rng, centers, n)
    angles = speed * np.flatnonzero(labels == 0) / radius
    rows[labels == 0, :2] += radius * np.column_stack([np.cos(angles), np.sin(angles)])
    return rows, labels


# A speed is in standard deviations for each event of the stream.
GENERATED_STREAMS = {
    "Line, k=3, 2 features, fast": partial(make_translating_rows, k=3, d=2, speed=0.02),
    "Line, k=6, 16 features, slow": partial(make_translating_rows, k=6, d=16, speed=0.002),
    "Line from row 10,000, k=5, 3 features": partial(
        make_translating_rows, k=5, d=3, speed=0.005, start=10_000
    ),
    "Circle, k=4, 2 features, fast": partial(make_rotating_rows, k=4, d=2, speed=0.01),
    "Circle, k=12, 4 features, slow": partial(make_rotating_rows, k=12, d=4, speed=0.001),
    "One of 8 orbits, 2 features": partial(make_orbiting_rows, k=8, d=2, speed=0.005),
}
