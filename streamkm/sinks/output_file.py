"""One output of a file run or of `predict`: a file of JSON Lines, or standard output."""

import logging
import mmap
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import msgspec

from streamkm.errors import ConfigError
from streamkm.storage.file_content import PrefixHasher
from streamkm.storage.file_records import InputRecord, OutputRecord, Role

log = logging.getLogger(__name__)

PRIVATE_MODE = 0o600  # for files that hold input values


class OutputFile:
    """Appends lines. Nothing on disk changes before the first `write` or `activate`.

    The previous content is stale unless `resume` is called. It stays in the file until `activate`.
    """

    def __init__(self, path: str, role: Role) -> None:
        """`path` is "-" for standard output. Every `role` but "results" gets PRIVATE_MODE."""
        self.path, self.role = path, role
        self._key = os.fsencode(os.path.abspath(path))
        self._file: BinaryIO | None = sys.stdout.buffer if path == "-" else None
        self._is_regular = path != "-" and (os.path.isfile(path) or not os.path.exists(path))
        self._hasher = PrefixHasher()  # of the content that is not stale
        self._stale_size = os.path.getsize(path) if self._is_regular and os.path.isfile(path) else 0
        self._start = 0
        self._tail = b""  # lines that `resume` cut off and that the first write restores
        self._is_preserved = False  # it holds other content, and the run has nothing to add
        self._stale_input_name: str | None = None  # the counted input whose results are stale

    def resume(self, records: list[OutputRecord], first_row: int, *, has_new_rows: bool) -> None:
        """Plan to continue the file after its last checkpoint, instead of replacing it.

        Args:
            records: The outputs of the input's earlier runs.
            first_row: The offset at which the input resumes. Lines of later rows are removed.
            has_new_rows: Whether the input may have rows from `first_row` on.

        Raises:
            ConfigError: There are new rows, and no record describes this results file.
        """
        size, self._stale_size = self._stale_size, 0
        records = [record for record in records if record.role in (self.role, None)]
        if not size:
            if any(record.path == self._key and record.prefix.size for record in records):
                self._log_missing_lines()
            return
        with self._map_content() as data:
            records.sort(key=lambda record: record.prefix.size, reverse=True)
            if record := next((r for r in records if self._matches(r, data, first_row)), None):
                self._start = record.start
                size, self._tail = _find_cut(data, record, first_row)
            elif self.role == "results" and not has_new_rows:
                self._is_preserved = True
                self._log_missing_lines()
                return
            elif self.role == "results":
                raise ConfigError(
                    f"The model has counted the first {first_row:,} rows of this input, and "
                    f"{self.path} is not the file that holds their results. It was left unchanged. "
                    "Give --output a new path for the remaining rows, or use `streamkm predict` to "
                    "label every row without counting any twice."
                )
            else:
                self._start, self._tail = size, b"" if data[-1:] == b"\n" else b"\n"
            self._hasher = _hash_prefix(data, size)

    def identify_stale_results(self, inputs: list[InputRecord]) -> None:
        """Find which of the counted `inputs` has its results here, so that `activate` logs it."""
        if self.role != "results" or not self._stale_size or not inputs:
            return
        with self._map_content() as data:
            for record in reversed(inputs):
                if any(
                    output.role in ("results", None)
                    and (output.path == self._key or output.prefix.size == len(data))
                    and self._matches(output, data, record.row_count)
                    for output in record.outputs
                ):
                    self._stale_input_name = record.name
                    return

    def write(self, data: bytes) -> None:
        """Append whole lines, creating the file if necessary."""
        if self._is_preserved:
            return
        with self._translate_errors():
            if self._file is None:
                self._file = self._open_file()
                data = self._tail + data
            self._file.write(data)
            self._file.flush()
        self._hasher.update(data)

    def activate(self) -> None:
        """Remove the stale content. A rejects file is not created until it has a line."""
        if self.role != "rejects" or os.path.exists(self.path):
            self.write(b"")
        if self._stale_size and self._file:
            with self._translate_errors(), tempfile.TemporaryFile() as new_lines:
                with open(self.path, "rb") as file:
                    file.seek(self._stale_size)
                    shutil.copyfileobj(file, new_lines)
                self._file.truncate(0)
                new_lines.seek(0)
                shutil.copyfileobj(new_lines, self._file)
                self._file.flush()
            self._stale_size = 0
            if self._stale_input_name:
                log.warning(
                    "Replaced the results of %s in %s. The model has counted those rows, so `run` "
                    "does not score them again. To label them, run `streamkm predict` on that "
                    "input with this --model and another --output. For a model with aggregates, "
                    "run `streamkm entities export`.",
                    self._stale_input_name,
                    self.path,
                )

    def sync_record(self, *, is_open: bool) -> OutputRecord | None:
        """Make the content durable and return its record, or None if it is not resumable."""
        if not self._is_regular or self._is_preserved:
            return None
        if self._file:
            with self._translate_errors():
                os.fsync(self._file.fileno())
        prefix = self._hasher.get_prefix()
        return OutputRecord(self._key, self.role, prefix, start=self._start, is_open=is_open)

    def close(self) -> None:
        """Close the file, but never standard output."""
        if self._file and self.path != "-":
            with suppress(OSError):  # `write` has reported the data that it left in the buffer
                self._file.close()

    def _log_missing_lines(self) -> None:
        log.warning(
            "%s no longer holds the lines of the earlier run. The model has counted those rows, "
            "so they are not written again. `streamkm predict` can label them.",
            self.path,
        )

    def _map_content(self) -> mmap.mmap:
        with open(self.path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _open_file(self) -> BinaryIO:
        mode = 0o666 if self.role == "results" else PRIVATE_MODE
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, mode)
        file = os.fdopen(descriptor, "ab")
        if self._is_regular:
            status = os.fstat(descriptor)
            if self.role != "results" and stat.S_IMODE(status.st_mode) != PRIVATE_MODE:
                os.fchmod(descriptor, PRIVATE_MODE)
            file.truncate(self._stale_size + self._hasher.size)
        return file

    def _matches(self, record: OutputRecord, data: mmap.mmap, first_row: int) -> bool:
        size = record.prefix.size
        if size > len(data) or (size < len(data) and not record.is_open):
            return False
        if size and record.role:
            return _hash_prefix(data, size).get_prefix() == record.prefix
        if record.path != self._key:
            return False
        if record.role:
            return True
        # Format 1 stored no digest, but its checkpoint lies between the lines of two rows.
        before = _parse_offset(data[data.rfind(b"\n", 0, max(size - 1, 0)) + 1 : size])
        after = _parse_offset(data[size : data.find(b"\n", size) + 1])
        return (
            (not size or data[size - 1] == ord("\n"))
            and (before is None or before < first_row)
            and (after is None or after >= first_row)
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # the reader has closed the pipe, as `head` does
            raise
        except OSError as error:
            name = "standard output" if self.path == "-" else self.path
            raise ConfigError(f"Cannot write {name}: {error.strerror}.") from None


def _hash_prefix(data: mmap.mmap, size: int) -> PrefixHasher:
    hasher = PrefixHasher()
    with memoryview(data) as view:
        hasher.update(view[:size])
    return hasher


def _find_cut(data: mmap.mmap, record: OutputRecord, first_row: int) -> tuple[int, bytes]:
    """Return the size without the lines of rows from `first_row` on, and the notices past it."""
    size = end = record.prefix.size
    if record.role == "transitions":  # its lines belong to no row
        return size, b""
    notices: list[bytes] = []
    cut_notice_count = 0
    while end > record.start:
        start = data.rfind(b"\n", 0, end - 1) + 1
        offset = _parse_offset(data[start:end])
        if offset is None:
            notices.append(data[start:end])
        elif offset < first_row:
            break
        else:
            size, cut_notice_count = start, len(notices)
        end = start
    return size, b"".join(reversed(notices[:cut_notice_count]))


class _Line(msgspec.Struct):
    kind: str = "outlier"  # results and rejects have none
    offset: int | None = None


def _parse_offset(line: bytes) -> int | None:
    """Return the row that a result, reject or outlier alert belongs to; None for other lines."""
    try:
        parsed = msgspec.json.decode(line, type=_Line)
    except msgspec.DecodeError:
        return None
    return parsed.offset if parsed.kind == "outlier" else None
