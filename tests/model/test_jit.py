import logging

import numba

from streamkm.model import jit


def test_compilation_logs_progress_only_for_this_package(caplog, monkeypatch):
    def increment(value):
        return value + 1

    monkeypatch.setattr(jit, "_PROGRESS_INTERVAL", 0.0)
    caplog.set_level(logging.INFO, logger="streamkm")
    assert numba.njit(increment)(1) == 2
    assert not caplog.records
    increment.__module__ = jit.__name__
    assert numba.njit(increment)(1) == 2
    assert "Compiling for this CPU" in caplog.text
