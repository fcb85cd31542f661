"""The GPU kernels as WGSL source, for WebGPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from matmill.gpu.generator import GpuKernel

_ITEM_TYPES = {1: "u32", 2: "u32", 4: "u32", 8: "vec2<u32>", 16: "vec4<u32>"}


def _operator(template: str) -> Callable[["_Name", object], "_Name"]:
    return lambda self, other: self.device.let(template.format(self, other))


class _Name:
    """A `let` of the shader."""

    def __init__(self, device: "_Device", text: str) -> None:
        self.device, self._text = device, text

    def __str__(self) -> str:
        return self._text

    __add__, __mul__ = _operator("{} + {}"), _operator("{} * {}")
    __floordiv__, __mod__ = _operator("{} / {}"), _operator("{} % {}")
    __lt__, __and__, at_most = _operator("{} < {}"), _operator("{} && {}"), _operator("min({}, {})")


class _Device:
    """Buffers hold 32-bit words, so smaller items are masked in and out, atomically."""

    def __init__(self, kernel: GpuKernel) -> None:
        self.lines: list[str] = []
        self._bits = 8 * kernel.size
        self.thread = self.let("i32(thread.x)"), self.let("i32(thread.y)")
        self.block = self.let("i32(block.x + grid.x * (block.y + grid.y * block.z))")
        names = (f"parameters[{i}]" for i in range(kernel.parameters))
        self.parameters: Sequence[_Name] = list(map(self.let, names))

    def let(self, expression: str) -> _Name:
        name = _Name(self, f"v{len(self.lines)}")
        self.lines.append(f"let {name} = {expression};")
        return name

    def load(self, index: _Name, width: int) -> Sequence[_Name]:
        if self._bits >= 32:
            return [self.let(f"source[{index + lane}]") for lane in range(width)]
        places = [self._place(index + lane) for lane in range(width)]
        return [self.let(f"extractBits(source[{at}], {bit}, {self._bits}u)") for at, bit in places]

    def store(self, index: _Name, items: Sequence[_Name]) -> None:
        for lane, item in enumerate(items):
            if self._bits >= 32:
                self.lines.append(f"destination[{index + lane}] = {item};")
            else:
                word, bit = self._place(index + lane)
                mask = (1 << self._bits) - 1
                self.lines.append(f"atomicAnd(&destination[{word}], ~({mask}u << {bit}));")
                self.lines.append(f"atomicOr(&destination[{word}], {item} << {bit});")

    def load_shared(self, index: _Name) -> _Name:
        return self.let(f"tile[{index}]")

    def store_shared(self, index: _Name, item: _Name) -> None:
        self.lines.append(f"tile[{index}] = {item};")

    def barrier(self) -> None:
        self.lines.append("workgroupBarrier();")

    @contextmanager
    def when(self, condition: _Name) -> Iterator[None]:
        self.lines.append(f"if {condition} {{")
        yield
        self.lines.append("}")

    def _place(self, index: _Name) -> tuple[_Name, str]:
        """The word that holds a small item, and its first bit there."""
        per_word = 32 // self._bits
        return index // per_word, f"u32({index % per_word * self._bits})"


def wgsl(kernel: GpuKernel) -> str:
    device, item = _Device(kernel), _ITEM_TYPES[kernel.size]
    kernel.generate(device)
    body = "\n    ".join(device.lines)
    return f"""
@group(0) @binding(0) var<storage, read> source: array<{item}>;
@group(0) @binding(1) var<storage, read_write> destination:
    array<{"atomic<u32>" if kernel.size < 4 else item}>;
@group(0) @binding(2) var<storage, read> parameters: array<i32>;
var<workgroup> tile: array<{item}, {kernel.tile.shared_items if kernel.tile else 1}>;

@compute @workgroup_size{kernel.threads}
fn main(
    @builtin(local_invocation_id) thread: vec3<u32>,
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {{
    {body}
}}
"""
