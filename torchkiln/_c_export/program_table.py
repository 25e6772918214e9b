"""Writes model.c, which describes an artifact to the C runtime in the types of runtime/program.h."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from torchkiln._artifact.description import Description, Version, is_complex
from torchkiln._artifact.loading import Artifact
from torchkiln._artifact.mapping import joined
from torchkiln._c_export.code_tables import declarations, stored, variant_table
from torchkiln._c_export.rules import rule_table
from torchkiln._c_export.syntax import braces, listed, numbers, string, struct
from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.cpu import EXTENSIONS
from torchkiln.backend.runtime.manifest import EntrySignature, Shape
from torchkiln.frontend.calling.contract import ArrayType, Tree

_MAX_RANK = 16  # TK_MAX_RANK
_NUMBER_DTYPES = {bool: "bool", int: "int64", float: "float64"}


class ProgramTable:
    """The versions that C can call. `prefixes` has, for each block of their code, its prefix to names."""

    def __init__(self, artifact: Artifact, name: str) -> None:
        self._artifact, self._name = artifact, name
        first = artifact.contents.versions[0].description
        self._versions = [
            each for each in artifact.contents.versions if _is_callable(each.description, first)
        ]
        if not self._versions:
            raise _unsupported("it depends on an input lying in memory in another order than row-major")
        blocks = (variant.code for version in self._versions for variant in version.variants)
        self.prefixes = {block: f"tk_{name}_{block}_" for block in blocks}
        self._buffers = {spec.name: spec for each in self._versions for spec in each.description.state}
        for manifest in (artifact.codes[block].manifest for block in self.prefixes):
            signatures = [each.signature for each in (manifest, *manifest.stages)]
            if any(len(t.shape) > _MAX_RANK for s in signatures for t in s.weights + s.inputs + s.results):
                raise _unsupported(f"it has a tensor of more than {_MAX_RANK} axes")

    def source(self, example_shapes: Sequence[Shape]) -> str:
        artifact, descriptions = self._artifact, [version.description for version in self._versions]
        inputs = map(_merged, zip(*(each.inputs for each in descriptions), strict=True))
        outputs = map(_merged, zip(*map(self._output_types, self._versions), strict=True))
        changed = {index for each in descriptions for index in each.changed_inputs}
        used = {name for block in self.prefixes for name in artifact.codes[block].manifest.extensions}
        program = struct(
            file_bytes=artifact.file.size,
            file_crc=_crc(Path(artifact.file.path)),
            levels=numbers(int(level.partition("-v")[2] or 1) for level in artifact.levels),
            extensions=sum(1 << bit for bit, name in enumerate(chain(*EXTENSIONS.values())) if name in used),
            precision=string(descriptions[0].precision),
            inputs=listed(
                "tk_info", (_info(spec, example_shapes[n], n in changed) for n, spec in enumerate(inputs))
            ),
            outputs=listed("tk_info", map(_info, outputs)),
            buffers=listed("tk_stored", map(self._buffer, self._buffers.values())),
            versions=listed("tk_version", map(self._version, self._versions)),
        )
        lines = [
            "/* Written by TorchKiln. It describes the objects in code/ and the weights in model.kiln. */",
            '#include "runtime/program.h"\n',
            *(line for b, p in self.prefixes.items() for line in declarations(artifact.codes[b].manifest, p)),
            f"\nconst tk_program tk_program_{self._name} = {program};\n",
        ]
        return "\n".join(lines)

    def _extents(self, blocks: Sequence[int]) -> list[tuple[int, int]]:
        return joined([self._artifact.file.extents[block] for block in blocks])

    def _signature(self, version: Version) -> EntrySignature:
        return self._artifact.codes[version.variants[0].code].manifest.signature

    def _buffer(self, spec: ArrayType) -> str:
        shape = (*spec.shape, 2) if is_complex(spec.dtype) else spec.shape
        return stored(self._extents([self._artifact.contents.state[spec.name]]), shape)

    def _version(self, version: Version) -> str:
        description, codes = version.description, self._artifact.codes
        new_values = _new_values(description)
        buffers = (
            struct(index=list(self._buffers).index(spec.name), result=new_values[number])
            for number, spec in enumerate(description.state, len(description.inputs))
        )
        changed = (struct(index=index, result=new_values[index]) for index in description.changed_inputs)
        variants = (
            variant_table(codes[v.code].manifest, self.prefixes[v.code], list(map(self._extents, v.weights)))
            for v in version.variants
        )
        return struct(
            inputs=listed("tk_info", map(_info, description.inputs)),
            rules=rule_table(description, self._signature(version)),
            outputs=listed(
                "tk_source", (_source(leaf, description) for leaf in _outputs(description.result))
            ),
            changed_inputs=listed("tk_change", changed),
            buffers=listed("tk_change", buffers),
            is_random=description.is_random,
            variants=listed("tk_variant", variants),
        )

    def _output_types(self, version: Version) -> Iterator[ArrayType]:
        description = version.description
        for number, leaf in enumerate(_outputs(description.result)):
            dtype = _dtype(leaf, description)
            shape = description.inputs[leaf.index].shape if leaf.kind == "input" else ()
            if leaf.kind == "result":
                shape = (
                    self._signature(version).results[leaf.index].shape[: -1 if is_complex(dtype) else None]
                )
            yield ArrayType(name=f"output_{number}", dtype=dtype, shape=shape)


def _is_callable(description: Description, first: Description) -> bool:
    """C passes row-major tensors alone, and expects the same number of outputs from each call."""

    def outline(each: Description) -> object:
        inputs = [(spec.dtype, len(spec.shape)) for spec in each.inputs]
        return each.arguments, inputs, len(list(_outputs(each.result)))

    return outline(description) == outline(first) and all(
        list(layout.order) == sorted(layout.order) and not layout.offset and layout.strides is None
        for layout in description.layouts
    )


def _outputs(tree: Tree) -> Iterator[Tree]:
    """The result's tensors and numbers, in order."""
    is_number = tree.kind == "constant" and type(tree.value) in _NUMBER_DTYPES
    if is_number or tree.kind in ("input", "result", "number"):
        yield tree
    for child in tree.children:
        yield from _outputs(child)


