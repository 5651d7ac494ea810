"""Reads a raw column as text, JSON, numbers or times. A value depends on no other row."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamkm.config.features import FeatureOptions
from streamkm.features.batch import Reason
from streamkm.features.batch_builder import BatchBuilder
from streamkm.features.raw_fields import RawColumn, RawSchema, build_float_column
from streamkm.features.schema import Feature
from streamkm.features.string_column import BACKSLASH, StringColumn
from streamkm.features.values import decode_text
from streamkm.formats.arrow.columns import fill_ids, fill_times, read_number_column
from streamkm.formats.json.tokens import strip_quotes
from streamkm.formats.numbers import read_numbers

type RowErrors = dict[int, tuple[Reason, str]]


class ColumnConverter:
    """Converts the raw columns of one batch.

    Args:
        decimal: The decimal mark of numbers in text, or None for a point and no digit groups.
        date_order: "dmy" or "mdy", for dates that can be read in both orders.

    Attributes:
        row_errors: The rows with a value that has no text, such as invalid UTF-8.
    """

    def __init__(self, decimal: str | None = None, date_order: str | None = None) -> None:
        self.decimal, self.date_order = decimal, date_order
        self._builder = _make_builder()
        self.row_errors: RowErrors = self._builder.row_errors

    def read_text(self, path: str, column: RawColumn) -> Any:
        """Return an Arrow string array: a string's content, or the JSON text of another value."""
        if isinstance(column, StringColumn):
            return _decode_tokens(column)
        if column.type == pa.binary():
            with suppress(pa.ArrowInvalid):
                return column.cast(pa.string())
            cells, texts = column.to_pylist(), np.full(len(column), None)
            self._builder.read_values(
                path, texts, range(len(cells)), lambda index: decode_text(cells[index])
            )
            return pa.array(texts, pa.string())
        if pa.types.is_floating(column.type):
            return _format_floats(column)
        with suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):
            if not isinstance(column.type, pa.BaseExtensionType):
                return column.cast(pa.string())
        return _decode_tokens(self.read_json(path, column))

    def read_json(self, path: str, column: RawColumn) -> StringColumn:
        """Return the JSON text of each value, which is empty for null."""
        if isinstance(column, StringColumn):
            return column
        if pa.types.is_floating(column.type):
            return StringColumn.from_arrow(_format_floats(column))
        fill_ids(self._builder, path, column)
        assert self._builder.ids is not None
        return self._builder.ids

    def read_numbers(self, path: str, column: RawColumn) -> Any:
        """Return an Arrow float64 array, with null for a missing value and NaN for a bad one."""
        builder, feature = _make_builder(), Feature(path, FeatureOptions(), 0)
        values = read_number_column(builder, feature, to_number_source(column), self.decimal)
        return _mark_bad_values(values, builder.row_errors)

    def read_times(self, path: str, column: RawColumn) -> Any:
        """Return epoch seconds, in the form that `read_numbers` returns."""
        builder = _make_builder()
        fill_times(builder, path, to_arrow(column), self.decimal, self.date_order)
        assert builder.times is not None
        return _mark_bad_values(builder.times, builder.row_errors)


def to_arrow(column: RawColumn) -> Any:
    """Return `column` as an Arrow array. JSON values become text."""
    return _decode_tokens(column) if isinstance(column, StringColumn) else column


def to_number_source(column: RawColumn) -> Any:
    """Return `column` as `to_arrow` does, but as floats if it holds only plain JSON numbers."""
    if isinstance(column, StringColumn):
        values, remaining = read_numbers(column, None)
        if not remaining:
            return _mark_bad_values(values, {})
    return to_arrow(column)


def has_value(column: RawColumn) -> NDArray[np.bool_]:
    """Return whether each value is not null."""
    if isinstance(column, StringColumn):
        return column.lengths > 0
    return np.asarray(column.is_valid()) if column.null_count else np.ones(len(column), np.bool_)


def _make_builder() -> BatchBuilder:
    """Return a builder that only collects the output and the errors of one conversion."""
    return BatchBuilder(RawSchema((), (), 0), np.empty((0, 0)))


def _mark_bad_values(values: NDArray[np.float64], errors: RowErrors) -> Any:
    is_missing = np.isnan(values)
    if errors:
        values = values.copy()
        values[list(errors)], is_missing[list(errors)] = np.nan, False
    return build_float_column(values, is_missing)


def _format_floats(column: Any) -> Any:
    """Return the text of each float. A whole number has no exponent, as it may be an id."""
    is_integer = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**63))
    integers = pc.if_else(is_integer, column, None).cast(pa.int64()).cast(pa.string())
    return pc.coalesce(integers, pc.if_else(is_integer, None, column).cast(pa.string()))


def _decode_tokens(tokens: StringColumn) -> Any:
    texts = strip_quotes(tokens)
    if len(escapes := np.flatnonzero(texts.data == BACKSLASH)):
        indices = np.unique(texts.offsets.searchsorted(escapes, side="right") - 1)
        indices = indices[texts.lengths[indices] < tokens.lengths[indices]]  # only the strings
        strings = json.loads(b"[%b]" % b",".join(map(tokens.get_bytes, indices.tolist())))
        texts = texts.replace_items(
            indices, [string.encode(errors="backslashreplace") for string in strings]
        )
    validity = np.packbits(tokens.lengths > 0, bitorder="little")
    buffers = validity, texts.offsets.astype(np.int32), texts.data
    return pa.Array.from_buffers(pa.string(), len(texts), list(map(pa.py_buffer, buffers)))
