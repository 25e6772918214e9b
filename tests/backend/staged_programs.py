"""Small functions with control flow and data-dependent sizes, each beside NumPy's account of it."""

import numpy as np

PRELUDE = """
#all = affine_map<(i, j) -> (i, j)>
#each = affine_map<(i) -> (i)>
#none = affine_map<(i) -> ()>
func.func private @torchkiln_check(i1, i64, i64)
"""
CONSTANTS = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n0 = arith.constant 0 : i64
  %n1 = arith.constant 1 : i64
  %zero = arith.constant 0.0 : f32
"""
ROWS = "tensor<?x24xf32>"
WEIGHT = "%w: tensor<24x24xf32> {torchkiln.weight}"
X = f'%x: {ROWS} {{torchkiln.dims = ["n", ""]}}'


def function(arguments, results, body):
    return f"{PRELUDE}func.func @main({arguments}) -> ({results}) {{{CONSTANTS}{body}}}"


def layer(result, x):
    """tanh(x @ w.T), where %wt is made by TRANSPOSED."""
    return f"""
  {result}_n = tensor.dim {x}, %c0 : {ROWS}
  {result}_e = tensor.empty({result}_n) : {ROWS}
  {result}_z = linalg.fill ins(%zero : f32) outs({result}_e : {ROWS}) -> {ROWS}
  {result}_p = linalg.matmul ins({x}, %wt : {ROWS}, tensor<24x24xf32>) outs({result}_z : {ROWS}) -> {ROWS}
  {result} = math.tanh {result}_p : {ROWS} loc("{result[1:]}")
"""


TRANSPOSED = """
  %we = tensor.empty() : tensor<24x24xf32>
  %wt = linalg.transpose ins(%w : tensor<24x24xf32>) outs(%we : tensor<24x24xf32>) permutation = [1, 0]
"""

# One branch keeps the size and the other doubles it. The second result is an input, or the first again.
BRANCH = function(
    f"{WEIGHT}, {X}, %flag: tensor<i1>",
    f"{ROWS}, {ROWS}",
    f"""{TRANSPOSED}
  %taken = tensor.extract %flag[] : tensor<i1>
  %y:2 = scf.if %taken -> ({ROWS}, {ROWS}) {{
    {layer("%then", "%x")}
    scf.yield %then, %then : {ROWS}, {ROWS}
  }} else {{
    %twice = tensor.concat dim(0) %x, %x : ({ROWS}, {ROWS}) -> {ROWS}
    {layer("%otherwise", "%twice")}
    scf.yield %otherwise, %x : {ROWS}, {ROWS}
  }}
  return %y#0, %y#1 : {ROWS}, {ROWS}
""",
)


def branch(w, x, flag):
    y = np.tanh((x if flag else np.concatenate([x, x])) @ w.T)
    return y, y if flag else x


# Two tensors change places at each step, and one of them grows when the step is odd.
NESTED = function(
    f"{WEIGHT}, {X}, %count: tensor<i64>",
    f"{ROWS}, {ROWS}",
    f"""{TRANSPOSED}
  %stop = tensor.extract %count[] : tensor<i64>
  %y:3 = scf.while (%i = %n0, %a = %x, %b = %x) : (i64, {ROWS}, {ROWS}) -> (i64, {ROWS}, {ROWS}) {{
    %more = arith.cmpi slt, %i, %stop : i64
    scf.condition(%more) %i, %a, %b : i64, {ROWS}, {ROWS}
  }} do {{
  ^body(%i: i64, %a: {ROWS}, %b: {ROWS}):
    {layer("%next", "%a")}
    %odd = arith.trunci %i : i64 to i1
    %grown = scf.if %odd -> {ROWS} {{
      %longer = tensor.concat dim(0) %next, %x : ({ROWS}, {ROWS}) -> {ROWS}
      scf.yield %longer : {ROWS}
    }} else {{
      scf.yield %next : {ROWS}
    }}
    %j = arith.addi %i, %n1 : i64
    scf.yield %j, %b, %grown : i64, {ROWS}, {ROWS}
  }}
  return %y#1, %y#2 : {ROWS}, {ROWS}
""",
)


def nested(w, x, count):
    a = b = x
    for i in range(count):
        following = np.tanh(a @ w.T)
        a, b = b, np.concatenate([following, x]) if i % 2 else following
    return a, b


# Rows from `start` up to `stop` are each replaced by a layer of the row before.
ROW_BY_ROW = function(
    f"{WEIGHT}, {X}, %bounds: tensor<2xi64>",
    f"{ROWS}, {ROWS}",
    f"""{TRANSPOSED}
  %first = tensor.extract %bounds[%c0] : tensor<2xi64>
  %last = tensor.extract %bounds[%c1] : tensor<2xi64>
  %start = arith.index_cast %first : i64 to index
  %stop = arith.index_cast %last : i64 to index
  %n = tensor.dim %x, %c0 : {ROWS}
  %length = arith.index_cast %n : index to i64
  %negated = arith.negf %x : {ROWS}
  %y = scf.for %i = %start to %stop step %c1 iter_args(%rows = %negated) -> {ROWS} {{
    %position = arith.index_cast %i : index to i64
    %inside = arith.cmpi slt, %position, %length : i64
    func.call @torchkiln_check(%inside, %position, %length) {{message = "row {{0}} is not among {{1}}"}}
      : (i1, i64, i64) -> ()
    %before = arith.subi %i, %c1 : index
    %row = tensor.extract_slice %rows[%before, 0] [%c1, 24] [1, 1] : {ROWS} to {ROWS}
    {layer("%new", "%row")}
    %updated = tensor.insert_slice %new into %rows[%i, 0] [%c1, 24] [1, 1] : {ROWS} into {ROWS}
    scf.yield %updated : {ROWS}
  }}
  return %y, %negated : {ROWS}, {ROWS}
