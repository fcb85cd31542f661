"""From a kernel's specification to the address of its machine code."""

import ctypes
import gc
import itertools
import sys
import threading
from functools import cache
from typing import Any, Protocol

import llvmlite.binding as llvm

from matmill.jit import disk_cache
from matmill.jit.function import SYMBOL, Function, Signature
from matmill.jit.isa import HasIsa, Isa
from matmill.jit.values import Value
from matmill.lazy import on_fork

HOST_ARCH: str = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
#: Code that only keeps books needs no extensions, and so serves every target.
BASELINE = Isa(HOST_ARCH)
_HAS_JITLINK = sys.platform != "win32"


class Kernel(Protocol):
    """A hashable description of one function, whose `repr` says all that shapes its code."""

    @property
    def target(self) -> HasIsa: ...

    def generate(self, fn: Function) -> Value | None:
        """Emit the body, and give the value to return. It is decorated with `signed`."""


_serial = itertools.count()
_addresses: dict[tuple[type, Kernel], int] = {}
_by_key: dict[str, int] = {}

#: Held around every call of LLVM.
_lock = threading.RLock()
# A child must not inherit LLVM halfway through a call, with llvmlite's lock taken.
on_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def address_of(kernel: Kernel) -> int:
    """Where the kernel's code is: in memory already, else from the disk cache, else compiled."""
    identity = type(kernel), kernel  # Named tuples of two classes may compare equal.
    if address := _addresses.get(identity):
        return address
    with _lock:
        if identity not in _addresses:
            back_end = kernel.target.isa, llvm.llvm_version_info, llvm.get_process_triple()
            key = repr((kernel, *back_end))
            if linked(key) is None:
                disk_cache.write(key, code := object_code(kernel))
                gc.collect(0)  # Its IR is a megabyte of cycles, and the collector may be paused.
                _by_key[key] = _link(code)
            _addresses[identity] = _by_key[key]
        return _addresses[identity]


def linked(key: str) -> int | None:
    """The address of the kernel with that key, if it is in memory or in the disk cache."""
    with _lock:
        if key not in _by_key and (code := disk_cache.read(key)) is not None:
            _by_key[key] = _link(code)
        return _by_key.get(key)


def kernel_keys() -> dict[int, str]:
    """The key in the disk cache of each kernel in memory, by its address."""
    with _lock:
        return {address: key for key, address in _by_key.items()}


def host_cpu_name() -> str:
    with _lock:
        return str(llvm.get_host_cpu_name())


def host_cpu_features() -> frozenset[str]:
    with _lock:
        return frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)


def linked_kernels() -> int:
    """How many this process has loaded or compiled so far."""
    return len(_by_key)


def object_code(kernel: Kernel) -> bytes:
    """The kernel as an object file. Its architecture need not be the host's."""
    with _lock:
        return bytes(_machine(kernel.target.isa).emit_object(_optimized(kernel)))


def assembly(kernel: Kernel, signature: Signature | None = None) -> str:
    """`signature` is for a kernel whose parameters depend on its fields."""
    with _lock:
        return str(_machine(kernel.target.isa).emit_assembly(_optimized(kernel, signature)))


def _optimized(kernel: Kernel, signature: Signature | None = None) -> Any:
    fn = Function(kernel.target.isa, signature or vars(kernel.generate)["signature"])
    fn.leave(kernel.generate(fn))
    machine = _machine(kernel.target.isa)
    module = llvm.parse_assembly(str(fn.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()  # The back end would abort the process on what this reports.

    # The generators unroll and vectorize for themselves, so a few cheap passes are enough.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@cache
def _machine(isa: Isa) -> Any:
    if isa.arch == HOST_ARCH:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple = llvm.get_process_triple()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        triple = f"{isa.arch}-{'nvidia-cuda' if isa.arch == 'nvptx64' else 'unknown-linux-gnu'}"
    # No CPU name: it could imply features that a virtual machine hides.
    # A 64-bit x86 that does not announce the prefetch for writing takes it for a no-op.
    names = (*isa.features, "prfchw") if isa.arch == "x86_64" else isa.features
    features = ",".join(f"+{name}" for name in names)
    gpu = isa.features[0] if isa.arch == "nvptx64" else ""
    # Without JITLink, each section is mapped by itself: large arrays can push them 2 GB apart.
    is_far = isa.arch == HOST_ARCH and not _HAS_JITLINK
    reloc, codemodel = ("static", "jitdefault") if is_far else ("pic", "small")
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=gpu, features=features, opt=2, reloc=reloc, codemodel=codemodel, jit=True
    )


@cache
def _engine() -> Any:
    engine = llvm.create_lljit_compiler(_machine(BASELINE), use_jit_link=_HAS_JITLINK)
    # One reference too many: workers are still in its code when the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def _link(code: bytes) -> int:
    builder = llvm.JITLibraryBuilder().add_object_img(code).export_symbol(SYMBOL)
    library = builder.link(_engine(), f"matmill{next(_serial)}")
    library.detach()  # Code is never unloaded, since a worker may be running it.
    return int(library[SYMBOL])
