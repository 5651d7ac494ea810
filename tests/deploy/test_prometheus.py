"""A real Prometheus, with the shipped rules, scrapes two groups on the demo stream.

The workers and the producer run the commands and the configuration of the Compose stack.
"""

import contextlib
import json
import math
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from streamkm.config import load_config
from streamkm.demo import ORDERS_CONFIG_PATH
from streamkm.demo.naming import choose_name
from streamkm.demo.scenario import SCENARIO_EVENT_COUNT
from tests.support.http import HttpClient
from tests.support.process import Process, run_cli, wait_until
from tests.support.receiver import HttpReceiver
from tests.support.tools import require_program

DEPLOY = Path(__file__).parents[2] / "deploy"
CONFIG_PATH = DEPLOY / "streamkm.yaml"
CONFIG = load_config(CONFIG_PATH, [])
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/streamkm.json").read_text())
DEMO_SECONDS, CUSTOMER_COUNT = 30, 2404
CUSTOMER_JOB, ORDER_JOB = "streamkm", "order-outliers"
# Only a model that learns from events opens incidents.
ORDER_PANELS = {"Open incidents", "Incidents by severity", "Deliveries", "Delivery delay"}

# For each panel: the minimum series count, and the bounds of the maximum value.
K, FEATURE_COUNT, EPSILON = CONFIG.model.k, len(CONFIG.features), 1e-9
EXPECTED = {
    "Workers up": (1, 2, 2),
    "Not ready": (1, 0, 2),
    "Leaders": (1, 1, 2),
    "Events a second": (1, 100, 1e5),
    "Lag": (1, 0, 1e5),
    "Checkpoint age": (1, 0, 120),
    "Open incidents": (1, 1, 50),
    "Events in the model": (1, 10_000, 1e6),
    "Throughput": (1, 100, 1e5),
    "Latency": (1, EPSILON, 600),
    "Inertia": (1, EPSILON, 10 * FEATURE_COUNT),
    "Drift by signal": (4, 1, 1e4),
    "Outlier rate": (1, EPSILON, 1),
    "Shares": (K, 1 / K, 1),
    "Centre movement": (K, 0.1, 1e3),
    "Generations": (K, 0, 50),
    "Incidents by severity": (1, 0, 50),
    "Deliveries": (1, 0, 100),
    "Delivery delay": (1, 0, 60),
    "Entities by segment": (K, 700, 2500),
    "Flows between segments": (K, EPSILON, 1e4),
    "Transitions by cause": (5, EPSILON, 1e4),
    "Feature shift": (FEATURE_COUNT, 0.01, 1e3),
    "Missing rate": (FEATURE_COUNT, EPSILON, 1),
    "Rejects": (1, EPSILON, 100),
    "Filtered events": (3, EPSILON, 100),
    "CPU": (2, EPSILON, 16),
    "Memory": (2, 2e7, 2**30),
    "Rebalances and faults": (1, 0, 10),
}


