"""The options of `matmill pack`: which tensors to pack, and how."""

import argparse
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, cast

from matmill.formats.catalog import FORMATS
from matmill.typing import Format, Narrowing


class FormatRule(NamedTuple):
    #: None for all the tensors that no pattern matches.
    pattern: str | None
    format: Format


def format_rule(text: str) -> FormatRule:
    """From "FORMAT" or "PATTERN=FORMAT"."""
    pattern, equals, format = text.rpartition("=")
    if format.lower() not in FORMATS:
        listed = ", ".join(FORMATS)
        raise argparse.ArgumentTypeError(f"invalid choice: {format!r} (choose from {listed})")
    return FormatRule(pattern if equals else None, cast(Format, format.lower()))


def matches(names: Sequence[str], pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


class Choice(NamedTuple):
    """A matrix that is made of several stored tensors goes by its own name and by its codes'."""

    formats: Sequence[FormatRule]
    activations: Narrowing | None
    include: Sequence[str]
    exclude: Sequence[str]
    #: Whether plain matrices are stored (n, k), as PyTorch's Linear has them, or else (k, n).
    transposed: bool

    def why_not(self, names: Sequence[str]) -> str | None:
        if any(matches(names, pattern) for pattern in self.exclude):
            return "excluded by --exclude"
        if not any(matches(names, pattern) for pattern in self.include or ["*"]):
            return "not matched by --include"
        return None

    def format_by_pattern(self, names: Sequence[str]) -> Format | None:
        found = [x.format for x in self.formats if x.pattern and matches(names, x.pattern)]
        return found[-1] if found else None

    @property
    def default_format(self) -> Format | None:
        return next((x.format for x in reversed(self.formats) if x.pattern is None), None)
