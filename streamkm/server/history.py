"""The metric samples, segment trends and alerts that the page shows, in bounded memory."""

from collections import deque
from math import frexp

import numpy as np
from numpy.typing import NDArray

from streamkm.server.trends import add_segment_sample, merge_trends
from streamkm.storage.snapshot import Sections
from streamkm.storage.timeline import (
    JOURNAL_SECTION,
    SECTION,
    Journal,
    MetricSample,
    SegmentTrends,
    Timeline,
    TimelineAlert,
)
lazy from streamkm.features.schema import Schema
lazy from streamkm.model.scorer import Scorer
lazy from streamkm.model.stats import ModelStats

MAX_SAMPLES = 600
MAX_HISTORY_SECONDS = 24 * 3600.0
MAX_NOTICES, MAX_OUTLIERS = 25, 10  # every snapshot holds them
_MAX_INTERVALS = 500  # Downsampling must leave fewer than MAX_SAMPLES samples.
_RECENT_TIME_COUNT = 15  # The median of this many event times ignores a few wrong ones.


class History:
    """The last day of samples, downsampled as it grows, the segment trends and the latest alerts.

    One thread adds entries, and any thread may call the getters.

    Args:
        restored: A timeline to continue from.

    Attributes:
        generations: Of each cluster, as of the latest model sample.
    """

    def __init__(self, restored: Timeline | None = None) -> None:
        self._model_id: str | None = None
        self._clear_entries()
        if restored:
            self._merge_timeline(restored)
            self._merge_alerts(restored.alerts)

    def _clear_entries(self) -> None:
        self.generations: list[int] = []
        self._samples: tuple[MetricSample, ...] = ()
        self._trends = SegmentTrends()
        # The queues are separate, so that a burst of outliers cannot evict the notice about it.
        self._outliers: deque[TimelineAlert] = deque(maxlen=MAX_OUTLIERS)
        self._notices: deque[TimelineAlert] = deque(maxlen=MAX_NOTICES)
        self._recent_times = np.empty(0)
        self._stored_event_time: float | None = None

    def merge_sections(self, sections: Sections, model_id: str) -> None:
        """Combine the history in a snapshot with this worker's, unless that is of another model.

        Args:
            sections: The snapshot that a follower has read, or that a new leader resumes from.
            model_id: Its model's id.
        """
        if self._model_id not in (None, model_id):
            self._clear_entries()
        self._model_id = model_id
        timeline = Timeline.from_bytes(sections.get(SECTION))
        self._merge_timeline(timeline)
        if JOURNAL_SECTION in sections:
            journal = Journal.from_bytes(sections[JOURNAL_SECTION])
            self._merge_alerts(journal.alerts)
            self._stored_event_time, own_times = journal.event_time, self._list_recent_times()
            if own_times and journal.event_time and journal.event_time > own_times[-1]:
                self._recent_times = np.empty(0)  # the leader's partitions have later events
        elif timeline.alerts:
            self._merge_alerts(timeline.alerts)

    def to_sections(self, *, include_timeline: bool, include_ids: bool = True) -> Sections:
        """Return the journal section, and the larger timeline section if `include_timeline`.

        Args:
            include_timeline: Whether to add the samples and the trends.
            include_ids: False for a model with entities. Any worker can delete an entity without
                the leader's knowledge, and the journal would then keep its id.
        """
        timeline = self.get_timeline()
        alerts = timeline.alerts if include_ids else timeline.remove_ids().alerts
        sections = {JOURNAL_SECTION: Journal(alerts, self.get_last_event_time()).to_bytes()}
        return sections | {SECTION: timeline.to_bytes()} if include_timeline else sections

    def record_event_times(self, times: NDArray[np.float64] | None) -> None:
        """Record the epoch seconds (n,) of the latest batch, or None if its events have no time."""
        if times is not None and len(times):
            self._recent_times = times[-_RECENT_TIME_COUNT:]

    def add_model_sample(
        self, *, schema: Schema, scorer: Scorer, stats: ModelStats, time: float
    ) -> None:
        """Add a metric sample and a segment sample of the model, at the wall time `time`."""
        event_time, self.generations = self.get_event_time(), scorer.generations.tolist()
        self.add_sample(MetricSample.from_stats(stats, time, event_time))
        self._trends = add_segment_sample(
            self._trends, schema=schema, scorer=scorer, stats=stats, event_time=event_time
        )

    def add_sample(self, sample: MetricSample) -> None:
        """Append `sample`. Drop expired samples, and later ones if the clock was set back."""
        samples, min_time = self._samples, sample.time - MAX_HISTORY_SECONDS
        if samples and not min_time <= samples[0].time <= samples[-1].time <= sample.time:
            samples = tuple(s for s in samples if min_time <= s.time <= sample.time)
        if len(samples) >= MAX_SAMPLES:
            samples = _downsample_by_max_drift(samples)
        self._samples = (*samples, sample)

    def add_drift_peak(self, time: float, event_count: int, drift: dict[str, float]) -> None:
        """Record the scores that raised a drift notice, which reset before the next sample.

        Args:
            time: When the notice was raised, in epoch seconds.
            event_count: The notice's position in the stream.
            drift: The scores by signal.
        """
        if drift and self._samples:
            nearest = min(reversed(self._samples), key=lambda s: abs(s.event_count - event_count))
            self.add_sample(
                MetricSample(
                    time=time,
                    event_count=event_count,
                    inertia=nearest.inertia,
                    drift=drift,
                    event_time=nearest.event_time,
                )
            )

    def add_alert(self, alert: TimelineAlert) -> None:
        """Append `alert`, evicting the oldest one in its queue if that is full."""
        queue = self._outliers if alert.kind == "outlier" else self._notices
        if alert not in queue:  # a notice can be delivered twice
            queue.append(alert)

    def get_timeline(self) -> Timeline:
        """Return the samples, alerts and trends, oldest first."""
        alerts = sorted([*self._notices.copy(), *self._outliers.copy()], key=lambda a: a.time)
        return Timeline(samples=self._samples, alerts=tuple(alerts), trends=self._trends)

    def get_event_time(self) -> float | None:
        """Return the time of this worker's latest events, else the leader's, else None."""
        if times := self._list_recent_times():
            return times[len(times) // 2]
        return self._stored_event_time

    def get_last_event_time(self) -> float | None:
        """Like `get_event_time`, but return the latest of those times instead of their median."""
        return max(self._list_recent_times(), default=self._stored_event_time)

    def _list_recent_times(self) -> list[float]:
        times = self._recent_times
        return sorted(times[np.isfinite(times)].tolist())

    def _merge_timeline(self, stored: Timeline) -> None:
        if stored.samples or stored.trends.samples:
            merged = merge_timelines(stored, self.get_timeline())
            self._samples, self._trends = merged.samples, merged.trends

    def _merge_alerts(self, stored: tuple[TimelineAlert, ...]) -> None:
        """Replace the notices, since any others are still in the outbox. Add the outliers."""
        self._notices = deque((alert for alert in stored if alert.kind != "outlier"), MAX_NOTICES)
        own_without_ids = {alert.remove_id() for alert in self._outliers}
        others = (a for a in stored if a.kind == "outlier" and a not in own_without_ids)
        outliers = dict.fromkeys([*others, *self._outliers])
        self._outliers = deque(sorted(outliers, key=lambda alert: alert.time), MAX_OUTLIERS)


def merge_timelines(stored: Timeline, own: Timeline) -> Timeline:
    """Return the samples and trends of `stored` and the later ones of `own`, with its alerts."""
    samples = own.samples
    if stored.samples:
        samples = (*stored.samples, *(s for s in samples if s.time > stored.samples[-1].time))
    if len(samples) > MAX_SAMPLES:
        samples = _downsample_by_max_drift(samples)
    return Timeline(samples, own.alerts, merge_trends(stored.trends, own.trends))


def _downsample_by_max_drift(samples: tuple[MetricSample, ...]) -> tuple[MetricSample, ...]:
    """Keep the sample with the highest drift score in each of 250 to 500 equal intervals."""
    # Intervals whose length is a power of two are nested, so repeated downsampling leaves no gaps.
    interval = 2.0 ** frexp((samples[-1].time - samples[0].time) / _MAX_INTERVALS)[1]
    by_drift = sorted(samples, key=lambda sample: max(sample.drift.values(), default=0.0))
    by_interval = {sample.time // interval: sample for sample in by_drift}
    return tuple(by_interval[index] for index in sorted(by_interval))
