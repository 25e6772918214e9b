import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests import models
from torchkiln._cli import main
from torchkiln._examples.catalogue import EXAMPLES


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    return models.save(*models.mlp(), tmp_path_factory.mktemp("models") / "[bold]mlp.pt2")


@pytest.fixture(scope="module")
def long_sum(tmp_path_factory):
    """Added in another order than eager's, so it differs in the last bits."""
    x = torch.randn(64, 1000, generator=torch.Generator().manual_seed(0))
    return models.save(
        models.Fn(lambda x: x.neg().sum(1)), (x,), tmp_path_factory.mktemp("models") / "sum.pt2"
    )


@pytest.fixture
def run(capsys):
    def run(*words):
        status = main(["run", "--timing-budget", "0.01", *map(str, words)])
        return status, *capsys.readouterr()

    return run


def test_the_installed_command_prints_json_alone_and_progress_beside_it(mlp):
    command = [Path(sys.executable).with_name("torchkiln"), "run", mlp, "--json", "--timing-budget", "0"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    reply = json.loads(done.stdout)
    digest = hashlib.sha256(mlp.read_bytes()).hexdigest()
    assert reply["model"] == {"id": digest, "name": mlp.name, "format": "export"}
    assert (reply["status"], reply["parity"]["verdict"]) == ("done", "pass")
    assert all(stage in done.stderr for stage in ("load", "capture", "compile", "parity"))


def test_the_table_shows_outputs_trials_timing_and_the_verdict(run, mlp):
    status, out, _ = run(mlp, "--trials", "all", "--profile")
    assert status == 0
    for text in ("[bold]mlp.pt2", "float32[2, 4]", "extreme large", "Speed-up", "GFLOP/s", "Parity: pass"):
        assert text in out


def test_inputs_go_in_and_outputs_come_out(run, mlp, tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 8))
    np.save(tmp_path / "x.npy", x)
    status, out, _ = run(mlp, "--inputs", tmp_path / "x.npy", "--outputs", tmp_path / "y.npz")
    assert status == 0 and "cast from float64" in out
    expected = models.mlp()[0](torch.tensor(x).float())
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "y.npz")["output_0"]), expected)


def test_bfloat16_outputs_need_safetensors(run, tmp_path):
    x = torch.arange(20_000.0)
    model = models.save(models.Fn(torch.Tensor.bfloat16), (x,), tmp_path / "m.pt2")
    status, out, _ = run(model, "--json", "--outputs", tmp_path / "y.safetensors")
    assert status == 0 and "data" not in json.loads(out)["outputs"][0]
    assert torch.equal(safetensors.torch.load_file(tmp_path / "y.safetensors")["output_0"], x.bfloat16())
    status, _, err = run(model, "--outputs", tmp_path / "y.npz")
    assert status == 2 and "safetensors" in err and not (tmp_path / "y.npz").exists()


def test_failed_parity_exits_1(run, long_sum):
    status, out, _ = run(long_sum, "--rtol", "0", "--pipeline", "reference")
    assert status == 1 and "Worst elements" in out


def test_an_inconclusive_run_exits_3(run, tmp_path):
    assert run(models.save(models.Fn(torch.neg), (torch.ones(0),), tmp_path / "m.pt2"))[0] == 3


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--inputs", "absent.npz"], "absent.npz does not exist"),
        (["--inputs", __file__], "no known format"),
        (["--options", '{"speed": 1}'], "unknown option 'speed'"),
        (["--trials", "huge"], "'seeds'"),
        (["--outputs", "y.csv"], ".npz or .safetensors"),
    ],
)
def test_an_error_exits_2_in_words_and_as_json(run, mlp, words, said):
    status, out, err = run(mlp, "--json", *words)
    assert status == 2 and said in err and "Traceback" not in err
    assert said in json.loads(out)["error"]


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_bundled_examples_pass(run, tmp_path, name):
    EXAMPLES[name].save(tmp_path / "example")
    assert run(tmp_path / "example")[0] == 0


def test_diagnose_reports_nothing_for_a_clean_model(mlp, capsys):
    assert main(["diagnose", str(mlp), "--json"]) == 0
    reply = json.loads(capsys.readouterr().out)
    assert (reply["first_divergence"], len(reply["nodes"])) == (None, 3)


def test_diagnose_marks_the_divergence_and_saves_a_subgraph_that_fails_again(run, long_sum, tmp_path, capsys):
    strict = ["--rtol", "0", "--pipeline", "reference"]
    assert main(["diagnose", str(long_sum), *strict, "--subgraph", str(tmp_path / "part.pt2")]) == 1
    assert "> sum" in capsys.readouterr().out
    status, out, _ = run(tmp_path / "part.pt2", "--pipeline", "reference")
    assert status == 1 and "rtol=0 and atol=0, which are saved in the model" in out
    assert run(tmp_path / "part.pt2", "--pipeline", "reference", "--atol", "1")[0] == 0
