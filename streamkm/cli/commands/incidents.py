"""`streamkm incidents`: lists the incidents of a group or a model file, and records decisions."""

from pathlib import Path
from typing import Annotated

import typer

from streamkm.cli.model_config import load_model_config
from streamkm.cli.options import ConfigPath, JsonFlag, ModelPath, Overrides
lazy from streamkm.alerting.incident_format import build_incident_json
lazy from streamkm.alerting.records import Decision
lazy from streamkm.cli.incidents_text import print_incidents, print_json
lazy from streamkm.logs import setup_logging
lazy from streamkm.storage import edits

incidents_app = typer.Typer(help="List incidents, or accept or reject one.", no_args_is_help=True)

IncidentKey = Annotated[
    str, typer.Argument(metavar="KEY", help="A key or a number from `streamkm incidents list`.")
]

_DECISION_EFFECTS = {
    "accepted": "Its events are learned as normal.",
    "rejected": "Its events are never learned, and a repeat opens another incident.",
}


@incidents_app.command("list")
def list_incidents(
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    model_path: ModelPath = None,
    only_open: Annotated[bool, typer.Option("--open", help="Omit closed incidents.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the open incidents and the latest closed ones."""
    config = load_model_config(config_path, overrides, model_path)
    setup_logging(config.log)
    records = edits.list_incidents(config, model_path)
    records = [record for record in records if record.state == "open" or not only_open]
    if as_json:
        print_json(list(map(build_incident_json, records)))
    elif records:
        print_incidents(records)
    else:
        typer.echo(f"There are no {'open ' * only_open}incidents.")


@incidents_app.command("accept")
def accept_incident(
    key: IncidentKey,
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    model_path: ModelPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Declare an incident normal: close it, and learn its events."""
    _decide_incident(key, "accepted", config_path, overrides, model_path, as_json=as_json)


@incidents_app.command("reject")
def reject_incident(
    key: IncidentKey,
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    model_path: ModelPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Declare an incident a fault: never learn its events."""
    _decide_incident(key, "rejected", config_path, overrides, model_path, as_json=as_json)


def _decide_incident(
    key: str,
    decision: Decision,
    config_path: Path | None,
    overrides: list[str] | None,
    model_path: Path | None,
    *,
    as_json: bool,
) -> None:
    config = load_model_config(config_path, overrides, model_path)
    setup_logging(config.log)
    record = edits.decide_incident(config, model_path, key, decision)
    if as_json:
        print_json(build_incident_json(record))
    else:
        typer.echo(f"Incident {record.key} is {decision}. {_DECISION_EFFECTS[decision]}")


def register_command(app: typer.Typer) -> None:
    """Add `incidents` and its subcommands to `app`."""
    app.add_typer(incidents_app, name="incidents")
