"""Identifies content: exactly by a hash of all its bytes, approximately by a MinHash sketch."""

from collections.abc import Collection, Iterable, Iterator

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128, xxh32_intdigest

from streamkm.features.batch import Batch
from streamkm.formats.byte_search import find_bytes
from streamkm.storage.line_sample import (
    MULTIPLIER,
    LineSample,
    LineSampler,
    has_boundary_overlap,
    is_reordered_copy,
)

LINE_ENDS = b"\r\n"

_SKETCH_SIZE = 128  # shingles; estimates an overlap to about 5%
# A shingle spans several lines, so that unrelated files of few distinct rows share none.
_SHINGLE_LINES, _MIN_SHINGLE_BYTES = 3, 64
_MIN_COMMON_SHINGLES, _MIN_OVERLAP = 4, 0.5
_HEAD_BYTES = 1024  # after the first line, which may be a header that many inputs share
_MAX_HEAD_BYTES = 1 << 16
_FIRST_EVENT_COUNT = 32  # unrelated inputs do not start with this many equal, varied events


class Prefix(msgspec.Struct, frozen=True):
    """The first `size` bytes of some content, identified by their XXH3-128 digest."""

    size: int
    digest: bytes


class Content(msgspec.Struct, frozen=True):
    """The decompressed bytes of an input."""

    whole: Prefix
    head: Prefix  # enough to tell early that a pipe may repeat this content
    is_terminated: bool  # the last byte ends a line
    sketch: bytes  # sorted little-endian uint64: a shingle's rank, then its hash
    lines: LineSample = LineSample()  # empty for a binary format

    def remove_samples(self) -> Content:
        """Return a copy that has only the exact hashes."""
        return Content(self.whole, self.head, self.is_terminated, sketch=b"")


class PrefixHasher:
    """An incremental hash of a byte stream. `get_prefix` takes constant time."""

    def __init__(self, chunks: Iterable[bytes] = ()) -> None:
        self.size, self._hash = 0, xxh3_128()
        for chunk in chunks:
            self.update(chunk)

    def update(self, data: bytes | memoryview) -> None:
        """Append `data` to the stream."""
        self._hash.update(data)
        self.size += len(data)

    def get_prefix(self) -> Prefix:
        """Return the identity of all bytes so far."""
        return Prefix(self.size, self._hash.digest())


