"""Tells a model file's format from its content, and names what came when it is none of ours."""

import zipfile
from pathlib import Path, PurePosixPath
from typing import Literal

from torchkiln._errors import Code, TorchKilnError

EXPORT_HINT = (
    'Save the model with torch.export.save(torch.export.export(model.eval(), example_inputs), "model.pt2").'
)
# The graph, in an export archive of PyTorch 2.7 or earlier.
FLAT_DESCRIPTION = "serialized_exported_program.json"

_LEGACY_TORCH_SAVE = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_FOREIGN = {
    b"\x93NUMPY": "a NumPy array (inputs go in a file of their own)",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x1f\x8b": "a gzip file (unpack it first)",
    b"version https://git-lfs": "a Git LFS pointer (run git lfs pull to get the file)",
    b"ML\xefR": "MLIR bytecode",
    b"\x7fELF": "native code",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"%PDF": "a PDF document",
}


def bad_model(came: str, hint: str = EXPORT_HINT) -> TorchKilnError:
    return TorchKilnError(
        f"Expected a torch.export archive, a TorchScript file or a saved FX GraphModule, got {came}.",
        code=Code.BAD_MODEL,
        hint=hint,
    )


def kind_of(path: Path) -> Literal["export", "torchscript", "pickle"]:
    try:
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as error:
        raise bad_model(
            f"the path '{path}', which cannot be read ({error.strerror})", "Check the path."
        ) from error
    if not head:
        raise bad_model("an empty file")
    if head.startswith(b"PK"):
        return _kind_of_zip(path)
    if _LEGACY_TORCH_SAVE in head[:32]:
        return "pickle"
    raise bad_model(_foreign(head))


def _kind_of_zip(path: Path) -> Literal["export", "torchscript", "pickle"]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        came = f"a truncated or damaged archive of {path.stat().st_size} bytes"
        raise bad_model(came, "The save, copy or upload may have been cut short. Do it again.") from error
    inner = {"/".join(PurePosixPath(name).parts[1:]) for name in names}
    if "archive_format" in inner or FLAT_DESCRIPTION in names:
        return "export"
    if "constants.pkl" in inner:
        return "torchscript"
    if "data.pkl" in inner:
        return "pickle"
    if names and all(name.endswith(".npy") for name in names):
        raise bad_model("NumPy arrays (inputs go in a file of their own)")
    raise bad_model(f"a zip file that holds {', '.join(names[:3]) or 'nothing'}{', ...' * (len(names) > 3)}")


def _foreign(head: bytes) -> str:
    for magic, name in _FOREIGN.items():
        if head.startswith(magic):
            return name
    if head[8:10] == b'{"' and head[5:8] == bytes(3):
        return "a safetensors file, which has weights and no code"
    if head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05":
        return "a plain pickle, not written by torch.save"
    if head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x3a"):
        return "an ONNX model"
    if all(byte >= 32 or byte in b"\t\r\n" for byte in head):
        return f"text that begins {head[:40].decode(errors='replace')!r}"
    return f"unknown data that begins with the bytes {head[:8].hex(' ')}"
