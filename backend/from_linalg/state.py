"""The state of the conversion from Linalg to loop IR."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from torchkiln.backend.from_linalg.values import Unplannable, View
from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.expr import Expr, as_index, compare, embedded, index_value, load, loads
from torchkiln.backend.loop_ir.index import ZERO, Index
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, RunTimeCheck, Store, loops_over


@dataclass
class ReaderState:
    """The program built so far, and what each MLIR value stands for in it.

    `literals` and `outlined` hold what stays MLIR: constants, and functions in plain loops. `assembled` gives
    the buffer behind each result of a tensor.insert_slice.
    """

    program: LoopProgram
    outlined: ir.Module
    literals: list[ir.Attribute] = field(default_factory=list)
    views: dict[ir.Value, View] = field(default_factory=dict)
    scalars: dict[ir.Value, Expr] = field(default_factory=dict)
    assembled: dict[ir.Value, Buffer] = field(default_factory=dict)
    last_views: dict[str, View] = field(default_factory=dict)  # by graph node
    function_names: dict[str, str] = field(default_factory=dict)  # by the text of each in `outlined`
    nodes: tuple[str, ...] = ()
    in_recurrence: bool = False

    def mixed(self, static: Iterable[int], dynamic: Iterable[ir.Value]) -> tuple[Index, ...]:
        """Merge MLIR's list of static numbers with the values that its dynamic markers stand for."""
        values, marker = iter(dynamic), ir.ShapedType.get_dynamic_size()
        return tuple(as_index(self.scalars[next(values)]) if n == marker else Index.of(n) for n in static)

    def sizes(self, static: Iterable[int], dynamic: Iterable[ir.Value]) -> tuple[Index, ...]:
        sizes = self.mixed(static, dynamic)
        if loads(embedded(sizes)):
            raise Unplannable("a size that depends on data")
        for size in sizes:
            self.require("sge", size, ZERO, "a size would be {0}: an input is too small")
        return sizes

    def require(self, predicate: str, left: Index, right: Index, message: str) -> None:
        """Check sizes before each call, unless they are sure to pass."""
        if left == right or (predicate == "sge" and (left - right).is_nonnegative()):
            return
        values = index_value(left), index_value(right)
        check = RunTimeCheck(compare(predicate, *values), values, message)
        if check not in self.program.size_checks:
            self.program.size_checks.append(check)

    def same_size(self, left: Index, right: Index) -> Index:
        self.require("eq", left, right, "sizes must agree, but one is {0} and the other {1}")
        return right if left.static is None and right.static is not None else left

    def add(self, nest: Nest) -> None:
        if not any(var.extent == 0 for var in nest.loops):
            self.program.nests.append(nest)

    def copy(
        self, view: View, into: Buffer, offsets: Sequence[Index] = (), steps: Sequence[Index] = ()
    ) -> Buffer:
        loops, indices = loops_over(view.shape)
        place = [index * step for index, step in zip(indices, steps, strict=True)] if steps else indices
        if offsets:
            place = [index + offset for index, offset in zip(place, offsets, strict=True)]
        self.add(Nest(loops, (Store(load(into, *place), view.at(indices)),), nodes=self.nodes))
        return into
