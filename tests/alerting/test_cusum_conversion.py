"""The evidence of an incident across a change of the features."""

import numpy as np

from streamkm.alerting.cusum import convert_state, select_incident_records
from streamkm.alerting.evidence import get_record_dtype


def make_records(*, column, width, first_time):
    """Return evidence in `column` for every fourth one of 400 events."""
    records = np.zeros(100, get_record_dtype(width))
    records["time"], records["timeout"] = first_time + 4 * np.arange(100), 1000
    records["position"], records["count"], records["weight"], records["strength"] = 4, 1, 1, 3
    records["channel"], records["direction"][:, column] = 2 * column, 1
    return records


def test_incident_continues_in_a_moved_column():
    state, records = bytearray(), make_records(column=0, width=2, first_time=10_000)
    records["position"][0] = 10_000
    assert len(select_incident_records(state, records, 10))
    state = convert_state(state, np.array([-1, 1, 0]))
    records = make_records(column=2, width=3, first_time=10_400)
    assert len(select_incident_records(state, records, 10)) == 100
