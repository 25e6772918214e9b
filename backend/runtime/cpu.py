"""Which x86-64 levels and extensions this processor runs."""

import functools

CACHE_LINE, PAGE = 64, 4096  # bytes
_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "popcnt", "sse4.2")
LEVELS = {
    "x86-64": ("sse2",),
    "x86-64-v3": _V3,
    "x86-64-v4": (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
}
# Dot instructions, which only some processors of a level have. The C runtime numbers them in this order.
EXTENSIONS = {"x86-64": (), "x86-64-v3": ("avxvnni",), "x86-64-v4": ("avx512vnni", "avx512bf16")}


@functools.cache
def missing_features(level: str, extensions: tuple[str, ...] = ()) -> tuple[str, ...]:
    from llvmlite import binding

    present = binding.get_host_cpu_features()
    return tuple(feature for feature in (*LEVELS[level], *extensions) if not present.get(feature))
