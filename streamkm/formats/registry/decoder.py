"""Decodes Avro, Protobuf and JSON Schema messages, which one topic may mix."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamkm.config.features import InputConfig, LimitsConfig
from streamkm.features.batch import Batch, Reject
from streamkm.features.batch_builder import (
    UnreadableMessageError,
    describe_byte_limit,
    get_row_limit,
)
from streamkm.features.raw_fields import concatenate_fields, concatenate_strings
from streamkm.features.schema import Schema
from streamkm.features.string_column import Offsets
from streamkm.formats.decoder import MessageHeaders
from streamkm.formats.json.decoder import JsonDecoder
from streamkm.formats.registry.client import Registry, prepend_schema_header
from streamkm.formats.registry.extract import extract_fields
from streamkm.formats.registry.nodes import NULL_NODE
from streamkm.formats.registry.parser import NULL_VALUE
from streamkm.formats.registry.tree import ValueTree
from streamkm.formats.results import Fields


class _Frames(NamedTuple):
    """For each message its root node and prefix size, which are 0 if it is empty or in `errors`."""

    root_nodes: Offsets
    prefix_sizes: Offsets
    errors: dict[int, UnreadableMessageError]


class RegistryDecoder:
    """The `Decoder` for the formats of a schema registry. Results are JSON.

    An Avro or Protobuf record is one event. Any other message, such as JSON Schema or an Avro
    array of records, is passed as JSON to a `JsonDecoder`.

    Args:
        schema: The fields to extract.
        settings: The `input` section of the configuration.
        limits: The `limits` section of the configuration.
        topic: The input topic.
    """

    needs_headers = has_fixed_cost = True

    def __init__(
        self, schema: Schema, settings: InputConfig, limits: LimitsConfig, topic: str | None = None
    ) -> None:
        self.schema, self._settings, self._limits = schema, settings, limits
        self._registry = Registry(settings.registry, topic, limits)
        self._json_decoder = JsonDecoder(schema, settings, limits)

    def decode_batches(
        self,
        values: Sequence[bytes | None],
        max_rows: int = 8192,
        headers: Sequence[MessageHeaders] | None = None,
        keys: Sequence[bytes | None] | None = None,
    ) -> Iterator[Batch]:
        """See `Decoder.decode_batches`."""
        chunk_size = max(1, min(max_rows, get_row_limit(self.schema, self._limits)))
        for start in range(0, len(values), chunk_size):
            chunk = slice(start, start + chunk_size)
            if headers is not None and any(headers[chunk]):
                framed = list(
                    map(prepend_schema_header, values[chunk], headers[chunk], strict=True)
                )
            else:
                framed = [value or b"" for value in values[chunk]]
            for batch in self._decode_chunk(framed, max_rows):
                batch = batch.shift_messages(start)
                batch.rejects = [
                    reject._replace(original=values[reject.message_index] or b"")
                    if reject.row_index is None
                    else reject
                    for reject in sorted(batch.rejects, key=lambda reject: reject.message_index)
                ]
                yield batch

    def encode_results(
        self, batch: Batch, fields: Fields, max_bytes: int
    ) -> tuple[list[int], list[bytes]]:
        """See `Decoder.encode_results`."""
        return self._json_decoder.encode_results(batch, fields, max_bytes)

    def _read_frames(self, values: list[bytes]) -> _Frames:
        self._registry.expire_cache()
        frames = _Frames(np.zeros(len(values), np.int64), np.zeros(len(values), np.int64), {})
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        is_too_large = sizes > self._limits.message_bytes
        for message in np.flatnonzero(is_too_large).tolist():
            detail = describe_byte_limit(self._limits.message_bytes)
            frames.errors[message] = UnreadableMessageError("too_large", detail)
        # Consecutive messages usually have the same prefix, so only its changes are recorded.
        prefix: bytes | tuple[()] = ()
        run_starts, runs = [0], [(NULL_NODE, 0)]
        for message, value in enumerate(values):
            if value.startswith(prefix):
                continue
            prefix, root_node = (), NULL_NODE
            if value and message not in frames.errors:
                try:
                    prefix, root_node = self._registry.read_frame(value)
                except UnreadableMessageError as error:
                    frames.errors[message] = error
            run_starts.append(message)
            runs.append((root_node, len(prefix)))
        columns = np.repeat(runs, np.diff([*run_starts, len(values)]), axis=0).T
        frames.root_nodes[:], frames.prefix_sizes[:] = np.where(is_too_large, 0, columns)
        return frames

    def _decode_chunk(self, values: list[bytes], max_rows: int) -> Iterator[Batch]:
        frames = self._read_frames(values)
        trees = self._registry.parser.parse_trees(
            values, self._registry.table, frames.root_nodes, frames.prefix_sizes
        )
        for tree in trees:
            start, stop = tree.message_range.start, tree.message_range.stop
            is_json = frames.root_nodes[start:stop] == NULL_NODE
            is_json &= frames.prefix_sizes[start:stop] > 0
            texts = [b""] * len(tree.message_range)
            for index, size in zip(
                np.flatnonzero(is_json).tolist(),
                frames.prefix_sizes[start:stop][is_json].tolist(),
                strict=True,
            ):
                texts[index] = values[start + index][size:]
            errors = frames.errors | tree.errors
            for batch in self._decode_tree(tree, texts, errors, max_rows):
                batch.rejects += [
                    Reject(message, None, error.reason, error.detail, b"")
                    for message, error in errors.items()
                    if message in batch.message_range
                ]
                yield batch

    def _decode_tree(
        self,
        tree: ValueTree,
        texts: list[bytes],
        errors: dict[int, UnreadableMessageError],
        max_rows: int,
    ) -> Iterator[Batch]:
        """Decode the messages of `tree`, and the JSON `texts` among them. Adds to `errors`."""
        is_record = np.zeros(len(tree.message_range), np.bool_)
        for node, indexes in tree.group_by_node(tree.roots):
            is_record[indexes] = node.is_plain_record
        for index in np.flatnonzero(~is_record & (tree.roots != NULL_VALUE)).tolist():
            try:
                texts[index] = json.dumps(tree.to_python(tree.roots[index])).encode()
            except UnreadableMessageError as error:
                errors[tree.message_range[index]] = error
        records = np.flatnonzero(is_record)
        if len(records) and not any(texts):
            yield self._extract_batch(tree, records, tree.message_range)
            return
        for json_batch in self._json_decoder.decode_batches(texts, max_rows):
            first, last = np.searchsorted(
                records, [json_batch.message_range.start, json_batch.message_range.stop]
            )
            batch = json_batch.shift_messages(tree.message_range.start)
            if first < last:
                _merge_batch(
                    batch, self._extract_batch(tree, records[first:last], batch.message_range)
                )
            yield batch

    def _extract_batch(self, tree: ValueTree, records: Offsets, message_range: range) -> Batch:
        builder = extract_fields(self.schema, tree, tree.roots[records], self._settings.date_order)
        return builder.build_batch(
            message_range,
            message_indices=tree.message_range.start + records,
            row_indices=np.zeros_like(records),
            is_single=np.ones(len(records), np.bool_),
            get_original=lambda _: b"",  # `decode_batches` adds the message's value
        )


def _merge_batch(batch: Batch, other: Batch) -> None:
    """Add to `batch` the other messages of its range, keeping the rows in message order."""
    if batch.raw_fields and other.raw_fields:
        parts = [batch.raw_fields, other.raw_fields]
        batch.raw_fields = concatenate_fields(parts, [len(batch), len(other)])
    else:  # `batch` has no rows if it rejects a message with too many
        batch.raw_fields = other.raw_fields
    for name in ("rows", "message_indices", "row_indices", "is_single", "times"):
        if (column := getattr(batch, name)) is not None:
            setattr(batch, name, np.concatenate([column, getattr(other, name)]))
    if batch.ids is not None and other.ids is not None:
        batch.ids = concatenate_strings([batch.ids, other.ids])
    batch.missing_counts, batch.rejects = (
        batch.missing_counts + other.missing_counts,
        batch.rejects + other.rejects,
    )
    batch.keep_rows(np.argsort(batch.message_indices, kind="stable"))
