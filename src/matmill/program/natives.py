"""The generated builtins that look at a call's arguments. Each is compiled when first used."""

from collections.abc import Callable
from typing import Any

from matmill.cpu.runtime.cpython import Objects
from matmill.cpu.runtime.fingerprint import Fingerprint, Overlaps, describer
from matmill.cpu.runtime.patches import patcher
from matmill.jit.compiler import BASELINE
from matmill.weights.packed import Packed


def _on_first_call(name: str, make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """The builtin then takes the function's place, so later calls pass through no Python."""

    def first_call(*arguments: Any) -> Any:
        builtin = globals()[name] = make()
        return builtin(*arguments)

    return first_call


_FOR_HERE = BASELINE, Objects()
fingerprint = _on_first_call("fingerprint", lambda: describer(Fingerprint(*_FOR_HERE), Packed))
ranges = _on_first_call("ranges", lambda: describer(Fingerprint(*_FOR_HERE, by_range=True), Packed))
overlaps = _on_first_call("overlaps", lambda: describer(Overlaps(*_FOR_HERE), Packed))
patched = _on_first_call("patched", patcher)
