"""What decompositions use besides NumPy. The first three have lowerings, and go through `apply`."""

from typing import Any

import numpy as np


def select(x: Any, mask: Any, count: Any) -> Any:
    """The values where a mask of the same shape is true, or with None their flat positions."""
    return np.flatnonzero(mask) if x is None else x[mask]


def writeable_diagonal(a: Any) -> Any:
    return np.einsum("ii->i", a[: a.shape[1], : a.shape[0]])


def refuse_if(condition: Any, error: type[Exception], message: str) -> None:
    """In a program it raises at run time, and so needs no value while tracing."""
    if condition:
        raise error(message)


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray)


def is_mask(x: Any) -> bool:
    return is_array(x) and x.dtype == np.bool_ and x.ndim > 0
