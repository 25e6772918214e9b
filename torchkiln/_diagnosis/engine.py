"""One whole diagnosis. The API, the CLI and the service all come here."""

import dataclasses
from pathlib import Path

import torch
from torch import fx

from torchkiln._build import Build, OnStage, build, compile_lowered
from torchkiln._compiled import CompiledModel
from torchkiln._diagnosis import wording
from torchkiln._diagnosis.locating import Finding, locate, place_of
from torchkiln._diagnosis.narrowing import Narrower
from torchkiln._diagnosis.observing import Observed, observe
from torchkiln._diagnosis.reference import Reference, nearer
from torchkiln._diagnosis.report import Diagnosis, Divergence, Error, NodeReport
from torchkiln._dtypes import dtype_name
from torchkiln._errors import TorchKilnError
from torchkiln._inputs.generated import variations
from torchkiln._measure.timing import torch_threads
from torchkiln._parity.check import CallResult, ParityChecker
from torchkiln._parity.judge import Tolerance
from torchkiln._run import RunRequest, open_job
from torchkiln._schemas.options import Limits, RunOptions
from torchkiln._schemas.report import Parity
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.program.evaluation import leaves
from torchkiln.frontend.program.structure import Call


def diagnose_files(
    model: Path,
    inputs: Path | None,
    options: RunOptions,
    *,
    limits: Limits | None = None,
    cache_dir: Path | None = None,
    on_stage: OnStage = lambda stage: None,
) -> Diagnosis:
    with torch_threads(options.threads):
        job = open_job(model, inputs, options, limits or Limits(), on_stage=on_stage)
    return diagnose_job(job, options, limits=limits, cache_dir=cache_dir, on_stage=on_stage)


def diagnose_job(
    job: RunRequest,
    options: RunOptions,
    *,
    limits: Limits | None = None,
    cache_dir: Path | None = None,
    on_stage: OnStage = lambda stage: None,
) -> Diagnosis:
    """Only the real build uses `cache_dir`: the others would fill it with code that nobody runs again."""
    with torch_threads(options.threads) as threads:
        backend = CompileOptions(pipeline=options.pipeline, cache_dir=cache_dir)
        built = build(job.model, job.call, backend, job.dynamic_shapes, limits, on_stage)
        on_stage("parity")
        return _diagnose(job, options, built, threads)


def _diagnose(job: RunRequest, options: RunOptions, built: Build, threads: int) -> Diagnosis:
    backend, tolerance = (
        CompileOptions(pipeline=options.pipeline),
        Tolerance.given(options.rtol, options.atol),
    )
    compiled = CompiledModel(built, threads)
    checker = ParityChecker(job.model, compiled, tolerance)
    input_name, call, parity = _choose_input(checker, job.call, options)
    reference = Reference(built.program, call)
    seen = observe(reference, compiled, backend, threads, tolerance)

    def whole_fails(other: CompileOptions) -> bool:
        rebuilt = dataclasses.replace(built, executable=compile_lowered(built.lowered, other))
        return _judge(ParityChecker(job.model, CompiledModel(rebuilt, threads), None), call).verdict == "fail"

    finding = None
    if parity.verdict == "fail":
        narrower = Narrower(reference, backend, threads, tolerance)
        finding = _capture_fault(reference, checker, call) or locate(seen, narrower, whole_fails)
    first, hidden = (finding.divergence, finding.hidden) if finding else (None, False)
    nodes = [_row(node, reference, seen, hidden) for node in reference.nodes]
    piece = finding.piece if finding and finding.piece and finding.piece.is_exportable else None
    diagnosis = Diagnosis(
        summary=wording.summary(parity, first, len(nodes)),
        verdict=parity.verdict,
        first_divergence=first,
        nodes=nodes,
        method="kernel_boundaries" if hidden else "nodes",
        input=input_name,
        has_subgraph=piece is not None,
        notes=wording.notes(first, nodes, hidden, input_name),
    )
    diagnosis._subgraph = piece.exported() if piece else None
    return diagnosis


def _judge(checker: ParityChecker, call: Call) -> Parity:
    eager = checker.run_eager(call)
    return checker.judge(call, checker.run_compiled(call), eager, summarise=False)


def _choose_input(checker: ParityChecker, call: Call, options: RunOptions) -> tuple[str, Call, Parity]:
    """The given input, unless it passes and one of the run's trials fails."""
    given = _judge(checker, call)
    failed = []
    for name, trial in variations(call, options) if given.verdict != "fail" else ():
        try:
            parity = _judge(checker, trial)
        except TorchKilnError:  # A side that raises gives no values to compare.
            continue
        if parity.verdict == "fail":
            failed.append((name, trial, parity))
    return max(failed, key=lambda found: found[2].max_rel_error, default=("given", call, given))


def _capture_fault(reference: Reference, checker: ParityChecker, call: Call) -> Finding | None:
    """The graph stands for eager at every node, so first it must agree with the model itself."""
    program = reference.program
    results = [reference.eager[node] for node in program.results]
    tensors = [tensor.clone() for tensor in reference.tensors]
    graph = CallResult(leaves(program.signature.rebuild(results, tensors)), tensors)
    judged = checker.judge(call, graph, checker.run_eager(call), summarise=False).outputs
    for value, output in zip(graph.outputs, judged, strict=False):
        node = next(
            (node for node, result in zip(program.results, results, strict=True) if result is value), None
        )
        # A tolerance of zero also sees the rounding between eager's fused layers and their parts.
        if node and output.verdict == "fail" and (output.max_rel_error > 1e-3 or not output.max_abs_error):
            sizes = output.model_dump(include={"max_abs_error", "max_rel_error", "mismatched"})
            error = Error(**sizes, diverges=True)
            return Finding(
                Divergence(**dict(place_of(node)), error=error, nearer_float64=None, blame="capture")
            )
    return None


def _row(node: fx.Node, reference: Reference, seen: Observed, hidden: bool) -> NodeReport:
    eager: torch.Tensor = reference.eager[node]
    compiled = seen.stored if hidden else seen.exposed
    ours = theirs = side = None
    if node in compiled.values:
        ours, theirs, side = nearer(compiled.values[node], eager, reference.float64.get(node))
    return NodeReport(
        **dict(place_of(node)),
        dtype=dtype_name(eager.dtype),
        shape=list(eager.shape),
        accumulated=compiled.errors.get(node),
        local=seen.alone.errors.get(node),
        compiled_vs_float64=ours,
        eager_vs_float64=theirs,
        nearer_float64=side,
        kernel=seen.kernels.get(node),
    )
