"""A hash index from entity ids to table rows, with open addressing and linear probing."""

import secrets
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamkm.features.ids import hash_texts
from streamkm.features.string_column import Bytes, Offsets, StringColumn, as_bytes
from streamkm.model.jit import jit_exact, jit_with_options

type RowIndices = NDArray[np.int64]

ABSENT = -1
MIN_PREFETCH_ROWS = 1 << 15  # a smaller table stays in the cache
_MAX_LOAD_FACTOR = 0.7
_GROWTH_FACTOR = 1.125  # `resize` reallocates in place, so small steps copy little
_ROW_MASK = np.uint64(0xFFFFFFFF)
_HASH_SHIFT = np.uint64(32)


class _IndexArrays(NamedTuple):
    slots: NDArray[np.uint64]  # 0 if empty, or else a 32-bit hash above the row index plus 1
    id_data: Bytes
    id_starts: Offsets  # by row
    id_lengths: NDArray[np.uint16]  # by row; 0 marks a free row


def ensure_capacity(array: np.ndarray, length: int) -> None:
    """Grow the first axis of an array in place to at least `length`, filling with zeros.

    The caller must hold no view of the array, because its memory can move.
    """
    if len(array) < length:
        new_length = max(length, int(len(array) * _GROWTH_FACTOR))
        array.resize((new_length, *array.shape[1:]), refcheck=False)


class IdIndex:
    """Gives each distinct id a row index. Ids are compared in full, so no two share a row.

    Attributes:
        row_count: One more than the highest row index that has been given out.
    """

    def __init__(self) -> None:
        self._arrays = _IndexArrays(
            slots=np.zeros(16, np.uint64),
            id_data=np.zeros(0, np.uint8),
            id_starts=np.zeros(0, np.int64),
            id_lengths=np.zeros(0, np.uint16),
        )
        self.row_count = 0
        self._free_rows: RowIndices = np.zeros(0, np.int64)
        self._used_bytes = self._garbage_bytes = 0
        # A random seed keeps an input from choosing ids that all probe the same slots.
        self._seed = np.uint64(secrets.randbits(64))

    def __len__(self) -> int:
        return self.row_count - len(self._free_rows)

    def find_rows(self, ids: StringColumn) -> RowIndices:
        """Return the row of each id, or `ABSENT`."""
        return _find_rows(self._arrays, ids.data, ids.offsets, self._hash_ids(ids))

    def insert_ids(self, ids: StringColumn) -> tuple[RowIndices, RowIndices]:
        """Return the row of each id, and the rows that were allocated. No id may be empty."""
        self._reserve(len(ids), int(ids.offsets[-1] - ids.offsets[0]))
        reusable_rows = self._free_rows[: len(ids)]
        unused_rows = np.arange(self.row_count, self.row_count + len(ids) - len(reusable_rows))
        spare_rows = np.concatenate([reusable_rows, unused_rows])
        hashes = self._hash_ids(ids)
        if self.row_count > MIN_PREFETCH_ROWS:
            _prefetch_ids(self._arrays, hashes)
        rows, new_count, self._used_bytes = _insert_ids(
            self._arrays, ids.data, ids.offsets, hashes, spare_rows, self._used_bytes
        )
        self._free_rows = self._free_rows[new_count:]
        self.row_count += max(new_count - len(reusable_rows), 0)
        return rows, spare_rows[:new_count]

    def remove_rows(self, rows: RowIndices) -> None:
        """Erase the ids of these distinct, occupied rows, and free the rows for reuse."""
        ids = self.get_ids(rows)
        _remove_rows(self._arrays, rows, self._hash_ids(ids))
        self._free_rows = np.concatenate([self._free_rows, rows])
        self._garbage_bytes += int(ids.offsets[-1])
        if self._garbage_bytes > self._used_bytes // 2:
            self._compact_id_data()

    def get_ids(self, rows: RowIndices) -> StringColumn:
        """Return the id in each row."""
        data, offsets = _gather_ids(self._arrays, rows)
        return StringColumn(as_bytes(data), offsets)

    def is_occupied(self, rows: RowIndices) -> NDArray[np.bool_]:
        """Return whether each row has an id."""
        return self._arrays.id_lengths[rows] > 0

    def list_rows(self, start: int = 0, stop: int | None = None) -> RowIndices:
        """Return the occupied rows in a range of row indices, in ascending order."""
        return np.flatnonzero(self._arrays.id_lengths[start:stop] > 0) + start

    def _hash_ids(self, ids: StringColumn) -> NDArray[np.uint64]:
        return hash_texts(ids.data, ids.offsets, self._seed) >> _HASH_SHIFT

    def _reserve(self, id_count: int, byte_count: int) -> None:
        arrays = self._arrays
        ensure_capacity(arrays.id_data, self._used_bytes + byte_count)
        ensure_capacity(arrays.id_starts, self.row_count + id_count)
        ensure_capacity(arrays.id_lengths, self.row_count + id_count)
        min_slot_count = int((len(self) + id_count) / _MAX_LOAD_FACTOR)
        if min_slot_count >= len(arrays.slots):
            slots = _rehash_slots(arrays.slots, 1 << min_slot_count.bit_length())
            self._arrays = arrays._replace(slots=slots)

    def _compact_id_data(self) -> None:
        ids = self.get_ids(np.arange(self.row_count))
        self._arrays.id_starts[: self.row_count] = ids.offsets[:-1]
        self._arrays = self._arrays._replace(id_data=ids.data.copy())
        self._used_bytes, self._garbage_bytes = len(ids.data), 0


