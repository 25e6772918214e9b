"""MLIR from a forum or a log gives the clean result with a note, or an error that names the cause first."""
# ruff: noqa: E501 (MLIR as tools print it)

import io

import numpy as np
import pytest

from tests.workbench.programs import PROGRAMS, bundled
from torchkiln import TorchKilnError
from torchkiln.backend.workbench.source.reading import read_source

SUM = bundled("arith_on_tensors")
DIFFERENCE = SUM.replace("addf", "subf")
ONES = [np.ones((2, 4), "float32")] * 2
BANNER = "// -----// IR Dump After CSE (cse) ('func.func' operation: @f) //----- //"
MAP = "#map = affine_map<(d0, d1) -> (d0, d1)>"
GENERIC = """func.func @f(%a: tensor<2x4xf32>, %b: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %y = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%a : tensor<2x4xf32>) outs(%b : tensor<2x4xf32>) {
  ^bb0(%u: f32, %v: f32):
    %w = arith.addf %u, %v : f32
    linalg.yield %w : f32
  } -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}"""


def bytecode(text):
    stream = io.BytesIO()
    read_source(text.encode(), []).module.operation.write_bytecode(stream)
    return stream.getvalue()


def generic_form(text):
    return read_source(text.encode(), []).module.operation.get_asm(print_generic_op_form=True)


PASTED = {
    "bytecode": (bytecode(SUM), None),
    "windows": (SUM.replace("\n", "\r\n").encode("utf-8-sig"), None),
    "utf-16": (SUM.encode("utf-16"), None),
    "nested modules": (f"module {{ module @inner {{\n{SUM}}} }}", None),
    "fences": (f"```mlir\n{SUM}```", "fences"),
    "closing fence after code": (f"```mlir\n{SUM.rstrip()}```", "fences"),
    "closing fence alone": (f"{SUM.rstrip()}```\n", "fences"),
    "opening fence before code": (f"```{MAP}\n{GENERIC}```", "fences"),
    "a whole post": (
        f"Why does func.func @f fail?\n```\n$ mlir-opt a.mlir\n```\nHere it is:\n```llvm\n{SUM}```\nI want:\n~~~\n{DIFFERENCE}~~~\nThanks...",
        "the first was used",
    ),
    "banner": (f"{BANNER}\n{SUM}", "banners"),
    "old banner": (f"*** IR Dump After CSE ***\n{SUM}", "banners"),
    "banner and code on a line": (f"{BANNER} {MAP}\n{GENERIC}", "banners"),
    "alias above the banner": (f"{MAP}\n{BANNER}\n{GENERIC}", "banners"),
    "dumps": (f"{BANNER}\n{DIFFERENCE}{BANNER}\n{SUM}{BANNER}\n", "The last one was used"),
    "a log": (f"$ mlir-opt --cse a.mlir\n{BANNER}\n{SUM}\na.mlir:3:1: error: failed\n$ ", "after the code"),
    "a log in the generic form": (f"{BANNER}\n{generic_form(SUM)}\nSegmentation fault", "after the code"),
    "prose and dots around": (f"My module is this:\n...\n{SUM}...\nAny ideas?", "after the code"),
    "a web page": (f"{MAP}\n{GENERIC}".replace('"parallel"', "“parallel”").replace("<", "&lt;"), "Curly"),
    "locations cut off": (
        f"{MAP}\n{GENERIC} loc(#loc7)".replace("%v : f32\n", "%v : f32 loc(#loc)\n"),
        "#loc",
    ),
}


@pytest.mark.parametrize(("source", "note"), PASTED.values(), ids=PASTED)
def test_it_gives_the_clean_result(lower, source, note):
    lowered = lower(source, ONES)
    lowered.assert_gives([ONES[0] * 2])
    assert note in lowered.notes if note else not lowered.notes


OLD_TOSA = bundled("tosa_before_1_0_conv")
UNUSABLE = {
    "unknown operation": (f"Look:\n```\n{SUM.replace('addf', 'addz')}```", "The MLIR does not parse at line 6, column 8"),
    "old dialect": (bundled("mhlo_row_sums").replace("mhlo.add ", "mhlo.fusion "), ".* line 6, column 13"),
    "unknown value after old syntax": (OLD_TOSA.replace("return %y", "return %z"), ".* line 14, column 12"),
    "unknown value before old syntax": (OLD_TOSA.replace("transpose %x,", "transpose %z,"), ".* line 10, .*undeclared"),
    "cut short": (f"{MAP}\n{GENERIC[:-1]}", ".* line 8, "),
    "dots for lines": (GENERIC.replace("    %w = arith.addf %u, %v : f32", " ..."), "Code was left out at line 4"),
    "dots in a comment": (f"{MAP}\n{GENERIC}".replace("%w = arith.addf %u, %v : f32", "// ..."), "Code was left out at line 5"),
    "dots in a constant": (OLD_TOSA.replace("0.5, -0.25", "0.5, …"), "Code was left out at line 6"),
    "dots in hex": (OLD_TOSA.replace("[0.5, -0.25]", '"0x0000..."'), "Code was left out at line 6"),
    "undefined map": (f"module {{\n{GENERIC}\n}}", "#map is used at line 3, but is not defined.\n"),
    "undefined maps": (f"{MAP}\n{GENERIC.replace('#map, #map', '#map1, #map2')}", "#map1 is used at line 3.* Nor is #map2"),
    "map in the module": (f"module {{\n{MAP}\n{GENERIC}\n}}", "#map is defined inside the module, at line 2"),
    "empty": ("", "The source defines no function"),
    "picture": (b"\x89PNG\0\0", "The source is neither MLIR nor a saved model"),
    "damaged bytecode": (b"ML\xefRbroken", "The bytecode cannot be read"),
    "elided": (PROGRAMS["torch_dialect"].text.partition("{-#")[0], "The source has elided constants"),
}  # fmt: skip


