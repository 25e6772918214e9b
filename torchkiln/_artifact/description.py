"""An artifact's first block: how it is called. It is stored, so a new field needs a default."""

from torchkiln.frontend.calling.contract import ArrayType, Contract


class Description(Contract):
    """The code takes `inputs`, then `state`, then a seed if it `is_random`."""

    made_by: str
    state: tuple[ArrayType, ...]
    result_dtypes: tuple[str, ...]
    is_random: bool
