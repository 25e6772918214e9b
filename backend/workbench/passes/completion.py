"""The table of which pass lowers which operation. It explains leftovers and completes pipelines."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from torch_mlir import ir

from torchkiln.backend import mlir
from torchkiln.backend.workbench.catalogue import DECOMPOSE, STABLEHLO_TO_SCF
from torchkiln.backend.workbench.context import describe_location
from torchkiln.backend.workbench.passes.parsing import Pass, read_passes
from torchkiln.backend.workbench.passes.repairs import BUFFERIZE, nested
from torchkiln.backend.workbench.passes.stablehlo_to_scf import LOWERINGS

_ROUNDS = 3  # a pass may bring back what an earlier one lowered
_MOST_LOCATIONS = 3


class Phase(IntEnum):
    """The order of lowering. A pass works only after the passes of earlier phases have run."""

    IMPORT = 0
    TOSA_NAMED = 1
    TOSA = 2
    TENSORS = 3
    BUFFERS = 4
    LOOPS = 5
    BRANCHES = 6
    LLVM = 7
    END = 8


@dataclass(frozen=True)
class PassRule:
    """The passes for some operations: the last lowers them, earlier ones prepare, `cleanup` follows."""

    phase: Phase
    operations: str
    passes: str
    applies: Callable[[ir.OpView], bool] = lambda op: True
    advice: str = ""
    cleanup: str = ""

    def steps(self) -> list[Pass]:
        return [nested(each, []) for each in read_passes(f"{self.passes}, {self.cleanup}", [])]

    @property
    def name(self) -> str:
        return read_passes(self.passes, [])[-1].name

    def lowers(self, op: ir.OpView) -> bool:
        return bool(re.fullmatch(self.operations, op.operation.name)) and self.applies(op)


def _types(op: ir.OpView) -> list[ir.Type]:
    if op.operation.name == "func.func":
        return [*op.type.inputs, *op.type.results]
    return [value.type for value in (*op.operands, *op.results)]


def _on_tensors(op: ir.OpView) -> bool:
    return any(isinstance(kind, ir.RankedTensorType | ir.UnrankedTensorType) for kind in _types(op))


def _on_torch_types(op: ir.OpView) -> bool:
    return any(str(kind).startswith("!torch.") for kind in _types(op))


def has_sign(op: ir.OpView) -> bool:
    elements = (getattr(kind, "element_type", kind) for kind in _types(op))
    return any(isinstance(element, ir.IntegerType) and not element.is_signless for element in elements)


def _owner_name(op: ir.OpView) -> str:
    """The operation's name, or for a terminator that of the operation whose body it ends."""
    return str((op.operation.parent if op.operation.name == "stablehlo.return" else op.operation).name)


def _has_linalg_form(op: ir.OpView) -> bool:
    return _owner_name(op) not in (
        *LOWERINGS,
        "stablehlo.custom_call",
        "stablehlo.tuple",
        "stablehlo.get_tuple_element",
    )


def _has_scf_form(op: ir.OpView) -> bool:
    return _owner_name(op) in LOWERINGS


def _may_alias(op: ir.OpView) -> bool:
    return "restrict" not in op.attributes


def _is_strided(op: ir.OpView) -> bool:
    return any(isinstance(getattr(kind, "layout", None), ir.StridedLayoutAttr) for kind in _types(op))


_TORCH = "torchdynamo-export-to-torch-backend-pipeline, torch-backend-to-linalg-on-tensors-backend-pipeline"
_STABLEHLO = "stablehlo-legalize-deprecated-ops, stablehlo-legalize-to-linalg"
_TOSA_NAMED = r"tosa\.(conv2d|conv3d|depthwise_conv2d|matmul|(max|avg)_pool2d|transpose)"
_VIEWS = r"memref\.(subview|expand_shape|collapse_shape)"
_BUFFERIZE_BY_COPYING = str(Pass(BUFFERIZE.name, f"{BUFFERIZE.options} copy-before-write"))
_DROP_CASTS = "reconcile-unrealized-casts, canonicalize"
_VECTOR_LOOPS = r"vector\.transfer_(read|write)"

