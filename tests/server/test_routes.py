import threading
from concurrent.futures import ThreadPoolExecutor

from streamkm.server import page, page_state, response_cache


def test_worker_without_broker_is_healthy_but_not_ready(start_server, status):
    http_client = start_server()
    assert http_client.get("/readyz").status == 200
    status.not_ready_reason = "the broker is unreachable"
    assert http_client.get("/healthz").status == 200
    response = http_client.get("/readyz")
    assert (response.status, response.text) == (503, "the broker is unreachable\n")


def test_stalled_loop_is_neither_healthy_nor_ready(start_server, status, monkeypatch):
    http_client = start_server()
    monkeypatch.setattr(status, "get_heartbeat_age", lambda: 121.0)
    assert (http_client.get("/healthz").status, http_client.get("/readyz").status) == (503, 503)


def test_model_endpoint_uses_original_units(start_server):
    overview = start_server().get("/api/model").json
    assert overview["events"] == 4000
    assert sorted(round(c["centre"]["spend"]) for c in overview["clusters"]) == [10, 100]


def test_before_seeding_page_loads_and_api_returns_503(start_server, status):
    status.profile = None
    http_client = start_server()
    assert http_client.get("/page.json").status == 200
    for response in (http_client.get("/api/model"), http_client.post("/api/assign", "{}")):
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert "no centers yet" in response.json["error"]


def test_page_has_security_policy_plotly_and_alerts(start_server, status):
    status.record_alert("drift", "spend has moved")
    http_client = start_server()
    assert http_client.get("/").headers["Content-Security-Policy"] == page.build_live_policy()
    assert http_client.get("/plotly.js").text == page.get_plotly_path().read_bytes().decode()
    response = http_client.get("/page.json")
    assert "spend has moved" in response.text
    assert response.headers["Cache-Control"] == "no-store"


def test_page_data_is_built_once_and_does_not_block_probes(start_server, monkeypatch):
    wait_results, has_started, may_finish = [], threading.Event(), threading.Event()

    def build_when_released(*_):
        has_started.set()
        wait_results.append(may_finish.wait(60))
        return {}

    monkeypatch.setattr(page_state, "build_page_data", build_when_released)
    monkeypatch.setattr(response_cache, "MIN_TTL", 600)
    http_client = start_server()
    with ThreadPoolExecutor(8) as executor:
        responses = executor.map(http_client.get, ["/page.json"] * 8)
        assert has_started.wait(60)
        assert http_client.get("/healthz").status == 200
        may_finish.set()
        assert {response.status for response in responses} == {200}
    assert wait_results == [True]


def test_internal_error_is_logged_but_not_returned(start_server, monkeypatch, caplog):
    monkeypatch.setattr(page_state, "build_page_data", lambda *_: 1 / 0)
    response = start_server().get("/page.json")
    assert response.status == 500
    assert "ZeroDivisionError" in caplog.text
    assert "Zero" not in response.text


def test_unknown_method_or_path_returns_json_error(start_server):
    http_client = start_server()
    response = http_client.get("/api/assign")
    assert (response.status, response.headers["Allow"]) == (405, "POST")
    assert "Not Found" in http_client.get("/unknown").json["error"]
