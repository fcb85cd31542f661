"""Finds the ways through a model without a feed, by translating it for examples."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from matmill.formats.elements import Array, has_element
from matmill.frontends.onnx.description import Declared
from matmill.frontends.onnx.model import Model, symbol_name
from matmill.frontends.onnx.tasks import Task
from matmill.layout.axes import Shape
from matmill.program.chain import SEEDS, Chain, Seeds, Source
from matmill.program.interface import Input, Interface, Port, Symbol, Varying

#: Lengths to try until the model takes one. Models of images and of sound want multiples.
_LENGTHS = (64, 16, 224, 256, 512, 576, 1024, 3, 16_000)
_BATCH = 2
#: Models often take another way at these, in any of their stages.
_SMALL = (1, 0, 2, 3)
_MOST_BRANCHINGS = 64
#: A stage that runs on an example may take so many elements in an input.
_LARGEST_EXAMPLE = 1 << 28

Sizes = Mapping[str, int]


def as_program(model: Model) -> tuple[Chain, Interface]:
    description = model.description
    if description.rare:
        raise NotImplementedError(
            f"a program cannot have {', '.join(description.rare)}, but a session can"
        )
    for x in (*description.inputs, *description.outputs):
        if x.dtype and not has_element(np.dtype(x.dtype)):
            raise NotImplementedError(
                f"a program cannot take or give {x.type}, as {x.name!a:.80} is"
            )
    chain, interface = explored(model, Chain(), {})
    made = next(x for x in chain.links if x.is_last).stage.interface.outputs
    outputs = tuple(_port(*pair, interface) for pair in zip(description.outputs, made, strict=True))
    return chain, interface._replace(
        outputs=outputs, nesting={x.name: i for i, x in enumerate(outputs)}
    )


def _port(declared: Declared, made: Port, interface: Interface) -> Port:
    """The file's own word for a length counts, unless it is only a guess at a number."""
    shape = declared.shape
    if shape is None or len(shape) != len(made.shape):
        shape = [None] * len(made.shape)
    symbols = {x.name for x in interface.symbols}
    pairs = enumerate(zip(made.shape, shape, strict=True))
    labels = (
        x if type(x) is int or x in symbols else y if type(y) is str else f"{declared.name}_{i}"
        for i, (x, y) in pairs
    )
    return Port(declared.name, made.dtype, tuple(labels))


def explored(model: Model, chain: Chain, bounds: Sizes) -> tuple[Chain, Interface]:
    """With the ways for ordinary sizes, for 0 and 1, and for each side of each branch."""
    interface = _interface(model.description.inputs)
    explorer = _Explorer(model, chain, interface)
    examples = list(_examples(interface, bounds))
    usual = explorer.add_branches(examples)
    for name, own in usual.items():
        for size in (*_SMALL, *_LENGTHS * (own > _BATCH), bounds.get(name, 1)):
            if size <= bounds.get(name, size):
                explorer.add_unless_known({**usual, name: size})
    explorer.add_unless_known(dict.fromkeys(usual, 1))
    return explorer.chain, interface


def _interface(declared: Sequence[Declared]) -> Interface:
    names: dict[str, int] = {}
    inputs = []
    for x in declared:
        if x.shape is None:
            raise ValueError(
                f"the model does not tell the rank of {x.name!a:.80}, so only a session can run it"
            )
        axes = (
            n if type(n) is int else Varying(names.setdefault(symbol_name(x, i), len(names)))
            for i, n in enumerate(x.shape)
        )
        inputs.append(Input(x.name, np.dtype(x.dtype), tuple(axes)))
    return Interface(tuple(inputs), tuple(map(Symbol, names)))


