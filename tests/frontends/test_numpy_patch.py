"""`patch_numpy` and `matmill run`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    INTERRUPTING,
    LAYOUTS,
    assert_product,
    assert_same_bits,
    laid_out,
    needs_posix,
    only_elements_were_written,
    random,
    run_python,
)

import matmill as mm
from matmill.frontends import ufunc_patch


@pytest.fixture
def calls(monkeypatch):
    """The shapes of the products that reach matmill."""
    shapes = []

    def spy(a, b, out):
        shapes.append(out.shape)
        mm.matmul(a, b, out)

    monkeypatch.setattr(ufunc_patch, "matmul", spy)
    yield shapes
    mm.unpatch_numpy()


@pytest.mark.parametrize("char", "bBhHiIlLqQe")
@pytest.mark.parametrize(
    "shapes",
    [((50, 60), (60, 40)), ((3, 1, 9, 200), (2, 200, 70)), ((300,), (300, 250)), ((70000,),) * 2],
    ids=str,
)
def test_types_and_values_are_numpys(calls, rng, char, shapes):
    a, b = (random(rng, shape, char) for shape in shapes)
    expected = a @ b
    with mm.patch_numpy():
        result = a @ b
    assert calls
    assert (type(result), result.dtype) == (type(expected), expected.dtype)
    assert_product(result, a, b) if char == "e" else assert_same_bits(result, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_overlap(calls, rng, layout):
    a, b = (laid_out(random(rng, (60, 60), dtype), layout) for dtype in ("i4", "u1"))
    expected, square, out = a @ b, a.T @ a, laid_out(np.zeros((60, 60), "i8"), layout)
    mm.patch_numpy()
    np.testing.assert_array_equal(np.matmul(a, b, out=out), expected)
    assert only_elements_were_written(out)
    np.testing.assert_array_equal(a.T @ a, square)
    a @= b
    np.testing.assert_array_equal(a, expected)
    assert len(calls) == 3


def test_what_stays_with_numpy(calls):
    mm.patch_numpy()
    for shape, dtype in [
        ((16, 16), "f2"),
        ((30, 30), "i8"),
        ((9999, 2, 2), "i1"),
        ((99, 99), "f4"),
    ]:
        ones = np.ones(shape, dtype)
        assert (ones @ ones == shape[-1]).all()
    repeated = np.lib.stride_tricks.as_strided(np.zeros(99, "i4"), (99, 99), (0, 4))
    assert (np.matmul(*np.ones((2, 99, 99), "i4"), out=repeated) == 99).all()
    assert not calls


def test_patches_nest_and_end(calls):
    def is_patched():
        before, ones = len(calls), np.ones((50, 50), "i4")
        assert (ones @ ones == 50).all()
        return len(calls) > before

    with mm.patch_numpy():
        with mm.patch_numpy():
            assert is_patched()
        assert is_patched()
    assert not is_patched()
    mm.patch_numpy()
    mm.patch_numpy()
    assert is_patched()
    mm.unpatch_numpy()
    assert not is_patched()
    with pytest.raises(KeyError), mm.patch_numpy():
        raise KeyError
    assert not is_patched()


@pytest.mark.parametrize("dtype", ["f2", "i4"])
def test_an_error_reaches_the_caller(calls, monkeypatch, dtype):
    def fail(*arrays):
        calls.append(None)
        raise MemoryError("no room")

    monkeypatch.setattr(ufunc_patch, "matmul", fail)
    mm.patch_numpy()
    a = np.ones((3, 2, 50, 50), dtype)
    with pytest.raises(MemoryError, match="no room"):
        a[:, :1] @ a
    assert len(calls) == 1


def test_numpys_warnings_are_given_and_no_others(calls):
    large = np.ones((2, 1, 33, 33), "f2")
    mm.patch_numpy()
    with np.errstate(all="raise"):
        assert (large @ large[:, 0] == 33).all()
        large[0] = 300
        with pytest.raises(FloatingPointError, match="overflow"):
            large @ np.stack([large[0, 0], large[1, 0]])
    assert len(calls) > 2


def test_many_threads_while_the_patch_comes_and_goes(calls):
    def multiply(seed):
        a = np.random.default_rng(seed).integers(-9, 9, (60 + seed, 70), "i2")
        expected = a.astype("f8") @ a.T
        for turn in range(40):
            mm.unpatch_numpy() if turn % 8 == 7 else mm.patch_numpy()
            assert (a @ a.T.copy() == expected).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(multiply, range(16)))
    assert len(calls) > 16


@needs_posix
def test_ctrl_c_interrupts_the_operator():
    code = f"""
        dtype = "i8"
        mm.patch_numpy()
        {INTERRUPTING}
        try:
            np.matmul(ones, ones, out=out)
        except KeyboardInterrupt:
            print(out.min())
    """
    assert run_python(code) == "0"


@pytest.mark.parametrize("offered", ["large products", "all products"])
def test_numpys_own_tests_pass(tmp_path, offered):
    """Theirs are nearly all too small to be offered."""
    code = f"""
        import os, pytest
        from matmill.frontends import ufunc_patch
        if {offered == "all products"}:
            ufunc_patch._LEAST = dict.fromkeys(ufunc_patch._LEAST, (0, 0))
        os.chdir({str(tmp_path)!r})
        mm.patch_numpy()
        modules = ["numpy._core.tests.test_" + name for name in ("multiarray", "ufunc")]
        wanted = "matmul and not huge"
        raise SystemExit(pytest.main(["-q", "-k", wanted, "--rootdir=.", "--pyargs", *modules]))
    """
    summary = run_python(code).splitlines()[-1]
    assert int(summary.partition(" passed")[0].split()[-1]) > 80


def test_the_command_runs_a_script_as_python_would(tmp_path):
    (tmp_path / "neighbour.py").write_text("SIZE = 50")
    (tmp_path / "script.py").write_text(
        "import sys, numpy as np, neighbour\n"
        "from matmill.program import cache\n"
        "a = np.ones((neighbour.SIZE,) * 2, 'i2')\n"
        "print(__name__, sys.argv[1:], (a @ a).max(), bool(cache.entries))\n"
        "sys.exit(3) if sys.argv[1:] else open('nothing')\n"
    )

    def run(*given):
        command = [sys.executable, "-m", "matmill", "run", *given]
        return subprocess.run(command, capture_output=True, text=True)

    done = run(str(tmp_path / "script.py"), "--help", "--", "-x")
    assert (done.returncode, done.stdout) == (3, "__main__ ['--help', '--', '-x'] 50 True\n")
    done = run(str(tmp_path / "script.py"))
    assert done.returncode == 1
    assert 'script.py", line 5' in done.stderr
    assert "there is no absent.py" in run("absent.py").stderr
