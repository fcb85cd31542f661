"""The types in matmill's signatures, for annotating programs that use it."""

from typing import Any, Literal, Protocol, TypeAlias

import numpy.typing

Array: TypeAlias = numpy.typing.NDArray[Any]


class SupportsDLPack(Protocol):
    def __dlpack__(self, *arguments: Any, **options: Any) -> Any: ...


class Lazy(Protocol):
    """A Dask array."""

    def __dask_graph__(self) -> Any: ...


#: NumPy's, and whatever has DLPack.
ArrayLike: TypeAlias = numpy.typing.ArrayLike | SupportsDLPack

#: The formats that keep one element for each weight, and all that `pack` can make.
ElementFormat: TypeAlias = Literal["f32", "f16", "bf16", "int8"]
Format: TypeAlias = Literal[ElementFormat, "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
#: Those of ggml, which `from_blocks` imports.
BlockFormat: TypeAlias = Literal[
    "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl",
    "iq4_xs", "tq2_0", "mxfp4",
]  # fmt: skip
Side: TypeAlias = Literal["lhs", "rhs"]
#: For `activations=`: how far the other operand may be narrowed, from not at all to the furthest.
Narrowing: TypeAlias = Literal["exact", "bf16", "int8"]
#: For `activation=`.
Activation: TypeAlias = Literal["relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"]
Rounding: TypeAlias = Literal["even", "odd", "zero", "away", "up", "down", "gemmlowp"]
Algorithm: TypeAlias = Literal["direct", "winograd", "auto"]
#: For the keys and values of a language model.
CacheFormat: TypeAlias = Literal["f16", "f32", "q8_0"]
Order: TypeAlias = Literal["C", "F"]
