"""The pool, and its limits, inside real processes."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import threadpoolctl
from support import INTERRUPTING, needs_posix, run_python

import matmill as mm
from matmill.targets import host


def test_a_block_limits_its_own_context_only():
    usual, seen = mm.get_num_threads(), []
    with mm.num_threads(usual + 5):
        other = threading.Thread(target=lambda: seen.append(mm.get_num_threads()))
        other.start()
        other.join()
        assert mm.get_num_threads() == usual + 5
    inherits = getattr(sys.flags, "thread_inherit_context", False)  # As without the GIL.
    assert seen == [usual + 5 if inherits else usual]
    assert mm.get_num_threads() == usual


@pytest.mark.parametrize("n", [0, -1, 100_000])
def test_a_wrong_count_is_refused(n):
    with pytest.raises(ValueError, match="from 1 to 512"):
        mm.set_num_threads(n)


def test_the_environment_sets_the_default():
    code = """
        try:
            print(mm.get_num_threads())
        except ValueError as error:
            print(error)
    """
    assert run_python(code, OMP_NUM_THREADS="1,4") == "1"
    assert run_python(code, OMP_NUM_THREADS="1", MATMILL_NUM_THREADS="7") == "7"
    assert "MATMILL_NUM_THREADS is 'many'" in run_python(code, MATMILL_NUM_THREADS="many")


def test_cgroup_quotas_of_both_versions(tmp_path):
    files = {
        "pod/cpu.max": "250000 100000",
        "pod/job/cpu.max": "max 100000",
        "cpu,cpuacct/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.cgroup_quotas(tmp_path, "0::/pod/job") == [3]
    assert host.cgroup_quotas(tmp_path, "4:cpu,cpuacct:/job\n3:memory:/job") == [1]
    assert host.cgroup_quotas(tmp_path, "4:cpuacct,cpu:/job") == [1]
    (tmp_path / "cpu,cpuacct").rename(tmp_path / "cpu")
    assert host.cgroup_quotas(tmp_path, "4:cpuacct,cpu:/job\n3:cpuset:/job") == [1]


def test_an_apple_has_the_caches_of_its_fast_cores(monkeypatch):
    slow = {"hw.l1dcachesize": 64 << 10, "hw.l2cachesize": 4 << 20}
    fast = {"l1dcachesize": 128 << 10, "l2cachesize": 12 << 20, "cpusperl2": 4}
    answers = slow | {f"hw.perflevel0.{name}": value for name, value in fast.items()}
    monkeypatch.setattr(host, "_sysctl", lambda key: answers.get(key, 0))
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="darwin"))
    assert host.caches.__wrapped__()[:2] == (128 << 10, 3 << 20)
    answers = slow
    assert host.caches.__wrapped__()[:2] == (64 << 10, 4 << 20)


def test_small_products_start_no_worker_and_large_ones_do():
    code = """
        import threading
        mm.set_num_threads(3)
        for n in (16, 500):
            mm.matmul(np.ones((n, n)), np.ones((n, n)))
            print(threading.active_count())
    """
    assert run_python(code).split() == ["1", "3"]


def test_many_callers_at_once():
    def multiply(seed):
        a = np.random.default_rng(seed).integers(-9, 9, (90 + seed, 130)).astype("f2")
        expected = a.astype("f8") @ a.T.astype("f8")
        with mm.num_threads(1 + seed % 5):
            return all((mm.matmul(a, a.T, dtype="f4") == expected).all() for _ in range(200))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(multiply, range(16)))


def test_other_threads_run_during_a_product():
    def is_seen_half_done(pool):
        a, out, ticks = np.ones((1500, 1500)), np.zeros((1500, 1500)), 0
        product = pool.submit(mm.matmul, a, a, out)
        while not product.done():
            ticks += out[0, 0] > out[-1, -1]  # Never true if all is written between the two reads.
        return ticks > 0

    with ThreadPoolExecutor(1) as pool:  # On a busy machine, one product may pass unseen.
        assert any(is_seen_half_done(pool) for _ in range(10))


@needs_posix
def test_child_and_parent_go_on_after_a_fork():
    code = """
        import os, threading
        a = np.ones((400, 400), "f4")
        busy = threading.Thread(target=lambda: [mm.matmul(a, a) for _ in range(300)])
        mm.matmul(a, a)
        busy.start()
        if child := os.fork():
            print(os.waitpid(child, 0)[1], mm.matmul(a, a).min())
        else:
            os._exit(not (mm.matmul(a, a).min() == 400 and threading.active_count() == 2))
    """
    assert run_python(code, MATMILL_NUM_THREADS="2") == "0 400.0"


@needs_posix
@pytest.mark.parametrize("threads", ["1", "2"])
def test_a_signal_interrupts_a_product_and_the_pool_survives(threads):
    code = f"""
        dtype = "f4"
        {INTERRUPTING}
        try:
            mm.matmul(ones, ones, out)
        except KeyboardInterrupt:
            print(out.min(), mm.matmul(ones[:500, :500], ones[:500, :500]).min())
    """
    assert run_python(code, MATMILL_NUM_THREADS=threads) == "0.0 500.0"


def test_workers_adopt_the_callers_float_mode():
    torch = pytest.importorskip("torch")
    a, b = np.full((600, 600), 1e-22, "f4"), np.eye(600, dtype="f4") * np.float32(1e-20)
    with mm.num_threads(2):
        assert mm.matmul(a, b).all()
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU cannot flush subnormals")
        try:
            flushed = mm.matmul(a, b)
        finally:
            torch.set_flush_denormal(False)
    assert not flushed.any()


def test_scratch_does_not_grow_with_the_operands():
    code = """
        import tracemalloc
        a = np.ones((3000, 3000), "f2")
        out = np.empty_like(a)
        mm.matmul(a.T, a, out)
        tracemalloc.start()
        mm.matmul(a.T, a, out)
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run_python(code, MATMILL_NUM_THREADS="2")) < 100_000


