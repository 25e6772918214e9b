"""Makes a Model of a file or of an object in memory."""

import os
import pickle
import types
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from torchkiln._errors import Code, TorchKilnError, in_words
from torchkiln.frontend.loading import exported, modules
from torchkiln.frontend.loading.archive import read_archive
from torchkiln.frontend.loading.file_kinds import EXPORT_HINT, bad_model, kind_of
from torchkiln.frontend.loading.model import Model
from torchkiln.frontend.loading.script_file import read_script, read_traced_types
from torchkiln.frontend.program.evaluation import reason

_MOVED = "The model was saved on a GPU, and was moved to the CPU."


def load(path: str | os.PathLike[str]) -> Model:
    """The content decides the format. A model file is a program: loading it can run any code."""
    kind = kind_of(Path(path))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That TorchScript is deprecated is not the caller's concern.
            if kind == "export":
                program, moved = read_archive(Path(path))
                return exported.model_of(program, (_MOVED,) if moved else ())
            if kind == "torchscript":
                return modules.model_of(read_script(Path(path)), read_traced_types(Path(path)))
            return modules.model_of(_load_fx(Path(path)))
    except TorchKilnError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torchao":
            raise TorchKilnError(
                "The model was quantised with torchao, which is not installed here.",
                code=Code.BAD_MODEL,
                hint='Run pip install ".[torchao]" in the source.',
            ) from error
        name = {"export": "a torch.export archive", "torchscript": "a TorchScript file"}.get(
            kind, "a torch.save file"
        )
        raise TorchKilnError(
            f"The file is {name}, but PyTorch {torch.__version__} could not read it: {reason(error)}",
            code=Code.BAD_MODEL,
            hint="It may be damaged, use a custom operator, or come from another version of PyTorch.",
        ) from error


def adopt(model: Any) -> Model:
    """`model` is a module of any kind, an ExportedProgram, or the path of a saved one."""
    if isinstance(model, str | os.PathLike):
        return load(model)
    if isinstance(model, ExportedProgram):
        return exported.model_of(model)
    if isinstance(model, torch.nn.Module):
        return modules.model_of(getattr(model, "_orig_mod", model))  # Inside torch.compile's wrapper.
    raise TorchKilnError(
        f"Expected an nn.Module, an ExportedProgram or the path of a saved model, got {in_words(model)}.",
        code=Code.BAD_MODEL,
        hint="Wrap a function in an nn.Module.",
    )


class _NamingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise bad_model(
                f"a pickle that needs '{module}.{name}', which is not installed here",
                f"A pickle names its classes and does not hold their code. {EXPORT_HINT}",
            ) from error


def _load_fx(path: Path) -> fx.GraphModule:
    pickles = types.SimpleNamespace(__name__="pickle", Unpickler=_NamingUnpickler, load=pickle.load)
    with path.open("rb") as file:
        saved = torch.load(file, map_location="cpu", pickle_module=pickles, weights_only=False)
    if isinstance(saved, fx.GraphModule):
        _move_code_to_cpu(saved)
        # Generated code finds each layer through `__getattr__`, which costs a small model 15% in eager.
        vars(saved).update(saved.named_children())
        return saved
    if isinstance(saved, torch.nn.Module):
        raise bad_model(f"a pickled {type(saved).__name__} module, which is not an FX GraphModule")
    if isinstance(saved, Mapping) and any(
        isinstance(value, torch.Tensor | Mapping) for value in saved.values()
    ):
        raise bad_model(
            f"a state_dict or checkpoint, which has weights ({list(saved)[:3]}, ...) and no code",
            f"Build the model and call load_state_dict. {EXPORT_HINT}",
        )
    raise bad_model(f"a torch.save of {in_words(saved)}")


def _move_code_to_cpu(module: fx.GraphModule) -> None:
    def on_cpu(value: Any) -> Any:
        is_gpu_name = isinstance(value, str) and value.partition(":")[0] in ("cuda", "mps", "xpu")
        return torch.device("cpu") if is_gpu_name or isinstance(value, torch.device) else value

    changed = False
    for node in module.graph.nodes:
        if node.op == "call_method" and node.target == "cuda":
            node.target, node.args, node.kwargs, changed = "cpu", node.args[:1], {}, True
        moved = fx.node.map_aggregate((node.args, node.kwargs), on_cpu)
        if moved != (node.args, node.kwargs):
            (node.args, node.kwargs), changed = moved, True
    if changed:
        module.recompile()
