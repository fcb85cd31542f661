"""What the code generator may assume of the processor."""

from typing import NamedTuple


class Isa(NamedTuple):
    """An architecture and the extensions to use, by LLVM's names.

    What is missing here, the builder spells out with plainer instructions. LLVM would call a
    run-time library instead, and there is none.
    """

    arch: str
    features: tuple[str, ...] = ()

    @property
    def has_fma(self) -> bool:
        return self.arch == "aarch64" or "fma" in self.features

    @property
    def converts_float16(self) -> bool:
        return self.arch == "aarch64" or "f16c" in self.features

    @property
    def rounds(self) -> bool:
        """Whether one instruction rounds a float to a whole number."""
        return self.arch == "aarch64" or "avx2" in self.features

    @property
    def lacks_registers(self) -> bool:
        """Whether it has only 16 for vectors, and a constant must take one of them."""
        return "avx2" in self.features and "avx512f" not in self.features

    def masks_loads(self, bits: int) -> bool:
        return self.masks_stores or ("avx2" in self.features and bits >= 32)

    @property
    def masks_stores(self) -> bool:
        # AVX2 has a masked store too, but AMD runs it as some 40 micro-operations.
        return "avx512bw" in self.features
