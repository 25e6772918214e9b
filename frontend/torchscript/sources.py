"""The module path and source line of a TorchScript node."""

import re
from traceback import FrameSummary
from typing import Any

from torchkiln.frontend.program import origins
from torchkiln.frontend.program.program import Origin

_TRACED_FRAME = re.compile(r"^(?P<file>.+)\((?P<line>\d+)\): \S+$", re.MULTILINE)
_SCRIPTED_PLACE = re.compile(r'File "(?P<file>[^\n]*)", line (?P<line>\d+)')
_SCRIPTED_TEXT = re.compile(r"\n(?P<text>[^\n]*)\n *~+(?: <--- HERE)?\n")
_STEP = re.compile(r"(?:^|\.)([^.()]+)\(([^()]*)\)")
_CONTROL_FLOW = {"prim::If": "A branch (prim::If)", "prim::Loop": "A loop (prim::Loop)"}


class SourceLocator:
    def __init__(self, module: Any) -> None:
        self._root = module
        self._paths: dict[str, str] = {}

    def origin(self, node: Any) -> Origin:
        hierarchy = node.getModuleHierarchy()
        if hierarchy not in self._paths:
            self._paths[hierarchy] = self._path(hierarchy)
        op = _CONTROL_FLOW.get(node.kind(), node.kind())
        # An assignment has no place of its own, but what it assigns has.
        placed = node.inputsAt(1).node() if node.kind() == "prim::SetAttr" else node
        return origins.at_frame(op, self._paths[hierarchy], _frame(placed.sourceRange()))

    def _path(self, hierarchy: str) -> str:
        """The module's dotted path. The hierarchy omits containers such as ModuleList, so it is searched."""
        module, path = self._root, []
        for name, kind in _STEP.findall(hierarchy):
            matches = [
                (found, child)
                for found, child in module.named_modules(remove_duplicate=False)
                if found.rpartition(".")[2] == name and child.original_name == kind
            ]
            if matches:
                found, module = min(matches, key=lambda match: match[0].count("."))
                path.append(found)
        return ".".join(path)


def _frame(source: str) -> FrameSummary | None:
    """The source line. A trace records a stack with no text; a script records one line with its text."""
    frames = [FrameSummary(m["file"], int(m["line"]), "", line="") for m in _TRACED_FRAME.finditer(source)]
    if frames and not source.lstrip().startswith("File"):
        in_model = next(
            (i for i, f in enumerate(frames) if re.search(r"torch.jit._trace\.py", f.filename)), None
        )
        return origins.innermost(frames[:in_model][::-1])
    place, text = _SCRIPTED_PLACE.search(source), _SCRIPTED_TEXT.search(source)
    return (
        FrameSummary(place["file"], int(place["line"]), "", line=text["text"] if text else "")
        if place
        else None
    )
