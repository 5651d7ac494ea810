"""Validates each file in deploy/ with the program that uses it."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from streamkm.config import load_config
from tests.support.tools import require_program

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"

pytestmark = pytest.mark.integration


def read_yaml(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def run_checker(program, *arguments):
    completed = subprocess.run(
        [require_program(program), *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed


@pytest.mark.parametrize(
    ("command", "expected_output"),
    [
        ("promtool check config deploy/prometheus/prometheus.yaml", "16 rules found"),
        ("promtool test rules deploy/prometheus/rules_test.yaml", "SUCCESS"),
        ("amtool check-config deploy/prometheus/alertmanager.yaml", "SUCCESS"),
        ("actionlint -verbose .github/workflows/ci.yaml", "Found total 0 errors"),
    ],
)
def test_file_passes_its_native_checker(command, expected_output):
    completed = run_checker(*shlex.split(command))
    assert expected_output in completed.stdout + completed.stderr


def test_every_alert_has_test_severity_and_runbook_entry():
    groups = read_yaml("prometheus/rules.yaml")["groups"]
    rules = {rule["alert"]: rule for group in groups for rule in group["rules"]}
    runbook = (ROOT / "docs/runbook.md").read_text()
    entries = dict(re.findall(r"^## (\w+)\n\n(\w+)\.", runbook, re.MULTILINE))
    tested = re.findall(r"StreamKM\w+", (DEPLOY / "prometheus/rules_test.yaml").read_text())
    assert set(rules) == set(entries) == set(tested)
    for name, rule in rules.items():
        assert rule["labels"]["severity"] == entries[name].lower()
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


# The SDK prefers a newer schema, which provisioning in Grafana 12 does not accept by default.
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_dashboard_json_matches_generator():
    generated = runpy.run_path(str(DEPLOY / "grafana/dashboard.py"))["build_dashboard"]()
    assert json.loads(generated) == json.loads(
        (DEPLOY / "grafana/dashboards/streamkm.json").read_text()
    )


def test_compose_stack_is_complete_and_binds_only_loopback():
    config = run_checker(
        "docker-compose", "-f", "deploy/compose.yaml", "config", "--format", "json"
    )
    services = json.loads(config.stdout)["services"]
    assert {"kafka", "worker", "producer", "prometheus", "alertmanager", "grafana"} <= set(services)
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        binds = [volume for volume in service.get("volumes", ()) if volume["type"] == "bind"]
        assert all(Path(bind["source"]).exists() for bind in binds)
    (source,) = read_yaml("grafana/provisioning/datasources/prometheus.yaml")["datasources"]
    (provider,) = read_yaml("grafana/provisioning/dashboards/provider.yaml")["providers"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    assert provider["options"]["path"] in [v["target"] for v in services["grafana"]["volumes"]]


def test_kubernetes_manifests_match_schemas_and_configuration(tmp_path):
    generated = yaml.safe_load_all(run_checker("kustomize", "build", "deploy/kubernetes").stdout)
    resources = {resource["kind"]: resource for resource in generated}
    for resource in resources.values():
        kubernetes_validate.validate(resource, "1.34", strict=True)
    path = tmp_path / "config.yaml"
    path.write_text(resources["ConfigMap"]["data"]["config.yaml"])
    config = load_config(path, [])
    pod = resources["Deployment"]["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] > config.checkpoint.stop_timeout
    assert pod["containers"][0]["ports"][0]["containerPort"] == config.http.port
    assert config.http.host == "0.0.0.0"


def test_dockerfile_copies_only_files_in_build_context():
    copies = re.findall(r"^COPY (?!--)(.*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    sources = {source for line in copies for source in line.split()}
    ignore = (DEPLOY / "Dockerfile.dockerignore").read_text()
    assert sources == set(re.findall(r"^!(.*)", ignore, re.MULTILINE))
    assert [source for source in sources if not (ROOT / source).exists()] == []


def test_systemd_unit_passes_verification(tmp_path):
    unit = tmp_path / "streamkm@.service"
    text = (DEPLOY / "systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/streamkm/bin/streamkm", sys.executable))  # it must exist
    assert unit.stem not in run_checker("systemd-analyze", "verify", str(unit)).stderr


@pytest.mark.parametrize("path", sorted(DEPLOY.rglob("streamkm.yaml")), ids=lambda p: p.parent.name)
def test_configuration_loads_with_and_without_token(path, monkeypatch):
    monkeypatch.delenv("STREAMKM_TOKEN", raising=False)
    config = load_config(path, [])
    assert config.features
    assert not config.http.token
    monkeypatch.setenv("STREAMKM_TOKEN", "secret")
    assert load_config(path, []).http.token.get_value() == "secret"
