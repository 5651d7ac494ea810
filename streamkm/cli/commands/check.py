"""`streamkm check`: reports whether a worker could run with a configuration."""

import typer

from streamkm.cli.options import ConfigPath, ModelPath, Overrides
lazy from streamkm.config import load_config
lazy from streamkm.logs import escape_control_characters, setup_logging
lazy from streamkm.worker.preflight import run_checks, run_file_checks

_STATUS_COLORS = {"ok": "green", "note": "yellow", "FAIL": "red"}


def check_setup(
    config_path: ConfigPath = None, overrides: Overrides = None, model_path: ModelPath = None
) -> None:
    """Test the configuration, connection, topics and messages.

    It also shows what the configuration would change in the stored model. With --model, it checks
    only that, for a model file. The check writes nothing and joins no group, so it is safe while
    workers are running.
    """
    config = load_config(config_path, overrides)
    setup_logging(config.log)
    has_failure = False
    results = run_file_checks(config, model_path) if model_path else run_checks(config)
    for status, message in results:
        label = typer.style(status.ljust(5), fg=_STATUS_COLORS[status])
        typer.echo(f"{label} {escape_control_characters(message)}")
        has_failure |= status == "FAIL"
    raise typer.Exit(int(has_failure))


def register_command(app: typer.Typer) -> None:
    """Add `check` to `app`."""
    app.command("check")(check_setup)
