import numpy as np
import pytest

from streamkm.model.coreset import LabeledSample


@pytest.mark.parametrize("seed", range(3))
def test_coreset_keeps_weights_and_small_clusters(seed):
    rng, row_count = np.random.default_rng(seed), 20_000
    labels = rng.choice(4, row_count, p=[0.7, 0.29, 0.009, 0.001]).astype(np.int32)
    is_outlier, is_kept = rng.random(row_count) < 0.01, rng.random(row_count) < 0.9
    weights = rng.exponential(size=row_count)
    sample = LabeledSample(
        rows=np.arange(row_count, dtype=float)[:, None],
        weights=weights,
        labels=labels,
        is_outlier=is_outlier,
        is_novel=is_outlier,
        is_missing=None,
    )

    coreset = sample.select_coreset(is_kept, 1000, rng)

    indices = coreset.rows[:, 0].astype(int)
    assert 900 < len(indices) < 1200
    assert is_kept[indices].all()
    np.testing.assert_array_equal(coreset.labels, labels[indices])
    expected_sums = np.bincount(labels, weights * is_kept)
    np.testing.assert_allclose(
        np.bincount(coreset.labels, coreset.weights), expected_sums, rtol=0.05
    )
    assert np.count_nonzero(coreset.labels == 3) == np.count_nonzero(is_kept & (labels == 3))
