"""The one path from raw fields to events, for every message format and for files."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamkm.config.features import LimitsConfig
from streamkm.features.batch import Batch
from streamkm.features.batch_builder import BatchBuilder, make_empty_batch
from streamkm.features.ids import hash_to_unit_interval, normalize_ids
from streamkm.features.raw_fields import RawColumn, RawSchema
from streamkm.features.schema import KEY_PATH, Expression, Feature, Schema
from streamkm.features.string_column import StringColumn
from streamkm.features.values import BadValueError, format_value
from streamkm.formats.arrow.columns import fill_ids, fill_times, read_features
from streamkm.formats.json.tokens import encode_token
from streamkm.formats.raw_columns import (
    ColumnConverter,
    RowErrors,
    has_value,
    to_arrow,
    to_number_source,
)
from streamkm.formats.transform.explode import Exploder
lazy from streamkm.formats.sql.program import SqlProgram

log = logging.getLogger(__name__)


class Transformer:
    """Explodes, filters and converts the batches that a decoder reads with `raw_schema`.

    Args:
        schema: The features, for which `needs_transform` is true.
        limits: The `limits` section of the configuration.
        allows_floats: Whether `raw_schema` may have `float_paths`. A decoder that concatenates
            raw fields needs them as text.

    Attributes:
        paths_by_setting: The fields that each setting reads, such as "input.where".
        raw_schema: The fields that the decoder must extract.

    Raises:
        ConfigError: An expression is invalid.
    """

    def __init__(self, schema: Schema, limits: LimitsConfig, *, allows_floats: bool = True) -> None:
        self._schema, self._has_warned = schema, False
        self._program = SqlProgram(schema) if schema.expressions else None
        self._plain_paths = {
            setting: path
            for setting, path in schema.sources.items()
            if not isinstance(path, Expression)
        }
        self.paths_by_setting = {setting: [path] for setting, path in self._plain_paths.items()}
        numeric_paths = schema.numeric_paths & set(self._plain_paths.values())
        number_settings = {f.setting for f in schema.features if f.is_numeric}
        text_paths = {p for name, p in self._plain_paths.items() if name not in number_settings}
        if self._program:
            text_paths |= self._program.text_paths
            self.paths_by_setting |= self._program.paths_by_setting
            numeric_paths |= self._program.numeric_paths
        paths = list(dict.fromkeys(p for paths in self.paths_by_setting.values() for p in paths))
        self._exploders: list[Exploder] = []
        for array_path in reversed(schema.explode):
            self._exploders.insert(0, Exploder(array_path, paths, schema.width, limits))
            paths = self._exploders[0].parent_paths
        numeric_paths &= set(paths)
        float_paths = numeric_paths - text_paths if allows_floats and not schema.explode else ()
        self.raw_schema = RawSchema(paths, numeric_paths, schema.width, float_paths)

    def transform_batch(
        self, raw: Batch, decimal: str | None, date_order: str | None
    ) -> Iterator[Batch]:
        """Yield batches of events that together cover the messages of `raw`.

        Args:
            raw: A batch of `raw_schema`.
            decimal: The decimal mark of a CSV file, and otherwise None.
            date_order: "dmy" or "mdy", for dates that can be read in both orders.
        """
        for exploded in self._explode_batch(raw, 0):
            batch = make_empty_batch(self._schema, exploded.message_range)
            if len(exploded):
                batch = self._convert_rows(exploded, ColumnConverter(decimal, date_order))
            elif exploded.filtered_counts:
                batch.blank_fields = {" > ".join(self._schema.explode): "input.explode"}
            batch.filtered_counts += exploded.filtered_counts
            batch.rejects = sorted(
                exploded.rejects + batch.rejects, key=lambda r: (r.message_index, r.row_index or 0)
            )
            self._warn_of_blank_fields(batch)
            yield batch

    def read_key_ids(self, keys: Any) -> StringColumn:
        """Return the canonical entity id of each of `keys`, an Arrow array of message keys.

        That is the key itself, unless the expression of `id_field` reads `$key`.
        """
        converter = ColumnConverter()
        if self._program and KEY_PATH in self._program.paths_by_setting.get("id_field", ()):
            columns = dict.fromkeys(self._program.paths, pa.nulls(len(keys))) | {KEY_PATH: keys}
            keys = self._program.evaluate(columns, len(keys), converter)[0]["id_field"]
        return normalize_ids(converter.read_json(KEY_PATH, keys))

    def _explode_batch(self, batch: Batch, depth: int) -> Iterator[Batch]:
        if depth == len(self._exploders):
            yield batch
            return
        for exploded in self._exploders[depth].explode_batch(batch):
            yield from self._explode_batch(exploded, depth + 1)

    def _convert_rows(self, raw: Batch, converter: ColumnConverter) -> Batch:
        assert raw.raw_fields
        schema, fields, row_count = self._schema, raw.raw_fields, len(raw)
        # 1. The value of each setting, and the rows on which its expression fails.
        values = {setting: fields.columns[path] for setting, path in self._plain_paths.items()}
        failures: dict[str, RowErrors] = {}
        if self._program:
            results, failures = self._program.evaluate(fields.columns, row_count, converter)
            values |= results
        builder = BatchBuilder(schema, np.empty((row_count, schema.width)))
        builder.row_errors |= failures.get("input.where", {}) | converter.row_errors
        # 2. The filters. A filtered row is never rejected, and an undecidable one always is.
        if "input.where" in values:
            builder.filter_rows(~_is_true(values["input.where"]), "where")
        if schema.id_field is not None:
            builder.row_errors = failures.get("id_field", {}) | builder.row_errors
            _fill_ids(builder, schema.id_field, values["id_field"], converter)
            if schema.learns_from_entities and builder.ids is not None:
                builder.filter_rows(normalize_ids(builder.ids).lengths == 0, "no_id")
        # 3. The features and the time.
        columns = [
            self._select_values(feature, builder, values, failures, converter)
            for feature in schema.features
        ]
        builder.row_errors = failures.get("time_field", {}) | builder.row_errors
        builder.row_errors = converter.row_errors | builder.row_errors
        read_features(builder, columns, converter.decimal)
        if schema.time_field is not None:
            times = to_arrow(values["time_field"])
            fill_times(builder, schema.time_field, times, converter.decimal, converter.date_order)
        batch = builder.build_batch(
            raw.message_range,
            message_indices=raw.message_indices,
            row_indices=raw.row_indices,
            is_single=raw.is_single,
            get_original=fields.get_original,
        )
        return replace(batch, blank_fields=self._find_blank_fields(fields.columns))

    def _select_values(
        self,
        feature: Feature,
        builder: BatchBuilder,
        values: dict[str, RawColumn],
        failures: dict[str, RowErrors],
        converter: ColumnConverter,
    ) -> Any:
        """Return the feature's value or contribution, which is null where it does not apply."""
        column, where_setting = values.get(feature.setting), f"features.{feature.name}.where"
        is_plain = feature.setting not in failures and where_setting not in values
        if is_plain and column is not None and not feature.is_counted:
            return _to_feature_source(feature, column)
        is_selected = np.ones(len(builder.rows), np.bool_)
        if where_setting in values:
            is_selected = builder.applicable_rows[feature.name] = _is_true(values[where_setting])
        errors = {i: e for i, e in failures.get(feature.setting, {}).items() if is_selected[i]}
        for index, error in (errors | failures.get(where_setting, {})).items():
            builder.reject_rows([index], *error)
        if column is None:
            return pa.array(np.ones(len(is_selected)), mask=~is_selected)
        if feature.is_counted:
            numbers = _hash_values(feature, column, converter)
            is_selected = is_selected & ~np.isnan(numbers)
            if feature.aggregate != "count_distinct":
                numbers = np.ones(len(numbers))
            return pa.array(numbers, mask=~is_selected)
        column = _to_feature_source(feature, column)
        if is_selected.all():
            return column
        return column.take(pa.array(np.arange(len(column)), mask=~is_selected))

    def _find_blank_fields(self, columns: dict[str, RawColumn]) -> dict[str, str]:
        """Return the fields without any value. Without aggregates, a notice names a plain one."""
        return {
            path: setting
            for setting, paths in self.paths_by_setting.items()
            if setting not in self._plain_paths or self._schema.has_aggregates
            for path in paths
            if not has_value(columns[path]).any()
        }

    def _warn_of_blank_fields(self, batch: Batch) -> None:
        if batch.blank_fields is not None and not self._has_warned:
            self._has_warned = True
            for path, setting in batch.blank_fields.items():
                name = format_value(path)
                log.warning("The input starts with no value for %s. Check %s.", name, setting)


