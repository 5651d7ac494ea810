"""The state that a worker's loop shares with the HTTP server.

Only the loop writes, and it takes no lock, so no reader can block it. Readers on other threads
copy a container with one `copy()` or `list()` call, which is atomic in the interpreter.
"""

import re
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from streamkm.model.notice import Notice
from streamkm.server.entity_counts import EntityCounts
from streamkm.server.entity_lookups import LookupQueue
from streamkm.server.history import History
from streamkm.storage.timeline import TimelineAlert
lazy from streamkm.alerting.delivery.sender import DeliveryStats
lazy from streamkm.analysis.model_profile import ModelProfile
lazy from streamkm.storage.base import CommittedSnapshot

SECONDS_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0)
PEAK_SECONDS = 60.0  # Prometheus's default interval between scrapes
_MAX_ALERT_ID_LENGTH = 256  # a longer id is omitted, because every snapshot holds the alerts
_CLUSTER_MENTION = re.compile(r"\bcluster (\d+)", re.IGNORECASE)


class DurationHistogram:
    """A histogram of seconds. The last count is of the values above every bucket."""

    def __init__(self) -> None:
        self.counts = [0] * (len(SECONDS_BUCKETS) + 1)
        self.total_seconds = 0.0

    def add_observation(self, seconds: float, count: int = 1) -> None:
        """Count `count` observations of `seconds`."""
        seconds = max(seconds, 0.0)  # a producer's clock may be ahead of ours
        self.counts[bisect_left(SECONDS_BUCKETS, seconds)] += count
        self.total_seconds += seconds * count


class Status:
    """The counters and gauges of this process. The loop assigns the public attributes directly.

    Args:
        group: The consumer group.
        features: The feature names, whose missing counts start at 0.
        clock: Returns epoch seconds.
    """

    def __init__(
        self, group: str = "", features: Iterable[str] = (), clock: Callable[[], float] = time.time
    ) -> None:
        self.group = group
        self.clock = clock

        self.not_ready_reason: str | None = "starting"  # why /readyz fails; None when ready
        self.is_leader = False  # true for a file run too
        self.partition_count = 0  # input partitions assigned here
        self.lag = 0  # messages not yet read from those partitions
        self.open_incident_count = 0  # of the whole group
        self.critical_incident_count = 0  # of those
        self.delivery_stats: Mapping[str, DeliveryStats] = {}  # by destination
        self.model_id = ""  # as in the header of results
        self.rebalance_count = 0
        self.transport_error_count = 0  # broker and registry errors that were retried
        self.lost_offset_count = 0  # deleted by retention before they were read

        self.event_count = 0
        self.outlier_count = 0
        self.checkpoint_count = 0
        self.reject_counts: Counter[str] = Counter()
        self.filtered_counts: Counter[str] = Counter()
        self.missing_counts: Counter[str] = Counter(dict.fromkeys(features, 0))
        self.reseed_count = 0
        self.drift_counts: Counter[str] = Counter()
        self.batch_seconds = DurationHistogram()
        self.latency = DurationHistogram()
        self.entities = EntityCounts()
        self.history = History()
        self.entity_lookups = LookupQueue()  # the one attribute that the server writes to
        self.profile: ModelProfile | None = None
        self.snapshot: CommittedSnapshot | None = None  # the latest durable one
        self.last_batch_time: float | None = None  # when events were last scored, on `clock`
        self._heartbeat_time = time.monotonic()
        self._uncheckpointed_since: float | None = None
        self._peaks: dict[str, tuple[float, float]] = {}  # by signal: the score and its time

    def record_heartbeat(self) -> None:
        """Call on every iteration of the loop, also while idle, paused or waiting for a broker."""
        self._heartbeat_time = time.monotonic()

    def count_batch(
        self, event_count: int, outlier_count: int, seconds: float, latency: float | None = None
    ) -> None:
        """Count scored events.

        Args:
            event_count: The number of events in the batch.
            outlier_count: How many of them are outliers.
            seconds: The processing time, from decoding to sending.
            latency: The age of the batch's oldest message when the results were sent, by its Kafka
                timestamp.
        """
        self.event_count += event_count
        self.outlier_count += outlier_count
        self.batch_seconds.add_observation(seconds)
        if latency is not None:
            self.latency.add_observation(latency, event_count)
        if event_count:
            self.last_batch_time = self.clock()
        if event_count and self._uncheckpointed_since is None:
            self._uncheckpointed_since = time.monotonic()

    def count_reject(self, reason: str, count: int = 1) -> None:
        """Count rejects. `reason` becomes a metric label, so it must be a `Reason`."""
        self.reject_counts[reason] += count

    def count_filtered(self, reason: str, count: int) -> None:
        """Count filtered events. `reason` becomes a metric label: one of `FILTER_REASONS`."""
        self.filtered_counts[reason] += count

    def count_missing(self, counts: Mapping[str, int]) -> None:
        """Count missing values by feature name."""
        self.missing_counts.update(counts)

    def count_notice(self, notice: Notice) -> None:
        """Count a notice. Call it once, in the worker that raised the notice."""
        if notice.kind == "reseed":
            self.reseed_count += 1
        elif notice.kind == "drift" and notice.signal:
            self.drift_counts[notice.signal] += 1
            scores, now = notice.details.get("scores", {}), self.clock()
            self._peaks |= {signal: (score, now) for signal, score in scores.items() if score >= 1}
            self.history.add_drift_peak(now, notice.position, scores)

    def count_checkpoint(self) -> None:
        """Call when everything counted so far is durable, as a summary or in a snapshot."""
        self.checkpoint_count += 1
        self._uncheckpointed_since = None

    def record_alert(
        self, kind: str, message: str, event_id: str | None = None, time: float | None = None
    ) -> None:
        """List an alert on the page.

        Args:
            kind: "outlier", or the kind of a notice.
            message: The text, which must hold no event's values.
            event_id: The id of an outlier.
            time: The event time in epoch seconds. None is the present.
        """
        generations = self.history.generations
        clusters = sorted(set(map(int, _CLUSTER_MENTION.findall(message))))
        alert = TimelineAlert(
            time=self.clock() if time is None else time,
            kind=kind,
            message=message,
            id=event_id if len(event_id or "") <= _MAX_ALERT_ID_LENGTH else None,
            segments=tuple((j, generations[j]) for j in clusters if j < len(generations)),
        )
        self.history.add_alert(alert)

    def set_profile(self, profile: ModelProfile) -> None:
        """Call about once a second while the model changes, in followers too."""
        self.profile = profile
        self.history.add_model_sample(
            schema=profile.schema, scorer=profile.scorer, stats=profile.stats, time=self.clock()
        )

    def apply_recent_peaks(self, scores: Mapping[str, float]) -> dict[str, float]:
        """Return the drift `scores`, each raised to the score of a recent notice for its signal.

        A notice resets the baseline, so the score would otherwise fall before the next scrape.
        """
        min_time, peaks = self.clock() - PEAK_SECONDS, self._peaks.copy()
        recent = {signal: score for signal, (score, when) in peaks.items() if when >= min_time}
        return {signal: max(score, recent.get(signal, 0.0)) for signal, score in scores.items()}

    def get_heartbeat_age(self) -> float:
        """Return the seconds since the loop's last iteration."""
        return time.monotonic() - self._heartbeat_time

    def get_uncheckpointed_age(self) -> float:
        """Return the age in seconds of the oldest event outside a checkpoint, or 0 if none is."""
        since = self._uncheckpointed_since
        return 0.0 if since is None else time.monotonic() - since
