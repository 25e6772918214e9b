"""One dynamic build of each model, timed at several sizes against a static build for each size.

    python -m benchmarks.dynamic_shapes [NAME...] [--threads N]

`generation` checks that one dynamic build of the pretrained DistilGPT2 gives eager's greedy tokens.
The exit status is 1 if they differ, or if a dynamic build runs at under 0.9 times the static one's speed.
"""

import functools
import sys

import torch
import transformers

import torchkiln
from benchmarks.harness import median_seconds, parse_names
from torchkiln._bench.models import TextModel, build_model

TARGET = 0.9
NEW_TOKENS = 20

# The dynamic axes, the example's shape, and the shapes that are timed.
CASES = {
    "mlp": ([0], (4, 256), [(1, 256), (7, 256), (64, 256)]),
    "resnet18": ([0, 2, 3], (2, 3, 224, 224), [(1, 3, 224, 224), (4, 3, 160, 192)]),
    "mobilenet_v2": ([0, 2, 3], (2, 3, 224, 224), [(1, 3, 224, 224), (4, 3, 160, 192)]),
    "minilm": ([0, 1], (2, 64), [(1, 13), (1, 128), (4, 300)]),
    "distilgpt2": ([1], (1, 16), [(1, 5), (1, 64)]),
}


def inputs_like(examples, shape):
    if examples[0].is_floating_point():
        return (torch.randn(shape),)
    return torch.randint(0, 1000, shape), torch.ones(shape, dtype=torch.int64)


def compile_dynamic(model, example, axes):
    shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for _ in example]
    return torchkiln.compile(model, example, dynamic_shapes=shapes)


def speed(name):
    axes, example, shapes = CASES[name]
    model, examples = build_model(name)
    dynamic = compile_dynamic(model, inputs_like(examples, example), axes)
    for shape in shapes:
        inputs = inputs_like(examples, shape)
        static = torchkiln.compile(model, inputs)
        torch.testing.assert_close(dynamic(*inputs), static(*inputs), rtol=1e-3, atol=1e-3)
        fixed, free = median_seconds((static, dynamic), inputs, 1.5)
        size = " x ".join(str(shape[axis]) for axis in axes)
        yield fixed / free >= TARGET, f"| `{name}` | {size} | {free * 1e3:.3g} | {fixed / free:.2f} |"


def generation():
    name = "distilbert/distilgpt2"
    model = TextModel(transformers.AutoModelForCausalLM.from_pretrained(name)).eval().requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("A kiln is an oven in which", return_tensors="pt").input_ids

    def greedy(call):
        ids = prompt
        for _ in range(NEW_TOKENS):
            ids = torch.cat([ids, call(ids, torch.ones_like(ids))[:, -1:].argmax(-1)], 1)
        return ids[0].tolist()

    found = greedy(compile_dynamic(model, (prompt, torch.ones_like(prompt)), [1]))
    is_same = found == greedy(model)
    likeness = "the same as" if is_same else "UNLIKE"
    yield is_same, f"\n{NEW_TOKENS} tokens, {likeness} eager's: {tokenizer.decode(found)!r}"


def main():
    checks = {name: functools.partial(speed, name) for name in CASES} | {"generation": generation}
    names = parse_names(__doc__, checks)
    print(
        "| Model | Dynamic sizes | Dynamic build (ms) | The static build's time over it |\n|---|---|--:|--:|"
    )
    missed = False
    for name in names:
        for met, line in checks[name]():
            missed |= not met
            print(line, flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
