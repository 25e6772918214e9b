"""Each model case gives eager's results, call after call, or else a refusal that names the cause."""

import copy

import pytest
import torch

import torchkiln
from tests.model_cases import CASES, MORE

REFUSALS = {
    "state_kept_in_python_list": r"forward changes 'history\[0\]'",
    "state_starts_as_none": "forward changes 'state'",
    "strided_read_of_channels_last_result": r"as_strided.*model_cases\.py.*lies in memory",
}


def compiled_case(case):
    model = torch.jit.script(case.module) if case.form == "script" else case.module
    return torchkiln.compile(model, case.args, dynamic_shapes=case.dynamic_shapes)


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSALS])
def test_matches_eager(name):
    eager, compiled = CASES[name](), compiled_case(CASES[name]())
    torch.manual_seed(1)
    for args in (eager.args, eager.args, *MORE.get(name, list)()):
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        with torch.no_grad():
            expected = eager.module(*theirs)
        torch.testing.assert_close((compiled(*ours), ours), (expected, theirs), equal_nan=True)


@pytest.mark.parametrize("name", REFUSALS)
def test_is_refused_by_name(name):
    with pytest.raises(torchkiln.TorchKilnError, match=REFUSALS[name]):
        compiled_case(CASES[name]())
