"""What the server, its broker and the hosts say to each other."""

from typing import Annotated, Literal

from pydantic import Field

from torchkiln.service.jobs.protocol import Task
from torchkiln.service.schemas import Protections, Schema
from torchkiln.service.store.records import Failure

# A worker chooses the names of its files. None of these can lead out of a folder.
FILE_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$"


class Door(Schema):
    """The way to a host. Only those who can call on Ray learn the secret."""

    type: Literal["door"] = "door"
    node_id: str
    ip: str
    port: int
    secret: str = Field(repr=False)
    version: str
    protections: Protections
    residents: int


class Wish(Schema):
    """To the broker, which answers with a `Door` or `Ended`, and holds the place until the line closes.

    A resident asks for no cores, and is reserved nothing. `avoid` is heeded if there are other nodes.
    """

    type: Literal["wish"] = "wish"
    cores: int
    memory_bytes: int
    avoid: list[str]


class Joined(Schema):
    """The broker's first message, with the protections of each node that will take jobs."""

    type: Literal["joined"] = "joined"
    protections: list[Protections]


class Order(Schema):
    """To a host, after the secret. Then come its files, and `Sent`."""

    type: Literal["order"] = "order"
    task: Task
    stays: bool


class File(Schema):
    """Its bytes follow."""

    type: Literal["file"] = "file"
    folder: Literal["given", "cache", "made"]
    name: str = Field(pattern=FILE_NAME)
    size: int = Field(ge=0)


class Sent(Schema):
    type: Literal["sent"] = "sent"


class Stage(Schema):
    type: Literal["stage"] = "stage"
    stage: str


class Pulse(Schema):
    """From a host, each second. A node that is silent for long is lost."""

    type: Literal["pulse"] = "pulse"
    memory_bytes: int


class Settled(Schema):
    """A resident is ready. A second connection that sends `Attach` with this key becomes its channel."""

    type: Literal["settled"] = "settled"
    key: str
    memory_bytes: int


class Attach(Schema):
    type: Literal["attach"] = "attach"
    key: str


class Ended(Schema):
    type: Literal["ended"] = "ended"
    failure: Failure | None = None
    inputs_are_data: bool = False


Message = Door | Wish | Joined | Order | File | Sent | Stage | Pulse | Settled | Attach | Ended
AnyMessage = Annotated[Message, Field(discriminator="type")]
