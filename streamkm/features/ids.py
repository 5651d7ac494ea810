"""The canonical spelling of an entity id, and its hash."""

import json

import numpy as np
from numpy.typing import NDArray

from streamkm.features.string_column import Bytes, Offsets, StringColumn, as_bytes, get_byte
from streamkm.model.jit import jit_exact

_QUOTE, _BACKSLASH, _POINT, _MINUS, _ZERO, _NINE = b'"\\.-09'


def normalize_ids(json_ids: StringColumn) -> StringColumn:
    """Return the UTF-8 text of each id, so that `17850`, `"17850"` and `17850.0` are equal.

    Only an all-zero fraction is stripped: `007` and `1.10` stay as they are.

    Args:
        json_ids: The JSON text of each id. An empty text is a missing id.

    Returns:
        The ids without JSON quoting. A missing id and an empty string are both empty.
    """
    data, offsets, escaped_indices = _trim_ids(json_ids.data, json_ids.offsets)
    ids = StringColumn(as_bytes(data), offsets)
    if not len(escaped_indices):
        return ids
    values = (json.loads(json_ids.get_bytes(index)) for index in escaped_indices.tolist())
    return ids.replace_items(
        escaped_indices, [value.encode(errors="backslashreplace") for value in values]
    )


@jit_exact
def _trim_ids(data: Bytes, offsets: Offsets) -> tuple[Bytes, Offsets, Offsets]:
    """Remove quotes and all-zero fractions. Return the column, and the indices with an escape."""
    out, new_offsets = (
        np.empty(offsets[-1] - offsets[0], np.uint8),
        np.zeros(len(offsets), np.int64),
    )
    escaped_indices, escaped_count = np.empty(len(offsets), np.int64), 0
    for index in range(len(offsets) - 1):
        start, end, has_escape = offsets[index], offsets[index + 1], False
        if end > start and get_byte(data, start) == _QUOTE:
            start, end = start + 1, end - 1
        first_digit = point = start + (end > start and get_byte(data, start) == _MINUS)
        while point < end and _ZERO <= get_byte(data, point) <= _NINE:
            point += 1
        if first_digit < point < end - 1 and get_byte(data, point) == _POINT:
            zeros_end = point + 1
            while zeros_end < end and get_byte(data, zeros_end) == _ZERO:
                zeros_end += 1
            if zeros_end == end:
                end = point
        position = new_offsets[index]
        for source in range(start, end):
            has_escape |= get_byte(data, source) == _BACKSLASH
            out[np.uint64(position)], position = get_byte(data, source), position + 1
        new_offsets[index + 1], escaped_indices[escaped_count] = position, index
        escaped_count += has_escape and start > offsets[index]
    return out[: new_offsets[-1]], new_offsets, escaped_indices[:escaped_count]


def hash_to_unit_interval(texts: StringColumn) -> NDArray[np.float64]:
    """Return a uniform value in (0, 1) for each text, or NaN for an empty one.

    `count_distinct` stores these values, so the function is part of the stored format.
    """
    hashes = hash_texts(texts.data, texts.offsets, np.uint64(0))
    return np.where(texts.lengths > 0, ((hashes >> np.uint64(12)) + 0.5) * 2.0**-52, np.nan)


@jit_exact
def hash_texts(data: Bytes, offsets: Offsets, seed: np.uint64) -> NDArray[np.uint64]:
    """Hash each text with a multiply and xorshift step per byte, then a SplitMix64 finalizer."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for index in range(len(hashes)):
        state = seed + np.uint64(offsets[index + 1] - offsets[index])
        for position in range(offsets[index], offsets[index + 1]):
            state = (state ^ np.uint64(data[position])) * np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(29)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        hashes[index] = state ^ (state >> np.uint64(31))
    return hashes
