"""What is installed: `torchkiln`, or `torchkiln-runtime`, which only runs artifacts."""

from importlib import metadata

from torchkiln._errors import Code, TorchKilnError


def release_name() -> str:
    """The distribution's name and version."""
    try:
        return f"torchkiln {metadata.version('torchkiln')}"
    except metadata.PackageNotFoundError:
        return f"torchkiln-runtime {metadata.version('torchkiln-runtime')}"


def not_installed(user: str, error: ModuleNotFoundError) -> TorchKilnError:
    return TorchKilnError(
        f"{user} needs {error.name}, which is not installed.",
        code=Code.MISSING_EXTRA,
        hint="The runtime package only loads artifacts and calls servers. To compile or serve, install the "
        "whole of torchkiln, with its dependencies, in its place.",
    )
