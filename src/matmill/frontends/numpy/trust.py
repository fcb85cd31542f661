"""What a trace may assume: which objects are constant, pure or opaque, and NumPy's error state."""

import enum
import logging
import re
import sys
import types
from collections import deque
from contextvars import Context, ContextVar
from typing import Any

import ml_dtypes
import numpy as np

from matmill.arguments import Deferred
from matmill.frontends.numpy.containers import PLAIN_BASES

#: Their functions' results depend on their arguments alone, but for those named in `IMPURE`.
_LIBRARIES = frozenset(
    "numpy ml_dtypes matmill builtins math cmath operator _operator functools _functools itertools "
    "collections dataclasses typing abc enum numbers contextlib warnings _warnings".split()
)
#: The same for SciPy. Its `_lib` has the decorators of the others.
_OF_SCIPY = tuple(
    f"scipy.{name}."
    for name in "linalg special fft signal ndimage spatial.distance integrate _lib".split()
)
#: They have state, or reach the world outside, or would tell a tracer from its value.
IMPURE = frozenset(
    "type id memoryview open input eval exec globals locals __import__ random load loadtxt "
    "fromfile genfromtxt memmap save savez savez_compressed savetxt frombuffer seterr explain "
    "get_num_threads set_num_threads lru_cache cache clarkson_woodruff_transform qmc_quad".split()
)
#: The same for attributes of any object.
REVEALING = frozenset(
    "ndarray.* __array_interface__ __array_struct__ __globals__ __closure__ rvs random_state "
    "interpolative clarkson_woodruff_transform qmc_quad".split()
)
#: With these, code can read attributes that it does not name.
REFLECTING = frozenset(
    "getattr hasattr vars __dict__ __getattribute__ attrgetter methodcaller asdict astuple "
    "replace".split()
)

_CONSTANTS = (
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, bool, str, bytes, range),
    *(frozenset, np.dtype, np.ufunc, np.finfo, np.iinfo, ml_dtypes.iinfo, enum.Enum, re.Pattern),
    *(types.WrapperDescriptorType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.GenericAlias, types.UnionType, logging.Logger),
)
_NUMPY_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG"}
_SCALARS = {int, float, complex, ml_dtypes.bfloat16, *_NUMPY_SCALARS}
_RANDOM = (["numpy", "random"], ["random"])
_HEAP_TYPE = 1 << 9
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def is_constant(value: Any) -> bool:
    """Whether it never changes, and is equal only to what does the same."""
    kind = type(value)
    if kind is np.ufunc:  # One from `frompyfunc` runs anybody's code.
        return not value.__name__.endswith("(vectorized)")
    if kind is frozenset:
        return all(is_frozen(x) or _is_library_class(x) for x in value)
    return issubclass(kind, _CONSTANTS) or kind is object or is_distribution(value)


def _is_library_class(value: Any) -> bool:
    return isinstance(value, type) and is_library(module_of(value))


def is_scalar(value: Any) -> bool:
    """Whether it is a number for which there are tracers."""
    return is_scalar_type(type(value))


def is_scalar_type(kind: type) -> bool:
    return kind in _SCALARS


def is_frozen(value: Any) -> bool:
    """Whether it is a constant, a number, or a tuple of those."""
    if type(value) is tuple:
        return all(map(is_frozen, value))
    return is_constant(value) or is_scalar(value)


def is_foreign_array(value: Any) -> bool:
    """Other subclasses of ndarray have their own arithmetic, and are left to it.

    NumPy's scalars have DLPack too, from its release 2.6.
    """
    kind = type(value)
    return hasattr(kind, "__dlpack__") and not issubclass(kind, np.ndarray | np.generic | Deferred)


def module_of(value: Any) -> str | None:
    """The module of a function or a class. `__module__` may be copied, or made up by `exec`."""
    if type(value) is types.FunctionType:
        return value.__globals__.get("__name__")
    module: str | None = value.__module__ or type(value.__self__).__module__
    is_made = isinstance(value, type) and value.__flags__ & _HEAP_TYPE
    return None if is_made and module == "builtins" else module


def is_library(module: str | None) -> bool:
    package, _, rest = (module or "").partition(".")
    if package == "scipy":
        return f"{module}.".startswith(_OF_SCIPY) and "interpolative" not in rest
    return package in _LIBRARIES and not rest.startswith(("random", "torch", "gpu"))


def is_numeric_package(module: str) -> bool:
    return module.partition(".")[0] in ("numpy", "math", "scipy")


def is_distribution(value: Any) -> bool:
    """Whether it is one of the families of `scipy.stats`. Only their `rvs` has a state."""
    kind = type(value)
    is_theirs = "scipy.stats" in sys.modules and str(kind.__module__).startswith("scipy.stats.")
    return is_theirs and any(x.__name__.endswith("rv_generic") for x in kind.__mro__)


def is_of_scipy(function: Any) -> bool:
    """Whether it is a function of SciPy's whose result depends on its arguments alone."""
    if type(function) is types.MethodType:
        return is_distribution(function.__self__)
    is_function = type(function) is types.FunctionType or type(function).__module__ == "uarray"
    module = str(function.__module__) if is_function else ""
    return module.startswith("scipy.") and is_library(module)


def is_self_contained(value: Any) -> bool:
    """Whether its hidden state leads to no other object. Generators of random numbers are so."""
    kind = type(value)
    package = kind.__module__.split(".")[:2]
    return kind.__name__ in ("Generator", "RandomState", "Random") and package in _RANDOM


def is_installed(module: str | None) -> bool:
    """Whether it comes with Python or with a package, and so is too large to be followed."""
    package = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_standard = package in sys.stdlib_module_names and package != "types"  # It makes classes.
    return is_standard or "-packages" in path


def is_bookkeeping(owner: type, name: str) -> bool:
    """Whether `abc`, `enum` or `namedtuple` has put that member into the class."""
    member = vars(owner)[name]
    if issubclass(owner, enum.Enum) and (name.startswith("_") and name.endswith("_")):
        return True
    is_theirs = type(member).__module__ in ("_abc", "collections", "_collections")
    return is_theirs and not isinstance(member, dict | deque)


def has_unread_methods(kind: type) -> bool:
    """Whether it inherits a library's methods, which may use any attribute."""
    bases = (base for base in kind.__mro__ if base.__module__ not in ("abc", "typing"))
    return any(is_library(module_of(base)) and base.__dictoffset__ for base in bases)


def can_be_wired(value: Any) -> bool:
    """Whether a tripwire can pass for it. C code reads arrays and buffers without asking."""
    if hasattr(type(value), "__array__") or isinstance(value, type | int | float):
        return False
    try:
        memoryview(value).release()
    except TypeError:
        return True
    return False


def hides_state(kind: type) -> bool:
    """Whether its instances have more to them than their attributes and items."""
    bases = (x for x in kind.__mro__ if x not in PLAIN_BASES and x.__module__ != "typing")
    members = ((base, x) for base in bases for x in vars(base).values())
    return any(type(x) in _C_METHODS and x.__objclass__ is base for base, x in members)


def _numpys_variable() -> ContextVar[object]:
    context = Context()
    context.run(np.seterr, all="warn")
    (variable,) = context
    return variable


_state, _harmless = _numpys_variable().get, object()


def raises_float_errors() -> bool:
    """`np.geterr` alone would take a third of a small call."""
    global _harmless
    if (state := _state()) is _harmless:
        return False
    if {"raise", "call", "log"}.isdisjoint(np.geterr().values()):
        _harmless = state
    return state is not _harmless
