"""Splits CSV rows without quotes into columns, several times as fast as pyarrow's parser."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy import uint64
from numpy.typing import NDArray

from streamkm.features.string_column import Bytes, Offsets, StringColumn, get_byte, jit_entry
from streamkm.formats.byte_search import find_bytes
from streamkm.formats.word_operations import move_bytes

_SHORT_CELL_BYTES = 16  # a cell up to this size is copied as one block, which may overrun it
_TILE_ROWS = 64  # rows whose text stays in the CPU cache while each column is copied
_CR, _LF = b"\r\n"


def split_unquoted_rows(
    rows: StringColumn, delimiter: str, width: int, columns: Sequence[int]
) -> list[Any] | None:
    """Return a chunked binary array for each of `columns`, or None if a row has another `width`.

    Args:
        rows: One or more rows, each with its line end. The first starts at offset 0.
        delimiter: The cell delimiter, an ASCII character.
        width: The expected number of cells in a row.
        columns: The indices of the cells to return.
    """
    delimiters = find_bytes(rows.data[: rows.offsets[-1]], ord(delimiter))
    if len(delimiters) != len(rows) * (width - 1):
        return None
    bounds, sums = np.empty((len(rows), width + 1), np.int32), np.zeros(width + 1, np.int64)
    if not _fill_bounds(rows.data, rows.offsets, delimiters, bounds, sums):
        return None
    indices = np.array(columns, np.int64)
    sizes = np.diff(sums)[indices] - len(rows)
    starts = np.cumulative_sum(sizes + _SHORT_CELL_BYTES, include_initial=True)
    out, offsets = np.empty(starts[-1], np.uint8), np.empty((len(columns), len(rows) + 1), np.int32)
    offsets[:, 0] = 0
    _copy_cells(rows.data, bounds, indices, starts, out, offsets)
    cells = (out[start : start + size] for start, size in zip(starts[:-1], sizes, strict=True))
    arrays = (
        pa.Array.from_buffers(pa.binary(), len(rows), [None, *map(pa.py_buffer, buffers)])
        for buffers in zip(offsets, cells, strict=True)
    )
    return [pa.chunked_array([array]) for array in arrays]


@jit_entry
def _fill_bounds(
    data: Bytes, row_offsets: Offsets, delimiters: Offsets, bounds: NDArray[np.int32], sums: Offsets
) -> bool:
    """Store the offset before each cell and after a row's last, and add each column to `sums`.

    Returns:
        Whether each row contains its share of `delimiters`.
    """
    count = bounds.shape[1] - 2
    for row in range(len(bounds)):
        start, end, row_bounds = row_offsets[row], row_offsets[row + 1], bounds[row]
        while end > start and get_byte(data, end - 1) in (_CR, _LF):
            end -= 1
        row_bounds[0], row_bounds[count + 1] = start - 1, end
        for i in range(count):
            row_bounds[i + 1] = delimiters[uint64(row * count + i)]
        if row_bounds[1] < start or row_bounds[count] >= end:
            return False
        for i in range(count + 2):
            sums[i] += row_bounds[i]
    return True


@jit_entry
def _copy_cells(
    data: Bytes,
    bounds: NDArray[np.int32],
    columns: Offsets,
    column_starts: Offsets,
    out: Bytes,
    offsets: NDArray[np.int32],
) -> None:
    for first_row in range(0, len(bounds), _TILE_ROWS):
        for i in range(len(columns)):
            column, column_start, size = uint64(columns[i]), column_starts[i], offsets[i, first_row]
            for row in range(uint64(first_row), uint64(min(first_row + _TILE_ROWS, len(bounds)))):
                start, end = bounds[row, column] + 1, bounds[row, column + uint64(1)]
                if end <= start + _SHORT_CELL_BYTES <= len(data):
                    move_bytes(data, start, out, column_start + size, _SHORT_CELL_BYTES)
                else:
                    move_bytes(data, start, out, column_start + size, end - start)
                size += end - start
                offsets[i, row + uint64(1)] = size
