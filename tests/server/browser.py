"""Opens pages in Chromium, and builds the models and incidents that the page tests show."""

import functools
from contextlib import contextmanager

import numpy as np
from playwright.sync_api import expect

from streamkm.alerting.records import Deviation, IncidentRecord
from streamkm.config.features import FeatureOptions
from streamkm.features.schema import Schema
from tests.support.models import fit_model

MARKUP = '</script><!--<img src=x onerror="window.ran=1"><b>{}</b>&amp;'
NAVIGATION_TIMEOUT_MS = 120_000
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
START_TIME = 1_700_000_000.0  # 2023-11-14 22:13:20 UTC

expect.set_options(timeout=60_000)


@contextmanager
def open_page(browser, url, route="", **context_options):
    """Open the view `route` of `url`. A script error or a request outside `url` fails the test."""
    with browser.new_context(**context_options) as context:
        context.set_default_timeout(NAVIGATION_TIMEOUT_MS)
        page, errors = context.new_page(), []

        def filter_request(intercepted):
            if intercepted.request.url.startswith(url):
                return intercepted.continue_()
            errors.append(intercepted.request.url)
            return intercepted.abort()

        def record_message(message):
            # The page displays failed requests, such as the lookup of an unknown id.
            if message.type == "error" and "Failed to load resource" not in message.text:
                errors.append(message.text)

        page.route(lambda request_url: not request_url.startswith(url), filter_request)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_message)
        page.goto(url + route)
        yield page
        assert errors == []


def open_view(page, route):
    page.evaluate("route => { location.hash = route; }", route)


def get_row_cells(page, table_id, text):
    """Return the locator of the cells in the first row of a table that contains `text`."""
    return page.locator(f"#{table_id} tbody tr", has_text=text).first.locator("td")


def assert_markup_is_text(page, *expected_texts):
    """Check each (selector, MARKUP argument) in `expected_texts`, and that no markup has run."""
    for selector, word in expected_texts:
        expect(page.locator(selector)).to_contain_text(MARKUP.format(word))
    assert page.locator("img, b b").count() == 0
    assert page.evaluate("window.ran") is None


def fit_model_with_markup():
    """Return a fitted model and its segment names, with MARKUP in every user-supplied string."""
    category = FeatureOptions(categories=(MARKUP.format("value"), "plain"))
    schema = Schema({MARKUP.format("feature"): None, "kind": category})
    fitted = fit_model(schema, np.array([[0.0, 1, 0], [9, 0, 1]]).repeat(100, axis=0), k=2)
    return fitted, fitted.create_names(0, MARKUP.format("name"))


@functools.cache
def fit_wide_model(k, feature_count):
    """Fit `k` clusters to features with long names. The first one is a year."""
    rng = np.random.default_rng(0)
    names = ["year", *(f"mean_session_duration_on_mobile_{i}" for i in range(1, feature_count))]
    centers = 4 * rng.normal(size=(k, feature_count))
    centers[:, 0] += 1969
    rows = rng.permutation(centers.repeat(30, axis=0)) + rng.normal(size=(30 * k, feature_count))
    return fit_model(Schema.from_names(names), rows, k)


def make_incident(number=1, **fields):
    defaults = {
        "start_time": START_TIME,
        "count": 40,
        "deviations": [Deviation("spend", 9123.0, 60.5)],
        "example_ids": ['"card-7"', str(2**63 - 1)],
        "partition": 2,
        "offset": 517,
    }
    return IncidentRecord(key=f"model/incident/{number}", number=number, **defaults | fields)
