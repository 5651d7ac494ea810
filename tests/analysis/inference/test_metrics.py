"""`streamkm init --mode metrics`."""

import itertools

import numpy as np
import pytest

from benchmarks.quality.incidents import write_csv
from streamkm.analysis.inference.infer import infer_config_text
from streamkm.analysis.inference.sample import read_file_events
from streamkm.config import Config, load_config

TIMES = [f"2026-03-02 00:{minute:02}:00" for minute in range(60)]


@pytest.fixture
def infer(tmp_path):
    def infer_config(header, labels, constants=(), time_count=60):
        """Return the configuration for one random `value` at each time and each of `labels`."""
        rng, path = np.random.default_rng(0), tmp_path / "sample.csv"
        keys = itertools.product(TIMES[:time_count], *labels)
        rows = [[*key, round(rng.uniform(10, 20), 2), *constants] for key in keys]
        write_csv(path, [header.split(","), *rows])
        text = infer_config_text(
            read_file_events(str(path), Config()), "a", Config(), mode="metrics"
        )
        (tmp_path / "config.yaml").write_text(text)
        return load_config(tmp_path / "config.yaml")

    return infer_config


def test_single_series_has_no_id(infer):
    config = infer("time,value", [])
    assert (config.id_field, config.time_field, config.model.learn_from) == (None, "time", "events")
    assert (config.features["value"].baseline, config.features["value"].log) == (True, False)


@pytest.mark.parametrize("name", ["host", "pod", "turbine"])
def test_label_that_separates_the_series_is_the_id(infer, name):
    config = infer(f"time,{name},value", [["alpha", "beta", "gamma"]])
    assert (config.id_field, config.entities.expected_count) == (name, 3)
    assert list(config.features) == ["value"]


@pytest.mark.parametrize(("name", "template"), [("pod", "web-{}"), ("sensor_id", "{}")])
def test_id_is_found_before_any_series_repeats(infer, name, template):
    config = infer(f"time,{name},value", [map(template.format, range(300))], time_count=1)
    assert (config.id_field, config.entities.expected_count) == (name, 300)
    assert list(config.features) == ["value"]


def test_several_labels_form_one_id(infer):
    config = infer("time,host,kpi,value", [["a", "b", "c"], ["load", "memory"]])
    assert config.id_field.expression == "concat_ws('/', host, kpi)"
    assert config.entities.expected_count == 6


def test_constant_metric_is_a_feature_but_an_annotation_is_not(infer):
    config = infer("time,value,errors,label,window,status_code", [], constants=[0, 0, 0, 200])
    assert list(config.features) == ["value", "errors"]
