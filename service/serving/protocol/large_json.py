"""Reads the `data` arrays of a large JSON request piece by piece.

Parsed whole, JSON takes over twenty times its size as Python objects, and holds the GIL for seconds. So
each array is cut out of the text, the small rest is parsed and checked, and only then are the numbers read.
"""

import itertools
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic_core import from_json

from torchkiln.service.serving.protocol.numbers import LazyValues, badly_nested, check_count
from torchkiln.service.serving.tensors import Shape

PIECE_BYTES = 2**16
MAX_REST_BYTES = 2**21

_DATA = re.compile(rb'"data"\s*:\s*(?=\[)')
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))


@dataclass(frozen=True)
class ArrayText(LazyValues):
    """An array, from its opening bracket at `start` to just after its closing one."""

    text: bytes
    start: int
    end: int

    def chunks(self, shape: Shape) -> Iterator[list[Any]]:
        rank = self._checked_rank(shape)
        depth = 0
        for piece in self._pieces():
            after = depth + piece.count(b"[") - piece.count(b"]")
            try:
                values = from_json(b"[" * depth + piece + b"]" * after)
            except ValueError as error:
                raise ValueError(
                    f"has data that is not JSON: {str(error).partition(' at line')[0]}"
                ) from None
            for _ in range(rank - 1):
                if not all(type(part) is list for part in values):
                    raise badly_nested(shape)
                values = list(itertools.chain.from_iterable(values))
            yield values
            depth = after

    def _checked_rank(self, shape: Shape) -> int:
        """How deeply the array nests. Its brackets and commas alone show whether it fits `shape`."""
        flat = self.text.find(b"[", self.start + 1, self.end) < 0
        if flat and (commas := sum(1 + piece.count(b",") for piece in self._pieces()) - 1):
            check_count(commas + 1, shape)
        if flat:
            return 1
        punctuation = b",".join(piece.translate(None, _NOT_PUNCTUATION) for piece in self._pieces())
        if punctuation != _punctuation_of(shape, len(punctuation)):
            raise badly_nested(shape)
        return len(shape)

    def _pieces(self) -> Iterator[bytes]:
        """The text, cut at commas, which are left out."""
        start = self.start
        while (comma := self.text.find(b",", start + PIECE_BYTES, self.end)) >= 0:
            yield self.text[start:comma]
            start = comma + 1
        yield self.text[start : self.end]


def cut_arrays(text: bytes) -> tuple[bytes, dict[str, ArrayText]]:
    """The text with a string in place of each `data` array, and the arrays by those strings."""
    rest, arrays, at, nonce = bytearray(), dict[str, ArrayText](), 0, secrets.token_hex(8)
    while found := _DATA.search(text, at, at + MAX_REST_BYTES - len(rest)):
        if (end := _end_of_array(text, found.end())) is None:
            raise ValueError("The request's body cannot be used: Invalid JSON: a `data` list is never closed")
        arrays[key := f"{nonce}{len(arrays)}"] = ArrayText(text, found.end(), end)
        rest += b'%s"%s"' % (text[at : found.end()], key.encode())
        at = end
    if len(rest) + len(text) - at > MAX_REST_BYTES:
        raise ValueError(f"The request has over {MAX_REST_BYTES >> 20} MB of JSON besides its inputs' `data`")
    return bytes(rest) + text[at:], arrays


def _end_of_array(text: bytes, at: int) -> int | None:
    depth, size = 0, 256  # the window grows, so that a short array costs little
    while at < len(text):
        window = np.frombuffer(text[at : at + size], np.uint8)
        brackets = np.flatnonzero((window == ord("[")) | (window == ord("]")))
        depths = depth + np.cumsum(np.where(window[brackets] == ord("["), 1, -1))
        if (closed := np.flatnonzero(depths == 0)).size:
            return at + int(brackets[closed[0]]) + 1
        depth = int(depths[-1]) if depths.size else depth
        at, size = at + size, min(4 * size, 4 * PIECE_BYTES)
    return None


def _punctuation_of(shape: Shape, most: int) -> bytes | None:
    """The brackets and commas of an array of this shape, or None if there are more than `most`."""
    if 0 in shape:
        shape = shape[: shape.index(0) + 1]
    text = b""
    for size in reversed(shape):
        if (len(text) + 1) * size > most:
            return None
        text = b"[%s%s]" % ((text + b",") * (size - 1), text)
    return text
