"""The cells of one column of a Parquet or Arrow file.

Everything is read in the calling thread. A thread of pyarrow's that still reads a Python file
when the interpreter exits aborts the process.
"""

import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from geoalloc.data.records import (
    MAX_DOCUMENT_CHARS,
    TOO_LONG,
    checked_text,
    damaged,
    missing_column,
)
from geoalloc.data.settings import Data
from geoalloc.data.unpacking import require_sane_size
from geoalloc.errors import UserError, require

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

Batches = Callable[[IO[bytes], str, str], Iterator[Any]]


def cells(batches: Batches, file: IO[bytes], name: str, data: Data) -> Iterator[str]:
    import pyarrow

    row = 0
    try:
        for batch in batches(file, name, data.column):
            for cell in batch.column(data.column):
                row += 1
                yield checked_text(cell.as_py(), f"{name}, row {row}", data)
    except UnicodeDecodeError as error:
        raise UserError(f"{name}, row {row}: this is not UTF-8 text. Save it as UTF-8.") from error
    except pyarrow.ArrowException as error:
        raise damaged(name, error) from error


def parquet_batches(file: IO[bytes], name: str, column: str) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    # Buffered reads keep memory flat even if the file is one row group.
    table = ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    _require_column(table.schema_arrow, name, column)
    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    places = [index for index, each in enumerate(table.schema) if each.path == column]
    chunks = [group.column(place) for group in groups for place in places]
    for chunk in chunks:  # a character takes at most four bytes
        fits = chunk.total_uncompressed_size <= 5 * MAX_DOCUMENT_CHARS * max(1, chunk.num_values)
        require(fits, f"{name}: {TOO_LONG}")
    packed = sum(chunk.total_compressed_size for chunk in chunks)
    require_sane_size(name, packed, sum(chunk.total_uncompressed_size for chunk in chunks))
    yield from table.iter_batches(256, columns=[column], use_threads=False)


def arrow_batches(file: IO[bytes], name: str, column: str) -> Iterator[Any]:
    """Arrow's stream format, in which `datasets` saves."""
    from pyarrow import ipc

    # pyarrow takes a stream that is cut between two batches for a whole one.
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(_END_OF_STREAM)))
    if file.read() != _END_OF_STREAM:
        raise damaged(name, "it does not end as an Arrow stream does")
    file.seek(0)
    stream = ipc.open_stream(file, options=ipc.IpcReadOptions(use_threads=False))
    _require_column(stream.schema, name, column)
    yield from stream


def _require_column(schema: Any, name: str, column: str) -> None:
    if schema.names.count(column) != 1:
        raise missing_column(name, column, schema.names)
