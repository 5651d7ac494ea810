"""Adds keys, headers, tombstones and the `Transformer` to the decoder of any format."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from streamkm.config.features import InputConfig
from streamkm.features.batch import Batch, Tombstone
from streamkm.features.schema import HEADER_PREFIX, KEY_PATH, Schema
from streamkm.formats.decoder import Decoder, MessageHeaders
from streamkm.formats.raw_columns import to_arrow
from streamkm.formats.results import Fields
from streamkm.formats.transform.transformer import Transformer


class TransformingDecoder:
    """The `Decoder` for a schema that needs a transform.

    Args:
        schema: The features.
        settings: The `input` section of the configuration.
        transformer: The transformer of `schema`.
        raw_decoder: A decoder of `transformer.raw_schema`.
    """

    has_fixed_cost = True

    def __init__(
        self, schema: Schema, settings: InputConfig, transformer: Transformer, raw_decoder: Decoder
    ) -> None:
        self.schema, self._settings = schema, settings
        self._transformer, self._raw_decoder = transformer, raw_decoder
        self._raw_paths = transformer.raw_schema.paths
        self._header_paths = [path for path in self._raw_paths if path.startswith(HEADER_PREFIX)]
        self.needs_headers = raw_decoder.needs_headers or bool(self._header_paths)

    def decode_batches(
        self,
        values: Sequence[bytes | None],
        max_rows: int = 8192,
        headers: Sequence[MessageHeaders] | None = None,
        keys: Sequence[bytes | None] | None = None,
    ) -> Iterator[Batch]:
        """See `Decoder.decode_batches`."""
        metadata = {}
        if keys is not None and KEY_PATH in self._raw_paths:
            metadata[KEY_PATH] = pa.array(keys, pa.binary())
        for path in self._header_paths if headers is not None else ():
            name = path.removeprefix(HEADER_PREFIX)  # the last header of that name has priority
            cells = [dict(pairs or ()).get(name) for pairs in headers or ()]
            metadata[path] = pa.array(cells, pa.binary())
        tombstones = self._find_tombstones(values, keys or ())
        for raw in self._raw_decoder.decode_batches(values, max_rows, headers):
            for path, column in metadata.items():
                if raw.raw_fields:
                    raw.raw_fields.columns[path] = column.take(raw.message_indices)
            for batch in self._transformer.transform_batch(raw, None, self._settings.date_order):
                batch.tombstones = [t for t in tombstones if t.message_index in batch.message_range]
                batch.rejects = [
                    reject._replace(original=values[reject.message_index] or b"")
                    if reject.row_index is None or not reject.original
                    else reject
                    for reject in batch.rejects
                ]
                is_arrow = self._settings.format == "arrow"
                if is_arrow and batch.ids is not None and batch.arrow_ids is None:
                    batch.arrow_ids = to_arrow(batch.ids)
                yield batch

    def encode_results(
        self, batch: Batch, fields: Fields, max_bytes: int
    ) -> tuple[list[int], list[bytes]]:
        """See `Decoder.encode_results`."""
        return self._raw_decoder.encode_results(batch, fields, max_bytes)

    def _find_tombstones(
        self, values: Sequence[bytes | None], keys: Sequence[bytes | None]
    ) -> list[Tombstone]:
        if not (self.schema.learns_from_entities and None in values):
            return []
        indices = [index for index, key in enumerate(keys) if key and values[index] is None]
        if not indices:
            return []
        ids = self._transformer.read_key_ids(pa.array([keys[i] for i in indices], pa.binary()))
        tombstones = (Tombstone(index, ids.get_bytes(row)) for row, index in enumerate(indices))
        return [tombstone for tombstone in tombstones if tombstone.entity_id]
