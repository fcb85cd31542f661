"""`explain` for PyTorch: what ran in programs, and what the profiler saw outside the graphs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from matmill.api.explain import Explanation
from matmill.program.calls import Report, report
from matmill.program.drafts import Request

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


class Watcher:
    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.in_pytorch: list[str] = []
        self.graphs = self.programs = 0

    @contextmanager
    def graph(self, in_pytorch: Iterable[str]) -> Iterator[None]:
        self.graphs += 1
        self.add_pytorch(in_pytorch)
        with torch.profiler.record_function(GRAPH):
            yield

    def add_program(self, request: Request) -> None:
        self.reports.append(report(request))
        self.programs += 1

    def add_pytorch(self, operators: Iterable[str]) -> None:
        for operator in operators:
            self.reports.append(Report([f"in PyTorch: {operator}"]))
            self.in_pytorch.append(operator)


watcher: ContextVar[Watcher | None] = ContextVar("matmill_watcher", default=None)


@dataclass(frozen=True, repr=False)
class CompiledExplanation(Explanation):
    #: The operators that were left to PyTorch, each named once.
    in_pytorch: list[str]
    #: How many native calls there were.
    programs: int


def explain(
    function: Callable[..., Any], /, *arguments: Any, **options: Any
) -> CompiledExplanation:
    """Run `function(*arguments, **options)`, and tell what ran in programs and what in PyTorch.

    `function` is a compiled model, or anything that calls one, such as `generate`.
    """
    token = watcher.set(seen := Watcher())
    try:
        with eager_calls() as calls:
            function(*arguments, **options)
    finally:
        watcher.reset(token)
    if not (seen.graphs or _is_compiled(function)):
        raise ValueError('explain: the call ran no graph of torch.compile(..., backend="matmill")')
    outside = (x.operator for x in calls if x.is_of_the_model or not seen.graphs)
    seen.add_pytorch(f"{operator}, outside the graphs" for operator in dict.fromkeys(outside))
    left = list(dict.fromkeys(seen.in_pytorch))
    title = f"{seen.graphs} graph(s) in {seen.programs} program(s); left to PyTorch: "
    title += "; ".join(left) or "nothing"
    return CompiledExplanation(title, seen.reports, left, seen.programs)


def _is_compiled(function: Any) -> bool:
    """Dynamo may have made no graph of it all the same."""
    marks = "_orig_mod", "_compiled_call_impl", "_torchdynamo_orig_callable"
    return any(getattr(function, mark, None) is not None for mark in marks)
