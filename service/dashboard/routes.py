"""Serves the dashboard's files. They hold no data, so they need no API key; the page signs in itself."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import Scope

from torchkiln._errors import Code, TorchKilnError

STATIC = Path(__file__).with_name("static")

# Every address that static/js/main.js has a view for.
PAGES = (
    "/",
    "/new",
    "/runs",
    "/runs/{run_id}",
    "/runs/{run_id}/diagnosis",
    "/runs/{run_id}/ir",
    "/models",
    "/models/{name}",
    "/serve",
    "/history",
    "/compare",
    "/workbench",
    "/workbench/{lowering_id}",
)

MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

# Trusted Types with no policy makes the browser refuse innerHTML and its kin, so text cannot become markup.
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}

router = APIRouter(include_in_schema=False)


@dataclass(frozen=True)
class Site:
    shell: str
    assets: dict[str, bytes]


@cache
def site() -> Site:
    """Assets are held by address, so no part of a request becomes a path.

    Addresses begin with a hash of all the files: a browser keeps them for good, and never mixes two releases.
    """
    paths = sorted(path for path in STATIC.rglob("*") if path.suffix in MEDIA_TYPES)
    files = {path.relative_to(STATIC).as_posix(): path.read_bytes() for path in paths}
    version = hashlib.sha256(b"".join(files.values())).hexdigest()[:12]
    shell = (STATIC / "index.html").read_text("utf-8").replace('"/assets/', f'"/assets/{version}/')
    # Named up front, modules load together instead of one level of imports after another.
    scripts = (name for name in files if name.endswith(".js") and f'/{name}"' not in shell)
    preloads = "".join(f'<link rel="modulepreload" href="/assets/{version}/{name}">' for name in scripts)
    return Site(
        shell.replace("</head>", f"{preloads}</head>"),
        {f"{version}/{name}": body for name, body in files.items()},
    )


@router.get("/assets/{name:path}")
async def asset(name: str) -> Response:
    if name not in site().assets:
        raise TorchKilnError(
            "The dashboard has no such file.",
            code=Code.NOT_FOUND,
            hint="Reload the page.",
        )
    headers = HEADERS | {"Cache-Control": "max-age=31536000, immutable"}
    return Response(site().assets[name], media_type=MEDIA_TYPES[Path(name).suffix], headers=headers)


async def page(request: Request) -> Response:
    shell = site().shell.replace('="/', f'="{request.scope.get("root_path", "")}/')
    return HTMLResponse(shell, headers=HEADERS | {"Cache-Control": "no-store"})


async def unknown_page(request: Request) -> Response:
    response = await page(request)
    response.status_code = 404
    return response


class BrowserRoute(APIRoute):
    """Matches only a browser that opens an address outside the API, so programs still get JSON errors."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        opens_page = scope.get("method") == "GET" and "text/html" in Headers(scope=scope).get("accept", "")
        is_api = scope["path"].removeprefix(scope.get("root_path", "")).startswith(("/v1/", "/v2"))
        return super().matches(scope) if opens_page and not is_api else (Match.NONE, {})


for address in PAGES:
    router.add_api_route(address, page, methods=["GET", "HEAD"])
router.add_api_route("/{address:path}", unknown_page, route_class_override=BrowserRoute)
