import contextlib

import pytest

from streamkm.alerting.records import Deviation, IncidentRecord
from streamkm.config import load_config
from streamkm.server.status import Status
from streamkm.storage.checkpoint import PendingNotice
from streamkm.timing import Clock
from streamkm.worker.dispatcher import IncidentDispatcher
from tests.support.receiver import HttpReceiver


class AdjustableClock(Clock):
    """The system clock, whose monotonic time a test can advance by `offset` seconds."""

    offset = 0.0

    def get_monotonic_time(self):
        return super().get_monotonic_time() + self.offset


class DispatcherHarness:
    """A dispatcher for the URLs in `urls_by_destination`."""

    def __init__(self, **urls_by_destination):
        settings = [f"alerts.{name}.url={url}" for name, url in urls_by_destination.items()]
        self.status, self.clock = Status(), AdjustableClock()
        self.dispatcher = IncidentDispatcher(load_config(None, settings), self.status, self.clock)

    @staticmethod
    def make_record(number, **fields):
        defaults = {
            "start_time": 1.7e9,
            "count": 12,
            "deviations": [Deviation("latency", 412.0, 80.5), Deviation("plan", "<b>", "free")],
            "example_ids": ['"h1"', "17"],
        }
        return IncidentRecord(key=f"m/incident/{number}", number=number, **defaults | fields)

    def enqueue_notice(self, number, state, **fields):
        record = self.make_record(number, **fields)
        time = record.start_time + 60
        notice = record.build_notice(state, position=0, time=time)
        self.dispatcher.enqueue_notices([PendingNotice(f"m/{number}{state}", time, notice)])


@pytest.fixture
def make_harness(receiver, dead_address):
    """A DispatcherHarness factory. Its threads end before these fixtures release their ports."""
    with contextlib.ExitStack() as stack:

        def create_harness(**urls_by_destination):
            harness = DispatcherHarness(**urls_by_destination)
            stack.callback(harness.dispatcher.close)
            return harness

        yield create_harness


@pytest.fixture
def receiver():
    with HttpReceiver() as server:
        yield server
