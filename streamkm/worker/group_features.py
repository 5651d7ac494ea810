"""Keeps all the workers of a group on one set of features, through a rolling restart.

A worker that starts with other features than the group's model has converts the model, as
`streamkm model` edits it. Each running worker then fails its check of the next snapshot, discards
its uncommitted work as in a crash, and rejoins with the features of that snapshot.
"""

import logging
from contextlib import closing

from streamkm.config import Config
from streamkm.errors import TransportError
from streamkm.features.changes import FeatureChange
from streamkm.features.schema import Schema
from streamkm.kafka.base import Producer, Transport
from streamkm.model.migration import check_compatible
from streamkm.storage import edits, topics
from streamkm.storage.checkpoint import ModelCheckpoint, build_model_settings
from streamkm.storage.feature_change import convert_sections, find_stored_change
from streamkm.storage.kafka_store import KafkaSnapshotStore
from streamkm.storage.snapshot import Sections
from streamkm.timing import Clock

log = logging.getLogger(__name__)


class GroupFeatures:
    """Decides which features a worker process uses.

    Args:
        config: The worker's configuration.
        schema: Its features.

    Attributes:
        schema: The features to use.
    """

    def __init__(self, config: Config, schema: Schema) -> None:
        self.schema, self._config = schema, config
        self._should_publish = bool(config.features)
        self._clients: tuple[Transport, Producer] | None = None

    def publish_features(self, transport: Transport, producer: Producer) -> None:
        """Convert the group's model to the configured features, on the first successful call.

        Args:
            transport: The cluster, in which the group's topics exist.
            producer: Writes the snapshot. Both must stay open for `adopt_features`.

        Raises:
            ConfigError: The model cannot be carried over. It is unchanged.
            TransportError: The cluster failed, and the call can be repeated.
        """
        self._clients = transport, producer
        if not self._should_publish:
            return
        with closing(self._open_store()) as store:
            if self._find_change(store):
                self._build_snapshot(store)  # raises, and loads compiled code, before the pause
                edits.run_steps(
                    edits.rewrite_snapshot(store, lambda: self._build_snapshot(store), Clock())
                )
                log.info("Carried the group's model over to the configured features.")
        self._should_publish = False

    def adopt_features(self) -> bool:
        """After a ConfigError, take the features of the group's model. Return whether to rejoin."""
        try:
            with closing(self._open_store()) as store:
                change = self._find_change(store)
        except TransportError:
            return True  # the worker rejoins, fails the same check, and calls this again
        if change is None or change.find_obstacle():
            return False
        self.schema = change.old
        log.warning(
            "Another worker has changed the group's features to %s. This one rejoins with them. "
            "Update its configuration, or its next start restores the earlier features.",
            ", ".join(feature.name for feature in self.schema.features),
        )
        return True

    def _open_store(self) -> KafkaSnapshotStore:
        assert self._clients, "publish_features is called first"
        return KafkaSnapshotStore(self._config, *self._clients, Clock())

    def _find_change(self, store: KafkaSnapshotStore) -> FeatureChange | None:
        """Return the change from the group's features, unless it has no state from this input."""
        store.poll()
        if (snapshot := store.latest_snapshot) is None:
            return None
        progress = snapshot.progress
        is_same_input = progress.source in (None, topics.get_input_identity(self._config))
        if is_same_input and (progress.is_seeded or progress.entity_table):
            return find_stored_change(snapshot.sections, self.schema)
        return None

    def _build_snapshot(self, store: KafkaSnapshotStore) -> tuple[Sections, int]:
        sections = convert_sections(store.load_sections(), self.schema, store.recovery_hint)
        model = ModelCheckpoint.from_sections(sections).model
        if model.is_seeded:  # a worker that would be refused must not change the features
            check_compatible(
                model.settings,
                build_model_settings(
                    self._config, self.schema, has_event_time=True, stored=model.settings
                ),
            )
        return sections, model.event_count
