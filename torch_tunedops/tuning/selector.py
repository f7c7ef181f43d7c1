"""What to run for a key, best first: a search's winner, the table's rows, the op's defaults."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch_tunedops._settings import Settings
from torch_tunedops.arch import detect, lookup
from torch_tunedops.tuning import cache
from torch_tunedops.tuning.cache import Entry, Identity
from torch_tunedops.tuning.conditions import Condition
from torch_tunedops.tuning.contract import NATIVE, Approximate, Config, Doubting, Task
from torch_tunedops.tuning.progress import summarise, warn_once
from torch_tunedops.tuning.search import EFFORTS, search

MAX_KEYS = 4096
_NEAR = 4


class _Turn:
    """One search at a time in a process, since two would time each other."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.holder: int | None = None

    @contextlib.contextmanager
    def taken(self, timeout: float) -> Iterator[None]:
        """The wait is bounded, since a user's reference may itself be waiting for this thread."""
        lock = self.lock
        if not lock.acquire(timeout=timeout):
            raise TimeoutError(f"another thread has been searching for over {timeout:g} s")
        self.holder = threading.get_ident()
        try:
            yield
        finally:
            self.holder = None
            lock.release()


_turn = _Turn()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turn.reset)  # The thread that was searching does not exist in the child.


def inside_search() -> bool:
    """Say whether this thread is searching, as it is when one op's trial calls another op."""
    return _turn.holder == threading.get_ident()


