import contextlib
import re
import shlex
import signal
import socket

import pytest

from streamkm.demo.scenario import SCENARIO_EVENT_COUNT
from tests.support.process import run_cli

pytestmark = pytest.mark.integration

STARTUP_TIMEOUT = 240  # seconds; allows for an empty kernel cache on a busy machine
EXIT_ALTERNATE_SCREEN = "\x1b[?1049l"


def parse_page_address(output):
    return "127.0.0.1", int(re.search(r"Live page: .*:(\d+)", output)[1])


def test_demo_detects_every_change_in_the_scenario(tmp_path):
    completed = run_cli(
        "demo", "--duration", 8, "--set", "http.port=0", cwd=tmp_path, timeout=STARTUP_TIMEOUT
    )
    assert completed.returncode == 0, completed.stderr
    assert "\x1b" not in completed.stdout
    notices = re.findall(r"^ *([\d,]+)  (drift|reseed|incident): (.*)", completed.stdout, re.M)

    def has_notice(expected_kind, min_position, max_position, pattern=""):
        return any(
            kind == expected_kind
            and min_position <= int(position.replace(",", "")) <= max_position
            and re.search(pattern, message)
            for position, kind, message in notices
        )

    # A lagging worker reads its partitions at different positions, so the ranges are wide.
    assert not has_notice("drift", 0, 4_000)
    assert has_notice("incident", 4_000, 17_000, "opened")
    assert has_notice("drift", 12_000, 32_000, "Centres moved")
    assert has_notice("reseed", 26_000, 52_000)
    assert has_notice("incident", 46_000, 60_000, "opened")
    assert f"Summary\n{SCENARIO_EVENT_COUNT:,} events" in completed.stdout
    summary = completed.stdout.partition("Summary")[2]
    for name in ("Champions", "At-risk", "Regulars", "Bargain hunters", "App shoppers"):
        assert re.search(rf"^\d {name} +[\d.]+%", summary, re.M), summary
    assert int(re.search(r"(\d+)  Champions to At-risk", summary)[1]) > 100
    assert not list(tmp_path.iterdir())


def test_terminal_shows_live_view_working_command_and_summary_after_sigint(start):
    terminal_env = {
        "TTY_COMPATIBLE": "1",
        "TERM": "xterm",
        "NO_COLOR": "1",
        "COLUMNS": "80",
        "LINES": "24",
    }
    demo = start("demo", "--duration", 300, "--set", "http.port=0", env=terminal_env)
    demo.wait_for_output("Drift  centre", STARTUP_TIMEOUT)
    with socket.socket() as connection:
        assert connection.connect_ex(parse_page_address(demo.output)) == 0
    program, *arguments = shlex.split(re.search(r"Try: (.*:\d+)", demo.output)[1])
    assert (program, run_cli(*arguments).stdout) == ("streamkm", 'Cluster 0 is "VIP".\n')
    demo.wait_for_output("0 VIP")
    assert demo.stop(signal.SIGINT) == 0
    assert "Summary" in demo.output.split(EXIT_ALTERNATE_SCREEN)[1]


def test_worker_exits_when_demo_is_killed(start):
    demo = start("demo", "--duration", 300, "--set", "http.port=0")
    demo.wait_for_output("Live page", STARTUP_TIMEOUT)
    with socket.create_connection(parse_page_address(demo.output), timeout=8) as connection:
        demo.stop(signal.SIGKILL)
        with contextlib.suppress(ConnectionResetError):
            assert connection.recv(1) == b""


def test_worker_startup_failure_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        completed = run_cli("demo", "--set", f"http.port={listener.getsockname()[1]}")
    assert completed.returncode == 1
    assert "The demo's worker has stopped" in completed.stderr
    assert "Set http.port to another port" in completed.stderr


def test_produce_only_sends_the_whole_scenario(broker):
    topic = broker.make_unique_name()
    flags = "--produce-only", "--duration", 1, "--set", f"kafka.topic={topic}"
    completed = run_cli("demo", *flags, env={"STREAMKM_BROKER": broker.address})
    expected = f"Sent {SCENARIO_EVENT_COUNT:,} events to {topic}.\n"
    assert completed.stdout == expected, completed.stderr
    assert len(broker.read_records(topic, SCENARIO_EVENT_COUNT)) == SCENARIO_EVENT_COUNT


def test_produce_only_without_duration_retries_until_broker_starts(own_broker, start):
    own_broker.create_topic(name="orders")
    own_broker.stop_nodes()
    producer = start("demo", "--produce-only", env={"STREAMKM_BROKER": own_broker.address})
    producer.wait_for_output("Retrying")
    own_broker.start_nodes()
    with own_broker.open_tail("orders") as tail:
        tail.wait_until(len)
    assert producer.stop() == 0
