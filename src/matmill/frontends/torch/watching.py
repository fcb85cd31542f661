"""`explain`: what the compiled graphs of a call do."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from matmill.api.explain import Explanation
from matmill.frontends.torch.eager_work import GRAPH, eager_calls
from matmill.program.calls import Report, report
from matmill.program.drafts import Request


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
