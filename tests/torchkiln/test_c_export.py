"""`torchkiln build --c`, under AddressSanitizer and against eager."""

import io
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torchkiln
from tests.models import Fn
from tests.torchkiln.artifact_models import DYNAMIC, Everything, Tied, call
from torchkiln._c_export.folder import write_folder
from torchkiln._c_export.rules import rule_table
from torchkiln._cli import main
from torchkiln.backend.runtime.manifest import EntrySignature
from torchkiln.backend.target import TARGETS
from torchkiln.frontend.calling.contract import ArrayType, Contract, Tree
from torchkiln.frontend.calling.sizes import evaluate_rule
from torchkiln.frontend.program.evaluation import leaves

pytestmark = pytest.mark.skipif(
    not (shutil.which("gcc") and shutil.which("make")), reason="needs gcc and make"
)

FLAGS = ["-g", "-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
DTYPES = "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 complex128".split()  # noqa: SIM905
TENSOR = struct.Struct("<Qii16qq")
OK, BAD_INPUT, CHECK_FAILED, OUT_OF_MEMORY, MISSING_FILE, BAD_ARTIFACT, UNSUPPORTED_CPU = range(7)


class Looping(nn.Module):
    def forward(self, x, steps):
        rows, state = torch.zeros(5, 3), x[0].clone()
        for step in range(int(steps)):
            state = torch.tanh(state + x[step])
            rows[step % 5] = state
        while bool(state.abs().sum() < 20):
            state = state * 1.5 + 1
        return rows, state.sort().values, x, 7


def branching(x, y):
    total = -x if x.size(0) == 1 else x.half() * 2
    return total.float() + y.sum(), x.new_zeros(2 * x.size(0) + 1, dtype=torch.bool)


def squares(z):
    return z * z, z.abs()


def compile_all():
    args, kwargs = call([0, 1, 2])
    half, ids = Dim("half", min=3, max=8), torch.tensor([[1, 2, 3]])
    pair = torch.ones(4), torch.ones(9)
    derived = torch.export.export(
        Fn(lambda a, b: a + b.sum()), pair, dynamic_shapes=(({0: half}, {0: 2 * half + 1}),)
    )
    compile = torchkiln.compile
    return {
        "everything": compile(
            Everything(), args, example_kwargs=kwargs, dynamic_shapes=DYNAMIC, target=TARGETS
        ),
        "plain": compile(
            Everything(), args, example_kwargs=kwargs, dynamic_shapes=DYNAMIC, pipeline="reference"
        ),
        "tied": compile(Tied(), (ids,), dynamic_shapes={"ids": [1]}),
        "looping": compile(
            torch.jit.script(Looping()), (torch.ones(4, 3), torch.tensor(2)), dynamic_shapes={"x": [0]}
        ),
        "branching": compile(Fn(branching), (torch.ones(3), torch.ones(2)), dynamic_shapes=([0], None)),
        "derived": compile(derived, target="avx2"),
        "complex": compile(Fn(squares), (torch.ones(3, dtype=torch.complex64),)),
        "random": compile(Fn(torch.rand_like), (torch.ones(1000),)),
    }


class Driver:
    """One program that links every model."""

    def __init__(self, folder):
        self.folder, self.names = folder, []
        for name, compiled in compile_all().items():
            compiled.save(folder / "model.kiln")
            write_folder(folder / "model.kiln", folder / name, name, [()] * 3)
            self.names.append(name)
        includes = "".join(f'#include "{name}/model.h"\n' for name in self.names)
        programs = ", ".join(f"&tk_program_{name}" for name in self.names)
        (folder / "programs.h").write_text(f"{includes}const tk_program *programs[] = {{{programs}}};")
        sources = [*folder.glob("*/model.c"), *folder.glob("*/code/*.o"), *folder.glob("tied/runtime/*.c")]
        gcc(folder / "driver", "-I", folder, Path(__file__).parent / "c/driver.c", *sources)

    def run(self, name, calls, callers=0, weights=None, emulator=()):
        """For each call its status, its outputs or error, and its inputs afterwards."""
        weights = weights or self.folder / name / "model.kiln"
        command = [*emulator, self.folder / "driver", str(self.names.index(name)), weights, str(callers)]
        given = b"".join(
            each if isinstance(each, bytes) else packed(each) for inputs in calls for each in inputs
        )
        stream = io.BytesIO(subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout)
        if (opened := read_status(stream))[0] != OK:
            return opened
        count, results = int(stream.readline()), []
        for inputs in calls:
            status, error = read_status(stream)
            outputs = error or [unpacked(stream) for _ in range(count)]
            results.append((status, outputs, [unpacked(stream, isinstance(each, bytes)) for each in inputs]))
        return results


def gcc(output, *arguments):
    libraries = "-lm", "-pthread", "-Wl,-z,text,--fatal-warnings"
    subprocess.run(["gcc", "-D_GNU_SOURCE", *FLAGS, "-o", output, *arguments, *libraries], check=True)


def read_status(stream):
    status, _, text = stream.readline().decode().rstrip("\n").partition(" ")
    return int(status), text


def header(dtype, shape, size=0):
    return TENSOR.pack(0, dtype, len(shape), *shape, *[0] * (16 - len(shape)), size)


def packed(tensor):
    array = tensor.numpy()
    return header(DTYPES.index(array.dtype.name), array.shape, array.nbytes) + array.tobytes()


def unpacked(stream, is_malformed=False):
    _, dtype, rank, *shape, size = TENSOR.unpack(stream.read(TENSOR.size))
    data = stream.read(size)
    return None if is_malformed else torch.tensor(np.frombuffer(data, DTYPES[dtype]).reshape(shape[:rank]))


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(tmp_path_factory.mktemp("c"))


def check(driver, name, model, calls, **options):
    for inputs, (status, outputs, _) in zip(calls, driver.run(name, calls, **options), strict=True):
        assert status == OK, outputs
        assert_close(outputs, leaves(model(*inputs)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["everything", "plain"])
def test_sizes_branches_state_and_changed_inputs_follow_eager_and_a_failure_changes_nothing(driver, name):
    calls = [call(*each) for each in (([0, 4, 2], 1.0), ([1], -9.0), ([2, 77],), ([3, 3, 0, 1, 2, 4], 0.25))]
    model, results = Everything(), driver.run(name, [leaves(args) for args, _ in calls])
    for (args, kwargs), (status, outputs, inputs) in zip(calls, results, strict=True):
        if 77 in args[0]["ids"]:
            assert status == CHECK_FAILED and "77" in outputs
        else:
            assert_close(outputs, leaves(model(*args, **kwargs)))
        assert_close(inputs, leaves(args))


def test_several_threads_and_a_forked_child_call_one_model(driver):
    calls = [(torch.arange(length)[None] * 71,) for length in (5, 1, 40)]
    check(driver, "tied", Tied(), calls, callers=3)


def test_loops_follow_eager(driver):
    calls = [(torch.randn(rows, 3), torch.tensor(steps)) for rows, steps in ((4, 0), (30, 30), (9, 2))]
    check(driver, "looping", Looping(), calls, callers=2)
    assert driver.run("looping", [(torch.ones(4, 3), torch.tensor(5))])[0][0] == CHECK_FAILED


def test_each_call_takes_the_version_for_its_sizes(driver):
    check(driver, "branching", branching, [(torch.randn(size), torch.randn(2)) for size in (5, 1, 2)])


def test_complex_numbers_pass_through_c_and_the_folder_s_artifact(driver):
    z = torch.randn(3, dtype=torch.complex64)
    check(driver, "complex", squares, [(z,)])
    loaded = torchkiln.load(driver.folder / "complex/model.kiln")
    assert_close(loaded(z.conj()), squares(z.conj()))
    assert_close(torch.from_numpy(loaded(z.numpy())[0]), z * z)


def test_a_wrong_call_is_explained(driver):
    wrong = {
        r"args_0.size\(0\) <= 8, got 'args_0' of shape \[9\]": (torch.ones(9), torch.ones(19)),
        r"args_0.size\(0\) >= 3": (torch.ones(2), torch.ones(5)),
        r"args_1.size\(0\) == ": (torch.ones(4), torch.ones(8)),
        "'args_1' to be float32, got int64": (torch.ones(4), torch.arange(9)),
        "got an unknown dtype": (header(-5, [4]), torch.ones(9)),
        "to have rank 1, got 2": (torch.ones(2, 2), torch.ones(9)),
        "negative, or too large": (header(0, [-4]), torch.ones(9)),
        "too large for any memory": (header(0, [2**62]), torch.ones(9)),
    }
    *refused, last = driver.run("derived", [*wrong.values(), (torch.ones(8), torch.ones(17))])
    for message, (status, error, _) in zip(wrong, refused, strict=True):
        assert status == BAD_INPUT and re.search(message, error), error
    assert_close(last[1], [torch.full((8,), 18.0)])


def test_random_numbers_follow_the_seed(driver):
    first, again = (
        [each[1][0] for each in driver.run("random", [(torch.ones(1000),)] * 2)] for _ in range(2)
    )
    assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(*first) and abs(first[0].mean() - 0.5) < 0.05


def test_damaged_weights_are_never_run(driver, tmp_path):
    content, path = (driver.folder / "tied/model.kiln").read_bytes(), tmp_path / "bad.kiln"
    assert driver.run("tied", [], weights=path)[0] == MISSING_FILE
    for bad in (content[:-4096], content[: 1 << 20] + b"damage" + content[(1 << 20) + 6 :]):
        path.write_bytes(bad)
        assert driver.run("tied", [], weights=path)[0] == BAD_ARTIFACT


def test_rules_mean_in_c_what_they_do_in_python(driver, tmp_path):
    a, b = "size_0_0", "size_0_1"
    rules = [
        f"({a} - 5) // {b} == -1 or ({a} - 5) % ({b} - 2) > 0",
        f"not {a} or {b} % {a} == 0",
        f"1 < max({a}, {b}, 1) <= torch.sym_min(5, {a} ** 2) and {a} != 9223372036854775807",
        f"math.floor(torch.sym_float({a}) * 0.7) >= round({b} / 2) + -abs(1 - {a}) / {b}",
        f"({a} if {a} > {b} else math.ceil(math.sqrt({b}))) == int(2.9) + bool({b}) < inf",
    ]
    spec = ArrayType(name='"x\\??/é', dtype="int8", shape=(None, None))
    fields = {"arguments": {}, "positional": (), "result": Tree(kind="constant"), "mutated": ()}
    tables = (
        rule_table(
            Contract(**fields, inputs=(spec,), rules=(rule,), small_sizes=None), EntrySignature((), (), ())
        )
        for rule in rules
    )
    versions = ", ".join(f"{{.inputs = {{1, &info}}, .rules = {table}}}" for table in tables)
    (tmp_path / "rules.c").write_text(f"""
#include <stdio.h>
#include "runtime.h"
const tk_info info = {{.name = "x", .dtype = TK_INT8, .rank = 2, .shape = {{-1, -1}}}};
const tk_version versions[] = {{{versions}}};
int main(void) {{
    for (int n = 0; n < {len(rules)} * 49; n++)
        printf("%d", !tk_check_inputs(versions + n / 49, &(tk_tensor){{&n, TK_INT8, 2, {{n/7%7, n%7}}}}));
}}""")
    runtime = driver.folder / "tied/runtime"
    gcc(tmp_path / "rules", "-I", runtime, tmp_path / "rules.c", runtime / "sizes.c", runtime / "errors.c")
    expected = (bool(evaluate_rule(rule, [shape])) for rule in rules for shape in np.ndindex(7, 7))
    assert subprocess.check_output(tmp_path / "rules", text=True) == "".join(
        str(int(each)) for each in expected
    )


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(288, 4)).requires_grad_(
        False
    )
    x = torch.randn(2, 3, 8, 8)
    torch.export.save(torch.export.export(model, (x,)), folder / "2 nets.pt2")
    command = [
        "build",
        str(folder / "2 nets.pt2"),
        "--target",
        "avx512,avx2,portable",
        "--c",
        str(folder / "c"),
    ]
    assert main(command) == 0
    subprocess.run(["make", "-s", "-C", folder / "c", "CFLAGS=-O1 -Wall -Wextra -Werror"], check=True)
    x.numpy().tofile(folder / "x")
    return folder, model(x)


@pytest.mark.parametrize("processor", [None, "Nehalem", "Haswell"])
def test_the_example_runs_on_each_processor(example, processor):
    if processor and not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user")
    (folder, expected), emulator = example, ["qemu-x86_64", "-cpu", processor] if processor else []
    subprocess.run([*emulator, "c/example", "x", f"y{processor}"], cwd=folder, check=True)
    assert_close(torch.from_numpy(np.fromfile(folder / f"y{processor}", np.float32)).view(2, 4), expected)


def test_the_example_needs_only_libc_and_explains_a_wrong_call(example):
    folder, _ = example
    libraries = set(
        re.findall(r"(lib\w+)\.so\S* =>", subprocess.check_output(["ldd", folder / "c/example"], text=True))
    )
    assert "libc" in libraries and libraries <= {"libc", "libm", "libpthread"}
    for arguments, message in (
        (["x"], "input: float32 [2, 3, 8, 8]"),
        (["2 nets.pt2", "y"], "expected 1536 bytes"),
    ):
        done = subprocess.run(["c/example", *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 1 and message in done.stderr


def test_a_makefile_of_the_user_s_own_is_kept(example, tmp_path):
    (tmp_path / "Makefile").write_text("mine")
    assert main(["build", str(example[0] / "2 nets.pt2"), "--c", str(tmp_path)]) == 2
    assert (tmp_path / "Makefile").read_text() == "mine"
