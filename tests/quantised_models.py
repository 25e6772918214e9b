"""Models as people bring them once they have quantised them. Each case gives a module and its arguments."""

import torch
from torch import nn
from torch.ao import quantization as eager_mode
from torch.ao.nn.quantized import FloatFunctional


def layers():
    return nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 64)).eval(), (torch.randn(3, 3, 128),)


def convolutions():
    net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 24, 3, 2), nn.ReLU())
    return net.eval(), (torch.randn(2, 3, 20, 20),)


def tokens():
    net = nn.Sequential(nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 32))
    return net.eval(), (torch.randint(50, (2, 7)),)


class Residual(nn.Module):
    """A block of ResNet, then one of MobileNet with squeeze and excitation."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.body = nn.Conv2d(16, 16, 3, padding=1, bias=False)
        self.depthwise = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU6(inplace=True))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.Hardswish(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout())
        self.classes = nn.Linear(128, 10)
        self.skip, self.gated, self.joined = FloatFunctional(), FloatFunctional(), FloatFunctional()

    def forward(self, x):
        x = self.pool(self.stem(x))
        x = self.skip.add_relu(self.body(x), x)
        y = self.depthwise(x)
        return self.classes(self.head(self.joined.cat([x, self.gated.mul(self.gate(y), y)], 1)))


def residual():
    return Residual().eval(), (torch.randn(2, 3, 32, 32),)


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 8, 3, 2, 2, dilation=2, groups=2)
        self.mirrored = nn.Conv1d(8, 8, 3, padding=1, padding_mode="reflect")
        self.after = nn.Sequential(nn.LeakyReLU(0.2), nn.MaxPool1d(2), nn.GroupNorm(2, 8), nn.ELU())
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)
        self.scores, self.numbers = FloatFunctional(), FloatFunctional()

    def forward(self, x):
        x = self.linear(self.norm(self.after(self.mirrored(self.conv(x))).transpose(1, 2)))
        x = self.scores.matmul(x, torch.tanh(x).permute(0, 2, 1))
        x = self.numbers.add_scalar(self.numbers.mul_scalar(x, -0.5), 3.0)
        return torch.sigmoid(self.numbers.add_scalar(x, -3.0))[:, 1:].mean(2)


def sequence():
    return Sequence().eval(), (torch.randn(2, 4, 24),)


def resizing():
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 1), nn.AvgPool2d(2), nn.BatchNorm2d(8), nn.Upsample(scale_factor=2)),
        *(nn.ConvTranspose2d(8, 8, 2, 2), nn.ChannelShuffle(2), nn.ZeroPad2d(1)),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
    )
    return net.eval(), (torch.randn(2, 3, 8, 8),)


def volumes():
    net = nn.Sequential(
        *(nn.Conv3d(2, 4, 3, padding=1), nn.ReLU(), nn.Flatten(1, 2), nn.GELU(), nn.Hardtanh()),
        *(nn.InstanceNorm2d(16, affine=True), nn.AdaptiveAvgPool2d(3), nn.Flatten(2), nn.Conv1d(16, 4, 3)),
    )
    return net.eval(), (torch.randn(2, 2, 4, 7, 7),)


def static(model, args, qconfig=None, fused=()):
    """Eager-mode static quantisation, as in torchvision's quantised models."""
    model = eager_mode.QuantWrapper(eager_mode.fuse_modules(model, list(fused)) if fused else model).eval()
    model.qconfig = qconfig or eager_mode.get_default_qconfig("x86")
    eager_mode.prepare(model, inplace=True)(*args)
    return eager_mode.convert(model), args


def dynamic(model, args, **options):
    return eager_mode.quantize_dynamic(model, **options), args


def by_fx(model, args):
    from torch.ao.quantization import quantize_fx

    observed = quantize_fx.prepare_fx(model, eager_mode.get_default_qconfig_mapping("x86"), args)
    observed(*args)
    return quantize_fx.convert_fx(observed), args


def by_pt2e(model, args, dynamic_shapes=None, **options):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantiser = x86.X86InductorQuantizer()
    quantiser.set_global(x86.get_default_x86_inductor_quantization_config(**options))
    observed = prepare_pt2e(
        torch.export.export(model, args, dynamic_shapes=dynamic_shapes).module(), quantiser
    )
    observed(*args)
    return convert_pt2e(observed), args


def by_torchao(model, args, config, **options):
    from torchao import quantization

    if "group" in options:
        name = "granularity" if config == "IntxWeightOnlyConfig" else "weight_granularity"
        options[name] = quantization.PerGroup(options.pop("group"))
    kinds = nn.Linear if "Activation" in config else nn.Linear | nn.Embedding
    quantization.quantize_(model, getattr(quantization, config)(**options), lambda m, _: isinstance(m, kinds))
    return model, args


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(50, 16, mode="sum", include_last_offset=True)
        self.rows = nn.Embedding(50, 16)

    def forward(self, indices, offsets):
        return self.bags(indices, offsets), self.rows(indices)


def bags(qconfig):
    kinds = {nn.EmbeddingBag: qconfig, nn.Embedding: eager_mode.float_qparams_weight_only_qconfig}
    return dynamic(Bags().eval(), (torch.randint(50, (9,)), torch.tensor([0, 4, 4, 9])), qconfig_spec=kinds)


ASYMMETRIC = eager_mode.QConfig(
    eager_mode.MinMaxObserver.with_args(reduce_range=True),
    eager_mode.MinMaxObserver.with_args(dtype=torch.qint8),
)

# These can be traced and scripted.
EAGER_MODE = {
    "static_convolutions": lambda: static(*convolutions(), fused=[["0", "1"], ["2", "3"]]),
    "static_residual": lambda: static(*residual(), fused=[["stem.0", "stem.1", "stem.2"]]),
    "static_sequence": lambda: static(*sequence()),
    "static_resizing": lambda: static(*resizing(), ASYMMETRIC),
    "static_volumes": lambda: static(*volumes(), eager_mode.default_qconfig),
    "dynamic_linear": lambda: dynamic(*layers()),
    "dynamic_float16": lambda: dynamic(*layers(), dtype=torch.float16),
    "embeddings_8_bits": lambda: bags(eager_mode.float_qparams_weight_only_qconfig),
    "embeddings_4_bits": lambda: bags(eager_mode.float_qparams_weight_only_qconfig_4bit),
    "fx_residual": lambda: by_fx(*residual()),
}
# These can be exported.
EXPORTABLE = {
    "pt2e_convolutions": lambda: by_pt2e(*convolutions()),
    "pt2e_residual": lambda: by_pt2e(*residual()),
    "pt2e_linear": lambda: by_pt2e(*layers()),
    "pt2e_dynamic_linear": lambda: by_pt2e(*layers(), is_dynamic=True),
    "torchao_int8_weights": lambda: by_torchao(*tokens(), "Int8WeightOnlyConfig"),
    "torchao_int8_dynamic": lambda: by_torchao(*layers(), "Int8DynamicActivationInt8WeightConfig"),
    "torchao_int4_groups": lambda: by_torchao(
        *tokens(), "IntxWeightOnlyConfig", weight_dtype=torch.int4, group=32
    ),
    "torchao_int8_by_int4": lambda: by_torchao(
        *layers(), "Int8DynamicActivationIntxWeightConfig", weight_dtype=torch.int4, group=32
    ),
}


def case(name):
    torch.manual_seed(0)
    return (EAGER_MODE | EXPORTABLE)[name]()
