"""Each dot instruction against an exact reference, wherever it runs. The others are still compiled."""

import dataclasses
import functools

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from tests.backend.builds import Bundle, Function, Lowered
from torchkiln import TorchKilnError
from torchkiln.backend import mlir, steps
from torchkiln.backend.compiler import build_linalg
from torchkiln.backend.from_linalg.signature import read_signature
from torchkiln.backend.loop_ir.verifier import verify_step
from torchkiln.backend.native.jit import build_native
from torchkiln.backend.options import CompileOptions
from torchkiln.backend.pipelines.definitions import TO_LINALG
from torchkiln.backend.pipelines.tuned import lower_program
from torchkiln.backend.runtime.cpu import missing_features
from torchkiln.backend.runtime.executable import ObjectCode
from torchkiln.backend.runtime.frame import entry_points
from torchkiln.backend.target import find_target

U8, I8 = torch.uint8, torch.int8
BYTE_PATHS = [
    ("avx512", ("avx512vnni",)),
    ("avx2", ("avxvnni",)),
    ("avx2", ()),
    pytest.param("avx512", (), marks=pytest.mark.slow),
    ("portable", ()),
]


def levels(dtype, *shape):
    """Half are at the ends of the range, where a saturating sum would show."""
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.randint(low - 128, high + 128, shape).clamp(low, high).to(dtype)


def linear(widen):
    return lambda w, x: widen(x) @ widen(w).mT


def convolution(widen, fill=0, **options):
    def convolve(w, x):
        return functional.conv2d(widen(functional.pad(x, [1] * 4, value=fill)), widen(w), **options)

    return convolve


def lowered_with_reference(cases, widen):
    """Each case is a function of the cast, a weight and an input, whose first axis may be dynamic."""
    inputs = [x for _, _, x, _ in cases]
    dynamic = (tuple({0: Dim.DYNAMIC} if is_dynamic else None for *_, is_dynamic in cases),)
    lowered = Lowered(Bundle(Function(make(widen), w) for make, w, _, _ in cases), inputs, dynamic)

    def check(executable):
        model = lowered.model(executable, 2)
        for rows in (1, 2, None):
            given = [x[:rows] if is_dynamic else x for _, _, x, is_dynamic in cases]
            for number, (got, x, (make, w, *_)) in enumerate(zip(model(*given), given, cases, strict=True)):
                wanted = make(torch.Tensor.double)(w, x)
                torch.testing.assert_close(
                    got.double(), wanted, rtol=0, atol=0, equal_nan=True, msg=str(number)
                )

    return lowered, check


@functools.cache
def byte_products():
    torch.manual_seed(0)
    padded = functools.partial(convolution, fill=113)
    cases = [
        (linear, levels(I8, 70, 40), levels(U8, 19, 40), True),
        (linear, levels(I8, 3, 37), levels(U8, 5, 37), False),
        (linear, levels(I8, 20, 6), levels(I8, 3, 6), False),
        (linear, levels(U8, 20, 8), levels(U8, 3, 8), False),
        (linear, levels(U8, 20, 8), levels(I8, 1, 8), False),
        (lambda widen: lambda _, x: widen(x[0]) @ widen(x[1]), torch.ones(1), levels(I8, 2, 18, 18), False),
        (functools.partial(padded, stride=2), levels(I8, 16, 3, 3, 3), levels(U8, 1, 3, 9, 9), False),
        (functools.partial(convolution, fill=-7), levels(I8, 8, 9, 3, 3), levels(I8, 1, 9, 3, 3), False),
        (functools.partial(padded, groups=2), levels(I8, 16, 8, 2, 2), levels(U8, 1, 16, 3, 3), False),
        (functools.partial(padded, groups=20), levels(I8, 20, 1, 3, 3), levels(U8, 1, 20, 3, 3), False),
    ]
    return lowered_with_reference(cases, torch.Tensor.int)


