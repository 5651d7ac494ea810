"""Selects the events that get an alert, within the rate limit, and builds their alerts."""

import logging
from typing import Any, NamedTuple

import numpy as np

from streamkm.alerting import outliers
from streamkm.config.worker import OutliersConfig
from streamkm.features.schema import Schema
from streamkm.features.source_batch import SourceBatch
from streamkm.model.scorer import Result, Scorer
from streamkm.timing import Clock, IntervalTimer, TokenBucket

log = logging.getLogger(__name__)

_BURST_SECONDS = 10  # this many seconds of `alerts_per_second` can be sent at once
_PREVIEW_INTERVAL = 0.2  # seconds; the page lists examples, not every outlier
_WARNING_INTERVAL = 60


class AlertPreview(NamedTuple):
    """One alert as the live page lists it. `message` holds no feature values."""

    message: str
    event_id: str | None
    time: float | None  # the event time in epoch seconds


class OutlierAlerts(NamedTuple):
    """A batch's alerts, the message key of each, and an occasional preview."""

    records: list[dict[str, Any]]
    keys: list[bytes | None]
    preview: AlertPreview | None


class AlertBuilder:
    """Applies the rate limit first, because explaining an outlier costs more than scoring it.

    Args:
        config: The alert score and the rate limit.
        schema: The features.
        clock: The time source of the rate limit.
        has_destination: False if the alerts would be discarded. Only previews are built then.
        is_rate_limited: Whether `config.alerts_per_second` limits the number of alerts.
    """

    def __init__(
        self,
        config: OutliersConfig,
        schema: Schema,
        clock: Clock,
        *,
        has_destination: bool,
        is_rate_limited: bool,
    ) -> None:
        self._config, self._schema = config, schema
        self._is_enabled = has_destination and config.alerts_per_second > 0
        self._is_rate_limited = is_rate_limited
        self._rate_limit = TokenBucket(config.alerts_per_second, _BURST_SECONDS, clock)
        self._preview_timer = IntervalTimer(_PREVIEW_INTERVAL, clock)
        self._warning_timer = IntervalTimer(_WARNING_INTERVAL, clock)

    def build_alerts(
        self, source_batch: SourceBatch, result: Result, scorer: Scorer
    ) -> OutlierAlerts | None:
        """Return the alerts for a batch that `scorer` has scored, or None if there are none."""
        needs_alert = result.outlier
        if self._config.alert_score is not None:
            needs_alert = needs_alert | (result.score >= self._config.alert_score)
        if not needs_alert.any():
            return None
        indices = np.flatnonzero(needs_alert)
        alert_count = self._acquire_tokens(len(indices))
        needs_preview = self._preview_timer.is_due()
        if not (alert_count or needs_preview):
            return None
        batch, indices = source_batch.batch, indices[: max(alert_count, 1)]
        records = outliers.build_alerts(
            source_batch, batch.rows, result, scorer, self._schema, indices
        )
        message_indices = batch.message_indices[indices[:alert_count]].tolist()
        return OutlierAlerts(
            records=records[:alert_count],
            keys=[source_batch.keys[i] if source_batch.keys else None for i in message_indices],
            preview=_build_preview(records[0], source_batch, indices[0]) if needs_preview else None,
        )

    def _acquire_tokens(self, requested_count: int) -> int:
        """Return how many of `requested_count` alerts may be sent now."""
        if not self._is_enabled:
            return 0
        if not self._is_rate_limited:
            return requested_count
        count = min(requested_count, int(self._rate_limit.get_tokens()))
        self._rate_limit.consume_tokens(count)
        if count < requested_count and self._warning_timer.is_due():
            log.warning(
                "The outlier rate exceeds outliers.alerts_per_second (%d), so some alerts are "
                "omitted. Results still flag every outlier, and incidents count them.",
                self._config.alerts_per_second,
            )
        return count


def _build_preview(alert: dict[str, Any], source_batch: SourceBatch, index: int) -> AlertPreview:
    message = (
        f"Distance {alert['distance']:.3g} from cluster {alert['cluster']}, whose threshold is "
        f"{alert['threshold']:.3g}; mostly in {alert['features'][0]['feature']}."
    )
    event_id, times = source_batch.batch.get_id(index), source_batch.times
    return AlertPreview(
        message=message,
        event_id=None if event_id is None else str(event_id),
        time=None if times is None or np.isnan(times[index]) else float(times[index]),
    )
