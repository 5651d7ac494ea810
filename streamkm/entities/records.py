"""The records that describe entities to users: in an export, on the terminal and over HTTP."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
import numpy as np

from streamkm.entities.aggregates import Floats
from streamkm.entities.index import ABSENT, RowIndices
from streamkm.entities.layout import Header
from streamkm.entities.partition import EntityPartition
from streamkm.entities.sweep import SLICE_ROWS
from streamkm.entities.table import UNASSIGNED
from streamkm.entities.timestamps import format_timestamps
from streamkm.entities.transitions import NamesBySegment, list_items, look_up_names
from streamkm.features.ids import normalize_ids
from streamkm.features.schema import Schema
from streamkm.features.string_column import StringColumn
from streamkm.formats.results import Labels
from streamkm.model.arrays import Array

RECORD_FIELDS = ("id", "cluster", "generation", "name", "since", "last_seen")


@dataclass(frozen=True, kw_only=True)
class EntityRecords:
    """n entities as of their partition's event time.

    Attributes:
        schema: The features.
        ids: The canonical ids.
        segments: (n, 2) The cluster, which is `UNASSIGNED` before a first model, and generation.
        names: The name of each one's segment.
        since: (n,) The time of its last transition in epoch seconds; None without event times.
        last_seen: (n,) The time of its last event, likewise.
        features: (n, d) In original units, with NaN for an undefined aggregate.
    """

    schema: Schema
    ids: StringColumn
    segments: Array
    names: Labels
    since: Floats | None
    last_seen: Floats | None
    features: Floats

    @classmethod
    def from_rows(
        cls, partition: EntityPartition, rows: RowIndices, schema: Schema, names: NamesBySegment
    ) -> EntityRecords:
        """Describe the occupied `rows` of `partition`, with the model's segment `names`."""
        table, has_times = partition.table, partition.settings.has_times
        state = table.state[rows]
        segments = state[:, Header.CLUSTER : Header.GENERATION + 1].astype(np.int64)
        labels = look_up_names(segments, names)
        segments[:, 1] = np.maximum(segments[:, 1], ~segments[:, 1])
        return cls(
            schema=schema,
            ids=table.index.get_ids(rows),
            segments=segments,
            names=labels,
            since=state[:, Header.SINCE] if has_times else None,
            last_seen=state[:, Header.LAST_SEEN] if has_times else None,
            features=table.compute_features(rows, partition.state.clock.time),
        )

    def __len__(self) -> int:
        return len(self.segments)

    def to_columns(self) -> dict[str, list[Any]]:
        """Return the JSON values of each field, with one field for each feature column."""
        assigned = (self.segments[:, 0] != UNASSIGNED).tolist()

        def list_if_assigned(values: list[Any]) -> list[Any]:
            return [value if ok else None for value, ok in zip(values, assigned, strict=True)]

        columns = {
            "id": [item.decode(errors="replace") for item in list_items(self.ids)],
            "cluster": list_if_assigned(self.segments[:, 0].tolist()),
            "generation": list_if_assigned(self.segments[:, 1].tolist()),
            "name": [self.names.names[index] for index in self.names.indices.tolist()],
            "since": list_if_assigned(self._list_times(self.since)),
            "last_seen": self._list_times(self.last_seen),
        }
        for name, values in zip(
            list_feature_fields(self.schema), self.features.T.tolist(), strict=True
        ):
            columns[name] = [None if math.isnan(value) else value for value in values]
        return columns

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return one JSON object for each entity."""
        columns = self.to_columns()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _list_times(self, times: Floats | None) -> list[str | None]:
        if times is None:
            return [None] * len(self)
        return list(map(bytes.decode, list_items(format_timestamps(times))))


class EntityStore(Protocol):
    """The stored entities of a model, for `streamkm entities`. Ids are canonical.

    Attributes:
        schema: The features.
    """

    schema: Schema

    def get_entity(self, entity_id: bytes) -> dict[str, Any] | None:
        """Return the result of `find_record`, or None for an unknown id."""

    def iterate_records(self, cluster: int | None) -> Iterator[EntityRecords]:
        """Yield every entity, or those in `cluster`, in chunks of bounded size."""

    def delete_entity(self, entity_id: bytes) -> bool:
        """Delete an entity durably. Return False for an unknown id."""


def parse_entity_id(text: str) -> bytes:
    """Return the canonical form of an id that a user has typed."""
    encoded = msgspec.json.encode(text.encode(errors="backslashreplace").decode())
    return normalize_ids(StringColumn.from_items([encoded])).get_bytes(0)


def list_feature_fields(schema: Schema) -> list[str]:
    """Return the field name of each column. One that is in `RECORD_FIELDS` gets a prefix."""
    return [f"features.{name}" if name in RECORD_FIELDS else name for name in schema.names]


def find_record(
    partition: EntityPartition, entity_id: bytes, schema: Schema, names: NamesBySegment
) -> dict[str, Any] | None:
    """Return the JSON object of one entity of `partition`, or None for an unknown id."""
    rows = partition.table.index.find_rows(StringColumn.from_items([entity_id]))
    if rows[0] == ABSENT:
        return None
    return EntityRecords.from_rows(partition, rows, schema, names).to_dicts()[0]


def iterate_records(
    partition: EntityPartition, schema: Schema, names: NamesBySegment, cluster: int | None
) -> Iterator[EntityRecords]:
    """Yield the entities of `partition`, or those in `cluster`, in chunks of bounded size."""
    table = partition.table
    for start in range(0, table.index.row_count, SLICE_ROWS):
        rows = table.index.list_rows(start, start + SLICE_ROWS)
        if cluster is not None:
            rows = rows[table.state[rows, Header.CLUSTER] == cluster]
        if len(rows):
            yield EntityRecords.from_rows(partition, rows, schema, names)
