"""AMX's instructions in vector code, so that its kernels run on a CPU with only the dots."""

from contextlib import contextmanager

from matmill.cpu.gemm.kernels import matrix_unit
from matmill.cpu.gemm.kernels.matrix_unit import HEIGHT, WIDTH
from matmill.jit.types import u8, u32
from matmill.targets.avx512 import AMX

ROW = u8.vector(WIDTH)


@contextmanager
def configured(fn, heights):
    fn.tiles = [(fn.stack(HEIGHT * WIDTH), height) for height in heights]
    yield


def move(part, name, register, address, stride):
    memory, height = part.fn.tiles[register]
    with part.fn.loop(height) as row:
        inside, outside = memory + row * WIDTH, address + row * stride
        source, destination = (inside, outside) if "store" in name else (outside, inside)
        destination.store(source.load(ROW))


def issue(part, name, *registers):
    fn, dot = part.fn, part.spec.dot
    (sums, height), *factors = (fn.tiles[number] for number in registers)
    with fn.loop(height * WIDTH, step=WIDTH) as row:
        if name == "tilezero":
            (sums + row).store(fn.constant(ROW, 0))
        else:
            (lhs, _), (rhs, _) = factors
            with fn.loop(HEIGHT) as step:
                x = (lhs + row + step * u32.size).load(u32).splat(HEIGHT).bitcast(dot.lhs)
                w = (rhs + step * WIDTH).load(ROW).bitcast(dot.rhs)
                total = (sums + row).load(ROW).bitcast(dot.accumulator)
                (sums + row).store(dot.emit(total, x, w))


def emulate_matrix_unit(monkeypatch, target):
    monkeypatch.setattr(matrix_unit, "configured", configured)
    monkeypatch.setattr(matrix_unit._Part, "_move", move)
    monkeypatch.setattr(matrix_unit._Part, "_issue", issue)
    monkeypatch.setitem(vars(target), "matrix_dots", AMX.matrix_dots)