def test_threadpoolctl_sees_and_limits_us():
    before = mm.get_num_threads()
    with threadpoolctl.threadpool_limits(before + 1):
        (info,) = [
            pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "matmill"
        ]
        assert info["num_threads"] == mm.get_num_threads() == before + 1
    assert mm.get_num_threads() == before


@pytest.mark.parametrize("threads", [3, 4, 5, 17, 70])
def test_each_task_is_done_once_however_the_tree_is_cut(threads):
    a, b = np.ones((700, 200), "f4"), np.ones((200, 700), "f4")

    @mm.fuse(strict=True)
    def add_to(total, a, b):
        total += a @ b

    total = np.zeros((700, 700), "f4")
    with mm.num_threads(threads):
        assert mm.explain(add_to, total, a, b).plans[-1].threads == threads
        for _ in range(20):
            add_to(total, a, b)
    assert (total == 20 * 200).all()


_BESIDE_OPENBLAS = """
        import os, sys, threading, time, threadpoolctl
        from matmill.cpu.runtime.blas import likely_clock
        a = np.random.default_rng(0).standard_normal((500, 500))
        expected = mm.matmul(a, a)
        pools = {(x["prefix"], x.get("threading_layer")) for x in threadpoolctl.threadpool_info()}
        if not likely_clock():
            is_promised = sys.platform == "linux" and ("libscipy_openblas", "pthreads") in pools
            assert not is_promised or len(os.listdir("/proc/self/task")) <= threading.active_count()
            raise SystemExit(print("no threads"))
"""


def beside_openblas(code):
    printed = run_python(_BESIDE_OPENBLAS + code, MATMILL_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2")
    if printed == "no threads":
        pytest.skip("NumPy has no OpenBLAS with threads, or this is not Linux")
    return printed


def test_the_threads_of_openblas_serve_while_they_spin():
    code = """
        from matmill.cpu.runtime import pool
        def who_serves():
            guests = pool._workers().memory[pool.ThreadPool.offset_of("team") :][:8].view("i8")
            guests[0] = 0
            assert (mm.matmul(a, a) == expected).all()
            return "openblas" if guests[0] else "own"
        def after_openblas():
            for _ in range(500):
                a @ a
                if who_serves() == "openblas":
                    return "openblas"
        print(after_openblas())
        time.sleep(1)
        print(who_serves())
        os.waitpid(os.fork() or os._exit(0), 0)
        print(after_openblas())
    """
    assert beside_openblas(code).split() == ["openblas", "own", "openblas"]


def test_a_thread_that_is_mistaken_for_one_of_openblas_is_given_up():
    code = """
        from matmill.cpu.runtime import pool
        offset = pool.ThreadPool.offset_of("blas") + pool.Blas.offset_of("clock")
        clock = pool._workers().memory[offset:]
        right = int(clock[:8].view("i8")[0])
        clock[:8].view("i8")[0] = time.pthread_getcpuclockid(threading.get_ident())
        are_right = all((mm.matmul(a, a) == expected).all() for _ in range(100))
        print(are_right, clock[:8].view("i8")[0] == right)
    """
    assert beside_openblas(code) == "True True"


def test_calls_do_not_queue_behind_another_threads_use_of_openblas():
    code = """
        large, done = np.ones((2500, 2500)), []
        def keep_busy():
            while len(done) < 100:
                large @ large
                turns.append(len(done))
        turns, busy = [], threading.Thread(target=keep_busy)
        busy.start()
        for _ in range(100):
            done.append(mm.matmul(a[:100], a))
        busy.join()
        print(len(turns))
    """
    assert int(beside_openblas(code)) < 30


def test_forks_and_signals_while_openblas_serves():
    code = f"""
        def keep_multiplying():
            while not stop:
                assert (mm.matmul(a, a) == expected).all()
        for _ in range(10):
            a @ a
            stop, busy = False, threading.Thread(target=keep_multiplying)
            busy.start()
            time.sleep(0.01)
            os.waitpid(os.fork() or os._exit(0), 0)
            stop = True
            busy.join()
        dtype = "f4"
        {INTERRUPTING}
        try:
            a @ a
            mm.matmul(ones, ones, out)
        except KeyboardInterrupt:
            print(out.min(), (mm.matmul(a, a) == expected).all())
    """
    assert beside_openblas(code) == "0.0 True"
