"""Displays the demo: a live view on a terminal, and plain lines on any other output."""

import shlex
from collections import Counter, deque
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from streamkm.analysis.center_table import format_number, format_percent
from streamkm.cli.segments_text import make_table
from streamkm.demo.runner import DemoUpdate
from streamkm.demo.scenario import SCENARIO_EVENT_COUNT

type _JsonObject = dict[str, Any]

_DISPLAYED_OUTLIER_COUNT, _DISPLAYED_FLOW_COUNT = 1, 3
_NOTICE_COLORS = {"drift": "yellow", "reseed": "green", "incident": "red"}
_STARTUP_TEXT = (
    "Starting the workers. The first run compiles their kernels, which can take a minute."
)
_NEXT_STEPS_TEXT = """\
Try your own data:
  streamkm init events.csv --mode entities > config.yaml
  streamkm run -c config.yaml --input events.csv --model model.skm > out.jsonl
  streamkm inspect --model model.skm"""


class DemoScreen:
    """Shows the demo's updates. On a terminal, it uses the alternate screen until `close`."""

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._live = Live(console=self._console, auto_refresh=False, screen=True)
        self._model: _JsonObject | None = None
        self._printed_lines: set[str] = set()
        self._notices: list[_JsonObject] = []
        self._outliers: deque[_JsonObject] = deque(maxlen=_DISPLAYED_OUTLIER_COUNT)
        self._flow_counts: Counter[str] = Counter()
        self._latest_transitions: dict[str, _JsonObject] = {}  # by flow
        if self._console.is_interactive:
            self._live.start()

    def show_update(self, update: DemoUpdate) -> None:
        """Redraw the live view, or print the lines that `update` adds."""
        self._model = update.model
        for alert in update.new_alerts:
            (self._outliers if alert["kind"] == "outlier" else self._notices).append(alert)
        for transition in update.new_transitions:
            if transition["from_name"] and transition["to_name"]:
                flow = f"{transition['from_name']} to {transition['to_name']}"
                self._flow_counts[flow] += 1
                self._latest_transitions[flow] = transition
        if not self._live.is_started:
            self._print_new_lines(update)
        elif update.model:
            self._live.update(self._build_view(update, update.model), refresh=True)
        else:
            self._live.update(Text(_STARTUP_TEXT), refresh=True)

    def close(self) -> None:
        """Leave the alternate screen."""
        self._live.stop()

    def print_summary(self) -> None:
        """Print the notices, the final segments and the flows. Call this after `close`."""
        if (model := self._model) is None:
            self._console.print("Stopped before the worker had processed any events.")
            return
        if self._console.is_interactive:  # otherwise the notices have already been printed
            self._console.print(_build_notice_table(self._notices))
        counts = Counter(
            notice["kind"] for notice in self._notices if notice.get("state", "opened") == "opened"
        )
        self._console.print("\nSummary", style="bold")
        self._console.print(
            f"{_format_totals(model)}.\nNotices: {counts['drift']} drift, "
            f"{counts['reseed']} reseed, {counts['incident']} incident.\n"
        )
        self._console.print(_build_segment_table(model), "")
        self._console.print(self._build_flow_table(), "")
        for cluster in model["clusters"]:
            self._console.print(f"{_format_segment(cluster)}: {cluster['description']}")
        self._console.print(f"\n{_NEXT_STEPS_TEXT}", soft_wrap=True)

    def _print_new_lines(self, update: DemoUpdate) -> None:
        lines = [_STARTUP_TEXT]
        if update.model:
            lines += [_format_page_link(update), *_format_hints(update)]
            lines += [f"{start:>7,}  scenario: {text}" for start, text in update.phases]
        lines += [
            f"{alert['position']:>7,}  {alert['kind']}: {_format_notice(alert)}"
            for alert in update.new_alerts
            if alert["kind"] != "outlier"
        ]
        for line in lines:
            if line not in self._printed_lines:
                self._printed_lines.add(line)
                self._console.print(line, soft_wrap=True)

    def _build_flow_table(self, max_rows: int | None = None) -> Table:
        table = Table.grid(Column(justify="right"), Column(), Column(style="dim"), padding=(0, 2))
        for flow, count in self._flow_counts.most_common(max_rows):
            latest = self._latest_transitions[flow]
            day = latest["time"].partition("T")[0]
            table.add_row(f"{count:,}", flow, f"latest: {latest['id']} on {day}")
        return table

    def _build_view(self, update: DemoUpdate, model: _JsonObject) -> RenderableType:
        drift_line = Text("Drift")
        for signal, score in model["drift"].items():
            color = "yellow" if score >= 1 else "cyan"
            drift_line.append(f"  {signal} ").append(_format_bar(score, width=6), color)
        link = _format_page_link(update)
        progress_bar = _format_bar(model["events"] / SCENARIO_EVENT_COUNT, width=20)
        fixed_parts: list[RenderableType] = [
            Text.assemble(("streamkm demo", "bold"), f"   {link}   Ctrl-C stops"),
            *(Text(hint, "dim") for hint in _format_hints(update)),
            Text.assemble((progress_bar, "cyan"), f" {_format_totals(model)}"),
            Text(update.phases[-1].description, "bold"),
            Text(),
            _build_segment_table(model),
            Text(),
            self._build_flow_table(_DISPLAYED_FLOW_COUNT),
            Text(),
            drift_line,
            *(Text(_format_outlier(alert), "dim", no_wrap=True) for alert in self._outliers),
        ]
        # Omit the oldest notices until the view fits the terminal's height.
        for first_index in range(len(self._notices) + 1):
            view = Group(*fixed_parts, _build_notice_table(self._notices[first_index:]))
            if len(self._console.render_lines(view)) <= self._console.height:
                break
        return view