@functools.cache
def bfloat16_products():
    """Small whole numbers, whose sums are exact in any order."""
    torch.manual_seed(0)

    def whole(*shape):
        return torch.randint(-60, 60, shape).bfloat16()

    odd = whole(5, 7)
    odd[1, 0], odd[3, -1] = torch.nan, torch.inf  # just past the end of a row, and at the end of one
    cases = [
        (linear, whole(70, 40), whole(19, 40), True),
        (linear, whole(20, 7), odd, False),
        (lambda widen: lambda _, x: widen(x[0]) @ widen(x[1]), torch.ones(1), whole(2, 18, 18), False),
        (convolution, whole(16, 3, 3, 3), whole(1, 3, 5, 5), False),
        (convolution, whole(8, 16, 3, 3), whole(1, 16, 3, 3), False),
    ]
    return lowered_with_reference(cases, torch.Tensor.float)


def check_path(products, name, extensions):
    """Gives the manifest and the LLVM dialect, of code that is run if this processor can."""
    lowered, check = products
    target = dataclasses.replace(find_target(name, 2), extensions=extensions)
    module = mlir.parse(lowered.text)
    steps.run(TO_LINALG, module, steps.unobserved)
    if extensions and (missing := missing_features(target.level, extensions)):
        signature = read_signature(mlir.entry_function(module))
        module, manifest = lower_program(module, signature, target, CompileOptions(), verify_step)
        _, code = build_native(module, target, entry_points(manifest))
        with pytest.raises(TorchKilnError, match=missing[-1]):
            ObjectCode(manifest, code).load()
    else:
        executable = build_linalg(module, CompileOptions(), target, verify_step)
        check(executable)
        manifest, module = executable.manifest, executable.ir("llvm")
    assert manifest.extensions == extensions
    return manifest, str(module)


@pytest.mark.parametrize(("name", "extensions"), BYTE_PATHS)
def test_products_of_bytes_are_exact(name, extensions):
    manifest, text = check_path(byte_products(), name, extensions)
    assert ("vpdpbusd" in text) == bool(extensions)
    kinds = [kernel.kind for kernel in manifest.kernels]
    assert kinds.count("contraction") + kinds.count("chain") == 9  # all but the depthwise one


@pytest.mark.parametrize(("name", "extensions"), [("avx512", ("avx512bf16",)), ("avx2", ())])
def test_products_of_bfloat16_are_exact(name, extensions):
    _, text = check_path(bfloat16_products(), name, extensions)
    assert ("dpbf16ps" in text) == bool(extensions)


@pytest.mark.slow
@pytest.mark.parametrize("step", ["prepare-dots", "pack-operands", "hoist-expressions", "vectorise"])
def test_each_optimisation_may_be_left_out(step):
    for lowered, check in (byte_products(), bfloat16_products()):
        check(lowered.build(disabled=[step]))


def test_code_names_only_the_extensions_that_it_uses():
    assert Lowered(torch.nn.Linear(8, 8), [torch.randn(2, 8)]).build().manifest.extensions == ()
    assert find_target("avx512").extensions == find_target("avx2").extensions == ()


def test_quantising_rounds_and_clamps_as_eager_does():
    ties = torch.arange(-600, 600) / 2
    x = torch.cat([ties, ties.nextafter(torch.zeros(1)), torch.tensor([torch.inf, -torch.inf, 3e9, -3e9])])

    def quantised(x):
        return (
            x.round().clamp(0, 255).to(U8),
            x.clamp(-128, 127).round().to(I8),
            x.clamp(0.5, 100.5).round().to(U8),
            x.clamp(0, 255).to(U8),
        )

    lowered = Lowered(Function(quantised), [x])
    torch.testing.assert_close(lowered.model(lowered.build(), 1)(x), quantised(x), rtol=0, atol=0)


def test_rounding_to_bfloat16_matches_eager():
    tails = torch.tensor([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (torch.arange(1 << 16)[:, None] << 16 | tails).int().view(torch.float32)
    lowered = Lowered(Function(torch.Tensor.bfloat16), [x])
    got = lowered.model(lowered.build(), 1)(x)
    torch.testing.assert_close(got, x.bfloat16(), rtol=0, atol=0, equal_nan=True)
