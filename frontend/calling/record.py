"""A stand-in for a class with fields. Imports no torch, since artifacts give these too."""

from collections import OrderedDict
from typing import Any


class Record(OrderedDict[Any, Any]):
    """Stands in for a class that an archive names and this process lacks, such as a `ModelOutput`.

    Its fields are read by key, by attribute or by position.
    """

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(name)

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)
