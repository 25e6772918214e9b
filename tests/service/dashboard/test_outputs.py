"""Outputs that are not ordinary finite floats, from real runs."""

import math
import sys

import pytest
import torch
from playwright.sync_api import expect

from tests.service.dashboard.pages import run_of

LARGE = 2**62 + 1


@pytest.fixture(scope="module")
def unusual(server, tmp_path_factory):
    def outputs(x, n, wide):
        return x.sqrt(), 1 / (x * 0), x[:0] * 2, x.sum(), n + 1, x > 0, x.bfloat16(), x * 0 + 7, -wide

    x = torch.tensor([-1.0, 4.0, 0.25])
    wide = torch.tensor([-sys.float_info.max, sys.float_info.max], dtype=torch.float64)
    return run_of(server, tmp_path_factory.mktemp("unusual"), outputs, x, torch.tensor([LARGE, -3]), wide)[
        "id"
    ]


def fact(page, label):
    return page.locator(f".facts dt:text-is('{label}') + dd")


def assert_drawn_in_place(page):
    """A NaN or an infinity in a coordinate would hide a mark."""
    for chart in page.locator(".chart > svg").all():
        expect(chart.locator("text").first).to_be_attached()
        assert not any(word in chart.inner_html() for word in ("NaN", "Infinity", "undefined"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "facts"),
    [
        (0, {"Compiled": "NaN, 2, 0.5", "Not finite": "compiled 1 NaN, 0 infinite; eager 1 NaN, 0 infinite"}),
        (1, {"Compiled": "-Infinity, Infinity, Infinity"}),
        (2, {"Type": "float32 [0]", "Elements": "None: the output is empty"}),
        (3, {"Type": "float32 scalar", "Compiled": "3.25"}),
        (4, {"Compiled": f"{LARGE + 1}, -2", "Tolerance": "Exactly equal"}),
        (5, {"Type": "bool [3]", "Eager": "False, True, True"}),
        (6, {"Type": "bfloat16 [3]", "Compiled": "-1, 4, 0.25"}),
        (7, {"Compiled": "7, 7, 7"}),
        (8, {"Compiled": "1.7976931348623157e308, -1.7976931348623157e308"}),
    ],
    ids=["nan", "infinite", "empty", "scalar", "integer", "boolean", "bfloat16", "constant", "widest"],
)
def test_each_kind_of_output_reads_sensibly(page, unusual, index, facts):
    page.goto(f"/runs/{unusual}")
    page.get_by_role("link", name=f"output_{index}").click()
    for label, text in facts.items():
        expect(fact(page, label)).to_have_text(text)
    expect(page.get_by_role("link", name=f"output_{index}")).to_be_focused()
    expect(page.locator("main")).not_to_contain_text("undefined")
    assert_drawn_in_place(page)


def test_only_nan_is_inconclusive(page, server, tmp_path):
    page.goto(f"/runs/{run_of(server, tmp_path, torch.sqrt, torch.full((2, 3), math.nan))['id']}")
    expect(page.get_by_role("heading", name="Inconclusive")).to_be_visible()
    expect(fact(page, "Not finite")).to_contain_text("6 NaN")


def test_nan_on_one_side_is_listed_and_mapped(page, server, tmp_path):
    def root_of_rounding_error(x):
        return (x.tanh().square() + x.cosh().reciprocal().square() - 1).sqrt()

    x = torch.linspace(-2, 2, 1200).reshape(3, 8, 50)
    page.goto(f"/runs/{run_of(server, tmp_path, root_of_rounding_error, x, rtol=0, atol=1)['id']}")
    expect(page.get_by_role("table", name="Worst elements").locator("tbody tr").first).to_contain_text("NaN")
    expect(page.get_by_role("group", name="Heat map").locator(".cell-cross").first).to_be_attached()
    assert_drawn_in_place(page)
