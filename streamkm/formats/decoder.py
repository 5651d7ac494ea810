"""The interface of a message decoder, and the factory that selects one by `input.format`."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from streamkm.config.features import InputConfig, LimitsConfig
from streamkm.errors import ConfigError
from streamkm.features.batch import Batch
from streamkm.features.schema import Schema
from streamkm.formats.results import Fields
lazy from streamkm.formats.arrow.decoder import ArrowDecoder
lazy from streamkm.formats.json.decoder import JsonDecoder
lazy from streamkm.formats.registry.decoder import RegistryDecoder
lazy from streamkm.formats.transform.decoder import TransformingDecoder
lazy from streamkm.formats.transform.transformer import Transformer

type MessageHeaders = Sequence[tuple[str, bytes | None]] | None
"""The Kafka headers of one message, as (name, value) pairs."""


class Decoder(Protocol):
    """Converts Kafka message values to batches, and results to message values.

    Attributes:
        schema: The fields of the batches.
        needs_headers: Whether `decode_batches` reads its `headers` argument. If not, a consumer
            can skip the cost of extracting them.
        has_fixed_cost: Whether a batch costs so much, whatever its size, that a consumer should
            decode the messages of all its partitions together.
    """

    schema: Schema
    needs_headers: bool
    has_fixed_cost: bool

    def decode_batches(
        self,
        values: Sequence[bytes | None],
        max_rows: int = 8192,
        headers: Sequence[MessageHeaders] | None = None,
        keys: Sequence[bytes | None] | None = None,
    ) -> Iterator[Batch]:
        """Decode every value, in order. Invalid input becomes rejects.

        Args:
            values: The message values. Tombstones and empty values are skipped.
            max_rows: The target row count of a batch. A message is never split.
            headers: The headers of each message in `values`, or None if no message has any.
            keys: The key of each message in `values`, or None if the source has no keys.

        Yields:
            Batches whose `message_range`s are consecutive and cover `range(len(values))`.

        Raises:
            TransportError: The schema registry is unavailable. Call again with the values that
                no yielded batch covers.
        """

    def encode_results(
        self, batch: Batch, fields: Fields, max_bytes: int
    ) -> tuple[list[int], list[bytes]]:
        """Encode the results of a batch as message values.

        Args:
            batch: The decoded batch.
            fields: The result columns, with one row for each row of `batch`.
            max_bytes: The size above which the results of one input message are split.

        Returns:
            For each output message the index of its input message, and the output values.
        """


def make_decoder(
    schema: Schema, settings: InputConfig, limits: LimitsConfig, topic: str | None = None
) -> Decoder:
    """Create the decoder for `settings.format`. A decoder is not thread-safe.

    Args:
        schema: The fields to extract.
        settings: The `input` section of the configuration.
        limits: The `limits` section of the configuration.
        topic: The input topic. A schema registry uses its subject to select the schema context.

    Raises:
        ConfigError: The format needs a package that is not installed, or a setting is invalid.
    """
    if not schema.needs_transform:
        return _make_format_decoder(schema, settings, limits, topic)
    transformer = Transformer(schema, limits, allows_floats=settings.format == "json")
    raw_decoder = _make_format_decoder(transformer.raw_schema, settings, limits, topic)
    return TransformingDecoder(schema, settings, transformer, raw_decoder)


def _make_format_decoder(
    schema: Schema, settings: InputConfig, limits: LimitsConfig, topic: str | None
) -> Decoder:
    if settings.format == "json":
        return JsonDecoder(schema, settings, limits)
    if settings.format == "arrow":
        return ArrowDecoder(schema, settings, limits)
    try:
        return RegistryDecoder(schema, settings, limits, topic)
    except ImportError as error:
        raise ConfigError(
            f"input.format {settings.format} needs {error.name}. Install streamkm[registry]."
        ) from None
