"""The builder's type checks, the objects that come out, and the disk cache."""

import numpy as np
import pytest
from support import FLOATS, run_python

import matmill as mm
from matmill.jit import compiler
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.types import f16, f32, i64, pointer
from matmill.plan import report
from matmill.targets import selection

PRODUCT = """
    from matmill.jit import compiler
    compiled = []
    compile = compiler.object_code
    compiler.object_code = lambda kernel: compiled.append(kernel) or compile(kernel)
    print(mm.matmul(np.ones((3, 5)), np.ones((5, 20))).mean(), bool(compiled))
"""


def test_the_builder_refuses_wrong_types_at_once():
    fn = Function(Isa(compiler.HOST_ARCH), Signature((pointer, i64, f32)))
    address, count, real = fn.arguments
    mistakes = [
        lambda: count + real,
        lambda: count * 0.5,
        lambda: address * 2,
        lambda: real.splat(4) + real,
        lambda: address.load(f16) + 1,
        lambda: bool(count > 0),
    ]
    for mistake in mistakes:
        with pytest.raises(TypeError):
            mistake()


@pytest.mark.parametrize("any_target", selection.TARGETS, ids=str)
def test_no_kernel_calls_a_library(monkeypatch, any_target):
    """This needs no such CPU. A call would jump to address 0, or into a C library's arithmetic."""
    monkeypatch.setattr(selection, "current", lambda: any_target)
    kernels = {}
    for a in FLOATS:
        for b, n in zip(FLOATS, (1, 70, 35, 70), strict=True):
            plan = mm.explain(
                mm.matmul, np.ones((70, 50), a).T, np.ones((70, n), b), dtype=a
            ).plans[0]
            kernels |= {repr(kernel): kernel for kernel in report.kernels(plan)}
    for kernel in kernels.values():
        mnemonics = {
            line.split()[0] for line in compiler.assembly(kernel).splitlines() if line.strip()
        }
        assert not mnemonics & {"callq", "bl", "blr"}, kernel


def test_a_full_cache_spares_the_compiler_and_a_damaged_one_is_mended(tmp_path):
    def run():
        return run_python(PRODUCT, MATMILL_CACHE_DIR=str(tmp_path))

    assert [run(), run()] == ["5.0 True", "5.0 False"]
    first, second, third, *_ = tmp_path.iterdir()
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-9] + b"\xff" * 9)
    third.write_bytes(b"")
    assert [run(), run()] == ["5.0 True", "5.0 False"]


def test_an_unwritable_cache_costs_a_compilation(tmp_path):
    (tmp_path / "file").touch()
    assert run_python(PRODUCT, MATMILL_CACHE_DIR=str(tmp_path / "file" / "cache")) == "5.0 True"


def test_a_wrong_target_lists_the_right_ones(switch_target):
    switch_target("z80")
    with pytest.raises(ValueError, match=r"MATMILL_TARGET is 'z80', but this CPU runs .*portable"):
        mm.matmul(np.ones(2), np.ones(2))


def test_importing_loads_no_heavy_package():
    assert (
        run_python("import sys; print({'torch', 'rich', 'safetensors'} & set(sys.modules))")
        == "set()"
    )
