"""Reads Parquet and Arrow files as record batches of bounded decoded size."""

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from streamkm.formats.arrow.message import ARROW_ERRORS, FILE_MAGIC, measure_message
from streamkm.formats.arrow.size import MAX_DECODED_BYTES
from streamkm.formats.column_names import require_columns

_MAX_COMPRESSION_RATIO = 1000  # of a unit that is decoded whole and exceeds MAX_DECODED_BYTES
_READ_AHEAD = 4  # batches in one read, which finds each column's dictionary in the CPU cache
_ASSUMED_DELTA_BYTES = 1 << 17  # for a prefix-encoded string, whose length no metadata gives


def read_parquet(
    file: BinaryIO, name: str, paths: Sequence[str], *, all_columns: bool, max_rows: int
) -> Iterator[tuple[Any, float]]:
    """Yield each record batch with the fraction of the file that has been read."""
    file = pa.OSFile(os.dup(file.fileno()))  # read without Python; closed with its last reference
    reader = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    names, metadata, row_count = reader.schema_arrow.names, reader.metadata, 0
    indices = require_columns(names, paths, name, nested=True)
    columns = None if all_columns else [names[index] for index in indices]
    leaves = reader._get_column_indices(columns or names)
    probe = pq.ParquetFile(file, metadata=metadata, read_dictionary=leaves, pre_buffer=False)
    for group in range(metadata.num_row_groups):
        # `RowGroupMetaData.column` aborts the process if the metadata is corrupt. Reading zero
        # rows validates the same metadata, and raises an exception instead.
        next(reader.reader.iter_batches(0, [group], leaves, use_threads=False), None)
        row_bytes = sum(_estimate_row_bytes(probe, group, leaf) for leaf in leaves)
        batch_rows = min(_READ_AHEAD * max_rows, MAX_DECODED_BYTES // 2 // max(row_bytes, 1) + 1)
        chunks, decoded_bytes = map(metadata.row_group(group).column, leaves), 0
        stored_bytes = sum(chunk.total_compressed_size for chunk in chunks)
        for batch in reader.iter_batches(batch_rows, [group], columns, use_threads=False):
            if batch_rows < max_rows:  # long values, which take long to process even in batches
                _check_ratio(decoded_bytes := decoded_bytes + batch.nbytes, stored_bytes)
            row_count += len(batch)
            yield batch, row_count / metadata.num_rows


def _estimate_row_bytes(probe: Any, group: int, leaf: int) -> int:
    """Return the decoded bytes per row of a column chunk, from its metadata and dictionary."""
    row_group, column = probe.metadata.row_group(group), probe.schema.column(leaf)
    chunk, value_bytes = row_group.column(leaf), max(column.length, 8)
    _check_ratio(page_bytes := chunk.total_uncompressed_size, chunk.total_compressed_size)
    if "DELTA_BYTE_ARRAY" in chunk.encodings:
        value_bytes = min(page_bytes, _ASSUMED_DELTA_BYTES)
    elif column.physical_type == "BYTE_ARRAY" and "DICTIONARY" in "".join(chunk.encodings):
        for batch in probe.reader.iter_batches(1, [group], [leaf], use_threads=False):
            value_bytes = max(value_bytes, _get_longest_entry(batch[0]))
            break
    if column.max_repetition_level:  # a single row may hold all the values
        _check_ratio(value_bytes * chunk.num_values, chunk.total_compressed_size)
    return int(page_bytes + value_bytes * chunk.num_values) // max(int(row_group.num_rows), 1)


def _get_longest_entry(array: Any) -> int:
    while array.type.num_fields:
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    if not pa.types.is_dictionary(array.type):
        return 0
    return pc.max(pc.binary_length(array.dictionary)).as_py() or 0


def read_arrow(file: BinaryIO, name: str, paths: Sequence[str]) -> Iterator[tuple[Any, float]]:
    """Yield each record batch with the fraction of the file that has been read."""
    data = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    is_stream = data[: len(FILE_MAGIC)] != FILE_MAGIC
    with suppress(pa.ArrowException):  # the reader below reports corrupt data
        for message in pa.ipc.MessageReader.open_stream(data[0 if is_stream else 8 :]):
            if message.type != "schema":
                _check_message(message)
    reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
    require_columns(reader.schema.names, paths, name, nested=True)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        yield batch, file.tell() / data.size


def _check_message(message: Any) -> None:
    try:
        decoded_bytes = measure_message(message)[1]
    except ARROW_ERRORS as error:
        raise OSError(f"an Arrow message header is corrupt: {error}") from None
    _check_ratio(decoded_bytes, message.body.size)


def _check_ratio(decoded_bytes: int, stored_bytes: int) -> None:
    if decoded_bytes > max(MAX_DECODED_BYTES, _MAX_COMPRESSION_RATIO * stored_bytes):
        raise OSError(f"{stored_bytes:,} bytes expand to {decoded_bytes:,}. Remove long values")
