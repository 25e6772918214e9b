"""The figures at the head of a report belong together, and to the result that decides the verdict."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from playwright.sync_api import expect

from tests import models
from tests.service.dashboard.pages import run_of

pytestmark = pytest.mark.slow


def figure(page, label):
    return page.locator(".stats > div").filter(has=page.get_by_text(label, exact=True))


def number_in(locator):
    return float(locator.locator("dd").first.inner_text().replace(",", ""))


def test_a_run_that_fails_only_on_a_trial(page, server, tmp_path):
    run = run_of(
        server,
        tmp_path,
        lambda x: x.tanh().erf(),
        torch.zeros(4096),
        rtol=0,
        atol=0,
        trials=["extreme", "seeds"],
    )
    parity = run["parity"]
    assert (parity["verdict"], parity["max_abs_error"]) == ("fail", 0)
    (trial,) = [each for each in parity["trials"] if each["name"] == parity["worst_trial"]]
    page.goto(f"/runs/{run['id']}")
    expect(figure(page, "Worst error")).to_contain_text(trial["name"])
    assert number_in(figure(page, "Worst error")) == pytest.approx(trial["max_abs_error"], rel=0.01)
    assert number_in(figure(page, "Outside tolerance")) == trial["mismatched"] > 0
    expect(page.get_by_text("There is no artifact")).to_be_visible()
    expect(page.get_by_role("link", name="Artifact")).to_have_count(0)

    page.get_by_role("link", name="Runs", exact=True).click()
    listed = page.get_by_role("row").filter(has=page.locator(f"a[href$='{run['id']}']")).locator("td.number")
    assert float(listed.first.inner_text()) == pytest.approx(trial["max_abs_error"], rel=0.01)


def test_several_outputs_in_a_dict(page, server, tmp_path):
    def outputs(x, y):
        return {"large": (x.tanh().erf() + 2) * 1e6, "<b>residue</b>": y.tanh().erf() - y.tanh().erf().half()}

    x, y = torch.linspace(-1, 2, 4096), torch.linspace(-1, 2, 1000)
    run = run_of(server, tmp_path, outputs, x, y, rtol=1e-5, atol=0)
    large, residue = run["parity"]["outputs"]
    assert (large["verdict"], residue["verdict"]) == ("pass", "fail")
    assert large["max_abs_error"] > residue["max_abs_error"]
    page.goto(f"/runs/{run['id']}")
    expect(figure(page, "Worst error")).to_contain_text("in output_1 (<b>residue</b>)")
    assert number_in(figure(page, "Worst error")) == pytest.approx(residue["max_abs_error"], rel=0.01)
    expect(figure(page, "Outside tolerance")).to_contain_text(
        f"{residue['mismatched']}of 1,000 elementsallowed: 0 + 1e-5 × |eager|"
    )
    names = page.get_by_role("table", name="Outputs").get_by_role("link")
    expect(names).to_have_text(["output_0 (large)", "output_1 (<b>residue</b>)"])


def test_what_ran_in_pytorch_is_listed(page, server, tmp_path):
    run = run_of(server, tmp_path, lambda x: torch.linalg.eigvals(x).abs().sum(), torch.eye(3), fallback=True)
    page.goto(f"/runs/{run['id']}")
    expect(figure(page, "Compile time")).to_contain_text(f"{run['lowering']['eager']} operation")
    rows = page.get_by_role("table", name="Run in PyTorch").locator("tbody tr")
    expect(rows).to_contain_text([each["op"] for each in run["fallback"]])


def test_a_run_with_a_dataset(page, server, tmp_path):
    model = models.save(models.Fn(lambda x: x.tanh().erf()), (torch.zeros(64),), tmp_path / "model.pt2")
    np.save(tmp_path / "samples.npy", np.linspace(0, 3, 5 * 64, dtype=np.float32).reshape(5, 64))
    files = {"model": model.read_bytes(), "dataset": (tmp_path / "samples.npy").read_bytes()}
    options = {"options": json.dumps({"timing_budget_s": 0, "rtol": 0, "atol": 0})}
    run = server.client.post("/v1/runs", files=files, data=options).raise_for_status().json()
    page.goto(f"/runs/{run['id']}")
    expect(figure(page, "Samples")).to_contain_text(f"{run['dataset']['failed']} fail")
    assert number_in(figure(page, "Samples")) == 5
    with page.expect_download() as started:
        page.get_by_role("table", name="Worst samples").get_by_role("link").first.click()
    (worst,) = safetensors.numpy.load_file(started.value.path()).values()
    assert (worst == np.load(tmp_path / "samples.npy")[run["dataset"]["worst"][0]["index"]]).all()
