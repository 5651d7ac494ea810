"""Builds the fields of results and rejects, and encodes results as JSON."""

import base64
import codecs
import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamkm.features.batch import Batch, Reject
from streamkm.features.string_column import Offsets, StringColumn
from streamkm.formats.byte_search import find_bytes
from streamkm.formats.json import writer
lazy from streamkm.model.scorer import Result

MAX_ORIGINAL_BYTES = 16_384  # bytes of a rejected input that its record stores
_MIN_CONSTANT_ROWS = 256  # fewer rows are faster to write than to compare


class Labels(NamedTuple):
    """A column of text in which row i is `names[indices[i]]`."""

    names: Sequence[str | None]
    indices: NDArray[np.integer[Any]]


# An (n,) array, an (n, k) array for a list in each row, JSON texts, or one value for every row.
Fields = dict[str, NDArray[Any] | Labels | StringColumn | int | None]


def build_result_fields(
    batch: Batch, result: Result, generations: NDArray[Any], partition: int, offsets: Offsets
) -> Fields:
    """Return the fields that every result has. Callers add the optional ones.

    Args:
        batch: The decoded events.
        result: The model's output, with one row for each row of `batch`.
        generations: Shape (k,). The generation of each cluster.
        partition: The input partition.
        offsets: Shape (len(batch),). The input offset of each row.
    """
    return {
        "id": batch.ids,
        "cluster": result.cluster,
        "generation": generations.take(result.cluster),
        "distance": result.distance,
        "score": result.score,
        "outlier": result.outlier,
        "partition": partition,
        "offset": offsets,
        "row": batch.row_indices,
    }


def encode_json_lines(fields: Fields) -> bytes:
    """Encode the results as JSON Lines."""
    row_count = next(len(column) for column in fields.values() if isinstance(column, np.ndarray))
    return _write_fields(fields, np.zeros(row_count, np.int64), np.ones(row_count, np.bool_), 0)[1]


def encode_json_messages(
    batch: Batch, fields: Fields, max_bytes: int
) -> tuple[list[int], list[bytes]]:
    """See `Decoder.encode_results`. A single event gives an object, and a batch gives arrays."""
    sources, text = _write_fields(fields, batch.message_indices, batch.is_single, max_bytes)
    ends = find_bytes(text, ord("\n")).tolist()  # several times as fast as `split`
    return sources.tolist(), [text[start + 1 : end] for start, end in pairwise([-1, *ends])]


def _write_fields(
    fields: Fields, message_indices: Offsets, is_single: NDArray[np.bool_], max_bytes: int
) -> tuple[Offsets, bytes]:
    columns: list[writer.PrefixedColumn] = []
    prefix = "{"
    for index, (name, column) in enumerate(fields.items()):
        prefix += f"{',' * (index > 0)}{json.dumps(name)}:"
        if isinstance(column, Labels):
            column = StringColumn.from_items([json.dumps(n).encode() for n in column.names]).take(
                column.indices
            )
        elif isinstance(column, np.ndarray) and _is_constant(column):
            column = column.item(0)
        if column is None or isinstance(column, int):
            prefix += json.dumps(column)
        elif isinstance(column, np.ndarray) and column.ndim == 2:
            columns += [("," if i else f"{prefix}[", items) for i, items in enumerate(column.T)]
            prefix = "]"
        else:
            columns.append((prefix, column))
            prefix = ""
    return writer.write_lines(columns, prefix + "}", message_indices, is_single, max_bytes)


def _is_constant(column: NDArray[Any]) -> bool:
    """Whether all integers or booleans are equal, so that one formatted value serves all rows."""
    is_candidate = (
        column.ndim == 1 and len(column) > _MIN_CONSTANT_ROWS and column.dtype.kind != "f"
    )
    return bool(is_candidate and column[0] == column[-1] and (column == column[0]).all())


def build_reject_record(reject: Reject, source: str, partition: int, offset: int) -> dict[str, Any]:
    """Return the record of a reject, with its input as `original` (UTF-8) or `original_base64`."""
    stored_bytes = reject.original[:MAX_ORIGINAL_BYTES]
    is_truncated = len(stored_bytes) < len(reject.original)
    record: dict[str, Any] = {
        "reason": reject.reason,
        "detail": reject.detail,
        "source": source,
        "partition": partition,
        "offset": offset,
        "row": reject.row_index,
        "size": len(reject.original),
        "truncated": is_truncated,
    }
    try:
        record["original"] = codecs.utf_8_decode(stored_bytes, None, not is_truncated)[0]
    except UnicodeDecodeError:
        record["original_base64"] = base64.b64encode(stored_bytes).decode()
    return record
