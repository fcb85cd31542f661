"""Other people's arrays as ndarrays on the same memory, and checks on arguments."""

import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from matmill.formats.elements import BFLOAT16, Array
from matmill.layout.overlap import overlaps_itself


def as_array(value: Any) -> Array:
    """`value` as an ndarray, without a copy if it has DLPack or the buffer protocol."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().resolve_conj().resolve_neg()
        if tensor.dtype == torch.bfloat16:  # NumPy's DLPack does not know it.
            return np.asarray(tensor.view(torch.int16).numpy()).view(BFLOAT16)
        return np.asarray(tensor.numpy())
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def as_output(function: str, value: Any) -> Array:
    """`value` as an ndarray that a result can be written into."""
    if type(value) is not np.ndarray:
        protocols = ("__dlpack__", "__array_interface__", "__array__")
        if not any(hasattr(value, protocol) for protocol in protocols):
            try:
                value = memoryview(value)
            except TypeError:
                raise TypeError(
                    f"{function}: out must be an array, not {type(value).__name__}"
                ) from None
        value = as_array(value)
    array: Array = value
    flags = array.flags
    if not flags.writeable:
        raise ValueError(f"{function}: out is read-only")
    if not flags.forc and overlaps_itself(array):
        raise ValueError(
            f"{function}: out overlaps itself (shape {array.shape}, strides {array.strides})"
        )
    return array


def as_bytes(function: str, buffer: Any) -> Array:
    """The memory of `buffer` as a flat array of bytes."""
    array = np.asarray(buffer if isinstance(buffer, np.ndarray) else memoryview(buffer))
    if not array.flags.c_contiguous or array.dtype.hasobject:
        raise ValueError(f"{function}: the buffer must be contiguous bytes")
    return array.reshape(-1).view(np.uint8)


def check_choice(function: str, name: str, value: object, choices: Collection[object]) -> None:
    if not any(
        value is choice or (isinstance(value, str) and value == choice) for choice in choices
    ):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{function}: {name} is {value!r}, but must be one of {listed}")
