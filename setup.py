"""Installs the top-level frontend/, backend/ and service/ folders as subpackages of torchkiln."""

from setuptools import find_packages, setup

ROOTS = {"torchkiln": "torchkiln"} | {
    f"torchkiln.{name}": name for name in ("frontend", "backend", "service")
}

setup(
    package_dir=ROOTS,
    packages=[
        package
        for name, folder in ROOTS.items()
        for package in (name, *(f"{name}.{child}" for child in find_packages(folder)))
    ],
    package_data={
        "torchkiln": ["py.typed"],
        "torchkiln._c_export": ["files/*", "files/runtime/*"],
        "torchkiln._workbench": ["examples/*"],
        "torchkiln.backend.workbench": ["*.json", "**/*.mlir"],
        "torchkiln.service": ["**/*.css", "**/*.html", "**/*.js", "**/*.json", "**/*.mako", "**/*.svg"],
    },
)
