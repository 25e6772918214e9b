"""Tells a refusal from a bug."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import fx

from torchkiln._errors import TorchKilnError
from torchkiln.frontend.program.bugs import internal_error
from torchkiln.frontend.program.program import origin_of


class Unsupported(Exception):
    """An operation cannot be compiled with these arguments. The text says why, and may be empty."""


class UndefinedSize(Unsupported):
    """A size has a symbol that no input and no earlier step gives a value."""


@contextmanager
def blaming(node: fx.Node) -> Iterator[None]:
    """Reports any exception but a refusal as an internal error that names the node's operation."""
    try:
        yield
    except (Unsupported, TorchKilnError, MemoryError):
        raise
    except Exception as error:
        raise internal_error(origin_of(node), error) from error
