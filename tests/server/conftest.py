import contextlib
import json

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from streamkm.alerting.incidents import IncidentTracker
from streamkm.analysis.model_profile import ModelProfile
from streamkm.config import load_config
from streamkm.config.model_settings import ModelSettings
from streamkm.features.schema import Schema
from streamkm.model.model import Model
from streamkm.server.server import serve_http
from streamkm.server.status import Status
from tests.support.http import HttpClient
from tests.support.tools import require_program

NAME_TO_ESCAPE = 'dwell "s"\\\n<b>'
FEATURES = {"spend": None, NAME_TO_ESCAPE: None, "plan": {"categories": ["free", "paid", "team"]}}


@pytest.fixture(scope="session")
def make_config():
    """A function from `--set` overrides to a configuration that serves on any free port."""
    defaults = [f"features={json.dumps(FEATURES)}", "id_field=user", "http.port=0"]
    return lambda *overrides: load_config(None, [*defaults, *overrides])


@pytest.fixture(scope="session")
def profile(make_config):
    """Two segments: spend near 10 on the free plan, and near 100 on the paid plan."""
    schema = Schema.from_config(make_config())
    rng = np.random.default_rng(0)
    is_paid = rng.integers(2, size=4000)
    plan_columns = 1 - is_paid, is_paid, 0 * is_paid
    rows = np.column_stack(
        [rng.normal(10 + 90 * is_paid), rng.normal(5 + 20 * is_paid), *plan_columns]
    )
    model = Model(
        ModelSettings(names=schema.names, weights=schema.weights, groups=schema.groups, k=2)
    )
    model.seed_centers(rows)
    model.apply_summary(model.score_batch(rows)[1])
    return ModelProfile.from_model(model, schema)


@pytest.fixture
def status(profile):
    """The status of a leader that is ready."""
    status = Status("shoppers", FEATURES)
    status.not_ready_reason, status.is_leader = None, True
    status.set_profile(profile)
    return status


@pytest.fixture
def start_server(make_config, status):
    """A function that serves `status` with `--set` overrides, and returns an HttpClient."""
    with contextlib.ExitStack() as stack:

        def start_server(*overrides):
            return HttpClient(stack.enter_context(serve_http(make_config(*overrides), status)))

        yield start_server


@pytest.fixture(scope="module")
def browser():
    """Chromium. Its scope is a module, because Playwright occupies the thread's event loop."""
    chromium = require_program("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def set_incidents(monkeypatch):
    """A function that makes every snapshot list the given IncidentRecords."""

    def set_incidents(*records):
        monkeypatch.setattr(IncidentTracker, "list_incidents", lambda _: list(records))

    return set_incidents
