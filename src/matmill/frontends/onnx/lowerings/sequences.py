"""Lowerings of sequences and optionals, which exist only while a model is translated."""

from collections.abc import Callable
from typing import Any

from matmill.frontends.onnx.lowerings.arranging import checked_split
from matmill.frontends.onnx.site import Site, axis_of
from matmill.frontends.onnx.tensors import Known, Tensor
from matmill.layout.axes import ceil_div
from matmill.layout.sizes import minimum

#: Each tensor of a sequence takes steps of its own.
_LONGEST = 100_000


def _place(site: Site, sequence: list[Tensor], position: Tensor, last: int) -> int:
    place: int = last if position is None else site.constant(position)
    if not -len(sequence) <= place <= last or last < 0:
        raise ValueError(f"a sequence of {len(sequence)} has no position {place}")
    return place + len(sequence) * (place < 0)


def _insert(site: Site, sequence: list[Tensor], x: Tensor, position: Tensor = None) -> list[Tensor]:
    place = _place(site, sequence, position, len(sequence))
    return [*sequence[:place], x, *sequence[place:]]


def _erase(site: Site, sequence: list[Tensor], position: Tensor = None) -> list[Tensor]:
    place = _place(site, sequence, position, len(sequence) - 1)
    return [*sequence[:place], *sequence[place + 1 :]]


def _split(
    site: Site, x: Tensor, split: Tensor = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    (lengths,) = site.sizes(split)
    if split is not None and split.ndim:
        return checked_split(site, x, axis, lengths)
    each, length = int(lengths[0]) if lengths else 1, x.shape[axis_of(x, axis)]
    if each < 1 or (count := int(ceil_div(length, each))) > _LONGEST:
        raise ValueError(f"it makes parts of {each}, or more than {_LONGEST} of them")
    if split is None and not keepdims:
        return [site.along(x, axis, number) for number in range(count)]
    return site.split(x, axis, [minimum(each, length - each * number) for number in range(count)])


def _concatenate(site: Site, sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return (site.stack if new_axis else site.concatenate)(sequence, axis)


def _element(site: Site, optional: Tensor) -> Tensor:
    if optional is None:
        raise ValueError("its optional is empty")
    return optional


LOWERINGS: dict[str, Callable[..., Any]] = {
    "SequenceEmpty": lambda site, *, dtype=1: [],
    "SequenceConstruct": lambda site, *xs: list(xs),
    "SequenceLength": lambda site, sequence: Known.of_sizes(len(sequence)),
    "SequenceAt": lambda site, xs, position: xs[_place(site, xs, position, len(xs) - 1)],
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SplitToSequence": _split,
    "ConcatFromSequence": _concatenate,
    "Optional": lambda site, x=None, *, type=None: x,
    "OptionalHasElement": lambda site, x=None: Known(x is not None),
    "OptionalGetElement": _element,
}
