"""The GPU engine against the reference. Without CuPy, its kernels run as plain Python."""

import contextlib
import importlib.util
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from streamkm.config.model_settings import ModelSettings, make_default_names
from streamkm.errors import InputError
from streamkm.model.model import Model
from tests.support import reference_engine
from tests.support.streams import make_blobs, make_centers

HAS_CUPY = importlib.util.find_spec("cupy") is not None
ROW_COUNT = 40_000 if HAS_CUPY else 150


class HostArray(np.ndarray):
    def set(self, source, stream):
        self[:] = source


class HostStream(contextlib.AbstractContextManager):
    def __init__(self, **options):
        self.options = options

    def __exit__(self, *exception):
        return None

    def synchronize(self):
        return None


def create_host_modules():
    """Return substitutes for `cupy` and `cupyx` that run a kernel's threads one after another."""
    launch, lock = SimpleNamespace(index=0), threading.Lock()

    def compile_kernel(function):
        def launch_kernel(grid, block, args):
            with lock:
                for launch.index in range(grid[0] * block[0]):
                    function(*args)

        return launch_kernel

    jit = SimpleNamespace(
        rawkernel=lambda device=False: (lambda function: function) if device else compile_kernel,
        grid=lambda _: launch.index,
        atomic_add=np.add.at,
    )
    cuda = SimpleNamespace(Device=HostStream, Stream=HostStream, get_current_stream=HostStream)
    overrides = {
        "cuda": cuda,
        "asnumpy": np.asarray,
        "asarray": np.array,
        "empty": lambda *args: np.empty(*args).view(HostArray),
    }
    cupyx = SimpleNamespace(jit=jit, empty_like_pinned=np.empty_like)
    return {"cupy": SimpleNamespace(**vars(np) | overrides), "cupyx": cupyx}


@pytest.fixture(scope="module")
def engine():
    with pytest.MonkeyPatch.context() as patch:
        for name, module in ({} if HAS_CUPY else create_host_modules()).items():
            patch.setitem(sys.modules, name, module)
        module = importlib.import_module("streamkm.model.gpu.engine")
        patch.setattr(module, "_MAX_TILE_CELLS", ROW_COUNT)  # several tiles on each stream
        yield module.GpuEngine().score_rows
        for name in ("engine", "kernels"):
            del sys.modules[f"streamkm.model.gpu.{name}"]


def create_scorer(rng, true_centers, k, **options):
    model = Model(ModelSettings(names=make_default_names(true_centers.shape[1]), k=k, **options))
    model.seed_centers(make_blobs(rng, true_centers, 600)[0])
    scorer = model.copy_scorer()
    scorer.position = 1000  # the batch crosses a window's end
    return scorer


def assert_matches_reference(scorer, rows, weights, engine):
    result, summary = scorer.copy().score_batch(rows, None, weights, engine)
    expected, expected_summary = scorer.copy().score_batch(
        rows, None, weights, reference_engine.score_rows
    )
    np.testing.assert_array_equal(result.cluster, expected.cluster)
    np.testing.assert_array_equal(result.outlier, expected.outlier)
    np.testing.assert_allclose(result.distance, expected.distance, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(result.score, expected.score, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(summary.tables, expected_summary.tables, rtol=1e-4, atol=1e-4)
    return result


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "options", [{}, {"metric": "cosine"}, {"metric": "mahalanobis"}, {"pca": 2}], ids=str
)
def test_gpu_engine_matches_reference(engine, options, dtype):
    rng = np.random.default_rng(0)
    true_centers = make_centers(rng, 5, 6)
    scorer = create_scorer(rng, true_centers, 7, **options)
    rows = make_blobs(rng, true_centers, ROW_COUNT)[0].astype(dtype)
    rows[::30] += 40 * rng.normal(size=rows[::30].shape)
    assert assert_matches_reference(scorer, rows, np.empty(0), engine).outlier.any()

    scorer.centers += 0.5  # in place, as learning does: the resident copy must be replaced
    scorer.update_center_points(scorer.is_active)
    assert_matches_reference(scorer, rows, rng.random(ROW_COUNT), engine)


def test_gpu_engine_separates_close_centers_despite_distant_center(engine):
    rng = np.random.default_rng(0)
    true_centers = np.array([[0, 0], [12, 12], [1e6, 1e6]])
    scorer = create_scorer(rng, true_centers, 3, scale="none")
    rows, true_labels = make_blobs(rng, true_centers, ROW_COUNT)
    assert len(set(zip(true_labels, scorer.assign_rows(rows, engine).cluster, strict=True))) == 3


def test_gpu_engine_handles_missing_and_invalid_values(engine):
    rng = np.random.default_rng(0)
    true_centers = make_centers(rng, 3, 4)
    scorer, rows = create_scorer(rng, true_centers, 3), make_blobs(rng, true_centers, ROW_COUNT)[0]
    rows[::7, 1] = np.nan
    assert_matches_reference(scorer, rows, np.empty(0), engine)
    assert len(scorer.assign_rows(rows[:0], engine).cluster) == 0
    rows[-1, 2] = np.inf
    with pytest.raises(InputError, match="finite"):
        scorer.assign_rows(rows, engine)
