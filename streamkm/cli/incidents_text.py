"""Prints incidents to the terminal."""

import json
from collections.abc import Iterable

import msgspec
from rich.console import Console
from rich.text import Text

from streamkm.alerting.incident_format import (
    format_deviations,
    format_duration,
    format_example_ids,
    format_time,
)
from streamkm.alerting.records import IncidentRecord

SEVERITY_STYLES = {"warning": "yellow", "critical": "bold red"}


def create_console() -> Console:
    """Return a console that interprets no markup in the users' text."""
    return Console(markup=False, highlight=False, emoji=False)


def print_json(value: object) -> None:
    """Print what msgspec can encode as indented JSON, in ASCII because it may reach a terminal."""
    print(json.dumps(json.loads(msgspec.json.encode(value)), indent=2))


def print_incidents(records: Iterable[IncidentRecord]) -> None:
    """Print a paragraph for each incident. No line is wrapped, so that a key can be copied."""
    console = create_console()
    for index, record in enumerate(records):
        state = ", ".join(
            dict.fromkeys(filter(None, [record.state, record.reason, record.decision]))
        )
        severity = record.severity, SEVERITY_STYLES[record.severity]
        heading = Text.assemble(
            "\n" * bool(index), (record.key, "bold"), "  ", severity, "  ", state
        )
        console.print(heading, soft_wrap=True)
        period = f"Since {format_time(record.start_time)} UTC"
        if record.end_time is not None:
            duration = format_duration(abs(record.end_time - record.start_time))
            period = f"From {format_time(record.start_time)} UTC for {duration}"
        lines = [f"{period}, {record.count:,} event{'s' * (record.count != 1)}"]
        if record.offset is not None:
            lines[0] += f", opened at partition {record.partition}, offset {record.offset}"
        lines += format_deviations(record)
        if record.example_ids:
            lines.append(f"Example ids: {format_example_ids(record)}")
        for line in lines:
            console.print(f"  {line}", soft_wrap=True)
