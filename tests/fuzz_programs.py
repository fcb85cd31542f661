"""Loads and runs programs with damaged graphs, under a cap on memory and time. For Linux.

    python tests/fuzz_programs.py [--cases 100000] [--seed 0] [--first 0]

Each has a right checksum. It must raise ValueError on loading, or else run or raise in a call,
with every array beside a page that may not be touched.
"""

import argparse
import copy
import faulthandler
import hashlib
import json
import math
import random
import signal
import tempfile
from pathlib import Path

import fuzz_files
import numpy as np
from memory import between_protected_pages

import matmill as mm
from matmill.formats.elements import DTYPES
from matmill.ir.errors import ERRORS
from matmill.ir.stored.signatures import OPERANDS
from matmill.program import plans, spares
from matmill.weights.files import native

FROZEN = Path(__file__).parent / "data" / "programs"
#: For a load, and for a call with its compiling. A valid graph may ask for any amount of work.
LOAD_SECONDS, CALL_SECONDS = 10, 3
_EDGES = [0, 1, -1, 2, 3, -2, 7, 64, 65, 1000, 1 << 20, 1 << 31, 1 << 40, 1 << 47, 1 << 63]
_OTHERS = [None, True, 0.5, "", "input", "check", "literal", "sum", [], {}, {"ellipsis": None}]
_TYPES, _OPERATORS = [x.name for x in DTYPES.values()], [x.__name__ for x in OPERANDS]


class TooLong(BaseException):
    pass


def places_in(tree):
    """Each (container, key)."""
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places_in(tree[key])


def damage(lots, tree):
    """Mostly with something of the same kind, so that it gets past the first checks."""
    places = list(places_in(tree))
    numbers = [(x, key) for x, key in places if type(x[key]) is int]
    container, key = lots.choice(numbers if lots.random() < 0.5 else places)
    old, chance = container[key], lots.random()
    if chance < 0.05:
        del container[key]
    elif chance < 0.1:
        container[key] = copy.deepcopy(lots.choice(_OTHERS + _EDGES))
    elif chance < 0.15 and isinstance(container, list):
        container.insert(lots.randrange(len(container)), copy.deepcopy(old))
    elif type(old) is bool:
        container[key] = not old
    elif type(old) is int and key == "value":
        container[key] = lots.choice([old - 1, old - 2, old + 1, lots.randint(0, max(old, 0))])
    elif type(old) is int:
        container[key] = lots.choice([old + 1, old - 1, -old, 2 * old, lots.choice(_EDGES)])
    elif old in _TYPES or old in _OPERATORS:
        container[key] = lots.choice(_TYPES if old in _TYPES else _OPERATORS)
    else:
        alike = [x[own] for x, own in places if own == key and type(x[own]) is type(old)]
        container[key] = copy.deepcopy(lots.choice(alike))


def write_damaged(lots, source, path):
    loaded = mm.load(source)
    tensors, version = dict(loaded), loaded.metadata["matmill.program"]
    names = ["program", *(f"graph.{i}" for i in range(sum("graph." in x for x in tensors)))]
    trees = outline, graph, *others = [json.loads(tensors[x].tobytes()) for x in names]
    if version == "2":
        damage(lots, lots.choice([outline, lots.choice([graph, *others])]))
    elif lots.random() < 0.8:  # A graph that ends soon after the damage is less often refused.
        damage_and_cut(lots, outline, graph)
    else:
        damage(lots, lots.choice([outline, graph]))
    if len(outline.get("outputs") or ()) == 1:
        names = names[:2]
        tensors = {x: y for x, y in tensors.items() if x in names or not x.startswith("graph.")}
    for name, tree in zip(names, trees, strict=False):
        tensors[name] = np.frombuffer(json.dumps(tree).encode(), np.uint8)
    checksum = hashlib.sha256(b"\0".join(tensors[x].tobytes() for x in names)).hexdigest()
    path.unlink(missing_ok=True)
    with path.open("wb") as file:
        metadata = {"matmill.program": version, "matmill.program.sha256": checksum}
        native.write(file, tensors.keys(), tensors.items(), metadata)


