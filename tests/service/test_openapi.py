import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from torchkiln._diagnosis.report import Diagnosis
from torchkiln.service.core.schemas import FinishedRun, Problem, RunPage, UnfinishedRun
from torchkiln.service.routes.openapi import EXAMPLES


@pytest.mark.parametrize(
    ("name", "schema"),
    {
        "done": FinishedRun,
        "queued": UnfinishedRun,
        "page": RunPage,
        "error": Problem,
        "diagnosis": Diagnosis,
    }.items(),
)
def test_examples_fit_their_schemas(name, schema):
    """They are replies of the first release, so this also shows that its stored results still open."""
    assert schema.model_validate(EXAMPLES[name]).model_dump().keys() >= EXAMPLES[name].keys()


def test_every_released_schema_keeps_its_name(server):
    released = Path(__file__).with_name("released_schemas.txt").read_text().split()
    reply = server.client.get("/openapi.json")
    schemas = reply.json()["components"]["schemas"]
    assert set(released) - schemas.keys() == set()
    assert set(re.findall(r'#/components/schemas/([^"]+)', reply.text)) - schemas.keys() == set()


def test_the_docs_load_nothing_from_elsewhere(server):
    page = server.client.get("/docs").text
    addresses = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(addresses) >= 2 and "://" not in page
    for address in addresses:
        server.client.get(address, headers={"Range": "malformed"}).raise_for_status()


@pytest.mark.slow
def test_schemathesis_finds_no_fault(server, mlp_file, tmp_path):
    run_id = server.post(mlp_file).raise_for_status().json()["id"]
    config = tmp_path / "schemathesis.toml"
    config.write_text(f"""
        [parameters]
        "path.name" = "absent"  # a real example would be timed for as long as the options say
        [dictionaries.runs]
        values = {json.dumps([run_id])}
        [[operations]]
        include-method = "GET"
        parameters = {{ "path.id" = {{ dictionary = "runs", probability = 0.7 }} }}
    """)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        *(
            sys.executable,
            "-m",
            "schemathesis.cli",
            "--config-file",
            config,
            "run",
            f"{server.url}/openapi.json",
        ),
        *("--checks", checks, "--phases", "coverage,fuzzing", "--max-examples", "8", "--seed", "0"),
        *("--generation-database", "none", "--suppress-health-check", "all", "--request-timeout", "120"),
    ]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert int(re.search(r"(\d+) generated", ended.stdout)[1]) > 200
