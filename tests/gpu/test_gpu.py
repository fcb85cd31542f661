"""The GPU kernels: on WebGPU, on CUDA, and on the CPU behind a mock of CUDA's driver."""

import ctypes
import math
import shutil
import subprocess
import sys
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from memory import beside_protected_page
from support import assert_same_bits, random_bits

import matmill as mm
from matmill import gpu
from matmill.gpu import cuda
from matmill.gpu.generator import GpuKernel, chosen_tiles, tiles_for
from matmill.gpu.launch import plan_launch
from matmill.gpu.ptx import LlvmDevice, PtxKernel, ptx
from matmill.jit.compiler import HOST_ARCH, address_of
from matmill.jit.function import Signature, signed
from matmill.jit.isa import Isa
from matmill.jit.types import pointer
from matmill.layout.permutation import plan_permutation

TILES = ["8x8-p1-v1", "16x8-p1-v1", "16x8-p1-v2", "32x8-p1-v1", "32x8-p1-v2", "32x8-p1-v4"]
ITEMS = ["u1", "f2", "f4", "f8", "c16"]
CASES = [
    ((72, 132), (1, 0)),
    ((3, 37, 67), (0, 2, 1)),
    ((5, 20, 3, 36), (3, 2, 0, 1)),
    ((9, 7, 12), (1, 0, 2)),
    ((41, 53, 3), (2, 0, 1)),
    ((1001,), (0,)),
]


class OnCpu(NamedTuple):
    """The CUDA kernel's code, with loops for the grid. A block runs twice, for its barrier."""

    kernel: GpuKernel
    #: Keys the disk cache, which does not know of the GPU's generators.
    ptx: str
    target = Isa(HOST_ARCH)

    @signed(Signature((pointer, pointer)))
    def generate(self, fn):
        values, grid = fn.arguments
        types = PtxKernel(self.kernel).signature.parameters
        fn.arguments = [(values + 8 * i).load(pointer).load(type) for i, type in enumerate(types)]
        gx, gy, gz, tx, ty = ((grid + 8 * i).load(types[-1]) for i in range(5))
        shared = fn.stack(cuda.LIMITS.shared_bytes)
        with (
            fn.loop(gx * gy * gz) as block,
            fn.loop(2),
            fn.loop(tx * ty) as thread,
        ):
            place = thread % tx, thread // tx, block % gx, block // gx % gy, block // gx // gy
            device = LlvmDevice(fn, self.kernel, (*place, gx, gy), shared)
            device.barrier = lambda: None
            self.kernel.generate(device)


def launch_on_cpu(kernel, grid_and_threads, pointers):
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(
        address_of(OnCpu(kernel, ptx(kernel)))
    )
    run(pointers, (ctypes.c_int64 * 5)(*grid_and_threads))


def mock_cuda(monkeypatch):
    """PyTorch's CPU tensors pass for CUDA's, and launches run on the CPU."""
    torch = pytest.importorskip("torch")

    def call(name, *arguments):
        if name == "cuLaunchKernel":
            launch_on_cpu(arguments[0], arguments[1:6], arguments[9])

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(cuda, "_call", call)
    monkeypatch.setattr(cuda, "_context", lambda device: None)
    monkeypatch.setattr(cuda, "_function", lambda device, kernel: kernel)
    return lambda x: torch.from_numpy(beside_protected_page(x)), lambda x: x.numpy()


def webgpu_device():
    wgpu = pytest.importorskip("wgpu")
    if not wgpu.gpu.enumerate_adapters_sync():
        pytest.skip("there is no WebGPU adapter: install mesa-vulkan-drivers")
    return pytest.importorskip("wgpu.utils").get_default_device()


@pytest.fixture(params=["webgpu", "mock CUDA", "torch CUDA", "cupy"])
def back_end(request, monkeypatch):
    """Functions that take an array to the device, and back."""
    if request.param == "webgpu":
        webgpu_device()
        return gpu.upload, gpu.Array.numpy
    if request.param == "mock CUDA":
        return mock_cuda(monkeypatch)
    library = pytest.importorskip(request.param.split()[0])
    if not library.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if request.param == "cupy":
        return library.asarray, library.asnumpy
    return lambda x: library.from_numpy(x).cuda(), lambda x: x.cpu().numpy()


