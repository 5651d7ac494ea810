import dataclasses
from collections import Counter

import numpy as np

from streamkm.entities.flows import MAX_FLOW_COUNT, add_flows, list_flows
from streamkm.entities.transitions import Cause
from tests.server.test_entity_counts import make_transitions


def test_counts_equal_those_of_the_transitions_without_model_changes():
    rng, counts, expected = np.random.default_rng(0), {}, Counter()
    for _ in range(20):
        moves = np.column_stack([rng.integers(-1, 5, (50, 2)), rng.integers(len(Cause), size=50)])
        transitions = make_transitions(moves)
        to_segments = transitions.to_segments.copy()
        to_segments[:, 1] = rng.integers(3, size=50) * (to_segments[:, 0] >= 0)
        add_flows(counts, dataclasses.replace(transitions, to_segments=to_segments))
        rows = np.column_stack([transitions.from_segments, to_segments])
        expected.update(map(tuple, rows[transitions.causes != Cause.MODEL].tolist()))
    assert {flow[:4]: flow.transition_count for flow in list_flows(counts)} == expected


def test_largest_flows_remain_beyond_the_limit():
    counts = {}
    add_flows(counts, make_transitions([(900, 901, Cause.TIME)] * 5))
    add_flows(counts, make_transitions([(a, b, Cause.TIME) for a in range(50) for b in range(50)]))
    assert len(counts) <= MAX_FLOW_COUNT
    assert (900, 0, 901, 0, 5) in list_flows(counts)
