"""The checks of the endpoints that write. test_page_group.py covers the edits on a broker."""

import json

import pytest

from streamkm.errors import InputError, TransportError
from streamkm.server import server
from streamkm.server.server import serve_http
from streamkm.storage import edits
from tests.support.http import HttpClient

JSON_HEADERS = {"Content-Type": "application/json"}
NAME_PATH = "/api/segments/1/name"
REQUESTS = [
    (NAME_PATH, '{"name": "Paid"}'),
    ("/api/incidents/decision", '{"key": "1", "decision": "accepted"}'),
]


@pytest.fixture(autouse=True)
def submitted_edits(monkeypatch):
    """The arguments of each edit, which is recorded instead of being sent to a broker."""
    submitted = []
    for name in ("set_segment_name", "decide_incident"):
        monkeypatch.setattr(edits, name, lambda _, __, *arguments: submitted.append(arguments))
    return submitted


def test_edits_are_submitted(start_server, submitted_edits):
    http_client = start_server()
    origin = "http://{}:{}".format(*http_client.address)
    for (path, body), headers in zip(REQUESTS, ({}, {"Origin": origin}), strict=True):
        assert http_client.post(path, body, **JSON_HEADERS | headers).status == 200
    assert submitted_edits == [(1, "Paid"), ("1", "accepted")]


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_request_that_another_site_can_send_is_refused(start_server, submitted_edits, path, body):
    http_client = start_server()
    for headers, expected_status in [
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        (JSON_HEADERS | {"Sec-Fetch-Site": "cross-site"}, 403),
        (JSON_HEADERS | {"Sec-Fetch-Site": "same-site"}, 403),
        (JSON_HEADERS | {"Origin": "http://shop.example"}, 403),
        (JSON_HEADERS | {"Origin": "null"}, 403),
        (JSON_HEADERS | {"Host": "shop.example"}, 403),
    ]:
        response = http_client.post(path, body, **headers)
        assert response.status == expected_status, headers
        assert "Access-Control-Allow-Origin" not in response.headers
    assert http_client.get(path).status == 405
    assert "frame-ancestors 'self'" in http_client.get("/").headers["Content-Security-Policy"]
    assert submitted_edits == []


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_edit_requires_the_token(start_server, path, body):
    token = "0123456789abcdef"
    http_client = start_server(f"http.token={token}")
    assert http_client.post(path, body, **JSON_HEADERS).status == 401
    authorization = {"Authorization": f"Bearer {token}"}
    assert http_client.post(path, body, **JSON_HEADERS | authorization).status == 200


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_public_address_without_token_refuses_edits(
    start_server, monkeypatch, submitted_edits, path, body
):
    monkeypatch.setattr(server, "is_loopback", lambda host: False)
    response = start_server().post(path, body, **JSON_HEADERS)
    assert (response.status, submitted_edits) == (403, [])
    assert "http.token" in response.json["error"]


@pytest.mark.integration
def test_page_of_another_loopback_origin_cannot_edit(browser, start_server, submitted_edits):
    url, other_url = ("http://{}:{}".format(*start_server().address) for _ in range(2))
    post_name = """([url, options]) => fetch(url, { method: "POST", ...options })
        .then((response) => response.type, () => "blocked")"""
    path, body = REQUESTS[0]
    json_options = {"body": body, "headers": JSON_HEADERS}
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{other_url}/healthz")  # has no Content-Security-Policy
        assert page.evaluate(post_name, [url + path, json_options]) == "blocked"
        assert page.evaluate(post_name, [url + path, {"body": body, "mode": "no-cors"}]) == "opaque"
        assert submitted_edits == []
        assert page.evaluate(post_name, [other_url + path, json_options]) == "basic"
    assert submitted_edits == [(1, "Paid")]


def test_invalid_or_outdated_request_is_refused(start_server, submitted_edits):
    http_client = start_server()
    for path, body, expected_status in [
        (NAME_PATH, "{", 400),
        (NAME_PATH, b'{"name": "\xff"}', 400),
        (NAME_PATH, '{"name": 7}', 400),
        (NAME_PATH, json.dumps({"name": "Paid", "generation": 99}), 409),
        ("/api/segments/2/name", '{"name": "Paid"}', 404),
        ("/api/incidents/decision", '{"key": "1", "decision": "maybe"}', 400),
    ]:
        assert http_client.post(path, body, **JSON_HEADERS).status == expected_status, body
    assert submitted_edits == []


@pytest.mark.parametrize(
    ("error_type", "expected_status"), [(InputError, 400), (TransportError, 503)]
)
def test_failed_edit_returns_its_cause(start_server, monkeypatch, error_type, expected_status):
    def raise_error(*_):
        raise error_type("The cause.")

    monkeypatch.setattr(edits, "set_segment_name", raise_error)
    response = start_server().post(*REQUESTS[0], **JSON_HEADERS)
    assert (response.status, response.json) == (expected_status, {"error": "The cause."})


def test_file_run_refuses_edits(make_config, status, submitted_edits):
    with serve_http(make_config(), status, is_file_run=True) as url:
        response = HttpClient(url).post(*REQUESTS[0], **JSON_HEADERS)
    assert (response.status, submitted_edits) == (409, [])
    assert "--model" in response.json["error"]
