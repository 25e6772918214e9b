"""What can be benchmarked, and against what. Imports no torch."""

from importlib.util import find_spec

STANDARD_MODELS = {
    "mlp": "three linear layers, batch 1",
    "one_conv": "one 3 x 3 convolution on a 225 x 225 image",
    "resnet18": "ResNet-18",
    "mobilenet_v2": "MobileNetV2",
    "minilm": "MiniLM-L6, 128 tokens",
    "distilgpt2": "DistilGPT2 with its head, 64 tokens",
    "resnet18_b8": "ResNet-18, batch 8",
    "minilm_b8": "MiniLM-L6, batch 8",
}
EXTRA_MODELS = {
    "resnet50": "ResNet-50",
    "regnet": "RegNet-X, with grouped convolutions",
    "convnext": "ConvNeXt-T, with 7 x 7 depthwise convolutions",
    "vit": "ViT-S/16, 197 tokens",
    "llama": "four Llama blocks with gated feed-forward and grouped-query attention, 77 tokens",
    "matmul": "1024 x 1024 x 1024 with constant weights",
}
MODELS = STANDARD_MODELS | EXTRA_MODELS

OURS, EAGER = "torchkiln", "eager"
PEER_PACKAGES = {"onnxruntime": ("onnxruntime", "onnxscript"), "openvino": ("openvino",), "inductor": ()}
# The peers that have each precision, and what else they need for it.
PRECISIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "exact": dict.fromkeys(PEER_PACKAGES, ()),
    "bfloat16": {"openvino": ()},
    "int8": {"onnxruntime": (), "openvino": ("nncf",)},
    "int8-weights": {"openvino": ("nncf",)},
    "int4-weights": {"openvino": ("nncf",)},
}


def installed_peers(precision: str = "exact") -> list[str]:
    peers = PRECISIONS[precision].items()
    return [peer for peer, extra in peers if all(map(find_spec, (*PEER_PACKAGES[peer], *extra)))]
