"""The report, its layout on a desktop and on a phone, and the plots of `suggest-k`."""

import itertools
import json
import math
import re
from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pytest
from playwright.sync_api import expect

from streamkm.config.features import FeatureOptions
from streamkm.features.schema import Schema
from streamkm.storage.timeline import MetricSample, Timeline, TimelineAlert
from tests.server.browser import (
    MARKUP,
    PHONE,
    START_TIME,
    assert_markup_is_text,
    fit_model_with_markup,
    fit_wide_model,
    get_row_cells,
    open_page,
    open_view,
)
from tests.support.models import fit_model, get_customer_model, run_command
from tests.support.process import run_cli, wait_until

pytestmark = pytest.mark.integration

MIN_CONTRAST = 4.5  # WCAG AA, for normal text
# Returns the contrast of each element's text. A canvas converts any CSS color to RGB.
COMPUTE_CONTRASTS = """elements => elements.map((element) => {
    const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const { color, backgroundColor } = getComputedStyle(element);
    const [a, b] = [color, backgroundColor].map((each) => {
        context.fillStyle = each;
        context.fillRect(0, 0, 1, 1);
        const [red, green, blue] = [...context.getImageData(0, 0, 1, 1).data].map((value) =>
            value <= 10 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    });
    return Math.max(a / b, b / a);
})"""


def write_report(model_path, *options):
    """Write a report beside `model_path`, and return its path."""
    path = model_path.with_name(f"report{len(options)}.html")
    run_command("report", "--model", model_path, "-o", path, *options)
    return path


