"""PyTorch's own samples of its operators and modules, through the backend and against eager.

    python tests/torch_samples.py [PATTERN] [--share 0.1] [--part 0/2]

It prints each case that differs, and exits with 1 if there is one.
"""

import argparse
import copy
import functools
import itertools
import logging
import random
import re
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import (
    foreach_binary_op_db,
    foreach_unary_op_db,
    op_db,
)
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from matmill.frontends.torch.explain import Watcher, watcher

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DTYPES = (*FLOATS, torch.float64, torch.int64, torch.uint8, torch.bool)
#: Their results are random, uninitialized or unordered, or take Python functions or raw memory.
UNCOMPARABLE = re.compile(
    r"^argsort|empty|^jiterator|^resize|as_strided|_lowrank|^sparse|FractionalMax"
)
#: LAPACK ends the process for values that are not finite.
LAPACK = re.compile(r"linalg\.(?!.*norm|vecdot|cross)|^(svd|qr|lu|cholesky|pinverse|geqrf)|nuc")
#: Their Python code subtracts a mean, whose last bit is all that is left far from zero.
CANCELLING = ("masked.var", "masked.std")
#: Their result is not defined for a sequence that a NaN or an infinity has put out of order.
NEED_ORDER = ("searchsorted", "bucketize")
#: Their indices may be any of those that tie.
ONLY_VALUES = ("topk", "sort", "kthvalue", "median", "nanmedian", "mode")
#: Rounding errors, in units of a type's precision, beyond what eager's own allow.
SLACK = {torch.float64: 4096, torch.float32: 64, torch.bfloat16: 2, torch.float16: 2}


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def on_floats(change, tree):
    return tree_map_only(torch.Tensor, lambda x: change(x) if x.is_floating_point() else x, tree)


def strided(x):
    """The same values with gaps, an offset, and the axes in reverse order."""
    if x.layout != torch.strided or not x.ndim:
        return x
    room = x.new_zeros([2 * length + 1 for length in reversed(x.shape)])
    return room[(slice(1, None, 2),) * x.ndim].permute(*reversed(range(x.ndim))).copy_(x)


def large(x):
    """Squares overflow float16, and exponentials any type."""
    return x * (100 if x.dtype == torch.float16 else 1e9)


def with_values(values, x):
    x = x.clone(memory_format=torch.contiguous_format)
    for place, value in zip(range(1, x.numel(), 5), values, strict=False):
        x.view(-1)[place] = value
    return x


def first_changed(change):
    return lambda given: (on_floats(change, given[0]), *given[1:])


VARIANTS = {
    "plain": lambda given: given,
    "strided": lambda given: tree_map_only(torch.Tensor, strided, given),
    "large": first_changed(large),
    "far from zero": first_changed(lambda x: x + large(x.new_ones(()))),
    "NaN": first_changed(functools.partial(with_values, (0.0, torch.nan))),
    "infinite": first_changed(functools.partial(with_values, (-torch.inf, torch.inf))),
}


def operator_cases(info):
    is_robust = not LAPACK.search(info.name) and info.name not in NEED_ORDER
    variants = [x for x in VARIANTS if x != "far from zero" or info.name not in CANCELLING]
    functions = {"": info.op or info.method_variant, "in place, ": info.inplace_variant}
    for dtype in (x for x in DTYPES if x in info.supported_dtypes("cpu")):
        torch.manual_seed(0)
        for number, sample in enumerate(info.sample_inputs("cpu", dtype)):
            given = sample.input, sample.args, sample.kwargs
            for variant in variants if dtype in FLOATS and is_robust else ["plain", "strided"]:
                for how, function in functions.items():
                    if function and not (how and (sample.broadcasts_input or variant != "plain")):
                        name = f"{info.full_name} #{number}, {how}{dtype}, {variant}"
                        yield name, functools.partial(operator_case, info, function, variant, given)


def operator_case(info, operator, variant, given):
    def function(x, arguments, options):
        result = operator(x, *arguments, **options)
        is_pair = info.name in ONLY_VALUES and isinstance(result, tuple)
        return result[0] if is_pair else result, x

    return function, VARIANTS[variant](given)


def module_cases(info):
    for dtype in FLOATS:
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, "cpu", dtype, requires_grad=False, training=False)
        for (number, sample), variant in itertools.product(enumerate(samples), VARIANTS):
            if sample.forward_input and sample.forward_input.args:
                name = f"{info.name} #{number}, {dtype}, {variant}"
                yield name, functools.partial(module_case, info, sample, dtype, variant)


def module_case(info, sample, dtype, variant):
    made, (x, *arguments) = sample.constructor_input, sample.forward_input.args
    module = info.module_cls(*made.args, **made.kwargs).to(dtype).eval()

    def function(x, arguments, options, module):
        return module(x, *arguments, **options)

    return function, (*VARIANTS[variant]((x, arguments, sample.forward_input.kwargs)), module)


