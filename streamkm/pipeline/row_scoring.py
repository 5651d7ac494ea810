"""The array-level step of the forward path, for a batch that is not split."""

from streamkm.model.arrays import Array
from streamkm.model.engine import Engine
from streamkm.model.scorer import UNWEIGHTED, Result, Scorer
from streamkm.model.summary import Summary


def score_rows(
    scorer: Scorer,
    rows: Array,
    *,
    engine: Engine,
    times: Array | None = None,
    weights: Array = UNWEIGHTED,
    summarize: bool = True,
) -> tuple[Result, Summary | None]:
    """Score rows, and summarize them for `Model.apply_summary`.

    Args:
        scorer: A seeded model's scorer.
        rows: (n, d) The rows in the model's units, with NaN for a missing value.
        engine: The backend that runs the kernel.
        times: (n,) Epoch seconds, or None.
        weights: (n,) The sample weights, or an empty array for none.
        summarize: False if the model will not learn from the rows. `scorer` is then unchanged;
            otherwise its position advances by n.

    Returns:
        The result, and the summary if `summarize` is set.
    """
    if summarize:
        return scorer.score_batch(rows, times, weights, engine)
    return scorer.score_rows(rows, engine), None
