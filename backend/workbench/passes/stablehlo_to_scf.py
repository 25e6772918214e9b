"""Lowers StableHLO's while, if, case, sort and scatter to `scf`. The wheel has no pass for them.

It runs after stablehlo-legalize-to-linalg, which leaves these five but lowers the operations in their bodies.
"""

from collections.abc import Callable, Sequence

from torch_mlir import ir
from torch_mlir._mlir_libs._stablehlo import ScatterDimensionNumbers
from torch_mlir.dialects import arith, builtin, scf, tensor

from torchkiln.backend import mlir
from torchkiln.backend.workbench.context import describe_location, index_constant, size_of

_Values = Sequence[ir.Value]
_Predicate = arith.CmpIPredicate


def stablehlo_to_scf(module: ir.Module) -> None:
    # Innermost first, since a body is moved and its operation erased.
    for op in reversed([op for op in mlir.descendants(module.operation) if op.operation.name in LOWERINGS]):
        with module.context, op.location, ir.InsertionPoint(op):
            for old, new in zip(op.results, LOWERINGS[op.operation.name](op), strict=True):
                old.replace_all_uses_with(new)
        op.erase()
    module.operation.verify()


def _while(op: ir.OpView) -> _Values:
    condition, body = op.regions
    return _loop_while(
        list(op.operands),
        lambda carried: _scalar(_inline(condition, carried)[0]),
        lambda carried: _inline(body, carried),
    )


def _if(op: ir.OpView) -> _Values:
    then, otherwise = op.regions
    return _branch(_scalar(op.operands[0]), op, lambda: _inline(then), lambda: _inline(otherwise))


def _case(op: ir.OpView) -> _Values:
    """An index that is out of range takes the last branch."""
    index = _as_index(_scalar(op.operands[0]))

    def from_branch(number: int) -> _Values:
        if number == len(op.regions) - 1:
            return _inline(op.regions[number])
        chosen = arith.cmpi(_Predicate.eq, index, index_constant(number))
        return _branch(chosen, op, lambda: _inline(op.regions[number]), lambda: from_branch(number + 1))

    return from_branch(0)


def _sort(op: ir.OpView) -> _Values:
    """A bottom-up merge sort. It is stable, and gives a permutation whatever the comparator answers."""
    first = op.operands[0]
    axis = (op.attributes["dimension"].value if "dimension" in op.attributes else -1) % first.type.rank
    sizes = [size_of(first, each) for each in range(first.type.rank)]
    length, zero, one = sizes[axis], index_constant(0), index_constant(1)
    dynamic = [size for each, size in enumerate(sizes) if first.type.is_dynamic_dim(each)]

    def merge_runs(state: _Values) -> _Values:
        """Merges each pair of sorted runs of `width` elements."""
        width, *sources = state
        doubled = arith.addi(width, width)

        def place_next(indices: _Values, carried: _Values) -> _Values:
            *others, position = indices
            left, *targets = carried

            def at(index: ir.Value) -> _Values:
                return [*others[:axis], arith.minui(index, arith.subi(length, one)), *others[axis:]]

            start = arith.subi(position, arith.remui(position, doubled))
            middle, end = (arith.minui(arith.addi(start, step), length) for step in (width, doubled))
            left = arith.select(arith.cmpi(_Predicate.eq, position, start), start, left)
            right = arith.addi(middle, arith.subi(position, left))
            pairs = [tensor.extract(source, at(index)) for source in sources for index in (right, left)]
            (is_before,) = _inline_on_scalars(op.regions[0], pairs)
            takes_right = arith.ori(
                arith.cmpi(_Predicate.uge, left, middle),
                arith.andi(arith.cmpi(_Predicate.ult, right, end), is_before),
            )
            taken = at(arith.select(takes_right, right, left))
            moved = [
                tensor.insert(tensor.extract(source, taken), target, at(position))
                for source, target in zip(sources, targets, strict=True)
            ]
            return [arith.select(takes_right, left, arith.addi(left, one)), *moved]

        empty = [ir.Operation.create("tensor.empty", [each.type], dynamic).result for each in sources]
        _, *merged = _loop_nest([*sizes[:axis], *sizes[axis + 1 :], length], [zero, *empty], place_next)
        return [doubled, *merged]

    return _loop_while(
        [one, *op.operands], lambda state: arith.cmpi(_Predicate.ult, state[0], length), merge_runs
    )[1:]


def _scatter(op: ir.OpView) -> _Values:
    """Applies the updates in row-major order. One that falls outside the input is left out."""
    count, operands = len(op.results), list(op.operands)
    inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    if [each.type for each in inputs] != list(op.results.types):
        where = describe_location(op.location)
        raise ValueError(f"the body of stablehlo.scatter ({where}) must keep its inputs' element types")
    numbers = ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])

    def update(position: _Values, targets: _Values) -> _Values:
        index = _scatter_index(numbers, indices, position, inputs[0].type.rank)
        inside = arith.constant(ir.IntegerType.get_signless(1), 1)
        for axis, each in enumerate(index):  # compared without sign, a negative index is too large
            inside = arith.andi(inside, arith.cmpi(_Predicate.ult, each, size_of(inputs[0], axis)))

        def updated() -> _Values:
            old = [tensor.extract(target, index) for target in targets]
            new = _inline_on_scalars(
                op.regions[0], [*old, *(tensor.extract(each, position) for each in updates)]
            )
            return [tensor.insert(value, target, index) for value, target in zip(new, targets, strict=True)]

        return _branch(inside, op, updated, lambda: targets)

    return _loop_nest([size_of(updates[0], axis) for axis in range(updates[0].type.rank)], inputs, update)


