"""The calls that must go up the layers. `matmill/__init__.py` connects them."""

from collections.abc import Callable
from typing import Any

from matmill.typing import Array

#: For the methods of a `Packed`.
matmul: Callable[..., Array]
channels: Callable[..., Any]
copy_channels: Callable[..., Any]
#: For a product of Dask arrays.
lazy_matmul: Callable[..., Any]
