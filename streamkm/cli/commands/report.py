"""`streamkm report`: writes a model's page as one self-contained HTML file."""

from pathlib import Path
from typing import Annotated

import typer

from streamkm.cli.model_config import load_model_config
from streamkm.cli.options import ConfigPath, ModelPath, Overrides, validate_html_path
lazy from streamkm.logs import setup_logging
lazy from streamkm.server.report_file import write_report
lazy from streamkm.sinks.overwrite_guard import check_outputs


def create_report(
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    model_path: ModelPath = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", callback=validate_html_path)
    ] = Path("report.html"),
    raw_rows: Annotated[
        bool,
        typer.Option(
            "--raw-rows",
            help="Include ids, incidents' values, example members, medoids, and clusters of 1 or 2 "
            "events.",
        ),
    ] = False,
) -> None:
    """Write the segments, their flows, drift and incidents as one HTML file."""
    inputs = {"the configuration": config_path, "--model": model_path}
    check_outputs(inputs=inputs, outputs={"--output": output})
    config = load_model_config(config_path, overrides, model_path)
    setup_logging(config.log)
    write_report(output, config, model_path, include_raw_rows=raw_rows)
    typer.echo(f"Wrote {output}")


def register_command(app: typer.Typer) -> None:
    """Add `report` to `app`."""
    app.command("report")(create_report)
