import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamkm.analysis.backtest.labels import exclude_label_features, read_labels
from streamkm.config import load_config
from streamkm.errors import ConfigError, InputError

CONFIG = load_config(None, [])


def write_labels(path, values):
    rows = [{"x": 1, "label": value} for value in values]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    else:
        path.write_text("x;Label\n" + "".join(f"1;{'' if v is None else v}\n" for v in values))
    return path


def read_anomalous_names(path, *benign):
    labels = read_labels(path, "label", benign, CONFIG)
    return [labels.names[code] if labels.is_anomalous[code] else None for code in labels.codes]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("values", "benign", "expected"),
    [
        ([0, 2, None, 0, 1], [], [None, "2", None, None, "1"]),
        ([0.0, float("nan"), 1.0], [], [None, None, "1"]),
        ([False, True, False], [], [None, "true", None]),
        (
            ["No", "N/A", "OK", "Disk full", "disk_full", ""],
            [],
            [*[None] * 3, *["disk full"] * 2, None],
        ),
        (["normal", "nightly_job", "outage"], ["Nightly job"], [None, None, "outage"]),
        ([1, 1, -1], ["1"], [None, None, "-1"]),
    ],
)
def test_label_spellings(tmp_path, suffix, values, benign, expected):
    names = read_anomalous_names(write_labels(tmp_path / f"in{suffix}", values), *benign)
    assert [name and name.lower().removesuffix(".0") for name in names] == expected


def test_malformed_rows_keep_their_offsets(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text('{"label": 0}\n{bad\n\n[1]\n{"label": "a"}\n')
    assert read_anomalous_names(path) == [None, None, None, "a"]


@pytest.mark.parametrize(
    ("values", "benign", "message"),
    [
        (["legitimate", "fraud"], [], '100% .* "legitimate", "fraud". Name .* --benign'),
        (["normal", "nightly_job"], ["backup"], 'no row has that label.*"nightly_job"'),
        ([None, ""], [], 'No row .* has a value in "label"'),
        ([0, [1]], [], "is a list of 1"),
    ],
)
def test_unusable_labels_are_refused(tmp_path, values, benign, message):
    with pytest.raises(InputError, match=message):
        read_anomalous_names(write_labels(tmp_path / "in.jsonl", values), *benign)


def test_features_that_read_the_label_are_excluded():
    features = (
        "features={x: {log: true}, Label: , a: {path: label}, b: {expression: x * LABEL}, "
        "c: {path: x, where: label = 0}, y: }"
    )
    config = exclude_label_features(load_config(None, [features]), "label")
    assert list(config.features) == ["x", "y"]
    assert config.features["x"].log


@pytest.mark.parametrize("settings", [["features=[label]"], ["features=[x]", "id_field=label"]])
def test_label_cannot_be_the_id_or_the_only_feature(settings):
    with pytest.raises(ConfigError, match="--labels"):
        exclude_label_features(load_config(None, settings), "label")
