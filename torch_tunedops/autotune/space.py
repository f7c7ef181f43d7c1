"""A kernel's search space: its base configs crossed with compiler options."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton

from torch_tunedops.arch import options
from torch_tunedops.arch.options import Backend
from torch_tunedops.autotune.source import spell
from torch_tunedops.tuning.contract import Config, Value

_SWEEP = 16
_LARGEST_SWEEP = 32
_CONSTRUCTOR = {name: parameter.default for name, parameter in inspect.signature(triton.Config).parameters.items()}


def plain(value: Any) -> Value:
    """Return what stands for `value` in a key or a cache file."""
    return value if type(value) in (bool, int, str) else spell(value)


def base_of(values: Mapping[str, Any], parameters: Collection[str]) -> Config:
    """Name the part of a config that the kernel's own code sees, which all variants of a base config share."""
    return Config.of("base", **{name: plain(value) for name, value in values.items() if name in parameters})


@dataclass(frozen=True)
class Candidate:
    """A `triton.Config`, with its launch keywords and its name in the tuner and the cache."""

    name: Config
    base: Config
    config: Any
    keywords: dict[str, Any]

    @classmethod
    def of(cls, kernel: str, parameters: Collection[str], config: Any) -> Candidate:
        keywords = config.all_kwargs()
        values = {name: plain(value) for name, value in keywords.items()}
        if config.pre_hook is not None:
            values["pre_hook"] = spell(config.pre_hook)
        return cls(Config.of(kernel, **values), base_of(keywords, parameters), config, keywords)

    def fresh_config(self) -> Any:
        """Return a copy for users' code, since pruning functions often edit what they are given."""
        config = copy.copy(self.config)
        config.kwargs = dict(config.kwargs)
        return config


def chosen_values(base: Any) -> dict[str, Any]:
    """Return what a base config sets. It fills in `num_warps` and the like, so a default value counts as unset."""
    filled = {name: value for name, value in base.all_kwargs().items() if value != _CONSTRUCTOR.get(name)}
    return {**filled, **base.kwargs}


def expand(
    kernel: str,
    parameters: Collection[str],
    bases: Sequence[Any],
    kernel_type: str,
    lists: Mapping[str, Sequence[Any]],
    backend: Backend,
) -> list[Any]:
    """Return every `triton.Config` of the space. The first is the untuned one: the nearest to `bases[0]`."""
    explicit = backend.usable(kernel, lists)
    configs = []
    for base in bases:
        chosen = chosen_values(base)
        for name in chosen:
            if name not in parameters and name not in options.NAMES and not backend.has(name):
                raise ValueError(f"a config of {kernel} sets {name!r}: neither a parameter nor a {backend.name} option")
        portable = {name: [chosen[name]] for name in chosen if name in options.NAMES and name not in parameters}
        fixed = {name: [value] for name, value in chosen.items() if name not in portable}
        axes = {**backend.default_lists(kernel_type), **fixed, **backend.usable(kernel, portable), **explicit}
        written = {**base.all_kwargs(), **chosen}
        ordered = [sorted(values, key=lambda value: value != written.get(name)) for name, values in axes.items()]
        for values in itertools.product(*ordered):
            configs.append(_config(dict(zip(axes, values, strict=True)), base.pre_hook))
    return configs


def _config(values: dict[str, Any], pre_hook: Any) -> Any:
    named = {name: values.pop(name) for name in list(values) if name in _CONSTRUCTOR.keys() - {"kwargs", "pre_hook"}}
    return triton.Config(values, pre_hook=pre_hook, **named)


def spread(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Pick the few that a quick search starts from: each base config as written, then with its least tried options."""
    remaining = list(candidates)
    size = min(max(len({candidate.base for candidate in remaining}), _SWEEP), _LARGEST_SWEEP)
    tried: Counter[Any] = Counter()

    def staleness(candidate: Candidate) -> tuple[int, int, int]:
        base, settings = candidate.base, candidate.name.options
        if not tried[base]:
            return 0, 0, 0  # Of equals the first is taken, which is the nearest to the config as written.
        return tried[base], sum(tried[base, item] for item in settings), sum(tried[item] for item in settings)

    picked: list[Candidate] = []
    while remaining and len(picked) < size:
        best = remaining.pop(min(range(len(remaining)), key=lambda index: staleness(remaining[index])))
        tried.update([best.base, *best.name.options, *((best.base, item) for item in best.name.options)])
        picked.append(best)
    return picked
