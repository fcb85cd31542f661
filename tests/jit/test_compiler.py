"""The builder's type checks, the objects that come out, and the disk cache."""

import re
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from support import FLOATS, run_python

import matmill as mm
from matmill import hooks
from matmill.api import permute
from matmill.cpu import report
from matmill.cpu.pack.block_import import Import
from matmill.cpu.pack.blocks import Decode, Expand
from matmill.formats.catalog import GGML
from matmill.formats.panels import Panels
from matmill.jit import compiler, disk_cache
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.types import f16, f32, i64, pointer
from matmill.targets import selection
from matmill.weights import storage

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


@pytest.fixture(params=selection.TARGETS, ids=str)
def any_target(request, monkeypatch):
    """Plans are made for this target. Nothing may run, so the test needs no such CPU."""
    monkeypatch.setattr(selection, "current", lambda: request.param)
    monkeypatch.setattr(storage, "run_sweep", lambda *arrays: None)
    monkeypatch.setattr(permute, "copy", np.copyto)
    monkeypatch.setattr(hooks, "matmul", lambda a, b, dtype: np.zeros((len(a), b.shape[-1]), dtype))
    return request.param


def kernels_of(function, *arguments, **options):
    return [
        k
        for plan in mm.explain(function, *arguments, **options).plans
        for k in report.kernels(plan)
    ]


def undefined_symbols(code):
    """Of an ELF object."""
    sections = [
        struct.unpack_from("<IIQQQQIIQQ", code, struct.unpack_from("<Q", code, 40)[0] + 64 * number)
        for number in range(struct.unpack_from("<H", code, 60)[0])
    ]
    ((offset, size, strings),) = [section[4:7] for section in sections if section[1] == 2]
    symbols = struct.iter_unpack("<IBBHQQ", code[offset : offset + size])
    names = [name for name, _, _, section, _, _ in symbols if name and not section]
    return [code[sections[strings][4] + name :].partition(b"\0")[0] for name in names]


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF objects")
def test_no_object_has_undefined_symbols(any_target):
    """There is no run-time library, so a call into one would jump to address 0."""

    @mm.fuse(strict=True)
    def everything(x, whole):
        real = mm.gelu(np.log(np.floor(x))) + np.tanh(np.exp(np.sqrt(x))) + whole
        return (
            real.astype("f2"),
            real.astype("bfloat16"),
            mm.saturate(real, "u8"),
            mm.rescale(whole, 1, whole.dtype.itemsize),
            (x[whole[0]], x.T[whole[0]]),
        )

    ones = np.ones((70, 64))
    kernels = kernels_of(everything, ones, ones.astype("i8"))
    kernels += kernels_of(everything, ones.astype("f2"), ones.astype("u1"))
    kernels += kernels_of(mm.permute, ones, dtype="f2")
    for a, b, n in zip(
        [*FLOATS, "u1", "i8"], [*FLOATS[::-1], "u1", "i2"], (1, 64, 35, 64, 35, 3), strict=True
    ):
        kernels += kernels_of(mm.matmul, ones.astype(a).T, ones[:, :n].astype(b), dtype=a)
    for activations in ("int8", "exact"):
        w = mm.from_blocks(np.zeros((19, 176), "u1"), "q5_k", activations=activations)
        kernels += kernels_of(mm.matmul, np.ones((2, 256), "f2"), w)
    kernels += kernels_of(mm.matmul, ones, mm.pack(ones.T, "int8"), activation="gelu", dtype="f4")
    for z in (ones.astype("c8"), ones.astype("c16")):
        kernels += kernels_of(mm.fuse(lambda z: abs(np.exp(z.conj().T @ z) / z[0]).sum(-1)), z)
        kernels += kernels_of(mm.matmul, z, z[0])
        state, gate = np.ones((512, 2, 2, 2), z.dtype), z[:4, :4].reshape(2, 2, 2, 2)
        kernels += kernels_of(mm.einsum, "ACac,xabc->xAbC", gate, state)
    for kernel in {repr(kernel): kernel for kernel in kernels}.values():
        assert undefined_symbols(compiler.object_code(kernel)) == [], kernel


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF objects")
def test_every_form_of_convolution_compiles(any_target):
    x, w = np.ones((1, 32, 30, 60), "f4"), np.ones((70, 32, 3, 3), "f4")
    calls = [
        (x, mm.pack_conv(w, algorithm="winograd"), {}),
        (x, mm.pack_conv(w, "int8"), {"stride": 2}),
        (x.astype("bfloat16"), mm.pack_conv(w, "bf16"), {}),
        (x, mm.pack_conv(w, "bf16", algorithm="winograd", activations="bf16"), {}),
        (x.astype("u1"), w.astype("i1"), {}),
        (x.astype("f2"), w[:16, :4], {"groups": 8, "stride": 2}),
        (x, w[:32, :1], {"groups": 32, "stride": 2}),
        (x.reshape(1, 30, 60, 32), w[:32, :1], {"groups": 32, "channels_last": True}),
    ]
    kernels = {repr(k): k for x, w, options in calls for k in kernels_of(mm.conv, x, w, **options)}
    for kernel in kernels.values():
        assert undefined_symbols(compiler.object_code(kernel)) == [], kernel


