"""Results depend little on the batch size, because a batch is scored in steps."""

import numpy as np
import pandas as pd
import pytest

from streamkm import StreamKMeans
from streamkm.errors import InputError
from tests.support.streams import make_blobs, make_centers, process_in_batches

BATCH_SIZES = (100, 1000, 8192, 65_536)


def measure_outlier_rates(rows):
    return [
        process_in_batches(StreamKMeans(random_state=0), rows, batch_size).outlier.mean()
        for batch_size in BATCH_SIZES
    ]


def test_outlier_rate_of_bank_file_is_independent_of_batch_size(public_data):
    frame = pd.read_csv(public_data / "cust_bank_marketing_semicolon.csv.gz", sep=";")
    assert np.ptp(measure_outlier_rates(frame.select_dtypes("number").to_numpy(float))) < 0.02


@pytest.mark.parametrize("seed", range(2))
def test_outlier_rate_after_new_segments_is_independent_of_batch_size(seed):
    rng = np.random.default_rng(seed)
    centers = make_centers(rng, 7, 3, gap=20)
    parts = [make_blobs(rng, centers[:count], rng.integers(5000, 9000))[0] for count in range(4, 8)]
    assert np.ptp(measure_outlier_rates(np.vstack(parts))) < 0.02


def test_stationary_batch_is_scored_by_one_scorer():
    rng = np.random.default_rng(0)
    rows, _ = make_blobs(rng, make_centers(rng, 8, 4), 100_000)
    model = StreamKMeans(random_state=0).partial_fit(rows[:70_000])
    expected = model.assign(rows[70_000:]).score
    np.testing.assert_array_equal(model.process(rows[70_000:]).score, expected)


@pytest.mark.parametrize("invalid_value", [np.inf, np.nan])
def test_invalid_row_in_later_step_leaves_model_unchanged(invalid_value):
    rng = np.random.default_rng(0)
    model = StreamKMeans(2, random_state=0).partial_fit(rng.normal(size=(3000, 2)))
    model.partial_fit(rng.normal(50, 1, size=(200, 2)))  # the next steps are short
    centers, rows = model.cluster_centers_, rng.normal(50, 1, size=(5000, 2))
    rows[-1] = invalid_value
    with pytest.raises(InputError, match="4999"):
        model.process(rows)
    assert model.n_samples_seen_ == 3200
    np.testing.assert_array_equal(model.cluster_centers_, centers)
