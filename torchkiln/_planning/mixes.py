"""Predicts a mix's time and error from its layers', and chooses the fastest within an error."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torchkiln._schemas.precision import LayerPrecision

Mix = dict[str, LayerPrecision]  # by layer


@dataclass(frozen=True)
class Cost:
    seconds: float
    error: float


Costs = Mapping[str, Mapping[LayerPrecision, Cost]]


def predicted_seconds(costs: Costs, mix: Mix) -> float:
    return sum(costs[layer][precision].seconds for layer, precision in mix.items())


def predicted_error(costs: Costs, mix: Mix) -> float:
    """Layers round independently, so their errors add as squares."""
    return math.hypot(*(costs[layer][precision].error for layer, precision in mix.items()))


def best_mix(costs: Costs, max_error: float) -> Mix:
    """From exact, it takes the step that saves the most time for its error, for as long as one fits."""
    mix: Mix = dict.fromkeys(costs, "exact")
    left = max_error**2
    while True:
        steps = []
        for layer, options in costs.items():
            now = options[mix[layer]]
            for precision, cost in options.items():
                saved, added = now.seconds - cost.seconds, cost.error**2 - now.error**2
                if saved > 0 and added <= left:
                    steps.append((added / saved, added, layer, precision))
        if not steps:
            return mix
        _, added, layer, precision = min(steps)
        mix[layer], left = precision, left - added
