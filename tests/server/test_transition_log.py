import dataclasses

from streamkm.entities.transitions import Cause
from streamkm.features.string_column import StringColumn
from streamkm.server import transition_log
from tests.server.test_entity_counts import make_transitions


def add_transition(log, entity_id, to_cluster):
    transitions = make_transitions([(0, to_cluster, Cause.EVENT)])
    log.add_transitions(dataclasses.replace(transitions, ids=StringColumn.from_items([entity_id])))


def test_log_returns_latest_transitions_of_one_entity_within_its_limit(monkeypatch):
    monkeypatch.setattr(transition_log, "SEARCHED_TRANSITION_COUNT", 6)
    log = transition_log.TransitionLog()
    for index in range(10):
        add_transition(log, b"odd" if index % 2 else b"even", index)
    assert [record["to_cluster"] for record in log.find_transitions(b"odd")] == [9, 7, 5]
    assert log.find_transitions(b"unknown") == []
