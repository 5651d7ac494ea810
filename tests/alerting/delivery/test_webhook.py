import base64
import logging

import pytest
from prometheus_client import generate_latest

from streamkm.config import load_config
from streamkm.config.server import LogConfig
from streamkm.errors import ConfigError
from streamkm.logs import setup_logging
from streamkm.server.metrics import create_registry
from streamkm.storage.delivery_queues import decode_queues
from tests.support.process import wait_until
from tests.support.receiver import HttpReceiver

SECRET = "s3cret"


def add_secrets(url):
    return f"{url.replace('//', f'//user:{SECRET}@')}/{SECRET}?token={SECRET}"


def test_failed_requests_are_retried_in_order(make_harness, receiver):
    statuses = iter([503, 404, 429])
    receiver.choose_status = lambda body: next(statuses, 200)
    harness = make_harness(webhook=add_secrets(receiver.url))
    for number, state in (1, "opened"), (2, "opened"), (1, "closed"):
        harness.enqueue_notice(number, state)
    bodies = receiver.wait_for_bodies(3)
    assert [body["id"] for body in bodies] == ["m/1opened", "m/2opened", "m/1closed"]
    assert bodies[0]["deviations"][0] == {"feature": "latency", "value": 412, "baseline": 80.5}
    assert bodies[0]["example_ids"] == ["h1", 17]
    request = receiver.requests[0]
    assert request.path == f"/{SECRET}?token={SECRET}"
    assert request.headers["Content-Type"] == "application/json"
    assert base64.b64decode(request.headers["Authorization"][6:]).decode() == f"user:{SECRET}"
    stats = harness.status.delivery_stats["webhook"]
    wait_until(lambda: stats.queued_count == 0)
    assert (stats.delivered_count, stats.failure_count) == (3, 3)
    assert decode_queues(harness.dispatcher.to_sections()) == {"webhook": []}


def test_refused_body_does_not_block_other_incidents(make_harness, receiver):
    receiver.choose_status = lambda body: 422 if body["incident"] == 1 else 200
    harness = make_harness(webhook=receiver.url)
    for number, state in (1, "opened"), (1, "closed"), (2, "opened"):
        harness.enqueue_notice(number, state)
    assert [body["id"] for body in receiver.wait_for_bodies(1)] == ["m/2opened"]
    receiver.set_status(200)
    assert [body["id"] for body in receiver.wait_for_bodies(3)[1:]] == ["m/1opened", "m/1closed"]


def test_unresponsive_endpoint_does_not_block_the_other(make_harness, receiver):
    with HttpReceiver() as unresponsive:
        unresponsive.is_responding.clear()
        harness = make_harness(webhook=unresponsive.url, alertmanager=receiver.url)
        for number in range(1, 6):
            harness.enqueue_notice(number, "opened")
        receiver.wait_for_bodies(5)
        harness.status.clock = lambda: harness.clock.get_wall_time() + 100
        metrics = generate_latest(create_registry(harness.status)).decode()
    assert 'streamkm_delivery_queue_length{destination="webhook"} 5.0' in metrics
    assert 'streamkm_delivery_age_seconds{destination="webhook"} 1' in metrics


def test_queue_of_unconfigured_destination_is_kept(make_harness, receiver, dead_address):
    first = make_harness(webhook=f"http://{dead_address}")
    first.enqueue_notice(1, "opened")
    second = make_harness(alertmanager=f"http://{dead_address}")
    second.dispatcher.load_queues(first.dispatcher.to_sections())
    second.enqueue_notice(2, "opened")
    make_harness(webhook=receiver.url).dispatcher.load_queues(second.dispatcher.to_sections())
    assert [body["id"] for body in receiver.wait_for_bodies(1)] == ["m/1opened"]


@pytest.fixture
def debug_logging():
    root, package = logging.getLogger(), logging.getLogger("streamkm")
    handlers, root_level, package_level = root.handlers, root.level, package.level
    setup_logging(LogConfig(level="debug"))
    yield
    root.handlers = handlers
    root.setLevel(root_level)
    package.setLevel(package_level)


@pytest.mark.usefixtures("debug_logging")
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (307, "status 307. Redirects are not followed"),
        (500, "status 500"),
        (99, "failed with RemoteProtocolError"),
        ("refused", "Cannot connect to alerts.webhook.url"),
        ("tls", "Cannot connect to alerts.webhook.url"),
    ],
)
def test_failure_reveals_no_secret(make_harness, receiver, dead_address, caplog, fault, expected):
    receiver.set_status(fault)
    urls = {"refused": f"http://{dead_address}", "tls": receiver.url.replace("http", "https")}
    harness = make_harness(webhook=add_secrets(urls.get(fault, receiver.url)))
    harness.enqueue_notice(1, "opened")
    wait_until(lambda: expected in caplog.text, 20, lambda: caplog.text)
    metrics = generate_latest(create_registry(harness.status)).decode()
    queues = decode_queues(harness.dispatcher.to_sections())
    assert len(queues["webhook"]) == 1
    assert SECRET not in f"{caplog.text} {metrics} {queues}"
    assert "/redirected" not in [request.path for request in receiver.requests]


@pytest.mark.parametrize(
    "setting",
    [
        f"alerts.webhook.url=hooks.example/{SECRET}",
        f"alerts.webhook.url=ftp://hooks.example/{SECRET}",
        f"alerts.webhook.url=https://user:{SECRET}/x@hooks.example/",
        f"alerts.webhook.url=https://[{SECRET}/",
        f"alerts.alertmanager.url=https://hooks.example/a {SECRET}",
        f"alerts.webhook=https://hooks.example/{SECRET}",
        f"alerts=https://hooks.example/{SECRET}",
        f"alerts.webhook={{url:https://hooks.example/{SECRET}}}",
        f"alerts.webhook={{url: https://hooks.example/a,{SECRET}}}",
        f"alerts.webhook.url=[https://hooks.example/{SECRET}]",
        f"alerts.webhook.url:https://hooks.example/{SECRET}?a=[",
    ],
)
def test_configuration_error_reveals_no_secret(setting):
    with pytest.raises(ConfigError, match="alerts") as error:
        load_config(None, [setting])
    assert SECRET not in str(error.value)


def test_url_is_masked_and_may_be_empty():
    assert SECRET not in repr(load_config(None, [f"alerts.webhook.url=https://h/{SECRET}"]))
    assert not load_config(None, ["alerts.webhook.url=${STREAMKM_UNSET:-}"]).alerts.webhook.url