def _to_feature_source(feature: Feature, column: RawColumn) -> Any:
    return to_number_source(column) if feature.kind == "number" else to_arrow(column)


def _is_true(condition: Any) -> NDArray[np.bool_]:
    return np.asarray(condition.fill_null(False))


def _fill_ids(
    builder: BatchBuilder, path: str, column: RawColumn, converter: ColumnConverter
) -> None:
    if not isinstance(column, StringColumn):
        if not pa.types.is_floating(column.type):
            fill_ids(builder, path, column)
            return
        builder.arrow_ids, column = column, converter.read_json(path, column)
    # A result must hold one line of valid JSON, so re-encode what may be compound or not finite.
    indices = np.flatnonzero(column.lengths)
    indices = indices[np.isin(column.data[column.offsets[indices]], list(b"{[NIni-"))]
    tokens = {}
    for index in indices.tolist():
        if not (token := column.get_bytes(index))[1:].isdigit():
            try:
                tokens[index] = encode_token(json.loads(token), is_id=True)
            except ValueError, BadValueError:
                detail = f"{format_value(path)} is {format_value(token)}, which cannot be an id."
                builder.reject_rows([index], "bad_id", detail)
    if tokens:
        column = column.replace_items(np.array(list(tokens)), list(tokens.values()))
    builder.ids = column


def _hash_values(
    feature: Feature, column: RawColumn, converter: ColumnConverter
) -> NDArray[np.float64]:
    """Return the hash of each value's canonical text, or NaN if the value is missing."""
    hashes = hash_to_unit_interval(normalize_ids(converter.read_json(feature.path, column)))
    if feature.absent_markers:
        words = pc.utf8_lower(pc.utf8_trim_whitespace(converter.read_text(feature.path, column)))
        hashes[np.asarray(pc.is_in(words, pa.array(list(feature.absent_markers))))] = np.nan
    return hashes
