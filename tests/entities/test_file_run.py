"""File runs with aggregates: exactness, determinism, time, and the causes of transitions."""

import itertools
import stat

import numpy as np
import pandas as pd
import pytest

from streamkm.entities import partition
from streamkm.entities.table import EntityLimitError
from streamkm.errors import ConfigError, InputError
from streamkm.sinks.file import FileSink
from streamkm.worker import file_resume

DAY = 86400


@pytest.fixture(params=["one slice", "many slices"])
def slicing(request, monkeypatch):
    if request.param == "many slices":
        monkeypatch.setattr(partition, "SLICE_ROWS", 128)
        monkeypatch.setattr(partition, "EVENTS_PER_SLICE", 20)


def test_outputs_do_not_depend_on_the_batch_size(make_job, make_orders, slicing):
    orders = make_orders()
    small, large = (
        make_job(str(size)).run(f"batch.max_events={size}", orders=orders) for size in (37, 8192)
    )
    large.assert_exact(orders)
    assert small.transitions.read_bytes() == large.transitions.read_bytes()
    pd.testing.assert_frame_equal(small.load_results(), large.load_results(), rtol=1e-4)
    assert large.load_results().cluster.min() == 0
    assert set(large.load_transitions().cause) >= {"first", "event", "time"}
    assert stat.S_IMODE(large.transitions.stat().st_mode) == 0o600


@pytest.mark.parametrize("poll_count", [3, 20])
def test_stopped_run_resumes_with_the_same_outputs(make_job, make_orders, poll_count):
    orders, calls = make_orders(), itertools.count()
    expected = make_job("whole").run(orders=orders)
    job = make_job("parts")
    job.run("batch.max_events=100", orders=orders, stop=lambda: next(calls) > poll_count)
    job.run().assert_exact(orders)
    assert job.transitions.read_bytes() == expected.transitions.read_bytes()


@pytest.mark.parametrize("write_count", [2, 9, 60])
def test_crashed_run_resumes_exactly(job, make_orders, monkeypatch, write_count):
    orders, calls, write = make_orders(), itertools.count(), FileSink.write_transitions

    def write_then_crash(sink, transitions):
        write(sink, transitions)
        if next(calls) == write_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(FileSink, "write_transitions", write_then_crash)
    monkeypatch.setattr(file_resume, "_ENTITY_WRITE_PAUSE", 0)
    with pytest.raises(KeyboardInterrupt):
        job.run("batch.max_events=100", "checkpoint.interval=1ms", orders=orders)
    job.run().assert_exact(orders)


