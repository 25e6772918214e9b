"""What a call must look like, as data. Artifacts store it, so a new field needs a default."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StrictStr

Shape = tuple[int, ...]
Constant = StrictBool | StrictInt | StrictFloat | StrictStr | None
SmallSizes = tuple[tuple[int, int, int], ...]  # of each dynamic axis below 2: the input, the axis, the size


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class ArrayType(Stored):
    """A tensor's name, dtype and shape. A size of None may vary."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]

    @property
    def shape_text(self) -> str:
        return f"[{', '.join('*' if size is None else str(size) for size in self.shape)}]"


class Tree(Stored):
    """The nesting of an argument or a result.

    An `input` or a `result` is the tensor at `index`, and a `number` is that result's one element. A
    `constant` was built into the code, as was a `named` one, such as a dtype, whose `value` is its text.
    A `record` stands for any class with fields, whose name is `value`. Where that class is at hand, `opener`
    is the class with a function that gives an instance's children, or None if it does not match.
    """

    kind: Literal[
        "input", "result", "number", "constant", "named", "tuple", "list", "dict", "namedtuple", "record"
    ]
    index: int = 0
    value: Constant = None
    keys: tuple[Constant | tuple[Constant, ...], ...] = ()
    children: tuple["Tree", ...] = ()
    opener: tuple[type, Callable[[Any], Sequence[Any] | None]] | None = Field(default=None, exclude=True)


class MemoryLayout(Stored):
    """How an input must lie in memory, because what `reader` computes depends on it.

    It has exactly `strides`, or else is dense with its axes in `order`, outermost first. `offset` is its
    start in its storage.
    """

    input: int
    order: tuple[int, ...]
    offset: int | None
    strides: tuple[int, ...] | None = None
    reader: str = "The model"


class Contract(Stored):
    """The calls that a piece of code is right for, and the form of its result.

    The code's last results are new values for the inputs and state that `mutated` indexes. `rules` are
    conditions in Python on `size_I_A`, the size of axis A of input I. Unless `small_sizes` is None, dynamic
    sizes may be 0 or 1 only in the patterns that it lists.
    """

    arguments: dict[str, Tree]
    positional: tuple[str, ...]
    result: Tree
    inputs: tuple[ArrayType, ...]
    mutated: tuple[int, ...]
    rules: tuple[str, ...]
    small_sizes: tuple[SmallSizes, ...] | None
    layouts: tuple[MemoryLayout, ...] = ()

    @property
    def changed_inputs(self) -> list[int]:
        return [index for index in self.mutated if index < len(self.inputs)]
