"""Runs a partitioned program: its stages in native code, and the rest in PyTorch."""

import collections
import ctypes
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError
from torchkiln._fallback.eager import EagerOperation, Values
from torchkiln._fallback.partition import Partition, PartitionedGraph, PythonControlFlow
from torchkiln._fallback.sizes import Mismatch, Sizes
from torchkiln._fallback.stage import Stage, dtype_of
from torchkiln._torch.memory import address_of, memory_of
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.runtime.instance import Allocator, Array, Instance, Result, median_profile
from torchkiln.backend.runtime.manifest import KernelInfo, KernelProfile, Shape
from torchkiln.frontend.lowering.pipeline import Lowered
from torchkiln.frontend.program import control

EAGER_KIND = "eager"  # in a profile, the kind of an operation that PyTorch runs

RunPart = Callable[[Stage | EagerOperation, Values, Sizes], None]


class _BoundStage:
    def __init__(self, stage: Stage, lowered: Lowered, instance: Instance) -> None:
        self._stage, self._seeds, self.instance = stage, lowered.seeds, instance
        self._dtypes = [node.meta["val"].dtype for node in stage.program.results]

    def operands(self, values: Values, sizes: Sizes) -> list[torch.Tensor]:
        stage = self._stage
        return [
            *(_dense(values[node]) for node in stage.inputs),
            *(torch.empty(sizes[symbol.name], 0, device="cpu") for symbol in stage.sizes),
            *(
                torch.tensor(sizes[symbol.name], dtype=dtype_of(symbol), device="cpu")
                for symbol in stage.numbers
            ),
            *self._seeds(),
        ]

    def run(self, values: Values, sizes: Sizes) -> None:
        stage, tensors = self._stage, self.operands(values, sizes)
        results = self.instance.run([*map(address_of, tensors)], [t.shape for t in tensors], self._allocate)
        values.update(zip(stage.outputs, results, strict=False))
        for symbol, number in zip(stage.defines, results[len(stage.outputs) :], strict=True):
            sizes[symbol.name] = number.item()

    def _allocate(self, index: int, shape: Shape) -> tuple[torch.Tensor, int]:
        result = torch.empty(shape, dtype=self._dtypes[index], device="cpu")
        return result, result.data_ptr()


