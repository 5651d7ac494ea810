"""Thinning and merging evidence."""

import numpy as np
import pytest

from streamkm.alerting.evidence import Evidence, find_runs, get_record_dtype, thin_records


def make_records(count, seed=0):
    rng, records = np.random.default_rng(seed), np.zeros(count, get_record_dtype(2))
    records["time"] = np.cumsum(np.where(rng.random(count) < 0.002, 1000, 1))
    records["channel"], records["is_critical"] = (
        rng.integers(3, size=count),
        rng.random(count) < 0.01,
    )
    records["position"], records["timeout"] = 1 + np.arange(count), 100
    records["count"] = records["weight"] = 1
    return records


def describe_runs(records):
    order, is_start = find_runs(records)
    runs = np.split(records[order], np.flatnonzero(is_start)[1:])
    return [(run["position"][0], run["time"][-1], run["count"].sum()) for run in runs]


@pytest.mark.parametrize("seed", range(5))
def test_thinning_keeps_the_ends_and_the_count_of_each_run(seed):
    records = make_records(5000, seed)
    thinned = thin_records(records, 300 * records.itemsize)
    assert len(thinned) < 600
    assert describe_runs(thinned) == describe_runs(records)
    assert (np.diff(thinned["position"]) > 0).all()


def test_thinning_bounds_the_number_of_runs():
    records = make_records(5000)
    records["timeout"] = 0
    assert len(thin_records(records, 100 * records.itemsize)) <= 100


def test_skipping_events_inverts_merging():
    first, second = Evidence(20, 5.0, make_records(10)), Evidence(30, 9.0, make_records(7))
    merged = Evidence.merge([first, second, Evidence(0)], 1 << 20)
    assert merged[:2] == (50, 9.0)
    assert (merged.skip_events(20).records == second.records).all()
    assert merged.skip_events(40) == Evidence(10, 9.0)
