"""PyTorch's private and experimental API. No other package uses it, so a new PyTorch changes only this."""

from torch.utils import _pytree as pytree

__all__ = ["flatten_dict_with_keys", "pytree"]

flatten_dict_with_keys = pytree._dict_flatten_with_keys
