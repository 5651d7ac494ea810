"""Hashes of single lines, which identify reordered copies and exports of overlapping ranges."""

from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamkm.formats.byte_search import find_bytes
from streamkm.formats.word_operations import load_word
from streamkm.model.jit import jit_exact

type Hashes = NDArray[np.uint64]

MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing

_WORD_BYTES = 8
_MAX_HASHED_BYTES = 1 << 20  # of each line; bounds the bytes kept between chunks
_SAMPLE_SIZE = 128
# Snapshots of one set of ids share many lines by chance, so a reordered copy must share nearly all.
_MIN_COMMON_LINES, _MIN_COMMON_FRACTION = 16, 0.95
_BOUNDARY_LINES = 64  # if 80% of lines match by chance, this many in a row do once in a million
_MIN_DISTINCT_LINES = 8  # a run of fewer distinct lines can recur by chance


class LineSample(msgspec.Struct, frozen=True):
    """Line hashes of one input. Each `bytes` field is an array of little-endian uint64."""

    hashes: bytes = b""  # the smallest distinct ones, sorted
    counts: bytes = b""  # the occurrences of each
    head: bytes = b""  # the first lines after the first, which may be a header
    tail: bytes = b""  # the last lines
    boundary_matches: frozenset[int] = frozenset()  # digests of other inputs' heads and tails in it


class LineSampler:
    """Computes a stream's `LineSample` in one pass, in constant memory."""

    def __init__(self, known: Iterable[LineSample]) -> None:
        """Search the stream for the head and the tail of each of `known`."""
        boundaries = [lines for sample in known for lines in (sample.head, sample.tail)]
        self._digests = np.array(sorted(set().union(*map(_digest_boundary, boundaries))), "<u8")
        self._hashes = self._counts = self._head = self._tail = np.empty(0, "<u8")
        self._matches: set[int] = set()
        self._partial_line = b""

    def update(self, chunk: bytes) -> None:
        """Append `chunk` to the stream. A line is hashed when its newline arrives."""
        data = np.frombuffer(b"".join([self._partial_line, chunk, bytes(_WORD_BYTES)]), np.uint8)
        line_ends = find_bytes(data, ord("\n"))
        if len(line_ends):
            hashes = _hash_lines(data, line_ends)
            self._update_sample(hashes)
            self._update_boundaries(hashes)
            data = data[line_ends[-1] + 1 :]
        self._partial_line = data[:-_WORD_BYTES][: _MAX_HASHED_BYTES + 1].tobytes()

    def get_sample(self) -> LineSample:
        """Return the sample of all complete lines so far."""
        return LineSample(
            hashes=self._hashes.tobytes(),
            counts=self._counts.tobytes(),
            head=self._head[1:].tobytes(),
            tail=self._tail.tobytes(),
            boundary_matches=frozenset(self._matches),
        )

    def _update_sample(self, hashes: Hashes) -> None:
        if len(self._hashes) == _SAMPLE_SIZE:
            hashes = hashes[hashes <= self._hashes[-1]]
        distinct, indices = np.unique(np.concatenate([self._hashes, hashes]), return_inverse=True)
        counts = np.bincount(indices, np.concatenate([self._counts, np.ones(len(hashes))]))
        self._hashes, self._counts = distinct[:_SAMPLE_SIZE], counts[:_SAMPLE_SIZE].astype("<u8")

    def _update_boundaries(self, hashes: Hashes) -> None:
        self._head = np.concatenate([self._head, hashes[: _BOUNDARY_LINES + 1 - len(self._head)]])
        hashes = np.concatenate([self._tail, hashes])
        self._tail = hashes[-_BOUNDARY_LINES:]
        if len(self._digests):
            digests = _digest_windows(hashes)
            nearest = self._digests.take(self._digests.searchsorted(digests), mode="clip")
            self._matches.update(digests[digests == nearest].tolist())


def is_reordered_copy(first: LineSample, second: LineSample) -> bool:
    """Estimate whether nearly every line of one input occurs equally often in the other.

    Unrelated inputs of few distinct lines share those lines, but not their counts.
    """
    samples = [
        dict(zip(_decode(sample.hashes).tolist(), _decode(sample.counts).tolist(), strict=True))
        for sample in (first, second)
    ]
    max_hash = min((max(s) for s in samples if len(s) == _SAMPLE_SIZE), default=1 << 64)
    ours, theirs = ({item for item in s.items() if item[0] <= max_hash} for s in samples)
    smaller_count = min(len(ours), len(theirs))
    return len(ours & theirs) >= max(_MIN_COMMON_LINES, _MIN_COMMON_FRACTION * smaller_count)


def has_boundary_overlap(first: LineSample, second: LineSample) -> bool:
    """Return whether one input starts or ends inside the other, as overlapping exports do."""
    return any(
        _starts_with_tail(ours, theirs) or _contains_boundary(ours, theirs)
        for ours, theirs in ((first, second), (second, first))
    )


def _starts_with_tail(ours: LineSample, theirs: LineSample) -> bool:
    """Detect an overlap that is too short to contain a whole head or tail."""
    head, tail = _decode(ours.head).tolist(), _decode(theirs.tail).tolist()
    return any(
        head[:count] == tail[-count:] and len(set(head[:count])) >= _MIN_DISTINCT_LINES
        for count in range(_MIN_DISTINCT_LINES, len(head) + 1)
    )


def _contains_boundary(ours: LineSample, theirs: LineSample) -> bool:
    """Equal heads or equal tails are no evidence: sorted snapshots may both end in idle ids."""
    return any(
        our_lines != their_lines and ours.boundary_matches & _digest_boundary(their_lines)
        for our_lines, their_lines in ((ours.head, theirs.head), (ours.tail, theirs.tail))
    )


def _digest_boundary(lines: bytes) -> set[int]:
    """Return the digest of a head or tail, or an empty set if it is too short or too uniform."""
    hashes = _decode(lines)
    is_varied = len(set(hashes.tolist())) >= _MIN_DISTINCT_LINES
    return set(_digest_windows(hashes).tolist()) if is_varied else set()


def _digest_windows(hashes: Hashes) -> Hashes:
    """Return a digest of the adjacent pairs in each window of `_BOUNDARY_LINES` lines."""
    sums: Hashes = np.cumulative_sum((hashes[:-1] >> 1) * hashes[1:], include_initial=True)
    return sums[_BOUNDARY_LINES - 1 :] - sums[: 1 - _BOUNDARY_LINES]


def _decode(data: bytes) -> Hashes:
    return np.frombuffer(data, "<u8")


@jit_exact
def _hash_lines(data: NDArray[np.uint8], line_ends: NDArray[np.intp]) -> Hashes:
    """Hash each line without its line ending. `data` ends with `_WORD_BYTES` of padding."""
    hashes, start = np.empty(len(line_ends), np.uint64), 0
    for index, line_end in enumerate(line_ends):
        end = line_end - (line_end > start and data[line_end - 1] == ord("\r"))
        end, state = min(end, start + _MAX_HASHED_BYTES), MULTIPLIER
        for position in range(start, end, _WORD_BYTES):
            excess_bits = np.uint64(8 * max(position + _WORD_BYTES - end, 0))
            state = (state ^ load_word(data, position) << excess_bits) * MULTIPLIER
            state ^= state >> np.uint64(32)
        hashes[index], start = state * MULTIPLIER, line_end + 1
    return hashes