def _new_values(description: Description) -> dict[int, int]:
    """For each input or buffer that changes, the result that holds its new value."""
    first = len(description.result_dtypes) - len(description.mutated)
    return {index: result for result, index in enumerate(description.mutated, first)}


def _dtype(leaf: Tree, description: Description) -> str:
    if leaf.kind == "constant":
        return _NUMBER_DTYPES[type(leaf.value)]
    if leaf.kind == "input":
        return description.inputs[leaf.index].dtype
    return description.result_dtypes[leaf.index]


def _source(leaf: Tree, description: Description) -> str:
    dtype, new_values = _dtype(leaf, description), _new_values(description)
    if leaf.kind == "constant":
        bits = int.from_bytes(np.array(leaf.value, dtype).tobytes(), "little")
        return struct(kind="TK_FROM_CONSTANT", dtype=_constant(dtype), bits=f"(int64_t){bits:#x}")
    if leaf.kind == "input" and leaf.index not in new_values:
        return struct(kind="TK_FROM_INPUT", dtype=_constant(dtype), index=leaf.index)
    index = new_values[leaf.index] if leaf.kind == "input" else leaf.index
    return struct(kind="TK_FROM_RESULT", dtype=_constant(dtype), index=index)


def _merged(specs: Sequence[ArrayType]) -> ArrayType:
    """One tensor's types in several versions. A size on which they differ may vary."""
    shapes = [spec.shape for spec in specs if len(spec.shape) == len(specs[0].shape)]
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
    return specs[0].model_copy(update={"shape": shape})


def _info(spec: ArrayType, example_shape: Shape = (), is_changed: bool = False) -> str:
    return struct(
        name=string(spec.name),
        dtype=_constant(spec.dtype),
        rank=len(spec.shape),
        shape=braces(-1 if size is None else size for size in spec.shape),
        example_shape=braces(example_shape) if example_shape else "",
        is_changed=is_changed,
    )


def _constant(dtype: str) -> str:
    return f"TK_{dtype.upper()}"


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
    return crc


def _unsupported(cause: str) -> TorchKilnError:
    return TorchKilnError(
        f"The model cannot be called from C: {cause}.",
        code=Code.UNSUPPORTED_FORMAT,
        hint="Change the model or its example inputs, or build an artifact for Python with -o.",
    )
