"""The live page of a `Status` that the test controls, in a real browser."""

import dataclasses

import numpy as np
import pytest
from playwright.sync_api import expect

from streamkm.alerting.records import Deviation
from streamkm.server import response_cache
from streamkm.server.server import serve_http
from streamkm.server.status import Status
from streamkm.storage.base import CommittedSnapshot
from tests.server.browser import (
    MARKUP,
    START_TIME,
    assert_markup_is_text,
    fit_model_with_markup,
    get_row_cells,
    make_incident,
    open_page,
    open_view,
)
from tests.support.models import fit_model_with_absent_features, get_customer_model

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def disable_response_cache(monkeypatch):
    monkeypatch.setattr(response_cache, "MAX_TTL", 0)
    monkeypatch.setattr(response_cache, "MIN_TTL", 0)


def replace_stats(profile, **changes):
    return dataclasses.replace(profile, stats=dataclasses.replace(profile.stats, **changes))


def test_overview_follows_seeding_and_reset(browser, make_config):
    status, fitted = Status(), get_customer_model()
    status.not_ready_reason = None
    with serve_http(make_config(), status) as url, open_page(browser, url) as page:
        expect(page.locator("#status")).to_have_text("Waiting for the first events")
        status.set_profile(fitted.create_profile(fitted.create_names(1, "Regulars")))
        status.record_alert("drift", "Cluster 1 has moved.")
        expect(page.locator("#segments li")).to_have_count(3)
        expect(page.locator("#totals")).to_contain_text("2,000")
        expect(page.locator("#map a")).to_have_text(["0", "1Regulars", "2"])
        expect(page.locator("#alerts")).to_contain_text("Regulars has moved.")

        profile = fit_model_with_absent_features().create_profile()
        profile.scorer.is_provisional[1] = True
        status.set_profile(replace_stats(profile, moving_clusters=(0,)))
        expect(get_row_cells(page, "centers", "All").nth(2)).to_have_text("-")
        expect(page.locator("#segments li")).to_have_count(2)
        expect(page.locator("#segments .tag")).to_have_text(["moving", "provisional"])

        status.profile = None  # as after `streamkm model reset`
        expect(page.locator("#status")).to_have_text("Waiting for the first events")
        expect(page.locator("#totals")).to_be_empty()
        expect(page.locator("section")).to_have_count(0)


def test_status_shows_why_worker_is_not_ready_or_unreachable(browser, make_config, status):
    status.history.record_event_times(np.array([START_TIME - 5, START_TIME]))
    with serve_http(make_config(), status) as url, open_page(browser, url) as page:
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.locator("#problem")).to_be_hidden()
        status.not_ready_reason = "No broker is reachable."
        expect(page.locator("#status")).to_have_text("Not ready")
        expected = "No broker is reachable. (last event 2023-11-14 22:13:20 UTC)"
        expect(page.locator("#problem")).to_have_text(expected)
        page.context.set_offline(True)
        expect(page.locator("#problem")).to_contain_text("No response from the worker")
        expect(page.locator("#segments li")).to_have_count(2)


def test_refresh_keeps_scroll_positions_and_selection(browser, make_config, status):
    for index in range(20):
        status.record_alert("drift", f"Notice {index} has a text that fills most of a line.")
    read_state = """() => [
        scrollY, getSelection().toString(),
        [...document.querySelectorAll("#alerts li")].at(-3).getBoundingClientRect().top,
    ]"""
    with serve_http(make_config(), status) as url, open_page(browser, url) as page:
        expect(page.locator("#alerts li")).to_have_count(20)
        page.evaluate("scrollTo(0, 150); document.getElementById('alerts').scrollTop = 130")
        page.locator("#segments li").last.evaluate("li => getSelection().selectAllChildren(li)")
        expected = page.evaluate(read_state)
        assert expected[0] == 150
        assert "spend" in expected[1]
        status.record_alert("drift", "A new notice.")
        status.set_profile(replace_stats(status.profile, events=4321, shares=np.array([0.3, 0.7])))
        expect(page.locator("#totals")).to_contain_text("4,321")
        expect(page.locator("#segments li").first).to_contain_text("30.0%")
        expect(page.locator("#alerts li")).to_have_count(21)
        assert page.evaluate(read_state) == pytest.approx(expected, abs=1)


