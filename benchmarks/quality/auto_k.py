"""The k at which `n_clusters="auto"` ends on the public clustering files."""

import numpy as np

from benchmarks.quality.datasets import BEST_KNOWN, ORDERS, load_labeled_rows
from streamkm import StreamKMeans

FILES, BATCH_SIZE = ("s1", "a1", "unbalance"), 1000


def measure_final_k(data_directory):
    """Yield the rows of a table: the true k of each file, and the final k in each order."""
    yield ["File", "True k", *(order.capitalize() for order in ORDERS)]
    for name in FILES:
        rows, _ = load_labeled_rows(data_directory, f"clu_{name}")
        shuffled_rows = np.random.default_rng(0).permutation(rows)
        yield [name, BEST_KNOWN[name][0], _find_final_k(shuffled_rows), _find_final_k(rows)]


def _find_final_k(rows):
    model = StreamKMeans("auto", random_state=0)
    for start in range(0, len(rows), BATCH_SIZE):
        model.process(rows[start : start + BATCH_SIZE])
    return model.n_clusters_
