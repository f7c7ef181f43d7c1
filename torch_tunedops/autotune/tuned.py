"""What `@max_autotune` returns: sends each call to its config, and searches when there is none yet."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
from triton.errors import TritonError
from triton.runtime.errors import InterpreterError

from torch_tunedops._compat.pytorch import is_dynamo_loaded
from torch_tunedops._settings import Settings, current
from torch_tunedops._trace import open_traces, record
from torch_tunedops.arch import interpreting
from torch_tunedops.autotune import compiled, keys
from torch_tunedops.autotune.definition import Arguments, Definition
from torch_tunedops.autotune.space import Candidate
from torch_tunedops.autotune.task import KernelTask
from torch_tunedops.tuning import timing
from torch_tunedops.tuning.dispatch import MAX_PLANS
from torch_tunedops.tuning.progress import logger, summarise, warn_once
from torch_tunedops.tuning.selector import KeyState, Selector, inside_search, make_room

MAX_POSTPONEMENTS = 32
"""So many calls of a key may leave the search to a later one, since their data cannot tell configs apart."""


@dataclass(frozen=True, slots=True)
class _Plan:
    candidate: Candidate
    source: str
    gain: float | None = None
    settings: Settings | None = None  # Kept alive, since plans are found by its id.


class TunedKernel:
    """A Triton kernel that picks its own config. Launch it with `kernel[grid](...)`.

    This is not a subclass of Triton's `Autotuner`, because Inductor would then search its configs itself, unchecked.
    """

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, updated=())  # type: ignore[arg-type]
        self.fn = definition.fn
        self.arg_names = definition.parameters
        self._definition = definition
        self._selector = Selector(definition.name, lambda state: self._plans.clear())
        self._plans: dict[Hashable, _Plan] = {}
        self._last: _Plan | None = None
        self._reset: set[Hashable] = set()
        self._graph_call = compiled.GraphCall(definition, self._launch)

    @property
    def configs(self) -> list[Any]:
        """The whole space on the current device, as `triton.Config`s. The first is the untuned one."""
        return [candidate.fresh_config() for candidate in self._definition.space(_device())]

    @property
    def best_config(self) -> Any:
        """The `triton.Config` of the latest call, or None before the first."""
        return None if self._last is None else self._last.candidate.fresh_config()

    @property
    def gain(self) -> float | None:
        """The untuned config's time over `best_config`'s, or None unless a search has timed both."""
        return None if self._last is None else self._last.gain

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.run(*args, grid=grid, warmup=False, **kwargs)

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        """Compile every config that pruning leaves, and run none. A dtype may stand for a tensor."""
        positional = self._by_name(tuple(map(triton.MockTensor.wrap_dtype, args)), kwargs)
        task = KernelTask(self._definition, _device(), grid, positional, kwargs)
        return [self._definition.run(c, grid, {**positional, **kwargs}, warmup=True) for c in task.shortlist]

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if warmup:
            return self.warmup(*args, grid=grid, **kwargs)
        if torch.compiler.is_compiling():
            return self._graph_call(grid, self._by_name(args, kwargs), kwargs)
        # After a graph break this frame may run as it is, while Dynamo goes on to trace the frames below it.
        launch = self._untraced_launch if is_dynamo_loaded() else self._launch
        return launch(grid, self._by_name(args, kwargs), kwargs)

    @functools.cached_property
    def _untraced_launch(self) -> Callable[..., Any]:
        return torch.compiler.disable(self._launch)  # Not before it is needed: this imports Dynamo.

    def _by_name(self, args: tuple[Any, ...], kwargs: Arguments) -> dict[str, Any]:
        if len(args) > len(self.arg_names):
            raise TypeError(f"{self._definition.name}() takes {len(self.arg_names)} arguments, and got {len(args)}")
        positional = dict(zip(self.arg_names[: len(args)], args, strict=True))
        for name in kwargs:
            if name in positional:
                raise TypeError(f"{self._definition.name}() got multiple values for argument {name!r}")
        return positional

    def _launch(self, grid: Any, positional: Arguments, named: Arguments) -> Any:
        arguments = {**positional, **named}
        settings = current()
        plans = self._plans
        index = None if interpreting() else triton.runtime.driver.active.get_current_device()
        signature = (index, keys.signature(self._definition, arguments))
        plan = plans.get((id(settings), signature))
        if plan is not None:
            self._report(plan)
            return self._definition.launch(plan.candidate, grid, arguments)

        task = KernelTask(self._definition, _device(), grid, positional, named)
        # Such a call cannot search, so it leaves no plan and a later one can.
        provisional = inside_search() or timing.capturing(task.device)
        state, searched = None, False
        if len(task.valid) > 1 and settings.native != "always":
            state = self._selector.recall(task, settings)
            searched = not provisional and self._tune(state, task, settings)
            provisional = provisional or state.wants_search(settings.tune)  # Its search was inconclusive.
        plan, result = self._first_launch(self._choices(state, task), state, signature, grid, arguments)
        self._report(replace(plan, source="search") if searched and plan.source == "cache" else plan)
        if not provisional:
            make_room(plans, MAX_PLANS)
            plans[id(settings), signature] = replace(plan, settings=settings)
        return result

    def _tune(self, state: KeyState, task: KernelTask, settings: Settings) -> bool:
        if not state.wants_search(settings.tune):
            return False
        task.may_postpone = state.postponed < MAX_POSTPONEMENTS
        try:
            searched = self._selector.tune(state, task, settings)
        finally:
            task.restore()
        if (
            state.entry is None
            and settings.tune in state.attempted
            and (cause := next(iter(state.broken.values()), None))
        ):
            name = self._definition.name
            message = f"{name} runs untuned and may give a wrong result, since its search rejected every config"
            warn_once((name, "untuned"), f"{message} ({cause})")
        return searched

    def _choices(self, state: KeyState | None, task: KernelTask) -> Iterator[_Plan]:
        """Yield the plans to try, best first. There is no PyTorch to fall back on, so rejected configs come last."""
        rejected = {} if state is None else state.broken
        entry = None if state is None else state.entry
        if entry and task.accepts(entry.config) and entry.config not in rejected:
            untuned, tuned = entry.untuned_microseconds, entry.microseconds
            yield _Plan(task.valid[entry.config], "cache", untuned / tuned if untuned and tuned else None)
        for config in sorted(task.defaults(), key=rejected.__contains__):
            yield _Plan(task.valid[config], "default")

    def _first_launch(
        self, plans: Iterator[_Plan], state: KeyState | None, signature: Hashable, grid: Any, arguments: Arguments
    ) -> tuple[_Plan, Any]:
        """Run the first plan that compiles and fits. If none does, raise the first one's error."""
        errors: list[Exception] = []
        try:
            for plan in plans:
                self._reset_once(signature, {**arguments, **plan.candidate.keywords})
                try:
                    return plan, self._definition.launch(plan.candidate, grid, arguments)
                except Exception as error:
                    if not _never_started(error):
                        raise
                    logger.debug("%s: skipping %s: %s", self._definition.name, plan.candidate.name, summarise(error))
                    errors.append(error)
            raise errors[0]
        except Exception:
            if state is not None and state.entry is None:  # The call itself may be at fault, so let the next search.
                state.attempted.clear()
                state.broken.clear()
            raise
        finally:
            errors.clear()  # Their frames hold the call's tensors.

    def _reset_once(self, signature: Hashable, arguments: dict[str, Any]) -> None:
        """Triton resets the caller's own tensors when it first meets a key, and some callers count on that."""
        definition = self._definition
        if (definition.reset_to_zero or definition.pre_hook) and signature not in self._reset:
            self._reset.add(signature)
            definition.prepare(arguments, reset_only=True)

    def _report(self, plan: _Plan) -> None:
        self._last = plan
        if open_traces:
            record(self._definition.name, plan.candidate.name.implementation, plan.candidate.name.options, plan.source)


def _device() -> torch.device:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.device("cpu") if interpreting() else triton.runtime.driver.active.get_active_torch_device()


def _never_started(error: Exception) -> bool:
    """Say whether `error` came from compiling or launching, so that another config may still be run."""
    if isinstance(error, InterpreterError):  # The interpreter only meets a `static_assert` once it is running.
        return isinstance(error.__cause__, AssertionError)
    return isinstance(error, TritonError | RuntimeError) and not isinstance(error, torch.OutOfMemoryError)