class ContentScanner:
    """Computes a stream's `Content` in one pass, and finds which known prefixes it starts with.

    Attributes:
        matches: The known prefixes that the stream has been found to start with.
        next_bytes: The byte that follows each known prefix's size, where the stream has one.
    """

    def __init__(self, known: Collection[Prefix], samples: Iterable[LineSample] = ()) -> None:
        """`known` and `samples` describe the earlier inputs."""
        self._line_sampler = LineSampler(samples)
        self.matches: set[Prefix] = set()
        self.next_bytes: dict[int, int] = {}
        self._known = set(known)
        self._pending_sizes = sorted({prefix.size for prefix in known}, reverse=True)
        self._hasher, self._head, self._is_terminated = PrefixHasher(), b"", True
        self._sketch = np.empty(0, "<u8")

    @property
    def size(self) -> int:
        """The number of bytes scanned."""
        return self._hasher.size

    def update(self, chunk: bytes) -> None:
        """Append `chunk` to the stream."""
        if not chunk:
            return
        rest, hasher, sizes = memoryview(chunk), self._hasher, self._pending_sizes
        while sizes and (length := sizes[-1] - hasher.size) <= len(rest):
            hasher.update(rest[:length])
            rest = rest[length:]
            self.matches |= {hasher.get_prefix()} & self._known
            if not rest:
                break  # this size stays pending until its next byte arrives
            self.next_bytes[sizes.pop()] = rest[0]
        hasher.update(rest)
        self._head += chunk[: _MAX_HEAD_BYTES - len(self._head)]
        self._is_terminated = chunk[-1] in LINE_ENDS
        if b"\0" not in self._head:  # columnar files can share a whole column, such as the ids
            self._line_sampler.update(chunk)
        shingles = np.fromiter(self._sample_shingles(chunk), "<u8")
        self._sketch = np.sort(np.concatenate([self._sketch, shingles]))[:_SKETCH_SIZE]

    def get_content(self) -> Content:
        """Return the identity of all bytes so far, in constant time."""
        head = self._head[: self._head.find(b"\n") + 1 + _HEAD_BYTES]
        return Content(
            whole=self._hasher.get_prefix(),
            head=PrefixHasher([head]).get_prefix(),
            is_terminated=self._is_terminated,
            sketch=self._sketch.tobytes(),
            lines=self._line_sampler.get_sample(),
        )

    def _sample_shingles(self, chunk: bytes) -> Iterator[int]:
        """Rank every shingle by two of its words, and hash only those that can enter the sketch."""
        line_ends = find_bytes(chunk, ord("\n"))
        line_ends = line_ends[line_ends.searchsorted(_MIN_SHINGLE_BYTES) :]
        if len(line_ends) <= _SHINGLE_LINES:
            return
        ends = line_ends[_SHINGLE_LINES:]
        starts = np.minimum(line_ends[:-_SHINGLE_LINES], ends - _MIN_SHINGLE_BYTES)
        words: NDArray[np.uint64] = np.ndarray(len(chunk) - 7, "<u8", chunk, strides=(1,))
        ranks = words[starts] * MULTIPLIER + words[(starts + ends) >> 1]
        ranks = ((ranks ^ (ranks >> 32)) * MULTIPLIER) >> 32
        chosen = np.flatnonzero(ranks <= _get_max_rank(self._sketch))
        for index in chosen[np.argsort(ranks[chosen], kind="stable")[:_SKETCH_SIZE]].tolist():
            yield int(ranks[index]) << 32 | xxh32_intdigest(chunk[starts[index] : ends[index]])


def has_overlap(first: Content, second: Content) -> bool:
    """Return whether two contents share more lines than chance explains."""
    is_periodic = _is_periodic(first) or _is_periodic(second)
    return _shares_most_shingles(first, second) or (
        not is_periodic
        and (
            is_reordered_copy(first.lines, second.lines)
            or has_boundary_overlap(first.lines, second.lines)
        )
    )


def _is_periodic(content: Content) -> bool:
    """Return whether most shingles repeat, so that a continuation would repeat them too."""
    shingles = np.frombuffer(content.sketch, "<u8")
    return 2 * int((np.unique_counts(shingles).counts == 1).sum()) < len(shingles)


def _shares_most_shingles(first: Content, second: Content) -> bool:
    """Estimate whether at least half the lines of the smaller content are in the other, in order.

    A shingle that repeats within one content is no evidence, since any file may contain it.
    """
    sketches = [np.frombuffer(content.sketch, "<u8") for content in (first, second)]
    max_rank = min(map(_get_max_rank, sketches))
    samples = [sketch[sketch >> 32 <= max_rank] for sketch in sketches]
    ours, theirs = (values[counts == 1] for values, counts in map(np.unique_counts, samples))
    common_count = len(np.intersect1d(ours, theirs))
    return common_count >= max(_MIN_COMMON_SHINGLES, _MIN_OVERLAP * min(map(len, samples)))


def hash_first_events(batch: Batch) -> bytes | None:
    """Return a digest of the first events' values, ids and times, whatever their file format.

    Returns:
        None if the events are too few, or too alike, to identify an input.
    """
    rows = batch.rows[:_FIRST_EVENT_COUNT].tolist()
    times = [None] * len(rows) if batch.times is None else batch.times.tolist()
    events = [f"{row} {batch.get_id(index)} {times[index]}" for index, row in enumerate(rows)]
    if len(events) < _FIRST_EVENT_COUNT or len(set(events)) < _FIRST_EVENT_COUNT // 2:
        return None
    return xxh3_128("\n".join(events).encode(errors="replace")).digest()


def _get_max_rank(sketch: NDArray[np.uint64]) -> int:
    return int(sketch[-1]) >> 32 if len(sketch) == _SKETCH_SIZE else 1 << 32
