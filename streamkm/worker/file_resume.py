"""Decides where a file run resumes, and writes its checkpoints to the model file."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from streamkm.features.batch import Batch
from streamkm.model.retraction import CountedEvent, retract_event
from streamkm.model.state import ModelState
from streamkm.sinks.file import FileSink
from streamkm.sources.file import SOURCE_ID
from streamkm.sources.file_identity import InputMatch, TrackedSource
from streamkm.storage import snapshot
from streamkm.storage.checkpoint import PROGRESS_SECTION, ModelCheckpoint, Progress
from streamkm.storage.file_content import hash_first_events
from streamkm.storage.file_records import InputRecord, OutputRecord, encode_records
from streamkm.storage.snapshot import Sections
lazy from streamkm.storage.file_entities import FileEntities

_MAX_OUTPUT_RECORDS = 12  # for each input: the files of its last four runs, at least
_ENTITY_WRITE_PAUSE = 9  # times the duration of the last write, so that writes take a tenth


class FileResumeManager:
    """Stores each snapshot with the identity of the input and the outputs that it covers.

    Until the run has a result, no snapshot is stored. A run that rejects every row therefore
    leaves the model as it was, and a run with corrected settings reads those rows again.

    Attributes:
        initial: The snapshot that the run starts from.
        previous: The input's record at the start, or None for an input that starts at row 0.
        can_store_entities: Returns whether the entities match the latest snapshot's offset.
    """

    def __init__(
        self,
        path: Path,
        *,
        stored: Sections,
        records: list[InputRecord],
        source: TrackedSource,
        sink: FileSink,
        recount: bool,
        entities: FileEntities | None = None,
    ) -> None:
        """Find the row to resume at, and check the outputs. Nothing is written.

        Args:
            path: The model file.
            stored: Its sections; empty for a new model.
            records: The inputs that it has counted.
            source: The scanned input.
            sink: The outputs.
            recount: Count all rows as new, unless they belong to an interrupted run.
            entities: Stored with each snapshot, if the features have aggregates.

        Raises:
            InputError: The input is a modified copy of one that the model has counted.
            ConfigError: The results file is not the one that the input's checkpoint describes.
        """
        self._path, self._source, self._sink = path, source, sink
        match = source.find_match()
        self._other_records = [r for r in records if not (match and r is match.record)]
        if not recount:
            source.check_no_overlap(match)
        elif match and match.record.row_count == match.record.total_rows:
            match = None
        self._entities, self._next_write_time = entities, 0.0
        self.can_store_entities: Callable[[], bool] = lambda: True
        self.initial, self.resumed_input_record = dict(stored), None
        resumed = self.resumed_input_record = self._rewind(match) if match else None
        self._stored = stored
        for file in sink.files:
            if file.role == "transitions" and records:
                # One chain runs through all the inputs of a model, so the file is never replaced.
                outputs = _list_latest_outputs(records) if os.path.exists(file.path) else []
                file.resume(outputs, 0, has_new_rows=True)
            elif match and resumed:
                has_new_rows = match.has_grown or resumed.row_count != resumed.total_rows
                file.resume(resumed.outputs, resumed.row_count, has_new_rows=has_new_rows)
            else:
                file.identify_stale_results(self._other_records)
        if PROGRESS_SECTION in stored:
            offsets = {0: self.resumed_input_record.row_count if self.resumed_input_record else 0}
            progress = replace(
                Progress.from_sections(self.initial), source=SOURCE_ID, offsets=offsets
            )
            self.initial |= progress.to_sections()
        self._latest: Sections = {}
        self._recount = recount
        self._first_events_digest = (
            self.resumed_input_record.first_events_digest if self.resumed_input_record else None
        )

    def check_first_batch(self, batch: Batch) -> None:
        """Recognize a counted input by its first events, where its bytes have all changed.

        That is the case after a Parquet file is rewritten with more rows, or a file is converted.

        Raises:
            InputError: A new input starts with the same events as one that the model has counted.
        """
        if self.resumed_input_record:
            return
        self._first_events_digest = digest = hash_first_events(batch)
        for record in self._other_records:
            if digest and digest == record.first_events_digest and not self._recount:
                raise self._source.make_overlap_error(record)

    def save_checkpoint(self, sections: Sections, total_rows: int | None) -> None:
        """Store a snapshot that the worker has published.

        Args:
            sections: The snapshot.
            total_rows: The number of rows in the input, if its end has been read.
        """
        is_first = not self._latest
        self._latest |= sections
        if self._sink.is_active:
            # A skipped write is safe: after a crash the outputs are cut back to the last one.
            if (
                self.can_store_entities()
                and (start_time := time.monotonic()) >= self._next_write_time
            ):
                self._write_snapshot(self._latest, self._build_record(total_rows), is_open=True)
                if self._entities:
                    now = time.monotonic()
                    self._next_write_time = now + _ENTITY_WRITE_PAUSE * (now - start_time)
        elif is_first and self.resumed_input_record:
            # The worker's first snapshot precedes its first write. Marking the outputs as open
            # lets the next run truncate whatever this one appends before a crash.
            self._write_snapshot(self.initial, self.resumed_input_record, is_open=True)
        elif is_first and self._other_records:
            self._reopen_transitions()

    def save_final_checkpoint(self, total_rows: int | None) -> None:
        """Store the last snapshot again with the outputs closed, so that no run truncates them."""
        self._write_snapshot(self._latest, self._build_record(total_rows), is_open=False)

    def _reopen_transitions(self) -> None:
        """Let the next run truncate the transitions that a new input appends before a crash."""
        *earlier, last = self._other_records
        for file in self._sink.files:
            if file.role == "transitions" and (current := file.sync_record(is_open=True)):
                outputs = [output for output in last.outputs if output.path != current.path]
                records = [*earlier, replace(last, outputs=[*outputs, current])]
                snapshot.write_snapshot(self._path, self._stored | encode_records(records))

    def _rewind(self, match: InputMatch) -> InputRecord:
        """Return the record without the last rows, where appended bytes may have changed them.

        Those are the trailing rejects, which the model never counted, and an extended last line.
        """
        record = match.record
        if not match.has_grown:
            return record
        if match.extends_last_line and record.result_end == record.total_rows:
            checkpoint = ModelCheckpoint.from_sections(self.initial)
            only_counts = checkpoint.schema.learns_from_entities
            for event in record.last_events:
                retract_event(checkpoint.model, event, record.age, only_counts=only_counts)
            if self._entities:
                self._entities.retract_last_line(self._source.name)
            self.initial |= checkpoint.model.to_sections()
            record = replace(record, result_end=record.result_end - 1, last_events=[])
        return replace(record, row_count=record.result_end)

    def _build_record(self, total_rows: int | None) -> InputRecord:
        record = replace(
            self.resumed_input_record or InputRecord(name="", content=None),
            name=os.fsencode(self._source.name).decode(errors="replace"),
            content=self._source.get_content(),
            fingerprint=None,
            first_events_digest=self._first_events_digest,
            row_count=Progress.from_sections(self._latest).offsets[0],
            total_rows=total_rows,
        )
        if self._sink.last_results is None:
            return record
        batch, fields = self._sink.last_results
        last_offset = int(batch.message_indices[-1])
        clusters, generations, outliers = (
            np.asarray(fields[name]) for name in ("cluster", "generation", "outlier")
        )
        events = [
            CountedEvent(
                values=batch.rows[index].tolist(),
                cluster=int(clusters[index]),
                generation=int(generations[index]),
                is_outlier=bool(outliers[index]),
            )
            for index in np.flatnonzero(batch.message_indices == last_offset)
        ]
        age = ModelState.from_bytes(self._latest["model"]).age
        return replace(record, result_end=last_offset + 1, last_events=events, age=age)

    def _write_snapshot(self, sections: Sections, record: InputRecord, *, is_open: bool) -> None:
        # The outputs are durable before the snapshot that refers to them.
        current = [r for file in self._sink.files if (r := file.sync_record(is_open=is_open))]
        paths = {output.path for output in current}
        outputs = [output for output in record.outputs if output.path not in paths] + current
        record = replace(record, outputs=outputs[-_MAX_OUTPUT_RECORDS:])
        if self._entities:
            sections = self._entities.replace_sections(sections)
        snapshot.write_snapshot(
            self._path, sections | encode_records([*self._other_records, record])
        )


def _list_latest_outputs(records: list[InputRecord]) -> list[OutputRecord]:
    """Return the latest record of each output path, from inputs in the order of their runs."""
    return list({output.path: output for record in records for output in record.outputs}.values())
