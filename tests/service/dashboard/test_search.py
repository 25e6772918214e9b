"""A search for a lower precision, from the form to a served model."""

import json

import pytest
from playwright.sync_api import expect

from tests.service import lowered
from tests.service.dashboard.pages import assert_fits_a_phone, button, downloaded, drop, heading, shown_id


@pytest.mark.slow
def test_a_search_is_shown_and_its_plan_is_used_again(page, server, tmp_path):
    model, dataset = lowered.saved(tmp_path)
    page.goto("/new")
    page.get_by_label("Precision").select_option("auto")
    drop(page.get_by_role("heading", name="New run"), model)
    for missing, supply in {
        "needs an error budget": lambda: page.get_by_label("Error budget").fill("5"),
        "needs a dataset": lambda: drop(page.get_by_role("heading", name="New run"), dataset),
    }.items():
        button(page, "Compile and run").click()
        expect(page.get_by_role("alert")).to_contain_text(missing)
        supply()
    button(page, "Compile and run").click()
    expect(heading(page, "Pass: the error is within the budget")).to_be_visible()

    run = server.run(shown_id(page))
    assert (run["max_error"], run["dataset_filename"], run["inputs_filename"]) == (0.05, "dataset.npz", None)
    expect(page.get_by_role("table", name="Candidates").locator("tbody tr")).to_have_count(
        len(run["candidates"])
    )
    expect(page.get_by_role("table", name="Layers kept wide")).to_contain_text("head.weight")
    chart = page.get_by_role("group", name="Speed against error")
    chart.press("End")
    expect(chart.get_by_role("status")).to_contain_text(
        max(run["candidates"], key=lambda c: c["speedup"])["name"]
    )
    expect(page.get_by_role("group", name="Histogram of errors by sample")).to_be_visible()
    (plan := tmp_path / "plan.json").write_bytes(downloaded(page, "Plan").read_bytes())
    assert json.loads(plan.read_text())["precision"] == "auto"

    page.get_by_role("link", name="Serve this model").click()
    button(page, "Serve").click()
    expect(page.get_by_text(f"Version 1 · {run['precision']} precision")).to_be_visible()
    server.client.delete("/v1/models/sensitive").raise_for_status()

    page.goto("/new")
    drop(page.get_by_role("heading", name="New run"), model, plan)
    button(page, "Compile and run").click()
    expect(heading(page, "Precision")).to_be_visible()
    assert server.run(shown_id(page))["plan"] == run["plan"]
    assert_fits_a_phone(page, f"/runs/{run['id']}", "/new", "/")
