"""The element types that TorchKiln compiles, under the name that each library gives them."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

DTypeName: TypeAlias = Literal[
    "float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
]
Datatype: TypeAlias = Literal[
    "BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64", "FP16", "BF16", "FP32", "FP64"
]


@dataclass(frozen=True)
class DType:
    """`name` is PyTorch's, and `datatype` the Open Inference Protocol's. `numpy` holds the same bits."""

    name: DTypeName
    mlir: str
    datatype: Datatype
    numpy: str
    size: int


DTYPES = (
    DType("float64", "f64", "FP64", "float64", 8),
    DType("float32", "f32", "FP32", "float32", 4),
    DType("float16", "f16", "FP16", "float16", 2),
    DType("bfloat16", "bf16", "BF16", "uint16", 2),
    DType("int64", "i64", "INT64", "int64", 8),
    DType("int32", "i32", "INT32", "int32", 4),
    DType("int16", "i16", "INT16", "int16", 2),
    DType("int8", "i8", "INT8", "int8", 1),
    DType("uint8", "i8", "UINT8", "uint8", 1),
    DType("bool", "i1", "BOOL", "bool", 1),
)
BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in DTYPES}
BY_DATATYPE = {dtype.datatype: dtype for dtype in DTYPES}
# MLIR's integers have no sign, so `i8` is read as the signed one.
BY_MLIR = {dtype.mlir: dtype for dtype in DTYPES if dtype.name != "uint8"}


def dtype_name(dtype: object) -> str:
    """The name of a PyTorch or NumPy dtype."""
    return str(dtype).removeprefix("torch.")
