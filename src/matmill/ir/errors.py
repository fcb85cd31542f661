"""The errors that a program raises when it finds a bad index."""

from dataclasses import dataclass
from typing import NoReturn


class OutOfRange(IndexError, RuntimeError):
    """PyTorch raises the one or the other, by the operator."""


#: By the names that a program's file has for them.
ERRORS: dict[str, type[Exception]] = {
    x.__name__: x for x in (IndexError, OutOfRange, RuntimeError, ValueError, ZeroDivisionError)
}


@dataclass(frozen=True)
class BadIndex:
    """What the executor calls, with the index and its limit as the bytes of two words."""

    #: It may hold "{index}", "{length}" and "{last}".
    message: str
    error: type[Exception]

    def __call__(self, failure: bytes) -> NoReturn:
        (index, length), text = memoryview(failure).cast("q"), self.message
        # `str.format` would follow any attributes and widths that a file has put there.
        for field, value in {"{index}": index, "{length}": length, "{last}": length - 1}.items():
            text = text.replace(field, str(value))
        raise self.error(text)
