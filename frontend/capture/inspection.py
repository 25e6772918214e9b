"""What to refuse in a captured program, and what to tell its user about it."""

from collections.abc import Sequence

import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.ops import OpOverload, op_name
from torchkiln.frontend.capture.dynamic_shapes import Axes
from torchkiln.frontend.loading.model import Model
from torchkiln.frontend.program.control import every_node
from torchkiln.frontend.program.program import Program, origin_of
from torchkiln.frontend.program.views import arguments_by_name, name_of, share_memory


def mixes_types(node: fx.Node) -> bool:
    """Fake tensors let a layer take an input of the wrong dtype, where eager raises."""
    name = name_of(node)
    if not any(
        part in name for part in ("linear", "conv", "mm", "matmul", "norm", "lstm", "gru", "embedding")
    ):
        return False
    values = [operand.meta["val"] for operand in node.all_input_nodes]
    dtypes = [value.dtype for value in values if isinstance(value, torch.Tensor)]
    return dtypes[1] not in (torch.int32, torch.int64) if "embedding" in name else len(set(dtypes)) > 1


def check_weights(program: Program) -> None:
    tensors = [(weight, weight.read()) for weight in (*program.weights, *program.state)]
    for weight, tensor in tensors:
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized:
            kind = (
                f"on {tensor.device}"
                if not tensor.is_cpu
                else "quantised"
                if tensor.is_quantized
                else "sparse"
            )
            raise TorchKilnError(
                f"Expected the weight '{weight.name}' to be a dense tensor on the CPU, but it is {kind}.",
                code=Code.UNSUPPORTED_MODEL,
                hint="Call .cpu() on the model, with its float weights loaded.",
            )
    for changed, tensor in tensors[len(program.weights) :]:
        for other, shared in tensors:
            if other is not changed and tensor.numel() and share_memory(tensor, shared):
                raise TorchKilnError(
                    f"The model changes '{changed.name}' in place, and '{other.name}' shares its memory.",
                    code=Code.UNSUPPORTED_MODEL,
                    hint="Give each buffer that changes a tensor of its own.",
                )


def training_notes(program: Program) -> tuple[str, ...]:
    for node in every_node(program.graph):
        if isinstance(node.target, OpOverload):
            name, given = op_name(node.target), arguments_by_name(node)
            updates = "norm" in name and given.get("training") and given.get("running_mean") is not None
            if (
                updates
                or ("dropout" in name and given.get("train") and given.get("p"))
                or given.get("dropout_p")
            ):
                return (
                    f"The model is in training mode ({origin_of(node).module or name}) and runs as it is. "
                    "For inference, call eval() on it before you save or compile it.",
                )
    return ()


def fixed_axis_notes(model: Model, program: Program, dims: Sequence[Axes]) -> tuple[str, ...]:
    why = (
        "it was exported so"
        if model.format == "export"
        else "the model's code depends on it. A call with another size compiles another version"
    )
    return tuple(
        f"Axis {axis} of '{spec.name}' stays fixed at {spec.shape[axis]}: {why}."
        for spec, axes in zip(program.signature.inputs, dims, strict=True)
        for axis in axes
        if isinstance(spec.shape[axis], int)
    )
