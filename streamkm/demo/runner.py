"""Runs the demo's embedded broker, its producer, and the workers for customers and for orders."""

import json
import math
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamkm.config import load_config
from streamkm.config.kafka import KafkaConfig
from streamkm.demo import DEMO_CONFIG_PATH, ORDERS_CONFIG_PATH
from streamkm.demo.naming import SegmentNamer
from streamkm.demo.producer import SEND_INTERVAL, PacedSender
from streamkm.demo.scenario import SCENARIO_EVENT_COUNT, Phase
from streamkm.demo.worker_process import WorkerProcess
from streamkm.kafka import create_cluster
from streamkm.kafka.base import Reader
from streamkm.kafka.cluster import Cluster
from streamkm.kafka.embedded.broker import EmbeddedBroker
from streamkm.kafka.input_producer import open_input_producer
from streamkm.timing import Clock, IntervalTimer
from streamkm.worker.signals import StopSignal

_INITIAL_EVENT_COUNT = 3_000  # sent before the worker has a model, so that it can seed one
_MAX_LAG_EVENTS = 12_000  # keeps the displayed phase in step with a slow worker
_DRAIN_SECONDS = 1.0  # for the final notices to arrive
_UPDATE_INTERVAL = 0.25  # seconds
_MAX_MESSAGES_PER_UPDATE = 10_000
_STOP_TIMEOUT = 20  # seconds
_ORDER_ALERT_KINDS = "outlier", "incident"  # all other kinds are shown for the customers
# The demo reads the worker's log, HTTP API and topics, so --set cannot change these.
_REQUIRED_OVERRIDES = (
    "http.enabled=true",
    "http.host=127.0.0.1",
    "http.token=",
    "outputs.alerts=true",
    "outputs.transitions=true",
    "log.level=info",
)


class DemoUpdate(NamedTuple):
    """The state of the running demo.

    Attributes:
        model: The customer worker's latest response to `GET /api/model`, or None before the first.
        http_address: That worker's `host:port`, or None until its server has started.
        order_http_address: Likewise for the worker of single orders, which has the incidents.
        command_options: The options with which a command reaches the customers' group.
        phases: The phases of the scenario that have begun.
        new_alerts: The notices about customers, and the outliers and incidents among orders,
            since the previous update.
        new_transitions: The messages of the transitions topic since then.
    """

    model: dict[str, Any] | None
    http_address: str | None
    order_http_address: str | None
    command_options: list[str]
    phases: list[Phase]
    new_alerts: list[dict[str, Any]]
    new_transitions: list[dict[str, Any]]


def run_demo(overrides: list[str], duration: float) -> Generator[DemoUpdate]:
    """Yield updates until the workers have counted every event, or until SIGTERM or SIGINT.

    Closing the generator stops the workers and the broker.

    Args:
        overrides: `KEY=VALUE` changes to the customer worker's configuration.
        duration: Seconds for the scenario. It takes longer if the worker cannot keep up.

    Raises:
        StreamKMError: If a worker exits.
    """
    stop_signal = StopSignal(_STOP_TIMEOUT)
    with ExitStack() as stack:
        broker = stack.enter_context(EmbeddedBroker())
        required_overrides = [*_REQUIRED_OVERRIDES, f"kafka.bootstrap_servers={broker.address}"]
        overrides = [*overrides, *required_overrides]
        config = load_config(DEMO_CONFIG_PATH, overrides)
        order_overrides = [*required_overrides, f"kafka.topic={config.kafka.topic}"]
        order_group = load_config(ORDERS_CONFIG_PATH, order_overrides).kafka.group
        worker = stack.enter_context(closing(WorkerProcess(DEMO_CONFIG_PATH, overrides)))
        order_worker = stack.enter_context(
            closing(WorkerProcess(ORDERS_CONFIG_PATH, order_overrides))
        )

        # The Confluent client uses less CPU, which leaves more for the worker.
        kafka = replace(config.kafka, client="confluent", options={})
        producer = stack.enter_context(open_input_producer(kafka))
        cluster = stack.enter_context(create_cluster(kafka))
        topics = f"{kafka.group}.alerts", f"{order_group}.alerts", f"{kafka.group}.transitions"
        alerts_reader, order_alerts_reader, transitions_reader = (
            stack.enter_context(closing(_open_reader(cluster, topic))) for topic in topics
        )
        namer = SegmentNamer(replace(config, kafka=kafka))

        sender = PacedSender(kafka.topic, duration)
        update_timer = IntervalTimer(_UPDATE_INTERVAL, Clock())
        deadline = math.inf
        while not stop_signal() and time.monotonic() < deadline:
            max_total_count = _INITIAL_EVENT_COUNT
            if event_count := min(worker.event_count, order_worker.event_count):
                max_total_count = min(event_count + _MAX_LAG_EVENTS, SCENARIO_EVENT_COUNT)
            sender.send_due_events(producer, max_total_count)
            if update_timer.is_due():
                worker.refresh_model()
                order_worker.refresh_model()
                if worker.model:
                    namer.name_new_segments(worker.model)
                yield DemoUpdate(
                    model=worker.model,
                    http_address=worker.http_address,
                    order_http_address=order_worker.http_address,
                    command_options=_list_command_options(kafka),
                    phases=sender.scenario.started_phases,
                    new_alerts=_poll_alerts(alerts_reader, order_alerts_reader),
                    new_transitions=_poll_json(transitions_reader),
                )
            if event_count >= SCENARIO_EVENT_COUNT:
                deadline = min(deadline, time.monotonic() + _DRAIN_SECONDS)
            time.sleep(SEND_INTERVAL)


def _list_command_options(kafka: KafkaConfig) -> list[str]:
    options = ["--set", f"kafka.bootstrap_servers={kafka.bootstrap_servers}"]
    is_default_group = kafka.group == KafkaConfig().group
    return options if is_default_group else [*options, "--set", f"kafka.group={kafka.group}"]


def _open_reader(cluster: Cluster, topic: str) -> Reader:
    reader = cluster.create_reader(topic)
    for partition in range(cluster.fetch_partition_count(topic)):
        reader.seek(partition, 0)
    return reader


def _poll_alerts(customer_reader: Reader, order_reader: Reader) -> list[dict[str, Any]]:
    return [
        *(alert for alert in _poll_json(order_reader) if alert["kind"] in _ORDER_ALERT_KINDS),
        *(
            alert
            for alert in _poll_json(customer_reader)
            if alert["kind"] not in _ORDER_ALERT_KINDS
        ),
    ]


def _poll_json(reader: Reader) -> list[dict[str, Any]]:
    batches = reader.poll(_MAX_MESSAGES_PER_UPDATE, 0)
    return [json.loads(value or b"") for batch in batches for value in batch.values]
