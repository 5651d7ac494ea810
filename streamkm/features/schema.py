"""The mapping between the fields of an event and the columns of the feature matrix."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamkm.config.features import (
    OCCURRENCE_AGGREGATES,
    AggregateName,
    FeatureOptions,
    Features,
    FieldExpression,
)
from streamkm.config.model_settings import MAX_COLUMNS
from streamkm.config.worker import LearnFrom
from streamkm.errors import ConfigError, SnapshotError
from streamkm.model.arrays import signed_exp
lazy from streamkm.config import Config

_WORD_SEPARATOR = re.compile(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])")
_ZERO_FRACTION = re.compile(r"^(-?\d+)[.,]0+$")

MAX_BASELINES = 64  # the work for their correlations is quadratic
KEY_PATH = "$key"  # the field that holds the key of a Kafka message
HEADER_PREFIX = "$headers."  # followed by the name of one of its headers

FeatureKind = Literal["number", "boolean", "category", "vector", "raw"]
FeatureValue = float | dict[str, float] | list[float]


class Expression(str):
    """SQL that takes the place of a field's path."""

    __slots__ = ()


def format_category(value: object) -> str:
    """Return the text of a category, which is the same for 3, 3.0 and "3"."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()


def fold_case(value: object) -> str:
    """Return the text of a category, case-folded and in Unicode form NFKC."""
    return unicodedata.normalize("NFKC", format_category(value)).casefold()


def normalize_category(value: object) -> str:
    """Return the canonical spelling of a category.

    "Self-employed", "self employed." and "self_employed" have the same one, as do 3 and "3.0".
    Signs and decimal marks are preserved: "A-" differs from "A", and "1.5" from "15".
    """
    if (word := fold_case(value)).isalnum():
        return word
    visible = "".join(char for char in word if char.isprintable() or char.isspace())
    return (
        _ZERO_FRACTION.sub(r"\1", _WORD_SEPARATOR.sub(" ", visible).strip(' "').rstrip(" ."))
        or word
    )


@dataclass(frozen=True)
class Feature:
    """One configured feature, which occupies `width` matrix columns from the index `start`.

    `aggregate` is that of `options`, or "last" for a plain feature of a model of entities.
    """

    name: str
    options: FeatureOptions
    start: int
    aggregate: AggregateName | None = None

    @cached_property
    def path(self) -> str:
        """The location of the value in an event, with dots for nesting, or its `Expression`."""
        if self.options.expression is not None:
            return Expression(self.options.expression)
        return self.options.path or self.name

    @property
    def setting(self) -> str:
        """The name of the setting that holds `path`."""
        return f"features.{self.name}.{'path' if self.options.expression is None else 'expression'}"

    @property
    def has_field(self) -> bool:
        """Whether a value is read. `count` and `days_since_*` read one only if it is named."""
        is_named = self.options.path is not None or self.options.expression is not None
        return is_named or self.aggregate not in OCCURRENCE_AGGREGATES

    @property
    def aggregate_definition(self) -> tuple[object, ...]:
        """The settings that determine the stored state of the aggregate; empty without one."""
        options = self.options
        if self.aggregate is None and not options.baseline:
            return ()
        durations = options.window_seconds, options.half_life_seconds
        source = self.has_field and self.path
        return self.aggregate, source, options.where, *durations, options.baseline

    @cached_property
    def kind(self) -> FeatureKind:
        """The type of the value. A hashed feature is a category."""
        if self.options.categories or self.options.hash:
            return "category"
        if self.options.vector:
            return "vector"
        return "boolean" if self.options.boolean and not self.is_counted else "number"

    @property
    def is_numeric(self) -> bool:
        """Whether the value is read as one number."""
        return self.kind == "number" and not self.is_counted

    @property
    def is_counted(self) -> bool:
        """Whether the aggregate uses only the presence or the identity of a value of any type."""
        return self.aggregate in (*OCCURRENCE_AGGREGATES, "count_distinct")

    @cached_property
    def width(self) -> int:
        """The number of matrix columns."""
        options = self.options
        return len(options.categories or ()) or options.hash or options.vector or 1

    @property
    def columns(self) -> slice:
        """The indices of the matrix columns."""
        return slice(self.start, self.start + self.width)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The category of each column. Hash buckets are labeled "#0", "#1" and so on."""
        if self.options.hash:
            return tuple(f"#{bucket}" for bucket in range(self.width))
        return tuple(map(format_category, self.options.categories or ()))

    @cached_property
    def codes(self) -> dict[str, int]:
        """The column of each listed category, by its case-folded and its normalized text."""
        indexed_labels = list(enumerate(self.labels))
        return {
            normalize(text): code
            for normalize in (normalize_category, fold_case)
            for code, text in indexed_labels
        }

    @cached_property
    def absent_markers(self) -> frozenset[str]:
        """The strings of the `absent` option, both case-folded and normalized."""
        return frozenset(
            normalize(text)
            for normalize in (normalize_category, fold_case)
            for text in self.options.absent
        )

    @property
    def column_names(self) -> tuple[str, ...]:
        """The name of each column, such as "spend", "plan=free" or "embedding[0]"."""
        if self.kind == "category":
            return tuple(f"{self.name}={text}" for text in self.labels)
        if self.kind == "vector":
            return tuple(f"{self.name}[{index}]" for index in range(self.width))
        return (self.name,)


