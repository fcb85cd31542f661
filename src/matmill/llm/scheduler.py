"""Runs the requests of all threads in shared passes.

There is no thread of its own. A caller that waits makes the passes, for everybody, until it has
what it waits for. If a pass has no plan yet, the newest request stands aside while its own caller
makes one. Any line may be ended by Ctrl-C, so the state is kept valid after each one.
"""

import collections
import threading
import weakref
from collections.abc import Callable, Collection, Sequence

from matmill.formats.pages import PAGE
from matmill.layout.axes import ceil_div, even_share
from matmill.lazy import on_fork
from matmill.llm import sampling
from matmill.llm.cache import Cached, PagedCache, common_length
from matmill.llm.decoder import MOST_SEQUENCES, MOST_TOKENS, Decoder, Sizes, Span, sizes_of
from matmill.llm.files import Sampling, Scores
from matmill.llm.guessing import Guesser

#: The tokens of a pass in which some request waits for its next one.
_BESIDE_ANSWERS = 128
#: Up to so many tokens, a pass waits mostly for memory, and so has room for guesses.
_NEARLY_FREE = 8
#: Seconds after which a thread looks for itself. Ctrl-C may have stopped the one to wake it.
_IF_NOT_WOKEN = 0.5
_schedulers: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()


class Request(Cached):
    """Its tokens are the prompt, and then the answer so far."""

    def __init__(
        self, prompt: list[int], most: int, ends: Collection[int], how: Sampling, seed: int
    ) -> None:
        super().__init__(prompt)
        self.prompt_length, self.longest, self.ends = len(prompt), len(prompt) + most, ends
        self.how, self.seed, self.guesser = how, seed, Guesser()
        self.error: Exception | None = None
        #: Whether its caller wants no more, and whether that is without having its answer.
        self.is_closed = self.is_abandoned = False

    @property
    def is_finished(self) -> bool:
        count = len(self.tokens)
        has_ended = count > self.prompt_length and self.tokens[-1] in self.ends
        return has_ended or count >= self.longest or self.is_closed or self.error is not None

    def take(self, guesses: Sequence[int], scores: Scores, first_row: int) -> None:
        """The scores that follow its last token come first, and then those after each guess."""
        tokens, start = self.tokens, len(self.tokens)
        try:
            for row, guess in enumerate((*guesses, None), first_row):
                tokens.append(sampling.choose(scores, row, tokens, self.how, self.seed))
                if tokens[-1] != guess or self.is_finished:
                    break
        except FloatingPointError as error:
            self.error = error
        self.computed = len(tokens) - 1
        if guesses:
            self.guesser.note(was_right=len(tokens) > start + 1)


