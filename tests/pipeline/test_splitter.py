"""The sub-batches of a decoded batch."""

import json

import numpy as np
import pytest

from streamkm.config import load_config
from streamkm.config.model_settings import ModelSettings
from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.formats.decoder import make_decoder
from streamkm.model.model import Model
from streamkm.pipeline.splitter import score_first_step

CONFIG = load_config(None, ["features=[x]"])
SCHEMA = Schema.from_config(CONFIG)


def decode_batch(messages):
    decoder = make_decoder(SCHEMA, CONFIG.input, CONFIG.limits)
    (batch,) = decoder.decode_batches([json.dumps(m).encode() for m in messages], 100_000)
    return SourceBatch(0, batch, end_offset=len(messages), times=None)


@pytest.mark.parametrize("seed", range(5))
def test_split_preserves_messages_rejects_and_missing_counts(seed):
    rng, events = np.random.default_rng(seed), [{"x": 1}, {"x": 2}, {"x": "text"}, {}]
    messages = [[events[i] for i in rng.integers(4, size=rng.integers(1, 40))] for _ in range(100)]
    source_batch = decode_batch(messages)
    model = Model(ModelSettings(names=("x",), k=2))
    model.seed_centers(rng.normal(100, 1, (1000, 1)))  # every event is an outlier
    sub_batches, (result, summary) = score_first_step(source_batch, model, SCHEMA, model.engine)
    whole = source_batch.batch
    batches = [sub_batch.batch for sub_batch in sub_batches]
    assert len(batches) > 1
    assert (
        len(batches[0]) == len(result.cluster) == summary.event_count == model.state.scorer.position
    )
    assert [index for batch in batches for index in batch.message_range] == list(range(100))
    assert [s.end_offset for s in sub_batches] == [batch.message_range.stop for batch in batches]
    assert np.array_equal(np.concatenate([batch.rows for batch in batches]), whole.rows)
    assert [reject for batch in batches for reject in batch.rejects] == whole.rejects
    assert sum(batch.missing_counts for batch in batches).tolist() == whole.missing_counts.tolist()