class Prometheus:
    def __init__(self, stack, directory, workers_by_job):
        jobs = [
            {
                "job_name": job,
                "static_configs": [{"targets": [f"127.0.0.1:{w.address[1]}" for w in workers]}],
            }
            for job, workers in workers_by_job.items()
        ]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(DEPLOY / "prometheus/rules.yaml")],
            "scrape_configs": jobs,
        }
        (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        command = [require_program("prometheus"), "--web.listen-address=127.0.0.1:0"]
        command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        log = directory / "log"
        with log.open("w") as output:
            process = stack.enter_context(subprocess.Popen(command, cwd=directory, stderr=output))
        stack.callback(process.kill)
        listening = re.compile(r'"Listening on".* address=(\S+)')
        self._client = HttpClient(
            wait_until(lambda: listening.search(log.read_text()), 60, log.read_text)[1]
        )
        wait_until(lambda: self._client.get("/-/ready").status == 200)
        self._start = self._query_time = time.time()

    def _query(self, path, expr, **parameters):
        expr = expr.replace("$job", CUSTOMER_JOB).replace("$__rate_interval", "10s")
        response = self._client.get(
            f"/api/v1/{path}?{urlencode({'query': expr, **parameters})}"
        ).json
        assert response["status"] == "success", response
        return response["data"]["result"]

    def query_instant(self, expr):
        return [
            float(series["value"][1])
            for series in self._query("query", expr, time=self._query_time)
        ]

    def wait_until(self, expr):
        """Advance the query time until `expr` has a result and all earlier scrapes are stored."""

        def has_result():
            self._query_time = time.time() - 2
            return self.query_instant(expr)

        wait_until(has_result, 120, expr, interval=0.25)

    def query_range(self, expr):
        """Return the labels and values of each series. Grafana draws a NaN as a gap."""
        time_range = {"start": self._start, "end": self._query_time + 1, "step": 1}
        return [
            (series["metric"], [float(value) for _, value in series["values"] if value != "NaN"])
            for series in self._query("query_range", expr, **time_range)
        ]


def get_dockerfile_arguments(pattern):
    """Return the arguments of the Dockerfile instruction that matches `pattern`."""
    return json.loads(re.search(rf"{pattern} (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])


def name_champions(client, localize_command):
    clusters = client.get("/api/model").json["clusters"]
    (cluster,) = (c["cluster"] for c in clusters if choose_name(c["centre"]) == "Champions")
    command = ["model", "name", cluster, "Champions", "-c", CONFIG_PATH]
    completed = run_cli(*localize_command(command))
    assert completed.returncode == 0, completed.stderr


@pytest.fixture(scope="module")
def group(broker, tmp_path_factory):
    """Prometheus and the workers' HTTP clients, after the whole demo stream has been consumed."""
    require_program("prometheus")
    subprocess.run([sys.executable, DEPLOY / "warm_cache.py"], check=True)
    kafka = broker.make_settings(topic=broker.create_topic(partitions=4))

    def localize_command(command, path=CONFIG_PATH, kafka=kafka):
        overrides = f"kafka={json.dumps(kafka)}", "http.host=127.0.0.1", "http.port=0"
        return [
            path if argument == "/etc/streamkm/config.yaml" else argument for argument in command
        ] + [f"--set={override}" for override in overrides]

    run_command = get_dockerfile_arguments("^CMD")
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    produce_command = services["producer"]["command"]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Process(*localize_command(run_command))) for _ in range(2)]
        clients = [HttpClient.for_worker(worker) for worker in workers]
        order_kafka = broker.make_settings(topic=kafka["topic"])
        receiver = stack.enter_context(HttpReceiver())
        order_worker = stack.enter_context(
            Process(
                *localize_command(run_command, ORDERS_CONFIG_PATH, order_kafka),
                f"--set=alerts.alertmanager.url={receiver.url}",
                env={"STREAMKM_BROKER": broker.address},
            )
        )
        jobs = {CUSTOMER_JOB: clients, ORDER_JOB: [HttpClient.for_worker(order_worker)]}
        prometheus = Prometheus(stack, tmp_path_factory.mktemp("prometheus"), jobs)
        prometheus.wait_until("count(streamkm_partitions * streamkm_ready == 2) == 2")
        prometheus.wait_until("sum(streamkm_partitions * streamkm_ready) == 8")
        for client in clients:  # an incomplete request stays open on each worker throughout
            slow_connection = stack.enter_context(socket.create_connection(client.address))
            slow_connection.sendall(b"POST /api/assign HTTP/1.0\r\nContent-Length: 99\r\n\r\n[")
        with Process(*localize_command(produce_command), "--duration", DEMO_SECONDS) as producer:
            prometheus.wait_until('max(streamkm_model_events{job="$job"}) > 5000')
            name_champions(clients[0], localize_command)
            assert producer.popen.wait(120) == 0, producer.output
        incomplete = {"customer": "c00000", "time": "2025-05-01T00:00:00Z", "amount": 50}
        without_id = incomplete | {"customer": None}
        broker.produce(kafka["topic"], [incomplete, without_id, b"{bad"], partition=0)
        prometheus.wait_until(
            'sum(streamkm_rejected_total{job="$job"}) > 0 and sum(up) == 3 '
            "and sum(streamkm_lag_messages) == 0 "
            f'and sum(streamkm_events_total{{job="$job"}}) > {SCENARIO_EVENT_COUNT} '
            "and sum(streamkm_model_events) == sum(streamkm_events_total)"
        )
        yield prometheus, clients, *jobs[ORDER_JOB]


@pytest.mark.timeout(600)
def test_demo_stream_through_prometheus(group, subtests):
    """One test, so that parallel runners start the group once."""
    prometheus, clients, order_client = group
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            with subtests.test(panel["title"], query=target["refId"]):
                min_series_count, low, high = EXPECTED[panel["title"]]
                job = ORDER_JOB if panel["title"] in ORDER_PANELS else CUSTOMER_JOB
                all_series = prometheus.query_range(target["expr"].replace("$job", job))
                values = [value for _, series in all_series for value in series]
                assert len(all_series) >= min_series_count
                assert all(math.isfinite(value) and value >= 0 for value in values)
                assert low <= max(values) <= high
                legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
                names = {label for label in legend if label.endswith("name")}  # optional
                assert all(legend - names <= labels.keys() for labels, _ in all_series)
                for label in names:
                    assert any(labels.get(label) == "Champions" for labels, _ in all_series)

    with subtests.test("reseeds and drift have annotations"):
        assert all(
            prometheus.query_range(annotation["expr"])
            for annotation in DASHBOARD["annotations"]["list"]
        )
        assert prometheus.query_instant('streamkm_worker_info{job="$job"}') == [1, 1]

    with subtests.test("the model's event count is the sum of the workers' counts"):
        event_counts = prometheus.query_instant('streamkm_events_total{job="$job"}')
        assert min(event_counts) > 0
        assert prometheus.query_instant('streamkm_model_events{job="$job"}') == [sum(event_counts)]
        assert prometheus.query_instant('sum(streamkm_cluster_share{job="$job"})') == [
            pytest.approx(1)
        ]
        assert sorted(prometheus.query_instant('streamkm_leader{job="$job"}')) == [0, 1]

    with subtests.test("the workers' entities add up to the customers"):
        for metric in ("streamkm_entities", "streamkm_segment_entities"):
            assert prometheus.query_instant(f"sum({metric})") == [CUSTOMER_COUNT]

    with subtests.test("the drift alert fires, and no critical one"):
        assert prometheus.query_instant(
            'ALERTS{alertname="StreamKMDrift", alertstate="firing", job="$job"}'
        )
        before_drift = 'sum(streamkm_events_total{job="$job"}) < 15000 and sum(up) == 3'
        assert not prometheus.query_range(
            f'ALERTS{{alertname="StreamKMDrift", job="$job"}} and on () ({before_drift})'
        )
        assert not prometheus.query_range('ALERTS{severity="critical", alertstate="firing"}')

    with subtests.test("the order worker delivers its incidents"):
        assert min(prometheus.query_instant("streamkm_deliveries_total")) > 0

    with subtests.test("series stay within the documented bound"):
        entity_series_count = 6 + K + (K + 1) * K
        for client in clients:
            all_series = prometheus.query_range(
                f'{{__name__=~"(streamkm|process)_.*", instance=~".*:{client.address[1]}"}}'
            )
            assert 50 < len(all_series) < 80 + 6 * K + 2 * FEATURE_COUNT + entity_series_count

    with subtests.test("the image's health check passes"):
        _, *probe = get_dockerfile_arguments("^ +CMD")
        probe = [argument.replace("9464", str(clients[0].address[1])) for argument in probe]
        assert subprocess.run([sys.executable, *probe]).returncode == 0

    for client in clients:
        with subtests.test("promtool accepts the metrics, and either worker finds a customer"):
            check = [require_program("promtool"), "check", "metrics"]
            subprocess.run(check, input=client.get("/metrics").text, text=True, check=True)
            assert client.get("/api/entities/c00001").json["id"] == "c00001"

    with subtests.test("only the model of single orders assigns a posted order"):
        order = json.dumps({"customer": "c00001", "amount": 50})
        assert len(order_client.post("/api/assign", order).json["results"]) == 1
        assert "aggregates" in clients[0].post("/api/assign", order).json["error"]
