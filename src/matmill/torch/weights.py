"""A layer's packed weight, and its bytes as a tensor, which is all that an operator can take."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes

from matmill.api.conv import pack_conv
from matmill.api.permute import permute
from matmill.arguments import as_array, tensor_as_array
from matmill.formats.elements import Array
from matmill.layout.axes import Shape, compact_strides
from matmill.layout.overlap import strided
from matmill.lazy import lazy
from matmill.torch.arrays import as_tensor, share_threads
from matmill.torch.pickles import unpickle, unpickles
from matmill.typing import ElementFormat, Format, Narrowing
from matmill.weights.pack import pack
from matmill.weights.packed import Packed, for_this_machine, from_buffer
from matmill.weights.packed_conv import PackedConv

AnyPacked: TypeAlias = Packed | PackedConv

#: By the address of their bytes.
_in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@unpickles("form")
class Form(NamedTuple):
    """How a layer has its weight."""

    #: "nk" or "kn" for a matrix or a stack of them, or else "conv".
    layout: str
    shape: Shape
    groups: int = 1

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, ("form", *self)

    def channels_in(
        self, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> list[int] | None:
        """For a (k, n) view of some outputs of one matrix: that matrix, the first, and how many."""
        if self.layout == "conv" or not all(self.shape):
            return None
        rows, columns = self.shape[-2:]
        depth, lines, steps = rows, columns, (columns, 1)
        if self.layout == "nk":
            depth, lines, steps = columns, rows, (1, columns)
        matrix, rest = divmod(offset, rows * columns)
        first, skew = divmod(rest, steps[1])
        in_step = all(n == 1 or a == b for n, a, b in zip(shape, strides, steps, strict=True))
        if skew or not in_step or shape[0] != depth or first + shape[1] > lines:
            return None
        return [matrix, first, shape[1]]


@unpickles("weight")
class Weight:
    """A packed parameter and all its views share one of these, and so see it repacked."""

    _bias: tuple[Any, Any, Any] = None, None, None

    def __init__(self, form: Form, packed: AnyPacked) -> None:
        self.form, self.packed = form, packed
        share_threads()

    @property
    def matrices(self) -> Packed:
        return self.packed.matrix if isinstance(self.packed, PackedConv) else self.packed

    @lazy
    def codes(self) -> torch.Tensor:
        """Nothing may write to it, though PyTorch has no way to say so."""
        memory = self.matrices._bytes
        with torch.inference_mode(False), torch._C._DisableTorchDispatch():
            codes = torch.from_numpy(strided(memory, memory.shape, (1,), memory.dtype, 0, True))
            _in_use[codes.data_ptr()] = self.packed
        return codes

    @property
    def recipe(self) -> "Recipe":
        format = cast(Format | None, self.matrices.format)  # `pack` refuses an imported one.
        return Recipe(self.form, format, self.matrices.activations)

    def bias_array(self, bias: torch.Tensor) -> Array:
        """The layer's bias. Asking PyTorch for its memory takes as long as a small product."""
        tensor, known, array = self._bias
        layout = bias.data_ptr(), bias.shape, bias.stride(), bias.dtype, bias.is_neg()
        if tensor is not bias or known != layout:
            self._bias = _, _, array = bias, layout, tensor_as_array(bias)
        result: Array = array
        return result

    def with_activations(self, mode: Narrowing | None) -> "Weight":
        if not mode or mode == self.packed.activations:
            return self
        matrices = self_describing(self.matrices.with_activations(mode))
        if isinstance(self.packed, PackedConv):
            return Weight(self.form, PackedConv(self.packed.shape, matrices, self.packed.algorithm))
        return Weight(self.form, matrices)

    @lazy
    def _mirrors(self) -> weakref.WeakValueDictionary[int, torch.Tensor]:
        return weakref.WeakValueDictionary()

    def mirror(self, dtype: torch.dtype) -> torch.Tensor:
        """The values in plain memory, which is filled again whenever the weight is repacked."""
        with torch.inference_mode(False), _disable_current_modes():
            memory = unpacked(self.packed, self.form.layout, dtype)
        self._mirrors[id(memory)] = memory
        return memory

    def become(self, other: "Weight") -> None:
        self.__dict__ = {"form": other.form, "packed": other.packed, "_mirrors": self._mirrors}
        for memory in self._mirrors.values():
            memory.copy_(unpacked(self.packed, self.form.layout, memory.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, ("weight", self.form, self.packed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Read released pickles too. Those of the first release have the parts of the form."""
        form = state.get("form") or Form(state["_layout"], tuple(state["shape"]))
        self.form, self.packed = form, state["packed"]
        share_threads()


@unpickles("recipe")
class Recipe(NamedTuple):
    """How a weight is to be packed."""

    form: Form
    format: Format | None
    activations: Narrowing | None

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, ("recipe", *self)

    def follow(self, values: torch.Tensor) -> Weight:
        """The values may have other lengths than the form."""
        layout, shape, groups = self.form
        if values.ndim != len(shape):
            raise ValueError(f"the new weight has shape {values.shape}, not {shape}")
        array, form = as_array(values), Form(layout, tuple(values.shape), groups)
        if layout == "conv":
            format = cast(ElementFormat | None, self.format)  # It refuses any other.
            packed = pack_conv(
                array, format, groups=groups, algorithm="auto", activations=self.activations
            )
            return Weight(form, packed)
        matrices = array.mT if layout == "nk" else array
        return Weight(form, pack(matrices, self.format, activations=self.activations))


class Codes(NamedTuple):
    """What is left of a `Weight` when PyTorch takes a tensor apart, perhaps to trace it."""

    form: Form
    codes: torch.Tensor


def packed_in(codes: torch.Tensor, conv_shape: Sequence[int] | None = None) -> Any:
    """What has those bytes. They may have come from another process."""
    if known := _in_use.get(codes.data_ptr()):
        return known
    packed = for_this_machine(from_buffer(codes.numpy()))
    return packed if conv_shape is None else PackedConv(tuple(conv_shape), packed, "auto")


def self_describing(packed: Packed) -> Packed:
    """A copy whose bytes start with its own header, as `packed_in` needs."""
    return for_this_machine(from_buffer(packed.tobytes()))


def some_channels(packed: Packed, matrix: int, first: int, count: int) -> Packed:
    packed = packed[matrix] if packed.ndim > 2 else packed
    return packed if count == packed.shape[1] else packed[:, first : first + count]


def unpacked(packed: AnyPacked, layout: str, dtype: torch.dtype) -> torch.Tensor:
    """The values that the kernels multiply by, as the layer has them."""
    values: Array = packed.unpack()
    values = values.mT if layout == "nk" else values
    return as_tensor(permute(values, tuple(range(values.ndim)))).to(dtype)


def dense_steps(shape: Sequence[int]) -> Shape:
    """The strides of a contiguous tensor."""
    return compact_strides(tuple(max(n, 1) for n in shape), 1)
