import json

from playwright.sync_api import expect

from torchkiln._workbench.cookbook import FOLDER


def test_a_failing_pipeline_is_repaired_and_runs(page):
    page.goto("/")
    page.get_by_role("link", name="Workbench").click()
    page.get_by_label("Source", exact=True).fill((FOLDER / "softmax_columns.mlir").read_text())
    page.get_by_label("Pipeline", exact=True).fill((FOLDER / "old_pipeline.txt").read_text())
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

    page.get_by_text("Files, schedule and stopping").click()
    page.get_by_label("Stop at").select_option("linalg")
    page.get_by_role("button", name="Lower", exact=True).click()
    page.get_by_role("button", name="Edit and resume").click()
    source = page.get_by_label("Source", exact=True)
    expect(source).not_to_have_value("")
    source.fill(source.input_value().replace("arith.maximumf", "arith.minimumf"))
    page.get_by_role("button", name="Lower", exact=True).click()
    expect(page.get_by_role("heading", name="It ran")).to_be_visible()


def test_a_source_that_does_not_parse_stays_in_the_editor(page, complaints):
    page.goto("/workbench")
    source = page.get_by_label("Source", exact=True)
    source.fill("\n<img src=x>")
    source.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("does not parse at line")
    expect(source).to_have_value("\n<img src=x>")
    assert "422" in complaints.pop()
