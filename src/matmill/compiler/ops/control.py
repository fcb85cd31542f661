"""Loops and branches. Their nodes stand among the others, between "jump" nodes.

What is carried has memory of its own, into which each turn stores the next one's values.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from matmill.compiler.buffers import BufferGraph, Jump, Node, Tensor, current, owner_of
from matmill.compiler.ops import elementwise, stores
from matmill.compiler.ops.gathering import entry
from matmill.compiler.ops.views import check_plain, indexed
from matmill.cpu.runtime.jumps import When
from matmill.ir.promotion import BOOL, INDEX, kind_of
from matmill.layout.sizes import same, same_shapes

Body = Callable[..., Sequence[Tensor]]
_Tensors = tuple[Tensor, ...]


def scan(
    graph: BufferGraph, step: Body, carry: _Tensors, xs: _Tensors, is_reversed: bool
) -> _Tensors:
    turns, order = xs[0].shape[0], slice(None, None, -1 if is_reversed else 1)
    if not all(same(check_plain(x).shape[0], turns) for x in xs):
        raise ValueError(f"scan: xs has the lengths {[x.shape[0] for x in xs]}, which differ")
    if not turns:  # The body is skipped, but needs an entry to tell its results' shapes by.
        xs = tuple(graph.add("empty", (), (1, *x.shape[1:]), x.dtype) for x in xs)
    carry, ys = _own_copies(graph, carry), []
    with _block(graph, Jump("if no turn is due", length=turns), xs) as head:
        entries = [entry(graph, indexed(x, (order,)), 0, head.whole) for x in xs]
        results = step(*carry, *(x._replace(writeable=False) for x in entries))
        for y in results[len(carry) :]:
            stacked = graph.add("empty", (), (turns or 1, *check_plain(y).shape), y.dtype)
            stores.store(graph, entry(graph, indexed(stacked, (order,)), 0, head.whole), y)
            ys.append(stacked if turns else stores.narrowed(stacked, 0, 0, 0))
        _replace(graph, carry, results[: len(carry)])
        head.detail.target = _jump_back(graph, "if a turn is left", head)
    return *carry, *ys


def while_loop(graph: BufferGraph, condition: Body, body: Body, state: _Tensors) -> _Tensors:
    state = _own_copies(graph, state)
    with _block(graph, Jump("never"), ()) as head:
        exit = _jump(graph, Jump("unless"), (_truth(graph, *condition(*state)),))
        _replace(graph, state, body(*state))
        exit.detail.target = _jump_back(graph, "always", head)
    return state


def branch(graph: BufferGraph, condition: Tensor, then: Body, otherwise: Body) -> _Tensors:
    with _block(graph, Jump("unless"), (_truth(graph, condition),)) as head:
        results = _own_copies(graph, then())
        head.detail.target = middle = _jump(graph, Jump("always"), ())
        _replace(graph, results, otherwise())
        middle.detail.target = _jump(graph, Jump("never"), ())
    return results


@contextmanager
def _block(graph: BufferGraph, jump: Jump, inputs: _Tensors) -> Iterator[Node]:
    outer, head = graph.block_start, _jump(graph, jump, inputs)
    graph.block_start = head.number
    try:
        yield head
    finally:
        graph.block_start = outer


def _jump(graph: BufferGraph, jump: Jump, inputs: _Tensors) -> Node:
    graph.derived.clear()
    return graph.add("jump", inputs, (), INDEX, detail=jump).node


def _jump_back(graph: BufferGraph, when: When, head: Node) -> Node:
    """It reads all older memory that the loop writes, since the next turn may."""
    written = dict.fromkeys(graph.written(head.number))
    older = tuple(x.whole for x in written if x.number < head.number and not x.is_given)
    return _jump(graph, Jump(when, head, head.detail.length), older)


def _own_copies(graph: BufferGraph, tensors: Sequence[Tensor]) -> _Tensors:
    copies = []
    for x in tensors:
        kind_of(x)
        copies.append(graph.add("empty", (), x.shape, x.dtype))
        stores.store(graph, copies[-1], x)
    return tuple(copies)


def _replace(graph: BufferGraph, carry: _Tensors, values: Sequence[Tensor]) -> None:
    """Store as if all the values were read first."""
    for old, new in zip(carry, values, strict=True):
        if old.dtype != check_plain(new).dtype:
            raise TypeError(
                f"what is carried must keep its type, but {old.dtype} became {new.dtype}"
            )
        if not same_shapes(old.shape, new.shape):
            raise ValueError(
                f"what is carried must keep its shape, but {old.shape} became {new.shape}"
            )
    memory = {x.node for x in carry}
    values = [
        stores.copy(graph, new) if owner_of(current(new).node) in memory - {old.node} else new
        for old, new in zip(carry, values, strict=True)
    ]
    for old, new in zip(carry, values, strict=True):
        stores.store(graph, old, new)


def _truth(graph: BufferGraph, x: Tensor) -> Tensor:
    if check_plain(x).size != 1:
        raise ValueError(f"the truth value of an array of shape {x.shape} is ambiguous")
    return x if x.dtype == BOOL else elementwise.cast(graph, x, BOOL)
