"""How threads share a job, in generated code.

Each participant has a seat with a range of tasks. It takes tasks from the front of its own range,
and then from the back of the others'. It reads the invocation only after it has claimed a task, and
reports its tasks only when it leaves, so that cannot change under it. A worker that comes late
finds empty ranges, or tasks of a newer job that it may just as well do.
"""

from collections.abc import Callable
from typing import NamedTuple

from matmill.cpu.abi.job import JOB_SLOT, WORK, Integer, Invocation, Job
from matmill.jit.atomics import Atomic, float_mode, pause, set_float_mode
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import boolean, i32, i64, pointer
from matmill.jit.values import Value

MAX_THREADS = 512

#: About a millisecond of spinning: enough to bridge the NumPy calls between a model's products.
SPINS = 1 << 15

ACQUIRE_LOCK = Signature((pointer, i32), i32)


class Seat(Record):
    """256 bytes, so that no two seats share a cache line or its prefetched neighbour."""

    #: The first unclaimed task in the low 32 bits, and the end of the range in the high ones.
    tasks = Nested(Atomic)
    #: Changes when there is a new job.
    ticket = Nested(Atomic)
    asleep = Nested(Atomic)
    lock = Field(pointer)
    #: For a thread of OpenMP's. The seat's own worker may come late, with its own.
    guest_scratch = Field(pointer)
    padding = Nested(Integer, 27)


class Team(Record):
    """The threads on one job. Their seats follow this record."""

    done = Nested(Atomic)
    #: How many of OpenMP's threads have come.
    guests = Nested(Atomic)
    padding = Nested(Integer, 14)
    threads = Field()
    float_mode = Field()
    invocation = Nested(Invocation)
    more_padding = Nested(Integer, 11)

    def seat(self, number: Value | int) -> Seat:
        return Seat(self.address + Team.size)[number]


def participate(
    fn: Function, team: Team, number: Value, scratch: Value, before: Callable[[Value], Value]
) -> None:
    """Do tasks until none is left. `before(tasks done)` precedes each, and gives its `fresh`."""
    done, threads = fn.variable(0), team.threads
    with fn.loop(threads) as distance:
        tasks = team.seat((number + distance) % threads).tasks
        seen = fn.variable(tasks.read())
        with fn.repeat(lambda: count_of(seen.value) > 0):
            own = distance == 0
            with fn.when(tasks.replace(seen.value, seen.value + own.select(1, -1 << 32))):
                task = own.select(seen.value & 0xFFFFFFFF, (seen.value >> 32) - 1)
                fresh = before(done.value).cast(i64)
                job = Job(team.invocation.arrays[JOB_SLOT].value)
                fn.call(job.work, WORK, team.invocation.address, task, scratch, fresh)
                done.value += 1
            seen.value = tasks.read()
    with fn.when(done.value > 0):
        team.done.add(done.value)


def count_of(tasks: Value) -> Value:
    """How many tasks a seat's range holds."""
    return (tasks >> 32) - (tasks & 0xFFFFFFFF)


class Worker(NamedTuple):
    """serve(team, seat number, scratch, PyThread_acquire_lock), which never returns."""

    isa: Isa

    @property
    def signature(self) -> Signature:
        return Signature((pointer, i64, pointer, pointer))

    def generate(self, fn: Function) -> None:
        address, number, scratch, acquire_lock = fn.arguments
        team = Team(address)
        seat = team.seat(number)
        served = fn.variable(0)

        with fn.repeat(lambda: fn.constant(boolean, 1)):
            spins = fn.variable(0)
            with fn.repeat(lambda: seat.ticket.read() == served.value):
                pause(fn)
                spins.value += 1
                with fn.when(spins.value > SPINS):
                    seat.asleep.exchange(1)
                    # Whoever clears the flag decides: if the caller does, it releases the lock.
                    sleeps = fn.variable(seat.ticket.read() == served.value)
                    with fn.when(~sleeps.value):
                        sleeps.value = seat.asleep.exchange(0) == 0
                    with fn.when(sleeps.value):
                        fn.call(acquire_lock, ACQUIRE_LOCK, seat.lock, 1)
            served.value = seat.ticket.read()
            _help(fn, team, number, scratch)


class Guest(NamedTuple):
    """help(team), for the threads of an OpenMP team. Those that are not wanted leave at once."""

    isa: Isa

    @property
    def signature(self) -> Signature:
        return Signature((pointer,))

    def generate(self, fn: Function) -> None:
        team = Team(fn.arguments[0])
        number, own_mode = team.guests.add(1) + 1, float_mode(fn)
        with fn.when(number < team.threads):
            _help(fn, team, number, team.seat(number).guest_scratch)
            set_float_mode(fn, own_mode)


def _help(fn: Function, team: Team, number: Value, scratch: Value) -> None:
    def adopt_mode(done: Value) -> Value:
        with fn.when(done == 0):
            set_float_mode(fn, team.float_mode)
        return done == 0

    participate(fn, team, number, scratch, adopt_mode)
