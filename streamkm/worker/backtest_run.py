"""Replays a file through a file run that has no side effects, and records its outputs."""

import logging
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, override

import msgspec
import numpy as np
from msgspec.structs import replace

from streamkm.alerting.incident_format import IncidentNotice
from streamkm.analysis.backtest.replay import Replay
from streamkm.config import Config
from streamkm.config.alerts import AlertsConfig
from streamkm.errors import InputError
from streamkm.features.batch import Batch
from streamkm.features.ids import hash_to_unit_interval
from streamkm.features.schema import Schema
from streamkm.formats.results import Fields
from streamkm.sinks.file import FilePaths, FileSink
from streamkm.worker import publisher
from streamkm.worker.file_run import run_file

MAX_PLOTTED_COLUMNS = 6  # each takes four bytes for every event
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _NoticeKind(msgspec.Struct):
    kind: str


class _RecordingSink(FileSink):
    """Keeps a few columns of the results, and the last notice of each incident. Writes nothing."""

    def __init__(self, paths: FilePaths, schema: Schema) -> None:
        super().__init__(paths, None)
        self.files, self.accepts_alerts = [], True
        self._schema, self._reject_count = schema, 0
        self._plotted_columns = [
            feature.start for feature in schema.features if feature.width == 1
        ][:MAX_PLOTTED_COLUMNS]
        self._parts: defaultdict[str, list[Any]] = defaultdict(list)
        self._notices: dict[int, IncidentNotice] = {}  # by incident number

    @override
    def write_results(self, batch: Batch, fields: Fields) -> None:
        features = self._schema.to_original_units(batch.rows)[:, self._plotted_columns]
        values = np.column_stack([np.asarray(fields["score"]), features])
        no_values = np.full(len(batch), np.nan)
        parts = self._parts
        parts["values"].append(values.clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32))
        parts["offsets"].append(batch.message_indices)
        parts["times"].append(no_values if batch.times is None else batch.times)
        parts["ids"].append(no_values if batch.ids is None else hash_to_unit_interval(batch.ids))

    @override
    def write_rejects(self, records: list[bytes]) -> None:
        self._reject_count += len(records)

    @override
    def send_alerts(self, keys: list[bytes | None], values: list[bytes], model_id: str) -> None:
        for value in values:
            if msgspec.json.decode(value, type=_NoticeKind).kind == "incident":
                notice = IncidentNotice.from_json(value)
                self._notices[notice.incident] = notice

    def build_replay(self, input_name: str) -> Replay:
        """Return what has been recorded, or raise InputError if no event was scored."""
        if not self._parts:
            raise InputError(f"Every event of {input_name} was filtered. Check input.where.")
        columns = {name: np.concatenate(parts) for name, parts in self._parts.items()}
        times, last_index = columns["times"], len(columns["times"]) - 1
        known_times = times[~np.isnan(times)]  # only the first batches of a file can lack times
        titles = ["Anomaly score", *(self._schema.names[i] for i in self._plotted_columns)]
        return Replay(
            offsets=columns["offsets"],
            times=np.nan_to_num(times, nan=known_times[0]) if len(known_times) else None,
            id_hashes=columns["ids"],
            series=list(zip(titles, columns["values"].T, strict=True)),
            incidents=[notice.to_record() for notice in self._notices.values()],
            closing_indices={
                number: min(notice.position, last_index) for number, notice in self._notices.items()
            },
            reject_count=self._reject_count,
        )


def replay_file(config: Config, path: Path) -> Replay:
    """Run a new model over the file `path`, without delivery, a server or any output file.

    Raises:
        InputError: The file is unreadable, or none of its events can be scored.
    """
    config = replace(
        config,
        alerts=AlertsConfig(),
        http=replace(config.http, enabled=False),
        outliers=replace(config.outliers, alerts_per_second=0),
    )
    paths = FilePaths(os.fspath(path), os.devnull)
    sink = _RecordingSink(paths, Schema.from_config(config))
    notice_log = logging.getLogger(publisher.__name__)
    notice_log.disabled = True  # the report lists the incidents
    try:
        run_file(config, paths, None, lambda: False, sink=sink)
    finally:
        notice_log.disabled = False
    return sink.build_replay(paths.input)
