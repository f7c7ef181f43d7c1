"""Everything that the decorator was told about one kernel, and what follows from it alone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from torch_tunedops.arch import detect, options
from torch_tunedops.autotune import closures, source, space
from torch_tunedops.autotune.arguments import tensors_in
from torch_tunedops.autotune.space import Candidate
from torch_tunedops.tuning.contract import NATIVE, Config

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class GridTable:
    """A grid function's result for each base config, worked out ahead by `torch.compile`."""

    grids: Mapping[Config, tuple[int, ...]]


@dataclass(eq=False)
class Definition:
    """`fn` is what was decorated. The other fields are the decorator's arguments, already checked."""

    fn: Any
    bases: Sequence[Any]
    key: Sequence[str]
    kernel_type: str
    lists: Mapping[str, Sequence[Any]]
    pruning: Mapping[str, Any]
    reset_to_zero: Sequence[str]
    restore_value: Sequence[str]
    pre_hook: Callable[..., object] | None
    post_hook: Callable[..., object] | None
    reference: Callable[[dict[str, Any]], Arguments] | None
    _spaces: dict[torch.device, list[Candidate]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        *wrappers, self.jit, self.function = source.layers(self.fn)
        self.name = self.function.__name__
        self.heuristics = [item for wrapper in wrappers for item in wrapper.values.items()]
        parameters = inspect.signature(self.function).parameters
        self.parameters = list(parameters)
        clashes = [index for index, name in enumerate(parameters) if name in ("grid", "warmup")]
        self._by_position = self.parameters[: max(clashes, default=-1) + 1]
        self.defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self.constexprs = {name for name, p in parameters.items() if "constexpr" in str(p.annotation)}

    @functools.cached_property
    def source_digest(self) -> str:
        # A heuristic may look its constants up in a dict. The lists of a reference are more often a log.
        heuristics = [(name, closures.constants(function, containers=True)) for name, function in self.heuristics]
        reference = closures.constants(self.reference, containers=False)
        return source.spell((self.jit, heuristics, reference))

    def candidate(self, config: Any) -> Candidate:
        implementation = "native_" if self.name == NATIVE.implementation else self.name
        return Candidate.of(implementation, self.parameters, config)

    def space(self, device: torch.device) -> list[Candidate]:
        if device not in self._spaces:
            configs = space.expand(
                self.name, self.parameters, self.bases, self.kernel_type, self.lists, _backend(device)
            )
            self._spaces[device] = list({c.name: c for c in map(self.candidate, configs)}.values())
        return self._spaces[device]

    def launch(self, candidate: Candidate, grid: Any, arguments: Arguments, warmup: bool = False) -> Any:
        if candidate.config.pre_hook is not None:
            candidate.config.pre_hook({**arguments, **candidate.keywords})
        return self.run(candidate, grid, arguments, warmup)

    def run(self, candidate: Candidate, grid: Any, arguments: Arguments, warmup: bool = False) -> Any:
        """Launch with no hook."""
        if type(grid) is GridTable:
            if candidate.base not in grid.grids:
                raise ValueError(f"{self.name}: under torch.compile, pruning must not change a kernel parameter")
            grid = grid.grids[candidate.base]
        keywords = {**arguments, **candidate.keywords}
        # A parameter that is named like one of `run`'s own can only be passed by position.
        positional = [keywords.pop(name) for name in self._by_position]
        return self.fn.run(*positional, grid=grid, warmup=warmup, **keywords)

    def prepare(self, arguments: dict[str, Any], **flags: bool) -> None:
        """Do what `triton.autotune` does before a run of its search. As there, a hook replaces `reset_to_zero`."""
        if self.pre_hook is not None:
            self.pre_hook(arguments, **flags)
            return
        for name in self.reset_to_zero:
            for tensor in tensors_in(arguments.get(name)):
                tensor.detach().zero_()


def _backend(device: torch.device) -> options.Backend:
    if detect(device).is_interpreter:
        return options.INTERPRETER
    return options.Backend.of(triton.runtime.driver.active.get_current_target())
