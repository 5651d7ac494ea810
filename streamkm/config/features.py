"""The sections for the features, the input format and the input limits."""

import codecs
import math
from typing import Literal

from streamkm.config.base import Duration, Secret, Section, parse_positive_duration
from streamkm.errors import ConfigError

FileFormat = Literal["csv", "jsonl", "parquet", "arrow", "xlsx"]
AggregateName = Literal[
    "count",
    "sum",
    "mean",
    "std",
    "min",
    "max",
    "last",
    "count_distinct",
    "days_since_last",
    "days_since_first",
]

OCCURRENCE_AGGREGATES = ("count", "days_since_last", "days_since_first")  # these need no value
_DECAYING_AGGREGATES = ("count", "sum", "mean", "std")


class FieldExpression(Section, frozen=True):
    """An `id_field` or a `time_field` that SQL computes."""

    expression: str


class FeatureOptions(Section, frozen=True, omit_defaults=True):
    """A feature is a number unless `boolean`, `categories`, `hash` or `vector` says otherwise."""

    path: str | None = None  # where the value is, with dots for nesting; the name by default
    log: bool = False
    weight: float = 1.0
    boolean: bool = False
    categories: tuple[str | int | bool, ...] | None = None
    hash: int | None = None  # columns to hash categories into
    vector: int | None = None  # the vector's length
    missing: Literal["impute", "reject"] | float = "impute"
    absent: tuple[str, ...] = ()  # additional strings that mean a missing value, such as "unknown"
    expression: str | None = None  # SQL that computes the value, in place of `path`
    where: str | None = None  # SQL; the value is missing unless this is true
    aggregate: AggregateName | None = None
    window: str | None = None  # a duration
    half_life: str | None = None  # a duration
    baseline: bool = False  # open incidents when the value leaves its entity's usual range

    def __post_init__(self) -> None:
        encodings = [
            name for name in ("categories", "hash", "vector") if getattr(self, name) is not None
        ]
        if not isinstance(self.missing, str) and (encodings or not math.isfinite(self.missing)):
            raise ConfigError("missing is impute, reject or, for a number, a finite value to use.")
        encodings += [name for name in ("boolean", "log") if getattr(self, name)]
        if len(encodings) > 1:
            raise ConfigError(f"{' and '.join(encodings)} are mutually exclusive. Keep one.")
        if not 0 < self.weight <= 1e6:
            raise ConfigError(f"weight is {self.weight}. It must be above 0 and at most 1000000.")
        if self.categories == ():
            raise ConfigError("categories is empty. List the values, or use hash.")
        for name, minimum in (("hash", 2), ("vector", 1)):
            if (size := getattr(self, name)) is not None and size < minimum:
                raise ConfigError(f"{name} is {size}. It must be at least {minimum}.")
        if self.path is not None and self.expression is not None:
            raise ConfigError("path and expression are mutually exclusive. Keep one.")
        if self.baseline and (self.categories or self.hash or self.vector):
            raise ConfigError(
                "baseline needs a number or a boolean. Remove it, or categories, hash and vector."
            )
        self._check_aggregate()

    def _check_aggregate(self) -> None:
        for name in ("window", "half_life"):
            if (duration := getattr(self, name)) is not None:
                parse_positive_duration(name, duration)
                if self.aggregate is None:
                    raise ConfigError(f"{name} needs an aggregate. Set one, such as mean.")
        if self.window and self.half_life:
            raise ConfigError("window and half_life are mutually exclusive. Keep one.")
        if self.half_life and self.aggregate not in _DECAYING_AGGREGATES:
            raise ConfigError(
                f"half_life applies to {', '.join(_DECAYING_AGGREGATES)}, and the aggregate is "
                f"{self.aggregate}. Use window instead."
            )
        is_multicolumn = self.categories or self.hash or self.vector
        if is_multicolumn and self.aggregate not in (None, "mean", "last"):
            raise ConfigError(
                f"aggregate is {self.aggregate}, but a category or a vector takes mean or last. "
                "To count values, remove categories, hash and vector."
            )

    @property
    def window_seconds(self) -> float:
        """The length of the window, which is infinite without one."""
        return float(Duration.parse_text(self.window)) if self.window else math.inf

    @property
    def half_life_seconds(self) -> float:
        """The half-life, which is infinite without one."""
        return float(Duration.parse_text(self.half_life)) if self.half_life else math.inf


# A list of names, or a mapping from each name to its options (or to nothing).
Features = tuple[str, ...] | dict[str, FeatureOptions | None]


class RegistryConfig(Section, frozen=True):
    """The connection to a schema registry."""

    url: str | None = None
    username: str | None = None
    password: Secret | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    timeout: Duration = Duration(5)


class InputConfig(Section, frozen=True):
    """`format` and `registry` apply to Kafka messages, and the next five settings to files.

    avro, protobuf and json-schema are equivalent: the registry gives each message's schema type.
    """

    format: Literal["json", "arrow", "avro", "protobuf", "json-schema"] = "json"
    registry: RegistryConfig = RegistryConfig()
    file_format: FileFormat | None = None  # None detects it from the content
    delimiter: str | None = None  # None detects it from the header
    decimal: Literal[".", ","] | None = None  # None detects it from the numbers
    encoding: str = "utf-8"
    sheet: str | None = None  # of a workbook that has several
    date_order: Literal["dmy", "mdy"] | None = None  # None detects it, in files only
    where: str | None = None  # SQL; an event is filtered unless this is true
    explode: str | tuple[str, ...] | None = (
        None  # the path of an array of events, or of nested ones
    )

    @property
    def explode_paths(self) -> tuple[str, ...]:
        """The arrays to explode, outermost first. Each path is relative to the previous element."""
        return (self.explode,) if isinstance(self.explode, str) else self.explode or ()

    def __post_init__(self) -> None:
        if "" in self.explode_paths:
            raise ConfigError("explode is empty. Give the path of an array, or remove it.")
        if self.format not in ("json", "arrow") and not self.registry.url:
            raise ConfigError(f"format {self.format} needs input.registry.url.")
        if self.delimiter is not None and (
            len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n\0'
        ):
            raise ConfigError(f'delimiter is {self.delimiter!r}. Give one character, such as ";".')
        try:
            codecs.lookup(self.encoding)
            "".encode(self.encoding)
        except LookupError:
            raise ConfigError(
                f"encoding is {self.encoding!r}. Name one such as utf-8, utf-16 or cp1252."
            ) from None


class LimitsConfig(Section, frozen=True):
    """Size limits above which input is rejected."""

    message_bytes: int = 16 << 20  # one message, or one line of a file
    decompressed_bytes: int = 64 << 20  # one decoded Arrow, Avro or Protobuf message
    rows: int = 100_000  # in one message
    nesting: int = 64  # levels of objects and arrays in one event

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if getattr(self, name) < 1:
                raise ConfigError(f"{name} is {getattr(self, name)}. It must be at least 1.")
        if self.nesting > 256:
            raise ConfigError(f"nesting is {self.nesting}. It can be at most 256.")
