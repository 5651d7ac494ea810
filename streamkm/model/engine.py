"""Selects the engine that runs the scoring step: the compiled kernel, on the CPU or on a GPU."""

from collections.abc import Callable

from streamkm.errors import ConfigError
from streamkm.model.arrays import Array
from streamkm.model.kernel import KernelArgs, KernelOutput
from streamkm.model.threads import ThreadedEngine
lazy from streamkm.model.gpu.engine import GpuEngine

# Takes rows, weights, window_offset, window_size and kernel_args, as `kernel.score_rows` does.
type Engine = Callable[[Array, Array, int, int, KernelArgs], KernelOutput]


def choose_engine(backend: str = "cpu", threads: int | None = None) -> Engine:
    """Return the engine for a backend.

    Args:
        backend: "cpu" or "cupy".
        threads: The maximum number of CPU threads, or None for all that are available.

    Raises:
        ConfigError: An argument is invalid, CuPy is not installed, or there is no GPU.
    """
    if threads is not None and threads < 1:
        raise ConfigError(f"The number of threads is {threads}. Use 1 or more, or leave it unset.")
    if backend == "cpu":
        return ThreadedEngine(threads).score_rows
    if backend != "cupy":
        raise ConfigError(f"backend is {backend!r}. Use cpu or cupy.")
    try:
        return GpuEngine().score_rows
    except ImportError:
        raise ConfigError(
            'The cupy backend needs CuPy. Install the extra: pip install ".[gpu]" in a clone.'
        ) from None
    except RuntimeError as error:  # the base class of CUDA's errors
        raise ConfigError(f"backend is 'cupy', but no GPU is usable: {error}") from None