def _examples(interface: Interface, bounds: Sizes) -> Iterator[Sizes]:
    names = [x.name for x in interface.symbols]
    firsts = {
        x.axes[0].symbol for x in interface.inputs if len(x.axes) > 1 and type(x.axes[0]) is Varying
    }
    batches = {
        name for number, name in enumerate(names) if number in firsts or "batch" in name.lower()
    }
    for batch, length in itertools.product((_BATCH, 1, None), _LENGTHS):
        wanted = {name: batch if batch and name in batches else length for name in names}
        yield {name: min(size, bounds.get(name, size)) for name, size in wanted.items()}


class _Explorer:
    def __init__(self, model: Model, chain: Chain, interface: Interface) -> None:
        self._model, self.chain, self._interface = model, chain, interface
        self._usual: Sizes = {}

    def add_branches(self, examples: Sequence[Sizes]) -> Sizes:
        """It gives the first sizes that the model takes, or raises what the first example did."""
        distinct = [dict(x) for x in dict.fromkeys(tuple(x.items()) for x in examples)]
        usual, errors, stack = None, list[Exception](), [list[bool]()]
        for count in itertools.count():
            if not stack:
                break
            if count > _MOST_BRANCHINGS:
                raise NotImplementedError(
                    f"values lead more than {_MOST_BRANCHINGS} ways through the model, "
                    "so only a session can run it"
                )
            forced, longest = stack.pop(), list[bool]()
            for sizes in distinct:
                choices = list(forced)
                try:
                    self._add(sizes, choices)
                except (ValueError, IndexError) as error:
                    errors.append(error)
                    longest = max(longest, choices, key=len)
                else:
                    usual, longest = usual or sizes, choices
                    break
            stack += [[*longest[:i], not longest[i]] for i in range(len(forced), len(longest))]
        if usual is None and not any(x.is_last for x in self.chain.links):
            raise ValueError(
                "the model takes none of the sizes that were tried, "
                f"so only a session can run it: {errors[0]}"
            )
        self._usual = usual or {}
        return self._usual

    def add_unless_known(self, sizes: Sizes) -> None:
        """The branches that values choose are not followed again."""
        with suppress(ValueError, IndexError, MemoryError):  # The program will refuse them too.
            if not self._is_known(sizes):
                self._add(sizes, [])

    def _is_known(self, sizes: Sizes) -> bool:
        """Only a run can tell that for later stages, and it takes long at large sizes."""
        shapes: dict[Source, Shape] = {SEEDS: (2,)}
        shapes.update(enumerate(self._shapes(sizes)))
        firsts = [x for x in self.chain.links if x.after is None]
        taking = [x for x in firsts if x.stage.takes([shapes[y] for y in x.sources])]
        is_small = all(n <= max(self._usual.get(x, n), *_SMALL) for x, n in sizes.items())
        if not taking or any(x.is_last for x in taking) or not is_small:
            return bool(taking)
        return self.chain.run(self._ones(sizes), Seeds(0)) is not None

    def _shapes(self, sizes: Sizes) -> list[Shape]:
        return [x.shape(list(sizes.values())) for x in self._interface.inputs]

    def _ones(self, sizes: Sizes) -> list[Array]:
        shapes, inputs = self._shapes(sizes), self._model.description.inputs
        if any(math.prod(x) > _LARGEST_EXAMPLE for x in shapes):
            raise ValueError(f"an input has more than {_LARGEST_EXAMPLE} elements")
        return [x.checked(np.ones(shape, x.dtype)) for x, shape in zip(inputs, shapes, strict=True)]

    def _add(self, sizes: Sizes, choices: list[bool]) -> None:
        """`choices` has the truths to force, in order. Those that are met after them are added."""
        met = itertools.count()

        def pin(task: Task, values: Array) -> Array:
            if values.dtype != bool or values.size != 1:
                raise NotImplementedError(
                    f"the {task.node} takes values for constants, so only a session can run it"
                )
            if (number := next(met)) == len(choices):
                choices.append(bool(values.item()))
            return np.full_like(values, choices[number])

        inputs = self._model.description.inputs
        trace = self._model.trace(inputs, self._ones(sizes), Seeds(0), self.chain, pin)
        self.chain = self.chain.with_way(trace.links)