RULES = (
    PassRule(Phase.IMPORT, r"torch(_c)?\..*|func\.func", _TORCH, _on_torch_types),
    PassRule(Phase.IMPORT, r"stablehlo\..*", _STABLEHLO, _has_linalg_form, cleanup="canonicalize"),
    PassRule(Phase.IMPORT, r"stablehlo\..*", STABLEHLO_TO_SCF, _has_scf_form, cleanup="canonicalize"),
    PassRule(
        Phase.IMPORT, r"shape\.(cstr_.*|assuming.*)", "convert-shape-constraints", cleanup="canonicalize"
    ),
    PassRule(Phase.IMPORT, r"shape\..*", "shape-to-shape-lowering, convert-shape-to-std"),
    PassRule(Phase.IMPORT, r"tosa\.transpose_conv2d", "tosa-optional-decompositions"),
    PassRule(Phase.TOSA_NAMED, r"tosa\.(cond_if|while_loop|scatter|yield)", "tosa-to-scf"),
    PassRule(
        Phase.TOSA_NAMED, _TOSA_NAMED, "tosa-to-linalg-named", advice="It must come before tosa-to-linalg."
    ),
    PassRule(Phase.TOSA, r"tosa\.(?!const|apply_scale|reshape|slice|pad$|concat).*", "tosa-to-linalg"),
    PassRule(Phase.TOSA, r"tosa\.(reshape|slice|pad|concat)", "tosa-to-tensor"),
    PassRule(Phase.TOSA, r"tosa\.(const|apply_scale)", "tosa-to-arith{include-apply-rescale}"),
    PassRule(Phase.TOSA, r"tosa\.const_shape", "canonicalize"),
    PassRule(
        Phase.TENSORS, r"(?!tosa|stablehlo).*", "stablehlo-convert-to-signless", has_sign, cleanup=_DROP_CASTS
    ),
    PassRule(
        Phase.TENSORS,
        r"linalg\.softmax",
        DECOMPOSE,
        advice="It has no loops of its own: its decomposition (transform.structured.decompose_interface) "
        "belongs before bufferization.",
    ),
    PassRule(Phase.TENSORS, r"(arith|math)\.(?!constant).*", "convert-elementwise-to-linalg", _on_tensors),
    PassRule(Phase.TENSORS, r"tensor\.pad", "convert-tensor-to-linalg"),
    PassRule(Phase.TENSORS, r"tm_tensor\..*", "tm-tensor-bufferize", _on_tensors),
    PassRule(
        Phase.TENSORS, r"vector\.(mask|multi_reduction)", "lower-vector-multi-reduction, lower-vector-mask"
    ),
    PassRule(Phase.BUFFERS, r"bufferization\.to_tensor", _BUFFERIZE_BY_COPYING, _may_alias),
    PassRule(Phase.BUFFERS, r"(?!tosa|stablehlo|builtin).*", str(BUFFERIZE), _on_tensors),
    PassRule(Phase.LOOPS, r"bufferization\..*", "convert-bufferization-to-memref"),
    # A strided memref.copy would call a library function that the wheel lacks.
    PassRule(Phase.LOOPS, r"memref\.copy", "refback-munge-memref-copy", _is_strided),
    PassRule(Phase.LOOPS, r"tm_tensor\..*", "tm-tensor-to-loops"),
    PassRule(Phase.LOOPS, r"linalg\..*", "convert-linalg-to-loops"),
    PassRule(Phase.LOOPS, r"scf\.forall.*", "scf-forall-to-for"),
    PassRule(Phase.BRANCHES, _VECTOR_LOOPS, "convert-vector-to-scf"),
    PassRule(Phase.BRANCHES, r"memref\.realloc", "expand-realloc"),
    PassRule(Phase.BRANCHES, r"memref\.reshape", "memref-expand"),
    PassRule(Phase.BRANCHES, _VIEWS, "expand-strided-metadata"),
    PassRule(Phase.BRANCHES, r"affine\..*", "lower-affine"),
    PassRule(Phase.BRANCHES, r"scf\..*", "convert-scf-to-cf"),
    PassRule(Phase.LLVM, r"complex\..*", "convert-complex-to-standard, convert-complex-to-llvm"),
    PassRule(Phase.LLVM, r"math\.ipowi", "convert-math-to-funcs"),
    PassRule(Phase.LLVM, r"math\.(erfc?|cbrt|a(sin|cos|tan)h|expm1|log1p)", "convert-math-to-libm"),
    PassRule(Phase.LLVM, r"vector\..*", "convert-vector-to-llvm"),
    PassRule(Phase.LLVM, r"math\..*", "convert-math-to-llvm"),
    PassRule(Phase.LLVM, r"memref\..*", "finalize-memref-to-llvm"),
    PassRule(Phase.LLVM, r"arith\.(ceildiv.i|floordivsi)", "arith-expand"),
    PassRule(Phase.LLVM, r"arith\..*", "convert-arith-to-llvm"),
    PassRule(Phase.LLVM, r"index\..*", "convert-index-to-llvm"),
    PassRule(Phase.LLVM, r"func\..*", "convert-func-to-llvm"),
    PassRule(Phase.LLVM, r"cf\..*", "convert-cf-to-llvm"),
    PassRule(Phase.LLVM, r"ub\..*", "convert-ub-to-llvm"),
    PassRule(Phase.END, r"builtin\.unrealized_conversion_cast", "reconcile-unrealized-casts"),
)
_ALSO_IN_PHASE = {
    "convert-linalg-to-affine-loops": Phase.LOOPS,
    "convert-linalg-to-parallel-loops": Phase.LOOPS,
    "buffer-deallocation-pipeline": Phase.LOOPS,
    "convert-to-llvm": Phase.LLVM,
}


