"""`torch.compile(backend="torchkiln")` beside `torchkiln.compile`, in one process and in turns.

    python -m benchmarks.torch_compile [MODEL...] [--threads N] [--seconds S] [--unpacked]

The exit status is 1 if the backend runs at under 0.9 times the speed, or gives other numbers.
"""

import argparse
import sys

import torch

import torchkiln
from benchmarks.harness import median_seconds
from torchkiln._bench.models import build_model
from torchkiln._measure.timing import cpu_name
from torchkiln._system.memory import keep_heap

TARGET = 0.9


def measure(name, seconds, unpacked):
    """Each side's median, in milliseconds."""
    model, args = build_model(name)
    torch.compiler.reset()
    sides = [torchkiln.compile(model, args), torch.compile(model, backend="torchkiln")]
    if unpacked:
        sides.append(torch.compile(model, backend="torchkiln", options={"pack_weights": False}))
    with torch.inference_mode():
        expected = model(*args)
        for side in sides:
            torch.testing.assert_close(side(*args), expected, rtol=1e-3, atol=1e-3)
    return [median * 1e3 for median in median_seconds(sides, args, seconds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["resnet18", "minilm"], metavar="MODEL")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=5, help="of timing for each model")
    parser.add_argument("--unpacked", action="store_true", help="also time pack_weights=False")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    keep_heap()
    print(f"{cpu_name()}, {arguments.threads} threads")
    ratios = []
    for name in arguments.models:
        direct, backend, *unpacked = measure(name, arguments.seconds, arguments.unpacked)
        ratios.append(direct / backend)
        print(
            f"{name}: torchkiln.compile {direct:.3f} ms, torch.compile {backend:.3f} ms "
            f"({ratios[-1]:.2f} times the speed)",
            *(f"and unpacked {time:.3f} ms ({direct / time:.2f})" for time in unpacked),
        )
    return int(min(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
