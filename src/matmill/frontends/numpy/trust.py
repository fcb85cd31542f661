"""Which objects a trace may depend on without looking into them, and which it must not touch."""

import enum
import logging
import re
import sys
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import ml_dtypes
import numpy as np

from matmill.arguments import Deferred
from matmill.formats.elements import has_element

#: Their functions' results depend on their arguments alone, but for those named in `IMPURE`.
_LIBRARIES = frozenset(
    [
        "numpy",
        "ml_dtypes",
        "matmill",
        "builtins",
        "math",
        "cmath",
        "operator",
        "_operator",
        "functools",
        "_functools",
        "itertools",
        "collections",
        "dataclasses",
        "typing",
        "abc",
        "enum",
        "numbers",
        "contextlib",
        "warnings",
        "_warnings",
    ]
)
#: They have state, or reach the world outside, or would tell a stand-in from its value.
IMPURE = frozenset(
    [
        "type",
        "id",
        "memoryview",
        "open",
        "input",
        "eval",
        "exec",
        "globals",
        "locals",
        "__import__",
        "random",
        "load",
        "loadtxt",
        "fromfile",
        "genfromtxt",
        "memmap",
        "save",
        "savez",
        "savez_compressed",
        "savetxt",
        "frombuffer",
        "seterr",
        "explain",
        "get_num_threads",
        "set_num_threads",
        "lru_cache",
        "cache",
    ]
)
#: The same for attributes of any object.
REVEALING = frozenset(
    ["ndarray.*", "__array_interface__", "__array_struct__", "__globals__", "__closure__"]
)
#: With these, code can read attributes that it does not name.
REFLECTING = frozenset(
    [
        "getattr",
        "hasattr",
        "vars",
        "__dict__",
        "__getattribute__",
        "attrgetter",
        "methodcaller",
        "asdict",
        "astuple",
        "replace",
        "format",
        "format_map",
    ]
)

_CONSTANTS = (
    *(
        types.NoneType,
        types.EllipsisType,
        types.NotImplementedType,
        bool,
        str,
        bytes,
        complex,
        range,
        frozenset,
    ),
    *(
        np.dtype,
        np.ufunc,
        np.finfo,
        np.iinfo,
        ml_dtypes.iinfo,
        enum.Enum,
        re.Pattern,
        logging.Logger,
    ),
    *(
        types.WrapperDescriptorType,
        types.MemberDescriptorType,
        types.GetSetDescriptorType,
        types.GenericAlias,
        types.UnionType,
    ),
)
#: Bases that are written in C, and whose state we can read.
_PLAIN_BASES = (
    object,
    tuple,
    list,
    dict,
    set,
    deque,
    OrderedDict,
    defaultdict,
    types.SimpleNamespace,
)
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def is_constant(value: Any) -> bool:
    """Whether it never changes, and is equal only to what does the same."""
    return issubclass(type(value), _CONSTANTS) or type(value) is object


def is_scalar(value: Any) -> bool:
    """Whether it is a number for which there are stand-ins."""
    kind = type(value)
    return (
        kind is float
        or kind is int
        or (issubclass(kind, np.generic) and (has_element(value.dtype) or value.dtype.kind in "fc"))
    )


def is_frozen(value: Any) -> bool:
    """Whether it is a constant, a number, or a tuple of those."""
    if type(value) is tuple:
        return all(map(is_frozen, value))
    return is_constant(value) or is_scalar(value)


def is_foreign_array(value: Any) -> bool:
    """Other subclasses of ndarray have their own arithmetic, and are left to it."""
    kind = type(value)
    return kind is np.memmap or (
        hasattr(kind, "__dlpack__") and not issubclass(kind, np.ndarray | Deferred)
    )


def is_library(module: str | None) -> bool:
    package, _, rest = (module or "").partition(".")
    return package in _LIBRARIES and not rest.startswith(("random", "torch", "gpu"))


def is_standard(module: str | None) -> bool:
    return (module or "").partition(".")[0] in sys.stdlib_module_names


def hides_state(kind: type) -> bool:
    """Whether its instances have more to them than their attributes and items."""
    return any(
        type(member) in _C_METHODS and member.__objclass__ is base
        for base in kind.__mro__
        if base not in _PLAIN_BASES and base.__module__ != "typing"
        for member in vars(base).values()
    )
