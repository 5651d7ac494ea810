"""`streamkm init`: infers a commented configuration from a sample of events."""

import os
import re
from typing import Annotated, Literal

import typer

from streamkm.cli.options import ConfigPath, Overrides
lazy from streamkm.analysis.inference.infer import infer_config_text
lazy from streamkm.analysis.inference.sample import read_file_events
lazy from streamkm.analysis.inference.topic_sample import read_topic_events
lazy from streamkm.config import load_config

# Matches "-", names that are invalid for a topic, and data file suffixes. A mistyped file name
# then gives a file error instead of a connection to a broker.
_FILE_NAME_PATTERN = re.compile(
    r"^-$|[^\w.-]|\.([ct]sv|txt|json|jsonl|ndjson|parquet|arrow|xlsx?|gz|bz2|xz|zst|lz4)$", re.I
)


def infer_config(
    source: Annotated[
        str, typer.Argument(metavar="SAMPLE", help="A file, - for standard input, or a topic.")
    ],
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    mode: Annotated[
        Literal["events", "entities", "metrics"],
        typer.Option(
            help="Cluster each event, or each entity by aggregates of its events, "
            "or open incidents on time series."
        ),
    ] = "events",
) -> None:
    """Print a configuration for a sample of events, with the reason for each choice.

    For a topic, specify the cluster with -c or --set kafka.bootstrap_servers=HOST:PORT.
    """
    config = load_config(config_path, overrides)
    if _FILE_NAME_PATTERN.search(source) or (os.path.exists(source) and not os.path.isdir(source)):
        events, topic = read_file_events(source, config), None
    else:
        events, topic = read_topic_events(source, config), source
    source_name = "standard input" if source == "-" else source
    typer.echo(infer_config_text(events, source_name, config, mode=mode, topic=topic), nl=False)


def register_command(app: typer.Typer) -> None:
    """Add `init` to `app`."""
    app.command("init")(infer_config)
