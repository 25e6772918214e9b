"""From an upload to its verdict to its diagnosis, on real runs."""

import json
import re
import subprocess

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from tests import models
from tests.service.dashboard.pages import assert_fits_a_phone, downloaded, heading

HOSTILE = """<img src=x onerror=alert(1)> '$(touch made)' "`touch made`";type=a/b \\ é\u202e"""


class Squash(nn.Module):
    def forward(self, x):
        return x.tanh().erf()  # <b>rounds</b> its own way


class Rounding(nn.Module):
    """Exact up to `squash`, where two implementations of tanh part in the last place."""

    def __init__(self):
        super().__init__()
        self.clip = nn.ReLU()
        self.squash = Squash()

    def forward(self, x):
        return self.squash(self.clip(x)) * 2


@pytest.fixture(scope="module")
def rounding_file(tmp_path_factory):
    example = torch.linspace(-1, 2, 4096).reshape(4, 16, 64)
    return models.save(Rounding(), (example,), tmp_path_factory.mktemp("models") / "rounding.pt2")


@pytest.fixture(scope="module")
def inputs_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("inputs") / "rows.npy"
    np.save(path, np.linspace(-3, 3, 16, dtype=np.float32).reshape(2, 8))
    return path


@pytest.fixture(scope="module")
def passing(server, mlp_file, inputs_file):
    return server.post(mlp_file, inputs_file, name=HOSTILE, threads=1, timing_budget_s=0.05).json()


@pytest.fixture(scope="module")
def failing(server, rounding_file):
    return server.post(rounding_file, name="exacting", threads=1, rtol=0, atol=0, trials=["zeros"]).json()


def test_upload_to_verdict_to_diagnosis(page, server, rounding_file):
    page.goto("/")
    page.get_by_role("link", name="New run").click()
    page.get_by_label("Drop or choose a model").set_input_files(rounding_file)
    page.get_by_text("Options", exact=True).click()
    for label, value in {"Threads": "1", "Relative tolerance": "0", "Absolute tolerance": "0"}.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Compile and run").click()

    expect(heading(page, "Fail: the compiled model differs")).to_be_visible()
    run = server.run(page.url.rpartition("/")[2])
    assert run["options"].items() >= {"threads": 1, "rtol": 0, "atol": 0}.items()
    expect(page.locator(".banner")).to_contain_text(run["parity"]["reason"])
    worst = run["parity"]["outputs"][0]["summary"]["worst"][0]
    cells = page.get_by_role("table", name="Worst elements").locator("tbody tr").first.locator("td")
    index, eager, compiled, *_ = cells.all_inner_texts()
    assert json.loads(index) == worst["index"]
    assert np.float32([eager, compiled]).tolist() == [worst["eager"], worst["compiled"]]
    for chart in ("Histogram", "Scatter", "Heat map", "Latency"):
        expect(page.get_by_role("group", name=chart).locator(".solid, .soft").first).to_be_visible()

    page.get_by_role("link", name="Find the first divergence").click()
    expect(heading(page, re.compile(r"First divergence: aten\.tanh.* in squash"))).to_be_visible()
    expect(page.get_by_role("group", name="Error by layer").locator(".callout")).to_have_text("tanh")
    marked = page.get_by_role("table", name="squash").get_by_role("row", name="First divergence")
    marked.get_by_role("link", name="test_journey.py:").click()
    expect(page.locator("tr:focus")).to_contain_text("return x.tanh().erf()  # <b>rounds</b> its own way")

    page.reload()
    expect(page.locator("tr:focus")).to_contain_text("return x.tanh().erf()")
    subgraph = downloaded(page, "Failing subgraph").read_bytes()
    assert server.post(subgraph, threads=1).json()["parity"]["verdict"] == "fail"


def test_a_bundled_example_passes_and_has_no_divergence(page):
    page.goto("/new")
    page.get_by_role("button", name="mlp").click()
    expect(heading(page, "Pass: the compiled model matches eager")).to_be_visible()
    expect(page.get_by_role("table", name="Kernel profile")).to_contain_text("contraction")
    page.get_by_role("link", name="Diagnosis").click()
    page.get_by_role("button", name="Diagnose").click()
    expect(heading(page, "No operation diverges")).to_be_visible()


def test_a_bad_file_shows_its_error_and_hint(page, server):
    page.goto("/new")
    file = {"name": "<b>bold</b>.pt2", "mimeType": "text/plain", "buffer": b"<i>no model</i>"}
    page.get_by_label("Drop or choose a model").set_input_files(file)
    page.get_by_role("button", name="Compile and run").click()
    expect(heading(page, "The run ended in an error")).to_be_visible()
    run = server.run(page.url.rpartition("/")[2])
    expect(page.get_by_role("alert")).to_contain_text(run["error"])
    expect(page.get_by_role("alert")).to_contain_text(run["hint"])
    expect(page.locator("main b, main i")).to_have_count(0)


