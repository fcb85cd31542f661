"""A generated loop for `np.matmul`, which offers large products to a Python function.

NumPy may call it from any thread, with or without the GIL. A small product goes straight to NumPy's
own loop, and never meets Python.
"""

from typing import NamedTuple

from matmill.cpu.runtime.cpython import CALL_ONE, GIVES_POINTER, TAKES_POINTER
from matmill.cpu.runtime.job import Integer
from matmill.jit.function import Function, Signature, signed
from matmill.jit.isa import Isa
from matmill.jit.records import WORD, Field, Record
from matmill.jit.types import boolean, f64, i32, i64, pointer
from matmill.jit.values import Value

#: loop(the addresses of a, b and out; (matrices, m, k, n); strides; data)
LOOP = Signature((pointer,) * 4)
#: How many words the first three point to. An *offer* is all of those in a row.
WORDS = (3, 4, 9)
#: Room for any system's `fenv_t`.
_ENVIRONMENT_BYTES = 64


class Detour(Record):
    """What the loop for one type needs."""

    original = Field(pointer)
    #: The fewest multiply-adds that are offered: in all, and for each matrix.
    least_work = Field()
    least_each = Field()
    #: Takes the address of an offer, and gives `true` if it has stored the product.
    handler = Field(pointer)
    true = Field(pointer)
    fegetenv = Field(pointer)
    fesetenv = Field(pointer)
    PyGILState_Ensure = Field(pointer)
    PyGILState_Release = Field(pointer)
    PyErr_Occurred = Field(pointer)
    PyLong_FromLongLong = Field(pointer)
    PyObject_CallOneArg = Field(pointer)
    Py_DecRef = Field(pointer)


class UfuncLoop(NamedTuple):
    """Before NumPy gets it, it is called with no addresses, and with a `Detour` as its data."""

    target: Isa
    #: NumPy's code for the type. It only gives each type code and memory of its own.
    char: str

    @signed(LOOP)
    def generate(self, fn: Function) -> None:
        addresses, lengths, _, data = fn.arguments
        own = fn.static(pointer)
        with fn.branch(addresses == 0) as (introduced, called):
            with introduced:
                own.value = data
            with called:
                detour, is_done = Detour(own.value), fn.variable(fn.constant(boolean, 0))
                with fn.when(_is_large(detour, Integer(lengths))):
                    is_done.value = _offer(fn, detour)
                with fn.when(~is_done.value):
                    fn.call(detour.original, LOOP, *fn.arguments)


def _is_large(detour: Detour, lengths: Integer) -> Value:
    """Counted in floats, since broadcast operands can make any integer overflow."""
    matrices, m, k, n = (lengths[axis].value.cast(f64) for axis in range(4))
    each = m * k * n
    return (each >= detour.least_each.cast(f64)) & (matrices * each >= detour.least_work.cast(f64))


def _offer(fn: Function, detour: Detour) -> Value:
    """Whether the handler has stored the product or raised. An exception is left set for NumPy."""
    offer = Integer(fn.stack(sum(WORDS) * WORD))
    lists = zip(map(Integer, fn.arguments), WORDS, strict=False)
    for place, word in enumerate(words[i] for words, count in lists for i in range(count)):
        offer[place].value = word.value

    # NumPy warns by the floating-point flags, which idle lanes may set and other ufuncs clear.
    environment, on_environment = fn.stack(_ENVIRONMENT_BYTES), Signature((pointer,), i32)
    fn.call(detour.fegetenv, on_environment, environment)
    state = fn.call(detour.PyGILState_Ensure, Signature((), i32))
    is_done = fn.variable(fn.constant(boolean, 1))
    with fn.when(fn.call(detour.PyErr_Occurred, GIVES_POINTER) == 0):
        as_object = Signature((i64,), pointer)
        address = fn.call(detour.PyLong_FromLongLong, as_object, offer.address.as_integer())
        with fn.when(address != 0):
            answer = fn.call(detour.PyObject_CallOneArg, CALL_ONE, detour.handler, address)
            is_done.value = (answer == 0) | (answer == detour.true)
            fn.call(detour.Py_DecRef, TAKES_POINTER, answer)
        fn.call(detour.Py_DecRef, TAKES_POINTER, address)
    fn.call(detour.PyGILState_Release, Signature((i32,)), state)
    fn.call(detour.fesetenv, on_environment, environment)
    return is_done.value
