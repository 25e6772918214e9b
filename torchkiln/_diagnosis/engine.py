"""One whole diagnosis. The API, the CLI and the service all come here."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import fx

from torchkiln._build import Build, OnStage, build
from torchkiln._compiled import CompiledModel
from torchkiln._diagnosis import wording
from torchkiln._diagnosis.narrowing import Narrower, blame
from torchkiln._diagnosis.observing import Observed, observe
from torchkiln._diagnosis.pieces import producer
from torchkiln._diagnosis.reference import Reference, nearer
from torchkiln._diagnosis.report import Blame, Diagnosis, Divergence, Error, NodeReport, Place
from torchkiln._errors import TorchKilnError
from torchkiln._inputs.generated import variations
from torchkiln._options import Limits, RunOptions
from torchkiln._parity.check import Checker, Side
from torchkiln._parity.judge import Tolerance
from torchkiln._report import Parity
from torchkiln._run import Job, open_job
from torchkiln._timing import torch_threads
from torchkiln._values import dtype_name
from torchkiln.backend.compiler import compile_module
from torchkiln.backend.options import Options
from torchkiln.frontend.evaluation import evaluate, leaves
from torchkiln.frontend.model import Call
from torchkiln.frontend.program import origin_of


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
    job: Job,
    options: RunOptions,
    *,
    limits: Limits | None = None,
    cache_dir: Path | None = None,
    on_stage: OnStage = lambda stage: None,
) -> Diagnosis:
    """Only the real build uses `cache_dir`: the others would fill it with code that nobody runs again."""
    with torch_threads(options.threads) as threads:
        backend = Options(pipeline=options.pipeline)
        cached = dataclasses.replace(backend, cache_dir=cache_dir)
        built = build(job.model, job.call, cached, job.dynamic_shapes, limits, on_stage)
        on_stage("parity")
        return _Investigation(job, options, built, backend, threads).report()


@dataclass(frozen=True)
class _Suspect:
    """The last of `span` diverges. `alone` means that it does so by itself, and `drift` that it only inherits."""

    span: Sequence[fx.Node]
    error: Error
    value: torch.Tensor
    alone: bool = False
    drift: bool = False


class _Investigation:
    def __init__(self, job: Job, options: RunOptions, built: Build, backend: Options, threads: int) -> None:
        self._job, self._built, self._backend, self._threads = job, built, backend, threads
        self._tolerance = Tolerance.given(options.rtol, options.atol)
        compiled = CompiledModel(built, threads)
        self._checker = Checker(job.model, compiled, self._tolerance)
        self._input, self._call, self._parity = self._choose_input(options)
        program = built.program
        inputs = program.signature.flatten(self._call.args, self._call.kwargs)
        self._reference = Reference(
            program, [t.detach().clone() for t in (*inputs, *(w.read() for w in program.state))]
        )
        self._seen: Observed = observe(self._reference, compiled, backend, threads)
        self._local = {
            node: self._reference.added([node], value, self._tolerance)
            for node, value in self._seen.alone.items()
        }
        self._exposed = self._accumulated(self._seen.exposed)

    def _judge(self, checker: Checker, call: Call) -> Parity:
        return checker.judge(call, checker.run_compiled(call), checker.run_eager(call), summarise=False)

    def _choose_input(self, options: RunOptions) -> tuple[str, Call, Parity]:
        """The given input, unless it passes and one of the run's trials fails."""
        given = self._judge(self._checker, self._job.call)
        failed = []
        for name, call in variations(self._job.call, options) if given.verdict != "fail" else ():
            try:
                parity = self._judge(self._checker, call)
            except TorchKilnError:  # A side that raises gives no values to compare.
                continue
            if parity.verdict == "fail":
                failed.append((name, call, parity))
        return max(failed, key=lambda trial: trial[2].max_rel_error, default=("given", self._job.call, given))

    def _accumulated(self, values: Mapping[fx.Node, torch.Tensor]) -> dict[fx.Node, Error]:
        nodes = (node for node in self._reference.nodes if node in values)
        return {node: self._reference.accumulated(node, values[node], self._tolerance) for node in nodes}

    def report(self) -> Diagnosis:
        suspect = self._suspect() if self._parity.verdict == "fail" else None
        hidden = suspect is not None and not suspect.alone and not self._shows_when_exposed(suspect)
        divergence, subgraph = self._explain(suspect) if suspect else (self._capture_fault(), None)
        values = self._seen.stored if hidden else self._seen.exposed
        errors = self._accumulated(values) if hidden else self._exposed
        nodes = [self._row(node, values.get(node), errors.get(node)) for node in self._reference.nodes]
        diagnosis = Diagnosis(
            summary=wording.summary(self._parity, divergence, len(nodes)),
            verdict=self._parity.verdict,
            first_divergence=divergence,
            nodes=nodes,
            method="kernel_boundaries" if hidden else "nodes",
            input=self._input,
            has_subgraph=subgraph is not None,
            notes=wording.notes(divergence, nodes, hidden, self._input),
        )
        diagnosis._subgraph = subgraph
        return diagnosis

    def _shows_when_exposed(self, suspect: _Suspect) -> bool:
        return self._exposed[suspect.span[-1]].diverges

    def _suspect(self) -> _Suspect | None:
        """The earliest fault. Mere drift counts if nothing else does, or if the run set its own tolerance."""
        seen, reference = self._seen, self._reference
        alone = (_Suspect([n], e, seen.alone[n], alone=True) for n, e in self._local.items() if e.diverges)
        wrong = reference.wrong_at_boundaries(seen.stored, self._tolerance)
        fused = (_Suspect(span, error, seen.stored[span[-1]]) for span, error in wrong)
        suspects = [found for found in (next(alone, None), next(fused, None)) if found]
        if self._tolerance or not suspects:
            for values, errors in (
                (seen.exposed, self._exposed),
                (seen.stored, self._accumulated(seen.stored)),
            ):
                drifted = [node for node, error in errors.items() if error.diverges]
                suspects += [_Suspect([node], errors[node], values[node], drift=True) for node in drifted[:1]]
        return min(suspects, key=lambda suspect: reference.nodes.index(suspect.span[-1]), default=None)

    def _explain(self, suspect: _Suspect) -> tuple[Divergence, bytes | None]:
        reference = self._reference
        narrower = Narrower(reference, self._backend, self._threads, self._tolerance)
        span = reference.cone(suspect.span, reference.nodes) if suspect.drift else suspect.span
        if suspect.drift:  # Drift has no culprit to narrow down to: it needs all that came before.
            smallest = list(span) if narrower.fails(span) else None
        else:
            smallest = narrower.smallest(span)
        node, error, value = span[-1], suspect.error, suspect.value
        if smallest and not suspect.drift and not suspect.alone:
            node = smallest[-1]
            value = narrower.piece(smallest).run(self._backend, self._threads)[node]
            error = reference.added(reference.cone([node], smallest), value, self._tolerance)
        exact = reference.exact(reference.cone([node], smallest)) if smallest else reference.float64.get(node)
        cause: Blame = "rounding"
        step = None
        # A value that only the run's own tolerance fails is not wrong.
        if not suspect.drift and (not self._tolerance or self._is_fault(node, value, smallest)):
            strict = dataclasses.replace(narrower, tolerance=None)
            cause, step = blame(
                (lambda o: strict.fails(smallest, o)) if smallest else self._whole_fails, self._backend
            )
        divergence = Divergence(
            **_place(node).model_dump(),
            error=error,
            nearer_float64=nearer(value, reference.eager[node], exact)[2],
            blame=cause,
            step=step,
            kernel=self._seen.kernels.get(node),
            subgraph=[member.name for member in smallest or ()],
        )
        return divergence, narrower.piece(smallest).exported() if smallest else None

    def _is_fault(self, node: fx.Node, value: torch.Tensor, smallest: Sequence[fx.Node] | None) -> bool:
        if smallest is None:
            return self._reference.accumulated(node, value, None).diverges
        return self._reference.added(self._reference.cone([node], smallest), value, None).diverges

    def _whole_fails(self, options: Options) -> bool:
        built = dataclasses.replace(self._built, executable=compile_module(self._built.lowered.mlir, options))
        checker = Checker(self._job.model, CompiledModel(built, self._threads), None)
        return self._judge(checker, self._call).verdict == "fail"

    def _capture_fault(self) -> Divergence | None:
        """If parity fails and the code matches the graph throughout, the graph may not match the model."""
        program, tensors = self._built.program, [tensor.clone() for tensor in self._reference.tensors]
        if self._parity.verdict != "fail" or not program.results:
            return None
        graph = Side(leaves(program.signature.rebuild(evaluate(program, tensors), tensors)), tensors)
        parity = self._checker.judge(self._call, graph, self._checker.run_eager(self._call), summarise=False)
        failed = [
            (side, one)
            for side, one in zip(graph.outputs, parity.outputs, strict=False)
            if one.verdict == "fail"
        ]
        if not failed:
            return None
        value, judged = failed[0]
        same = (
            n
            for n in program.results
            if self._reference.eager[n].shape == value.shape
            and torch.allclose(self._reference.eager[n].double(), value.double(), 0, 0, equal_nan=True)
        )
        error = Error(
            **judged.model_dump(include={"max_abs_error", "max_rel_error", "mismatched"}), diverges=True
        )
        place = _place(next(same, program.results[0]))
        return Divergence(**place.model_dump(), error=error, nearer_float64=None, blame="capture")

    def _row(self, node: fx.Node, value: torch.Tensor | None, accumulated: Error | None) -> NodeReport:
        eager = self._reference.eager[node]
        ours, theirs, side = (
            nearer(value, eager, self._reference.float64.get(node)) if value is not None else (None,) * 3
        )
        return NodeReport(
            **_place(node).model_dump(),
            dtype=dtype_name(eager.dtype),
            shape=list(eager.shape),
            accumulated=accumulated,
            local=self._local[node],
            compiled_vs_float64=ours,
            eager_vs_float64=theirs,
            nearer_float64=side,
            kernel=self._seen.kernels.get(node),
        )


def _place(node: fx.Node) -> Place:
    origin = origin_of(producer(node))
    return Place(
        node=node.name,
        op=origin.op,
        module=origin.module,
        source=origin.source,
        file=origin.file,
        line=origin.line,
        text=origin.text,
    )
