"""Lets several instances keep one copy of the weights that they have packed alike."""

import ctypes
import weakref
import zlib
from collections.abc import Sequence

import numpy as np

from torchkiln.backend.runtime import arena
from torchkiln.backend.runtime.cpu import PAGE
from torchkiln.backend.runtime.instance import Array
from torchkiln.backend.runtime.locks import fork_safe_lock

_SAMPLES = 1024

# By a checksum of a sample. Each is dropped with its last user.
_pieces: weakref.WeakValueDictionary[tuple[int, int], Array] = weakref.WeakValueDictionary()
_lock = fork_safe_lock()


def shared_pieces(block: Array, cuts: Sequence[int]) -> list[Array]:
    """The block's pieces. One that this process holds already, bit for bit, takes the place of its equal.

    They must not be written to, and they hold on to the block only if none was replaced.
    """
    own = np.split(block, cuts)
    keys = [(piece.size, zlib.crc32(piece[:: piece.size // _SAMPLES | 1].tobytes())) for piece in own]
    with _lock:
        known = [_pieces.get(key) for key in keys]
        found = [
            old if old is not None and _equal(old, new) else None for old, new in zip(known, own, strict=True)
        ]
        fresh = [piece for piece, old in zip(own, found, strict=True) if old is None]
        rest = iter(fresh if len(fresh) == len(own) else _copied(fresh))
        pieces = [next(rest) if old is None else old for old in found]
        _pieces.update(zip(keys, pieces, strict=True))
    return pieces


def _equal(first: Array, second: Array) -> bool:
    addresses = (ctypes.c_void_p(each.ctypes.data) for each in (first, second))
    return not ctypes.CDLL(None).memcmp(*addresses, ctypes.c_size_t(first.size))


def _copied(pieces: Sequence[Array]) -> list[Array]:
    """In a new block, in order, each at the start of a page."""
    starts = np.cumsum([0, *(-(-piece.size // PAGE) * PAGE for piece in pieces)]).tolist()
    block = arena.allocate(starts[-1])
    copies = [block[start : start + piece.size] for start, piece in zip(starts, pieces, strict=False)]
    for copy, piece in zip(copies, pieces, strict=True):
        copy[:] = piece
    return copies
