"""What the readers of records share, and records from Parquet and Arrow."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from parts.errors import UserError
from parts.text.files import InputFile, is_compressed, open_bytes

MAX_RECORD_CHARS = 2**25
Records = Iterator[tuple[str, object]]  # each record's position, such as "line 3", and the record or a BrokenRecord


def check_length(chars: int, path: Path, line: int) -> None:
    if chars > MAX_RECORD_CHARS:
        raise UserError(
            f"{path}, line {line}: a record is over the limit of {MAX_RECORD_CHARS:,} characters. "
            "Check for an unclosed quote, or save the data as JSON Lines or as plain text."
        )


def lines_of(file: InputFile) -> Iterator[str]:
    with file.open_text() as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARS + 1), ""), 1):
            check_length(len(line), file.path, number)
            yield line


def columnar_records(file: InputFile) -> Records:
    import pyarrow.parquet  # comes with datasets

    with ExitStack() as stack:
        stream = stack.enter_context(open_bytes(file.path))
        if is_compressed(file.path):  # these formats are read from their end
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            stream = unpacked
        stream.seek(0)
        has_footer = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if file.format == "parquet":
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(64, use_threads=False)
        elif has_footer:
            table = pyarrow.ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
        parts = (batch.slice(first, 64) for batch in batches for first in range(0, len(batch), 64))
        for number, row in enumerate((row for part in parts for row in part.to_pylist()), 1):
            yield f"row {number}", row
