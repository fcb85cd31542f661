import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from matmill.ops.launch import prepared_calls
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
        prepared_calls.clear()

    def switch(name):
        monkeypatch.setenv("MATMILL_TARGET", name)
        forget()

    yield switch
    forget()


@pytest.fixture(params=selection.TARGETS, ids=str)
def target(request, switch_target):
    """Runs the test once on every target."""
    if request.param not in selection.runnable():
        pytest.skip(f"this CPU cannot run {request.param}")
    switch_target(request.param.name)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
