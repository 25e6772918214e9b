"""A compiled model, called like the original."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from torchkiln._artifact.saving import save_artifact
from torchkiln._build import Build
from torchkiln._errors import Code, TorchKilnError
from torchkiln._system.files import FilePath
from torchkiln._torch.memory import address_of, memory_of


class CompiledModel:
    """Safe to call from several threads. Results are new tensors, without gradients.

    It holds a snapshot of the weights, and its own copy of any buffer that the model changes.
    """

    def __init__(self, build: Build, threads: int) -> None:
        self._build = build
        self._threads = threads
        self._flatten = build.program.signature.flatten
        self._rebuild = build.program.signature.rebuild
        self._seeds = build.lowered.seeds
        self._state_lock = threading.Lock()
        dtypes = [node.meta["val"].dtype for node in build.program.results]
        empty, cpu = torch.empty, torch.device("cpu")

        def allocate(index: int, shape: tuple[int, ...]) -> tuple[torch.Tensor, int]:
            result = empty(shape, dtype=dtypes[index], device=cpu)
            return result, result.data_ptr()

        self._allocate = allocate
        self.refresh()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self._flatten(args, kwargs)
        if not self._state:
            return self._run(tensors)
        with self._state_lock:
            return self._run([*tensors, *self._state])

    def _run(self, tensors: Sequence[torch.Tensor]) -> Any:
        # `dense` keeps any copy alive through the call.
        dense = [t if t.is_contiguous() and not t.is_neg() else t.resolve_neg().contiguous() for t in tensors]
        dense += self._seeds()
        addresses = [address_of(tensor) for tensor in dense]
        if 0 in addresses:
            _check_have_data(dense)
        results = self._instance.run(addresses, [tensor.shape for tensor in dense], self._allocate)
        return self._rebuild(results, tensors)

    def refresh(self) -> None:
        """Take the model's current weights and buffers. Nothing is compiled again."""
        program = self._build.program
        weights = [weight.read() for weight in program.weights]
        state = [weight.read() for weight in program.state]
        placeholders = program.placeholders
        expected = placeholders[: len(weights)] + placeholders[len(placeholders) - len(state) :]
        for weight, tensor, node in zip(
            (*program.weights, *program.state), weights + state, expected, strict=True
        ):
            _check_unchanged(weight.name, tensor, node.meta["val"])
        dense = [tensor.detach().resolve_neg().contiguous() for tensor in weights]
        arrays = [memory_of(tensor).reshape(tensor.shape) for tensor in dense]
        instance = self._build.executable.bind(arrays, self._threads)
        with self._state_lock, torch.inference_mode(False):
            self._instance = instance
            self._state = [tensor.detach().clone() for tensor in state]

    def save(self, path: FilePath) -> None:
        """Write the native code, and the weights and buffers that it holds now, for `torchkiln.load`."""
        with self._state_lock:
            instance, state = self._instance, [tensor.clone() for tensor in self._state]
        save_artifact(path, self._build, instance, state)

    def ir(self, stage: str) -> str:
        """The IR at "torch", "tosa", "linalg" or "llvm", with large constants elided."""
        return self._build.ir(stage)

    def __repr__(self) -> str:
        specs = self._build.program.signature.inputs
        inputs = ", ".join(f"{spec.name}: [{', '.join(map(str, spec.shape))}]" for spec in specs)
        return f"<compiled model ({inputs}), {len(self._build.executable.kernels)} kernels>"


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
