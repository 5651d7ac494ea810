"""The decorators through which every function in the package is compiled with numba."""

import logging
import time
from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core import event

logger = logging.getLogger(__name__)

_FASTMATH_FLAGS = {"reassoc", "contract", "nsz"}
_PROGRESS_INTERVAL = 3.0  # seconds of compilation between two log records


class _CompilationProgress(event.Listener):
    """Logs that functions are being compiled, which would otherwise look like a hang."""

    def __init__(self) -> None:
        self._start_times: list[float] = []  # of nested compilations; numba's lock serializes them
        self._function_count, self._seconds, self._logged_seconds = 0, 0.0, 0.0

    def on_start(self, _: event.Event) -> None:
        self._start_times.append(time.monotonic())

    def on_end(self, compilation: event.Event) -> None:
        seconds = time.monotonic() - self._start_times.pop()
        if not compilation.data["dispatcher"].py_func.__module__.startswith("streamkm."):
            return
        self._function_count += 1
        self._seconds += 0 if self._start_times else seconds
        if self._seconds >= self._logged_seconds + _PROGRESS_INTERVAL:
            self._logged_seconds = self._seconds
            logger.info(
                "Compiling for this CPU: %d functions in %.0f s so far. Later runs use the cache.",
                self._function_count,
                self._seconds,
            )


event.register("numba:compile", _CompilationProgress())


def jit_with_options[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    """Return a decorator that compiles on first use with numba's `options`, and caches on disk."""

    def compile_function(function: F) -> F:
        all_options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **options}
        try:
            return cast(F, numba.njit(cache=True, **all_options)(function))
        except RuntimeError:  # no cache directory is writable, so each process compiles
            return cast(F, numba.njit(**all_options)(function))

    return compile_function


def jit_exact[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` with strict IEEE arithmetic."""
    return jit_with_options()(function)


def jit_fastmath[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` with reorderable sums, so that they vectorize. NaN is still handled."""
    return jit_with_options(fastmath=_FASTMATH_FLAGS)(function)


def jit_helper[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` as `jit_fastmath` does, for compiled callers only. It cannot allocate.

    It needs no Python wrapper, cache entry or reference counting, so it compiles and runs faster.
    """
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    decorate = numba.njit(
        error_model="numpy", fastmath=_FASTMATH_FLAGS, forceinline=True, **options
    )
    return cast(F, decorate(function))
