import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service.dashboard.pages import (
    assert_fits_a_phone,
    button,
    delete,
    drop,
    heading,
    slow_double_click,
)
from tests.workbench.programs import bundled
from torchkiln._workbench.cookbook import FOLDER

SUM, SOFTMAX = bundled("arith_on_tensors"), bundled("softmax_columns")
OLD_PIPELINE = (FOLDER / "old_pipeline.txt").read_text()
ROWS = "[[[1, 2, 3, 4]], [[1, 1, 1, 1]]]"


def source(page):
    return page.get_by_label("Source", exact=True)


def post(server, files, **options):
    parts = {name: (name, content) for name, content in files.items()} | {
        "options": (None, json.dumps(options))
    }
    return server.client.post("/v1/lowerings", files=parts).raise_for_status().json()["id"]


@pytest.fixture(scope="module")
def added(server):
    return post(server, {"source": SUM, "inputs": ROWS}, timing_budget_s=0)


def test_a_failing_pipeline_is_repaired_and_runs(page):
    page.goto("/")
    page.get_by_role("link", name="Workbench").click()
    source(page).fill(SOFTMAX)
    page.get_by_label("Pipeline", exact=True).fill(OLD_PIPELINE)
    page.get_by_label("Inputs", exact=True).fill(json.dumps([[[1000.0] * 13] * 13]))
    page.get_by_role("button", name="Lower", exact=True).click()

    expect(page.get_by_role("heading", name="The pipeline did not reach LLVM")).to_be_visible()
    expect(page.get_by_role("list", name="Notes")).to_contain_text("linalg-bufferize")
    expect(page.get_by_role("table", name="Operations left")).to_contain_text("linalg.softmax")
    page.get_by_role("button", name="Apply this repair").click()
    expect(page.get_by_role("region", name="Outputs")).to_contain_text("0.0769")

    steps = page.get_by_role("navigation", name="Steps")
    steps.get_by_role("button", name="torchkiln-decompose-softmax").click()
    page.get_by_label("View").select_option("diff")
    expect(page.locator(".diff .removed").filter(has_text="linalg.softmax")).to_be_visible()
    steps.get_by_role("button", name="Assembly").click()
    page.reload()
    expect(page.get_by_role("region", name="IR")).to_contain_text("_mlir_ciface_columns:")


def test_a_model_is_stopped_edited_and_resumed(page):
    page.goto("/workbench")
    page.get_by_text("Available passes").click()
    page.get_by_label("Find a pass").fill("affine-loop-tile")
    expect(page.get_by_text("tile-size=0")).to_be_visible()
    page.get_by_role("button", name="Three linear layers").click()
    expect(page.get_by_role("heading", name="It ran")).to_be_visible()
    page.get_by_role("navigation", name="Steps").get_by_role("button", name="vectorise").click()
    page.get_by_label("Narrow to").select_option("kernel:0")
    expect(page.get_by_role("region", name="IR")).not_to_contain_text("result0")
    expect(page.get_by_role("region", name="IR").get_by_text("schedule:")).to_have_count(1)

    page.get_by_text("Files, schedule and stopping").click()
    page.get_by_label("Stop at").select_option("linalg")
    page.get_by_role("button", name="Lower", exact=True).click()
    page.get_by_role("button", name="Edit and resume").click()
    expect(source(page)).not_to_have_value("")
    source(page).fill(source(page).input_value().replace("arith.maximumf", "arith.minimumf"))
    button(page, "Lower").click()
    expect(heading(page, "It ran")).to_be_visible()
    expect(page.get_by_label("the model's weights")).to_be_checked()


def test_what_is_typed_survives_other_pages_and_a_reload(page):
    page.goto("/workbench")
    source(page).fill(SUM)
    page.get_by_label("Pipeline", exact=True).fill("cse")
    page.get_by_role("link", name="Models").click()
    expect(page.locator("h1")).to_have_text("Models")
    page.get_by_role("link", name="Workbench").click()
    expect(source(page)).to_have_value(SUM)
    page.reload()
    expect(page.get_by_label("Pipeline", exact=True)).to_have_value("cse")
    button(page, "Start again").click()
    expect(source(page)).to_have_value("")


