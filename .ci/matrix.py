"""Runs the tests with each supported pair of Python and PyTorch that installs on this machine.

Each pair gets a fresh environment, which is deleted before the next. Other arguments go to pytest.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHONS = ("3.11", "3.12", "3.13")
TORCHES = ("2.13.0", "2.14.1")


class Unavailable(Exception):
    """The machine cannot get this Python or PyTorch."""


def failure(*command, **environment):
    """Runs the command. If it fails, returns the last line of its errors."""
    try:
        done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    except FileNotFoundError:
        return f"{command[0]} is not on PATH"
    return (done.stderr.strip() or "no message").splitlines()[-1] if done.returncode else None


def install(folder, *arguments):
    return failure(folder / "bin/pip", "install", "--no-compile", *arguments)


def installed_torch(folder):
    code = "from importlib.metadata import version; print(version('torch'))"
    return subprocess.check_output([folder / "bin/python", "-c", code], text=True).strip()


def make_environment(folder, python, torch, options):
    # pyenv's shims run only the version that is selected.
    if failure(f"python{python}", "-m", "venv", folder, PYENV_VERSION=python):
        raise Unavailable(f"no python{python} on PATH can make a virtual environment")
    install(folder, "--upgrade", "pip")  # Debian 12's own cannot read PyTorch's index.
    sources = [[f"torch=={torch}+cpu"], [f"torch=={torch}+cpu", "--index-url", options.index, "--retries=1"]]
    if not options.cpu_only:
        sources.append([f"torch=={torch}"])
    for source in sources:
        if not install(folder, *source):
            return
    raise Unavailable(f"pip finds no build of PyTorch {torch} for Python {python}")


def outcome(folder, python, torch, options, pytest_arguments):
    try:
        make_environment(folder, python, torch, options)
    except Unavailable as reason:
        return f"skipped: {reason}"
    build = installed_torch(folder)
    if reason := install(folder, "--editable", ".[test]"):
        return f"FAILED to install: {reason}"
    if installed_torch(folder) != build:
        return f"FAILED: pip replaced PyTorch {build}"
    tests = subprocess.run([folder / "bin/python", "-m", "pytest", *pytest_arguments], cwd=ROOT)
    return f"{'FAILED' if tests.returncode else 'passed'} with {build}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--python", action="append", choices=PYTHONS, help="only this Python")
    parser.add_argument("--torch", action="append", choices=TORCHES, help="only this PyTorch")
    parser.add_argument("--index", required=True, help="where PyTorch's CPU builds are, if pip lacks them")
    parser.add_argument("--cpu-only", action="store_true", help="skip a pair that has only the CUDA build")
    options, pytest_arguments = parser.parse_known_args()
    outcomes = {}
    for python, torch in itertools.product(options.python or PYTHONS, options.torch or TORCHES):
        pair = f"Python {python}, PyTorch {torch}"
        print(f"{pair} ...", flush=True)
        with tempfile.TemporaryDirectory(prefix="torchkiln-matrix-") as folder:
            outcomes[pair] = outcome(Path(folder), python, torch, options, pytest_arguments)
    for pair, result in outcomes.items():
        print(f"{pair}: {result}")
    tested = [result for result in outcomes.values() if not result.startswith("skipped")]
    sys.exit(not tested or any(result.startswith("FAILED") for result in tested))


if __name__ == "__main__":
    main()
