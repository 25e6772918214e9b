"""Every setting of the service. Each is also the environment variable TORCHKILN_<NAME>."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, SecretStr, ValidationError, field_validator
from pydantic_core import PydanticUseDefault
from pydantic_settings import BaseSettings, SettingsConfigDict

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.options import Limits
from torchkiln.backend.runtime.resources import available_resources

MB = 2**20
_SERVER_MEMORY_MB = 768  # the server and the workers' parent
_WORKER_MEMORY_MB = 3072
_CLUSTER_WORKERS = 16

_Amount = Annotated[FiniteFloat, Field(gt=0, le=1e12)]


def _default_workers(earlier: dict[str, Any]) -> int:
    if earlier.get("ray_address"):
        return _CLUSTER_WORKERS
    resources = available_resources()
    return max(1, min(resources.cores, 8, (resources.memory_mb - _SERVER_MEMORY_MB) // _WORKER_MEMORY_MB))


def _default_job_memory(earlier: dict[str, Any]) -> float:
    if earlier.get("ray_address"):
        return _WORKER_MEMORY_MB
    share: float = (available_resources().memory_mb - _SERVER_MEMORY_MB) // earlier.get("workers", 1)
    return max(256, share)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TORCHKILN_", env_ignore_empty=True, frozen=True)

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    grpc_port: int | None = Field(None, ge=0, le=65535)
    path_prefix: str = ""
    data: Path = Path("torchkiln-data")
    ray_address: str | None = None
    workers: int = Field(default_factory=_default_workers, ge=1, le=1024)
    threads: int = Field(default_factory=lambda: available_resources().cores, ge=1, le=1024)
    examples: bool = False
    allow_unconfined: bool = False

    api_key: SecretStr | None = None
    database_url: SecretStr | None = None
    files_url: SecretStr | None = None
    cache_dir: Path | None = None
    lease_s: FiniteFloat = Field(30, ge=2, le=86_400)

    job_timeout_s: _Amount = 600
    job_memory_mb: _Amount = Field(default_factory=_default_job_memory)
    max_upload_mb: _Amount = 2048
    max_unpacked_mb: _Amount = 4096
    max_tensor_mb: _Amount = 2048
    max_graph_nodes: int = Field(50_000, ge=1)
    max_json_depth: int = Field(64, ge=1)
    max_queue: int = Field(100, ge=0)
    max_scratch_mb: _Amount = 8192
    max_stored_mb: _Amount = 102_400
    max_cache_mb: _Amount = 2048
    serving_memory_mb: _Amount = Field(default_factory=lambda: available_resources().memory_mb // 2)
    infer_timeout_s: _Amount = Field(
        default_factory=lambda earlier: min(60, earlier.get("job_timeout_s", 60))
    )
    max_request_mb: _Amount = Field(
        default_factory=lambda earlier: min(128, earlier.get("max_upload_mb", 128))
    )
    max_waiting_requests: int = Field(1024, ge=1)
    max_mirror_mb: _Amount = 4096

    @field_validator("port", "grpc_port", mode="before")
    @classmethod
    def _not_a_service_link(cls, port: object) -> object:
        """Kubernetes sets NAME_PORT=tcp://IP:PORT for each Service, and one may be named torchkiln."""
        if isinstance(port, str) and port.startswith(("tcp://", "udp://", "sctp://")):
            raise PydanticUseDefault
        return port

    @field_validator("path_prefix")
    @classmethod
    def _as_path(cls, prefix: str) -> str:
        path = "".join(f"/{part}" for part in prefix.strip().split("/") if part)
        if not re.fullmatch(r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*", path):
            raise ValueError("expected a path such as /torchkiln, of letters, digits, '.', '_', '~' and '-'")
        return path

    @field_validator("data", "cache_dir")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return None if path is None else path.expanduser().resolve()

    @field_validator("ray_address")
    @classmethod
    def _host_and_port(cls, address: str | None) -> str | None:
        if address is not None:
            split_address(address := address.strip())
        return address

    @field_validator("api_key")
    @classmethod
    def _trimmed(cls, key: SecretStr | None) -> SecretStr | None:
        """Strips white space: a key read from a file ends in a newline, which no header can carry."""
        text = key.get_secret_value().strip() if key else ""
        return SecretStr(text) if text else None

    @property
    def database(self) -> str:
        given = self.database_url
        return given.get_secret_value() if given else f"sqlite:///{self.data / 'torchkiln.db'}"

    @property
    def cache(self) -> Path:
        return (self.cache_dir or self.data / "cache") / "uploads"

    @property
    def work(self) -> Path:
        return self.data / "torchkiln-work"  # a name that no folder of the user's has, since it is emptied

    @property
    def limits(self) -> Limits:
        return Limits(self.max_unpacked_mb, self.max_tensor_mb, self.max_graph_nodes, self.max_json_depth)

    def exceeded(self, setting: str, finding: str, *, code: Code, stage: str | None = None) -> TorchKilnError:
        return exceeded(setting, getattr(self, setting), finding, code=code, stage=stage)


def exceeded(
    setting: str, limit: float, finding: str, *, code: Code, stage: str | None = None
) -> TorchKilnError:
    """The error for a limit that was passed. It names the limit and its setting."""
    variable = f"TORCHKILN_{setting.upper()}"
    unit = {"mb": " MB", "s": " s"}.get(setting.rpartition("_")[2], "")
    return TorchKilnError(
        f"{finding}: the limit is {limit:g}{unit}, set by {variable}.",
        code=code,
        stage=stage,
        hint=f"{_REMEDIES.get(setting, 'Send something smaller')}, or raise {variable} on the server.",
    )


_REMEDIES = {
    "max_queue": "Try again after the seconds in Retry-After",
    "max_waiting_requests": "Try again after the seconds in Retry-After",
    "serving_memory_mb": "Serve a smaller model",
    "max_stored_mb": "Delete runs that are no longer needed",
}


def load_settings(**flags: Any) -> Settings:
    """Reads the settings. Flags override the environment, which overrides the defaults."""
    try:
        return Settings(**flags)
    except ValidationError as error:
        problems = [
            f"TORCHKILN_{str(problem['loc'][0]).upper()} is {problem['input']!r}: {problem['msg']}"
            for problem in error.errors()
            if problem["type"] != "default_factory_not_called"
        ]
        raise TorchKilnError(f"{'; '.join(problems)}.", code=Code.INVALID_SETTING) from None


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([\w:.]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if found is None or not 0 < int(found[3]) < 2**16:
        raise ValueError("expected the head's HOST:PORT, such as 10.0.0.1:6379")
    return found[1] or found[2], int(found[3])


def is_loopback(name: str) -> bool:
    """Whether a host name is loopback. DNS is not asked, since an attacker may control it."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower().removesuffix(".") == "localhost"