class PartitionedInstance(Instance):
    """Each stage packs its own weights. Those that PyTorch reads are kept as copies."""

    def __init__(
        self,
        partition: Partition,
        executables: Mapping[Stage, Executable],
        weights: Sequence[torch.Tensor],
        threads: int,
    ) -> None:
        self._main, program = partition.main, partition.program
        given = dict(zip(program.placeholders, weights, strict=False))
        self._stages = {}
        for stage, executable in executables.items():
            dense = [_dense(given[node].detach()) for node in stage.weights]
            instance = executable.bind([*map(_bits, dense)], threads)
            self._stages[stage] = _BoundStage(stage, partition.stages[stage], instance)
        readers = [part.node for part in self._main.parts if not isinstance(part, Stage)]
        read = {source for node in (*readers, program.graph.output_node()) for source in node.all_input_nodes}
        with torch.inference_mode(False):
            self._weights = {node: tensor.detach().clone() for node, tensor in given.items() if node in read}

    def updated_in_place(self, mutated: Sequence[int]) -> dict[int, int]:
        return {}

    def pack(self, weights: list[Array]) -> None:
        raise AssertionError("it takes its weights, as tensors, when it is made")

    def packed(self) -> list[Array]:
        return [block for stage in self._stages.values() for block in stage.instance.packed()]

    def run(
        self, addresses: Sequence[int], shapes: Sequence[Shape], allocate: Allocator[Result]
    ) -> list[Result]:
        results = []
        for index, value in enumerate(self._call(addresses, shapes, self._run_part)):
            shape = (*value.shape, 2) if value.is_complex() else tuple(value.shape)
            result, address = allocate(index, shape)
            _tensor_at(address, shape, value.dtype).copy_(value)
            results.append(result)
        return results

    def __call__(self, *arrays: Array) -> list[Array]:
        results = self._call_on(arrays, self._run_part)
        return [_bits(_dense(result)).copy() for result in results]

    def profile(self, *arrays: Array) -> list[KernelProfile]:
        """Each kernel's and each eager operation's total over a call. A stage's time is shared out as it
        is on the stage's last run, or is one entry where its kernels cannot be told apart."""
        seconds: collections.Counter[Any] = collections.Counter()
        runs: collections.Counter[Any] = collections.Counter()
        last: dict[Any, list[torch.Tensor]] = {}

        def timed(part: Stage | EagerOperation, values: Values, sizes: Sizes) -> None:
            if isinstance(part, Stage):
                last[part] = self._stages[part].operands(values, sizes)
            start = time.perf_counter()
            self._run_part(part, values, sizes)
            seconds[part] += time.perf_counter() - start  # type: ignore[assignment]
            runs[part] += 1

        parts = list(self._main.every_part())

        def sample() -> Array:
            seconds.clear(), runs.clear()  # type: ignore[func-returns-value]
            self._call_on(arrays, timed)
            return np.array([(seconds[part], 0, 0) for part in parts]).reshape(-1, 3)

        if not parts:
            return []
        profiles = []
        for part, whole in zip(parts, median_profile([*map(_as_kernel, parts)], sample), strict=True):
            kernels = self._stages[part].instance.profile(*map(_bits, last[part])) if part in last else []  # type: ignore[index]
            total = sum(kernel.seconds for kernel in kernels)
            profiles += (
                [
                    replace(
                        k,
                        seconds=whole.seconds * k.seconds / total,
                        flops=k.flops * runs[part],
                        bytes=k.bytes * runs[part],
                    )
                    for k in kernels
                ]
                if total
                else [whole]
            )
        return profiles

    def trace(self, *arrays: Array) -> Iterator[tuple[KernelInfo, dict[str, Array]]]:
        traced: list[tuple[KernelInfo, dict[str, Array]]] = []

        def watched(part: Stage | EagerOperation, values: Values, sizes: Sizes) -> None:
            if isinstance(part, Stage):
                stage = self._stages[part]
                operands = stage.operands(values, sizes)
                traced.extend(stage.instance.trace(*map(_bits, operands)))
            self._run_part(part, values, sizes)

        self._call_on(arrays, watched)
        return iter(traced)

    def _call_on(self, arrays: Sequence[Array], run_part: RunPart) -> Any:
        dense = [np.require(array, requirements=["C", "A"]) for array in arrays]
        results = self._call([a.ctypes.data for a in dense], [a.shape for a in dense], run_part)
        return [result.clone() for result in results]

    def _call(self, addresses: Sequence[int], shapes: Sequence[Shape], run_part: RunPart) -> Any:
        given = zip(addresses, shapes, self._main.placeholders, strict=True)
        tensors = [_tensor_at(address, shape, node.meta["val"].dtype) for address, shape, node in given]
        return _run_block(self._main, run_part, self._weights, {}, *tensors)

    def _run_part(self, part: Stage | EagerOperation, values: Values, sizes: Sizes) -> None:
        (self._stages[part] if isinstance(part, Stage) else part).run(values, sizes)


def _run_block(
    block: PartitionedGraph,
    run_part: RunPart,
    weights: Mapping[fx.Node, torch.Tensor],
    outer: Sizes,
    *operands: Any,
) -> Any:
    values, sizes = {**weights, **dict(zip(block.placeholders, operands, strict=True))}, dict(outer)
    try:
        block.operands.read(operands, sizes)
    except Mismatch as mismatch:
        raise TorchKilnError(
            f"A run-time check failed: the data gives {mismatch}.",
            code=Code.CHECK_FAILED,
            hint="Check the sizes and values of the inputs.",
        ) from None
    for part, dead in zip(block.parts, block.dead, strict=True):
        if isinstance(part, PythonControlFlow):
            bodies = [functools.partial(_run_block, body, run_part, {}, sizes) for body in part.bodies]
            steer = control.branch if part.node.target is control.branch else control.loop
            part.results.store(steer(bodies, *part.arguments(values, sizes)), values, sizes)
        else:
            run_part(part, values, sizes)
        for node in dead:
            values.pop(node, None)
    return block.results(values, sizes)


def _as_kernel(part: Stage | EagerOperation) -> KernelInfo:
    if isinstance(part, EagerOperation):
        return KernelInfo(part.node.name, EAGER_KIND, (part.node.name,), plain_loops=False)
    names = tuple(node.name for node in part.originals.values())
    return KernelInfo(f"stage_{names[0]}", "stage", names, plain_loops=False)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_neg().contiguous()


def _bits(dense: torch.Tensor) -> Array:
    return memory_of(dense).reshape(dense.shape)


def _tensor_at(address: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Shares the memory, which the caller keeps alive. A complex tensor's shape is that of its pairs."""
    shape = shape[:-1] if dtype.is_complex else shape
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
