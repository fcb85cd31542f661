"""PyTorch models: `optimize` packs one, and `torch.compile(backend="matmill")` fuses it.

This package imports torch.
"""

from typing import TYPE_CHECKING

from matmill.extras import from_extra
from matmill.lazy import on_demand

with from_extra("torch"):
    from matmill.torch.files import load, save
    from matmill.torch.layers import PackedConv, PackedEmbedding, PackedLinear
    from matmill.torch.optimize import optimize
    from matmill.torch.pickles import unpickle

__all__ = ["PackedConv", "PackedEmbedding", "PackedLinear"]
__all__ += ["explain", "export", "load", "optimize", "save", "unpickle"]


if TYPE_CHECKING:
    from matmill.frontends.torch.explain import explain
    from matmill.frontends.torch.export import export
else:  # The backend of torch.compile builds on this package.
    __getattr__ = on_demand(
        globals(), {x: f"matmill.frontends.torch.{x}" for x in ("explain", "export")}
    )
