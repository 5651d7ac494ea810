"""`streamkm backtest`: shows the incidents that a configuration would have opened on a file."""

from pathlib import Path
from typing import Annotated

import typer

from streamkm.cli.options import ConfigPath, JsonFlag, Overrides, validate_html_path
from streamkm.errors import ConfigError, InputError
lazy from streamkm.analysis.backtest.evaluation import Evaluation
lazy from streamkm.analysis.backtest.labels import exclude_label_features, read_labels
lazy from streamkm.cli.backtest_text import print_backtest
lazy from streamkm.cli.incidents_text import print_json
lazy from streamkm.config import load_config
lazy from streamkm.logs import setup_logging
lazy from streamkm.server.backtest_report import write_backtest_report
lazy from streamkm.sinks.overwrite_guard import check_outputs
lazy from streamkm.worker.backtest_run import replay_file


def run_backtest(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Past events, oldest first.")],
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    label_column: Annotated[
        str | None,
        typer.Option("--labels", metavar="COLUMN", help="The column that marks known anomalies."),
    ] = None,
    benign: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL", help="A label that is not an anomaly. Can be repeated."),
    ] = None,
    as_json: JsonFlag = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            callback=validate_html_path,
            help="Also write an HTML report.",
        ),
    ] = None,
) -> None:
    """Replay a file with a new model, and show the incidents that open.

    Nothing is delivered, and no model or topic is read or written.
    """
    inputs = {"the input": file, "the configuration": config_path}
    check_outputs(inputs=inputs, outputs={"--output": output})
    config = load_config(config_path, overrides)
    setup_logging(config.log)
    labels = None
    if label_column is not None:
        if str(file) == "-" or (file.exists() and not file.is_file()):
            raise InputError(f"--labels reads {file} twice, so it must be a regular file.")
        config = exclude_label_features(config, label_column)
        labels = read_labels(file, label_column, benign or (), config)
    elif benign:
        raise ConfigError("--benign needs --labels, which names the column of the labels.")
    evaluation = Evaluation(replay_file(config, file), labels)
    if output:
        write_backtest_report(output, evaluation, file.name)
    if as_json:
        print_json(evaluation.to_json())
    else:
        print_backtest(evaluation)
    if output:
        typer.echo(f"Wrote {output}", err=True)


def register_command(app: typer.Typer) -> None:
    """Add `backtest` to `app`."""
    app.command("backtest")(run_backtest)
