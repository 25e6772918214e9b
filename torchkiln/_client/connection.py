"""Requests to one server, with every failure as a TorchKilnError."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from torchkiln._client.replies import ErrorReply
from torchkiln._errors import Code, TorchKilnError
from torchkiln._system.files import FilePath, replacing

OnUpload = Callable[[int, int], None]
Part = tuple[str, IO[bytes]]
_Reply = TypeVar("_Reply", bound=BaseModel)
_CONNECT_TIMEOUT_S = 10
_PROXY_HINTS = {
    **dict.fromkeys((401, 403, 407), "The proxy refused access. Check what credentials it wants."),
    **dict.fromkeys(
        (408, 504, 524), "The proxy stopped waiting, and the job may still be running. Raise its time limit."
    ),
    **dict.fromkeys(
        (502, 503), "The service behind the proxy is down or starting. Try again, or see its log."
    ),
    413: "Raise the proxy's limit on the size of a request, such as nginx's client_max_body_size.",
    429: "The proxy limits the rate of requests. Try again later.",
}


class Connection:
    def __init__(self, url: str, key: str, timeout_s: float | None) -> None:
        self.url = url if "://" in url else f"http://{url}"
        if not (key.isascii() and key.isprintable()):
            raise TorchKilnError(
                "The API key (TORCHKILN_API_KEY) has characters that a header cannot carry.",
                code=Code.INVALID_KEY,
            )
        try:
            self._http = httpx.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S),
            )
        except httpx.InvalidURL as error:
            raise TorchKilnError(
                f"The server {url} is not a URL: {error}.", code=Code.INVALID_SERVER
            ) from None

    def close(self) -> None:
        self._http.close()

    def request(self, method: str, path: str, **content: Any) -> httpx.Response:
        with self._exchange(method, path, **content) as response:
            response.read()
        return response

    def upload(
        self, method: str, path: str, files: Mapping[str, Part], options: str, on_upload: OnUpload | None
    ) -> httpx.Response:
        form = httpx.Request(method, self.url, files={**files, "options": (None, options)})
        headers = {name: form.headers[name] for name in ("Content-Type", "Content-Length")}

        def counted() -> Iterator[bytes]:
            assert isinstance(form.stream, httpx.SyncByteStream)
            sent = 0
            for chunk in form.stream:
                yield chunk
                sent += len(chunk)
                if on_upload:
                    on_upload(sent, int(headers["Content-Length"]))

        return self.request(method, path, content=counted(), headers=headers)

    def download(self, path: str, target: FilePath, **query: str) -> None:
        with self._exchange("GET", path, params=query) as response, replacing(target) as file:
            for chunk in response.iter_bytes():
                file.write(chunk)

    def parse(self, kind: type[_Reply], response: httpx.Response, length: int | None = None) -> _Reply:
        try:
            return kind.model_validate_json(response.content[:length])
        except ValidationError:
            raise self.foreign(response) from None

    def foreign(self, response: httpx.Response) -> TorchKilnError:
        """The error for a reply that TorchKiln did not write."""
        answer = f"{response.status_code} {response.reason_phrase}"
        message = f"{self.url} answered {answer}, unlike TorchKiln."
        hint = "Give the service's base address, with any path prefix, such as http://127.0.0.1:8000."
        if response.status_code in _PROXY_HINTS:
            message = f"A proxy at {self.url} answered {answer} in place of TorchKiln."
            hint = _PROXY_HINTS[response.status_code]
        elif response.has_redirect_location:
            message = f"{self.url} redirects to {response.headers['Location'][:200]}."
        return TorchKilnError(message, code=Code.INVALID_SERVER, hint=hint, status=response.status_code)

    @contextlib.contextmanager
    def _exchange(self, method: str, path: str, **content: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **content) as response:
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                yield response
        except httpx.ReadTimeout:
            raise TorchKilnError(
                f"The server at {self.url} sent nothing for {self._http.timeout.read:g} s.",
                code=Code.SERVER_TIMEOUT,
                hint="It may still be working. Give the client a longer timeout_s.",
            ) from None
        except httpx.HTTPError as error:
            raise TorchKilnError(
                f"The server at {self.url} cannot be reached: {error}.",
                code=Code.UNREACHABLE_SERVER,
                hint="Check the address, or start a server with `torchkiln serve`.",
            ) from None

    def _refusal(self, response: httpx.Response) -> TorchKilnError:
        update: dict[str, object] = {"status": response.status_code}
        if response.status_code == httpx.codes.UNAUTHORIZED:
            update["hint"] = "Set TORCHKILN_API_KEY to the server's key."
        return self.parse(ErrorReply, response).model_copy(update=update).as_error()
