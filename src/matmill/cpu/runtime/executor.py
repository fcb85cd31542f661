"""The generated CPython builtin `run(program, scratch, *arguments)`: job after job, to the end."""

from collections.abc import Callable
from typing import NamedTuple

from matmill.cpu.runtime import code, cpython
from matmill.cpu.runtime.blas import Blas
from matmill.cpu.runtime.code import Binding, Move, ProgramHead, StepRecord
from matmill.cpu.runtime.cpython import Objects
from matmill.cpu.runtime.job import (
    BETWEEN_SIGNALS,
    FIRST_SLOT,
    JOB_SLOT,
    WORK,
    Address,
    Integer,
    Invocation,
    Job,
)
from matmill.cpu.runtime.team import SPINS, Lookahead, Participant, Team, count_of, hand_down
from matmill.jit.atomics import Atomic, float_mode
from matmill.jit.function import Function, Signature, Variable, signed
from matmill.jit.isa import Isa
from matmill.jit.records import WORD, Field, Nested, Record
from matmill.jit.types import boolean, i32, i64, pointer
from matmill.jit.values import Value
from matmill.layout.axes import CACHE_LINE

#: For a lock, so many microseconds.
_WAIT = Signature((pointer, i64, i32), i32)
_NAP, _FOR_EVER = 20, -1


class ThreadPool(Record):
    """The builtin's `self`: the workers, and what it needs of CPython."""

    busy = Nested(Atomic)
    #: How many threads there are, a caller included, and the Python function that starts more.
    threads = Field()
    hire = Field(pointer)
    none = Field(pointer)
    ndarray = Field(pointer)
    Py_IncRef = Field(pointer)
    Py_DecRef = Field(pointer)
    PyBytes_FromStringAndSize = Field(pointer)
    PyObject_CallOneArg = Field(pointer)
    PyErr_CheckSignals = Field(pointer)
    PyEval_SaveThread = Field(pointer)
    PyEval_RestoreThread = Field(pointer)
    PyThread_acquire_lock_timed = Field(pointer)
    #: What a thread of OpenMP's does for a job, and one of OpenBLAS's.
    guest = Field(pointer)
    blas_guest = Field(pointer)
    #: Null, unless OpenMP's threads are to be used in place of the workers.
    GOMP_parallel_start = Field(pointer)
    GOMP_parallel_end = Field(pointer)
    omp_get_max_threads = Field(pointer)
    blas = Nested(Blas)
    #: So that the team starts a pair of cache lines.
    padding = Nested(Integer, 16)
    team = Nested(Team)


class Executor(NamedTuple):
    target: Isa
    objects: Objects

    @signed(cpython.FASTCALL)
    def generate(self, fn: Function) -> Value:
        run = _Run(fn, self.objects)
        run.hire()
        with fn.when(~run.raised.value):
            run.steps()
        with fn.when(~run.raised.value):
            fn.call(run.pool.Py_IncRef, cpython.TAKES_POINTER, run.pool.none)
        return run.raised.value.select(0, run.pool.none)


class BlasGuest(NamedTuple):
    """help(pool)"""

    target: Isa

    @signed(cpython.TAKES_POINTER)
    def generate(self, fn: Function) -> None:
        pool = ThreadPool(fn.arguments[0])
        pool.blas.greet(fn)
        fn.call(pool.guest, cpython.TAKES_POINTER, pool.team.address)


def _afresh(done: Value) -> Value:
    """Take tasks on a thread whose scratch other code uses in between."""
    return done.code.constant(boolean, 1)


