"""The generated CPython builtin `run(program, scratch, *arguments)`: job after job, to the end."""

from typing import NamedTuple

from matmill.cpu.abi.job import (
    BETWEEN_SIGNALS,
    FIRST_SLOT,
    JOB_SLOT,
    WORK,
    Address,
    Integer,
    Invocation,
    Job,
)
from matmill.cpu.abi.objects import Objects
from matmill.cpu.abi.program import (
    PROGRAM_ARGUMENT,
    SCRATCH_ARGUMENT,
    Binding,
    Move,
    ProgramHead,
    StepRecord,
)
from matmill.cpu.runtime.cpython import FASTCALL
from matmill.cpu.runtime.team import SPINS, Participant, Team, count_of, hand_down
from matmill.jit.atomics import Atomic, float_mode, pause
from matmill.jit.function import Function, Signature, Variable
from matmill.jit.isa import Isa
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import boolean, i32, i64, pointer
from matmill.jit.values import Value
from matmill.layout.axes import CACHE_LINE

_TAKES_POINTER = Signature((pointer,))
_GIVES_POINTER = Signature((), pointer)
_CALL_ONE = Signature((pointer, pointer), pointer)


class Pool(Record):
    """The builtin's `self`: the workers, and what it needs of CPython."""

    busy = Nested(Atomic)
    #: How many threads there are, a caller included, and the Python function that starts more.
    threads = Field()
    hire = Field(pointer)
    #: A lock that is never released: waiting for it is a portable way to nap.
    bed = Field(pointer)
    none = Field(pointer)
    ndarray = Field(pointer)
    Py_IncRef = Field(pointer)
    Py_DecRef = Field(pointer)
    PyLong_FromLongLong = Field(pointer)
    PyObject_CallOneArg = Field(pointer)
    PyErr_CheckSignals = Field(pointer)
    PyEval_SaveThread = Field(pointer)
    PyEval_RestoreThread = Field(pointer)
    PyThread_acquire_lock_timed = Field(pointer)
    #: Null, unless OpenMP's threads are to be used in place of the workers.
    guest = Field(pointer)
    GOMP_parallel_start = Field(pointer)
    GOMP_parallel_end = Field(pointer)
    omp_get_max_threads = Field(pointer)
    team = Nested(Team)


class Executor(NamedTuple):
    isa: Isa
    objects: Objects

    @property
    def signature(self) -> Signature:
        return FASTCALL

    def generate(self, fn: Function) -> Value:
        run = _Run(fn, self.objects)
        run.hire()
        with fn.when(~run.raised.value):
            run.steps()
        with fn.when(~run.raised.value):
            fn.call(run.pool.Py_IncRef, _TAKES_POINTER, run.pool.none)
        return run.raised.value.select(0, run.pool.none)


