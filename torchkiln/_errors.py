"""The one error type, shared by every layer."""

from collections.abc import Mapping


class TorchKilnError(Exception):
    """What happened, with a stable `code`, the `stage` it happened in and a `hint` on what to do."""

    def __init__(
        self, message: str, *, code: str = "error", stage: str = "request", hint: str = "", status: int = 422
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.stage = stage
        self.hint = hint
        self.status = status

    def __str__(self) -> str:
        return f"{self.message}\nHint: {self.hint}" if self.hint else self.message


def bad_input(message: str, hint: str = "") -> TorchKilnError:
    return TorchKilnError(message, code="bad_input", stage="inputs", hint=hint)


def in_words(value: object) -> str:
    """How an error names a value that it did not expect."""
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with keys {list(value)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    return f"an object of type {type(value).__name__}"
