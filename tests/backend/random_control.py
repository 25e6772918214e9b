"""Seeded programs of nested branches and loops over tensors that are shared, resized and changed in place."""

import itertools
import random

import numpy as np

from tests.backend.staged_programs import function

TABLE = "tensor<?x2xi64>"
VARIABLES = 3
_TABLES = ", ".join([TABLE] * VARIABLES)
_DEEPEST = 3
_MOST_ROWS = 6


class Program:
    """`text` is its MLIR. Each statement also gives a function that does the same to a list of arrays."""

    def __init__(self, seed):
        self._rng, self._names, self._lines = random.Random(seed), itertools.count(), []
        names = ["%x", "%y", "%x"]
        self._run = self._block(names, 0, 5)
        self._lines.append(f"return {', '.join(names)} : {_TABLES}")
        self.text = function(f"%x: {TABLE}, %y: {TABLE}", _TABLES, "\n".join(self._lines))

    def __call__(self, x, y):
        tables = [x, y, x]
        self._run(tables)
        return tables

    def _emit(self, text):
        name = f"%v{next(self._names)}"
        self._lines.append(f"{name} = {text}")
        return name

    def _block(self, names, depth, length=3):
        kinds = [self._share, self._add, self._set_row, self._set_row, self._resize]
        kinds += [self._branch, self._counted_loop, self._loop] if depth < _DEEPEST else []
        choices = [self._rng.choice(kinds if depth else kinds[3:]) for _ in range(length - depth // 2)]
        statements = [kind(names, depth, *self._rng.choices(range(VARIABLES), k=2)) for kind in choices]
        return lambda tables: [statement(tables) for statement in statements]

    def _below(self, table, limit):
        """An index that the table's last row gives."""
        last = self._emit(f"arith.subi {self._rows(table)}, %c1 : index")
        element = self._emit(f"tensor.extract {table}[{last}, %c1] : {TABLE}")
        index = self._emit(f"arith.index_cast {element} : i64 to index")
        bound = limit if isinstance(limit, str) else self._emit(f"arith.constant {limit} : index")
        return self._emit(f"arith.remui {index}, {bound} : index")

    def _rows(self, table):
        return self._emit(f"tensor.dim {table}, %c0 : {TABLE}")

    def _share(self, names, depth, a, b):
        names[a] = names[b]
        return lambda tables: tables.__setitem__(a, tables[b])

    def _plus(self, table, number, kind=TABLE):
        return self._emit(
            f"""linalg.generic {{indexing_maps = [#all], iterator_types = ["parallel", "parallel"]}}
            outs({table} : {kind}) {{
            ^element(%old: i64):
              %term = arith.constant {number} : i64
              %new = arith.addi %old, %term : i64
              linalg.yield %new : i64
            }} -> {kind}"""
        )

    def _add(self, names, depth, a, b):
        number = self._rng.randrange(1, 99)
        names[a] = self._plus(names[b], number)
        return lambda tables: tables.__setitem__(a, tables[b] + number)

    def _set_row(self, names, depth, a, b):
        number, kind = self._rng.randrange(1, 99), "tensor<1x2xi64>"
        row = self._emit(f"tensor.extract_slice {names[b]}[0, 0] [1, 2] [1, 1] : {TABLE} to {kind}")
        row, at = self._plus(row, number, kind), self._below(names[b], self._rows(names[a]))
        names[a] = self._emit(
            f"tensor.insert_slice {row} into {names[a]}[{at}, 0] [1, 2] [1, 1] : {kind} into {TABLE}"
        )

        def run(tables):
            changed = tables[a].copy()
            changed[tables[b][-1, 1] % len(changed)] = tables[b][0] + number
            tables[a] = changed

        return run

    def _resize(self, names, depth, a, b):
        joined = self._emit(f"tensor.concat dim(0) {names[b]}, {names[a]} : ({TABLE}, {TABLE}) -> {TABLE}")
        wanted = self._emit(f"arith.addi {self._below(names[b], _MOST_ROWS)}, %c1 : index")
        kept = self._emit(f"arith.minsi {wanted}, {self._rows(joined)} : index")
        names[a] = self._emit(f"tensor.extract_slice {joined}[0, 0] [{kept}, 2] [1, 1] : {TABLE} to {TABLE}")

        def run(tables):
            tables[a] = np.concatenate([tables[b], tables[a]])[: tables[b][-1, 1] % _MOST_ROWS + 1]

        return run

    def _region(self, names, depth, more=""):
        inside = list(names)
        run = self._block(inside, depth + 1)
        self._lines.append(
            f"scf.yield {', '.join(inside)}{more and ', ' + more} : {_TABLES}{more and ', index'} }}"
        )
        return run

    def _fresh(self):
        return [f"%v{next(self._names)}" for _ in range(VARIABLES)]

    def _branch(self, names, depth, a, b):
        is_odd, results = self._emit(f"arith.cmpi eq, {self._below(names[a], 2)}, %c1 : index"), self._fresh()
        self._lines.append(f"{', '.join(results)} = scf.if {is_odd} -> ({_TABLES}) {{")
        odd = self._region(names, depth)
        self._lines.append("else {")
        even = self._region(names, depth)
        names[:] = results
        return lambda tables: (odd if tables[a][-1, 1] % 2 else even)(tables)

    def _counted_loop(self, names, depth, a, b):
        times, results, carried = self._below(names[a], 4), self._fresh(), self._fresh()
        starts = ", ".join(map("{} = {}".format, carried, names))
        header = f"scf.for {self._fresh()[0]} = %c0 to {times} step %c1 iter_args({starts}) -> ({_TABLES})"
        self._lines.append(f"{', '.join(results)} = {header} {{")
        body = self._region(carried, depth)
        names[:] = results
        return lambda tables: [body(tables) for _ in range(tables[a][-1, 1] % 4)]

    def _loop(self, names, depth, a, b):
        """Runs until the count reaches a number that the body may change."""
        results, tested, carried, (count, counted, total) = (self._fresh() for _ in range(4))
        starts, types = (
            ", ".join(map("{} = {}".format, [*tested, count], [*names, "%c0"])),
            f"{_TABLES}, index",
        )
        self._lines.append(
            f"{', '.join(results)}, {total} = scf.while ({starts}) : ({types}) -> ({types}) {{"
        )
        more = self._emit(f"arith.cmpi slt, {count}, {self._below(tested[a], 5)} : index")
        arguments = ", ".join(f"{name}: {TABLE}" for name in carried)
        self._lines.append(f"scf.condition({more}) {', '.join(tested)}, {count} : {types} }} do {{")
        self._lines.append(f"^body({arguments}, {counted}: index):")
        body = self._region(carried, depth, self._emit(f"arith.addi {counted}, %c1 : index"))
        names[:] = results

        def run(tables):
            for _ in itertools.takewhile(lambda count: count < tables[a][-1, 1] % 5, itertools.count()):
                body(tables)

        return run


def check_program(program, instance):
    rng = np.random.default_rng(0)
    for _ in range(30):
        x, y = (rng.integers(0, 1000, (rng.integers(1, _MOST_ROWS), 2)) for _ in range(2))
        expected = [table.copy() for table in [*program(x, y), x, y]]
        for got, wanted in zip([*instance(x, y), x, y], expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
