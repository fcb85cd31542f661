"""Time the candidate plans of random products, and tell how far the chosen one is from the best.

With --save, the counts and times are kept. --fit makes the cost model's prices from such files,
which should come from several targets, and from CPUs of this one's kind.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import matmill as mm
from benchmarks.plans import problem_of, relative_seconds, steered
from benchmarks.tables import Row, print_figures
from matmill.api.matmul import matmul_request
from matmill.compiler.jobs.actions import this_machine
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.planner import candidates
from matmill.cpu.gemm.prices import Work, prices_for
from matmill.cpu.gemm.problem import Problem
from matmill.cpu.runtime.job import threads_for
from matmill.targets import host

CLOSE, BAR = 1.05, 0.9
KINDS = (
    *("float32", "float32", "float64", "float16", "bfloat16", "int8"),
    *("packed f32", "packed int8"),
)
#: A plan that is thought to take this many times as long as the chosen one is not timed.
_HOPELESS = 2
#: In a whole tile. Prices are scaled so that a multiply-add, with these, takes one cycle.
_LOADS_PER_DOT = 0.5
#: A logarithm cannot start from zero.
_LEAST_PRICE = 0.01
#: Larger products would take most of the time, and are planned as these are.
_MOST_MULTIPLY_ADDS = 1 << 31
#: Of the shapes, so many are powers of two. Those are common, and crowd the caches' sets.
_ROUND_SHARE = 0.25


class Trial(NamedTuple):
    name: str
    #: For each plan, the chosen one first.
    counts: list[list[float]]
    seconds: list[float]
    #: The chosen plan's time over the fastest one's.
    loss: float


def operands(rng: np.random.Generator, values: np.ndarray) -> tuple[str, Any, Any, dict]:
    m = k = n = 4096
    is_round = rng.random() < _ROUND_SHARE
    while m * k * n > _MOST_MULTIPLY_ADDS or k == 1:  # That may be no product at all.
        logs = 12 * rng.random(3) ** 0.7
        m, k, n = np.rint(2 ** (np.ceil(logs) if is_round else logs)).astype(int).tolist()
    kind, orders = rng.choice(KINDS), rng.choice(["C", "F"], 2, p=[0.6, 0.4]).tolist()
    dtype = "float32" if kind.startswith("packed") else kind
    a = values[: m * k].astype(dtype).reshape((m, k), order=orders[0])
    b = values[-k * n :].astype(dtype).reshape((k, n), order=orders[1])
    b = mm.pack(b, kind.split()[1]) if kind.startswith("packed") else b
    return f"{kind} {m, k, n} {''.join(orders)}", a, b, {"dtype": "i4"} if kind == "int8" else {}


def plans_for(problem: Problem) -> dict[Plan, Work]:
    """The chosen one first."""
    machine = this_machine()
    chosen, found = machine.plan(problem), []
    threads = threads_for(chosen.cycles, machine.threads)
    for candidate in candidates(problem, machine.target, machine.caches):
        bases = candidate.bases() if threads == 1 else [candidate.alone[1]]
        is_chosen = (candidate.methods, candidate.problem) == (chosen.methods, chosen.problem)
        for base in candidate.bases() if is_chosen else bases:
            for blocks in candidate.blockings(base, chosen.cycles, threads):
                plan = candidate.plan(blocks, chosen.cycles, machine.threads)
                work = candidate.model.work(blocks, threads)
                found.append((plan != chosen, candidate.cost(blocks, threads), plan, work))
    found.sort(key=lambda each: each[:2])
    return {plan: work for _, cycles, plan, work in found if cycles <= _HOPELESS * found[0][1]}


def trial(name: str, a: Any, b: Any, options: dict, rounds: int) -> Trial:
    plans = plans_for(problem_of(a, b, **options))
    calls = [steered(a, b, lambda _, plan=plan: plan, **options) for plan in plans]
    arguments = matmul_request(a, b, **options).arguments
    seconds = relative_seconds(calls, arguments, rounds)
    # The least of many noisy times is too low, so the winner meets the chosen one again.
    loss, winner = 1.0, int(np.argmin(seconds))
    if winner:
        ours, best = relative_seconds([calls[0], calls[winner]], arguments, 3 * rounds)
        loss = max(loss, ours / best)
    return Trial(name, [list(vars(work).values()) for work in plans.values()], seconds, loss)


def fitted(trials: list[Trial], old: Work) -> Work:
    """The prices that best explain the differences between each product's plans.

    They are found by gradient descent on their logarithms. Plans near the best weigh most.
    """
    import torch

    counts = torch.tensor([row for each in trials for row in each.counts], dtype=torch.float64)
    seconds = torch.tensor([x for each in trials for x in each.seconds])
    owner = torch.tensor([i for i, each in enumerate(trials) for _ in each.seconds])
    behind = torch.log(seconds / torch.tensor([min(each.seconds) for each in trials])[owner])
    before = torch.tensor(list(vars(old).values()), dtype=torch.float64)
    start = before.clamp(min=_LEAST_PRICE).log()
    logs, fixed = start.clone().requires_grad_(), torch.tensor(7.0, requires_grad=True)
    optimizer = torch.optim.Adam([logs, fixed], lr=0.04)

    def totals(x: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(trials), dtype=x.dtype).index_add(0, owner, x)

    weights = torch.exp(-2 * behind).double()
    weights /= totals(weights)[owner]
    for _ in range(1500):
        predicted = torch.log(counts @ logs.exp() + fixed.exp())
        error = predicted - torch.log(seconds)
        level = totals(weights * error)
        misfit = (weights * ((error - level[owner]) ** 2 + 1e-3).sqrt()).sum()
        # What a plan loses if it is picked, times how likely the prices make that.
        odds = torch.exp(-30 * (predicted - totals(weights * predicted)[owner]).clamp(-1, 1))
        regret = (odds / totals(odds)[owner] * behind).sum()
        scale = (level - level.median()).abs().sum()
        loss = (misfit + 2 * regret + 0.7 * scale) / len(trials) + 1e-4 * (
            (logs - start) ** 2
        ).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    prices = logs.exp() / (logs[0].exp() + _LOADS_PER_DOT * logs[1].exp())
    return Work(*(float(f"{x:.2g}") for x in prices.where(counts.any(0), before).tolist()))


def close_share(trials: list[Trial], prices: Work) -> float:
    """Of the products, those for which these prices pick a plan that was close to the best."""
    picks = [np.argmin(np.array(each.counts) @ list(vars(prices).values())) for each in trials]
    pairs = zip(trials, picks, strict=True)
    return statistics.mean(x.seconds[pick] <= CLOSE * min(x.seconds) for x, pick in pairs)


def figures(trials: list[Trial]) -> Iterator[Row]:
    losses = [each.loss for each in trials]
    close = statistics.mean(loss <= CLOSE for loss in losses)
    what = f"of {len(trials)} products, those whose plan is within {CLOSE - 1:.0%} of the best"
    yield what, f"{close:.0%}", f"≥ {BAR:.0%}"
    yield "the mean loss", f"{statistics.geometric_mean(losses) - 1:.1%}", ""
    yield "the worst plan's time, over the best one's", f"{max(losses):.2f}", ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    for name, default in (("--shapes", 200), ("--rounds", 7), ("--seed", 0), ("--threads", 1)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--save", type=Path, metavar="FILE")
    parser.add_argument("--fit", type=Path, nargs="+", metavar="FILE", help="from one thread")
    given = parser.parse_args()
    if given.fit:
        trials = [Trial(*each) for path in given.fit for each in json.loads(path.read_text())]
        old = prices_for(host.caches())
        prices = fitted(trials, old)
        print(*(f"{x.name}={getattr(prices, x.name):g}," for x in fields(Work)), sep="\n")
        before, after = (close_share(trials, each) for each in (old, prices))
        print(f"close to the best: {before:.0%} with the old prices, {after:.0%} with these")
        return

    mm.set_num_threads(given.threads)
    rng = np.random.default_rng(given.seed)
    values = rng.standard_normal(4096 * 4096, np.float32) * 3
    trials = [trial(*operands(rng, values), given.rounds) for _ in range(given.shapes)]
    if given.save:
        given.save.write_text(json.dumps(trials))
    print_figures("planner", partial(figures, trials))
    print()
    for each in sorted(trials, key=lambda each: -each.loss)[:10]:
        print(f"{each.loss:.2f} {each.name}")


if __name__ == "__main__":
    main()
