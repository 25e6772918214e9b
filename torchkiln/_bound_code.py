"""Native code with its weights packed, called on tensors. It imports none of the compiler."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchkiln._errors import Code, TorchKilnError
from torchkiln._system.memory import keep_heap
from torchkiln._torch.memory import address_of, memory_of
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.runtime.instance import Instance
from torchkiln.backend.runtime.locks import fork_safe_lock
from torchkiln.frontend.program.program import Weight, fresh_seed
from torchkiln.frontend.program.signature import Signature

if TYPE_CHECKING:
    from torchkiln._fallback.executable import PartitionedExecutable


class BoundCode:
    """Holds a snapshot of the weights, and its own copy of each buffer that the model changes.

    Safe to call from several threads.
    """

    def __init__(
        self,
        signature: Signature,
        instance: Instance,
        dtypes: Sequence[torch.dtype],
        is_random: bool,
        state: Sequence[Weight],
    ) -> None:
        """`dtypes` are the results'."""
        self.flatten, self._rebuild = signature.flatten, signature.rebuild
        self.instance, self._is_random = instance, is_random
        self.state_lock = fork_safe_lock()
        empty, cpu = torch.empty, torch.device("cpu")

        def allocate(index: int, shape: tuple[int, ...]) -> tuple[torch.Tensor, int]:
            dtype = dtypes[index]
            result = empty(shape[:-1] if dtype.is_complex else shape, dtype=dtype, device=cpu)
            return result, result.data_ptr()

        self._allocate = allocate
        self._in_place = instance.updated_in_place(signature.mutated)
        with torch.inference_mode(False):
            self.state = [weight.read().detach().clone() for weight in state]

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
            t if t.is_contiguous() and not (t.is_neg() or t.is_complex()) else row_major(t) for t in tensors
        ]
        if self._is_random:
            dense.append(fresh_seed())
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


def bind_weights(
    executable: "Executable | PartitionedExecutable", weights: Sequence[torch.Tensor], threads: int
) -> Instance:
    if not isinstance(executable, Executable):
        return executable.bind(weights, threads)
    dense = list(map(row_major, weights))
    return executable.bind([memory_of(tensor).reshape(tensor.shape) for tensor in dense], threads)


def check_has_memory(name: str, tensor: torch.Tensor) -> None:
    if tensor.numel() and not (tensor.is_cpu and tensor.layout == torch.strided and address_of(tensor)):
        raise TorchKilnError(
            f"{name} is no longer a dense tensor with memory on the CPU.",
            code=Code.WEIGHTS_CHANGED,
            hint="Move the model back with .cpu().",
        )


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_complex())


def row_major(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as native code takes it: row-major, and a complex one as pairs of real numbers."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _check_have_data(tensors: Sequence[torch.Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.numel() and not address_of(tensor):
            raise TorchKilnError(
                f"Input {index} has the shape {list(tensor.shape)}, but no memory behind it.",
                code=Code.INVALID_INPUTS,
                stage="run",
                hint="Pass an ordinary tensor, not a fake one or one whose storage was freed.",
            )
