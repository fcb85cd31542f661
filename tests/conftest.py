import os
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
settings.load_profile("seeded")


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
