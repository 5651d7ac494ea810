import numpy as np
import pytest

from streamkm.alerting.records import IncidentRecord
from streamkm.analysis.backtest.evaluation import Evaluation
from streamkm.analysis.backtest.labels import Labels
from streamkm.analysis.backtest.replay import Replay

HOUR = 3600.0


@pytest.mark.parametrize(("unit", "step"), [("seconds", HOUR), ("rows", 1)])
def test_figures_of_known_incidents(unit, step):
    offsets = np.arange(49)
    codes = np.zeros(49, np.int32)
    codes[[5, 6, 7, 8]] = codes[[12, 13]] = codes[[30]] = codes[[40, 41]] = 1
    codes[[20, 21]] = 2
    spans = [(1, 2), (6, 7), (8, 14), (21, 22), (30, 30)]
    records = [
        IncidentRecord(
            key="",
            number=number,
            severity="critical" if number == 2 else "warning",
            start_time=start * HOUR,
            end_time=end * HOUR,
            offset=start,
        )
        for number, (start, end) in enumerate(spans, 1)
    ]
    replay = Replay(
        offsets=offsets,
        times=offsets * HOUR if unit == "seconds" else None,
        id_hashes=np.full(49, np.nan),
        series=[],
        incidents=records,
        closing_indices={number: end for number, (_, end) in enumerate(spans, 1)},
        reject_count=0,
    )
    labels = Labels(codes, ["", "outage", "backup"], np.array([False, True, False]))
    result = Evaluation(replay, labels).to_json()

    assert [(w["outcome"], w["incident"], w[f"delay_{unit}"]) for w in result["windows"]] == [
        ("detected", 2, step),
        ("already_open", None, None),
        ("detected", 5, 0),
        ("missed", None, None),
    ]
    assert [(incident["label"], incident["is_false"]) for incident in result["incidents"]] == [
        (None, True),
        ("outage", False),
        ("outage", False),
        ("backup", True),
        ("outage", False),
    ]
    assert (result["recall"], result["false_incidents"]) == (0.5, 2)
    assert (result[f"median_delay_{unit}"], result[f"max_delay_{unit}"]) == (step / 2, step)
    assert result["incident_counts"] == {"warning": 4, "critical": 1, "total": 5}
    if unit == "seconds":
        assert result["incidents_per_day"] == {"warning": 2, "critical": 0.5, "total": 2.5}
        assert result["incidents_by_date"] == {
            "1970-01-01": {"warning": 3, "critical": 1},
            "1970-01-02": {"warning": 1, "critical": 0},
        }
    else:
        assert (result["incidents_per_day"], result["start_time"]) == (None, None)
