"""The result of a compilation, and its form in the cache."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from torchkiln._errors import TorchKilnError
from torchkiln.backend.runtime.frame_instance import FrameInstance
from torchkiln.backend.runtime.instance import Array, Instance
from torchkiln.backend.runtime.library import Library, load_object
from torchkiln.backend.runtime.manifest import KernelInfo, Manifest
from torchkiln.backend.runtime.memref_instance import MemrefInstance


@dataclass(frozen=True)
class Executable:
    manifest: Manifest
    library: Library
    object_code: bytes
    texts: dict[str, str]
    cached: bool = False
    notes: tuple[str, ...] = ()

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        return self.manifest.kernels

    def ir(self, stage: str) -> str:
        if stage not in self.texts:
            raise TorchKilnError(
                f"There is no IR for the stage {stage!r}: expected one of {', '.join(self.texts)}.",
                code="not_found",
                status=404,
            )
        return self.texts[stage]

    def bind(self, weights: Sequence[Array], threads: int) -> Instance:
        """Take a snapshot of the weights, packed as the kernels want them."""
        if self.manifest.convention == "memref":
            return MemrefInstance(self.manifest, self.library, weights)
        return FrameInstance(self.manifest, self.library, weights, threads)

    def to_bytes(self) -> bytes:
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("manifest.json", TypeAdapter(Manifest).dump_json(self.manifest))
            archive.writestr("model.o", self.object_code)
            for stage, text in self.texts.items():
                archive.writestr(f"ir/{stage}", text)
        return stream.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Executable":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        manifest = TypeAdapter(Manifest).validate_json(files.pop("manifest.json"))
        code = files.pop("model.o")
        texts = {name.removeprefix("ir/"): text.decode() for name, text in files.items()}
        return cls(manifest, load_object(code, manifest.convention), code, texts, cached=True)