def make_room(memo: dict[Any, Any], limit: int) -> None:
    """Drop the oldest quarter of a full dict. Safe while other threads use it."""
    if len(memo) >= limit:
        for key in list(memo)[: max(limit // 4, 1)]:
            memo.pop(key, None)


@dataclass(eq=False)
class KeyState:
    """What this process has learnt about one key in one cache folder."""

    identity: Identity
    entry: Entry | None
    attempted: set[str] = field(default_factory=set)  # Values of `tune` that have had their one search.
    broken: dict[Config, str] = field(default_factory=dict)
    postponed: int = 0  # Searches whose data could show nothing.

    def wants_search(self, tune: str) -> bool:
        return tune != "off" and tune not in self.attempted and not (self.entry and self.entry.satisfies(tune))


class Selector:
    """Finds one op's winners in memory, on disk or by a search.

    `on_change` is told when a key has been searched, or has a new entry.
    """

    def __init__(self, op: str, on_change: Callable[[KeyState], None], conditions: Sequence[Condition] = ()) -> None:
        self._op = op
        self._conditions = conditions
        self._on_change = on_change
        self._states: dict[tuple[Path | None, Identity], KeyState] = {}

    def recall(self, task: Task, settings: Settings) -> KeyState:
        """Look the key up. Only the first time reads a file."""
        identity = Identity.of(self._op, task, self._conditions)
        state = self._states.get((settings.cache_dir, identity))
        if state is None:
            make_room(self._states, MAX_KEYS)
            fresh = KeyState(identity, _read(settings.cache_dir, identity, task))
            state = self._states.setdefault((settings.cache_dir, identity), fresh)
        return state

    def tune(self, state: KeyState, task: Task, settings: Settings) -> bool:
        """Search, unless there is no need or another thread or process gets there first. Say whether we found it."""
        if not state.wants_search(settings.tune):
            return False
        found = False
        with contextlib.ExitStack() as turn:
            try:
                turn.enter_context(_turn.taken(EFFORTS[settings.tune].waiting))
                if not state.wants_search(settings.tune):
                    return False
                postponed = state.postponed
                found = self._tune_once(state, task, settings)
                if state.postponed > postponed:
                    return False
            except Exception as error:
                self._warn_untuned(summarise(error))
            state.attempted.add(settings.tune)
            self._on_change(state)
            return found

    def choices(self, state: KeyState, task: Task, settings: Settings) -> Iterator[tuple[Config, str]]:
        """Yield each config that may run `task` once, with its source. Lazy, so that a winner needs no table."""
        allow_native = settings.native != "never" and not detect(task.device).is_interpreter
        seen = set()
        for config, source in self._ranked(state.entry, task, settings):
            allowed = allow_native or not config.is_native
            if allowed and config not in seen and (config == NATIVE or task.accepts(config)):
                seen.add(config)
                yield config, source

    def _ranked(self, entry: Entry | None, task: Task, settings: Settings) -> Iterator[tuple[Config, str]]:
        if entry is not None:
            if entry.native_wins:
                yield entry.native, "cache"
                yield NATIVE, "cache"
            yield entry.config, "cache"
        yield from self._table_rows(task)
        if isinstance(task, Approximate) and (exact := task.without_rounding()) is not None:
            yield from self._ranked(self.recall(exact, settings).entry, exact, settings)
        for config in task.defaults():
            yield config, "default"

    def _table_rows(self, task: Task) -> Iterator[tuple[Config, str]]:
        arch = detect(task.device)
        try:
            rows = lookup(arch, self._op, task.key())
        except (OSError, ValueError) as error:
            warn_once(("table", arch.name), f"ignoring the shipped table ({summarise(error)})")
            return
        donor = arch.donor if rows else None
        if donor is not None:
            warn_once(("donor", arch.name), f"{arch.name} has no table of its own, so it borrows that of {donor}")
        for row in rows:
            native = row.implementation == NATIVE.implementation
            yield NATIVE if native else Config(row.implementation, row.options), "donor" if donor else "table"

    def _warn_untuned(self, cause: str) -> None:
        warn_once((self._op, "untuned"), f"{self._op} runs untuned ({cause})")

    def _tune_once(self, state: KeyState, task: Task, settings: Settings) -> bool:
        root, tune = settings.cache_dir, settings.tune
        with cache.locked(root, state.identity, EFFORTS[tune].waiting):
            saved = _read(root, state.identity, task)
            if saved is not None and saved.satisfies(tune):
                state.entry = saved
                return False
            ranked = self._ranked(None, task, settings)
            untuned = (config for config, _ in ranked if not config.is_native and task.accepts(config))
            outcome = search(self._op, task, next(untuned, None), tune, self._neighbours(state.identity))
            state.broken.update(outcome.rejected)
            state.postponed += outcome.inconclusive
            if outcome.failure is not None:
                self._warn_untuned(outcome.failure)
            if outcome.entry is None:
                return False
            state.broken.pop(outcome.entry.config, None)
            state.entry = outcome.entry
            if self._may_save(state, task):
                # An import does not wait for a search, so an entry may have arrived meanwhile.
                state.entry = cache.write(
                    root,
                    state.identity,
                    outcome.entry,
                    lambda x: task.accepts(x.config) and x.config not in state.broken,
                )
            return True

    def _neighbours(self, identity: Identity) -> list[Config]:
        """List the winners that this process knows for keys that differ only in their sizes, and not by much."""
        states = list(self._states.values())
        return [x.entry.config for x in states if x.entry is not None and _is_near(x.identity, identity)]

    def _may_save(self, state: KeyState, task: Task) -> bool:
        """PyTorch's switches hold for the whole process, so another thread may have flipped one under the search."""
        in_doubt = isinstance(task, Doubting) and task.in_doubt()
        return not in_doubt and Identity.of(self._op, task, self._conditions) == state.identity


def _is_near(one: Identity, other: Identity) -> bool:
    def near(a: object, b: object) -> bool:
        return a == b or (type(a) is int and type(b) is int and max(a, b) <= _NEAR * min(a, b))

    ours, theirs = dict(one.key), dict(other.key)
    return replace(one, key=other.key) == other and all(near(x, theirs.get(name)) for name, x in ours.items())


def _read(root: Path | None, identity: Identity, task: Task) -> Entry | None:
    entry = cache.read(root, identity)
    return entry if entry is not None and task.accepts(entry.config) else None
