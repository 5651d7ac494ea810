"""Decodes Arrow IPC messages, and encodes their results as Arrow IPC."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from streamkm.config.features import InputConfig, LimitsConfig
from streamkm.features.batch import Batch, Reject
from streamkm.features.batch_builder import UnreadableMessageError, get_row_limit, make_empty_batch
from streamkm.features.schema import Schema
from streamkm.features.string_column import StringColumn
from streamkm.features.values import format_value
from streamkm.formats.arrow.columns import encode_row_json, read_table
from streamkm.formats.arrow.message import ARROW_ERRORS, END_OF_STREAM, ArrowMessage, open_message
from streamkm.formats.decoder import MessageHeaders
from streamkm.formats.results import Fields, Labels


class ArrowDecoder:
    """The `Decoder` for Arrow IPC.

    Args:
        schema: The fields to extract.
        settings: The `input` section of the configuration.
        limits: The `limits` section of the configuration.
    """

    needs_headers = has_fixed_cost = False

    def __init__(self, schema: Schema, settings: InputConfig, limits: LimitsConfig) -> None:
        self.schema, self._settings, self._limits = schema, settings, limits
        self._row_limit = get_row_limit(schema, limits)

    def decode_batches(
        self,
        values: Sequence[bytes | None],
        max_rows: int = 8192,
        headers: Sequence[MessageHeaders] | None = None,
        keys: Sequence[bytes | None] | None = None,
    ) -> Iterator[Batch]:
        """See `Decoder.decode_batches`.

        Consecutive messages with equal schemas are converted together, because each column has a
        fixed cost.
        """
        pending: list[tuple[int, ArrowMessage]] = []
        rejects: list[Reject] = []
        range_start = row_count = size = 0
        for message, value in enumerate(values):
            try:
                arrow_message = (
                    open_message(value, self._limits, self._row_limit) if value else None
                )
            except UnreadableMessageError as error:
                rejects.append(Reject(message, None, error.reason, error.detail, value or b""))
                continue
            if arrow_message is None or not arrow_message.row_count:
                continue
            row_count, size = row_count + arrow_message.row_count, size + arrow_message.size
            is_full = (
                row_count > min(max_rows, self._row_limit) or size > self._limits.decompressed_bytes
            )
            if pending and (is_full or not arrow_message.schema.equals(pending[0][1].schema)):
                yield from self._convert_messages(
                    values, range(range_start, message), pending, rejects
                )
                pending, rejects, range_start = [], [], message
                row_count, size = arrow_message.row_count, arrow_message.size
            pending.append((message, arrow_message))
        if range_start < len(values):
            yield from self._convert_messages(
                values, range(range_start, len(values)), pending, rejects
            )

    def _convert_messages(
        self,
        values: Sequence[bytes | None],
        message_range: range,
        pending: list[tuple[int, ArrowMessage]],
        rejects: list[Reject],
    ) -> Iterator[Batch]:
        if not pending:
            yield make_empty_batch(self.schema, message_range, rejects)
            return
        messages = [message for message, _ in pending]
        row_counts = [arrow_message.row_count for _, arrow_message in pending]
        try:
            record_batches = [
                record_batch
                for _, arrow_message in pending
                for record_batch in arrow_message.batches
            ]
            table = (
                pa.concat_batches(record_batches) if len(record_batches) > 1 else record_batches[0]
            )
            builder = read_table(self.schema, table, None, self._settings.date_order)
            batch = builder.build_batch(
                message_range,
                message_indices=np.repeat(messages, row_counts),
                row_indices=np.concatenate(list(map(np.arange, row_counts))),
                is_single=np.zeros(table.num_rows, np.bool_),
                get_original=partial(encode_row_json, table),
            )
        except ARROW_ERRORS as error:
            if len(pending) > 1:  # isolate the invalid message
                for index in message_range:
                    yield from (
                        b.shift_messages(index)
                        for b in self.decode_batches(values[index : index + 1])
                    )
                return
            detail = f"Its columns cannot be read: {format_value(str(error))}."
            reject = Reject(messages[0], None, "malformed", detail, values[messages[0]] or b"")
            batch = make_empty_batch(self.schema, message_range, [reject])
        batch.rejects = sorted(batch.rejects + rejects, key=lambda reject: reject.message_index)
        yield batch

    def encode_results(
        self, batch: Batch, fields: Fields, max_bytes: int
    ) -> tuple[list[int], list[bytes]]:
        """See `Decoder.encode_results`."""
        if not len(batch):
            return [], []
        table = pa.record_batch(
            {name: _convert_column(batch, column) for name, column in fields.items()}
        )
        schema_bytes = table.schema.serialize().to_pybytes()
        starts = [
            0,
            *(np.flatnonzero(batch.message_indices[1:] != batch.message_indices[:-1]) + 1).tolist(),
        ]
        pending_ranges = list(zip(starts, [*starts[1:], len(batch)], strict=True))[::-1]
        sources, values = [], []
        while pending_ranges:
            start, stop = pending_ranges.pop()
            value = b"".join(
                [schema_bytes, table.slice(start, stop - start).serialize(), END_OF_STREAM]
            )
            if len(value) > max_bytes and stop - start > 1:
                middle = (start + stop) // 2
                pending_ranges += [(middle, stop), (start, middle)]
            else:
                sources.append(int(batch.message_indices[start]))
                values.append(value)
        return sources, values


def _convert_column(batch: Batch, column: Any) -> Any:
    if isinstance(column, Labels):
        return pa.array(column.names, pa.string()).take(column.indices)
    if isinstance(column, StringColumn):
        return batch.arrow_ids
    if column is None:
        return pa.nulls(len(batch))
    if isinstance(column, int):
        return np.full(len(batch), column, np.int32)
    if column.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
    return column