@pytest.mark.parametrize(("source", "message"), UNUSABLE.values(), ids=UNUSABLE)
def test_the_cause_comes_first(lower, source, message):
    with pytest.raises(TorchKilnError, match=f"^{message}"):
        lower(source, PROGRAMS["torch_dialect"].arrays())


@pytest.mark.parametrize("kind", ["tensor", "memref"])
@pytest.mark.parametrize(
    ("before", "groups", "after", "shape"),
    [
        ("2x6x", "[[0], [1, 2]]", "2x3x2x", (2, 3, 2)),
        ("?x?x", "[[0, 1], [2, 3]]", "1x?x?x2x", (1, 2, 3, 2)),
    ],
)
def test_expand_shape_without_its_output_shape(lower, kind, before, groups, after, shape):
    text = f"""func.func @f(%x: {kind}<{before}f32>) -> {kind}<{after}f32> {{
      %0 = {kind}.expand_shape %x {groups}
        : {kind}<{before}f32> into {kind}<{after}f32>
      return %0 : {kind}<{after}f32> }}"""
    x = np.arange(12, dtype="float32").reshape(2, 6)
    lowered = lower(text, [x])
    lowered.assert_gives([x.reshape(shape)])
    assert "output_shape" in lowered.notes


def test_old_expand_shape_in_the_generic_form(lower):
    text = """func.func @f(%x: tensor<6xf32>) -> tensor<2x3xf32> {
      %y = "tensor.expand_shape"(%x) <{reassociation = [[0, 1]]}> : (tensor<6xf32>) -> tensor<2x3xf32>
      return %y : tensor<2x3xf32> }"""
    x = np.arange(6, dtype="float32")
    lower(text, [x]).assert_gives([x.reshape(2, 3)])


def rescaled(x, multiplier, shift, input_zp, output_zp, double_round, dtype):
    """TOSA's RESCALE, by its specification."""
    value, shift = x.astype("int64") - input_zp, np.array(shift)
    rounding = (1 << (shift - 1)) + np.where(value >= 0, 1, -1) * (1 << 30) * (double_round & (shift > 31))
    limits = np.iinfo(dtype)
    return np.clip(((value * multiplier + rounding) >> shift) + output_zp, limits.min, limits.max).astype(
        dtype
    )


@pytest.mark.parametrize("pipeline", ["tuned", "reference"])
@pytest.mark.parametrize(
    ("types", "dtypes", "multiplier", "shift", "zero_points", "double_round", "scale32"),
    [
        (("i32", "i8"), ("int32", "int8"), [1395864371], [33], (0, -5), True, True),
        (("i32", "i8"), ("int32", "int8"), [1395864371, 1073741824], [33, 31], (0, 3), False, True),
        (("ui8", "i8"), ("uint8", "int8"), [1073741824], [30], (200, 0), False, True),
        (("!quant.uniform<i8:f32, 0.5:-70>", "ui8"), ("int8", "uint8"), [19000], [14], (-70, 130), False, False),
    ],
)  # fmt: skip
def test_rescale_from_before_tosa_1_0(
    lower, pipeline, types, dtypes, multiplier, shift, zero_points, double_round, scale32
):
    source, result = (f"tensor<500x2x{each}>" for each in types)
    flags = {"double_round": double_round, "scale32": scale32, "per_channel": len(shift) > 1}
    text = f"""func.func @f(%x: {source}) -> {result} {{
      %y = tosa.rescale %x {{{", ".join(f"{name} = {str(value).lower()}" for name, value in flags.items())},
        input_zp = {zero_points[0]} : i32, output_zp = {zero_points[1]} : i32,
        multiplier = array<i32: {str(multiplier)[1:-1]}>, shift = array<i8: {str(shift)[1:-1]}>}} : ({source}) -> {result}
      return %y : {result} }}"""
    x = np.arange(-500, 500).reshape(500, 2).astype(dtypes[0])
    lowered = lower(text, [x], pipeline=pipeline)
    lowered.assert_gives([rescaled(x, multiplier, shift, *zero_points, double_round, dtypes[1])])
    assert "TOSA from before 1.0" in lowered.notes
