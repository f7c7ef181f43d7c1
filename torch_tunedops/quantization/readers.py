"""Finds the children whose `weight` a module reads by itself, as `nn.MultiheadAttention` does that of `out_proj`."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType


@functools.lru_cache(256)
def weights_read_by(cls: type) -> frozenset[str]:
    """Return each `a.b` for which `self.a.b.weight` is in `forward`, or in a method that `forward` leads to."""
    found, seen, waiting = set(), {"forward"}, ["forward"]
    while waiting:
        for code in _definitions(cls, waiting.pop()):
            for path in _attributes_of_self(code):
                if "weight" in path[1:]:
                    found.add(".".join(path[: path.index("weight", 1)]))
                if path[0] not in seen:
                    seen.add(path[0])
                    waiting.append(path[0])
    return frozenset(found)


def _definitions(cls: type, name: str) -> Iterator[CodeType]:
    """Those of the base classes count too, for `super()`."""
    for base in cls.__mro__:
        member = vars(base).get(name)
        member = member.fget if isinstance(member, property) else member
        if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
            yield function.__code__


def _attributes_of_self(code: CodeType) -> Iterator[list[str]]:
    """Bytecode is there even where source is not, as in a notebook."""
    path: list[str] | None = None
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if path is not None and name in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(value)
        elif name != "EXTENDED_ARG":
            if path:
                yield path
            last = value[-1] if isinstance(value, tuple) and value else value  # From 3.13, one may load two names.
            path = [] if ("LOAD_FAST" in name or name == "LOAD_DEREF") and last == "self" else None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _attributes_of_self(constant)
