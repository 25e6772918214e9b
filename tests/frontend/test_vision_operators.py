"""torchvision's operators, with no torchvision. The fixed values are those of torchvision 0.29.1."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import torchkiln
from tests.frontend.lowering.against_eager import assert_same, randn
from torchkiln.frontend.program.vision import DEFORM_CONV2D, NMS, ROI_ALIGN

IMAGE = torch.arange(24.0).view(1, 2, 3, 4) ** 2 / 16
REGIONS = torch.tensor([[0, 0.5, 0.5, 7, 5], [0, -6, 1, 3, 9]])
BOXES = torch.tensor([[0, 0, 4, 4], [1, 1, 5, 5], [0, 0, 4, 2], [3, 3, 8, 8], [0, 0, 4, 4.0]])
SCORES = torch.tensor([0.5, 0.9, 0.7, 0.1, 0.5])
EXPECTED = [
    [1, 2, 3],
    [1.5729166, 2.5709636, 16.666666, 20.102213, 0, 1.8639323, 0, 14.848308],
    [3.1386719, 4.578125, 21.982422, 25.789062, 0, 1.4404297, 0, 10.791992],
    [1, 84.352493, 175.98001, 1, 62.080002, 106.78999],
]


class Detector(nn.Module):
    def __init__(self, operators=(NMS, ROI_ALIGN, DEFORM_CONV2D)):
        super().__init__()
        self.operators = operators
        self.register_buffer("weight", torch.arange(8.0).view(1, 2, 2, 2) - 3)
        self.register_buffer("offset", (torch.arange(48.0).view(1, 8, 2, 3) % 7 - 3) * 0.4)
        self.register_buffer("mask", torch.arange(24.0).view(1, 4, 2, 3) % 3 / 2)

    def forward(self, image, regions, boxes, scores):
        nms, roi_align, deform_conv2d = self.operators
        options = (1, 1, 0, 0, 1, 1, 1, 1, True)
        return (
            nms(boxes, scores, 0.39),
            roi_align(image, regions, 0.5, 1, 2, -1, True),
            roi_align(image, regions, 0.5, 1, 2, 2, False),
            deform_conv2d(image, self.weight, self.offset, self.mask, torch.ones(1), *options),
        )


def assert_expected(results):
    for result, expected in zip(results, EXPECTED, strict=True):
        assert result.flatten().tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("pipeline", ["tuned", "reference"])
def test_both_sides_give_torchvisions_values_for_any_number_of_boxes(pipeline):
    model, inputs = Detector(), (IMAGE, REGIONS, BOXES, SCORES)
    shapes = {"regions": [0], "boxes": [0], "scores": [0]}
    compiled = torchkiln.compile(model, inputs, dynamic_shapes=shapes, pipeline=pipeline)
    assert_expected(model(*inputs))
    assert_expected(compiled(*inputs))
    for count in (40, 0):
        corners = randn(count, 2) * 3
        boxes = torch.cat([corners, corners + randn(count, 2, 1)[..., 0].abs() * 9], 1)
        other = IMAGE, nn.functional.pad(boxes, (1, 0)), boxes, randn(count).round()
        assert_same(compiled(*other), model(*other))
    with pytest.raises(torchkiln.TorchKilnError, match="image 1 is out of range for size 1"):
        compiled(IMAGE, REGIONS + 1, BOXES, SCORES)


_SAVE = """
import sys, torch
from tests.frontend.test_vision_operators import *

library = torch.library.Library("torchvision", "DEF")
for ours in (NMS, ROI_ALIGN, DEFORM_CONV2D):
    name = library.define(str(ours._schema).partition("::")[2])
    library.impl(name, ours, "CPU")
    torch.library.register_fake(f"torchvision::{name}", ours, lib=library)
theirs = torch.ops.torchvision
model = Detector((theirs.nms, theirs.roi_align, theirs.deform_conv2d))
inputs = (IMAGE, REGIONS, BOXES, SCORES)
torch.export.save(torch.export.export(model, inputs), sys.argv[1] + "/model.pt2")
torch.jit.save(torch.jit.trace(model, inputs), sys.argv[1] + "/model.pt")
"""


@pytest.mark.slow
def test_saved_models_that_name_torchvision_load_without_it(tmp_path):
    """They are saved by a process that defines operators of torchvision's names, after ours."""
    subprocess.run([sys.executable, "-c", _SAVE, tmp_path], check=True)
    for name in ("model.pt2", "model.pt"):
        report = torchkiln.compare(tmp_path / name, (IMAGE, REGIONS, BOXES, SCORES), timing_budget_s=0)
        assert report.parity.verdict == "pass"
        assert_expected(torch.tensor(output.data) for output in report.outputs)
        assert any("torchvision is not imported" in note for note in report.notes)
    assert not hasattr(torch.ops.torchvision, "nms")
