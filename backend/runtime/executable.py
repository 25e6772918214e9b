"""The result of a compilation, and its form in the cache."""

import functools
import io
import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pydantic import TypeAdapter

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.frame import LAYOUT_VERSION, entry_points
from torchkiln.backend.runtime.frame_instance import FrameInstance
from torchkiln.backend.runtime.instance import Array, Instance, contiguous
from torchkiln.backend.runtime.library import Library, load_object, require_features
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
class ObjectCode:
    """Native code that is not loaded, and may be for another processor."""

    manifest: Manifest
    content: bytes
    layout: int = LAYOUT_VERSION

    def load(self) -> "Executable":
        require_features(self.manifest.level, self.manifest.extensions)
        library = load_object(self.content, entry_points(self.manifest))
        return Executable(self.manifest, library, self.content, {}, cached=True, layout=self.layout)

    def to_bytes(self, others: Mapping[str, str | bytes] | None = None) -> bytes:
        """A zip, which may hold `others` too. Equal code gives equal bytes."""
        manifest = _manifests().dump_json(self.manifest)
        files: dict[str, str | bytes] = {
            "layout": str(self.layout),
            "manifest.json": manifest,
            "model.o": self.content,
        }
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            for name, content in {**files, **(others or {})}.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
        return stream.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "ObjectCode":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            _check_layout(layout := int(archive.read("layout")))
            manifest = _manifests().validate_json(archive.read("manifest.json"))
            return cls(manifest, archive.read("model.o"), layout)


@dataclass(frozen=True)
class Executable:
    """Loaded native code, without weights. `notes` tell the user of anything that makes it slow.

    If this processor lacks the target's instructions, the target's code is `foreign`. What is loaded is then
    a stand-in: the same program in this processor's instructions, which packs weights in the same way.
    `siblings` are the same module, compiled for other targets.
    """

    manifest: Manifest
    library: Library
    object_code: bytes
    texts: dict[str, str]
    cached: bool = False
    notes: tuple[str, ...] = ()
    layout: int = field(default=LAYOUT_VERSION, kw_only=True)
    foreign: ObjectCode | None = field(default=None, kw_only=True)
    siblings: tuple["Executable", ...] = field(default=(), kw_only=True)

    @property
    def target_code(self) -> ObjectCode:
        return self.foreign or ObjectCode(self.manifest, self.object_code, self.layout)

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
        instance.siblings = [sibling.bind(weights, threads) for sibling in self.siblings]
        return instance

    def restore(self, packed: Sequence[Array], threads: int) -> Instance:
        """An instance like the one whose `packed()` gave these. They are not copied."""
        instance = self._new_instance(threads)
        if [block.nbytes for block in instance.packed()] != [block.nbytes for block in packed]:
            raise TorchKilnError(
                "These packed weights belong to other code.", code=Code.BAD_INPUT, stage="load"
            )
        instance.adopt(packed)
        return instance

    def _new_instance(self, threads: int) -> Instance:
        return _LAYOUTS[self.layout](self.manifest, self.library, threads)

    def to_bytes(self) -> bytes:
        """Everything but the siblings, which the cache holds apart."""
        others: dict[str, str | bytes] = {f"ir/{stage}": text for stage, text in self.texts.items()}
        others["notes.json"] = json.dumps(self.notes)
        if self.foreign:
            others["foreign.zip"] = self.foreign.to_bytes()
        return ObjectCode(self.manifest, self.object_code, self.layout).to_bytes(others)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Executable":
        executable = ObjectCode.from_bytes(content).load()
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = archive.namelist()
            return replace(
                executable,
                texts={n.removeprefix("ir/"): archive.read(n).decode() for n in names if n.startswith("ir/")},
                notes=tuple(json.loads(archive.read("notes.json"))) if "notes.json" in names else (),
                foreign=ObjectCode.from_bytes(archive.read("foreign.zip"))
                if "foreign.zip" in names
                else None,
            )


@functools.cache
def _manifests() -> TypeAdapter[Manifest]:
    return TypeAdapter(Manifest)


def _check_layout(layout: int) -> None:
    if layout not in _LAYOUTS:
        is_newer = layout > max(_LAYOUTS)
        raise TorchKilnError(
            f"This code has layout {layout}, and this version of TorchKiln runs only layout "
            f"{' or '.join(map(str, _LAYOUTS))}.",
            code=Code.NEWER_VERSION if is_newer else Code.BAD_ARTIFACT,
            hint=f"{'Upgrade TorchKiln, or compile' if is_newer else 'Compile'} the model again.",
        )
