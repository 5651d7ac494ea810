"""The content of a snapshot: the model, its schema and its position in the input."""

import copy
import logging
import uuid
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from streamkm.alerting.incidents import IncidentTracker, NoticeContext, TimedNotice
from streamkm.alerting.records import Decision
from streamkm.config import Config
from streamkm.config.model_settings import ModelSettings, make_default_names
from streamkm.errors import ConfigError
from streamkm.features.schema import Schema
from streamkm.model.model import Model
from streamkm.model.notice import Notice
from streamkm.model.provisional import accept_rows, reject_rows
from streamkm.storage import segment_names, timeline
from streamkm.storage.entities.table_info import EntityTableInfo
from streamkm.storage.segment_names import SegmentNames
from streamkm.storage.snapshot import FEATURES_SECTION, Sections, decode_section

log = logging.getLogger(__name__)

PROGRESS_SECTION = "progress"


class PendingNotice(msgspec.Struct, frozen=True):
    """An undelivered notice. A redelivery has the same `id`."""

    id: str
    time: float
    notice: Notice

    @property
    def model_id(self) -> str:
        """The model that raised the notice. It can have been replaced since."""
        return self.id.rpartition("/")[0]


class Progress(msgspec.Struct):
    """The state that belongs to one run of a model: offsets, pending notices and incidents."""

    model_id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:12])
    source: str | None = None  # the identity of the input; None until there are offsets
    offsets: dict[int, int] = {}  # the next offset to count, by partition or `get_count_key`
    topic_id: str | None = None  # detects a recreated topic; None if unknown
    leader_epochs: dict[int, int] = {}  # of the offsets, by partition; they detect a truncated log
    outputs: dict[str, int] = {}  # format 1: the size of each output file of a file run
    is_seeded: bool = msgspec.field(default=False, name="seeded")
    # Set by `streamkm model freeze`, independently of the model.frozen setting.
    is_frozen: bool = msgspec.field(default=False, name="frozen")
    notice_count: int = msgspec.field(default=0, name="letters")
    outbox: list[PendingNotice] = []
    incidents: IncidentTracker = msgspec.field(default_factory=IncidentTracker)
    entity_table: EntityTableInfo | None = None  # of a group whose features have aggregates
    entity_table_number: int = 0  # of the group's last table, even if that has been discarded

    def __post_init__(self) -> None:
        self.incidents.attach_to_model(self.model_id)

    @classmethod
    def from_sections(cls, sections: Sections) -> Progress:
        """Decode the progress section. A library model or an export has none, and gets a new id."""
        if PROGRESS_SECTION not in sections:
            return cls()
        return decode_section(PROGRESS_SECTION, sections[PROGRESS_SECTION], cls)

    def to_sections(self) -> Sections:
        """Encode the progress section."""
        return {PROGRESS_SECTION: msgspec.msgpack.encode(self)}

    def enqueue_notice(self, notice: Notice, time: float) -> None:
        """Append `notice` to the outbox, with a new id and `time` in epoch seconds."""
        self.notice_count += 1
        notice_id = f"{self.model_id}/{self.notice_count}"
        self.outbox.append(PendingNotice(id=notice_id, time=time, notice=notice))

    def build_final_notices(self, now: float) -> list[PendingNotice]:
        """Return a replaced model's unsent incident notices, and one to close each incident."""
        final = copy.deepcopy(self)
        context = NoticeContext(position=final.incidents.event_count, wall_time=now)
        for notice, time in final.incidents.close_all("model_replaced", context):
            final.enqueue_notice(notice, time)
        return [pending for pending in final.outbox if pending.notice.kind == "incident"]


