"""Reads CSV and TSV as Arrow tables of text.

Cells stay text, so that an id keeps its leading zeros and an invalid cell rejects only its row.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from streamkm.config.features import InputConfig, LimitsConfig
from streamkm.errors import InputError
from streamkm.features.batch_builder import describe_byte_limit
from streamkm.features.schema import Schema
from streamkm.features.string_column import StringColumn
from streamkm.features.values import is_number
from streamkm.formats.column_names import match_columns, require_columns
from streamkm.formats.files.decimals import DecimalDetector
from streamkm.formats.files.header import Header, find_header
from streamkm.formats.files.records import QUOTED_CELL, split_cells, split_records
from streamkm.formats.files.special_rows import SecondTableDetector, TotalsDetector
from streamkm.formats.files.unquoted_cells import split_unquoted_rows

# Each table ends with these two columns. No header can contain their names.
RAW_COLUMN = "\0raw"  # the bytes of the row
ERROR_COLUMN = "\0error"  # [reason, detail] for an invalid row, and otherwise null
MAX_COLUMNS = 32_768
_CONTEXT_ROWS = 200  # all their cells are inspected when the decimal mark is ambiguous


type _RowErrors = dict[int, tuple[str, str]]


class CsvReader:
    """Reads the columns of `schema`, or all of them. `name` names the file in errors."""

    def __init__(
        self, name: str, schema: Schema | None, settings: InputConfig, limits: LimitsConfig
    ) -> None:
        self._name, self._delimiter = name, settings.delimiter
        self._max_row_bytes = limits.message_bytes
        self._paths, self._features = (schema.paths, schema.features) if schema else ([], [])
        self._numeric_paths = schema.numeric_paths if schema else set()
        self.decimals = DecimalDetector(settings.decimal, name)

    def read_tables(self, blocks: Iterator[bytes], all_columns: bool) -> Iterator[Any]:
        """Yield a table for each block of whole lines, and None for each empty block."""
        text, header = b"", None
        for block in chain(blocks, [None]):
            if block == b"":
                yield None
                continue
            text, is_final = text + (block or b""), block is None
            if header is None:
                text = text.lstrip(b"\r\n")
                header = find_header(
                    text, self._paths, self._delimiter, is_final=is_final, name=self._name
                )
                if header is None:
                    if len(text) > self._max_row_bytes:
                        raise InputError(f"{self._name} has no header within limits.message_bytes.")
                    continue
                self._select_columns(header, all_columns)
                text = text[header.end :]
            records, unterminated = split_records(
                text, header.delimiter, len(header.names), is_final
            )
            if len(records):
                yield self._read_table(records, unterminated, text)
            text = text[records.offsets[-1] :]

    def _select_columns(self, header: Header, all_columns: bool) -> None:
        if len(names := header.names) > MAX_COLUMNS:
            raise InputError(f"{self._name} has more than {MAX_COLUMNS:,} columns.")
        if "\0" in "".join(names):
            raise InputError(f"{self._name} is neither text, Parquet nor Arrow. Save it as CSV.")
        self._header = header
        self._selected_columns = require_columns(names, self._paths, self._name, nested=False)
        if all_columns:
            self._selected_columns = list(
                {name: i for i, name in enumerate(names) if name}.values()
            )
        matches = match_columns(names, self._paths, nested=False)
        self._numeric_columns = sorted({matches[path][0] for path in self._numeric_paths})
        self._decimal_columns = list(
            self._numeric_columns if self._paths else self._selected_columns
        )
        absent_words = {word for feature in self._features for word in feature.absent_markers}
        self._second_table = SecondTableDetector(header, absent_words, self._name)
        self._totals = TotalsDetector(header.delimiter)

    def _read_table(self, records: StringColumn, unterminated: list[int], text: bytes) -> Any:
        """Convert `records`, which are the start of `text`, omitting the blank ones."""
        delimiter, names = self._header.delimiter, self._header.names
        errors = dict.fromkeys(unterminated, ("malformed", "A quote is never closed."))
        for index in np.flatnonzero(records.lengths > self._max_row_bytes + 1).tolist():
            errors[index] = "too_large", describe_byte_limit(self._max_row_bytes)
        is_data = ~_find_blank_records(records, delimiter)
        record_indices = np.flatnonzero(is_data)
        rows = records if is_data.all() else records.take(is_data)
        errors = {int(record_indices.searchsorted(i)): errors[i] for i in errors if is_data[i]}
        columns = self._parse_rows(rows, errors, text) if len(rows) else {}
        if self.decimals.mark is None and columns:
            first_rows = map(rows.get_bytes, range(len(rows))[:_CONTEXT_ROWS])
            self.decimals.update_mark(
                {names[index]: columns[index] for index in self._decimal_columns},
                (split_cells(row, delimiter) for row in first_rows),
                delimiter,
            )
        if not self._numeric_columns and columns:  # none is configured, so use the first row
            cells = split_cells(rows.get_bytes(0), delimiter)
            self._numeric_columns = [i for i in columns if any(map(is_number, cells[i : i + 1]))]
        for column in self._numeric_columns[:1]:
            has_word = np.array(pc.greater_equal(columns[column], b"A") if columns else [], bool)
            has_word[list(errors)] = True
            self._second_table.check_block(records, record_indices[has_word], column)
        for index in self._totals.find_totals(rows, len(names), self.decimals.mark or "."):
            errors[index] = "malformed", "The row summarizes the table, and is not an event."
        details = pa.nulls(len(rows), pa.list_(pa.string()))
        if errors:
            details = pa.array(map(errors.get, range(len(rows))), details.type)
        arrays = {names[index]: column for index, column in columns.items()}
        return pa.table(arrays | {RAW_COLUMN: rows.to_arrow(), ERROR_COLUMN: details})

    def _parse_rows(self, rows: StringColumn, errors: _RowErrors, text: bytes) -> dict[int, Any]:
        """Return the selected columns by index. Rows of the wrong width are added to `errors`."""
        delimiter, names = self._header.delimiter, self._header.names
        separator, width = f"\\x{ord(delimiter):02x}", len(names)
        empty_row = f'""{delimiter * (width - 1)}\n'.encode()
        if errors:
            rows = rows.replace_items(np.array(list(errors)), [empty_row] * len(errors))
        row_array, has_quotes = rows.to_arrow(), bool(errors) or b'"' in text
        if has_quotes and delimiter != " " and b" " in text and (b' "' in text or b'" ' in text):
            # pyarrow recognizes a quote only at the start of a cell, so remove adjacent spaces.
            cell = rf" *({QUOTED_CELL}) *|((?:{QUOTED_CELL})?[^{separator}]*)"
            pattern = rf"(?:{cell})({separator}|[\r\n]+$)"
            row_array = pc.replace_substring_regex(row_array, pattern, r"\1\2\3")
            rows = StringColumn.from_arrow(row_array.cast(pa.binary()))
        with suppress(pa.ArrowInvalid):  # a row has the wrong number of cells
            return self._parse_csv(rows, has_quotes)
        unquoted = pc.replace_substring_regex(row_array, rf"(^|{separator}){QUOTED_CELL}", r"\1")
        counts = np.asarray(pc.count_substring(unquoted, delimiter)) + 1
        min_count = max(index + 1 for index, name in enumerate(names) if name)
        replacements = {}
        for index in np.flatnonzero(counts != width).tolist():
            count, record = counts[index], rows.get_bytes(index).rstrip(b"\r\n")
            kept, *extra = record.rsplit(delimiter.encode(), max(count - width, 0))
            replacements[index] = kept + delimiter.encode() * (width - count) + b"\n"
            if count < min_count or b"".join(extra).strip(b" "):  # only empty cells may differ
                detail = f"The header has {width} cells, and the row has {count}."
                errors[index] = "malformed", detail
                replacements[index] = empty_row
        rows = rows.replace_items(np.array([*replacements]), [*replacements.values()])
        return self._parse_csv(rows, has_quotes=True)  # `empty_row` has them

    def _parse_csv(self, rows: StringColumn, has_quotes: bool) -> dict[int, Any]:
        delimiter, width = self._header.delimiter, len(self._header.names)
        columns = None
        if not has_quotes:
            columns = split_unquoted_rows(rows, delimiter, width, self._selected_columns)
        if columns is None:
            keys = list(map(str, range(width)))
            types = {str(index): pa.binary() for index in self._selected_columns}
            columns = pyarrow.csv.read_csv(
                pa.py_buffer(rows.data[: rows.offsets[-1]]),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(rows.data) + 1, column_names=keys
                ),
                pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes),
                pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types)),
            ).columns
        if self._header.is_padded:
            columns = [pc.replace_substring_regex(column, "^ +| +$", "") for column in columns]
        return dict(zip(self._selected_columns, columns, strict=True))


def _find_blank_records(records: StringColumn, delimiter: str) -> NDArray[np.bool_]:
    """Return whether each record has only delimiters, quotes and whitespace."""
    padding = f'{delimiter}" \r\n'.encode()
    if not np.isin(records.data[records.offsets[:-1]], list(padding)).any():
        return np.zeros(len(records), np.bool_)
    pattern = "^[" + "".join(f"\\x{byte:02x}" for byte in padding) + "]*$"
    return np.asarray(pc.match_substring_regex(records.to_arrow(), pattern))
