"""A model as it was given to us, whatever its format. `loading.load` and `loading.adopt` make one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.export import ExportedProgram

from torchkiln._errors import Code, TorchKilnError, in_words
from torchkiln._torch import pytree
from torchkiln.frontend.program.evaluation import reason
from torchkiln.frontend.program.structure import Call

Format = Literal["export", "torchscript", "fx", "module"]


@dataclass(frozen=True)
class Argument:
    """One value that a caller can supply by name or by position.

    An export archive lists each tensor, also inside nested arguments (`batch_left`), and no constants. The
    other formats list the parameters of `forward`. `dtype` and `shape` are None where the model does not
    tell, and a size is None where it may vary. `kind` is "any" where nothing is declared.
    """

    name: str
    kind: Literal["tensor", "int", "float", "bool", "any"] = "tensor"
    dtype: torch.dtype | None = None
    shape: tuple[int | None, ...] | None = None
    required: bool = True


@dataclass(frozen=True)
class Model:
    """`eager` runs the model as it was given, as fast as PyTorch can: it is the reference for parity.

    It uses, and may change, the model's own buffers (see `Program.state`). `assemble` turns values keyed by
    `Argument.name` into a call. A `variadic` model also takes any number of values named `args_0`,
    `args_1`, and so on. `examples` is the call saved in the file, if any.
    """

    format: Format
    source: ExportedProgram | torch.nn.Module
    eager: Callable[..., Any]
    arguments: tuple[Argument, ...]
    assemble: Callable[[Mapping[str, Any]], Call]
    variadic: bool = False
    examples: Call | None = None
    notes: tuple[str, ...] = ()


def call_eager(model: Model, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
    """The model's own result. If it raises, that is the caller's fault, and the error says so."""
    try:
        with torch.no_grad():
            return model.eager(*args, **(kwargs or {}))
    except TorchKilnError:
        raise
    except Exception as error:
        given = [*pytree.tree_leaves(list(args)), *pytree.tree_leaves(dict(kwargs or {}))]
        came = "; ".join(map(in_words, given[:8])) or "no inputs"
        raise TorchKilnError(
            f"Expected the model to run in eager PyTorch, but it raised {reason(error)} "
            f"(it was given {came}).",
            code=Code.MODEL_RAISED,
            hint="Check the count, order, shapes, dtypes and value ranges of the inputs.",
        ) from error
