"""StableHLO's while, if, case, sort and scatter, against NumPy."""
# ruff: noqa: E501 (MLIR as tools print it)

import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 7)).astype("float32")
TIES = RANDOM.integers(0, 4, (5, 11)).astype("float32")

WHILE = """func.func @main(%x: tensor<3x7xf32>, %n: tensor<ui8>) -> (tensor<3x7xf32>, tensor<ui8>) {
  %zero = stablehlo.constant dense<0> : tensor<ui8>
  %r:2 = stablehlo.while(%i = %zero, %y = %x) : tensor<ui8>, tensor<3x7xf32>
   cond {
    %more = stablehlo.compare LT, %i, %n, UNSIGNED : (tensor<ui8>, tensor<ui8>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %one = stablehlo.constant dense<1> : tensor<ui8>
    %j = stablehlo.add %i, %one : tensor<ui8>
    %z = func.call @step(%y, %x) : (tensor<3x7xf32>, tensor<3x7xf32>) -> tensor<3x7xf32>
    stablehlo.return %j, %z : tensor<ui8>, tensor<3x7xf32>
  }
  return %r#1, %r#0 : tensor<3x7xf32>, tensor<ui8> }
func.func private @step(%y: tensor<3x7xf32>, %x: tensor<3x7xf32>) -> tensor<3x7xf32> {
  %t = stablehlo.reverse %y, dims = [1] : tensor<3x7xf32>
  %z = stablehlo.subtract %t, %x : tensor<3x7xf32>
  return %z : tensor<3x7xf32> }"""

# How many steps of the Collatz map reach 1: a branch inside a loop.
COLLATZ = """func.func @main(%start: tensor<i32>) -> tensor<i32> {
  %c0 = mhlo.constant dense<0> : tensor<i32>
  %c1 = mhlo.constant dense<1> : tensor<i32>
  %c2 = mhlo.constant dense<2> : tensor<i32>
  %c3 = mhlo.constant dense<3> : tensor<i32>
  %r:2 = "mhlo.while"(%start, %c0) ({
  ^bb0(%n: tensor<i32>, %k: tensor<i32>):
    %more = "mhlo.compare"(%n, %c1) {comparison_direction = "GT"} : (tensor<i32>, tensor<i32>) -> tensor<i1>
    "mhlo.return"(%more) : (tensor<i1>) -> ()
  }, {
  ^bb0(%n: tensor<i32>, %k: tensor<i32>):
    %low = mhlo.and %n, %c1 : tensor<i32>
    %odd = "mhlo.compare"(%low, %c1) {comparison_direction = "EQ"} : (tensor<i32>, tensor<i32>) -> tensor<i1>
    %next = "mhlo.if"(%odd) ({
      %t = mhlo.multiply %n, %c3 : tensor<i32>
      %u = mhlo.add %t, %c1 : tensor<i32>
      mhlo.return %u : tensor<i32>
    }, {
      %h = mhlo.divide %n, %c2 : tensor<i32>
      mhlo.return %h : tensor<i32>
    }) : (tensor<i1>) -> tensor<i32>
    %l = mhlo.add %k, %c1 : tensor<i32>
    "mhlo.return"(%next, %l) : (tensor<i32>, tensor<i32>) -> ()
  }) : (tensor<i32>, tensor<i32>) -> (tensor<i32>, tensor<i32>)
  return %r#1 : tensor<i32> }"""

# A running sum, as jax.lax.scan prints it.
SCAN = """func.func @main(%x: tensor<3x7xf32>) -> tensor<3x7xf32> {
  %c0 = stablehlo.constant dense<0> : tensor<i32>
  %c1 = stablehlo.constant dense<1> : tensor<i32>
  %c3 = stablehlo.constant dense<3> : tensor<i32>
  %zeros = stablehlo.constant dense<0.0> : tensor<1x7xf32>
  %all = stablehlo.constant dense<0.0> : tensor<3x7xf32>
  %r:3 = stablehlo.while(%i = %c0, %sum = %zeros, %out = %all) : tensor<i32>, tensor<1x7xf32>, tensor<3x7xf32>
   cond {
    %more = stablehlo.compare LT, %i, %c3, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %row = stablehlo.dynamic_slice %x, %i, %c0, sizes = [1, 7] : (tensor<3x7xf32>, tensor<i32>, tensor<i32>) -> tensor<1x7xf32>
    %s = stablehlo.add %sum, %row : tensor<1x7xf32>
    %o = stablehlo.dynamic_update_slice %out, %s, %i, %c0 : (tensor<3x7xf32>, tensor<1x7xf32>, tensor<i32>, tensor<i32>) -> tensor<3x7xf32>
    %j = stablehlo.add %i, %c1 : tensor<i32>
    stablehlo.return %j, %s, %o : tensor<i32>, tensor<1x7xf32>, tensor<3x7xf32>
  }
  return %r#2 : tensor<3x7xf32> }"""


def branches(op, selector, *bodies):
    regions = ", ".join(
        f"{{ %y = stablehlo.{body} %x : tensor<3x7xf32>\n stablehlo.return %y : tensor<3x7xf32> }}"
        for body in bodies
    )
    return f"""func.func @main(%x: tensor<3x7xf32>, %s: tensor<{selector}>) -> tensor<3x7xf32> {{
      %r = "stablehlo.{op}"(%s) ({regions}) : (tensor<{selector}>) -> tensor<3x7xf32>
      return %r : tensor<3x7xf32> }}"""


