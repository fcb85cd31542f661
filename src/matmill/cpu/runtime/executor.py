"""The generated CPython builtin `run(job, scratch, *arrays)`, whose arguments are all ndarrays."""

from typing import NamedTuple

from matmill.cpu.abi.job import JOB_SLOT, SCRATCH_SLOT, WORK, Address, Call, Integer, Job
from matmill.cpu.runtime.team import SPINS, Seat, Team, count_of, participate
from matmill.jit.atomics import Atomic, float_mode, pause
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.records import WORD, Field, Nested, Record
from matmill.jit.types import boolean, i32, i64, pointer
from matmill.jit.values import Value

_TAKES_POINTER = Signature((pointer,))


class Pool(Record):
    """The builtin's `self`: the workers, and what it needs of CPython."""

    busy = Nested(Atomic)
    #: How many threads there are, a caller included, and the Python function that starts more.
    threads = Field()
    hire = Field(pointer)
    #: A lock that is never released: waiting for it is a portable way to nap.
    bed = Field(pointer)
    none = Field(pointer)
    Py_IncRef = Field(pointer)
    PyObject_CallOneArg = Field(pointer)
    PyErr_CheckSignals = Field(pointer)
    PyEval_SaveThread = Field(pointer)
    PyEval_RestoreThread = Field(pointer)
    PyThread_release_lock = Field(pointer)
    PyThread_acquire_lock_timed = Field(pointer)
    #: Null, unless OpenMP's threads are to be used in place of the workers.
    guest = Field(pointer)
    GOMP_parallel_start = Field(pointer)
    GOMP_parallel_end = Field(pointer)
    omp_get_max_threads = Field(pointer)
    team = Nested(Team)


class Entry(NamedTuple):
    isa: Isa
    #: The size of an object's header, after which an ndarray keeps the address of its data.
    header: int

    @property
    def signature(self) -> Signature:
        return Signature((pointer, pointer, i64), pointer)  # METH_FASTCALL

    def generate(self, fn: Function) -> Value:
        objects = Address(fn.arguments[1])
        pool, job = Pool(self._data(fn.arguments[0])), Job(self._data(objects[JOB_SLOT].value))
        alone = Team(fn.stack(Team.size + Seat.size))
        result = fn.variable(pool.none)

        with fn.branch(job.tasks_between_signals == 0) as (brief, long):
            with brief:
                scratch = self._begin(fn, alone.call)
                with fn.loop(job.tasks) as task:
                    fn.call(
                        job.work, WORK, alone.call.address, task, scratch, (task == 0).cast(i64)
                    )
                fn.call(pool.Py_IncRef, _TAKES_POINTER, pool.none)
            with long:
                with fn.branch(job.threads > pool.threads) as (short_handed, staffed):
                    with short_handed:  # Gives a reference to None, or null with an exception.
                        call_one = Signature((pointer, pointer), pointer)
                        result.value = fn.call(
                            pool.PyObject_CallOneArg, call_one, pool.hire, objects.value
                        )
                    with staffed:
                        fn.call(pool.Py_IncRef, _TAKES_POINTER, pool.none)
                with fn.when(result.value != 0):
                    result.value = self._lead(fn, pool, job, alone).select(0, pool.none)
        return result.value

    def _data(self, array: Value) -> Value:
        return (array + self.header).load(pointer)

    def _begin(self, fn: Function, call: Call) -> Value:
        """Describe this call in `call`, and give the caller's scratch."""
        _, objects, count = fn.arguments
        Integer(call.counter.address).value = 0
        with fn.loop(count) as slot:
            call.arrays[slot].value = self._data((objects + slot * WORD).load(pointer))
        return call.arrays[SCRATCH_SLOT].value

    def _lead(self, fn: Function, pool: Pool, job: Job, alone: Team) -> Value:
        """Run the job without the GIL, with the workers if they are free. True if interrupted."""
        pooled = fn.variable(job.threads > 1)
        with fn.when(pooled.value):
            pooled.value = pool.busy.replace(0, 1)
        team = Team(pooled.value.select(pool.team.address, alone.address))
        threads = pooled.value.select(job.threads.at_most(pool.threads), 1)
        scratch = self._begin(fn, team.call)
        team.threads, team.float_mode = threads, float_mode(fn)
        team.done.exchange(0)

        release_gil = Signature((), pointer)
        state = fn.call(pool.PyEval_SaveThread, release_gil)
        with fn.loop(threads) as number:
            first, end = job.tasks * number // threads, job.tasks * (number + 1) // threads
            team.seat(number).tasks.exchange(first | end << 32)
        borrowed = self._call_helpers(fn, pool, team, threads)

        interrupted = fn.variable(fn.constant(boolean, 0))

        def look_for_signals(done: Value) -> Value:
            # A handler may multiply too, so afterwards nothing in the scratch can be trusted.
            due = done % job.tasks_between_signals == 0
            with fn.when(due & (done > 0) & ~interrupted.value):
                fn.call(pool.PyEval_RestoreThread, _TAKES_POINTER, state)
                interrupted.value = fn.call(pool.PyErr_CheckSignals, Signature((), i32)) != 0
                fn.call(pool.PyEval_SaveThread, release_gil)
                with fn.when(interrupted.value), fn.loop(threads) as number:
                    team.done.add(count_of(team.seat(number).tasks.exchange(0)))
            return due

        participate(fn, team, fn.constant(i64, 0), scratch, look_for_signals)
        with fn.when(borrowed):
            fn.call(pool.GOMP_parallel_end, Signature(()))
        spins = fn.variable(0)
        with fn.repeat(lambda: team.done.read() < job.tasks):
            pause(fn)
            spins.value += 1
            with fn.when(spins.value > SPINS // 8):  # The worker may be waiting for this very core.
                nap = Signature((pointer, i64, i32), i32)
                fn.call(pool.PyThread_acquire_lock_timed, nap, pool.bed, 20, 0)
        with fn.when(pooled.value):
            pool.busy.exchange(0)
        fn.call(pool.PyEval_RestoreThread, _TAKES_POINTER, state)
        return interrupted.value

    def _call_helpers(self, fn: Function, pool: Pool, team: Team, threads: Value) -> Value:
        """Start OpenMP's team if it is to be used and large enough, and tell. Else wake workers."""
        borrowed = fn.variable((threads > 1) & (pool.guest != 0))
        with fn.when(borrowed.value):
            available = fn.call(pool.omp_get_max_threads, Signature((), i32))
            borrowed.value = available.cast(i64) >= threads
        with fn.branch(borrowed.value) as (openmp, own):
            with openmp:  # The whole team, since libgomp ends the threads that a region leaves out.
                team.guests.exchange(0)
                start = Signature((pointer, pointer, i32))
                fn.call(pool.GOMP_parallel_start, start, pool.guest, team.address, 0)
            with own, fn.loop(threads, start=1) as number:
                seat = team.seat(number)
                seat.ticket.add(1)
                with fn.when(seat.asleep.exchange(0) != 0):
                    fn.call(pool.PyThread_release_lock, _TAKES_POINTER, seat.lock)
        return borrowed.value
