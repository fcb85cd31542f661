"""An element-wise expression as a list of steps, and its code."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from matmill.expr import rounding
from matmill.expr.functions import FUNCTIONS
from matmill.jit.function import Function
from matmill.jit.types import Type, boolean, f32, i32
from matmill.jit.values import Value


class Step(NamedTuple):
    """One value: an "input", a "constant", or a function of earlier steps.

    Besides the rows of `FUNCTIONS` there are four whose operands differ in type: "cast",
    "saturate", "where" and "rescale".
    """

    operation: str
    type: Type
    arguments: tuple[int, ...] = ()
    #: An input's number, a rounding, or a constant as text, which tells 0.0 from -0.0.
    detail: str = ""

    def emit(self, *arguments: Value) -> Value:
        match self.operation, arguments:
            case "cast", (x,):
                return x.cast(self.type)
            case "saturate", (x,):
                return rounding.saturate(x, self.type)
            case "where", (condition, then, otherwise):
                return condition.select(then, otherwise)
            case "rescale", (x, multiplier, shift):
                return rounding.rescale(x, multiplier, shift, self.detail)
        return FUNCTIONS[self.operation].emit(*arguments)

    @property
    def cost(self) -> int:
        function = FUNCTIONS.get(self.operation)
        return function.cost if function else 40 if self.operation == "rescale" else 1


class Program(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def __str__(self) -> str:
        uses = Counter([a for step in self.steps for a in step.arguments] + list(self.results))
        texts: list[str] = []
        named: list[str] = []
        for index, (operation, type, arguments, detail) in enumerate(self.steps):
            name = str(type) if operation == "cast" else operation
            call = f"{name}({', '.join(texts[a] for a in arguments)})"
            text = {"input": f"in{detail}", "constant": detail}.get(operation, call)
            if arguments and uses[index] > 1:
                named.append(f"t{index} = {text}")
                text = f"t{index}"
            texts.append(text)
        return "; ".join([*named, ", ".join(texts[result] for result in self.results)])

    @property
    def cost(self) -> int:
        """Roughly how many instructions one vector takes."""
        return sum(step.cost for step in self.steps)

    def renumbered(self, numbers: Sequence[int]) -> "Program":
        """The same program, with input i known as `numbers[i]`."""
        steps = (
            step._replace(detail=str(numbers[int(step.detail)]))
            if step.operation == "input"
            else step
            for step in self.steps
        )
        return self._replace(steps=tuple(steps))

    def evaluate(self, fn: Function, inputs: Sequence[Value], lanes: int) -> list[Value]:
        values: list[Value] = []
        for step in self.steps:
            type = step.type.vector(lanes)
            if step.operation == "input":
                value = inputs[int(step.detail)]
            elif step.operation == "constant":
                value = fn.constant(type, (float if type.is_float else int)(step.detail))
            else:
                value = step.emit(*(values[index] for index in step.arguments))
            values.append(fn.coerce(value, type))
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
        text = repr((float if type.is_float else int)(number))
        return self._add(Step("constant", type, detail=text))

    def cast(self, position: int, type: Type) -> int:
        if self.type_of(position) == type:
            return position
        return self._add(Step("cast", type, (position,)))

    def apply(self, function: str, type: Type, *arguments: int, detail: str = "") -> int:
        """`function` of `arguments`, working in `type`."""
        types = [type] * len(arguments)
        if function == "where":
            types[0] = boolean
        elif function == "saturate":
            source = self.type_of(arguments[0])
            types = [f32 if source.is_half else i32 if source == boolean else source]
        elif function == "rescale":
            types[0] = self.type_of(arguments[0])
        elif function == "cast":
            return self.cast(arguments[0], type)
        elif FUNCTIONS[function].tests:
            type = boolean
        return self._add(Step(function, type, tuple(map(self.cast, arguments, types)), detail))

    def build(self, *results: int) -> Program:
        return Program(tuple(self._steps), results)

    def _add(self, step: Step) -> int:
        if step not in self._positions:
            self._positions[step] = len(self._steps)
            self._steps.append(step)
        return self._positions[step]