@pytest.mark.parametrize("tile", ["", "generic", *TILES])
def test_every_tile_and_item_size(back_end, monkeypatch, rng, tile):
    upload, download = back_end
    monkeypatch.setenv("MATMILL_TRANSPOSE_TILE", tile)
    for dtype in ITEMS:
        for shape, axes in CASES[: 2 if "x" in tile else None]:
            x = random_bits(rng, shape, dtype)
            result = mm.permute(upload(x), axes)
            assert_same_bits(download(result), x.transpose(axes))
    words = tile.replace("generic", "general kernel")
    assert words in str(mm.explain(mm.permute, upload(np.ones((64, 64), "f4"))))


def test_order_out_overlap_and_broadcast(back_end, rng):
    upload, download = back_end
    x = random_bits(rng, (50, 50), "f2")
    resident, stack = upload(x), upload(np.zeros((3, 50, 50), "f2"))
    fortran = download(mm.permute(resident, (0, 1), order="F"))
    assert fortran.flags.f_contiguous
    assert_same_bits(fortran, x)
    mm.permute(resident, out=resident)
    mm.copyto(stack, resident)
    assert_same_bits(download(stack), np.stack([x.T] * 3))
    assert download(mm.permute(upload(x[:0]))).shape == (50, 0)
    with pytest.raises(TypeError, match="on one GPU"):
        mm.copyto(x, resident)
    with pytest.raises(ValueError, match="out has shape"):
        mm.permute(resident, out=stack)


def test_casts_are_as_on_the_cpu(back_end):
    upload, download = back_end
    floats, codes = upload(np.full((40, 40), 1.5, "f4")), upload(np.full((40, 40), 7, "i1"))
    for copy in (lambda: mm.copyto(codes, floats), lambda: mm.permute(floats, out=codes)):
        with pytest.raises(TypeError, match="cannot copy float32 into int8"):
            copy()
    assert (download(codes) == 7).all()
    if not isinstance(codes, gpu.Array):
        with pytest.raises(TypeError, match=r"dtype is .*float16, but out is"):
            mm.permute(codes, out=floats, dtype="f2")
        assert (download(mm.permute(floats, out=codes, dtype="i1")) == 1).all()
        assert (download(mm.permute(codes, out=floats)) == 1).all()


@pytest.mark.parametrize("back_end", ["mock CUDA", "torch CUDA", "cupy"], indirect=True)
def test_overlapping_views_with_two_owners(back_end, rng):
    upload, download = back_end
    x = random_bits(rng, (700, 700), "f4")
    whole = upload(x)
    library = sys.modules[type(whole).__module__.partition(".")[0]]
    source, target = library.from_dlpack(whole[:600, :600]), library.from_dlpack(whole[100:, 100:])
    mm.permute(source, out=target)
    x[100:, 100:] = x[:600, :600].T.copy()
    assert_same_bits(download(whole), x)


