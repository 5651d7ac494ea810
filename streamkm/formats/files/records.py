"""Finds the record boundaries of CSV, which give each reject its row number and its bytes."""

import csv
import re
from typing import NamedTuple

import numpy as np

from streamkm.features.string_column import StringColumn, as_bytes
from streamkm.features.values import is_number
from streamkm.formats.byte_search import find_bytes

QUOTED_CELL = '"(?:[^"]|"")*"'  # RE2 syntax, for pyarrow.compute
MAX_MULTILINE_BYTES = 1 << 20  # a quote that stays open for longer counts as unterminated
_OPEN_QUOTE = '"(?:[^"]++|"")*+'


class Records(NamedTuple):
    """Complete records with their line ends, and the indices of those with an open quote."""

    texts: StringColumn
    unterminated: list[int]


def split_cells(record: bytes, delimiter: str) -> list[str]:
    """Return the stripped cells of one record, to inspect a header or another special row."""
    text = record.decode("utf-8-sig", errors="replace")
    try:
        reader = csv.reader([text], delimiter=delimiter, skipinitialspace=delimiter != " ")
        return [cell.strip() for cell in next(reader, [])]
    except csv.Error:
        return []


def compile_record_pattern(delimiter: str, is_final: bool) -> re.Pattern[bytes]:
    """Match one record. Group 1 is an unterminated cell, and group 2 an incomplete one."""
    separator, spaces = f"\\x{ord(delimiter):02x}", " *+" * (delimiter != " ")
    pending = "(?!)" if is_final else rf"{spaces}{_OPEN_QUOTE}\Z"  # later text may close it
    cell = (
        rf'(?>{spaces}{_OPEN_QUOTE}"{spaces}(?=[{separator}\r\n])'
        rf'|(?!{pending})(?:"(?:[^"\r\n]++|"")*+"|(?!"))[^{separator}\r\n]*+)'
    )
    ending = rf'(?:{cell}|(?!{pending})("[^\r\n]*+))(?:\r\n?|\n)|({pending})'
    return re.compile(rf"(?:{cell}{separator})*(?:{ending})".encode())


def split_records(text: bytes, delimiter: str, width: int, is_final: bool) -> Records:
    """Split whole lines into records, stopping at a quote that later text may still close.

    Args:
        text: Lines that start at a record boundary.
        delimiter: The cell delimiter.
        width: The number of cells in the header.
        is_final: Whether `text` extends to the end of the file.
    """
    data = as_bytes(text)
    line_ends = find_bytes(data, ord("\n"))
    if b"\r" in text:  # one that no line feed follows also ends a line
        returns = find_bytes(data, ord("\r"))
        is_line_end = data.take(returns + 1, mode="clip") != ord("\n")
        line_ends = np.sort(np.append(line_ends, returns[is_line_end]), kind="stable")
    lines = StringColumn(data, np.append(0, line_ends + 1))
    if b'"' not in text:
        return Records(lines, [])
    patterns = [compile_record_pattern(delimiter, final) for final in (is_final, True)]
    is_boundary, open_starts = np.ones(len(lines) + 1, np.bool_), []
    for line in _find_irregular_lines(lines, delimiter):
        if not is_boundary[line]:
            continue
        start, line_end = lines.offsets[line : line + 2].tolist()
        limit = line_end + MAX_MULTILINE_BYTES
        match = patterns[limit < len(text)].match(text, start, limit)
        if match and match[2]:
            is_boundary[line + 1 :] = False
            break
        end = match.end() if match else line_end
        if end > line_end and _contains_rows(text[start:end], delimiter, width):
            end, match = line_end, None
        if not match or match[1]:
            open_starts.append(start)
        is_boundary[line + 1 : lines.offsets.searchsorted(end)] = False
    offsets = lines.offsets[is_boundary]
    return Records(StringColumn(data, offsets), offsets.searchsorted(open_starts).tolist())


def _find_irregular_lines(lines: StringColumn, delimiter: str) -> list[int]:
    """Return the lines with an odd number of quotes, or with a quote that opens inside a cell."""
    quotes = find_bytes(lines.data, ord('"'))
    counts = np.diff(first_quotes := quotes.searchsorted(lines.offsets))
    openers = quotes[(np.arange(len(quotes)) - first_quotes[:-1].repeat(counts)) % 2 == 0]
    inside = openers[~np.isin(lines.data[openers - 1], list(f'{delimiter}"\r\n'.encode()))]
    indices = lines.offsets.searchsorted(inside, side="right") - 1
    return list(np.union1d(np.flatnonzero(counts % 2), indices))


def _contains_rows(record: bytes, delimiter: str, width: int) -> bool:
    """Detect two unrelated quotes: every line is a full row, with numbers in the same columns."""
    lines = [line for line in record.splitlines() if line.strip()]
    if len(lines) < 2 or lines[-1].count(delimiter.encode()) < width - 1:
        return False
    if b'"' in b"".join(lines[1:-1]).replace(b'""', b""):  # several cells; also keeps this linear
        return False
    lines[0], lines[-1] = b"".join(lines[0].rsplit(b'"', 1)), lines[-1].replace(b'"', b"", 1)
    rows = [split_cells(line, delimiter) for line in lines]
    numeric = [index for index, cell in enumerate(rows[0][:width]) if is_number(cell)]
    return all(
        len(row) >= width and 2 * sum(is_number(row[index]) for index in numeric) > len(numeric)
        for row in rows
    )
