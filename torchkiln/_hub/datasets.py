"""A text file or a folder of images as a dataset, through the model's own tokenizer or processor."""

import json
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageOps

from torchkiln._hub.calls import HubModel
from torchkiln._inputs.datasets import Sample, from_path, naming, sample_name
from torchkiln._inputs.entries import invalid_inputs
from torchkiln._inputs.files import head_of, is_binary
from torchkiln._schemas.options import Limits
from torchkiln._system.files import files_under
from torchkiln.frontend.loading.model import Model

_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}


def read_dataset(hub: HubModel, model: Model, path: Path) -> Iterator[Sample]:
    """Anything but text and images is read as it is for a model file."""
    if path.is_dir():
        if images := [file for file in files_under(path) if file.suffix.lower() in _IMAGE_SUFFIXES]:
            _require(hub, "pixel_values", hub.pretrained.image_processor, "images", "image processor")
            return _from_images(hub, path, images)
    elif not is_binary(head_of(path)) and not _is_json(path):
        _require(hub, "input_ids", hub.pretrained.tokenizer, "text", "tokenizer")
        return _from_lines(hub, path)
    return from_path(model, path, Limits())


def _require(hub: HubModel, name: str, preprocessor: object, kind: str, tool: str) -> None:
    if name not in hub.example or preprocessor is None:
        lack = f"takes no {kind}" if name not in hub.example else f"has no {tool} that loads"
        raise invalid_inputs(
            f"The dataset is {kind}, but the model {lack}.", "Give a zip or a folder of inputs files."
        )


def _is_json(path: Path) -> bool:
    """A line of text may start with a bracket too."""
    if not next(_lines(path), (0, ""))[1].startswith(("[", "{")):
        return False
    try:
        json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return path.suffix == ".json"
    return True


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    try:
        with path.open(encoding=json.detect_encoding(head_of(path))) as file:
            yield from ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())
    except UnicodeError as error:
        raise invalid_inputs(
            f"The dataset's text must be UTF-8, or UTF-16 with a byte-order mark: {error}."
        ) from None


def _from_lines(hub: HubModel, path: Path) -> Iterator[Sample]:
    total = sum(1 for _ in _lines(path))
    for index, (number, line) in enumerate(_lines(path)):
        yield Sample(index, hub.call(hub.from_text(line)), total, f"line {number}")


def _from_images(hub: HubModel, folder: Path, files: list[Path]) -> Iterator[Sample]:
    for index, file in enumerate(files):
        source = str(file.relative_to(folder))
        with naming(sample_name(index, source)):
            try:
                with Image.open(file) as image:
                    inputs = hub.from_image(ImageOps.exif_transpose(image))
            except (OSError, ValueError, Image.DecompressionBombError) as error:
                raise invalid_inputs(f"It cannot be read as an image: {error}") from None
        yield Sample(index, hub.call(hub.example | inputs), len(files), source)
