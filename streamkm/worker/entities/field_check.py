"""Refuses a misspelled field before it gives a new table wrong aggregates.

JSON has no header to check, and an aggregate of an absent field is silently 0 or missing.
"""

from collections.abc import Collection, Iterable

from streamkm.errors import InputError
from streamkm.features.batch import Batch
from streamkm.features.values import format_value

# A topic has no end, so a field must occur in this many events. One that is in 0.2% of the events
# does so with a probability of 99.995%.
MAX_CHECKED_EVENTS = 5000


class FieldCheck:
    """Tracks the configured fields for which no event has had a value.

    Args:
        optional_fields: The value of `entities.optional_fields`.

    Attributes:
        event_count: The events observed, including filtered ones.
    """

    def __init__(self, optional_fields: Collection[str]) -> None:
        self.event_count, self._optional_fields = 0, optional_fields
        self._absent_fields: dict[str, str] | None = None  # the setting of each path

    @property
    def has_passed(self) -> bool:
        """Whether every required field has had a value."""
        return self._absent_fields == {}

    def observe_batch(self, batch: Batch) -> None:
        """Record the fields that have a value in `batch`."""
        if (blank_fields := batch.blank_fields) is None:
            return
        self.event_count += len(batch) + batch.filtered_counts.total()
        self._absent_fields = {
            path: setting
            for path, setting in blank_fields.items()
            if path not in self._optional_fields
            and (self._absent_fields is None or path in self._absent_fields)
        }

    def raise_for_absent_field(self, source_name: str, recovery_hint: str) -> None:
        """Raise InputError, ending in `recovery_hint`, if a required field has had no value."""
        for path, setting in (self._absent_fields or {}).items():
            raise InputError(
                f"None of {self.event_count:,} events of {source_name} has a value for "
                f"{format_value(path)}. Check {setting}, or list the field in "
                f"entities.optional_fields if it is rare. {recovery_hint}"
            )


def check_file_fields(
    batches: Iterable[Batch], optional_fields: Collection[str], source_name: str
) -> None:
    """Read a file's `batches` until every required field has had a value, or raise InputError."""
    check = FieldCheck(optional_fields)
    for batch in batches:
        check.observe_batch(batch)
        if check.has_passed:
            return
    if check.event_count:  # otherwise the rejects say more
        check.raise_for_absent_field(source_name, "No file was changed.")
