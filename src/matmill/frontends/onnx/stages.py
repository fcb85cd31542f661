"""The stage that is being translated, and what one stage hands on to the next."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import ArrayType, BufferGraph
from matmill.compiler.builder import Builder
from matmill.formats.elements import Array, DType
from matmill.frontends.exporting.folding import TracedGraph, folded
from matmill.frontends.exporting.weights import WeightPool
from matmill.frontends.onnx.packing import Packer
from matmill.frontends.onnx.tensors import Coded, Known, Quantization, Tensor
from matmill.ir.graph import Value
from matmill.ir.promotion import INDEX
from matmill.ir.stored import writer
from matmill.layout.axes import Shape, dense_strides
from matmill.layout.sizes import Dim, hint, symbols_in
from matmill.program.chain import SEEDS, ReadSize, Source
from matmill.program.files import Contents, Variant
from matmill.program.interface import Input, Interface, Port, Symbol, Varying
from matmill.weights.packed import Packed

_BYTE = np.dtype(np.uint8)


class Length:
    """One that varies. Each stage that meets it has a symbol for it."""

    def __init__(self, name: str, example: int) -> None:
        self.name, self.example = name, example


class Handed(NamedTuple):
    """An array in a slot of the chain."""

    source: Source
    dtype: DType
    axes: tuple[int | Length, ...]
    #: The type that its bytes stand for, if it is `Coded`.
    coded: DType | None = None


class HandedSize(NamedTuple):
    read: ReadSize
    magnitude: Length


class HandedSizes(NamedTuple):
    """A `Known` with formulas."""

    elements: Sequence[int | HandedSize]
    shape: Shape
    dtype: DType


class OpenStage:
    def __init__(self, packer: Packer, first_slot: int, draws: dict[Hashable, int]) -> None:
        """Its outputs get the slots from `first_slot` on. `draws` numbers the random nodes."""
        self.ir, self.packer, self._first_slot = Builder(BufferGraph(0)), packer, first_slot
        #: By the id of a value that `DequantizeLinear` has made: that value, and its parts.
        self.dequantized: dict[int, tuple[Value, Quantization]] = {}
        #: By the id of a mask in the region that is open: the mask, and what has been made of it.
        self.of_masks: dict[int, list[Any]] = {}
        #: The counters of the loops that are open. Random numbers differ by them.
        self.turns: list[Value] = []
        self.draws = draws
        self._inputs: dict[Source, tuple[Value, Handed]] = {}
        self._held: dict[int, tuple[Value, Any]] = {}
        self._symbols: dict[Length, Dim] = {}
        #: By the ids of formulas and of values.
        self._lengths: dict[int, Length] = {}
        self._handed: dict[int, Any] = {}
        self._outputs: list[Any] = []

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(self._inputs)

    def held(self, constant: Array | Packed) -> Value:
        if id(constant) not in self._held:
            x: Any = constant
            kind = x._header if type(x) is Packed else ArrayType(x.shape, x.strides, x.dtype, False)
            value = self.ir.input(kind)
            value.assume_shape(x.shape)
            self._held[id(x)] = value, x
        return self._held[id(constant)][0]

    def factor(self, w: Any) -> Any:
        """The right side of a product, packed if the format asks for that."""
        packed = self.packer.matrix(w.array) if isinstance(w, Known) and not w.is_symbolic else w
        return self.held(packed) if type(packed) is Packed else w

    def seeds(self) -> Value:
        return self._input(Handed(SEEDS, INDEX, (2,)))

    @contextmanager
    def within_turn(self, counter: Value) -> Iterator[None]:
        self.turns.append(counter)
        try:
            yield
        finally:
            self.turns.pop()

    def is_of_inputs(self, size: int) -> bool:
        return all(id(symbol) in self._lengths for symbol in symbols_in(size))

    # Taking over

    def resumed(self, x: Any) -> Tensor:
        """What an earlier stage has handed on, as a tensor of this one."""
        match x:
            case Handed():
                return Coded(self._input(x), x.coded) if x.coded else self._input(x)
            case HandedSizes(elements, shape, dtype):
                return Known(
                    np.array(list(map(self._size, elements)), object).reshape(shape), dtype
                )
            case list():
                return list(map(self.resumed, x))
        return x

    def _size(self, x: int | HandedSize) -> int:
        if not isinstance(x, HandedSize):
            return x
        if x.magnitude not in self._symbols:
            self._input(Handed(x.read, _BYTE, (x.magnitude, 0)))
        size: int = self._symbols[x.magnitude] * x.read.sign
        return size

    def _input(self, x: Handed) -> Value:
        if x.source not in self._inputs:
            example = tuple(n if isinstance(n, int) else n.example for n in x.axes)
            strides = dense_strides(example, x.dtype.itemsize)
            value = self.ir.input(ArrayType(example, strides, x.dtype, False))
            for axis, n in enumerate(x.axes):
                if isinstance(n, Length) and n not in self._symbols:
                    self._symbols[n] = self.ir.graph.length(value, axis, n.example)
                    self._lengths[id(self._symbols[n])] = n
            value.assume_shape(tuple(self._symbols.get(n, n) for n in x.axes))  # type: ignore[arg-type]
            self._inputs[x.source], self._handed[id(value)] = (value, x), x._replace(coded=None)
        return self._inputs[x.source][0]

    # Handing on

    def handed(self, x: Any) -> Any:
        """A tensor in the form that outlives this stage. It becomes an output if it must."""
        if type(x) is list:
            return list(map(self.handed, x))
        if type(x) is Coded:
            return self.handed(x.codes)._replace(coded=x.dtype)
        if type(x) is Known and x.is_symbolic:
            return HandedSizes(list(map(self._handed_size, x.array.flat)), x.shape, x.dtype)
        if type(x) is Value and id(x) not in self._handed:
            axes = tuple(self.length(n) if type(n) is Dim else n for n in x.shape)
            self._handed[id(x)] = Handed(self.output(x), x.dtype, axes)
        return self._handed[id(x)] if type(x) is Value else x

    def _handed_size(self, size: int) -> int | HandedSize:
        if type(size) is not Dim:
            return size
        if id(size) not in self._handed:
            sign = -1 if size.hint < 0 else 1
            self._handed[id(size)] = HandedSize(
                ReadSize(self.output(size), 0, sign), self.length(size * sign)
            )
        return self._handed[id(size)]  # type: ignore[no-any-return]

    def length(self, size: int) -> Length:
        name = f"size_{self._first_slot}_{len(self._lengths)}"
        return self._lengths.setdefault(id(size), Length(name, hint(size)))

    def output(self, x: Any) -> int:
        """Add a value or a size. It gives the slot."""
        self._outputs.append(x)
        return self._first_slot + len(self._outputs) - 1

    def closed(self, intern: Callable[[Any], Any]) -> Contents:
        """`intern` gives the copy of a weight that other stages have already, if any."""
        outputs = {f"output_{i}": x for i, x in enumerate(self._outputs or [0])}
        lengths = {x: number for number, x in enumerate(self._symbols)}
        inputs = tuple(
            Input(
                f"input_{i}",
                x.dtype,
                tuple(n if isinstance(n, int) else Varying(lengths[n]) for n in x.axes),
            )
            for i, (_, x) in enumerate(self._inputs.values())
        )
        ports = tuple(self._ports(outputs))
        symbols = tuple(Symbol(x.name) for x in lengths)
        interface = Interface(inputs, symbols, ports, list(range(len(ports))))
        values = [value for value, _ in self._inputs.values()]
        held = {value.number: x for value, x in self._held.values()}
        pool = WeightPool("auto")
        graph = folded(TracedGraph(self.ir, values, held, outputs, None), interface, {}, pool)
        text = writer.write([*graph.inputs, *pool.values], graph.operations, graph.outputs)
        variant = Variant(text, tuple(x.example for x in lengths))
        return Contents(
            interface,
            [variant],
            [x if x is None else intern(x) for x in pool.weights],
            pool.filters,
        )

    def _ports(self, outputs: dict[str, Any]) -> Iterator[Port]:
        for name, x in outputs.items():
            dtype, shape = (x.dtype, x.shape) if type(x) is Value else (INDEX, ())
            yield Port(
                name, dtype, tuple(self.length(n).name if type(n) is Dim else n for n in shape)
            )
