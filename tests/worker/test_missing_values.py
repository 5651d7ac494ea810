"""File runs on rows with missing values, and on identical rows."""

import json

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from streamkm.config import load_config
from streamkm.sinks.file import FilePaths
from streamkm.worker.file_run import run_file
from tests.support.segments import add_anomalies, generate_segments, remove_cells


def run_rows(directory, rows, *settings):
    """Run on a CSV file of `rows`. Returns the clusters, the outlier flags and the alerts."""
    names = [f"x{column}" for column in range(rows.shape[1])]
    lines = (",".join(map(str, row)).replace("nan", "") for row in rows.tolist())
    input_path, output_path, alerts_path = (
        directory / name for name in ("in.csv", "out", "alerts")
    )
    input_path.write_text("\n".join([",".join(names), *lines, ""]))
    config = load_config(None, [f"features=[{', '.join(names)}]", "model.k=5", *settings])
    paths = FilePaths(str(input_path), str(output_path), None, str(alerts_path))
    run_file(config, paths, directory / "model", lambda: False)
    results, alerts = (
        [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
        for path in (output_path, alerts_path)
    )
    assert len(results) == len(rows)
    clusters, is_outlier = (np.array([r[key] for r in results]) for key in ("cluster", "outlier"))
    return clusters, is_outlier, alerts


def test_incomplete_rows_are_flagged_as_rarely_as_complete_rows(tmp_path):
    rng = np.random.default_rng(0)
    rows = remove_cells(rng, generate_segments(rng, 43_000).rows, 0.002)
    _, is_outlier, _ = run_rows(tmp_path, rows)
    is_incomplete = np.isnan(rows).any(axis=1)
    assert is_incomplete.sum() > 300
    assert is_outlier[is_incomplete].sum() <= 1
    assert is_outlier.mean() < 0.001


@pytest.mark.parametrize("direction", ["one_feature", "random"])
@pytest.mark.parametrize("missing_rate", [0, 0.02])
def test_anomalies_12_deviations_from_their_segment_are_flagged(tmp_path, missing_rate, direction):
    rng = np.random.default_rng(0)
    rows, anomalies = add_anomalies(rng, generate_segments(rng, 30_000), direction, missing_rate)
    _, is_outlier, alerts = run_rows(tmp_path, rows)
    assert is_outlier[anomalies].sum() >= 95
    assert np.delete(is_outlier, anomalies).mean() < 0.001
    assert all(a["distance"] > a["threshold"] for a in alerts if a["kind"] == "outlier")


def test_alert_omits_missing_features(tmp_path):
    rows = generate_segments(np.random.default_rng(0), 10_000).rows
    rows[6000:6060, 0] += 1000
    rows[6000:6060, 2:] = np.nan
    _, _, alerts = run_rows(tmp_path, rows)
    outliers = [a for a in alerts if a["kind"] == "outlier" and 6000 <= a["offset"] < 6060]
    assert len(outliers) == 60
    for alert in outliers:
        assert [part["feature"] for part in alert["features"]] == ["x0", "x1"]
        assert (alert["event"]["x2"], alert["event"]["x3"]) == (None, None)
    incident = next(alert for alert in alerts if alert["kind"] == "incident")
    assert incident["features"][0] == "x0"
    assert not {"x2", "x3"} & set(incident["features"])


@pytest.mark.parametrize(("start", "stop"), [(20_000, 60_000), (0, 30_000)])
def test_feature_missing_for_days_gives_one_notice(tmp_path, start, stop):
    segments = generate_segments(np.random.default_rng(0), 80_000)
    times = 1.8e9 + 10.0 * np.arange(80_000)
    rows = np.column_stack([segments.rows, times])
    rows[start:stop, 1] = np.nan
    settings = "features=[x0, x1, x2, x3]", "time_field=x4", "model.half_life=12h"
    clusters, is_outlier, alerts = run_rows(tmp_path, rows, *settings)
    assert is_outlier.mean() < 0.001
    notices = [alert for alert in alerts if alert["kind"] != "outlier"]
    assert [(n["kind"], n["features"]) for n in notices] == [("missing_feature", ["x1"])]
    assert adjusted_rand_score(segments.labels, clusters) > 0.99


@pytest.mark.parametrize(
    "row", [[0.3], [0.1], [14.62], [1e9 + 0.1], [0.3, 14.62, 1e9 + 0.1]], ids=str
)
def test_identical_rows_give_no_outliers_and_no_notices(tmp_path, row):
    _, is_outlier, alerts = run_rows(tmp_path, np.tile(row, (1000, 1)))
    assert (is_outlier.sum(), alerts) == (0, [])
