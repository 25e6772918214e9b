"""Programs in each dialect and vintage, with inputs and what they must give."""
# ruff: noqa: E501 (MLIR as tools print it)

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from torchkiln._workbench.cookbook import FOLDER


@dataclass(frozen=True)
class Program:
    """`inputs` are shapes, or `(shape, dtype)`. `note` is a word that the notes must hold."""

    text: str
    inputs: list
    expected: Callable
    note: str = ""

    def arrays(self):
        random = np.random.default_rng(0)
        specs = [spec if isinstance(spec, tuple) else (spec, "float32") for spec in self.inputs]
        return [
            np.asarray(
                random.normal(size=shape) if "float" in dtype else random.integers(0, 200, shape), dtype
            )
            for shape, dtype in specs
        ]

    def wanted(self, arrays):
        result = self.expected(*map(torch.from_numpy, arrays))
        return [each.numpy() for each in (result if isinstance(result, tuple) else (result,))]


def bundled(name):
    return (FOLDER / f"{name}.mlir").read_text()


def nhwc(function, x, *arguments, **settings):
    return function(x.permute(0, 3, 1, 2), *arguments, **settings).permute(0, 2, 3, 1)


SOBEL = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
ROWS = [([5, 7], "int32"), ([], "int32")]

PROGRAMS = {
    "softmax_columns": Program(bundled("softmax_columns"), [[13, 13]], lambda x: x.softmax(0)),
    "arith_on_tensors": Program(bundled("arith_on_tensors"), [[3, 4], [3, 4]], torch.add),
    "conv_broadcast_add": Program(
        bundled("conv_broadcast_add"),
        [[1, 8, 8, 4], [8, 1, 1, 4], [1, 1, 1, 8]],
        lambda x, w, shift: (torch.einsum("nhwc,fc->nhwf", x, w[:, 0, 0]) + shift).relu(),
    ),
    "stablehlo_row_sums": Program(bundled("stablehlo_row_sums"), ROWS, lambda x, s: x.sum(1).int() + s),
    "mhlo_row_sums": Program(bundled("mhlo_row_sums"), ROWS, lambda x, s: x.sum(1).int() + s, "mhlo"),
    "tosa_before_1_0_conv": Program(
        bundled("tosa_before_1_0_conv"),
        [[1, 1, 225, 225]],
        lambda x: functional.conv2d(
            x, torch.stack([SOBEL, SOBEL.T])[:, None], torch.tensor([0.5, -0.25]), padding=1
        ),
        "TOSA from before 1.0",
    ),
    "tiled_matmul": Program(bundled("tiled_matmul"), [[64, 64], [64, 64]], torch.matmul, "schedule"),
    "dynamic_softmax": Program(
        """func.func @f(%x: tensor<?x3x?xf32>) -> tensor<?x3x?xf32> {
          %a = linalg.softmax dimension(2) ins(%x : tensor<?x3x?xf32>) outs(%x : tensor<?x3x?xf32>) -> tensor<?x3x?xf32>
          %b = linalg.softmax dimension(1) ins(%a : tensor<?x3x?xf32>) outs(%a : tensor<?x3x?xf32>) -> tensor<?x3x?xf32>
          return %b : tensor<?x3x?xf32> }""",
        [[2, 3, 9]],
        lambda x: x.softmax(2).softmax(1),
    ),
    "arith_chain_with_a_helper": Program(
        """func.func @square(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
          %y = arith.mulf %x, %x : tensor<?x?xf32>
          return %y : tensor<?x?xf32> }
        func.func @f(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> (tensor<?x?xf32>, tensor<?x?xi1>) {
          %s = call @square(%a) : (tensor<?x?xf32>) -> tensor<?x?xf32>
          %t = math.tanh %b : tensor<?x?xf32>
          %c = arith.cmpf ogt, %s, %t : tensor<?x?xf32>
          %y = arith.select %c, %s, %t : tensor<?x?xi1>, tensor<?x?xf32>
          return %y, %c : tensor<?x?xf32>, tensor<?x?xi1> }""",
        [[3, 5], [3, 5]],
        lambda a, b: (torch.maximum(a * a, b.tanh()), a * a > b.tanh()),
    ),
    "stablehlo_argmax": Program(
        """func.func @main(%x: tensor<?x?xf32>, %at: tensor<?x?xi32>) -> (tensor<?xf32>, tensor<?xi32>) {
          %low = stablehlo.constant dense<0xFF800000> : tensor<f32>
          %zero = stablehlo.constant dense<0> : tensor<i32>
          %r:2 = stablehlo.reduce(%x init: %low), (%at init: %zero) across dimensions = [1]
            : (tensor<?x?xf32>, tensor<?x?xi32>, tensor<f32>, tensor<i32>) -> (tensor<?xf32>, tensor<?xi32>)
           reducer(%a: tensor<f32>, %b: tensor<f32>) (%i: tensor<i32>, %j: tensor<i32>) {
            %keep = stablehlo.compare GE, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
            %v = stablehlo.select %keep, %a, %b : tensor<i1>, tensor<f32>
            %k = stablehlo.select %keep, %i, %j : tensor<i1>, tensor<i32>
            stablehlo.return %v, %k : tensor<f32>, tensor<i32>
          }
          return %r#0, %r#1 : tensor<?xf32>, tensor<?xi32> }""",
        [[4, 37], ([4, 37], "int32")],
        lambda x, at: (x.amax(1), at.gather(1, x.argmax(1, True))[:, 0]),
    ),
    "mhlo_argmax": Program(
        """func @main(%x: tensor<4x6xf32>) -> tensor<4xi32> {
          %at = "mhlo.iota"() {iota_dimension = 1 : i64} : () -> tensor<4x6xi32>
          %low = mhlo.constant dense<0xFF800000> : tensor<f32>
          %zero = mhlo.constant dense<0> : tensor<i32>
          %r:2 = "mhlo.reduce"(%x, %at, %low, %zero) ({
          ^bb0(%a: tensor<f32>, %i: tensor<i32>, %b: tensor<f32>, %j: tensor<i32>):
            %keep = "mhlo.compare"(%a, %b) {comparison_direction = "GE"} : (tensor<f32>, tensor<f32>) -> tensor<i1>
            %v = mhlo.maximum %a, %b : tensor<f32>
            %k = "mhlo.select"(%keep, %i, %j) : (tensor<i1>, tensor<i32>, tensor<i32>) -> tensor<i32>
            "mhlo.return"(%v, %k) : (tensor<f32>, tensor<i32>) -> ()
          }) {dimensions = dense<[1]> : tensor<1xi64>}
            : (tensor<4x6xf32>, tensor<4x6xi32>, tensor<f32>, tensor<i32>) -> (tensor<4xf32>, tensor<4xi32>)
          return %r#1 : tensor<4xi32> }""",
        [[4, 6]],
        lambda x: x.argmax(1).int(),
        "comparisons",
    ),
    "mhlo_dense_layer": Program(
        """func.func @main(%x: tensor<2x3xf32>, %w: tensor<4x3xf32>, %b: tensor<4xf32>) -> tensor<2x4xf32> {
          %t = "mhlo.transpose"(%w) {permutation = dense<[1, 0]> : tensor<2xi64>} : (tensor<4x3xf32>) -> tensor<3x4xf32>
          %d = "mhlo.dot"(%x, %t) : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
          %c = "mhlo.broadcast_in_dim"(%b) {broadcast_dimensions = dense<1> : tensor<1xi64>}
            : (tensor<4xf32>) -> tensor<2x4xf32>
          %s = mhlo.add %d, %c : tensor<2x4xf32>
          %y = mhlo.logistic %s : tensor<2x4xf32>
          return %y : tensor<2x4xf32> }""",
        [[2, 3], [4, 3], [4]],
        lambda x, w, b: functional.linear(x, w, b).sigmoid(),
    ),
    "stablehlo_unsigned": Program(
        """func.func @main(%a: tensor<9xui8>, %b: tensor<9xui8>) -> tensor<9xui8> {
          %y = stablehlo.maximum %a, %b : tensor<9xui8>
          return %y : tensor<9xui8> }""",
        [([9], "uint8"), ([9], "uint8")],
        torch.maximum,
    ),
    "old_tosa_network": Program(
        """func.func @forward(%x: tensor<1x6x6x2xf32>, %w: tensor<3x8xf32>, %b: tensor<3xf32>) -> tensor<1x1xf32> {
          %p = "tosa.const"() {value = dense<[[0, 0], [1, 1], [1, 1], [0, 0]]> : tensor<4x2xi32>} : () -> tensor<4x2xi32>
          %0 = "tosa.pad"(%x, %p) : (tensor<1x6x6x2xf32>, tensor<4x2xi32>) -> tensor<1x8x8x2xf32>
          %1 = "tosa.max_pool2d"(%0) {kernel = [2, 2], pad = [0, 0, 0, 0], stride = [2, 2]} : (tensor<1x8x8x2xf32>) -> tensor<1x4x4x2xf32>
          %2 = tosa.avg_pool2d %1 {kernel = array<i64: 2, 2>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 2>} : (tensor<1x4x4x2xf32>) -> tensor<1x2x2x2xf32>
          %3 = tosa.reshape %2 {new_shape = array<i64: 1, -1>} : (tensor<1x2x2x2xf32>) -> tensor<1x8xf32>
          %4 = tosa.fully_connected %3, %w, %b : (tensor<1x8xf32>, tensor<3x8xf32>, tensor<3xf32>) -> tensor<1x3xf32>
          %5 = tosa.mul %4, %b {shift = 0 : i8} : (tensor<1x3xf32>, tensor<3xf32>) -> tensor<1x3xf32>
          %6 = tosa.negate %5 : (tensor<1x3xf32>) -> tensor<1x3xf32>
          %7 = tosa.clamp %6 {max_fp = 6.0 : f32, max_int = 6 : i64, min_fp = -0.5 : f32, min_int = 0 : i64} : (tensor<1x3xf32>) -> tensor<1x3xf32>
          %8 = tosa.slice %7 {size = array<i64: 1, 2>, start = array<i64: 0, 1>} : (tensor<1x3xf32>) -> tensor<1x2xf32>
          %9 = "tosa.reduce_sum"(%8) <{axis = 1 : i64}> : (tensor<1x2xf32>) -> tensor<1x1xf32>
          return %9 : tensor<1x1xf32> }""",
        [[1, 6, 6, 2], [3, 8], [3]],
        lambda x, w, b: (
            (
                -functional.linear(
                    nhwc(
                        lambda y: functional.avg_pool2d(
                            functional.max_pool2d(functional.pad(y, [1] * 4), 2), 2
                        ),
                        x,
                    ).reshape(1, 8),
                    w,
                    b,
                )
                * b
            )
            .clamp(-0.5, 6)[:, 1:]
            .sum(1, True)
        ),
        "TOSA",
    ),
    "old_tosa_matmul": Program(
        """func @f(%a: tensor<1x2x3xf32>, %b: tensor<1x3x4xf32>) -> tensor<1x4x4xf32> {
          %y = "tosa.matmul"(%a, %b) : (tensor<1x2x3xf32>, tensor<1x3x4xf32>) -> tensor<1x2x4xf32>
          %z = "tosa.tile"(%y) {multiples = [1, 2, 1]} : (tensor<1x2x4xf32>) -> tensor<1x4x4xf32>
          return %z : tensor<1x4x4xf32> }""",
        [[1, 2, 3], [1, 3, 4]],
        lambda a, b: (a @ b).repeat(1, 2, 1),
        "bare",
    ),
    "old_tosa_transposed_convolution": Program(
        """func.func @f(%x: tensor<1x4x4x2xf32>, %w: tensor<3x2x2x2xf32>, %b: tensor<3xf32>) -> tensor<1x8x8x3xf32> {
          %0 = tosa.transpose_conv2d %x, %w, %b {out_pad = [0, 0, 0, 0], out_shape = [1, 8, 8, 3], stride = [2, 2]}
            : (tensor<1x4x4x2xf32>, tensor<3x2x2x2xf32>, tensor<3xf32>) -> tensor<1x8x8x3xf32>
          %p = arith.constant dense<[0, 2, 1, 3]> : tensor<4xi64>
          %1 = "tosa.transpose"(%0, %p) : (tensor<1x8x8x3xf32>, tensor<4xi64>) -> tensor<1x8x8x3xf32>
          return %1 : tensor<1x8x8x3xf32> }""",
        [[1, 4, 4, 2], [3, 2, 2, 2], [3]],
        lambda x, w, b: nhwc(functional.conv_transpose2d, x, w.permute(3, 0, 1, 2), b, stride=2).transpose(
            1, 2
        ),
    ),
    "softmax_on_memrefs": Program(
        """func.func @f(%x: memref<3x4xf32>, %y: memref<3x4xf32>) {
          linalg.softmax dimension(1) ins(%x : memref<3x4xf32>) outs(%y : memref<3x4xf32>)
          return }""",
        [[3, 4]],
        lambda x: x.softmax(1),
    ),
    "torch_scan": Program(
        """func.func @main(%x: !torch.vtensor<[2,3],si64>) -> !torch.vtensor<[2,3],si64> {
          %one = torch.constant.int 1
          %none = torch.constant.none
          %y = torch.aten.cumsum %x, %one, %none : !torch.vtensor<[2,3],si64>, !torch.int, !torch.none -> !torch.vtensor<[2,3],si64>
          return %y : !torch.vtensor<[2,3],si64> }""",
        [([2, 3], "int64")],
        lambda x: x.cumsum(1),
    ),
    "tosa_dynamic_batch": Program(
        """func.func @f(%a: tensor<?x4xf32>, %b: tensor<?x4xf32>) -> tensor<?x4xf32> {
          %y = tosa.add %a, %b : (tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
          return %y : tensor<?x4xf32> }""",
        [[3, 4], [1, 4]],
        torch.add,
    ),
    "old_linalg": Program(
        """func @f(%a: tensor<?x3xf32>, %b: tensor<3x4xf32>) -> tensor<?x4xf32> {
          %c0 = constant 0 : index
          %zero = constant 0.0 : f32
          %rows = tensor.dim %a, %c0 : tensor<?x3xf32>
          %e = linalg.init_tensor [%rows, 4] : tensor<?x4xf32>
          %z = linalg.fill(%zero, %e) : f32, tensor<?x4xf32> -> tensor<?x4xf32>
          %y = linalg.matmul ins(%a, %b : tensor<?x3xf32>, tensor<3x4xf32>) outs(%z : tensor<?x4xf32>) -> tensor<?x4xf32>
          return %y : tensor<?x4xf32> }""",
        [[5, 3], [3, 4]],
        torch.matmul,
        "init_tensor",
    ),
    "old_bufferization": Program(
        """func.func @f(%a: memref<?x4xf32>, %b: memref<?x4xf32>) -> memref<?x4xf32> {
          %x = bufferization.to_tensor %a : memref<?x4xf32>
          %y = bufferization.to_tensor %b restrict : memref<?x4xf32>
          %s = arith.subf %x, %y : tensor<?x4xf32>
          %r = bufferization.to_memref %s : memref<?x4xf32>
          return %r : memref<?x4xf32> }""",
        [[3, 4], [3, 4]],
        torch.sub,
        "to_memref",
    ),
    "affine_loops_and_scalars": Program(
        """func.func @axpy(%a: f32, %x: memref<8xf32>, %y: memref<8xf32>) -> f32 {
          affine.for %i = 0 to 8 {
            %u = affine.load %x[%i] : memref<8xf32>
            %v = affine.load %y[%i] : memref<8xf32>
            %w = math.fma %a, %u, %v : f32
            affine.store %w, %y[%i] : memref<8xf32>
          }
          %first = affine.load %y[0] : memref<8xf32>
          return %first : f32 }""",
        [[], [8], [8]],
        lambda a, x, y: ((a * x + y)[0], a * x + y),
    ),
    "strided_result": Program(
        """func.func @f(%x: memref<4x6xf32>) -> (i32, memref<4x3xf32, strided<[6, 2], offset: 1>>) {
          %v = memref.subview %x[0, 1] [4, 3] [1, 2] : memref<4x6xf32> to memref<4x3xf32, strided<[6, 2], offset: 1>>
          %n = arith.constant -7 : i32
          return %n, %v : i32, memref<4x3xf32, strided<[6, 2], offset: 1>> }""",
        [[4, 6]],
        lambda x: (torch.tensor(-7, dtype=torch.int32), x[:, 1::2]),
    ),
    "torch_dialect": Program(
        """func.func @forward(%x: !torch.vtensor<[?,3],f32>, %w: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<[?,2],f32> {
          %b = torch.vtensor.literal(dense_resource<bias> : tensor<2xf32>) : !torch.vtensor<[2],f32>
          %y = torch.aten.linear %x, %w, %b : !torch.vtensor<[?,3],f32>, !torch.vtensor<[2,3],f32>, !torch.vtensor<[2],f32> -> !torch.vtensor<[?,2],f32>
          %r = torch.aten.relu %y : !torch.vtensor<[?,2],f32> -> !torch.vtensor<[?,2],f32>
          return %r : !torch.vtensor<[?,2],f32> }
        {-# dialect_resources: { builtin: { bias: "0x040000000000803F00000040" } } #-}""",
        [[5, 3], [2, 3]],
        lambda x, w: functional.linear(x, w, torch.tensor([1.0, 2.0])).relu(),
        "torch-mlir",
    ),
}
