"""A decoder's prompt and single tokens, beside eager, llama.cpp and the bandwidth of memory.

    python -m benchmarks.decoder [PRECISION...] [--threads N] [--llama-cpp DIR]

DIR holds `llama-bench` and `llama-quantize`, built for this processor.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import torchkiln
from benchmarks import llama_cpp
from benchmarks.decoder_model import Step, llama_135m
from benchmarks.harness import median_seconds
from torchkiln._system.memory import keep_heap
from torchkiln.backend.peak import measure_peak

CALLS = {"A prompt of 256": (256, 0), "A token after 256": (1, 256), "A token after 2,048": (1, 2048)}


def rows(model, precision, options, model_file):
    example, threads = model.inputs(8, 16), options.threads
    compiled = torchkiln.compile(model, example, dynamic_shapes=model.dynamic_shapes(), precision=precision)
    peer_file = options.llama_cpp and llama_cpp.quantised(options.llama_cpp, model_file, precision)
    for name, (new, cached) in CALLS.items():
        inputs = model.inputs(new, cached)
        logits, expected = compiled(*inputs)[0], model(*inputs)[0]
        error = (logits - expected).norm() / expected.norm()
        ours, eager = median_seconds((compiled, model), inputs, 3)
        bound, _ = compiled._versions.bound_for(inputs, {})
        packed = sum(block.nbytes for block in bound.instance.packed())
        # The cache is read, and a longer one is written.
        moved = packed + 2 * sum(tensor.nbytes for layer in inputs[1] for tensor in layer)
        share = moved / ours / 1e9 / measure_peak(threads).gigabytes_per_second
        peer = peer_file and llama_cpp.seconds(options.llama_cpp, peer_file, new, cached, threads)
        cells = [f"`{precision}`", name, f"{new / ours:.0f}", f"{eager / ours:.2f}"]
        cells += [f"{peer / ours:.2f}" if peer else "", f"{share:.0%}" if new == 1 else ""]
        yield [*cells, f"{packed / 1e6:.0f}", f"{error:.1g}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("precisions", nargs="*", default=["exact", "int8-weights", "int4-weights"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--llama-cpp", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    keep_heap()
    model = Step(llama_135m(options.layers))
    print("| Precision | Call | Tokens/s | Over eager | Over llama.cpp | Bandwidth | Weights (MB) | Error |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        model_file = Path(folder) / "exact.gguf"
        if options.llama_cpp:
            llama_cpp.write_model(model.model, model_file)
        for precision in options.precisions:
            for cells in rows(model, precision, options, model_file):
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
