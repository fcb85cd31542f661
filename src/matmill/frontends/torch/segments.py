"""Calls in a row that one program makes."""

import operator
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from matmill.arguments import rehearsal, tensor_as_array
from matmill.compiler.buffers import Graph, Tensor
from matmill.compiler.ops.convolution import Weight
from matmill.frontends.torch import rewrites
from matmill.frontends.torch.building import Builder
from matmill.frontends.torch.calls import Call, Value, leaves, mapped, symbols_in, values_in
from matmill.frontends.torch.growth import Growth, Numbers, Padding
from matmill.frontends.torch.padded import PaddedBuilder
from matmill.frontends.torch.recycling import Recycler, with_room
from matmill.frontends.torch.site import Lengths
from matmill.frontends.torch.watching import watcher
from matmill.program.calls import Request, run
from matmill.torch.arrays import Borrower, as_tensor, on_torch_threads

#: For as many batch sizes and capacities as are in use at a time.
_MOST_PADDINGS = 16


class Segment:
    """It is called with the values of its `symbols`, and then a tensor for each of `inputs`.

    The program makes only whole tensors. PyTorch takes any views of them that are wanted.
    """

    __name__ = "program"

    def __init__(
        self,
        calls: Sequence[Call],
        outputs: list[Any],
        examples: Mapping[Any, int],
        guarded: Container[Value],
    ) -> None:
        """Dynamo checks the layouts of the `guarded` inputs before each call."""
        wanted = values_in(outputs)
        self._calls = calls = rewrites.needed(rewrites.with_shared_heads(calls), wanted)
        made = {x for call in calls if not call.writes for x in call.results}
        used = [*(x for call in calls for x in call.inputs), *wanted]
        given = [x for x in dict.fromkeys(used) if x not in made]
        self._plain = [x for x in given if not x.spec.form]
        self._matrices = [x for x in given if x.spec.form and x.spec.form.layout != "conv"]
        self._filters = [x for x in given if x.spec.form and x.spec.form.layout == "conv"]
        self.inputs = [*self._plain, *self._matrices, *self._filters]
        self._readers = [
            Borrower()
            if x in guarded and not x.spec.symbols and all(x.spec.shape)
            else tensor_as_array
            for x in self._plain
        ]

        self.symbols = list(symbols_in([outputs, [call[1:] for call in calls]]))
        self._outputs = outputs
        self._results = [x for x in dict.fromkeys(x.base for x in wanted) if x in made]
        self._written = {call.result.base for call in calls if call.writes}
        self._views = _views_for(calls, wanted)
        self._growth = growth = Growth(set(given), calls, examples)
        self._growing_inputs = [i for i, x in enumerate(self._plain) if growth.axes(x)]
        self._fixed_results = [x for x in self._results if not growth.axes(x)]
        growing = [x for x in self._results if growth.axes(x)]
        inputs = [self._plain[number] for number in self._growing_inputs]
        self._padding = lru_cache(_MOST_PADDINGS)(partial(Padding, growth, inputs, growing))
        self._recycler = Recycler()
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
            return known[x] if type(x) is Value else lengths.of(x)

        return [known[x] if type(x) is Value else mapped(output, x) for x in self._outputs]

    def _run(self, lengths: Lengths, tensors: Sequence[Any]) -> dict[Value, torch.Tensor] | None:
        """The results, or None if a row has no way at these lengths."""
        plain, filters = len(self._plain), len(tensors) - len(self._filters)
        readers = [_for_a_report] * plain if watcher.get() else self._readers
        arrays: list[Any] = list(map(operator.call, readers, tensors))
        arrays += [x._weight.packed for x in tensors[plain:filters]]
        algorithms: tuple[str, ...] = ()
        for packed in (x._weight.packed for x in tensors[filters:]):
            arrays += packed.matrix, packed._arranged, packed._transformed
            algorithms += (packed.algorithm,)
        if self._growth.lengths and (
            results := self._run_padded(lengths, tensors, arrays, algorithms)
        ):
            return results
        made = _run(Request(self._build, (algorithms, *lengths.symbols.items()), arrays))
        if made is None:
            return None
        for number in self._written_inputs:
            if not tensors[number].is_inference():
                torch.autograd.graph.increment_version(tensors[number])
        return dict(zip(self._results, map(as_tensor, made), strict=True))

    def _build(self, graph: Graph, tensors: list[Any], algorithms: Any, *symbols: Any) -> Any:
        builder = Builder(graph, Lengths(dict(symbols)), self._written, self._results)
        return self._built(builder, tensors, algorithms, self._results)

    def _run_padded(
        self, lengths: Lengths, tensors: Sequence[Any], arrays: list[Any], algorithms: Sequence[str]
    ) -> dict[Value, torch.Tensor] | None:
        if (key := self._growth.key_at(lengths)) is None:
            return None
        padding = self._padding(*key)
        arrays = [*arrays, block := self._recycler.lend(padding.nbytes)]
        growing = [tensors[number] for number in self._growing_inputs]
        for number, flat in zip(
            self._growing_inputs, with_room(growing, padding.input_sizes), strict=True
        ):
            arrays[number] = flat
        numbers: Any = Numbers(self._growth, lengths)
        made = _run(Request(self._build_padded, (algorithms, key), arrays, numbers))
        if made is None:
            return None
        fixed = dict(zip(self._fixed_results, map(as_tensor, made), strict=True))
        return fixed | padding.results_in(block, lengths)

    def _build_padded(self, graph: Graph, tensors: list[Any], algorithms: Any, key: Any) -> Any:
        padding, results = self._padding(*key), self._fixed_results
        builder = PaddedBuilder(graph, padding, self._written, results, tensors[-1])
        return self._built(builder, tensors, algorithms, results)

    def _built(
        self, builder: Builder, tensors: list[Any], algorithms: Any, results: Sequence[Value]
    ) -> list[Tensor]:
        first = len(self.inputs) - len(self._filters)
        filters = [  # Each has three tensors, and an algorithm.
            (Weight(*tensors[first + 3 * number :][:3]), algorithm)
            for number, algorithm in enumerate(algorithms)
        ]
        for value, tensor in zip(self.inputs, [*tensors[:first], *filters], strict=True):
            builder.bind_input(value, tensor)
        for call in self._calls:
            builder.add(call)
        return [builder.tensors[x] for x in results]


