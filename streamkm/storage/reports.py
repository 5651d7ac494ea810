"""The messages from a follower to the leader: offset range summaries, seed rows and sweeps.

Workers of different releases exchange them during a rolling upgrade, so the encoded field names
must not change.
"""

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamkm.alerting.evidence import Evidence
from streamkm.model.summary import Summary, SweepSummary

_MAX_UNMERGED_BYTES = 1 << 22  # bounds the memory of a range that grows between checkpoints
_MAX_MERGED_EVIDENCE_BYTES = 1 << 17  # before compression
_MAX_MERGED_ROWS = 4096  # sample candidates; the capacity of the smallest sample


class OffsetRangeSummary(msgspec.Struct):
    """The content of one partition's offsets [start, end), including gaps and rejects."""

    model_id: str
    partition: int
    start: int
    end: int
    summaries: list[Summary]
    evidence: list[Evidence]
    readable_count: int  # events, and rejects whose fields could be parsed
    missing_counts: list[int]  # for each feature, how many of those lacked it
    outlier_count: int = 0
    unmerged_bytes: int = 0  # in `summaries`, since the last merge
    time: float | None = None  # of its events, in a file run; it is never encoded
    leader_epoch: int = -1  # in which `end` was reached; -1 if unknown

    @property
    def event_count(self) -> int:
        """The number of events in the range."""
        return sum(summary.event_count for summary in self.summaries)

    def append_range(self, later: OffsetRangeSummary) -> None:
        """Append the adjacent range `later`. Summaries are merged only to bound the memory."""
        self.end, self.leader_epoch = later.end, later.leader_epoch
        self.summaries += later.summaries
        self.evidence += later.evidence
        self.readable_count += later.readable_count
        self.outlier_count += later.outlier_count
        self.missing_counts = [
            a + b for a, b in zip(self.missing_counts, later.missing_counts, strict=True)
        ]
        self.unmerged_bytes += sum(s.tables.nbytes + s.candidates.nbytes for s in later.summaries)
        self.unmerged_bytes += sum(
            e.records.nbytes for e in later.evidence if e.records is not None
        )
        if self.unmerged_bytes > _MAX_UNMERGED_BYTES:
            self.merge_summaries(_MAX_MERGED_ROWS)

    def merge_summaries(self, max_rows: int) -> None:
        """Merge the evidence, and the summaries into one of at most `max_rows` candidates."""
        if self.summaries:
            self.summaries = [Summary.merge(self.summaries).subsample_candidates(max_rows)]
        if self.evidence:
            self.evidence = [Evidence.merge(self.evidence, _MAX_MERGED_EVIDENCE_BYTES)]
        self.unmerged_bytes = 0


class SeedRows(msgspec.Struct):
    """The buffered `rows` (n, d) of one partition. An `OffsetRangeSummary` counts them later."""

    partition: int
    rows: NDArray[np.float64]


type Report = OffsetRangeSummary | SeedRows | SweepSummary


class _RangeMessage(msgspec.Struct, tag="span"):
    model_id: str
    partition: int
    start: int
    end: int
    summaries: list[bytes]
    readable_count: int = msgspec.field(name="readable")
    missing_counts: list[int] = msgspec.field(name="missing")
    outlier_count: int = msgspec.field(name="outliers")
    leader_epoch: int = -1
    evidence: list[bytes] = []
    bursts: list[msgspec.Raw] = []  # unused, but the leader of an earlier release requires it


class _SeedRowsMessage(msgspec.Struct, tag="seeds"):
    partition: int
    rows: list[list[float]]


class _SweepMessage(msgspec.Struct, tag="sweep"):
    summary: bytes


def encode_report(report: Report) -> bytes:
    """Return `report` as MessagePack."""
    if isinstance(report, SweepSummary):
        return msgspec.msgpack.encode(_SweepMessage(report.to_bytes()))
    if isinstance(report, SeedRows):
        return msgspec.msgpack.encode(_SeedRowsMessage(report.partition, report.rows.tolist()))
    message = _RangeMessage(
        model_id=report.model_id,
        partition=report.partition,
        start=report.start,
        end=report.end,
        summaries=[summary.to_bytes() for summary in report.summaries],
        readable_count=report.readable_count,
        missing_counts=report.missing_counts,
        outlier_count=report.outlier_count,
        leader_epoch=report.leader_epoch,
        evidence=[evidence.to_bytes() for evidence in report.evidence],
    )
    return msgspec.msgpack.encode(message)


def decode_report(data: bytes) -> Report:
    """Invert `encode_report`. Raises ValueError or SnapshotError for any other `data`."""
    message: _RangeMessage | _SeedRowsMessage | _SweepMessage = msgspec.msgpack.decode(
        data, type=_RangeMessage | _SeedRowsMessage | _SweepMessage
    )
    if isinstance(message, _SweepMessage):
        return SweepSummary.from_bytes(message.summary)
    if isinstance(message, _SeedRowsMessage):
        return SeedRows(message.partition, np.array(message.rows, ndmin=2))
    fields = msgspec.structs.asdict(message)
    fields["summaries"] = [Summary.from_bytes(summary) for summary in message.summaries]
    fields["evidence"] = [Evidence.from_bytes(evidence) for evidence in message.evidence]
    del fields["bursts"]
    return OffsetRangeSummary(**fields)
