"""Names all that a graph's code depends on, so that it can be found without capturing the graph.

This is an allow-list. A graph with anything else in it, such as a custom operator, whose body may change
under the same name, has no key.
"""

import functools
import hashlib
import inspect
import operator
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx

import torchkiln
from torchkiln import backend, frontend
from torchkiln._dynamo.interpreting import is_copied, origin_of
from torchkiln._dynamo.replay import Replay
from torchkiln._dynamo.values import expression, value_of
from torchkiln._schemas.options import BackendOptions
from torchkiln._torch.ops import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    any_mode_is_active,
    set_grad_enabled,
)
from torchkiln.backend.target import find_target

_LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_PACKAGES = ("torch", "_operator", "builtins", "math")
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl", "wrap", "tag_activation_checkpoint")


class _NoKey(Exception):
    pass


def cache_key(replay: Replay, arguments: Sequence[Any], options: BackendOptions) -> str | None:
    """Dynamic sizes are left out: the stored contract says which ones the code is right for."""
    if options.max_error is not None:  # Other weights may give another error.
        return None
    plan = replay.plan
    try:
        parts = (
            _versions(),
            find_target(None, options.threads),
            options.model_dump_json(),
            _settings(),
            _graph(replay.graph_module),
            [(each.index, each.path, _tensor(arguments[each.index], ())) for each in plan.packed],
            [
                (each.index, each.kind, axes, _tensor(tensor, axes))
                for each, tensor, axes in zip(
                    plan.passed, plan.tensors(arguments), plan.dynamic_axes(arguments).values(), strict=True
                )
            ],
            [(each.index, each.kind, each.size_of) for each in replay.operands],
            _argument(dict(plan.constants)),
            [(_argument(each.value), each.order) for each in replay.computed],
        )
    except _NoKey:
        return None
    return f"graph {hashlib.sha256(repr(parts).encode(errors='backslashreplace')).hexdigest()}"


@functools.cache
def _versions() -> str:
    """With a hash of our source, so that no edit can be served stale code."""
    versions = torch.__version__, torch.version.git_version, sympy.__version__, metadata.version("torch-mlir")
    digest = hashlib.sha256(repr(versions).encode())
    for package in (torchkiln, frontend, backend):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _settings() -> tuple[Any, ...]:
    """PyTorch's global state that changes what an operation traces to."""
    if any_mode_is_active():
        raise _NoKey
    backends: Any = torch.backends
    return (
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_float32_matmul_precision(),
        backends.mkldnn.enabled,
        backends.mha.get_fastpath_enabled(),
        backends.cuda.flash_sdp_enabled(),
        backends.cuda.math_sdp_enabled(),
        backends.opt_einsum.enabled and backends.opt_einsum.strategy,
    )


def _graph(module: fx.GraphModule) -> list[Any]:
    return [(node.name, node.op, *_node(module, node)) for node in module.graph.nodes]


def _node(module: fx.GraphModule, node: fx.Node) -> tuple[Any, ...]:
    if node.op == "placeholder":
        return (_layout(value_of(node)),)
    if node.op == "get_attr":
        if not isinstance(body := operator.attrgetter(str(node.target))(module), fx.GraphModule):
            raise _NoKey
        return (_graph(body),)
    arguments = _argument((node.args, node.kwargs))
    if node.op == "output":
        return (arguments,)
    if node.op == "call_module":
        raise _NoKey
    target = _method(str(node.target)) if node.op == "call_method" else _function(node.target)
    return target, arguments, is_copied(node), origin_of(node)


def _function(function: Any) -> str:
    if isinstance(function, OpOverload | OpOverloadPacket):
        name, is_known = str(function), str(function).startswith(("aten.", "prims."))
    elif isinstance(function, HigherOrderOperator):
        name, is_known = function.name(), function.name() in _CONTROL_FLOW
    else:
        module, own_name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
        name = f"{module}.{own_name}"
        # Dynamo's own helpers look objects up in tables of this process.
        is_known = (
            module.partition(".")[0] in _PACKAGES
            and not module.startswith("torch._dynamo")
            and getattr(sys.modules.get(module), own_name, None) is function
            and _is_stock(function)
        )
    if not is_known:
        raise _NoKey
    return name


def _method(name: str) -> str:
    if not (hasattr(torch.Tensor, name) and _is_stock(getattr(torch.Tensor, name))):
        raise _NoKey
    return name


def _is_stock(function: Any) -> bool:
    """Whether it is native or PyTorch's own, and so not a user's replacement under the same name."""
    if inspect.isfunction(function):
        return function.__code__.co_filename.startswith(f"{torch.__path__[0]}/")
    is_native = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    return is_native or function in (torch.Size, set_grad_enabled) if callable(function) else False


def _argument(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return "node", value.name
    if isinstance(value, tuple | list):
        return type(value).__name__, *map(_argument, value)
    if isinstance(value, Mapping):
        return "dict", *map(_argument, value.items())
    if isinstance(value, slice):
        return "slice", *map(_argument, (value.start, value.stop, value.step))
    if type(value) not in _LITERALS:
        raise _NoKey
    return value


def _layout(value: Any) -> tuple[str, ...]:
    """As Dynamo guards it."""
    if not isinstance(value, torch.Tensor):
        return ()
    if value.layout != torch.strided or value.is_nested:
        raise _NoKey
    return tuple(_text(expression(size)) for size in (*value.shape, *value.stride(), value.storage_offset()))


_text = functools.lru_cache(1024)(str)


def _tensor(tensor: Any, dynamic_axes: Sequence[int]) -> tuple[Any, ...]:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        raise _NoKey
    shape = [None if axis in dynamic_axes else size for axis, size in enumerate(tensor.shape)]
    return tensor.dtype, shape, tensor.is_conj(), tensor.is_neg()
