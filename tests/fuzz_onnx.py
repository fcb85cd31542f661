"""Damages ONNX models, and opens and runs them under a cap on memory and time.

Each must be refused with a clear error, or run. Nothing may crash.
"""

import argparse
import faulthandler
import os
import random
import signal
import tempfile
import warnings
from collections import Counter
from contextlib import suppress

import fuzz_files
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import matmill as mm

OPEN_SECONDS, RUN_SECONDS = 2, 10
NUMBERS = [0, 1, -1, 2, 3, -2, 7, 64, 1000, 2**20, 2**31, 2**40, 2**63 - 1, -(2**63)]
ERRORS = (ValueError, TypeError, NotImplementedError, IndexError, MemoryError)


class TooLong(BaseException):
    pass


def too_long(*_):
    raise TooLong


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def fields_of(message):
    """Each field that is set, with the message that has it."""
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if hasattr(value, "append") else [value]:
                yield from fields_of(inner)
        yield message, field


def damage(lots, model, words):
    message, field = lots.choice(list(fields_of(model)))
    value = getattr(message, field.name)

    def other(x):
        if isinstance(x, bytes):
            return lots.choice([x[1:], lots.randbytes(len(x)), b"\xff" * len(x)])
        if isinstance(x, str):
            return lots.choice(words)
        return lots.choice(NUMBERS + [float("nan"), float("inf"), 1e-30] * isinstance(x, float))

    if lots.random() < 0.1 or (field.message_type and not hasattr(value, "append")):
        message.ClearField(field.name)
    elif not hasattr(value, "append"):
        setattr(message, field.name, other(value))
    elif field.message_type or lots.random() < 0.3:
        value.append(lots.choice(value)) if lots.random() < 0.5 else value.pop()
    else:
        value[lots.randrange(len(value))] = other(value[0])


def damaged(lots, case, words):
    """Its bytes, and a feed. Shapes are left open, and some inputs are made constant."""
    model, feed = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
    for port, x in zip(model.graph.input, map(as_array, case.data_sets[0][0]), strict=True):
        port.type.tensor_type.ClearField("shape")
        if x.dtype == np.int64 and x.size and lots.random() < 0.3:
            x = x.copy()
            x.flat[lots.randrange(x.size)] = lots.choice(NUMBERS)
        elif x.ndim and lots.random() < 0.15:
            x = lots.choice([x[1:], x[..., :1], x[None], x[..., :0], x.T])
        if lots.random() < 0.3:
            model.graph.initializer.append(onnx.numpy_helper.from_array(x, port.name))
        else:
            feed[port.name] = x
    for _ in range(lots.randrange(3)):
        with suppress(ValueError, TypeError):  # The field cannot hold that.
            damage(lots, model, words + [x for node in model.graph.node for x in node.output])
    content = bytearray(model.SerializeToString())
    if content and lots.random() < 0.1:
        content[lots.randrange(len(content))] = lots.randrange(256)
    return bytes(content), feed


def attempt(content, feed):
    signal.setitimer(signal.ITIMER_PROF, OPEN_SECONDS)
    try:
        session = mm.onnx.InferenceSession(content)
    except (ValueError, NotImplementedError):
        return "refused"
    signal.setitimer(signal.ITIMER_PROF, RUN_SECONDS)
    try:
        session.run(None, feed)
    except ERRORS:
        return "raised"
    except TooLong:  # A valid model may ask for any time.
        return "stopped"
    return "ran"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("--cases", 100_000), ("--seed", 0), ("--first", 0)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--verbose", action="store_true", help="print each case's number first")
    given, lots, counts = parser.parse_args(), random.Random(), Counter()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    mm.set_num_threads(1)
    signal.signal(signal.SIGPROF, too_long)
    cases = collect_testcases(None)
    cases = [
        x
        for x in cases
        if all(y.type.tensor_type.elem_type not in (0, 8) for y in x.model.graph.input)
    ]
    words = sorted(
        {"", "x", "com.microsoft", *(y.op_type for x in cases for y in x.model.graph.node)}
    )
    fuzz_files.cap_memory(2 << 30)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MATMILL_CACHE_DIR"] = folder
        for number in range(given.first, given.first + given.cases):
            signal.setitimer(signal.ITIMER_PROF, 0)
            lots.seed(f"{given.seed} {number}")
            case = lots.choice(cases)
            if given.verbose:
                print(number, case.name, flush=True)
            try:
                counts[attempt(*damaged(lots, case, words))] += 1
            except BaseException as error:
                error.add_note(f"Case {number} of seed {given.seed}, from {case.name}")
                raise
        signal.setitimer(signal.ITIMER_PROF, 0)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))


if __name__ == "__main__":
    main()
