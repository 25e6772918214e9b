"""Run a diagnosis, for the Python API, the command line and the service."""

import dataclasses
from pathlib import Path

import torch
from torch import fx

from torchkiln._bound import BoundModel
from torchkiln._build import Build, OnStage, build, compile_lowered
from torchkiln._diagnosis import messages
from torchkiln._diagnosis.locate import Finding, locate, location_of
from torchkiln._diagnosis.minimise import Minimiser
from torchkiln._diagnosis.observe import Observations, observe
from torchkiln._diagnosis.reference import EagerValues, nearer
from torchkiln._diagnosis.report import Diagnosis, Divergence, Error, NodeReport
from torchkiln._dtypes import dtype_name
from torchkiln._errors import TorchKilnError
from torchkiln._inputs.generated import variations
from torchkiln._measure.timing import torch_threads
from torchkiln._parity.check import CallResult, ParityChecker
from torchkiln._parity.dataset import check_dataset
from torchkiln._parity.saved_tolerance import tolerance_files
from torchkiln._run import RunRequest, backend_options, open_job
from torchkiln._schemas.options import Limits, RunOptions
from torchkiln._schemas.report import Parity
from torchkiln._versions import Versions
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.program.evaluation import leaves
from torchkiln.frontend.program.structure import Call

_EXACT_ONLY = (
    "A diagnosis examines the exact build. The report of a run with precision 'auto' gives the error that "
    "lowering each layer adds."
)


def diagnose_files(
    model: Path,
    inputs: Path | None,
    options: RunOptions,
    *,
    dataset: Path | None = None,
    limits: Limits | None = None,
    cache_dir: Path | None = None,
    on_stage: OnStage = lambda stage: None,
) -> Diagnosis:
    with torch_threads(options.threads):
        job = open_job(model, inputs, options, limits or Limits(), on_stage=on_stage, dataset=dataset)
    return diagnose_job(job, options, limits=limits, cache_dir=cache_dir, on_stage=on_stage)


def diagnose_job(
    job: RunRequest,
    options: RunOptions,
    *,
    limits: Limits | None = None,
    cache_dir: Path | None = None,
    on_stage: OnStage = lambda stage: None,
) -> Diagnosis:
    """Diagnose a loaded model. Only the real build is cached, since the others are never run again."""
    with torch_threads(options.threads) as threads:
        backend = backend_options(options, cache_dir)
        built = build(job.model, job.call, backend, job.dynamic_shapes, limits, on_stage)
        on_stage("parity")
        return _diagnose(job, options, built, threads)


def _diagnose(job: RunRequest, options: RunOptions, built: Build, threads: int) -> Diagnosis:
    backend, tolerance = backend_options(options), job.tolerance(options)
    checker = ParityChecker(job.model, Versions(built, threads), tolerance)
    input_name, call, parity = _choose_input(checker, job, options)
    checker = checker.for_call(call)
    compiled, built = checker.compiled, checker.compiled.build
    reference = EagerValues(built.program, call, checker.ties)
    observed = observe(reference, compiled, backend, threads, tolerance)

    def model_fails(other: CompileOptions) -> bool:
        rebuilt = dataclasses.replace(built, executable=compile_lowered(built.lowered, other), options=other)
        return ParityChecker(job.model, BoundModel(rebuilt, threads), None).check(call).verdict == "fail"

    finding = None
    if parity.verdict == "fail":
        minimiser = Minimiser(reference, backend, threads, tolerance)
        finding = _capture_fault(reference, checker, call) or locate(observed, minimiser, model_fails)
    first, only_when_fused = (finding.divergence, finding.only_when_fused) if finding else (None, False)
    nodes = [_node_report(node, reference, observed, only_when_fused) for node in reference.nodes]
    subgraph = finding.subgraph if finding and finding.subgraph and finding.subgraph.is_exportable else None
    diagnosis = Diagnosis(
        summary=messages.summary(parity, first, len(nodes)),
        verdict=parity.verdict,
        first_divergence=first,
        nodes=nodes,
        method="kernel_boundaries" if only_when_fused else "nodes",
        input=input_name,
        has_subgraph=subgraph is not None,
        notes=[*messages.notes(first, nodes, only_when_fused, input_name), *job.tolerance_notes(options)]
        + [_EXACT_ONLY] * bool(options.plan or options.precision != "exact"),
    )
    diagnosis._subgraph = subgraph.exported(tolerance_files(tolerance)) if subgraph else None
    return diagnosis


def _choose_input(checker: ParityChecker, job: RunRequest, options: RunOptions) -> tuple[str, Call, Parity]:
    """The input to diagnose: the given one, unless it passes and a trial or a sample fails."""
    call, given = job.call, checker.check(job.call)
    if given.verdict == "fail":
        return "given", call, given
    others = list(variations(call, options))
    if job.dataset:
        others += [(each.sample.name, each.sample.call) for each in check_dataset(checker, job.dataset).worst]
    failed = []
    for name, trial in others:
        try:
            parity = checker.check(trial)
        except TorchKilnError:  # A side that raises gives no values to compare.
            continue
        if parity.verdict == "fail":
            failed.append((name, trial, parity))
    return max(failed, key=lambda found: found[2].max_rel_error, default=("given", call, given))


def _capture_fault(reference: EagerValues, checker: ParityChecker, call: Call) -> Finding | None:
    """Check the captured graph against the model, since each node is then compared with that graph."""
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
                Divergence(**dict(location_of(node)), error=error, nearer_float64=None, blame="capture")
            )
    return None


def _node_report(
    node: fx.Node, reference: EagerValues, observed: Observations, only_when_fused: bool
) -> NodeReport:
    eager: torch.Tensor = reference.eager[node]
    compiled = observed.fused if only_when_fused else observed.unfused
    ours = theirs = side = None
    if node in compiled.values:
        ours, theirs, side = nearer(compiled.values[node], eager, reference.float64.get(node))
    return NodeReport(
        **dict(location_of(node)),
        dtype=dtype_name(eager.dtype),
        shape=list(eager.shape),
        accumulated=compiled.errors.get(node),
        local=observed.isolated.errors.get(node),
        compiled_vs_float64=ours,
        eager_vs_float64=theirs,
        nearer_float64=side,
        kernel=observed.kernels.get(node),
    )
