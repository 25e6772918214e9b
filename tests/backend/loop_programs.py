"""Small loop IR programs, written with NumPy-like subscripts and built without PyTorch or LLVM."""

import dataclasses
import math

from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.contraction import Contraction
from torchkiln.backend.loop_ir.expr import accumulator, apply, constant, load
from torchkiln.backend.loop_ir.index import ZERO, Index, Var, total
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, PlainCall, Reduction, Store
from torchkiln.backend.loop_ir.verifier import verify
from torchkiln.backend.pipelines.definitions import OPTIMISE
from torchkiln.backend.target import find_target

STEPS = {step.name: step for step in OPTIMISE}


def fixed_target(name="avx2", threads=2):
    """The same on every host."""
    return dataclasses.replace(find_target(name, threads), l1_bytes=32 << 10, l2_bytes=512 << 10)


class Tensor(Buffer):
    def __getitem__(self, indices):
        return load(self, *map(Index.of, indices if isinstance(indices, tuple) else (indices,)))


class Builder:
    """Each nest gets a new buffer. Its body is a function of the loops' indices."""

    def __init__(self, target=None):
        self.program = LoopProgram(target or fixed_target())
        self._weights = 0

    def input(self, *shape, dtype="f32"):
        shapes = self.program.input_shapes
        shapes.append(tuple(map(Index.of, shape)))
        return Tensor(dtype, shapes[-1], Role.INPUT, len(shapes) - 1)

    def weight(self, *shape, dtype="f32"):
        self._weights += 1
        return Tensor(dtype, tuple(map(Index.of, shape)), Role.WEIGHT, self._weights - 1, is_constant=True)

    def map(self, shape, body):
        loops = tuple(map(Var, shape))
        return self._add(Nest(loops), body(*(var.index for var in loops)))

    def concatenate(self, *parts):
        """Joins vectors."""
        joined, start = Tensor("f32", (total(part.shape[0] for part in parts),)), ZERO
        for part in parts:
            var = Var(part.shape[0])
            self.program.nests.append(Nest((var,), (Store(joined[start + var.index], part[var.index]),)))
            start += var.extent
        return joined

    def row_maxima(self, x):
        row, column = map(Var, x.shape)
        update = apply("arith.maximumf", accumulator("f32"), x[row.index, column.index])
        return self._add(
            Nest((row,), (), (column,), (Reduction(constant("f32", -math.inf), update),)), accumulator("f32")
        )

    def sum(self, shape, depths, body):
        """`body` gives a term, or the two factors of one."""
        loops, reduced = tuple(map(Var, shape)), tuple(map(Var, depths))
        term = body(*(var.index for var in loops + reduced))
        if isinstance(term, tuple):
            reductions = Contraction(term, constant(term[0].dtype, 0)).reductions
        else:
            reductions = (Reduction(constant("f32", 0), add(accumulator("f32"), term)),)
        return self._add(Nest(loops, (), reduced, reductions), accumulator(reductions[0].initial.dtype))

    def matmul(self, a, b):
        return self.sum([a.shape[0], b.shape[1]], [b.shape[0]], lambda i, j, k: (a[i, k], b[k, j]))

    def call(self, function, operand):
        operand.pinned, result = True, Tensor(operand.dtype, operand.shape, pinned=True)
        call = PlainCall(function, (), (operand,), (result,), (operand.shape, result.shape))
        self.program.nests.append(Nest((), call=call))
        return result

    def returning(self, tensor):
        tensor.role = Role.RESULT
        self.program.results.append(tensor)
        return self.program

    def _add(self, nest, value):
        tensor = Tensor(value.dtype, tuple(var.extent for var in nest.loops))
        store = Store(tensor[tuple(var.index for var in nest.loops)], value)
        self.program.nests.append(dataclasses.replace(nest, stores=(store,)))
        return tensor


def add(left, right):
    return apply("arith.addf", left, right)


def multiply(left, right):
    return apply("arith.mulf", left, right)


def exp(value):
    return apply("math.exp", value)


def rewrite(program, *names):
    """Apply the named steps, or all, and verify the IR before and after each."""
    verify(program)
    for name in names or STEPS:
        STEPS[name].apply(program)
        verify(program)
    return program
