"""Serves the dashboard's files. They hold no data, so they need no API key; the page signs in itself."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response

from torchkiln._errors import TorchKilnError

STATIC = Path(__file__).with_name("static")

# Every address that static/js/main.js has a view for.
PAGES = (
    "/",
    "/new",
    "/runs/{run_id}",
    "/runs/{run_id}/diagnosis",
    "/runs/{run_id}/ir",
    "/history",
    "/compare",
)

MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}

# Trusted Types with no policy makes the browser refuse innerHTML and its kin, so text cannot become markup.
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@dataclass(frozen=True)
class Asset:
    body: bytes
    media_type: str
    etag: str

    @classmethod
    def read(cls, path: Path) -> "Asset":
        body = path.read_bytes()
        return cls(body, MEDIA_TYPES[path.suffix], f'"{hashlib.sha256(body).hexdigest()[:16]}"')

    def respond(self, request: Request) -> Response:
        headers = HEADERS | {"ETag": self.etag}
        if request.headers.get("if-none-match") == self.etag:
            return Response(status_code=304, headers=headers)
        return Response(self.body, media_type=self.media_type, headers=headers)


@cache
def assets() -> dict[str, Asset]:
    """Every file by its address, so that no part of a request ever becomes a path."""
    files = (path for path in STATIC.rglob("*") if path.suffix in MEDIA_TYPES)
    return {path.relative_to(STATIC).as_posix(): Asset.read(path) for path in files}


@router.get("/assets/{name:path}")
async def asset(name: str, request: Request) -> Response:
    if name not in assets():
        raise TorchKilnError(
            f"The dashboard has no file named {name!r}.",
            code="not_found",
            hint="Reload the page.",
            status=404,
        )
    return assets()[name].respond(request)


async def page(request: Request) -> Response:
    return assets()["index.html"].respond(request)


for address in PAGES:
    router.add_api_route(address, page, methods=["GET", "HEAD"])
