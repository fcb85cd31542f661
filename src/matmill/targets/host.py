"""Facts about this machine: its name, features, caches and cores."""

import contextlib
import ctypes
import math
import os
import platform
import re
import struct
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from matmill.jit.compiler import HOST_ARCH, host_cpu_features, host_cpu_name

_CPUS = Path("/sys/devices/system/cpu")
_CGROUPS = Path("/sys/fs/cgroup")

#: LLVM does not report these. For Linux, an auxiliary vector's entry and bit; for macOS, a name.
_ARM_FEATURES = {"dotprod": (16, 20, "FEAT_DotProd"), "i8mm": (26, 13, "FEAT_I8MM")}
#: The numbers of arch_prctl, ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA.
_REQUEST_FOR_TILES = tuple(map(ctypes.c_long, (158, 0x1023, 18)))
#: Of Windows' GetLogicalProcessorInformationEx: what to ask, and a cache's level, size and kind.
_RELATION_CORE, _RELATION_CACHE, _INSTRUCTION_CACHE = 0, 2, 1
_CACHE_RECORD = struct.Struct("<8xB3xII")
_L2_BEFORE_ZEN_4 = 512 << 10


class Caches(NamedTuple):
    """Bytes of data cache that one core can count on. The defaults serve if the system is mute."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    #: Shared with other cores.
    l3: int = 16 << 20
    #: Whether L3 keeps up with a core about as L2 does, with no help from prefetches.
    is_l3_quick: bool = False

    @property
    def is_since_zen_4(self) -> bool:
        return self.is_l3_quick and self.l2 > _L2_BEFORE_ZEN_4


def name() -> str:
    listed = re.search(r"model name\s*: (.+)", _read(Path("/proc/cpuinfo")))
    return f"{listed[1] if listed else platform.processor() or HOST_ARCH} ({host_cpu_name()})"


@cache
def features() -> frozenset[str]:
    """The instruction set's extensions, by LLVM's names."""
    if HOST_ARCH == "aarch64":
        return frozenset({"neon", *filter(_arm_has, _ARM_FEATURES)})
    if HOST_ARCH == "x86_64":
        found = host_cpu_features()
        return found if "amx-tile" in found and _may_use_tiles() else found - {"amx-tile"}
    return frozenset()


@cache
def caches() -> Caches:
    by_system = {"darwin": _apple_caches, "win32": _windows_caches}
    sizes = by_system.get(sys.platform, _linux_caches)()
    # On a Zen few cores share an L3, and lie close to it.
    is_zen = host_cpu_name().startswith("znver")
    return Caches(**{level: size for level, size in sizes.items() if size}, is_l3_quick=is_zen)


def _linux_caches() -> dict[str, int]:
    sizes = {}
    for index in (_CPUS / "cpu0/cache").glob("index*"):
        level, size = _read(index / "level"), _read(index / "size")
        is_data = _read(index / "type") != "Instruction"
        if level in ("1", "2", "3") and size.endswith("K") and is_data:
            sizes[f"l{level}"] = int(size[:-1]) << 10
    return sizes


def _apple_caches() -> dict[str, int]:
    """Level 0 has the fast cores. The plain names tell of the slow ones, or of an Intel Mac."""
    names = ("l1dcachesize", "l2cachesize", "l3cachesize")
    l1, l2, l3 = (_sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}") for name in names)
    return {"l1": l1, "l2": l2 // (_sysctl("hw.perflevel0.cpusperl2") or 1), "l3": l3}


def _windows_caches() -> dict[str, int]:
    sizes: dict[str, int] = {}
    for record in _windows_records(_RELATION_CACHE):
        level, size, kind = _CACHE_RECORD.unpack_from(record)
        if 1 <= level <= 3 and kind != _INSTRUCTION_CACHE:
            sizes.setdefault(f"l{level}", size)
    return sizes


def cores() -> int:
    """The physical cores that this process may keep busy."""
    if sys.platform != "linux":
        apples = _sysctl("hw.physicalcpu") if sys.platform == "darwin" else 0
        return apples or len(_windows_records(_RELATION_CORE)) or os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    siblings = {_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return min([len(siblings), *cgroup_quotas(_CGROUPS, _read(Path("/proc/self/cgroup")))])


def cgroup_quotas(root: Path, memberships: str) -> list[int]:
    """The CPU limits, in cores, of the listed control groups and of their ancestors."""
    quotas = []
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # The mount need not name the controllers in the kernel's order, or all of them.
        names = [controllers, "cpu,cpuacct", "cpu"]
        mount = next((root / x for x in names if (root / x).is_dir()), root)
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = mount / ancestor
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            limit = " ".join(_read(folder / file) for file in files)
            if numbers := re.fullmatch(r"(\d+) (\d+)", limit):
                quotas.append(math.ceil(int(numbers[1]) / int(numbers[2])))
    return quotas


def _may_use_tiles() -> bool:
    """Linux gives a process the matrix unit's registers only on request, and may refuse."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*_REQUEST_FOR_TILES)


def _arm_has(feature: str) -> bool:
    entry, bit, name = _ARM_FEATURES[feature]
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(entry) >> bit & 1)
    return sys.platform == "darwin" and bool(_sysctl(f"hw.optional.arm.{name}"))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def _windows_records(relation: int) -> list[bytes]:
    """Split Windows's list of records, each of which has its length in its second word."""
    records: list[bytes] = []
    if sys.platform == "win32":
        ask, size = ctypes.windll.kernel32.GetLogicalProcessorInformationEx, ctypes.c_ulong()
        ask(relation, None, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        rest = buffer.raw if ask(relation, buffer, ctypes.byref(size)) else b""
        while length := int.from_bytes(rest[4:8], "little"):
            records.append(rest[:length])
            rest = rest[length:]
    return records


def _sysctl(key: str) -> int:
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(key.encode(), ctypes.byref(value), ctypes.byref(size), None, 0)
    return value.value