def test_appended_rows_and_half_written_lines_are_counted_once(job, make_orders):
    orders = make_orders(100)
    orders.loc[len(orders) - 2, "id"] = "newcomer"
    text = orders[["time", "amount", "id"]].to_csv(index=False)
    middle = text.index("\n", len(text) // 2)
    for size in (middle - 1, middle - 1, middle + 1, text.index("newcomer") + 3, -1, None):
        job.input.write_text(text[:size])
        job.run()
    job.assert_exact(orders)


def test_half_written_line_is_refused_after_another_input(job, make_orders):
    text, first_input = make_orders(100).to_csv(index=False), job.input
    first_input.write_text(text[:-2])
    job.run()
    job.input, job.output = first_input.with_name("other.csv"), job.output.with_name("other")
    job.run(orders=make_orders(100, seed=1))
    first_input.write_text(text)
    job.input = first_input
    with pytest.raises(InputError, match="cannot be undone"):
        job.run()


def test_shuffled_events_give_the_same_features(job, make_orders):
    orders = make_orders(200).sample(frac=1, random_state=0)
    job.run(orders=orders).assert_exact(orders)


@pytest.mark.parametrize("index", [0, 1000, -1])
def test_event_from_2099_neither_expires_entities_nor_stays_recent(job, make_orders, index):
    orders = make_orders(200)
    wrong = orders.copy()
    wrong.iloc[index, wrong.columns.get_loc("time")] = 4_070_908_800
    entities = job.run("entities.ttl=90d", orders=wrong).load_entities()
    assert len(entities) == 200
    expected = (orders.time.max() - orders.groupby("id").time.max()) / DAY
    np.testing.assert_allclose(entities.recency, expected, atol=0.5)


def test_last_event_after_a_gap_advances_the_time(job, make_orders):
    orders = make_orders(200)
    orders.loc[len(orders)] = "late", orders.time.max() + 100 * DAY, 1.0
    job.run(orders=orders).assert_exact(orders)


@pytest.mark.parametrize(
    "days",
    [
        [0, 1, 91, 92, 182, 183, 274, 275],
        [274, 0, 1, 275, 91, 183, 92, 182],
        [0, 1, 200, 2, 3],
        range(0, 100 * 35, 35),
    ],
    ids=["quarterly", "shuffled", "one late event", "100 sparse events"],
)
def test_sparse_file_ends_at_its_latest_time(job, days):
    orders = pd.DataFrame(
        {"id": f"c{index % 5}", "time": 1_400_000_000 + day * DAY, "amount": index + 1.0}
        for index, day in enumerate(days)
    )
    job.run(orders=orders).assert_exact(orders)


def test_contradicted_jump_in_a_dense_file_is_not_accepted(job, make_orders):
    orders = make_orders(100, day_count=10)
    end_time = orders.time.max()
    orders.loc[300, ["id", "time"]] = "wrong", end_time + 200 * DAY
    recency = job.run(orders=orders).load_entities().recency.drop("wrong")
    expected = (end_time - orders.groupby("id").time.max().drop("wrong")) / DAY
    np.testing.assert_allclose(recency, expected)


@pytest.mark.parametrize("has_crashed", [False, True])
def test_transitions_continue_with_the_next_input(job, make_orders, monkeypatch, has_crashed):
    orders, write = make_orders(200), FileSink.write_transitions
    first_lines = job.run(orders=orders[:900]).transitions.read_bytes()
    job.input = job.input.with_name("next.csv")

    def write_then_crash(sink, transitions):
        write(sink, transitions)
        raise KeyboardInterrupt

    if has_crashed:
        with monkeypatch.context() as patch:
            patch.setattr(FileSink, "write_transitions", write_then_crash)
            with pytest.raises(KeyboardInterrupt):
                job.run(orders=orders[900:])
    job.run(orders=orders[900:]).assert_consistent_transitions()
    assert job.transitions.read_bytes().startswith(first_lines)


@pytest.mark.parametrize(
    "setting",
    [
        "features.spend.path=misspelled",
        "features.spend.where=misspelled > 0",
        "features.extra={aggregate: sum, expression: amount * misspelled}",
        "features.extra={aggregate: sum, path: misspelled, where: amount > 50}",
        "input.where=misspelled IS NULL",
    ],
)
def test_misspelled_json_field_of_a_feature_is_an_error(job, make_orders, setting):
    orders = make_orders(20, day_count=3)
    job.input = job.input.with_suffix(".jsonl")
    orders.to_json(job.input, orient="records", lines=True)
    with pytest.raises(InputError, match=r'"misspelled". Check (features\.|input.where)'):
        job.run(setting)
    assert not job.model.exists()
    assert not job.output.exists()
    job.run(setting, "entities.optional_fields=[misspelled]")


def test_field_that_only_the_last_event_has_is_accepted(job, make_orders):
    orders = make_orders(1500)
    orders.loc[len(orders) - 1, "refund"] = 5.0
    job.input = job.input.with_suffix(".jsonl")
    orders.to_json(job.input, orient="records", lines=True)
    job.run("features.refunds={aggregate: sum, path: refund}")
    assert job.load_entities().refunds.sum() == 5


@pytest.mark.parametrize("setting", ["id_field", "time_field"])
def test_misspelled_json_field_is_an_error_and_counts_nothing(job, make_orders, setting):
    orders = make_orders(20, day_count=3)
    job.input = job.input.with_suffix(".jsonl")
    orders.to_json(job.input, orient="records", lines=True)
    with pytest.raises(InputError, match=rf'"misspelled".* Check {setting}'):
        job.run(f"{setting}=misspelled")
    assert not job.model.exists()
    job.run().assert_exact(orders)


def test_fully_filtered_input_is_counted_once_the_filter_is_corrected(job, make_orders, caplog):
    orders = make_orders(20, day_count=3)
    job.run("input.where=amount < 0", orders=orders)
    assert "Every event of" in caplog.text
    job.run().assert_exact(orders)


def test_run_without_new_rows_suggests_the_export(job, make_orders, caplog):
    job.run(orders=make_orders(20, day_count=3)).run()
    assert "has no new rows. `streamkm entities export`" in caplog.text


def test_ttl_expires_silent_entities(job, make_orders, slicing):
    orders = make_orders(300)
    job.run("entities.ttl=10d", orders=orders).assert_consistent_transitions()
    last_seen = orders.groupby("id").time.max()
    expected = last_seen.index[last_seen > orders.time.max() - 10 * DAY]
    assert job.load_entities().index.tolist() == expected.tolist()


@pytest.mark.parametrize("k", [2, 6])
def test_changed_k_moves_entities_without_new_rows(job, make_orders, k):
    orders = make_orders()
    earlier_count = len(job.run(orders=orders).load_transitions())
    job.run(f"model.k={k}").assert_exact(orders)
    assert set(job.load_transitions().cause[earlier_count:]) == {"model"}
    assert set(job.load_entities().cluster) == set(range(k))


def test_few_entities_with_many_events_all_get_results(job, make_orders):
    orders = make_orders()
    orders.loc[:3000, "id"] = "only"
    job.run(orders=orders).assert_exact(orders)
    assert job.load_results().cluster.min() == 0
    assert job.load_entities().cluster.value_counts().iloc[2] > 50


def test_entity_limit_stops_the_run_and_drops_nothing(job, make_orders):
    orders = make_orders()
    with pytest.raises(EntityLimitError, match="max_entities"):
        job.run("entities.max_entities=450", orders=orders)
    assert 0 < len(job.load_entities()) <= 450
    job.run().assert_exact(orders)


def test_time_aggregate_needs_a_time_field(job, make_orders):
    with pytest.raises(ConfigError, match=r"features\.recency .* Set time_field"):
        job.run("time_field=null", orders=make_orders(10))


def test_file_without_times_has_entities(job, make_orders):
    orders = make_orders(200)
    job.config.write_text("id_field: id\nfeatures: {n: {aggregate: count}, amount: {}}")
    entities = job.run(orders=orders).load_entities()
    assert entities.amount.to_dict() == orders.groupby("id").amount.last().to_dict()
    assert entities.last_seen.isna().all()
    job.assert_consistent_transitions()


def test_entities_without_any_defined_feature_are_assigned(job, make_orders):
    job.config.write_text("id_field: id\nfeatures: {spread: {aggregate: std, path: amount}}")
    orders = make_orders(200)
    assert job.run(orders=orders).load_entities().spread.isna().any()
    assert job.load_results().distance.notna().all()
    job.assert_consistent_transitions()


@pytest.mark.parametrize("id_setting", ["id_field: id", ""])
def test_model_can_learn_from_aggregated_events(job, make_orders, id_setting):
    orders = make_orders()
    orders.loc[::50, "id"] = ""
    job.config.write_text(
        f"{id_setting}\nmodel: {{learn_from: events}}\n"
        "features: {n: {aggregate: count}, amount: {}}"
    )
    job.transitions = job.transitions if id_setting else ""
    model = job.run(orders=orders).load_model()
    assert model.event_count == len(job.load_results()) == len(orders)
    counts = orders.groupby("id").cumcount() * (orders.id != "") if id_setting else orders.index
    rows, weights = model.copy_sample()
    expected = np.mean(counts) + 1, orders.amount.mean()
    np.testing.assert_allclose(np.average(rows, 0, weights), expected, rtol=0.1)
