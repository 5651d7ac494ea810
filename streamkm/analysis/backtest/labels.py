"""Reads a file's label column, and keeps that column out of the features."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from streamkm.config import Config
from streamkm.errors import ConfigError, InputError
from streamkm.features.raw_fields import RawSchema
from streamkm.features.schema import Schema, format_category, normalize_category
from streamkm.features.values import format_value, is_absent, lookup_path
from streamkm.formats.arrow.columns import read_table
from streamkm.formats.column_names import normalize_name
from streamkm.formats.files.json_lines import parse_row
from streamkm.formats.files.rows import RowBlock, RowFile
from streamkm.formats.transform.transformer import Transformer

log = logging.getLogger(__name__)

NORMAL_CODE = 0
# In the spelling of `normalize_category`. A missing value is normal too.
NORMAL_LABELS = ("0", "false", "f", "no", "n", "normal", "benign", "ok", "nan")
_BLOCK_ROWS = 8192
_MAX_LISTED_LABELS = 10  # in an error message


@dataclass(frozen=True)
class Labels:
    """The label of each of a file's n rows.

    Attributes:
        codes: Shape (n,). An index into `names`, by the row's offset.
        names: Length m. The first spelling of each label. That of NORMAL_CODE is empty.
        is_anomalous: Shape (m,). False for NORMAL_CODE and for each benign label.
    """

    codes: NDArray[np.int32]
    names: list[str]
    is_anomalous: NDArray[np.bool_]


def read_labels(path: Path, column: str, benign: Collection[str], config: Config) -> Labels:
    """Read `column` of every row. Labels that differ only in case or punctuation are equal.

    Args:
        path: The file, in any format that a file run reads.
        column: The column's name, or its path with dots.
        benign: The labels that are not anomalies, besides NORMAL_LABELS.
        config: Supplies the `input` and `limits` sections.

    Raises:
        InputError: No row has the column, a value is not a scalar, a label in `benign` does not
            occur, or every row is anomalous.
    """
    schema, names = RawSchema([column], (), 1), [""]
    codes_by_label = dict.fromkeys(NORMAL_LABELS, NORMAL_CODE)

    @lru_cache(typed=True)  # True equals 1, but is spelled differently
    def encode_label(value: Any) -> int:
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if is_absent(text):
            return NORMAL_CODE
        code = codes_by_label.setdefault(normalize_category(text), len(names))
        if code == len(names):
            names.append(format_category(text))
        return code

    blocks, has_values = [], False
    for block in RowFile(path, config.input, config.limits).read_blocks(_BLOCK_ROWS, schema):
        values = _get_label_values(block, schema, column)
        has_values = has_values or any(value not in (None, "", b"") for value in values)
        blocks.append(np.fromiter(map(encode_label, values), np.int32))
    if not has_values:
        raise InputError(f"No row of {path} has a value in {format_value(column)}. Check --labels.")
    codes = np.concatenate(blocks)

    listing = ", ".join(map(format_value, names[1 : 1 + _MAX_LISTED_LABELS])) or "none"
    is_anomalous = np.arange(len(names)) != NORMAL_CODE
    for label in benign:
        if (code := codes_by_label.get(normalize_category(label))) is None:
            raise InputError(
                f"--benign is {format_value(label)}, but no row has that label. The anomalous "
                f"labels include {listing}."
            )
        is_anomalous[code] = False
    _check_anomalous_share(is_anomalous[codes], column, listing)
    return Labels(codes=codes, names=names, is_anomalous=is_anomalous)


def exclude_label_features(config: Config, column: str) -> Config:
    """Return `config` without the features that read `column`, directly or in SQL.

    Raises:
        ConfigError: `id_field` or `time_field` reads the column, or every feature does.
    """
    schema = Schema.from_config(config)
    settings = {
        setting
        for setting, paths in Transformer(schema, config.limits).paths_by_setting.items()
        if normalize_name(column) in map(normalize_name, paths)
    }
    for setting in settings & {"id_field", "time_field"}:
        raise ConfigError(f"{setting} reads {format_value(column)}. Give --labels another column.")
    excluded = [
        f.name for f in schema.features if {f.setting, f"features.{f.name}.where"} & settings
    ]
    if not excluded:
        return config
    if len(excluded) == len(schema.features):
        raise ConfigError(f"Every feature reads {format_value(column)}, the column of --labels.")
    log.warning("Excluded the features that read the label column: %s.", ", ".join(excluded))
    options = config.features if isinstance(config.features, Mapping) else {}
    features = {name: options.get(name) for name in config.features if name not in excluded}
    return replace(config, features=features)


def _get_label_values(block: RowBlock, schema: RawSchema, column: str) -> list[Any]:
    values: list[Any]
    if isinstance(block, list):
        rows = map(parse_row, block)
        values = [lookup_path(row, column) if isinstance(row, dict) else None for row in rows]
    else:
        values = read_table(schema, block).raw_columns[column].to_pylist()
    for value in values:
        if isinstance(value, list | dict):
            raise InputError(
                f"{format_value(column)} is {format_value(value)}. --labels needs a number, a "
                "boolean or text in each row."
            )
    return values


def _check_anomalous_share(is_anomalous: NDArray[np.bool_], column: str, listing: str) -> None:
    """Detect a label of normal rows that NORMAL_LABELS lacks, such as "legitimate"."""
    if 2 * is_anomalous.sum() <= len(is_anomalous):
        return
    message = (
        f"{is_anomalous.mean():.0%} of the rows have an anomalous label in {format_value(column)}, "
        f"such as {listing}. Name each label of normal rows with --benign."
    )
    if is_anomalous.all():
        raise InputError(message)
    log.warning(message)
