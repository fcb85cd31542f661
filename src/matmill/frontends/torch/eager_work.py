"""Finding the operators that ran outside every graph. Only PyTorch's profiler sees those."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

#: The profiler's name for a graph of ours, and parts of its names for Dynamo's own work.
GRAPH = "matmill graph"
_COMPILING = ("dynamo_timed", "TorchDynamo Cache Lookup")
_COMPILED_CODE = "Torch-Compiled Region"
#: They compute nothing, and are no views by their schemas.
_IDLE = frozenset("empty empty_like empty_strided item _local_scalar_dense is_nonzero".split())
#: The work of a model's layers, as against that of a loop around the model.
_LAYERS = frozenset(
    """linear matmul mm bmm addmm baddbmm einsum bilinear convolution _convolution lstm gru rnn_tanh
    rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention layer_norm
    rms_norm group_norm batch_norm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d _transformer_encoder_layer_fwd _native_multi_head_attention""".split()
)


class EagerCall(NamedTuple):
    operator: str
    #: Whether it is part of a layer, or of code that Dynamo was given but has left out.
    is_of_the_model: bool


@contextmanager
def eager_calls() -> Iterator[list[EagerCall]]:
    """A list that has those of this thread once the block has ended."""
    autograd: Any = torch.autograd
    if autograd._profiler_enabled():
        raise RuntimeError("explain: it needs PyTorch's profiler, which is in use")
    calls: list[EagerCall] = []
    options: Any = *[False] * 5, _ExperimentalConfig()
    # The newer profiler prints messages of its own, and takes seconds over a compilation.
    autograd._enable_profiler_legacy(ProfilerConfig(ProfilerState.CPU, *options))
    autograd.profiler._run_on_profiler_start()  # Or Dynamo would not mark its own work.
    try:
        yield calls
    finally:
        autograd.profiler._run_on_profiler_stop()
        threads = autograd._disable_profiler_legacy()
    for events in threads:
        calls += _outermost(events)


def _outermost(events: list[Any]) -> Iterator[EagerCall]:
    open_ranges: dict[int, str] = {}
    for event in events:
        if event.kind() == "pop":
            open_ranges.pop(event.handle(), None)
        elif event.kind() == "push":
            name, around = event.name(), open_ranges.values()
            if not any(map(_hides_its_parts, around)) and _computes(name):
                is_left_out = any(x.startswith(_COMPILED_CODE) for x in around)
                yield EagerCall(name.replace("::", "."), is_left_out or name[6:] in _LAYERS)
            open_ranges[event.handle()] = name


def _hides_its_parts(name: str) -> bool:
    return name == GRAPH or name.startswith("aten::") or any(x in name for x in _COMPILING)


def _computes(name: str) -> bool:
    library, _, own = name.partition("::")
    packet = getattr(torch.ops.aten, own, None) if library == "aten" and own not in _IDLE else None
    return packet is not None and not any(getattr(packet, x).is_view for x in packet.overloads())
