"""What a kernel costs: to decide on threads, and for the profile."""

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.contraction import contraction_of
from torchkiln.backend.loop_ir.expr import Apply, Expr, is_float, walk
from torchkiln.backend.loop_ir.index import Index, minimum, product, total
from torchkiln.backend.loop_ir.program import COPY, Kernel, Nest, attention_products
from torchkiln.backend.schedules.estimates import cycles
from torchkiln.backend.schedules.words import elements_per_word
from torchkiln.backend.target import Target


def operations(kernel: Kernel) -> Index:
    """Floating-point operations, and a contraction's integer ones. A function such as exp counts as one."""

    def count(roots: list[Expr]) -> int:
        return sum(isinstance(expr, Apply) and is_float(expr.dtype) for expr in walk(roots))

    def in_each_step(nest: Nest) -> int:
        if nest.instruction and nest.instruction.widenings:
            return 2 * elements_per_word(nest.instruction.operand_types[0])
        return 2 if contraction_of(nest) else count([reduction.update for reduction in nest.reductions])

    return kernel.rounds * total(
        nest.points * (nest.depth * in_each_step(nest) + count([store.value for store in nest.stores]))
        + attention_products(nest) * 2
        for nest in kernel.nests
        if not nest.condition
    )


def traffic(kernel: Kernel) -> Index:
    """Bytes that must be read or written at least once."""
    touched: dict[Buffer, list[Index]] = {}
    for nest in (nest for nest in kernel.nests if not nest.condition and nest.kind != COPY):
        for buffer in nest.call.reads + nest.call.writes if nest.call else ():
            if buffer.role is not Role.SCRATCH:
                touched.setdefault(buffer, []).append(buffer.bytes)
        for access in nest.accesses:
            if access.buffer.role is not Role.SCRATCH:
                elements = product(
                    var.extent for var in access.free if not (nest.length and var in nest.reduced)
                )
                touched.setdefault(access.buffer, []).append(elements * BY_MLIR[access.dtype].size)
    return total(minimum(total(parts), buffer.bytes) for buffer, parts in touched.items())


def work(kernel: Kernel, target: Target) -> float:
    """A kernel's estimated time, in cycles of one core."""
    return kernel.rounds.estimate() * sum(cycles(nest, target) for nest in kernel.nests)
