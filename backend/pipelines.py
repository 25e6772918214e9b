"""Every step from TOSA to LLVM, in order."""

import torch_mlir._mlir_libs._torchMlir  # noqa: F401 (registers torch-mlir's own passes)

from torchkiln.backend.steps import passes

TO_LINALG = (
    passes("tosa-to-scf", on_functions=True),
    passes("tosa-to-linalg-named", on_functions=True),
    passes("tosa-to-linalg", on_functions=True),
    passes("tosa-to-tensor,tosa-to-arith", on_functions=True),
    passes("convert-elementwise-to-linalg,linalg-generalize-named-ops", on_functions=True),
    passes("canonicalize,cse"),
)

TO_LOOPS = (
    passes("convert-tensor-to-linalg"),
    passes(
        "one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map allow-return-allocs-from-loops}"
    ),
    passes("buffer-deallocation-pipeline,convert-bufferization-to-memref"),
    # A strided memref.copy would call a library function that the wheel lacks.
    passes("refback-munge-memref-copy", on_functions=True),
    passes("convert-linalg-to-loops,memref-expand", on_functions=True),
    passes("expand-strided-metadata,lower-affine,convert-scf-to-cf"),
)

TO_LLVM = (
    passes("math-extend-to-supported-types,math-expand-ops{ops=rsqrt},convert-math-to-libm"),
    passes("arith-expand"),
    passes("convert-scf-to-cf,convert-vector-to-llvm,convert-to-llvm,reconcile-unrealized-casts"),
)
