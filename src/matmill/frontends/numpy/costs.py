"""Whether tracing and fusing pay. The estimates come from counts, so every run decides alike.

They are in nanoseconds on a core of today, and need only be right to a factor of two.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from matmill.compiler.buffers import Node

#: NumPy's time for a call on scalars, for a view, for any other call, and for each element.
_SCALAR_CALL, _VIEW, _ARRAY_CALL, _ELEMENT = 50, 120, 500, 0.5
#: The share of the time for the elements that fusing saves, at least.
_SAVED = 0.5
#: What a program's call takes, and each argument or result of it.
_PROGRAM, _ARGUMENT = 1800, 150
#: Tracing and planning, for a function and for each of its calls.
_TRACE, _TRACED_CALL = 1_000_000, 150_000


@dataclass
class Costs:
    """Of one traced call."""

    operations: int = 0
    programs: int = 0
    #: What NumPy would take for the calls that are fused, apart from their elements.
    _calls: float = 0
    _elements: int = 0
    _overhead: float = 0

    def add_call(self, nodes: Sequence[Node], is_scalar: bool) -> None:
        """A call that is fused, and has made these nodes."""
        self._calls += _SCALAR_CALL if is_scalar else _ARRAY_CALL if nodes else _VIEW
        arrays = (x for node in nodes for x in (node.whole, *node.inputs))
        self._elements += max((x.size for x in arrays), default=0)

    def add_program(self, arrays: int) -> None:
        self.programs += 1
        self._overhead += _PROGRAM + arrays * _ARGUMENT

    @property
    def undecorated(self) -> float:
        return _PROGRAM + self._calls + self._elements * _ELEMENT

    @property
    def tracing(self) -> float:
        return _TRACE + self.operations * _TRACED_CALL

    @property
    def pays(self) -> bool:
        return self._calls + self._elements * _ELEMENT * _SAVED >= self._overhead
