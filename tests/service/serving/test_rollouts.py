"""Serving from a stored run, replacing a model, and doing either without waiting."""

import torch

from tests.service.server import eventually, refusal
from tests.service.serving.clients import described, exported, infer, output_of, put, serve


class Sums(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x).clone()


class Folds(torch.nn.Module):
    def forward(self, x, y):
        return x + y.reshape(-1, 2).sum(1)


def ended(server, accepted):
    assert (accepted.status_code, accepted.json()["status"]) == (202, "queued")

    def poll():
        rollout = server.client.get(accepted.headers["Location"]).raise_for_status().json()
        return rollout["status"] not in ("queued", "running") and rollout

    return eventually(poll)


def test_a_stored_run_is_served_and_its_settings_outlast_a_replacement(server):
    rows = torch.export.Dim("rows", min=3, max=64)
    model = exported(Folds(), torch.ones(5), torch.ones(10), shapes=({0: rows}, {0: 2 * rows}))
    run = server.post(model, b"[[1, 2, 3, 4], [1, 1, 1, 1, 1, 1, 1, 1]]", rtol=0.01).json()
    first = serve(server, "kept", run_id=run["id"], check_rate=0.5, max_batch_size=4)
    assert (first["options"]["rtol"], first["notes"], first["run_stored"]) == (0.01, [], True)
    assert server.run(first["run_id"])["outputs"] == run["outputs"]
    assert first["smallest_shapes"] == {"x": [3], "y": [6]}
    assert output_of(infer(server, "kept", x=torch.ones(3), y=torch.ones(6))).tolist() == [3, 3, 3]
    assert "Both" in refusal(put(server, "kept", model, run_id=run["id"]), 422)

    second = ended(server, put(server, "kept", model, max_batch_size=8, wait=False))["model"]
    assert (second["version"], second["checks"]["rate"], second["options"]["max_batch_size"]) == ("2", 0.5, 8)
    assert second["notes"] == [
        "Kept from the version before: check_rate = 0.5.",
        "Not kept from the version before: rtol. Post them to use them again.",
    ]

    refused = ended(server, put(server, "kept", b"no model", wait=False))
    assert (refused["status"], refused["problem"]["code"], refused["model"]) == ("failed", "bad_model", None)
    refusal(server.client.get(f"/v1/models/other/rollouts/{refused['id']}"), 404)
    server.client.delete(f"/v1/runs/{second['run_id']}").raise_for_status()
    assert (described(server, "kept")["version"], described(server, "kept")["run_stored"]) == ("2", False)

    stateful = serve(server, "kept", exported(Sums(), torch.ones(2)))
    assert stateful["checks"]["rate"] == 0 and "Live checks have stopped" in stateful["notes"][-1]
    server.client.delete("/v1/models/kept")
