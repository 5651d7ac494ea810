"""Fields that a decoder extracts without converting them, as the input of a transform."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa

from streamkm.config.features import FeatureOptions
from streamkm.features.schema import Feature, FeatureKind, Schema
from streamkm.features.string_column import StringColumn, as_bytes

type RawColumn = Any  # an Arrow array, or a `StringColumn` with the JSON text of each value


class _RawFeature(Feature):
    @cached_property
    def kind(self) -> FeatureKind:
        return "raw"


class RawSchema(Schema):
    """Makes a decoder fill `Batch.raw_fields` instead of the matrix, the ids and the times.

    Args:
        paths: The distinct paths to extract.
        numeric_paths: Those that hold numbers, from which a CSV file's decimal mark is detected.
        width: The width of the transformed rows, which bounds the row count of a batch.
        float_paths: Those that are read only as numbers, so that their text is not needed.
    """

    is_raw = True

    def __init__(
        self,
        paths: Iterable[str],
        numeric_paths: Collection[str],
        width: int,
        float_paths: Collection[str] = (),
    ) -> None:
        self.features = [_RawFeature(path, FeatureOptions(), 0) for path in paths]
        self.numeric_paths, self.float_paths = set(numeric_paths), float_paths
        self.width = max(width, len(self.features))
        self.id_field = self.time_field = None


@dataclass(frozen=True, slots=True)
class RawFields:
    """The extracted values of n rows.

    Attributes:
        columns: The n values of each path.
        get_original: Returns the original bytes of a row, for its reject.
    """

    columns: dict[str, RawColumn]
    get_original: Callable[[int], bytes]

    def take(self, index: NDArray[np.intp]) -> RawFields:
        """Return the rows that the integer array `index` selects."""
        columns = {path: column.take(index) for path, column in self.columns.items()}
        return RawFields(columns, lambda row: self.get_original(int(index[row])))


def build_float_column(values: NDArray[np.float64], is_missing: NDArray[np.bool_]) -> RawColumn:
    """Return an Arrow array that shares contiguous `values`, with null where `is_missing`."""
    validity = (
        pa.py_buffer(np.packbits(~is_missing, bitorder="little")) if is_missing.any() else None
    )
    buffers = [validity, pa.py_buffer(np.ascontiguousarray(values, np.float64))]
    return pa.Array.from_buffers(pa.float64(), len(values), buffers)


def concatenate_fields(parts: Sequence[RawFields], row_counts: Sequence[int]) -> RawFields:
    """Concatenate `parts`, whose columns hold JSON text and have the lengths `row_counts`."""
    starts = np.cumsum([0, *row_counts])

    def get_original(row: int) -> bytes:
        index = int(starts.searchsorted(row, side="right")) - 1
        return parts[index].get_original(row - int(starts[index]))

    columns = {
        path: concatenate_strings([part.columns[path] for part in parts])
        for path in parts[0].columns
    }
    return RawFields(columns, get_original)


def concatenate_strings(columns: Sequence[StringColumn]) -> StringColumn:
    """Return the items of all `columns` as one column."""
    data = np.concatenate([c.data[c.offsets[0] : c.offsets[-1]] for c in columns])
    offsets = np.cumsum(np.concatenate([[0], *(column.lengths for column in columns)]))
    return StringColumn(as_bytes(data), offsets)
