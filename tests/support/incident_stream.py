"""A stream with one event a second, in which chosen ranges of events open an incident each."""

import csv

from tests.support.worker_group import make_events

START_TIME = 1_700_000_000
SETTINGS = ["features=[x, y]", "id_field=id", "time_field=t", "model.k=4"]


def make_incident_events(count, *anomalous_ranges):
    """Return events with the `label` 1 in each range of ids, where `x` is far too high or low."""
    events = [event | {"t": START_TIME + event["id"], "label": 0} for event in make_events(count)]
    for index, ids in enumerate(anomalous_ranges):
        for event_id in ids:
            events[event_id]["x"] += 500 * (-1) ** index
            events[event_id]["label"] = 1
    return events


def write_csv(path, events):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(events[0]))
        writer.writeheader()
        writer.writerows(events)
    return path
