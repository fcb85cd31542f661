"""The decorator."""

import copy
import functools
import itertools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from matmill.arguments import as_array, as_output
from matmill.cpu.schedule.problem import Problem
from matmill.formats.elements import Array
from matmill.frontends.numpy.trees import flatten, unflatten
from matmill.graph.products import check_kind
from matmill.ops.fusion.recorder import Recorder, TooLong
from matmill.ops.fusion.region import Outs
from matmill.ops.fusion.script import Script, Stale, kind_of
from matmill.ops.fusion.traced import BranchError, Traced, Untraceable, is_traced, is_value, node_of
from matmill.ops.launch import Memo
from matmill.weights.packed import Packed

T = TypeVar("T")

#: Traces for one kind of arguments, which differ in the sizes or numbers that they were tied to.
_MOST_VARIANTS = 32
_USUAL = frozenset({np.ndarray, Packed, float, int})


class _Trace(NamedTuple):
    script: Script
    #: Of the result.
    structure: Hashable


class _Arguments(NamedTuple):
    """A call's leaves: those that a trace stands for, and the rest, to which it is tied."""

    values: Sequence[Any]
    fixed: dict[int, Any]
    structure: Hashable

    def filled(self, values: Sequence[Any]) -> Any:
        leaves = list(values)
        for place, value in self.fixed.items():
            leaves.insert(place, value)
        return unflatten(leaves, self.structure)


