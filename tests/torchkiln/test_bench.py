import json

import pytest
import torch

from torchkiln._bench.catalogue import MODELS
from torchkiln._bench.measure import measure_model
from torchkiln._bench.models import BUILDERS, build_model
from torchkiln._bench.runner import reset_peak_mb, status_mb
from torchkiln._cli import main


@pytest.mark.slow
def test_a_short_run_writes_its_table_and_json(tmp_path, capsys):
    words = [
        "mlp",
        "--peers",
        "none",
        "--threads",
        "1",
        "--seconds",
        "0.05",
        "--profile",
        "--out",
        str(tmp_path),
    ]
    assert main(["bench", *words]) == 0
    (result,) = json.loads((tmp_path / "bench.json").read_text())["models"]
    ours, eager = (result["sides"][side] for side in ("torchkiln", "eager"))
    assert result["against_fastest"] == eager["latency_ms"]["median"] / ours["latency_ms"]["median"]
    assert ours["parity"]["verdict"] == "pass" and ours["samples"] >= 5
    out = capsys.readouterr().out
    assert f"{result['against_fastest']:.2f}" in out and "GFLOP/s" in out


def test_a_side_that_cannot_run_drops_out_with_its_reason():
    result = measure_model("mlp", ["absent"], 1, 0.01, lambda stage: None)
    assert (result.sides, result.against_fastest) == ({}, None)
    assert "KeyError" in result.errors["absent"]


def test_peak_memory_counts_only_what_was_resident_since_the_reset():
    torch.ones(2**25)
    resident = reset_peak_mb()
    torch.ones(2**24)  # 64 MB, freed at once
    assert 60 < status_mb("VmHWM") - resident < 100


def test_every_listed_model_has_a_builder_and_the_same_weights_each_time():
    assert list(BUILDERS) == list(MODELS)
    (first, args), (second, _) = build_model("one_conv"), build_model("one_conv")
    assert torch.equal(first(*args), second(*args))


@pytest.mark.parametrize(
    ("words", "said"),
    [(["resnet"], "resnet18"), (["--peers", "tvm"], "openvino"), (["--threads", "0"], "1 to 1024")],
)
def test_a_wrong_choice_is_answered_with_the_right_ones(words, said, capsys):
    assert main(["bench", *words]) == 2
    assert said in capsys.readouterr().err