def sources():
    """By name, what lists the cases of each operator and module."""
    operators = *op_db, *foreach_unary_op_db, *foreach_binary_op_db
    found = {x.full_name: functools.partial(operator_cases, x) for x in operators}
    found |= {x.name: functools.partial(module_cases, x) for x in module_db}
    return {name: cases for name, cases in found.items() if not UNCOMPARABLE.search(name)}


def call(function, arguments, dtype=None):
    """On a copy of the arguments, which has their strides unless it is of another type."""
    arguments = copy.deepcopy(arguments)
    if dtype:
        arguments = [
            x.to(dtype) if isinstance(x, torch.nn.Module) else on_floats(lambda y: y.to(dtype), x)
            for x in arguments
        ]
    torch.manual_seed(0)
    with torch.no_grad():
        return function(*arguments)


def compiled(function, backend, dynamic):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, dynamic=dynamic)


def difference(results, eager, exact, has_infinities):
    """In words, or None. `exact` is eager's in float64, if it has that.

    What an infinity becomes where it meets a zero or another depends on the order of the work.
    """
    results, eager = tensors_in(results), tensors_in(eager)
    exact = tensors_in(exact) if len(tensors_in(exact)) == len(eager) else eager
    if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in eager]:
        return "other shapes or types"
    for ours, theirs, wide in zip(results, eager, exact, strict=True):
        if ours.layout != torch.strided or ours.is_complex() or ours.is_quantized:
            continue
        wide = wide if wide.shape == theirs.shape else theirs
        is_right = (ours == theirs) | (ours == wide.to(ours.dtype))
        if ours.dtype in SLACK and ours.numel():
            rounded = wide.to(ours.dtype)
            is_right |= ours.isnan() & (theirs.isnan() | rounded.isnan())
            a, b, c = ours.double(), theirs.double(), wide.double()
            finite = functools.partial(torch.nan_to_num, nan=0.0, posinf=0.0, neginf=0.0)
            info = torch.finfo(ours.dtype)
            size = finite(c).abs() + finite(c).abs().median() + 1
            allowed = SLACK[ours.dtype] * info.eps * size + 2 * finite(b - c).abs().max()
            is_right |= ((a - b).abs() <= allowed) | ((a - c).abs() <= allowed)
            if has_infinities:
                is_right |= theirs.isnan() | (theirs.isinf() & ours.isnan())
        if not is_right.all():
            return f"{ours[~is_right][:3].tolist()} in place of {theirs[~is_right][:3].tolist()}"
    return None


def attempt(function, *given):
    try:
        return function(*given)
    except Exception as error:
        return error


def check(name, make, dynamic):
    """What is wrong, or None; and how many programs ran, or None if eager refuses the case."""
    case = attempt(make)
    eager = case if isinstance(case, Exception) else attempt(call, *case)
    if isinstance(eager, Exception):
        return None, None
    function, arguments = case
    exact = attempt(call, function, arguments, torch.float64)

    def fault_of(backend):
        results = attempt(call, compiled(function, backend, dynamic), arguments)
        if isinstance(results, Exception):
            return f"{type(results).__name__}: {str(results)[:200]!r}"
        return difference(results, eager, exact, name.endswith("infinite"))

    token = watcher.set(seen := Watcher())
    try:
        fault = fault_of("matmill")
    finally:
        watcher.reset(token)
    is_dynamos = fault and fault_of("eager")
    return None if is_dynamos else fault, seen.programs


def faults_in(cases, share=1.0, least=1, seed=0):
    """Of a random share of the cases, with how many those were and the programs that they ran."""
    lots, cases = random.Random(seed), list(cases)
    faults, programs = [], 0
    count = min(max(round(len(cases) * share), least), len(cases))
    with warnings.catch_warnings(action="ignore"):
        for name, make in lots.sample(cases, count):
            dynamic = random.Random(name).random() < 0.1
            fault, ran = check(name, make, dynamic)
            faults += [f"{name}{', dynamic' * dynamic}: {fault}"] if fault else []
            programs += ran or 0
    return faults, count, programs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="of the names to run")
    parser.add_argument("--share", type=float, default=1.0, help="of each one's cases")
    parser.add_argument("--least", type=int, default=1, help="cases of each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", default="0/1", help="which of how many processes this is")
    options = parser.parse_args()
    first, step = map(int, options.part.split("/"))
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    has_failed = False
    for name, cases in list(sources().items())[first::step]:
        if re.search(options.pattern, name):
            faults, count, programs = faults_in(cases(), options.share, options.least, options.seed)
            print(f"{name}: {count} cases, {programs} programs", *faults, sep="\n  ", flush=True)
            has_failed |= bool(faults)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
