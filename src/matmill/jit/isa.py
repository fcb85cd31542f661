"""What the code generator may assume of the processor."""

from typing import NamedTuple, Protocol


class Isa(NamedTuple):
    """An architecture and the extensions to use, by LLVM's names.

    What is missing here, the builder spells out with plainer instructions. LLVM would call a
    run-time library instead, and there is none.
    """

    arch: str
    features: tuple[str, ...] = ()

    @property
    def isa(self) -> "Isa":
        """Code that needs no more of a target than this takes an `Isa` for one."""
        return self

    @property
    def has_fma(self) -> bool:
        return self.arch == "aarch64" or "fma" in self.features

    @property
    def converts_float16(self) -> bool:
        return self.arch == "aarch64" or "f16c" in self.features

    @property
    def converts_bfloat16(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def rounds(self) -> bool:
        """Whether one instruction rounds a float to a whole number."""
        return self.arch == "aarch64" or "avx2" in self.features

    @property
    def lacks_registers(self) -> bool:
        """Whether it has only 16 for vectors, and a constant must take one of them."""
        return "avx2" in self.features and "avx512f" not in self.features

    @property
    def picks_floats(self) -> bool:
        """Whether one instruction gives each lane its choice of 16 floats."""
        return "avx512f" in self.features

    def byte_shuffle(self, lanes: int) -> str | None:
        """The intrinsic that picks so many bytes by indices that are known only at run time."""
        if self.arch == "aarch64":
            return "aarch64.neon.tbl1.v16i8"
        names = {16: "x86.ssse3.pshuf.b.128", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}
        return names[lanes] if "avx2" in self.features else None

    def masks_loads(self, bits: int) -> bool:
        return self.masks_stores or ("avx2" in self.features and bits >= 32)

    @property
    def masks_stores(self) -> bool:
        # AVX2 has a masked store too, but AMD runs it as some 40 micro-operations.
        return "avx512bw" in self.features


class HasIsa(Protocol):
    """What the compiler needs of a target."""

    @property
    def isa(self) -> Isa: ...
