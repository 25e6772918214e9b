"""Compiling with dynamic sizes and an empty cache, beside `torch.export` alone. Each runs in a new process.

    python -m benchmarks.compile_time [NAME...] [--threads N]

The exit status is 1 if compiling takes over twice as long.
"""

import os
import sys
import tempfile
import time

import torch
import transformers
from torch.export import Dim

import torchkiln
from benchmarks.decoder_model import Step, llama_135m
from benchmarks.harness import in_new_process, parse_names

TARGET = 2


def decoder():
    model = Step(llama_135m())
    return model, model.inputs(5, 7), model.dynamic_shapes()


def detr():
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone)).eval()
    return model, (torch.randn(1, 3, 224, 288),), ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)


MODELS = {"decoder": decoder, "detr": detr}


def exporting(name):
    model, args, shapes = MODELS[name]()
    start = time.perf_counter()
    torch.export.export(model, args, dynamic_shapes=shapes)
    return time.perf_counter() - start


def compiling(name):
    """The seconds, and how many operations went through TOSA."""
    (model, args, shapes), compile_model = MODELS[name](), torchkiln.compile
    with tempfile.TemporaryDirectory() as os.environ["TORCHKILN_CACHE_DIR"]:
        start = time.perf_counter()
        compiled = compile_model(model, args, dynamic_shapes=shapes)
        seconds = time.perf_counter() - start
    counts = compiled._bound.build.counts
    return seconds, f"{counts.tosa} of {counts.tosa + counts.direct}"


def main():
    names = parse_names(__doc__, MODELS)
    print("| Model | `torch.export` (s) | `torchkiln.compile` (s) | Ratio | Operations through TOSA |")
    print("|---|--:|--:|--:|--:|")
    ratios = []
    for name in names:
        exported, (compiled, share) = in_new_process(exporting, name), in_new_process(compiling, name)
        ratios.append(compiled / exported)
        print(f"| `{name}` | {exported:.1f} | {compiled:.1f} | {ratios[-1]:.2f} | {share} |", flush=True)
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
