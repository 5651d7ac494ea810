"""`streamkm run --input`."""

import json
import os
import pty
import stat
import subprocess
from contextlib import suppress
from datetime import datetime
from signal import SIGKILL, SIGTERM

import pytest

from streamkm.errors import ConfigError, InputError, SnapshotError
from streamkm.sinks.file import FileSink
from streamkm.storage import snapshot
from streamkm.storage.checkpoint import ModelCheckpoint
from streamkm.storage.file_store import FileSnapshotStore
from streamkm.storage.lock import lock_model_file
from tests.support.file_job import OPTIONS, FileJob, make_csv_rows, read_json_lines
from tests.support.process import COMMAND, run_cli
from tests.support.worker_group import make_events


@pytest.fixture
def job(tmp_path):
    return FileJob(tmp_path)


def test_repeated_run_writes_each_row_once(job):
    for _ in range(2):
        job.run()
        job.assert_complete(3000)
    assert stat.S_IMODE(job.model.stat().st_mode) == 0o600
    assert read_json_lines(job.rejects)[0]["original"].startswith("0,bad,")


@pytest.mark.parametrize(
    ("target_class", "method_name"),
    [(FileSink, "send_results"), (FileSnapshotStore, "publish_snapshot")],
)
@pytest.mark.parametrize("call_count", [1, 2, 3, 9])
@pytest.mark.parametrize("is_call_completed", [False, True])
def test_crashed_run_resumes_without_loss_or_duplicates(
    job, monkeypatch, target_class, method_name, call_count, is_call_completed
):
    original, remaining_calls = getattr(target_class, method_name), iter(range(call_count - 1))

    def call_or_crash(*arguments, **keywords):
        if next(remaining_calls, None) is not None:
            return original(*arguments, **keywords)
        if is_call_completed:
            original(*arguments, **keywords)
        raise KeyboardInterrupt

    settings = "batch.max_events=130", "checkpoint.interval=0"
    with monkeypatch.context() as patch:
        patch.setattr(target_class, method_name, call_or_crash)
        with pytest.raises(KeyboardInterrupt):
            job.run(*settings)
    with job.output.open("a") as output:
        output.write('{"id":"half a li')
    job.run(*settings)
    job.assert_complete(3000)


@pytest.mark.parametrize("signal", [SIGKILL, SIGTERM])
def test_signaled_run_resumes(job, start, signal):
    job.input.write_text("id,x,y\n" + make_csv_rows(100_000))
    slow_options = "--set", "batch.max_events=20", "--set", "checkpoint.interval=50ms"
    files = "--input", job.input, "--output", job.output, "--model", job.model
    worker = start("run", *OPTIONS, *slow_options, *files)
    worker.wait_until(lambda: job.model.exists() and job.event_count > 600)
    worker.stop(signal)
    job.run()
    job.assert_complete(100_000)


def test_appended_rows_resume_and_new_file_starts_at_row_0(job):
    job.run()
    with job.input.open("a") as file:
        file.write(make_csv_rows(1000, 3000))
    job.run()
    job.assert_complete(4000)

    job.input.write_text("id,x,y\n" + make_csv_rows(50, 7001))
    job.run()
    assert (len(read_json_lines(job.output)), read_json_lines(job.rejects), job.event_count) == (
        50,
        [],
        4010,
    )


def test_output_is_independent_of_timing(job):
    outputs = []
    for interval in ("0", "1h"):
        job.model.unlink(missing_ok=True)
        intervals = f"checkpoint.interval={interval}", f"model.warm_wait={interval}"
        job.run("batch.max_events=200", "model.k=7", *intervals)
        outputs.append(job.output.read_bytes())
    assert outputs[0] == outputs[1]


def test_default_half_life_depends_on_time_field(job):
    for settings, expected in (([], (100_000, False)), (["time_field=id"], (7 * 86400, True))):
        job.input.write_text("id,x,y\n" + make_csv_rows(90, 1_700_000_001))
        job.model.unlink(missing_ok=True)
        job.run(*settings)
        stored = ModelCheckpoint.from_sections(snapshot.read_snapshot(job.model)).model.settings
        assert (stored.half_life, stored.timed) == expected
    with pytest.raises(ConfigError, match="Set time_field"):
        job.run("model.half_life=1h")


def test_refused_run_changes_no_file(job):
    job.run()
    before = job.output.read_bytes(), job.model.read_bytes()
    job.input.write_text("id,x,y\n1,2,3\n")
    with pytest.raises(ConfigError, match="give --model another path"):
        job.run("model.metric=cosine")
    job.input.write_text("id,other\n1,2\n")
    with pytest.raises(InputError):
        job.run()
    assert job.output.read_bytes() == before[0]
    assert job.event_count == 2970

    job.output = job.input
    with pytest.raises(ConfigError, match="two purposes"):
        job.run()
    with (
        lock_model_file(job.model),
        pytest.raises(SnapshotError, match="Another"),
        lock_model_file(job.model),
    ):
        pass


def test_all_rows_rejected_is_an_error(job):
    job.input.write_text("id,x,y\n1,a,b\n")
    with pytest.raises(InputError, match="Every row"):
        job.run()


