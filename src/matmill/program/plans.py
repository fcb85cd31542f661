"""A `Program` compiled for a range of sizes: as data for the disk cache, and linked to run."""

import marshal
import struct
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.formats.elements import dtype_named
from matmill.ir.errors import ERRORS, BadIndex
from matmill.ir.formulas import OF_NUMBERS
from matmill.jit import disk_cache
from matmill.jit.compiler import linked
from matmill.program.spares import Spare
from matmill.targets import host, selection

_NEW: dict[str, Any] = {"zeros": np.zeros, "empty": np.empty}


class Plan(NamedTuple):
    """Its addresses are stale until it is linked. Its code takes a table of the weights'
    addresses, the inputs, the numbers, the allocations and any arena.
    """

    #: What `patched` takes, one after the other, and the length of the first.
    image: bytes
    formula_bytes: int
    #: For each kernel its key, and the words of the image that are its address.
    kernels: list[tuple[str, list[int]]]
    #: The same for each `BadIndex`, which goes by its message and the name of its error.
    callbacks: list[tuple[tuple[str, str], list[int]]]
    #: The `struct` format of the code, which picks the sizes that Python needs.
    sizes: str
    #: Each number's formula, as (function, *operands) or (None, a place in those sizes), and type.
    numbers: list[tuple[Any, str]]
    #: For each output: whether it is "zeros", "empty" or "lent", where its shape is, and its type.
    allocations: list[tuple[str, int, int, str]]
    #: Where the size of its arena is, if it has one.
    arena: int | None
    #: The symbols on which it depends whether the plan holds, within its range.
    guarded: list[int]
    #: A plan without code says that no graph holds. This tells why, if one has failed.
    refusal: str = ""

    def halves(self) -> tuple[bytes, bytes]:
        return self.image[: self.formula_bytes], self.image[self.formula_bytes :]


class Linked:
    __slots__ = ("allocations", "callbacks", "code", "formulas", "numbers", "plan", "sizes_in")

    def __init__(self, plan: Plan, addresses: Sequence[int], spares: Sequence[Spare]) -> None:
        """`addresses` are those of its kernels, and `spares` lend memory to its outputs."""
        self.plan = plan
        self.callbacks = [BadIndex(message, ERRORS[name]) for (message, name), _ in plan.callbacks]
        words = np.frombuffer(plan.image, np.int64).copy()
        targets = (*addresses, *map(id, self.callbacks))
        for (_, places), address in zip((*plan.kernels, *plan.callbacks), targets, strict=True):
            words[places] = address
        self.formulas, self.code = plan._replace(image=words.tobytes()).halves()
        self.sizes_in = struct.Struct(plan.sizes).unpack_from
        self.numbers = [(_evaluator(formula), dtype_named(name)) for formula, name in plan.numbers]
        self.allocations: list[tuple[Any, slice, Any]] = [
            (_NEW.get(how, spares[output].lend), slice(start, stop), dtype_named(name))
            for output, (how, start, stop, name) in enumerate(plan.allocations)
        ]


def link(plan: Plan, spares: Sequence[Spare]) -> Linked | None:
    """None if one of its kernels is no longer in the cache."""
    addresses = [linked(key) or 0 for key, _ in plan.kernels]
    return Linked(plan, addresses, spares) if all(addresses) else None


def _evaluator(formula: Any) -> Callable[[Sequence[int]], Any]:
    if type(formula) is not tuple:
        return lambda sizes: formula
    name, *operands = formula
    if name is None:
        return lambda sizes: sizes[operands[0]]
    function, parts = OF_NUMBERS[name], list(map(_evaluator, operands))
    return lambda sizes: function(*[part(sizes) for part in parts])


def read_plans(key: Hashable) -> list[Plan]:
    content = disk_cache.read(_on_this_machine(key), "plan")
    return [Plan(*fields) for fields in marshal.loads(content)] if content else []


def write_plans(key: Hashable, plans: Sequence[Plan]) -> None:
    disk_cache.write(_on_this_machine(key), marshal.dumps(list(map(tuple, plans))), "plan")


def _on_this_machine(key: Hashable) -> str:
    target = selection.current()
    return repr((key, target.name, target.isa, host.caches(), sys.implementation.cache_tag))
