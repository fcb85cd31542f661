"""A segment is a run of ATen calls that one program makes."""

import operator
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch

from matmill.arguments import rehearsal, tensor_as_array
from matmill.compiler.builder import Builder
from matmill.frontends.torch.building import Translator
from matmill.frontends.torch.calls import (
    AtenCall,
    Block,
    Traced,
    leaves,
    mapped,
    needed,
    symbols_in,
    values_in,
)
from matmill.frontends.torch.explain import watcher
from matmill.frontends.torch.lengths import Lengths
from matmill.program.calls import run
from matmill.program.drafts import Request
from matmill.torch.arrays import Borrower, as_tensor, on_torch_threads
from matmill.weights.packed_conv import parts


class Segment:
    """A callable that takes the values of its `symbols`, and then a tensor for each of `inputs`.

    The program makes only whole tensors. PyTorch takes any views of them that are wanted.
    """

    __name__ = "program"

    def __init__(
        self, calls: Sequence[AtenCall], outputs: list[Any], guarded: Container[Traced]
    ) -> None:
        """Dynamo checks the layouts of the `guarded` inputs before each call."""
        wanted = values_in(outputs)
        self._calls = calls = needed(calls, wanted)
        made = {x for call in calls if not call.writes for x in call.results}
        used = [*(x for call in calls for x in call.inputs), *wanted]
        given = [x for x in dict.fromkeys(used) if x not in made]
        self._plain = [x for x in given if not x.spec.form]
        self._matrices = [x for x in given if x.spec.form and x.spec.form.layout != "conv"]
        self._filters = [x for x in given if x.spec.form and x.spec.form.layout == "conv"]
        self.inputs = [*self._plain, *self._matrices, *self._filters]
        fixed = {
            x for x in self._plain if x in guarded and not x.spec.symbols and all(x.spec.shape)
        }
        self._readers = [Borrower() if x in fixed else tensor_as_array for x in self._plain]

        self.symbols = list(symbols_in([outputs, [call[1:] for call in calls]]))
        self._outputs = outputs
        self._results = [x for x in dict.fromkeys(x.base for x in wanted) if x in made]
        self._written = {call.result.base for call in calls if call.writes}
        self._views = _views_for(calls, wanted)
        self._written_inputs = [i for i, x in enumerate(self._plain) if x in self._written]
        shown = {x.base for x in wanted}
        self._shown_inputs = [i for i, x in enumerate(self.inputs) if x in shown]

    def __call__(self, *given: Any) -> list[Any]:
        numbers, tensors = given[: len(self.symbols)], given[len(self.symbols) :]
        lengths = Lengths(dict(zip(self.symbols, numbers, strict=True)))
        known: Any = {}
        if self._results or self._written_inputs:
            known = on_torch_threads(self._run, lengths, tensors)
        if known is None:
            known = dict(zip(self.inputs, tensors, strict=True))
            _in_pytorch(self._calls, known, lengths, is_listed=True)
        else:
            known.update({self.inputs[number]: tensors[number] for number in self._shown_inputs})
            _in_pytorch(self._views, known, lengths)

        def output(x: Any) -> Any:
            return known[x] if type(x) is Traced else lengths.of(x)

        return [known[x] if type(x) is Traced else mapped(output, x) for x in self._outputs]

    def _run(self, lengths: Lengths, tensors: Sequence[Any]) -> dict[Traced, torch.Tensor] | None:
        """The results, or None if a lowering has no way at these lengths."""
        plain, filters = len(self._plain), len(tensors) - len(self._filters)
        readers = [_for_a_report] * plain if watcher.get() else self._readers
        arrays: list[Any] = list(map(operator.call, readers, tensors))
        arrays += [x._weight.packed for x in tensors[plain:filters]]
        algorithms: tuple[str, ...] = ()
        for packed in (x._weight.packed for x in tensors[filters:]):
            arrays += parts(packed)
            algorithms += (packed.algorithm,)
        request = Request(self._build, (algorithms,), arrays, (), tuple(lengths.symbols.values()))
        made = run(*request)
        if made is None:
            return None
        if watching := watcher.get():
            watching.add_program(request)
        for number in self._written_inputs:
            if not tensors[number].is_inference():
                torch.autograd.graph.increment_version(tensors[number])
        return dict(zip(self._results, map(as_tensor, made), strict=True))

    def _build(self, ir: Builder, values: list[Any], algorithms: Sequence[str]) -> list[Any]:
        first, end = len(self.inputs) - len(self._filters), len(values) - len(self.symbols)
        lengths = Lengths(dict(zip(self.symbols, values[end:], strict=True)))
        weights = (tuple(values[start : start + 3]) for start in range(first, end, 3))
        filters = list(zip(weights, algorithms, strict=True))  # Each has three tensors.
        translator = Translator(ir, lengths, self._written, self._results)
        for tensor, value in zip(self.inputs, [*values[:first], *filters], strict=True):
            translator.bind(tensor, value)
        for call in self._calls:
            translator.add(call)
        return [translator.values[x] for x in self._results]


def _for_a_report(tensor: torch.Tensor) -> Any:
    """The report keeps the array, and may run on it later."""
    with rehearsal():
        return tensor_as_array(tensor)


def _views_for(calls: Sequence[AtenCall], values: Sequence[Traced]) -> list[AtenCall]:
    """The view calls that lead from their bases to these values."""
    views = [call for call in calls if not call.writes and call.results[0].source]
    return needed(views, values)


def _in_pytorch(
    calls: Sequence[AtenCall], known: dict[Traced, Any], lengths: Lengths, is_listed: bool = False
) -> None:
    if not calls:
        return
    if is_listed and (watching := watcher.get()):
        watching.add_pytorch(f"{call.operator}, at these lengths" for call in calls)

    def operand(x: Any) -> Any:
        if type(x) is np.ndarray:
            return as_tensor(x)
        if type(x) is Block:
            return x.module
        return known[x] if type(x) is Traced else lengths.of(x)

    with torch._C._DisableAutocast(), torch.no_grad():  # Its casts are among the calls.
        for call in calls:
            arguments, options = mapped(operand, (call.arguments, call.options))
            if call.operator.namespace == "matmill":
                arguments = mapped(lambda x: getattr(x, "_codes", x), arguments)
            made = leaves(call.operator(*arguments, **options))
            known.update(zip(call.results, made, strict=True))
