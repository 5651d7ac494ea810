import numpy as np
import pytest
from sklearn import metrics
from sklearn.cluster import KMeans

from streamkm.model.validity_indices import Clustering, compute_silhouettes


def compute_indices(points, weights, labels):
    clustering = Clustering(points, weights, labels)
    (silhouette,) = compute_silhouettes([clustering])
    return silhouette, clustering.compute_calinski_harabasz(), clustering.compute_davies_bouldin()


def compute_sklearn_indices(points, labels):
    return (
        metrics.silhouette_score(points, labels),
        metrics.calinski_harabasz_score(points, labels),
        metrics.davies_bouldin_score(points, labels),
    )


def make_labeled_points(seed):
    rng = np.random.default_rng(seed)
    n, d, k = rng.integers(20, 400), rng.integers(1, 12), rng.integers(2, 9)
    labels = rng.integers(0, k, n) * 3  # not consecutive
    labels[0] = 99  # a singleton cluster
    return rng.normal(size=(n, d)) + labels[:, None] * rng.normal(size=d) / 3, labels


@pytest.mark.parametrize("seed", range(12))
def test_indices_match_sklearn(seed):
    points, labels = make_labeled_points(seed)
    actual = compute_indices(points, np.ones(len(points)), labels)
    assert actual == pytest.approx(compute_sklearn_indices(points, labels), rel=1e-5, abs=1e-6)


def test_inertia_matches_sklearn():
    points, _ = make_labeled_points(0)
    kmeans = KMeans(4, random_state=0, tol=0).fit(points)
    clustering = Clustering(points, np.ones(len(points)), kmeans.labels_)
    assert clustering.compute_inertia() * len(points) == pytest.approx(kmeans.inertia_)


@pytest.mark.parametrize("seed", range(4))
def test_weights_are_equivalent_to_repeated_points(seed):
    points, labels = make_labeled_points(seed)
    counts = np.random.default_rng(seed).integers(1, 4, len(points))
    expected = compute_sklearn_indices(points.repeat(counts, axis=0), labels.repeat(counts))
    actual = compute_indices(points, counts.astype(float), labels)
    assert actual == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_silhouettes_of_several_clusterings_are_independent():
    points, labels = make_labeled_points(1)
    labelings = [labels, labels % 2, (points[:, 0] > points[:, 0].mean()) * 1]
    clusterings = [Clustering(points, np.ones(len(points)), labeling) for labeling in labelings]
    expected = [metrics.silhouette_score(points, labeling) for labeling in labelings]
    assert compute_silhouettes(clusterings) == pytest.approx(expected, abs=1e-6)


def test_indices_are_invariant_to_large_offset():
    points, labels = make_labeled_points(2)
    weights = np.ones(len(points))
    actual = compute_indices(points + 1.7e9, weights, labels)
    assert actual == pytest.approx(compute_indices(points, weights, labels), rel=1e-4)
