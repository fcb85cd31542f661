"""`InferenceSession`, which stands in for that of ONNX Runtime."""

import itertools
import operator
import threading
import weakref
from collections.abc import Mapping, Sequence
from copy import deepcopy
from importlib import import_module
from typing import Any

import numpy as np

from matmill.cpu.runtime.team import MAX_THREADS
from matmill.cpu.runtime.threads import local_limit
from matmill.formats.elements import Array, has_element
from matmill.frontends.onnx import hidden_weights
from matmill.frontends.onnx.description import Declared, Description, ModelMetadata, NodeArg
from matmill.frontends.onnx.options import PROVIDER, SessionOptions
from matmill.frontends.onnx.sources import Source
from matmill.lazy import on_fork
from matmill.program.chain import Chain, Seeds
from matmill.program.chain_files import MOST_STAGES
from matmill.typing import Format, Narrowing

#: A model that is tied to the values of its inputs has one for each. A call may try them all.
_MOST_WAYS = 256

_sessions: "weakref.WeakSet[InferenceSession]" = weakref.WeakSet()


class InferenceSession:
    """Runs an ONNX model. It is translated at the first feed, and again for any that takes
    another way through it.

    Args:
        path_or_bytes: The model.
        sess_options: Its `intra_op_num_threads` counts.
        providers, provider_options: They are ignored.
        format, activations: As for `matmill.torch.optimize`. Without them, the arithmetic is the
            file's own.
        strict: Whether to refuse the rare operators that would run in `onnx.reference`.
    """

    __module__ = "matmill.onnx"

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        format: Format | None = None,
        activations: Narrowing | None = None,
        strict: bool = False,
        disabled_optimizers: Any = None,
        enable_fallback: Any = None,
    ) -> None:
        self._options = SessionOptions() if sess_options is None else sess_options
        hidden_weights.check_session_options(self._options)
        threads = operator.index(self._options.intra_op_num_threads)
        self._threads = min(max(threads, 0), MAX_THREADS)
        self._source = Source(path_or_bytes, format, activations)
        found = self._source.cached("session")
        chain, description = found[:2] if found else (Chain(), self._source.model.description)
        self._description: Description = description
        if strict and description.rare:
            raise NotImplementedError(
                f"matmill has no kernels for {', '.join(description.rare)}, and strict is set"
            )
        #: By the optional inputs that are fed.
        self._chains: dict[tuple[str, ...], Chain] = {(): chain}
        self._names = [x.name for x in description.inputs]
        self._places = {x.name: place for place, x in enumerate(description.outputs)}
        self._coded_outputs = _coded(description.outputs)
        self._takes_codes = bool(_coded(description.inputs))
        self._calls, self._lock = itertools.count(), threading.Lock()
        _sessions.add(self)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """The outputs of those names, or else all. They are new arrays."""
        if run_options is not None and self._description.optional:
            hidden_weights.check_run_options(run_options)
        places = self._places_of(output_names) if output_names else None
        token = local_limit.set(self._threads) if self._threads else None
        try:
            made, seeds = None, Seeds(next(self._calls))
            if len(input_feed) == len(self._names) and not self._takes_codes:
                made = self._chains[()].run(list(map(input_feed.get, self._names)), seeds)
            if made is None:
                made = self._run_checked(input_feed, seeds)
        finally:
            if token:
                local_limit.reset(token)
        for place, dtype in self._coded_outputs:
            made[place] = made[place].view(dtype)
        return made if places is None else [made[place] for place in places]

    def prepare(self, /, **bounds: int) -> None:
        """Translate and compile now all that sizes up to these can need, as `Program.prepare`."""
        explore = import_module("matmill.frontends.onnx.exploring").explored
        token = local_limit.set(self._threads or local_limit.get())
        try:
            with self._lock:
                self._adopt((), explore(self._source.model, self._chains[()], bounds)[0])
            self._chains[()].prepare(bounds, in_logs=False)
        finally:
            local_limit.reset(token)

    def get_inputs(self) -> list[NodeArg]:
        return [x.as_node_arg() for x in self._description.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [x.as_node_arg() for x in self._description.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [x.as_node_arg() for x in self._description.optional]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**deepcopy(self._description.metadata))

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """There is only one."""

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def _places_of(self, names: Sequence[str]) -> list[int]:
        try:
            return [self._places[name] for name in names]
        except KeyError as error:
            raise ValueError(
                f"the model has no output {error}, but gives {list(self._places)}"
            ) from None

    def _checked(
        self, feed: Mapping[str, Any]
    ) -> tuple[list[Declared], list[Array], tuple[str, ...]]:
        fed = self._description.fed(feed)
        return (
            fed,
            [x.checked(feed[x.name]) for x in fed],
            tuple(x.name for x in fed[len(self._names) :]),
        )

    def _run_checked(self, feed: Mapping[str, Any], seeds: Seeds) -> list[Array]:
        fed, given, key = self._checked(feed)
        chain = self._chains.get(key, Chain())
        if (made := chain.run(given, seeds)) is not None:
            return made
        with self._lock:
            latest = self._chains.get(key, chain)
            if latest is chain or (made := latest.run(given, seeds)) is None:
                trace = self._source.model.trace(fed, given, seeds, latest)
                made = trace.run_last()
                ways = sum(x.is_last for x in latest.links)
                stages = len(latest.links) + len(trace.links)
                has_room = ways < _MOST_WAYS and stages <= MOST_STAGES
                self._adopt(key, (latest if has_room else Chain()).with_way(trace.links))
        return made

    def _adopt(self, key: tuple[str, ...], chain: Chain) -> None:
        is_new, self._chains[key] = chain.links != self._chains.get(key, chain).links, chain
        if is_new and not key:
            self._source.keep("session", chain, self._description)

    def _explained(self, feed: Mapping[str, Any]) -> tuple[str, Any]:
        """For `explain`."""
        token = local_limit.set(self._threads or local_limit.get())
        try:
            self._run_checked(feed, seeds := Seeds(0))
            _, given, key = self._checked(feed)
            return repr(self), self._chains[key].reports(given, seeds)
        finally:
            local_limit.reset(token)

    def __repr__(self) -> str:
        return f"<InferenceSession {', '.join(self._names)} -> {', '.join(self._places)}>"


def _coded(ports: Sequence[Declared]) -> list[tuple[int, Any]]:
    dtypes = ((place, np.dtype(x.dtype)) for place, x in enumerate(ports) if x.dtype)
    return [(place, dtype) for place, dtype in dtypes if not has_element(dtype)]


def _unlock() -> None:
    """A child that is forked while another thread translates would wait for ever."""
    for session in _sessions:
        session._lock = threading.Lock()


on_fork(after_in_child=_unlock)
