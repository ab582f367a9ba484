"""Reads the rows of a Parquet or Arrow file, a batch at a time. Only this module needs pyarrow."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cbjax.jobs.behaviours import Behaviours
from cbjax.jobs.records import Record
from cbjax.jobs.shards import PARQUET

BATCH_ROWS = 256
BUFFER_BYTES = 2**20  # Without a buffer, a whole row group is read, which may be the whole file.
RANDOM_ACCESS_MAGIC = b"ARROW1"  # Hugging Face's datasets writes the streaming format, without it.
LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType


def read_table(path: Path, behaviours: Behaviours) -> Iterator[Record]:
    """The values are those that JSON has, and bytes."""
    is_parquet = path.suffix.lower() == PARQUET
    try:
        rows = _rows(_parquet(path) if is_parquet else _arrow(path))
        if is_parquet and behaviours.reads_far_timestamps and _has_int96(path):
            rows = map(_with_far_timestamps, rows, _rows(_parquet(path, int96_unit="us")))
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", row
    except (pa.ArrowException, OSError, ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} could not be read as {path.suffix[1:].title()} ({str(error).strip():.200}); "
            "if it is cut short or is only a Git LFS pointer, download it again"
        ) from error


def _rows(batches: Iterator[pa.RecordBatch]) -> Iterator[Any]:
    return (row for batch in batches for row in _values(batch.to_struct_array()))


def _has_int96(path: Path) -> bool:
    """Whether it has Spark's timestamps, which Arrow reads as nanoseconds that may overflow."""
    return any(column.physical_type == "INT96" for column in pq.read_metadata(path).schema)


def _with_far_timestamps(in_ns: Any, in_us: Any) -> Any:
    """Merges two readings of a value. Nanoseconds are right where they agree with microseconds."""
    if isinstance(in_ns, dict):
        return dict(
            zip(in_ns, map(_with_far_timestamps, in_ns.values(), in_us.values()), strict=True)
        )
    if isinstance(in_ns, list):
        return list(map(_with_far_timestamps, in_ns, in_us))
    has_overflowed = isinstance(in_ns, str) and not in_ns.startswith(in_us.removesuffix("Z"))
    return in_us if has_overflowed else in_ns


def _parquet(path: Path, int96_unit: str | None = None) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(
        path, buffer_size=BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
    ) as file:
        yield from file.iter_batches(BATCH_ROWS, use_threads=False)


def _arrow(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        if file.read_at(len(RANDOM_ACCESS_MAGIC), 0) == RANDOM_ACCESS_MAGIC:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            for start in range(0, len(batch), BATCH_ROWS):
                yield batch.slice(start, BATCH_ROWS)


def _values(array: pa.Array) -> list[Any]:
    kind = array.type
    if isinstance(kind, pa.JsonType):
        return [text and json.loads(text) for text in array.storage.to_pylist()]
    if isinstance(kind, pa.UuidType):
        return [value and str(value) for value in array.to_pylist()]
    if isinstance(kind, pa.BaseExtensionType):
        return _values(array.storage)
    if isinstance(kind, pa.DictionaryType):
        return _values(array.dictionary_decode())
    if isinstance(kind, pa.StructType):
        return _objects(array)
    if isinstance(kind, pa.MapType):
        pairs = _values(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
        return [None if x is None else _from_pairs(x) for x in pairs]
    if isinstance(kind, LISTS):
        items = iter(_values(array.flatten()))
        lengths = array.value_lengths().to_pylist()
        return [None if n is None else list(itertools.islice(items, n)) for n in lengths]
    if isinstance(kind, pa.DurationType):
        return [count and f"{count} {kind.unit}" for count in array.cast(pa.string()).to_pylist()]
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        # Python's types have no nanoseconds, and a float would round a decimal.
        return array.cast(pa.string()).to_pylist()
    return array.to_pylist()


def _objects(array: pa.StructArray) -> list[dict[str, Any] | None]:
    names = [field.name for field in array.type]
    if len(set(names)) < len(names):
        raise ValueError(f"two of its columns have one name, among {names}")
    columns = zip(array.is_valid().to_pylist(), *map(_values, array.flatten()), strict=True)
    return [dict(zip(names, row, strict=True)) if is_valid else None for is_valid, *row in columns]


def _from_pairs(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    return {str(key): value for key, value in (pair.values() for pair in pairs)}
