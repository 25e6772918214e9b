"""`precision="auto"` on pretrained models, beside NNCF's accuracy-aware quantisation.

    python -m benchmarks.budget [NAME...] [--threads N]

Each gets the same 128 samples and the same budget, and is then judged on 64 others. NNCF is stopped once it
has taken PATIENCE times as long as TorchKiln. The exit status is 1 if TorchKiln's error on the unseen samples
is over the budget, or if its search takes longer than NNCF's.
"""

import collections
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

import torch

import torchkiln
from benchmarks import pretrained
from benchmarks.harness import median_seconds, parse_names
from torchkiln._bench import sides
from torchkiln._parity.relative_error import largest_relative_error

SAMPLES, UNSEEN = 128, 64
PATIENCE = 1.1
# Each is below the error of int8 throughout, so that there is something to search for.
BUDGETS = {"resnet50": 0.02, "minilm": 0.02, "sst2": 0.01, "distilgpt2": 0.007}


def mean_error(call, model, calls):
    return statistics.fmean(
        largest_relative_error([torch.as_tensor(call(*args))], [model(*args)]) for args in calls
    )


def run_nncf(name, threads, replies):
    """Sends None as it starts, then its seconds, then its error on the unseen samples."""
    os.dup2(2, 1)  # Its log would break the table.
    torch.set_num_threads(threads)
    nncf = sides.import_nncf()
    model, calls = pretrained.load(name, SAMPLES + UNSEEN)
    calibration, validation = (
        calls[: SAMPLES // 2],
        [(args, model(*args)) for args in calls[SAMPLES // 2 : SAMPLES]],
    )

    def arrays(item):
        return [tensor.numpy() for tensor in item[0]]

    def accuracy(compiled, items):
        scores = [
            1 - largest_relative_error([torch.as_tensor(compiled(arrays(each))[0])], [each[1]])
            for each in items
        ]
        return statistics.fmean(scores), scores

    replies.send(None)
    started = time.perf_counter()
    quantised = nncf.quantize_with_accuracy_control(
        sides.convert_to_openvino(model, calls[0]),
        sides.nncf_dataset(calibration),
        nncf.Dataset(validation, arrays),
        accuracy,
        max_drop=BUDGETS[name],
        subset_size=len(calibration),
        model_type=None if name == "resnet50" else nncf.ModelType.TRANSFORMER,
    )
    bind = sides.compile_openvino(quantised, threads, "int8")
    replies.send(time.perf_counter() - started)
    replies.send(mean_error(lambda *args: bind(args)(), model, calls[SAMPLES:]))


def nncf_within(name, seconds):
    """Its seconds and error, or None if it needs longer."""
    spawn = multiprocessing.get_context("spawn")
    replies, sender = spawn.Pipe(duplex=False)
    process = spawn.Process(target=run_nncf, args=(name, torch.get_num_threads(), sender))
    process.start()
    sender.close()
    try:
        replies.recv()
        return (replies.recv(), replies.recv()) if replies.poll(seconds) else None
    finally:
        process.kill()
        process.join()


def compare(name):
    model, calls = pretrained.load(name, SAMPLES + UNSEEN)
    budget, started = BUDGETS[name], time.perf_counter()
    compiled = torchkiln.compile(model, calls[0], precision="auto", dataset=calls[:SAMPLES], max_error=budget)
    seconds = time.perf_counter() - started
    error = mean_error(compiled, model, calls[SAMPLES:])
    exact, lowered = median_seconds([torchkiln.compile(model, calls[0]), compiled], calls[0], 1)
    counts = collections.Counter(layer.precision for layer in compiled.plan.layers)
    theirs = nncf_within(name, PATIENCE * seconds)
    cells = [
        f"`{name}`",
        f"{budget:g}",
        ", ".join(f"{count} {precision}" for precision, count in sorted(counts.items())),
        f"{error:.4f}",
        f"{exact / lowered:.2f}",
        f"{seconds:.0f}",
        *((f"{theirs[0]:.0f}", f"{theirs[1]:.4f}") if theirs else (f"over {PATIENCE * seconds:.0f}", "")),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return error <= budget and (theirs is None or seconds <= theirs[0])


def main():
    names = parse_names(__doc__, BUDGETS)
    print(
        "| Model | Budget | Layers | Error on unseen inputs | Speed over float32 | Search (s) "
        "| NNCF's search (s) | NNCF's error |\n|---|--:|---|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as cache:  # A search starts with no compiled code.
        os.environ["TORCHKILN_CACHE_DIR"] = cache
        return int(not all([compare(name) for name in names]))  # noqa: C419 (a miss must not end the table)


if __name__ == "__main__":
    sys.exit(main())