def damage_and_cut(lots, outline, graph):
    """One operation, whose result or that of a close follower becomes the only output."""
    operations = graph["operations"]
    ends = [i for i, x in enumerate(operations) if x[3] and not x[3][-1][2]]
    end = lots.choice(ends)
    del operations[end + 1 :]
    count = len(outline["inputs"]) + outline["weights"]
    count += sum(len(x[3]) + values_in_regions(x[2]) for x in operations)
    dtype, rank, _ = operations[-1][3][-1]
    outline.update(outputs=[["y", dtype, ["any"] * rank]], nesting=0, graphs=outline["graphs"][:1])
    graph["results"] = [{"value": count - 1}]
    victim = operations[max(end - lots.choice([0, 0, 0, 1, 2, 3]), 0)]
    parts = victim[1:3]
    if any(type(x[key]) is int for x, key in places_in(parts)):
        for _ in range(lots.choice([1, 1, 2, 3])):
            damage(lots, [*parts, 0])


def values_in_regions(operands):
    regions = [x["region"] for x in operands if isinstance(x, dict) and "region" in x]
    inner = (len(y[3]) + values_in_regions(y[2]) for _, body, _ in regions for y in body)
    return sum(len(parameters) for parameters, _, _ in regions) + sum(inner)


def protected(shape, dtype, at_end):
    return (
        between_protected_pages(math.prod(shape) * dtype.itemsize, at_end)
        .view(dtype)
        .reshape(shape)
    )


def protect_allocations(lots):
    """An arena is rounded up to a cache line, so that an overrun of a few bytes may go unseen."""
    link = plans.Linked.__init__

    def linked(self, *given):
        link(self, *given)
        self.allocations = [
            (lambda shape, dtype: protected(shape, dtype, lots.random() < 0.7), *rest)
            for _, *rest in self.allocations
        ]

    plans.Linked.__init__ = linked
    spares.Spare.take = lambda _, size: protected((size,), np.dtype("u1"), lots.random() < 0.7)


def attempt(lots, path, inputs):
    """How far it gets."""
    signal.setitimer(signal.ITIMER_PROF, LOAD_SECONDS)
    try:
        program = mm.Program.load(path)
    except ValueError:
        return "refused"
    arrays = [protected(x.shape, x.dtype, lots.random() < 0.7) for x in inputs]
    for array, x in zip(arrays, inputs, strict=True):
        array[...] = x
    signal.setitimer(signal.ITIMER_PROF, CALL_SECONDS)
    try:
        program(*arrays)
    except (*ERRORS.values(), TypeError, OverflowError, MemoryError, OSError, TooLong):
        return "raised"
    return "ran"


def too_long(*_):
    raise TooLong


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("--cases", 100_000), ("--seed", 0), ("--first", 0)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--verbose", action="store_true", help="print each case's number first")
    given, lots, counts = (
        parser.parse_args(),
        random.Random(),
        dict.fromkeys(("refused", "raised", "ran"), 0),
    )
    faulthandler.enable()
    mm.set_num_threads(1)
    signal.signal(signal.SIGPROF, too_long)
    protect_allocations(lots)
    inputs = {}
    for source in sorted(FROZEN.glob("*.program")):
        with np.load(source.with_suffix(".npz")) as arrays:
            inputs[source] = [arrays[x.name] for x in mm.Program.load(source).inputs]
        mm.Program.load(source)(*inputs[source])
    fuzz_files.cap_memory(1 << 30)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(given.first, given.first + given.cases):
            signal.setitimer(signal.ITIMER_PROF, 0)
            lots.seed(f"{given.seed} {number}")
            if given.verbose:
                print(number, flush=True)
            source, path = lots.choice(list(inputs)), Path(folder, "damaged")
            write_damaged(lots, source, path)
            try:
                counts[attempt(lots, path, inputs[source])] += 1
            except BaseException as error:
                error.add_note(f"Case {number} of seed {given.seed}")
                raise
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))


if __name__ == "__main__":
    main()
