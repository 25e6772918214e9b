"""The parts of a `torch.export` archive."""

import dataclasses
import functools
import io
import logging
import types
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch._export.serde.union import _Union
from torch.export import ExportedProgram
from torch.export.pt2_archive import _package, constants
from torch.export.pt2_archive._package import PT2ArchiveReader

__all__ = ["PT2ArchiveReader", "constants", "schema"]


def deserialize(
    description: schema.ExportedProgram, reader: PT2ArchiveReader, name: str, examples: Any
) -> ExportedProgram:
    """The program `name`, with the weights that the archive holds for it."""

    def tensors(folder: str, read_records: Callable[[PT2ArchiveReader, str], Any]) -> Any:
        pickled = f"{folder}{name}.pt"
        if pickled not in reader.get_file_names():
            return read_records(reader, name)
        # Up to 2.8 they are one pickle, which PyTorch would load to the device that it came from.
        saved = reader.read_bytes(pickled)
        return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=False) if saved else {}

    serialize.log.addFilter(_is_worth_logging)
    try:
        program = serialize.ExportedProgramDeserializer().deserialize(
            description,
            tensors(constants.WEIGHTS_DIR, _package._load_state_dict),
            tensors(constants.CONSTANTS_DIR, _package._load_constants),
        )
    finally:
        serialize.log.removeFilter(_is_worth_logging)
    program._example_inputs = examples
    return program


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Earlier releases saved the ranges of symbols that the graph no longer uses, which do no harm."""
    return "did not appear in the graph" not in str(record.msg)


@functools.cache
def reader_of(kind: Any) -> Callable[[Any], Any]:
    """Converts JSON to one of the schema's types.

    PyTorch's own converter resolves a class's annotations again for every object, which is most of the time
    that it takes to load a model.
    """
    kind = serialize._resolve_schema_cls(kind)
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return reader_of(parts[0])
    if origin in (typing.Union, types.UnionType):
        return lambda data: None if data is None else reader_of(parts[0])(data)
    if origin is list:
        return lambda data: list(map(reader_of(parts[0]), data))
    if origin is dict:
        return lambda data: {key: reader_of(parts[1])(value) for key, value in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = typing.get_type_hints(kind, globalns=vars(schema))
        if issubclass(kind, _Union):
            create: Callable[..., Any] = kind.create
            return lambda data: create(**{key: reader_of(fields[key])(v) for key, v in data.items()})
        # A later release may add fields, which it promises that a reader can skip.
        return lambda data: kind(
            **{key: reader_of(fields[key])(v) for key, v in data.items() if key in fields}
        )
    return float if kind is float else lambda data: data
