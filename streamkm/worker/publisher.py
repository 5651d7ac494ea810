"""Encodes results, rejects, alerts and notices, and writes them to the sink."""

import logging
from typing import Any

import msgspec

from streamkm.alerting.incident_format import to_datetime
from streamkm.pipeline.batch_processor import BatchOutput
from streamkm.server.status import Status
from streamkm.sinks.base import Sink
from streamkm.storage.checkpoint import PendingNotice

log = logging.getLogger(__name__)

_encode_json = msgspec.json.Encoder().encode  # writes NaN and infinity as null
_INFO_NOTICE_KINDS = ("reseed", "adoption", "drift_end", "model")  # the others are warnings


class Publisher:
    """Writes to `sink`, and lists alerts and notices in `status`."""

    def __init__(self, sink: Sink, status: Status) -> None:
        self._sink, self._status = sink, status

    def write_output(self, output: BatchOutput, model_id: str) -> None:
        """Send a batch's results, alerts and rejects."""
        if output.result_fields:
            self._sink.send_results(output.source_batch, output.result_fields, model_id)
        if alerts := output.alerts:
            if alerts.preview:
                self._status.record_alert("outlier", *alerts.preview)
            if alerts.records:
                values = list(map(_encode_json, alerts.records))
                self._sink.send_alerts(alerts.keys, values, model_id)
        if output.reject_records:
            records = list(map(_encode_json, output.reject_records))
            self._sink.send_rejects(output.source_batch, records, model_id)

    def write_notices(self, pending_notices: list[PendingNotice], model_id: str) -> None:
        """Log and send notices. Call it only for notices that a durable snapshot holds."""
        keys: list[bytes | None] = []
        values = []
        for pending in pending_notices:
            notice, record = pending.notice, build_notice_record(pending)
            keys.append(record.get("key", model_id).encode())  # equal keys preserve their order
            values.append(_encode_json(record))
            level = logging.INFO if notice.kind in _INFO_NOTICE_KINDS else logging.WARNING
            log.log(level, notice.message)
            self._status.count_notice(notice)
            self._status.record_alert(notice.kind, notice.message, time=pending.time)
        if self._sink.accepts_alerts:
            self._sink.send_alerts(keys, values, model_id)

    def is_full(self) -> bool:
        """Return whether the input must pause until the sink's buffer has drained."""
        return self._sink.is_full()

    def flush(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for every write to be acknowledged, or raise."""
        self._sink.flush(timeout)


def build_notice_record(pending: PendingNotice) -> dict[str, Any]:
    """Return a notice as users receive it, for msgspec's JSON encoder."""
    notice = pending.notice
    record = msgspec.structs.asdict(notice)
    record |= record.pop("details")
    if notice.kind == "incident":
        record["key"] = f"{pending.model_id}/incident/{record['incident']}"
        record["began"] = to_datetime(record["began"])
        if record.get("ended") is not None:
            record["ended"] = to_datetime(record["ended"])
        record["example_ids"] = [msgspec.Raw(text) for text in record["example_ids"]]
    return {"kind": notice.kind, "id": pending.id, "time": to_datetime(pending.time)} | record