def test_a_run_opens_by_its_name_which_stays_text(page, passing):
    page.goto("/")
    page.get_by_role("link", name=HOSTILE).first.click()
    expect(page.locator("h1")).to_have_text(HOSTILE)
    expect(page.locator("main img")).to_have_count(0)
    page.get_by_role("link", name="Model history").click()
    expect(page.locator("h1")).to_have_text(f"History of {HOSTILE}")
    page.go_back()
    expect(page.locator("h1")).to_have_text(HOSTILE)


def test_the_curl_command_repeats_the_run_whatever_its_name(page, passing, tmp_path):
    page.goto(f"/runs/{passing['id']}")
    command = page.get_by_role("group", name="curl command").locator("pre").text_content()
    reply = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, check=True).stdout
    again = json.loads(reply)
    assert (again["name"], again["outputs"]) == (HOSTILE, passing["outputs"])
    assert again["id"] != passing["id"]
    assert not list(tmp_path.iterdir())


def test_run_again_reuses_the_stored_model_and_inputs(page, server, passing):
    page.goto(f"/runs/{passing['id']}")
    page.get_by_role("button", name="Run again").click()
    expect(page).not_to_have_url(re.compile(passing["id"]))
    assert server.ended(page.url.rpartition("/")[2])["outputs"] == passing["outputs"]


def test_downloads_and_ir(page, server, passing, mlp_file):
    page.goto(f"/runs/{passing['id']}")
    outputs = np.load(downloaded(page, "Compiled outputs"))
    assert outputs["output_0"].ravel().tolist() == passing["outputs"][0]["data"]
    assert downloaded(page, "Model").read_bytes() == mlp_file.read_bytes()

    page.get_by_role("link", name="IR", exact=True).click()
    for stage in ("Torch", "TOSA", "Linalg", "LLVM"):
        page.get_by_role("link", name=stage, exact=True).click()
        shown = page.get_by_role("region", name=f"{stage} IR").text_content()
        assert shown.strip() == server.client.get(f"/v1/runs/{passing['id']}/ir/{stage.lower()}").text.strip()


def test_two_runs_side_by_side(page, passing, failing):
    page.goto(f"/compare?a={passing['id']}")
    page.get_by_label("Run B").select_option(failing["id"])
    expect(page.get_by_role("row", name="Verdict").locator("td")).to_have_text(
        ["Verdict", "Pass", "Fail", "differs"]
    )
    expect(page.get_by_role("row", name="Threads")).to_contain_text("same")
    expect(page).to_have_url(f"/compare?a={passing['id']}&b={failing['id']}")


def test_the_keyboard_reads_charts(page, failing):
    page.goto(f"/runs/{failing['id']}")
    histogram = page.get_by_role("group", name="Histogram")
    expect(histogram.locator("rect").first).to_be_visible()
    histogram.focus()
    page.keyboard.press("ArrowRight")
    first_bin = failing["parity"]["outputs"][0]["summary"]["histogram"]["counts"][0]
    expect(histogram.get_by_role("status")).to_contain_text(f"{first_bin:,} element")
    page.keyboard.press("Tab")
    expect(page.get_by_role("group", name="Scatter")).to_be_focused()


def test_no_view_is_wider_than_a_phone(page, server, passing, failing):
    server.client.post(f"/v1/runs/{failing['id']}/diagnosis").raise_for_status()
    runs = [f"/runs/{failing['id']}{tab}" for tab in ("", "/diagnosis", "/ir")] + [f"/runs/{passing['id']}"]
    others = [
        "/",
        "/new",
        "/history",
        "/history?name=exacting",
        f"/compare?a={passing['id']}&b={failing['id']}",
    ]
    assert_fits_a_phone(page, *runs, *others, "/serve")


def test_an_overlapped_timing_is_marked_in_a_report_and_a_comparison(page, server, passing, failing):
    """No test can make other work overlap on demand, so the stored run is shown with that flag set."""
    run = server.run(passing["id"])
    run["timing"]["overlapped"] = True
    page.route(f"**/v1/runs/{run['id']}", lambda route: route.fulfill(json=run))
    page.goto(f"/runs/{run['id']}")
    expect(page.locator(".stats > div").filter(has_text="Speed-up")).to_contain_text("Overlapped")
    expect(page.locator(".card").filter(has=heading(page, "Latency"))).to_contain_text("unreliable")
    page.goto(f"/compare?a={run['id']}&b={failing['id']}")
    expect(page.get_by_role("row", name="Speed-up")).to_contain_text(re.compile("Overlapped.*not comparable"))