class _Run:
    """One call of the builtin, on the caller's thread."""

    def __init__(self, fn: Function, objects: Objects) -> None:
        self.fn, self.objects, self.arguments = fn, objects, Address(fn.arguments[1])
        self.pool = Pool(objects.array(fn.arguments[0]).data)
        self.program = ProgramHead(objects.array(self.arguments[PROGRAM_ARGUMENT].value).data)
        self.scratch = objects.array(self.arguments[SCRATCH_ARGUMENT].value).data
        #: Whether a Python exception is set.
        self.raised = fn.variable(fn.constant(boolean, 0))
        self.thread_state = fn.variable(fn.constant(pointer, 0))
        self.since_signals = fn.variable(0)

    def hire(self) -> None:
        fn, pool = self.fn, self.pool
        with fn.when(self.program.threads > pool.threads):
            program = self.arguments[PROGRAM_ARGUMENT].value
            self._check(fn.call(pool.PyObject_CallOneArg, _CALL_ONE, pool.hire, program))

    def steps(self) -> None:
        fn, pool, program = self.fn, self.pool, self.program
        steps = StepRecord(program.address + program.first_step)
        own, number = Invocation(fn.stack(Invocation.size)), fn.variable(0)
        own.failed = 0
        with fn.when(program.releases_gil != 0):
            self.thread_state.value = fn.call(pool.PyEval_SaveThread, _GIVES_POINTER)

        with fn.repeat(
            lambda: (number.value < program.steps) & (own.failed == 0) & ~self.raised.value
        ):
            step = steps[number.value]
            pooled = fn.variable(Job(step.job).threads > 1)
            with fn.when(pooled.value):
                pooled.value = pool.busy.replace(0, 1)
            self._bind(
                step, Invocation(pooled.value.select(pool.team.invocation.address, own.address))
            )
            with fn.branch(pooled.value) as (together, alone):
                with together:
                    self._lead(Job(step.job))
                with alone:
                    self._work_alone(Job(step.job), own)
            number.value += 1

        with fn.when(program.releases_gil != 0):
            fn.call(pool.PyEval_RestoreThread, _TAKES_POINTER, self.thread_state.value)
        with fn.when((own.failed != 0) & ~self.raised.value):
            self._complain(steps[number.value - 1], own.culprit)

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

    def _find(self, binding: Binding) -> Value:
        argument = self.arguments[binding.argument].value
        start = self.objects.memory(argument, self.pool.ndarray).data
        is_arena = binding.argument == self.program.arena
        skipped = is_arena.select(-start.as_integer() & CACHE_LINE - 1, 0)
        return start + (skipped + binding.offset)

    def _work_alone(self, job: Job, invocation: Invocation) -> None:
        fn = self.fn
        with fn.loop(job.tasks) as task:
            fresh = self._look_for_signals(job) | (task == 0)
            with fn.when(~self.raised.value):
                fn.call(job.work, WORK, invocation.address, task, self.scratch, fresh.cast(i64))

    def _lead(self, job: Job) -> None:
        """Do the job with the workers, and then let go of them."""
        fn, pool, team = self.fn, self.pool, self.pool.team
        threads = job.threads.at_most(pool.threads)
        team.threads, team.float_mode = threads, float_mode(fn)
        borrowed, elsewhere = self._call_helpers(threads), fn.variable(0)

        def before_task(done: Value) -> Value:
            looked = self._look_for_signals(job)
            with fn.when(self.raised.value), fn.loop(threads) as number:
                elsewhere.value += count_of(team.seat(number).tasks.exchange(0))
            return looked | (done == 0)

        me = Participant(fn, team, fn.constant(i64, 0), self.scratch, fn.variable(0), before_task)
        me.work()
        with fn.when(borrowed):
            fn.call(pool.GOMP_parallel_end, Signature(()))
        self._wait(me, job, elsewhere)
        pool.busy.exchange(0)

    def _wait(self, me: Participant, job: Job, elsewhere: Variable) -> None:
        """Until all is done. Meanwhile go round the seats, since no worker need ever come."""
        fn, pool, team = self.fn, self.pool, self.pool.team
        spins = fn.variable(0)
        with fn.repeat(lambda: me.done.value + elsewhere.value < job.tasks):
            with fn.loop(team.counters) as number, fn.when(team.seat(number).done.read() != 0):
                elsewhere.value += team.seat(number).done.exchange(0)
            me.empty(spins.value % team.threads)
            pause(fn)
            spins.value += 1
            # The worker may be waiting for this very core.
            with fn.when((spins.value > SPINS // 8) & (spins.value % team.threads == 0)):
                nap = Signature((pointer, i64, i32), i32)
                fn.call(pool.PyThread_acquire_lock_timed, nap, pool.bed, 20, 0)

    def _call_helpers(self, threads: Value) -> Value:
        """Start OpenMP's team if it is to be used and large enough, and tell. Else wake workers."""
        fn, pool, team = self.fn, self.pool, self.pool.team
        borrowed = fn.variable((threads > 1) & (pool.guest != 0))
        with fn.when(borrowed.value):
            available = fn.call(pool.omp_get_max_threads, Signature((), i32))
            borrowed.value = available.cast(i64) >= threads
        with fn.branch(borrowed.value) as (openmp, own):
            with openmp:  # The whole team, since libgomp ends the threads that a region leaves out.
                with fn.loop(threads) as number:
                    first, end = team.first_task(number), team.first_task(number + 1)
                    team.seat(number).tasks.exchange(first | end << 32)
                team.guests.exchange(0)
                start = Signature((pointer, pointer, i32))
                fn.call(pool.GOMP_parallel_start, start, pool.guest, team.address, 0)
            with own:
                hand_down(fn, team, fn.constant(i64, 0), team.job.tasks << 32)
        return borrowed.value

    def _look_for_signals(self, job: Job) -> Value:
        """Run Python's handlers if it is time, and tell. One may multiply in the scratch."""
        fn, pool = self.fn, self.pool
        due = (self.since_signals.value > BETWEEN_SIGNALS) & ~self.raised.value
        with fn.when(due):  # A program that keeps the GIL never runs for so long.
            fn.call(pool.PyEval_RestoreThread, _TAKES_POINTER, self.thread_state.value)
            self.raised.value = fn.call(pool.PyErr_CheckSignals, Signature((), i32)) != 0
            fn.call(pool.PyEval_SaveThread, _GIVES_POINTER)
            self.since_signals.value = 0
        self.since_signals.value += job.task_cycles
        return due

    def _complain(self, step: StepRecord, culprit: Value) -> None:
        fn, pool = self.fn, self.pool
        index = fn.call(pool.PyLong_FromLongLong, Signature((i64,), pointer), culprit)
        with fn.when(index != 0):
            fn.call(pool.PyObject_CallOneArg, _CALL_ONE, step.complaint, index)
        self._check(index)
        self.raised.value = fn.constant(boolean, 1)

    def _check(self, reference: Value) -> None:
        """Give up a new reference, which is null after an exception."""
        self.raised.value = reference == 0
        self.fn.call(self.pool.Py_DecRef, _TAKES_POINTER, reference)
