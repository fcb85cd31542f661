"""The types of generated values. Unlike LLVM's, they know whether an integer is signed."""

from functools import cache
from typing import Any, Literal, NamedTuple

from llvmlite import ir

Kind = Literal[
    "float", "half", "bfloat", "native_bfloat", "complex", "int", "uint", "bool", "pointer"
]


class Type(NamedTuple):
    """A scalar type, or a vector of `lanes` of them."""

    kind: Kind
    bits: int
    lanes: int = 1

    def __repr__(self) -> str:
        return f"{self.kind}{self.bits}" + (f"x{self.lanes}" if self.lanes > 1 else "")

    def vector(self, lanes: int) -> "Type":
        return Type(self.kind, self.bits, lanes)

    def as_kind(self, kind: Kind) -> "Type":
        return Type(kind, self.bits, self.lanes)

    @property
    def scalar(self) -> "Type":
        return Type(self.kind, self.bits)

    @property
    def size(self) -> int:
        """Bytes in memory."""
        return -(-self.bits // 8) * self.lanes

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_half(self) -> bool:
        return self.kind in ("half", "bfloat")

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def part(self) -> "Type":
        """The type of a real or imaginary part. A real type is its own."""
        return Type("float", self.bits // 2, self.lanes) if self.is_complex else self

    @property
    def as_complex(self) -> "Type":
        """The complex type with such parts."""
        return Type("complex", 2 * self.bits, self.lanes)

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        least = -1 << self.bits - 1 if self.kind == "int" else 0
        return least, least + (1 << self.bits) - 1

    def holds(self, other: "Type") -> bool:
        """Whether this is `other`, or an integer type with all of its values."""
        if not (self.is_integer and other.is_integer):
            return self == other
        return self.bounds[0] <= other.bounds[0] and other.bounds[1] <= self.bounds[1]

    @property
    def suffix(self) -> str:
        """How LLVM spells the type in the name of an overloaded intrinsic."""
        scalar = f"{'f' if self.is_float else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"


# The two half types are carried as 16-bit integers, and can only be moved and cast.
f16, bf16 = Type("half", 16), Type("bfloat", 16)
f32, f64 = Type("float", 32), Type("float", 64)
c64, c128 = f32.as_complex, f64.as_complex
i8, i16, i32, i64 = Type("int", 8), Type("int", 16), Type("int", 32), Type("int", 64)
u8, u16, u32, u64 = Type("uint", 8), Type("uint", 16), Type("uint", 32), Type("uint", 64)
boolean = Type("bool", 1)
pointer = Type("pointer", 64)
# LLVM's own half types, only for instructions that the target is known to have.
native_f16, native_bf16 = Type("float", 16), Type("native_bfloat", 16)


class _BFloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


@cache
def llvm_type(type: Type | None) -> Any:
    """The `llvmlite.ir` type for ours; None stands for void."""
    if type is None:
        return ir.VoidType()
    if type.is_complex:
        return llvm_type(type.part.vector(2 * type.lanes))
    if type.lanes > 1:
        return ir.VectorType(llvm_type(type.scalar), type.lanes)
    match type.kind:
        case "float":
            return {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}[type.bits]()
        case "native_bfloat":
            return _BFloatType()
        case "pointer":
            return ir.PointerType()
        case _:
            return ir.IntType(type.bits)
