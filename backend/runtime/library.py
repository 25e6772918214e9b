"""Native code, loaded into this process."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.cpu import missing_features
from torchkiln.backend.runtime.locks import fork_safe_lock

# llvmlite has a lock of its own, which a fork must not find held.
_linking = fork_safe_lock()


@dataclass(frozen=True)
class Library:
    """Addresses of entry points, valid for as long as `owner` lives.

    Each is the ExecutionEngine's packed wrapper, which takes a table of its arguments' addresses.
    """

    addresses: dict[str, int]
    owner: object

    def function(self, name: str) -> Callable[[int], None]:
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.addresses[name])


def require_features(level: str, extensions: tuple[str, ...]) -> None:
    if missing := missing_features(level, extensions):
        raise TorchKilnError(
            f"This code was built for {level}, and this processor lacks {', '.join(missing)}.",
            code=Code.UNSUPPORTED_CPU,
            hint="Compile it again with a `target` that this processor runs, or with several.",
        )


@functools.cache
def load_support_libraries() -> None:
    """Load libm, and libgcc for processors that cannot convert half precision."""
    for name in ("libm.so.6", "libgcc_s.so.1"):
        ctypes.CDLL(name, mode=ctypes.RTLD_GLOBAL)


def load_object(code: bytes, entry_points: Sequence[str]) -> Library:
    """Link an object file that the ExecutionEngine left earlier."""
    from llvmlite import binding

    load_support_libraries()
    with _linking:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        linker = binding.create_lljit_compiler()
        builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in entry_points:
            builder.export_symbol(f"_mlir_{name}")
        linked = builder.link(linker, "model")
        return Library({name: linked[f"_mlir_{name}"] for name in entry_points}, (linked, linker))
