"""The guarantees for entities under seeded fault schedules. `run_simulations([seed])` repeats one.

STREAMKM_ENTITY_SEEDS sets the number of schedules.
"""

import logging
import os

import pytest

from streamkm.sinks.memberships import MembershipWriter
from streamkm.storage.entities.deduplication import Deduplicator
from streamkm.storage.entities.event_blocks import START_POSITION
from tests.worker.entity_simulation import EntitySimulation

STEP_COUNT = 200
SEED_COUNT = int(os.environ.get("STREAMKM_ENTITY_SEEDS", "200"))


@pytest.fixture(autouse=True)
def _disable_logging():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def run_simulations(seeds, learn_from="entities"):
    for seed in seeds:
        try:
            EntitySimulation(seed, learn_from).run_schedule(STEP_COUNT)
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, SEED_COUNT, 50))
def test_entities_are_exact_under_fault_schedules(first_seed):
    run_simulations(range(first_seed, first_seed + 40))
    run_simulations(range(first_seed + 40, first_seed + 50), learn_from="events")


def test_simulation_detects_missing_deduplication(monkeypatch):
    monkeypatch.setattr(Deduplicator, "get_watermark", lambda *_: START_POSITION)
    monkeypatch.setattr(Deduplicator, "follows_gap", lambda *_: False)
    with pytest.raises(AssertionError, match="counted exactly once"):
        run_simulations(range(100))


def test_simulation_detects_block_accepted_after_a_lost_one(monkeypatch):
    monkeypatch.setattr(Deduplicator, "follows_gap", lambda *_: False)
    with pytest.raises(AssertionError, match=r"catches up|is exact"):
        run_simulations(range(200))


def test_simulation_detects_missing_audit(monkeypatch):
    monkeypatch.setattr(MembershipWriter, "verify_end_offset", lambda *_: True)
    with pytest.raises(AssertionError, match="last transition"):
        run_simulations(range(200))
