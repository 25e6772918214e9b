"""Properties of the form reader."""

import hashlib
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchkiln._errors import TorchKilnError
from torchkiln.service.core.settings import Settings
from torchkiln.service.http.forms import FormReader

SETTINGS = Settings()
BOUNDARY = b"frontier"

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
# Pieces of the framing are what a parser trips on.
contents = st.lists(st.binary(max_size=20) | st.sampled_from([b"\r\n", b"--", b"\r\n--frontie"]), max_size=8)
parts = st.dictionaries(st.sampled_from(["model", "inputs", "options"]), contents.map(b"".join), min_size=1)


def encoded(files):
    headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY.decode()}"}
    return httpx.Request("POST", "http://localhost", files=files, headers=headers).read()


def read(body, chunk_size):
    with tempfile.TemporaryDirectory() as folder:
        try:
            with ExitStack() as cleanup:
                reader = FormReader(BOUNDARY, ("model", "inputs"), Path(folder), SETTINGS, cleanup)
                for start in range(0, len(body), chunk_size):
                    reader.feed(body[start : start + chunk_size])
                form = reader.finish()
                found = {name: upload.file.path.read_bytes() for name, upload in form.files.items()}
                for name, content in found.items():
                    assert form.files[name].file.sha256 == hashlib.sha256(content).hexdigest()
                return found | {"options": form.options}
        finally:
            assert list(Path(folder).iterdir()) == []


@seeded
@given(parts, st.integers(1, 300))
def test_parts_arrive_whole_however_the_body_is_cut(files, chunk_size):
    assert read(encoded(files), chunk_size) == {"options": b""} | files


@seeded
@given(parts, st.data())
def test_a_body_cut_short_is_refused(files, data):
    body = encoded(files)
    with pytest.raises(TorchKilnError):
        read(body[: data.draw(st.integers(0, len(body) - 3))], 64)


@seeded
@given(parts, st.data())
def test_a_damaged_body_raises_only_our_error_and_leaves_no_file(files, data):
    body = encoded(files)
    start = data.draw(st.integers(0, len(body)))
    with suppress(TorchKilnError):
        read(
            body[:start] + data.draw(st.binary(max_size=8)) + body[start + data.draw(st.integers(0, 8)) :], 64
        )


def test_a_file_field_left_blank_counts_as_absent():
    blank = (
        b'--frontier\r\nContent-Disposition: form-data; name="inputs"; filename=""\r\n\r\n\r\n--frontier--'
    )
    assert read(blank, 64) == {"options": b""}
