"""The snapshot section with the incident notices that each destination has not acknowledged."""

from compression import zstd

import msgspec

from streamkm.alerting.delivery.queue import QueuedNotice
from streamkm.errors import SnapshotError
from streamkm.storage.snapshot import Sections, decode_section

SECTION = "delivery_queues"

type QueuesByDestination = dict[str, list[QueuedNotice]]


def encode_queues(queues: QueuesByDestination) -> Sections:
    """Return the section for `queues`. It is compressed, because notices resemble each other."""
    return {SECTION: zstd.compress(msgspec.msgpack.encode(queues))}


def decode_queues(sections: Sections) -> QueuesByDestination:
    """Return the queues in `sections`, if any, or raise SnapshotError if they are corrupt."""
    if SECTION not in sections:
        return {}
    try:
        data = zstd.decompress(sections[SECTION])
    except zstd.ZstdError as error:
        raise SnapshotError(f"Corrupt snapshot section {SECTION!r}: {error}") from None
    return decode_section(SECTION, data, dict[str, list[QueuedNotice]])


def select_section(sections: Sections) -> Sections:
    """Return only the queues' section of `sections`, if there is one."""
    return {SECTION: sections[SECTION]} if SECTION in sections else {}
