"""Reads a `torch.export` archive on a machine unlike the one that wrote it: no GPU, and none of its classes.

`torch.export.load` refuses both, and most archives of earlier releases, so this puts the same parts together
around a repaired description.
"""

import importlib
import io
import json
import operator
import pickle
import types
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch import pytree
from torchkiln._torch.graphs import EXPORT_LOCK
from torchkiln._torch.serde import PT2ArchiveReader, constants, deserialize, reader_of, schema
from torchkiln.frontend.loading.archive_versions import naming_release, upgraded
from torchkiln.frontend.loading.file_kinds import FLAT_DESCRIPTION, bad_model
from torchkiln.frontend.program import vision
from torchkiln.frontend.program.origins import parse_origin
from torchkiln.frontend.program.structure import RECORD_TYPE, field_names, register_record

_FLAT_PARTS = {
    f"{constants.MODELS_DIR}model.json": FLAT_DESCRIPTION,
    f"{constants.WEIGHTS_DIR}model.pt": "serialized_state_dict.pt",
    f"{constants.CONSTANTS_DIR}model.pt": "serialized_constants.pt",
    f"{constants.SAMPLE_INPUTS_DIR}model.pt": "serialized_example_inputs.pt",
}


def read_archive(path: Path) -> tuple[ExportedProgram, bool]:
    """The program, and whether it was moved from a GPU."""
    with zipfile.ZipFile(path) as archive:
        is_flat = FLAT_DESCRIPTION in archive.namelist()
    with EXPORT_LOCK, path.open("rb") as file:
        reader = _FlatReader(file) if is_flat else _Reader(file)
        graphs = [name for name in reader.get_file_names() if name.startswith(constants.MODELS_DIR)]
        if len(graphs) != 1:
            raise bad_model(f"a package of {len(graphs)} exported programs (an AOTInductor package has none)")
        name, saved = Path(graphs[0]).stem, reader.read_json(graphs[0])
        with naming_release(saved):
            description = reader_of(schema.ExportedProgram)(upgraded(saved))
            _check_operators(description.graph_module.graph)
            examples = _examples(reader.read_bytes(constants.SAMPLE_INPUTS_FILENAME_FORMAT.format(name)))
            return deserialize(description, reader, name, examples), reader.moved


def _check_operators(graph: schema.Graph) -> None:
    """A custom operator's code is not in the archive, so the model cannot even be loaded."""
    if any(node.target.startswith("torch.ops.torchao.") for node in graph.nodes):
        importlib.import_module("torchao.quantization")  # It defines them.
    unknown = [
        node for node in graph.nodes if node.target.startswith("torch.ops.") and not _exists(node.target)
    ]
    if not unknown:
        return
    lines = []
    for node in unknown:
        # Each entry of the module stack is "key,path,class", innermost last.
        _, path, *_ = [*node.metadata.get("nn_module_stack", "").split(";")[-1].split(","), ""]
        name = node.target.removeprefix("torch.ops.")
        lines.append(f"- {parse_origin(name, path, node.metadata.get('stack_trace', ''))}")
    raise TorchKilnError(
        "\n".join(["The model uses custom operators, which cannot be compiled:", *dict.fromkeys(lines)]),
        code=Code.UNSUPPORTED_OPERATION,
        hint="Write them with PyTorch's own operations, or move them out of the model.",
    )


def _exists(target: str) -> bool:
    try:
        operator.attrgetter(target.removeprefix("torch.ops."))(torch.ops)
    except AttributeError:
        return False
    return True


class _Reader(PT2ArchiveReader):
    moved = False

    def read_string(self, name: str) -> str:
        return json.dumps(self.read_json(name)) if name.endswith(".json") else super().read_string(name)

    def read_json(self, name: str) -> Any:
        return json.loads(self.read_bytes(name), object_hook=self._repaired)

    def _repaired(self, entry: dict[str, Any]) -> dict[str, Any]:
        if "index" in entry and entry.get("type") not in (None, "cpu", "meta"):
            self.moved = True
            return {"type": "cpu", "index": None}
        if isinstance(entry.get("target"), str) and "inputs" in entry:
            entry["target"] = vision.renamed_in(entry["target"])
        if "in_spec" in entry and "out_spec" in entry:
            for key in ("in_spec", "out_spec"):
                entry[key] = json.dumps(json.loads(entry[key], object_hook=_with_known_container))
        return entry


class _FlatReader(_Reader):
    """Reads the plain zip file that PyTorch wrote up to 2.7. Its parts are those of 2.8 under other names."""

    def __init__(self, file: BinaryIO) -> None:
        self._archive = zipfile.ZipFile(file)

    def get_file_names(self) -> list[str]:
        return list(_FLAT_PARTS)

    def read_bytes(self, name: str) -> bytes:
        return self._archive.read(_FLAT_PARTS[name])


def _with_known_container(node: dict[str, Any]) -> dict[str, Any]:
    known = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    if node.get("type") == "collections.namedtuple" and node["context"] not in known:
        return node | {"type": "builtins.tuple", "context": "null"}
    if "children_spec" not in node or node["type"] is None or node["type"] in known:
        return node
    try:
        context = json.loads(node["context"])
    except (TypeError, ValueError):
        context = node["context"]
    register_record()
    return node | {
        "type": RECORD_TYPE,
        "context": json.dumps(field_names(context, len(node["children_spec"]))),
    }


class _TolerantUnpickler(pickle.Unpickler):
    """An object whose class is missing keeps its attributes, among which are its tensors."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return type(name, (), {})


def _examples(saved: bytes) -> Any:
    pickles = types.SimpleNamespace(__name__="pickle", Unpickler=_TolerantUnpickler, load=pickle.load)
    try:
        return torch.load(io.BytesIO(saved), map_location="cpu", pickle_module=pickles, weights_only=False)
    except Exception:  # None were saved, or they cannot be rebuilt. The model works without them.
        return None
