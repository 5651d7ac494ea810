"""Moves batches to the GPU and back. The transfer takes longer than the arithmetic."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from typing import Any

import cupy
import cupyx
import numpy as np

from streamkm.model.arrays import Array
from streamkm.model.gpu import kernels
from streamkm.model.kernel import KernelArgs, KernelOutput
from streamkm.model.layout import STATISTIC_COUNT

_STREAM_COUNT = 4  # one thread's copy to page-locked memory is slower than the bus
_MAX_TILE_CELLS = 1 << 23  # of a tile's rows or products: 32 MiB, about the GPU's L2 cache
_MIN_TILE_CELLS = 1 << 20  # less does not pay for another thread
_BLOCK_SIZE = 64  # small, so that the rows of one tile occupy every multiprocessor


def _launch_kernel(kernel: Any, thread_count: int, *args: Any) -> None:
    kernel((math.ceil(thread_count / _BLOCK_SIZE),), (_BLOCK_SIZE,), args)


class GpuEngine:
    """Scores batches in tiles, on several CUDA streams, so that copies overlap with arithmetic."""

    def __init__(self) -> None:
        self._device = cupy.cuda.Device()
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(_STREAM_COUNT)]
        self._pool = ThreadPoolExecutor(_STREAM_COUNT - 1, thread_name_prefix="streamkm-gpu")
        # By field of `KernelArgs`: a copy of the last array, and the same on the device.
        self._resident_arrays: dict[str, tuple[Array, Any]] = {}

    def score_rows(
        self, rows: Array, weights: Array, window_offset: int, window_size: int, args: KernelArgs
    ) -> KernelOutput:
        """Return the result of `kernel.score_rows`, which documents the arguments."""
        (n, d), k = rows.shape, len(args.center_points)
        slice_count = (window_offset + n - 1) // window_size + 1 if window_size and n else 0
        with self._device:
            model = KernelArgs(*starmap(self._upload_if_changed, args._asdict().items()))
            device_weights = cupy.asarray(weights, np.float64)
            outputs = [cupy.empty(n, dtype) for dtype in (np.int32, np.float64, np.float32, bool)]
            tables = cupy.zeros((slice_count, k, d + STATISTIC_COUNT))
            invalid_count = cupy.zeros(1, np.int32)
            cupy.cuda.get_current_stream().synchronize()
            tile_size = max(math.ceil(n / _STREAM_COUNT), _MIN_TILE_CELLS // d)
            tile_size = min(tile_size, _MAX_TILE_CELLS // max(k, d))

            def score_tiles(stream_index: int) -> None:
                with self._device, self._streams[stream_index] as stream:
                    for start in range(stream_index * tile_size, n, _STREAM_COUNT * tile_size):
                        tile = slice(start, start + tile_size)
                        staged_rows = cupyx.empty_like_pinned(rows[tile])
                        staged_rows[:] = rows[tile]
                        device_rows = cupy.empty(staged_rows.shape, rows.dtype)
                        device_rows.set(staged_rows, stream)
                        labels, _, _, is_outlier = results = [array[tile] for array in outputs]
                        costs = _score_tile(device_rows, model, results, invalid_count)
                        if window_size:
                            _launch_kernel(
                                kernels.add_value_to_tables,
                                device_rows.size,
                                *(device_rows, device_weights[tile], labels, is_outlier, costs),
                                *(np.int64(window_offset + start), np.int64(window_size), tables),
                            )
                        stream.synchronize()  # `staged_rows` must outlive the copy

            stream_count = min(_STREAM_COUNT, math.ceil(n / tile_size))
            other_streams = self._pool.map(score_tiles, range(1, stream_count))
            score_tiles(0)
            list(other_streams)
            labels, distances, scores, is_outlier = map(cupy.asnumpy, outputs)
            is_valid = not cupy.asnumpy(invalid_count)[0]
            return is_valid, labels, distances, scores, is_outlier, cupy.asnumpy(tables)

    def _upload_if_changed(self, name: str, value: Any) -> Any:
        """Return a field of `KernelArgs` for the device. An unchanged array stays resident."""
        if not isinstance(value, np.ndarray):
            return np.float64(value) if isinstance(value, float) else np.int64(value)
        resident = self._resident_arrays.get(name)
        if resident is None or not np.array_equal(resident[0], value):
            resident = self._resident_arrays[name] = value.copy(), cupy.asarray(value)
        return resident[1]


def _score_tile(rows: Any, model: KernelArgs, results: list[Any], invalid_count: Any) -> Any:
    """Fill `results` (labels, distances, scores, is_outlier), and return the costs of `rows`."""
    points, costs = cupy.empty(rows.shape, np.float32), cupy.empty(len(rows), np.float32)
    _launch_kernel(
        kernels.standardize_values, rows.size, rows, model.standardization, points, invalid_count
    )
    if len(model.projection):
        points = points @ model.projection
    products = model.center_points @ points.T
    _launch_kernel(kernels.score_point, len(rows), points, products, *model[2:], *results, costs)
    return costs
