"""`flex_attention`, with its functions of a score's position."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import torchkiln

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


class Attention(nn.Module):
    """Grouped heads, a learnt bias, and a mask made in each call, which hides every key from some queries."""

    def __init__(self):
        super().__init__()
        self.slopes, self.bias = nn.Parameter(torch.rand(4)), nn.Parameter(torch.randn(4, 9))
        self.requires_grad_(False)

    def forward(self, query, key, value, documents):
        def score_mod(score, batch, head, row, column):
            near = self.bias[head][(row - column).clamp(-4, 4) + 4]
            return (score / 5).tanh() * 5 - self.slopes[head] * (row - column).abs() + near

        def mask_mod(batch, head, row, column):
            return (row > column) & (documents[batch, row] == documents[batch, column])

        batch, _, length, _ = query.shape
        mask = create_block_mask(mask_mod, batch, None, length, length, device="cpu")
        return flex_attention(query, key, value, score_mod, mask, enable_gqa=True)


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = create_block_mask(lambda b, h, row, column: row >= column, None, None, 6, 6, device="cpu")
        self.register_buffer("bias", torch.randn(4, 6))

    def forward(self, query, key, value, documents):
        def score_mod(score, batch, head, row, column):
            return score / 3 + self.bias[head, column] * (documents[batch, row] + 0.5)

        return flex_attention(query, key, value, score_mod, self.mask, scale=0.3, enable_gqa=True)


def inputs(batch, length):
    torch.manual_seed(length)
    tensors = [torch.randn(batch, heads, length, 8) for heads in (4, 2, 2)]
    return *tensors, torch.randint(2, (batch, length))


@pytest.mark.slow
def test_one_build_serves_any_batch_and_length():
    model, shapes = Attention(), dict.fromkeys(("query", "key", "value"), (0, 2)) | {"documents": (0, 1)}
    compiled = torchkiln.compile(model, inputs(3, 6), dynamic_shapes={k: [*v] for k, v in shapes.items()})
    for given in (inputs(3, 6), inputs(2, 13)):
        torch.testing.assert_close(compiled(*given), model(*given))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: torchkiln.compile(model, inputs(2, 6)),
        lambda model: torchkiln.compile(torch.export.export(model, inputs(2, 6))),
        lambda model: torch.compile(model, backend="torchkiln", fullgraph=True),
    ],
    ids=["module", "export", "torch.compile"],
)
def test_a_stored_block_mask_and_captured_tensors(prepare):
    model = Causal()
    torch.testing.assert_close(prepare(model)(*inputs(2, 6)), model(*inputs(2, 6)))


def test_each_rows_log_sum_exp():
    class Statistics(nn.Module):
        def forward(self, query):
            return flex_attention(query, query, query, return_aux=AuxRequest(lse=True))

    query = inputs(2, 5)[0]
    scores = query @ query.mT / 8**0.5
    _, statistics = torchkiln.compile(Statistics(), (query,))(query)
    torch.testing.assert_close(statistics.lse, scores.logsumexp(-1))
