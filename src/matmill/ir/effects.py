"""What an operation does besides giving results, and the removal of those that do nothing."""

from collections.abc import Sequence
from typing import Any

from matmill.ir import operators as op
from matmill.ir.graph import Operand, Operation, Region, Value, leaves_of

#: For each operator that may store into an operand, the place of that.
_DESTINATIONS = {op.Assign: 0, op.PutAlong: 0, op.Store: 0}
_DESTINATIONS |= {op.MatMul: 2, op.Einsum: 1, op.Attention: 6, op.PagedAttention: 0}
#: These raise nothing at run time. Any other is kept.
_PURE = {
    op.Elementwise, op.Clip, op.Reduce, op.Softmax, op.MatMul, op.MatMulOperator, op.Conv,
    op.Transpose, op.Reshape, op.Broadcast, op.Concatenate, op.FromNumber, op.Iota, op.Pad,
    op.Scan, op.While, op.If,
}  # fmt: skip


def destination_of(operation: Operation) -> Any:
    place = _DESTINATIONS.get(type(operation.operator))
    return None if place is None else operation.inputs[place]


def without_dead(operations: Sequence[Operation], results: Operand) -> tuple[Operation, ...]:
    """The graph's sizes must be `Formula`s, so that a use of a length is a use of its value."""
    used, kept = set(_numbers_in(results)), []
    for operator, inputs, outputs in reversed(operations):
        pruned = (
            x._replace(operations=without_dead(x.operations, x.results)) if type(x) is Region else x
            for x in inputs
        )
        operation = Operation(operator, tuple(pruned), outputs)
        if any(x.number in used for x in outputs) or not _is_pure(operation):
            used.update(_numbers_in(operation.inputs))
            kept.append(operation)
    return tuple(reversed(kept))


def _numbers_in(x: Operand) -> list[int]:
    return [y.number for y in leaves_of(x) if type(y) is Value]


def _is_pure(operation: Operation) -> bool:
    operator, inputs, _ = operation
    if type(operator) in (op.Index, op.Power):  # An array of indices or of exponents is checked.
        return Value not in map(type, inputs[1] if type(inputs[1]) is tuple else inputs[1:])
    inner = (y for x in inputs if type(x) is Region for y in x.operations)
    return type(operator) in _PURE and not destination_of(operation) and all(map(_is_pure, inner))