def test_segment_view_has_profile_history_and_example_events(browser, make_config, status):
    profile = status.profile
    cluster = int(profile.scorer.centers[:, 0].argmax())
    with serve_http(make_config(), status) as url, open_page(browser, url) as page:
        status.set_profile(replace_stats(profile, events=5000, shares=np.array([0.25, 0.25])))
        page.locator("#segments a").nth(cluster).click()
        assert page.url.endswith(f"#/segments/{cluster}")
        expect(get_row_cells(page, "profile", "spend").first).to_have_text("100")
        expect(page.locator("#members tbody tr")).to_have_count(8)
        assert float(page.locator("#members td").first.inner_text()) == pytest.approx(100, abs=1)
        page.get_by_label("Feature").select_option("spend")
        read_values = "id => document.getElementById(id).data[0].y"
        assert page.evaluate(read_values, "size") == pytest.approx([0.5, 0.25], abs=0.05)
        assert page.evaluate(read_values, "center") == pytest.approx([100, 100], abs=1)

        page.get_by_label("Segment name").fill("Half typed")
        status.set_profile(replace_stats(profile, events=6543))
        expect(page.locator("#totals")).to_contain_text("6,543")
        expect(page.get_by_label("Segment name")).to_have_value("Half typed")
        expect(page.get_by_label("Segment name")).to_be_focused()
        open_view(page, "#/segments/7")
        expect(page.locator("#message")).to_have_text("There is no segment 7.")


def test_incident_view(browser, make_config, status, set_incidents):
    closed = make_incident(2, state="closed", end_time=START_TIME + 600, reason="quiet")
    set_incidents(make_incident(1, severity="critical", row=3), closed)
    status.snapshot = CommittedSnapshot(0, 1, {})
    with serve_http(make_config(), status) as url, open_page(browser, url, "/#/incidents") as page:
        expect(page.locator("#links")).to_contain_text("1 open")
        expect(page.locator("#incidents a")).to_have_text(["Incident 1", "Incident 2"])
        expect(page.locator("#incidents li").first).to_contain_text("card-7 and others")
        page.get_by_role("link", name="Incident 1").click()
        expect(page.locator("#heading .tag")).to_have_text(["open", "critical"])
        expect(get_row_cells(page, "deviations", "spend")).to_have_text(["9123", "60.5", "151×"])
        expect(page.locator("#example-ids li")).to_have_text(["card-7", str(2**63 - 1)])
        expect(page.locator("#examples-card")).to_contain_text("partition 2, offset 517, row 3")
        open_view(page, "#/incidents/2")
        expected = ["2023-11-14 22:13:20 UTC", "2023-11-14 22:23:20 UTC", "10 min", "40"]
        expect(page.locator("#heading dd")).to_have_text(expected)


def test_page_with_token_shows_markup_as_text(browser, make_config, set_incidents):
    fitted, names = fit_model_with_markup()
    status, token = Status(), "a-token-for-this-test-only"
    status.is_leader, status.not_ready_reason = True, MARKUP.format("reason")
    status.snapshot = CommittedSnapshot(0, 1, {})
    status.set_profile(fitted.create_profile(names))
    status.record_alert("outlier", MARKUP.format("message"), MARKUP.format("id"))
    deviation = Deviation(MARKUP.format("feature"), MARKUP.format("value"), "plain")
    id_json = '"{}"'.format(MARKUP.format("id").replace('"', '\\"'))
    set_incidents(make_incident(deviations=[deviation], example_ids=[id_json]))
    with (
        serve_http(make_config(f"http.token={token}"), status) as url,
        open_page(browser, url, http_credentials={"username": "any", "password": token}) as page,
    ):
        assert_markup_is_text(
            page,
            *[(selector, "feature") for selector in ("#centers", "#axes", "#incidents")],
            *[(selector, "name") for selector in ("#segments", "#map")],
            ("#alerts", "id"),
            ("#alerts", "message"),
            ("#problem", "reason"),
        )
        open_view(page, "#/segments/0")
        assert_markup_is_text(page, ("#heading", "name"), ("select", "feature"))
        open_view(page, "#/incidents/1")
        assert_markup_is_text(page, ("#deviations", "value"), ("#example-ids", "id"))
