"""Finds the variables that a function, a class or a module can read, from its bytecode."""

import builtins
import dis
import enum
import functools
import types
from collections.abc import Hashable, Iterator
from types import CodeType
from typing import Any, NamedTuple, Self

import numpy as np

from matmill.frontends.numpy import trust
from matmill.frontends.numpy.containers import MISSING
from matmill.frontends.numpy.guards import Global
from matmill.lazy import remembered

_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "DELETE_GLOBAL", "DELETE_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_SETTERS = frozenset(("setattr", "delattr", "__setattr__", "__delattr__"))
_MAKING = ("__init__", "__new__", "__post_init__")
#: Special methods that only making, showing or saving an object calls.
_CEREMONIAL = frozenset(
    "__init__ __new__ __post_init__ __repr__ __del__ __getstate__ __setstate__ __reduce__ "
    "__reduce_ex__ __init_subclass__ __class_getitem__ __subclasshook__ __annotate_func__".split()
)
DESCRIPTORS = {
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),  # noqa: TID251
}
#: The libraries whose attributes are checked in each call, since people replace those in tests.
_NUMERIC = ("numpy", "math", "matmill")
_COMPILED = (types.BuiltinFunctionType, type(np.sum))


class Mentions(NamedTuple):
    #: Each with whether it is a global, and so not in a cell, and whether it is assigned.
    variables: tuple[tuple[str, bool, bool], ...]
    attributes: frozenset[str]
    #: Each attribute with the global that it follows directly, or else with nothing.
    owners: frozenset[tuple[str, str]]
    imports: frozenset[str]
    #: What stands after each `is`: a global and its attributes, or nothing if it is anything else.
    compared: frozenset[tuple[str, ...]]
    #: Whether it has an `except`.
    catches: bool
    #: Whether it may set an attribute of something other than `self`, such as a class.
    sets_attributes: bool


@remembered
def mentions(code: CodeType) -> Mentions:
    assigned: dict[tuple[str, bool], bool] = {}
    attributes, imports, owners = set[str](), set[str](), set[tuple[str, str]]()
    compared, catches, sets_attributes = set[tuple[str, ...]](), False, False
    for instructions in _bodies(code):
        for place, (operation, argument, is_joined) in enumerate(instructions):
            before = instructions[place - 1][:2]
            if operation in _VARIABLES:
                assigned.setdefault((argument, "DEREF" not in operation), False)
            elif operation in _ASSIGNMENTS:
                assigned[argument, "DEREF" not in operation] = True
            elif operation in _ATTRIBUTES:
                # An unbound method of ndarray takes nothing but an ndarray.
                attributes.add("ndarray.*" if before[1] == "ndarray" else argument)
                owners.add(
                    (argument, before[1] if before[0] == "LOAD_GLOBAL" and not is_joined else "")
                )
            elif operation in ("STORE_ATTR", "DELETE_ATTR"):
                attributes.add(argument)  # It may be a property.
                sets_attributes |= before != ("LOAD_FAST", "self")
            elif operation == "MATCH_CLASS":
                attributes.add("getattr")
            elif operation == "IMPORT_NAME":
                imports.add(argument)
            elif operation == "PUSH_EXC_INFO":
                catches |= instructions[place + 1][0] != "WITH_EXCEPT_START"
            elif operation == "IS_OP" and before[0] != "LOAD_CONST":
                compared.add(_path_before(instructions, place))
    sets_attributes |= not _SETTERS.isdisjoint([*attributes, *(name for name, _ in assigned)])
    variables = tuple((*variable, is_assigned) for variable, is_assigned in assigned.items())
    flags = frozenset(compared), catches, sets_attributes
    names = frozenset(attributes), frozenset(owners), frozenset(imports)
    return Mentions(variables, *names, *flags)


def _path_before(instructions: list[tuple[str, str, bool]], end: int) -> tuple[str, ...]:
    start = end - 1
    while instructions[start][0] == "LOAD_ATTR":
        start -= 1
    is_global = instructions[start][0] == "LOAD_GLOBAL"
    return tuple(name for _, name, _ in instructions[start:end] if is_global)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _bodies(code: CodeType) -> Iterator[list[tuple[str, str, bool]]]:
    for each in _codes(code):
        instructions = [x for x in dis.get_instructions(each) if x.opname != "EXTENDED_ARG"]
        raises = [x for x in instructions if x.opname == "RAISE_VARARGS"]
        kept = (
            x for x in instructions if x.argval != "type" or not any(_lies_in(x, y) for y in raises)
        )
        yield [(x.opname, str(x.argval), x.is_jump_target) for x in kept]


def _lies_in(instruction: dis.Instruction, statement: dis.Instruction) -> bool:
    """An error's text may name a type: a tracer's class has the name of its value's."""
    inner, outer = instruction.positions, statement.positions
    if not (inner and outer) or None in (*inner, *outer):
        return False
    start, end = (outer.lineno, outer.col_offset), (outer.end_lineno, outer.end_col_offset)
    return start <= (inner.lineno, inner.col_offset) <= end


