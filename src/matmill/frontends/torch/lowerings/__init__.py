"""ATen's operators in terms of the IR's.

A name alone stands for all the overloads that take no `out`. An operator without a lowering is
decomposed, if there is a way here or in PyTorch. One that works in place is its twin and a `copy_`.
"""

from typing import Any

from matmill.frontends.torch.lowerings import arithmetic, arranging, indexing, layers, reducing
from matmill.frontends.torch.site import Lowering

_MODULES = (arithmetic, arranging, indexing, layers, reducing)
ATEN_LOWERINGS: dict[str, Lowering] = {
    name: lowering for module in _MODULES for name, lowering in module.ATEN_LOWERINGS.items()
}


def name_in(table: Any, operator: Any) -> str | None:
    """The key under which a table has the operator."""
    if any(argument.is_out for argument in operator._schema.arguments):
        return None
    own = operator.name().removeprefix("aten::")
    names = own if "." in own else f"{own}.default", own.partition(".")[0]
    return next((name for name in names if name in table), None)