class _Run:
    """One call of the builtin, on the caller's thread."""

    def __init__(self, fn: Function, objects: Objects) -> None:
        self.fn, self.objects, self.arguments = fn, objects, Address(fn.arguments[1])
        self.pool = ThreadPool(objects.array(fn.arguments[0]).data)
        self.program = ProgramHead(self.arguments[code.PROGRAM_ARGUMENT].value + objects.contents)
        self.scratch = objects.array(self.arguments[code.SCRATCH_ARGUMENT].value).data
        #: Whether a Python exception is set.
        self.raised = fn.variable(fn.constant(boolean, 0))
        self.thread_state = fn.variable(fn.constant(pointer, 0))
        self.since_signals = fn.variable(0)
        self.uses_blas = fn.variable(fn.constant(boolean, 0))

    def hire(self) -> None:
        fn, pool = self.fn, self.pool
        threads = self.program.threads
        with fn.when(threads > 1):
            with fn.when((threads > pool.threads) | pool.blas.is_search_due(fn)):
                program = self.arguments[code.PROGRAM_ARGUMENT].value
                self._check(fn.call(pool.PyObject_CallOneArg, cpython.CALL_ONE, pool.hire, program))
            self.uses_blas.value = pool.blas.is_to_be_used(fn, threads)

    def steps(self) -> None:
        fn, pool, program = self.fn, self.pool, self.program
        steps = StepRecord(program.address + program.first_step)
        own, number = Invocation(fn.stack(Invocation.size)), fn.variable(0)
        own.failed = own.jumps = 0
        with fn.when(program.releases_gil != 0):
            self.thread_state.value = fn.call(pool.PyEval_SaveThread, cpython.GIVES_POINTER)

        with fn.repeat(
            lambda: (number.value < program.steps) & (own.failed == 0) & ~self.raised.value
        ):
            step = steps[number.value]
            pooled = fn.variable(Job(step.job).threads > 1)
            with fn.when(pooled.value):
                pooled.value = pool.busy.replace(0, 1)
            invocation = pooled.value.select(pool.team.invocation.address, own.address)
            self._bind(step, Invocation(invocation))
            with fn.branch(pooled.value) as (together, alone):
                with together:
                    self._lead(Job(step.job), own)
                with alone:
                    self._work_alone(Job(step.job), own)
            number.value += 1 + step.jump * own.jumps

        with fn.when(program.releases_gil != 0):
            fn.call(pool.PyEval_RestoreThread, cpython.TAKES_POINTER, self.thread_state.value)
        with fn.when((own.failed != 0) & ~self.raised.value):
            self._raise(steps[number.value - 1], own.culprit)

    def _bind(self, step: StepRecord, invocation: Invocation) -> None:
        bindings = Binding(self.program.address + step.first_binding)
        invocation.arrays[JOB_SLOT].value = step.job
        with self.fn.loop(step.bindings) as number:
            invocation.arrays[number + FIRST_SLOT].value = self._find(bindings[number])
        moves = Move(bindings[step.bindings].address)
        with self.fn.loop(step.moves) as number:
            move = moves[number]
            distance = Integer(self._find(move.index)).value * move.stride
            invocation.arrays[move.binding + FIRST_SLOT].value += distance
        blocks = invocation.upcoming_blocks
        blocks.count, blocks.stride = step.upcoming_blocks.count, step.upcoming_blocks.stride
        with self.fn.when(blocks.count > 0):
            invocation.upcoming = self._find(Binding(self.program.address + step.upcoming))

    def _find(self, binding: Binding) -> Value:
        is_own = binding.argument == code.PROGRAM_ARGUMENT
        is_listed = binding.argument < 0
        number = is_listed.select(code.FIRST_ARGUMENT, binding.argument)
        argument = self.arguments[is_own.select(code.SCRATCH_ARGUMENT, number)].value
        data = self.fn.variable(self.objects.memory(argument, self.pool.ndarray).data)
        with self.fn.when(is_listed):
            data.value = Address(data.value)[-1 - binding.argument].value
        start = is_own.select(self.program.address, data.value)
        is_arena = binding.argument == self.program.arena
        skipped = is_arena.select(-start.as_integer() & CACHE_LINE - 1, 0)
        return start + (skipped + binding.offset)

    def _work_alone(self, job: Job, invocation: Invocation) -> None:
        fn = self.fn
        with fn.loop(job.tasks) as task:
            fresh = self._look_for_signals(job.task_cycles) | (task == 0)
            with fn.when(~self.raised.value):
                fn.call(job.work, WORK, invocation.address, task, self.scratch, fresh.cast(i64))

    def _lead(self, job: Job, own: Invocation) -> None:
        """Do the job on several threads, and then let go of the pool."""
        fn, pool, team = self.fn, self.pool, self.pool.team
        team.threads, team.float_mode = job.threads.at_most(pool.threads), float_mode(fn)
        team.invocation.failed = 0
        with fn.when(self.uses_blas.value):
            self.uses_blas.value = ~pool.blas.is_shunned(fn)
        with fn.branch(self.uses_blas.value) as (blas, usual):
            with blas:
                self._hand_to_blas(job)
            with usual:
                self._work_with_helpers(job)
        own.failed, own.culprit = team.invocation.failed, team.invocation.culprit
        pool.busy.exchange(0)

    def _hand_to_blas(self, job: Job) -> None:
        """Run a job on OpenBLAS's threads, in rounds, since signals wait while it has this one."""
        fn, pool, team = self.fn, self.pool, self.pool.team
        each = job.task_cycles.like(BETWEEN_SIGNALS) // (job.task_cycles + 1) + 1
        done, lock = fn.variable(0), pool.blas.lock
        me = Participant(fn, team, fn.constant(i64, 0), self.scratch, fn.variable(0), _afresh)
        team.seat(0).guest_scratch = self.scratch
        with fn.loop(job.tasks, step=each * team.threads) as first:
            count = (job.tasks - first).at_most(each * team.threads)
            self._look_for_signals(job.task_cycles * count // team.threads)
            with fn.when(~self.raised.value):
                team.share_out(fn, first, count)
                team.guests.exchange(-1)
                with (
                    fn.when(~pool.blas.is_shunned(fn)),
                    fn.when(fn.call(pool.PyThread_acquire_lock_timed, _WAIT, lock, 0, 0) == 1),
                ):
                    pool.blas.run(fn, team.threads, pool.blas_guest, pool.address)
                    fn.call(team.PyThread_release_lock, cpython.TAKES_POINTER, lock)
                self._wait(me, first + count, done)

    def _work_with_helpers(self, job: Job) -> None:
        fn, pool, team, threads = self.fn, self.pool, self.pool.team, self.pool.team.threads
        borrowed, elsewhere = self._call_helpers(threads), fn.variable(0)

        def before_task(done: Value) -> Value:
            looked = self._look_for_signals(job.task_cycles)
            with fn.when(self.raised.value), fn.loop(threads) as number:
                elsewhere.value += count_of(team.seat(number).tasks.exchange(0))
            return looked | (done == 0)

        me = Participant(fn, team, fn.constant(i64, 0), self.scratch, fn.variable(0), before_task)
        me.work()
        with fn.when(borrowed):
            fn.call(pool.GOMP_parallel_end, Signature(()))
        self._wait(me, job.tasks, elsewhere)

    def _wait(self, me: Participant, tasks: Value, elsewhere: Variable) -> None:
        """Until so many are done. Meanwhile go round the seats, since no worker need ever come."""
        fn, team, spins = self.fn, self.pool.team, self.fn.variable(0)

        def is_pending() -> Value:
            with fn.loop(team.counters) as number, fn.when(team.seat(number).done.read() != 0):
                elsewhere.value += team.seat(number).done.exchange(0)
            return me.done.value + elsewhere.value < tasks

        lookahead = Lookahead(fn)
        lookahead.aim(team, me.number)
        with fn.repeat(is_pending):
            me.empty(spins.value % team.threads)
            lookahead.spin()
            spins.value += 1
            # The worker may be waiting for this very core.
            with fn.when((spins.value > SPINS // 8) & (spins.value % team.threads == 0)):
                self._nap(is_pending)

    def _nap(self, is_pending: Callable[[], Value]) -> None:
        """A worker that reports ends it. Windows would stretch it to as much as 15 ms."""
        fn, team, wait = self.fn, self.pool.team, self.pool.PyThread_acquire_lock_timed
        was_woken = fn.variable(fn.constant(boolean, 0))
        team.is_napping.exchange(1)
        with fn.when(is_pending()):
            was_woken.value = fn.call(wait, _WAIT, team.bed, _NAP, 0) == 1
        # Whoever clears the flag decides: if a worker does, it releases the lock.
        with fn.when(~was_woken.value), fn.when(team.is_napping.exchange(0) == 0):
            fn.call(wait, _WAIT, team.bed, _FOR_EVER, 0)

    def _call_helpers(self, threads: Value) -> Value:
        """Start OpenMP's team if it is to be used and large enough, and tell. Else wake workers."""
        fn, pool, team = self.fn, self.pool, self.pool.team
        borrowed = fn.variable((threads > 1) & (pool.GOMP_parallel_start != 0))
        with fn.when(borrowed.value):
            available = fn.call(pool.omp_get_max_threads, Signature((), i32))
            borrowed.value = available.cast(i64) >= threads
        with fn.branch(borrowed.value) as (openmp, own):
            with openmp:  # The whole team, since libgomp ends the threads that a region leaves out.
                team.share_out(fn, threads.like(0), team.job.tasks)
                team.guests.exchange(0)
                start = Signature((pointer, pointer, i32))
                fn.call(pool.GOMP_parallel_start, start, pool.guest, team.address, 0)
            with own:
                hand_down(fn, team, fn.constant(i64, 0), team.job.tasks << 32)
        return borrowed.value

    def _look_for_signals(self, cycles: Value) -> Value:
        """Before so long a task: run Python's handlers if it is time, and tell.

        One of them may multiply in the scratch.
        """
        fn, pool = self.fn, self.pool
        due = (self.since_signals.value > BETWEEN_SIGNALS) & ~self.raised.value
        with fn.when(due):  # A program that keeps the GIL never runs for so long.
            fn.call(pool.PyEval_RestoreThread, cpython.TAKES_POINTER, self.thread_state.value)
            self.raised.value = fn.call(pool.PyErr_CheckSignals, Signature((), i32)) != 0
            fn.call(pool.PyEval_SaveThread, cpython.GIVES_POINTER)
            self.since_signals.value = 0
        self.since_signals.value += cycles
        return due

    def _raise(self, step: StepRecord, culprit: Value) -> None:
        fn, pool, numbers = self.fn, self.pool, Integer(self.fn.stack(2 * WORD))
        numbers[0].value, numbers[1].value = culprit, step.limit
        failure = fn.call(
            pool.PyBytes_FromStringAndSize, cpython.NEW_BYTES, numbers.address, 2 * WORD
        )
        with fn.when(failure != 0):
            fn.call(pool.PyObject_CallOneArg, cpython.CALL_ONE, step.on_error, failure)
        self._check(failure)
        self.raised.value = fn.constant(boolean, 1)

    def _check(self, reference: Value) -> None:
        """Give up a new reference, which is null after an exception."""
        self.raised.value = reference == 0
        self.fn.call(self.pool.Py_DecRef, cpython.TAKES_POINTER, reference)