class Opaque(Exception):
    """Nobody can tell what an object would do in another call."""


class Leftover(Exception):
    """A tracer has been found that a body still holds after it has given up tracing."""


class Wrapping:
    """A callable that does what its `__wrapped__` does."""

    __wrapped__: Any

    def inlined(self) -> Self:
        """A copy that only ever calls its `__wrapped__`."""
        raise NotImplementedError


class Use(NamedTuple):
    """A variable that a function, a class, a module or a descriptor has or reads."""

    user: Any
    variable: Global
    is_assigned: bool = False
    #: If not, it is only checked. A library's own objects are trusted.
    is_followed: bool = True


def is_code(value: Any) -> bool:
    kind = type(value)
    if kind is types.BuiltinFunctionType:  # It may be a method, of something with a state.
        return isinstance(value.__self__, types.NoneType | types.ModuleType | type | np.ufunc)
    kinds = types.FunctionType, type, types.ModuleType, Wrapping, *_COMPILED
    return kind in DESCRIPTORS or issubclass(kind, kinds)


class Names:
    """What all the code that has been followed mentions."""

    def __init__(self, home: str) -> None:
        """Installed packages other than `home` are not followed."""
        self.home = home
        self.attributes: set[str] = set()
        self.catches = self.compares_identity = self.sets_attributes = False
        self.followed: set[Hashable] = set()
        #: The classes whose members have been followed.
        self.classes: dict[int, type] = {}
        self.codes: list[CodeType] = []
        #: The attributes that are not only asked of a library, as `exp` is in `np.exp`.
        self._not_of_libraries: set[str] = set()

    def located(self, reason: str) -> str:
        """A reason, with the file and line of the name that it ends in, if the code has that."""
        if reason.endswith(")"):
            return reason
        name = reason.partition(",")[0].rpartition(" ")[2].rpartition(".")[2]
        for code in (inner for outer in self.codes for inner in _codes(outer)):
            for x in dis.get_instructions(code):
                if x.argval == name and x.positions and x.opname in (*_VARIABLES, *_ATTRIBUTES):
                    return f"{reason} ({code.co_filename}:{x.positions.lineno})"
        return reason

    @property
    def progress(self) -> tuple[int, ...]:
        """It stays the same once all that the code can reach has been followed."""
        return len(self.attributes), len(self._not_of_libraries), self.compares_identity

    def has(self, attribute: str) -> bool:
        return attribute in self.attributes or not self.attributes.isdisjoint(trust.REFLECTING)

    def is_closed(self, module: str | None) -> bool:
        return trust.is_installed(module) and (module or "").partition(".")[0] != self.home

    def follow(self, value: Any) -> Iterator[Use]:
        if id(value) in self.followed:
            return
        self.followed.add(id(value))
        if type(value) in DESCRIPTORS:
            for name in DESCRIPTORS[type(value)]:
                yield Use(value, Global(value, name))
        elif isinstance(value, Wrapping):
            for name in ("__wrapped__", *self.attributes.intersection(vars(value))):
                yield Use(value, Global(vars(value), name))
        elif isinstance(value, types.ModuleType):
            yield from self._follow_module(value)
        elif trust.is_library(module := trust.module_of(value)) and not _wraps_own_code(value):
            self._use(value.__name__, value.__name__)
        elif _is_exception(value):
            return
        elif self.is_closed(module) or type(value) in _COMPILED:
            raise Opaque(f"it may call {module}.{value.__name__}")
        elif isinstance(value, type):
            yield from self.follow_methods(value)
            for base in filter(self.classes.__contains__, map(id, value.__mro__)):
                for name in vars(owner := self.classes[base]).keys() & _MAKING:
                    yield Use(owner, Global.in_class(owner, name))
        else:
            yield from self._follow_function(value)

    def follow_methods(self, kind: type) -> Iterator[Use]:
        """Follow every member that an instance can use."""
        if trust.hides_state(kind) and not issubclass(kind, enum.Enum):
            raise Opaque(f"it may use a {kind.__name__}, whose state is hidden")
        for base in kind.__mro__:
            if id(base) in self.classes or trust.is_library(trust.module_of(base)):
                continue
            if self.is_closed(trust.module_of(base)):
                raise Opaque(f"it may use a {kind.__name__}")
            self.classes[id(base)] = base
            for name, member in vars(base).items():
                if name.startswith("__") and name.endswith("__"):
                    is_used = is_code(member) and name not in _CEREMONIAL
                else:
                    is_used = self.has(name) and not trust.is_bookkeeping(base, name)
                if is_used:
                    yield Use(base, Global.in_class(base, name))
            inherited = (x for x in self.attributes if any(x in vars(y) for y in base.__mro__[1:]))
            for name in sorted(set(inherited).difference(vars(base))):  # It may be overridden.
                yield Use(base, Global.in_class(base, name), is_followed=False)

    def _follow_module(self, module: types.ModuleType) -> Iterator[Use]:
        name, namespace = module.__name__, vars(module)
        if trust.is_library(name):
            yield from self._follow_library(module)
            return
        is_closed = self.is_closed(name)
        for attribute in sorted(self._not_of_libraries if is_closed else self.attributes):
            value = namespace.get(attribute, MISSING)
            if value is MISSING:
                is_lazy = "__getattr__" in namespace and not trust.is_library(f"{name}.{attribute}")
                if is_lazy and (not is_closed or attribute in dir(module)):
                    raise Opaque(f"it may use {name}.{attribute}")
            elif not is_closed or isinstance(value, types.ModuleType) or trust.is_frozen(value):
                yield Use(module, Global(namespace, attribute))
            elif not _is_exception(value):
                raise Opaque(f"it may use {name}.{attribute}")
        if not self.attributes.isdisjoint(trust.REFLECTING):
            raise Opaque(f"it may use anything in {name}")

    def _follow_library(self, module: types.ModuleType) -> Iterator[Use]:
        name, namespace = module.__name__, vars(module)
        for attribute in sorted(self.attributes.intersection([*namespace, *dir(module)])):
            self._use(attribute, f"{name}.{attribute}")
            value = namespace.get(attribute)
            if isinstance(value, types.ModuleType):
                if value.__name__.startswith(f"{name}."):
                    yield from self.follow(value)
            elif value is not None and name.partition(".")[0] in _NUMERIC:
                if callable(value) and not _is_a_librarys(value):
                    raise Opaque(f"it may call {name}.{attribute}, which has been replaced")
                yield Use(module, Global(namespace, attribute), is_followed=False)

    def _follow_function(self, function: types.FunctionType) -> Iterator[Use]:
        code, namespace = function.__code__, function.__globals__
        if _is_generated(code):
            return
        named = mentions(code)
        self.codes.append(code)
        if revealing := named.attributes & trust.REVEALING:
            raise Opaque(f"it uses {min(revealing)}")
        self.attributes |= named.attributes
        self._not_of_libraries |= {
            x for x, y in named.owners if not _is_a_library(namespace.get(y))
        }
        self.catches |= named.catches
        self.compares_identity |= not all(_is_unique(namespace, x) for x in named.compared)
        self.sets_attributes |= named.sets_attributes
        for module in named.imports:
            if not trust.is_library(module):
                raise Opaque(f"it imports {module}")
            yield from self.follow(__import__(module))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, is_global, is_assigned in named.variables:
            if is_global:
                if name not in namespace and name in vars(builtins):
                    self._use_builtin(name)
                yield Use(function, Global(namespace, name), is_assigned)
            elif name in cells and (name != "__class__" or "super" not in code.co_names):
                yield Use(function, Global(cells[name], "cell_contents"), is_assigned)
        yield Use(function, Global(function, "__code__"), is_followed=False)
        for name in ("__defaults__", "__kwdefaults__"):
            yield Use(function, Global(function, name))
        for name in self.attributes.intersection(vars(function)):
            yield Use(function, Global(vars(function), name))

    def _use_builtin(self, name: str) -> None:
        self._use(name, name)
        value = vars(builtins)[name]
        if not (_is_a_librarys(value) if callable(value) else value in (NotImplemented, ...)):
            raise Opaque(f"it may use {name}, which has been put among the builtins")

    def _use(self, name: str, shown: str) -> None:
        if name in trust.IMPURE:
            raise Opaque(f"it may use {shown}")
        if name in trust.REFLECTING:
            self.attributes.add(name)


