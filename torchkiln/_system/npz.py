"""Convert safetensors to .npz. Imports no torch."""

import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import safe_open

from torchkiln._errors import Code, TorchKilnError


def safetensors_to_npz(source: Path, target: IO[bytes]) -> None:
    """Copy one tensor at a time, with output_2 before output_10."""
    with safe_open(source, framework="numpy") as tensors:
        names = sorted(tensors.keys(), key=lambda name: (len(name), name))
        for name in names:
            dtype = tensors.get_slice(name).get_dtype()
            if dtype.startswith(("BF", "F8")):
                raise TorchKilnError(
                    f"{name} is of type {dtype}, which NumPy lacks, so it cannot go in an .npz file.",
                    code=Code.UNSUPPORTED_FORMAT,
                    hint="Ask for format=safetensors.",
                )
        with zipfile.ZipFile(target, "w") as archive:
            for name in names:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, tensors.get_tensor(name), allow_pickle=False)
