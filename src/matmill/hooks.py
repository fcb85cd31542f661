"""The calls that must go up the layers. `matmill/__init__.py` connects them."""

from collections.abc import Callable
from typing import Any

#: For the methods of a `Packed`.
matmul: Callable[..., Any]
channels: Callable[..., Any]
copy_channels: Callable[..., Any]
#: For a product of Dask arrays.
lazy_matmul: Callable[..., Any]
