"""The one error type, and the table of its codes."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Any


class Code(StrEnum):
    """Each code's usual stage and HTTP status, and its meaning. Its text is its name in lower case.

    Codes are public: add freely, rename none. `make docs` writes the list in docs/errors.md from this one.
    """

    stage: str
    status: int
    meaning: str

    # A model
    BAD_MODEL = auto(), "load", 422, "The file is no model that can be read"
    UNREADABLE_MODEL = auto(), "load", 422, "The model's path cannot be opened"
    ARTIFACT_REFUSED = auto(), "upload", 422, "A `.kiln` artifact was given as a model"
    MODEL_RAISED = auto(), "eager", 422, "The model raises in eager PyTorch"
    UNSUPPORTED_MODEL = auto(), "capture", 422, "The model does something that capture cannot follow"
    UNSUPPORTED_OPERATION = auto(), "import", 422, "An operation cannot be compiled"
    LOWERING_FAILED = auto(), "lower", 422, "A compiler pass failed"
    NO_FLOAT64 = auto(), "parity", 422, "The model cannot be run in float64"
    PARITY_FAILED = auto(), "parity", 422, "Refused because the verdict is `fail`"
    PARITY_INCONCLUSIVE = auto(), "parity", 422, "Refused because the verdict is `inconclusive`"

    # Inputs and options
    INVALID_INPUTS = auto(), "inputs", 422, "The example inputs, or their file, cannot be read"
    MISSING_INPUTS = auto(), "inputs", 422, "No inputs came, and the model holds no examples"
    WRONG_INPUT_COUNT = auto(), "inputs", 422, "There are too many or too few example inputs"
    WRONG_INPUT_NAME = auto(), "inputs", 422, "An example input's name is unknown, or given twice"
    WRONG_DTYPE = auto(), "inputs", 422, "An example input has the wrong dtype"
    WRONG_SHAPE = auto(), "inputs", 422, "An example input has the wrong shape"
    INVALID_OPTIONS = auto(), "request", 422, "An option is unknown, or its value is not allowed"
    BAD_OPTION = auto(), "capture", 422, "`dynamic_shapes` or the target does not fit"
    BAD_PLAN = auto(), "precision", 422, "A precision plan cannot be read, or is for another model"
    LIMIT_EXCEEDED = auto(), "upload", 413, "A request, file, graph or tensor is over a size limit"

    # Calling compiled code
    BAD_INPUT = auto(), "inputs", 422, "A call does not fit what was compiled"
    CHECK_FAILED = auto(), "run", 422, "A run-time check failed, such as an index out of range"
    OUT_OF_MEMORY = auto(), "run", 422, "A call's sizes need more memory than there is"
    NEEDS_GRADIENTS = auto(), "run", 422, "A call through `torch.compile` needs gradients"
    WEIGHTS_CHANGED = auto(), "run", 422, "A weight has changed its dtype, shape or device"
    UNSUPPORTED_CPU = auto(), "run", 422, "The code was built for instructions that this processor lacks"
    BAD_ARTIFACT = auto(), "load", 422, "The artifact is damaged, or is not one"
    NEWER_VERSION = auto(), "load", 422, "The artifact was written by a later TorchKiln"
    UNKNOWN_STAGE = auto(), "request", 422, "There is no IR stage of that name"
    UNSUPPORTED_FORMAT = auto(), "request", 422, "A dtype does not fit the format that was asked for"

    # The workbench
    INVALID_MLIR = auto(), "load", 422, "The MLIR does not parse or verify"
    INVALID_PIPELINE = auto(), "lower", 422, "The pipeline's text cannot be read"
    PIPELINE_FAILED = auto(), "compile", 422, "A user's pipeline does not compile the model"
    UNSUPPORTED_TYPE = auto(), "lower", 422, "The function takes or gives a type that cannot be called"
    ELIDED_CONSTANTS = auto(), "load", 422, "The source lacks its constants, so it cannot run"

    # Requests
    INVALID_REQUEST = auto(), "request", 422, "The request is malformed"
    INVALID_CURSOR = auto(), "request", 422, "The cursor is not one that the list gave"
    UNAUTHORIZED = auto(), "request", 401, "The API key is missing or wrong"
    FOREIGN_HOST = auto(), "request", 403, "No key is set, and `Host` is not a loopback name"
    FOREIGN_ORIGIN = auto(), "request", 403, "`Origin` does not match `Host`"
    NOT_FOUND = auto(), "request", 404, "There is no such route, run, model or file of a run"
    METHOD_NOT_ALLOWED = auto(), "request", 405, "The route does not take this method"
    QUEUE_FULL = auto(), "queue", 429, "The queue of jobs, or of a served model, is full; see `Retry-After`"
    MODEL_NOT_READY = auto(), "serve", 400, "The served model is unloaded"
    INFERENCE_FAILED = auto(), "run", 422, "A served model failed on a request"

    # Jobs
    CANCELLED = auto(), "request", 422, "The job was cancelled"
    TIMEOUT = auto(), "serve", 422, "A job or an inference passed its time limit"
    MEMORY_LIMIT = auto(), "serve", 422, "A worker passed its memory limit"
    SCRATCH_LIMIT = auto(), "serve", 422, "A worker wrote too much to disk"
    THREAD_LIMIT = auto(), "serve", 422, "A worker started too many threads"
    WORKER_CRASHED = auto(), "load", 422, "A worker died"
    JOB_FAILED = auto(), "load", 422, "A stage of a job raised"
    INVALID_WORKER_REPLY = auto(), "serve", 422, "A worker sent what its protocol does not allow"
    INTERRUPTED = auto(), "queue", 422, "The server was killed each time that it ran the job"
    STOPPING = auto(), "queue", 503, "The server is stopping; a run with an `id` resumes later"
    INTERNAL_ERROR = auto(), "request", 500, "A bug in TorchKiln"

    # The store and the cluster
    STORE_FULL = auto(), "store", 413, "The store has reached its size limit"
    DISK_FULL = auto(), "store", 413, "The server's disk is full"
    STORE_BUSY = auto(), "store", 503, "The store is locked for too long"
    DATABASE_UNAVAILABLE = auto(), "store", 503, "The database cannot be reached, or is read-only"
    FILES_UNAVAILABLE = auto(), "store", 503, "The file store cannot be reached"
    FILE_DAMAGED = auto(), "store", 503, "A stored file does not match its hash"
    FILE_MISSING = auto(), "start", 404, "The store no longer has a file of the job"
    CLUSTER_UNREACHABLE = auto(), "start", 503, "The Ray cluster cannot be reached"
    NO_NODES = auto(), "start", 503, "No node can take the job"
    NODE_LOST = auto(), "start", 503, "The job's node went away"

    # Starting a server or a node
    INVALID_SETTING = auto(), "start", 422, "A flag or environment variable is not allowed"
    CANNOT_LISTEN = auto(), "start", 422, "The address is taken or not allowed"
    DATA_FOLDER = auto(), "start", 422, "The data folder cannot be used"
    DATABASE = auto(), "start", 500, "The database cannot be opened"
    FILES_NOT_SHARED = auto(), "start", 422, "A server on this database keeps its files elsewhere"
    UNCONFINED = auto(), "start", 422, "Workers cannot be confined, and the host is not loopback"
    MISSING_EXTRA = auto(), "start", 422, "An optional package is not installed"
    NO_TOKEN = auto(), "start", 503, "The cluster has no token"
    NODE_ENDED = auto(), "start", 422, "A process of the Ray node has ended"

    # The client and the command line
    UNREACHABLE_SERVER = auto(), "request", 422, "The server cannot be reached"
    SERVER_TIMEOUT = auto(), "request", 422, "The server sent nothing in time"
    INVALID_SERVER = auto(), "request", 422, "The address is no URL, or is not TorchKiln's"
    INVALID_KEY = auto(), "request", 422, "The API key cannot go in a header"
    MISSING_FILE = auto(), "request", 422, "A local file cannot be read"
    UNWRITABLE_FILE = auto(), "request", 422, "A local file cannot be written"
    ERROR = auto(), "request", 422, "Any other error"

    def __new__(cls, text: str, stage: str, status: int, meaning: str) -> "Code":
        code = str.__new__(cls, text)
        code._value_, code.stage, code.status, code.meaning = text, stage, status, meaning
        return code


class TorchKilnError(Exception):
    """What happened, with a stable `code`, the `stage` it happened in and a `hint` on what to do."""

    def __init__(
        self,
        message: str,
        *,
        code: str = Code.ERROR,
        stage: str | None = None,
        hint: str = "",
        status: int | None = None,
    ) -> None:
        """`code` is plain text where the error came from another process, which may know more codes."""
        super().__init__(message)
        usual = code if isinstance(code, Code) else Code.ERROR
        self.message = message
        self.code = str(code)
        self.stage = usual.stage if stage is None else stage
        self.hint = hint
        self.status = usual.status if status is None else status

    def __str__(self) -> str:
        return f"{self.message}\nHint: {self.hint}" if self.hint else self.message


def bad_input(message: str, hint: str = "") -> TorchKilnError:
    return TorchKilnError(message, code=Code.BAD_INPUT, hint=hint)


def in_words(value: Any) -> str:
    """How an error names a value that it did not expect."""
    if hasattr(value, "is_nested") and not value.is_nested:  # A tensor, told without importing torch.
        return f"a tensor of {str(value.dtype).removeprefix('torch.')} with shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with keys {list(value)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    return f"an object of type {type(value).__name__}"
