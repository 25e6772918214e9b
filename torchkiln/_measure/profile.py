"""Profile each kernel against the machine's peak compute and bandwidth."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from torchkiln._bound import BoundModel
from torchkiln._fallback.instance import EAGER_KIND
from torchkiln._measure.timing import cpu_name
from torchkiln._schemas.report import KernelTime, Layer, Profile
from torchkiln.backend.native.cache import DiskCache
from torchkiln.backend.peak import Peak, measure_peak
from torchkiln.backend.runtime.manifest import KernelProfile
from torchkiln.frontend.program.control import every_node
from torchkiln.frontend.program.program import Origin, origin_of
from torchkiln.frontend.program.structure import Call

_MUCH_TIME, _FAR_FROM_PEAK = 0.1, 0.05
_SHORTEST_MS = 0.02  # Below this, starting a kernel costs as much as its work.
_NAMED_LINES = 3


def profile_kernels(compiled: BoundModel, call: Call, cache_dir: Path | None) -> Profile | None:
    """Time each kernel. None for a pipeline whose kernels cannot be told apart."""
    measured = compiled.profile(compiled.flatten(call.args, call.kwargs))
    if not measured:
        return None
    peak = machine_peak(compiled.threads, cache_dir)
    nodes = every_node(compiled.build.program.graph)
    origins = {node.name: origin_of(node) for node in nodes if node.op == "call_function"}
    total = sum(kernel.seconds for kernel in measured)
    return Profile(
        peak_gflops=peak.gflops,
        peak_gigabytes_per_second=peak.gigabytes_per_second,
        kernels=[
            _kernel_time(
                kernel, {node: origins[node] for node in kernel.kernel.nodes if node in origins}, total, peak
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


def _layers(origins: Mapping[str, Origin]) -> list[Layer]:
    return [
        Layer(
            node=name,
            op=origin.op,
            module=origin.module,
            source=f"{origin.file}:{origin.line}" if origin.file else "",
        )
        for name, origin in origins.items()
    ]


def _kernel_time(
    measured: KernelProfile, origins: Mapping[str, Origin], total_s: float, peak: Peak
) -> KernelTime:
    nanoseconds = max(measured.seconds * 1e9, 1.0)
    gflops, gigabytes = measured.flops / nanoseconds, measured.bytes / nanoseconds
    of_compute, of_memory = gflops / peak.gflops, gigabytes / peak.gigabytes_per_second
    timed = KernelTime(
        name=measured.kernel.name,
        kind=measured.kernel.kind,
        ms=measured.seconds * 1e3,
        share_of_time=measured.seconds / total_s if total_s else 0.0,
        gflops=gflops,
        gigabytes_per_second=gigabytes,
        bound="compute" if of_compute >= of_memory else "memory",
        share_of_peak=max(of_compute, of_memory),
        layers=_layers(origins),
    )
    return timed.model_copy(update={"warning": _warning(timed, origins.values())})


def _warning(kernel: KernelTime, origins: Iterable[Origin]) -> str:
    is_slow = kernel.share_of_time > _MUCH_TIME and kernel.share_of_peak < _FAR_FROM_PEAK
    if not is_slow or kernel.ms < _SHORTEST_MS or kernel.kind == EAGER_KIND:
        return ""
    lines: dict[str, list[Origin]] = {}
    for origin in origins:
        lines.setdefault(origin.source, []).append(origin)
    places = [
        str(dataclasses.replace(group[0], op=", ".join(dict.fromkeys(each.op for each in group))))
        for group in lines.values()
    ]
    more = f"; and {len(places) - _NAMED_LINES} more lines" if len(places) > _NAMED_LINES else ""
    return (
        f"The kernel {kernel.name} is slow: it takes {kernel.share_of_time:.0%} of the time, at "
        f"{kernel.share_of_peak:.1%} or less of this machine's arithmetic and bandwidth."
        + (f" It computes {'; '.join(places[:_NAMED_LINES])}{more}" if places else "")
    )
