"""How the plans for many threads behave, as far as a machine with few cores can tell.

For the products of the suites, and for each number of threads:

- measured: the plan's time on one thread, over that of the plan for one thread;
- counted: the bytes that its stage kernels read, over the operands';
- simulated: the share of the time in which the threads are busy, if tasks are dealt and stolen as
  the executor does it, and take the time that their sizes suggest. *Unequal* has every second
  core at half speed.
"""

import argparse
import heapq
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import matmill as mm
from benchmarks.floats import LAYERS, PLAIN, plain_operands, random
from benchmarks.plans import drafted, problem_of, relative_seconds
from benchmarks.tables import head, line, machine, marked
from matmill.api.matmul import matmul_request
from matmill.compiler.jobs.actions import this_machine
from matmill.cpu.gemm.cost import Model
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.runtime.code import LITERALS_OFFSET, ProgramHead, assemble
from matmill.cpu.runtime.grid import EncodedJob
from matmill.cpu.runtime.job import Job
from matmill.jit.records import WORD, pack_words
from matmill.layout.axes import ceil_div
from matmill.program.drafts import Draft
from matmill.program.executable import Call, Executable
from matmill.targets import host

SLOWER, PACKED, BUSY = 1.15, 2, 0.85
#: There is enough work if each thread gets so many cycles: some 40 us.
_ENOUGH = 200_000


class Row(NamedTuple):
    name: str
    slower: float
    packed: float
    #: With equal and with unequal cores. None if there is not enough work.
    busy: tuple[float, float] | None


def products() -> Iterator[tuple[str, Any, Any]]:
    for dtype, case in itertools.product((np.float32, np.float64), PLAIN):
        yield plain_operands(dtype, *case)
    for format, (m, k, n) in itertools.product(("f32", "f16", "int8"), LAYERS):
        x = random((m, k), np.float16 if format == "f16" else np.float32)
        yield f"{format} {m, k, n}", x, mm.pack(random((k, n), seed=1), format)
    for format, m in itertools.product(("q4_0", "q5_1", "q8_0"), (1, 8, 256)):
        w = mm.pack(random((2048, 5632), seed=1), format)
        yield f"{format} {m, *w.shape}", random((m, 2048)), w


