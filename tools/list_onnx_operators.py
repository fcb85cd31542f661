"""Writes the table of operators in docs/onnx.md."""

import re
from pathlib import Path

from matmill.frontends.onnx.lowerings import LOWERINGS
from matmill.frontends.onnx.reference import RARE

PAGE = Path(__file__).parent.parent / "docs" / "onnx.md"
OWN = "com.microsoft."


def table() -> str:
    standard = [x for x in LOWERINGS if x.isidentifier()]
    rows = {
        "native": [*standard, "Constant"],
        "native, of `com.microsoft`": [x.removeprefix(OWN) for x in LOWERINGS if x.startswith(OWN)],
        "in `onnx.reference`": RARE,
    }
    lines = (
        f"| {how} | {', '.join(sorted(names, key=str.lower))} |" for how, names in rows.items()
    )
    return "\n".join(["| how it runs | operators |", "| --- | --- |", *lines])


if __name__ == "__main__":
    section = re.compile(r"(?<=<!-- operators -->\n).*?(?=\n<!-- end -->)", re.DOTALL)
    PAGE.write_text(section.sub(table(), PAGE.read_text("utf-8")), "utf-8")
