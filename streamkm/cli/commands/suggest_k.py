"""`streamkm suggest-k`: recommends a cluster count for a file, or for a model's sample."""

from pathlib import Path
from typing import Annotated

import typer
lazy import msgspec

from streamkm.cli.model_config import load_model_config
from streamkm.cli.options import ConfigPath, JsonFlag, ModelPath, Overrides, validate_html_path
from streamkm.errors import InputError
lazy from streamkm.analysis.k_selection_input import load_points
lazy from streamkm.cli.suggestion_text import print_suggestion
lazy from streamkm.model.k_selection import suggest_k
lazy from streamkm.server import page
lazy from streamkm.sinks.overwrite_guard import check_outputs

# These limits bound the run time: each candidate k is a separate fit.
MAX_K = 512
MAX_CANDIDATE_COUNT = 128
MAX_SAMPLE_SIZE = 20_000  # the cost of the silhouette is quadratic in the sample size


def run_suggest_k(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="The events, or - for standard input.")
    ] = None,
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    model_path: ModelPath = None,
    min_k: Annotated[int, typer.Option(metavar="K", min=2, max=MAX_K)] = 2,
    max_k: Annotated[int, typer.Option(metavar="K", min=2, max=MAX_K)] = 24,
    sample_size: Annotated[
        int,
        typer.Option(
            "--sample", metavar="N", min=100, max=MAX_SAMPLE_SIZE, help="Events to measure."
        ),
    ] = 5000,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="PATH", callback=validate_html_path, help="Plot to an HTML file."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Recommend a number of clusters.

    Measures FILE. Without FILE, measures the sample of a model file or of the group's model.
    """
    if not 0 <= max_k - min_k < MAX_CANDIDATE_COUNT:
        raise InputError(
            f"--min-k is {min_k} and --max-k is {max_k}. Give a rising range of at most "
            f"{MAX_CANDIDATE_COUNT} values."
        )
    check_outputs(
        inputs={"the input": file, "the configuration": config_path, "--model": model_path},
        outputs={"--plot": plot},
    )
    config = load_model_config(config_path, overrides, file or model_path)
    seed = config.model.seed or 0
    points, weights = load_points(
        config, input_path=file, model_path=model_path, sample_size=sample_size, seed=seed
    )
    suggestion = suggest_k(points, weights, min_k, max_k, seed)
    if plot:
        plot.write_text(page.render_k_selection(suggestion), encoding="utf-8")
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(suggestion)))
    else:
        print_suggestion(suggestion)


def register_command(app: typer.Typer) -> None:
    """Add `suggest-k` to `app`."""
    app.command("suggest-k")(run_suggest_k)