def _format_page_link(update: DemoUpdate) -> str:
    return f"Live page: http://{update.http_address}/"


def _format_hints(update: DemoUpdate) -> list[str]:
    command = shlex.join(["streamkm", "model", "name", "0", "VIP", *update.command_options])
    address = update.order_http_address
    incident_lines = [f"Incidents among orders: http://{address}/#/incidents"] if address else []
    return [*incident_lines, f"Try: {command}"]


def _format_totals(model: _JsonObject) -> str:
    return f"{model['events']:,} events from {model.get('entities') or 0:,} customers"


def _format_segment(cluster: _JsonObject) -> str:
    return f"{cluster['cluster']} {cluster['name'] or '(unnamed)'}"


def _format_bar(fraction: float, width: int) -> str:
    return ("█" * round(min(fraction, 1) * width)).ljust(width, "·")


def _format_outlier(alert: _JsonObject) -> str:
    top_feature = alert["features"][0]
    value, usual_value = format_number(top_feature["value"]), format_number(top_feature["usual"])
    return f"Outlier {alert['id']}: {top_feature['feature']} {value}, usually {usual_value}"


def _format_notice(notice: _JsonObject) -> str:
    """Mark incidents, whose features and clusters belong to the model of single orders."""
    return f"{'(orders) ' if notice['kind'] == 'incident' else ''}{notice['message']}"


def _build_segment_table(model: _JsonObject) -> Table:
    names = [name for name, value in model["overall"].items() if isinstance(value, float)]
    headings = ("Share", *(name.removesuffix("_share") for name in names))
    table = make_table(
        Column("Segment", no_wrap=True), *(Column(heading, justify="right") for heading in headings)
    )
    for cluster in model["clusters"]:
        cells = [
            (format_percent if name.endswith("_share") else format_number)(cluster["centre"][name])
            for name in names
        ]
        is_reseeded = cluster["generation"] > 0
        table.add_row(
            _format_segment(cluster),
            format_percent(cluster["share"]),
            *cells,
            style="green" if is_reseeded else "",
        )
    return table


def _build_notice_table(notices: list[_JsonObject]) -> Table:
    table = Table.grid(Column(justify="right", style="dim"), Column(), Column(), padding=(0, 1))
    for notice in notices:
        kind = Text(notice["kind"], _NOTICE_COLORS.get(notice["kind"], ""))
        table.add_row(f"{notice['position']:,}", kind, Text(_format_notice(notice)))
    return table