class _StoredSchema(msgspec.Struct):
    features: dict[str, FeatureOptions]
    id_field: str | FieldExpression | None = None
    time_field: str | FieldExpression | None = None
    where: str | None = None
    explode: tuple[str, ...] = ()
    learn_from: LearnFrom = "auto"


class Schema:
    """The fields that are read from each event, and the matrix columns that they fill.

    Args:
        features: The `features` section of the configuration.
        id_field: The path of the event's id, or its expression.
        time_field: The path of the event's time, or its expression.
        where: The setting `input.where`.
        explode: The paths of the setting `input.explode`.
        learn_from: The setting `model.learn_from`.

    Attributes:
        has_aggregates: Whether `Batch.rows` holds contributions to aggregates.
        learns_from_entities: Whether the model learns from sweeps instead of events.
        width: The number of columns, d.
        column_features: Length d. The feature of each column.
        names: Length d. The name of each column.
        weights: Length d. The weight of each column.
        groups: Length d. The index in `features` of each column's feature.
        baseline_columns: The columns that are compared with their entity's baseline.
        log_mask: Shape (d,). Whether each column holds signed logarithms.

    Raises:
        ConfigError: There are no features, duplicate names or categories, or too many columns.
    """

    is_raw = False  # this and `float_paths` are described in `RawSchema`
    float_paths: Collection[str] = ()

    def __init__(
        self,
        features: Features,
        id_field: str | FieldExpression | None = None,
        time_field: str | FieldExpression | None = None,
        *,
        where: str | None = None,
        explode: tuple[str, ...] = (),
        learn_from: LearnFrom = "auto",
    ) -> None:
        if not features:
            raise ConfigError(
                "No features are named. List them under `features:`, or let `streamkm init FILE` "
                "write a configuration."
            )
        if learn_from == "entities" and id_field is None:
            raise ConfigError("model.learn_from is entities, which needs an id. Set id_field.")
        self.id_field, self.time_field = _to_path(id_field), _to_path(time_field)
        self.where, self.explode, self.learn_from = where, explode, learn_from
        named_options = [
            (name, (features[name] if isinstance(features, Mapping) else None) or FeatureOptions())
            for name in features
        ]
        baseline_count = sum(options.baseline for _, options in named_options)
        if baseline_count and learn_from == "entities":
            raise ConfigError("A baseline applies to events. Set model.learn_from to events.")
        if baseline_count > MAX_BASELINES:
            raise ConfigError(
                f"{baseline_count} features have a baseline, and the limit is {MAX_BASELINES}. "
                "Divide the features among several groups."
            )
        self.has_aggregates = learn_from == "entities" or any(
            options.aggregate or options.baseline for _, options in named_options
        )
        self.learns_from_entities = (
            self.has_aggregates
            and id_field is not None
            and learn_from != "events"
            and not baseline_count
        )
        self.features: list[Feature] = []
        self.width = 0
        for name, options in named_options:
            aggregate = options.aggregate or ("last" if self.learns_from_entities else None)
            self.features.append(Feature(name, options, self.width, aggregate))
            self.width += self.features[-1].width
        if self.width > MAX_COLUMNS:
            raise ConfigError(
                f"The features make {self.width:,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Use fewer features, categories or hash columns."
            )
        _check_distinct((feature.name for feature in self.features), "features")
        for feature in self.features:
            _check_distinct(map(fold_case, feature.labels), f"features.{feature.name}.categories")
        self.column_features = tuple(f for f in self.features for _ in range(f.width))
        self.names = tuple(name for feature in self.features for name in feature.column_names)
        self.weights = tuple(feature.options.weight for feature in self.column_features)
        self.groups = tuple(i for i, f in enumerate(self.features) for _ in range(f.width))
        self.numeric_paths = {feature.path for feature in self.features if feature.is_numeric}
        self.baseline_columns = tuple(f.start for f in self.features if f.options.baseline)
        self.log_mask = np.array([feature.options.log for feature in self.column_features])

    @classmethod
    def from_config(cls, config: Config) -> Schema:
        """Create the schema that `config` defines."""
        return cls(
            config.features,
            config.id_field,
            config.time_field,
            where=config.input.where,
            explode=config.input.explode_paths,
            learn_from=config.model.learn_from,
        )

    @classmethod
    def from_names(cls, names: Iterable[str]) -> Schema:
        """Create a schema of plain numeric features, as for a model that the library saved."""
        return cls(tuple(names))

    @classmethod
    def from_bytes(cls, data: bytes) -> Schema:
        """Deserialize the result of `to_bytes`. Raises SnapshotError if `data` is corrupt."""
        try:
            stored = msgspec.msgpack.decode(data, type=_StoredSchema)
            return cls(
                dict(stored.features),
                stored.id_field,
                stored.time_field,
                where=stored.where,
                explode=stored.explode,
                learn_from=stored.learn_from,
            )
        except (msgspec.DecodeError, ValueError) as error:
            raise SnapshotError(f"The model's feature definitions are corrupt: {error}") from None

    def to_bytes(self) -> bytes:
        """Serialize the schema for a snapshot."""
        features = {feature.name: feature.options for feature in self.features}
        stored = _StoredSchema(
            features=features,
            id_field=_to_setting(self.id_field),
            time_field=_to_setting(self.time_field),
            where=self.where,
            explode=self.explode,
            learn_from=self.learn_from,
        )
        return msgspec.msgpack.encode(stored)

    @cached_property
    def paths(self) -> list[str]:
        """The distinct paths of the features, the id and the time."""
        paths = [*(feature.path for feature in self.features), self.id_field, self.time_field]
        return list(dict.fromkeys(path for path in paths if path is not None))

    @cached_property
    def sources(self) -> dict[str, str]:
        """The path or `Expression` of everything that is read from an event, by setting name."""
        sources = {f.setting: f.path for f in self.features if f.has_field}
        conditions = {f"features.{f.name}.where": f.options.where for f in self.features}
        for setting, condition in (conditions | {"input.where": self.where}).items():
            if condition is not None:
                sources[setting] = Expression(condition)
        for setting, path in (("id_field", self.id_field), ("time_field", self.time_field)):
            if path is not None:
                sources[setting] = path
        return sources

    @property
    def expressions(self) -> dict[str, str]:
        """The `sources` that are SQL."""
        return {name: text for name, text in self.sources.items() if isinstance(text, Expression)}

    @property
    def needs_transform(self) -> bool:
        """Whether events are derived from raw fields, instead of being decoded directly."""
        has_metadata = any(p == KEY_PATH or p.startswith(HEADER_PREFIX) for p in self.paths)
        return bool(self.has_aggregates or self.explode or self.expressions or has_metadata)

    def find_conflict(self, stored: Schema) -> str | None:
        """Return why a model trained with `stored` is incompatible with this schema, or None.

        Paths, weights, policies and the id may change: they do not affect a column's meaning.
        The path of an aggregate may not, because its state would mix two fields.
        """
        if self.names != stored.names:
            old_names = [feature.name for feature in stored.features]
            new_names = [feature.name for feature in self.features]
            if old_names != new_names:
                return (
                    f"its features are {', '.join(old_names)}, and these are {', '.join(new_names)}"
                )
        if self.learns_from_entities != stored.learns_from_entities:
            unit = "entities" if stored.learns_from_entities else "events"
            return f"it learned from {unit}, and this configuration does not (model.learn_from)"
        for old, new in zip(stored.features, self.features, strict=True):
            if (old.column_names, old.options.log) != (new.column_names, new.options.log):
                return f"the options of {new.name} (log, categories, hash or vector) have changed"
            if old.aggregate_definition != new.aggregate_definition:
                return (
                    f"the definition of {new.name} (aggregate, path, expression, where, window, "
                    "half_life or baseline) has changed"
                )
        return None

    def to_original_units(self, rows: ArrayLike) -> NDArray[np.float64]:
        """Return a copy of `rows`, shape (n, d) or (d,), with the log transforms inverted."""
        values = np.array(rows, dtype=np.float64)
        values[..., self.log_mask] = signed_exp(values[..., self.log_mask])
        return values

    def describe_row(self, row: ArrayLike) -> dict[str, FeatureValue]:
        """Return a center or a row, shape (d,), by feature name and in original units.

        A number maps to its value, a boolean to the fraction that is true, a category to the
        fraction of each label, and a vector to a list.
        """
        values: list[float] = self.to_original_units(row).tolist()
        values_by_name: dict[str, Any] = {}
        for feature in self.features:
            feature_values = values[feature.columns]
            if feature.kind == "category":
                values_by_name[feature.name] = dict(
                    zip(feature.labels, feature_values, strict=True)
                )
            else:
                values_by_name[feature.name] = (
                    feature_values if feature.kind == "vector" else feature_values[0]
                )
        return values_by_name


def _to_path(setting: str | FieldExpression | None) -> str | None:
    return Expression(setting.expression) if isinstance(setting, FieldExpression) else setting


def _to_setting(path: str | None) -> str | FieldExpression | None:
    return FieldExpression(str(path)) if isinstance(path, Expression) else path


def _check_distinct(names: Iterable[str], setting: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"{setting} contains {name!r} twice. Remove one.")