class Fused:
    """A function whose element-wise work is done on each block of its products. See `fuse`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        #: By the arguments' kinds: a list of traces, or why there can be none.
        self._traces = Memo()

    def __call__(self, *arguments: Any, out: Any = None, **options: Any) -> Any:
        if out is None and not options:
            # The usual call, for which every tenth of a microsecond counts.
            traces = self._traces.get((*map(kind_of, arguments),))
            if type(traces) is list:
                script, structure = traces[0]
                try:
                    results = script.run(arguments)
                    if structure is None and type(results[0]) is np.ndarray and results[0].ndim:
                        return results[0]
                    return _returned(results, structure, ())
                except Stale:
                    pass
        if any(map(is_traced, flatten((arguments, options, out))[0])):
            if out is not None:
                raise Untraceable("it writes into an array")
            return self._function(*arguments, **options)

        given = () if out is None else out if type(out) is tuple else (out,)
        outs = _checked_outs(given)

        def run(trace: _Trace, values: Sequence[Any]) -> tuple[list[Any], Hashable]:
            _check_count(outs, len(trace.script.results))
            return trace.script.run(values, outs), trace.structure

        def run_unfused(reason: str) -> tuple[list[Any], Hashable]:
            return flatten(self._function(*arguments, **options))

        results, structure = self._dispatch(arguments, options, run, run_unfused)
        _store(results, outs)
        return _returned(results, structure, given)

    def steps(self, *arguments: Any, out: Any = None, **options: Any) -> list[Problem | str]:
        """What a call does, for `explain`."""
        outs = _checked_outs(() if out is None else out if type(out) is tuple else (out,))

        def run_unfused(reason: str) -> list[Problem | str]:
            self._function(*arguments, **options)  # It may be the arguments that are at fault.
            return [f"the whole function, unfused: {reason}"]

        def describe(trace: _Trace, values: Sequence[Any]) -> list[Problem | str]:
            return trace.script.describe(values, outs)

        return self._dispatch(arguments, options, describe, run_unfused)

    def _dispatch(
        self,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        run: Callable[[_Trace, Sequence[Any]], T],
        run_unfused: Callable[[str], T],
    ) -> T:
        call = _split(arguments, options)
        key: Hashable = tuple(map(kind_of, call.values))
        if options or not _USUAL.issuperset(map(type, arguments)):
            key = (key, call.structure, *((i, type(x), x) for i, x in call.fixed.items()))
        try:
            traces = self._traces.get(key, [])
        except TypeError:
            return run_unfused("an argument is neither an array nor hashable")
        if isinstance(traces, str):
            return run_unfused(traces)
        for trace in traces:
            try:
                return run(trace, call.values)
            except Stale:
                continue
        try:
            trace = self._trace(call)
        except (BranchError, TooLong):
            raise
        except Exception as error:
            reason = str(error)
        else:
            self._traces.remember(key, [trace, *traces[: _MOST_VARIANTS - 1]])
            return run(trace, call.values)
        result = run_unfused(reason)  # If the arguments were at fault, this raises.
        self._traces.remember(key, reason)
        return result

    def _trace(self, call: _Arguments) -> _Trace:
        recorder = Recorder()
        nodes = [recorder.leaf("argument", value) for value in call.values]
        arguments, options = call.filled([Traced(recorder, node) for node in nodes])
        leaves, structure = flatten(self._function(*arguments, **options))
        results = []
        for leaf in leaves:
            if is_traced(leaf):
                results.append(node_of(recorder, leaf))
            elif is_value(leaf) or leaf is None or type(leaf) is str:
                results.append(recorder.call(copy.copy, [recorder.leaf("constant", leaf)]))
            else:
                raise Untraceable(f"it returns a {type(leaf).__name__}")
        return _Trace(Script(nodes, results, recorder.guards), structure)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Fused, (self._function,))

    def __repr__(self) -> str:
        return f"fuse({getattr(self._function, '__qualname__', self._function)})"


def fuse(function: Callable[..., Any]) -> Fused:
    """Compile the element-wise NumPy around `function`'s products into their kernels.

    The result takes the same arguments, and also `out=`, an array or a tuple of them. The function
    is traced once for each combination of types, ranks and formats, and its globals and closures
    are looked up only then. What cannot be fused runs unfused: see `explain`.
    """
    if not callable(function):
        raise TypeError(f"fuse: {function!r} is not a function")
    return Fused(function)


def _split(arguments: tuple[Any, ...], options: dict[str, Any]) -> _Arguments:
    leaves, structure = flatten((arguments, options))
    values, fixed = [], {}
    for place, leaf in enumerate(leaves):
        if is_value(leaf):
            is_array = type(leaf) is not bool
        else:
            # Other subclasses of ndarray have their own arithmetic, and are left to it.
            foreign = hasattr(type(leaf), "__dlpack__") and not isinstance(leaf, np.ndarray)
            is_array = foreign or type(leaf) is np.memmap
            leaf = as_array(leaf) if is_array else leaf
        if is_array:
            values.append(leaf)
        else:
            fixed[place] = leaf
    return _Arguments(values, fixed, structure)


def _checked_outs(given: Sequence[Any]) -> Outs:
    outs = [None if out is None else as_output("fuse", out) for out in given]
    present = [out for out in outs if out is not None]
    if any(np.shares_memory(a, b) for a, b in itertools.combinations(present, 2)):
        raise ValueError("fuse: two arrays in out overlap")
    return outs


def _check_count(outs: Outs, results: int) -> None:
    if outs and len(outs) != results:
        raise ValueError(f"fuse: out has {len(outs)} arrays, but there are {results} results")


def _store(results: list[Any], outs: Outs) -> None:
    """Copy the results that kernels did not store in their `outs`."""
    _check_count(outs, len(results))
    copies: list[tuple[Array, Array]] = []
    for result, out in zip(results, outs, strict=False):
        if out is not None and result is not out:
            array = np.array(result) if len(outs) > 1 else np.asarray(result)
            if array.shape != out.shape:
                raise ValueError(f"fuse: out has shape {out.shape}, but the result {array.shape}")
            check_kind("fuse", "the result", array.dtype, "out", out.dtype)
            copies.append((out, array))
    for out, array in copies:
        out[...] = array


def _returned(results: list[Any], structure: Hashable, outs: Sequence[Any]) -> Any:
    leaves = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in results]
    for index, out in enumerate(outs):
        leaves[index] = leaves[index] if out is None else out
    return unflatten(leaves, structure)
