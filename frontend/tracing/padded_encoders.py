"""`nn.TransformerEncoder` gives zeros at padded positions in inference, and other values when it is traced.

In eager it packs its rows into a nested tensor, if all their padding is at the end. These hooks put the same
zeros into the graph.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def padded_only_at_the_end(padding: Tensor) -> Tensor:
    return ~(padding[:, :-1] & ~padding[:, 1:]).any()


@contextlib.contextmanager
def zeroing_padding(root: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for module in root.modules():
            if isinstance(module, nn.TransformerEncoder) and _packs(module):
                _hook(module, hooks)
        yield


def _packs(encoder: nn.TransformerEncoder) -> bool:
    enabled = getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    return (
        enabled and not encoder.layers[0].training and type(encoder).forward is nn.TransformerEncoder.forward
    )


def _hook(encoder: nn.TransformerEncoder, hooks: contextlib.ExitStack) -> None:
    call: dict[str, Any] = {}

    def remember(_: nn.Module, args: Any, kwargs: Any) -> None:
        call.clear()
        call.update(inspect.signature(encoder.forward).bind(*args, **kwargs).arguments)

    def zero(_: nn.Module, args: Any, result: Tensor) -> Tensor:
        if call.get("src_key_padding_mask") is None or call.get("mask") is not None or result.dim() != 3:
            return result
        padding = call["src_key_padding_mask"].bool()
        return result.masked_fill((padding & padded_only_at_the_end(padding))[..., None], 0.0)

    hooks.enter_context(encoder.register_forward_pre_hook(remember, with_kwargs=True))
    hooks.enter_context(encoder.layers[-1].register_forward_hook(zero))
