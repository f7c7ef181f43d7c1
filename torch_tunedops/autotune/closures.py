"""What a plain Python function's result may depend on beside its arguments, spelt alike in every process."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import numbers
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, MappingProxyType
from typing import Any

import torch
import triton.language as tl

_ATOMS = (type(None), numbers.Number, str, bytes, range, enum.Enum, torch.dtype, tl.dtype)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MAX_DEPTH = 24


def constants(function: Any, containers: bool) -> str:
    """Describe a callable's code, defaults, closure and globals, and those of the program's functions that it calls.

    `containers` says whether the contents of lists, sets and dicts count too.
    """
    inner = getattr(function, "func", function)
    package = (getattr(inner, "__module__", None) or "").partition(".")[0]
    names: set[str] = set()
    while True:  # An attribute may be a method, which names further attributes.
        reader = _Reader(package, containers, sorted(names))
        text = reader.spell(function, 0)
        if reader.named <= names:
            return text
        names |= reader.named


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


class _Reader:
    """Of an object it reads only `attributes`. `named` collects those that the code it meets may read."""

    def __init__(self, package: str, containers: bool, attributes: list[str]) -> None:
        self._package = package
        self._containers = containers
        self._attributes = [*attributes, "__call__", "__wrapped__"]
        self._seen: dict[int, Any] = {}
        self.named: set[str] = set()

    def spell(self, value: Any, depth: int) -> str:
        def inner(item: Any) -> str:
            return self.spell(item, depth + 1)

        if isinstance(value, _ATOMS):
            return repr(value)
        if depth > _MAX_DEPTH or isinstance(value, torch.Tensor):
            return type(value).__name__
        if isinstance(value, list | set | dict) and not self._containers:
            return type(value).__name__
        if isinstance(value, tuple | list):
            return f"({', '.join(map(inner, value))})"
        if isinstance(value, set | frozenset):
            return str(sorted(map(inner, value)))
        if isinstance(value, dict | MappingProxyType):
            return str(sorted(map(inner, list(value.items()))))
        if isinstance(value, tl.constexpr):
            return inner(value.value)
        if isinstance(value, CodeType):
            return self.spell((value.co_code, value.co_names, value.co_consts), 0)
        if isinstance(value, functools.partial):
            return inner((value.func, value.args, *sorted(value.keywords.items())))
        if inspect.ismethod(value):
            return inner((value.__func__, value.__self__))
        if isinstance(value, staticmethod | classmethod | property):
            return inner(value.fget if isinstance(value, property) else value.__func__)
        if inspect.isbuiltin(value):
            return value.__qualname__
        if id(value) in self._seen:
            return "again"
        self._seen[id(value)] = value
        return ", ".join(map(inner, self._held(value) if inspect.isfunction(value) else self._read(value)))

    def _held(self, function: Any) -> Iterator[Any]:
        if self._is_library(function.__globals__.get("__name__")):
            yield function.__name__, getattr(function, "__wrapped__", None)
            return
        self.named |= (names := _names(function.__code__))
        yield function.__code__, function.__defaults__, *sorted((function.__kwdefaults__ or {}).items())
        yield from (function.__globals__[name] for name in sorted(names) if name in function.__globals__)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # Not assigned yet.
                yield cell.cell_contents

    def _read(self, value: Any) -> Iterator[Any]:
        """Describe a module, class or instance by its attributes. This runs none of its code."""
        yield value.__name__ if inspect.ismodule(value) or inspect.isclass(value) else type(value).__name__
        if inspect.ismodule(value) and self._is_library(value.__name__):
            return
        for name in self._attributes:
            attribute = inspect.getattr_static(value, name, None)
            if inspect.ismemberdescriptor(attribute) and not inspect.isclass(value):  # A slot.
                attribute = getattr(value, name, None)
            if attribute is not None:
                yield from (name, attribute)

    def _is_library(self, module: str | None) -> bool:
        if module is None or module.partition(".")[0] == self._package:
            return False
        if module.partition(".")[0] in sys.stdlib_module_names:
            return True
        return (getattr(sys.modules.get(module), "__file__", None) or "").startswith(_LIBRARIES)
