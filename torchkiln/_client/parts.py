"""A model, its inputs and its options, as the parts of a form."""

import contextlib
import io
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchkiln._client.connection import Part
from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.options import TrialKind
from torchkiln._schemas.precision import Precision, PrecisionPlan
from torchkiln._system.files import FilePath

Inputs = FilePath | Mapping[str, ArrayLike] | Sequence[ArrayLike] | NDArray[Any]


class RunKeywords(TypedDict, total=False):
    """`RunOptions`, as keyword arguments."""

    threads: int | None
    pipeline: str
    target: str | Sequence[str] | None
    fallback: bool
    rtol: float | None
    atol: float | None
    input_specs: Sequence[Mapping[str, Any]] | None
    seed: int
    dynamic_shapes: Mapping[str, Sequence[int]] | None
    model_id: str | None
    timing_budget_s: float
    trials: Sequence[TrialKind]
    trial_seeds: int
    precision: Precision
    max_error: float | None
    plan: PrecisionPlan | Mapping[str, Any] | FilePath | None


class ServingOptions(RunKeywords, total=False):
    check_rate: float
    max_batch_size: int
    run_id: str | None


@contextlib.contextmanager
def opened(
    model: FilePath | None, inputs: Inputs | None, dataset: FilePath | None, plan: PrecisionPlan | None
) -> Iterator[dict[str, Part]]:
    with contextlib.ExitStack() as stack:
        parts = {} if model is None else {"model": _open("model", model, stack)}
        if isinstance(inputs, str) or hasattr(inputs, "__fspath__"):
            parts["inputs"] = _open("inputs", inputs, stack)
        elif inputs is not None:
            parts["inputs"] = "inputs.npz", _as_npz(inputs)
        if dataset is not None:
            parts["dataset"] = _open("dataset", dataset, stack)
        if plan is not None:
            parts["plan"] = "plan.json", io.BytesIO(plan.model_dump_json(exclude_none=True).encode())
        yield parts


def as_array(name: str, value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        cause = str(error)
    else:
        if array.dtype.kind in "biuf":
            return array
        cause = f"its type is {array.dtype}"
    raise TorchKilnError(
        f"The input '{name}' is not an array of numbers that NumPy can hold: {cause}.",
        code=Code.INVALID_INPUTS,
    )


def _open(role: str, path: Any, stack: contextlib.ExitStack) -> Part:
    try:
        file = stack.enter_context(Path(path).open("rb"))  # noqa: SIM115
    except TypeError:
        raise TorchKilnError(
            f"Expected the {role} to be the path of a file, got a {type(path).__name__}.",
            code=Code.MISSING_FILE,
            hint="Save it first, with torch.export.save.",
        ) from None
    except OSError as error:
        raise TorchKilnError(
            f"The {role} file {path} cannot be read: {error.strerror}.", code=Code.MISSING_FILE
        ) from None
    name = Path(path).name.encode(errors="replace").decode()
    # A form states its length, which a pipe cannot tell.
    return name, file if file.seekable() else io.BytesIO(file.read())


def _as_npz(inputs: Any) -> io.BytesIO:
    if not isinstance(inputs, Mapping):
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        inputs = {f"arr_{index}": value for index, value in enumerate(listed)}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, value in inputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, as_array(name, value), allow_pickle=False)
    return content
