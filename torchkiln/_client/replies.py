"""The service's replies. Fields that a later server adds are kept as they came."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.report import Report, Verdict
from torchkiln._schemas.served import NewlyServedModel


class Reply(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")


class Run(Report, Reply):
    """A finished run: the report that `torchkiln.compare` gives, and its place on the server."""

    id: str
    name: str
    status: str
    created_at: datetime


class RunState(Reply):
    """What any run has, finished or not."""

    id: str
    status: str
    stage: str | None = None
    error: str | None = None
    code: str | None = None
    hint: str | None = None


class RunRow(Reply):
    """A run in a list. The figures are None until it is done."""

    id: str
    name: str
    status: str
    created_at: datetime
    verdict: Verdict | None
    max_abs_error: float | None
    speedup: float | None
    precision: str = "exact"
    relative_error: float | None = None


class RunPage(Reply):
    runs: list[RunRow]
    next: str | None


class ErrorReply(Reply):
    error: str
    code: str = Code.ERROR
    stage: str = "request"
    hint: str = ""
    status: int = 422

    def as_error(self) -> TorchKilnError:
        return TorchKilnError(
            self.error, code=self.code, stage=self.stage, hint=self.hint, status=self.status
        )


class RolloutState(Reply):
    """A request to serve a model. It has ended once it has a model or a problem."""

    id: str
    model: NewlyServedModel | None
    problem: ErrorReply | None
