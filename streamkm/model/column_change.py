"""Carries a model over to other columns. A cluster that keeps its events keeps its generation."""

from collections.abc import Callable

import msgspec
import numpy as np

from streamkm.config.model_settings import ModelSettings
from streamkm.model import notice_text
from streamkm.model.arrays import Array, safe_divide
from streamkm.model.bursts import convert_examples
from streamkm.model.completion import complete_sample
from streamkm.model.drift import DriftDetector
from streamkm.model.model import Model
from streamkm.model.notice import Notice
from streamkm.model.scorer import Scorer
from streamkm.model.space import fit_space
from streamkm.model.update import compute_moments

type RowConverter = Callable[[Array], Array]

# A segment survives if this share of its events stays in it, and of its new events came from it.
_MIN_SURVIVING_SHARE = 2 / 3
_SYNTHETIC_ROWS_PER_CLUSTER = 64  # enough to calibrate a threshold
_MIN_SAMPLED_ROWS_PER_CLUSTER = 4  # on average; a smaller sample does not describe the clusters


def change_columns(model: Model, settings: ModelSettings, convert: RowConverter) -> list[Notice]:
    """Convert the centers and the sample of the seeded `model`, and fit its scale and thresholds.

    A column without values stays out of the distance until a refit finds enough of them.

    Args:
        model: The model.
        settings: Its settings with the new names, weights and groups.
        convert: Converts rows (n, old d) to (n, d), with NaN for an unknown value.

    Returns:
        The reseed notices of the segments that do not survive.
    """
    notices = model.finish_pending_changes()
    state, old, rng = model.state, model.state.scorer, model.state.create_rng()
    scorer = _create_unfitted_scorer(old, settings)
    sample_rows, sample_weights = rows, weights = model.copy_sample()
    if len(rows) < _MIN_SAMPLED_ROWS_PER_CLUSTER * settings.cluster_count:
        rows, weights = _draw_synthetic_rows(model, rng)

    def convert_rows(old_rows: Array) -> Array:
        return scorer.prepare_rows(convert(old_rows))

    # 1. Convert the centers. The mean of converted rows differs from their converted mean after a
    #    logarithm or a normalization, so the sample's difference is added.
    result, complete_rows = old.assign_rows(rows), complete_sample(old, rows, weights, rng)[1]
    is_inlier, labels = ~result.outlier, result.cluster
    inlier_weights, new_rows = weights * is_inlier, convert_rows(complete_rows)
    old_sizes, old_means, _ = compute_moments(complete_rows, inlier_weights, labels, settings.k)
    new_means = compute_moments(new_rows, inlier_weights, labels, settings.k)[1]
    corrections = np.nan_to_num(new_means - convert_rows(old_means)) * (old_sizes > 0)[:, None]
    scorer.centers[:] = np.nan_to_num(convert_rows(old.centers)) + corrections
    scorer.space = fit_space(settings, new_rows, weights)
    scorer.update_center_points(np.ones(settings.k, bool))

    # 2. Enclose each cluster's inliers, so that the refit below knows them from the outliers.
    squared = np.square(scorer.space.to_points(new_rows) - scorer.center_points[labels]).sum(axis=1)
    np.maximum.at(scorer.squared_thresholds, labels, squared * is_inlier)
    scorer.squared_thresholds[old_sizes == 0] = np.median(scorer.squared_thresholds[old_sizes > 0])

    # 3. Give a new generation to each cluster that exchanges many events with others.
    new_labels = scorer.assign_rows(np.nan_to_num(new_rows)).cluster
    new_sizes = np.bincount(new_labels, inlier_weights, settings.k)
    kept_sizes = np.bincount(labels, inlier_weights * (new_labels == labels), settings.k)
    is_reseeded = kept_sizes < _MIN_SURVIVING_SHARE * np.maximum(old_sizes, new_sizes)
    scorer.generations += is_reseeded
    state.generation_starts[is_reseeded] = state.event_count
    state.reseed_count += int(is_reseeded.sum())
    state.weights *= np.where(is_reseeded, safe_divide(new_sizes, old_sizes), 1)

    state.scorer, state.drift_detector = scorer, DriftDetector.create_blank(scorer)
    state.min_versions[:], state.population = scorer.version, None
    state.k_schedule.interval = model.reservoir.outlier_log.row_count = 0
    state.bursts.convert_rows(convert_rows)
    scorer.accepted_rows = convert_examples(old.accepted_rows, convert_rows)
    sample = convert_rows(sample_rows), sample_weights
    model.replace_state(state, *sample)
    notices += model.refit_on_rows(
        convert_rows(rows), weights, unsampled_fraction=1.0, max_no_improvement=0
    )
    model.replace_state(state, *sample)  # a refit can store the rows that it is given
    state.schedule.is_requested = True
    return notices + [
        notice_text.build_reseed_notice(scorer, j, reason="features", position=state.event_count)
        for j in np.flatnonzero(is_reseeded).tolist()
    ]


def _create_unfitted_scorer(old: Scorer, settings: ModelSettings) -> Scorer:
    """Return a scorer for `settings` with the numbers and generations of `old`."""
    scorer = msgspec.structs.replace(
        Scorer.create_blank(settings),
        is_active=old.is_active.copy(),
        is_provisional=old.is_provisional.copy(),
        generations=old.generations.copy(),
        cluster_order=old.cluster_order,
        version=old.version + 1,
        sampling_rate=old.sampling_rate,
        position=old.position,
    )
    scorer.rarities[:] = old.rarities
    return scorer


def _draw_synthetic_rows(model: Model, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return Gaussian rows (n, d) around the centers and (n,) weights, in place of a sample."""
    state, scorer = model.state, model.state.scorer
    clusters = np.flatnonzero(scorer.is_active).repeat(_SYNTHETIC_ROWS_PER_CLUSTER)
    deviations = scorer.get_spreads().deviations
    if scorer.spreads is None:  # a format 1 model has only the radii
        axis_radii = state.radii[:, None] / np.sqrt(scorer.center_points.shape[1])
        deviations = safe_divide(axis_radii, scorer.space.scale_factors)
    noise = rng.standard_normal((len(clusters), deviations.shape[1]))
    rows = scorer.centers[clusters] + deviations[clusters] * noise
    rows[:, list(scorer.space.unknown_columns)] = np.nan
    weights = np.maximum(state.weights[clusters], 1) / _SYNTHETIC_ROWS_PER_CLUSTER
    return scorer.prepare_rows(rows), weights
