"""Tells when two kernels differ only in the buffers and sizes that they are given."""

from collections.abc import Hashable
from dataclasses import dataclass, fields, is_dataclass

from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.expr import Expr, walk
from torchkiln.backend.loop_ir.index import Atom, Index, Symbol
from torchkiln.backend.loop_ir.program import Kernel

# These say where a thing came from, or follow from its other parts.
_IGNORED = frozenset({"nodes", "serial", "free", "_estimates", "children", "index"})


@dataclass(frozen=True)
class Fingerprint:
    """A kernel's structure. Kernels of equal `shape` have matching `buffers` and `sizes`, in order."""

    shape: Hashable
    buffers: list[Buffer]
    sizes: list[Symbol]


def fingerprint(kernel: Kernel) -> Fingerprint:
    numbers: dict[object, int] = {}
    described: list[Hashable] = []

    def describe(part: object) -> Hashable:
        if isinstance(part, Index):
            return describe(part.terms)
        if isinstance(part, tuple):
            return tuple(map(describe, part))
        if isinstance(part, Buffer | Expr | Atom):
            if part not in numbers:
                described.append(contents(part))
                numbers[part] = len(described) - 1
            return type(part).__name__, numbers[part]
        if is_dataclass(part):
            return tuple(describe(getattr(part, f.name)) for f in fields(part) if f.name not in _IGNORED)
        return repr(part)

    def contents(part: Buffer | Expr | Atom) -> Hashable:
        if isinstance(part, Buffer):
            return part.dtype, part.role, part.updates is None
        return tuple(describe(value) for name, value in vars(part).items() if name not in _IGNORED)

    # Operands first, so that a long chain is not followed by recursion.
    for expr in walk(root for nest in kernel.nests for root in nest.roots):
        describe(expr)
    shape = describe(kernel), tuple(described)
    buffers = [part for part in numbers if isinstance(part, Buffer)]
    return Fingerprint(shape, buffers, [part for part in numbers if isinstance(part, Symbol)])