""",
)


def row_by_row(w, x, bounds):
    rows = -x
    for i in range(*bounds):
        rows[i] = np.tanh(rows[i - 1] @ w.T)
    return rows, -x


# A layer of the first `count` rows, and `count` squared zeros.
FIRST_ROWS = function(
    f"{WEIGHT}, {X}, %count: tensor<i64>",
    f"{ROWS}, tensor<?x?xf32>",
    f"""{TRANSPOSED}
  {layer("%all", "%x")}
  %number = tensor.extract %count[] : tensor<i64>
  %size = arith.index_cast %number : i64 to index
  %room = tensor.empty(%size, %size) : tensor<?x?xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%room : tensor<?x?xf32>) -> tensor<?x?xf32>
  %n = tensor.dim %x, %c0 : {ROWS}
  %kept = arith.minsi %size, %n : index
  %head = tensor.extract_slice %all[0, 0] [%kept, 24] [1, 1] : {ROWS} to {ROWS}
  {layer("%y", "%head")}
  return %y, %zeros : {ROWS}, tensor<?x?xf32>
""",
)


def first_rows(w, x, count):
    return np.tanh(np.tanh(x @ w.T)[:count] @ w.T), np.zeros((count, count), np.float32)


# Follows `links` until it meets a zero. A link that is out of range leads back to itself.
CHASE = function(
    "%links: tensor<5xi64>, %start: tensor<1xi64>",
    "tensor<1xi64>",
    """
  %n5 = arith.constant 5 : i64
  %end = scf.while (%at = %start) : (tensor<1xi64>) -> tensor<1xi64> {
    %here = tensor.extract %at[%c0] : tensor<1xi64>
    %more = arith.cmpi ne, %here, %n0 : i64
    scf.condition(%more) %at : tensor<1xi64>
  } do {
  ^body(%at: tensor<1xi64>):
    %room = tensor.empty() : tensor<1xi64>
    %next = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel"]}
        ins(%at : tensor<1xi64>) outs(%room : tensor<1xi64>) {
    ^element(%link: i64, %old: i64):
      %inside = arith.cmpi ult, %link, %n5 : i64
      func.call @torchkiln_check(%inside, %link, %n5) {message = "link {0} is not below {1}"}
        : (i1, i64, i64) -> ()
      %safe = arith.select %inside, %link, %n0 : i64
      %index = arith.index_cast %safe : i64 to index
      %found = tensor.extract %links[%index] : tensor<5xi64>
      %chosen = arith.select %inside, %found, %link : i64
      linalg.yield %chosen : i64
    } -> tensor<1xi64>
    scf.yield %next : tensor<1xi64>
  }
  return %end : tensor<1xi64>
""",
)

# Canonicalisation makes this a select of whole tensors.
EITHER = function(
    f"{WEIGHT}, {X}, %flag: tensor<i1>",
    ROWS,
    f"""
  %taken = tensor.extract %flag[] : tensor<i1>
  %rows = tensor.cast %w : tensor<24x24xf32> to {ROWS}
  %y = scf.if %taken -> {ROWS} {{ scf.yield %x : {ROWS} }} else {{ scf.yield %rows : {ROWS} }}
  return %y : {ROWS}
""",
)


def either(w, x, flag):
    return [x if flag else w]


COUNT_DOWN = function(
    "%x: tensor<?xi64>",
    "tensor<?xi64>",
    """
  %n = tensor.dim %x, %c0 : tensor<?xi64>
  %y:2 = scf.while (%i = %c0, %t = %x) : (index, tensor<?xi64>) -> (index, tensor<?xi64>) {
    %more = arith.cmpi slt, %i, %n : index
    scf.condition(%more) %i, %t : index, tensor<?xi64>
  } do {
  ^body(%i: index, %t: tensor<?xi64>):
    %left = arith.subi %n, %i : index
    %number = arith.index_cast %left : index to i64
    %filled = tensor.insert %number into %t[%i] : tensor<?xi64>
    %j = arith.addi %i, %c1 : index
    scf.yield %j, %filled : index, tensor<?xi64>
  }
  return %y#1 : tensor<?xi64>
""",
)
