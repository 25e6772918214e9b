"""Reads the entry function's signature."""

from torch_mlir import ir

from torchkiln._dtypes import BY_MLIR
from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.manifest import EntrySignature, TensorType


def tensor_spec(tensor: ir.Type, names: tuple[str, ...] = (), typical: tuple[int, ...] = ()) -> TensorType:
    if not isinstance(tensor, ir.RankedTensorType) or str(tensor.element_type) not in BY_MLIR:
        raise TorchKilnError(
            f"Expected a ranked tensor of {', '.join(BY_MLIR)}, but got {tensor}.", code=Code.UNSUPPORTED_TYPE
        )
    shape = tuple(None if tensor.is_dynamic_dim(axis) else size for axis, size in enumerate(tensor.shape))
    return TensorType(str(tensor.element_type), shape, names, typical)


def read_signature(function: ir.OpView) -> EntrySignature:
    weights, inputs = [], []
    listed = function.attributes["arg_attrs"] if "arg_attrs" in function.attributes else None  # noqa: SIM401
    for index, tensor in enumerate(function.type.inputs):
        attributes = {named.name: named.attr for named in listed[index]} if listed else {}
        names = tuple(name.value for name in attributes.get("torchkiln.dims", ()))
        spec = tensor_spec(tensor, names, tuple(attributes.get("torchkiln.typical", ())))
        if "torchkiln.weight" not in attributes:
            inputs.append(spec)
        elif inputs or None in spec.shape:
            raise TorchKilnError(
                "Weights must come first and have static shapes.", code=Code.INVALID_MLIR, stage="lower"
            )
        else:
            weights.append(spec)
    return EntrySignature(tuple(weights), tuple(inputs), tuple(map(tensor_spec, function.type.results)))
