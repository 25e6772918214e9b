"""An artifact's first block: what it holds, and how it is called. A new field needs a default."""

from pydantic import Field

from torchkiln.frontend.calling.contract import ArrayType, Contract, Stored


class Description(Contract):
    """The code takes `inputs`, then `state`, then a seed if it `is_random`."""

    made_by: str
    state: tuple[ArrayType, ...]
    result_dtypes: tuple[str, ...]
    is_random: bool
    precision: str = "exact"


class StoredVariant(Stored):
    """A version's code for one target, by block numbers. Each of `weights` is some blocks, end to end."""

    code: int
    weights: tuple[tuple[int, ...], ...]


class Version(Stored):
    """The code for one kind of call, best target first."""

    description: Description
    variants: tuple[StoredVariant, ...] = Field(min_length=1)


class Contents(Stored):
    """`state` gives the block of each buffer that the model changes, by name. All versions share those."""

    versions: tuple[Version, ...] = Field(min_length=1)
    state: dict[str, int]

    @classmethod
    def of_format_1(cls, description: Description, blocks: int) -> "Contents":
        """Format 1 has a description, the code, the state and the weights, in that order."""
        code, first_buffer = 1, 2
        weights = tuple((number,) for number in range(first_buffer + len(description.state), blocks))
        return cls(
            versions=(
                Version(description=description, variants=(StoredVariant(code=code, weights=weights),)),
            ),
            state={spec.name: number for number, spec in enumerate(description.state, first_buffer)},
        )


def is_complex(dtype: str) -> bool:
    """To native code, a complex tensor is a real one with a last axis of 2."""
    return dtype.startswith("complex")
