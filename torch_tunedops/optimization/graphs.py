"""The compiled graphs of one kind of work, and what happens when there are too many, or none can be made."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

import torch

from torch_tunedops._compat import calling
from torch_tunedops.arch import detect
from torch_tunedops.optimization.attention import unrouted
from torch_tunedops.tuning.progress import summarise, warn_once

RENEWALS = 3
"""How often a kind that has used up Dynamo's `recompile_limit` starts afresh. New LoRAs use it up in time."""

Options = tuple[tuple[str, Any], ...]

_living: weakref.WeakValueDictionary[Hashable, Graphs] = weakref.WeakValueDictionary()
_serials = itertools.count()


def graphs_for(title: str, kind: Hashable, options: Options, whole: bool = False) -> Graphs:
    """Equal work shares its graphs, also between two models, or a model and its copy.

    `whole` allows no graph break. Then nothing has run when compiling fails, so the work may write to its inputs.
    """
    return _living.setdefault((title, kind, options, whole), Graphs(title, kind, options, whole))


@functools.cache
def compiles_on(device: torch.device) -> bool:
    return detect(device).obstacle is None


class Graphs:
    """Dynamo counts graphs, and learns which sizes vary, by code object. So each kind enters by one of its own.

    Otherwise the blocks of a class would share one limit across all widths, and only a process-wide setting raises it.
    """

    def __init__(self, title: str, kind: Hashable, options: Options, whole: bool) -> None:
        self._title, self._kind, self._options, self._whole = title, kind, options, whole
        self._name = f"{title}_{next(_serials)}"
        self._entry: tuple[FunctionType, Callable[..., Any]] | None = None
        self._renewals, self._failed = RENEWALS, False

    def __reduce__(self) -> tuple[Any, ...]:
        return graphs_for, (self._title, self._kind, self._options, self._whole)

    def run(self, function: Callable[..., Any], eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `function` compiled or, if it cannot be compiled, `eager`."""
        if self._failed:
            return eager(*args, **kwargs)
        try:
            with unrouted():
                return self._compiled()(function, *args, **kwargs)
        except calling.compile_errors() as error:
            reason = summarise(error)
        result = eager(*args, **kwargs)  # If the call itself is wrong, this raises PyTorch's own error.
        self._failed = True
        warn_once((__name__, self._title), f"{self._title} runs eagerly, because it could not be compiled. {reason}")
        return result

    def _compiled(self) -> Callable[..., Any]:
        entry = self._entry
        if entry is None or (self._renewals > 0 and calling.is_full(entry[0].__code__)):
            from torch_tunedops.compiler.backend import tuned  # As under `torch.compile`, not until it is needed.

            self._renewals -= entry is not None
            function = FunctionType(_enter.__code__.replace(co_name=self._name), globals())
            compiled = torch.compile(function, backend=tuned, fullgraph=self._whole, options=dict(self._options))
            entry = self._entry = function, compiled
        return entry[1]


def _enter(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