def sort(shape, element, comparison, dimension):
    """Sorts keys, and their positions with them."""
    keys, at, key = f"tensor<{shape}x{element}>", f"tensor<{shape}xi32>", f"tensor<{element}>"
    return f"""func.func @main(%x: {keys}, %at: {at}) -> ({keys}, {at}) {{
      %r:2 = "stablehlo.sort"(%x, %at) ({{
      ^bb0(%a: {key}, %b: {key}, %i: tensor<i32>, %j: tensor<i32>):
        %p = stablehlo.compare {comparison} : ({key}, {key}) -> tensor<i1>
        stablehlo.return %p : tensor<i1>
      }}) {{dimension = {dimension} : i64, is_stable = true}} : ({keys}, {at}) -> ({keys}, {at})
      return %r#0, %r#1 : {keys}, {at} }}"""


def sort_case(text, keys, axis, sign=1):
    positions = np.indices(keys.shape, "int32")[axis]
    order = np.argsort(sign * keys, axis, kind="stable")
    return text, [keys, positions], [np.take_along_axis(keys, order, axis), order.astype("int32")]


def scatter(indices, updates, numbers, body="%c = stablehlo.add %a, %b : tensor<f32>\n stablehlo.return %c"):
    return f"""func.func @main(%x: tensor<3x7xf32>, %at: tensor<{indices}>, %u: tensor<{updates}f32>) -> (tensor<3x7xf32>, tensor<3x7xf32>) {{
      %r = "stablehlo.scatter"(%x, %at, %u) <{{scatter_dimension_numbers = #stablehlo.scatter<{numbers}>}}> ({{
      ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        {body} : tensor<f32>
      }}) : (tensor<3x7xf32>, tensor<{indices}>, tensor<{updates}f32>) -> tensor<3x7xf32>
      return %r, %x : tensor<3x7xf32>, tensor<3x7xf32> }}"""


def added(index, updates):
    result = X.copy()
    np.add.at(result, index, updates)
    return [result, X]


U = RANDOM.normal(size=(5, 7)).astype("float32")
ROWS = "update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1"
IF, CASE = branches("if", "i1", "negate", "abs"), branches("case", "i32", "negate", "abs", "floor")
SPECIAL = np.float32([[1, np.nan, -np.inf, -2, np.inf, 0, -1]])

CASES = {
    "while": (WHILE, [X, np.uint8(2)], [(X[:, ::-1] - X)[:, ::-1] - X, np.uint8(2)]),
    "while, never entered": (WHILE, [X, np.uint8(0)], [X, np.uint8(0)]),
    "if in a while": (COLLATZ, [np.int32(27)], [np.int32(111)]),
    "scan": (SCAN, [X], [X.cumsum(0)]),
    "if, true": (IF, [X, np.True_], [-X]),
    "if, false": (IF, [X, np.False_], [abs(X)]),
    "case": (CASE, [X, np.int32(1)], [abs(X)]),
    "case, out of range": (CASE, [X, np.int32(-1)], [np.floor(X)]),
    "sort, stable": sort_case(sort("5x11", "f32", "LT, %a, %b", -1), TIES, 1),
    "sort, down columns of any size": sort_case(sort("?x?", "f32", "GT, %a, %b", 0), TIES, 0, -1),
    "sort, total order": sort_case(sort("1x7", "f32", "LT, %a, %b, TOTALORDER", 1), SPECIAL, 1),
    "sort, unsigned": sort_case(sort("5x11", "ui8", "LT, %a, %b", 1), (TIES * 80).astype("uint8"), 1),
    "scatter rows, repeated and out of range": (
        scatter("5x1xi32", "5x7x", ROWS),
        [X, np.int32([[2], [-1], [0], [3], [2]]), U],
        added([2, 0, 2], U[::2]),
    ),
    "scatter with no index vector, unsigned": (
        scatter("5xui8", "5x7x", ROWS),
        [X, np.uint8([1, 255, 1, 128, 0]), U],
        added([1, 1, 0], U[::2]),
    ),
    "scatter windows": (
        scatter("2x2xi64", "3x2x", "update_window_dims = [0], inserted_window_dims = [0], scatter_dims_to_operand_dims = [1, 0], index_vector_dim = 0"),
        [X, np.int64([[1, 4], [2, 0]]), U[:3, :2]],
        added(([2, 0], [[1, 4], [2, 5], [3, 6]]), U[:3, :2]),
    ),
    "scatter in batches": (
        scatter("3x2x1xi32", "3x2x", "inserted_window_dims = [1], input_batching_dims = [0], scatter_indices_batching_dims = [0], scatter_dims_to_operand_dims = [1], index_vector_dim = 2"),
        [X, np.int32([[0, 6], [3, 3], [5, 1]])[..., None], U[:3, :2]],
        added(([[0], [1], [2]], [[0, 6], [3, 3], [5, 1]]), U[:3, :2]),
    ),
    "scatter that sets one element": (
        scatter("2xi32", "", "inserted_window_dims = [0, 1], scatter_dims_to_operand_dims = [0, 1]", "stablehlo.return %b"),
        [X, np.int32([1, 5]), np.float32(9)],
        added((1, 5), 9 - X[1, 5]),
    ),
}  # fmt: skip


@pytest.mark.parametrize("pipeline", ["tuned", "reference"])
@pytest.mark.parametrize(("text", "inputs", "wanted"), CASES.values(), ids=CASES)
def test_it_runs(lower, pipeline, text, inputs, wanted):
    lower(text, inputs, pipeline=pipeline).assert_gives(wanted)


@pytest.mark.parametrize("name", ["while", "sort, unsigned", "scatter windows"])
def test_a_users_pipeline_is_completed_with_it(lower, name):
    text, inputs, wanted = CASES[name]
    short = lower(text, inputs, pipeline="stablehlo-legalize-to-linalg")
    assert short.report.leftovers[0].lowered_by == "torchkiln-stablehlo-to-scf"
    lower(text, inputs, pipeline=short.report.suggested_pipeline).assert_gives(wanted)
