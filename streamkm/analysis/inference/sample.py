"""Reads a bounded sample of events, and decodes it again with a proposed schema."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from streamkm.config import Config
from streamkm.errors import InputError
from streamkm.features.batch import Batch
from streamkm.features.schema import Schema
from streamkm.features.values import FloatLiteral, parse_number
from streamkm.formats.arrow.columns import to_python_rows
from streamkm.formats.files.delimited import ERROR_COLUMN, RAW_COLUMN
from streamkm.formats.files.json_lines import parse_row
from streamkm.formats.files.reader import EventFile
from streamkm.formats.files.rows import RowBlock, RowFile

MAX_ROWS = 50_000
MAX_VALUES = 1_000_000  # ends the sample of wide rows early, to bound memory
_BYTES_PER_VALUE = 64  # about the memory that one short value takes
_BLOCK_ROWS = 8192  # as in a run, which detects the date order from its first block
_SLICE_VALUES = 1 << 18  # values that are converted to Python objects together
_PLAIN_NUMBER = r"^(-?(0|[1-9]\d{0,14})(\.\d+)?)?$"  # or an empty cell
_MAX_EXACT_DIGITS = 15  # in a double
_VARIABLE_SIZE_TYPES = frozenset({dict, list, str, bytes})


class EventSource(Protocol):
    """The events of a file or a topic. It retains the input that an iteration has consumed."""

    def __iter__(self) -> Iterator[Any]:
        """Yield each event as Python objects, and None for each that cannot be read."""

    def decode_batches(self, schema: Schema) -> Iterator[Batch]:
        """Decode the consumed input with the decoder that `streamkm run` uses."""


@dataclass
class Sample:
    """The first events of an input.

    Attributes:
        events: The readable events.
        is_positional: Whether the events are arrays, whose elements are named x0, x1 and so on.
    """

    events: list[dict[str, Any]] = field(default_factory=list)
    is_positional: bool = False

    @property
    def row_count(self) -> int:
        """The number of readable events."""
        return len(self.events)

    @classmethod
    def from_events(cls, values: Iterable[Any], name: str) -> Sample:
        """Sample the first `values`, in which None is an unreadable event.

        Raises:
            InputError: The input, called `name`, has no readable event.
        """
        sample, size, count = cls(), 0, 0
        for count, value in enumerate(chain.from_iterable(map(_split_batch, values)), 1):
            if isinstance(value, list):
                sample.is_positional, value = True, {f"x{i}": item for i, item in enumerate(value)}
            if isinstance(value, dict):
                sample.events.append(value)
                size += _count_values(value)
            if count >= MAX_ROWS or size >= MAX_VALUES:
                break
        if not count:
            raise InputError(f"{name} has no event that can be read. Add rows to it first.")
        if not sample.events:
            raise InputError(f"{name} has no event that can be read. Is input.format right?")
        return sample


def _split_batch(value: Any) -> list[Any]:
    is_batch = isinstance(value, list) and all(isinstance(item, dict | list) for item in value)
    return value if is_batch else [value]


def _count_values(root: dict[str, Any]) -> int:
    """Weigh an event against `MAX_VALUES`, so that long texts also end the sample."""
    count, stack = 0, list[Any]([root])
    while stack:
        item = stack.pop()
        if isinstance(item, str | bytes):
            count += len(item) // _BYTES_PER_VALUE
        else:
            count += len(item)
            children = item.values() if isinstance(item, dict) else item
            if not _VARIABLE_SIZE_TYPES.isdisjoint(map(type, children)):
                stack += [child for child in children if type(child) in _VARIABLE_SIZE_TYPES]
    return count


def read_file_events(path: str | os.PathLike[str], config: Config) -> EventSource:
    """Open the file at `path`, or standard input for "-"."""
    return _FileEvents(RowFile(path, config.input, config.limits))


class _FileEvents:
    """The `EventSource` of a file. It reads the file once, because a pipe cannot be reread."""

    def __init__(self, file: RowFile) -> None:
        self._file, self._row_count = file, 0
        self._blocks: list[RowBlock] = []

    def __iter__(self) -> Iterator[Any]:
        for block in self._file.read_blocks(_BLOCK_ROWS, None):
            self._blocks.append(block)
            step = 1 + _SLICE_VALUES // (1 if isinstance(block, list) else block.num_columns)
            for start in range(0, len(block), step):
                for event in self._parse_rows(block[start : start + step]):
                    self._row_count += 1
                    yield event

    def decode_batches(self, schema: Schema) -> Iterator[Batch]:
        *blocks, last = self._blocks
        blocks.append(last[: self._row_count - sum(map(len, blocks))])
        return _RetainedFile(self._file, blocks, schema).read_batches()

    def _parse_rows(self, block: RowBlock) -> Iterable[Any]:
        if isinstance(block, list):
            return map(parse_row, block)
        if self._file.csv_reader is None:
            return to_python_rows(block)
        table, decimal = block.drop([RAW_COLUMN, ERROR_COLUMN]), self._file.csv_reader.decimals.mark
        names, columns = table.column_names, [_parse_cells(c, decimal) for c in table.columns]
        has_errors = block[ERROR_COLUMN].is_valid().to_pylist()
        return (
            None if has_error else dict(zip(names, cells, strict=True))
            for has_error, cells in zip(has_errors, zip(*columns, strict=True), strict=True)
        )


class _RetainedFile(EventFile):
    """An `EventFile` that decodes the `blocks` which were already read from `file`."""

    def __init__(self, file: RowFile, blocks: list[RowBlock], schema: Schema) -> None:
        super().__init__(file.source, schema, file.settings, file.limits)
        self.csv_reader, self._blocks = file.csv_reader, blocks

    def read_blocks(
        self, max_rows: int, schema: Schema | None, all_columns: bool = False
    ) -> Iterator[RowBlock]:
        return iter(self._blocks)


def _parse_cells(column: Any, decimal: str | None) -> list[Any]:
    """Convert a CSV column to numbers, text and None."""
    if decimal != "," and pc.all(pc.match_substring_regex(column, _PLAIN_NUMBER)).as_py():
        texts = pc.if_else(pc.equal(column, b""), None, column).cast(pa.string())
        has_fraction = pc.any(pc.match_substring(texts, ".")).as_py()
        numbers = texts.cast(pa.float64() if has_fraction else pa.int64())
        return list(numbers.to_pylist() if numbers.null_count else numbers.to_numpy().tolist())
    cells = column.to_pylist()
    values = {cell: _parse_cell(cell.decode(errors="replace"), decimal) for cell in set(cells)}
    return [values[cell] for cell in cells]


def _parse_cell(text: str, decimal: str | None) -> Any:
    """A code stays text if a float would lose its leading zero or its last digits."""
    is_code = text[:2].isdecimal() and (
        text[0] == "0" or (text.isdecimal() and len(text) > _MAX_EXACT_DIGITS)
    )
    number = None if is_code else parse_number(text, decimal)
    return (text or None) if number is None else FloatLiteral(text, number)
