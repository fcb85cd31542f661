"""`explain`: what the compiled graphs of a call do."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from matmill.api.explain import Explanation
from matmill.api.prepared import Report, Request


class Watcher:
    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.in_pytorch: list[str] = []
        self.graphs = self.programs = 0

    def add_program(self, request: Request) -> None:
        self.reports.append(request.report())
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
    """Run `function(*arguments, **options)`, and tell what its graphs for this backend did.

    `function` is a compiled model, or anything that calls one, such as `generate`.
    """
    token = watcher.set(seen := Watcher())
    try:
        function(*arguments, **options)
    finally:
        watcher.reset(token)
    if not seen.graphs:
        raise ValueError('explain: the call ran no graph of torch.compile(..., backend="matmill")')
    left = list(dict.fromkeys(seen.in_pytorch))
    title = f"{seen.graphs} graph(s) in {seen.programs} program(s); left to PyTorch: "
    title += "; ".join(left) or "nothing"
    return CompiledExplanation(title, seen.reports, left, seen.programs)
