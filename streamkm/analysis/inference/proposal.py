"""Selects the features, the id, the time and the filters of a configuration."""

from dataclasses import dataclass
from typing import Literal

from streamkm.analysis.inference import names
from streamkm.analysis.inference.aggregates import ProposedFeature, propose_aggregates
from streamkm.analysis.inference.envelope import EventTable
from streamkm.analysis.inference.metrics import (
    propose_baselines,
    select_constant_time,
    select_series_id,
)
from streamkm.analysis.inference.profile import FieldAdvice
from streamkm.analysis.inference.selection import (
    IdKind,
    classify_id,
    select_entity_id,
    select_id,
    select_time,
)
from streamkm.config import Config
from streamkm.errors import InputError
from streamkm.features.values import format_value

type Mode = Literal["events", "entities", "metrics"]

_MAX_LISTED_REASONS = 8  # in an error message


@dataclass
class Proposal:
    """A configuration for `table`. An event is used if it meets all the SQL `conditions`."""

    table: EventTable
    mode: Mode
    features: dict[str, ProposedFeature]
    id_field: FieldAdvice | None
    time_field: FieldAdvice | None
    conditions: list[str]


def propose_config(table: EventTable, mode: Mode, config: Config, name: str) -> Proposal:
    """Propose a configuration from the roles in `table.advice`.

    Args:
        table: The events of the sample.
        mode: Whether to cluster events or entities with aggregates, or to watch metrics.
        config: The user's settings. Its `id_field`, `time_field` and `input.where` are kept.
        name: The name of the input, for errors.

    Raises:
        InputError: The sample has no feature, no id for "entities", or no time for "metrics".
    """
    fields, row_count = table.advice, table.row_count
    time_field = _find_configured(fields, config, "time_field") or select_time(fields, row_count)
    id_field = _find_configured(fields, config, "id_field")
    if mode == "metrics":
        time_field = time_field or select_constant_time(fields)
        id_field = id_field or select_series_id(fields, time_field)
    else:
        select = select_entity_id if mode == "entities" else select_id
        id_field = id_field or select(fields, row_count)
    others = [advice for advice in fields if advice is not id_field and advice is not time_field]
    features = {
        advice.name: ProposedFeature(
            (advice.field.source_options if advice.field.expression else {}) | advice.options,
            advice.reason,
            (advice,),
        )
        for advice in others
        if advice.role == "feature"
    }
    where = table.where
    if mode == "metrics":
        if time_field is None:
            raise InputError(
                f"{name} has no field that looks like a time, which baselines need. Name one with "
                "--set time_field=NAME, or use --mode events."
            )
        entity_count = id_field.distinct_count if id_field else 1
        features = propose_baselines(others, row_count, entity_count=entity_count)
    elif mode == "entities":
        if id_field is None:
            raise InputError(
                f"{name} has no field that identifies an entity with several events. Name one "
                "with --set id_field=NAME, or use --mode events."
            )
        if table.insert_where and _is_primary_key(id_field, table):
            # Each change record repeats the whole state, so a sum would count it many times.
            features = {
                path: feature._replace(options={"aggregate": "last"} | feature.options)
                for path, feature in features.items()
            }
        else:
            where = table.insert_where or where  # an update would count its row again
            features = propose_aggregates(others, has_time=time_field is not None)
        id_field = _find_equal_key(id_field, fields) or id_field
    if not features:
        # The longest reasons are those that name a remedy.
        listed = sorted(fields, key=lambda advice: -len(advice.reason))[:_MAX_LISTED_REASONS]
        reasons = "; ".join(f"{format_value(advice.name)} is {advice.reason}" for advice in listed)
        raise InputError(f"{name} has no field to cluster on: {reasons}.")
    conditions = list(dict.fromkeys(filter(None, [config.input.where, where])))
    return Proposal(table, mode, features, id_field, time_field, conditions)


def _find_configured(fields: list[FieldAdvice], config: Config, setting: str) -> FieldAdvice | None:
    if not isinstance(path := getattr(config, setting), str):
        return None
    return next((advice for advice in fields if advice.name == path), None)


def _is_primary_key(id_field: FieldAdvice, table: EventTable) -> bool:
    """Return whether each row of a changed table is an entity, and not one of its documents."""
    return not any(
        advice.role == "id"
        and advice.field.cells != id_field.field.cells
        and (
            advice.name == f"{table.row_prefix}id"
            or names.get_id_owner(advice.name) in names.DOCUMENT_WORDS | names.MESSAGE_WORDS
        )
        and advice.name.startswith(table.row_prefix)
        for advice in table.advice
    )


def _find_equal_key(id_field: FieldAdvice, fields: list[FieldAdvice]) -> FieldAdvice | None:
    """Return the value in a JSON key that equals the id, so that tombstones delete entities."""
    parts = (a for a in fields if a.name.startswith("$key") and a.field.expression)
    keys = (part for part in parts if classify_id(part) >= IdKind.KEY)
    return next((key for key in keys if key.field.cells == id_field.field.cells), None)
