"""Reports a bug that the compiler meets on one of a model's operations."""

import traceback

from torchkiln._errors import Code, TorchKilnError
from torchkiln.frontend.program.program import Origin


def raised_by_torchkiln(error: BaseException) -> bool:
    """Whether the innermost Python frame of the traceback is ours, and not PyTorch's or the model's."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith("torchkiln.")


def internal_error(origin: Origin, error: BaseException) -> TorchKilnError:
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    return TorchKilnError(
        f"TorchKiln has a bug: compiling {origin} raised {cause}",
        code=Code.INTERNAL_ERROR,
        stage="import",
        hint="Please report it with this message. Until it is fixed, write that line with other operations.",
    )
