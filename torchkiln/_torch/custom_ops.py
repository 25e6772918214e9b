"""The kernels of operators that were defined in Python, and a way to try one out while tracing."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._higher_order_ops import auto_functionalize
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_map_only

# As the dispatcher prefers them. A kernel that names no key is a composite one.
_CPU_KEYS = ("CPU", "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd")
_COMPOSITE_KEYS = ("CompositeImplicitAutograd", "")


def _on_copied_arguments(op: OpOverload, **kwargs: Any) -> Any:
    written, _ = auto_functionalize.get_mutable_args(op)
    copies = tree_map_only(torch.Tensor, torch.clone, {name: kwargs[name] for name in written})
    return auto_functionalize.auto_functionalized_dense(op, (), **kwargs | copies)


def _on_copied_bases(op: OpOverload, **kwargs: Any) -> Any:
    copies = tree_map_only(torch.Tensor, torch.clone, {"_all_bases": kwargs.get("_all_bases", [])})
    return auto_functionalize.auto_functionalized_v2_dense(op, (), **kwargs | copies)


# In a functional graph, one of these holds each custom operator that writes to its arguments. PyTorch's own
# definitions copy by `as_strided`, through which a trace cannot follow a write.
MUTATION_WRAPPERS: dict[Any, Callable[..., Any]] = {
    auto_functionalize.auto_functionalized: _on_copied_arguments,
    auto_functionalize.auto_functionalized_v2: _on_copied_bases,
}


def called_by(node: torch.fx.Node) -> Any:
    """The node's target, or the custom operator inside it."""
    return node.args[0] if node.target in MUTATION_WRAPPERS else node.target


def namespace_of(function: Any) -> str | None:
    """None unless it is an operator, or one of an operator's overloads."""
    if isinstance(function, OpOverloadPacket):
        return str(function._qualified_op_name.partition("::")[0])
    return function.namespace if isinstance(function, OpOverload) else None


def overload_for(function: Any, args: Any, kwargs: Any) -> OpOverload:
    if isinstance(function, OpOverload):
        return function
    resolve = torch._C._jit_resolve_packet
    overload: OpOverload = getattr(function, resolve(function._qualified_op_name, *args, **kwargs))
    return overload


def python_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The kernel that runs on the CPU, if it was registered from Python."""
    name = op.name().partition("::")[2]
    for key in (*_CPU_KEYS, *_COMPOSITE_KEYS):
        if f"{op.namespace}/{name}/{key}" in torch.library._impls:
            keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
            return partial(torch.library.get_kernel(op, "CPU").call_boxed, keys)
        if key and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            return None
    return None


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Inside a trace, runs on fake tensors and leaves no node, guard or symbol to account for."""
    sizes: Any = detect_fake_mode().shape_env  # type: ignore[union-attr]
    with disable_proxy_modes_tracing(), sizes.suppress_guards(), sizes.ignore_fresh_unbacked_symbols():
        yield