def run_on_events(directory, events, *options, **settings):
    """Run on a file of `events` with the configuration `settings`, and return the model's path."""
    (directory / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    (directory / "config.yaml").write_text(json.dumps(settings))
    arguments = "-c", "config.yaml", "--input", "events.jsonl", "--output", "results.jsonl"
    completed = run_cli("run", *arguments, "--model", "model.skm", *options, cwd=directory)
    assert completed.returncode == 0, completed.stderr
    return directory / "model.skm"


@pytest.fixture(scope="module")
def wide_report_url(tmp_path_factory):
    fitted = fit_wide_model(k=40, feature_count=30)
    names = fitted.create_names(0, "Loyal weekend shoppers who buy garden furniture on a phone")
    return write_report(fitted.write_file(tmp_path_factory.mktemp("wide"), names=names)).as_uri()


def test_report_is_self_contained_and_shows_markup_as_text(browser, tmp_path):
    fitted, names = fit_model_with_markup()
    samples = tuple(
        MetricSample(time=60.0 * i, event_count=100 * i, inertia=1 + i, drift={"centre": i / 3})
        for i in range(5)
    )
    alert = TimelineAlert(time=0, kind="drift", message=MARKUP.format("message"))
    model_path = fitted.write_file(tmp_path, names=names, history=Timeline(samples, (alert,)))
    with open_page(browser, write_report(model_path, "--raw-rows").as_uri()) as page:
        assert_markup_is_text(
            page,
            ("#centers", "feature"),
            ("#segments", "name"),
            ("#alerts", "message"),
            ("#medoids", "value"),
        )
        assert page.evaluate("document.getElementById('inertia').data[0].y") == [1, 2, 3, 4, 5]
        assert page.evaluate("document.getElementById('drift').data[0].name") == "centre"
        open_view(page, "#/segments/0")
        expect(page.locator("#members tbody tr")).to_have_count(8)
        expect(page.locator("#view form")).to_have_count(0)


def test_incidents_have_event_time_and_report_names_its_source(browser, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(rng.choice([10, 30], 6000))
    values[5000:5060] += 5000
    events = [
        {"id": f"card-{index}", "time": START_TIME + index, "x": x}
        for index, x in enumerate(values.tolist())
    ]
    settings = {"features": ["x"], "id_field": "id", "time_field": "time", "model": {"k": 2}}
    model_path = run_on_events(tmp_path, events, **settings)
    path = write_report(model_path)
    assert "card-" not in path.read_text()
    assert "card-50" in write_report(model_path, "--raw-rows").read_text()
    with open_page(browser, path.as_uri()) as page:
        expected = "events.jsonl → model.skm · last event 2023-11-14 23:5"
        expect(page.locator("#source")).to_contain_text(expected)
        expect(page.locator("#source")).to_contain_text(f"written {datetime.now(UTC):%Y-}")
        assert {text[:10] for text in page.locator("time").all_inner_texts()} == {"2023-11-14"}
        page.get_by_role("link", name="Incident 1").click()
        expect(page.locator("#heading dd").first).to_contain_text("2023-11-14 23:3")
        expect(get_row_cells(page, "deviations", "x")).to_have_text(["above its baseline"])
        expect(page.locator("#examples-card")).to_contain_text("only with --raw-rows")
        expect(page.locator("#view button")).to_have_count(0)


def test_entity_report_has_flows_and_ids_only_with_raw_rows(browser, tmp_path):
    def get_level(index):  # 30 of the 100 low entities rise after 4,000 events
        return 90 if index % 200 >= 100 or (index > 4000 and index % 200 < 30) else 10

    events = [
        {"id": f"shopper-{index % 200}", "level": get_level(index) + index % 7 / 10}
        for index in range(6000)
    ]
    model_path = run_on_events(
        tmp_path,
        events,
        "--transitions=transitions.jsonl",
        features={"level": {"aggregate": "last"}},
        id_field="id",
        model={"k": 2},
    )
    transitions = map(json.loads, (tmp_path / "transitions.jsonl").read_text().splitlines())
    flows = Counter(
        (each["from_cluster"], each["to_cluster"])
        for each in transitions
        if each["cause"] == "event"
    )
    (((source, target), count),) = flows.items()
    assert count == 30
    path = write_report(model_path)
    assert "shopper-" not in path.read_text()
    with open_page(browser, path.as_uri(), "#/flows") as page:
        expect(page.locator("#flows path")).to_have_count(1)
        expect(page.locator("#flows .badge")).to_have_text([str(source), str(target)])
        expect(page.locator("#flow-table td").last).to_have_text("30")
        expect(page.locator("#search")).to_be_hidden()
    raw_url = write_report(model_path, "--raw-rows").as_uri()
    with open_page(browser, raw_url, f"#/segments/{target}") as page:
        expect(page.locator("#flows-to small")).to_have_text(["30", "30"])
        page.locator("#members a").first.click()
        expect(page.locator("#heading h2")).to_contain_text("shopper-")
        expect(get_row_cells(page, "comparison", "level").first).to_contain_text("90")


def test_log_feature_has_labeled_mean_and_geometric_mean(browser, tmp_path):
    spend = np.random.default_rng(0).lognormal(4, 1.4, 2000)
    schema = Schema({"spend": FeatureOptions(log=True), "visits": None})
    rows = np.column_stack([np.log1p(spend), np.full(len(spend), 3.0)])
    model_path = fit_model(schema, rows, k=1).write_file(tmp_path)
    with open_page(browser, write_report(model_path).as_uri()) as page:
        expected = ["spend mean", "spend geometric mean", "visits mean"]
        expect(page.locator("#centers .feature")).to_have_text(expected)
        _, *texts = get_row_cells(page, "centers", "All").all_inner_texts()
    expected = [spend.mean(), np.expm1(rows[:, 0].mean()), 3]
    assert list(map(float, texts)) == pytest.approx(expected, rel=0.03)
    terminal_text = run_command("inspect", "--model", model_path)
    assert re.search(rf"spend \(mean\) +{texts[0]} ", terminal_text)
    assert re.search(rf"spend \(geometric mean\) +{texts[1]} ", terminal_text)


def test_eight_segments_need_no_inner_scroll(browser, tmp_path):
    path = write_report(fit_wide_model(k=8, feature_count=4).write_file(tmp_path))
    with open_page(browser, path.as_uri()) as page:
        expect(page.locator("#segments li")).to_have_count(8)
        containers = page.locator("#segments, #segments-card, .table-scroll")
        assert containers.evaluate_all("all => all.every((e) => e.scrollHeight <= e.clientHeight)")


def test_wide_model_is_readable_on_a_desktop(browser, wide_report_url):
    with open_page(browser, wide_report_url) as page:
        badges = page.locator("#map .badge")
        expect(badges).to_have_text(list(map(str, range(40))))
        positions = badges.evaluate_all(
            "all => all.map((e) => e.getBoundingClientRect()).map(({ x, y }) => [x, y])"
        )
        assert min(itertools.starmap(math.dist, itertools.combinations(positions, 2))) > 18

        for is_descending in (True, False):
            page.get_by_role("button", name="year").click()
            _, *years = page.locator("#centers td:nth-child(3)").all_inner_texts()
            assert years == sorted(years, reverse=is_descending)
            assert all(re.fullmatch(r"19\d\d", year) for year in years)
        page.locator("#centers td").last.scroll_into_view_if_needed()
        expect(page.locator("#centers thead th").last).to_be_in_viewport()
        expect(page.locator("#centers tbody th").last).to_be_in_viewport()

        for scheme, grid_color in (("light", "229, 232, 238"), ("dark", "42, 50, 66")):
            page.emulate_media(color_scheme=scheme)
            grid_line = page.locator("#inertia .ygrid").first
            expect(grid_line).to_have_css("stroke", f"rgb({grid_color})")
            page.evaluate("""document.querySelector("nav").append(
                ...["live", "warning", "critical"].map((tone) => createTag(tone, tone)))""")
            labels = page.locator("#segments .badge, .tag")
            assert min(labels.evaluate_all(COMPUTE_CONTRASTS)) >= MIN_CONTRAST


def test_wide_model_is_readable_on_a_phone(browser, wide_report_url):
    with open_page(browser, wide_report_url, **PHONE) as page:
        session = page.context.new_cdp_session(page)
        for selector in ("#map", "#inertia"):
            page.locator(selector).scroll_into_view_if_needed()
            box, scroll_y = page.locator(selector).bounding_box(), page.evaluate("scrollY")
            x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
            for event_type, shift in [
                ("touchStart", 0),
                *(("touchMove", 20 * i) for i in (1, 2, 3)),
            ]:
                touch = {"type": event_type, "touchPoints": [{"x": x, "y": y - shift}]}
                session.send("Input.dispatchTouchEvent", touch)
            session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
            wait_until(lambda start=scroll_y: page.evaluate("scrollY") > start + 20, timeout=20)

        for route, selector in (("#/", "#centers"), ("#/segments/0", "#profile")):
            open_view(page, route)
            value_box = (
                page.locator(f"{selector} tbody tr").nth(1).locator("td").nth(1).bounding_box()
            )
            assert value_box["x"] + value_box["width"] < PHONE["viewport"]["width"]
            assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_k_selection_plots(browser, tmp_path):
    model_path, plot_path = get_customer_model().write_file(tmp_path), tmp_path / "k.html"
    run_command("suggest-k", "--model", model_path, "--max-k=5", "--plot", plot_path)
    with open_page(browser, plot_path.as_uri()) as page:
        expect(page.locator("#recommendation")).to_have_text("Recommended: k = 3")
        expect(page.locator(".plot .point")).to_have_count(6 * 4)  # 6 plots, k from 2 to 5
