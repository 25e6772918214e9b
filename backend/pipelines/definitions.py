"""Every step from TOSA to LLVM, in order."""

import torch_mlir._mlir_libs._torchMlir  # noqa: F401 (registers torch-mlir's own passes)

from torchkiln.backend.loop_ir.program import LoopProgram
from torchkiln.backend.passes.dynamic_broadcasts import tosa_to_linalg
from torchkiln.backend.passes.long_sums import widen_long_sums
from torchkiln.backend.passes.loop_functions import outline_loop_nests
from torchkiln.backend.passes.plain_math import expand_math
from torchkiln.backend.rewrites import (
    attention,
    borders,
    checks,
    chunks,
    concatenations,
    copies,
    fusion,
    hoisting,
    layout,
    long_contractions,
    long_reductions,
    narrow_operands,
    pairs,
    results,
    roundings,
    scales,
    tied_weights,
    winograd,
)
from torchkiln.backend.schedules import tilings
from torchkiln.backend.steps import PipelineStep, passes

TO_LINALG = (
    passes("tosa-to-scf", on_functions=True),
    passes("tosa-to-linalg-named", on_functions=True),
    PipelineStep("tosa-to-linalg", tosa_to_linalg),
    passes("tosa-to-tensor,tosa-to-arith", on_functions=True),
    passes("linalg-generalize-named-ops", on_functions=True),
    PipelineStep("widen-long-sums", widen_long_sums),
    passes("convert-elementwise-to-linalg", on_functions=True),
    passes("canonicalize,cse"),
)

# The tuned pipeline reads Linalg into loop nests, applies these, and writes vector code.
OPTIMISE: tuple[PipelineStep[LoopProgram], ...] = (
    PipelineStep("fold-views", fusion.fold_views),
    PipelineStep("drop-unread", fusion.drop_unread),
    PipelineStep("assemble-results", results.assemble_results, optional=True),
    PipelineStep("share-borders", borders.share_borders, optional=True),
    PipelineStep("find-constants", hoisting.find_constants, optional=True),
    PipelineStep("prepare-dots", narrow_operands.prepare_dots, optional=True),
    PipelineStep("fuse-elementwise", fusion.fuse_elementwise, optional=True),
    PipelineStep("read-parts", concatenations.read_parts, optional=True),
    PipelineStep("fuse-epilogues", fusion.fuse_epilogues, optional=True),
    PipelineStep("fuse-attention", attention.fuse_attention, optional=True),
    PipelineStep("forward-copies", copies.forward_copies, optional=True),
    PipelineStep("keep-weights-narrow", narrow_operands.keep_weights_narrow, optional=True),
    PipelineStep("simplify-roundings", roundings.simplify_roundings, optional=True),
    PipelineStep("update-in-place", results.update_in_place, optional=True),
    PipelineStep("screen-checks", checks.screen_checks, optional=True),
    PipelineStep("fold-scales", scales.fold_scales, optional=True),
    PipelineStep("winograd", winograd.use_winograd, optional=True),
    PipelineStep("split-long-contractions", long_contractions.split_long_contractions, optional=True),
    PipelineStep("split-off-preparation", hoisting.split_off_preparation),
    PipelineStep("choose-layouts", layout.choose_layouts),
    PipelineStep("split-long-reductions", long_reductions.split_long_reductions, optional=True),
    PipelineStep("unroll-pairs", pairs.unroll_pairs, optional=True),
    PipelineStep("pack-operands", tied_weights.pack_and_share, optional=True),
    PipelineStep("hoist-expressions", hoisting.hoist_expressions, optional=True),
    PipelineStep("form-kernels", chunks.form_kernels),
    PipelineStep("fuse-chunks", chunks.fuse_chunks, optional=True),
    PipelineStep("fill-borders", borders.fill_borders),
    PipelineStep("vectorise", tilings.vectorise, optional=True),
)

VECTORS_TO_LLVM = (
    passes("arith-expand"),
    passes("convert-scf-to-cf,convert-vector-to-llvm,convert-to-llvm,reconcile-unrealized-casts"),
)

# The reference pipeline applies these instead.
TO_LOOPS = (
    passes("convert-tensor-to-linalg"),
    passes(
        "one-shot-bufferize{bufferize-function-boundaries "
        "function-boundary-type-conversion=identity-layout-map allow-return-allocs-from-loops}"
    ),
    passes("buffer-deallocation-pipeline,convert-bufferization-to-memref"),
    # A strided memref.copy would call a library function that the wheel lacks.
    passes("refback-munge-memref-copy", on_functions=True),
    PipelineStep("outline-loop-nests", outline_loop_nests),
    passes("convert-linalg-to-loops,memref-expand", on_functions=True),
    passes("expand-strided-metadata,lower-affine,convert-scf-to-cf"),
)

LOOPS_TO_LLVM = (
    PipelineStep("expand-math", expand_math),
    passes("convert-math-to-libm"),
    passes("convert-math-to-funcs"),
    *VECTORS_TO_LLVM,
)
