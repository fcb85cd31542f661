"""How threads share a job, in generated code.

Each participant has a seat with a range of tasks. The seats form a tree. A thread keeps its own
share of the range that it is given, and passes the rest to its children as it wakes them. It takes
tasks from the front of its own range, and then from the back of a few others'. So no thread's
bookkeeping grows faster than the root of their number.

A thread reads the invocation only after it has claimed a task, and reports its tasks only when it
leaves, so that cannot change under it. A worker that comes late finds empty ranges, or tasks of a
newer job that it may just as well do.
"""

from collections.abc import Callable
from typing import NamedTuple

from matmill.cpu.runtime.job import JOB_SLOT, WORK, Integer, Invocation, Job
from matmill.jit.atomics import Atomic, float_mode, pause, set_float_mode
from matmill.jit.function import Function, Signature, Variable, signed
from matmill.jit.isa import Isa
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import boolean, i32, i64, pointer
from matmill.jit.values import Value
from matmill.layout.axes import CACHE_LINE

MAX_THREADS = 512

#: About a millisecond of spinning: enough to bridge the NumPy calls between a model's products.
SPINS = 1 << 15
#: Another library's thread waits for a spinning worker's core no longer than so many spins.
_BETWEEN_OFFERS = 512

ACQUIRE_LOCK = Signature((pointer, i32), i32)
#: A seat's children on each level of the tree are one fewer than this.
_FAN = 4
#: So many threads report to one counter. More would queue for its cache line.
_PER_COUNTER = 8
#: In bytes: what a waiting thread prefetches between two looks, and in all, which must fit its L2.
_AT_ONCE, _MOST_AHEAD = 8 * CACHE_LINE, 256 << 10


class Seat(Record):
    """One thread's state. It has 256 bytes, so that no two share a cache line or its neighbour."""

    #: The first unclaimed task in the low 32 bits, and the end of the range in the high ones.
    tasks = Nested(Atomic)
    #: Changes when there is a new job.
    ticket = Nested(Atomic)
    asleep = Nested(Atomic)
    lock = Field(pointer)
    #: For another library's thread. The seat's own worker may come late, with its own.
    guest_scratch = Field(pointer)
    padding = Nested(Integer, 11)
    #: Tasks that some threads have done, and that the caller has not counted yet.
    done = Nested(Atomic)
    more_padding = Nested(Integer, 15)


