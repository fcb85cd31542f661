"""Moves the rotary turn of queries and keys into paged attention, which reads them anyway."""

from collections.abc import Iterator

from matmill.ir import operators as op
from matmill.ir.graph import Operand, Operation
from matmill.ir.rewrites.patterns import Bound, Pattern, View, call, matches, operation, product

_ALL = slice(None)


def _half(is_second: bool) -> Pattern:
    """Of "x", along its last axis."""

    def is_half(found: Operation) -> bool:
        (x, entries), depth = found.inputs, found.inputs[0].example[-1]
        if len(entries) != x.ndim or entries[:-1] != (_ALL,) * (x.ndim - 1):
            return False
        last, wanted = entries[-1], range(depth)[depth // 2 * is_second :][: depth // 2]
        ends = (last.start, last.stop, last.step) if type(last) is slice else (last,)
        is_constant = type(last) is slice and all(y is None or type(y) is int for y in ends)
        return is_constant and not depth % 2 and range(depth)[last] == wanted

    return operation((op.Index,), is_half, "x")


def _joins_two_rows(found: Operation) -> bool:
    return len(found.inputs) == 2 and found.operator.axis in (-1, found.inputs[0].ndim - 1)


_EXCHANGED = operation(
    (op.Concatenate,), _joins_two_rows, call("negative", _half(True)), _half(False)
)
_TURNED = call("add", product(1, "x", "cos"), product(1, _EXCHANGED, "sin"))


def with_rotations(found: Operation, view: View) -> Operation:
    """`found` is a `PagedAttention`."""
    cache, q, k, *others, rotations = found.inputs
    queries, keys = (next(_turns(view, x), None) for x in (q, k))
    if rotations or not (queries and keys):
        return found
    angles = tuple(x[name] for x in (queries, keys) for name in ("cos", "sin"))
    return found._replace(inputs=(cache, queries["x"], keys["x"], *others, angles))


def _turns(view: View, heads: Operand) -> Iterator[Bound]:
    """The angles must be the same for all heads."""
    wanted = (*[1] * (heads.ndim - 2), *heads.example[-2:])
    for bound in matches(_TURNED, view, heads, {}):
        if (
            bound["x"].example == heads.example
            and bound["cos"].example == bound["sin"].example == wanted
        ):
            yield bound
