import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn import datasets

from streamkm.errors import InputError
from streamkm.model.k_selection import suggest_k


def make_random_blobs(seed, row_count=1500):
    """Return points and their k: 2 to 10 round, uneven clusters in 2 to 20 dimensions."""
    rng = np.random.default_rng(seed)
    k, d = rng.integers(2, 11), rng.choice([2, 3, 8, 20])
    centers = max((rng.random((k, d)) for _ in range(20)), key=lambda c: pdist(c).min())
    labels = rng.choice(k, row_count, p=0.7 * rng.dirichlet(np.ones(k)) + 0.3 / k)
    noise = rng.normal(size=(row_count, d)) * rng.uniform(0.7, 1.1, k)[labels, None]
    return centers[labels] * 8 / pdist(centers).min() + noise, k


def suggest_unweighted(points, min_k=2, max_k=12):
    return suggest_k(points, np.ones(len(points)), min_k=min_k, max_k=max_k)


@pytest.mark.parametrize("seed", range(10))
def test_finds_k_of_round_clusters(seed):
    points, k = make_random_blobs(seed)
    suggestion = suggest_unweighted(points)
    assert (suggestion.k, suggestion.shape) == (k, "round")


NON_ROUND_DATA = {
    "rings": datasets.make_circles(2000, noise=0.04, factor=0.5, random_state=3)[0],
    "moons": datasets.make_moons(2000, noise=0.05, random_state=3)[0],
    "uniform_2d": np.random.default_rng(3).random((2000, 2)),
    "uniform_3d": np.random.default_rng(3).random((2000, 3)),
    "small_uniform_50d": np.random.default_rng(3).random((300, 50)),
    "single_gaussian": np.random.default_rng(3).normal(size=(2000, 6)),
}


@pytest.mark.parametrize("name", NON_ROUND_DATA)
def test_reports_shape_of_non_round_data(name):
    suggestion = suggest_unweighted(NON_ROUND_DATA[name], max_k=16)
    assert "no round clusters" in suggestion.advice
    assert suggestion.shape == ("not_round" if name in ("rings", "moons") else "no_gaps")


def test_finds_k_of_embeddings():
    points = datasets.make_blobs(1200, 384, centers=7, cluster_std=12, random_state=0)[0]
    suggestion = suggest_unweighted(points)
    assert (suggestion.k, suggestion.shape) == (7, "round")


def test_excludes_extreme_values():
    points, k = make_random_blobs(1)
    points[:3] *= [[1e6], [-1e4], [300]]
    suggestion = suggest_unweighted(points)
    assert suggestion.k == k
    assert suggestion.outlier_count >= 3


def test_ignores_rows_with_negligible_weight():
    centers = np.array([[0, 0], [10, 0], [0, 10], [10, 10]]).repeat(300, axis=0)
    points = centers + np.random.default_rng(0).normal(size=centers.shape)
    assert suggest_k(points, np.repeat([1, 1, 1, 1e-6], 300), min_k=2, max_k=8).k == 3


def test_advises_raising_max_k():
    points = datasets.make_blobs(1000, centers=9, cluster_std=0.1, random_state=0)[0]
    assert "raise --max-k" in suggest_unweighted(points, max_k=5).advice


@pytest.mark.slow
def test_advises_lowering_min_k():
    points = datasets.make_blobs(900, centers=[[0, 0], [12, 0], [0, 12]], random_state=0)[0]
    assert "lower --min-k" in suggest_unweighted(points, min_k=6).advice
    assert "--m" not in suggest_unweighted(points, min_k=3, max_k=30).advice


def test_duplicate_rows_give_distinct_count_and_finite_indices():
    suggestion = suggest_unweighted(np.array([[0.0, 0], [1, 0], [0, 1], [5, 5]]).repeat(50, axis=0))
    assert suggestion.k == 4
    indices = [[c.elbow, c.silhouette, c.davies_bouldin] for c in suggestion.candidates]
    assert np.isfinite(indices).all()


def test_rejects_too_few_distinct_rows():
    with pytest.raises(InputError, match="1 of them distinct"):
        suggest_unweighted(np.ones((50, 2)))
