import pytest
from starlette.datastructures import Headers

from tests.service.server import refusal
from torchkiln._errors import TorchKilnError
from torchkiln.service.http.access import check_source


@pytest.mark.parametrize(
    ("host", "origin", "keyed", "code"),
    [
        ("127.0.0.1:8000", None, False, None),
        ("LOCALHOST", None, False, None),
        ("[::1]:8000", "http://[::1]:8000", False, None),
        ("localhost:8000", "http://localhost:8000", False, None),
        ("kiln.example", "https://kiln.example", True, None),
        ("kiln.example:443", "https://kiln.example", True, None),
        ("kiln.example", None, False, "foreign_host"),
        ("localhost.kiln.example", None, False, "foreign_host"),
        ("127.0.0.1.kiln.example", None, False, "foreign_host"),
        ("localhost:80@kiln.example", None, False, "foreign_host"),
        ("0.0.0.0:8000", None, False, "foreign_host"),
        ("", None, False, "foreign_host"),
        ("localhost:8000", "http://localhost:3000", False, "foreign_origin"),
        ("localhost:8000", "http://localhost", False, "foreign_origin"),
        ("localhost:8000", "http://localhost:8000.kiln.example", False, "foreign_origin"),
        ("localhost:8000", "null", False, "foreign_origin"),
        ("localhost:8000", "", False, "foreign_origin"),
        ("a b", "http://c d", True, "foreign_origin"),
        ("kiln.example", "https://other.example", True, "foreign_origin"),
    ],
)
def test_hosts_and_origins(host, origin, keyed, code):
    headers = Headers({"host": host} | ({} if origin is None else {"origin": origin}))
    try:
        check_source(headers, keyed=keyed)
    except TorchKilnError as error:
        assert (error.status, error.code) == (403, code)
    else:
        assert code is None


@pytest.mark.parametrize("path", ["/", "/healthz", "/docs", "/v1/runs"])
def test_every_route_refuses_a_foreign_page(server, path):
    refusal(server.client.get(path, headers={"Host": "kiln.example"}), 403)
    refusal(server.client.post(path, headers={"Origin": "https://kiln.example"}), 403)
