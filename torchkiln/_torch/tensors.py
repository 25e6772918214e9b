"""A tensor's storage, and what PyTorch knows of writes to it."""

import torch

is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
lazy_clone = torch._lazy_clone


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def write_count(tensor: torch.Tensor) -> int:
    """Writes through `.data` are not counted, and an inference tensor counts none."""
    return 0 if tensor.is_inference() else tensor._version
