"""Running a model on a service."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import httpx

from torchkiln._cli.job import writing
from torchkiln._errors import TorchKilnError
from torchkiln._options import RunOptions

FIRST_POLL_S, LAST_POLL_S = 0.05, 0.5


class Server:
    def __init__(self, url: str) -> None:
        self._url = url if "://" in url else f"http://{url}"
        key = os.environ.get("TORCHKILN_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise TorchKilnError(
                "TORCHKILN_API_KEY has characters that a header cannot carry.", code="invalid_key"
            )
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            self._client = httpx.Client(
                base_url=self._url, headers=headers, timeout=httpx.Timeout(300, connect=10)
            )
        except httpx.InvalidURL as error:
            raise TorchKilnError(f"--server {url} is not a URL: {error}.", code="invalid_server") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def run(
        self, model: Path, inputs: Path | None, options: RunOptions, on_stage: Callable[[str], None]
    ) -> dict[str, Any]:
        """Post a run and follow it to its end. An interrupt cancels it."""
        on_stage("upload")
        with contextlib.ExitStack() as stack:
            paths = {"model": model} | ({"inputs": inputs} if inputs else {})
            files = {part: (path.name, stack.enter_context(path.open("rb"))) for part, path in paths.items()}
            queued = options.model_copy(update={"wait": False}).model_dump_json(exclude_unset=True)
            run = self._json("POST", "/v1/runs", files=files, data={"options": queued})
        address, pause = f"/v1/runs/{run['id']}", FIRST_POLL_S
        try:
            while (run := self._json("GET", address))["status"] in ("queued", "running"):
                on_stage(run.get("stage") or run["status"])
                time.sleep(pause)
                pause = min(LAST_POLL_S, pause * 1.2)
        except KeyboardInterrupt:
            with contextlib.suppress(TorchKilnError):
                self._request("DELETE", address)
            raise
        if run["status"] != "done":
            raise _error_from(
                {"error": f"The run was {run['status']}."} | {k: v for k, v in run.items() if v}
            )
        return run

    def save_outputs(self, run_id: str, path: Path) -> None:
        response = self._request("GET", f"/v1/runs/{run_id}/outputs", params={"format": path.suffix[1:]})
        with writing(path):
            path.write_bytes(response.content)

    def _request(self, method: str, path: str, **content: Any) -> httpx.Response:
        try:
            response = self._client.request(method, path, **content)
        except httpx.HTTPError as error:
            raise TorchKilnError(
                f"The server at {self._url} cannot be reached: {error}.",
                code="unreachable_server",
                hint="Start one with `torchkiln serve`, or leave out --server to run here.",
            ) from None
        if not response.is_success:
            body = self._body(response, "error")
            if response.status_code == httpx.codes.UNAUTHORIZED:
                body["hint"] = "Set TORCHKILN_API_KEY to the server's key."
            raise _error_from(body)
        return response

    def _json(self, method: str, path: str, **content: Any) -> dict[str, Any]:
        return self._body(self._request(method, path, **content), "status")

    def _body(self, response: httpx.Response, expected_key: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            body = response.json()
            if isinstance(body, dict) and expected_key in body:
                return body
        raise TorchKilnError(
            f"{self._url} answered {response.status_code} {response.reason_phrase}, unlike TorchKiln.",
            code="invalid_server",
            hint="Give the service's base address, such as http://127.0.0.1:8000.",
        )


def _error_from(body: dict[str, Any]) -> TorchKilnError:
    return TorchKilnError(
        str(body["error"]),
        code=str(body.get("code", "error")),
        stage=str(body.get("stage", "request")),
        hint=str(body.get("hint", "")),
    )
