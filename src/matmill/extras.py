"""Imports what only an extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


@contextmanager
def from_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"this needs {error.name}: pip install 'matmill[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None


def imported(module: str, extra: str) -> Any:
    with from_extra(extra):
        return import_module(module)
