"""The routes of the service, as methods."""

import contextlib
import io
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self, Unpack
from urllib.parse import quote

import httpx
import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchkiln._check.report import Check
from torchkiln._client.connection import Connection, OnUpload
from torchkiln._client.inference import infer
from torchkiln._client.parts import Inputs, RunKeywords, ServingOptions, opened
from torchkiln._client.replies import RolloutState, Run, RunPage, RunRow, RunState
from torchkiln._diagnosis.report import Diagnosis
from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.options import RunOptions, parse_into
from torchkiln._schemas.precision import read_plan
from torchkiln._schemas.report import IrStage
from torchkiln._schemas.served import NewlyServedModel, ServedModel, ServedModels, ServeOptions
from torchkiln._system.files import FilePath

OnStage = Callable[[str], None]
Side = Literal["compiled", "eager"]
_FIRST_POLL_S, _LAST_POLL_S = 0.05, 0.5


class Client:
    """A TorchKiln service. Every failure is a `TorchKilnError`, with the server's code, stage and hint.

    `api_key` defaults to `TORCHKILN_API_KEY`. `timeout_s` is the longest that the server may be silent.
    """

    def __init__(
        self, url: str = "http://127.0.0.1:8000", *, api_key: str | None = None, timeout_s: float | None = 900
    ) -> None:
        key = os.environ.get("TORCHKILN_API_KEY", "") if api_key is None else api_key
        self._connection = Connection(url, key.strip(), timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<torchkiln.Client of {self._connection.url}>"

    def close(self) -> None:
        self._connection.close()

    def run(
        self,
        model: FilePath | None = None,
        inputs: Inputs | None = None,
        *,
        dataset: FilePath | None = None,
        name: str | None = None,
        on_upload: OnUpload | None = None,
        on_stage: OnStage | None = None,
        **options: Unpack[RunKeywords],
    ) -> Run:
        """Post a saved model and follow the run to its end. An interrupt cancels it.

        `inputs` is a file, or arrays by name or in order, and `dataset` a file.
        `on_upload(sent, total)` counts bytes.
        """
        queued = {**options, "wait": False} | ({} if name is None else {"name": name})
        posted = self._upload("POST", "/v1/runs", model, inputs, queued, on_upload, dataset=dataset)
        run_id = self._connection.parse(RunState, posted).id
        try:
            return self.get_run(run_id, on_stage=on_stage)
        except KeyboardInterrupt:
            with contextlib.suppress(TorchKilnError):
                self._connection.request("POST", f"{_run_path(run_id)}/cancel")
            raise

    def check(
        self,
        model: FilePath | None = None,
        inputs: Inputs | None = None,
        *,
        on_upload: OnUpload | None = None,
        **options: Unpack[RunKeywords],
    ) -> Check:
        """List each operation's route and everything unsupported, without compiling."""
        return self._connection.parse(
            Check, self._upload("POST", "/v1/checks", model, inputs, {**options, "plan": None}, on_upload)
        )

    def get_run(self, run_id: str, *, on_stage: OnStage | None = None) -> Run:
        """Wait for a run to end. One that failed raises its error."""
        pauses, told = _pauses(), None
        while True:
            response = self._connection.request("GET", _run_path(run_id))
            state = self._connection.parse(RunState, response)
            if state.status == "done":
                return self._connection.parse(Run, response)
            if state.status not in ("queued", "running"):
                raise TorchKilnError(
                    state.error or f"The run was {state.status}.",
                    code=state.code or state.status,
                    stage=state.stage or "request",
                    hint=state.hint or "",
                )
            if on_stage and (stage := state.stage or state.status) != told:
                on_stage(told := stage)
            time.sleep(next(pauses))

    def list_runs(self) -> Iterator[RunRow]:
        """Every run, newest first, fetched a page at a time."""
        cursor: str | None = ""
        while cursor is not None:
            response = self._connection.request("GET", "/v1/runs", params={"cursor": cursor})
            page = self._connection.parse(RunPage, response)
            yield from page.runs
            cursor = page.next

    def delete_run(self, run_id: str) -> None:
        """Cancel a run that has not ended, or remove one that has."""
        self._connection.request("DELETE", _run_path(run_id))

    def outputs(self, run_id: str, of: Side = "compiled") -> dict[str, NDArray[Any]]:
        """A run's whole outputs, by name."""
        response = self._connection.request("GET", f"{_run_path(run_id)}/outputs", params={"of": of})
        with np.load(io.BytesIO(response.content)) as arrays:
            return dict(arrays)

    def save_outputs(self, run_id: str, path: FilePath, of: Side = "compiled") -> None:
        """As safetensors, which also holds bfloat16, if `path` ends so; else as `.npz`."""
        form = "safetensors" if Path(path).suffix == ".safetensors" else "npz"
        self._connection.download(f"{_run_path(run_id)}/outputs", path, of=of, format=form)

    def save_sample(self, run_id: str, index: int, path: FilePath) -> None:
        """Download one of `run.dataset.worst`, by its `index`, as a safetensors inputs file."""
        self._connection.download(f"{_run_path(run_id)}/samples/{index:d}", path)

    def ir(self, run_id: str, stage: IrStage) -> str:
        return self._connection.request("GET", f"{_run_path(run_id)}/ir/{_segment(stage)}").text

    def diagnose(self, run_id: str) -> Diagnosis:
        """Find the first operation of a run that differs from eager."""
        path = f"{_run_path(run_id)}/diagnosis"
        diagnosis = self._connection.parse(Diagnosis, self._connection.request("POST", path))
        if diagnosis.has_subgraph:
            diagnosis._subgraph = self._connection.request("GET", f"{path}/subgraph").content
        return diagnosis

    def save_artifact(self, run_id: str, path: FilePath) -> None:
        """Download a run's native code and weights, for `torchkiln.load`."""
        self._connection.download(f"{_run_path(run_id)}/artifact", path)

    def serve(
        self,
        name: str,
        model: FilePath | None = None,
        inputs: Inputs | None = None,
        *,
        dataset: FilePath | None = None,
        on_upload: OnUpload | None = None,
        **options: Unpack[ServingOptions],
    ) -> NewlyServedModel:
        """Compile a model and, if parity passes, serve it as `name` in place of any other."""
        path = f"/v1/models/{_segment(name)}"
        # Polled, since one long request could outlast a proxy's time limit.
        reply = self._upload(
            "PUT", path, model, inputs, {**options, "wait": False}, on_upload, ServeOptions, dataset
        )
        rollout, pauses = self._connection.parse(RolloutState, reply), _pauses()
        while rollout.model is None:
            if rollout.problem:
                raise rollout.problem.as_error()
            time.sleep(next(pauses))
            reply = self._connection.request("GET", f"{path}/rollouts/{_segment(rollout.id)}")
            rollout = self._connection.parse(RolloutState, reply)
        return rollout.model

    def infer(self, name: str, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Call a served model on arrays named as in its `forward`. The outputs are `output_0` and so on."""
        return infer(self._connection, f"/v2/models/{_segment(name)}/infer", inputs)

    def list_models(self) -> list[ServedModel]:
        return self._connection.parse(ServedModels, self._connection.request("GET", "/v1/models")).models

    def delete_model(self, name: str) -> None:
        self._connection.request("DELETE", f"/v1/models/{_segment(name)}")

    def _upload(
        self,
        method: str,
        path: str,
        model: FilePath | None,
        inputs: Inputs | None,
        options: Mapping[str, Any],
        on_upload: OnUpload | None,
        kind: type[RunOptions] = RunOptions,
        dataset: FilePath | None = None,
    ) -> httpx.Response:
        checked = parse_into(kind, {**options, "plan": read_plan(options.get("plan"))})
        # A plan may be too large for the options, so it is a part of its own, and states its own precision.
        apart = {"plan", "precision"} if checked.plan else {"plan"}
        with opened(model, inputs, dataset, checked.plan) as files:
            posted = checked.model_dump_json(exclude_unset=True, exclude=apart)
            return self._connection.upload(method, path, files, posted, on_upload)


def _pauses() -> Iterator[float]:
    pause = _FIRST_POLL_S
    while True:
        yield pause
        pause = min(_LAST_POLL_S, pause * 1.2)


def _run_path(run_id: str) -> str:
    return f"/v1/runs/{_segment(run_id)}"


def _segment(text: str) -> str:
    """Escapes a name as one path segment. Unescaped, `..` or an empty name would reach another route."""
    if not isinstance(text, str) or not text:
        raise TorchKilnError(f"Expected a name or an id, got {text!r:.60}.", code=Code.INVALID_REQUEST)
    escaped = quote(text, safe="", errors="replace")
    return escaped if text.strip(".") else escaped.replace(".", "%2E")
