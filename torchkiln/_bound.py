"""One build with its weights packed, ready to call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from torchkiln._build import Build
from torchkiln._errors import Code, TorchKilnError
from torchkiln._fallback.executable import PartitionedExecutable
from torchkiln._system.memory import keep_heap
from torchkiln._torch.memory import address_of, memory_of
from torchkiln.backend.runtime.instance import Instance
from torchkiln.backend.runtime.locks import fork_safe_lock
from torchkiln.backend.runtime.manifest import KernelProfile
from torchkiln.frontend.program.control import every_node


class BoundModel:
    """Holds a snapshot of the weights, and its own copy of each buffer that the model changes.

    Safe to call from several threads.
    """

    def __init__(self, build: Build, threads: int) -> None:
        self.build, self.threads = build, threads
        self.flatten = build.program.signature.flatten
        self._rebuild = build.program.signature.rebuild
        self._seeds = build.lowered.seeds
        self.state_lock = fork_safe_lock()
        dtypes = [node.meta["val"].dtype for node in build.program.results]
        empty, cpu = torch.empty, torch.device("cpu")

        def allocate(index: int, shape: tuple[int, ...]) -> tuple[torch.Tensor, int]:
            dtype = dtypes[index]
            result = empty(shape[:-1] if dtype.is_complex else shape, dtype=dtype, device=cpu)
            return result, result.data_ptr()

        self._allocate = allocate
        self.instance = self._packed()
        self._in_place = self.instance.updated_in_place(build.program.signature.mutated)
        with torch.inference_mode(False):
            self.state = [weight.read().detach().clone() for weight in build.program.state]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.flatten(args, kwargs))

    def call(self, inputs: Sequence[torch.Tensor]) -> Any:
        """`inputs` come from `flatten`."""
        if not self.state:
            return self.run(inputs)
        with self.state_lock:
            return self.run([*inputs, *self.state])

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """`tensors` are the inputs and then the state."""
        # `dense` keeps any copy alive through the call.
        dense = [
            t if t.is_contiguous() and not (t.is_neg() or t.is_complex()) else _dense(t) for t in tensors
        ]
        dense += self._seeds()
        addresses = [address_of(tensor) for tensor in dense]
        if 0 in addresses:
            _check_have_data(dense)
        allocate = functools.partial(self._reuse, tensors) if self._in_place else self._allocate
        results = self.instance.run(addresses, [tensor.shape for tensor in dense], allocate)
        if len(results) > 1:  # glibc adapts to one large block, but not to many, such as a decoder's cache
            keep_heap(2 * sum([result.nbytes for result in results]))
        return self._rebuild(results, tensors)

    def _reuse(
        self, tensors: Sequence[torch.Tensor], index: int, shape: tuple[int, ...]
    ) -> tuple[torch.Tensor, int]:
        """Gives a changed tensor as its own result, where the code allows that."""
        if index in self._in_place and _is_dense(tensor := tensors[self._in_place[index]]):
            return tensor, tensor.data_ptr()
        return self._allocate(index, shape)

    def profile(self, inputs: Sequence[torch.Tensor]) -> Sequence[KernelProfile]:
        return self.instance.profile(*self._arrays([*inputs, *self.state]))

    def trace(self, tensors: Sequence[torch.Tensor]) -> dict[str, NDArray[Any]]:
        """By node name, the results and each value that lies in memory between two kernels."""
        arrays, names = self._arrays(tensors), [node.name for node in self.build.program.results]
        stored = {name: array for _, values in self.instance.trace(*arrays) for name, array in values.items()}
        values = stored | dict(zip(names, self.instance(*arrays), strict=True))
        # What is stored for a complex node may be either of its parts.
        nodes = every_node(self.build.program.graph)
        in_parts = {node.name for node in nodes if _is_complex(node.meta.get("val"))}
        return {name: array for name, array in values.items() if name not in in_parts}

    def _arrays(self, tensors: Sequence[torch.Tensor]) -> list[NDArray[Any]]:
        return [as_array(_dense(tensor)) for tensor in (*tensors, *self._seeds())]

    def _packed(self) -> Instance:
        program = self.build.program
        weights = [weight.read() for weight in program.weights]
        state = [weight.read() for weight in program.state]
        placeholders = program.placeholders
        expected = placeholders[: len(weights)] + placeholders[len(placeholders) - len(state) :]
        for weight, tensor, node in zip(
            (*program.weights, *program.state), weights + state, expected, strict=True
        ):
            _check_unchanged(weight.name, tensor, node.meta["val"])
        if isinstance(self.build.executable, PartitionedExecutable):
            return self.build.executable.bind(weights, self.threads)
        dense = list(map(_dense, weights))
        arrays = [memory_of(tensor).reshape(tensor.shape) for tensor in dense]
        return self.build.executable.bind(arrays, self.threads)


def _is_complex(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_complex()


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_complex())


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as native code takes it: row-major, and a complex one as pairs of real numbers."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Shares the tensor's memory. NumPy has no bfloat16, so the backend takes its bits."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _check_have_data(tensors: Sequence[torch.Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.numel() and not address_of(tensor):
            raise TorchKilnError(
                f"Input {index} has the shape {list(tensor.shape)}, but no memory behind it.",
                code=Code.INVALID_INPUTS,
                stage="run",
                hint="Pass an ordinary tensor, not a fake one or one whose storage was freed.",
            )


def _check_unchanged(name: str, tensor: torch.Tensor, compiled_for: torch.Tensor) -> None:
    if tensor.numel() and not (tensor.is_cpu and tensor.layout == torch.strided and address_of(tensor)):
        raise TorchKilnError(
            f"{name} is no longer a dense tensor with memory on the CPU.",
            code=Code.WEIGHTS_CHANGED,
            hint="Move the model back with .cpu().",
        )
    if tensor.dtype != compiled_for.dtype or tensor.shape != compiled_for.shape:
        raise TorchKilnError(
            f"{name} was compiled as {compiled_for.dtype} {list(compiled_for.shape)}, "
            f"but is now {tensor.dtype} {list(tensor.shape)}.",
            code=Code.WEIGHTS_CHANGED,
            hint="refresh() takes new values only. Call torchkiln.compile again.",
        )
