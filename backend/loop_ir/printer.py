"""Prints a Program as indented loops, for people to read and to diff."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torchkiln.backend.loop_ir.attention import Attention
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import (
    Accumulator,
    Apply,
    Constant,
    DataIndex,
    Expr,
    IndexValue,
    Load,
    walk,
)
from torchkiln.backend.loop_ir.index import Atom, Index, Maximum, Minimum, Quotient, Symbol, Var
from torchkiln.backend.loop_ir.program import Kernel, LoopProgram, Nest, RunTimeCheck
from torchkiln.backend.loop_ir.schedule import Tiling, VectorReduction

_INFIX = {"addf": "+", "addi": "+", "subf": "-", "subi": "-", "mulf": "*", "muli": "*", "divf": "/"}
_NUMBERED = {Role.INPUT: "input", Role.WEIGHT: "weight", Role.LITERAL: "literal", Role.RESULT: "result"}
_LONGEST_INLINE = 70


@dataclass(frozen=True)
class Paragraph:
    """A nest or a kernel, and the graph nodes that it computes."""

    nodes: tuple[str, ...]
    text: str


class Printer:
    """Prints loop IR. A buffer keeps its name between printings, so a diff shows only what changed."""

    def __init__(self) -> None:
        self._temporaries: dict[Buffer, str] = {}

    def paragraphs(self, program: LoopProgram) -> list[Paragraph]:
        sizes = _NestPrinter(self, Nest(()))
        inputs = [f"input{n}: {sizes.shape(shape)}" for n, shape in enumerate(program.input_shapes)]
        checks = [line for check in program.size_checks for line in sizes.check(check)]
        found = [Paragraph((), "\n".join(["// Loop nests", *inputs, *checks]))]
        for title, nests, kernels in (
            ("Once for a set of weights", program.prepare, program.prepare_kernels),
            ("On each call", program.nests, program.kernels),
        ):
            if nests or kernels:
                found.append(Paragraph((), f"// {title}"))
                found += map(self._kernel, kernels) if kernels else map(self.nest, nests)
        return found

    def name(self, buffer: Buffer) -> str:
        if buffer.role in _NUMBERED:
            return f"{_NUMBERED[buffer.role]}{buffer.number}"
        return self._temporaries.setdefault(buffer, f"t{len(self._temporaries)}")

    def nest(self, nest: Nest) -> Paragraph:
        return Paragraph(nest.nodes, "\n".join(_NestPrinter(self, nest).lines()))

    def _kernel(self, kernel: Kernel) -> Paragraph:
        chunk = {kernel.chunk: "chunk"} if kernel.chunk else {}
        title = "kernel:"
        if kernel.chunk:
            title = f"kernel, for chunk < {_NestPrinter(self, Nest(())).index(kernel.chunk.extent)}:"
        if kernel.recurrence:
            title = (
                f"kernel, for step < {_NestPrinter(self, Nest(())).index(kernel.recurrence.count)} in turn:"
            )
        nests = (*kernel.borders, *kernel.nests)
        lines = [f"  {line}" for nest in nests for line in _NestPrinter(self, nest, chunk).lines()]
        return Paragraph(kernel.nodes, "\n".join([title, *lines]))


def count_operations(program: LoopProgram) -> dict[str, int]:
    """Nests, and the scalar operations in them by dialect."""
    kernels = (*program.prepare_kernels, *program.kernels)
    nests = [nest for kernel in kernels for nest in kernel.nests] or [*program.prepare, *program.nests]
    applied = (expr for nest in nests for expr in walk(nest.roots) if isinstance(expr, Apply))
    return {"nest": len(nests), **Counter(expr.op.partition(".")[0] for expr in applied)}


class _NestPrinter:
    def __init__(self, printer: Printer, nest: Nest, outer: dict[Var, str] | None = None) -> None:
        self._printer = printer
        self._nest = nest
        self._variables = {var: f"i{n}" for n, var in enumerate(nest.loops)}
        self._variables |= {var: f"r{n}" for n, var in enumerate(nest.reduced)} | (outer or {})
        self._uses = Counter([*nest.roots, *(child for expr in walk(nest.roots) for child in expr.children)])
        self._named: dict[Expr, str] = {}
        self._definitions: list[str] = []

    def lines(self) -> Iterator[str]:
        nest = self._nest
        if nest.marker:
            count = self.index(nest.marker.count)
            yield f"// The nests between these two markers run for step < {count} in turn"
            return
        yield f"// {', '.join(nest.nodes) or 'no node'}" + (f" ({nest.kind})" if nest.kind else "")
        yield from map(self._declaration, nest.writes)
        if nest.schedule:
            yield _schedule(nest.schedule)
        if nest.condition:
            yield from self._statement(f"only if {self._expr(nest.condition)}")
        if nest.loops:
            yield self._loops(nest.loops)
        yield from (f"  {line}" if nest.loops else line for line in self._body())

    def _body(self) -> Iterator[str]:
        nest = self._nest
        for number, reduction in enumerate(nest.reductions):
            yield from self._statement(f"acc{number} = {self._expr(reduction.initial)}")
        if nest.reductions:
            if nest.length:
                yield from self._statement(f"for r0 < {self._expr(nest.length)}:")
            else:
                yield self._loops(nest.reduced)
            outside = dict(self._named)
            updates = [self._expr(reduction.update) for reduction in nest.reductions]
            names = ", ".join(f"acc{number}" for number in range(len(updates)))
            yield from (f"  {line}" for line in self._statement(f"{names} = {', '.join(updates)}"))
            self._named = outside
        if nest.attention:
            yield from self._attention(nest.attention)
        for store in nest.stores:
            guard = f" if {self._expr(store.guard)}" if store.guard else ""
            yield from self._statement(f"{self._load(store.place)} = {self._expr(store.value)}{guard}")
        if nest.check:
            yield from self.check(nest.check)
        if call := nest.call:
            arguments = [*map(self._expr, call.scalars), *map(self._printer.name, call.reads + call.writes)]
            yield from self._statement(f"call {call.function}({', '.join(arguments)})")

    def _attention(self, attention: Attention) -> Iterator[str]:
        self._variables[attention.feature], outside = "r1", dict(self._named)
        yield f"{self._loops(self._nest.reduced)}  // in blocks, with a running maximum"
        factors = " * ".join(self._expr(factor, operand=True) for factor in (attention.query, attention.key))
        lines = self._statement(f"acc0 = sum({factors} for r1 < {self.index(attention.feature.extent)})")
        lines += self._statement(f"score = {self._expr(attention.score)}")
        lines += self._statement(f"value = {self._expr(attention.value)}")
        yield from (f"  {line}" for line in lines)
        self._named = outside
        yield "acc0, acc1 = sum(exp(score - max(score)) * value), sum(exp(score - max(score)))"

    def check(self, check: RunTimeCheck) -> list[str]:
        return self._statement(f"check {self._expr(check.condition)}  // {' '.join(check.message.split())}")

    def _statement(self, text: str) -> list[str]:
        lines, self._definitions = [*self._definitions, text], []
        return lines

    def _loops(self, loops: tuple[Var, ...]) -> str:
        return (
            f"for {', '.join(f'{self._variables[v]} < {self.index(v.extent)}' for v in loops) or 'one step'}:"
        )

    def _declaration(self, buffer: Buffer) -> str:
        facts = [f"{self._printer.name(buffer)}: {buffer.dtype}{self.shape(buffer.shape)}"]
        if buffer.memory_order != tuple(range(len(buffer.shape))):
            facts.append(f"axes stored in the order {list(buffer.memory_order)}")
        if border := buffer.border:
            facts.append(
                f"bordered by {self.shape(border.low)} and {self.shape(border.high)} of {border.fill}"
            )
        facts += ["constant"] * buffer.is_constant + ["private to a thread"] * (buffer.role is Role.SCRATCH)
        return ", ".join(facts)

    def shape(self, sizes: tuple[Index, ...]) -> str:
        return f"[{', '.join(map(self.index, sizes))}]"

    def _load(self, place: Load) -> str:
        return self._printer.name(place.buffer) + self.shape(place.indices)

    def _expr(self, expr: Expr, operand: bool = False) -> str:
        """An expression as text. One that is long or used twice gets a line of its own."""
        if expr in self._named:
            return self._named[expr]
        if not isinstance(expr, Apply):
            return self._leaf(expr, operand)
        name = expr.op.partition(".")[2]
        arguments = [self._expr(argument, name in _INFIX) for argument in expr.args]
        text = f" {_INFIX[name]} ".join(arguments) if name in _INFIX else ""
        text = text or f"{name.replace(' ', '.')}({', '.join(arguments)})"
        if self._uses[expr] < 2 and len(text) <= _LONGEST_INLINE:
            return f"({text})" if operand and name in _INFIX else text
        self._named[expr] = f"v{len(self._named)}"
        self._definitions.append(f"{self._named[expr]} = {text}")
        return self._named[expr]

    def _leaf(self, expr: Expr, operand: bool) -> str:
        if isinstance(expr, Constant):
            return f"{expr.value:.9g}" if isinstance(expr.value, float) else str(expr.value)
        if isinstance(expr, Load):
            return self._load(expr)
        if isinstance(expr, Accumulator):
            return f"acc{expr.number}"
        if isinstance(expr, IndexValue):
            return self._grouped(expr.indices[0]) if operand else self.index(expr.indices[0])
        return type(expr).__name__.lower()

    def index(self, index: Index) -> str:
        terms = []
        for atoms, factor in sorted(index.terms, key=lambda term: (not term[0], -abs(term[1]))):
            factors = [self._atom(atom) for atom in atoms]
            if abs(factor) != 1 or not atoms:
                factors.insert(0, str(abs(factor)))
            terms.append(("- " if factor < 0 else "+ ") + "*".join(factors))
        return " ".join(terms).removeprefix("+ ") or "0"

    def _grouped(self, index: Index) -> str:
        text = self.index(index)
        return text if index.atom is not None or index.static is not None else f"({text})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self._variables.setdefault(atom, f"j{len(self._variables)}")
        if isinstance(atom, Symbol):
            return atom.name
        if isinstance(atom, DataIndex):
            return self._expr(atom.expr, operand=True)
        if isinstance(atom, Quotient):
            return f"({' // '.join(map(self._grouped, atom.operands))})"
        name = {Minimum: "min", Maximum: "max"}.get(type(atom), type(atom).__name__.lower())
        return f"{name}({', '.join(map(self.index, atom.operands))})"


def _schedule(schedule: Tiling | VectorReduction) -> str:
    vectors = f"{schedule.panel.vectors} x {schedule.panel.lanes} lanes"
    if isinstance(schedule, VectorReduction):
        return f"schedule: {vectors} along the reduction"
    return (
        f"schedule: tiles of {schedule.rows} rows by {vectors}; "
        f"a task is {schedule.tiles} tiles of {schedule.panels} panels"
    )
