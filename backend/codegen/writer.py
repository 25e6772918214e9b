"""Writes the body of an MLIR function.

Kernels are tens of thousands of operations. Parsing them from text is several times quicker than
creating each through the bindings.
"""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from torchkiln.backend.loop_ir.expr import is_float

# The schedule has chosen the unrolling and the vectors; LLVM's own attempts only cost time.
_AS_WRITTEN = (
    "{loop_annotation = #llvm.loop_annotation<vectorize = <disable = true>, "
    "interleave = <count = 1 : i32>, unroll = <disable = true>>}"
)


@dataclass(frozen=True)
class SSAValue:
    """An MLIR value. `lanes` is 0 for a scalar."""

    name: str
    dtype: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return self.name


def type_name(dtype: str, lanes: int) -> str:
    return f"vector<{lanes}x{dtype}>" if lanes else dtype


def listed(values: Sequence[SSAValue]) -> tuple[str, str]:
    return ", ".join(value.name for value in values), ", ".join(value.type for value in values)


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._visible: dict[Hashable, SSAValue] = {}
        self._count = 0

    def line(self, text: str) -> None:
        self.lines.append(text)

    def fresh(self, dtype: str, lanes: int = 0) -> SSAValue:
        self._count += 1
        return SSAValue(f"%{self._count}", dtype, lanes)

    def has(self, key: Hashable) -> bool:
        return key in self._visible

    def remember(self, key: Hashable, value: SSAValue) -> None:
        self._visible.setdefault(key, value)

    def once(self, key: Hashable, make: Callable[[], SSAValue]) -> SSAValue:
        """What `make` gave for this key in an enclosing block, or else what it gives now."""
        if key not in self._visible:
            self._visible[key] = make()
        return self._visible[key]

    def effect(self, text: str, dtype: str, lanes: int = 0) -> SSAValue:
        result = self.fresh(dtype, lanes)
        self.lines.append(f"{result.name} = {text}")
        return result

    def pure(self, text: str, dtype: str, lanes: int = 0) -> SSAValue:
        return self.once(text, lambda: self.effect(text, dtype, lanes))

    def constant(self, value: float, dtype: str = "i64", lanes: int = 0) -> SSAValue:
        literal = _literal(value, dtype)
        typed = f"dense<{literal}> : {type_name(dtype, lanes)}" if lanes else f"{literal} : {dtype}"
        return self.pure(f"arith.constant {typed}", dtype, lanes)

    def constants(self, dtype: str, lanes: int) -> Callable[[float], SSAValue]:
        """A maker of constants of one type."""
        return lambda value: self.constant(value, dtype, lanes)

    def op(self, name: str, *operands: SSAValue) -> SSAValue:
        """An operation whose operands and result have one type."""
        first = operands[0]
        return self.pure(f"{name} {listed(operands)[0]} : {first.type}", first.dtype, first.lanes)

    def cast(self, name: str, value: SSAValue, dtype: str) -> SSAValue:
        return self.pure(
            f"{name} {value} : {value.type} to {type_name(dtype, value.lanes)}", dtype, value.lanes
        )

    def compare(self, predicate: str, left: SSAValue, right: SSAValue) -> SSAValue:
        name = "arith.cmpf" if is_float(left.dtype) else "arith.cmpi"
        return self.pure(f"{name} {predicate}, {left}, {right} : {left.type}", "i1", left.lanes)

    def select(self, condition: SSAValue, chosen: SSAValue, other: SSAValue) -> SSAValue:
        types = f"{condition.type}, {chosen.type}" if condition.lanes else chosen.type
        return self.pure(f"arith.select {condition}, {chosen}, {other} : {types}", chosen.dtype, chosen.lanes)

    def any(self, conditions: SSAValue) -> SSAValue:
        if not conditions.lanes:
            return conditions
        return self.pure(f"vector.reduction <or>, {conditions} : {conditions.type} into i1", "i1")

    def multiply_add(self, left: SSAValue, right: SSAValue, addend: SSAValue) -> SSAValue:
        """left * right + addend, fused if the target has FMA."""
        names, types = listed((left, right, addend))
        return self.pure(f"llvm.intr.fmuladd({names}) : ({types}) -> {left.type}", left.dtype, left.lanes)

    def broadcast(self, value: SSAValue, lanes: int) -> SSAValue:
        if value.lanes == lanes:
            return value
        kind = type_name(value.dtype, lanes)
        return self.pure(f"vector.broadcast {value} : {value.type} to {kind}", value.dtype, lanes)

    def lane(self, vector: SSAValue, number: int) -> SSAValue:
        if not vector.lanes:
            return vector
        return self.pure(
            f"vector.extract {vector}[{number}] : {vector.dtype} from {vector.type}", vector.dtype
        )

    def gather(self, scalars: Sequence[SSAValue], lanes: int) -> SSAValue:
        """A vector of `scalars`, the last repeated to fill it."""
        names, _ = listed([*scalars, *[scalars[-1]] * (lanes - len(scalars))])
        dtype = scalars[0].dtype
        return self.pure(f"vector.from_elements {names} : {type_name(dtype, lanes)}", dtype, lanes)

    def shuffle(self, left: SSAValue, right: SSAValue, picks: Sequence[int]) -> SSAValue:
        return self.pure(
            f"llvm.shufflevector {left}, {right} {list(picks)} : {left.type}", left.dtype, len(picks)
        )

    def offset(self, pointer: SSAValue, count: SSAValue | int, dtype: str) -> SSAValue:
        if count == 0:
            return pointer
        step = self.constant(count) if isinstance(count, int) else count
        return self.pure(
            f"llvm.getelementptr {pointer}[{step}] : (!llvm.ptr, i64) -> !llvm.ptr, {dtype}", POINTER
        )

    def load(self, pointer: SSAValue, dtype: str, lanes: int = 0, is_aligned: bool = True) -> SSAValue:
        kind, alignment = type_name(dtype, lanes), _aligned(dtype if is_aligned else "i8")
        return self.effect(f"llvm.load {pointer} {alignment} : !llvm.ptr -> {kind}", dtype, lanes)

    def store(self, value: SSAValue, pointer: SSAValue) -> None:
        self.line(f"llvm.store {value}, {pointer} {_aligned(value.dtype)} : {value.type}, !llvm.ptr")

    def prefetch(self, pointer: SSAValue, level: int = 2) -> None:
        """Prefetch into the cache of this level."""
        options = f"<{{cache = 1 : i32, hint = {4 - level} : i32, rw = 0 : i32}}>"
        self.line(f'"llvm.intr.prefetch"({pointer}) {options} : (!llvm.ptr) -> ()')

    def call(self, name: str, arguments: Sequence[SSAValue], result: str) -> SSAValue:
        """Call a function of the C library."""
        names, types = listed(arguments)
        self.declarations.add(f"llvm.func @{name}({types}) -> {result}")
        return self.effect(f"llvm.call @{name}({names}) : ({types}) -> {result}", result)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A scope for common subexpressions: values made inside are not reused after it."""
        outside = len(self._visible)
        yield
        while len(self._visible) > outside:
            self._visible.popitem()

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(f"{opening} {{")
        with self.scope():
            yield
        self.line(closing)

    def when(self, condition: SSAValue) -> AbstractContextManager[None]:
        return self.block(f"scf.if {condition}")

    def either(self, condition: SSAValue, make: Callable[[], SSAValue], other: SSAValue) -> SSAValue:
        """An scf.if that runs the code of `make` if the condition holds, and otherwise gives `other`."""
        result = self.fresh(other.dtype, other.lanes)
        with self.block(f"{result} = scf.if {condition} -> {other.type}", "} else {"):
            self.line(f"scf.yield {make()} : {other.type}")
        self.line(f"scf.yield {other} : {other.type}\n}}")
        return result

    def loop(
        self,
        start: SSAValue,
        stop: SSAValue,
        carried: Sequence[SSAValue],
        body: Callable[[SSAValue, list[SSAValue]], Sequence[SSAValue]],
    ) -> list[SSAValue]:
        """Write an scf.for. `body` takes the counter and the carried values, and gives their next ones."""
        step, counter = self.constant(1), self.fresh("i64")
        inside = [self.fresh(value.dtype, value.lanes) for value in carried]
        results = [self.fresh(value.dtype, value.lanes) for value in carried]
        opening = f"scf.for {counter} = {start} to {stop} step {step}"
        if carried:
            pairs = ", ".join(f"{a} = {b}" for a, b in zip(inside, carried, strict=True))
            opening = f"{listed(results)[0]} = {opening} iter_args({pairs}) -> ({listed(carried)[1]})"
        with self.block(f"{opening} : i64", f"}} {_AS_WRITTEN}"):
            following = body(counter, inside)
            if carried:
                self.line("scf.yield {} : {}".format(*listed(following)))
        return results

    def count_down(self, start: SSAValue, holds: Callable[[SSAValue], SSAValue]) -> SSAValue:
        """Take one from `start` for as long as `holds` is true of what is left, and give that."""
        result, tested, passed = (self.fresh("i64") for _ in range(3))
        with self.block(f"{result} = scf.while ({tested} = {start}) : (i64) -> i64", "} do {"):
            self.line(f"scf.condition({holds(tested)}) {tested} : i64")
        with self.scope():
            self.line(f"^passed({passed}: i64):")
            self.line(f"scf.yield {self.op('arith.subi', passed, self.constant(1))} : i64\n}}")
        return result


POINTER = "!llvm.ptr"


def _aligned(dtype: str) -> str:
    return f"{{alignment = {8 if dtype == POINTER else max(1, int(dtype.lstrip('bfi')) // 8)} : i64}}"


def _literal(value: float, dtype: str) -> str:
    if not is_float(dtype):
        bits = int(dtype[1:])
        return str(
            int(value) & 1 if bits == 1 else (int(value) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
        )
    if dtype == "f64":
        return "0x" + struct.pack(">d", value).hex()
    with np.errstate(over="ignore"):
        digits = np.array(value, ">f2" if dtype == "f16" else ">f4").tobytes().hex()
    return "0x" + (digits[:4] if dtype == "bf16" else digits)
