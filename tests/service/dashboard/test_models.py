"""The Models view, and the live checks that it shows."""

import json
import re
import subprocess

import pytest
import torch
from playwright.sync_api import expect

from tests.service.dashboard.pages import assert_fits_a_phone, button, delete
from tests.service.serving.clients import described, exported, infer, serve

pytestmark = pytest.mark.slow


class Waves(torch.nn.Module):
    """Exact at zero, and elsewhere rounded otherwise than in eager."""

    def forward(self, x):
        return x.tanh() * x.expm1()


class Doubles(torch.nn.Module):
    def forward(self, x):
        return x * 2


def call(page):
    command = page.get_by_role("group", name="calls this model").locator("pre").text_content()
    return json.loads(subprocess.check_output(["sh", "-c", command]))["outputs"][0]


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
    assert set(call(page)["data"]) == {0}

    page.get_by_role("button", name="Unload").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Unloaded")
    assert described(server, "waves.v1")["state"] == "unloaded"
    delete(page)
    expect(page.get_by_role("heading", name="No models are served")).to_be_visible()
    assert "waves.v1" not in server.client.get("/metrics").text


def test_a_run_is_served_and_replaced_from_its_page(page, server):
    rows = {0: torch.export.Dim("rows", min=5, max=99)}
    first, second = (
        server.post(exported(model, torch.ones(8, 40), dynamic=rows), name="My ranker!", threads=1).json()
        for model in (Waves(), Doubles())
    )
    page.goto(f"/runs/{first['id']}")
    page.get_by_role("link", name="Serve this model").click()
    expect(page.get_by_label("Name")).to_have_value("My-ranker-")
    page.get_by_label("Name").fill("ranker")
    page.get_by_label("Live checks").fill("50")
    button(page, "Serve").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Ready")
    assert call(page)["shape"][0] >= 5

    page.get_by_role("link", name="Replace").click()
    page.get_by_label("Run", exact=True).select_option(second["id"])
    button(page, "Replace").click()
    expect(page.get_by_role("list", name="Notes")).to_contain_text("check_rate")
    expect(page.get_by_text("50% of answers are compared")).to_be_visible()
    served = described(server, "ranker")
    assert (served["version"], served["model_id"]) == ("2", second["model"]["id"])
    assert_fits_a_phone(page, "/models", "/models/ranker")

    expect(page.get_by_role("link", name="Parity report")).to_be_visible()
    server.client.delete(f"/v1/runs/{served['run_id']}").raise_for_status()
    expect(page.get_by_text("a run that has been deleted")).to_be_visible()
    expect(page.get_by_role("link", name="Parity report")).to_have_count(0)
    page.close()
    server.client.delete("/v1/models/ranker")
