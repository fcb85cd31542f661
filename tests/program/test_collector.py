"""The garbage collector rests while a program is compiled, and is then as it was."""

import gc

import numpy as np
import pytest
from support import needs_posix, run_python

import matmill as mm
from matmill.program import cache, drafts


@pytest.mark.parametrize("is_enabled", [True, False])
def test_it_is_paused_and_restored_even_by_an_error(monkeypatch, is_enabled):
    states, original = [], drafts.Lowered
    monkeypatch.setattr(drafts, "Lowered", lambda *x: states.append(gc.isenabled()) or original(*x))
    cache.entries.clear()
    if not is_enabled:
        gc.disable()
    try:
        mm.softmax(np.ones(3))
        with pytest.raises(ValueError, match="axis"):
            mm.softmax(np.ones(3), 5)
        assert (states, gc.isenabled()) == ([False], is_enabled)
    finally:
        gc.enable()


@needs_posix
def test_a_child_does_not_inherit_the_pause_of_another_thread():
    code = """
    import gc, os, threading, warnings
    from matmill.program import drafts
    warnings.simplefilter("ignore")
    planning = threading.Event()
    drafts.Lowered = lambda *_: planning.set() or threading.Event().wait()
    threading.Thread(target=mm.softmax, args=[np.ones(3)], daemon=True).start()
    planning.wait()
    if not os.fork():
        os._exit(gc.isenabled())
    print(gc.isenabled(), os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code) == "False 1"
