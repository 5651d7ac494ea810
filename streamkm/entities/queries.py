"""The questions that the HTTP server asks the owner of an entity partition, and their answers."""

from typing import Any

import msgspec
import numpy as np

lazy from streamkm.entities.flows import list_flows
lazy from streamkm.entities.layout import Header
lazy from streamkm.entities.partition import EntityPartition
lazy from streamkm.entities.records import EntityRecords, find_record
lazy from streamkm.features.schema import Schema

MAX_MEMBER_COUNT = 8  # example members of a segment
_MAX_SCANNED_ROWS = 1 << 19  # for each partition; a few milliseconds of the worker's loop
_SCAN_STEP_ROWS = 1 << 14


class FlowsQuery(msgspec.Struct, frozen=True, tag="flows"):
    """Requests `{"flows": [Flow, ...]}` from one partition."""

    partition: int


class MembersQuery(msgspec.Struct, frozen=True, tag="members"):
    """Requests `{"members": [record, ...]}`, some entities of one segment, from one partition."""

    partition: int
    cluster: int
    generation: int


Query = bytes | FlowsQuery | MembersQuery  # bytes are the canonical id of one entity


def answer_query(partition: EntityPartition, query: Query, schema: Schema) -> dict[str, Any] | None:
    """Return the JSON object that answers `query`, or None for an unknown entity id."""
    match query:
        case FlowsQuery():
            return {"flows": list_flows(partition.state.flow_counts)}
        case MembersQuery():
            return {"members": _find_members(partition, query, schema)}
        case _:
            return find_record(partition, query, schema, partition.state.names)


def _find_members(
    partition: EntityPartition, query: MembersQuery, schema: Schema
) -> list[dict[str, Any]]:
    table, member_rows = partition.table, list[int]()
    for start in range(0, min(table.index.row_count, _MAX_SCANNED_ROWS), _SCAN_STEP_ROWS):
        rows = table.index.list_rows(start, start + _SCAN_STEP_ROWS)
        rows = rows[table.state[rows, Header.CLUSTER] == query.cluster]
        rows = rows[table.state[rows, Header.GENERATION] == query.generation]
        member_rows += rows[: MAX_MEMBER_COUNT - len(member_rows)].tolist()
        if len(member_rows) == MAX_MEMBER_COUNT:
            break
    if not member_rows:
        return []
    rows = np.array(member_rows, rows.dtype)
    return EntityRecords.from_rows(partition, rows, schema, partition.state.names).to_dicts()