def _for_a_report(tensor: torch.Tensor) -> Any:
    """The report keeps the array, and may run on it later."""
    with rehearsal():
        return tensor_as_array(tensor)


def _run(request: Request) -> Any:
    results = run(*request)
    if results is not None and (watching := watcher.get()):
        watching.add_program(request)
    return results


def _views_for(calls: Sequence[Call], values: Sequence[Value]) -> list[Call]:
    """Those that lead from their bases to some values."""
    views = [call for call in calls if not call.writes and call.results[0].source]
    return rewrites.needed(views, values)


def _in_pytorch(
    calls: Sequence[Call], known: dict[Value, Any], lengths: Lengths, is_listed: bool = False
) -> None:
    if not calls:
        return
    if is_listed and (watching := watcher.get()):
        watching.add_pytorch(f"{call.operator}, at these lengths" for call in calls)

    def operand(x: Any) -> Any:
        if type(x) is np.ndarray:
            return as_tensor(x)
        return known[x] if type(x) is Value else lengths.of(x)

    with torch._C._DisableAutocast(), torch.no_grad():  # Its casts are among the calls.
        for call in calls:
            arguments, options = mapped(operand, (call.arguments, call.options))
            if call.operator.namespace == "matmill":
                arguments = [getattr(x, "_codes", x) for x in arguments]
            made = leaves(call.operator(*arguments, **options))
            known.update(zip(call.results, made, strict=True))
