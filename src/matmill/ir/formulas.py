"""The functions of sizes and numbers that a program may hold, by the names that its file uses.

All are quick on any arguments, and none has an effect.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.formats.elements import DTYPES
from matmill.layout.sizes import UNBOUNDED, bounds_of, maximum, minimum

#: Of an integer power. Beyond these it would fit no float either.
_MOST_BITS = 1024


def length(x: Any, axis: int) -> int:
    size: int = x.shape[axis]
    return size


def times(a: int, b: int) -> int:
    if max(map(abs, bounds_of(product := a * b))) > UNBOUNDED:
        raise OverflowError("a size does not fit in 64 bits")
    return product


def _power(x: Any, exponent: Any) -> Any:
    if type(x) is type(exponent) is int and exponent * (x.bit_length() - 1) > _MOST_BITS:
        raise OverflowError(f"a power has more than {_MOST_BITS} bits")
    return x**exponent


def _round(x: Any, digits: int | None = None) -> Any:
    return round(x, digits and max(digits, -_MOST_BITS))


#: They take and give integers or `Dim`s.
OF_SIZES: dict[str, Callable[..., int]] = {
    **{"length": length, "add": operator.add, "mul": times},
    **{"floordiv": operator.floordiv, "mod": operator.mod, "min": minimum, "max": maximum},
}

_OPERATORS = "add sub mul truediv floordiv mod neg pos abs and_ or_ xor invert rshift".split()
_OF_MATH = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh degrees erf erfc
    exp exp2 expm1 fabs floor fmod gamma gcd hypot lgamma log log10 log1p log2 pow radians sin sinh
    sqrt tan tanh trunc""".split()
#: They take and give scalars.
OF_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{x.__name__: x for x in (int, float, complex, min, max)},
    **{"pow": _power, "round": _round, "numpy.clip": np.clip, "numpy.item": np.generic.item},
    **{f"math.{name}": getattr(math, name) for name in _OF_MATH},
    **{f"numpy.{x.__name__}": x for x in vars(np).values() if type(x) is np.ufunc and x.nout == 1},
    **{f"numpy.{dtype.name}": dtype.type for dtype in DTYPES.values()},
}
#: The name under which a function of Python's is stored.
NAMES: dict[Any, str] = {
    **{function: name for name, function in OF_NUMBERS.items()},
    **{getattr(operator, f"i{name}"): name for name in (*_OPERATORS[:6], "pow")},
    **{operator.pow: "pow", pow: "pow", round: "round", abs: "abs"},
}
