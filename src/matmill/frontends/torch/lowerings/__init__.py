"""The lowerings of ATen's operators to the IR.

A name alone stands for all the overloads that take no `out`. An operator without a lowering is
decomposed, if there is a way here or in PyTorch. One that works in place is its twin and a `copy_`.
"""

from typing import Any

from matmill.frontends.torch.lowerings import arithmetic, arranging, indexing, layers, reducing

_MODULES = (arithmetic, arranging, indexing, layers, reducing)
ATEN_LOWERINGS = {name: x for module in _MODULES for name, x in module.ATEN_LOWERINGS.items()}


def name_in(table: Any, operator: Any) -> str | None:
    """The key under which a table has the operator."""
    if any(argument.is_out for argument in operator._schema.arguments):
        return None
    own = operator.name().removeprefix("aten::")
    names = own if "." in own else f"{own}.default", own.partition(".")[0]
    return next((name for name in names if name in table), None)
