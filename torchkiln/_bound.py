"""One build with its weights packed, ready to call."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from torchkiln._bound_code import BoundCode, bind_weights, check_has_memory, row_major
from torchkiln._build import Build
from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.instance import Instance
from torchkiln.backend.runtime.manifest import KernelProfile
from torchkiln.frontend.program.control import every_node


class BoundModel(BoundCode):
    """With its build at hand, so that it can be profiled, traced and saved."""

    def __init__(self, build: Build, threads: int) -> None:
        self.build, self.threads = build, threads
        program = build.program
        dtypes = [node.meta["val"].dtype for node in program.results]
        super().__init__(
            program.signature, self._packed(), dtypes, bool(build.lowered.steps.seed), program.state
        )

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
        return [as_array(row_major(tensor)) for tensor in (*tensors, *self.build.lowered.seeds())]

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
        return bind_weights(self.build.executable, weights, self.threads)


def _is_complex(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_complex()


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Shares the tensor's memory. NumPy has no bfloat16, so the backend takes its bits."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _check_unchanged(name: str, tensor: torch.Tensor, compiled_for: torch.Tensor) -> None:
    check_has_memory(name, tensor)
    if tensor.dtype != compiled_for.dtype or tensor.shape != compiled_for.shape:
        raise TorchKilnError(
            f"{name} was compiled as {compiled_for.dtype} {list(compiled_for.shape)}, "
            f"but is now {tensor.dtype} {list(tensor.shape)}.",
            code=Code.WEIGHTS_CHANGED,
            hint="refresh() takes new values only. Call torchkiln.compile again.",
        )
