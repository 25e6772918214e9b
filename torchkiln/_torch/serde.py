"""The parts of a `torch.export` archive."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any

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
    program = serialize.ExportedProgramDeserializer().deserialize(
        description, _package._load_state_dict(reader, name), _package._load_constants(reader, name)
    )
    program._example_inputs = examples
    return program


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
        make = kind.create if issubclass(kind, _Union) else kind
        return lambda data: make(
            **{key: reader_of(fields[key])(v) for key, v in data.items() if key in fields}
        )
    return float if kind is float else lambda data: data