def test_a_failing_edit_shows_the_failure_alone(page, added):
    page.goto(f"/workbench/{added}")
    expect(heading(page, "It ran")).to_be_visible()
    expect(page.get_by_label("Inputs", exact=True)).to_have_value(ROWS)
    source(page).fill("\n<img src=x>")
    expect(page.get_by_text("The form has changed since this result")).to_be_visible()
    source(page).press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("does not parse at line")
    expect(source(page)).to_have_value("\n<img src=x>")
    expect(heading(page, "It ran")).to_be_hidden()

    page.go_back()
    expect(heading(page, "It ran")).to_be_visible()
    expect(source(page)).to_have_value(SUM)
    source(page).fill("")
    button(page, "Lower").click()
    expect(page.get_by_role("alert")).to_contain_text("There is no source")
    expect(heading(page, "It ran")).to_be_hidden()
    expect(page.get_by_role("navigation", name="Steps")).to_be_hidden()


def test_a_lowering_is_named_cancelled_and_deleted(page, server):
    page.goto("/workbench")
    source(page).fill("func.func @main() { cf.br ^again\n ^again: cf.br ^again }")
    page.get_by_label("Name", exact=True).fill("<b>endless</b>")
    button(page, "Lower").dblclick()
    slow_double_click(page, button(page, "Cancel"), heading(page, "The lowering was cancelled"))
    expect(page.locator("h1")).to_have_text("<b>endless</b>")
    listed = server.client.get("/v1/lowerings").json()["lowerings"]
    assert [each["status"] for each in listed if each["name"] == "<b>endless</b>"] == ["cancelled"]
    delete(page)
    expect(page.locator("h1")).to_have_text("Workbench")
    expect(page.get_by_role("link", name="endless")).to_have_count(0)


def test_pasted_mlir_takes_the_place_of_a_model(page, mlp_file):
    page.goto("/workbench")
    drop(source(page), mlp_file)
    expect(page.get_by_text("The file mlp.pt2 is used")).to_be_visible()
    button(page, "Lower").click()
    expect(heading(page, "It ran")).to_be_visible()
    drop(source(page), mlp_file)  # a stored model, and a chosen one too
    source(page).fill(f"My code:\n```mlir\n{SUM.rstrip()}```")
    page.get_by_label("Inputs", exact=True).fill(ROWS)
    button(page, "Lower").click()
    expect(page.get_by_role("region", name="Outputs")).to_contain_text("2, 3, 4, 5")
    expect(page.get_by_role("list", name="Notes")).to_contain_text("fences")


def test_a_text_that_needed_a_repair_is_edited_and_resumed(page, server, tmp_path):
    np.save(tmp_path / "ones.npy", np.ones((13, 13), "float32"))
    files = {"source": SOFTMAX.replace("func.func", "func"), "inputs": (tmp_path / "ones.npy").read_bytes()}
    page.goto(f"/workbench/{post(server, files, pipeline=OLD_PIPELINE)}")
    expect(page.get_by_text("The file inputs is used")).to_be_visible()
    button(page, "Edit and resume").click()
    expect(source(page)).to_have_value(re.compile("llvm.func"))
    button(page, "Lower").click()
    expect(page.get_by_role("region", name="Outputs")).to_contain_text("0.0769")


def test_a_link_to_a_step_scrolls_to_it_even_on_a_phone(page, added):
    assert_fits_a_phone(page, "/workbench", f"/workbench/{added}", f"/workbench/{added}?step=assembly")
    expect(
        page.get_by_role("navigation", name="Steps").get_by_role("button", name="Assembly")
    ).to_be_in_viewport()
    expect(page.get_by_role("region", name="IR")).to_be_in_viewport()
