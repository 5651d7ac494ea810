"""The forward path: its callers agree, and it scores each event once."""

import json
import subprocess
import sys

import numpy as np
import pytest

from streamkm.analysis.model_profile import ModelProfile
from streamkm.cli.prediction import label_file
from streamkm.model.model import MIN_CHANGE_STEP
from streamkm.model.scorer import Scorer
from streamkm.pipeline.batch_processor import BatchProcessor
from streamkm.server.assign import Assigner
from streamkm.sinks.file import FilePaths
from streamkm.storage import snapshot
from streamkm.storage.segment_names import assign_name
from tests.support.local_group import LocalGroup
from tests.support.worker_group import make_events, split_into_batches

OPTIONAL_FIELDS = "outputs.runner_up=true", "outputs.memberships=true"


def predict_events(directory, config, checkpoint, events):
    model_path, input_path, output_path = (directory / n for n in ("model", "in.jsonl", "out"))
    snapshot.write_snapshot(model_path, checkpoint.to_sections())
    input_path.write_text("\n".join(map(json.dumps, events)))
    label_file(config, model_path, FilePaths(str(input_path), str(output_path)))
    return list(map(json.loads, output_path.read_text().splitlines()))


def drop_positions(results):
    return [
        {
            name: value
            for name, value in result.items()
            if name not in {"partition", "offset", "row"}
        }
        for result in results
    ]


@pytest.fixture
def group():
    group = LocalGroup(*OPTIONAL_FIELDS)
    group.feed_batches(make_events(600))
    return group


def test_worker_predict_and_api_give_equal_results(group, tmp_path):
    checkpoint, events = group.workers[0][0].coordinator.leader.checkpoint, make_events(20, 600)
    checkpoint.segment_names = assign_name((), checkpoint.model.copy_scorer(), 0, "regulars")
    config = group.config
    profile = ModelProfile.from_model(checkpoint.model, checkpoint.schema, checkpoint.segment_names)
    assigner = Assigner(config.limits, len(events), config.outputs)
    api_results = json.loads(assigner.assign_events(profile, json.dumps(events).encode()))[
        "results"
    ]
    predict_results = predict_events(tmp_path, config, checkpoint, events)
    group.feed_batches(events)
    expected = drop_positions(group.read_output("assignments")[600:])
    assert expected[0].keys() >= {"name", "runner_up", "runner_up_distance", "memberships"}
    assert drop_positions(api_results) == drop_positions(predict_results) == expected


def test_blank_id_is_logged_once_by_predict_and_by_worker(group, tmp_path, caplog):
    events = [{"x": event["x"], "y": event["y"]} for event in make_events(600)]
    predict_events(tmp_path, group.config, group.load_checkpoint(), events)
    assert caplog.text.count("Check id_field") == 1
    LocalGroup().feed_batches(*split_into_batches(events, 100))
    assert caplog.text.count("Check id_field") == 2


@pytest.mark.slow
def test_split_batch_is_prepared_and_scored_once(monkeypatch):
    group = LocalGroup("model.k=5")
    group.feed_batches(*split_into_batches(make_events(9000), 500))
    prepared_sizes, scored_sizes = [], []
    prepare_batch, score_batch = BatchProcessor.prepare_batch, Scorer.score_batch

    def record_prepare(processor, source_batch):
        prepared_sizes.append(len(source_batch.batch))
        return prepare_batch(processor, source_batch)

    def record_score(scorer, rows, *args, **kwargs):
        if scorer.sampling_rate:  # not the drift detector's reference scorer
            scored_sizes.append(len(rows))
        return score_batch(scorer, rows, *args, **kwargs)

    monkeypatch.setattr(BatchProcessor, "prepare_batch", record_prepare)
    monkeypatch.setattr(Scorer, "score_batch", record_score)
    new_segment = np.random.default_rng(0).normal(500, 1, (4096, 2)).tolist()
    for x, y in new_segment:
        group.produce_events({"id": 0, "x": x, "y": y})
    group.run_for()
    results = group.read_output("assignments")[9000:]
    assert prepared_sizes == [4096]
    assert MIN_CHANGE_STEP in scored_sizes
    assert len(scored_sizes) < 40  # the steps grow again
    assert len(results) == 4096
    assert sum(result["outlier"] for result in results) < 1024  # adopted early in the batch


@pytest.mark.integration
def test_library_path_imports_neither_pyarrow_nor_kafka():
    code = (
        "import sys, streamkm.pipeline.stepping; "
        "assert not {'pyarrow', 'kafka', 'confluent_kafka'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
