"""Living in a real process, among other threads and processes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import needs_posix, run_python

MANY_KERNELS = """
    def product(n):
        dtype = ("f4", "f8", "i2", "f2")[n % 4]
        x = np.ones((150 + n % 7, 150), dtype)
        return bool((mm.matmul(x, np.ones((150, 40 + n), dtype), activation="relu") == 150).all())
"""


def test_many_threads_compile_at_once(tmp_path):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    print(set(ThreadPoolExecutor(8).map(product, [*range(12)] * 3)))
    """
    assert run_python(MANY_KERNELS + code, MATMILL_CACHE_DIR=str(tmp_path)) == "{True}"


def test_several_processes_fill_one_cache(tmp_path):
    def run(_):
        code = MANY_KERNELS + "\n    print(all(map(product, range(6))))"
        return run_python(code, MATMILL_CACHE_DIR=str(tmp_path))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(4))) == ["True"] * 4
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}


@needs_posix
def test_a_home_that_cannot_be_written():
    environment = {"HOME": os.devnull, "XDG_CACHE_HOME": "", "MATMILL_CACHE_DIR": ""}
    assert run_python(MANY_KERNELS + "\n    print(product(0))", **environment) == "True"


@needs_posix
def test_forking_and_exiting_while_another_thread_multiplies_or_compiles(tmp_path):
    code = """
    import itertools, os, threading, time, warnings
    warnings.simplefilter("ignore")
    endless = map(product, itertools.cycle(range(9)))
    threading.Thread(target=all, args=[endless], daemon=True).start()
    for n in range(8):
        time.sleep(0.05)
        if not os.fork():
            os._exit(not product(n))
        print(os.wait()[1], end="")
    """
    environment = {"MATMILL_CACHE_DIR": str(tmp_path), "MATMILL_NUM_THREADS": "3"}
    assert run_python(MANY_KERNELS + code, **environment) == "0" * 8


@needs_posix
def test_forking_while_another_thread_plans():
    code = """
    import os, signal, threading, warnings
    from matmill.cpu.gemm import planner
    warnings.simplefilter("ignore")
    model, planning = planner.Model, threading.Event()
    planner.Model = lambda *_: planning.set() or threading.Event().wait()
    threading.Thread(target=product, args=[0], daemon=True).start()
    planning.wait()
    planner.Model = model
    if not os.fork():
        signal.alarm(60)
        os._exit(not product(1))
    print(os.wait()[1])
    """
    assert run_python(MANY_KERNELS + code) == "0"


@needs_posix
def test_forking_while_another_thread_asks_llvm_about_the_cpu():
    code = """
    import os, signal, threading, warnings
    from matmill.targets import host
    warnings.simplefilter("ignore")
    threading.Thread(target=all, args=[iter(host.name, None)], daemon=True).start()
    for n in range(40):
        if not os.fork():
            signal.alarm(20)
            os._exit(not host.features())
        print(os.wait()[1], end="")
    """
    assert run_python(code) == "0" * 40


def test_more_threads_than_cores_beside_a_busy_neighbour():
    code = "\n    print(all(product(0) for _ in range(300)))"
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            assert run_python(MANY_KERNELS + code, MATMILL_NUM_THREADS="64") == "True"
        finally:
            neighbour.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="needs each thread's CPU clock")
def test_idle_workers_use_no_cpu():
    code = """
    import threading, time
    product(0)
    (worker,) = [thread for thread in threading.enumerate() if "matmill" in thread.name]
    clock = time.pthread_getcpuclockid(worker.ident)
    time.sleep(0.3)
    before = time.clock_gettime(clock)
    time.sleep(0.2)
    print(time.clock_gettime(clock) - before)
    """
    assert run_python(MANY_KERNELS + code, MATMILL_NUM_THREADS="2") == "0.0"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
def test_a_million_calls_over_changing_shapes_do_not_grow_memory():
    code = """
        x, w = np.ones((8, 30000), "f4"), np.ones((30000, 16), "f4")
        def calls(offsets):
            for offset in offsets:
                b = w[: 1 + offset % 60]
                a = x.ravel()[: 6 * offset].reshape(6, -1)[:, : len(b)]
                for _ in range(40):
                    mm.matmul(a, b)
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        before = calls(range(100, 8300))
        print(calls(range(8300, 25100)) - before)
    """
    assert int(run_python(code)) < 2e6