def phase_of(name: str) -> Phase | None:
    """The phase of a pass, or None if it lowers nothing and so may stand anywhere."""
    phases = (rule.phase for rule in RULES if rule.name == name)
    return None if name in ("canonicalize", "arith-expand") else next(phases, _ALSO_IN_PHASE.get(name))


def unlowered(module: ir.Module) -> dict[str, list[ir.OpView]]:
    """The operations that are not yet LLVM's, by name."""
    found = defaultdict(list)
    for op in mlir.descendants(module.operation):
        if not (name := op.operation.name).startswith("llvm."):
            found[name].append(op)
    return found


def next_passes(module: ir.Module, before: Phase | None = None) -> Iterator[Pass]:
    """The passes that the module needs, to the end or up to a phase. Apply each before taking the next."""
    rules = [rule for rule in RULES if before is None or rule.phase < before]
    uses: dict[PassRule, int] = defaultdict(int)
    while True:
        left = unlowered(module)
        needed = (
            rule
            for rule in rules
            for name, ops in left.items()
            if uses[rule] < _ROUNDS and re.fullmatch(rule.operations, name) and any(map(rule.applies, ops))
        )
        if (rule := next(needed, None)) is None:
            return
        counts = {name: len(ops) for name, ops in left.items()}
        yield from rule.steps()
        stuck = counts == {name: len(ops) for name, ops in unlowered(module).items()}
        uses[rule] += _ROUNDS if stuck else 1


@dataclass(frozen=True)
class Leftover:
    """Operations of one name that did not reach LLVM."""

    operation: str
    count: int
    locations: tuple[str, ...]
    rule: PassRule | None

    @property
    def lowered_by(self) -> str | None:
        return self.rule.name if self.rule else None


def leftovers(module: ir.Module) -> list[Leftover]:
    """The operations not yet lowered, grouped by name, in the order in which they must be lowered."""
    found = []
    for name, ops in unlowered(module).items():
        locations = tuple(dict.fromkeys(filter(None, (describe_location(op.location) for op in ops[:50]))))[
            :_MOST_LOCATIONS
        ]
        rule = next((rule for rule in RULES if rule.lowers(ops[0])), None)
        found.append(Leftover(name, len(ops), locations, rule))
    return sorted(found, key=lambda each: RULES.index(each.rule) if each.rule else -1)


def explain(found: list[Leftover]) -> Iterator[str]:
    """One sentence for each pass that is needed."""
    groups = defaultdict(list)
    for each in found:
        groups[each.rule].append(each)
    for rule, group in groups.items():
        names = ", ".join(each.operation + "".join(f" ({at})" for at in each.locations[:1]) for each in group)
        if rule is None:
            yield f"No pass is known to lower {names}."
        else:
            yield f"{names} need{'s' * (len(group) == 1)} {group[0].lowered_by}. {rule.advice}".strip()
