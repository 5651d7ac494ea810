"""Matches the features of a stored model with those of a configuration, and converts rows."""

import hashlib

import numpy as np

from streamkm.config.model_settings import MAX_VALUE, make_default_names
from streamkm.features.schema import Feature, Schema
from streamkm.model.arrays import Array, signed_exp, signed_log

NO_SOURCE = -1
_MAX_LOG = float(np.log(MAX_VALUE / 2))  # its inverse is a valid value


class FeatureChange:
    """The difference between the features `old` and `new`.

    A feature continues the old one with its name, or else the removed one with its path. It starts
    anew if its type, its hash or vector size, or the definition of its aggregate differs.

    Attributes:
        sources: (d,) the old column that each new column continues, or `NO_SOURCE`.
    """

    def __init__(self, old: Schema, new: Schema) -> None:
        self.old, self.new = old, new
        self._origins = _match_features(old, new)
        self.sources = np.full(new.width, NO_SOURCE)
        self._zero_sources = np.full(new.width, NO_SOURCE)
        for feature in new.features:
            if (origin := self._origins.get(feature.name)) is None:
                continue
            old_columns = dict(
                zip(_list_column_keys(origin), range(old.width)[origin.columns], strict=True)
            )
            self.sources[feature.columns] = [
                old_columns.get(key, NO_SOURCE) for key in _list_column_keys(feature)
            ]
            if not feature.aggregate:  # an event with a listed category lacks the added ones
                self._zero_sources[feature.columns] = origin.start

    def find_obstacle(self) -> str | None:
        """Return why a model cannot be carried over to the new features, or None if it can."""
        old, new = self.old, self.new
        if new.learns_from_entities != old.learns_from_entities:
            unit = "entities" if old.learns_from_entities else "events"
            return f"it learned from {unit}, and this configuration does not (model.learn_from)"
        if new.has_aggregates != old.has_aggregates:
            return "only one of them has aggregates"
        if (self.sources == NO_SOURCE).all():
            names = ", ".join(feature.name for feature in old.features)
            return f"none of its features ({names}) remains with its type and aggregate"
        return None

    def convert_rows(self, rows: Array) -> Array:
        """Convert `rows` (n, old d) in the model's units. A column without a source is NaN."""
        converted = select_columns(rows, self.sources)
        was_log = self.old.log_mask[self.sources]
        to_log, from_log = self.new.log_mask & ~was_log, was_log & ~self.new.log_mask
        converted[:, to_log] = signed_log(converted[:, to_log])
        converted[:, from_log] = signed_exp(converted[:, from_log].clip(-_MAX_LOG, _MAX_LOG))
        is_added = self.sources == NO_SOURCE
        converted[:, is_added] = 0 * np.abs(select_columns(rows, self._zero_sources[is_added]))
        return converted

    def describe_changes(self) -> dict[str, str]:
        """Return a short description of the change of each feature that has one, by name."""
        changes, old_names = {}, [feature.name for feature in self.old.features]
        for feature in self.new.features:
            origin = self._origins.get(feature.name)
            if origin is None:
                changes[feature.name] = "redefined" if feature.name in old_names else "added"
            elif origin.name != feature.name:
                changes[feature.name] = f"renamed from {origin.name}"
            elif origin.options.log != feature.options.log:
                changes[feature.name] = "log added" if feature.options.log else "log removed"
            elif origin.labels != feature.labels:
                changes[feature.name] = "categories changed"
        kept_names = [origin.name for origin in self._origins.values()]
        old_order = [name for name in old_names if name in kept_names]
        for name, old_name in zip(self._origins, old_order, strict=True):
            if self._origins[name].name != old_name:
                changes.setdefault(name, "moved")
        removed_names = (name for name in old_names if name not in kept_names)
        return dict.fromkeys(removed_names, "removed") | changes


def find_change(stored: Schema, schema: Schema) -> FeatureChange | None:
    """Return the change from a model's `stored` features, or None if it fits `schema` as it is."""
    is_unnamed = stored.names == make_default_names(schema.width)  # matched by position
    return None if is_unnamed or not schema.find_conflict(stored) else FeatureChange(stored, schema)


def select_columns(rows: Array, sources: Array) -> Array:
    """Return (n, m) the columns `sources` (m,) of `rows` (n, d), with NaN for `NO_SOURCE`."""
    return np.where(sources == NO_SOURCE, np.nan, rows[:, sources])


def compute_digest(schema: Schema) -> str:
    """Return a short hash that is equal for two schemas whose columns have the same meaning."""
    columns = [(f.column_names, f.options.log, f.aggregate_definition) for f in schema.features]
    return hashlib.sha256(repr(columns).encode()).hexdigest()[:12]


def _match_features(old: Schema, new: Schema) -> dict[str, Feature]:
    """Return the old feature that each new one continues, by the new name and in the new order."""
    by_name = {feature.name: feature for feature in old.features}
    new_names = {feature.name for feature in new.features}
    removed = [feature for feature in old.features if feature.name not in new_names]
    origins = {}
    for feature in new.features:
        origin = by_name.get(feature.name)
        if origin is None:
            renamed = (f for f in removed if f.path == feature.path and _is_comparable(f, feature))
            if origin := next(renamed, None):
                removed.remove(origin)
        if origin and _is_comparable(origin, feature):
            origins[feature.name] = origin
    return origins


def _is_comparable(old: Feature, new: Feature) -> bool:
    return (
        bool(old.options.categories) == bool(new.options.categories)
        and (old.options.hash, old.options.vector) == (new.options.hash, new.options.vector)
        and old.aggregate_definition == new.aggregate_definition
    )


def _list_column_keys(feature: Feature) -> tuple[object, ...]:
    return feature.labels or tuple(range(feature.width))
