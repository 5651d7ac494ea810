"""Builds the dashboard with Grafana's Foundation SDK.

python deploy/grafana/dashboard.py > deploy/grafana/dashboards/streamkm.json
"""

import itertools
import re

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models

DATA_SOURCE = options.DataSourceRef(type_val="prometheus", uid="${source}")
EVENT_RATE = "sum(rate(streamkm_events_total[$__rate_interval]))"
PEAK_DRIFT = "max_over_time(streamkm_drift_score[$__rate_interval])"
SEGMENT_ENTITIES = "sum by (cluster) (streamkm_segment_entities)"
FLOWS = "sum by (from_cluster, to_cluster) (rate(streamkm_segment_flows_total[$__rate_interval]))"
MEMORY = "process_resident_memory_bytes"
CPU_RATE = "rate(process_cpu_seconds_total[$__rate_interval])"


def add_job_selector(expr: str) -> str:
    """Limit every metric in a query to the chosen group."""
    return re.sub(r"\b(up|streamkm_\w+|process_\w+)\b", r'\1{job="$job"}', expr)


def format_rate(counter: str, by: str = "") -> str:
    total = f"sum by ({by}) " if by else "sum"
    return f"{total}(rate({counter}[$__rate_interval]))"


def filter_workers(expr: str) -> str:
    """Drop the other targets of a shared job, such as "kubernetes-pods"."""
    return f"{expr} and ignoring (version, group) last_over_time(streamkm_worker_info[1d])"


def divide_by_event_rate(expr: str) -> str:
    return f"{expr} / on () group_left {EVENT_RATE}"


def format_quantile(level: float, histogram: str) -> str:
    return f"histogram_quantile({level}, {format_rate(f'{histogram}_bucket', 'le')})"


def join_optional_names(expr: str, label: str) -> str:
    """Add the label `{label}_name` to the series whose `label` is a cluster. Keep the others."""
    names = "topk by (cluster) (1, streamkm_cluster_info)"
    for target, source in (label, "cluster"), (f"{label}_name", "name"):
        names = f'label_replace({names}, "{target}", "$1", "{source}", "(.*)")'
    named = f"({expr}) * on ({label}) group_left ({label}_name) {names}"
    return f"{named} or ignoring ({label}_name) ({expr})"


def join_cluster_names(metric: str) -> str:
    """Add the `name` label. `max` and `topk` deduplicate series during a change of leader."""
    names = "topk by (cluster) (1, streamkm_cluster_info)"
    return f"max by (cluster) ({metric}) * on (cluster) group_left (name) {names}"


def build_thresholds(base_color: str, *steps: tuple[float, str]) -> dashboard.ThresholdsConfig:
    levels = [models.Threshold(value, color) for value, color in ((None, base_color), *steps)]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(levels)


def build_stat(
    title: str,
    description: str,
    unit: str,
    expr: str,
    base_color: str = "text",
    *steps: tuple[float, str],
) -> stat.Panel:
    panel = stat.Panel().title(title).description(description).unit(unit).datasource(DATA_SOURCE)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.thresholds(build_thresholds(base_color, *steps)).graph_mode(
        options.BigValueGraphMode.NONE
    )
    query = prometheus.Dataquery().expr(add_job_selector(expr)).ref_id("A").instant()
    return panel.with_target(query).span(3).height(4)


def build_graph(
    title: str, description: str, unit: str, queries: dict[str, str]
) -> timeseries.Panel:
    """`queries` maps a legend to its query."""
    panel = (
        timeseries.Panel().title(title).description(description).unit(unit).datasource(DATA_SOURCE)
    )
    for ref, (legend, expr) in zip("ABC", queries.items(), strict=False):
        query = prometheus.Dataquery().expr(add_job_selector(expr)).legend_format(legend)
        panel.with_target(query.ref_id(ref).range())
    legend_below = common.VizLegendOptions().show_legend(True)
    legend_below.display_mode(options.LegendDisplayMode.LIST)
    panel.legend(legend_below.placement(options.LegendPlacement.BOTTOM))
    return panel.min(0).fill_opacity(8).span(8).height(8)


