"""The step graph, which lies between decomposition and emission, and its analyses. Imports no MLIR."""

from torchkiln.frontend.lowering.steps.graph import Step as Step
from torchkiln.frontend.lowering.steps.graph import Value as Value
from torchkiln.frontend.lowering.steps.graph import plain as plain
