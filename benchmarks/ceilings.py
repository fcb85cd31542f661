"""What the hardware allows: a dot instruction's peak rate, and the rate of reading memory."""

import ctypes
import hashlib
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from matmill.cpu.gemm.kernels import matrix_unit
from matmill.cpu.runtime.memory import aligned_bytes
from matmill.jit.compiler import address_of
from matmill.jit.function import Function, Signature, signed
from matmill.jit.types import i8, i16, i64, pointer, u32
from matmill.jit.values import Value
from matmill.targets import selection, x86
from matmill.targets.target import Dot, Target

_CHAINS = 12
_STREAMS = 4
_peaks: dict[tuple[Dot, int], float] = {}


class Loop(NamedTuple):
    """loop(memory, size, repeats): independent dots if there is a `dot`, else reads of memory."""

    target: Target
    dot: Dot | None
    #: This file is not among those that key the disk cache.
    source: str = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

    @signed(Signature((pointer, i64, i64)))
    def generate(self, fn: Function) -> None:
        memory, size, repeats = fn.arguments
        width, dot = self.target.vector_bytes, self.dot
        type = (dot.accumulator if dot else u32).vector(
            width // (dot.accumulator if dot else u32).size
        )
        sums = [
            fn.variable((memory + i * width).load(type))
            for i in range(_CHAINS if dot else _STREAMS)
        ]
        if dot in self.target.matrix_dots:
            self._on_matrix_unit(fn, repeats)
            return
        with fn.loop(repeats):
            if dot:
                w = memory.load(type, volatile=True).bitcast(dot.rhs)
                for total in sums:
                    # A sequence of instructions must not be shared between the sums. Beside a
                    # single one, a load of its own would halve the rate on Intel's cores.
                    is_single = dot.accumulator.is_float or dot in x86.VNNI
                    x = w if is_single else memory.load(type, volatile=True)
                    total.value = _add_products(dot, total.value, x.bitcast(dot.lhs), w)
            else:
                part = size // (_STREAMS * width) * width
                with fn.loop(part, step=width) as offset:
                    for stream, total in enumerate(sums):
                        total.value |= (memory + (part * stream + offset)).load(type, volatile=True)
        for i, total in enumerate(sums):
            (memory + i * width).store(total.value)

    def _on_matrix_unit(self, fn: Function, repeats: Value) -> None:
        name = f"x86.{self.target.matrix_dots[self.dot]}"
        with matrix_unit.configured(fn, [matrix_unit.HEIGHT] * 8), fn.loop(repeats):
            for chain in range(_CHAINS):
                fn.intrinsic(name, None, *(fn.constant(i8, x) for x in (chain % 6, 6, 7)))


def _add_products(dot: Dot, total: Value, x: Value, w: Value) -> Value:
    """At best, sums of 16 bits are never widened."""
    if not dot.halves or dot.code_bits == 8:  # Products of whole bytes are widened at once.
        return dot.emit(total, x, w)
    return (total.bitcast(i16) + dot.halves.multiply(x, w)).settled().bitcast(dot.accumulator)


def _best_seconds(dot: Dot | None, size: int, repeats: int, threads: int) -> float:
    """The time in which each of `threads` threads runs the loop on memory of its own."""
    code = address_of(Loop(selection.current(), dot))
    loop: Callable[..., None] = ctypes.CFUNCTYPE(
        None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
    )(code)
    buffers = [aligned_bytes(max(size, 4096)) for _ in range(threads)]
    # A thread that ran alone for a turn would have all the bandwidth.
    together = threading.Barrier(threads)

    def timed(buffer) -> list[tuple[float, float]]:
        buffer[:] = 0
        times = []
        for _ in range(7):
            together.wait()
            start = time.perf_counter()
            loop(buffer.ctypes.data, size, repeats)
            times.append((start, time.perf_counter()))
        return times

    with ThreadPoolExecutor(threads) as pool:
        turns = zip(*pool.map(timed, buffers), strict=True)
        return min(max(end for _, end in turn) - min(turn)[0] for turn in turns)


def multiply_adds_per_second(dot: Dot, threads: int) -> float:
    """The best rate so far. It is measured again each time, since neighbours come and go."""
    target = selection.current()
    vectors = matrix_unit.HEIGHT**2 if dot in target.matrix_dots else 1
    repeats = 1_000_000 // math.isqrt(vectors)
    work = threads * repeats * _CHAINS * vectors * target.lanes(dot.accumulator) * dot.depth
    rate = work / _best_seconds(dot, 0, repeats, threads)
    _peaks[dot, threads] = max(rate, _peaks.get((dot, threads), 0))
    return _peaks[dot, threads]


@cache
def seconds_to_read(nbytes: int, threads: int) -> float:
    repeats = 1 + (1 << 27) // max(nbytes, 4096)
    return _best_seconds(None, nbytes // threads, repeats, threads) / repeats
