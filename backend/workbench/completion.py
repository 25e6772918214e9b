"""Which pass lowers which operation. One table explains what is left and finishes any pipeline."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from torch_mlir import ir

from torchkiln.backend import mlir
from torchkiln.backend.workbench.catalogue import DECOMPOSE
from torchkiln.backend.workbench.context import place
from torchkiln.backend.workbench.pass_text import Pass, read_passes
from torchkiln.backend.workbench.repairs import BUFFERIZE, nested

_ROUNDS = 3  # a pass may bring back what an earlier one lowered
_PLACES = 3


class LoweringPhase(IntEnum):
    """A pass can do its work only once those of earlier phases have done theirs."""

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
class Rule:
    """The last of `passes` lowers the operations. Any before it prepare, and `tidy` clears up."""

    phase: LoweringPhase
    operations: str
    passes: str
    applies: Callable[[ir.OpView], bool] = lambda op: True
    advice: str = ""
    tidy: str = ""

    def steps(self) -> list[Pass]:
        return [nested(each, []) for each in read_passes(f"{self.passes}, {self.tidy}", [])]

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


def _has_linalg_form(op: ir.OpView) -> bool:
    owner = op.operation.parent if op.operation.name == "stablehlo.return" else op.operation
    return owner.name.removeprefix("stablehlo.") not in (
        "while",
        "if",
        "case",
        "sort",
        "scatter",
        "custom_call",
    )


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
    Rule(LoweringPhase.IMPORT, r"torch(_c)?\..*|func\.func", _TORCH, _on_torch_types),
    Rule(LoweringPhase.IMPORT, r"stablehlo\..*", _STABLEHLO, _has_linalg_form, tidy="canonicalize"),
    Rule(
        LoweringPhase.IMPORT, r"shape\.(cstr_.*|assuming.*)", "convert-shape-constraints", tidy="canonicalize"
    ),
    Rule(LoweringPhase.IMPORT, r"shape\..*", "shape-to-shape-lowering, convert-shape-to-std"),
    Rule(LoweringPhase.IMPORT, r"tosa\.transpose_conv2d", "tosa-optional-decompositions"),
    Rule(LoweringPhase.TOSA_NAMED, r"tosa\.(cond_if|while_loop|scatter|yield)", "tosa-to-scf"),
    Rule(
        LoweringPhase.TOSA_NAMED,
        _TOSA_NAMED,
        "tosa-to-linalg-named",
        advice="It must come before tosa-to-linalg.",
    ),
    Rule(LoweringPhase.TOSA, r"tosa\.(?!const|apply_scale|reshape|slice|pad$|concat).*", "tosa-to-linalg"),
    Rule(LoweringPhase.TOSA, r"tosa\.(reshape|slice|pad|concat)", "tosa-to-tensor"),
    Rule(LoweringPhase.TOSA, r"tosa\.(const|apply_scale)", "tosa-to-arith{include-apply-rescale}"),
    Rule(LoweringPhase.TOSA, r"tosa\.const_shape", "canonicalize"),
    Rule(LoweringPhase.TENSORS, r"func\.func", "stablehlo-convert-to-signless", has_sign, tidy=_DROP_CASTS),
    Rule(
        LoweringPhase.TENSORS,
        r"linalg\.softmax",
        DECOMPOSE,
        advice="It has no loops of its own: its decomposition (transform.structured.decompose_interface) "
        "belongs before bufferization.",
    ),
    Rule(
        LoweringPhase.TENSORS, r"(arith|math)\.(?!constant).*", "convert-elementwise-to-linalg", _on_tensors
    ),
    Rule(LoweringPhase.TENSORS, r"tensor\.pad", "convert-tensor-to-linalg"),
    Rule(LoweringPhase.TENSORS, r"tm_tensor\..*", "tm-tensor-bufferize", _on_tensors),
    Rule(
        LoweringPhase.TENSORS,
        r"vector\.(mask|multi_reduction)",
        "lower-vector-multi-reduction, lower-vector-mask",
    ),
    Rule(LoweringPhase.BUFFERS, r"bufferization\.to_tensor", _BUFFERIZE_BY_COPYING, _may_alias),
    Rule(LoweringPhase.BUFFERS, r"(?!tosa|stablehlo|builtin).*", str(BUFFERIZE), _on_tensors),
    Rule(LoweringPhase.LOOPS, r"bufferization\..*", "convert-bufferization-to-memref"),
    # A strided memref.copy would call a library function that the wheel lacks.
    Rule(LoweringPhase.LOOPS, r"memref\.copy", "refback-munge-memref-copy", _is_strided),
    Rule(LoweringPhase.LOOPS, r"tm_tensor\..*", "tm-tensor-to-loops"),
    Rule(LoweringPhase.LOOPS, r"linalg\..*", "convert-linalg-to-loops"),
    Rule(LoweringPhase.LOOPS, r"scf\.forall.*", "scf-forall-to-for"),
    Rule(LoweringPhase.BRANCHES, _VECTOR_LOOPS, "convert-vector-to-scf"),
    Rule(LoweringPhase.BRANCHES, r"memref\.realloc", "expand-realloc"),
    Rule(LoweringPhase.BRANCHES, r"memref\.reshape", "memref-expand"),
    Rule(LoweringPhase.BRANCHES, _VIEWS, "expand-strided-metadata"),
    Rule(LoweringPhase.BRANCHES, r"affine\..*", "lower-affine"),
    Rule(LoweringPhase.BRANCHES, r"scf\..*", "convert-scf-to-cf"),
    Rule(LoweringPhase.LLVM, r"complex\..*", "convert-complex-to-standard, convert-complex-to-llvm"),
    Rule(LoweringPhase.LLVM, r"math\.ipowi", "convert-math-to-funcs"),
    Rule(LoweringPhase.LLVM, r"math\.(erfc?|cbrt|a(sin|cos|tan)h|expm1|log1p)", "convert-math-to-libm"),
    Rule(LoweringPhase.LLVM, r"vector\..*", "convert-vector-to-llvm"),
    Rule(LoweringPhase.LLVM, r"math\..*", "convert-math-to-llvm"),
    Rule(LoweringPhase.LLVM, r"memref\..*", "finalize-memref-to-llvm"),
    Rule(LoweringPhase.LLVM, r"arith\.(ceildiv.i|floordivsi)", "arith-expand"),
    Rule(LoweringPhase.LLVM, r"arith\..*", "convert-arith-to-llvm"),
    Rule(LoweringPhase.LLVM, r"index\..*", "convert-index-to-llvm"),
    Rule(LoweringPhase.LLVM, r"func\..*", "convert-func-to-llvm"),
    Rule(LoweringPhase.LLVM, r"cf\..*", "convert-cf-to-llvm"),
    Rule(LoweringPhase.LLVM, r"ub\..*", "convert-ub-to-llvm"),
    Rule(LoweringPhase.END, r"builtin\.unrealized_conversion_cast", "reconcile-unrealized-casts"),
)
_ALSO_IN_PHASE = {
    "convert-linalg-to-affine-loops": LoweringPhase.LOOPS,
    "convert-linalg-to-parallel-loops": LoweringPhase.LOOPS,
    "buffer-deallocation-pipeline": LoweringPhase.LOOPS,
    "convert-to-llvm": LoweringPhase.LLVM,
}


def phase_of(name: str) -> LoweringPhase | None:
    """None for a pass that lowers nothing, and so may stand anywhere."""
    phases = (rule.phase for rule in RULES if rule.name == name)
    return None if name in ("canonicalize", "arith-expand") else next(phases, _ALSO_IN_PHASE.get(name))


def left_over(module: ir.Module) -> dict[str, list[ir.OpView]]:
    """The operations that are not yet LLVM's, by name."""
    found = defaultdict(list)
    for op in mlir.descendants(module.operation):
        if not (name := op.operation.name).startswith("llvm."):
            found[name].append(op)
    return found


