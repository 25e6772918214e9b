"""The insides of `nn.Module` and of TorchScript."""

from typing import Any

import torch

NativeModule = torch._C.ScriptModule
NativeObject = torch._C.ScriptObject
ScriptFileReader = torch._C.PyTorchFileReader
infer_script_type = torch._C._jit_try_infer_type
# The attributes under which a module keeps others.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def is_derived_attribute(module: object, name: str) -> bool:
    """Whether PyTorch itself works this attribute out again from the parameters, before each use."""
    if name in ("_flat_weights", "_flat_weight_refs"):
        return True
    hooks = getattr(module, "_forward_pre_hooks", {}).values()
    return any(
        type(hook).__module__.startswith("torch.nn.utils.") and name in vars(hook).values() for hook in hooks
    )


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table of buffers, not a copy."""
    return module._buffers


def native_module(module: torch.nn.Module) -> Any:
    """The NativeModule behind a ScriptModule."""
    return module._c


def script_methods(module: torch.nn.Module) -> dict[str, Any]:
    native = native_module(module)
    return {name: native._get_method(name) for name in native._method_names()}


def traced_inputs(module: torch.nn.Module) -> Any:
    """What `forward` was traced on, or None."""
    return dict(native_module(module)._retrieve_traced_inputs().items()).get("forward")


def native_children(native: Any) -> dict[str, Any]:
    return dict(torch._C.ModuleDict(native).items())


def native_attribute_names(native: Any) -> list[str]:
    iterators = torch._C._jit_debug_module_iterators(native)  # type: ignore[attr-defined]
    return [name for name, _ in iterators["named_attributes"]]
