"""Splits a decoded batch into the steps that `stepping` chooses, at message boundaries."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np

from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.model.engine import Engine
from streamkm.model.model import Model
from streamkm.model.scorer import UNWEIGHTED, Result
from streamkm.model.summary import Summary
from streamkm.pipeline.stepping import score_step

# A split copies its rows. The rows for this many further steps are split off too, so that a long
# remainder is not copied at every step.
_STEPS_PER_SPLIT = 16


def score_first_step(
    source_batch: SourceBatch, model: Model, schema: Schema, engine: Engine
) -> tuple[list[SourceBatch], tuple[Result, Summary]]:
    """Score the leading events that `model` should learn before it scores the others.

    A message is never split, because an offset cannot refer to a part of one.

    Returns:
        The consecutive parts of `source_batch`, and the result and summary of the first part.
    """
    rows, message_indices = source_batch.batch.rows, source_batch.batch.message_indices

    def round_up_to_message(row_count: int) -> int:
        return int(message_indices.searchsorted(message_indices[row_count - 1], "right"))

    result, summary = score_step(
        model, rows, source_batch.times, UNWEIGHTED, engine, round_up_to_message
    )
    starts = (summary.event_count, summary.event_count * _STEPS_PER_SPLIT)
    boundaries = [int(message_indices[start]) for start in starts if start < len(rows)]
    return split_at_messages(source_batch, schema, boundaries), (result, summary)


def split_at_messages(
    source_batch: SourceBatch, schema: Schema, inner_boundaries: list[int]
) -> list[SourceBatch]:
    """Return sub-batches that start at the message indices `inner_boundaries`."""
    batch = source_batch.batch
    boundaries = sorted({batch.message_range.start, *inner_boundaries, batch.message_range.stop})
    sub_batch_count = len(boundaries) - 1
    if sub_batch_count < 2:
        return [source_batch]
    is_missing = np.zeros((0, len(schema.features)), np.bool_)  # no row, if no value is missing
    if batch.missing_counts.any():
        is_missing = np.isnan(batch.rows[:, [feature.start for feature in schema.features]])
    # Missing values that a policy has filled or rejected have no row, so they are distributed in
    # proportion to the sub-batches' sizes.
    unattributed_counts = batch.missing_counts - is_missing.sum(axis=0)
    distributed_counts = np.zeros_like(unattributed_counts)
    total_readable_count, readable_count = max(batch.readable_count, 1), 0
    sub_batches: list[SourceBatch] = []
    for start, stop in pairwise(boundaries):
        first_row, end_row = np.searchsorted(batch.message_indices, [start, stop])
        indices = np.arange(first_row, end_row)
        rejects = [reject for reject in batch.rejects if start <= reject.message_index < stop]
        sub_batch = replace(batch, message_range=range(start, stop), rejects=rejects)
        sub_batch.tombstones = [t for t in batch.tombstones if start <= t.message_index < stop]
        if sub_batches:
            sub_batch.filtered_counts = Counter()
        sub_batch.keep_rows(indices)
        readable_count += sub_batch.readable_count
        share = unattributed_counts * readable_count // total_readable_count - distributed_counts
        distributed_counts += share
        sub_batch.missing_counts = is_missing[first_row:end_row].sum(axis=0) + share
        sub_batches.append(
            replace(
                source_batch,
                batch=sub_batch,
                end_offset=int(source_batch.get_offsets(stop - 1)) + 1,
                times=None if source_batch.times is None else source_batch.times[indices],
                decode_seconds=source_batch.decode_seconds / sub_batch_count,
            )
        )
    return sub_batches
