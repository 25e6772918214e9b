import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchkiln
from tests import models
from torchkiln import TorchKilnError


@pytest.fixture(scope="module")
def mlp():
    model, args = models.mlp()
    return model, args[0], torchkiln.compile(model, args)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 1


def test_importing_the_package_and_its_command_loads_no_torch():
    parts = ("_cli.run", "_cli.bench", "_examples.catalogue", "_system.npz")
    modules = ", ".join(f"torchkiln.{part}" for part in parts)
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize("form", models.FORMATS)
def test_a_saved_model_compiles_from_its_path(tmp_path, form):
    model, args = models.mlp()
    compiled = torchkiln.compile(str(models.save(model, args, tmp_path / "model.pt2", form)), args)
    assert_close(compiled(*args), model(*args))


def test_an_export_brings_its_examples_and_keeps_its_structure():
    model, (x, y) = models.two_inputs()
    compiled = torchkiln.compile(torch.export.export(model, (x,), {"y": y}))
    assert_close(compiled(y, y=x), model(y, x))


def test_strided_inputs_are_read_by_stride(mlp):
    model, x, compiled = mlp
    for view in (
        torch.randn(8, 2).t(),
        torch.randn(3, 17)[1:, 1::2],
        x[0].expand(2, 8),
        torch.randn(17)[1:].view(2, 8),
    ):
        assert_close(compiled(view), model(view))


def test_a_lazily_negated_input_is_read_as_its_values():
    x = torch.tensor([1 + 2j]).conj().imag
    assert torchkiln.compile(nn.ReLU(), (x,))(x) == 0


def test_an_input_whose_memory_was_freed_is_refused(mlp):
    x = torch.ones(2, 8)
    x.untyped_storage().resize_(0)
    with pytest.raises(TorchKilnError, match="no memory"):
        mlp[2](x)


def test_threads_share_a_model_and_results_outlive_later_calls(mlp):
    model, _, compiled = mlp
    inputs = torch.randn(400, 2, 8)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, inputs))
    assert_close(torch.stack(results), model(inputs))


def test_threads_lose_no_update_of_a_buffer():
    model = Counter()
    compiled = torchkiln.compile(model, (torch.ones(3),))
    with ThreadPoolExecutor(4) as pool:
        totals = [int(total[0]) for total in pool.map(compiled, torch.ones(400, 3))]
    assert sorted(totals) == list(range(1, 401))
    assert model.total.sum() == 0
    compiled.refresh()
    assert compiled(torch.ones(3))[0] == 1


def test_weights_are_a_snapshot_until_refreshed():
    model, args = models.mlp()
    compiled, before = torchkiln.compile(model, args), model(*args)
    model[0].weight.data.mul_(2)
    model[2].bias = nn.Parameter(torch.ones(4))
    assert_close(compiled(*args), before)
    compiled.refresh()
    after = model(*args)
    assert_close(compiled(*args), after)

    model.double()
    with pytest.raises(TorchKilnError, match=r"0\.weight was compiled as torch\.float32.*now torch\.float64"):
        compiled.refresh()
    assert_close(compiled(*args), after)


def test_one_build_serves_every_batch_size():
    model, args = models.convnet()
    compiled = torchkiln.compile(model, args, dynamic_shapes={"image": [0]})
    for batch in (1, 2, 7):
        image = torch.randn(batch, 3, 12, 12)
        assert_close(compiled(image), model(image))


def test_random_numbers_change_with_each_call_and_follow_the_seed():
    x = torch.ones(200)
    compiled = torchkiln.compile(nn.Dropout(), (x,))
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first) and not torch.equal(first, second)


def test_bfloat16_goes_in_and_out():
    model, (x,) = models.mlp()
    model, x = model.bfloat16(), x.bfloat16()
    assert_close(torchkiln.compile(model, (x,))(x), model(x), rtol=0.016, atol=0.004)


@pytest.mark.parametrize(
    ("stage", "mark"), [("torch", "torch.aten"), ("tosa", "tosa."), ("linalg", "linalg."), ("llvm", "llvm.")]
)
def test_each_stage_has_its_ir(mlp, stage, mark):
    assert mark in mlp[2].ir(stage)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda compiled, x: compiled(), "input"),
        (lambda compiled, x: compiled(x, x), "2"),
        (lambda compiled, x: compiled(wrong=x), "wrong"),
        (lambda compiled, x: compiled(x[:1]), r"\[2, 8\].*\[1, 8\]"),
        (lambda compiled, x: compiled(x.int()), "float32.*int32"),
        (lambda compiled, x: compiled(x.numpy()), "tensor"),
        (lambda compiled, x: compiled(x.to("meta")), "CPU"),
        (lambda compiled, x: compiled.ir("ptx"), "torch, tosa, linalg, llvm"),
    ],
)
def test_a_wrong_call_is_refused(mlp, call, said):
    _, x, compiled = mlp
    with pytest.raises(TorchKilnError, match=said):
        call(compiled, x)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"example_inputs": None}, "no example_inputs"),
        ({"example_inputs": {"input": torch.ones(8)}}, "must be a tuple"),
        ({"example_inputs": (torch.ones(3),)}, "eager"),
        ({"model": "absent.pt2"}, "absent.pt2 cannot be read"),
        ({"model": 3}, "int"),
        ({"threads": 0}, "threads"),
        ({"pipeline": "fast"}, "'tuned', 'reference'"),
    ],
)
def test_a_wrong_argument_to_compile_is_refused(changes, said):
    model, args = models.mlp()
    with pytest.raises(TorchKilnError, match=said):
        torchkiln.compile(**{"model": model, "example_inputs": args} | changes)
