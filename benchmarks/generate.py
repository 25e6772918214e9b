"""`generate()` of pretrained models through `torch.compile`: its speed, and its start with a warm cache.

    python -m benchmarks.generate [NAME...] [--threads N]

A graph's cost is the backend's time up to the end of the graph's first call: importing, finding or compiling
the code, packing the weights and running once. The exit status is 1 if the tokens are not eager's, if they
come more slowly, or if a graph costs over a second with a warm cache.
"""

import functools
import os
import sys
import tempfile
import time

import torch
import transformers

from benchmarks.harness import in_new_process, median_seconds, parse_names

WARM_SECONDS = 1
OPTIONS = {"do_sample": False, "min_new_tokens": 32, "max_new_tokens": 32}
PROMPT = "translate English to German: A kiln is an oven in which clay is fired."


def distilgpt2():
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, padding_side="left", pad_token="<|endoftext|>"
    )
    one, three = (
        {**tokenizer(prompts, padding=True, return_tensors="pt"), "pad_token_id": tokenizer.pad_token_id}
        for prompts in ([PROMPT], [PROMPT, "The kiln", "Clay is fired in"])
    )
    requests = {
        "greedy": one,
        "padded batch": three,
        "static cache": one | {"cache_implementation": "static"},
    }
    return transformers.AutoModelForCausalLM.from_pretrained(name), requests


def t5():
    name = "google-t5/t5-small"
    prompt = transformers.AutoTokenizer.from_pretrained(name)([PROMPT], return_tensors="pt")
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), {"3 beams": {**prompt, "num_beams": 3}}


def whisper():
    name = "openai/whisper-tiny"
    chirp = (torch.linspace(0, 100, 48_000) ** 2).sin().numpy()
    features = transformers.AutoFeatureExtractor.from_pretrained(name)
    sound = features(chirp, sampling_rate=16_000, return_tensors="pt")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    return model, {"greedy": {**sound, "language": "en"}}


MODELS = {"distilgpt2": distilgpt2, "t5-small": t5, "whisper-tiny": whisper}


def timed_backend(costs, graph, examples):
    start = time.perf_counter()
    compiled = torch._dynamo.lookup_backend("torchkiln")(graph, examples)
    unreported = [time.perf_counter() - start]

    def call(*arguments):
        start = time.perf_counter()
        results = compiled(*arguments)
        if unreported:
            costs.append(unreported.pop() + time.perf_counter() - start)
        return results

    return call


def measure(name, is_timed):
    """For each request: its new graphs' costs and, if timed, whether its tokens are eager's and its speed."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    (model, requests), costs, found = MODELS[name](), [], {}
    backend = functools.partial(timed_backend, costs)
    for part in (model, model.get_encoder()) if model.config.is_encoder_decoder else [model]:
        part.forward = torch.compile(part.forward, backend=backend, dynamic=True, fullgraph=True)
    eager = MODELS[name]()[0] if is_timed else None
    for kind, request in requests.items():
        tokens = model.generate(**request, **OPTIONS)
        found[kind] = [costs.copy()]
        costs.clear()
        if eager:
            sides = [functools.partial(each.generate, **request, **OPTIONS) for each in (eager, model)]
            theirs, ours = median_seconds(sides, (), 1, torch.no_grad)
            found[kind] += [torch.equal(tokens, sides[0]()), theirs / ours]
    return found


def main():
    names, met = parse_names(__doc__, MODELS), True
    print(
        "| Model | Request | Eager's tokens | Times eager's speed | New graphs "
        "| Dearest graph, empty cache (s) | Warm cache (s) |\n|---|---|---|--:|--:|--:|--:|"
    )
    for name in names:
        with tempfile.TemporaryDirectory() as os.environ["TORCHKILN_CACHE_DIR"]:
            first, second = (in_new_process(measure, name, is_timed) for is_timed in (False, True))
        for kind, (costs, is_same, speed) in second.items():
            cold, warm = max(first[kind][0], default=0), max(costs, default=0)
            met &= is_same and speed > 1 and warm <= WARM_SECONDS
            cells = "Yes" if is_same else "NO", f"{speed:.2f}", str(len(costs)), f"{cold:.1f}", f"{warm:.2f}"
            print(f"| `{name}` | {kind} | {' | '.join(cells)} |", flush=True)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
