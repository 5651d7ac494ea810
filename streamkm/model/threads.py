"""Splits a large batch among threads, and prevents BLAS from starting more."""

import importlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from streamkm.model import kernel
from streamkm.model.arrays import Array
from streamkm.model.kernel import KernelArgs, KernelOutput
from streamkm.model.search import estimate_row_work

_MIN_THREAD_WORK = 3e5  # about 0.3 ms; less does not pay for waking a thread
_MIN_POOL_SIZE = 4  # so that an explicit thread count can exceed a small CPU limit


@cache
def _get_blas_controller() -> Any:
    importlib.import_module("scipy.linalg")  # loads numba's BLAS, so that the controller finds it
    return ThreadpoolController().select(user_api="blas")


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context in which BLAS uses one thread. A refit's products are too small for more."""
    return _get_blas_controller().limit(limits=1)  # type: ignore[no-any-return]


@cache
def _read_cpu_limit() -> int:
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):  # a container's quota; "max" means no quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, max(1, int(quota) // int(period)))
    return count


def count_available_threads() -> int:
    """Return the number of CPUs that this process may use, or BLAS's thread limit if lower."""
    libraries = _get_blas_controller().lib_controllers
    return min([_read_cpu_limit(), *(library.num_threads for library in libraries)])


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of `process_id`. Each process has its own, since a fork copies no thread."""
    return ThreadPoolExecutor(max(_MIN_POOL_SIZE, _read_cpu_limit()), thread_name_prefix="streamkm")


@lru_cache(maxsize=64)  # called for every batch, and a lookup is three times as fast
def is_small_batch(row_count: int, center_shape: tuple[int, int]) -> bool:
    """Return whether scoring `row_count` rows against (k, p) centers needs no other thread."""
    return row_count * estimate_row_work(*center_shape) < 2 * _MIN_THREAD_WORK


class ThreadedEngine:
    """Runs the compiled kernel on several threads.

    A batch is split only at slice boundaries, so the result is the same for any thread count.

    Args:
        max_threads: The maximum number of threads, or None for all that are available.
    """

    def __init__(self, max_threads: int | None = None) -> None:
        self.max_threads = max_threads

    def score_rows(
        self, rows: Array, weights: Array, window_offset: int, window_size: int, args: KernelArgs
    ) -> KernelOutput:
        """Return the result of `kernel.score_rows`, which documents the arguments."""
        if is_small_batch(len(rows), args.center_points.shape):
            return kernel.score_rows(rows, weights, window_offset, window_size, *args)
        row_count, step = len(rows), window_size or kernel.TILE_SIZE
        work = row_count * estimate_row_work(*args.center_points.shape)
        max_threads = self.max_threads or count_available_threads()
        thread_count = max(1, min(max_threads, int(work / _MIN_THREAD_WORK)))
        chunk_size = math.ceil((window_offset + row_count) / step / thread_count) * step
        edges = [0, *range(chunk_size - window_offset, row_count, chunk_size), row_count]

        def score_chunk(start: int, stop: int) -> KernelOutput:
            chunk, offset = slice(start, stop), 0 if start else window_offset
            return kernel.score_rows(rows[chunk], weights[chunk], offset, window_size, *args)

        if len(edges) == 2:
            return score_chunk(0, row_count)
        later_outputs = _get_thread_pool(os.getpid()).map(score_chunk, edges[1:-1], edges[2:])
        is_valid, *columns = zip(score_chunk(0, edges[1]), *later_outputs, strict=True)
        labels, distances, scores, is_outlier, tables = map(np.concatenate, columns)
        return all(is_valid), labels, distances, scores, is_outlier, tables
