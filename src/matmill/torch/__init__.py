"""One line to speed up a PyTorch model: `matmill.torch.optimize(model)`. It imports torch."""

from matmill.torch.layers import PackedConv, PackedEmbedding, PackedLinear
from matmill.torch.optimize import optimize

__all__ = ["PackedConv", "PackedEmbedding", "PackedLinear", "optimize"]
