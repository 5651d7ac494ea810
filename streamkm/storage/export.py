"""Writes a model to a file that others may see, without the values of any single event."""

import logging
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from streamkm.errors import ConfigError
from streamkm.model.completion import complete_sample
from streamkm.model.drift import DriftDetector
from streamkm.model.model import Model
from streamkm.model.space import fit_space
from streamkm.storage import segment_names, snapshot, timeline
from streamkm.storage.checkpoint import PROGRESS_SECTION, ModelCheckpoint, extract_portable_sections
from streamkm.storage.redaction import (
    MIN_EVENT_COUNT,
    remove_small_clusters,
    replace_sparse_coordinates,
)
from streamkm.storage.snapshot import Sections

log = logging.getLogger(__name__)


def check_export_target(path: Path) -> None:
    """Refuse to replace any file but an empty one, an export or a library snapshot.

    Raises:
        ConfigError: `path` holds other data, or is the model of a file run.
    """
    if not snapshot.resolve_target(path).exists() or not path.stat().st_size:
        return
    if not snapshot.is_snapshot_file(path):
        raise ConfigError(f"{path} exists and is no model. Export to another file.")
    if PROGRESS_SECTION in snapshot.read_snapshot(path):
        raise ConfigError(
            f"{path} is the model of a file run, with its record of the counted rows. Export to "
            "another file, or delete it first."
        )


def build_export(sections: Sections, *, raw_rows: bool) -> Sections:
    """Return a snapshot without offsets or ids.

    Args:
        sections: A stored snapshot.
        raw_rows: Keep the sample, and everything else that can hold the values of one event: small
            clusters, sparse features, medians, the drift baseline and the text of alerts.

    Raises:
        InputError: `raw_rows` is False, and the model has too few events to hide any.
    """
    export = extract_portable_sections(sections, include_sample=raw_rows)
    checkpoint = ModelCheckpoint.from_sections(sections)
    if raw_rows or not checkpoint.model.is_seeded:
        return export
    redact_model(checkpoint.model)
    _clear_raw_statistics(checkpoint.model)
    # A name stores the center that its cluster had, possibly from one event.
    scorer = checkpoint.model.state.scorer
    current_names = segment_names.get_current_names(checkpoint.segment_names, scorer)
    names = tuple(
        replace(name, center=tuple(scorer.centers[name.cluster].tolist()))
        for name in checkpoint.segment_names
        if name.cluster in current_names
    )
    samples = timeline.Timeline.from_bytes(sections.get(timeline.SECTION)).samples
    return export | {
        **checkpoint.model.to_sections(include_sample=False),
        segment_names.SECTION: segment_names.encode_names(names),
        timeline.SECTION: timeline.Timeline(samples).to_bytes(),
    }


def redact_model(model: Model) -> None:
    """Remove the clusters and center coordinates that could show the values of a single event.

    Args:
        model: A seeded model. It is changed in place, and its sample loses those values.

    Raises:
        InputError: The model has too few events to hide any.
    """
    state, scorer = model.state, model.state.scorer
    removed_clusters = remove_small_clusters(model)
    replaced_columns = replace_sparse_coordinates(model)
    # An inactive center is a copy of an active one, possibly from before the redaction.
    scorer.centers[~scorer.is_active] = scorer.centers[scorer.cluster_order[0]]
    scorer.update_center_points(np.ones_like(scorer.is_active))
    if removed_clusters:
        log.warning(
            "Left out the clusters with fewer than %d recent events, whose centers would show "
            "their values: %s. --raw-rows includes them.",
            MIN_EVENT_COUNT,
            ", ".join(map(str, removed_clusters)),
        )
    if replaced_columns:
        log.warning(
            "Replaced the center coordinates that could show one event's value, in features that "
            "few events of a cluster have: %s. --raw-rows keeps them.",
            ", ".join(model.settings.names[column] for column in replaced_columns),
        )
    rows, weights = model.copy_sample()
    if len(rows) and (removed_clusters or replaced_columns):
        # The overall mean minus the remaining centers would reveal the removed values, so the
        # scale is fitted again, and then the thresholds, as at warm-up: the old ones do not fit it.
        _, complete_rows = complete_sample(scorer, rows, weights, state.create_rng())
        scorer.space = fit_space(model.settings, complete_rows, weights)
        scorer.update_center_points(np.ones_like(scorer.is_active))
        model.refit_on_rows(rows, weights, is_warming_up=True, max_no_improvement=0)


def _clear_raw_statistics(model: Model) -> None:
    """Clear the medians, the example rows, and what has sums of few events or older centers."""
    state, scorer = model.state, model.state.scorer
    weights = state.weights[scorer.is_active]
    mean = np.average(scorer.centers[scorer.is_active], 0, weights if weights.any() else None)
    scorer.space, scorer.reference = replace(scorer.space, typical_values=mean), None
    state.population = state.trajectories = None
    state.bursts.rejected_rows, state.bursts.normal_centers, scorer.accepted_rows = [], [], []
    latest = state.drift_detector.pending_refit or state.drift_detector
    state.drift_detector = replace(
        DriftDetector.create_blank(scorer),
        inverse_deviations=latest.inverse_deviations * scorer.is_active[:, None],
    )
    state.drift_detector.restart_baseline(scorer, state.partitions.values())
    state.drift_detector.reset_clusters(scorer.is_active, state.age)
