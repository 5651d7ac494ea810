"""Generates the per-minute metrics of a service, with labelled faults and benign changes."""

from typing import NamedTuple

import numpy as np

START_TIME = 1_772_409_600  # a Monday, 00:00 UTC
DAY_MINUTES = 1440
FEATURES = ("rps", "latency_ms", "errors", "cpu")
# The label, the feature, its factor, the minutes, and whether only one host is affected.
FAULTS = (
    ("latency", "latency_ms", 4, 30, False),
    ("errors", "errors", 25, 20, False),
    ("traffic_drop", "rps", 0.15, 60, False),
    ("one_host_cpu", "cpu", 2.5, 120, True),
    ("outage", "latency_ms", 4, 360, False),
    ("repeat", "latency_ms", 4, 30, False),
)


class Service(NamedTuple):
    """The metrics of h hosts over n minutes."""

    values: np.ndarray  # (n, h, 4) in the order of FEATURES
    labels: np.ndarray  # (n, h) "normal", "nightly_job" or the label of a fault

    def to_rows(self):
        """Return a header, and one row for each minute and host in time order."""
        return [["time", "host", *FEATURES, "label"]] + [
            [START_TIME + 60 * minute, f"web-{host}", *row, self.labels[minute, host]]
            for minute, rows in enumerate(self.values.round(1).tolist())
            for host, row in enumerate(rows)
        ]


def generate_service(seed, *, day_count=28, host_count=4, first_fault_day=8):
    """Return a service with daily and weekly cycles, a nightly job, a deploy and the FAULTS.

    The seed chooses the time zone, the noise levels, the hosts' sizes and the faults' times.
    """
    rng = np.random.default_rng(seed)
    shape = day_count * DAY_MINUTES, host_count
    days = np.arange(shape[0])[:, None] / DAY_MINUTES
    peak_time = rng.uniform(0.4, 0.8)
    cycle = 0.55 + 0.45 * np.cos(2 * np.pi * (days - peak_time)) * rng.uniform(0.7, 1)
    load = cycle * np.where((days - peak_time + 0.5) % 7 >= 5, rng.uniform(0.5, 0.8), 1)
    load = load * rng.lognormal(0, 0.02, day_count).repeat(DAY_MINUTES)[:, None]

    def draw_noise(max_deviation):
        return rng.lognormal(0, rng.uniform(0.5, 1) * max_deviation, shape)

    spikes = 1 + (rng.random(shape) < 0.003) * rng.pareto(2, shape)
    rps = 800 * load * rng.uniform(0.5, 2, host_count) * draw_noise(0.08)
    columns = {
        "rps": rps,
        "latency_ms": (60 + 50 * load) * draw_noise(0.2) * spikes,
        "errors": rng.poisson(0.004 * rps).astype(float),
        "cpu": (8 + 30 * load) * draw_noise(0.06),
    }
    labels = np.full(shape, "normal", object)
    job_start = rng.integers(DAY_MINUTES)
    is_job = (np.arange(shape[0]) - job_start) % DAY_MINUTES < 20
    columns["latency_ms"][is_job, 0] *= 5
    columns["cpu"][is_job, 0] += 50
    labels[is_job, 0] = "nightly_job"
    deploy_day = rng.uniform(0.55, 0.65) * day_count
    columns["cpu"][int(deploy_day * DAY_MINUTES) :] *= 1.3
    fault_days = np.linspace(first_fault_day, day_count - 2, len(FAULTS)).astype(int)
    for day, (label, feature, factor, minutes, is_one_host) in zip(fault_days, FAULTS, strict=True):
        start = int((day + peak_time + rng.uniform(-0.2, 0.2)) * DAY_MINUTES)
        cells = slice(start, start + minutes), rng.integers(host_count) if is_one_host else ...
        columns[feature][cells] *= factor
        labels[cells] = label
    return Service(np.stack([columns[name] for name in FEATURES], axis=2), labels)
