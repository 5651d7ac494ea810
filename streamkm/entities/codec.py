"""The stored form of an `EntityBlock`. The field names of the struct are the stored format."""

from compression import zstd

import msgspec
import numpy as np

from streamkm.entities.layout import Header, RecordList, StateLayout
from streamkm.entities.table import UNASSIGNED, EntityBlock
from streamkm.errors import SnapshotError
from streamkm.features.string_column import StringColumn, as_bytes
from streamkm.model.arrays import decode_msgpack, encode_msgpack

_COMPRESSION_LEVEL = 1
_MAX_ID_BYTES = np.iinfo(np.uint16).max  # of `IdIndex`
_MAX_INTEGER = 2.0**53


class _StoredBlock(msgspec.Struct):
    ids: bytes
    id_lengths: np.ndarray
    arena: np.ndarray
    # The first byte of every row of the state, then the second, and so on. Such planes compress
    # twice as fast as columns of floats.
    byte_planes: bytes = b""
    columns: np.ndarray | None = None  # the transposed state, in a block without `byte_planes`


def encode_block(block: EntityBlock) -> bytes:
    """Return the compressed form of a block from `EntityTable.export_block`."""
    ids = block.ids
    # Two narrow transpositions use the cache better than one of whole rows.
    value_bytes = np.ascontiguousarray(block.state.T)[:, :, None].view(np.uint8)
    stored = _StoredBlock(
        ids=ids.data[ids.offsets[0] : ids.offsets[-1]].tobytes(),
        id_lengths=ids.lengths.astype(np.int32),
        byte_planes=value_bytes.transpose(0, 2, 1).tobytes(),
        arena=block.arena,
    )
    return zstd.compress(encode_msgpack(stored), _COMPRESSION_LEVEL)


def decode_block(data: bytes, layout: StateLayout) -> EntityBlock:
    """Invert `encode_block`, and check everything that compiled code uses as an index.

    Raises:
        SnapshotError: `data` is corrupt, or was written for another `layout`.
    """
    try:
        stored = decode_msgpack(zstd.decompress(data), _StoredBlock)
    except zstd.ZstdError as error:
        raise SnapshotError(f"Corrupt entity block: {error}") from None
    lengths, columns, arena = stored.id_lengths, stored.columns, stored.arena
    _check(
        lengths.ndim == 1
        and lengths.dtype == np.int32
        and ((lengths > 0) & (lengths <= _MAX_ID_BYTES)).all()
        and lengths.sum() == len(stored.ids),
        "the id lengths do not match the ids",
    )
    expected_shape = layout.width, len(lengths)
    if columns is None:
        planes, plane_count = as_bytes(stored.byte_planes), layout.width * np.float64().itemsize
        _check(
            len(planes) == plane_count * len(lengths),
            f"the state has {len(planes)} bytes, expected the shape {expected_shape}",
        )
        planes = planes.reshape(layout.width, np.float64().itemsize, len(lengths))
        columns = np.stack([*planes.swapaxes(0, 1)], axis=2).view(np.float64)[:, :, 0]
    _check(
        columns.shape == expected_shape and arena.ndim == 1,
        f"the state has the shape {columns.shape}, expected {expected_shape}",
    )
    _check(columns.dtype == arena.dtype == np.float64, "the values are not float64")
    _check(
        np.isfinite(columns[: len(Header)]).all()
        and _are_integers(columns[Header.CLUSTER], UNASSIGNED)
        and _are_integers(columns[Header.GENERATION], -_MAX_INTEGER),
        "a time, cluster or generation is invalid",
    )
    value_count = 0.0
    for column in layout.columns[layout.columns["record_width"] > 0]:
        starts, counts = (
            columns[column["offset"] + field] for field in (RecordList.START, RecordList.LENGTH)
        )
        _check(_are_integers(starts, 0) and _are_integers(counts, 0), "a record list is invalid")
        sizes = counts * column["record_width"]
        _check((starts + sizes <= len(arena)).all(), "a record list ends outside the arena")
        value_count += sizes.sum()
    _check(value_count == len(arena), "the record lists do not fill the arena")
    offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
    return EntityBlock(StringColumn(as_bytes(stored.ids), offsets), columns.T.copy(), arena)


def _are_integers(values: np.ndarray, minimum: float) -> bool:
    return bool(((values >= minimum) & (values < _MAX_INTEGER) & (values % 1 == 0)).all())


def _check(is_valid: object, problem: str) -> None:
    if not is_valid:
        raise SnapshotError(f"Corrupt entity block: {problem}.")
