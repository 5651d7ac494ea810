"""The segments of entities against offline k-means, their stability, and drift."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans

from streamkm.model.arrays import signed_log

pytestmark = pytest.mark.slow

RETAIL_PATH = Path(os.environ.get("STREAMKM_DATA", ""), "events_online_retail.csv.gz")
RETAIL_CONFIG = """
id_field: CustomerID
time_field: InvoiceDate
features:
  recency: {aggregate: days_since_last, log: true}
  orders: {aggregate: count_distinct, path: InvoiceNo, log: true}
  spend: {aggregate: sum, expression: Quantity * UnitPrice, log: true}
"""
FEATURES = ["recency", "orders", "spend"]


def compute_inertia_ratio(entities, k):
    points = signed_log(entities[FEATURES])
    points = (points - points.mean()) / points.std()
    inertia = ((points - points.groupby(entities.cluster).transform("mean")) ** 2).sum().sum()
    return inertia / KMeans(k, n_init=10, random_state=0).fit(points).inertia_


def compute_reversed_share(transitions, ignored_cause=None):
    transitions["time"] = pd.to_datetime(transitions.time, format="ISO8601")
    following = transitions.groupby("id").shift(-1)
    is_soon = following.time - transitions.time <= pd.Timedelta(days=3)
    is_soon &= (transitions.cause != ignored_cause) & (following.cause != ignored_cause)
    return (is_soon & (following.to_cluster == transitions.from_cluster)).mean()


@pytest.mark.skipif(not RETAIL_PATH.exists(), reason="STREAMKM_DATA is not set")
@pytest.mark.parametrize("k", [4, 8])
def test_year_of_retail_invoices(job, k):
    job.input = RETAIL_PATH
    job.config.write_text(RETAIL_CONFIG)
    entities = job.run(f"model.k={k}").load_entities()

    lines = pd.read_csv(RETAIL_PATH, parse_dates=["InvoiceDate"]).dropna(subset="CustomerID")
    lines["spend"] = lines.Quantity * lines.UnitPrice
    groups = lines.groupby(lines.CustomerID.astype(int).astype(str))
    recency = (lines.InvoiceDate.max() - groups.InvoiceDate.max()) / pd.Timedelta(days=1)
    expected = np.column_stack([recency, groups.InvoiceNo.nunique(), groups.spend.sum()])
    np.testing.assert_allclose(entities[FEATURES], expected, atol=1e-6)
    assert job.load_model().event_count == len(lines)
    assert compute_inertia_ratio(entities, k) < 1.05
    assert compute_reversed_share(job.load_transitions()) < 0.05
    assert (job.load_alerts().kind == "drift").sum() <= 12
    job.assert_consistent_transitions()


@pytest.mark.parametrize(("k", "seed"), [(4, 1), (7, 2)])
def test_generated_year(job, make_orders, k, seed):
    job.run(f"model.k={k}", orders=make_orders(1500, day_count=365, seed=seed))
    assert compute_inertia_ratio(job.load_entities(), k) < 1.05
    # Many of these customers order every few days, so an order often truly reverses a transition.
    assert compute_reversed_share(job.load_transitions(), ignored_cause="event") < 0.02
    assert (job.load_alerts().kind == "drift").sum() <= 12


@pytest.mark.parametrize("log", ["true", "false"])
def test_bot_counts_as_one_entity(make_job, make_orders, log):
    orders = make_orders(1000)
    bot_orders = orders.sample(9 * len(orders), replace=True, random_state=0).assign(id="bot")
    mixed = pd.concat([orders, bot_orders]).sort_values("time", kind="stable")
    ratios = []
    for name, events in (("plain", orders), ("bot", mixed)):
        job = make_job(name)
        job.config.write_text(job.config.read_text().replace("true", log))
        model = job.run(orders=events).load_model()
        assert model.state.weights.sum() == events.id.nunique()
        if name == "plain":
            scorer, rows = model.copy_scorer(), model.copy_sample()[0]
        points, centers = (
            scorer.project_rows(rows),
            scorer.project_rows(model.copy_scorer().centers),
        )
        ratios.append(np.square(points[:, None] - centers).sum(2).min(1).sum())
    assert ratios[1] < 1.03 * ratios[0]


@pytest.mark.parametrize("factor", [1, 5])
def test_drift_is_reported_only_after_a_change(job, factor):
    rng, ids = np.random.default_rng(0), np.tile(np.arange(800), 30)
    days = np.arange(len(ids)) / 800
    amounts = rng.lognormal(ids % 3 + 2, 0.2) * np.where(days >= 20, factor, 1)
    job.config.write_text(
        "id_field: id\ntime_field: time\nmodel: {k: 3}\n"
        "features: {amount: {aggregate: last, log: true}}\nentities: {sweep_interval: 1d}"
    )
    job.run(orders=pd.DataFrame({"id": ids, "time": 1.6e9 + days * 86400, "amount": amounts}))
    alerts = job.load_alerts().reindex(columns=["kind", "position"])
    positions = alerts.position[alerts.kind == "drift"]
    assert (len(positions) > 0) == (factor > 1)
    assert positions.between(20 * 800, 23 * 800).all()


def test_steady_trend_raises_few_notices_and_hides_no_sudden_change(job):
    rng, ids = np.random.default_rng(0), np.tile(np.arange(600), 150)
    days = np.arange(len(ids)) // 600
    amounts = rng.normal(10 * (ids % 3), 1) + days + np.where(days >= 140, 15, 0)
    job.config.write_text(
        "id_field: id\ntime_field: time\nmodel: {k: 3}\n"
        "features: {amount: {aggregate: last}}\nentities: {sweep_interval: 1d}"
    )
    job.run(orders=pd.DataFrame({"id": ids, "time": 1.6e9 + days * 86400, "amount": amounts}))
    alerts = job.load_alerts()
    notice_days = alerts.position[alerts.kind == "drift"] / 600
    assert 4 <= (notice_days < 140).sum() <= 20  # of about 100 drifts
    assert notice_days.between(140, 142).any()
