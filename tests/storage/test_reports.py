"""Workers of different releases exchange reports, so the encoded field names are pinned."""

import msgspec
import numpy as np

from streamkm.alerting.evidence import Evidence, get_record_dtype
from streamkm.model.summary import Summary
from streamkm.storage.reports import OffsetRangeSummary, SeedRows, decode_report, encode_report

BURST_FIELDS = {
    "count": 2,
    "direction": [1.0, 0.0],
    "blame": {"x": 2.0},
    "ids": ["7"],
    "row": [9.0],
    "stamp": 3,
}
FORMAT_1_RANGE_FIELDS = {
    "type": "span",
    "model_id": "abc",
    "partition": 1,
    "start": 10,
    "end": 20,
    "summaries": [],
    "bursts": [BURST_FIELDS],
    "readable": 8,
    "missing": [4],
    "outliers": 2,
}


def make_range_summary(summaries=(), leader_epoch=-1):
    return OffsetRangeSummary(
        model_id="abc",
        partition=1,
        start=10,
        end=20,
        summaries=list(summaries),
        evidence=[],
        readable_count=8,
        missing_counts=[4],
        outlier_count=2,
        leader_epoch=leader_epoch,
    )


def test_range_summary_field_names():
    fields = msgspec.msgpack.decode(encode_report(make_range_summary(leader_epoch=5)))
    assert fields == FORMAT_1_RANGE_FIELDS | {"leader_epoch": 5, "bursts": [], "evidence": []}


def test_evidence_survives_encoding():
    summary, records = make_range_summary(), np.zeros(2, get_record_dtype(3))
    records["offset"], records["id"], records["values"] = [11, 14], b'"web-1"', 2.5
    summary.evidence = [Evidence(8, 1.7e9, records), Evidence(2)]
    first, second = decode_report(encode_report(summary)).evidence
    assert (first[:2], second) == ((8, 1.7e9), Evidence(2))
    assert (first.records == records).all()


def test_decode_format_1_range_summary():
    assert decode_report(msgspec.msgpack.encode(FORMAT_1_RANGE_FIELDS)) == make_range_summary()


def test_nested_summary_field_names():
    summary = Summary(
        event_count=6,
        tables=np.zeros((1, 2, 6)),
        scorer_versions=[3],
        time_probes=[[1.5]],
        candidates=np.zeros((0, 3)),
    )
    (encoded,) = msgspec.msgpack.decode(encode_report(make_range_summary([summary])))["summaries"]
    fields = msgspec.msgpack.decode(encoded)
    assert fields.keys() == {
        "events",
        "tables",
        "stamps",
        "times",
        "candidates",
        "reference",
        "outliers",
    }
    assert (fields["events"], fields["stamps"], fields["times"]) == (6, [3], [[1.5]])


def test_seed_rows_field_names():
    encoded = encode_report(SeedRows(partition=1, rows=np.array([[1.0, 2.0]])))
    expected = {"type": "seeds", "partition": 1, "rows": [[1.0, 2.0]]}
    assert msgspec.msgpack.decode(encoded) == expected
    assert decode_report(encoded).rows.tolist() == expected["rows"]