def _is_unique(namespace: dict[str, Any], path: tuple[str, ...]) -> bool:
    """Whether a global, or an attribute of it, is something that no tracer can be."""
    value = namespace.get(path[0], vars(builtins).get(path[0])) if path else None
    for name in path[1:]:
        value = getattr(value, name, None) if isinstance(value, type | types.ModuleType) else None
    return value is not None and (trust.is_constant(value) or is_code(value))


def _is_a_library(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and trust.is_library(value.__name__)


def _is_a_librarys(value: Any) -> bool:
    """Whether a callable is one of a trusted library's."""
    if isinstance(value, Wrapping | functools.partial):
        return False
    is_named = isinstance(value, (types.FunctionType, type, *_COMPILED))
    module = trust.module_of(value if is_named else type(value))
    return trust.is_library(module) and not _wraps_own_code(value)


def _wraps_own_code(value: Any) -> bool:
    wrapped = getattr(value, "__wrapped__", None) if type(value) is types.FunctionType else None
    return wrapped is not None and not trust.is_library(getattr(wrapped, "__module__", None))


def _is_generated(code: types.CodeType) -> bool:
    """Whether `dataclass` wrote it. Those methods use all fields, and nothing else."""
    is_made = code.co_filename == "<string>" and "__create_fn__" in code.co_qualname
    return is_made and code.co_name != "__init__"


def _is_exception(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)
