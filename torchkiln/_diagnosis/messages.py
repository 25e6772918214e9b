"""The summary and notes of a diagnosis."""

from collections.abc import Sequence

from torchkiln._diagnosis.report import Divergence, NodeReport, Place
from torchkiln._schemas.report import Parity

_CAUSES = {
    "import": "It is wrong on the reference pipeline too, so the import is at fault.",
    "optimisation": "It is right on the reference pipeline, so optimisation is at fault",
    "rounding": "No operation is wrong: it is rounding, which the model amplifies or the tolerance forbids.",
    "capture": "The captured graph differs from the model even when PyTorch runs it, so capture is at fault.",
}
_SIDES = {
    "compiled": "The compiled value is nearer to float64 than eager's.",
    "eager": "Eager's value is nearer to float64.",
    "equal": "Both sides are as near to float64.",
    None: "",
}


def summary(parity: Parity, first: Divergence | None, nodes: int) -> str:
    if first is None:
        if parity.verdict == "pass":
            return f"Nothing diverges: the outputs match eager's. {nodes:,} operations were compared."
        return f"No operation diverges. {parity.reason}"
    cause = _CAUSES[first.blame]
    if first.blame == "optimisation":
        cause += f": it goes away without the step '{first.step}'." if first.step else ", in no one step."
    count = f"{first.error.mismatched:,} element{'s' * (first.error.mismatched != 1)}"
    size = f", by up to {first.error.max_abs_error:.3g}" if first.error.max_abs_error else ""
    finding = f"The first to diverge is {_named(first)}: {count}{size}."
    return f"{finding} {cause} {_SIDES[first.nearer_float64]}".strip()


def notes(
    first: Divergence | None, nodes: Sequence[NodeReport], only_when_fused: bool, input_name: str
) -> list[str]:
    found = []
    if input_name != "given":
        found.append(f"The given input passes, so '{input_name}', which fails, was diagnosed.")
    if only_when_fused:
        found.append(
            "Exposing every node hid the fault, so values were compared at the real kernel boundaries."
        )
    if first and not first.subgraph and first.blame != "capture":
        found.append(
            "The divergence does not show in a subgraph compiled alone. Keep the whole model to repeat it."
        )
    others = [
        node
        for node in nodes
        if node.local and node.local.diverges and not (first and node.node == first.node)
    ]
    if others:
        effect = "too" if first else "though the outputs do not show it"
        found.append(
            f"{len(others):,} operation(s) exceed the tolerance alone {effect}, from {_named(others[0])} on."
        )
    return found


def _named(place: Place) -> str:
    module = f" in {place.module}" if place.module else ""
    return f"{place.op}{module} ({place.file}:{place.line})" if place.file else f"{place.op}{module}"