@pytest.mark.parametrize("back_end", ["mock CUDA", "torch CUDA"], indirect=True)
def test_autograd_sees_a_write_on_the_device(back_end):
    upload, _ = back_end
    x, saved = upload(np.ones((9, 9), "f4")).requires_grad_(), upload(np.ones((9, 9), "f4"))
    loss = (x * saved).sum()
    mm.permute(saved + 1, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    z = upload(np.ones((9, 9), "c8"))
    with pytest.raises(ValueError, match="resolve_conj"):
        mm.copyto(z.conj(), z + 1j)


@pytest.mark.parametrize(
    ("shape", "axes", "tile"),
    [((801, 597, 252), (0, 2, 1), ""), ((8, 8 * 65600), (1, 0), "8x8-p1-v1")],
)
def test_grids_beyond_one_dimension(back_end, monkeypatch, rng, shape, axes, tile):
    upload, download = back_end
    monkeypatch.setenv("MATMILL_TRANSPOSE_TILE", tile)
    monkeypatch.setattr(cuda, "LIMITS", cuda.LIMITS._replace(grid=(300, 20, 65535)))
    x = random_bits(rng, shape, "u1")
    assert_same_bits(download(mm.permute(upload(x), axes)), x.transpose(axes))


@pytest.mark.parametrize("tile", ["generic", "8x8-p1-v1"])
def test_indices_beyond_32_bits(monkeypatch, tile):
    torch, _ = pytest.importorskip("torch"), mock_cuda(monkeypatch)
    monkeypatch.setenv("MATMILL_TRANSPOSE_TILE", tile)
    x = torch.empty_strided((5, 8), (1 << 30, 1), dtype=torch.uint8)
    x.copy_(torch.arange(40).reshape(5, 8))
    assert "64-bit" in str(mm.explain(mm.permute, x))
    assert mm.permute(x).tolist() == x.T.tolist()


def test_views_of_webgpu_buffers(rng):
    device, x = webgpu_device(), random_bits(rng, (30, 40), "u1")
    source, target = gpu.upload(x), gpu.upload(np.zeros((40, 61), "u1"))
    mirrored = gpu.Array(device, source.buffer, x.shape, "u1", (40, -1), offset=39)
    gpu.permute(mirrored, out=gpu.Array(device, target.buffer, (40, 30), "u1", (61, 2), offset=1))
    expected = np.zeros((40, 61), "u1")
    expected[:, 1::2] = x[:, ::-1].T
    assert_same_bits(target.numpy(), expected)
    with pytest.raises(ValueError, match="of an allocation of 1200"):
        gpu.Array(device, source.buffer, (31, 40), "u1")
    with pytest.raises(ValueError, match="impossible shape"):
        gpu.Array(device, source.buffer, (1 << 40, 1 << 40), "u1", (0, 0))
    with pytest.raises(ValueError, match="overlaps itself"):
        gpu.copyto(gpu.Array(device, target.buffer, x.shape, "u1", (2, 1)), source)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not installed")
@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
def test_every_cuda_kernel_assembles_without_spills(monkeypatch, tmp_path, size):
    tiles = {None, *tiles_for(size, 1000)}
    for name in TILES:
        monkeypatch.setenv("MATMILL_TRANSPOSE_TILE", name)
        tiles |= {tile._replace(width=min(tile.width, 16 // size)) for tile in tiles_for(size, 1)}
    for tile in tiles:
        for wide in (False, True):
            (tmp_path / "k.ptx").write_text(ptx(GpuKernel(size, 4, tile, wide)))
            command = ["ptxas", "-v", "-arch=sm_90", "k.ptx"]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
            assert " 0 bytes stack frame, 0 bytes spill stores" in done.stderr


def test_a_grid_is_never_truncated():
    permutation = plan_permutation((999, 999), (4, 3996), (3996, 4), (4, 4))
    launch = plan_launch(permutation, (0, 0), 16, cuda.LIMITS._replace(grid=(7, 7, 7)))
    assert launch.parameters[0] == 16 * 16 <= math.prod(launch.grid) <= 7**3
    with pytest.raises(ValueError, match="more than the device's grid"):
        plan_launch(permutation, (0, 0), 16, cuda.LIMITS._replace(grid=(6, 6, 6)))


def test_errors_name_the_tiles_and_the_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "wgpu.utils", None)
    with pytest.raises(ImportError, match=r"matmill\[webgpu\]"):
        gpu.upload(np.ones(3))
    monkeypatch.setenv("MATMILL_TRANSPOSE_TILE", "33x8-p1-v1")
    with pytest.raises(ValueError, match=r"generic or .* 32x8-p1-v4"):
        chosen_tiles()
    assert mm.permute(np.ones((99, 99))).all()  # The CPU does not mind.
    assert (mm.conv(np.ones((2, 40, 15, 15)), np.ones((32, 40, 3, 3))) == 360).all()


@pytest.mark.parametrize("kind", ["DLPackMemory", "UnownedMemory", "PooledMemory"])
def test_only_memory_that_cupy_owns_has_a_known_size(kind):
    memory = type(kind, (), {"ptr": 4096, "size": 4 * (64 + 128)})()
    layout = {"shape": (64, 128), "strides": (512, 4), "itemsize": 4, "dtype": np.dtype("f4")}
    data, device = SimpleNamespace(ptr=4096, mem=memory), SimpleNamespace(id=0)
    array = cuda.CupyArray(SimpleNamespace(data=data, device=device, **layout))
    if kind == "PooledMemory":
        with pytest.raises(ValueError, match="allocation of 768"):
            array.check_extent("x")
    else:
        array.check_extent("x")
        assert array.allocation == (4096, 64 * 512, 0)
