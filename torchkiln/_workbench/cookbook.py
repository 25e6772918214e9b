"""The workbench's examples. Imports no torch."""

from pathlib import Path
from typing import Any

from pydantic import Field

from torchkiln._examples.catalogue import EXAMPLES
from torchkiln._schemas.report import FrozenModel

FOLDER = Path(__file__).with_name("examples")


class Recipe(FrozenModel):
    name: str
    description: str
    source: str | None = Field(description="None for a bundled model, which its options name.")
    options: dict[str, Any]


def recipes() -> list[Recipe]:
    sums = [{"shape": [3, 5], "low": 0, "high": 9}, {"shape": [], "low": 100, "high": 100}]
    return [
        _recipe("softmax_columns", "linalg.softmax, which must be decomposed first.", [[13, 13]]),
        _recipe(
            "old_pipeline",
            "The same softmax, through passes from an old tutorial.",
            [[13, 13]],
            file="softmax_columns",
            pipeline=(FOLDER / "old_pipeline.txt").read_text(),
        ),
        _recipe("arith_on_tensors", "Arithmetic straight on tensors, for any row count.", [[3, 4], [3, 4]]),
        _recipe(
            "conv_broadcast_add",
            "A TOSA convolution, broadcast add and ReLU, as one kernel.",
            [[1, 8, 8, 4], [8, 1, 1, 4], [1, 1, 1, 8]],
        ),
        _recipe("stablehlo_row_sums", "A StableHLO reduction over a matrix of any size.", sums),
        _recipe("mhlo_row_sums", "The same reduction, in mhlo and old syntax.", sums),
        _recipe("tosa_before_1_0_conv", "TOSA from before 1.0, upgraded.", [[1, 1, 225, 225]]),
        _recipe(
            "tiled_matmul", "A matmul on memrefs, with its own transform schedule.", [[64, 64], [64, 64]]
        ),
        *(
            Recipe(name=each.name, description=each.description, source=None, options={"example": each.name})
            for each in EXAMPLES.values()
        ),
    ]


def _recipe(name: str, description: str, inputs: list[Any], file: str = "", **options: str) -> Recipe:
    specs = [spec if isinstance(spec, dict) else {"shape": spec} for spec in inputs]
    source = (FOLDER / f"{file or name}.mlir").read_text()
    return Recipe(
        name=name, description=description, source=source, options={"input_specs": specs, **options}
    )
