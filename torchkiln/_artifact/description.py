"""An artifact's first block: how it is called. It is stored, so a new field needs a default."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, StrictBool, StrictFloat, StrictInt, StrictStr

Scalar = StrictBool | StrictInt | StrictFloat | StrictStr | None
SmallSizes = tuple[tuple[int, int, int], ...]  # of each dynamic axis below 2: the input, the axis, the size


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Tensor(_Stored):
    """`dtype` is PyTorch's name for it. A size of None may vary."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]


class Tree(_Stored):
    """An argument or a result.

    An `input` or a `result` is the tensor at `index`, and a `number` is that result's one element. A
    `constant` was built into the code, as was a `named` one, such as a dtype, whose `value` is its text.
    A `record` stands for any class with fields, whose name is `value`.
    """

    kind: Literal[
        "input", "result", "number", "constant", "named", "tuple", "list", "dict", "namedtuple", "record"
    ]
    index: int = 0
    value: Scalar = None
    keys: tuple[Scalar | tuple[Scalar, ...], ...] = ()
    children: tuple["Tree", ...] = ()


class Layout(_Stored):
    """The model reads this input's memory by `as_strided`. `order` lists its axes, outermost first."""

    input: int
    order: tuple[int, ...]
    offset: int | None


class Description(_Stored):
    """The code takes `inputs`, then `state`, then a seed if it `is_random`.

    Its last results are new values for the inputs and state that `mutated` indexes. `rules` are conditions
    in Python on `size_I_A`, the size of axis A of input I. Unless `small_sizes` is None, dynamic sizes may
    be 0 or 1 only in the patterns that it lists.
    """

    made_by: str
    arguments: dict[str, Tree]
    positional: tuple[str, ...]
    result: Tree
    inputs: tuple[Tensor, ...]
    state: tuple[Tensor, ...]
    result_dtypes: tuple[str, ...]
    mutated: tuple[int, ...]
    is_random: bool
    rules: tuple[str, ...]
    small_sizes: tuple[SmallSizes, ...] | None
    layouts: tuple[Layout, ...] = ()
