"""What a function is given while it is traced: stand-ins that record what is done to them."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np

from matmill.api.matmul import matmul
from matmill.arguments import Deferred, as_array
from matmill.formats.elements import DType
from matmill.frontends.numpy import rules
from matmill.frontends.numpy.trees import flatten, unflatten
from matmill.ops.fusion.graph import Node
from matmill.ops.fusion.recorder import PYTHON_NUMBERS, Recorder
from matmill.weights.packed import Packed


class Untraceable(Exception):
    """The whole function has to run as it is written."""


class BranchError(TypeError):
    pass


def is_traced(value: Any) -> bool:
    return type(value) is Traced


def is_value(value: Any) -> bool:
    """Whether a trace can stand for `value`."""
    return type(value) in (np.ndarray, Packed, *PYTHON_NUMBERS) or issubclass(
        type(value), np.generic
    )


def node_of(recorder: Recorder, value: Any) -> Node:
    if not is_traced(value):
        return recorder.leaf("constant", value if is_value(value) else as_array(value))
    if value._recorder is not recorder:
        raise Untraceable("it uses a value from another trace")
    node: Node = value._node
    return node


class Traced(Deferred):
    """An array, a `Packed` or a number."""

    __array_priority__ = 100

    def __init__(self, recorder: Recorder, node: Node) -> None:
        self._recorder, self._node = recorder, node
        #: Whether NumPy has seen it, and so might have made a view of it.
        self._exposed = not node.fusable

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._recorder.type_of(self._node)  # For the function's own `isinstance`.

    def __repr__(self) -> str:
        return f"<traced {self.__class__.__name__}>"

    # Calls

    def defer(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        options = {
            name: value for name, value in options.items() if value is not None or name != "out"
        }
        if "out" in options:
            raise Untraceable("it writes into an array")
        leaves, structure = flatten((arguments, options))
        places = [i for i, x in enumerate(leaves) if is_traced(x) or type(x) is np.ndarray]
        to_node = partial(node_of, self._recorder)
        nodes = [to_node(leaves[place]) for place in places]
        fusable = not self._recorder.static.issuperset(nodes) or function is rules.primitive
        if fusable and (node := rules.fused(self._recorder, to_node, function, arguments, options)):
            return Traced(self._recorder, node)
        for place in places:
            if is_traced(leaves[place]):
                leaves[place]._exposed = True
            leaves[place] = None

        def call(*values: Any) -> Any:
            filled = leaves.copy()
            for place, value in zip(places, values, strict=True):
                filled[place] = value
            positional, named = unflatten(filled, structure)
            return function(*positional, **named)

        name = getattr(function, "__name__", "a call")
        return self._wrapped(self._recorder.call(call, nodes, name))

    def _wrapped(self, node: Node) -> Any:
        value = self._recorder.value(node)
        if is_value(value):
            return Traced(self._recorder, node)
        if isinstance(value, tuple | list):
            items = [self._wrapped(self._recorder.item(node, i)) for i in range(len(value))]
            self._recorder.guards.append(node)  # Its length is checked when it runs.
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if value is None or isinstance(value, np.dtype | str):
            return self._recorder.guard(node)
        raise Untraceable(f"it makes a {type(value).__name__} of an array")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at":
            raise Untraceable("it writes into an array")
        if ufunc is np.matmul and method == "__call__" and options.keys() <= {"dtype"}:
            return self.defer(matmul, *inputs, **options)
        return self.defer(
            ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options
        )

    def __array_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if function in (np.shape, np.ndim, np.size) and len(arguments) == 1 and not options:
            return getattr(self, function.__name__)
        return self.defer(function, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self.__class__, name)
        if callable(attribute):
            return partial(self.defer, attribute, self)

        def read(value: Any) -> Any:
            return getattr(value, name)

        read.__name__ = f".{name}"
        return self.defer(read, self)

    # What is known without the values

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def shape(self) -> Any:
        return self._wrapped(self._recorder.shape(self._node))

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    # What needs them

    def _concrete(self, convert: Callable[[Any], Any]) -> Any:
        """The trace then holds only for arguments that give the same."""
        if self._node in self._recorder.static:
            return self._recorder.guard(self._recorder.call(convert, [self._node]))
        if convert is bool:
            raise BranchError(
                "fuse: the function branches on an array's value, which is not known when it is "
                "traced. Use np.where, or branch outside the function"
            )
        raise Untraceable("it takes the values out of an array")

    def __bool__(self) -> bool:
        return bool(self._concrete(bool))

    def __index__(self) -> int:
        return int(self._concrete(operator.index))

    def __int__(self) -> int:
        return int(self._concrete(int))

    def __float__(self) -> float:
        return float(self._concrete(float))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self._concrete(lambda value: value), dtype)

    def __hash__(self) -> int:
        return hash(self._concrete(lambda value: value))

    # Operators. The arithmetic ones are added below.

    def __getitem__(self, index: Any) -> Any:
        return self.defer(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise Untraceable("it writes into an array")

    def _update(self, result: Any) -> Any:
        """`self op= other`, which is a new value under the old name if nobody can tell."""
        if self.__class__ is not np.ndarray:
            return result
        if self._exposed or result.ndim != self.ndim:
            raise Untraceable("it writes into an array")
        if result.dtype != self.dtype:
            result = result.astype(self.dtype, casting="same_kind")
        self._node, self._exposed = result._node, result._exposed
        return self


def _add_operators(name: str) -> None:
    function = matmul if name == "matmul" else getattr(operator, f"__{name}__")
    methods: dict[str, Callable[..., Any]] = {
        f"__{name}__": lambda self, *other: self.defer(function, self, *other)
    }
    if hasattr(operator, f"__i{name}__"):
        methods[f"__r{name}__"] = lambda self, other: self.defer(function, other, self)
        methods[f"__i{name}__"] = lambda self, other: self._update(
            self.defer(function, self, other)
        )
    for method, body in methods.items():
        setattr(Traced, method, body)


for _name in (*rules.OPERATORS, "matmul", "pow", "floordiv", "mod"):
    _add_operators(_name)
