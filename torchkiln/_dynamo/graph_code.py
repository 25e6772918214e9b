"""A graph's native code with all that it takes to call it, and its form in the cache."""

import io
import operator
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from pydantic import ConfigDict

from torchkiln._bound_code import BoundCode, bind_weights, check_has_memory
from torchkiln._dtypes import dtype_name
from torchkiln._errors import TorchKilnError
from torchkiln._torch import pytree
from torchkiln._torch.memory import memory_of
from torchkiln.backend.runtime.executable import Executable, ObjectCode
from torchkiln.frontend.calling.contract import Contract, Shape, Stored
from torchkiln.frontend.calling.sizes import check_sizes, small_sizes
from torchkiln.frontend.program.binding import Binder, rebuilder
from torchkiln.frontend.program.program import Weight
from torchkiln.frontend.program.signature import Signature

if TYPE_CHECKING:
    from torchkiln._fallback.executable import PartitionedExecutable

_DESCRIPTION = "graph.json"
# Export's names for tensors that the traced code made from literals.
_LITERALS = ("lifted_tensor_", "constant_")


class _Literal(Stored):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    dtype: str
    shape: tuple[int, ...]
    content: bytes

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Literal":
        dense = tensor.resolve_conj().resolve_neg().contiguous()
        return cls(dtype=dtype_name(dense.dtype), shape=dense.shape, content=memory_of(dense).tobytes())

    def tensor(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="cpu")
        memory_of(tensor).data.cast("B")[:] = self.content
        return tensor


class _Description(Stored):
    """A weight is one of the replay's buffers, by name, unless it is among `literals`."""

    contract: Contract
    weights: tuple[str, ...]
    literals: dict[str, _Literal]
    state: tuple[str, ...]
    result_dtypes: tuple[str, ...]
    is_random: bool
    notes: tuple[str, ...]


@dataclass(frozen=True)
class GraphCode:
    """`weights` and `state` can be read while the replay holds its buffers."""

    executable: "Executable | PartitionedExecutable"
    signature: Signature
    weights: tuple[Weight, ...]
    state: tuple[Weight, ...]
    result_dtypes: tuple[torch.dtype, ...]
    is_random: bool
    notes: tuple[str, ...]

    @property
    def contract(self) -> Contract:
        assert self.signature.binder
        return self.signature.binder.contract

    def accepts(self, shapes: Sequence[Shape]) -> bool:
        """Capture may have assumed more about the sizes than Dynamo did."""
        try:
            check_sizes(self.contract, shapes)
        except TorchKilnError:
            return False
        return not small_sizes(self.contract.inputs, shapes)

    def bind(self, threads: int) -> BoundCode:
        """Packs the weights, and keeps no second copy of what another graph has packed alike."""
        weights = [weight.read() for weight in self.weights]
        for weight, tensor in zip(self.weights, weights, strict=True):
            check_has_memory(weight.name, tensor)
        instance = bind_weights(self.executable, weights, threads)
        instance.share_packed()
        return BoundCode(self.signature, instance, self.result_dtypes, self.is_random, self.state)

    def to_bytes(self, buffers: Sequence[str]) -> bytes | None:
        """None unless it can be called again with only the replay's `buffers`."""
        others = [weight for weight in (*self.weights, *self.state) if weight.name not in buffers]
        is_flat = not any(leaf.kind in ("tuple", "list", "dict") for leaf in self.contract.result.children)
        are_literals = all(weight.name.startswith(_LITERALS) for weight in others)
        if not (isinstance(self.executable, Executable) and is_flat and are_literals):
            return None
        if any(weight.is_checked for weight in self.weights):
            return None
        description = _Description(
            contract=self.contract,
            weights=tuple(weight.name for weight in self.weights),
            literals={weight.name: _Literal.of(weight.read()) for weight in others},
            state=tuple(weight.name for weight in self.state),
            result_dtypes=tuple(map(dtype_name, self.result_dtypes)),
            is_random=self.is_random,
            notes=self.notes,
        )
        return self.executable.target_code.to_bytes({_DESCRIPTION: description.model_dump_json()})

    @classmethod
    def from_bytes(cls, content: bytes, replay: torch.nn.Module) -> "GraphCode":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            stored = _Description.model_validate_json(archive.read(_DESCRIPTION))

        def weight(name: str) -> Weight:
            literal = stored.literals.get(name)
            return Weight(name, literal.tensor if literal else partial(operator.attrgetter(name), replay))

        contract = stored.contract
        binder, leaves = Binder(contract), contract.result.children
        rebuild = rebuilder(pytree.tree_structure((0,) * len(leaves)), leaves, contract.mutated)
        return cls(
            ObjectCode.from_bytes(content).load(),
            Signature((), contract.mutated, binder.flatten, rebuild, binder),
            tuple(map(weight, stored.weights)),
            tuple(map(weight, stored.state)),
            tuple(getattr(torch, name) for name in stored.result_dtypes),
            stored.is_random,
            stored.notes,
        )
