"""What the live page shows of a worker's `Status`, completed from the group's history topic."""

import dataclasses
import logging
from concurrent.futures import Executor, Future
from typing import NamedTuple

from streamkm.analysis.model_profile import ModelProfile
from streamkm.config import Config
from streamkm.errors import StreamKMError
from streamkm.server.history import merge_timelines
from streamkm.server.page_data import JsonObject, build_page_data
from streamkm.server.status import Status
from streamkm.storage import timeline
from streamkm.storage.checkpoint import Progress
from streamkm.storage.timeline import Timeline
from streamkm.timing import Clock, IntervalTimer
lazy from streamkm.storage.history import HistoryEntry, HistoryIndex
lazy from streamkm.storage.model_lookup import load_sections

log = logging.getLogger(__name__)

_RELOAD_INTERVAL = 20.0  # seconds; a load opens new connections and decodes the sample


class _StoredState(NamedTuple):
    entry: HistoryEntry
    model_id: str
    profile: ModelProfile
    timeline: Timeline


class PageState:
    """The model and the history of the page. Its methods are called by one thread.

    A follower's snapshots have no sample and no timeline. While its page is open, it loads both in
    the background, so that every worker of a group shows the same page.

    Args:
        config: The worker's configuration.
        status: Its state.
        executor: Runs the loads, which block during a broker outage.
        is_file_run: Whether there is no group.
    """

    def __init__(
        self, config: Config, status: Status, executor: Executor, *, is_file_run: bool
    ) -> None:
        self._config, self._status, self._executor = config, status, executor
        self._is_file_run = is_file_run
        self._stored: _StoredState | None = None
        self._load: Future[None] | None = None
        self._reload_timer = IntervalTimer(_RELOAD_INTERVAL, Clock())

    def build_page_data(self) -> JsonObject:
        """Return the data that the live page polls."""
        status, snapshot = self._status, self._status.snapshot
        incidents = snapshot.progress.incidents.list_incidents() if snapshot else []
        problem, stall_seconds = status.not_ready_reason, status.get_heartbeat_age()
        if stall_seconds > self._config.http.stall_after:
            problem = f"The main loop has stalled for {stall_seconds:.0f} s."
        kafka = self._config.kafka
        return build_page_data(self.get_profile(), self.get_timeline(), incidents) | {
            "source": "A file run" if self._is_file_run else f"{kafka.topic} → {kafka.group}",
            "model_id": status.model_id,
            "can_edit": not self._is_file_run,
            "problem": problem,
            "last_event_time": status.history.get_last_event_time() or status.last_batch_time,
        }

    def get_profile(self) -> ModelProfile | None:
        """Return the current model, with the leader's sample if this worker has none."""
        profile, stored = self._status.profile, self._get_stored_state()
        if not (profile and stored and stored.profile.schema.names == profile.schema.names):
            return profile
        rows, weights = stored.profile.sample_rows, stored.profile.sample_weights
        return dataclasses.replace(profile, sample_rows=rows, sample_weights=weights)

    def get_timeline(self) -> Timeline:
        """Return this worker's timeline, preceded by the leader's if it is a follower."""
        own, stored = self._status.history.get_timeline(), self._get_stored_state()
        return merge_timelines(stored.timeline, own) if stored else own

    def _get_stored_state(self) -> _StoredState | None:
        """Return the latest load for the current model, and start another one if it is due."""
        status, snapshot, stored = self._status, self._status.snapshot, self._stored
        if self._is_file_run or status.is_leader or snapshot is None:
            return None
        entry = HistoryIndex.from_sections(snapshot.sections).latest
        is_loading = self._load is not None and not self._load.done()
        is_outdated = stored is None or stored.entry != entry
        if entry and is_outdated and not is_loading and self._reload_timer.is_due():
            self._load = self._executor.submit(self._load_state, entry)
        return stored if stored and stored.model_id == snapshot.progress.model_id else None

    def _load_state(self, entry: HistoryEntry) -> None:
        try:
            sections = load_sections(self._config, None)
            self._stored = _StoredState(
                entry=entry,
                model_id=Progress.from_sections(sections).model_id,
                profile=ModelProfile.from_sections(sections),
                timeline=Timeline.from_bytes(sections.get(timeline.SECTION)),
            )
        except StreamKMError as error:  # the page already shows why the worker is not ready
            log.debug("The page lacks the group's sample. %s", error)
