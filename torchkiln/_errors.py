"""The one error type, shared by every layer."""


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
