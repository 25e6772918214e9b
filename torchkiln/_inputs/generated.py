"""Generate inputs: from `input_specs`, and as variations of a call for trials."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from torchkiln._dtypes import dtype_name
from torchkiln._inputs.entries import (
    DTYPES,
    InputEntry,
    SuppliedInputs,
    check_shape,
    integer_range,
    invalid_inputs,
    round_floats,
)
from torchkiln._inputs.matching import arguments_for
from torchkiln._schemas.options import InputSpec, Limits, RunOptions
from torchkiln._torch import pytree
from torchkiln.frontend.loading.model import Model
from torchkiln.frontend.program.structure import Call

SCALES = (0.01, 100.0)

_Transform = Callable[[torch.Tensor], torch.Tensor]


def from_specs(model: Model, specs: Sequence[InputSpec], seed: int, limits: Limits) -> SuppliedInputs:
    random = np.random.default_rng(seed)
    expected = [argument.dtype for argument in arguments_for(model, len(specs))] + [None] * len(specs)
    entries = []
    for index, spec in enumerate(specs):
        what = f"input_specs[{index}]"
        dtype = DTYPES[spec.dtype] if spec.dtype else expected[index] or torch.float32
        check_shape(what, tuple(spec.shape))
        limits.check_tensor(what, math.prod(spec.shape) * dtype.itemsize)
        if dtype.is_complex:
            tensor = torch.complex(*(_random_floats(what, spec, dtype.to_real(), random) for _ in range(2)))
        else:
            tensor = (_random_floats if dtype.is_floating_point else _random_integers)(
                what, spec, dtype, random
            )
        entries.append(InputEntry(None, tensor))
    return SuppliedInputs(tuple(entries))


def _bounds(spec: InputSpec) -> tuple[float, float]:
    """The spec's bounds. They default to 0 and 1, which suit ids and masks, unless the other forbids it."""
    low = spec.low if spec.low is not None else 0 if spec.high is None or spec.high > 0 else spec.high - 1
    return low, spec.high if spec.high is not None else max(1, low + 1)


def _random_floats(
    what: str, spec: InputSpec, dtype: torch.dtype, random: np.random.Generator
) -> torch.Tensor:
    if spec.low is None and spec.high is None:
        return torch.as_tensor(random.standard_normal(spec.shape)).to(dtype)
    low, high = _bounds(spec)
    share = torch.as_tensor(random.random(spec.shape))
    return round_floats((1 - share) * float(low) + share * float(high), dtype, what)


def _random_integers(
    what: str, spec: InputSpec, dtype: torch.dtype, random: np.random.Generator
) -> torch.Tensor:
    least, most = integer_range(dtype)
    low, high = _bounds(spec)
    low, high = math.ceil(low), math.floor(high)
    if spec.low is None:
        low = max(low, least)
    if spec.high is None:
        high = min(high, most)
    if not least <= low <= high <= most:
        raise invalid_inputs(
            f"{what} asks for values from {low} to {high}, but {dtype_name(dtype)} "
            f"holds whole numbers from {least} to {most}."
        )
    return torch.as_tensor(random.integers(low, high, spec.shape, endpoint=True)).to(dtype)


def variations(call: Call, options: RunOptions) -> Iterator[tuple[str, Call]]:
    """The trials' calls. Integers only ever become zero or values that they held, as they may be indices."""
    leaves = pytree.tree_leaves((call.args, dict(call.kwargs)))
    has_floats = any(
        torch.is_tensor(leaf) and (leaf.is_floating_point() or leaf.is_complex()) for leaf in leaves
    )
    for name, change in _changes(options, has_floats):
        args, kwargs = pytree.tree_map_only(
            lambda leaf: isinstance(leaf, torch.Tensor) and leaf.numel() > 0,
            functools.partial(_on_real_parts, change),
            (call.args, dict(call.kwargs)),
        )
        yield name, Call(args, kwargs)


def _on_real_parts(change: _Transform, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_complex():
        return change(tensor)
    return torch.view_as_complex(change(torch.view_as_real(tensor.resolve_conj())).contiguous())


def _changes(options: RunOptions, has_floats: bool) -> Iterator[tuple[str, _Transform]]:
    if "seeds" in options.trials:
        for seed in range(options.seed + 1, options.seed + 1 + options.trial_seeds):
            yield f"seed {seed}", _resampled(torch.Generator().manual_seed(seed))
    if "scaled" in options.trials and has_floats:
        for scale in SCALES:
            yield f"scaled x{scale:g}", _scaled(scale)
    if "zeros" in options.trials:
        yield "zeros", torch.zeros_like
    if "extreme" in options.trials:
        yield "extreme large", _extreme(large=True)
        yield "extreme small", _extreme(large=False)


def _resampled(generator: torch.Generator) -> _Transform:
    """Draw floats with the tensor's mean, deviation and sign, and other tensors from their own values."""

    def change(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or not tensor.isfinite().all():
            return tensor.take(torch.randint(tensor.numel(), tensor.shape, generator=generator))
        deviation, mean = torch.std_mean(tensor.double(), correction=0)
        drawn = mean + (deviation or 1.0) * torch.randn(
            tensor.shape, generator=generator, dtype=torch.float64
        )
        return (drawn.abs() if tensor.min() >= 0 else drawn).to(tensor.dtype)

    return change


def _scaled(scale: float) -> _Transform:
    return lambda tensor: tensor * scale if tensor.is_floating_point() else tensor


def _extreme(large: bool) -> _Transform:
    """Scale floats as far as sums of their squares stay representable. Integers take their extreme."""

    def change(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return (tensor.max() if large else tensor.min()).expand_as(tensor).clone()
        limits = torch.finfo(tensor.dtype)
        target = math.pow(limits.max if large else limits.tiny, 0.4)
        peak = float(tensor.nan_to_num(0, 0, 0).abs().max())
        return (tensor.double() / peak * target).to(tensor.dtype) if peak else tensor + target

    return change
