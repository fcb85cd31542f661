"""The search for the cheapest plan of a problem."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from matmill.cpu.gemm import blocking
from matmill.cpu.gemm.blocking import Blocker, Blocking
from matmill.cpu.gemm.cost import Model
from matmill.cpu.gemm.instructions import least_work, tiles_share
from matmill.cpu.gemm.method import Method, methods_for
from matmill.cpu.gemm.plan import Plan, epilogue_for, fitted
from matmill.cpu.gemm.prices import prices_for
from matmill.cpu.gemm.problem import Problem, Product, View
from matmill.cpu.pack.blocks import Decode
from matmill.cpu.reduce.plan import reduction_blocks, selection_cycles
from matmill.cpu.runtime.job import COLD_BYTES_PER_CYCLE, TASKS_PER_THREAD, threads_for
from matmill.formats.panels import Panels
from matmill.jit.types import f32
from matmill.layout.axes import round_up
from matmill.layout.sizes import Dim, smallest, typical
from matmill.lazy import lazy
from matmill.targets.host import Caches
from matmill.targets.target import Target

#: Whether so few rows are one tile or two decides their plan, so a range of them has only two.
_FEW_ROWS = 8
_BYTES_PER_CYCLE = 16
_CYCLES_PER_MATRIX = 40
#: In cycles: an item of many tiny matrices.
_STACK = 4_000
_ITEMS_PER_THREAD = (1, 2, 4, TASKS_PER_THREAD)
#: Up to so many threads, each packs what it needs, and a call takes no memory for that.
_FEW_THREADS = 2
#: With more, an operand that would be packed more often than this is always shared. They compete
#: for the memory's bandwidth, which no price that was fitted on a few cores shows.
_MOST_PACKINGS = 2
#: A candidate is not looked at unless it might save this share, and so many cycles besides.
_WORTH_A_LOOK, _WORTH_CYCLES = 0.03, 150
#: With so many rows of its own, a thread can afford to read all the weights.
_OWN_ROWS = 64
#: The cost model sees no traffic between layers, so blocks that save it may be priced higher by
#: these shares. Three blocks on two threads, which waste a third, are beyond them.
_WORTH_OF_ROWS, _WORTH_OF_PANELS = 0.15, 0.25


class Weights(NamedTuple):
    """What a plan knows of all the prepacked operands of its program."""

    #: Where they are when they are used again: beyond the caches, somewhere in them, or in the own
    #: cache of every core.
    warmth: Literal["cold", "warm", "resident"] = "warm"
    #: Whether they are layers that push each other out of the cores' own caches.
    are_layers: bool = False


WARM = Weights()


def plan_product(
    problem: Problem, target: Target, caches: Caches, thread_limit: int, weights: Weights = WARM
) -> Plan:
    """Decide how to compute `problem`, whose result is not empty.

    The methods are those that are best on one thread, so that no bit depends on the threads.
    If the prepacked operands are cold, waiting for them is work too, which threads can share.
    """
    if problem.products:
        plan, simplified = _search(problem, target, caches, thread_limit, weights)
    else:
        simplified = problem.simplified()
        plan = _elementwise(simplified.at_largest(), target, caches, thread_limit)
    if result := fitted(plan, simplified):
        return result
    # This is rare, so such sizes get a program of their own.
    shape = tuple(map(int, problem.shape))
    products = tuple(product._replace(depth=int(product.depth)) for product in problem.products)
    exact = problem._replace(shape=shape, products=products)
    return plan_product(exact, target, caches, thread_limit, weights)


def _search(
    problem: Problem, target: Target, caches: Caches, thread_limit: int, weights: Weights
) -> tuple[Plan, Problem]:
    """The plan for the largest sizes, and the problem as that plan has turned and simplified it."""
    best, least = None, math.inf
    every = sorted(candidates(problem, target, caches), key=lambda x: x.floor)
    for candidate in every:
        if candidate.floor * (1 + _WORTH_A_LOOK) + _WORTH_CYCLES > least:
            break
        if candidate.alone[0] < least:
            best, least = candidate, candidate.alone[0]
    assert best
    if weights.warmth == "cold":
        least = max(least, _prepacked_bytes(best.problem) / COLD_BYTES_PER_CYCLE)
    threads = threads_for(least, thread_limit)
    blocks = _blocks(best, least, threads, weights)
    if blocks.shares[1] and best.decodes:
        # All would read twice the bytes from memory. To decode in registers gives the same bits.
        best = next((x for x in every if not x.decodes), best)
        blocks = _blocks(best, least, threads, weights)
    plan = best.plan(blocks, least, thread_limit)
    return replace(plan, is_layer=True) if weights.are_layers else plan, best.real


def _blocks(best: "Candidate", cycles: float, threads: int, weights: Weights) -> Blocking:
    """The cheapest blocks, unless others suit better what the program leaves in the caches."""
    problem, choices = best.problem, best.blockings(best.alone[1], cycles, threads)
    if weights.warmth == "resident" and problem.rows >= threads * best.methods[0].tile_rows:
        # Each thread keeps its rows from turn to turn. That saves an LSTM 5 to 15%.
        choices = [x for x in choices if x.columns >= problem.columns] or choices
    cheapest = min(choices, key=lambda x: best.cost(x, threads)) if choices[1:] else choices[0]
    if not weights.are_layers or best.stacked or problem.reduction or problem.matrices > 1:
        return cheapest
    if typical(best.real.rows) >= threads * _OWN_ROWS:
        suitable, worth = best.by_rows(choices, threads), _WORTH_OF_ROWS
    else:
        suitable, worth = best.by_panels(cycles, threads), _WORTH_OF_PANELS
    limit = best.cost(cheapest, threads) * (1 + worth)
    return min([*((best.cost(x, threads), x) for x in suitable), (limit, cheapest)])[1]


def _prepacked_bytes(problem: Problem) -> int:
    return sum(
        factor.layout.matrix_bytes(lines, product.depth)
        * blocking.distinct_matrices(problem, factor)
        for product in problem.products
        for factor, lines in zip(product.factors, problem.shape[-2:], strict=True)
        if factor.layout
    )


def candidates(problem: Problem, target: Target, caches: Caches) -> Iterator["Candidate"]:
    if prepacked := [p for p in problem.products if p.lhs.layout or p.rhs.layout]:
        orientations = [prepacked[0].rhs.layout is None]
    else:
        reduces_rows = problem.reduction and problem.reduction.kind == "rows"
        orientations = [False] if reduces_rows else [False, True]
    for transposed in orientations:
        real = (problem.transposed() if transposed else problem).simplified()
        if type(real.rows) is Dim and real.rows.hint <= _FEW_ROWS:
            even = round_up(real.rows.hint, 2)
            real.rows.narrow(even - 1, even)
        turned = real.at_largest()
        m, n = turned.rows, turned.columns
        choices = [methods_for(product, m, n, target, caches) for product in turned.products]
        # Products of one job have the same shape, and mostly the same candidates.
        for number in range(max(map(len, choices))):
            methods = tuple(x[min(number, len(x) - 1)] for x in choices)
            yield Candidate(real, turned, transposed, methods, target, caches)


class Candidate:
    """An orientation and a method for each product. Its blocks are still open.

    It plans `problem`, which is the `real` one at its largest sizes.
    """

    def __init__(
        self,
        real: Problem,
        problem: Problem,
        transposed: bool,
        methods: tuple[Method, ...],
        target: Target,
        caches: Caches,
    ) -> None:
        self.problem, self.transposed, self.methods = problem, transposed, methods
        self.real, self.target, self.caches = real, target, caches
        m, n = problem.rows, problem.columns
        self.direct = len(methods) == 1 and _stores_directly(problem, methods[0])
        *_, row_stride, column_stride = map(abs, problem.outputs[0].strides)
        self.turned = not self.direct and m > 1 and (n == 1 or row_stride < column_stride)
        if problem.reduction:
            self.turned = problem.reduction.axis == -2
        self.stacked = self.direct and problem.matrices > 1 and _is_one_tile(problem, methods[0])
        least = least_work(problem, methods, self.turned, self.direct, target)
        #: No blocks make it cheaper than this.
        self.floor = least.cycles(prices_for(caches)) * tiles_share(problem, methods[0])

    @property
    def decodes(self) -> bool:
        """Whether narrow codes become bytes in memory before they are multiplied."""
        return any(isinstance(method.rhs_packer, Decode) for method in self.methods)

    @lazy
    def model(self) -> Model:
        return Model(self.problem, self.methods, self.turned, self.direct, self.target, self.caches)

    @lazy
    def blocker(self) -> Blocker:
        return Blocker(self.problem, self.methods, self.turned)

    @lazy
    def alone(self) -> tuple[float, Blocking]:
        """The cycles on one thread, and the blocks for that."""
        return min((self.cost(blocks, 1), blocks) for blocks in self.bases())

    def bases(self) -> list[Blocking]:
        bases = self.blocker.for_one_thread(self.caches)
        return bases[:1] if self.stacked else bases

    def cost(self, blocks: Blocking, threads: int) -> float:
        """The cycles until it is done. On several threads, times the growth of the work,
        which takes the bandwidth and the power that they share.
        """
        if self.stacked:
            return replace(self.model.work(blocks), items=0, calls=0).cycles(self.model.prices)
        total, duration = self.model.cycles(blocks, threads)
        return duration * total / self.alone[0] if threads > 1 else duration

    def blockings(self, base: Blocking, cycles: float, threads: int) -> list[Blocking]:
        """The candidates for so many threads, from blocks for one."""
        fewest = math.ceil(cycles / blocking.LONGEST_ITEM)
        if self.problem.reduction:
            threads = 1  # `reduction_blocks` shares the work.
        if self.stacked or fewest == threads == 1:
            return [base]
        counts = [threads * each for each in _ITEMS_PER_THREAD] if threads > 1 else [1]
        counts += [threads // 2] * (threads > _FEW_THREADS)
        counts = list(dict.fromkeys(max(count, 2 * fewest - 1) for count in counts))
        choices = (blocks for count in counts for blocks in self.blocker.thinner(base, count))
        # Every size of the range must have a second segment.
        can_split = threads > 1 and smallest(self.real.products[0].depth) > self.methods[0].segment
        thinner = dict.fromkeys(blocks for blocks in choices if can_split or not blocks.split)
        return [shared for blocks in thinner for shared in self._shared(blocks, threads)]

    def by_rows(self, choices: list[Blocking], threads: int) -> list[Blocking]:
        """Blocks in which a thread has the same rows as in the layer before.

        Its inputs are then in its own cache, and the memory that it writes is in no other.
        """
        thin = (x for x in choices if x.rows * (threads - 1) < self.problem.rows and not x.split)
        return list(map(self.blocker.along_rows, thin)) if threads > 1 else []

    def by_panels(self, cycles: float, threads: int) -> list[Blocking]:
        """Blocks in which a panel comes to one core only, while the one before is multiplied."""
        if not (bases := [x for x in self.bases() if not x.sideways]):
            return []
        choices = self.blockings(min(bases, key=lambda x: self.cost(x, 1)), cycles, threads)
        return [x for x in choices if x.rows >= self.problem.rows]

    def plan(self, blocks: Blocking, cycles: float, thread_limit: int) -> Plan:
        problem, threads = self.problem, threads_for(cycles, thread_limit)
        if self.stacked:
            matrices = min(max(1, int(_STACK * problem.matrices / cycles)), problem.shape[-3])
            blocks = Blocking(problem.rows * matrices, self.methods[0].tile_columns)
        elif problem.reduction:
            blocks = reduction_blocks(problem, self.methods, blocks, threads, cycles, self.caches)
        is_direct = self.direct and not blocks.split
        epilogue = None if is_direct else epilogue_for(problem, self.turned, self.target)
        decisions = (self.transposed, self.methods, blocks, epilogue, self.turned, self.stacked)
        return Plan(self.target, self.caches, problem, *decisions, thread_limit, threads, cycles)

    def _shared(self, blocks: Blocking, threads: int) -> Iterator[Blocking]:
        """`blocks`, with each choice of what is packed once for all threads."""

        def choices(side: int) -> tuple[bool, ...]:
            if threads <= _FEW_THREADS or not self.model.can_share(side, threads):
                return (False,)
            packings = self.model.packings(blocks, side, threads)
            if packings > _MOST_PACKINGS:
                return (True,)
            return (False, True) if packings > 1 else (False,)

        for lhs in choices(0):
            for rhs in choices(1):
                yield blocks._replace(shares=(lhs, rhs))


def _elementwise(problem: Problem, target: Target, caches: Caches, thread_limit: int) -> Plan:
    m, n, reduction = problem.rows, problem.columns, problem.reduction
    moved = m * n * sum(view.element.size for view in (*problem.operands, *problem.outputs))
    cycles = moved / _BYTES_PER_CYCLE + _CYCLES_PER_MATRIX
    cycles += m * (1 + n * 4 // target.vector_bytes) * problem.expression.cost
    if reduction and reduction.kind == "best":
        cycles += m * selection_cycles(reduction.size, n)
    cycles *= problem.matrices
    threads, blocks = threads_for(cycles, thread_limit), blocking.elementwise_blocks(problem)
    if reduction:
        blocks = reduction_blocks(problem, (), blocks, threads, cycles, caches)
    decisions = ((), blocks, epilogue_for(problem, False, target), False, False)
    return Plan(target, caches, problem, False, *decisions, thread_limit, threads, cycles)


def _stores_directly(problem: Problem, method: Method) -> bool:
    """Whether the result is the sums, perhaps plus one array like them, or rounded to halves."""
    product, expression = problem.products[0], problem.expression
    operations = [term.name for term in expression.terms]
    addends = len(problem.operands) + len(problem.statistics)
    if len(problem.outputs) > 1 or addends != (len(operations) > 1) or product.lhs.quantizes:
        return False
    if addends and method.segment < product.depth:
        return False  # The kernel has one addend, and the earlier segments need it.
    if operations not in (["input"], ["input", "input", "add"]):
        return False
    adds_both = sorted(expression.terms[-1].arguments) == [0, 1] and [*expression.results] == [2]
    if len(operations) == 3 and not adds_both:
        return False

    def is_dense(view: View, *other_strides: int) -> bool:
        dense = view.strides[-1] in (view.element.size, *other_strides)
        dense |= method.inner or problem.columns == 1
        return dense and not view.swapped

    (result,), sums = problem.outputs, product.accumulator
    if result.element != sums and not (result.element.is_half and _can_round(product, method)):
        return False
    return is_dense(result) and all(x.element == sums and is_dense(x, 0) for x in problem.operands)


def _can_round(product: Product, method: Method) -> bool:
    """Whether the microkernel can round to halves. Only `OuterKernel` can, with one chunk of k."""
    is_outer = isinstance(method.rhs, Panels) and not (method.inner or method.on_matrix_unit)
    return is_outer and product.accumulator == f32 and product.depth <= method.chunk


def _is_one_tile(problem: Problem, method: Method) -> bool:
    packed = method.lhs_packer or method.rhs_packer or problem.statistics
    whole = problem.products[0].depth <= method.chunk and problem.columns <= method.tile_columns
    return not packed and whole and problem.rows == method.tile_rows