def next_passes(module: ir.Module, before: LoweringPhase | None = None) -> Iterator[Pass]:
    """The passes that the module needs, to the end or up to a phase. Apply each before taking the next."""
    rules = [rule for rule in RULES if before is None or rule.phase < before]
    uses: dict[Rule, int] = defaultdict(int)
    while True:
        left = left_over(module)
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
        stuck = counts == {name: len(ops) for name, ops in left_over(module).items()}
        uses[rule] += _ROUNDS if stuck else 1


@dataclass(frozen=True)
class Leftover:
    operation: str
    count: int
    places: tuple[str, ...]
    rule: Rule | None

    @property
    def lowered_by(self) -> str | None:
        return self.rule.name if self.rule else None


def leftovers(module: ir.Module) -> list[Leftover]:
    """Those that must be lowered first come first."""
    found = []
    for name, ops in left_over(module).items():
        places = tuple(dict.fromkeys(filter(None, (place(op.location) for op in ops[:50]))))[:_PLACES]
        rule = next((rule for rule in RULES if rule.lowers(ops[0])), None)
        found.append(Leftover(name, len(ops), places, rule))
    return sorted(found, key=lambda each: RULES.index(each.rule) if each.rule else -1)


def explain(found: list[Leftover]) -> Iterator[str]:
    """One sentence for each pass that is needed."""
    groups = defaultdict(list)
    for each in found:
        groups[each.rule].append(each)
    for rule, group in groups.items():
        names = ", ".join(each.operation + "".join(f" ({at})" for at in each.places[:1]) for each in group)
        if rule is None:
            yield f"No pass is known to lower {names}."
        else:
            yield f"{names} need{'s' * (len(group) == 1)} {group[0].lowered_by}. {rule.advice}".strip()
