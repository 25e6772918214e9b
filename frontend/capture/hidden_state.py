"""Refuses a model whose result depends on Python state that `forward` changes, which no graph can carry.

Such changes are often harmless: a table built on first use, a counter or an activation kept for inspection.
To tell, three calls in a row are traced, and each must compute the same from its own inputs alone.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.modules import buffers_of
from torchkiln.frontend.capture.assembling import traced
from torchkiln.frontend.capture.example import ExampleCall
from torchkiln.frontend.program import structure
from torchkiln.frontend.program.equivalence import ValueNumbering
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.tracing.export import Trace, Traceable
from torchkiln.frontend.tracing.python_state import PythonState


def hidden_state_notes(
    traceable: Traceable, example: ExampleCall, program: Program, trace: Trace
) -> tuple[str, ...]:
    if not trace.changed_state:
        return ()
    names = ", ".join(map(repr, trace.changed_state[:3])) + ", ..." * (len(trace.changed_state) > 3)
    repeated = dataclasses.replace(traceable, call=_repeating(traceable, program))
    try:
        is_stateless = _calls_are_alike(traced(repeated, example)[0])
    except Exception:  # The first call alone could be traced, so a later one takes another path.
        is_stateless = False
    if not is_stateless:
        raise TorchKilnError(
            f"The model keeps state that compiled code cannot carry: forward changes {names}, "
            "and later calls depend on it.",
            code=Code.UNSUPPORTED_MODEL,
            hint="Keep state in a buffer (register_buffer) of a fixed shape, or take it as an argument and "
            "return it. Draw random numbers with torch.",
        )
    return (f"forward changes {names}, which its result does not depend on. Compiled code does not.",)


class _WriteOnly:
    """Stands for a value that may be replaced, counted up or added to, but never read."""

    def _changed(self, *_: Any) -> "_WriteOnly":
        return self

    def _read(self, *_: Any) -> NoReturn:
        raise TypeError("the state is read")

    __add__ = __radd__ = __sub__ = __setitem__ = append = extend = add = update = _changed
    __bool__ = __eq__ = __ne__ = __hash__ = __format__ = _read


def _repeating(traceable: Traceable, program: Program) -> Callable[..., Any]:
    """For each call it gives the inputs, and then the results with every tensor that the call may change."""
    module = traceable.module
    assert module is not None
    owners = [weight.name.rpartition(".") for weight in program.state]
    tables = [
        (buffers_of(module.get_submodule(path)), name) for path, _, name in owners if _has(module, path)
    ]

    def calls(weights: Sequence[torch.Tensor], leaves: Sequence[Any]) -> list[Any]:
        buffers = [(table, name, table[name]) for table, name in tables if name in table]

        def call() -> Any:
            inputs = [leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
            given = [leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in inputs]
            for table, name, buffer in buffers:
                table[name] = buffer.clone()
            results = structure.flatten(traceable.call(weights, given))[0]
            results += [*filter(torch.is_tensor, given), *(table[name] for table, name, _ in buffers)]
            for table, name, buffer in buffers:
                table[name] = buffer
            return [*filter(torch.is_tensor, inputs)], [
                r.clone() if torch.is_tensor(r) else r for r in results
            ]

        first = call()
        before = PythonState(module)
        second = call()
        # What changes on every call might be read only after many, so the last call may not read it at all.
        changing = before.changed()
        for slot in changing:
            slot.set(_WriteOnly())
        guarded = PythonState(module)
        third = call()
        if {slot.name for slot in guarded.changed()} - {slot.name for slot in changing}:
            raise TypeError("the state moves on")
        return [first, second, third]

    return calls


def _has(module: torch.nn.Module, path: str) -> bool:
    return any(name == path for name, _ in module.named_modules(remove_duplicate=False))


def _calls_are_alike(program: Program) -> bool:
    numbering, fingerprints = ValueNumbering(), set()
    for call in program.binder.contract.result.children:
        inputs, results = (part.children for part in call.children)
        fingerprints.add(
            numbering.fingerprint(program, [program.results[n.index] for n in inputs], results, {})
        )
    return len(fingerprints) == 1
