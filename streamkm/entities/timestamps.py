"""Formats epoch seconds as ISO 8601, with no Python code for each value."""

import numpy as np

from streamkm.entities.aggregates import Floats
from streamkm.features.string_column import Bytes, Offsets, StringColumn, as_bytes, jit_inline
from streamkm.model.jit import jit_exact

_MAX_TEXT_BYTES = len("-290308-12-21T19:59:05.224192Z")  # the range of int64 microseconds
_ZERO, _MINUS, _TIME_PREFIX, _COLON, _POINT, _UTC = b"0-T:.Z"


def format_timestamps(times: Floats) -> StringColumn:
    """Return each of `times` (n,) in UTC, to the microsecond. Whole seconds have no fraction."""
    microseconds = np.rint(times * 1e6).astype(np.int64)
    days = (microseconds // 86_400_000_000).view("datetime64[D]")
    months = days.astype("datetime64[M]")
    out, offsets = np.empty(_MAX_TEXT_BYTES * len(times), np.uint8), np.zeros(len(times) + 1, int)
    _write_timestamps(
        months.view(np.int64), (days - months).view(np.int64), microseconds, out, offsets
    )
    return StringColumn(as_bytes(out[: offsets[-1]]), offsets)


@jit_inline
def _write_field(separator: int, value: int, width: int, out: Bytes, position: int) -> int:
    """Write `value` in `width` digits, and then `separator`. Return the next position."""
    for index in range(position + width - 1, position - 1, -1):
        out[index], value = _ZERO + value % 10, value // 10
    out[position + width] = separator
    return position + width + 1


@jit_exact
def _write_timestamps(
    months: Offsets, days: Offsets, microseconds: Offsets, out: Bytes, offsets: Offsets
) -> None:
    """Write each timestamp. `months` count from January 1970, and `days` from 0 in the month."""
    position = 0
    for index in range(len(months)):
        year, month = 1970 + months[index] // 12, 1 + months[index] % 12
        seconds, fraction = divmod(microseconds[index] % 86_400_000_000, 1_000_000)
        if year < 0:
            out[position], position, year = _MINUS, position + 1, -year
        year_width = 4 + (year >= 10_000) + (year >= 100_000)
        position = _write_field(_MINUS, year, year_width, out, position)
        position = _write_field(_MINUS, month, 2, out, position)
        position = _write_field(_TIME_PREFIX, 1 + days[index], 2, out, position)
        position = _write_field(_COLON, seconds // 3600, 2, out, position)
        position = _write_field(_COLON, seconds // 60 % 60, 2, out, position)
        position = _write_field(_POINT if fraction else _UTC, seconds % 60, 2, out, position)
        if fraction:
            position = _write_field(_UTC, fraction, 6, out, position)
        offsets[index + 1] = position
