"""Which targets this machine can run, and which one it does."""

import os
from functools import cache

from matmill.jit.compiler import HOST_ARCH
from matmill.targets import host
from matmill.targets.avx2 import AVX2, AVX2_VNNI
from matmill.targets.avx512 import AMX, AVX512, AVX512_BF16, AVX512_VNNI
from matmill.targets.neon import NEON, NEON_DOTPROD, NEON_I8MM
from matmill.targets.portable import PORTABLE
from matmill.targets.target import Target

#: Every target, the best first.
TARGETS = (
    *(AMX, AVX512_BF16, AVX512_VNNI, AVX512, AVX2_VNNI, AVX2),
    *(NEON_I8MM, NEON_DOTPROD, NEON),
    PORTABLE,
)


def runnable() -> list[Target]:
    native = (target for target in TARGETS if target.isa.arch == HOST_ARCH)
    return [target for target in native if host.features().issuperset(target.isa.features)]


@cache
def current() -> Target:
    """The target that `MATMILL_TARGET` names, else the best."""
    choices = {target.name: target for target in runnable()}
    name = os.environ.get("MATMILL_TARGET") or next(iter(choices))
    if name not in choices:
        raise ValueError(f"MATMILL_TARGET is {name!r}, but this CPU runs {', '.join(choices)}")
    return choices[name]
