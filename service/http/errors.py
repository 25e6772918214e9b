"""Renders every error, FastAPI's included, as a `Problem`."""

from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.schemas import Problem
from torchkiln.service.http.dependencies import service_of


def error_response(
    error: TorchKilnError, run_id: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    body = Problem.of(error, run_id).model_dump_json()
    return Response(body, error.status, headers, media_type="application/json")


def rejection_response(
    error: TorchKilnError, retry_after_s: int, headers: Mapping[str, str] | None = None
) -> Response:
    """An error response with `WWW-Authenticate` or `Retry-After`, where its status needs one."""
    called_for = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(retry_after_s)}}
    return error_response(error, headers={**called_for.get(error.status, {}), **(headers or {})})


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(TorchKilnError)
    async def ours(request: Request, error: TorchKilnError) -> Response:
        return rejection_response(error, (await service_of(request)).scheduler.retry_after_s())

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        problems = [
            f"{problem['loc'][-1]}: {problem['msg']}, but got {problem.get('input')!r:.60}"
            for problem in error.errors()[:5]
        ]
        return error_response(TorchKilnError(f"{'; '.join(problems)}.", code=Code.INVALID_REQUEST))

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        code = {404: Code.NOT_FOUND, 405: Code.METHOD_NOT_ALLOWED}.get(
            error.status_code, Code.INVALID_REQUEST
        )
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}."
        return error_response(
            TorchKilnError(message, code=code, status=error.status_code), headers=error.headers
        )