@pytest.mark.parametrize("is_trained", [False, True])
def test_rejected_file_is_read_again_with_corrected_settings(job, is_trained):
    if is_trained:
        job.run()
    job.input.write_text("id,x,y,t\n" + "1,2,3,soon\n" * 50)
    with pytest.raises(InputError, match="Every row"):
        job.run("time_field=t")
    job.run()
    assert (len(read_json_lines(job.output)), read_json_lines(job.rejects)) == (50, [])
    assert job.event_count == 50 + 2970 * is_trained


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_full_disk_error_names_the_file_and_loses_no_row(job):
    output, job.output = job.output, "/dev/full"
    with pytest.raises(ConfigError, match="Cannot write /dev/full: No space"):
        job.run()
    job.output = output
    job.run()
    job.assert_complete(3000)


def run_with_bursts(job, *settings, start=1_700_000_000):
    """Return the incidents of a file with one event a second, and two bursts 7 hours apart."""
    rows = make_events(60_000)
    for event in rows[20_000:20_060] + rows[45_000:45_060]:
        event["x"] = 200
    text = "".join(f"{start + e['id']},{e['x']},{e['y']}\n" for e in rows)
    job.input.write_text("id,x,y\n" + text)
    alerts = job.input.with_name("alerts")
    job.run(*settings, alerts=str(alerts))
    return [alert for alert in read_json_lines(alerts) if alert["kind"] == "incident"]


@pytest.mark.parametrize("settings", [[], ["time_field=id"]], ids=["untimed", "timed"])
def test_distant_bursts_are_separate_incidents(job, settings):
    incidents = run_with_bursts(job, *settings)
    assert [(i["incident"], i["state"]) for i in incidents] == [
        (1, "opened"),
        (1, "closed"),
        (2, "opened"),
        (2, "closed"),
    ]
    assert [incident["offset"] for incident in incidents] == [20_000, 20_000, 45_000, 45_000]
    if settings:
        start_times = [
            datetime.fromisoformat(i["began"]).timestamp() - 1.7e9 for i in incidents[::2]
        ]
        assert start_times == [20_000, 45_000]


def test_incident_time_before_year_1_is_clamped(job):
    assert run_with_bursts(job, "time_field=id", start=-90_000_000_000)[0]["time"].startswith(
        "0001-"
    )


def test_slow_pipe_streams_results_until_sigterm(start):
    settings = "--set", "model.warm_wait=100ms"
    worker = start("run", *OPTIONS, *settings, "--input", "-", stdin=subprocess.PIPE)
    for event in make_events(2):
        worker.popen.stdin.write(json.dumps(event).encode() + b"\n")
        worker.popen.stdin.flush()
        worker.wait_for_output(f'{{"id":{event["id"]},"cluster":')
    assert worker.stop() == 0
    assert "after 2 events" in worker.output
    worker.popen.stdin.close()


def test_incident_closes_on_idle_pipe_with_event_times(start):
    settings = "--set", "time_field=t", "--set", "outliers.incident_gap=1s"
    settings += "--set", "model.frozen=true"  # so that it can't end by adoption
    worker = start("run", *OPTIONS, *settings, "--input", "-", stdin=subprocess.PIPE)
    rows = make_events(3000) + [{"x": 200 + i / 100, "y": 20} for i in range(30)]
    with worker.popen.stdin as pipe:
        pipe.writelines(json.dumps(row | {"t": 1_700_000_000}).encode() + b"\n" for row in rows)
        pipe.flush()
        worker.wait_for_output("The events are back at their baseline")


@pytest.mark.integration
def test_rejects_go_to_standard_error_when_results_go_to_standard_output():
    completed = run_cli("run", *OPTIONS, "--input", "-", input="id,x,y\n" + make_csv_rows(1000))
    rejects = [json.loads(line) for line in completed.stderr.splitlines() if line.startswith("{")]
    assert (len(completed.stdout.splitlines()), len(rejects)) == (990, 10)


@pytest.mark.integration
def test_terminal_shows_progress_bar(job):
    controller, terminal = pty.openpty()
    command = [*COMMAND, "run", *OPTIONS, "--input", job.input, "--output", job.output]
    subprocess.run(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    os.close(terminal)
    output = b""
    with open(controller, "rb", buffering=0) as file, suppress(OSError):  # EIO ends a pty's output
        while chunk := file.read(1 << 16):
            output += chunk
    text = output.decode()  # after the last read, since a chunk can end inside a character
    assert "━" in text
    assert "kB" in text


def test_segment_starting_inside_large_batch_is_adopted(job):
    rows = make_events(10_000, segments=[0, 1]) + make_events(6000, 10_000, segments=[3])
    rows[12_345]["x"], rows[12_346]["y"] = "bad", ""
    job.input.write_text("id,x,y\n" + "".join(f"{e['id']},{e['x']},{e['y']}\n" for e in rows))
    job.run()
    results = read_json_lines(job.output)
    assert [row["offset"] for row in results] == [i for i in range(16_000) if i != 12_345]
    assert [reject["offset"] for reject in read_json_lines(job.rejects)] == [12_345]
    assert 0 < sum(row["outlier"] for row in results) < 2000
