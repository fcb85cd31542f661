"""Imports what only an extra installs."""

from importlib import import_module
from typing import Any


def imported(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs {error.name}: pip install 'matmill[{extra}]'") from None
