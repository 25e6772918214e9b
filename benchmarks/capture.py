"""The frontend's own costs: eager's time in each saved format, loading and capture, and each call's checks.

    python -m benchmarks.capture [MODEL...]

The exit status is 1 if an uploaded `mlp` runs in eager more than 20% slower than the module it came from.
"""

import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path

from benchmarks.harness import median_seconds
from tests.models import FORMATS, save
from torchkiln._bench.models import build_model
from torchkiln._system.memory import keep_heap
from torchkiln.frontend.capture.capture import capture
from torchkiln.frontend.loading.load import adopt, load


def eager_keeps_its_speed(folder: str) -> bool:
    model, args = build_model("mlp")
    ratios = {}
    for form in FORMATS:
        loaded = load(save(model, args, Path(folder, "model.pt2"), form))
        uploaded, original = median_seconds((loaded.eager, model), args, 1.0)
        ratios[form] = uploaded / original
        print(f"mlp in eager, from {form}: {ratios[form]:.2f} times the module's time")
    return max(ratios.values()) <= 1.2


def call_overhead() -> None:
    model, args = build_model("mlp")
    signature = capture(adopt(model), args).signature
    best = min(timeit.repeat(lambda: signature.rebuild(args, signature.flatten(args, {})), number=10_000))
    print(f"checking one input and rebuilding one result: {best * 100:.2f} us")


def capture_times(name: str, folder: str) -> None:
    model, args = build_model(name)
    times = []
    for form in ("module", "export", "torchscript"):
        source = model if form == "module" else save(model, args, Path(folder, "model.pt2"), form)
        start = time.perf_counter()
        capture(adopt(source), args)
        times.append(f"{form} {time.perf_counter() - start:.2f} s")
    print(f"loading and capturing {name}: {', '.join(times)}")


def main() -> int:
    warnings.simplefilter("ignore")
    keep_heap()
    with tempfile.TemporaryDirectory() as folder:
        met = eager_keeps_its_speed(folder)
        call_overhead()
        for name in sys.argv[1:] or ("mlp", "resnet18", "mobilenet_v2", "minilm", "distilgpt2"):
            capture_times(name, folder)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
