"""The pages of a group's workers on a broker, in a real browser."""

import re

from playwright.sync_api import expect

from tests.server.browser import get_row_cells, open_page, open_view
from tests.support.http import HttpClient
from tests.support.worker_group import get_metric, is_ready, make_events, split_into_batches


def get_page_url(worker):
    return "http://{}:{}".format(*HttpClient.for_worker(worker).address)


def start_two_workers(group):
    """Start two workers, and return the leader and the follower once both have a partition."""
    workers = [group.start_worker(), group.start_worker()]

    def find_roles():
        is_balanced = all(
            is_ready(each) and get_metric(each, "streamkm_partitions") for each in workers
        )
        leaders = [each for each in workers if get_metric(each, "streamkm_leader")]
        return is_balanced and len(leaders) == 1 and sorted(workers, key=leaders.__contains__)[::-1]

    return workers[0].wait_until(find_roles, timeout=240)


def save_name(page, name):
    page.get_by_label("Segment name").fill(name)
    page.get_by_role("button", name="Save name").click()
    expect(page.locator("#heading h2")).to_contain_text(name)


def search_entity(page, entity_id):
    page.get_by_label("Entity id").fill(entity_id)
    page.get_by_label("Entity id").press("Enter")


def assert_history_is_shown(page, tags):
    open_view(page, "#/")
    expect(page.locator("#segments")).to_contain_text("Champions")
    expect(page.locator("#alerts li", has_text="The model is frozen")).to_have_count(1)
    expect(page.locator("#map .cloud").first).to_have_attribute("d", re.compile("h0"))
    open_view(page, "#/incidents/1")
    for tag in tags:
        expect(page.locator("#heading h2")).to_contain_text(tag)
    expect(page.locator("#example-ids li").first).to_contain_text("900")


def test_history_survives_edits_leader_changes_and_a_broker_outage(browser, private_group):
    group = private_group(partitions=2, outliers={"incident_gap": "1h"})
    leader, follower = start_two_workers(group)
    group.produce(split_into_batches(make_events(6000), 100))
    group.wait_until_counted(6000, leader)
    group.run_cli("model", "freeze")
    group.produce([[{"id": 900_000 + i, "x": 500 + i % 3, "y": -400} for i in range(80)]])

    with open_page(browser, get_page_url(follower), "/#/segments/0") as page:
        expect(page.locator("#links")).to_contain_text("1 open")
        save_name(page, "Champions")
        assert_history_is_shown(page, ["open"])
        page.get_by_role("button", name="Reject").click()
        expect(page.locator("#heading h2")).to_contain_text("rejected")

        assert leader.stop() == 0
        follower.wait_until(lambda: get_metric(follower, "streamkm_leader"), timeout=120)
        assert_history_is_shown(page, ["rejected"])
        page.get_by_role("button", name="Accept").click()
        expect(page.locator("#heading h2")).to_contain_text(re.compile("closed.*accepted"))
    assert follower.stop() == 0

    with open_page(browser, get_page_url(group.start_worker())) as page:
        assert_history_is_shown(page, ["closed", "accepted"])

        group.run_cli("model", "reset", "--yes")
        expect(page.locator("#status")).to_have_text("Waiting for the first events")
        expect(page.locator("#totals")).to_be_empty()
        group.produce(split_into_batches(make_events(1000), 100))
        expect(page.locator("#totals")).to_contain_text("1,000")
        expect(page.locator("#message")).to_have_text("There is no incident 1 in the history.")
        expect(page.locator("#status")).to_have_text("Live")
        group.broker.stop_nodes()
        expect(page.locator("#status")).to_have_text("Not ready")
        expect(page.locator("#problem")).to_contain_text(re.compile(r"broker.*last event 20", re.S))


def test_every_worker_shows_entities_flows_and_members(browser, group, tmp_path):
    def make_orders(ids, level):
        return [{"id": f"c/{index}", "level": level + index % 5 / 10} for index in ids]

    features = {"level": {"aggregate": "last"}}
    group = group(
        "kafka-python", partitions=2, features=features, model={"k": 2, "warm_wait": "200ms"}
    )
    leader, follower = start_two_workers(group)
    group.produce([make_orders(range(100), 10) + make_orders(range(100, 200), 90)])
    group.wait_until_counted(200, leader)
    group.produce([[*make_orders(range(30), 90), {"id": " <b>c</b> ", "level": 10}]])
    group.wait_until_counted(231, leader)

    with open_page(browser, get_page_url(follower)) as page:
        expect(page.locator("#flows small")).to_have_text(["30", "30"])
        for entity_id in ("c/0", "c/1", "c/2", "c/3"):  # of both workers' partitions
            search_entity(page, entity_id)
            expect(page.locator("#heading h2")).to_have_text(entity_id)
            expect(get_row_cells(page, "comparison", "level").first).to_contain_text("90")
            expect(page.locator("#transitions small")).to_contain_text(["an event", "first event"])
        page.locator("#heading a").click()
        save_name(page, "Big spenders")
        expect(page.locator("#flows-to")).to_contain_text("Big spenders")
        expect(page.locator("#flows-to-card")).to_contain_text("New entities: 100")
        expect(page.locator("#members a")).to_have_count(8)
        search_entity(page, " <b>c</b> ")
        expect(page.locator("#heading h2")).to_have_text("<b>c</b>")
        search_entity(page, "c/1 ")
        expect(page.locator("#message")).to_contain_text("There is no entity with this id.")
        page.locator("#message a").click()
        expect(page.locator("#heading h2")).to_have_text("c/1")
    with open_page(browser, get_page_url(leader), "/#/entities/c%2F1") as page:
        expect(page.locator("#transitions li").first).to_contain_text("Big spenders")

    group.run_cli("report", "-o", tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert re.search(r'"page/flows":[^]]*"count":30}', report)
    assert '"c/1"' not in report