def _scatter_index(
    numbers: ScatterDimensionNumbers, indices: ir.Value, position: _Values, rank: int
) -> _Values:
    """Where the update at `position` goes: `result_index` in StableHLO's specification."""
    vector_axis = numbers.index_vector_dim
    scattered = [each for axis, each in enumerate(position) if axis not in numbers.update_window_dims]
    window = (position[axis] for axis in numbers.update_window_dims)
    collapsed = {*numbers.inserted_window_dims, *numbers.input_batching_dims}
    index = [index_constant(0) if axis in collapsed else next(window) for axis in range(rank)]
    for axis, batch in zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        index[axis] = scattered[batch - (batch > vector_axis)]
    for component, axis in enumerate(numbers.scattered_dims_to_operand_dims):
        vector = [index_constant(component)] * (vector_axis < indices.type.rank)
        start = tensor.extract(indices, [*scattered[:vector_axis], *vector, *scattered[vector_axis:]])
        index[axis] = arith.addi(index[axis], _as_index(start))
    return index


def _loop_while(
    initial: _Values, condition: Callable[[_Values], ir.Value], body: Callable[[_Values], _Values]
) -> _Values:
    types = [value.type for value in initial]
    loop = scf.WhileOp(types, initial)
    before, after = loop.before.blocks.append(*types), loop.after.blocks.append(*types)
    with ir.InsertionPoint(before):
        scf.ConditionOp(condition(list(before.arguments)), before.arguments)
    with ir.InsertionPoint(after):
        scf.YieldOp(body(list(after.arguments)))
    return list(loop.results)


def _loop_nest(
    sizes: _Values, carried: _Values, body: Callable[[_Values, _Values], _Values], outer: _Values = ()
) -> _Values:
    """A loop for each size. `body` takes the indices and the carried values, and gives the next ones."""
    if not sizes:
        return body(outer, carried)
    loop = scf.ForOp(index_constant(0), sizes[0], index_constant(1), carried)
    with ir.InsertionPoint(loop.body):
        indices = [*outer, loop.induction_variable]
        scf.YieldOp(_loop_nest(sizes[1:], list(loop.inner_iter_args), body, indices))
    return list(loop.results)


def _branch(condition: ir.Value, like: ir.OpView, *sides: Callable[[], _Values]) -> _Values:
    """An scf.if with the result types of `like`."""
    branch = scf.IfOp(condition, list(like.results.types), has_else=True)
    for block, side in zip((branch.then_block, branch.else_block), sides, strict=True):
        with ir.InsertionPoint(block):
            scf.YieldOp(side())
    return list(branch.results)


def _inline(region: ir.Region, arguments: _Values = ()) -> _Values:
    """Moves a region's operations to the insertion point, and gives the values that it returned."""
    block = region.blocks[0]
    for parameter, argument in zip(block.arguments, arguments, strict=False):
        parameter.replace_all_uses_with(argument)
    *operations, terminator = block.operations
    for op in operations:
        ir.InsertionPoint.current.insert(op.detach_from_parent())
    return list(terminator.operands)


def _inline_on_scalars(region: ir.Region, scalars: _Values) -> _Values:
    """Inlines a body on tensors of rank 0 as scalar code, or each element would allocate."""
    for op in list(region.blocks[0].operations):
        if op.operation.name == "linalg.generic" and not any(getattr(v.type, "rank", 0) for v in op.operands):
            with op.location, ir.InsertionPoint(op):
                elements = [_scalar(v) if isinstance(v.type, ir.RankedTensorType) else v for v in op.operands]
                for old, new in zip(op.results, _inline(op.regions[0], elements), strict=True):
                    old.replace_all_uses_with(_as_tensor(new))
            op.erase()
    return [_scalar(each) for each in _inline(region, [_as_tensor(each) for each in scalars])]


def _scalar(value: ir.Value) -> ir.Value:
    return tensor.extract(value, [])


def _as_tensor(scalar: ir.Value) -> ir.Value:
    return tensor.from_elements(ir.RankedTensorType.get([], scalar.type), [scalar])


def _as_index(integer: ir.Value) -> ir.Value:
    if not integer.type.is_unsigned:
        return arith.index_cast(ir.IndexType.get(), integer)
    signless = builtin.unrealized_conversion_cast(
        [ir.IntegerType.get_signless(integer.type.width)], [integer]
    )
    return arith.index_castui(ir.IndexType.get(), signless)


LOWERINGS: dict[str, Callable[[ir.OpView], _Values]] = {
    "stablehlo.while": _while,
    "stablehlo.if": _if,
    "stablehlo.case": _case,
    "stablehlo.sort": _sort,
    "stablehlo.scatter": _scatter,
}
