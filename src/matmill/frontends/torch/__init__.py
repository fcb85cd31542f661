"""`torch.compile(model, backend="matmill")`"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import fx, nn
from torch._subclasses import FakeTensor

from matmill.frontends.torch.calls import leaves
from matmill.frontends.torch.explain import watcher
from matmill.frontends.torch.nodes import example_of, name_of
from matmill.frontends.torch.splitting import Splitter
from matmill.torch.arrays import share_threads
from matmill.torch.tensors import PackedTensor

_KNOWN_TENSORS = (torch.Tensor, nn.Parameter, PackedTensor, FakeTensor)
_TRANSFORMS = ("_increment_nesting", "_enter_dual_level")
#: Dynamo describes a tensor only as it is after these.
_RESHAPING = frozenset(
    """as_strided_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_ transpose_
    unsqueeze_""".split()
)


def compile_graph(
    module: fx.GraphModule, examples: list[Any], mode: Any = None, options: Any = None
) -> Callable[..., Any]:
    """PyTorch finds it by the entry point "matmill". `mode` and `options` only tune Inductor."""
    share_threads()
    if reason := _why_not(module, examples):
        forward, in_pytorch = module.forward, [f"a whole graph, {reason}"]
    else:
        splitter = Splitter(module)
        forward, in_pytorch = fx.GraphModule(module, splitter.graph).forward, splitter.in_pytorch

    def run(*arguments: Any) -> Any:
        if watching := watcher.get():
            with watching.graph(in_pytorch):
                return forward(*arguments)
        return forward(*arguments)

    return run


def _why_not(module: fx.GraphModule, examples: list[Any]) -> str | None:
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    if any(name_of(x).endswith(_TRANSFORMS) and "autocast" not in name_of(x) for x in calls):
        return "which transforms a function"
    if any(name_of(node).partition(".")[0] in _RESHAPING for node in calls):
        return "which changes a tensor's shape in place"
    if any(isinstance(x, torch.Tensor) and type(x) not in _KNOWN_TENSORS for x in examples):
        return "which has a subclass of Tensor"
    if any(map(_involves_gradients, calls)):
        _warn_of_gradients()
        return "which needs gradients"
    return None


def _involves_gradients(node: fx.Node) -> bool:
    asks = name_of(node) == "requires_grad_" or bool(node.kwargs.get("requires_grad"))
    return asks or any(getattr(x, "grad_fn", None) for x in leaves(example_of(node)))


@cache  # Once, though a model may have many graphs.
def _warn_of_gradients() -> None:
    warnings.warn(
        "matmill runs a graph that needs gradients in PyTorch. "
        "For inference, call the model under torch.no_grad() or torch.inference_mode()",
        stacklevel=1,
    )


#: What `torch.compiler.reset()` calls.
compile_graph.reset = _warn_of_gradients.cache_clear  # type: ignore[attr-defined]
