"""Profile each kernel against the machine's peak compute and bandwidth."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from torchkiln._bound import BoundModel
from torchkiln._measure.timing import cpu_name
from torchkiln._schemas.report import KernelTime, Layer, Profile
from torchkiln.backend.native.cache import DiskCache
from torchkiln.backend.peak import Peak, measure_peak
from torchkiln.backend.runtime.manifest import KernelProfile
from torchkiln.frontend.program.program import origin_of
from torchkiln.frontend.program.structure import Call


def profile_kernels(compiled: BoundModel, call: Call, cache_dir: Path | None) -> Profile | None:
    """Time each kernel. None for a pipeline whose kernels cannot be told apart."""
    measured = compiled.profile(compiled.flatten(call.args, call.kwargs))
    if not measured:
        return None
    peak = machine_peak(compiled.threads, cache_dir)
    layers = _layers(compiled.build.program.graph)
    total = sum(kernel.seconds for kernel in measured)
    return Profile(
        peak_gflops=peak.gflops,
        peak_gigabytes_per_second=peak.gigabytes_per_second,
        kernels=[
            _kernel_time(
                kernel, [layers[node] for node in kernel.kernel.nodes if node in layers], total, peak
            )
            for kernel in measured
        ],
    )


@functools.cache
def machine_peak(threads: int, cache_dir: Path | None) -> Peak:
    """The machine's peak, measured once a day so that a figure taken on a busy machine does not last."""
    if cache_dir is None:
        return measure_peak(threads)
    cache, key = DiskCache(cache_dir), f"peak of {threads} threads on {cpu_name()}, {datetime.date.today()}"
    if stored := cache.get(key):
        return Peak(*json.loads(stored))
    peak = measure_peak(threads)
    cache.put(key, json.dumps(dataclasses.astuple(peak)).encode())
    return peak


def _layers(graph: torch.fx.Graph) -> dict[str, Layer]:
    origins = {node.name: origin_of(node) for node in graph.nodes if node.op == "call_function"}
    return {
        name: Layer(
            node=name,
            op=origin.op,
            module=origin.module,
            source=f"{origin.file}:{origin.line}" if origin.file else "",
        )
        for name, origin in origins.items()
    }


def _kernel_time(measured: KernelProfile, layers: Sequence[Layer], total_s: float, peak: Peak) -> KernelTime:
    nanoseconds = max(measured.seconds * 1e9, 1.0)
    gflops, gigabytes = measured.flops / nanoseconds, measured.bytes / nanoseconds
    of_compute, of_memory = gflops / peak.gflops, gigabytes / peak.gigabytes_per_second
    return KernelTime(
        name=measured.kernel.name,
        kind=measured.kernel.kind,
        ms=measured.seconds * 1e3,
        share_of_time=measured.seconds / total_s if total_s else 0.0,
        gflops=gflops,
        gigabytes_per_second=gigabytes,
        bound="compute" if of_compute >= of_memory else "memory",
        share_of_peak=max(of_compute, of_memory),
        layers=list(layers),
    )
