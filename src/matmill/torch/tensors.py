"""`PackedTensor`, a packed weight among a model's parameters, and snapshots of its values."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from matmill.torch.pickles import unpickle, unpickles
from matmill.torch.shortcuts import SHORTCUTS, dense, is_whole
from matmill.torch.weights import Codes, Form, Weight, dense_steps, packed_in

_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
aten = torch.ops.aten

#: Views that change the values, and not which of them are seen.
_REINTERPRETING = (aten.view.dtype, aten._neg_view.default)
#: Their results are new tensors, which may be written.
_CONVERSIONS = frozenset("to type type_as half bfloat16 float double".split())
#: They read memory behind the dispatcher's back, and so get a snapshot.
_READERS = frozenset("numpy tolist __array__".split())
_ADDRESSES = frozenset("data_ptr const_data_ptr __dlpack__".split())


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "a packed weight cannot change in place: assign to the layer's weight, or change a clone()"
    )


class Snapshot(torch.Tensor):
    """A read-only copy of a weight. A write to it could not reach the model, and so raises."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            given = [x for x in tree_leaves((arguments, options)) if type(x) is cls]
            versions = [x._version for x in given]
            result = function(*arguments, **options or {})
            if versions != [x._version for x in given]:
                refuse_write()
            return tree_map(lambda x: _guarded(x, given), result, is_leaf=_is_size)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy belongs to no model, so it is a plain tensor."""
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()


def _is_size(x: Any) -> bool:
    return type(x) is torch.Size


def _guarded(result: Any, sources: list[Snapshot]) -> Any:
    if type(result) is np.ndarray and not result.flags.owndata:
        result.flags.writeable = False
    if type(result) is torch.Tensor and any(_is_alias(result, x) for x in sources):
        return result.as_subclass(Snapshot)
    return result


class PackedTensor(Tensor):
    """A tensor that reads as the values that the kernels multiply by. So do its views.

    Products, look-ups and convolutions use it as it is, and other operators unpack it. The only
    write that it takes is one of all its values, which are then packed.
    """

    _weight: Any
    _memory: Tensor | None
    #: The layout, if it is all of one layer's matrix or filters.
    _whole_as: str | None
    #: What it is besides its codes and its shape. A compiled model asks for it on every call.
    _context: tuple[Form, torch.dtype, int]

    @staticmethod
    def __new__(
        cls,
        weight: Weight | Codes,
        dtype: torch.dtype,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        offset: Any = 0,
        memory: Tensor | None = None,
    ) -> "PackedTensor":
        """`memory` has all the weight's values, for whoever takes it from under this tensor."""
        layout, whole, _ = weight.form
        shape = whole if shape is None else shape
        strides = dense_steps(shape) if strides is None else strides
        with torch._C._InferenceMode(False):  # A view of a parameter must count its versions.
            if memory is None:
                tensor: PackedTensor = Tensor._make_wrapper_subclass(
                    cls, shape, strides, offset, dtype=dtype, device=torch.device("cpu")
                )
                torch._C._set_throw_on_mutable_data_ptr(tensor)  # Or C++ would get a null pointer.
            else:
                tensor = Tensor._make_subclass(cls, memory.as_strided(shape, strides, offset))
        tensor._memory = memory
        is_all = tuple(shape) == whole and tuple(strides) == dense_steps(whole)
        tensor._weight, tensor._context = weight, (weight.form, dtype, offset)
        tensor._whole_as = layout if is_all and (layout == "conv" or len(whole) == 2) else None
        return tensor

    @property
    def _codes(self) -> Tensor:
        codes: Tensor = self._weight.codes
        return codes

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_codes"], self._context

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> "PackedTensor":
        (form, dtype, offset), codes = context, inner["_codes"]
        weight: Weight | Codes = Codes(form, codes)
        if type(codes) is Tensor and codes.is_cpu:
            weight = Weight(form, packed_in(codes, form.shape if form.layout == "conv" else None))
        return PackedTensor(weight, dtype, shape, strides, offset)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        """Having this method also keeps `nn.Transformer` off its fast path, which would unpack."""
        if torch._C._get_tracing_state():
            raise RuntimeError(
                "torch.jit.trace, and the ONNX export that uses it, cannot record a packed weight: "
                "trace the model before it is optimized, or use torch.export"
            )
        name, options = getattr(function, "__name__", ""), options or {}
        if name in _ADDRESSES:
            _refuse_memory()
        if name in _READERS:
            return function(arguments[0].snapshot(), *arguments[1:], **options)
        if name == "__format__" and not arguments[0].ndim:
            return format(arguments[0].item(), *arguments[1:])
        if name == "__setitem__" and type(arguments[0]) is cls:
            refuse_write()
        with torch._C.DisableTorchFunctionSubclass():
            if name == "__set__" and function.__self__.__name__ == "data":
                return _set_data(*arguments)
            if name == "__get__" and function.__self__.__name__ == "data":
                return _data_of(*arguments)
            result = function(*arguments, **options)
            if name in _CONVERSIONS and type(result) is cls and result is not arguments[0]:
                return result.clone()
            return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _dispatch(operator, arguments, options or {})

    def retyped(self, dtype: torch.dtype) -> "PackedTensor":
        """The same codes, which products read as before."""
        return PackedTensor(self._weight, dtype, self.shape, self.stride(), self.storage_offset())

    def snapshot(self) -> Snapshot:
        """One tensor for all tied layers, for as long as somebody holds it."""
        key, known = (self._weight.packed, self.dtype), vars(self).get("_snapshot")
        values = known[1]() if known and known[0] == key else None
        if values is None or values._version:
            with torch.inference_mode(False), torch.no_grad():
                values = self.clone().as_subclass(Snapshot)
            self._snapshot = key, weakref.ref(values)
        return values

    def share_memory_(self) -> "PackedTensor":
        """Other processes get copies, and none can write to its own."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        geometry = self.dtype, tuple(self.shape), self.stride(), self.storage_offset()
        flags = isinstance(self, nn.Parameter), self.requires_grad
        return unpickle, ("tensor", self._weight, geometry, *flags)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _, (_, weight, *rest) = self.__reduce_ex__(None)
        if type(weight) is Weight:  # The bytes never change, so copies share them.
            memo.setdefault(id(weight.packed), weight.packed)
        return _restore(copy.deepcopy(weight, memo), *rest)

    def __repr__(self) -> str:  # type: ignore[override]
        packed = getattr(self._weight, "packed", None)
        about = f"dtype={self.dtype}, format={packed and packed.format!r}"
        return f"PackedTensor(shape={tuple(self.shape)}, {about})"


def as_parameter(tensor: PackedTensor, requires_grad: bool) -> PackedTensor:
    """Gradients can pass it by, to reach an adapter, say. Asking for its own raises."""
    with torch.inference_mode(False):
        parameter: Any = nn.Parameter(tensor)
        parameter.register_hook(_refuse_gradient)
        parameter.requires_grad_(requires_grad)
    result: PackedTensor = parameter
    return result


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise RuntimeError(
        "packed weights are for inference only, and have no gradient: "
        "freeze them with requires_grad_(False) to train the rest"
    )


def _refuse_memory() -> NoReturn:
    raise RuntimeError("a packed weight has no values in memory: take its clone()")


@unpickles("tensor")
def _restore(weight: Weight, geometry: Any, is_parameter: bool, requires_grad: bool) -> Tensor:
    """Released pickles name it."""
    tensor = PackedTensor(weight, *geometry)
    return as_parameter(tensor, requires_grad) if is_parameter else tensor


def _data_of(tensor: PackedTensor) -> Tensor:
    """`plain.data = tensor.data` takes over its memory, and asks nobody. So there must be some."""
    weight, dtype = tensor._weight, tensor.dtype
    if type(weight) is not Weight:
        return tensor.data
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    return PackedTensor(weight, dtype, *geometry, weight.mirror(dtype))


def _set_data(tensor: Tensor, values: Tensor) -> None:
    """`tensor.data = values`, where at least one is packed."""
    if type(tensor) is not PackedTensor:
        tensor.data = values.detach().clone()
        return
    if type(values) is not PackedTensor:
        values = PackedTensor(tensor._weight.recipe.follow(values), values.dtype)
    tensor.data = values = values.retyped(values.dtype)  # Without any memory.
    for name in ("_weight", "_whole_as", "_context", "_memory"):
        setattr(tensor, name, getattr(values, name))


def _dispatch(operator: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    shortcut = SHORTCUTS.get(operator.name())
    if shortcut and (result := shortcut(*arguments, **options)) is not None:
        return result
    if operator is aten._to_copy.default and _only_retypes(*arguments, **options):
        return arguments[0].retyped(options["dtype"])
    if (result := operator.decompose(*arguments, **options)) is not NotImplemented:
        return result
    if operator.is_view and type(arguments[0]) is PackedTensor:
        return _viewed(operator, *arguments, **options)
    if operator is aten.copy_.default and type(arguments[0]) is PackedTensor:
        return _overwritten(*arguments[:2])
    named = operator._schema.arguments
    given = {**dict(zip([x.name for x in named], arguments, strict=False)), **options}
    written = [given.get(x.name) for x in named if x.alias_info and x.alias_info.is_write]
    if any(type(x) is PackedTensor for x in tree_leaves(written)):
        refuse_write()
    if operator.overloadpacket is aten.set_:  # The other tensor would be a view of a copy.
        refuse_write()
    arguments, options = tree_map_only(PackedTensor, dense, (arguments, options))
    return operator(*arguments, **options)


def _only_retypes(tensor: Tensor, dtype: torch.dtype | None = None, **rest: Any) -> bool:
    """Whether the call only changes the type, as autocast does before each product."""
    return dtype is not None and dtype.is_floating_point and not rest


def _viewed(operator: Any, tensor: PackedTensor, *arguments: Any, **options: Any) -> Any:
    if operator in _REINTERPRETING:
        _refuse_memory()
    form: Form = tensor._weight.form
    with torch._C._DisableTorchDispatch():
        whole = torch.empty(form.shape, device="meta")
        model = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        views = operator(model, *arguments, **options)

    def like(x: Tensor) -> PackedTensor:
        geometry = x.shape, x.stride(), x.storage_offset()
        return PackedTensor(tensor._weight, tensor.dtype, *geometry, tensor._memory)

    return like(views) if isinstance(views, Tensor) else list(map(like, views))


def _overwritten(tensor: PackedTensor, values: Tensor) -> Tensor:
    weight = tensor._weight
    if type(weight) is not Weight or not is_whole(tensor, weight):
        refuse_write()
    if not (type(values) is PackedTensor and values._weight is weight and is_whole(values, weight)):
        weight.become(weight.recipe.follow(values.to("cpu", tensor.dtype).expand(tensor.shape)))
    return tensor
