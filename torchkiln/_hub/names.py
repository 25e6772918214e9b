"""Tell a Hugging Face folder or id from a model file. Imports no torch."""

import re
from pathlib import Path

_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {
    ".pt2",
    ".pt",
    ".pth",
    ".ts",
    ".jit",
    ".pkl",
    ".bin",
    ".kiln",
    ".onnx",
    ".safetensors",
    ".zip",
}


def is_hub_model(path: Path) -> bool:
    """A missing path counts as an id unless it looks like a mistyped file, which is then not looked up."""
    if path.exists():
        return path.is_dir()
    is_in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    return bool(_ID.fullmatch(str(path))) and path.suffix not in _FILE_SUFFIXES and not is_in_local_folder
