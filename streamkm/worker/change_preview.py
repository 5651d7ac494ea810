"""Previews for `streamkm check` what a configuration would change in a stored model."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from streamkm.config import Config
from streamkm.config.model_settings import ModelSettings
from streamkm.features.changes import NO_SOURCE, FeatureChange, find_change
from streamkm.features.schema import Schema
from streamkm.model.notice import Notice
from streamkm.model.scorer import Scorer
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.feature_change import convert_checkpoint
from streamkm.storage.segment_names import get_current_names
from streamkm.storage.snapshot import Sections

type CheckResult = tuple[Literal["ok", "note", "FAIL"], str]  # a status and a message


def preview_changes(
    sections: Sections, config: Config, schema: Schema, *, recovery_hint: str, has_event_time: bool
) -> Iterator[CheckResult]:
    """Apply the configuration to a copy of the model as a worker would, and describe the result.

    Args:
        sections: The stored snapshot.
        config: The configuration.
        schema: Its features.
        recovery_hint: How to start over with a new model, for the error message.
        has_event_time: Whether events have a timestamp.

    Raises:
        ConfigError: A worker would refuse the model.
    """
    checkpoint = ModelCheckpoint.from_sections(sections)
    model = checkpoint.model
    if not model.is_seeded:
        yield "ok", "Model: the stored model has no centers yet, so any features fit it."
        return
    old_scorer, notices = model.copy_scorer(), []
    names = get_current_names(checkpoint.segment_names, old_scorer)
    if change := find_change(checkpoint.schema, schema):
        notices += convert_checkpoint(checkpoint, change, recovery_hint)
        yield "ok", "Model: the stored model will be carried over to the configured features."
        yield from _describe_features(change)
    else:
        yield "ok", "Model: the stored model matches the configured features."
    notices += checkpoint.apply_config(config, schema, recovery_hint, has_event_time=has_event_time)
    old_k, new_k = _format_k(old_scorer.settings), _format_k(model.settings)
    if old_k != new_k:
        yield "note", f"k changes from {old_k} to {new_k}."
    if change or old_k != new_k:
        yield from _describe_segments(old_scorer, model.state.scorer, names, notices)


def _format_k(settings: ModelSettings) -> str:
    return "auto" if settings.is_k_auto else str(settings.k)


def _describe_features(change: FeatureChange) -> Iterator[CheckResult]:
    new_features = {f.name: f for f in change.new.features}
    for name, description in change.describe_changes().items():
        feature, effect = new_features.get(name), ""
        if feature and (change.sources[feature.columns] == NO_SOURCE).all():
            effect = " It joins the distance once the model has learned from enough of its values."
            if feature.aggregate:
                effect = " Its aggregate starts empty, and covers only later events."
        yield "note", f"Feature {name}: {description}.{effect}"


def _describe_segments(
    old: Scorer, new: Scorer, names: dict[int, str], notices: list[Notice]
) -> Iterator[CheckResult]:
    new_numbers = {
        notice.details["previous_cluster"]: notice.clusters[0]
        for notice in notices
        if "previous_cluster" in notice.details
    }
    clusters, kept_count = np.flatnonzero(old.is_active).tolist(), 0
    for cluster in clusters:
        label = (
            f'Segment {cluster} "{names[cluster]}"' if cluster in names else f"Segment {cluster}"
        )
        if cluster in new_numbers:
            suffix = ", and keeps its name" if cluster in names else ""
            yield "note", f"{label} becomes cluster {new_numbers[cluster]}{suffix}."
        elif cluster < new.settings.k and new.generations[cluster] == old.generations[cluster]:
            kept_count += 1
        else:
            suffix = ", and loses its name" if cluster in names else ""
            yield "note", f"{label} does not survive{suffix}."
    yield "ok", f"Segments: {kept_count} of {len(clusters)} keep their numbers and names."
