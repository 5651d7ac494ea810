"""`streamkm entities`: shows, exports and deletes the entities of a model file or of a group."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
lazy import json

import typer

from streamkm.cli.model_config import load_model_config
from streamkm.cli.options import ConfigPath, ModelPath, Overrides
from streamkm.errors import InputError
lazy from streamkm.config import Config
lazy from streamkm.entities.records import EntityStore, parse_entity_id
lazy from streamkm.logs import setup_logging
lazy from streamkm.sinks.entity_export import check_export_path, export_entities
lazy from streamkm.sinks.overwrite_guard import check_outputs
lazy from streamkm.storage.edits import remove_example_id
lazy from streamkm.storage.entities.group_store import open_group_entities
lazy from streamkm.storage.file_entity_store import FileEntityStore
lazy from streamkm.storage.lock import lock_model_file

EntityId = Annotated[str, typer.Argument(metavar="ID", help="The value of id_field.")]


def get_entity(
    entity_id: EntityId,
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    model_path: ModelPath = None,
) -> None:
    """Print an entity's segment and features as JSON."""
    with _open_store(_load_config(config_path, overrides, model_path), model_path) as store:
        record = store.get_entity(parse_entity_id(entity_id))
    if record is None:
        raise _make_unknown_id_error(entity_id)
    typer.echo(json.dumps(record, indent=2))  # in ASCII, as it may reach a terminal


def delete_entity(
    entity_id: EntityId,
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    model_path: ModelPath = None,
) -> None:
    """Delete an entity, and its id in incidents. A later event with its id starts a new one."""
    config = _load_config(config_path, overrides, model_path)
    canonical_id = parse_entity_id(entity_id)
    with lock_model_file(model_path), _open_store(config, model_path) as store:
        was_stored = store.delete_entity(canonical_id)
    was_listed = remove_example_id(config, model_path, canonical_id)  # also of an expired entity
    if not (was_stored or was_listed):
        raise _make_unknown_id_error(entity_id)
    typer.echo(f"Deleted the entity {entity_id!r}.")


def export_to_file(
    output: Annotated[
        Path, typer.Option(metavar="PATH", help="A .csv, .parquet or .jsonl file to write.")
    ],
    cluster: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Export only cluster N.")
    ] = None,
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    model_path: ModelPath = None,
) -> None:
    """Write every entity with its segment and features."""
    check_outputs(
        inputs={"the configuration": config_path, "--model": model_path},
        outputs={"--output": output},
        exports_entities=True,
    )
    check_export_path(output)
    with _open_store(_load_config(config_path, overrides, model_path), model_path) as store:
        entity_count = export_entities(output, store.schema, store.iterate_records(cluster))
    typer.echo(
        f"Exported {entity_count:,} {'entity' if entity_count == 1 else 'entities'} to {output}."
    )


def _load_config(
    config_path: Path | None, overrides: list[str] | None, model_path: Path | None
) -> Config:
    config = load_model_config(config_path, overrides, model_path)
    setup_logging(config.log)
    return config


@contextmanager
def _open_store(config: Config, model_path: Path | None) -> Iterator[EntityStore]:
    if model_path is None:
        with open_group_entities(config) as store:
            yield store
    else:
        yield FileEntityStore(model_path)


def _make_unknown_id_error(entity_id: str) -> InputError:
    return InputError(f"There is no entity with the id {entity_id!r}.")


def register_command(app: typer.Typer) -> None:
    """Add `entities` and its subcommands to `app`."""
    group = typer.Typer(help="Show, export or delete entities.", no_args_is_help=True)
    group.command("get")(get_entity)
    group.command("delete")(delete_entity)
    group.command("export")(export_to_file)
    app.add_typer(group, name="entities")
