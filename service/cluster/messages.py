"""The messages between the server, its broker and the hosts."""

from typing import Annotated, Literal

from pydantic import Field

from torchkiln.service.core.schemas import Protections, Schema
from torchkiln.service.jobs.protocol import Task
from torchkiln.service.store.records import Failure

# A worker chooses the names of its files. None of these can lead out of a folder.
FILE_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$"


class HostAddress(Schema):
    """How to connect to a host. Only members of the Ray cluster learn the secret."""

    type: Literal["host"] = "host"
    node_id: str
    ip: str
    port: int
    secret: str = Field(repr=False)
    version: str
    protections: Protections
    persistent_workers: int


class PlacementRequest(Schema):
    """Asks the broker for a node, which stays reserved until the socket closes.

    The reply is `HostAddress` or `TaskEnded`. A persistent worker asks for no cores, and reserves nothing.
    Nodes in `avoid` are used only if there are no others.
    """

    type: Literal["placement"] = "placement"
    cores: int
    memory_bytes: int
    avoid: list[str]


class Joined(Schema):
    """The broker's first message, with the protections of each node that will take jobs."""

    type: Literal["joined"] = "joined"
    protections: list[Protections]


class TaskRequest(Schema):
    """Asks a host to run a task. It follows the secret, and is followed by files and `EndOfFiles`."""

    type: Literal["task"] = "task"
    task: Task
    persistent: bool


class File(Schema):
    """The header of a file, whose bytes follow."""

    type: Literal["file"] = "file"
    folder: Literal["given", "cache", "made"]
    name: str = Field(pattern=FILE_NAME)
    size: int = Field(ge=0)


class EndOfFiles(Schema):
    type: Literal["end_of_files"] = "end_of_files"


class StageUpdate(Schema):
    type: Literal["stage"] = "stage"
    stage: str


class Heartbeat(Schema):
    """Sent by a host each second. A node that stops sending them counts as lost."""

    type: Literal["heartbeat"] = "heartbeat"
    memory_bytes: int


class WorkerReady(Schema):
    """A persistent worker is ready. A connection that sends `Attach` with this key becomes its channel."""

    type: Literal["ready"] = "ready"
    key: str
    memory_bytes: int


class Attach(Schema):
    type: Literal["attach"] = "attach"
    key: str


class TaskEnded(Schema):
    type: Literal["ended"] = "ended"
    failure: Failure | None = None
    inputs_are_data: bool = False


Message = (
    HostAddress
    | PlacementRequest
    | Joined
    | TaskRequest
    | File
    | EndOfFiles
    | StageUpdate
    | Heartbeat
    | WorkerReady
    | Attach
    | TaskEnded
)
AnyMessage = Annotated[Message, Field(discriminator="type")]
