import json
from pathlib import Path

from torchkiln._cli import main
from torchkiln._workbench.cookbook import FOLDER

SUM = str(FOLDER / "arith_on_tensors.mlir")


def test_it_runs_and_dumps_every_step(tmp_path, capsys):
    inputs = tmp_path / "inputs.json"
    inputs.write_text("[[[1, 2, 3, 4]], [[1, 1, 1, 1]]]")
    assert main(["lower", SUM, "--inputs", str(inputs), "--dump", str(tmp_path / "steps")]) == 0
    assert "output_0: float32[1, 4] 2 3 4 5" in capsys.readouterr().out
    assert "arith.addf" in (tmp_path / "steps/000-source.mlir").read_text()
    assert "addps" in (tmp_path / "steps/assembly.s").read_text()


def test_a_stage_is_printed_alone_and_notes_go_to_stderr(tmp_path, capsys):
    post = tmp_path / "post.md"
    post.write_text(f"Here is my code:\n```mlir\n{Path(SUM).read_text().rstrip()}```")
    assert main(["lower", str(post), "--to", "linalg"]) == 0
    printed, notes = capsys.readouterr()
    assert "fences" in notes
    assert "linalg.generic" in printed
    assert printed.startswith(("#map", "module"))


def test_a_crash_keeps_the_earlier_steps(tmp_path, capsys):
    source = tmp_path / "trap.mlir"
    source.write_text("func.func @f() { llvm.intr.trap\n return }")
    assert main(["lower", str(source), "--pipeline=--convert-func-to-llvm", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert "killed" in report["failure"]
    assert [step["name"] for step in report["steps"]] == ["convert-func-to-llvm"]


def test_errors_and_the_list_of_passes(tmp_path, capsys):
    assert main(["lower", str(tmp_path / "absent.mlir")]) == 2
    assert main(["lower", str(FOLDER / "old_pipeline.txt")]) == 2
    assert "does not parse at line 1" in capsys.readouterr().err
    assert main(["lower", "--list-passes"]) == 0
    assert "tosa-to-linalg (func.func)" in capsys.readouterr().out
