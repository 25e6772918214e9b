"""The result of a compilation, and its form in the cache."""

import io
import json
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.frame import LAYOUT_VERSION, entry_points
from torchkiln.backend.runtime.frame_instance import FrameInstance
from torchkiln.backend.runtime.instance import Array, Instance, contiguous
from torchkiln.backend.runtime.library import Library, load_object, require_level
from torchkiln.backend.runtime.manifest import KernelInfo, Manifest
from torchkiln.backend.runtime.memref_instance import MemrefInstance
from torchkiln.backend.runtime.staged_instance import StagedInstance


def _instance_of_layout_1(manifest: Manifest, library: Library, threads: int) -> Instance:
    if manifest.convention == "memref":
        return MemrefInstance(manifest, library)
    kind = StagedInstance if manifest.convention == "staged" else FrameInstance
    return kind(manifest, library, threads)


# How to call the code of each layout version. Code of any other version is refused.
_LAYOUTS: dict[int, Callable[[Manifest, Library, int], Instance]] = {1: _instance_of_layout_1}


@dataclass(frozen=True)
class Executable:
    """Loaded native code, without weights. `notes` tell the user of anything that makes it slow."""

    manifest: Manifest
    library: Library
    object_code: bytes
    texts: dict[str, str]
    cached: bool = False
    notes: tuple[str, ...] = ()
    layout: int = field(default=LAYOUT_VERSION, kw_only=True)

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        return self.manifest.kernels

    def ir(self, stage: str) -> str:
        if stage not in self.texts:
            raise TorchKilnError(
                f"There is no IR for the stage {stage!r}: expected one of {', '.join(self.texts)}.",
                code=Code.NOT_FOUND,
            )
        return self.texts[stage]

    def bind(self, weights: Sequence[Array], threads: int) -> Instance:
        """Take a snapshot of the weights, packed as the kernels want them."""
        instance = self._new_instance(threads)
        instance.pack(contiguous(self.manifest.signature.weights, weights, "weight"))
        return instance

    def restore(self, packed: Sequence[Array], threads: int) -> Instance:
        """An instance like the one whose `packed()` gave these."""
        instance = self._new_instance(threads)
        blocks = instance.packed()
        if [block.nbytes for block in blocks] != [block.nbytes for block in packed]:
            raise TorchKilnError(
                "These packed weights belong to other code.", code=Code.BAD_INPUT, stage="load"
            )
        for block, stored in zip(blocks, packed, strict=True):
            block[:] = stored
        return instance

    def _new_instance(self, threads: int) -> Instance:
        return _LAYOUTS[self.layout](self.manifest, self.library, threads)

    def to_bytes(self) -> bytes:
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("layout", str(self.layout))
            archive.writestr("manifest.json", TypeAdapter(Manifest).dump_json(self.manifest))
            archive.writestr("model.o", self.object_code)
            if self.notes:
                archive.writestr("notes.json", json.dumps(self.notes))
            for stage, text in self.texts.items():
                archive.writestr(f"ir/{stage}", text)
        return stream.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Executable":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        if (layout := int(files.pop("layout"))) not in _LAYOUTS:
            is_newer = layout > max(_LAYOUTS)
            raise TorchKilnError(
                f"This code has layout {layout}, and this version of TorchKiln runs only layout "
                f"{' or '.join(map(str, _LAYOUTS))}.",
                code=Code.NEWER_VERSION if is_newer else Code.BAD_ARTIFACT,
                hint=f"{'Upgrade TorchKiln, or compile' if is_newer else 'Compile'} the model again.",
            )
        manifest = TypeAdapter(Manifest).validate_json(files.pop("manifest.json"))
        require_level(manifest.level)
        code, notes = files.pop("model.o"), tuple(json.loads(files.pop("notes.json", b"[]")))
        texts = {name.removeprefix("ir/"): text.decode() for name, text in files.items()}
        library = load_object(code, entry_points(manifest))
        return cls(manifest, library, code, texts, cached=True, notes=notes, layout=layout)