@pytest.mark.parametrize(
    "types",
    ["f4 f4", "f8 f8", "f2 f2", "bfloat16 bfloat16", "u1 i1", "i2 i2", "i4 i4", "c8 c8", "f8 c16"],
)
@pytest.mark.parametrize("shape", [(256, 256), (8000, 48)], ids=["wide", "tall tiles"])
def test_the_inner_loop_keeps_its_vectors_in_registers(any_target, types, shape):
    a, b = types.split()
    kernel = kernels_of(mm.matmul, np.ones((240, shape[0]), a), mm.pack(np.ones(shape, b)))[0]
    blocks = re.split(r"\n(?=\.?LBB\w+:)", compiler.assembly(kernel))
    loops = [
        block[: found.end()]
        for block in blocks
        if (found := re.search(rf"\s{re.escape(block.partition(':')[0])}\n", block))
    ]
    assert loops
    spills = [
        line
        for loop in loops
        for line in loop.splitlines()
        if re.search(r"\(%rsp\).*mm\d|mm\d.*\(%rsp\)|\sq\d.*\[sp", line)
    ]
    assert spills == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF objects")
@pytest.mark.parametrize("format", ["q2_k", "q3_k", "iq4_xs", "mxfp4"])
def test_shared_words_and_tables_compile(any_target, format):
    kind = GGML[format]
    w = mm.from_blocks(np.zeros((16, kind.block_bytes), "u1"), format)
    kernels = [Import(any_target, kind), Decode(any_target, kind.blocks)]
    kernels += [Expand(any_target, kind.blocks, Panels(f32, width)) for width in (1, 16)]
    kernels += kernels_of(mm.matmul, np.ones((1, w.shape[0]), "f4"), w)
    for kernel in kernels:
        assert undefined_symbols(compiler.object_code(kernel)) == [], kernel


@pytest.mark.parametrize(("format", "block_bytes"), [("q4_0", 8 * 18), ("q6_k", 210)])
def test_block_kernels_spill_no_vector_unaligned(any_target, format, block_bytes):
    w = mm.from_blocks(np.zeros((64, block_bytes), "u1"), format)
    code = compiler.assembly(kernels_of(mm.matmul, np.ones((8, 256), "f4"), w)[0])
    spills = re.search(r"[yz]mm\d+, -?\d*\(%r[sb]p\)", code)
    assert not spills or re.search(r"andq\s+\$-(32|64), %rsp", code)


def test_a_full_cache_spares_the_compiler_and_a_damaged_one_is_mended(tmp_path):
    def run():
        return run_python(PRODUCT, MATMILL_CACHE_DIR=str(tmp_path))

    assert [run(), run()] == ["5.0 True", "5.0 False"]
    first, second, third, *_ = tmp_path.iterdir()
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-9] + b"\xff" * 9)
    third.write_bytes(b"")
    assert [run(), run()] == ["5.0 True", "5.0 False"]


def test_the_cache_key_follows_every_module(tmp_path):
    module = tmp_path / "new" / "deep" / "a.py"
    (module.parent / "__pycache__").mkdir(parents=True)
    changes = [
        lambda: module.write_text("x = 1"),
        lambda: module.write_text("x = 2"),
        lambda: module.rename(tmp_path / "new" / "a.py"),
        lambda: (module.parent / "__pycache__" / "a.pyc").write_text("compiled"),
    ]
    digests = [change() and disk_cache.source_digest.__wrapped__(tmp_path) for change in changes]
    assert len(set(digests[:3])) == 3
    assert digests[3] == digests[2]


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


def test_the_cache_may_be_named_from_the_home_folder(monkeypatch):
    monkeypatch.setenv("MATMILL_CACHE_DIR", "~/k")
    assert disk_cache.directory() == Path.home() / "k"
