"""The calls that go up the layers, or that few runs need. Each is imported when first made."""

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
#: A `Program` whose plans are in the cache imports no generator of kernels that it can do without.
Planner: Callable[..., Any]
restored_parts: Callable[..., Any]
read_lines: Callable[..., Array]
repacked: Callable[..., Array]

_MODULES = {"matmul": "matmill.api.matmul", "lazy_matmul": "matmill.frontends.dask"}
_MODULES |= dict.fromkeys(("channels", "copy_channels"), "matmill.api.channels")
_MODULES |= {"Planner": "matmill.program.planner", "restored_parts": "matmill.weights.packed_conv"}
_MODULES |= dict.fromkeys(("read_lines", "repacked"), "matmill.weights.storage")
__getattr__ = on_demand(globals(), _MODULES)
