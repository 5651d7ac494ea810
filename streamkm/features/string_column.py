"""A column of byte strings in one buffer, which compiled code and Arrow can both read."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray
lazy import pyarrow as pa

from streamkm.model.jit import jit_with_options

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]

# Compiles a function that Python calls. It may not allocate: reference counting is disabled,
# because it would cost more than the work of these functions.
jit_entry = jit_with_options(_nrt=False)


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only compiled code calls, and inline it there.

    Unlike `numba.njit`, this does not compile it again for each constant argument.
    """
    return register_jitable(_nrt=False, error_model="numpy", forceinline=True)(function)


QUOTE, BACKSLASH = b'"\\'


def as_bytes(data: Any) -> Bytes:
    """Return a read-only view, so that each function is compiled for one buffer type."""
    array = np.frombuffer(data, np.uint8)
    array.flags.writeable = False
    return array


@jit_inline
def get_byte(data: Bytes, i: int) -> int:
    """Return `data[i]`. The unsigned index avoids the check for a negative one."""
    return np.int64(data[np.uint64(i)])  # type: ignore[return-value]


@jit_inline
def copy_bytes(data: Bytes, start: int, end: int, out: Bytes, position: int) -> int:
    """Copy `data[start:end]` to `out[position:]`, and return the position after it."""
    for i in range(end - start):
        out[np.uint64(position + i)] = data[np.uint64(start + i)]
    return position + end - start


@jit_entry
def _gather_bytes(data: Bytes, starts: Offsets, ends: Offsets, out: Bytes) -> None:
    position = 0
    for i in range(len(starts)):
        position = copy_bytes(data, starts[i], ends[i], out, position)


@jit_entry
def _pad_strings(data: Bytes, starts: Offsets, ends: Offsets, width: int, out: Bytes) -> None:
    for i in range(len(starts)):
        if ends[i] - starts[i] <= width:
            copy_bytes(data, starts[i], ends[i], out, i * width)


@jit_entry
def _quote_strings(data: Bytes, offsets: Offsets, out: Bytes, new_offsets: Offsets) -> bool:
    """Quote each non-empty string. Returns False if any needs an escape."""
    position = 0
    for i in range(len(offsets) - 1):
        if offsets[i] < offsets[i + 1]:
            for j in range(offsets[i], offsets[i + 1]):
                if (
                    get_byte(data, j) < 32
                    or get_byte(data, j) == QUOTE
                    or get_byte(data, j) == BACKSLASH
                ):
                    return False
            out[position] = QUOTE
            position = copy_bytes(data, offsets[i], offsets[i + 1], out, position + 1) + 1
            out[position - 1] = QUOTE
        new_offsets[i + 1] = position
    return True


@dataclass(frozen=True, slots=True)
class StringColumn:
    """A string column: item i is `data[offsets[i]:offsets[i + 1]]`. An empty item means null."""

    data: Bytes
    offsets: Offsets

    @classmethod
    def from_items(cls, items: Sequence[bytes]) -> StringColumn:
        """Create a column from byte strings."""
        return cls(as_bytes(b"".join(items)), np.cumsum([0, *map(len, items)], dtype=np.int64))

    @classmethod
    def from_ranges(cls, data: Bytes, starts: Offsets, ends: Offsets) -> StringColumn:
        """Create a column whose item i is a copy of `data[starts[i]:ends[i]]`."""
        offsets = np.zeros(len(starts) + 1, np.int64)
        np.cumsum(ends - starts, out=offsets[1:])
        out = np.empty(offsets[-1], np.uint8)
        _gather_bytes(data, np.ascontiguousarray(starts), np.ascontiguousarray(ends), out)
        return cls(as_bytes(out), offsets)

    @classmethod
    def from_arrow(cls, column: Any) -> StringColumn:
        """Create a column from an Arrow array of type string or binary."""
        if column.null_count:
            column = column.fill_null("")
        _, offsets, data = column.buffers()
        new_offsets = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
        return cls(as_bytes(data or b""), new_offsets.astype(np.int64))

    def to_arrow(self) -> Any:
        """Return an Arrow array of type large_binary that shares this memory."""
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Offsets:
        """The size of each item in bytes."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def is_ascii(self) -> bool:
        """Whether every item is ASCII."""
        return bool(self.data[self.offsets[0] : self.offsets[-1]].max(initial=0) < 128)

    def take(self, index: NDArray[Any]) -> StringColumn:
        """Return the items that an integer array or a mask selects."""
        return StringColumn.from_ranges(
            self.data, self.offsets[:-1][index], self.offsets[1:][index]
        )

    def take_padded(self, index: NDArray[Any], width: int) -> NDArray[np.bytes_]:
        """Return the items at `index` as strings of `width` bytes. A longer item becomes empty."""
        starts, ends = self.offsets[:-1][index], self.offsets[1:][index]
        out = np.zeros(len(starts) * width, np.uint8)
        _pad_strings(self.data, starts, ends, width, out)
        return out.view(f"S{width}")

    def replace_items(self, index: NDArray[Any], items: Sequence[bytes]) -> StringColumn:
        """Return a copy in which `items` replace the items at `index`."""
        replacements = StringColumn.from_items(items)
        starts, ends = self.offsets[:-1].copy(), self.offsets[1:].copy()
        new_offsets = replacements.offsets + len(self.data)
        starts[index], ends[index] = new_offsets[:-1], new_offsets[1:]
        return StringColumn.from_ranges(
            as_bytes(np.concatenate([self.data, replacements.data])), starts, ends
        )

    def get_bytes(self, index: int) -> bytes:
        """Return one item as bytes."""
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()

    def parse_item(self, index: int) -> Any:
        """Return one item, parsed as JSON."""
        return json.loads(self.get_bytes(index) or b"null")

    def quote_items(self) -> StringColumn:
        """Return the items, which must be UTF-8, as JSON strings."""
        out = np.empty(self.offsets[-1] - self.offsets[0] + 2 * len(self), np.uint8)
        new_offsets = np.zeros(len(self) + 1, np.int64)
        if _quote_strings(self.data, self.offsets, out, new_offsets):
            return StringColumn(as_bytes(out), new_offsets)
        texts = map(self.get_bytes, range(len(self)))
        return StringColumn.from_items(
            [text and json.dumps(text.decode()).encode() for text in texts]
        )
