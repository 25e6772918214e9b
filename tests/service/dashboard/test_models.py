"""The Models view, and the live checks that it shows."""

import json
import re
import subprocess

import torch
from playwright.sync_api import expect

from tests.service.serving.clients import described, exported, infer, serve


class Waves(torch.nn.Module):
    """Exact at zero, and elsewhere rounded otherwise than in eager."""

    def forward(self, x):
        return x.tanh() * x.expm1()


def test_from_serving_a_model_to_a_failed_live_check_and_deleting_it(page, server):
    zeros, rows = torch.zeros(2, 32), {0: torch.export.Dim("rows")}
    serve(server, "waves.v1", exported(Waves(), zeros, dynamic=rows), check_rate=1, rtol=0, atol=0)
    page.goto("/")
    page.get_by_role("link", name="Models").click()
    row = page.get_by_role("row").filter(has_text="waves.v1")
    expect(row).to_contain_text("None yet")

    infer(server, "waves.v1", x=zeros).raise_for_status()
    expect(row).to_contain_text("Pass 1 of 1")
    expect(row).to_contain_text(re.compile(r"\d (µs|ms)"))
    infer(server, "waves.v1", x=torch.randn(64, 32)).raise_for_status()
    expect(row).to_contain_text("Fail 1 of 2")
    metrics = server.client.get("/metrics").text
    assert 'torchkiln_model_checks_total{model="waves.v1",verdict="fail",version="1"} 1.0' in metrics
    assert 'torchkiln_model_request_seconds_count{model="waves.v1",version="1"} 2.0' in metrics

    row.get_by_role("link").click()
    expect(page.get_by_role("heading", name="A live answer differed from eager")).to_be_visible()
    expect(page.get_by_role("table", name="Inputs and outputs")).to_contain_text("[-1, 32]")
    command = page.get_by_role("group", name="calls this model").locator("pre").text_content()
    assert json.loads(subprocess.check_output(["sh", "-c", command]))["outputs"][0]["data"] == [0] * 32

    page.get_by_role("button", name="Unload").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Unloaded")
    assert described(server, "waves.v1")["state"] == "unloaded"
    page.get_by_role("button", name="Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_role("heading", name="No models are served")).to_be_visible()
    assert "waves.v1" not in server.client.get("/metrics").text
