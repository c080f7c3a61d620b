"""Serialization of records (frozen dataclasses) as Parquet and JSON. A record's type hints define its schema."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Container, Iterable
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from pipeline import storage
from pipeline.core.errors import GlassworkError

R = TypeVar("R")
_SCALAR_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_get_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)
_get_arrow_schema: Callable[[Any], pa.Schema] = functools.cache(
    lambda record_type: pa.schema(_to_arrow_type(record_type))
)


def to_dict(record: Any) -> dict[str, Any]:
    """Convert `record` to a dictionary, recursively."""
    return _get_adapter(type(record)).dump_python(record, warnings=False)


def from_dict(record_type: type[R], values: dict[str, Any]) -> R:
    """Validate `values` and construct a `record_type` from them."""
    return _get_adapter(record_type).validate_python(values)


def to_json(record: Any, exclude: set[str] | None = None) -> bytes:
    """Serialize `record` as UTF-8 JSON, without the fields named in `exclude`."""
    return _get_adapter(type(record)).dump_json(record, exclude=exclude, warnings=False)


def from_json(record_type: type[R], data: bytes) -> R:
    """Parse and validate the JSON `data` as a `record_type`."""
    return _get_adapter(record_type).validate_json(data)


def read_record(record_type: type[R], url: str) -> R | None:
    """Read the JSON file at `url` as a `record_type`, or return None if the file does not exist."""
    data = storage.read_if_present(url)
    return None if data is None else from_json(record_type, data)


def to_table(record_type: type[R], rows: Iterable[R]) -> pa.Table:
    """Convert `rows` to an Arrow table with the schema of `record_type`."""
    return pa.Table.from_pylist([to_dict(row) for row in rows], _get_arrow_schema(record_type))


def from_table(record_type: type[R], table: pa.Table) -> list[R]:
    """Convert each row of `table` to a `record_type`."""
    return [from_dict(record_type, row) for row in table.to_pylist()]


def to_parquet(table: pa.Table) -> bytes:
    """Serialize `table` as zstd-compressed Parquet with page checksums."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    return sink.getvalue().to_pybytes()


def from_parquet(data: bytes, columns: list[str] | None = None, excluded_columns: Container[str] = ()) -> pa.Table:
    """Parse the Parquet `data` and verify its page checksums. Columns are selected as in `read_table`."""
    file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
    if excluded_columns:
        columns = [name for name in file.schema_arrow.names if name not in excluded_columns]
    return file.read(columns, use_threads=False)


def write_table(url: str, table: pa.Table) -> None:
    """Write `table` atomically to the Parquet file at `url`."""
    storage.write(url, to_parquet(table))


def read_table(url: str, columns: list[str] | None = None, excluded_columns: Container[str] = ()) -> pa.Table:
    """Read the Parquet file at `url`. Either of `columns` and `excluded_columns` limits what is decoded.

    Raises:
        FileNotFoundError: If the file does not exist.
        GlassworkError: If the file is truncated or corrupt.
    """
    data = storage.read(url)
    try:
        return from_parquet(data, columns, excluded_columns)
    except (pa.ArrowException, OSError) as error:
        raise GlassworkError(f"{url}: is not a valid Parquet file ({error})") from error


def _to_arrow_type(type_hint: Any) -> pa.DataType:
    origin, arguments = typing.get_origin(type_hint), typing.get_args(type_hint)
    if dataclasses.is_dataclass(type_hint):
        return pa.struct({name: _to_arrow_type(field) for name, field in typing.get_type_hints(type_hint).items()})
    if origin in (types.UnionType, typing.Union):  # X | None
        return _to_arrow_type(arguments[0])
    if origin is tuple:
        return pa.list_(_to_arrow_type(arguments[0]))
    return _SCALAR_TYPES[type(arguments[0]) if origin is typing.Literal else type_hint]
