"""Numbers that vendors add to every event are not proposed as features."""

import random

import pytest

TECHNICAL_FIELDS = {
    "snowplow": "br_viewwidth br_colordepth doc_height dvce_screenwidth pp_yoffset_max",
    "ga4": "event_server_timestamp_offset batch_event_index device_time_zone_offset_seconds",
    "opentelemetry": "droppedAttributesCount flags net_peer_port process_pid",
    "others": "schemaVersion __lsn sequenceNumber",
}
MEASUREMENTS = ["screen_time", "body_mass_index", "batch_size", "transport", "width", "views"]


@pytest.mark.parametrize("vendor", TECHNICAL_FIELDS)
def test_technical_numbers_are_unused(init_and_run, vendor):
    rng, names = random.Random(0), [*MEASUREMENTS, *TECHNICAL_FIELDS[vendor].split()]
    events = [{name: rng.randrange(-200, 700) for name in names} for _ in range(600)]
    assert list(init_and_run(events).columns) == MEASUREMENTS


def test_port_with_few_values_is_a_category(init_and_run):
    rng = random.Random(0)
    events = [{"bytes": rng.random(), "port": rng.choice([22, 443, 8080])} for _ in range(100)]
    assert len(init_and_run(events).config.features["port"].categories) == 3
