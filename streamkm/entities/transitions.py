"""Changes of membership, and the JSON records that report them."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

import numpy as np

from streamkm.entities.aggregates import Floats
from streamkm.entities.table import UNASSIGNED
from streamkm.entities.timestamps import format_timestamps
from streamkm.features.string_column import StringColumn
from streamkm.formats.json.writer import format_integers
from streamkm.formats.results import Fields, Labels, encode_json_lines
from streamkm.model.arrays import Array

type NamesBySegment = Mapping[tuple[int, int], str]  # by (cluster, generation)


class Cause(IntEnum):
    """Why an entity changed its segment. A record has the name in lower case."""

    FIRST = 0
    EVENT = 1
    TIME = 2
    MODEL = 3
    EXPIRED = 4


@dataclass(frozen=True, kw_only=True)
class Transitions:
    """n transitions in the order in which they happened. One entity may have several.

    Either all of them are expirations, or none is.

    Attributes:
        ids: The canonical ids.
        times: (n,) Epoch seconds, or None if the events have no time.
        from_segments: (n, 2) The old cluster and generation; the cluster is `UNASSIGNED` if none.
            A generation of a replaced model is stored as its complement.
        to_segments: (n, 2) The new ones, likewise.
        causes: (n,) Values of `Cause`.
        names: The names of the segments.
    """

    ids: StringColumn
    times: Floats | None
    from_segments: Array
    to_segments: Array
    causes: Array
    names: NamesBySegment

    def __len__(self) -> int:
        return len(self.causes)

    def list_keys(self) -> list[bytes]:
        """Return the message key of each transition: its entity's id."""
        return list_items(self.ids)

    def encode_json_lines(self) -> bytes:
        """Return one line for each transition. `splitlines` gives the message values."""
        fields: Fields = {"id": self.ids.quote_items(), "time": self._encode_times()}
        fields |= _build_segment_fields("from_", self.from_segments, self.names)
        fields |= _build_segment_fields("to_", self.to_segments, self.names)
        fields["cause"] = Labels([cause.name.lower() for cause in Cause], self.causes)
        return encode_json_lines(fields)

    def encode_segments(self) -> list[bytes | None]:
        """Return each entity's new value in the segments topic: JSON, or None for a tombstone."""
        if (self.causes == Cause.EXPIRED).all():
            return [None] * len(self)
        fields: Fields = {"id": self.ids.quote_items()}
        fields |= _build_segment_fields("", self.to_segments, self.names)
        fields["since"] = self._encode_times()
        return [*encode_json_lines(fields).splitlines()]

    def _encode_times(self) -> StringColumn | None:
        return None if self.times is None else format_timestamps(self.times).quote_items()


def list_items(column: StringColumn) -> list[bytes]:
    """Return the items of `column`."""
    data = column.data.tobytes()
    return [data[start:end] for start, end in pairwise(column.offsets.tolist())]


def look_up_names(segments: Array, names: NamesBySegment) -> Labels:
    """Return the name of each of `segments` (n, 2), or None where it has none."""
    indices = np.zeros(len(segments), np.intp)
    for index, (cluster, generation) in enumerate(names, 1):
        indices[(segments[:, 0] == cluster) & (segments[:, 1] == generation)] = index
    return Labels([None, *names.values()], indices)


def _build_segment_fields(prefix: str, segments: Array, names: NamesBySegment) -> Fields:
    is_assigned = segments[:, 0] != UNASSIGNED
    fields: Fields = {}
    for name, values in zip(("cluster", "generation"), segments.T, strict=True):
        values = np.maximum(values, ~values)
        if is_assigned.all():
            fields[prefix + name] = values
            continue
        texts = format_integers(values)
        starts = texts.offsets[:-1]
        ends = starts + texts.lengths * is_assigned  # an empty text is null
        fields[prefix + name] = StringColumn.from_ranges(texts.data, starts, ends)
    return fields | {prefix + "name": look_up_names(segments, names)}
