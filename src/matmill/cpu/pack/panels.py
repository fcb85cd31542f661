"""Chooses the panels in which a target wants a packed operand."""

from matmill.formats.elements import arithmetic, flipped
from matmill.formats.panels import Panels
from matmill.jit.types import Type, bf16, i32, i64
from matmill.targets.target import Target


def choose_panels(
    element: Type, lines: int, depth: int, target: Target, format: str | None = None
) -> Panels:
    sums = (i64 if element.bits == 64 else i32) if element.is_integer else arithmetic(element)
    lanes = target.lanes(sums)
    if 2 * lines <= lanes and depth >= 16 * lines:
        return Panels(element, 1)  # Too few lines to fill a vector: lanes will run along k.
    if element.is_complex:
        step_depth = 1
    elif element == bf16:  # Pairs suit its dot, and elsewhere they widen with a shift or a mask.
        step_depth = 2 if depth % 2 == 0 or depth > 50 else 1
    elif format == "int8" and target.saturating_dot:
        step_depth = target.saturating_dot.depth
    else:
        others = (element, flipped(element)) if element.bits == 8 else (element,)
        step_depth = max(target.dot(other, element, sums).depth for other in others)
    return Panels(element, lanes * target.panel_vectors, step_depth)
