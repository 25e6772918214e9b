"""Which x86-64 levels this processor runs."""

import functools

CACHE_LINE, PAGE = 64, 4096  # bytes
_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "popcnt", "sse4.2")
LEVELS = {
    "x86-64": ("sse2",),
    "x86-64-v3": _V3,
    "x86-64-v4": (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
}


@functools.cache
def missing_features(level: str) -> tuple[str, ...]:
    from llvmlite import binding

    present = binding.get_host_cpu_features()
    return tuple(feature for feature in LEVELS[level] if not present.get(feature))
