"""A tuned kernel's launch as one opaque op, so that a compiled graph gets the same search, checks and cache.

An op takes only tensors, numbers and strings. So the arguments travel flattened, beside a string that says how to put
them back, and a grid function travels as its result for each base config.
"""

from __future__ import annotations

import ast
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton.language as tl

from torch_tunedops._compat.compiler import graph_break
from torch_tunedops._compat.pytorch import is_exporting
from torch_tunedops.arch import options
from torch_tunedops.autotune import access
from torch_tunedops.autotune.definition import Arguments, Definition, GridTable
from torch_tunedops.autotune.space import base_of

_calls: weakref.WeakValueDictionary[str, GraphCall] = weakref.WeakValueDictionary()
_serial = itertools.count()


class GraphCall:
    """Stands for `launch` while Dynamo traces, which follows all of `__call__`."""

    def __init__(self, definition: Definition, launch: Callable[[Any, Arguments, Arguments], Any]) -> None:
        self.definition, self.launch = definition, launch
        self.handle = f"{definition.function.__module__}.{definition.name}#{next(_serial)}"
        self.bases = [base_of(base.kwargs, definition.parameters) for base in definition.bases]
        self._values = [dict(base.kwargs) for base in definition.bases]
        self._grid_sees_options = not options.NAMES.isdisjoint(definition.parameters)
        self._hooked = any(base.pre_hook for base in definition.bases) or definition.pre_hook is not None
        # Dynamo cannot trace the analysis, so it is done now. A callee that is defined later counts as a writer.
        writes = access.trace(definition.function, definition.parameters).writes
        self._writes = (*writes, *definition.reset_to_zero, *definition.restore_value)
        _calls[self.handle] = self

    def __call__(self, grid: Any, positional: Arguments, named: Arguments) -> Any:
        flat: dict[str, list[Any]] = {"written": [], "read": [], "int": [], "float": [], "other": []}
        layouts = []
        for group in (positional, named):
            items = [f"'{n}': {_flatten(v, self._hooked or n in self._writes, flat)}" for n, v in group.items()]
            layouts.append("{" + ", ".join(items) + "}")
        if flat["other"] or (callable(grid) and self._grid_sees_options):
            return self._outside_the_graph(grid, positional, named)
        grids = self._grids(grid, {**positional, **named}) if callable(grid) else [grid]
        sizes = [size for one in grids for size in (*one, 1, 1)[:3]]
        torch.ops.torch_tunedops.launch(
            self.handle, ", ".join(layouts), flat["written"], flat["read"], flat["int"], flat["float"], sizes
        )

    def _grids(self, grid: Callable[[dict[str, Any]], Any], arguments: Arguments) -> list[Any]:
        grids = []
        for values in self._values:
            meta = {**self.definition.defaults, **arguments, **values}
            for name, heuristic in self.definition.heuristics:
                meta[name] = heuristic(meta)
            grids.append(grid(meta))
        return grids

    def _outside_the_graph(self, grid: Any, positional: Arguments, named: Arguments) -> Any:
        message = (
            "max_autotune can put a launch in a graph only if its arguments are tensors, numbers, strings, dtypes, "
            "None or plain tuples of those, and if no grid function can see a compiler option. "
            "Wrap this launch in torch.library.custom_op."
        )
        if is_exporting():
            raise NotImplementedError(message)
        graph_break(message)
        return torch.compiler.disable(self.launch)(grid, positional, named)


def _flatten(value: Any, written: bool, flat: dict[str, list[Any]]) -> str:
    """Append `value`'s parts to `flat`, and return a Python literal from which `_rebuild` makes it again."""
    if value is None or isinstance(value, (bool, str)):
        return f"('constant', {value!r})"
    if isinstance(value, tl.dtype):
        return f"('dtype', '{value.name}')"
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return "('tuple', [" + ", ".join([_flatten(item, written, flat) for item in value]) + "])"
    if isinstance(value, torch.Tensor):
        kind = "written" if written else "read"
    elif isinstance(value, (int, torch.SymInt)):
        kind = "int"
    else:
        kind = "float" if isinstance(value, float) else "other"
    flat[kind].append(value)
    return f"('{kind}', None)"


def _rebuild(layout: tuple[str, Any], flat: dict[str, Iterator[Any]]) -> Any:
    kind, detail = layout
    if kind == "tuple":
        return tuple(_rebuild(item, flat) for item in detail)
    if kind == "dtype":
        return tl.dtype(detail)
    return detail if kind == "constant" else next(flat[kind])


_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def _launch(
    handle: str,
    layout: str,
    written: list[Any],
    read: list[Any],
    ints: list[int],
    floats: list[float],
    sizes: list[int],
) -> None:
    call = _calls.get(handle)
    if call is None:
        raise RuntimeError(f"this graph launches {handle}, a max_autotune kernel that this process has not defined")
    flat = {"written": iter(written), "read": iter(read), "int": iter(ints), "float": iter(floats)}
    positional, named = ({name: _rebuild(item, flat) for name, item in group.items()} for group in _parse(layout))
    grids = [tuple(sizes[start : start + 3]) for start in range(0, len(sizes), 3)]
    grid = grids[0] if len(grids) == 1 else GridTable(dict(zip(call.bases, grids, strict=True)))
    call.launch(grid, positional, named)


_library = torch.library.Library("torch_tunedops", "FRAGMENT")
_library.define(
    "launch(str handle, str layout, Tensor(a!)[] written, Tensor[] read, SymInt[] ints, float[] floats, SymInt[] grids)"
    " -> ()",
    tags=(torch.Tag.needs_exact_strides,),  # The kernel has been told the strides.
)
_library.impl("launch", _launch, "CompositeExplicitAutograd")
_library.impl("launch", torch.library.fallthrough_kernel, "Autograd")  # Autograd does not see a Triton launch either.
torch.library.register_fake("torch_tunedops::launch", lambda *arguments: None, lib=_library)