@jit_exact
def _get_row(entry: np.uint64) -> int:
    """Return the row of a slot's entry, which is `ABSENT` for an empty slot."""
    return int(np.int64(entry & _ROW_MASK)) - 1


@jit_with_options(_nrt=False, forceinline=True)
def _find_slot(arrays: _IndexArrays, data: Bytes, start: int, end: int, id_hash: np.uint64) -> int:
    """Return the slot that holds the id `data[start:end]`, or the empty slot where it belongs."""
    slot_mask = len(arrays.slots) - 1
    slot = int(np.int64(id_hash)) & slot_mask
    while arrays.slots[slot] != 0:
        entry = arrays.slots[slot]
        row = _get_row(entry)
        if entry >> _HASH_SHIFT == id_hash and arrays.id_lengths[row] == end - start:
            shift, is_equal = arrays.id_starts[row] - start, True
            for position in range(start, end):
                is_equal &= arrays.id_data[position + shift] == data[position]
            if is_equal:
                break
        slot = (slot + 1) & slot_mask
    return slot


@jit_exact
def _prefetch_ids(arrays: _IndexArrays, hashes: NDArray[np.uint64]) -> int:
    """Load the slot and the stored id of each hash into the cache. Return an unused sum.

    A lookup is a chain of cache misses. In these loops the misses are independent, so they overlap.
    """
    slots, slot_mask = arrays.slots, np.uint64(len(arrays.slots) - 1)
    positions, total = np.empty(len(hashes), np.int64), 0
    for id_hash in hashes:
        total += _get_row(slots[id_hash & slot_mask])
    for index, id_hash in enumerate(hashes):
        slot = id_hash & slot_mask
        while slots[slot] != 0 and slots[slot] >> _HASH_SHIFT != id_hash:
            slot = (slot + np.uint64(1)) & slot_mask
        positions[index] = max(_get_row(slots[slot]), 0)
    for index, row in enumerate(positions):
        positions[index] = arrays.id_starts[row]
        total += arrays.id_lengths[row]
    for position in positions:
        total += arrays.id_data[min(int(position), len(arrays.id_data) - 1)]
    return total


@jit_exact
def _gather_ids(arrays: _IndexArrays, rows: RowIndices) -> tuple[Bytes, Offsets]:
    offsets = np.zeros(len(rows) + 1, np.int64)
    for index, row in enumerate(rows):
        offsets[index + 1] = offsets[index] + arrays.id_lengths[row]
    data = np.empty(offsets[-1], np.uint8)
    for index, row in enumerate(rows):
        shift = arrays.id_starts[row] - offsets[index]
        for position in range(offsets[index], offsets[index + 1]):
            data[np.uint64(position)] = arrays.id_data[np.uint64(position + shift)]
    return data, offsets


@jit_exact
def _find_rows(
    arrays: _IndexArrays, data: Bytes, offsets: Offsets, hashes: NDArray[np.uint64]
) -> RowIndices:
    rows = np.empty(len(hashes), np.int64)
    for index in range(len(rows)):
        slot = _find_slot(arrays, data, offsets[index], offsets[index + 1], hashes[index])
        rows[index] = _get_row(arrays.slots[slot])
    return rows


@jit_exact
def _insert_ids(
    arrays: _IndexArrays,
    data: Bytes,
    offsets: Offsets,
    hashes: NDArray[np.uint64],
    spare_rows: RowIndices,
    used_bytes: int,
) -> tuple[RowIndices, int, int]:
    """Return each id's row, the number of `spare_rows` taken, and the new `used_bytes`."""
    rows, new_count = np.empty(len(hashes), np.int64), 0
    for index in range(len(rows)):
        start, end = offsets[index], offsets[index + 1]
        slot = _find_slot(arrays, data, start, end, hashes[index])
        if arrays.slots[slot] == 0:
            row, new_count = spare_rows[new_count], new_count + 1
            arrays.slots[slot] = hashes[index] << _HASH_SHIFT | np.uint64(row + 1)
            arrays.id_starts[row], arrays.id_lengths[row] = used_bytes, end - start
            for position in range(start, end):
                arrays.id_data[used_bytes] = data[position]
                used_bytes += 1
        rows[index] = _get_row(arrays.slots[slot])
    return rows, new_count, used_bytes


@jit_exact
def _remove_rows(arrays: _IndexArrays, rows: RowIndices, hashes: NDArray[np.uint64]) -> None:
    """Delete by shifting later entries back, so that no tombstones lengthen the probes."""
    slots, slot_mask = arrays.slots, len(arrays.slots) - 1
    for index, row in enumerate(rows):
        gap = int(np.int64(hashes[index])) & slot_mask
        while _get_row(slots[gap]) != row:
            gap = (gap + 1) & slot_mask
        slot = (gap + 1) & slot_mask
        while slots[slot] != 0:
            probe_length = (slot - np.int64(slots[slot] >> _HASH_SHIFT)) & slot_mask
            if probe_length >= (slot - gap) & slot_mask:
                slots[gap], gap = slots[slot], slot
            slot = (slot + 1) & slot_mask
        slots[gap] = 0
        for position in range(arrays.id_lengths[row]):
            arrays.id_data[arrays.id_starts[row] + position] = 0
        arrays.id_lengths[row] = 0


@jit_exact
def _rehash_slots(old_slots: NDArray[np.uint64], slot_count: int) -> NDArray[np.uint64]:
    slots = np.zeros(slot_count, np.uint64)
    for entry in old_slots:
        if entry != 0:
            slot = np.int64(entry >> _HASH_SHIFT) & (slot_count - 1)
            while slots[slot] != 0:
                slot = (slot + 1) & (slot_count - 1)
            slots[slot] = entry
    return slots