@dataclass
class ModelCheckpoint:
    """A decoded snapshot, from which a worker resumes."""

    model: Model
    schema: Schema
    progress: Progress = field(default_factory=Progress)
    segment_names: SegmentNames = ()

    @classmethod
    def from_sections(cls, sections: Sections) -> ModelCheckpoint:
        """Decode `sections`, or raise SnapshotError if one is corrupt."""
        model, progress = Model.from_sections(sections), Progress.from_sections(sections)
        if PROGRESS_SECTION not in sections:
            progress.is_frozen = model.settings.frozen
        stored = sections.get(FEATURES_SECTION)
        schema = Schema.from_bytes(stored) if stored else Schema.from_names(model.settings.names)
        names = segment_names.decode_names(sections.get(segment_names.SECTION))
        return cls(model=model, schema=schema, progress=progress, segment_names=names)

    def to_sections(self, *, include_sample: bool = True) -> Sections:
        """Encode the checkpoint, with the model's sample if `include_sample` is True."""
        self.progress.is_seeded = self.model.is_seeded
        return {
            **self.model.to_sections(include_sample=include_sample),
            **self.progress.to_sections(),
            FEATURES_SECTION: self.schema.to_bytes(),
            segment_names.SECTION: segment_names.encode_names(self.segment_names),
        }

    def enqueue_notices(self, notices: list[Notice], time: float) -> None:
        """Append `notices` to the outbox, each with a new id and `time` in epoch seconds."""
        self.segment_names = segment_names.follow_renumbering(self.segment_names, notices)
        for notice in notices:
            self.progress.enqueue_notice(notice, time)

    def enqueue_timed_notices(self, notices: list[TimedNotice]) -> None:
        """Append `notices` to the outbox, each with its own time."""
        for notice, time in notices:
            self.enqueue_notices([notice], time)

    def decide_incident(self, key: str, decision: Decision, *, now: float) -> None:
        """Accept an incident as normal, or reject it as a fault. Notices go to the outbox.

        Args:
            key: The incident's key, or its number.
            decision: "accepted" closes and learns it. "rejected" prevents it from being learned.
            now: The wall time in epoch seconds, which is used if no event has had a time.

        Raises:
            InputError: `list_incidents` has no such incident.
        """
        context = NoticeContext(self.model.event_count, now)
        incident, notices = self.progress.incidents.apply_decision(key, decision, context)
        self.enqueue_timed_notices(notices)
        if incident.example_rows and self.model.is_seeded:
            apply_to_model = accept_rows if decision == "accepted" else reject_rows
            self.enqueue_notices(apply_to_model(self.model, np.array(incident.example_rows)), now)

    def apply_config(
        self, config: Config, schema: Schema, recovery_hint: str, *, has_event_time: bool
    ) -> list[Notice]:
        """Apply the settings that differ from the stored model's, and return the notices.

        Args:
            config: The worker's configuration.
            schema: Its features, which must have passed `check_features`.
            recovery_hint: How to start over with a new model, for the error message.
            has_event_time: Whether events have a timestamp.

        Raises:
            ConfigError: The stored model cannot take one of the settings.
        """
        old = self.model.settings
        new = build_model_settings(config, schema, has_event_time=has_event_time, stored=old)
        new = replace(new, frozen=new.frozen or self.progress.is_frozen)
        self.schema = schema
        if new == old:
            return []
        try:
            notices = self.model.apply_settings(new)
        except ConfigError as error:
            raise ConfigError(f"{error} For that, {recovery_hint}.") from None
        changes = [
            f"{name} to {value}"
            for name, value in asdict(new).items()
            if value != getattr(old, name)
            and name not in ("names", "weights", "groups", "vacant_clusters")
        ]
        if changes:
            log.info("The configuration changes the stored model's %s.", ", ".join(changes))
        return notices


def extract_portable_sections(sections: Sections, *, include_sample: bool) -> Sections:
    """Return the sections that hold no offsets or ids, with the sample if `include_sample`."""
    portable_names = {
        "model",
        FEATURES_SECTION,
        segment_names.SECTION,
        timeline.SECTION,
        "sample" * include_sample,
    }
    return {name: section for name, section in sections.items() if name in portable_names}


def build_model_settings(
    config: Config, schema: Schema, *, has_event_time: bool, stored: ModelSettings | None = None
) -> ModelSettings:
    """Return the model settings that a configuration specifies.

    Args:
        config: The worker's configuration.
        schema: Its features.
        has_event_time: Whether events have a timestamp.
        stored: The stored model's settings, which apply where `config` omits one.

    Raises:
        ConfigError: model.half_life is a duration, and `has_event_time` is False.
    """
    model, threshold = config.model, config.outliers.threshold
    half_life, is_duration = model.resolve_half_life(has_timestamps=has_event_time)
    if is_duration and not has_event_time:
        raise ConfigError(
            f"model.half_life is {model.half_life}, but these events carry no time. "
            "Set time_field, or give the half-life as a number of events."
        )
    configured: dict[str, Any] = {
        name: value
        for name in ("scale", "metric", "empty", "seed")
        if (value := getattr(model, name)) is not None
    }
    if model.k == "auto":
        configured["is_k_auto"] = True
    elif model.k is not None:
        configured |= {"k": model.k, "is_k_auto": False, "vacant_clusters": ()}
    if model.pca is not None:
        configured["pca"] = model.pca or None
    if threshold is not None:
        configured["threshold"] = None if threshold == "auto" else threshold
    configured |= {"half_life": half_life, "timed": is_duration, "frozen": model.frozen}
    configured |= {"names": schema.names, "weights": schema.weights, "groups": schema.groups}
    return ModelSettings(**(asdict(stored) if stored else {}) | configured)


def check_features(checkpoint: ModelCheckpoint, schema: Schema, recovery_hint: str) -> None:
    """Raise ConfigError, with `recovery_hint`, if the model's features conflict with `schema`."""
    stored = checkpoint.schema
    if stored.names == make_default_names(len(schema.names)):
        return  # a library model with unnamed columns is matched by position
    if conflict := schema.find_conflict(stored):
        raise ConfigError(
            f"The stored model does not fit this configuration: {conflict}. "
            f"Restore the old features, or {recovery_hint}."
        )
