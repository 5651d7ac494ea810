"""Represents incidents as alerts in Alertmanager's API v2.

Alertmanager identifies an alert by its labels, and resolves it at `endsAt`. An open incident is
therefore posted repeatedly with an `endsAt` in the future, as Prometheus does.
"""

import math
from typing import Any, override
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from streamkm.alerting.delivery.destination import Destination
from streamkm.alerting.delivery.queue import QueuedNotice
from streamkm.alerting.incident_format import (
    IncidentNotice,
    format_deviations,
    format_example_ids,
    to_datetime,
)
from streamkm.alerting.records import IncidentRecord
from streamkm.config.base import Secret
from streamkm.timing import Clock, IntervalTimer

ALERT_NAME = "StreamKMIncident"
REFRESH_INTERVAL = 30.0  # seconds
EXPIRY_SECONDS = 300.0  # without a refresh; several times as long as a leader's failover
# Alertmanager notifies nobody of an alert that is resolved before its group is first flushed. In a
# replay, or after an outage, the two notices of an incident would otherwise be sent at once.
MIN_FIRING_SECONDS = 5.0
_API_PATH = "/api/v2/alerts"


class AlertmanagerDestination(Destination):
    """Fires an alert while an incident is open, and resolves it when the incident closes.

    Args:
        url: Alertmanager's base URL, or that of its alerts API.
        group: The consumer group, which becomes a label.
        clock: The time source.

    Attributes:
        open_incidents: The incidents to refresh. Any thread may replace the list.
    """

    def __init__(self, url: Secret, group: str, clock: Clock) -> None:
        parts = urlsplit(url.get_value())
        path = parts.path.rstrip("/").removesuffix(_API_PATH) + _API_PATH
        super().__init__("alertmanager", Secret(parts._replace(path=path).geturl()))
        self.open_incidents: list[IncidentRecord] = []
        self._group, self._clock = group, clock
        self._refresh_timer = IntervalTimer(REFRESH_INTERVAL, clock)
        self._fired_at: dict[str, float] = {}  # by the key of an incident that is not resolved

    @override
    def can_send(self, notice: QueuedNotice) -> bool:
        elapsed = self._clock.get_monotonic_time() - self._fired_at.get(notice.key, -math.inf)
        return elapsed >= MIN_FIRING_SECONDS or (
            IncidentNotice.from_json(notice.body).state != "closed"
        )

    @override
    def send_notice(self, notice: QueuedNotice) -> None:
        decoded = IncidentNotice.from_json(notice.body)
        records = [record := decoded.to_record()]
        if decoded.state == "escalated":  # severity is a label, so the warning is another alert
            records.append(replace(record, severity="warning", end_time=record.start_time))
        self._post_alerts(records)
        if decoded.state == "closed":
            self._fired_at.pop(notice.key, None)
        else:
            self._fired_at[notice.key] = self._clock.get_monotonic_time()

    @override
    def refresh_if_due(self) -> bool:
        records = self.open_incidents
        is_due = bool(records) and self._refresh_timer.is_due()
        if is_due:
            self._post_alerts(records)
        return is_due

    def _post_alerts(self, records: list[IncidentRecord]) -> None:
        self._endpoint.post_json(msgspec.json.encode(list(map(self._build_alert, records))))

    def _build_alert(self, record: IncidentRecord) -> dict[str, Any]:
        # Event times are clipped to the present: an `endsAt` in the future would not resolve.
        now = self._clock.get_wall_time()
        start_time = min(record.start_time, now)
        end_time = now + EXPIRY_SECONDS
        if record.end_time is not None:
            end_time = min(max(record.end_time, start_time), now)
        deviations = format_deviations(record)
        annotations = {
            "summary": ": ".join([f"Incident {record.number} in {self._group}", *deviations[:1]]),
            "description": "\n".join(deviations),
            "features": ", ".join(deviation.feature for deviation in record.deviations),
            "example_ids": format_example_ids(record),
            "count": str(record.count),
            "began": to_datetime(record.start_time).isoformat(),
            "runbook": "docs/runbook.md#streamkmcriticalincident",
        }
        if record.offset is not None:
            annotations |= {"partition": str(record.partition), "offset": str(record.offset)}
        return {
            "labels": {
                "alertname": ALERT_NAME,
                "severity": record.severity,
                "group": self._group,
                "incident": record.key,
            },
            "annotations": annotations,
            "startsAt": to_datetime(start_time),
            "endsAt": to_datetime(end_time),
        }
