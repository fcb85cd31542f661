import os
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from matmill.api import cache
from matmill.targets import selection

os.environ["MATMILL_CACHE_DIR"] = str(Path(__file__).parent.parent / ".pytest_cache" / "kernels")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
    database=None,
)
settings.register_profile("sample", settings.get_profile("seeded"), max_examples=5)


def pytest_addoption(parser):
    about = "few cases, among which are each test and, in each file, each value of a parameter"
    parser.addoption("--sample", action="store_true", help=about)


def pytest_configure(config):
    settings.load_profile("sample" if config.option.sample else "seeded")


def pytest_collection_modifyitems(config, items):
    if config.option.sample:
        chosen = sample(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]


def sample(items):
    """Again and again the case that shows the most that is new, of those that this CPU runs."""
    others = [target for target in selection.TARGETS if target not in selection.runnable()]
    unseen, chosen = {}, set()
    for item in random.Random(0).sample(items, len(items)):
        values = item.callspec.params if hasattr(item, "callspec") else {}
        if not any(x is other for x in values.values() for other in others):
            traits = [item.originalname, *((name, repr(x)) for name, x in values.items())]
            unseen[item] = {(item.path, trait) for trait in traits}
    while unseen:
        chosen.add(best := max(unseen, key=lambda item: len(unseen[item])))
        seen = unseen[best]
        unseen = {item: rest for item, traits in unseen.items() if (rest := traits - seen)}
    return chosen


@pytest.fixture
def switch_target(monkeypatch):
    """A function that makes the named target the current one, until the test ends."""

    def forget():
        selection.current.cache_clear()
        cache.calls.clear()

    def switch(name):
        monkeypatch.setenv("MATMILL_TARGET", name)
        forget()

    yield switch
    forget()


def fixture_for(targets):
    @pytest.fixture(params=targets, ids=str)
    def fixture(request, switch_target):
        if request.param not in selection.runnable():
            pytest.skip(f"this CPU cannot run {request.param}")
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


@pytest.fixture
def rng():
    return np.random.default_rng(0)
