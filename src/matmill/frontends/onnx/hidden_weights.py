"""ONNX Runtime's own options can hold weights, which nobody can read back.

A session would run on the file's weights in silence. So it refuses options that may hold any.
"""

import gc
import sys
from typing import Any

_ADDERS = ("add_initializer", "add_external_initializers", "add_active_adapter")
_WAYS_OUT = "Use the class of that name in matmill.onnx, or call matmill.onnx.patch() first"


def forbid(runtime: Any) -> None:
    """Make the methods raise that put weights into options."""
    for kind in (runtime.SessionOptions, runtime.RunOptions):
        for name in dir(kind):
            if name.startswith(_ADDERS):
                setattr(kind, name, _refuse)


def check_session_options(options: Any) -> None:
    """Their weights are `OrtValue`s, which the caller must keep alive."""
    if _can_hold_weights(options):
        value = sys.modules["onnxruntime"].OrtValue
        if any(type(x) is value for x in gc.get_referrers(value)):
            raise NotImplementedError(
                f"matmill cannot see whether these SessionOptions hold initializers. {_WAYS_OUT}"
            )


def check_run_options(options: Any) -> None:
    """For a model with overridable initializers, which is where an adapter goes."""
    if _can_hold_weights(options):
        raise NotImplementedError(
            f"matmill cannot see whether these RunOptions hold an adapter. {_WAYS_OUT}"
        )


def _can_hold_weights(options: Any) -> bool:
    return any(getattr(type(options), name, _refuse) is not _refuse for name in _ADDERS)


def _refuse(*arguments: Any) -> None:
    raise NotImplementedError("matmill takes no initializers or adapters from options: feed them")
