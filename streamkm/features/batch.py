"""A batch of decoded events in columnar form, with its rejects."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

lazy from streamkm.features.raw_fields import RawFields
lazy from streamkm.features.string_column import StringColumn

Reason = Literal[
    "malformed",  # not in the configured format
    "bad_value",  # text in place of a number, or a vector of the wrong length
    "not_finite",  # NaN, infinity, or too large to square
    "missing",  # a feature whose policy is `reject` is absent
    "no_features",
    "bad_time",
    "bad_id",
    "too_large",
    "too_deep",
    "unknown_schema",
]
REASONS: tuple[Reason, ...] = get_args(Reason)
FilterReason = Literal[
    "where",  # `input.where` is not true
    "no_id",  # the model learns from entities, and the event has no id
    "no_elements",  # the array of `input.explode` is missing or empty
]
FILTER_REASONS: tuple[FilterReason, ...] = get_args(FilterReason)


class Reject(NamedTuple):
    """A row or a whole message that cannot be used.

    Attributes:
        message_index: The index of the message, numbered as in `Batch`.
        row_index: The index of the row in its message, or None if the whole message is rejected.
        reason: The category of the error.
        detail: The error message. A value that it quotes is truncated and escaped.
        original: The bytes of the row if it has its own, and otherwise those of the message.
    """

    message_index: int
    row_index: int | None
    reason: Reason
    detail: str
    original: bytes


class Tombstone(NamedTuple):
    """A message with a key and no value, which deletes an entity.

    Attributes:
        message_index: The index of the message, numbered as in `Batch`.
        entity_id: The id that the key holds, in the form that `normalize_ids` returns.
    """

    message_index: int
    entity_id: bytes


@dataclass(slots=True)
class Batch:
    """The n valid events of consecutive messages. A message is never split between batches.

    A Kafka message is numbered by its index in the list that the decoder received. In a file,
    each row is a message, numbered from 0 at the first data row.

    Attributes:
        message_range: The indices of the messages that the batch covers.
        rows: Shape (n, schema.width). The feature matrix, with NaN for a missing value. If
            `schema.has_aggregates`, each event's contribution to each column instead, before any
            log or `missing` policy: the value, 1 for `count` and `days_since_*`, or a hash for
            `count_distinct`; NaN where the value is missing or the feature's `where` is not true.
        message_indices: Shape (n,), ascending. The message of each row.
        row_indices: Shape (n,). The index of each row in its message, counting rejected rows.
        is_single: Shape (n,). Whether the message was one object, so that its result is one too.
        missing_counts: Shape (feature_count,). The number of rows that lack each feature.
        rejects: The invalid rows and messages.
        ids: The JSON text of each id, exactly as it was sent. None without an `id_field`.
        times: Shape (n,). Epoch seconds, or NaN if missing. None without a `time_field`.
        arrow_ids: For Arrow input, the ids as an array of their original type.
        filtered_counts: The number of events that the configuration filters out, by reason.
        tombstones: In message order. Listed only if `schema.learns_from_entities`.
        blank_fields: The setting that names each field which SQL, a filter or `input.explode`
            reads and no event has, by path. None if no event was checked.
        raw_fields: The extracted fields, only in a batch of a `RawSchema`.
    """

    message_range: range
    rows: NDArray[np.float64]
    message_indices: NDArray[np.int64]
    row_indices: NDArray[np.int64]
    is_single: NDArray[np.bool_]
    missing_counts: NDArray[np.int64]
    rejects: list[Reject]
    ids: StringColumn | None = None
    times: NDArray[np.float64] | None = None
    arrow_ids: Any = None
    filtered_counts: Counter[FilterReason] = field(default_factory=Counter)
    tombstones: list[Tombstone] = field(default_factory=list)
    blank_fields: dict[str, str] | None = None
    raw_fields: RawFields | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def readable_count(self) -> int:
        """The denominator of `missing_counts`: valid rows, plus rejects for a missing value."""
        return len(self) + sum(r.reason in ("missing", "no_features") for r in self.rejects)

    def get_id(self, index: int) -> Any:
        """Return the id of row `index` as a Python value, or None."""
        return None if self.ids is None else self.ids.parse_item(index)

    def shift_messages(self, offset: int) -> Batch:
        """Return a shallow copy with `offset` added to every message index."""
        return replace(
            self,
            message_range=range(
                self.message_range.start + offset, self.message_range.stop + offset
            ),
            message_indices=self.message_indices + offset,
            rejects=[
                reject._replace(message_index=reject.message_index + offset)
                for reject in self.rejects
            ],
            tombstones=[
                Tombstone(message_index + offset, entity_id)
                for message_index, entity_id in self.tombstones
            ],
        )

    def keep_rows(self, index: NDArray[np.intp]) -> None:
        """Keep only the rows that the integer array `index` selects, in that order."""
        self.rows, self.message_indices = self.rows.take(index, 0), self.message_indices[index]
        self.row_indices, self.is_single = self.row_indices[index], self.is_single[index]
        self.ids = None if self.ids is None else self.ids.take(index)
        self.times = None if self.times is None else self.times[index]
        self.arrow_ids = None if self.arrow_ids is None else self.arrow_ids.take(index)
        self.raw_fields = None if self.raw_fields is None else self.raw_fields.take(index)

    def get_event_times(self, timestamps: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the epoch seconds of each row, shape (n,).

        Args:
            timestamps: Epoch seconds by message index, for the rows that have no time field.
        """
        fallback = timestamps[self.message_indices]
        if self.times is None:
            return fallback
        return np.where(np.isnan(self.times), fallback, self.times)