def build_annotation(
    name: str, color: str, counter: str, by: str, text: str
) -> dashboard.AnnotationQuery:
    query = dashboard.AnnotationQuery().name(name).datasource(DATA_SOURCE).icon_color(color)
    query.expr(add_job_selector(f"{format_rate(counter, by)} > 0")).step("15s")
    return query.enable(True).title_format(name).text_format(text)


ROWS = {
    "Health": [
        build_stat(
            "Workers up",
            "Workers that answer Prometheus.",
            "none",
            f"sum({filter_workers('up')})",
            "red",
            (1, "green"),
        ),
        build_stat(
            "Not ready",
            "Workers that are down, or whose /readyz fails.",
            "none",
            f"count({filter_workers('up')}) - (sum(streamkm_ready) or vector(0))",
            "green",
            (1, "red"),
        ),
        build_stat(
            "Leaders",
            "Exactly one worker should be learning the model.",
            "none",
            "sum(streamkm_leader)",
            "red",
            (1, "green"),
            (2, "orange"),
        ),
        build_stat("Events a second", "The whole group.", "short", EVENT_RATE),
        build_stat("Lag", "Messages not yet read.", "short", "sum(streamkm_lag_messages)"),
        build_stat(
            "Checkpoint age",
            "The age of the oldest uncheckpointed event.",
            "s",
            "max(streamkm_checkpoint_age_seconds)",
            "green",
            (120, "red"),
        ),
        build_stat(
            "Open incidents",
            "Incidents of either severity.",
            "none",
            "sum(streamkm_open_incidents)",
            "green",
            (1, "orange"),
        ),
        build_stat(
            "Events in the model", "Exact through restarts.", "short", "max(streamkm_model_events)"
        ),
    ],
    "Flow": [
        build_graph(
            "Throughput",
            "Events scored.",
            "cps",
            {"group": EVENT_RATE, "{{instance}}": format_rate("streamkm_events_total", "instance")},
        ),
        build_graph(
            "Lag",
            "Messages not yet read, by worker.",
            "short",
            {"{{instance}}": "sum by (instance) (streamkm_lag_messages)"},
        ),
        build_graph(
            "Latency",
            "From a message's Kafka timestamp to its results.",
            "s",
            {
                "median": format_quantile(0.5, "streamkm_latency_seconds"),
                "p99": format_quantile(0.99, "streamkm_latency_seconds"),
                "p99 of a batch's work": format_quantile(0.99, "streamkm_batch_duration_seconds"),
            },
        ),
    ],
    "Model": [
        build_graph(
            "Inertia",
            "Decayed mean squared distance to the nearest centre.",
            "short",
            {"inertia": "max(streamkm_inertia)"},
        ),
        build_graph(
            "Drift by signal",
            "Change from the baseline. 1 is a significant change.",
            "short",
            {"{{signal}}": f"max by (signal) ({PEAK_DRIFT})"},
        )
        .thresholds(build_thresholds("green", (1, "orange")))
        .axis_soft_max(1.2)
        .thresholds_style(
            common.GraphThresholdsStyleConfig().mode(options.GraphThresholdsStyleMode.DASHED)
        ),
        build_graph(
            "Outlier rate",
            "The share of events beyond every threshold.",
            "percentunit",
            {"outliers": divide_by_event_rate(format_rate("streamkm_outliers_total"))},
        ),
        build_graph(
            "Shares",
            "Each cluster's decayed share of the events.",
            "percentunit",
            {"{{cluster}} {{name}}": join_cluster_names("streamkm_cluster_share")},
        )
        .stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
        .fill_opacity(60)
        .max(1),
        build_graph(
            "Centre movement",
            "Each centre's distance from its baseline, in radii.",
            "short",
            {"{{cluster}} {{name}}": join_cluster_names("streamkm_cluster_movement")},
        ),
        build_graph(
            "Generations",
            "Increases when a cluster is reseeded.",
            "none",
            {"{{cluster}} {{name}}": join_cluster_names("streamkm_cluster_generation")},
        ).decimals(0),
    ],
    "Incidents": [
        build_graph(
            "Incidents by severity",
            "Open incidents.",
            "none",
            {
                "critical": "sum(streamkm_open_critical_incidents)",
                "warning": "sum(streamkm_open_incidents) - sum(streamkm_open_critical_incidents)",
            },
        ).decimals(0),
        build_graph(
            "Deliveries",
            "Incident notices and failed requests. Empty if no destination is configured.",
            "cps",
            {
                f"{{{{destination}}}} {outcome}": format_rate(counter, "destination")
                for outcome, counter in [
                    ("delivered", "streamkm_deliveries_total"),
                    ("failed", "streamkm_delivery_failures_total"),
                    ("dropped", "streamkm_deliveries_dropped_total"),
                ]
            },
        ),
        build_graph(
            "Delivery delay",
            "The age of the oldest notice that a destination has not acknowledged.",
            "s",
            {"{{destination}}": "max by (destination) (streamkm_delivery_age_seconds)"},
        ),
    ],
    "Entities": [
        build_graph(
            "Entities by segment",
            "Entities at the last sweep. Empty if no feature has an aggregate.",
            "short",
            {"{{cluster}} {{cluster_name}}": join_optional_names(SEGMENT_ENTITIES, "cluster")},
        )
        .stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
        .fill_opacity(60),
        build_graph(
            "Flows between segments",
            "The ten largest flows. An entity comes from none, and goes to none when it expires.",
            "cps",
            {
                "{{from_cluster}} {{from_cluster_name}} to {{to_cluster}} {{to_cluster_name}}": (
                    join_optional_names(
                        join_optional_names(f"topk(10, {FLOWS} > 0)", "from_cluster"), "to_cluster"
                    )
                )
            },
        ),
        build_graph(
            "Transitions by cause",
            "Changes of an entity's segment.",
            "cps",
            {"{{cause}}": format_rate("streamkm_transitions_total", "cause")},
        ),
    ],
    "Input": [
        build_graph(
            "Feature shift",
            "Each feature's move from the baseline, in its scale.",
            "short",
            {"{{feature}}": "max by (feature) (streamkm_feature_shift)"},
        ),
        build_graph(
            "Missing rate",
            "The share of events that lack each feature.",
            "percentunit",
            {
                "{{feature}}": divide_by_event_rate(
                    format_rate("streamkm_missing_values_total", "feature")
                )
            },
        ),
        build_graph(
            "Rejects",
            "Messages and rows that could not be used.",
            "cps",
            {"{{reason}}": format_rate("streamkm_rejected_total", "reason")},
        ),
        build_graph(
            "Filtered events",
            "Valid events that the configuration excludes.",
            "cps",
            {"{{reason}}": format_rate("streamkm_filtered_total", "reason")},
        ),
    ],
    "Workers": [
        build_graph(
            "CPU",
            "Near 100%, a worker is CPU-bound.",
            "percentunit",
            {"{{instance}}": f"sum by (instance) ({filter_workers(CPU_RATE)})"},
        ),
        build_graph(
            "Memory",
            "Resident memory.",
            "bytes",
            {"{{instance}}": f"sum by (instance) ({filter_workers(MEMORY)})"},
        ),
        build_graph(
            "Rebalances and faults",
            "Partition reassignments, and retried errors.",
            "cps",
            {
                "rebalances": format_rate("streamkm_rebalances_total"),
                "faults": format_rate("streamkm_transport_errors_total"),
            },
        ),
    ],
}


def build_dashboard() -> str:
    board = dashboard.Dashboard("streamkm").uid("streamkm").tags(["streamkm"])
    board.time("now-1h", "now").refresh("10s").tooltip(models.DashboardCursorSync.CROSSHAIR)
    board.with_variable(dashboard.DatasourceVariable("source").label("Source").type("prometheus"))
    jobs = dashboard.QueryVariable("job").label("Group").datasource(DATA_SOURCE)
    jobs.query("label_values(streamkm_worker_info, job)")
    board.with_variable(jobs.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED))
    board.annotation(
        build_annotation("Reseeds", "blue", "streamkm_reseeds_total", "", "A new generation")
    )
    board.annotation(
        build_annotation("Drift", "orange", "streamkm_drift_notices_total", "signal", "{{signal}}")
    )
    ids = itertools.count(1)
    for title, panels in ROWS.items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    return JSONEncoder(indent=1, sort_keys=True).encode(board.build())


if __name__ == "__main__":
    print(build_dashboard())
