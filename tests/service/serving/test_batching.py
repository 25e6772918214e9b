"""Requests that share a call get the answers that they would have got alone."""

import psutil
import pytest
import torch

from tests.service.server import refusal
from tests.service.serving.clients import (
    described,
    exported,
    infer,
    output_of,
    send_together,
    serve_and_find_worker,
)

SIZES = {0: torch.export.Dim("rows", max=6), 1: torch.export.Dim("length", max=16)}


class Words(torch.nn.Module):
    """Its second output has the batch on axis 1."""

    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(10, 8), torch.nn.Linear(8, 3)

    def forward(self, ids):
        scores = self.head(self.table(ids)).softmax(-1)
        return scores.mean(1), scores.transpose(0, 1)


class Centred(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.fixture(scope="module")
def words(server):
    model = Words()
    yield model, serve_and_find_worker(server, "words", exported(model, ids(2, 4), dynamic=SIZES))
    server.client.delete("/v1/models/words")


def ids(*shape):
    return torch.randint(10, shape)


def calls(server, name):
    return described(server, name)["traffic"]["calls"]


def test_only_requests_of_one_length_share_a_call_within_the_range(server, words):
    model, worker = words
    requests = [ids(*shape) for shape in ((1, 4), (1, 4), (2, 5), (2, 4), (3, 4), (1, 5), (1, 4))]
    before = calls(server, "words")
    replies = send_together(server, "words", worker, [{"ids": each} for each in requests])
    assert calls(server, "words") - before == 4  # the first; six rows of 4; those of 5; the last
    for given, reply in zip(requests, replies, strict=True):
        assert reply.json() == infer(server, "words", ids=given).json()
        for number, expected in enumerate(model(given)):
            torch.testing.assert_close(output_of(reply, number), expected)


def test_a_failing_request_does_not_affect_its_batch(server, words):
    model, worker = words
    requests = [ids(1, 4), ids(1, 4), torch.tensor([[0, 1, 10, 2]]), ids(2, 4)]
    replies = send_together(server, "words", worker, [{"ids": each} for each in requests])
    assert "'ids' (INT64 [-1, -1])" in refusal(replies[2], 400, "check_failed")
    for at in (0, 1, 3):
        torch.testing.assert_close(output_of(replies[at]), model(requests[at])[0])


def test_a_batch_gets_no_request_past_the_range_and_none_is_lost_with_a_worker(server):
    model, rows = torch.nn.Linear(2, 2), {0: torch.export.Dim("rows", min=3, max=16)}
    worker = serve_and_find_worker(server, "least", exported(model, torch.ones(3, 2), dynamic=rows))
    requests = [{"input": torch.randn(count, 2)} for count in (3, 4, 1)]
    for then in (psutil.Process.resume, psutil.Process.kill):
        *served, refused = send_together(server, "least", worker, requests, then)
        assert "at least 3" in refusal(refused, 400)
        for request, reply in zip(requests, served, strict=False):
            torch.testing.assert_close(output_of(reply), model(request["input"]))
    assert described(server, "least")["traffic"]["restarts"] == 1
    server.client.delete("/v1/models/least")


def test_rows_that_depend_on_each_other_are_not_batched(server):
    model = exported(Centred(), torch.randn(2, 3), dynamic={0: SIZES[0]})
    worker = serve_and_find_worker(server, "centred", model)
    batching = described(server, "centred")["batching"]
    assert not batching["enabled"]
    assert "mean" in batching["reason"]
    requests = [{"x": torch.randn(2, 3)} for _ in range(3)]
    for request, reply in zip(requests, send_together(server, "centred", worker, requests), strict=True):
        torch.testing.assert_close(output_of(reply), Centred()(request["x"]))
    server.client.delete("/v1/models/centred")
