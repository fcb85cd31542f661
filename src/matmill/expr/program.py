"""An element-wise expression as a list of steps, and its code."""

from collections.abc import Sequence
from typing import NamedTuple

from matmill.expr.functions import FUNCTIONS
from matmill.jit.function import Function
from matmill.jit.types import Type
from matmill.jit.values import Value


class Step(NamedTuple):
    """One value: an "input", a "constant", a "cast", or a function of earlier steps."""

    operation: str
    type: Type
    arguments: tuple[int, ...] = ()
    #: An input's number, or a constant as text, which tells 0.0 from -0.0.
    detail: str = ""


class Program(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def __str__(self) -> str:
        uses = [a for step in self.steps for a in step.arguments] + list(self.results)
        texts: list[str] = []
        named: list[str] = []
        for index, (operation, type, arguments, detail) in enumerate(self.steps):
            name = str(type) if operation == "cast" else operation
            call = f"{name}({', '.join(texts[a] for a in arguments)})"
            text = {"input": f"in{detail}", "constant": detail}.get(operation, call)
            if arguments and uses.count(index) > 1:
                named.append(f"t{index} = {text}")
                text = f"t{index}"
            texts.append(text)
        return "; ".join([*named, ", ".join(texts[result] for result in self.results)])

    @property
    def cost(self) -> int:
        """Roughly how many instructions one vector takes."""
        return sum(
            FUNCTIONS[s.operation].cost if s.operation in FUNCTIONS else 1 for s in self.steps
        )

    def evaluate(self, fn: Function, inputs: Sequence[Value], lanes: int) -> list[Value]:
        values: list[Value] = []
        for operation, type, indices, detail in self.steps:
            arguments = [values[index] for index in indices]
            if operation == "input":
                value = inputs[int(detail)]
            elif operation == "constant":
                value = fn.constant(type.vector(lanes), (float if type.is_float else int)(detail))
            elif operation == "cast":
                value = arguments[0].cast(type)
            else:
                value = FUNCTIONS[operation].emit(*arguments)
            values.append(fn.coerce(value, type.vector(lanes)))
        return [values[result] for result in self.results]


class ProgramBuilder:
    """Collects steps, each distinct one once. A step is known by its position."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._positions: dict[Step, int] = {}

    def type_of(self, position: int) -> Type:
        return self._steps[position].type

    def input(self, number: int, type: Type) -> int:
        return self._add(Step("input", type, detail=str(number)))

    def constant(self, number: float, type: Type) -> int:
        return self._add(
            Step("constant", type, detail=repr((float if type.is_float else int)(number)))
        )

    def cast(self, position: int, type: Type) -> int:
        return (
            position
            if self.type_of(position) == type
            else self._add(Step("cast", type, (position,)))
        )

    def apply(self, function: str, type: Type, *arguments: int) -> int:
        """`function` of `arguments`, all of them cast to `type`."""
        return self._add(Step(function, type, tuple(self.cast(a, type) for a in arguments)))

    def build(self, *results: int) -> Program:
        return Program(tuple(self._steps), results)

    def _add(self, step: Step) -> int:
        if step not in self._positions:
            self._positions[step] = len(self._steps)
            self._steps.append(step)
        return self._positions[step]
