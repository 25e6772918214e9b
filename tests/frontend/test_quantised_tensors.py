"""Each function of a quantised tensor is captured as eager's kernel computes it, up to rounding."""

import pytest
import torch
from torch.nn import functional

from tests.frontend.interpreted import Interpreted
from tests.models import Fn

pytestmark = pytest.mark.filterwarnings("ignore")
ops = torch.ops.quantized
OUT = 0.031, 90
WEIGHT, BIAS = torch.linspace(0.5, 1.5, 8), torch.linspace(-1, 1, 8)

FUNCTIONS = {
    "relu": lambda x: x.relu(),
    "relu of a view, in place": lambda x: (y := x.clone(), y[:1].relu_())[0],
    "relu6": lambda x: ops.relu6(ops.mul(x, 3.0)),
    "hardtanh": lambda x: functional.hardtanh(x, -0.51, 0.7),
    "clamp": lambda x: x.clamp(-0.3),
    "threshold": lambda x: ops.threshold(x, 0.21, -1.0),
    "leaky_relu": lambda x: functional.leaky_relu(x, 0.3),
    "leaky_relu to a scale": lambda x: ops.leaky_relu(x, 0.3, False, *OUT),
    "gelu": functional.gelu,
    "elu": lambda x: ops.elu(x, *OUT, 0.7),
    "celu": lambda x: ops.celu(x, *OUT, 0.7),
    "hardswish": lambda x: ops.hardswish(x, *OUT),
    "hardsigmoid": functional.hardsigmoid,
    "sigmoid": torch.sigmoid,
    "sigmoid to a scale": lambda x: ops.sigmoid(x, 0.005, 3),
    "tanh": torch.tanh,
    "softmax": lambda x: ops.softmax(x, 1, 1 / 256, 0),
    "batch_norm": lambda x: ops.batch_norm2d_relu(x, WEIGHT, BIAS, BIAS, WEIGHT, 1e-3, *OUT),
    "layer_norm": lambda x: ops.layer_norm(x, [8], WEIGHT, BIAS, 1e-3, *OUT),
    "group_norm": lambda x: ops.group_norm(x, 2, WEIGHT, BIAS, 1e-3, *OUT),
    "instance_norm": lambda x: ops.instance_norm(x, WEIGHT, BIAS, 1e-3, *OUT),
    "add_relu": lambda x: ops.add_relu(x, x.flip(0), *OUT),
    "mul_relu": lambda x: ops.mul_relu(x, x[:1], *OUT),
    "add a number": lambda x: ops.add(x, 0.5),
    "add a large number": lambda x: ops.add_relu(x, 7.0),
    "subtract a large number": lambda x: ops.add_scalar(x, -7.0),
    "times a negative number": lambda x: ops.mul_relu(x, -2.0),
    "times zero": lambda x: ops.mul_scalar(x, 0),
    "matmul": lambda x: ops.matmul(x[0], x[1].transpose(1, 2), 0.2, 100),
    "cat": lambda x: torch.cat([x, x.relu()], 1),
    "cat to a scale": lambda x: ops.cat_relu([x, torch.tanh(x)], 1, *OUT),
    "stack": lambda x: torch.stack([x, x]),
    "max_pool": lambda x: functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "avg_pool": lambda x: functional.avg_pool2d(x, 3, 2, 1),
    "avg_pool without padding": lambda x: functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive_avg_pool": lambda x: functional.adaptive_avg_pool2d(x, 3),
    "mean": lambda x: x.mean([2, 3]),
    "nearest": lambda x: functional.interpolate(x, size=(11, 13)),
    "bilinear": lambda x: functional.interpolate(x, size=(11, 13), mode="bilinear", align_corners=True),
    "pad": lambda x: functional.pad(x, (1, 2), value=0.4),
    "reflect": lambda x: functional.pad(x, (1, 2, 2, 1), "reflect"),
    "shuffles": lambda x: functional.pixel_shuffle(functional.channel_shuffle(x, 2), 2),
    "chunk": lambda x: x.chunk(2, 1)[1],
}


@pytest.mark.parametrize(
    "layout", [pytest.param(torch.contiguous_format, marks=pytest.mark.slow), torch.channels_last]
)
def test_each_gives_eager_s_levels(layout):
    def every(x):
        levels = torch.quantize_per_tensor(x, 0.027, 117, torch.quint8).contiguous(memory_format=layout)
        results = {name: function(levels) for name, function in FUNCTIONS.items()}
        return {name: (y.dequantize(), y.q_scale()) for name, y in results.items()}

    x = torch.randn(2, 8, 7, 8, generator=torch.Generator().manual_seed(0))
    ours, eager = Interpreted(Fn(every), (x,))(x), every(x)
    steps = {name: ((ours[name][0] - real) / scale).abs() for name, (real, scale) in eager.items()}
    wrong = {
        name: (each.max(), each.mean())
        for name, each in steps.items()
        if each.max() > 1.01 or each.mean() > 0.02
    }
    assert wrong == {}
