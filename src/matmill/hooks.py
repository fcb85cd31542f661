"""The calls that must go up the layers. Each is imported when it is first made."""

from collections.abc import Callable
from typing import Any

from matmill.lazy import on_demand
from matmill.typing import Array

#: For the methods of a `Packed`.
matmul: Callable[..., Array]
channels: Callable[..., Any]
copy_channels: Callable[..., Any]
#: For a product of Dask arrays.
lazy_matmul: Callable[..., Any]

_MODULES = {"matmul": "matmill.api.matmul", "lazy_matmul": "matmill.frontends.dask"}
_MODULES |= dict.fromkeys(("channels", "copy_channels"), "matmill.api.channels")
__getattr__ = on_demand(globals(), _MODULES)
