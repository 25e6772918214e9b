"""Each field case, saved in the form that it names, matches eager."""

import pytest
import torch

import torchkiln
from tests.field_cases import CASES
from torchkiln import TorchKilnError

FOLLOWING_DATA = (
    "boolean_mask_selects_rows",
    "cond_on_tensor_value",
    "scripted_branch_on_data",
    "scripted_loop_over_rows",
    "scripted_while_on_data",
)


def saved(case, path):
    if case.form == "export":
        torch.export.save(
            torch.export.export(case.module, case.args, dynamic_shapes=case.dynamic_shapes), path
        )
    else:
        script = (
            torch.jit.script(case.module)
            if case.form == "script"
            else torch.jit.trace(case.module, case.args)
        )
        script.save(path)
    return path


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, tmp_path):
    eager, ours = CASES[name](), CASES[name]()
    path = saved(CASES[name](), tmp_path / "case.pt2")
    parity = torchkiln.compare(path, ours.args, timing_budget_s=0).parity
    assert parity.verdict == "pass", parity.reason

    compiled = torchkiln.compile(path, ours.args)
    for _ in range(2):  # the second call sees what the first one changed
        got, expected = compiled(*ours.args), eager.module(*eager.args)
        torch.testing.assert_close((got, ours.args), (expected, eager.args), equal_nan=True)
    for scale in (-1, 0, 40) if name in FOLLOWING_DATA else ():
        x = eager.args[0] * scale
        torch.testing.assert_close(compiled(x), eager.module(x))


@pytest.mark.parametrize("index", [7, -1, 2**32])
def test_an_index_outside_the_table_raises(index):
    case = CASES["embedding_first_and_last_rows"]()
    compiled = torchkiln.compile(case.module, case.args)
    with pytest.raises(TorchKilnError, match=f"{index} is out of range"):
        compiled(torch.full((2, 3), index))
