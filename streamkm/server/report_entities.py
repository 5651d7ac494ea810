"""Reads the flows and the example members of a report from a model's stored entities."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from streamkm.analysis.model_profile import ModelProfile
from streamkm.config import Config
from streamkm.entities.flows import list_flows
from streamkm.entities.partition import PartitionState
from streamkm.entities.queries import MAX_MEMBER_COUNT
from streamkm.entities.records import EntityStore
from streamkm.model.arrays import decode_msgpack
from streamkm.server.page_data import JsonObject, build_entity_data, build_flow_data
from streamkm.storage.checkpoint import Progress
from streamkm.storage.entities.group_store import open_group_entities
from streamkm.storage.file_entities import STATE_SECTION
from streamkm.storage.file_entity_store import FileEntityStore
from streamkm.storage.snapshot import Sections


def load_entity_resources(
    profile: ModelProfile,
    config: Config,
    model_path: Path | None,
    sections: Sections,
    *,
    include_members: bool,
) -> JsonObject:
    """Return the report's entity data by URL. Empty for an export, which has no entities.

    Args:
        profile: The model.
        config: The group's configuration.
        model_path: The model file, or None for the group's model.
        sections: The model's snapshot.
        include_members: Whether to add example members, which have ids.
    """
    if model_path and STATE_SECTION in sections:
        members = _collect_members(profile, FileEntityStore(model_path)) if include_members else {}
        return members | _sum_flows(profile, [sections[STATE_SECTION]])
    if model_path or Progress.from_sections(sections).entity_table is None:
        return {}
    with open_group_entities(config) as store:
        members = _collect_members(profile, store) if include_members else {}
        commits = map(store.fetch_commit, range(store.partition_count))
        return members | _sum_flows(profile, (commit.partition_state for commit in commits))


def _sum_flows(profile: ModelProfile, encoded_states: Iterable[bytes]) -> JsonObject:
    states = (decode_msgpack(data, PartitionState) for data in encoded_states if data)
    flows = (flow for state in states for flow in list_flows(state.flow_counts))
    return {"page/flows": build_flow_data(profile, flows)}


def _collect_members(profile: ModelProfile, store: EntityStore) -> JsonObject:
    """Read entities until every segment has `MAX_MEMBER_COUNT` examples, or none are left."""
    members: dict[int, list[JsonObject]] = defaultdict(list)
    incomplete = set(np.flatnonzero(profile.scorer.is_active).tolist())
    for records in store.iterate_records(None):
        if incomplete.isdisjoint(records.segments[:, 0].tolist()):
            continue
        for record in records.to_dicts():
            if (cluster := record["cluster"]) in incomplete:
                members[cluster].append(build_entity_data(profile.schema, record))
                if len(members[cluster]) == MAX_MEMBER_COUNT:
                    incomplete.remove(cluster)
        if not incomplete:
            break
    return {f"page/segments/{cluster}/members": each for cluster, each in members.items()}