class Scheduler:
    def __init__(self, decoder: Decoder, cache: PagedCache) -> None:
        self.decoder, self.cache = decoder, cache
        self.waiting, self.running = collections.deque[Request](), list[Request]()
        #: The running requests that stand aside, and the passes that they need plans for.
        self._aside: dict[Request, Sizes] = {}
        self._new_locks()
        _schedulers.add(self)

    def _new_locks(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        #: A thread makes the passes while it holds its turn. No `finally` is as sure to end that.
        self._leader, self._turn = 0, threading.Lock()
        #: What the others wait for.
        self._wishes: dict[int, Callable[[], bool]] = {}

    def run_until(self, is_ready: Callable[[], bool], own: Sequence[Request]) -> None:
        """It must become true by the time that the caller's `own` requests are finished."""

        def has_to_leave() -> bool:
            return is_ready() or (bool(self._aside) and any(x in self._aside for x in own))

        while not is_ready():
            self._take_part(has_to_leave)
            if self._aside:
                self._plan_for(own)

    def _plan_for(self, requests: Sequence[Request]) -> None:
        """The newest stood aside from the fullest pass."""
        if wanted := [sizes for x in requests if (sizes := self._aside.get(x))]:
            self.decoder.plan(wanted[-1])
            for request in requests:
                self._aside.pop(request, None)

    def _take_part(self, is_ready: Callable[[], bool]) -> None:
        me, turn = threading.get_ident(), threading.Lock()
        if self._leader == me and self._turn.locked():
            raise RuntimeError("a model cannot generate from within its own pass, as in a signal")
        try:
            with turn:
                with self._lock:
                    while self._turn.locked() and not is_ready():
                        self._wishes[me] = is_ready
                        self._changed.wait(_IF_NOT_WOKEN)
                    if is_ready():
                        return
                    self._wishes.pop(me, None)
                    self._leader, self._turn = me, turn
                while not is_ready():
                    self._step()
                    if self._wishes and any(wish() for wish in list(self._wishes.values())):
                        self._wake_others()
        finally:
            self._wishes.pop(me, None)
            if self._turn is turn:
                self._wake_others()

    def tidy(self) -> None:
        """Free the pages of finished requests now, unless a pass will. A finalizer may call it."""
        with self._lock, (turn := threading.Lock()):
            if not self._turn.locked():
                self._leader, self._turn = threading.get_ident(), turn
                self._retire()

    def _wake_others(self) -> None:
        with self._lock:
            self._changed.notify_all()

    def _step(self) -> None:
        self._retire()
        if self.waiting:
            self._admit()
        active = [x for x in self.running if x not in self._aside] if self._aside else self.running
        if not active:  # Those that stand aside hold the room, and their callers may be gone.
            self._plan_for(self.running)
            return
        work, spans, total, rows = self._work(active), [], 0, 0
        for request, count, guesses in work:
            first = request.computed
            self.cache.grow(request, first + count + len(guesses), self.running)
            scored = (first + count == len(request.tokens)) + len(guesses)
            tokens = [*request.tokens[first : first + count], *guesses]
            spans.append(Span(tokens, first, request.pages, scored))
            total, rows = total + len(tokens), rows + scored
        if not self.decoder.is_planned(sizes := sizes_of(total, rows)):
            self._aside[active[-1]] = sizes
            return
        scores, row = self.decoder.scores(spans), 0
        for (request, count, guesses), span in zip(work, spans, strict=True):
            if span.scored:
                request.take(guesses, scores, row)
                row += span.scored
            else:
                request.computed += count

    def _retire(self) -> None:
        if finished := [x for x in self.running if x.is_finished]:
            for request in finished:
                if request.computed and not (request.is_abandoned or request.error):
                    self.cache.keep(request)
                self._aside.pop(request, None)
            self.running = [x for x in self.running if x not in finished]
            self.cache.trim(self.running)

    def _admit(self) -> None:
        """In order, as long as all that the running ones can ever need fits the cache."""
        while self.waiting and len(self.running) < MOST_SEQUENCES:
            request = self.waiting[0]
            if not (request.is_finished or request in self.running):
                pages = sum(ceil_div(x.longest, PAGE) for x in (*self.running, request))
                if pages > self.cache.capacity:
                    return
                self.running.append(request)
            self.waiting.popleft()

    def _work(self, active: list[Request]) -> list[tuple[Request, int, Sequence[int]]]:
        """For each request in the next pass: how many of its tokens, and what guesses follow."""
        answering = [x for x in active if x.computed >= x.prompt_length]
        work: list[tuple[Request, int, Sequence[int]]] = []
        reading = self._readers(active) if len(answering) < len(active) else []
        spare = 0 if reading else _NEARLY_FREE - len(answering)
        for request in answering:
            tokens, guesses = request.tokens, list[int]()
            if spare > 0 and not request.how.temperature:
                guesses = request.guesser.guesses(
                    tokens, min(spare, request.longest - len(tokens) - 1)
                )
                spare -= len(guesses)
            work.append((request, len(tokens) - request.computed, guesses))
        room = (_BESIDE_ANSWERS if answering else MOST_TOKENS) - len(answering)
        # The shortest come first, and leave what they do not need of their share to the others.
        for done, request in enumerate(sorted(reading, key=lambda x: len(x.tokens) - x.computed)):
            count = even_share(
                len(request.tokens) - request.computed, room // (len(reading) - done)
            )
            work.append((request, count, ()))
            room -= count
        return work

    def _readers(self, active: list[Request]) -> list[Request]:
        """Those that read their prompts now. One waits while another reads what they share."""
        readers: list[Request] = []
        for request in (x for x in active if x.computed < x.prompt_length):
            start = request.computed
            if not start:
                self.cache.reuse(request, self.running)
            shared = (
                min(common_length(x.tokens, request.tokens), x.prompt_length) for x in readers
            )
            if start or max(shared, default=0) < request.computed + PAGE // 2:
                readers.append(request)
            else:
                request.computed, request.pages = 0, []
        return readers


def _after_fork() -> None:
    """The thread that made a pass is gone, and one of the child's will make that pass again."""
    for scheduler in _schedulers:
        scheduler._new_locks()


on_fork(after_in_child=_after_fork)
