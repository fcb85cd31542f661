"""Operands in awkward places, and the oracle for float products."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import matmill as mm

FLOATS = [np.dtype(name) for name in ("float16", "bfloat16", "float32", "float64")]
COMPLEX = [np.dtype(name) for name in ("complex64", "complex128")]
LAYOUTS = ["C", "F", "gapped", "gapped F", "reversed", "unaligned", "swapped"]
#: Which operands are packed.
PACKINGS = ["neither", "rhs", "lhs", "both"]

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_complex = pytest.mark.parametrize("dtype", COMPLEX, ids=str)
each_packing = pytest.mark.parametrize("packing", PACKINGS)
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork or signals")
#: Set by `--quick`, before the tests are imported.
is_quick = False


def draws(count):
    """How many random cases to try, of the `count` that a full run tries."""
    return -(-count // 3) if is_quick else count


#: Without it, a test of fusion would pass by testing NumPy.
strictly = mm.fuse(strict=True)


def random(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype.kind == "c":
        return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(dtype)
    return rng.standard_normal(shape).astype(dtype)


def random_bits(rng, shape, dtype):
    size = np.dtype(dtype).itemsize
    return rng.integers(0, 256, (*shape, size), np.uint8).view(dtype).reshape(shape)


def laid_out(array, layout):
    """The same values in another layout. `.base` is all of the memory, filled with 0xA5."""
    shape, dtype = array.shape, array.dtype
    if layout == "swapped" and dtype.kind != "V":
        dtype = dtype.newbyteorder()
    steps = {"gapped": 2, "gapped F": 3, "reversed": -1}.get(layout, 1)
    outer = [length * abs(steps) + (layout != "C") for length in shape]
    memory = np.full(int(np.prod(outer)) * dtype.itemsize + 1, 0xA5, np.uint8)
    order = "F" if "F" in layout else "C"
    whole = np.ndarray(outer, dtype, memory, int(layout == "unaligned"), order=order)
    view = whole[(*[slice(None, None, steps)] * len(shape), ...)][(*map(slice, shape), ...)]
    view[...] = array
    return view


def only_elements_were_written(view):
    """Whether the bytes around a view from `laid_out` are as they were. Overwrites the view."""
    view[...] = np.full(view.itemsize, 0xA5, np.uint8).view(view.dtype)[0]
    return (view.base == 0xA5).all()


def packed(a, b, packing):
    return (
        mm.pack(a, side="lhs") if packing in ("lhs", "both") else a,
        mm.pack(b) if packing in ("rhs", "both") else b,
    )


def assert_product(result, a, b, bias=0.0, slack=1):
    """Compare with float64, allowing for the sums' rounding and for one rounding of the result."""
    wide = np.complex128 if result.dtype.kind == "c" else np.float64
    a, b, bias = (np.asarray(x).astype(wide) for x in (a, b, bias))
    exact, magnitude = a @ b + bias, np.abs(a) @ np.abs(b) + np.abs(bias)
    info = ml_dtypes.finfo(result.dtype.newbyteorder("="))
    sums_eps = min(float(info.eps), 2.0**-23)
    allowed = slack * (4 + a.shape[-1] ** 0.5) * sums_eps * magnitude
    allowed = allowed + float(info.eps) / 2 * np.abs(exact) + float(info.smallest_subnormal)
    assert result.shape == exact.shape
    assert (np.abs(result.astype(wide) - exact) <= allowed).all()


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    assert a.tobytes() == b.tobytes()


def assert_alike(result, expected, tolerance=1e-5):
    """The same structure, types and shapes, and the same values but for rounding."""
    assert type(result) is type(expected)
    if isinstance(expected, dict):
        assert_alike(list(result.items()), list(expected.items()), tolerance)
    elif isinstance(expected, tuple | list):
        assert len(result) == len(expected)
        for pair in zip(result, expected, strict=True):
            assert_alike(*pair, tolerance)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        if expected.dtype.newbyteorder("=") in FLOATS:
            tolerance = max(tolerance, 4 * float(ml_dtypes.finfo(expected.dtype.type).eps))
            np.testing.assert_allclose(
                result.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance
            )
        elif expected.dtype.kind == "c":
            np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(result, expected)
    elif isinstance(expected, mm.Packed):
        assert result.tobytes() == expected.tobytes()
    else:
        assert result == expected or (result != result and expected != expected)


def downloaded(model, name):
    """The path of a file from the model hub. Without the hub the test is skipped."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(model, name)
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


#: For `run_python`: Ctrl-C comes as soon as `out[0, 0]` is no longer zero.
INTERRUPTING = """
        import signal
        def interrupt(*_):
            if out[0, 0]:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt
        out = np.zeros((9000, 9000), dtype)
        ones = np.broadcast_to(out.dtype.type(1), out.shape)
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
"""


def run_python(code, **environment):
    """What a new interpreter prints for `code`, with numpy and matmill imported."""
    program = "import numpy as np, matmill as mm\n" + textwrap.dedent(code)
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def files_named(names):
    """The test files with these names, relative to the root of the checkout."""
    tests = Path(__file__).parent
    return [next(tests.rglob(f"test_{x}.py")).relative_to(tests.parent).as_posix() for x in names]
