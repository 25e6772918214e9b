from concurrent.futures import ThreadPoolExecutor

import torch

from tests import models
from tests.service.server import refusal


def test_a_clean_run_has_no_divergence_and_is_diagnosed_once(server, mlp_file):
    def diagnoses_made():
        return server.stderr.read_text().count('"kind": "diagnosis"')

    run = server.post(mlp_file).raise_for_status().json()
    path, before = f"/v1/runs/{run['id']}/diagnosis", diagnoses_made()
    refusal(server.client.get(path), 404)
    with ThreadPoolExecutor() as pool:
        first, second = (
            reply.raise_for_status().json() for reply in pool.map(server.client.post, [path] * 2)
        )
    assert first["first_divergence"] is None and len(first["nodes"]) >= 3
    assert first == second == server.client.post(path).json() == server.client.get(path).json()
    assert diagnoses_made() == before + 1
    assert (run["diagnosed"], server.run(run["id"])["diagnosed"]) == (False, True)
    refusal(server.client.get(f"{path}/subgraph"), 404)


def test_the_runs_tolerance_finds_a_subgraph_that_fails_again(server, tmp_path):
    model = models.Fn(lambda x: (x + 1).erf().sin().exp())
    file = models.save(model, (torch.linspace(-3, 3, 4096),), tmp_path / "rounding.pt2")
    run = server.post(file, rtol=0, atol=0).raise_for_status().json()
    assert run["parity"]["verdict"] == "fail"
    path = f"/v1/runs/{run['id']}/diagnosis"
    assert server.client.post(path).raise_for_status().json()["first_divergence"]["op"]
    subgraph = server.client.get(f"{path}/subgraph").raise_for_status().content
    assert server.post(subgraph, rtol=0, atol=0).json()["parity"]["verdict"] == "fail"
    assert server.client.delete(f"/v1/runs/{run['id']}").status_code == 204
    refusal(server.client.get(path), 404)


def test_a_failed_run_cannot_be_diagnosed(server):
    run_id = server.post(b"not a model").json()["id"]
    assert "failed" in refusal(server.client.post(f"/v1/runs/{run_id}/diagnosis"), 422)
