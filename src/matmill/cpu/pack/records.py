"""How every kernel that prepares part of an operand is called."""

from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.function import Function, Signature
from matmill.jit.records import Field, Record
from matmill.jit.types import f32, i8, i32, i64, pointer
from matmill.jit.values import Value
from matmill.jit.vectors import Count

#: pack(packing, source, first line, lines, first k, depth, destination, the lines' scales)
PACK = Signature((pointer, pointer, i64, i64, i64, i64, pointer, pointer))
#: Of either sign. Some byte dots negate their activations, which -128 would not survive.
LARGEST_CODE = 127
LineAndK = tuple[Value, Value]


class Packing(Record):
    """A packing kernel, and what it must know of the whole source and of the destination."""

    kernel = Field(pointer)
    lines = Field()
    depth = Field()
    line_stride = Field()
    depth_stride = Field()
    #: In the destination: to the next panel, and to the next step within one.
    panel_stride = Field()
    step_stride = Field()


class PackWindow:
    """The arguments of a kernel with the signature `PACK`. Lines and k count from the window's."""

    def __init__(self, fn: Function) -> None:
        self.fn = fn
        record, self.source, self.first_line, self.lines = fn.arguments[:4]
        self.first_k, self.depth, self.destination, self.scales = fn.arguments[4:]
        packing = Packing(record)
        self.shape = packing.lines, packing.depth
        self.line_stride, self.depth_stride = packing.line_stride, packing.depth_stride
        self.panel_stride, self.step_stride = packing.panel_stride, packing.step_stride

    def address(self, line: Value, k: Value) -> Value:
        offset = (self.first_line + line) * self.line_stride
        return self.source + (offset + (self.first_k + k) * self.depth_stride)

    def read(
        self, source: Strided | Panels, along_depth: bool, place: LineAndK, lanes: int, count: Count
    ) -> Value:
        """A vector that starts at (line, k)."""
        line, k = place
        if isinstance(source, Panels):
            line, k = self.first_line + line, self.first_k + k
            return source.read(self.source, self.shape, line, k, lanes)
        stride = self.depth_stride if along_depth else self.line_stride
        return source.load(self.fn, self.address(line, k), stride, lanes, count)

    def place(self, panels: Panels, line: Value, k: Value) -> Value:
        """Where in the destination that element goes."""
        if panels.width == 1:
            within = k * panels.element.size
        else:
            step = k // panels.step_depth * self.step_stride
            within = step + line % panels.width * panels.step_bytes
        return self.destination + (line // panels.width * self.panel_stride + within)


def clipped(codes: Value) -> Value:
    return codes.at_most(float(LARGEST_CODE)).at_least(float(-LARGEST_CODE))


def quantize(x: Value, inverse_scale: Value, clips: bool = False) -> Value:
    """x / scale as the nearest int8. The sum leaves it in a float's last bits."""
    codes = x.cast(f32) * inverse_scale
    if clips:
        codes = clipped(codes)
    # No multiply-add: targets that lack it would round near-ties differently.
    return (codes + 1.5 * 2**23).bitcast(i32).cast(i8)
