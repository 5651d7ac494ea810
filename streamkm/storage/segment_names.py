"""User-assigned segment names. A name belongs to one generation of one cluster."""

import msgspec
import numpy as np

from streamkm.errors import InputError
from streamkm.model.notice import Notice
from streamkm.storage.snapshot import decode_section
lazy from streamkm.model.scorer import Scorer
lazy from streamkm.model.stats import ModelStats

SECTION = "names"
MAX_LENGTH = 80
_MIN_MOVE_DISTANCE = 1e-6  # rounding error must not move a segment of identical events


class SegmentName(msgspec.Struct, frozen=True):
    """The name of one generation of a cluster."""

    cluster: int
    generation: int
    name: str
    # The center when the segment was named, in the units of the model's rows. A feature that was
    # added later is NaN.
    center: tuple[float, ...] = msgspec.field(name="centre")
    # Whether a notice has reported a move away from `center`.
    has_moved: bool = msgspec.field(default=False, name="slid")


SegmentNames = tuple[SegmentName, ...]


def encode_names(names: SegmentNames) -> bytes:
    """Return the snapshot section for `names`."""
    return msgspec.msgpack.encode(names)


def decode_names(section: bytes | None) -> SegmentNames:
    """Invert `encode_names`. An absent `section` has no names."""
    return decode_section(SECTION, section, SegmentNames) if section else ()


def get_current_names(names: SegmentNames, scorer: Scorer) -> dict[int, str]:
    """Return the name by cluster, for the clusters that still have the named generation."""
    return {entry.cluster: entry.name for entry in names if _is_current(entry, scorer)}


def assign_name(names: SegmentNames, scorer: Scorer, cluster: int, name: str) -> SegmentNames:
    """Return `names` with `name` for the current generation of `cluster`; empty to remove it.

    Raises:
        InputError: `cluster` is not active in `scorer`, or `name` is too long or not printable.
    """
    if not (0 <= cluster < len(scorer.is_active) and scorer.is_active[cluster]):
        raise InputError(f"There is no cluster {cluster}. `streamkm inspect` lists the clusters.")
    name = name.strip()
    if len(name) > MAX_LENGTH or not name.isprintable():
        raise InputError(f"A name is one line of at most {MAX_LENGTH} printable characters.")
    others = tuple(entry for entry in names if entry.cluster != cluster)
    if not name:
        return others
    center = tuple(scorer.centers[cluster].tolist())
    return (*others, SegmentName(cluster, int(scorer.generations[cluster]), name, center))


def follow_renumbering(names: SegmentNames, notices: list[Notice]) -> SegmentNames:
    """Return `names` under the new numbers of the segments that `notices` report as renumbered."""
    for notice in notices:
        if notice.kind != "reseed" or "previous_cluster" not in notice.details:
            continue
        previous = notice.details["previous_cluster"], notice.details["previous_generation"]
        current = {"cluster": notice.clusters[0], "generation": notice.details["generation"]}
        names = tuple(
            msgspec.structs.replace(entry, **current)
            if (entry.cluster, entry.generation) == previous
            else entry
            for entry in names
        )
    return names


def check_names(
    names: SegmentNames, scorer: Scorer, stats: ModelStats
) -> tuple[SegmentNames, list[Notice]]:
    """Remove the names of ended generations, and report named segments that have moved.

    Args:
        names: The stored names.
        scorer: The model's current centers.
        stats: The model's radii and event count.

    Returns:
        The names to store, which record the reported moves so that each gives one notice, and
        notices of kind "name" with the signal "lapsed" or "slid".
    """
    current_names, notices = [], []
    for entry in names:
        if not _is_current(entry, scorer):
            detail = "has lapsed: the cluster was reseeded or removed."
            notices.append(_build_notice(entry, stats, "lapsed", detail))
            continue
        distances = scorer.compute_distances(np.array([entry.center]))[0]
        distance, radius = float(distances[entry.cluster]), float(stats.radii[entry.cluster])
        # With many features a radius can exceed the gap between centers, so a neighbor that is
        # nearer to the named position counts as a move too.
        is_far = (
            distance > max(radius, _MIN_MOVE_DISTANCE)
            or distance > distances[scorer.is_active].min()
        )
        if is_far and not entry.has_moved:
            detail = "may no longer fit: the center has moved far since it was named."
            notices.append(
                _build_notice(entry, stats, "slid", detail, distance=distance, radius=radius)
            )
        has_moved = bool(is_far or (entry.has_moved and distance > radius / 2))
        current_names.append(msgspec.structs.replace(entry, has_moved=has_moved))
    return tuple(current_names), notices


def _is_current(entry: SegmentName, scorer: Scorer) -> bool:
    return bool(
        entry.cluster < len(scorer.is_active)
        and scorer.is_active[entry.cluster]
        and scorer.generations[entry.cluster] == entry.generation
    )


def _build_notice(
    entry: SegmentName, stats: ModelStats, signal: str, detail: str, **details: float
) -> Notice:
    return Notice(
        kind="name",
        signal=signal,
        position=stats.events,
        message=f'The name "{entry.name}" of cluster {entry.cluster} {detail}',
        clusters=(entry.cluster,),
        details={"name": entry.name, "generation": entry.generation, **details},
    )
