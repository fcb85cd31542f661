"""Values that pass between two jobs as floats, though they were bytes a moment before."""

from collections import defaultdict
from collections.abc import Container, Sequence

from matmill.compiler.buffers import FACTORS, Node

_SCALING = ("cast", "subtract", "multiply")


def dequantized_too_early(nodes: Sequence[Node], stored: Container[Node]) -> set[Node]:
    """The first step of each such dequantizing, which the one job that reads it had better do."""
    codes = [x for x in nodes if x.operation == "saturate" and x.dtype.itemsize == 1]
    #: None stands for one that reads a view.
    users = defaultdict[Node, list[Node | None]](list)
    for node in nodes if codes else ():
        for x in node.inputs:
            users[x.node].append(node if x.is_whole else None)

    def ends_in_memory(step: Node | None) -> bool:
        while step and step.operation in _SCALING and len(users[step]) == 1:
            (user,) = users[step]
            if step in stored:
                can_fuse = bool(user and user.working and user.operation not in FACTORS)
                return can_fuse and step.dtype.itemsize > 1
            step = user
        return False

    return {step for code in codes for step in users[code] if step and ends_in_memory(step)}
