import json
import re

import pytest
from typer.testing import CliRunner

from streamkm.cli.app import build_app
from streamkm.config import load_config
from streamkm.errors import StreamKMError
from streamkm.sinks.file import FilePaths
from streamkm.worker.file_run import run_file
from tests.support.file_job import read_json_lines
from tests.support.incident_stream import SETTINGS, make_incident_events, write_csv
from tests.support.receiver import HttpReceiver

EVENTS = make_incident_events(12_000, range(4000, 4040), range(8000, 8040))
MARKUP = "<img src=x>[bold]\x1b[2J"


@pytest.fixture(autouse=True)
def keep_logging_configuration(monkeypatch):
    monkeypatch.setattr("streamkm.cli.commands.backtest.setup_logging", lambda config: None)


def run_backtest(path, *arguments, settings=SETTINGS):
    options = [f"--set={setting}" for setting in settings]
    command = ["backtest", str(path), *options, *map(str, arguments)]
    return CliRunner().invoke(build_app(), command, catch_exceptions=False).stdout


def test_incidents_equal_those_of_a_run_and_have_no_side_effects(tmp_path):
    path = write_csv(tmp_path / "in.csv", EVENTS)
    with HttpReceiver() as receiver:
        settings = [*SETTINGS, "features=[x, label, y]", f"alerts.webhook.url={receiver.url}"]
        result = json.loads(run_backtest(path, "--labels=label", "--json", settings=settings))
        assert (receiver.requests, list(tmp_path.iterdir())) == ([], [path])

    paths = FilePaths(str(path), str(tmp_path / "out"), alerts=str(tmp_path / "alerts"))
    run_file(load_config(None, SETTINGS), paths, None, lambda: False)
    notices = [n for n in read_json_lines(tmp_path / "alerts") if n.get("state") == "closed"]
    fields = "severity", "count", "offset", "deviations", "example_ids"
    assert [[i["start_time"], *map(i.get, fields)] for i in result["incidents"]] == [
        [n["began"], *map(n.get, fields)] for n in sorted(notices, key=lambda n: n["incident"])
    ]
    assert [(w["first_offset"], w["last_offset"]) for w in result["windows"]] == [
        (4000, 4039),
        (8000, 8039),
    ]
    assert (result["recall"], result["false_incidents"]) == (1, 0)


def test_text_and_report_show_user_text_literally(tmp_path):
    events = [
        {"t": e["t"], MARKUP: e["x"], "y": e["y"], "id": MARKUP, "label": MARKUP * e["label"]}
        for e in EVENTS
    ]
    path, report = write_csv(tmp_path / "<img>.csv", events), tmp_path / "report.html"
    settings = [*SETTINGS, f"features={json.dumps([MARKUP, 'y'])}"]
    text = run_backtest(path, "--labels=label", "--output", report, settings=settings)
    assert re.search(r"Recall +100% +2 of 2 windows", text)
    assert re.search(r"^labeled +\.+#+\.+#+\.+$", text, re.MULTILINE)
    assert "<img src=x>[bold]\\x1b[2J" in text
    html = report.read_text()
    assert "\x1b" not in text + html
    assert "<img" not in html
    assert html.count('<rect class="detected"') == 2
    assert report.stat().st_mode & 0o777 == 0o600


def test_file_without_times_or_incidents(tmp_path):
    path = write_csv(tmp_path / "in.csv", [{"x": 1, "y": ""}] * 50)
    text = run_backtest(path, "-o", tmp_path / "report.html", settings=["features=[x, y]"])
    assert re.search(r"Total incidents +0", text)
    assert "offset 49" in text
    assert "no values" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--labels=lable"], 'no column "lable". Did you mean "label"'),
        (["--benign=a"], "--benign needs --labels"),
        (["--output=in.csv"], "ends in .html"),
        (["--set=input.where=x > 1e6"], "Every event .* was filtered"),
    ],
)
def test_invalid_arguments_are_refused(tmp_path, arguments, message):
    with pytest.raises(StreamKMError, match=message):
        run_backtest(write_csv(tmp_path / "in.csv", EVENTS[:100]), *arguments)
