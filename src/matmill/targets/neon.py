"""64-bit Arm."""

from matmill.jit.isa import Isa
from matmill.targets.target import Target

NEON = Target(
    name="neon",
    isa=Isa("aarch64", ("neon",)),
    vector_bytes=16,
    registers=32,
    panel_vectors=4,
    unroll=2,
)
