"""Builds torchkiln-runtime: the part of this tree that loads artifacts and calls servers, without PyTorch."""

import re
import tempfile
import tomllib
from pathlib import Path

from setuptools import find_packages, setup

PROJECT = tomllib.loads(Path("../pyproject.toml").read_text())["project"]
NEEDED = {"httpx", "llvmlite", "numpy", "platformdirs", "pydantic", "rich"}
PARTS = ("backend", "backend.runtime", "frontend", "frontend.calling")

# Outside the tree, so that no file of an earlier build gets into the wheel.
with tempfile.TemporaryDirectory() as scratch:
    setup(
        name="torchkiln-runtime",
        version=PROJECT["version"],
        description="Run TorchKiln's artifacts, and call its service, without PyTorch.",
        python_requires=PROJECT["requires-python"],
        install_requires=[each for each in PROJECT["dependencies"] if re.split(r"[^\w-]", each)[0] in NEEDED],
        entry_points={"console_scripts": [f"{name} = {code}" for name, code in PROJECT["scripts"].items()]},
        package_dir={
            "torchkiln": "../torchkiln",
            "torchkiln.backend": "../backend",
            "torchkiln.frontend": "../frontend",
        },
        packages=["torchkiln", *(f"torchkiln.{name}" for name in (*find_packages("../torchkiln"), *PARTS))],
        package_data={"torchkiln": ["py.typed"]},
        options={"build": {"build_base": scratch}},
    )
