"""The operator behind `flex_attention`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import flex_attention

FLEX_ATTENTION = torch.ops.higher_order.flex_attention
safe_softmax = torch.ops.aten._safe_softmax.default


@contextlib.contextmanager
def flex_attention_without_dynamo() -> Iterator[None]:
    """`flex_attention` then calls its operator directly, and leaves export's own tracing modes in place."""
    module: Any = flex_attention
    stock = module._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG, module.setup_compilation_env
    module._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG, module.setup_compilation_env = True, contextlib.nullcontext
    try:
        yield
    finally:
        module._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG, module.setup_compilation_env = stock
