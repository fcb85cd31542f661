"""PyTorch's own samples of its operators and modules, exported and against eager.

    python tests/torch_exports.py [PATTERN] [--least 2] [--seed 0] [--part 0/2]

Every axis that can vary does. A program is also run on parts of its inputs: it may refuse those,
but must not give anything else than eager. It prints each fault, and exits with 1 if there is one.
"""

import argparse
import contextlib
import io
import logging
import random
import re
import sys
import warnings

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch_samples import attempt, call, difference, sources, tensors_in

import matmill as mm
from matmill.torch.arrays import as_tensor

#: Why a sample may fail to be a program.
REFUSALS = re.compile("no kernels|stores into|cannot be a program: [a-z_.]+[0-9A-Za-z_.]*(:| is)")


class Sample(torch.nn.Module):
    def __init__(self, function, arguments):
        super().__init__()
        self.function, self.rest = function, arguments[:3]
        self.layers = torch.nn.ModuleList(arguments[3:])

    def forward(self, *tensors):
        remaining = iter(tensors)
        given = tree_map_only(torch.Tensor, lambda _: next(remaining).clone(), self.rest)
        return tensors_in(self.function(*given, *self.layers))


def shortened(program, tensors, lots):
    sizes = {}
    for port, x in zip(program.inputs, tensors, strict=True):
        for name, length in zip(port.shape, x.shape, strict=True):
            if isinstance(name, str):
                sizes.setdefault(name, lots.choice([length, length, lots.randint(0, length), 1]))
    cuts = (tuple(slice(sizes.get(name)) for name in port.shape) for port in program.inputs)
    return [x[cut] for x, cut in zip(tensors, cuts, strict=True)]


def check(name, make):
    """What is wrong, or None; and whether it was exported."""
    case = attempt(make)
    if isinstance(case, Exception) or isinstance(attempt(call, *case), Exception):
        return None, False
    model, tensors = Sample(*case), [x.detach() for x in tensors_in(case[1][:3])]
    hints = ([dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in tensors],)
    hints = hints if tensors else None
    with contextlib.redirect_stderr(io.StringIO()):
        program = attempt(lambda: mm.torch.export(model, tuple(tensors), dynamic_shapes=hints))
    if isinstance(program, Exception):
        is_ours = str(program).startswith("export:") and not REFUSALS.search(str(program))
        return repr(program)[:300] if is_ours or _is_raised_here(program) else None, False
    lots = random.Random(name)
    for number in range(4):
        given = shortened(program, tensors, lots) if number else tensors
        if "CrossEntropyLoss" in name and not given[0].numel():
            continue  # PyTorch notes no branch for a mean over no classes.
        eager, results = attempt(call, model, given), attempt(program, *given)
        if isinstance(eager, Exception) or (number and type(results) is ValueError):
            continue
        if isinstance(results, Exception):
            return repr(results)[:300], True
        exact = attempt(call, lambda *x: x[-1](*x[:-1]), [*given, model], torch.float64)
        results = [as_tensor(np.asarray(x)) for x in results]
        if fault := difference(results, eager, exact, name.endswith("infinite")):
            return f"{fault}, at {[tuple(x.shape) for x in given]}", True
    return None, True


def _is_raised_here(error):
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    is_ours = trace.tb_frame.f_globals["__name__"].startswith("matmill")
    return is_ours and not str(error).startswith("export:")


def faults_in(cases, least, seed=0):
    """Of some random cases, with how many were exported."""
    cases = [case for case in cases if case[0].endswith(", plain")]
    with warnings.catch_warnings(action="ignore"):
        chosen = random.Random(seed).sample(cases, min(least, len(cases)))
        outcomes = [(name, *check(name, make)) for name, make in chosen]
    faults = [f"{name}: {fault}" for name, fault, _ in outcomes if fault]
    return faults, sum(is_exported for *_, is_exported in outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="of the names to run")
    parser.add_argument("--least", type=int, default=2, help="cases of each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", default="0/1", help="which of how many processes this is")
    options = parser.parse_args()
    first, step = map(int, options.part.split("/"))
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    has_failed = False
    for name, cases in list(sources().items())[first::step]:
        if re.search(options.pattern, name):
            faults, exported = faults_in(cases(), options.least, options.seed)
            print(f"{name}: {exported} exported", *faults, sep="\n  ", flush=True)
            has_failed |= bool(faults)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
