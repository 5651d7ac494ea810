"""The CuPy backend beside a PyTorch mini-batch k-means and all CPU cores, in events per second."""

import itertools
import time
from functools import partial

import numpy as np
import torch

from benchmarks.tables import (
    format_ratio,
    format_thousands,
    measure_interleaved,
    print_header,
    print_row,
)
from streamkm import StreamKMeans

SHAPES = [(128, 256), (384, 1024), (768, 2048)]
BATCH_SIZE = 1 << 16
BATCH_COUNT = 8
ROUND_SECONDS = 1.0


class TorchKMeans:
    """Mini-batch k-means with resident centers, page-locked staging and TF32 products."""

    def __init__(self, centers):
        torch.backends.cuda.matmul.allow_tf32 = True
        self.centers = torch.tensor(centers, dtype=torch.float32, device="cuda")
        self.counts = torch.ones(len(centers), device="cuda")
        self.staged_rows = torch.empty((BATCH_SIZE, centers.shape[1]), pin_memory=True)

    def assign(self, batch, *, is_learning=False):
        """Return the labels and distances of the NumPy array `batch` on the host."""
        rows = self.staged_rows.copy_(torch.from_numpy(batch)).to("cuda", non_blocking=True)
        half_norms = self.centers.square().sum(1) / 2
        labels = torch.addmm(half_norms, rows, self.centers.T, alpha=-1).argmin(1)
        residuals = rows - self.centers[labels]
        if is_learning:
            self.counts.index_add_(0, labels, torch.ones(len(rows), device="cuda"))
            sums = torch.zeros_like(self.centers).index_add_(0, labels, residuals)
            self.centers += sums / self.counts[:, None]
        return labels.cpu().numpy(), residuals.norm(dim=1).cpu().numpy()


def measure_rate(call, batches):
    start_time, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start_time) < ROUND_SECONDS:
        call(next(batches))
        count += BATCH_SIZE
    return count / elapsed


def main():
    print_header("Features", "k", "Call", "GPU, thousands/s", "× PyTorch", "× all CPU cores")
    for d, k in SHAPES:
        rng = np.random.default_rng(0)
        centers = 3 * rng.standard_normal((k, d), np.float32)
        batches = [
            centers[rng.integers(k, size=BATCH_SIZE)]
            + rng.standard_normal((BATCH_SIZE, d), np.float32)
            for _ in range(BATCH_COUNT)
        ]
        # Every contestant starts from the true centers, and is timed after its first pass.
        settings = {"scale": "none", "init": centers, "random_state": 0, "half_life": 10_000_000}
        models = [StreamKMeans(k, backend=backend, **settings) for backend in ("cupy", "cpu")]
        peer = TorchKMeans(centers)
        learn_calls = [models[0].process, partial(peer.assign, is_learning=True), models[1].process]
        for call, batch in itertools.product(learn_calls, batches):
            call(batch)
        assign_calls = [models[0].assign, peer.assign, models[1].assign]
        for name, calls in (("assign", assign_calls), ("process", learn_calls)):
            rate, *other_rates = measure_interleaved(
                [partial(measure_rate, call, itertools.cycle(batches)) for call in calls]
            )
            ratios = (format_ratio(rate, other_rate) for other_rate in other_rates)
            print_row(d, k, f"`{name}`", format_thousands(rate), *ratios)