class Team(Record):
    """The threads on one job. Their seats follow this record."""

    #: The seat of the last of another library's threads that has come.
    guests = Nested(Atomic)
    padding = Nested(Integer, 14)
    PyThread_release_lock = Field(pointer)
    threads = Field()
    float_mode = Field()
    invocation = Nested(Invocation)
    #: Offers the core to any other thread that waits for it.
    make_way = Field(pointer)
    #: Whether the caller waits for the lock `bed`, which is held except when it is being woken.
    is_napping = Nested(Atomic)
    bed = Field(pointer)
    more_padding = Nested(Integer, 5)

    def seat(self, number: Value | int) -> Seat:
        return Seat(self.address + Team.size)[number]

    @property
    def job(self) -> Job:
        return Job(self.invocation.arrays[JOB_SLOT].value)

    @property
    def counters(self) -> Value:
        """How many seats have a `done` that is in use."""
        return (self.threads + (_PER_COUNTER - 1)) // _PER_COUNTER

    def first_task(self, number: Value) -> Value:
        """The first task of a seat's own share."""
        return self.job.tasks * number.at_most(self.threads) // self.threads

    def share_out(self, fn: Function, first: Value, count: Value) -> None:
        """Seat a range of tasks evenly, for threads that need no waking."""
        with fn.loop(self.threads) as number:
            start, end = (first + count * n // self.threads for n in (number, number + 1))
            self.seat(number).tasks.exchange(start | end << 32)


def hand_down(fn: Function, team: Team, number: Value, tasks: Value) -> None:
    """Seat a range of claimed tasks: in the subtrees of `number`, the largest first, and in it."""
    first, end = tasks & 0xFFFFFFFF, fn.variable(tasks >> 32)
    span = fn.variable(1)
    with fn.repeat(lambda: (number % (span.value * _FAN) == 0) & (span.value < team.threads)):
        span.value *= _FAN
    with fn.repeat(lambda: span.value > 1):
        span.value //= _FAN
        with fn.loop(_FAN - 1) as turn:
            child = number + span.value * (_FAN - 1 - turn)
            with fn.when(child < team.threads):
                start = team.first_task(child).at_least(first)
                with fn.when(start < end.value):
                    team.seat(child).tasks.exchange(start | end.value << 32)
                    _wake(fn, team, team.seat(child))
                    end.value = start
    team.seat(number).tasks.exchange(first | end.value << 32)


def _wake(fn: Function, team: Team, seat: Seat) -> None:
    seat.ticket.add(1)
    with fn.when(seat.asleep.exchange(0) != 0):
        fn.call(team.PyThread_release_lock, Signature((pointer,)), seat.lock)


class Lookahead:
    """What a thread prefetches while it waits: the start of its share of the next weights."""

    def __init__(self, fn: Function) -> None:
        self._fn, self._place, self._left = fn, fn.variable(fn.constant(pointer, 0)), fn.variable(0)

    def aim(self, team: Team, number: Value) -> None:
        """The job must not have ended."""
        call = team.invocation
        first, end = (call.upcoming_share(n, team.threads) for n in (number, number + 1))
        self._place.value = call.upcoming + first
        self._left.value = (end - first).at_most(_MOST_AHEAD)

    def spin(self) -> None:
        """One turn of a wait."""
        with self._fn.branch(self._left.value > 0) as (some, none):
            with some:
                for offset in range(0, _AT_ONCE, CACHE_LINE):
                    (self._place.value + offset).prefetch(level=2)
                self._place.value += _AT_ONCE
                self._left.value -= _AT_ONCE
            with none:
                pause(self._fn)


class Participant(NamedTuple):
    """One thread's part in a job."""

    fn: Function
    team: Team
    number: Value
    scratch: Value
    #: How many tasks it has done.
    done: Variable
    #: `before(tasks done)` precedes each task, and gives its `fresh`.
    before: Callable[[Value], Value]

    def work(self) -> None:
        """Empty its own seat, and then those that are a power of two further on."""
        distance, threads = self.fn.variable(0), self.team.threads
        with self.fn.repeat(lambda: distance.value < threads):
            self.empty((self.number + distance.value) % threads)
            distance.value = (2 * distance.value).at_least(1)

    def empty(self, number: Value) -> None:
        fn, team = self.fn, self.team
        tasks, own = team.seat(number).tasks, number == self.number
        seen = fn.variable(tasks.read())
        with fn.repeat(lambda: count_of(seen.value) > 0):
            with fn.when(tasks.replace(seen.value, seen.value + own.select(1, -1 << 32))):
                task = own.select(seen.value & 0xFFFFFFFF, (seen.value >> 32) - 1)
                fresh = self.before(self.done.value).cast(i64)
                fn.call(team.job.work, WORK, team.invocation.address, task, self.scratch, fresh)
                self.done.value += 1
            seen.value = tasks.read()


def count_of(tasks: Value) -> Value:
    """How many tasks a seat's range holds."""
    return (tasks >> 32) - (tasks & 0xFFFFFFFF)


class Worker(NamedTuple):
    """serve(team, seat number, scratch, PyThread_acquire_lock), which never returns."""

    target: Isa

    @signed(Signature((pointer, i64, pointer, pointer)))
    def generate(self, fn: Function) -> None:
        address, number, scratch, acquire_lock = fn.arguments
        team = Team(address)
        seat = team.seat(number)
        served, lookahead = fn.variable(0), Lookahead(fn)

        with fn.repeat(lambda: fn.constant(boolean, 1)):
            spins = fn.variable(0)
            with fn.repeat(lambda: seat.ticket.read() == served.value):
                lookahead.spin()
                spins.value += 1
                with fn.when(spins.value % _BETWEEN_OFFERS == 0):
                    fn.call(team.make_way, Signature((), i32))
                with fn.when(spins.value > SPINS):
                    seat.asleep.exchange(1)
                    # Whoever clears the flag decides: if the caller does, it releases the lock.
                    sleeps = fn.variable(seat.ticket.read() == served.value)
                    with fn.when(~sleeps.value):
                        sleeps.value = seat.asleep.exchange(0) == 0
                    with fn.when(sleeps.value):
                        fn.call(acquire_lock, ACQUIRE_LOCK, seat.lock, 1)
            served.value = seat.ticket.read()
            with fn.when(number % _FAN == 0):
                tasks = seat.tasks.exchange(0)
                with fn.when(count_of(tasks) > 0):
                    hand_down(fn, team, number, tasks)
            _help(fn, team, number, scratch, lookahead)


class Guest(NamedTuple):
    """help(team), for another library's threads. Any that are not wanted leave."""

    target: Isa

    @signed(Signature((pointer,)))
    def generate(self, fn: Function) -> None:
        team = Team(fn.arguments[0])
        number, own_mode = team.guests.add(1) + 1, float_mode(fn)
        with fn.when(number < team.threads):
            _help(fn, team, number, team.seat(number).guest_scratch)
            set_float_mode(fn, own_mode)


def _help(
    fn: Function, team: Team, number: Value, scratch: Value, lookahead: Lookahead | None = None
) -> None:
    def adopt_mode(done: Value) -> Value:
        with fn.when(done == 0):
            set_float_mode(fn, team.float_mode)
        return done == 0

    done = fn.variable(0)
    Participant(fn, team, number, scratch, done, adopt_mode).work()
    with fn.when(done.value > 0):
        if lookahead:
            lookahead.aim(team, number)
        team.seat(number % team.counters).done.add(done.value)
        with fn.when(team.is_napping.read() != 0), fn.when(team.is_napping.exchange(0) != 0):
            fn.call(team.PyThread_release_lock, Signature((pointer,)), team.bed)
