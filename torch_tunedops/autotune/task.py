"""One call of a user's kernel, as the tuner sees it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_tunedops.autotune import addresses, keys
from torch_tunedops.autotune.access import trace
from torch_tunedops.autotune.arguments import BEHIND, tensors_in
from torch_tunedops.autotune.definition import Arguments, Definition
from torch_tunedops.autotune.source import digest
from torch_tunedops.autotune.space import Candidate, spread
from torch_tunedops.autotune.trial import KernelTrial
from torch_tunedops.tuning.contract import Config, Inconclusive, Key, Runner, Unsupported
from torch_tunedops.tuning.progress import warn_once

CHECKS = "checks2-"
"""Starts every fingerprint. Raise it when the checks grow stricter, since earlier winners have not passed them."""


class KernelTask:
    """Holds the caller's tensors, since a search copies them. So it must not outlive the call."""

    def __init__(
        self, definition: Definition, device: torch.device, grid: Any, positional: Arguments, named: Arguments
    ) -> None:
        self.device = device
        self.may_postpone = False
        self._in_doubt = False
        self._definition, self._grid = definition, grid
        self._positional, self._named = positional, named
        self._arguments = {**positional, **named}
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._space = definition.space(device)
        if conflicts := {name for candidate in self._space for name in candidate.keywords} & self._arguments.keys():
            raise ValueError(f"{definition.name} tunes {', '.join(sorted(conflicts))}, so a call must not pass that")
        self.valid = {candidate.name: candidate for candidate in self._pruned()}

    def _pruned(self) -> list[Candidate]:
        prune = self._definition.pruning.get("early_config_prune")
        if prune is None:
            return self._space
        kept = prune([candidate.fresh_config() for candidate in self._space], dict(self._positional), **self._extras())
        candidates = [self._definition.candidate(config) for config in kept or ()]
        if not candidates:
            raise ValueError(f"early_config_prune left {self._definition.name} no config for this call")
        return candidates

    def _extras(self) -> dict[str, Any]:
        return {**self._named, "grid": self._grid, "warmup": False}  # As Triton passes them.

    @functools.cached_property
    def shortlist(self) -> list[Candidate]:
        """The valid configs that `perf_model` thinks worth timing. It has no say in what is valid."""
        candidates = list(self.valid.values())
        model, top_k = self._definition.pruning.get("perf_model"), self._definition.pruning.get("top_k", 1.0)
        count = max(1, int(len(candidates) * top_k)) if isinstance(top_k, float) else top_k
        if model is None or len(candidates) <= count:
            return candidates
        return sorted(candidates, key=lambda c: model(**self._positional, **self._extras(), **c.keywords))[:count]

    def key(self) -> Key:
        values = (value for candidate in self.valid.values() for _, value in candidate.base.options)
        key = keys.key(self._definition, self._arguments, {v for v in values if type(v) is int and v > 1})
        if self._definition.pruning.get("early_config_prune"):
            # Calls that are pruned differently must not fight over one entry.
            key["pruned.to"] = digest(str(sorted(map(str, self.valid))))
        return key

    def fingerprint(self) -> str:
        return CHECKS + digest(self._definition.source_digest + str([candidate.name for candidate in self._space]))

    def accepts(self, config: Config) -> bool:
        return config in self.valid

    def defaults(self) -> Sequence[Config]:
        return list(dict.fromkeys([*(candidate.name for candidate in self.shortlist), *self.valid]))

    def candidates(self, exhaustive: bool) -> Sequence[Config]:
        return [candidate.name for candidate in (self.shortlist if exhaustive else spread(self.shortlist))]

    def refinements(self) -> Sequence[Config]:
        return self.candidates(exhaustive=True)

    def trial(self) -> KernelTrial:
        definition = self._definition
        guarded = definition.restore_value or definition.reset_to_zero or definition.pre_hook
        arguments = {**definition.defaults, **self._arguments}
        pointers = {name for name, value in arguments.items() if value is None or list(tensors_in(value))}
        access = trace(definition.function, pointers - definition.constexprs)
        addressed = addresses.find(self._arguments, access, self.device)
        found = addressed.complete and (addressed.tensors or not access.names_pointer_type)
        if BEHIND in access.writes and not found and not guarded:
            raise Unsupported(
                "it writes through addresses that lead to no tensor which a search could find and copy. "
                "Pass those tensors as arguments too, and name them in restore_value"
            )
        # The copies make this needless, unless the kernel reaches a tensor through an address that was not found.
        saved = tensors_in([self._arguments.get(name) for name in definition.restore_value])
        self._saved = [(tensor.data, tensor.detach().clone()) for tensor in saved]
        voters = [*spread(self.shortlist), *self.valid.values()]
        return KernelTrial(definition, access, self.device, self._grid, self._arguments, voters, addressed, self._doubt)

    def _doubt(self, cause: str, passing: bool) -> None:
        """Hear why a trial is unsure of the right result. `passing` says that a later call's data may settle it."""
        if passing and self.may_postpone:
            raise Inconclusive(cause)
        self._in_doubt = True
        name = self._definition.name
        warn_once((name, cause), f"the winner of {name} may be wrong, and is not saved: {cause}")

    def in_doubt(self) -> bool:
        return self._in_doubt

    def restore(self) -> None:
        """Undo what a search did to the `restore_value` arguments."""
        while self._saved:
            tensor, value = self._saved.pop()
            tensor.copy_(value)

    def build(self, config: Config) -> Runner:
        """The result takes a grid and the arguments by name. Triton compiles when it first sees their kind."""
        return functools.partial(self._definition.launch, self.valid[config])
