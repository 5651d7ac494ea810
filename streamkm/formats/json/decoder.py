"""JSON messages: one object, an array of objects, JSON Lines, or arrays in feature order."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from streamkm.config.features import InputConfig, LimitsConfig
from streamkm.features.batch import Batch, Reject
from streamkm.features.batch_builder import (
    BatchBuilder,
    describe_byte_limit,
    describe_row_limit,
    get_row_limit,
    make_empty_batch,
)
from streamkm.features.raw_fields import build_float_column
from streamkm.features.schema import Schema
from streamkm.features.string_column import QUOTE, Offsets, StringColumn, as_bytes
from streamkm.features.values import (
    BadValueError,
    FloatLiteral,
    format_value,
    lookup_path,
    map_positional_values,
    read_number,
    read_vector,
)
from streamkm.formats import results
from streamkm.formats.decoder import MessageHeaders
from streamkm.formats.json import scanner
from streamkm.formats.json.key_table import KeyTable
from streamkm.formats.json.tokens import encode_token, read_tokens, unquote_object

_CAPACITY_GROWTH = 4  # the factor by which the buffers grow for a message larger than a batch


class JsonDecoder:
    """The `Decoder` for JSON. A compiled scanner reads the plain rows, and Python the others.

    Args:
        schema: The fields to extract.
        settings: The `input` section of the configuration.
        limits: The `limits` section of the configuration.
    """

    needs_headers = has_fixed_cost = False

    def __init__(self, schema: Schema, settings: InputConfig, limits: LimitsConfig) -> None:
        self.schema, self._settings, self._limits = schema, settings, limits
        self._key_table = KeyTable(schema)
        self._row_limit = get_row_limit(schema, limits)

    def decode_batches(
        self,
        values: Sequence[bytes | None],
        max_rows: int = 8192,
        headers: Sequence[MessageHeaders] | None = None,
        keys: Sequence[bytes | None] | None = None,
    ) -> Iterator[Batch]:
        """See `Decoder.decode_batches`."""
        max_bytes = self._limits.message_bytes
        try:
            sizes = np.fromiter(map(len, values), np.int64, len(values))  # type: ignore[arg-type]
        except TypeError:  # a tombstone
            yield from self.decode_batches([value or b"" for value in values], max_rows)
            return
        oversized = np.flatnonzero(sizes > max_bytes).tolist()
        parts: list[Any] = [*values, scanner.PADDING]
        for message in oversized:
            parts[message], sizes[message] = b"", 0
        text, ends = b"\0".join(parts), np.cumsum(sizes + 1) - 1
        if quoted := np.flatnonzero(as_bytes(text)[ends - sizes] == QUOTE).tolist():
            for message in quoted:
                parts[message] = unquote_object(parts[message])
                sizes[message] = len(parts[message])
            text, ends = b"\0".join(parts), np.cumsum(sizes + 1) - 1
        for batch in self._scan_messages(text, ends, max_rows):
            for message in filter(batch.message_range.__contains__, oversized):
                detail = describe_byte_limit(max_bytes)
                batch.rejects.append(Reject(message, None, "too_large", detail, b""))
            batch.rejects = list(_collapse_message_rejects(batch.rejects, values))
            yield batch

    def encode_results(
        self, batch: Batch, fields: results.Fields, max_bytes: int
    ) -> tuple[list[int], list[bytes]]:
        """See `Decoder.encode_results`."""
        return results.encode_json_messages(batch, fields, max_bytes)

    def _scan_messages(self, text: bytes, ends: Offsets, max_rows: int) -> Iterator[Batch]:
        """Decode the messages in `text`. Message i is terminated by a zero byte at `ends[i]`."""
        data, table, start = as_bytes(text), self._key_table, 0
        default_capacity = capacity = max(1, min(max_rows, self._row_limit, len(text)))
        has_invalid_utf8 = not _is_utf8(text)
        while start < len(ends):
            rows = np.empty((capacity, self.schema.width))
            token_spans = np.empty((len(table.token_paths), 2, capacity), np.int64)
            row_info = np.empty(capacity, scanner.ROW_DTYPE)
            row_count, stop = scanner.scan_messages(
                data=data,
                ends=ends if capacity == default_capacity else ends[: start + 1],
                first_message=start,
                keys=table.keys,
                names=table.names,
                max_depth=self._limits.nesting,
                is_numeric=table.is_numeric,
                rows=rows,
                token_spans=token_spans,
                row_info=row_info,
            )
            if stop > start:
                row_info, token_spans = row_info[:row_count], token_spans[..., :row_count]
                if has_invalid_utf8:
                    _mark_invalid_utf8(text, row_info)
                builder = BatchBuilder(self.schema, rows[:row_count])
                yield self._build_batch(text, builder, token_spans, row_info, range(start, stop))
            elif capacity < self._row_limit:  # one message is larger than a batch
                capacity = min(_CAPACITY_GROWTH * capacity, self._row_limit)
                continue
            else:
                stop = start + 1
                reject = Reject(start, None, "too_large", describe_row_limit(capacity), b"")
                yield make_empty_batch(self.schema, range(start, stop), [reject])
            start, capacity = stop, default_capacity

    def _build_batch(
        self,
        text: bytes,
        builder: BatchBuilder,
        token_spans: Offsets,
        row_info: scanner.Structs,
        message_range: range,
    ) -> Batch:
        """Parse the rows that the scanner only delimited, and convert the tokens."""

        def get_original(index: int) -> bytes:
            return text[row_info["start"][index] : row_info["end"][index]].rstrip(b"\r")

        unparsed = np.flatnonzero(row_info["state"])
        token_spans[..., unparsed] = 0
        parsed_tokens: list[bytes] = []
        syntax_errors: list[int] = []
        for index in unparsed.tolist():
            tokens = None
            if row_info["state"][index] == scanner.TOO_DEEP:
                detail = f"It nests deeper than {self._limits.nesting} levels (limits.nesting)."
                builder.reject_rows([index], "too_deep", detail)
            else:
                try:
                    event = json.loads(get_original(index).decode(), parse_float=FloatLiteral)
                except (ValueError, RecursionError) as error:
                    expected = "UTF-8 text" if isinstance(error, UnicodeError) else "valid JSON"
                    builder.reject_rows([index], "malformed", f"It is not {expected}: {error}.")
                    syntax_errors.append(index)
                else:
                    tokens = self._read_event(builder, index, event)
            parsed_tokens += tokens or [b""] * len(token_spans)
        token_columns: dict[str, Any] = {}
        for slot, path in enumerate(self._key_table.token_paths):
            starts, ends = token_spans[slot]
            if path in self.schema.float_paths and not parsed_tokens:
                numbers = builder.rows[:, slot].copy()
                if ((is_missing := np.isnan(numbers)) == (starts == ends)).all():  # no other value
                    token_columns[path] = build_float_column(numbers, is_missing)
                    continue
            token_columns[path] = StringColumn.from_ranges(as_bytes(text), starts, ends)
            if parsed_tokens:
                replacements = parsed_tokens[slot :: len(token_spans)]
                token_columns[path] = token_columns[path].replace_items(unparsed, replacements)
        read_tokens(builder, token_columns, self._settings.date_order)
        # The copies are contiguous, which compiled code requires.
        messages, is_single = row_info["message_index"].copy(), row_info["is_single"].copy()
        if syntax_errors:  # a message with no valid JSON in any row is rejected as a whole
            is_single |= ~np.isin(messages, np.delete(messages, syntax_errors))
        return builder.build_batch(
            message_range,
            message_indices=messages,
            row_indices=row_info["row_index"].copy(),
            is_single=is_single,
            get_original=get_original,
        )

    def _read_event(self, builder: BatchBuilder, index: int, event: Any) -> list[bytes] | None:
        """Fill in row `index` and return its tokens, or reject it and return None."""
        if isinstance(event, list) and not self.schema.is_raw:
            event = map_positional_values(self.schema, event)
        if not isinstance(event, dict):
            expected = "an object"
            if not self.schema.is_raw:
                feature_count = len(self.schema.features)
                expected += f", or an array with a value for each of the {feature_count} features"
            detail = f"It is {format_value(event)}. Send {expected}."
            builder.reject_rows([index], "malformed", detail)
            return None
        tokens = []
        try:
            for feature in self.schema.features:
                value = lookup_path(event, path := feature.path)
                if feature.kind == "number":
                    builder.rows[index, feature.start] = read_number(
                        value, None, feature.absent_markers
                    )
                elif feature.kind == "vector":
                    builder.rows[index, feature.columns] = read_vector(value, feature.width)
            for path in self._key_table.token_paths:
                is_id = path == self.schema.id_field
                tokens.append(encode_token(lookup_path(event, path), is_id=is_id))
        except BadValueError as error:
            builder.reject_rows([index], error.reason, error.describe_field(path))
            return None
        return tokens


def _is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False


def _mark_invalid_utf8(text: bytes, row_info: scanner.Structs) -> None:
    """Leave such rows to Python, because the scanner does not validate the tokens' encoding."""
    spans = row_info[["start", "end", "state"]].tolist()
    for index, (start, end, state) in enumerate(spans):
        if state == scanner.PARSED and not _is_utf8(text[start:end]):
            row_info["state"][index] = scanner.UNPARSED


def _collapse_message_rejects(
    rejects: list[Reject], values: Sequence[bytes | None]
) -> Iterator[Reject]:
    """Sort by message. A message that is rejected as a whole gets one reject, with its value."""
    get_message = attrgetter("message_index")
    for message, group in groupby(sorted(rejects, key=get_message), key=get_message):
        first, *others = group
        if first.row_index is None:
            yield first._replace(original=values[message] or b"")
        else:
            yield from (first, *others)
