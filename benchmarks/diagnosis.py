"""Plants faults at the start, middle and end of a model, and times their diagnosis against a cold run.

    python -m benchmarks.diagnosis [--threads N] [MODEL...]

Both start from the saved file with no cache. The exit status is 1 if a fault is missed, a clean model
diverges, or a diagnosis costs more than five cold runs.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from tests.torchkiln.planted_faults import FUSION, wrong_fusion, wrong_lowering
from torchkiln._bench.models import build_model
from torchkiln._build import Build
from torchkiln._diagnosis.engine import diagnose_files
from torchkiln._run import run_files
from torchkiln._schemas.options import RunOptions
from torchkiln.frontend.program.program import origin_of

MAX_COLD_RUNS = 5
Fault = tuple[str, contextlib.AbstractContextManager[None], tuple[str, str, str | None] | None]


def faults(built: Build) -> Iterator[Fault]:
    """Each with its name, and the node, blame and step that diagnosis must give."""
    yield "none", contextlib.nullcontext(), None
    layers = [node for node in built.program.graph.nodes if node.name.startswith(("conv2d", "linear"))]
    fused = [
        (node.name, user.name)
        for node in layers
        for user in node.users
        if user.name.startswith(("batch_norm", "gelu"))
        and any({node.name, user.name} <= set(kernel.nodes) for kernel in built.executable.kernels)
    ]
    for place, share in (("start", 0), ("middle", 0.5), ("end", 1)):
        node = layers[round(share * (len(layers) - 1))]
        yield f"lowering, {place}", wrong_lowering(origin_of(node).module), (node.name, "import", None)
        root, follower = fused[round(share * (len(fused) - 1))]
        yield f"fusion, {place}", wrong_fusion(root, follower), (follower, "optimisation", FUSION)


def measure(name: str, path: Path, options: RunOptions) -> bool:
    model, args = build_model(name)
    torch.export.save(torch.export.export(model, args), path)
    built = run_files(path, None, options).build  # Also pays for the imports.
    start = time.perf_counter()
    run_files(path, None, options)
    cold = time.perf_counter() - start
    print(f"{name}: a cold run takes {cold:.1f} s")
    met = True
    for label, fault, expected in faults(built):
        start = time.perf_counter()
        with fault:
            first = diagnose_files(path, None, options).first_divergence
        ratio = (time.perf_counter() - start) / cold
        found = first and (first.node, first.blame, first.step)
        outcome = "exact" if found == expected else f"WRONG: expected {expected}"
        print(f"  {label:17} {ratio:4.1f} cold runs  {outcome:6} {found or ''}", flush=True)
        met &= found == expected and ratio <= MAX_COLD_RUNS
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["resnet18", "minilm"])
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options = RunOptions(threads=arguments.threads)
        met = [measure(name, Path(folder, "model.pt2"), options) for name in arguments.models]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
