"""Send each call of an op to its kernel. A call that has been seen before costs one dict lookup."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_tunedops._settings import Settings, current
from torch_tunedops._trace import open_traces, record
from torch_tunedops.tuning import conditions, misses, timing
from torch_tunedops.tuning.cache import Entry, Identity
from torch_tunedops.tuning.conditions import Condition
from torch_tunedops.tuning.contract import NATIVE, Approximate, Config, Empty, Remarking, Runner, Task, Unsupported
from torch_tunedops.tuning.progress import expect, forget_warnings, logger, summarise, warn_once
from torch_tunedops.tuning.selector import KeyState, Selector, inside_search, make_room

MAX_PLANS = 4096
"""For each combination of settings and switches."""

MAX_COMBINATIONS = 16

_DETOUR = Config("detour")


@dataclass(frozen=True, slots=True)
class _Plan:
    run: Runner
    config: Config
    source: str
    reason: str | None = None
    state: KeyState | None = None


Plans = dict[Hashable, _Plan]


@dataclass(frozen=True)
class Tuned:
    """What `Dispatcher.tune` found. `entry` is None if no search gave a winner; `rejected` may then say why."""

    identity: Identity
    entry: Entry | None
    searched: bool
    rejected: dict[Config, str]


class Dispatcher:
    """Runs one op.

    Args:
        op: the op's name in traces, tables and the cache.
        describe: takes the op's arguments and returns their `Task`. Raises `Unsupported` for a call that PyTorch
            must serve, and anything else for bad arguments.
        native: PyTorch's own implementation, which takes the same arguments.
        empty: serves a call for which `describe` raises `Empty`, if `native` cannot.
        conditions: what the op's winners depend on beside the call.
        switches: its results keep plans apart. Every call asks it, so it must be quick.

    Attributes:
        tunable_offline: whether another process can find this op by its name. Only then are its misses recorded.
        native_like: takes a call's arguments, and returns a quicker `native` for the calls with its signature.
        detour: takes a call's task. It may return a runner that serves and records such calls, with no search.
    """

    def __init__(
        self,
        op: str,
        describe: Callable[..., Task],
        native: Runner,
        empty: Runner | None = None,
        conditions: Sequence[Condition] = (),
        switches: Callable[[], object] = tuple,
    ) -> None:
        self.op = op
        self.describe = describe
        self.tunable_offline = False
        self.native_like: Callable[..., Runner] | None = None
        self.detour: Callable[[Task], Runner | None] | None = None
        self._native, self._empty = native, empty or native
        self._forced: Config | None = None
        self.conditions, self._switches = conditions, switches
        self._selector = Selector(op, self._drop_plans, conditions)
        self._plans: dict[tuple[Settings, str, Config | None], Plans] = {}
        # By the settings' id, which is quicker than their hash. Threads with different settings each keep their own.
        self._active: dict[int, tuple[Settings, object, Plans]] = {}

    def __call__(self, signature: Hashable, *args: Any) -> Any:
        """Run the op. `signature` must differ between any two calls that need different plans."""
        settings = current()
        plans = self.plans(settings)
        plan = plans.get(signature)
        if plan is None:
            result, plan = self._first_call(settings, args)
            # Or it may have been described under other settings or switches.
            if plan is not None and self.plans(current()) is plans:
                if plan.run is self._native and self.native_like is not None:
                    plan = replace(plan, run=self.native_like(*args))
                make_room(plans, MAX_PLANS)
                plans[signature] = plan
            return result
        if open_traces:
            self._record(plan)
        return plan.run(*args)

    def plans(self, settings: Settings) -> Plans:
        """Return the plans by signature. While no trace is open, a caller may run one by itself."""
        switches = self._switches()
        active = self._active.get(id(settings))
        return active[2] if active is not None and active[1] == switches else self._activate(settings, switches)

    def fallback(self, reason: str) -> None:
        """Report a call that the op sends to PyTorch by itself. Raises `RuntimeError` under `native="never"`."""
        self._require_native(current(), reason)
        if open_traces:
            record(self.op, NATIVE.implementation, (), "fallback", reason)

    def tune(self, task: Task) -> Tuned:
        """Find the winner for `task` as a first call would under the current settings, but run no call."""
        settings = current()
        state = self._selector.recall(task, settings)
        searched = self._selector.tune(state, task, settings)
        return Tuned(state.identity, state.entry, searched, dict(state.broken))

    def wants_search(self, task: Task) -> bool:
        """Say whether a first call would search under the current settings."""
        settings = current()
        return settings.native != "always" and self._selector.recall(task, settings).wants_search(settings.tune)

    def upcoming(self, task: Task) -> list[Config]:
        """List our configs that a first call would compile under the current settings."""
        settings = current()
        state = self._selector.recall(task, settings)
        choices = (config for config, _ in self._selector.choices(state, task, settings))
        if state.wants_search(settings.tune):
            expect(self.op, task.key())
            found = [*itertools.islice(choices, 2), *task.candidates(settings.tune == "max")]
        else:
            found = [*itertools.islice(choices, 1)]
        return [config for config in dict.fromkeys(found) if not config.is_native]

    @contextmanager
    def force(self, config: Config) -> Iterator[None]:
        """Run `config` in every thread for the length of the block, whatever the settings, and hide no failure."""
        before, self._forced = self._forced, config
        self._active = {}
        try:
            yield
        finally:
            self._forced = before
            self._active = {}

    def forget(self) -> None:
        """Drop everything held in memory, as if the process were new. The disk cache stays."""
        self._selector = Selector(self.op, self._drop_plans, self.conditions)
        self._plans = {}
        self._active = {}
        misses.forget()
        forget_warnings()

    def _activate(self, settings: Settings, switches: object) -> Plans:
        active = self._active  # Before `_forced` is read, since `force` changes that and then replaces this.
        combination = (settings, repr(switches), self._forced)  # They need not be hashable.
        if combination not in self._plans and len(self._plans) >= MAX_COMBINATIONS:
            make_room(self._plans, MAX_COMBINATIONS)
            active.clear()  # `_drop_plans` no longer reaches some of these.
        plans = self._plans.setdefault(combination, {})
        make_room(active, MAX_COMBINATIONS)
        active[id(settings)] = (settings, switches, plans)
        return plans

    def _drop_plans(self, state: KeyState) -> None:
        """Let the plans made under other settings, such as `tune="off"`, pick up a key's new winner."""
        for plans in list(self._plans.values()):
            for signature, plan in plans.copy().items():
                if plan.state is state:
                    plans.pop(signature, None)

    def _first_call(self, settings: Settings, args: tuple[Any, ...]) -> tuple[Any, _Plan | None]:
        """Return the call's result, and the plan for later calls if there is one to keep."""
        try:
            task = self.describe(*args)
        except Empty as empty:
            plan = _Plan(self._empty, NATIVE, "fallback", str(empty))
        except Unsupported as unsupported:
            plan = self._fallback_plan(settings, str(unsupported))
        else:
            if self._forced is not None:
                plan = self._forced_plan(task, self._forced)
            elif settings.native == "always":
                plan = self._fallback_plan(settings, 'native="always" is set')
            elif self.detour is not None and (run := self.detour(task)) is not None:
                plan = _Plan(run, _DETOUR, "explicit")
            else:
                return self._tuned_call(settings, task, args)
        self._record(plan)
        return plan.run(*args), plan

    def _tuned_call(self, settings: Settings, task: Task, args: tuple[Any, ...]) -> tuple[Any, _Plan | None]:
        state = self._selector.recall(task, settings)
        if settings.misses_file and settings.tune == "off" and state.entry is None and self.tunable_offline:
            precision = settings.attention_precision if isinstance(task, Approximate) else None
            switches = conditions.switches(self.conditions, state.identity.conditions)
            misses.record(settings.misses_file, state.identity, args, precision, switches)
        # Such a call cannot search, and what fails in it may work elsewhere. So it leaves nothing behind.
        provisional = inside_search() or timing.capturing(task.device)
        searched = not provisional and self._selector.tune(state, task, settings)
        provisional = provisional or state.wants_search(settings.tune)  # Its search was inconclusive.
        broken = dict(state.broken) if provisional else state.broken
        failure = None
        for config, source in self._selector.choices(state, task, settings):
            remark = task.remark(config, state.entry is not None) if isinstance(task, Remarking) else None
            if config == NATIVE:
                if failure is not None:
                    break  # To the same kernel, but with the reason and a warning.
                plan = _Plan(self._native, config, source, remark, state)
                result = plan.run(*args)
            else:
                attempt = broken.get(config) or _attempt(task, config, args, broken)
                if isinstance(attempt, str):
                    logger.debug("%s: skipping %s: %s", self.op, config, attempt)
                    failure = failure or f"{config} failed with {attempt}"
                    continue
                run, result = attempt
                plan = _Plan(run, config, source, remark, state)
            self._record(replace(plan, source="search") if searched and source == "cache" else plan)
            return result, None if provisional else plan

        plan = replace(self._fallback_plan(settings, failure or "no config fits this call"), state=state)
        warn_once((self.op, "fallback"), f"{self.op} falls back to PyTorch: {plan.reason}")
        self._record(plan)
        return plan.run(*args), None if provisional else plan

    def _forced_plan(self, task: Task, config: Config) -> _Plan:
        if config == NATIVE:
            return _Plan(self._native, config, "explicit")
        if not task.accepts(config):
            raise ValueError(f"{self.op} cannot run this call with {config}")
        return _Plan(task.build(config), config, "explicit")

    def _fallback_plan(self, settings: Settings, reason: str) -> _Plan:
        self._require_native(settings, reason)
        return _Plan(self._native, NATIVE, "fallback", reason)

    def _require_native(self, settings: Settings, reason: str) -> None:
        if settings.native == "never":
            raise RuntimeError(f'{self.op} needs PyTorch\'s kernel, but native="never" is set: {reason}') from None

    def _record(self, plan: _Plan) -> None:
        if plan.config is not _DETOUR:
            record(self.op, plan.config.implementation, plan.config.options, plan.source, plan.reason)


def _attempt(task: Task, config: Config, args: tuple[Any, ...], broken: dict[Config, str]) -> tuple[Runner, Any] | str:
    """Build and run `config`. Return its runner and the result, or else what went wrong."""
    run = None
    try:
        run = task.build(config)
        return run, run(*args)
    except torch.OutOfMemoryError:
        raise  # PyTorch would need the same output, and the next call may find room for it.
    except Exception as error:
        if run is None:  # A failed compile takes seconds, and would fail again for each length in the bucket.
            broken[config] = summarise(error)
        return summarise(error)
