import itertools

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from streamkm.analysis.backtest.windows import find_windows


def find_bounds(codes, positions, id_hashes):
    windows = find_windows(codes, codes > 0, positions, id_hashes)
    return [(code, positions[first], positions[last]) for code, first, last in windows]


@pytest.mark.parametrize("stagger", [0, 1])
def test_other_hosts_do_not_split_a_window(stagger):
    hosts, minutes = np.tile(np.arange(3.0), 10), np.repeat(np.arange(10), 3)
    codes = ((hosts == 0) & np.isin(minutes, [2, 3, 4, 7, 8])).astype(np.int32)
    bounds = find_bounds(codes, 60 * minutes + stagger * hosts, hosts)
    assert bounds == [(1, 120, 240), (1, 420, 480)]


@pytest.mark.parametrize("seed", range(30))
def test_windows_without_ids_match_their_definition(seed):
    rng = np.random.default_rng(seed)
    codes = rng.choice(3, 40, p=[0.6, 0.2, 0.2]).astype(np.int32)
    positions = rng.integers(0, 30, 40).astype(float)
    is_linked = np.zeros((40, 40), bool)
    for a, b in itertools.product(range(40), repeat=2):
        is_between = (positions[a] < positions) & (positions < positions[b])
        is_linked[a, b] = codes[a] == codes[b] and positions[a] <= positions[b]
        is_linked[a, b] &= not is_between.any()
    components = connected_components(is_linked, directed=False)[1]
    masks = (components == component for component in set(components[codes > 0]))
    expected = [(codes[m][0], positions[m].min(), positions[m].max()) for m in masks]
    assert sorted(find_bounds(codes, positions, np.full(40, np.nan))) == sorted(expected)
