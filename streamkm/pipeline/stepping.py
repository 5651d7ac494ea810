"""Decides how many rows a model scores before it learns again, for the library and the worker.

One scorer scores a whole batch. If a segment appears or moves early in 8,192 rows, the rest of its
events are compared with outdated centers. So a batch is scored in *steps*. A step is short after a
change in the stream and while centers move, and grows until it covers whole batches again.

A step is scored first and checked afterwards, and is scored again in part only if the stream
changed within it. A stationary stream is therefore scored once.

The library calls this for every small batch, so it imports only the model: no pyarrow, no Kafka.
"""

from collections.abc import Callable

from streamkm.model.arrays import Array
from streamkm.model.engine import Engine
from streamkm.model.model import MIN_CHANGE_STEP, Model
from streamkm.model.scorer import Result
from streamkm.model.summary import Summary


def score_step(
    model: Model,
    rows: Array,
    times: Array | None,
    weights: Array,
    engine: Engine,
    round_up: Callable[[int], int] = int,
) -> tuple[Result, Summary]:
    """Score the leading rows that `model` should learn before it scores the others.

    Args:
        model: A seeded model. The caller must apply the summary before the next call.
        rows: (n, d) The rows in the model's units, with NaN for a missing value.
        times: (n,) Epoch seconds, or None.
        weights: (n,) The sample weights, or an empty array for none.
        engine: The backend that runs the kernel.
        round_up: Maps a row count below n to the next one at which the batch can be split.

    Returns:
        The result and the summary of the first `summary.event_count` rows: at least 1, if n > 0.
    """
    scorer, count = model.state.scorer, len(rows)
    position, step_size = scorer.position, model.begin_step()
    if count > step_size:
        count = round_up(int(step_size))
    while True:
        if count < len(rows):
            rows, weights = rows[:count], weights[:count]
            times = None if times is None else times[:count]
        result, summary = scorer.score_batch(rows, times, weights, engine)
        if count < 2 * MIN_CHANGE_STEP:
            return result, summary
        valid_count = model.count_valid_events(summary)
        if valid_count == count or (count := round_up(valid_count)) == len(rows):
            return result, summary
        scorer.position = position
