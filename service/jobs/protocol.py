"""The messages between the server and a worker, as lines of JSON, and the layout of a job's folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from torchkiln._errors import TorchKilnError
from torchkiln._schemas.options import Limits, RunOptions, parse_into
from torchkiln._schemas.precision import read_plan
from torchkiln._workbench.options import LoweringOptions

MAX_ERROR_CHARS = 60_000
MAX_MESSAGE_BYTES = 2**20
SAMPLE_ROLES = tuple(f"sample.{rank}" for rank in range(5))  # of a dataset's worst samples, in order
CHOSEN_PLAN = "plan.chosen"  # the one that a run was built by, and not one that it was given

_Options = TypeVar("_Options", RunOptions, LoweringOptions)
_Word = Annotated[str, Field(pattern=r"^[a-z0-9_-]{1,64}$")]


@dataclass(frozen=True)
class JobFolder:
    """A job's folder. The worker may read `given`, and write under `scratch`."""

    root: Path

    @property
    def given(self) -> Path:
        return self.root / "given"

    def given_file(self, role: str) -> Path | None:
        return self.given / role if os.path.lexists(self.given / role) else None

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"

    @property
    def made(self) -> Path:
        """The job's results, each named by its role."""
        return self.scratch / "made"

    @property
    def cache(self) -> Path:
        return self.scratch / "cache"

    @property
    def log(self) -> Path:
        return self.root / "log"


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


class Task(_Message):
    """The job's description, sent to the worker once. Later the server sends only newlines, as grants."""

    kind: str
    folder: JobFolder
    options: RunOptions
    threads: int
    model_filename: str
    example: str | None
    limits: Limits
    memory_bytes: int
    scratch_bytes: int
    timeout_s: float
    lowering: LoweringOptions | None = None

    def with_plan(self, options: _Options) -> _Options:
        """The options with the plan in the job's folder, if there is one. Only a worker reads that file."""
        path = self.folder.given_file("plan")
        if path is None:
            return options
        try:
            return parse_into(type(options), dict(options) | {"plan": read_plan(path)})
        except TorchKilnError as error:
            error.message = error.message.replace(f" {path}", "")
            error.hint = "Post a plan as GET /v1/runs/{id}/plan gave it, and leave out `precision`."
            raise


class Confined(_Message):
    """A worker's first message, and the only trusted one, since no upload has been loaded yet."""

    type: Literal["confined"] = "confined"
    inputs_are_data: bool


class StageBegan(_Message):
    type: Literal["stage"] = "stage"
    stage: _Word


class Lease(_Message):
    """Requests exclusive cores for timing, or releases them."""

    type: Literal["lease"] = "lease"
    wanted: bool


class Failed(_Message):
    type: Literal["failed"] = "failed"
    error: str = Field(max_length=MAX_ERROR_CHARS)
    code: _Word
    stage: _Word
    hint: str = Field(max_length=MAX_ERROR_CHARS)
    status: Literal[400, 413, 422]


class Exhausted(_Message):
    """The worker ran out of a resource. The server names the setting in the error."""

    type: Literal["exhausted"] = "exhausted"
    resource: Literal["memory", "scratch", "disk"]


class Done(_Message):
    type: Literal["done"] = "done"


class Ready(_Message):
    """A persistent worker's last message. After the server's newline, the channel carries frames."""

    type: Literal["ready"] = "ready"


Reply = Confined | StageBegan | Lease | Failed | Exhausted | Done | Ready
REPLIES: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="type")])