def member(job: EncodedJob, name: str) -> int:
    return memoryview(job.code).cast("q")[Job.offset_of(name) // WORD]


def packed_share(plan: Plan) -> float:
    model = Model(plan.problem, plan.methods, plan.turned, False, plan.target, host.caches())
    (sides,) = model.sides
    sizes = [side.lines * side.depth * side.stored for side in sides]
    packed = sum(
        plan.problem.matrices * size * model.packings(plan.blocks, number, plan.threads)
        for number, size in enumerate(sizes)
        if plan.methods[0].packers[number]
    )
    return packed / sum(size * side.matrices for size, side in zip(sizes, sides, strict=True))


def item_sizes(plan: Plan) -> np.ndarray:
    """Of the product's own job, in its order."""

    def parts(length: int, block: int) -> np.ndarray:
        return np.minimum(block, length - np.arange(0, length, block))

    problem, blocks, depth = plan.problem, plan.blocks, plan.problem.products[0].depth
    sizes = np.outer(parts(problem.rows, blocks.rows), parts(problem.columns, blocks.columns))
    segments = parts(depth, plan.methods[0].segment if blocks.split else depth)
    matrix = np.outer(segments, sizes.T if blocks.downwards else sizes)
    return np.tile(matrix.ravel(), problem.matrices)


def finishing_time(tasks: Sequence[float], speeds: Sequence[float]) -> float:
    """Each thread empties its own range from the front, and then others' from the back."""
    threads = len(speeds)
    bounds = [len(tasks) * number // threads for number in range(threads + 1)]
    ranges = [deque(tasks[first:end]) for first, end in itertools.pairwise(bounds)]
    near = [0, *(1 << bit for bit in range((threads - 1).bit_length()))]
    free, end = [(0.0, number) for number in range(threads)], 0.0
    while free:
        now, number = heapq.heappop(free)
        distances = near if number else [*near, *range(threads)]
        victims = (ranges[(number + distance) % threads] for distance in distances)
        if victim := next(filter(None, victims), None):
            task = victim.popleft() if victim is ranges[number] else victim.pop()
            heapq.heappush(free, (now + task / speeds[number], number))
        end = max(end, now)
    return end


def busy_share(plan: Plan, jobs: Sequence[EncodedJob], speeds: Sequence[float]) -> float:
    """The jobs before the product's own stage its operands, and one after it adds segments."""
    own, elapsed = jobs[-1 - plan.blocks.split], 0.0
    for job in jobs:
        items, per_task = member(job, "items"), member(job, "items_per_task")
        sizes = item_sizes(plan) if job is own and not plan.stacked else np.ones(items)
        tasks = np.add.reduceat(sizes / sizes.sum() * job.cycles, np.arange(0, items, per_task))
        assert len(tasks) == ceil_div(items, per_task) == member(job, "tasks")
        elapsed += finishing_time(tasks.tolist(), speeds[: job.threads])
    return sum(job.cycles for job in jobs) / (elapsed * sum(speeds))


def rows_for(name: str, a: Any, b: Any, counts: Sequence[int], rounds: int) -> list[Row]:
    problem, plans, calls, shares = problem_of(a, b), [], [], []
    for threads in (1, *counts):
        with mm.num_threads(threads):
            plans.append(plan := this_machine().plan(problem))
        draft = drafted(a, b, lambda _, plan=plan: plan)
        jobs = [step.job for step in draft.lowered.steps()[0]]
        speeds = [1.0] * threads, [1 / (1 + number % 2) for number in range(threads)]
        is_enough = plan.cycles >= _ENOUGH * threads
        shares.append(tuple(busy_share(plan, jobs, x) for x in speeds) if is_enough else None)
        calls.append(on_one_thread(draft))
    alone, *seconds = relative_seconds(calls, matmul_request(a, b).arguments, rounds)
    figures = zip(seconds, plans[1:], shares[1:], strict=True)
    return [Row(name, time / alone, packed_share(plan), busy) for time, plan, busy in figures]


def on_one_thread(draft: Draft) -> Call:
    """The same tasks, all for the caller."""
    executable, steps, place = Executable(draft), [], Job.offset_of("threads")
    for step in draft.lowered.steps()[0]:
        code = step.job.code[:place] + pack_words([1]) + step.job.code[place + WORD :]
        steps.append(step._replace(job=step.job._replace(code=code, threads=1)))
    content = executable.code.content
    end = memoryview(content).cast("q")[ProgramHead.offset_of("first_step") // WORD]
    executable.code = assemble(steps, content[LITERALS_OFFSET:end], draft.lowered.arena_argument)
    return Call(executable, executable.code.content)


def figures(rows: Sequence[Row]) -> dict[str, str]:
    slower, packed = np.array([x.slower for x in rows]), max(x.packed for x in rows)
    busy, unequal = np.array([x.busy for x in rows if x.busy]).reshape(-1, 2).T
    worst = marked(f"{slower.max():.2f}", slower.max() > SLOWER)
    least = marked(f"{busy.min(initial=1):.0%}", busy.min(initial=1) < BUSY)
    return {
        f"measured: time on one thread, over the one-thread plan's; mean / worst (≤ {SLOWER})": (
            f"{slower.mean():.2f} / {worst}"
        ),
        "products over that bar": str(sum(slower > SLOWER)),
        f"counted: the most bytes packed, over the operands' (≤ {PACKED})": marked(
            f"{packed:.1f}", packed > PACKED
        ),
        f"simulated: threads busy; mean / least (≥ {BUSY:.0%})": f"{busy.mean():.0%} / {least}",
        "simulated: the same with every second core at half speed": (
            f"{unequal.mean():.0%} / {unequal.min(initial=1):.0%}"
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64, 128])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", metavar="REGEX", help="just the products that match")
    given = parser.parse_args()
    print(f"### cores, {machine()}\n")
    print("| product | " + " | ".join(f"{n}: slower, packed, busy" for n in given.threads) + " |")
    print("| --- |" + " --- |" * len(given.threads))
    table = []
    for name, a, b in (case for case in products() if re.search(given.only, case[0])):
        table.append(rows := rows_for(name, a, b, given.threads, given.rounds))
        cells = [
            f"{x.slower:.2f}, {x.packed:.1f}" + "".join(f", {y:.0%}" for y in x.busy or ())
            for x in rows
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    columns = [figures(rows) for rows in zip(*table, strict=True)]
    print("\n" + head(f"for {len(table)} products", *(f"{n} threads:" for n in given.threads)))
    for what in columns[0]:
        print(line(what, *(column[what] for column in columns)))


if __name__ == "__main__":
    main()
