import gc
import itertools
import os
import random
from pathlib import Path

import numpy as np
import pytest
import support
from hypothesis import HealthCheck, settings

from matmill.program import cache, drafts, planner
from matmill.targets import selection

os.environ["MATMILL_CACHE_DIR"] = str(Path(__file__).parent.parent / ".pytest_cache" / "kernels")


def pytest_addoption(parser):
    about = "each test with each value of a parameter, and in each file each format on each target"
    parser.addoption("--quick", action="store_true", help=about + "; fewer random cases")
    about = "few cases, among which are each test and, in each file, each value of a parameter"
    parser.addoption("--sample", action="store_true", help=about)
    about = "fail if a whole file is skipped, as it is for want of a package"
    parser.addoption("--no-skipped-modules", action="store_true", help=about)


def pytest_configure(config):
    support.is_quick = config.option.quick
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        max_examples=5 if config.option.sample else support.draws(60),
        suppress_health_check=list(HealthCheck),
        database=None,
    )
    settings.load_profile("seeded")
    # Generating a kernel makes many short-lived cycles. By default, collecting those took a fifth
    # of the suite's time.
    gc.set_threshold(100_000, 5, 20)


def pytest_collection_finish():
    gc.freeze()  # The imported libraries and the test cases live to the end.


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.skipped and collector.config.option.no_skipped_modules:
        report.outcome, report.longrepr = "failed", f"It was skipped whole. {report.longrepr[2]}"
    return report


def pytest_collection_modifyitems(config, items):
    runnable = list(filter(runs_here, items))
    chosen = set(runnable)
    if config.option.sample:
        chosen = covering(runnable, traits_in_file, set())
    elif config.option.quick:
        chosen, seen = set(), set()
        for _, cases in itertools.groupby(runnable, lambda item: (item.path, item.originalname)):
            chosen |= covering(list(cases), traits_of_test, seen)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def runs_here(item):
    """Whether this CPU has its target. As skips, the others would hide the real ones."""
    needed = [x for name, x in parameters_of(item).items() if name in RUNNING_FIXTURES]
    needed += [mark.args[0] for mark in item.iter_markers("needs_target")]
    return all(target in selection.runnable() for target in needed)


def traits_in_file(item):
    values = ((name, repr(x)) for name, x in parameters_of(item).items())
    return {(item.path, trait) for trait in (item.originalname, *values)}


def traits_of_test(item):
    values = {name: repr(x) for name, x in parameters_of(item).items()}
    targets = [values[name] for name in RUNNING_FIXTURES if name in values]
    traits = {(item.originalname, value) for value in (None, *values.items())}
    traits |= {(target, values.get("format")) for target in targets}
    return {(item.path, trait) for trait in traits}


def covering(items, traits_of, seen):
    """Greedily choose cases until each of their traits is in `seen`."""
    unseen = {item: traits_of(item) for item in random.Random(0).sample(items, len(items))}
    chosen = set()
    while unseen := {item: rest for item, traits in unseen.items() if (rest := traits - seen)}:
        chosen.add(best := max(unseen, key=lambda item: len(unseen[item])))
        seen |= unseen[best]
    return chosen


@pytest.fixture
def switch_target(monkeypatch):
    """A function that makes the named target the current one, until the test ends."""

    def forget():
        selection.current.cache_clear()
        cache.entries.clear()

    def switch(name):
        monkeypatch.setenv("MATMILL_TARGET", name)
        forget()

    yield switch
    forget()


def fixture_for(targets):
    @pytest.fixture(params=targets, ids=str)
    def fixture(request, switch_target):
        switch_target(request.param.name)
        return request.param

    return fixture


def distinct(key):
    """The plainest of each set of targets for which `key` is the same."""
    return list(
        {(t.isa.arch, t.vector_bytes, t.registers, key(t)): t for t in selection.TARGETS}.values()
    )


def dots_of(target, are_float):
    dots = (dot for dot in target.dots if dot.accumulator.is_float == are_float)
    return tuple((dot, dot in target.matrix_dots) for dot in dots)


# Each runs a test once on every target that could generate different code for it.
target = fixture_for(selection.TARGETS)
float_target = fixture_for(distinct(lambda t: dots_of(t, are_float=True)))
integer_target = fixture_for(distinct(lambda t: dots_of(t, are_float=False)))
vector_target = fixture_for(distinct(lambda t: None))
RUNNING_FIXTURES = ("target", "float_target", "integer_target", "vector_target")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def plannings(monkeypatch):
    """A list with an item for each program that has been planned."""
    made, original = [], drafts.Lowered
    for module in (drafts, planner):
        monkeypatch.setattr(module, "Lowered", lambda *given: made.append(1) or original(*given))
    cache.entries.clear()
    return made
